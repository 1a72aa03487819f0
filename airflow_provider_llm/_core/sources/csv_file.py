"""CSV and TSV files. Every value is text, exactly as typed."""

from __future__ import annotations

import logging
from collections.abc import Collection, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.source_options import SourceOptions
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.csv_guard import guarded, is_guarded, unguarded
from airflow_provider_llm._core.sources.csv_layout import HEAD_LINES, Layout, find_layout
from airflow_provider_llm._core.sources.csv_records import MalformedRow, records
from airflow_provider_llm._core.sources.grid import text_batches, text_schema
from airflow_provider_llm._core.sources.text import line_error, open_lines
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)

# What the file would be doing, the option as users type it, and the change to the dialect.
_OTHER_DIALECTS: list[tuple[str, str, dict[str, Any]]] = [
    ("puts a backslash before quotes, as Spark and MySQL do", r'{"escape": "\\"}', {"escape": "\\"}),
    ("puts its cells in single quotes", """{"quote": "'"}""", {"quote": "'"}),
    (
        "has no quoting and puts a backslash before delimiters",
        r'{"escape": "\\", "quoted": False}',
        {"escape": "\\", "quoted": False},
    ),
    ("has single quotes and backslashes", r"""{"quote": "'", "escape": "\\"}""", {"quote": "'", "escape": "\\"}),
]


def open_csv(file: Location, needed: Collection[str], options: SourceOptions) -> Readable | None:
    with open_lines(file, options.encoding, newline="") as lines:
        first = list(islice(lines, 1))
        first += islice(lines, HEAD_LINES if first and first[0].count('"') % 2 else 0)
        if is_ours := is_guarded(first):
            needed = guarded(pa.array(list(needed), pa.string())).to_pylist()
        layout = find_layout(chain(first, lines), file, needed, options)
    if layout is None:
        log.info("%s is empty.", file)
        return None
    schema = text_schema(file, layout.header_line, layout.header, needed)
    part = Readable(schema, partial(_read, file, layout, schema, options))
    return _without_guards(part) if is_ours else part


def _without_guards(part: Readable) -> Readable:
    schema = pa.schema((name, pa.string()) for name in unguarded(pa.array(part.schema.names)).to_pylist())

    def read() -> Iterator[Batch]:
        for table, faults in part.read():
            yield Batch(pa.table(list(map(unguarded, table.columns)), schema=schema), faults)

    return Readable(schema, read)


def _read(file: Location, layout: Layout, schema: pa.Schema, options: SourceOptions) -> Iterator[Batch]:
    try:
        with open_lines(file, options.encoding, newline="") as lines:
            rows = records(islice(lines, layout.header_line - 1, None), file, layout.dialect, layout.header_line)
            if [cells for _, cells, _ in islice(rows, 1)] != [layout.header]:
                raise changed(file)
            if layout.dangling:
                width = len(schema)
                rows = ((line, cells[:width] if cells[width:] == [""] else cells, size) for line, cells, size in rows)
            yield from text_batches(rows, file, schema, options.footer_rows)
    except MalformedRow as error:
        as_given = _whole_rows(file, layout, options, error.line)
        for habit, option, change in _OTHER_DIALECTS:
            other = layout._replace(dialect=layout.dialect._replace(**change))
            if _whole_rows(file, other, options, error.line) > max(as_given, 0):
                fix = f"If the file {habit}, set source_options={option}"
                raise line_error(file, error.line, f"{error.problem}. {fix}") from None
        raise


def _whole_rows(file: Location, layout: Layout, options: SourceOptions, line: int) -> int:
    """How many rows from that line on have the header's width. It is -1 if one near by is wider or broken."""
    count, width = 0, len(layout.header)
    try:
        with open_lines(file, options.encoding, newline="") as lines:
            for _, cells, _ in islice(records(islice(lines, line - 1, None), file, layout.dialect, line), HEAD_LINES):
                if len(cells) > width:
                    return -1
                count += len(cells) == width
    except InputError:
        return -1
    return count
