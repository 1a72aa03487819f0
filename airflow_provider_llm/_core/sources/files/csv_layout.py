"""A CSV file's records, where its header is and what separates its cells. Doubt is an error, never a guess."""

from __future__ import annotations

import csv
import re
from collections.abc import Collection, Iterable, Iterator
from itertools import islice
from typing import NamedTuple

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.columns import folded, require_columns
from airflow_provider_llm._core.sources.files.discovery import extension
from airflow_provider_llm._core.sources.files.text import IF_PARQUET, line_error, misnamed
from airflow_provider_llm._core.storage.locations import Location

# Decoded text never holds a lone surrogate, so this delimiter leaves each record in one cell.
_ONE_COLUMN = "\ud800"
_LONG_RECORD = 2**16

# First line, cells, and rough size in bytes.
Record = tuple[int, list[str], int]

_DELIMITERS = ",;\t|"
_SEP_LINE = re.compile(r'"?sep=([^"\r\n])"?[,;\t]*\s*', re.I)
HEAD_LINES = 100
_HEAD_LENGTH = 2**20
_NAME_LENGTH = 10_000
_HINT = " If the file has no header, add one. If the header was not found, point to it, as in source_options=%s."


class CsvDialect(NamedTuple):
    delimiter: str
    quoted: bool
    spaced: bool = False
    """Whether a space after the delimiter belongs to it, as in `1, "a"`."""
    quote: str = '"'
    escape: str | None = None


class MalformedRow(InputError):
    """A row that cannot be read as it stands, perhaps because the file is in another dialect."""

    line: int
    problem: str


def malformed(file: object, line: int, problem: str, fix: str) -> MalformedRow:
    error = MalformedRow(*line_error(file, line, f"{problem}. {fix}").args)
    error.line, error.problem = line, problem
    return error


def records(lines: Iterable[str], file: Location, dialect: CsvDialect, first_line: int) -> Iterator[Record]:
    # The module has one limit for the whole process, so only ever raise it.
    csv.field_size_limit(max(csv.field_size_limit(), limits.ROW_BYTES))
    delimiter, quoted, spaced, quote, escape = dialect
    start, length, separators = first_line, 0, 0

    def measured() -> Iterator[str]:
        nonlocal length, separators
        for line in lines:
            length += len(line)
            if length > _LONG_RECORD:
                length += len(line.encode()) - len(line)
                separators += line.count(delimiter) + 1
                if length > limits.ROW_BYTES:
                    raise line_error(file, start, f"{limits.ROW_TOO_LARGE}, or a quote is never closed")
                if separators > limits.ROW_SEPARATORS:
                    raise line_error(file, start, f"{limits.TOO_MANY_SEPARATORS}, or a quote is never closed")
            yield line

    reader = csv.reader(
        _with_plain_backslashes_doubled(measured(), dialect) if escape else measured(),
        quotechar=quote if quoted else None,
        escapechar=escape,
        delimiter=delimiter,
        quoting=csv.QUOTE_MINIMAL if quoted else csv.QUOTE_NONE,
        skipinitialspace=spaced,
        strict=True,
    )
    try:
        for cells in reader:
            yield start, cells, length
            start, length, separators = first_line + reader.line_num, 0, 0
    except csv.Error:
        fix = (
            "Double each quote inside a quoted cell or, if quotes in this file are plain text, set "
            'source_options={"quoted": False}'
        )
        raise malformed(file, start, "a quote is never closed, or text follows the closing quote", fix) from None


def _with_plain_backslashes_doubled(lines: Iterable[str], dialect: CsvDialect) -> Iterator[str]:
    """The csv module drops every backslash, while writers such as Spark leave `C:\\new` outside quotes as it is."""
    quote, delimiter = dialect.quote, re.escape(dialect.delimiter)
    backslash = re.compile(rf"(\\[\\{quote}{delimiter}\r\n])|\\")
    lead = " *" if dialect.spaced else ""
    cell = re.compile(rf"({lead}{quote}(?:[^{quote}\\]+|\\.?|{quote}{quote})*+)({quote}?)|[^{delimiter}]+", re.S)
    in_quotes = False

    def escaped(text: str) -> str:
        return backslash.sub(lambda found: found[1] or r"\\", text)

    def mended(found: re.Match[str]) -> str:
        nonlocal in_quotes
        in_quotes = bool(found[1]) and not found[2]
        return escaped(found[0]) if found[1] else re.sub(rf"\\(?!{quote})", r"\\\\", found[0])

    for line in lines:
        if not dialect.quoted:
            yield escaped(line)
        elif in_quotes:
            yield cell.sub(mended, quote + line)[1:]
        else:
            yield cell.sub(mended, line)


class CsvLayout(NamedTuple):
    dialect: CsvDialect
    header_line: int
    header: list[str]
    dangling: bool
    """Whether the rows end in a delimiter that the header lacks."""


class _CsvRow(NamedTuple):
    line: int
    cells: list[str]
    filled: int
    after_gap: bool


class _TopRows(NamedTuple):
    """The non-empty rows at the top of a file under one delimiter, from a possible header on."""

    dialect: CsvDialect
    rows: list[_CsvRow]

    @property
    def header(self) -> _CsvRow:
        return self.rows[0]

    @property
    def is_even(self) -> bool:
        return all(len(row.cells) == len(self.header.cells) for row in self.rows)


def find_layout(
    lines: Iterator[str], file: Location, needed: Collection[str], options: SourceOptions
) -> CsvLayout | None:
    """None for a file that holds nothing but empty rows."""
    first_line, stated, head = _head(lines, file, options)
    if not head:
        return None
    delimiters = options.delimiter or stated or _DELIMITERS
    dialects = [
        CsvDialect(delimiter, options.quoted, quote=options.quote, escape=options.escape) for delimiter in delimiters
    ]
    tops = [_top(head, file, dialect, first_line) for dialect in dialects]
    tops = [top for top in tops if top.rows and (top.header.line == first_line or not options.header_line)]
    if all(len(top.header.cells) == 1 for top in tops):
        # A header with a broken quote must not pass for a single column.
        for dialect in dialects:
            next(records(head, file, dialect, first_line))
    hint = _HINT % '{"header_line": 3, "delimiter": ";"}'
    if any(cell[:1] == cell[-1:] == "'" for top in tops for cell in top.header.cells):
        hint = """ If its cells stand in single quotes, set source_options={"quote": "'"}."""
    chosen = _header(tops, file, needed, options, first_line, hint, tabbed=extension(file) == "tsv")
    dialect, header = chosen.dialect, chosen.header
    if len(header.cells) == 1 and delimiters == _DELIMITERS:
        dialect = dialect._replace(delimiter=_ONE_COLUMN, spaced=False)
    below = [row.cells[len(header.cells) :] for row in chosen.rows[1:] if len(row.cells) > 1]
    return CsvLayout(dialect, header.line, header.cells, len(below) > 1 and all(extra == [""] for extra in below))


def find_header(
    head: Iterable[Record], origin: str, needed: Collection[str], options: SourceOptions
) -> tuple[int, list[str]]:
    """The header's line and cells, among rows that are cells already. They start at `header_line` if it is given."""
    rows = _rows(head)
    found = rows and options.header_line in (None, rows[0].line)
    tops = [_TopRows(CsvDialect(_ONE_COLUMN, quoted=False), rows)] if found else []
    header = _header(tops, origin, needed, options, options.header_line or 1, _HINT % '{"header_line": 3}').header
    return header.line, header.cells


def _header(
    tops: list[_TopRows],
    file: object,
    needed: Collection[str],
    options: SourceOptions,
    first_line: int,
    hint: str,
    tabbed: bool = False,
) -> _TopRows:
    if not tops:
        raise line_error(file, first_line, "the header is empty or too long. Check `header_line`")

    wanted = {folded(name) for name in needed}
    if options.header_line or not wanted:
        found = [top for top in tops if _holds(top.header, wanted)]
    else:
        found = [reading for top in tops for reading in _headers(top, wanted)]
    if not found:
        nearest = _nearest(tops, wanted, options)
        require_columns(needed, nearest.header.cells, file, hint)
        found = [nearest]

    chosen = _choose(found, file, tabbed)
    header = chosen.header
    if len(header.cells) > limits.COLUMNS:
        raise line_error(file, header.line, limits.TOO_MANY_COLUMNS)
    if not options.header_line:
        _refuse_doubt(chosen, found if wanted else _later_rows(chosen, tops), file)
    return chosen


def _head(lines: Iterator[str], file: Location, options: SourceOptions) -> tuple[int, str | None, list[str]]:
    """The first line that may be the header, the delimiter in a `sep=` line, and the lines from there."""
    stated, number = None, 0
    for number, line in enumerate(lines, 1):
        if number == 1 and (sep := _SEP_LINE.fullmatch(line)):
            stated = sep[1]
        elif number >= options.header_line if options.header_line else line.strip(_DELIMITERS + ' "\r\n'):
            break
        elif number > limits.EMPTY_RUN:
            raise line_error(file, number, limits.TOO_MANY_EMPTY)
    else:
        if options.header_line and number:
            raise line_error(file, options.header_line, "the file ends above this line. Check `header_line`")
        return number, stated, []
    if "\0" in line or line.startswith("\ufeff"):  # which no column's name does
        problem = (
            f"this is not {options.encoding} text. If it is UTF-16, set "
            'source_options={"encoding": "utf-16"}, or "utf-16-le" if it has no byte-order mark'
        )
        raise misnamed(file) or line_error(file, number, f"{problem}. {IF_PARQUET}")
    if len(line) > _HEAD_LENGTH:
        raise line_error(file, number, f"the header is longer than the limit of {_HEAD_LENGTH >> 20} MB")
    head, length = [line], len(line)
    for line in islice(lines, HEAD_LINES - 1):
        length += len(line)
        if length > 2 * _HEAD_LENGTH:
            break
        head.append(line)
    return number, stated, head


def _top(head: list[str], file: Location, dialect: CsvDialect, first_line: int) -> _TopRows:
    rows = _rows(records(head, file, dialect, first_line))
    spaced = [any(cell.startswith(" ") for cell in row.cells[1:]) for row in rows if row.filled > 1]
    if len(spaced) > 1 and all(spaced):
        dialect = dialect._replace(spaced=True)
        rows = _rows(records(head, file, dialect, first_line))
    return _TopRows(dialect, rows)


def _rows(head: Iterable[Record]) -> list[_CsvRow]:
    rows, after_gap = [], False
    try:
        for line, cells, _ in head:
            if filled := sum(1 for cell in cells if cell.strip()):
                rows.append(_CsvRow(line, cells, filled, after_gap))
            after_gap = not filled
    except InputError:
        pass  # A wrong delimiter, or the head ends inside a cell. Real damage is reported on reading.
    return rows


def _names(row: _CsvRow) -> set[str]:
    return {folded(cell) for cell in row.cells[: limits.COLUMNS] if len(cell) <= _NAME_LENGTH}


def _holds(row: _CsvRow, wanted: set[str]) -> bool:
    return not wanted or wanted <= _names(row)


def _headers(top: _TopRows, wanted: set[str]) -> Iterator[_TopRows]:
    """Rows with the wanted names, where what stands above is narrower or set off like a title."""
    widest_above = 0
    for at, row in enumerate(top.rows):
        if (row.filled > widest_above or row.after_gap) and _holds(row, wanted):
            yield _TopRows(top.dialect, top.rows[at:])
        widest_above = max(widest_above, row.filled)


def _nearest(tops: list[_TopRows], wanted: set[str], options: SourceOptions) -> _TopRows:
    """The row to show as the columns when some are missing."""
    top = max(tops, key=lambda top: (len(wanted & _names(top.header)), top.header.filled))
    if top.header.filled == 1 and not options.header_line:
        below_title = (_TopRows(t.dialect, t.rows[1:]) for t in tops if t.rows[1:] and t.rows[1].after_gap)
        return max([top, *below_title], key=lambda reading: reading.header.filled)
    return top


def _choose(found: list[_TopRows], file: object, tabbed: bool) -> _TopRows:
    line = min(reading.header.line for reading in found)
    earliest = [reading for reading in found if reading.header.line == line]
    splitting = [reading for reading in earliest if len(reading.header.cells) > 1]
    even = [reading for reading in splitting if reading.is_even]
    if tabbed and (by_tabs := [each for each in splitting if each.dialect.delimiter == "\t"]):
        return by_tabs[0]
    if len(even or splitting) > 1:
        choices = " or ".join(repr(reading.dialect.delimiter) for reading in even or splitting)
        problem = f'cells may be separated by {choices}. Say which with source_options={{"delimiter": ...}}'
        raise line_error(file, line, problem)
    return (even or splitting or earliest)[0]


def _later_rows(chosen: _TopRows, tops: list[_TopRows]) -> list[_TopRows]:
    """With no names to look for, any row below a lone first cell may be the header."""
    if not chosen.header.cells[0].strip():
        return []  # The unnamed index column of a data frame.
    return [_TopRows(top.dialect, top.rows[at:]) for top in tops for at in range(1, len(top.rows))]


def _refuse_doubt(chosen: _TopRows, rivals: list[_TopRows], file: object) -> None:
    """One word on a line is either a title or the header of a single column."""
    line = chosen.header.line
    wider = [rival.header.line for rival in rivals if rival.header.filled > 1 and rival.header.line > line]
    if chosen.header.filled == 1 and wider:
        problem = (
            f"this is either the header of a single column or a title above a header on line {min(wider)}. "
            f'Say which with source_options={{"header_line": {line}}} or {{"header_line": {min(wider)}}}'
        )
        raise line_error(file, line, problem)
