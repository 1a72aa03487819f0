"""Reads the source once, renders its rows, and gives them back by group, in an order that is not the source's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from hashlib import blake2b
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.job.inputs import prompter_of, rows_of
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.planning.printing import Skip, is_null
from airflow_provider_llm._core.planning.prompts import Prompter, Row
from airflow_provider_llm._core.planning.requests import normalise
from airflow_provider_llm._core.planning.subjects import subject_column_in, subject_hash
from airflow_provider_llm._core.sources import Batch, joined, match_column, open_source
from airflow_provider_llm._core.sources.chunks import CHUNK
from airflow_provider_llm._core.sources.columns import folded, used_by
from airflow_provider_llm._core.storage.spool import Spool
from airflow_provider_llm._core.storage.tables import KEY, ArrowFile, numbers, table_of
from airflow_provider_llm._core.storage.values import python_values

COUNT = "rows"  # the output's column
MOST_ROWS = 10_000_000  # a few numbers for each are held in memory
_ITEMS = pa.schema([("row", pa.int64()), ("text", pa.large_string()), ("fault", pa.string()), ("subject", KEY)])
_PLACED = _ITEMS.append(pa.field("place", pa.int64()))
_BYTES_SORTED_TOGETHER, _OTHER_BYTES = 16 << 20, 200


class Item(NamedTuple):
    """A row or a note."""

    text: str | None  # as a JSON string. None if the row is skipped or has failed
    row: int  # the first that it stands for, counted from 1
    rows: int
    subjects: Sequence[bytes]
    fault: str | None = None


class Items(NamedTuple):
    """Those of one group. `items` must be read to its end before the next group's."""

    sizes: Sequence[int]  # zero where there is no text
    ranks: Sequence[int]
    items: Iterator[Item]
    has_failed: bool = False


class _NoValue(str):
    """Prints as a word, and is false as a null is."""

    def __bool__(self) -> bool:
        return False


def with_nulls_shown(row: Row) -> Row:
    values = row | dict.fromkeys(row._absent)
    return Row({name: _NoValue("(none)") if is_null(value) else value for name, value in values.items()})


def as_json(text: str) -> str:
    return msgspec.json.encode(text).decode()


def read_groups(job: TableSpec, runtime: Runtime, scratch: Path) -> tuple[pa.Table, Iterator[Items]]:
    """A row for each group, with its columns and its number of rows, and each one's items."""
    assert job.table.group is not None
    grouping, options, limit = job.table.group, job.table.source_options, job.table.limit
    place = rows_of(job.source, runtime.access, options, scratch, limit)
    prompter = prompter_of(replace(job, system=None, output_type=str), place, runtime)
    needed = [*prompter.columns, *grouping.by, *grouping.order_by]
    with used_by("the group's `by`", grouping.by), used_by("the group's `order_by`", grouping.order_by):
        source = open_source(place, needed=needed, scratch=scratch, options=options, limit=limit)
    schema = source.schema if source.schema.names else pa.schema((name, pa.string()) for name in dict.fromkeys(needed))
    prompter.check(schema.names)
    by, order_by = (_columns(schema, names) for names in (grouping.by, grouping.order_by))
    if COUNT in map(folded, by):
        raise InputError(
            f"A column of the group's `by` is named {COUNT!r}, like the one that counts its rows. Rename it."
        )
    subject, sorted_by = subject_column_in(source.schema, job.table.subject_column), [*dict.fromkeys([*by, *order_by])]
    texts, values, marks, count = ArrowFile.create(scratch), [schema.empty_table().select(sorted_by)], _Marks(), 0
    for batch in joined(source.batches(limit, own=True)):
        if (count := count + len(batch.table)) > MOST_ROWS:
            raise InputError(f"group takes at most {MOST_ROWS:,} rows in one run. Split the table.")
        rendered, faults = zip(*_rendered(batch, prompter), strict=True) if len(batch.table) else ((), ())
        whose = map(subject_hash, python_values(batch.table[subject])) if subject else [None] * len(rendered)
        columns = numbers(count - len(rendered) + 1, len(rendered)), rendered, faults, list(whose)
        texts.append(table_of(columns, _ITEMS))
        values.append(batch.table.select(sorted_by))
        marks.add(rendered, faults, batch.table[CHUNK].to_pylist() if options.split else None)
    known, narrow = pa.concat_tables(values), marks.table()
    ranked = {f"rank {name}": _ranked(known[name]) for name in sorted_by}
    keys = pa.table(ranked | {name: narrow[name] for name in marks.order})
    order = pc.sort_indices(keys, [(name, "ascending") for name in keys.column_names]).cast(pa.int64())
    starts = _starts([ranked[f"rank {name}"].take(order) for name in by], count)
    counts = pc.subtract(starts[1:], starts[:-1])
    firsts = order.take(starts[:-1])
    groups = pa.table({name: known[name].take(firsts) for name in by} | {COUNT: counts})
    return groups, _by_group(narrow.take(order), counts.to_pylist(), _in_order(texts, order, narrow["size"], scratch))


def _columns(schema: pa.Schema, names: Sequence[str]) -> list[str]:
    columns = list(dict.fromkeys(match_column(name, schema.names) or name for name in names))
    for column in columns:
        if pa.types.is_nested(schema.field(column).type):
            raise InputError(f"Groups cannot be formed or ordered by {column!r}, which holds lists or objects.")
    return columns


def _rendered(batch: Batch, prompter: Prompter) -> Iterator[tuple[str | None, str | None]]:
    """Each row's text as JSON, or why it has failed."""
    table, bound = batch.table, prompter.bind(batch.table.column_names)
    if not batch.faults and (bulk := prompter.in_bulk(table)):
        for place, text in enumerate(bulk[1]):
            if text is None:
                yield _one(prompter, Row({name: table[column][place].as_py() for name, column in bound.items()}))
            else:
                yield as_json(text), None
        return
    for place, row in enumerate(prompter.rows(table)):
        yield (None, batch.faults[place]) if place in batch.faults else _one(prompter, row)


def _one(prompter: Prompter, row: Row) -> tuple[str | None, str | None]:
    try:
        system, text = normalise(*_prompt_of(prompter, row))
        if system or not isinstance(text, str):
            raise InputError("With group, the prompt must make plain text of a row.")
        return as_json(text), None
    except Skip:
        return None, None
    except RowError as error:
        return None, str(error)
    except UnicodeEncodeError:
        return None, "The prompt holds text that is not valid Unicode."


def _prompt_of(prompter: Prompter, row: Row) -> tuple[Any, Any]:
    """No status would show that a row was skipped, so a null must not take the row's other values with it."""
    values = Row(row).lacking(row._absent)  # a function may change its row
    try:
        return prompter(row)
    except Skip:
        if not any(str(value).strip() for value in values.values() if not is_null(value)):
            raise
    try:
        return prompter(with_nulls_shown(values))
    except Skip as skip:
        raise RowError(f"The prompt needs a default, since {skip}.", "prompt_failed") from None


class _Marks:
    """For each row, the few numbers that place it. The chunks of one text stay together, and in order."""

    order = ("hash", "text")  # the sort is stable

    def __init__(self) -> None:
        self._tables: list[pa.Table] = []
        self._texts: list[int] = []  # a hash of each split text, over all its chunks

    def add(self, texts: Sequence[str | None], faults: Sequence[str | None], chunks: Sequence[int] | None) -> None:
        digests = pa.array([blake2b((text or "").encode(), digest_size=16).digest() for text in texts], KEY)
        hashes, ranks = (pc.binary_slice(digests, at, at + 8).view(pa.int64()) for at in (0, 8))
        of_text = []
        for chunk, hashed in zip(chunks, hashes.to_pylist(), strict=True) if chunks else ():
            self._texts += [0] * (chunk == 1)
            self._texts[-1] = (self._texts[-1] * 31 + hashed) % 2**63
            of_text.append(len(self._texts) - 1)
        columns = {
            "size": pa.array([len(text) + 2 if text else 0 for text in texts], pa.int64()),  # with what follows it
            "failed": pa.array(faults, pa.string()).is_valid(),
            "text": pa.array(of_text or [0] * len(texts), pa.int64()),
        }
        self._tables.append(pa.table(columns | {"hash": hashes, "rank": ranks}))

    def table(self) -> pa.Table:
        if not self._tables:
            self.add([], [], None)
        table = pa.concat_tables(self._tables)
        if not self._texts:
            return table
        return table.drop_columns("hash").append_column("hash", pa.array(self._texts, pa.int64()).take(table["text"]))


def _ranked(column: pa.ChunkedArray) -> pa.Array:
    """Equal values have one number, nulls too."""
    if pa.types.is_null(column.type):
        return pa.repeat(0, len(column))
    plain = column.cast(column.type.value_type) if pa.types.is_dictionary(column.type) else column
    if isinstance(plain.type, pa.BaseExtensionType):
        plain = plain.cast(plain.type.storage_type)
    return pc.rank(plain, tiebreaker="dense").cast(pa.int64())


def _starts(ranks: Sequence[pa.Array], count: int) -> pa.Array:
    """Where each group starts among the sorted rows, and then their number."""
    differs = pa.repeat(False, max(0, count - 1))
    for column in ranks:
        differs = pc.or_(differs, pc.not_equal(column[1:], column[:-1]))
    inner = pc.add(pc.indices_nonzero(differs).cast(pa.int64()), 1)
    return pa.concat_arrays([pa.array([0] * bool(count), pa.int64()), inner, pa.array([count], pa.int64())])


def _in_order(texts: ArrowFile, order: pa.Array, sizes: pa.ChunkedArray, scratch: Path) -> Iterator[Item]:
    places, start, spool = pc.sort_indices(order).cast(pa.int64()), 0, Spool(_PLACED, scratch)
    partitions = pc.divide(
        pc.cumulative_sum(pc.add(sizes.take(order), _OTHER_BYTES)), _BYTES_SORTED_TOGETHER
    ).combine_chunks()
    for table in texts.tables():
        own, start = places[start : start + len(table)], start + len(table)
        spool.add(table.append_column("place", own), partitions.take(own))
    texts.path.unlink()
    for _, table in spool:
        for row, text, fault, subject in zip(
            *table.sort_by("place").select(_ITEMS.names).to_pydict().values(), strict=True
        ):
            yield Item(text, row, 1, (subject,) if subject else (), fault)


def _by_group(narrow: pa.Table, counts: Sequence[int], items: Iterator[Item]) -> Iterator[Items]:
    sizes, ranks, failed = (_values(narrow[name]) for name in ("size", "rank", "failed"))
    for count in counts:
        own = list(islice(sizes, count)), list(islice(ranks, count))
        yield Items(*own, islice(items, count), bool(sum(islice(failed, count))))


def _values(column: pa.ChunkedArray) -> Iterator[int]:
    return (value for start in range(0, len(column), 10_000) for value in column[start : start + 10_000].to_pylist())
