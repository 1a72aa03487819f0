"""Chunks are neither tiny nor larger than memory allows, whatever the files and answers are like."""

import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm._core.cache import files
from airflow_provider_llm._core.output import outcomes
from airflow_provider_llm._core.sources import Batch, joined, limits
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.spool import Spool
from airflow_provider_llm._core.storage.tables import StoredTable, few_values, stretches, write_table
from tests.harness import execute, tickets


def one_file_each(folder, rows):
    folder.mkdir()
    for number, row in enumerate(rows):
        (folder / f"part-{number}.jsonl").write_text(json.dumps(row) + "\n")
    return str(folder)


def parts(bench):
    return [pq.read_table(file) for file in sorted(bench.destination.glob("*.parquet"))]


def test_tiny_files_make_one_chunk_which_a_retry_finds_again(memory):
    rows = tickets(250)
    source = one_file_each(memory.folder / "in", rows)
    memory.service.hold()
    for _ in range(2):
        execute(memory.task(source, deferrable=True), memory.ti)
        memory.ti.retry()
    assert len(list(memory.work_dir.glob("runs/*/*/*/plans/*/*"))) == 2
    memory.service.release()
    memory.run(source)
    assert len(parts(memory)) == 1
    memory.assert_each_row_has_its_answer(rows)
    memory.assert_billed_once(rows)


def test_a_limit_reads_no_further_file(memory, monkeypatch):
    monkeypatch.setattr(limits, "ROW_BYTES", 2_000)
    (source := memory.folder / "in").mkdir()
    for number, text in enumerate(["a", "b", "c" * 3_000]):
        pq.write_table(pa.table({"text": [text]}), source / f"{number}.parquet")
    memory.run(str(source), limit=2)
    assert memory.column("text") == ["a", "b"]
    memory.next_day()
    with pytest.raises(Exception, match=r"2\.parquet, row 1: the row is larger"):
        memory.run(str(source))


@pytest.mark.parametrize(("limit", "value"), [("BATCH_ROWS", 240), ("BATCH_BYTES", 240 * 8)])
def test_joined_batches_keep_their_limits_order_and_faults(monkeypatch, limit, value):
    monkeypatch.setattr(limits, limit, value)
    small = [Batch(pa.table({"n": [n, n + 1]}), {1: f"bad {n + 1}"} if n % 14 == 0 else {}) for n in range(0, 600, 2)]
    batches = list(joined(small))
    assert [len(table) for table, _ in batches] == [240, 240, 120]
    assert [n for table, _ in batches for n in table["n"].to_pylist()] == list(range(600))
    found = {table["n"][row].as_py(): reason for table, faults in batches for row, reason in faults.items()}
    assert found == {n: f"bad {n}" for n in range(1, 600, 14)}


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize("distinct", [60, 7, 1])
def test_output_parts_are_bounded_by_the_bytes_of_their_answers(memory, monkeypatch, mode, distinct):
    monkeypatch.setattr(outcomes, "OUTPUT_ANSWER_BYTES", 10_000)
    memory.service.respond = lambda call: call.prompt.ljust(1_000, ".")
    rows = [{"id": n, "text": None if n % 11 == 5 else f"ticket {n % distinct}"} for n in range(60)]
    for bought in (distinct - 5 * (distinct == 60), 0):
        memory.run(rows, mode=mode)
        assert [(row["id"], row["answer"]) for row in memory.rows] == [
            (row["id"], row["text"] and row["text"].ljust(1_000, ".")) for row in rows
        ]
        assert max(len(part) - part["answer"].null_count for part in parts(memory)) == 9
        assert memory.column("answer_reused").count(False) == bought + 5
        memory.next_day()


def test_one_large_answer_among_small_ones_is_fetched_in_bounded_amounts(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "BLOCK_BYTES", 50_000)
    texts = [{"text": "x" * 10_000}, *[{"text": "small"}] * 99]
    file = write_table(tmp_path / "answers.parquet", pa.Table.from_pylist(texts, files.SEGMENT))
    blocks, picks = files.AnswerBlocks(), Spool(pa.schema([("address", pa.int64())]), tmp_path)
    [scanned] = blocks.scan(files.Segment(Location.local(file)), ["key"])
    blocks.pick(picks, scanned.take([0] * 100))
    lengths = [len(answers) for _, answers in blocks.fetch(picks)]
    assert (max(lengths), sum(lengths)) == (5, 100)


@pytest.mark.parametrize(
    ("sizes", "lengths"),
    [([], []), ([0, 0], [2]), ([5] * 5, [2, 2, 1]), ([99, 1, 1], [1, 1, 1]), ([1, 25, 1, 1], [2, 2])],
)
def test_stretches(sizes, lengths):
    assert [cut.stop - cut.start for cut in stretches(pa.chunked_array([sizes], pa.int64()), 10)] == lengths


@pytest.mark.parametrize("values", [[], [None, None], ["a", "a"], ["a", None, "b", "a"]])
def test_few_values_are_the_columns_values(values):
    assert few_values(pa.chunked_array([values], pa.string())) == values


def test_a_large_table_is_compressed_only_if_that_halves_it(tmp_path):
    noise = [random.Random(row).randbytes(500).hex() for row in range(3_000)]
    for texts, compression in ((noise, "UNCOMPRESSED"), (["Triage this. " * 80 + t[:50] for t in noise], "SNAPPY")):
        file = write_table(tmp_path / "table.parquet", pa.table({"content": texts}))
        assert pq.read_metadata(file).row_group(0).column(0).compression == compression
        assert StoredTable(Location.local(file), "").read()["content"].to_pylist() == texts
