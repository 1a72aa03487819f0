import gzip
import json
from pathlib import Path

import pytest

from airflow_provider_llm._cli.main import main
from airflow_provider_llm._cli.results import SERVICES
from airflow_provider_llm._formats.result_files import LINE_PARSERS
from tests.harness import read_output


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def line(id_, text):
    body = {"choices": [{"message": {"content": text}, "finish_reason": "stop"}]}
    return json.dumps({"custom_id": id_, "response": {"status_code": 200, "body": body}}) + "\n"


def convert(*arguments, service="openai"):
    return main(["results", *arguments, "--service", service, "--destination", "out"])


def column(name):
    return read_output("out")[name].to_pylist()


def test_every_format_is_on_offer():
    assert set(SERVICES) == set(LINE_PARSERS)


def test_files_become_one_table_and_a_failed_request_is_only_a_row(capsys):
    Path("a.jsonl").write_text(line("a", "yes") + json.dumps({"custom_id": "b", "error": {"message": "No."}}))
    Path("b.jsonl.gz").write_bytes(gzip.compress(line("c", "\x1b[2J").encode()))
    Path("manifest.json.out").write_text("{}")
    assert convert("a.jsonl", "b.jsonl.gz", "a.jsonl", "manifest.json.out") == 0
    assert (column("id"), column("answer")) == (["a", "b", "c"], ["yes", None, "\x1b[2J"])
    assert "3 (2 ok, 1 error)" in capsys.readouterr().out


def test_an_unreadable_line_is_a_row_and_fails_the_command(capsys):
    name = "\x1b[2J.jsonl"
    Path(name).write_text(line("a", "yes") + line("b", "cut")[:30] + "\n" + line("c", "no"))
    assert convert(name, "--json") == 1
    out, err = capsys.readouterr()
    assert (column("id"), column("answer_status")) == (["a", "b", "c"], ["ok", "error", "ok"])
    assert json.loads(out)["unreadable_lines"] == 1
    assert "line 2" in err
    assert "\x1b" not in out + err


def test_a_cut_archive_leaves_the_earlier_table(capsys):
    Path("a.jsonl").write_text(line("a", "yes"))
    Path("cut.jsonl.gz").write_bytes(gzip.compress(line("b", "no").encode())[:-12])
    assert (convert("a.jsonl"), convert("cut.jsonl.gz")) == (0, 1)
    assert "cut.jsonl.gz cannot be read" in capsys.readouterr().err
    assert column("id") == ["a"]


@pytest.mark.parametrize("name", ["missing.jsonl", ".", "out/a.jsonl"])
def test_bad_input_writes_nothing(name):
    Path("out").mkdir()
    Path("out/a.jsonl").write_text(line("a", "yes"))
    assert convert(name) == 2
    assert [file.name for file in Path("out").iterdir()] == ["a.jsonl"]
