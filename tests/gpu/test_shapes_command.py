import json
import subprocess
import sys

import pytest

from airflow_provider_llm._cli.main import main
from airflow_provider_llm.gpu._selection import choose
from airflow_provider_llm.gpu._shapes import load_index
from tests.gpu.models import DENSE


@pytest.fixture
def model(tmp_path):
    (tmp_path / "config.json").write_text(json.dumps(DENSE))
    return str(tmp_path / "config.json")


def test_prints_every_shape_and_the_pick(model, capsys):
    assert main(["shapes", model, "--concurrency", "8"]) == 0
    out, err = capsys.readouterr()
    assert {shape.name for shape in load_index().shapes} <= {line.split(" ")[0] for line in out.splitlines()}
    assert "Pick: VM.GPU.A10.2, at $4.00 an hour\nvLLM: --tensor-parallel-size 2 " in out
    assert not err


def test_json_is_alone_on_stdout(model, tmp_path, capsys):
    changes = {"BM.GPU.B200.8": None}
    (tmp_path / "index.json").write_text(json.dumps(changes))
    flags = ["--optimize", "performance", "--context-length", "100", "--shape-index", str(tmp_path / "index.json")]
    assert main(["shapes", model, "--json", *flags]) == 0
    out, err = capsys.readouterr()
    assert json.loads(out) == choose(model, optimize="performance", context_length=100, shape_index=changes)
    assert "too old for vLLM" in err
    assert json.loads(out)["shape"] == "BM.GPU.H200.8"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--weight-bytes", str(10**13)], "error: No shape fits"),
        (["--concurrency", "0"], "error: concurrency"),
        (["--shape-index", "no-such-index.json"], "error: shape_index"),
    ],
)
def test_failures_exit_with_2_and_print_no_json(model, capsys, flags, message):
    assert main(["shapes", model, "--json", *flags]) == 2
    out, err = capsys.readouterr()
    assert not out
    assert err.splitlines()[-1].startswith(message)


def test_names_cannot_control_the_terminal(model, tmp_path, capsys):
    (tmp_path / "index.json").write_text(json.dumps({"VM.GPU.A10.1": {"note": "\x1b[2J"}}))
    assert main(["shapes", model, "--shape-index", str(tmp_path / "index.json")]) == 0
    assert "\x1b" not in "".join(capsys.readouterr())


def test_needs_neither_airflow_nor_the_oci_sdk(model):
    script = (
        "import sys; from airflow_provider_llm._cli.main import main;"
        "assert main(sys.argv[1:]) == 0; assert not {'airflow', 'oci'} & set(sys.modules)"
    )
    done = subprocess.run([sys.executable, "-c", script, "shapes", model], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
