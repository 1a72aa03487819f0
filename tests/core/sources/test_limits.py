"""Batch sizes, flat memory and the stated limits."""

import gzip
import json
import subprocess
import sys

import pyarrow as pa
import pytest

from airflow_provider_llm._core.sources import limits

READER = """
import json, pathlib, resource, sys
resource.setrlimit(resource.RLIMIT_DATA, (2**30, 2**30))
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location
path = pathlib.Path(sys.argv[1])
try:
    source = open_source(Location.local(path), needed=["text"], scratch=path.parent, options=SourceOptions())
    outcome = sum(batch.table.num_rows for batch in source.batches())
except InputError as error:
    outcome = str(error)
# ru_maxrss would count the parent's memory too.
peak = pathlib.Path("/proc/self/status").read_text().partition("VmHWM:")[2].split()[0]
print(json.dumps([outcome, int(peak) // 1024]))
"""
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")


def read_under_cap(path):
    """The row count or the refusal, and the peak memory in MB."""
    done = subprocess.run([sys.executable, "-c", READER, path], capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    return json.loads(done.stdout)


def write_texts(put, kind, texts):
    if kind == "parquet":
        return put("t.parquet", pa.table({"text": texts}), row_group_size=len(texts))
    lines = ["text", *texts] if kind == "csv" else [f'{{"text": "{text}"}}' for text in texts]
    return put(f"t.{kind}", "\n".join(lines))


@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet", "list"])
def test_batches_are_bounded_ordered_and_repeatable(put, opened, kind):
    texts = [str(number) for number in range(25_000)] + ["é" * 200_000] * 60 + ["x" * 9_000_000, "end"]
    source = opened(texts if kind == "list" else write_texts(put, kind, texts), ["text"])
    tables = [batch.table for batch in source.batches()]
    assert pa.concat_tables(tables)["text"].to_pylist() == texts
    assert all(len(table) <= limits.BATCH_ROWS for table in tables)
    assert all(table.nbytes <= limits.BATCH_BYTES or len(table) == 1 for table in tables)
    assert [len(batch.table) for batch in source.batches()] == [len(table) for table in tables]


@on_linux
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.slow
@pytest.mark.sweep
def test_memory_does_not_grow_with_the_file(put, kind):
    peaks = []
    for rows in (100_000, 400_000):
        count, peak = read_under_cap(write_texts(put, kind, [f"{number:0300}" for number in range(rows)]))
        assert count == rows
        peaks.append(peak)
    assert peaks[1] - peaks[0] < 40


@on_linux
@pytest.mark.parametrize("small_rows", [0, 5_000])
def test_parquet_that_repeats_a_large_value(put, small_rows):
    indices = pa.array([0] * small_rows + [1] * 2_000)
    column = pa.DictionaryArray.from_arrays(indices, ["a", "x" * 1_000_000])
    path = put("t.parquet", pa.table({"text": column}), store_schema=False, dictionary_pagesize_limit=2**24)
    count, peak = read_under_cap(path)
    assert count == len(column)
    assert peak < 400


@on_linux
@pytest.mark.parametrize(
    ("name", "start", "filler", "megabytes", "expected"),
    [
        ("t.csv.gz", "", "x", 4000, "line 1: the row is larger"),
        ("t.csv.gz", 'id,text\n1,"', "x" * 99 + "\n", 4000, "line 2: the row is larger"),
        ("t.csv.gz", 'id,text\n1,"', "\n", 4000, "line 2: the row has more"),
        ("t.csv.gz", "id,text\n", "ab,", 60, "line 2: the row has more"),
        ("t.csv.gz", "id,text\n", "\n", 4000, "empty rows"),
        ("t.csv.gz", "text\n", "😀", 4000, "line 2: the row is larger"),
        ("t.csv.gz", "", "\n", 4000, "empty rows"),
        ("t.csv.gz", "text", ",a", 0.5, "20,000 columns"),
        ("t.jsonl.gz", '{"text": "', "x", 4000, "line 1: the row is larger"),
        ("t.jsonl.gz", '{"text": [', "{},", 60, "line 1: the row has more"),
        ("t.jsonl.gz", '{"text": ', "[", 1, "line 1: values are nested"),
        ("t.jsonl.gz", "", "\n", 4000, "empty rows"),
        ("t.parquet.gz", "", "\0", 4000, "not Parquet"),
    ],
    ids=lambda value: ascii(value)[:16],
)
@pytest.mark.slow
@pytest.mark.sweep
def test_oversized_input_is_refused_within_a_memory_cap(put, name, start, filler, megabytes, expected):
    member = gzip.compress((filler * (2**19 // len(filler))).encode())
    refusal, _ = read_under_cap(put(name, gzip.compress(start.encode()) + member * int(2 * megabytes)))
    assert expected in refusal


@on_linux
@pytest.mark.parametrize("kind", ["csv", "jsonl", "parquet"])
@pytest.mark.slow
@pytest.mark.sweep
def test_a_row_just_under_the_limit_is_read(put, kind):
    assert read_under_cap(write_texts(put, kind, ["a", "x" * (limits.ROW_BYTES - 100)]))[0] == 2


@pytest.mark.parametrize("kind", ["parquet", "list"])
def test_a_row_over_the_limit_is_named(put, refusal, kind):
    texts = ["a", "x" * (limits.ROW_BYTES + 1)]
    assert "row 2: the row is larger" in refusal(texts if kind == "list" else write_texts(put, kind, texts))


@pytest.mark.slow
@pytest.mark.sweep
def test_too_many_json_keys(put, refusal):
    lines = (f'{{"key{number}": 1}}\n' for number in range(limits.COLUMNS + 1))
    assert "20,000 columns" in refusal(put("t.jsonl", "".join(lines)))
