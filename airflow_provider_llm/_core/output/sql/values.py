"""Brings values into the form that their column takes. What a column cannot hold becomes null."""

from __future__ import annotations

import math
import re
import uuid
from collections.abc import Callable
from datetime import date, datetime
from decimal import ROUND_HALF_UP, Context, Decimal
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.output.sql.columns import Column, Kind, kind_of
from airflow_provider_llm._core.output.sql.dialects import Dialect
from airflow_provider_llm._core.storage.tables import numbers
from airflow_provider_llm._core.storage.values import plain_values, text_values

_ARROW_TYPES = {
    Kind.BOOL: pa.bool_(),
    Kind.INT: pa.int64(),
    Kind.FLOAT: pa.float64(),
    Kind.TEXT: pa.string(),
    Kind.BYTES: pa.binary(),
    Kind.DATE: pa.date32(),
    Kind.TIME: pa.time64("us"),
    Kind.TIMESTAMP: pa.timestamp("us"),
    Kind.INSTANT: pa.timestamp("us", "UTC"),
}
_EPOCH = date(1970, 1, 1)
_FIRST_DAY, _END_DAY = (date.min - _EPOCH).days, (date.max - _EPOCH).days + 1
_TICKS = {"s": 86_400, "ms": 86_400 * 10**3, "us": 86_400 * 10**6}
_ESCAPED_NUL = re.compile(r"(?<!\\)((?:\\\\)*)\\u0000")
_WIDE = Context(prec=400, rounding=ROUND_HALF_UP)


def storable(column: pa.Array | pa.ChunkedArray, dialect: Dialect) -> pa.Array:
    """Without what no column of the database can hold. Each kind of value gets one Arrow type."""
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    if pa.types.is_dictionary(values.type):
        values = values.dictionary_decode()
    kind = kind_of(values.type)
    if kind in (Kind.DATE, Kind.TIMESTAMP, Kind.INSTANT):
        values = _in_common_years(values)
    if kind in _ARROW_TYPES:
        values = values.cast(_ARROW_TYPES[kind], safe=False)
    if kind is Kind.FLOAT and not dialect.holds_nan:
        values = _where(pc.invert(pc.is_nan(values)) if dialect.holds_infinity else pc.is_finite(values), values)
    return values


def fitted(values: pa.Array, column: Column, dialect: Dialect) -> pa.Array:
    """`values` have been through `storable`."""
    kind = kind_of(values.type) if column.kind is Kind.NULL else column.kind
    if values.null_count == len(values):
        return pa.nulls(len(values), _ARROW_TYPES.get(kind, pa.string()))
    if kind is Kind.JSON:
        values = _json(values, dialect)
    elif kind is Kind.ARRAY and column.item:
        return _lists(values, column, dialect)
    elif kind is Kind.VECTOR and kind_of(values.type) is Kind.ARRAY:
        return _vectors(values, column)
    elif kind is Kind.DECIMAL:
        return _decimals(values, column)
    elif kind is Kind.UUID:
        values = _each(lambda text: str(uuid.UUID(text)), _text(values), pa.string())
    elif kind is Kind.TEXT or kind not in _ARROW_TYPES:
        values = _text(values)
    else:
        values = _cast(values, _ARROW_TYPES[kind])
    if values.type == pa.string() and not dialect.holds_nul and _has_nul(values):
        values = pc.replace_substring(values, "\0", "\ufffd")
    return _within_limits(values, column)


def lost_rows(given: pa.Array | pa.ChunkedArray, column: Column, dialect: Dialect) -> list[int]:
    """Those whose value, or an item of it, the column cannot hold."""
    values = storable(given, dialect)
    if column.kind is Kind.VECTOR and kind_of(values.type) is Kind.ARRAY:
        kept = _where(_fits_vector(values, column), values)
    else:
        kept = fitted(values, column, dialect)
    rows = pc.indices_nonzero(pc.and_(given.is_valid(), kept.is_null())).to_pylist() if kept.null_count else []
    if column.kind is Kind.ARRAY and kept.null_count < len(kept):
        values = values.cast(pa.list_(values.type.value_type))
        gone = pc.and_(values.flatten().is_valid(), kept.flatten().is_null())
        rows += pc.list_parent_indices(values).filter(gone).unique().to_pylist()
    return rows


def _has_nul(texts: pa.Array) -> bool:
    """Many times quicker than a search of each text."""
    data = texts.buffers()[2]
    return data is not None and b"\0" in data.to_pybytes()


def _within_limits(values: pa.Array, column: Column) -> pa.Array:
    if column.bounds:
        low, high = column.bounds
        high = min(high, 2**63 - 1) if isinstance(high, int) else high
        inside = pc.and_(pc.greater_equal(values, low), pc.less_equal(values, high))
        if pa.types.is_floating(values.type):
            inside = pc.or_(inside, pc.invert(pc.is_finite(values)))
        values = _where(inside, values)
    if column.length and column.kind is Kind.TEXT:
        values = _where(pc.less_equal(pc.utf8_length(values), column.length), values)
    if column.max_bytes and column.kind in (Kind.TEXT, Kind.BYTES):
        values = _where(pc.less_equal(pc.binary_length(values), column.max_bytes), values)
    if column.pattern and column.kind is Kind.TEXT:
        values = _where(pc.match_substring_regex(values, column.pattern), values)
    return values


def _in_common_years(values: pa.Array) -> pa.Array:
    """The years 1 to 9999."""
    if getattr(values.type, "unit", None) == "ns":
        return values
    ticks = values.view(pa.int32() if values.type == pa.date32() else pa.int64())
    per_day = 1 if values.type == pa.date32() else _TICKS[getattr(values.type, "unit", "ms")]
    return _where(pc.and_(pc.greater_equal(ticks, _FIRST_DAY * per_day), pc.less(ticks, _END_DAY * per_day)), values)


def _text(values: pa.Array) -> pa.Array:
    return values if values.type == pa.string() else pa.array(text_values(values), pa.string())


def _cast(values: pa.Array, type_: pa.DataType) -> pa.Array:
    if values.type == pa.string() and pa.types.is_timestamp(type_):
        return _each(datetime.fromisoformat, values, type_)
    if values.type == pa.string() and pa.types.is_time(type_):
        return _each(lambda text: datetime.fromisoformat(f"2000-01-01T{text}").time(), values, type_)
    try:
        return values.cast(type_, safe=type_ != pa.float64())
    except pa.ArrowInvalid:
        return _each(lambda value: pa.scalar(value).cast(type_).as_py(), values, type_)


def _json(values: pa.Array, dialect: Dialect) -> pa.Array:
    """Text that is JSON already stays as it is."""

    def encoded(value: Any) -> str:
        try:
            text = msgspec.json.format(value, indent=-1) if isinstance(value, str) else None
        except (msgspec.DecodeError, RecursionError):
            text = None
        text = text or msgspec.json.encode(value).decode()
        return text if dialect.holds_nul else _ESCAPED_NUL.sub(r"\1\\ufffd", text)

    return pa.array([None if value is None else encoded(value) for value in plain_values(values)], pa.string())


def _lists(values: pa.Array, column: Column, dialect: Dialect) -> pa.Array:
    values = values.cast(pa.list_(values.type.value_type))
    item = dialect.read_type(column.name, column.declared.rpartition("[")[0])
    items = fitted(storable(pa.chunked_array([values.flatten()]), dialect), item, dialect)
    ends = pc.cumulative_sum(pc.list_value_length(values).fill_null(0))
    return pa.ListArray.from_arrays(pa.concat_arrays([pa.array([0], pa.int32()), ends]), items, mask=values.is_null())


def _vectors(values: pa.Array, column: Column) -> pa.Array:
    """As "[1,2,3]", which pgvector and DuckDB both read."""
    texts = pc.binary_join(values.cast(pa.list_(pa.float32())).cast(pa.list_(pa.string())), ",")
    return pc.binary_join_element_wise("[", _where(_fits_vector(values, column), texts), "]", "")


def _fits_vector(values: pa.Array, column: Column) -> pa.Array:
    vectors = values.cast(pa.list_(pa.float32()))
    lengths = pc.list_value_length(vectors).fill_null(0)
    odd = pc.list_parent_indices(vectors).filter(pc.invert(pc.is_finite(vectors.flatten()).fill_null(False)))
    is_long_enough = pc.equal(lengths, column.length) if column.length else pc.greater(lengths, 0)
    return pc.and_not(is_long_enough, pc.is_in(numbers(0, len(values)), odd))


def _decimals(values: pa.Array, column: Column) -> pa.Array:
    """As text, which loses no digit on the way. Only floating-point numbers are rounded, and never to whole ones."""
    if values.type == pa.int64() and (column.bounds is None or column.bounds[1] > 2**63):
        return values
    rounds = pa.types.is_floating(values.type) and column.scale != 0

    def digits(value: Any) -> str | None:
        number = Decimal(str(value))
        if not math.isfinite(number):
            return None
        rounded = number if column.scale is None else number.quantize(Decimal(1).scaleb(-column.scale), context=_WIDE)
        fits = column.bounds is None or column.bounds[0] < rounded < column.bounds[1]
        return f"{rounded:f}" if fits and (rounds or rounded == number) else None

    return _each(digits, values, pa.string())


def _each(convert: Callable[[Any], Any], values: pa.Array, type_: pa.DataType) -> pa.Array:
    def or_null(value: Any) -> Any:
        try:
            return None if value is None else convert(value)
        except (ValueError, ArithmeticError):
            return None

    return pa.array(list(map(or_null, values.to_pylist())), type_)


def _where(keep: pa.Array, values: pa.Array) -> pa.Array:
    return values if pc.all(keep, min_count=0).as_py() else pc.if_else(keep, values, pa.scalar(None, values.type))
