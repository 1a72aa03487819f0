"""A row's prompt depends on that row alone."""

import json
from datetime import UTC, datetime, timedelta, timezone
from decimal import Decimal

import pandas as pd
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm._core.planning.printing import Skip
from airflow_provider_llm._core.planning.prompts import Prompter, Row
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location

NOON = datetime(2026, 3, 1, 12, tzinfo=UTC)
LEAVES = st.none() | st.booleans() | st.integers(-2, 2) | st.sampled_from([1.0, 0.5, 2**60, 2**70, "a", "1"])
LEAVES |= st.sampled_from([Decimal("1.5"), Decimal("2.250"), NOON, NOON.astimezone(timezone(timedelta(hours=2)))])
VALUES = st.recursive(
    LEAVES, lambda v: st.lists(v, max_size=2) | st.dictionaries(st.sampled_from("xy"), v, min_size=1), max_leaves=3
)
ROWS = st.lists(st.dictionaries(st.sampled_from("ab"), VALUES, min_size=1), min_size=2, max_size=4)


def opened(source):
    return open_source(source, needed=(), scratch=None, options=SourceOptions())


def asked(prompt, source):
    prompter = Prompter(prompt)

    def text(row):
        try:
            return prompter(row)[1]
        except Skip:
            return None

    return [text(row) for batch in opened(source).batches(own=True) for row in prompter.rows(batch.table)]


@settings(max_examples=200, derandomize=True, deadline=None)
@given(ROWS, st.sampled_from(["{{ row | tojson }}", "{{ row }}"]))
def test_a_row_is_asked_about_as_its_table_of_one_row_would_be(rows, prompt):
    def alone(row):
        [batch] = opened([row]).batches()  # without the hidden columns, as every release has read it
        try:
            return Prompter(prompt)(Row(batch.table.to_pylist()[0]))[1]
        except Skip:
            return None

    assert asked(prompt, rows) == list(map(alone, rows))


def as_jsonl(rows, folder):
    (folder / "in.jsonl").write_text("\n".join(map(json.dumps, rows)))
    return str(folder / "in.jsonl")


def as_files(rows, folder):
    (folder / "in").mkdir(exist_ok=True)
    for number, row in enumerate(rows):
        pq.write_table(pa.Table.from_pylist([row]), folder / f"in/{number}.parquet")
    return str(folder / "in")


SOURCES = {
    "list": lambda rows, folder: rows,
    "jsonl": as_jsonl,
    "files": as_files,
    "pandas": lambda rows, folder: pd.DataFrame(rows, dtype=object),
}


@pytest.mark.parametrize("options", [{}, {"split": {"max_chars": 9}}], ids=["whole", "split"])
@pytest.mark.parametrize("source", SOURCES.values(), ids=SOURCES)
def test_one_more_row_buys_one_more_answer(memory, source, options):
    rows = [{"text": "a", "n": n, "order": {"id": n}} for n in range(3)]
    job = {
        "prompt": "{{ row.n }} {{ row.order | tojson }}{{ row.order.note | default('') }}",
        "source_options": options,
    }
    memory.run(source(rows, memory.folder), **job)
    memory.next_day()
    rows.append({"text": "a", "n": 0.5, "order": {"note": "!", "id": 3}})
    assert memory.run(source(rows, memory.folder), **job)["sent"] == 1
    assert (memory.column("answer")[1], str(memory.column("n"))) == ('echo: 1 {"id": 1}', "[0.0, 1.0, 2.0, 0.5]")
    assert not [name for name in memory.rows[0] if name.startswith("own")]


def test_a_column_that_only_other_rows_have_is_null_but_not_listed(tmp_path):
    rows = [{"a": 1}, {"b": "x", "a": 2}]
    for source in (rows, Location.local(as_files(rows, tmp_path))):
        assert asked(lambda row: f"{json.dumps(row)} {row.b or '-'}", source) == ['{"a": 1} -', '{"b": "x", "a": 2} x']
        assert asked(lambda row: "<" + row.b, source) == [None, "<x"]


def test_an_uneven_column_that_is_not_used_leaves_the_shortcut_open():
    [batch] = opened([{"text": "a", "n": 1}, {"text": "b", "n": 0.5, "more": 1}]).batches(own=True)
    assert Prompter("{{ row.text }}").in_bulk(batch.table)[:2] == (None, ["a", "b"])
