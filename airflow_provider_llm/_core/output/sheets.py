"""The formats that a spreadsheet opens."""

from __future__ import annotations

from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.output.csv_writer import write_csv
from airflow_provider_llm._core.output.flat import flattened
from airflow_provider_llm._core.output.xlsx_writer import (
    CELL_UNITS,
    require_cells,
    require_room,
    too_long,
    write_xlsx,
    xlsxwriter,
)
from airflow_provider_llm._core.planning.plan import PlanFiles

# By output_format.
SHEET_EXTENSIONS = {"csv": "csv", "csv_exact": "csv", "xlsx": "xlsx"}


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


def admit_sheet(output_format: str, rows: int, output: pa.Schema, column: str) -> None:
    """Raise InputError unless one file can hold so many rows of this schema."""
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


def admit_cells(output_format: str, files: PlanFiles) -> None:
    if output_format == "xlsx":
        require_cells(map(files.source_rows, files.chunks))


def cut_answers(output_format: str, values: pa.Array, column: str) -> dict[int, str]:
    """By row, why the format cannot hold its answer."""
    fields = flattened(pa.table({column: values}), column).columns if output_format == "xlsx" else []
    reason = (
        f"The answer is longer than the {CELL_UNITS:,} characters that an Excel cell holds, so it was cut. "
        "It is stored whole: write CSV or Parquet."
    )
    return {place: reason for field in fields for place in too_long(field)}
