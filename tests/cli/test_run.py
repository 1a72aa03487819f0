import json
import signal
import subprocess
import sys
import threading
from pathlib import Path

import pytest

from airflow_provider_llm._cli.main import main
from airflow_provider_llm._cli.terminal import plain_console, printable
from airflow_provider_llm.testing import BedrockStandIn, Reply
from tests.harness import read_output

PROGRAM = [sys.executable, "-m", "airflow_provider_llm._cli"]
RUN = ["run", "in.csv", "--prompt", "{{ row.text }}", "--destination", "out"]


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRFLOW_LLM_HOME", str(tmp_path / "home"))
    write_tickets(3)


@pytest.fixture
def service(monkeypatch):
    with BedrockStandIn() as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        yield service


def write_tickets(count):
    Path("in.csv").write_text("id,text\n" + "".join(f"{n},ticket {n}\n" for n in range(count)))


def command(service, *more):
    return [*RUN, "--model", service.model, "--options", json.dumps(service.options), *more]


def answers():
    return read_output("out")["answer"].to_pylist()


def test_answers_are_written_and_reused_for_another_destination(service, capsys):
    assert main(command(service)) == 0
    assert answers() == [f"echo: ticket {n}" for n in range(3)]
    assert "3 sent, 0 reused" in capsys.readouterr().out

    assert main(command(service, "--destination", "b", "--output-format=jsonl", "--output-column=said", "--json")) == 0
    assert json.loads(capsys.readouterr().out)["reused"] == service.bill.total == 3
    assert json.loads(Path("b/answers-000000.jsonl").read_text().splitlines()[0])["said"] == "echo: ticket 0"
    assert Path("home/work/store").is_dir()


def test_choices_reach_the_model_as_they_are(service):
    service.respond = lambda call: '{"label": "50{% off"}'
    assert main(command(service, "--choices", "{{ 7 * 7 }}, 50{% off", "--system", "Be brief.", "--limit", "1")) == 0
    assert answers() == ["50{% off"]
    assert service.calls[0].system.startswith("Be brief.\n\nAnswer with one of these labels: {{ 7 * 7 }}, 50{% off.")


def test_an_estimate_sends_and_writes_nothing(service, capsys):
    assert main(command(service, "--estimate-only")) == 0
    assert "3 to send" in capsys.readouterr().out
    assert service.bill.total == 0
    assert not Path("out").exists()


def test_failed_rows_exit_1_with_a_receipt_and_can_be_retried(service, capsys):
    service.respond = lambda call: Reply("no", finish="refusal") if call.prompt == "ticket 1" else "yes"
    assert main(command(service, "--json")) == 1
    printed = capsys.readouterr()
    assert json.loads(printed.out)["counts"]["refused"] == 1
    assert "error: 1 of 3 rows failed" in printed.err

    service.respond = lambda call: "at last"
    assert main(command(service, "--retry-failed")) == 0
    assert answers() == ["yes", "at last", "yes"]


def test_nothing_is_sent_over_the_budget(service, capsys):
    assert main(command(service, "--max-cost-usd", "0.0000001")) != 0
    assert "max_cost_usd" in capsys.readouterr().err
    assert service.bill.total == 0


@pytest.mark.parametrize(
    ("more", "cause"),
    [
        (["--prompt", "{{ row.body }}"], "body"),
        (["--prompt", "{{ row.text"], "template is broken"),
        (["--model", "nowhere:x"], "Unknown service"),
        (["--source-options", '{"colour": 1}'], "colour"),
        (["--max-tokens", "0"], "max_tokens"),
        (["--destination", "."], "overlaps the source"),
    ],
)
def test_bad_input_exits_2_with_one_line(service, capsys, more, cause):
    assert main(command(service, *more)) == 2
    [line] = capsys.readouterr().err.splitlines()
    assert cause in line
    assert service.bill.total == 0


@pytest.mark.parametrize("more", [["--options", "{"], ["--options", "[]"], ["--choices", "a,a"], ["--work-dir", ""]])
def test_a_malformed_flag_is_named(capsys, more):
    with pytest.raises(SystemExit, match="2"):
        main([*RUN, *more])
    assert f"argument {more[0]}" in capsys.readouterr().err


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_stopped_command_leaves_its_job_for_the_next(service, number):
    write_tickets(100)
    service.hold()
    created = threading.Event()
    service.after("create", created.set)
    with subprocess.Popen([*PROGRAM, *command(service)], stderr=subprocess.PIPE, text=True) as process:
        assert created.wait(60)
        process.send_signal(number)
        last_line = process.communicate(timeout=60)[1].splitlines()[-1]
    assert process.returncode == 130
    assert "run the same command" in last_line
    assert service.jobs[0].id in last_line

    service.release()
    assert main(command(service)) == 0
    assert answers() == [f"echo: ticket {n}" for n in range(100)]
    assert service.bill.total == 100


@pytest.mark.slow
@pytest.mark.sweep
def test_an_airflow_connection_is_used_and_stdout_stays_json(service, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_MINE", json.dumps(service.connection))
    done = subprocess.run([*PROGRAM, *command(service, "--conn-id", "mine", "--json")], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout)["sent"] == service.bill.total == 3


@pytest.mark.slow
@pytest.mark.sweep
def test_the_default_model_picks_a_choice_without_importing_airflow():
    pytest.importorskip("mistralrs")
    script = "import sys; from airflow_provider_llm._cli.main import main; sys.exit(main() or 'airflow' in sys.modules)"
    done = subprocess.run([sys.executable, "-c", script, *RUN, "--choices", "up,down"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert [answer in ("up", "down") for answer in answers()] == [True] * 3


def test_printed_text_is_neither_control_codes_nor_markup(capsys):
    plain_console().print(printable("\x1b[2J[/red] :smile:\r\n\x9b\u202eé"))
    assert capsys.readouterr().out == "\\x1b[2J[/red] :smile: \\x9b\\u202eé\n"
