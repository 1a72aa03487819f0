"""Tables as CSV files and workbooks, in which a spreadsheet changes no value and runs no text."""

from __future__ import annotations

import logging
import re
import tempfile
from collections import Counter
from collections.abc import Iterable
from datetime import date, datetime
from decimal import Decimal
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.sink import flattened
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.sources.files.csv import guarded
from airflow_provider_llm._core.storage.values import plain_values, text_values

# By output_format.
SHEET_EXTENSIONS = {"csv": "csv", "csv_exact": "csv", "xlsx": "xlsx"}

log = logging.getLogger(__name__)

SHEET_ROWS, SHEET_COLUMNS, CELL_UNITS = 1_048_576, 16_384, 32_767
_CUT_MARK = "…[cut]"
_DIGITS = 15
_FIRST_DAY = "1900-03-01"  # Excel's calendar is wrong before it
_DATE = re.compile(r"\d{4}-\d\d-\d\d")
_WHOLE_MILLISECONDS = re.compile(r"\d{4}-\d\d-\d\dT[\d:]{8}(\.\d{3}000)?")
_ROWS_AT_ONCE = 1_000


def write_sheet(file: Path, tables: pa.Table | Iterable[pa.Table], output_format: str | None = None) -> None:
    """Write one table, whole or in chunks, to a local file. Its extension says the format, unless that is given."""
    chunks = [tables] if isinstance(tables, pa.Table) else tables
    match output_format or file.suffix.lower().lstrip("."):
        case "xlsx":
            write_xlsx(file, chunks)
        case "csv" | "csv_exact":
            write_csv(file, chunks, exact=output_format == "csv_exact")
        case _:
            raise InputError(f"The name {file.name} must end in .csv or .xlsx.")


def admit_sheet(output_format: str, files: PlanFiles, rows: int, output: pa.Schema, column: str) -> None:
    """Raise InputError unless one file can hold so many rows of this schema, and each cell of the plan's source."""
    empty = pa.Table.from_batches([], output)
    fields = {name.casefold() for name in flattened(empty.select([column]), column).column_names}
    if clashes := [name for name in output.names if name != column and name.casefold() in fields]:
        raise InputError(
            f"The source has a column named {clashes[0]!r}, like a field of the answer. "
            "Set output_column to another name."
        )
    if output_format == "xlsx":
        xlsxwriter()
        require_room(rows, flattened(empty, column).num_columns)
        require_cells(map(files.source_rows, files.chunks))


def cut_answers(output_format: str, values: pa.Array, column: str) -> dict[int, str]:
    """By row, why the format cannot hold its answer."""
    fields = flattened(pa.table({column: values}), column).columns if output_format == "xlsx" else []
    reason = (
        f"The answer is longer than the {CELL_UNITS:,} characters that an Excel cell holds, so it was cut. "
        "It is stored whole: write CSV or Parquet."
    )
    return {place: reason for field in fields for place in too_long(field)}


def write_csv(file: Path, tables: Iterable[pa.Table], *, exact: bool) -> None:
    """Unless `exact`, text that a spreadsheet would run gets an apostrophe before it."""
    with file.open("wb") as stream:
        for number, table in enumerate(tables):
            names, columns = pa.array(table.column_names, pa.string()), list(map(_flat, table.columns))
            if not exact:
                names, columns = guarded(names), list(map(guarded, columns))
            elif number == 0:  # a reader tells the two formats apart by the header's quotes
                stream.write(",".join(map(_quoted_if_needed, table.column_names)).encode() + b"\n")
            options = pyarrow.csv.WriteOptions(include_header=number == 0 and not exact)
            pyarrow.csv.write_csv(pa.table(columns, names.to_pylist()), stream, options)


def _quoted_if_needed(name: str) -> str:
    return name if re.fullmatch(r"\w+", name) else '"{}"'.format(name.replace('"', '""'))


def _flat(column: pa.ChunkedArray) -> pa.ChunkedArray | pa.Array:
    type_ = column.type
    if pa.types.is_floating(type_):
        return column.cast(pa.float32()) if pa.types.is_float16(type_) else column
    if type_ in (pa.string(), pa.bool_()) or pa.types.is_integer(type_):
        return column
    return pa.array(text_values(column), pa.string())


class _AllDigits(float):
    """XlsxWriter prints 16 digits, and a float can need 17."""

    def __format__(self, spec: str) -> str:
        return repr(self).upper()


def xlsxwriter() -> Any:
    with needs_extra("excel"):
        import xlsxwriter
    return xlsxwriter


def require_room(rows: int, columns: int) -> None:
    if rows >= SHEET_ROWS:
        raise InputError(
            f"The table has {rows:,} rows, and an Excel sheet holds {SHEET_ROWS - 1:,} below its header. "
            "Write CSV or Parquet, or set limit."
        )
    if columns > SHEET_COLUMNS:
        raise InputError(
            f"The table has {columns:,} columns with its answers, and an Excel sheet holds {SHEET_COLUMNS:,}. "
            "Write CSV or Parquet, or drop some columns."
        )


def too_long(column: pa.Array | pa.ChunkedArray) -> list[int]:
    """The places of the values that a cell cannot hold."""
    if pa.types.is_primitive(column.type) or (
        column.type == pa.string() and (pc.max(pc.binary_length(column)).as_py() or 0) <= CELL_UNITS
    ):
        return []
    return [place for place, text in enumerate(text_values(column)) if text and _fitted(text) is not text]


def require_cells(tables: Iterable[pa.Table]) -> None:
    """Raise InputError for a value of the source that a workbook would cut."""
    rows = 0
    for table in tables:
        for name, column in zip(table.column_names, table.columns, strict=True):
            if places := too_long(column):
                raise InputError(
                    f"The column {name!r} is longer in row {rows + places[0] + 1:,} than the {CELL_UNITS:,} characters "
                    "that an Excel cell holds. Write CSV or Parquet, or shorten or drop that column in the source."
                )
        rows += len(table)


def write_xlsx(file: Path, tables: Iterable[pa.Table]) -> None:
    cut: Counter[str] = Counter()
    with tempfile.TemporaryDirectory(dir=file.parent) as spill:
        book = xlsxwriter().Workbook(file, {"constant_memory": True, "use_zip64": True, "tmpdir": spill})
        sheet, bold = book.add_worksheet(), book.add_format({"bold": True})
        writers = {
            str: (sheet.write_string, None),
            bool: (sheet.write_boolean, None),
            int: (sheet.write_number, book.add_format({"num_format": "0"})),  # or twelve digits show as 1E+11
            _AllDigits: (sheet.write_number, None),
            date: (sheet.write_datetime, book.add_format({"num_format": "yyyy-mm-dd"})),
            datetime: (sheet.write_datetime, book.add_format({"num_format": "yyyy-mm-dd hh:mm:ss"})),
        }
        sheet.freeze_panes(1, 0)
        row = 0
        with book:
            for table in tables:
                names = table.column_names
                require_room(max(row - 1, 0) + len(table), len(names))
                if not row:
                    sheet.set_column(0, len(names) - 1, 20)  # a date in a narrower column shows as ###
                    for place, name in enumerate(names):
                        sheet.write_string(0, place, _fitted(name), bold)
                    row = 1
                for batch in table.to_batches(_ROWS_AT_ONCE):
                    for cells in zip(*map(_cells, batch.columns), strict=True):
                        for place, cell in enumerate(cells):
                            if cell.__class__ is str and (fitted := _fitted(cell)) is not cell:
                                cell = fitted
                                cut[names[place]] += 1
                            if cell is not None:
                                write, style = writers[cell.__class__]
                                write(row, place, cell, style)
                        row += 1
    for name, count in cut.items():
        values = counted(count, f"value of {name!r} was", f"values of {name!r} were")
        log.warning(f"{values} cut to the {CELL_UNITS:,} characters that a cell holds.")


def _cells(column: pa.Array) -> list[Any]:
    type_ = column.type
    if pa.types.is_boolean(type_):
        return column.to_pylist()
    for applies, cell in (
        (pa.types.is_integer, _integer),
        (pa.types.is_floating, _float),
        (pa.types.is_decimal, _decimal),
        (pa.types.is_date, _date),
        (pa.types.is_timestamp, _timestamp),
    ):
        if applies(type_):
            return [None if value is None else cell(value) for value in plain_values(column)]
    return text_values(column)


def _integer(number: int) -> int | str:
    return number if abs(number) < 10**_DIGITS else str(number)


def _float(number: float) -> float | str:
    return _AllDigits(number) if not number or 1e-307 < abs(number) < 1e307 else repr(number)


def _decimal(text: str) -> float | str:
    exact = len(text.replace(".", "").strip("-0")) <= _DIGITS and abs(Decimal(text)) < 10**_DIGITS
    return _AllDigits(text) if exact else text


def _date(text: str) -> date | str:
    return date.fromisoformat(text) if _DATE.fullmatch(text) and text >= _FIRST_DAY else text


def _timestamp(text: str) -> datetime | str:
    """A cell has no zone, and no unit below a millisecond."""
    return datetime.fromisoformat(text) if _WHOLE_MILLISECONDS.fullmatch(text) and text >= _FIRST_DAY else text


def _fitted(text: str) -> str:
    """Excel counts in UTF-16, where an emoji is two."""
    if 2 * len(text) <= CELL_UNITS or len(units := text[: CELL_UNITS + 1].encode("utf-16-le")) <= 2 * CELL_UNITS:
        return text
    return units[: 2 * (CELL_UNITS - len(_CUT_MARK))].decode("utf-16-le", "ignore") + _CUT_MARK
