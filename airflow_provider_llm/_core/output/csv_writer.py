"""Tables as UTF-8 CSV. Text is always quoted, so an empty text differs from a null."""

from __future__ import annotations

import re
from collections.abc import Iterable
from pathlib import Path

import pyarrow as pa
import pyarrow.csv

from airflow_provider_llm._core.output.json_values import text_values
from airflow_provider_llm._core.sources.csv_guard import guarded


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
