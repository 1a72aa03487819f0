"""The parts of a source, joined into one table."""

from __future__ import annotations

import logging
from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial
from pathlib import Path

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.sources.batches import Batch, Member, Readable, bounded
from airflow_provider_llm._core.sources.chunks import CHUNK, split_rows
from airflow_provider_llm._core.sources.columns import folded, match_column, require_columns
from airflow_provider_llm._core.sources.files.csv import open_csv
from airflow_provider_llm._core.sources.files.delta import open_delta
from airflow_provider_llm._core.sources.files.discovery import HIDDEN_RULE, SourceFile, format_of, list_source
from airflow_provider_llm._core.sources.files.documents import open_document
from airflow_provider_llm._core.sources.files.excel import open_workbook
from airflow_provider_llm._core.sources.files.jsonl import open_jsonl
from airflow_provider_llm._core.sources.files.manifests import verified_copy
from airflow_provider_llm._core.sources.files.parquet import open_parquets
from airflow_provider_llm._core.sources.memory import open_in_memory
from airflow_provider_llm._core.sources.schemas import Columns, conform
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)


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


def open_files(source: Location, needed: Collection[str], scratch: Path, options: SourceOptions) -> list[Member]:
    listed, hidden = list_source(source, documents=options.format == "files")
    parts = zip(listed, _parts(listed, needed, scratch, options), strict=True)
    members = [Member(str(entry.location), part, entry.partition) for entry, part in parts if part]
    # Every document is a row, so none is opened to find that out.
    if hidden and not any(options.format == "files" or next(member.part.read(), None) for member in members):
        raise InputError(f"The source {source} has no rows, but it passed over {hidden}. {HIDDEN_RULE}")
    if hidden:
        log.warning("Passed over %s. %s", hidden, HIDDEN_RULE)
    return members


def _parts(
    listed: list[SourceFile], needed: Collection[str], scratch: Path, options: SourceOptions
) -> Iterator[Readable | None]:
    kinds = ["delta" if entry.in_delta else options.format or format_of(entry.location) for entry in listed]
    files = [
        verified_copy(entry.location, entry.checksum, scratch) if entry.checksum and kind != "files" else entry.location
        for entry, kind in zip(listed, kinds, strict=True)
    ]

    def all_of(wanted: str) -> list[Location]:
        return [file for file, kind in zip(files, kinds, strict=True) if kind == wanted]

    # In these formats, all files together decide a column's type.
    together = {
        "jsonl": iter(open_jsonl(all_of("jsonl"), options.encoding)),
        "parquet": iter(open_parquets(all_of("parquet"), scratch)),
    }
    for entry, file, kind in zip(listed, files, kinds, strict=True):
        in_file = [name for name in needed if match_column(name, list(entry.partition)) is None]
        if kind in together:
            yield next(together[kind])
        elif kind == "csv":
            yield open_csv(file, in_file, options)
        elif kind == "xlsx":
            yield open_workbook(file, in_file, scratch, options)
        elif kind == "delta":
            yield open_delta(file, entry.in_delta, scratch)
        else:
            yield open_document(file, options.encoding, needs_text=match_column("text", in_file) is not None)
