"""Query with tables=, and a Query as a task's argument."""

import copy
import json
import subprocess
import sys
from datetime import UTC, datetime
from decimal import Decimal
from uuid import uuid4

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from airflow.sdk import DAG, task
from airflow.serialization.serialized_objects import DagSerialization

from airflow_provider_llm import LLMTableOperator, LLMTableTaskGroup, Query, SQLTable, run_table
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.sources.batches import Batch, Member, Readable
from airflow_provider_llm._core.sources.source import Source
from airflow_provider_llm._core.sources.sql import over_sources
from tests.harness import TaskInstance, Triage, run_task, tickets

JOB = {"prompt": "{{ row.text }}", "destination": "/out"}
ROWS = [{"text": "private {{ 6 * 7 }}"}]


@pytest.fixture
def ask(memory):
    def ask(source, **changes):
        arguments = memory.arguments(source, **changes)
        del arguments["task_id"]
        return run_table(**arguments)

    return ask


def texts(result):
    return result.to_arrow()["text"].to_pylist()


def test_files_frames_rows_and_databases_are_joined(ask, sqlite, tmp_path):
    (tmp_path / "a.csv").write_text("id;a\n1;file\n2;other\n")
    tables = {
        "a": tmp_path / "a.csv",
        "b": pd.DataFrame({"id": [1], "b": ["pandas"]}),
        "c": pl.DataFrame({"id": [1], "c": ["polars"]}),
        "d": iter([{"id": 1, "d": "iterator"}]),
        'odd "e"': Query("SELECT 1 AS id, 'sqlite' AS e", conn_id="sqlite"),
    }
    sql = '''SELECT concat_ws(' ', a.a, b.b, c.c, d.d, again.d, e, $end) AS text FROM a JOIN b ON a.id::INT = b.id,
        c, d, d AS again, "odd ""e"""'''
    result = ask(Query(sql, tables=tables, parameters={"end": "'"}))
    assert texts(result) == ["file pandas polars iterator iterator sqlite '"]


def test_an_earlier_output_is_filtered_by_its_answers(ask, memory, tmp_path):
    memory.service.respond = lambda call: json.dumps({"category": "billing", "urgent": call.prompt.endswith("1")})
    first = ask(tickets(12), output_type=Triage, destination=tmp_path / "first").receipt
    query = Query("SELECT id, text FROM t WHERE answer.urgent", tables={"t": first})
    assert texts(ask(query)) == ["ticket 1", "ticket 11"]
    with pytest.raises(InputError, match="overlaps the source"):
        ask(query, destination=tmp_path / "first")


def test_groups_come_out_the_same_each_time(ask):
    table = pa.table({"n": range(300_000)})
    sql = "SELECT md5(string_agg(n)) || sum(1 / (n + 1)) AS text FROM t GROUP BY n % 7"
    first, second = (ask(Query(sql, tables={"t": table})) for _ in range(2))
    assert (texts(second), second.receipt["sent"]) == (texts(first), 0)


@pytest.mark.slow
@pytest.mark.sweep
def test_groups_that_cannot_wait_on_disk_get_more_memory(ask, monkeypatch, caplog):
    monkeypatch.setitem(over_sources._SETTINGS, "memory_limit", "30MB")
    sql = "SELECT len(array_to_string(list(repeat(text, 8)), ''))::TEXT AS text FROM t, range(1000000) GROUP BY id"
    assert texts(ask(Query(sql, tables={"t": tickets(1)}))) == ["64000000"]
    assert "runs again" in caplog.text


def test_groups_never_get_the_machines_memory(ask, monkeypatch):
    monkeypatch.setitem(over_sources._SETTINGS, "memory_limit", "30MB")
    monkeypatch.setattr(over_sources, "_MOST_MEMORY", "40MB", raising=False)
    sql = "SELECT md5(string_agg(repeat(text, 1000))) AS text FROM t, range(10000) GROUP BY id"
    with pytest.raises(LLMError, match="make the groups smaller"):
        ask(Query(sql, tables={"t": tickets(1)}))


def test_a_batch_is_let_go_once_it_is_loaded(tmp_path):
    held = []

    def batches():
        for _ in range(8):
            held.append(pa.total_allocated_bytes())
            yield Batch(pa.table({"text": ["x" * 1000] * 6000}), {})

    source = Source([Member("t", Readable(pa.schema({"text": pa.string()}), batches), {})])
    assert len(over_sources.query_tables("FROM t WHERE text = ''", None, {"t": source}, tmp_path, None).read_all()) == 0
    assert held[-1] - held[3] < 6_000_000


def test_types_pass_through(ask):
    table = pa.table(
        {
            "text": ["a"],
            "price": [Decimal("1.50")],
            "at": pa.array([datetime(2026, 1, 1, tzinfo=UTC)], pa.timestamp("us", "UTC")),
            "id": pa.array([uuid4().bytes], pa.uuid()),
            "json": pa.array(['{"a": 1}'], pa.json_()),
            "span": pa.array([10**12], pa.duration("us")),
            "nested": [{"tags": ["x", None]}],
        }
    )
    for where, rows in (("true", 1), ("false", 0)):
        result = ask(Query(f"FROM t WHERE {where}", tables={"t": table})).to_arrow()
        assert result.select(table.column_names) == table.slice(0, rows)


def test_a_day_without_rows_is_no_failure(ask):
    assert len(ask(Query("SELECT text FROM t WHERE id > 1", tables={"t": []})).to_arrow()) == 0


def test_a_pivot_is_one_statement(ask):
    result = ask(Query("PIVOT t ON id USING count(*) GROUP BY text;", tables={"t": tickets(2)}))
    assert sorted(texts(result)) == ["ticket 0", "ticket 1"]


@pytest.mark.parametrize(
    ("sql", "cause"),
    [
        ("FROM read_csv('{file}')", "only the tables that it is given"),
        ("FROM '{file}'", "only the tables that it is given|does not exist"),
        ("FROM glob('{file}*')", "only the tables that it is given"),
        ("FROM ROWS_ELSEWHERE", "does not exist"),
        ("ATTACH '{file}.db'", "one statement that returns rows"),
        ("SET enable_external_access = true; FROM t", "one statement that returns rows"),
        ("SELECT nothing FROM t", "nothing"),
    ],
)
def test_only_the_given_tables_can_be_read(ask, memory, tmp_path, sql, cause):
    (file := tmp_path / "other.csv").write_text("text\nprivate\n")
    with pytest.raises(InputError, match=cause) as caught:
        ask(Query(sql.format(file=file), tables={"t": ROWS}))
    assert "private" not in str(caught.value)
    assert not memory.service.jobs


@pytest.mark.slow
@pytest.mark.sweep
def test_airflow_is_not_imported_without_a_connection(tmp_path):
    program = f"""
import sys, time, pytest
from airflow_provider_llm import Query, run_table
from tests.memory_service import MemoryService
model = MemoryService(time.time).install(pytest.MonkeyPatch()).model
query = Query("FROM t", tables={{"t": [{{"text": "a"}}]}})
run_table(query, prompt="{{{{ row.text }}}}", model=model, mode="live", work_dir={str(tmp_path)!r})
assert "airflow" not in sys.modules
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        (Query("SELECT 1"), "either conn_id"),
        (Query("SELECT 1", conn_id="a", tables={"t": ROWS}), "either conn_id"),
        (Query(" ", conn_id="a"), "sql must be a text"),
        (Query("delete from t", conn_id="a"), "not DELETE"),
        (Query("SELECT {{ ds }}", conn_id="a", parameters="private"), "dict or a list, not str"),
        (Query("SELECT 1", tables=ROWS), "dict of names"),
        (Query("SELECT 1", tables={"t": ROWS, "T": ROWS}), "letter case"),
        (Query("SELECT 1", tables={"t": ROWS[0]}), "table 't': source must be"),
        (SQLTable("a..b", conn_id="a", key="id"), "not a table's name"),
        (SQLTable("{{ params.table }}", conn_id="a", key=[]), "key must be"),
    ],
)
@pytest.mark.parametrize("build", [LLMTableOperator, LLMTableOperator.partial])
def test_a_bad_argument_is_refused_when_the_dag_is_parsed(build, source, cause):
    with pytest.raises(InputError, match=f"Task a: .*{cause}") as caught:
        build(task_id="a", source=source, **JOB)
    assert "private" not in str(caught.value)


def test_every_form_of_task_follows_its_tables_and_stores_no_rows():
    with DAG("forms") as dag:
        first = LLMTableOperator(task_id="first", source="/in", **JOB)
        query = Query("FROM a, b", tables={"a": Query("FROM c", tables={"c": first.output}), "b": ROWS})
        LLMTableOperator(task_id="plain", source=query, **JOB)
        LLMTableOperator.partial(task_id="partial", source=query, **JOB).expand(limit=[1])
        LLMTableOperator.partial(task_id="expand", **JOB).expand(source=[query])
        LLMTableOperator.partial(task_id="kwargs", **JOB).expand_kwargs([{"source": query}])
        LLMTableTaskGroup("group", source=query, **JOB)
        task.llm_table(task_id="decorated", **JOB)(lambda given: given)(query)
    assert first.downstream_task_ids == {"plain", "partial", "expand", "kwargs", "group.plan", "decorated"}
    stored = json.dumps(DagSerialization.to_dict(copy.deepcopy(dag)))
    assert "<1 row>" in stored
    assert "private" not in stored
    assert " at 0x" not in stored


def test_rows_are_never_rendered_and_the_query_is_left_as_it_was(memory):
    class Pulling(TaskInstance):
        def xcom_pull(self, *args, **kwargs):
            return ROWS

    with DAG("upstream"):
        rows = task(task_id="rows")(lambda: ROWS)()
        sql = "FROM a UNION ALL FROM b UNION ALL SELECT $day"
        query = Query(sql, tables={"a": ROWS, "b": rows}, parameters={"day": "{{ ds }}"})
        pulling = Pulling("triage")
        pulling.task = memory.task(query)
        run_task(pulling.task, pulling)
    assert [row["text"] for row in memory.rows] == [ROWS[0]["text"], ROWS[0]["text"], "2026-01-01"]
    assert query.parameters == {"day": "{{ ds }}"}


def test_a_mapped_query_is_rendered(memory):
    arguments = memory.arguments(None, destination=str(memory.destination))
    del arguments["source"]
    with DAG("mapped"):
        queries = [Query(f"SELECT '{n} {{{{ ds }}}}' AS text", tables={"t": ROWS}) for n in range(2)]
        mapped = LLMTableOperator.partial(**arguments).expand(source=queries)
    context = {"ti": TaskInstance("triage", map_index=1), "ds": "today", "params": {}}
    context["ti"].task = context["task"] = mapped
    context["dag"] = mapped.dag
    context["dag_run"] = type("DagRun", (), {"conf": {}})
    mapped.render_template_fields(context)
    context["task"].execute(context)
    assert [row["text"] for row in memory.rows] == ["1 today"]


def test_a_function_s_query_renders_what_its_author_wrote_and_no_other_text(memory):
    arguments = memory.arguments(None, destination=str(memory.destination))
    del arguments["source"]

    @task.llm_table(**arguments)
    def pick(rows):
        parameters = {"day": "{{ ds }}", "said": rows[0]["text"].upper()}
        return Query(
            "SELECT concat_ws(' ', $day, $said, text) AS text FROM t", tables={"t": rows}, parameters=parameters
        )

    with DAG("decorated"):
        run_task(lambda: pick(ROWS).operator)
    assert memory.rows[0]["text"] == "2026-01-01 PRIVATE {{ 6 * 7 }} private {{ 6 * 7 }}"


def test_source_options_read_the_files_and_split_the_result(ask, tmp_path):
    (folder := tmp_path / "documents").mkdir()
    (folder / "a.txt").write_text("One two. Three four.")
    (folder / "b.txt").write_text("Left out.")
    options = {"format": "files", "split": {"column": "text", "max_chars": 12}}
    query = Query("FROM documents WHERE path LIKE '%a.txt'", tables={"documents": folder})
    assert [text.strip() for text in texts(ask(query, source_options=options))] == ["One two.", "Three four."]
