"""Each driver's bulk path into a staging table, whose columns have the order of the rows'."""

from __future__ import annotations

import io
from collections.abc import Callable
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from airflow_provider_llm._core.output.sql.columns import Kind, kind_of

_STATEMENT_BYTES = 1 << 20


class Link(NamedTuple):
    connection: Any
    cursor: Any
    placeholder: str


Loader = Callable[[Link, str, pa.Table], None]


def copy_csv(link: Link, stage: str, table: pa.Table) -> None:
    statement = f"COPY {stage} FROM STDIN (FORMAT csv)"
    file = io.BytesIO()
    literals = pa.table(list(map(_postgres_literals, table.columns)), table.column_names)
    csv.write_csv(literals, file, csv.WriteOptions(include_header=False))
    if hasattr(link.cursor, "copy_expert"):  # psycopg 2, which older Postgres providers use
        file.seek(0)
        link.cursor.copy_expert(statement, file, _STATEMENT_BYTES)
    else:
        with link.cursor.copy(statement) as copy:
            copy.write(file.getbuffer())


def insert_rows(link: Link, stage: str, table: pa.Table) -> None:
    """MySQL's drivers send each call as one statement, and the server limits its size."""
    statement = f"INSERT INTO {stage} VALUES ({', '.join([link.placeholder] * table.num_columns)})"
    for batch in table.to_batches(max(1, len(table) * _STATEMENT_BYTES // (table.nbytes + 1))):
        link.cursor.executemany(statement, list(zip(*map(_bound_values, batch.columns), strict=True)))


def scan_arrow(link: Link, stage: str, table: pa.Table) -> None:
    link.cursor.from_arrow(table).insert_into(stage)


def write_frames(link: Link, stage: str, table: pa.Table) -> None:
    """Snowflake's connector uploads each frame as Parquet, and copies it in."""
    import pandas as pd
    from snowflake.connector import pandas_tools

    columns = [_hex(column) if kind_of(column.type) is Kind.BYTES else column for column in table.columns]
    frame = pa.table(columns, table.column_names).to_pandas(types_mapper=pd.ArrowDtype)
    pandas_tools.write_pandas(link.connection, frame, stage, use_logical_type=True)


def _hex(values: pa.Array | pa.ChunkedArray, prefix: str = "") -> pa.Array:
    return pa.array([None if data is None else prefix + data.hex() for data in values.to_pylist()], pa.string())


def _postgres_literals(column: pa.ChunkedArray) -> pa.Array:
    values = column.combine_chunks()
    if kind_of(values.type) is Kind.BYTES:
        return _hex(values, r"\x")
    if kind_of(values.type) is not Kind.ARRAY:
        return values
    items = pc.replace_substring_regex(values.values.cast(pa.string()), r'["\\]', r"\\\0")
    items = pc.binary_join_element_wise('"', items, '"', "").fill_null("NULL")
    joined = pc.binary_join(pa.ListArray.from_arrays(values.offsets, items, mask=values.is_null()), ",")
    return pc.binary_join_element_wise("{", joined, "}", "")


def _bound_values(values: pa.Array) -> list[Any]:
    kind = kind_of(values.type)
    if kind is Kind.DECIMAL:
        return [None if number is None else f"{number:f}" for number in values.to_pylist()]
    if kind in (Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.INSTANT):
        return [None if time is None else str(time) for time in values.to_pylist()]
    return values.to_pylist()
