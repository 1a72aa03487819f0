"""`airflow-llm run` with sql://CONN_ID/TABLE."""

import json

import pytest

from airflow_provider_llm._cli.main import main
from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm.testing import BedrockStandIn
from tests.harness import read_output

SOURCE = "sql://sqlite/tickets"
INTO_TABLE = ["--destination", "sql://sqlite/triage", "--key", "shop, id"]


@pytest.fixture
def run(sqlite, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("AIRFLOW_LLM_HOME", str(tmp_path / "home"))
    sqlite.run(
        "CREATE TABLE tickets (shop text, id integer, text text, version integer)",
        "INSERT INTO tickets VALUES ('a', 2, 'two', 1), ('a', 1, 'one', 1), ('b', 1, 'three', 1)",
    )
    with BedrockStandIn() as service:
        monkeypatch.setenv("AWS_ENDPOINT_URL", service.url)
        model = ["--model", service.model, "--options", json.dumps(service.options)]
        yield lambda source, *flags: main(["run", source, "--prompt", "{{ row.text }}", *model, *flags])


def answers(db):
    return [answer for (answer,) in db.run("SELECT answer FROM triage ORDER BY shop, id")]


def test_a_table_is_read_in_the_order_of_its_key(run):
    assert run(SOURCE, "--key", "shop,id", "--destination", "out") == 0
    assert read_output("out")["answer"].to_pylist() == ["echo: one", "echo: two", "echo: three"]


def test_a_table_is_written(run, sqlite, capsys):
    assert run(SOURCE, *INTO_TABLE) == 0
    assert answers(sqlite) == ["echo: one", "echo: two", "echo: three"]
    assert "Output:  sql://sqlite/triage" in capsys.readouterr().out


@pytest.mark.parametrize("column", [[], ["version"]])
def test_an_incremental_night_follows_the_source(run, sqlite, capsys, column):
    night = [SOURCE, *INTO_TABLE, "--incremental", *column, "--delete-missing"]
    assert run(*night) == 0
    assert "Table:   3 added\n" in capsys.readouterr().out
    sqlite.run("UPDATE tickets SET text = 'new', version = 2 WHERE id = 2", "DELETE FROM tickets WHERE shop = 'b'")
    assert run(*night) == 0
    assert "Table:   1 unchanged, 1 rewritten, 1 deleted\n" in capsys.readouterr().out
    assert answers(sqlite) == ["echo: one", "echo: new"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([SOURCE, "--destination", "out"], "--key is missing"),
        ([SOURCE, "--destination", "out", "--key", ","], "--key is missing"),
        (["in.csv", "--destination", "out", "--key", "id"], "--key needs"),
        (["sql://sqlite", *INTO_TABLE], "must read sql://CONN_ID/TABLE"),
        (["sql://me:dummy-secret@db/tickets", *INTO_TABLE], "must read sql://CONN_ID/TABLE"),
        ([SOURCE, "--destination", "out", "--key", "id", "--delete-missing"], "--delete-missing needs"),
        ([SOURCE, "--destination", "out", "--key", "id", "--incremental"], "incremental needs an SQLTable"),
        ([SOURCE, *INTO_TABLE, "--delete-missing", "--limit", "1"], "cannot be used with limit"),
    ],
)
def test_bad_input_is_refused(run, capsys, arguments, message):
    assert run(*arguments) == 2
    error = " ".join(capsys.readouterr().err.split())
    assert message in error
    assert "dummy-secret" not in error


def test_the_summary_counts_a_tables_rows_only_if_the_receipt_does():
    receipt = dict.fromkeys(["rows", "sent", "resent", "reused", "input_tokens", "output_tokens", "cost_usd"], 0)
    receipt |= {"counts": {}, "jobs": [], "destination": "out"}
    assert "Table" not in summary(receipt)
    counted = summary(receipt | {"unchanged": 1200, "added": 0, "left": 2, "remembered_failures": 1})
    assert "Table:   1,200 unchanged, 2 left as others changed them, 1 had failed before\n" in counted
