"""Tables as CSV files and workbooks, in which a spreadsheet changes no value and runs no text."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.sink import flattened
from airflow_provider_llm._core.output.workbook import CELL_UNITS, too_long, write_workbook, xlsxwriter
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.sources.files.csv import guarded
from airflow_provider_llm._core.storage.values import text_values

# By output_format.
SHEET_EXTENSIONS = {"csv": "csv", "csv_exact": "csv", "xlsx": "xlsx"}

log = logging.getLogger(__name__)

SHEET_ROWS, SHEET_COLUMNS = 1_048_576, 16_384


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
    def admitted() -> Iterator[pa.Table]:
        rows = 0
        for table in tables:
            require_room(rows := rows + len(table), table.num_columns)
            yield table

    for name, count in write_workbook(file, admitted()).items():
        values = counted(count, f"value of {name!r} was", f"values of {name!r} were")
        log.warning(f"{values} cut to the {CELL_UNITS:,} characters that a cell holds.")
