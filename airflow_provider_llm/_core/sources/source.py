"""The parts of a source, joined into one table."""

from __future__ import annotations

from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from airflow_provider_llm._core.contract.source_options import SourceOptions
from airflow_provider_llm._core.sources.batches import Batch, Member, Readable, bounded
from airflow_provider_llm._core.sources.chunks import CHUNK, split_rows
from airflow_provider_llm._core.sources.columns import folded, require_columns
from airflow_provider_llm._core.sources.files import open_files
from airflow_provider_llm._core.sources.in_memory import open_in_memory
from airflow_provider_llm._core.sources.schemas import Columns, conform
from airflow_provider_llm._core.storage.locations import Location


class Source:
    """A table whose schema is known. Each call of `batches` reads it from the start."""

    def __init__(self, members: Sequence[Member]) -> None:
        columns = Columns()
        self._members = members
        self._names = [columns.add(member.part.schema, member.origin) for member in members]
        self._constants = []
        for origin, part, partition in members:
            # Some writers store the partition's value in the file as well, with its real type.
            extra = {key: value for key, value in partition.items() if key not in part.schema.names}
            names = columns.add(pa.schema((key, pa.string()) for key in extra), origin)
            self._constants.append(dict(zip(names, extra.values(), strict=True)))
        self.schema: pa.Schema = columns.schema
        self.own_schema = columns.with_own(self._names)

    def batches(self, limit: int | None = None, *, own: bool = False) -> Iterator[Batch]:
        """`own` adds the hidden columns of `own_values.py`, for rows that are on their way to a prompt."""
        for batch in self._all_batches(self.own_schema if own else self.schema):
            if limit is not None and len(batch.table) >= limit:
                yield Batch(batch.table.slice(0, limit), batch.faults)
                return
            limit = None if limit is None else limit - len(batch.table)
            yield batch

    def _all_batches(self, schema: pa.Schema) -> Iterator[Batch]:
        for (origin, part, _), names, constants in zip(self._members, self._names, self._constants, strict=True):
            rows_before = 0
            for table, faults in part.read():
                whole = conform(dict(zip(names, table.columns, strict=True)), constants, schema, origin)
                yield from bounded(Batch(whole, faults), origin, rows_before)
                rows_before += table.num_rows


def open_source(
    source: object,
    *,
    needed: Collection[str],
    scratch: Path,
    options: SourceOptions,
    limit: int | None = None,
    only: Container[str] | None = None,
) -> Source:
    """Find the source's columns and check that `needed` are among them, as `match_column` sees it.

    What can be read only once is copied to `scratch`, no further than `limit` rows. Other sources keep all their rows.
    `only` names the files to keep.
    """
    if isinstance(source, Location):
        origin, members = str(source), open_files(source, _before_split(needed, options), scratch, options)
        members = [member for member in members if only is None or member.origin in only]
    else:
        origin, part = open_in_memory(source, scratch, limit)
        members = [Member(origin, part, {})] if part else []
    table = Source(members)
    if members and options.split:
        whole = Readable(table.own_schema, partial(table.batches, own=True))
        table = Source([Member(origin, split_rows(whole, options.split, origin), {})])
    if members:
        require_columns(needed, table.schema.names, origin)
    return table


def _before_split(needed: Collection[str], options: SourceOptions) -> Collection[str]:
    if options.split is None:
        return needed
    return {options.split.column, *(name for name in needed if folded(name) != CHUNK)}
