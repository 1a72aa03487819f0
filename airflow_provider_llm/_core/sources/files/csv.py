"""CSV and TSV files. Every value is text, exactly as typed."""

from __future__ import annotations

import logging
import re
from collections.abc import Collection, Iterable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.files.csv_layout import (
    HEAD_LINES,
    CsvLayout,
    MalformedRow,
    find_layout,
    records,
)
from airflow_provider_llm._core.sources.files.grid import text_batches, text_schema
from airflow_provider_llm._core.sources.files.text import line_error, open_lines
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.values import Column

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

AGREE_COLUMN = "variants_agree"  # by which a labelling sheet is known again, also once a spreadsheet has saved it
# A header with every name in quotes, the answer's columns among them. That of `csv_exact` has no needless quotes.
_OUR_HEADER = re.compile(rf'"([^"]*)_status","\1_error","\1_raw","\1_model"|\b{AGREE_COLUMN}\b')
# OWASP's list, with the full-width signs, and after the spaces that an import may trim.
# Text that looks guarded already is guarded too, so that taking one apostrophe off is always right.
_RUNS = r"^'*(?:[\t\r\n]|[\s\pZ\pC]*[=+\-@＝＋－＠])"  # noqa: RUF001
_NEGATIVE_NUMBER = r"^'*-\d+(?:\.\d+)?$"


def open_csv(file: Location, needed: Collection[str], options: SourceOptions) -> Readable | None:
    with open_lines(file, options.encoding, newline="") as lines:
        first = list(islice(lines, 1))
        first += islice(lines, HEAD_LINES if first and first[0].count('"') % 2 else 0)
        if is_ours := _is_guarded(first):
            needed = guarded(pa.array(list(needed), pa.string())).to_pylist()
        layout = find_layout(chain(first, lines), file, needed, options)
    if layout is None:
        log.info("%s is empty.", file)
        return None
    schema = text_schema(file, layout.header_line, layout.header, needed)
    part = Readable(schema, partial(_read, file, layout, schema, options))
    return _without_guards(part) if is_ours else part


def _without_guards(part: Readable) -> Readable:
    schema = pa.schema((name, pa.string()) for name in _unguarded(pa.array(part.schema.names)).to_pylist())

    def read() -> Iterator[Batch]:
        for table, faults in part.read():
            yield Batch(pa.table(list(map(_unguarded, table.columns)), schema=schema), faults)

    return Readable(schema, read)


def _read(file: Location, layout: CsvLayout, schema: pa.Schema, options: SourceOptions) -> Iterator[Batch]:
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


def _whole_rows(file: Location, layout: CsvLayout, options: SourceOptions, line: int) -> int:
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


def _is_guarded(lines: Iterable[str]) -> bool:
    """By the header among a file's first lines. A name in it may hold a line break."""
    quotes = 0
    for line in lines:
        if _OUR_HEADER.search(line):
            return True
        if (quotes := quotes + line.count('"')) % 2 == 0:
            break
    return False


def guarded(column: Column) -> Column:
    if column.type != pa.string():
        return column
    return pc.if_else(_runs(column), pc.binary_join_element_wise("'", column, ""), column)


def _unguarded(column: Column) -> Column:
    if column.type != pa.string() or not pc.any(marked := pc.starts_with(column, "'")).as_py():
        return column
    return pc.if_else(pc.and_(marked, _runs(column)), pc.utf8_slice_codeunits(column, 1), column)


def _runs(column: Column) -> Column:
    return pc.and_not(pc.match_substring_regex(column, _RUNS), pc.match_substring_regex(column, _NEGATIVE_NUMBER))
