"""An SQLTable behind each runtime, and what only one database has."""

import json
import sqlite3
from datetime import timedelta

import pyarrow as pa
import pytest
from airflow.sdk import DAG
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm import (
    LLMBatchCreateOperator,
    LLMBatchResultsOperator,
    LLMTableTaskGroup,
    SQLTable,
    run_table,
)
from airflow_provider_llm._airflow.lineage import dataset_name
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.output.sql.columns import declared_column
from airflow_provider_llm._core.output.sql.dialects import DIALECTS
from airflow_provider_llm._core.output.sql.sink import TableSink
from airflow_provider_llm._core.output.sql.values import fitted
from airflow_provider_llm.operators import task_group
from airflow_provider_llm.testing import OpenAIStandIn, Reply
from tests.core.sql.conftest import heavy
from tests.core.sql.runs import FAILURES, Night
from tests.harness import Bench, TaskInstance, execute, tickets

TABLE = SQLTable("triage", conn_id="sqlite", key="id")
ANSWERS = [(0, "echo: ticket 0"), (1, "echo: ticket 1")]


def three_tasks(bench, rows, **results):
    with DAG("support_tickets"):
        create = LLMBatchCreateOperator(**bench.arguments(rows))
        write = LLMBatchResultsOperator(task_id="results", job=create.output, destination=TABLE, **results)
    write.job = execute(lambda: create)
    return execute(lambda: write)


def test_three_tasks_refuse_a_bad_key_before_the_first_buys(memory, sqlite):
    with pytest.raises(FAILURES, match="repeated"):
        three_tasks(memory, tickets(2) * 2)
    assert (memory.service.bill.total, sqlite.run("SELECT name FROM sqlite_master")) == (0, [])
    three_tasks(memory, tickets(2))
    assert sqlite.run("SELECT id, answer FROM triage") == ANSWERS


def test_the_results_tasks_own_limit_withholds_the_table(memory, sqlite):
    memory.service.respond = lambda call: Reply(finish="refusal") if call.prompt.endswith(" 7") else "fine"
    with pytest.raises(FAILURES, match="was not written"):
        three_tasks(memory, tickets(200), max_failed_fraction=0)
    assert sqlite.run("SELECT name FROM sqlite_master") == []


@heavy
def test_snowflake_takes_typed_values_and_keeps_unchanged_rows(memory, snowflake):
    night = Night(memory, snowflake)
    for text in ("first", "second"):
        night.run([{"id": 1, "text": "same", "tags": ["a"]}, {"id": 2, "text": text, "tags": None}])
    assert night.read("answer, answer_reused") == [("echo: same", False), ("echo: second", False)]


def test_the_task_group(memory, sqlite):
    arguments = memory.arguments(tickets(2), destination=SQLTable("{{ 'triage' }}", conn_id="sqlite", key="id"))
    with DAG("support_tickets") as dag:
        LLMTableTaskGroup(arguments.pop("task_id"), **arguments)
    ti, merge = TaskInstance("triage.plan"), dag.get_task("triage.merge")
    [parts] = execute(lambda: dag.get_task("triage.plan"), ti)
    merge.job = ti.xcoms["job"]
    execute(lambda: task_group._Work(task_id="work", job=merge.job, parts=parts))
    assert execute(lambda: merge)["destination"] == "sql://sqlite/triage"
    assert sqlite.run("SELECT id, answer FROM triage") == ANSWERS


def test_run_table_and_its_receipt_as_the_next_source(memory, sqlite):
    arguments = memory.arguments(tickets(2))
    del arguments["task_id"]
    result = run_table(**arguments, destination=TABLE)
    assert sqlite.run("SELECT id, answer FROM triage") == ANSWERS
    second = run_table(**arguments | {"source": result.receipt, "prompt": "{{ row.answer }}"}, output_column="again")
    assert second.to_arrow()["again"].to_pylist() == [f"echo: {answer}" for _, answer in ANSWERS]


def test_another_database_is_refused():
    with pytest.raises(InputError, match=r"oracle database.* can be written in Postgres, MySQL"):
        TableSink(TABLE, Database("sqlite", "oracle", list))


@pytest.mark.parametrize(
    ("fields", "name", "dataset"),
    [
        ({"conn_type": "postgres", "schema": "dw"}, "Triage", ("postgres://127.0.0.1:5432", "dw.public.triage")),
        ({"conn_type": "postgres", "schema": "dw", "port": 1}, "a.b", ("postgres://127.0.0.1:1", "dw.a.b")),
        ({"conn_type": "mysql", "schema": "dw"}, "other.triage", ("mysql://127.0.0.1:3306", "other.triage")),
    ],
)
def test_lineage_names(monkeypatch, fields, name, dataset):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps({"host": "127.0.0.1", **fields}))
    table = SQLTable(name, conn_id="warehouse", key="id")
    assert dataset_name(table) == dataset_name({"destination": str(table)}) == dataset


@settings(max_examples=40)
@given(st.lists(st.none() | st.text(st.sampled_from('a\0\\u0"')), min_size=1, max_size=4))
def test_json_for_postgres_loses_only_its_nuls(texts):
    values = fitted(pa.array([{"v": text} for text in texts]), declared_column("j", "jsonb"), DIALECTS["postgresql"])
    assert [json.loads(value)["v"] for value in values.to_pylist()] == [t and t.replace("\0", "\ufffd") for t in texts]


def test_a_constraints_error_quotes_no_row(memory, sqlite):
    sqlite.run(
        "CREATE TABLE triage (id INTEGER)",
        "CREATE TRIGGER no BEFORE INSERT ON triage BEGIN SELECT RAISE(ABORT, 'ticket 0'); END",
    )
    with pytest.raises(FAILURES, match=sqlite3.IntegrityError.__name__) as caught:
        memory.run(tickets(1), destination=TABLE)
    assert "ticket 0" not in str(caught.value)


@heavy
def test_embeddings_go_to_the_users_pgvector_column(postgres, tmp_path, monkeypatch):
    postgres.run("CREATE EXTENSION vector", "CREATE TABLE triage (id int PRIMARY KEY, answer vector(4))")
    with OpenAIStandIn() as service:
        night = Night(Bench(service, tmp_path, monkeypatch), postgres)
        job = {"task": "embedding", "model": "openai:text-embedding-3-small", "mode": "live"}
        night.refuses(tickets(2), r"vector\(4\).*lists of 8", request_params={"dimensions": 8}, **job)
        versions = set()
        for name in ("triage", "plain", "triage"):
            night.run(tickets(2), name=name, request_params={"dimensions": 4}, **job)
            versions.update(night.read("xmin::text"))
    assert len(versions) == 1
    distances = "SELECT triage.answer <-> plain.answer::vector FROM triage JOIN plain USING (id)"
    assert postgres.run(distances) == [(0,), (0,)]


@heavy
def test_a_user_who_may_only_read_is_refused(memory, postgres, monkeypatch):
    night = Night(memory, postgres)
    night.run(tickets(1))
    postgres.run("CREATE ROLE reader LOGIN", "GRANT SELECT, INSERT ON triage TO reader")
    monkeypatch.setenv("AIRFLOW_CONN_POSTGRES", json.dumps(postgres.fields | {"login": "reader"}))
    night.refuses(tickets(2), "permission denied for table triage")
    night.refuses(tickets(2), "permission denied for schema public", name="new")


@heavy
@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_postgres_own_types_in_the_users_table(memory, postgres, driver):
    fields = {
        "host": "127.0.0.1",
        "port": postgres.fields["port"],
        "user": "tester",
        "dbname": postgres.fields["schema"],
    }
    database = Database("postgres", "postgresql", lambda: __import__(driver).connect(**fields))
    memory._monkeypatch.setattr("airflow_provider_llm._airflow.access.database_of", lambda *_: database)
    postgres.run(
        "CREATE TYPE mood AS ENUM ('echo: a', 'it''s')",
        "CREATE TABLE triage (id int GENERATED ALWAYS AS IDENTITY, ip inet, wait interval, doc json, n smallint[], "
        "answer mood, twice int GENERATED ALWAYS AS (id * 2) STORED, price numeric(4,1))",
    )
    night = Night(memory, postgres)
    row = {"id": 1, "text": "a", "ip": "127.0.0.1", "wait": timedelta(1, 2), "doc": "{}", "n": [1, None], "twice": 0}
    night.refuses([row | {"ip": "nowhere"}], "refused the rows")
    night.refuses([row | {"price": 1000}], "cannot hold some")
    for _ in range(2):
        night.run([row, row | {"id": 2, "text": "b", "n": []}], max_failed_fraction=0.5)
    assert night.read("host(ip), wait, doc, n, answer::text, twice") == [
        ("127.0.0.1", timedelta(1, 2), {}, [1, None], "echo: a", 2),
        ("127.0.0.1", timedelta(1, 2), {}, [], None, 4),
    ]
