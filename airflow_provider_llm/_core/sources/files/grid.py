"""Rows of text cells below a header, from a CSV file or a sheet, without empty rows and closing notes."""

from __future__ import annotations

import logging
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from itertools import takewhile
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch
from airflow_provider_llm._core.sources.columns import match_column
from airflow_provider_llm._core.sources.files.csv_layout import Record, malformed
from airflow_provider_llm._core.sources.files.text import line_error, line_span

log = logging.getLogger(__name__)

# What a cell costs as a Python object, so that wide rows of short cells make short batches.
_CELL_OVERHEAD = 16
_TOTAL = re.compile(r"(grand )?totals?\b.{0,30}", re.I)

_SAMPLE_ROWS = 100


def text_schema(file: object, line: int, header: list[str], needed: Collection[str]) -> pa.Schema:
    if line > 1:
        log.warning("%s: skipped %s, above the header on line %d.", file, line_span(1, line - 1), line)
    return pa.schema((name, pa.string()) for name in _column_names(file, line, header, needed))


def _column_names(file: object, line: int, header: list[str], needed: Collection[str]) -> list[str]:
    """The header's cells, with a name of its own for each empty or repeated one."""
    counts = Counter(header)
    for name in needed:
        if counts[match_column(name, list(counts)) or name] > 1:
            raise line_error(file, line, f"several columns are named {name!r}. Keep one")
    names: dict[str, None] = {}
    for position, cell in enumerate(header, 1):
        name = cell
        if not cell.strip() or cell in names:
            name = f"{cell.strip() or 'column'}_{position}"
            while name in counts or name in names:
                name += "_"
        names[name] = None
    return list(names)


def text_batches(rows: Iterable[Record], file: object, schema: pa.Schema, footer_rows: int | None) -> Iterator[Batch]:
    width = len(schema)
    overhead = width * _CELL_OVERHEAD
    most_cells = width * limits.BATCH_ROWS
    # One flat list: thousands of live row lists would keep the garbage collector busy.
    held: list[str] = []
    size = line = 0
    cells = [""]
    for record in body(rows, file, width, footer_rows):
        line, cells, length = record
        held += cells
        size += length + overhead
        if len(held) == most_cells or size >= limits.BATCH_BYTES:
            yield _batch(held, schema)
            held, size = [], 0
    if held:
        yield _batch(held, schema)
    if footer_rows is None and _TOTAL.fullmatch(cells[0]):
        advice = 'To leave it out, set source_options={"footer_rows": 1}'
        log.warning("%s: line %d may be a row of totals, and is kept. %s.", file, line, advice)


def _batch(cells: list[str], schema: pa.Schema) -> Batch:
    width = len(schema)
    columns = [pa.array(cells[at::width], pa.string()) for at in range(width)]
    return Batch(pa.Table.from_arrays(columns, schema=schema), {})


class _Held(NamedTuple):
    """A row that is part of the footer if the file ends soon enough."""

    record: Record
    gap: int
    """The empty rows just above it."""

    @property
    def cells(self) -> list[str]:
        return self.record[1]


class _Above:
    """What the table's own rows look like."""

    def __init__(self) -> None:
        self.rows = 0
        self.has_gaps = self.has_lone_cells = self.starts_with_phrases = False

    def note(self, cells: list[str], gap: int) -> None:
        self.has_gaps |= bool(gap and self.rows)
        self.has_lone_cells |= _is_lone(cells)
        self.starts_with_phrases |= _is_phrase(cells[0])
        self.rows += 1


def body(rows: Iterable[Record], file: object, width: int, footer_rows: int | None) -> Iterator[Record]:
    """The rows with `width` cells. Any other row is empty, in the footer, or an error."""
    most_held = limits.FOOTER_ROWS if footer_rows is None else footer_rows
    held: list[_Held] = []
    above = _Above()
    empty = gap = run = 0

    def release(count: int) -> Iterator[Record]:
        for row in held[:count]:
            if len(row.cells) != width:
                raise _ragged(file, row, width)
            above.note(row.cells, row.gap)
            yield row.record
        del held[:count]

    for record in rows:
        line, cells, length = record
        whole = len(cells) == width
        if not (any(cells) if whole else "".join(cells).strip()):
            empty, gap, run = empty + 1, gap + 1, run + 1 + length // 100
            if run > limits.EMPTY_RUN:
                raise line_error(file, line, limits.TOO_MANY_EMPTY)
        elif whole and not (held or gap or footer_rows) and above.rows >= _SAMPLE_ROWS:
            yield record
        else:
            held.append(_Held(record, gap))
            gap = run = 0
            if footer_rows is None and length > limits.BATCH_BYTES // most_held:
                yield from release(len(held))
            yield from release(int(len(held) > most_held))
            while footer_rows is None and held and not held[0].gap and len(held[0].cells) == width:
                yield from release(1)  # No footer starts with such a row.
    if held and footer_rows is None:
        yield from release(len(held) - _footer_length(held, above, file, width))
    if held:
        log.warning("%s: skipped %s, a footer below the table.", file, line_span(held[0].record[0], held[-1].record[0]))
    if empty:
        log.info("%s: skipped %s.", file, counted(empty, "empty row"))


def _is_lone(cells: list[str]) -> bool:
    return not any(cells[1:])


def _is_phrase(cell: str) -> bool:
    return " " in cell.strip()


def _footer_length(held: list[_Held], above: _Above, file: object, width: int) -> int:
    """How many of the file's last rows are surely notes. Rows that may be either are an error."""
    lone = len(list(takewhile(lambda row: _is_lone(row.cells), reversed(held))))
    start = next((at for at in range(len(held) - lone, len(held)) if held[at].gap), len(held))
    table, notes = held[:start], held[start:]
    if not any(_is_phrase(row.cells[0]) for row in notes):
        table, notes = held, []
    if any(len(row.cells) != width for row in table):
        raise _ragged_at_the_end(file, held, width)
    if not notes or any(len(row.cells) < width for row in notes):
        return len(notes)
    # A spreadsheet pads its notes with empty cells, so only their look tells them from rows.
    for row in table:
        above.note(row.cells, row.gap)
    if not above.rows or (width > 1 and above.has_lone_cells):
        return 0
    if width > 1 and not above.starts_with_phrases:
        return len(notes)
    if notes[0].gap > 1 and len(notes) > 1 and not above.has_gaps:
        problem = (
            f"the last {counted(len(notes), 'row stands', 'rows stand')} apart, and may be a footer. To skip them, set "
            f'source_options={{"footer_rows": {len(notes)}}}. If they are rows of the table, set it to 0'
        )
        raise line_error(file, notes[0].record[0], problem)
    return 0


def _ragged_at_the_end(file: object, held: list[_Held], width: int) -> InputError:
    at = next(at for at, row in enumerate(held) if len(row.cells) != width)
    start = next((before for before in range(at, -1, -1) if held[before].gap), at)
    rest = held[start:]
    if not rest[0].gap and any(len(row.cells) == width for row in rest):
        return _ragged(file, held[at], width)
    advice = f'. If a footer starts on line {rest[0].record[0]}, set source_options={{"footer_rows": {len(rest)}}}'
    return _ragged(file, held[at], width, advice)


def _ragged(file: object, row: _Held, width: int, advice: str = "") -> InputError:
    cells = len(row.cells)
    problem = f"the row has {counted(cells, 'cell')} but the header has {width}"
    fix = "Put quotes around text that holds the delimiter" if cells > width else "Complete or remove the line"
    if row.gap and not advice:
        advice = ". If a footer starts here, give its number of rows as `footer_rows` in source_options"
    return malformed(file, row.record[0], problem, fix + advice)
