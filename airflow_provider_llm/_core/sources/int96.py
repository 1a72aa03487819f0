"""The INT96 timestamps of Spark, Hive and Impala, which have both every year and nanoseconds.

Arrow holds only one of the two, and by default wraps a far date round without a word. So a column is read in
nanoseconds where its dates allow, else in microseconds, and as text if it needs both.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from enum import Flag, auto
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.storage.times import timestamp_text
from airflow_provider_llm._core.storage.values import leaves

_NEAR_MICROS = 2**63 // 1_000 - 1


class Need(Flag):
    FAR_DATES = auto()
    NANOSECONDS = auto()


class Int96Column(NamedTuple):
    in_nanos: pa.DataType
    in_micros: pa.DataType
    need: Need


Int96Columns = dict[str, Int96Column]
Needs = dict[str, Need]


def int96_names(parquet: pq.ParquetFile) -> list[str]:
    """The columns that hold any, at whatever depth."""
    paths = zip(parquet.reader.column_paths, parquet.schema, strict=True)
    return list(dict.fromkeys(path[0] for path, leaf in paths if leaf.physical_type == "INT96"))


def survey(files: list[pq.ParquetFile], names: list[str], origin: str) -> Int96Columns:
    """From one file, opened in nanoseconds, microseconds and milliseconds."""
    needs = dict.fromkeys(names, Need(0))
    pieces = (file.iter_batches(1_000, columns=names, use_threads=False) for file in files)
    for batches in zip(*pieces, strict=True):
        for name in names:
            for nanos, micros, millis in zip(*(leaves(batch[name]) for batch in batches), strict=True):
                if nanos.type == micros.type:
                    continue
                if _is_wrapped(nanos, micros, millis):
                    raise InputError(
                        f"{origin}: {name!r} holds an INT96 timestamp that cannot be read for certain, such as one "
                        "after the year 287,000 or before 4713 BC. Export it in microseconds, or as text."
                    )
                needs[name] |= _need(nanos, micros)
    schemas = files[0].schema_arrow, files[1].schema_arrow
    return {name: Int96Column(schemas[0].field(name).type, schemas[1].field(name).type, needs[name]) for name in names}


def joint_needs(files: Iterable[Int96Columns]) -> Needs:
    needs: Needs = defaultdict(lambda: Need(0))
    for columns in files:
        for name, column in columns.items():
            needs[name] |= column.need
    return needs


def holding_type(name: str, column: Int96Column, need: Need, origin: str) -> pa.DataType:
    if Need.FAR_DATES not in need:
        return column.in_nanos
    if Need.NANOSECONDS not in need:
        return column.in_micros
    if pa.types.is_timestamp(column.in_nanos):
        return pa.string()
    raise InputError(
        f"{origin}: the timestamps inside {name!r} have both nanoseconds and dates outside the years 1678 to 2261, "
        "which no one type holds. Export them in microseconds, or as text."
    )


def with_far_dates(nanos: pa.RecordBatch, micros: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The first batch, with the columns that the second holds better."""
    columns = dict(zip(schema.names, nanos.columns, strict=True))
    for name in micros.schema.names:
        if schema.field(name).type == pa.string():
            parts = micros[name].view(pa.int64()).to_pylist(), _rest(nanos[name], micros[name]).to_pylist()
            texts = [None if at is None else timestamp_text(at * 1_000 + rest) for at, rest in zip(*parts, strict=True)]
            columns[name] = pa.array(texts, pa.string())
        elif micros[name].type == schema.field(name).type:
            columns[name] = micros[name]
    return pa.record_batch(list(columns.values()), schema=schema)


def _is_wrapped(nanos: pa.Array, micros: pa.Array, millis: pa.Array) -> bool:
    """Arrow takes a negative day or time of day, which writers leave when they overflow, for a huge one.

    Such a day is too far for microseconds. Such a time adds 2**64 nanoseconds, which are no whole microseconds.
    """
    ticks = millis.view(pa.int64())
    moved = pc.and_(pc.greater(ticks, _NEAR_MICROS // 1_000), pc.less(ticks, 2**64 // 10**6 + 86_400_000))
    return bool(pc.any(pc.or_(pc.greater(ticks, _NEAR_MICROS), pc.and_(moved, _is_fine(nanos, micros)))).as_py())


def _is_fine(nanos: pa.Array, micros: pa.Array) -> pa.Array:
    return pc.not_equal(_rest(nanos, micros), 0)


def _need(nanos: pa.Array, micros: pa.Array) -> Need:
    far = any(abs(end or 0) > _NEAR_MICROS for end in pc.min_max(micros.view(pa.int64())).as_py().values())
    fine = pc.any(_is_fine(nanos, micros)).as_py()
    return (Need.FAR_DATES if far else Need(0)) | (Need.NANOSECONDS if fine else Need(0))


def _rest(nanos: pa.Array, micros: pa.Array) -> pa.Array:
    """The nanoseconds past each microsecond. The product wraps round just as the reading did."""
    return pc.subtract(nanos.view(pa.int64()), pc.multiply(micros.view(pa.int64()), 1_000))
