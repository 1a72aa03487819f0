"""Draws the sample. A row's place in the draw comes from its content and the seed, and never from its position."""

from __future__ import annotations

import heapq
from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import groupby
from operator import itemgetter
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.evaluation.labels import Expected, is_labelled, label_columns
from airflow_provider_llm._core.job.inputs import Opened, prompter_of, rows_of
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.sources import Batch, Source, joined, match_column, open_source
from airflow_provider_llm._core.sources.batches import Member, Readable, changed
from airflow_provider_llm._core.sources.columns import folded
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.spool import Spool, key_tags
from airflow_provider_llm._core.storage.tables import BLOCK_ROWS, KEY, numbers
from airflow_provider_llm._core.storage.values import text_values

# `key` stands for what the prompt reads of a row, and `rest` orders the rows that share one.
_TICKETS = pa.schema([("key", KEY), ("rest", KEY), ("labels", KEY), ("row", pa.int64())])
_PARTITIONS = 64


class Sample(NamedTuple):
    batch: Batch
    source_rows: int
    labelled_rows: int  # of the source

    @property
    def size(self) -> int:
        return len(self.batch.table)

    @property
    def rows(self) -> Source:
        return Source([Member("The sample", Readable(self.batch.table.schema, lambda: iter([self.batch])), {})])


def draw(
    source: Source,
    asked: Sequence[str],
    expected: Expected | None,
    size: int,
    seed: int,
    limit: int | None,
    scratch: Path,
) -> Sample:
    """The first `size` rows of the draw, from those that have a label, if any are `expected`.

    Only the columns `asked` decide which requests are drawn, so labels and notes can be added without buying again.
    With none named, all columns but the labels decide.
    """
    labels = list(set(label_columns(expected).values())) if expected else []
    others = [name for name in source.schema.names if name not in labels]
    asked = [name for name in others if name in asked] or others
    rest = [name for name in others if name not in asked]
    tickets, rows = Spool(_TICKETS, scratch), 0
    for table, _ in joined(source.batches(limit)):
        places = pa.chunked_array([numbers(rows, len(table))])
        rows += len(table)
        if expected:
            labelled = is_labelled(table, expected)
            table, places = table.filter(labelled), places.filter(labelled)
        if len(table):
            marks = [_hashes(_content(table, columns), seed) for columns in (asked, rest, labels)]
            partitions = pc.bit_wise_and(key_tags(pa.chunked_array([marks[0]])), _PARTITIONS - 1)
            tickets.add(pa.table([*marks, places], schema=_TICKETS), partitions)
    chosen = [row for _, row in heapq.nsmallest(size, _lots(tickets))]
    return Sample(_rows_at(source, chosen, limit), rows, tickets.rows if expected else 0)


def _lots(tickets: Spool) -> Iterator[tuple[bytes, int]]:
    """Each repeat of a row draws a lot of its own."""
    for _, partition in tickets:
        partition = partition.sort_by([(name, "ascending") for name in ("key", "rest", "labels")])
        pairs = (
            pair
            for block in partition.to_batches(BLOCK_ROWS)
            for pair in zip(block["key"].to_pylist(), block["row"].to_pylist(), strict=True)
        )
        for key, repeats in groupby(pairs, itemgetter(0)):
            for number, (_, row) in enumerate(repeats):
                yield blake2b(b"%b%d" % (key, number), digest_size=16).digest(), row


def _rows_at(source: Source, chosen: Sequence[int], limit: int | None) -> Batch:
    """In the order of `chosen`, so that a reordered source gives the same plan."""
    wanted, ranks = pa.array(chosen, pa.int64()), []
    pieces, faults, start = [pa.Table.from_batches([], source.own_schema)], dict[int, str](), 0
    for table, its_faults in joined(source.batches(limit, own=True)):
        rank = pc.index_in(numbers(start, len(table)), wanted)
        if rank.null_count < len(rank):
            pieces.append(table.filter(rank.is_valid()))
            ranks += rank.drop_null().to_pylist()
            faults |= {rank[place].as_py(): fault for place, fault in its_faults.items() if rank[place].is_valid}
        start += len(table)
    if len(ranks) != len(chosen):
        raise changed("The source")
    return Batch(pa.concat_tables(pieces).take(pc.sort_indices(pa.array(ranks, pa.int64()))), faults)


def _content(table: pa.Table, columns: Sequence[str]) -> pa.Array:
    """One text for each row. Blank cells, the order of the columns and the format of the file leave no trace."""
    cells = [pa.repeat("", len(table))]
    for name in sorted(columns, key=folded):
        texts = pc.utf8_trim_whitespace(_texts(table[name].combine_chunks()))
        named = pc.binary_join_element_wise(folded(name), texts, "", "\x1f")
        cells.append(pc.if_else(pc.fill_null(pc.not_equal(texts, ""), False), named, ""))
    return pc.binary_join_element_wise(*cells, "")


def _texts(column: pa.Array) -> pa.Array:
    if pa.types.is_floating(column.type):
        column = column.cast(pa.float64())
        return pc.if_else(pc.is_nan(column), None, column).cast(pa.string())
    if column.type == pa.string() or pa.types.is_integer(column.type):
        return column.cast(pa.string())
    return pa.array(text_values(column), pa.string())


def _hashes(texts: pa.Array, seed: int) -> pa.Array:
    salt, distinct = b"%d\x1f" % seed, texts.dictionary_encode()
    digests = [blake2b(salt + text, digest_size=16).digest() for text in distinct.dictionary.cast("binary").to_pylist()]
    return pa.array(digests, KEY).take(distinct.indices)


def open_whole(job: TableSpec, runtime: Runtime, scratch: Path) -> Opened:
    options, limit = job.table.source_options, job.table.limit
    found = rows_of(job.source, runtime.access, options, scratch, limit)
    place = found if isinstance(found, Location) else None
    rows = open_source(found, needed=(), scratch=scratch, options=options, limit=limit)
    return Opened(rows, place)


def spelled_as_in(source: Source, expected: Expected | None) -> str | dict[str, str] | None:
    def spelled(column: str) -> str:
        return match_column(column, source.schema.names) or column

    if expected is None:
        return None
    return spelled(expected) if isinstance(expected, str) else {f: spelled(column) for f, column in expected.items()}


def columns_read(job: TableSpec, runtime: Runtime, source: Source) -> list[str]:
    """Those that the job's templates name. None are known of a function."""
    prompter = prompter_of(job, None, runtime)
    return [] if prompter.uses_whole_row else list(prompter.bind(source.schema.names).values())


def drawn_by(job: EvaluationJob) -> TableSpec:
    """The job whose columns decide the draw. Where the prompt is shared, no change of the variants changes them."""
    first, shared = next(iter(job.variants.values())), job.shared
    if not (shared.prompt or shared.table.inputs):
        return first
    return replace(first, prompt=shared.prompt, system=shared.system, table=shared.table)
