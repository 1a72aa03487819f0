"""A driver's Python values as Arrow columns. Values that fit no one type are kept as text."""

from __future__ import annotations

import json
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa

_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError)
_NUMERIC = (int, float, Decimal, list)
ZONED = pa.timestamp("us", "UTC")


class Kind(NamedTuple):
    """What the database says of a column."""

    type: pa.DataType
    parse: Callable[[Any], Any] | None = None
    binding: bool = True  # otherwise the values decide, and `type` is for a column that has none
    from_text: bool = False  # the values are text, of which Arrow reads all but the odd ones faster than `parse`


UNKNOWN = Kind(pa.string(), binding=False)
ANY_DECIMAL = Kind(pa.decimal128(38, 9), binding=False)
JSON = Kind(pa.json_(), lambda value: value if isinstance(value, str) else as_text(value))
UUIDS = Kind(pa.uuid(), lambda value: bytes.fromhex(str(value).replace("-", "")))


def decimal_kind(precision: int | None, scale: int | None) -> Kind:
    if precision is None or scale is None or not 0 <= scale <= precision <= 76 or not precision:
        return ANY_DECIMAL
    return Kind((pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale))


def list_kind(item: Kind) -> Kind:
    def parse(value: Any) -> Any:
        if isinstance(value, list):
            return [parse(inner) for inner in value]
        return value if value is None or item.parse is None else item.parse(value)

    return Kind(pa.list_(item.type), parse if item.parse else None, item.binding)


def struct_kind(fields: Mapping[str, Kind]) -> Kind:
    def parse(value: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _parsed([value[name]], kind)[0] for name, kind in fields.items()}

    return Kind(pa.struct({name: _storage(kind.type) for name, kind in fields.items()}), parse)


def as_array(values: Sequence[Any], kind: Kind) -> pa.Array:
    if kind.from_text:
        with suppress(*_UNFIT):
            return pa.array(values, pa.string()).cast(kind.type)
    with suppress(*_UNFIT):
        parsed = _parsed(values, kind)
        if kind.binding:
            with suppress(*_UNFIT):
                return pa.array(parsed, _storage(kind.type)).cast(kind.type)
        return _inferred(parsed)
    return _texts(values)


def own_numbers(values: Sequence[Any], array: pa.Array) -> list[Any]:
    """Those of the values to which `array` gives another's type or scale, and None for the rest."""
    classes = set(map(type, values)) - {type(None)}
    if classes <= {str} or (classes, array.type) in (({int}, pa.int64()), ({float}, pa.float64())):
        return [None] * len(values)
    pairs = zip(values, array.to_pylist(), strict=True)
    return [given if isinstance(given, _NUMERIC) and repr(given) != repr(kept) else None for given, kept in pairs]


def common_type(types: Collection[pa.DataType], kind: Kind) -> pa.DataType:
    """The type of a column whose batches, apart from those of nulls alone, had these."""
    if not types:
        return kind.type
    if len(types) > 1 and pa.string() in types:
        return pa.string()
    try:
        found = pa.unify_schemas([pa.schema([("", type_)]) for type_ in types], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return found if kind.binding and found == kind.type else _widest(found)


def as_type(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if array.type == type_:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), _storage(type_)).cast(type_)
    return _texts(array.to_pylist()) if type_ == pa.string() else array.cast(type_)


def as_text(value: Any) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        return "\\x" + value.hex()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, set):  # MySQL's SET
        return ",".join(sorted(value))
    # A whole number reads the same whether or not its batch made a float of it.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _parsed(values: Sequence[Any], kind: Kind) -> Sequence[Any]:
    return [None if value is None else kind.parse(value) for value in values] if kind.parse else values


def _texts(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def _inferred(values: Sequence[Any]) -> pa.Array:
    classes = set(map(type, values)) - {type(None)}
    if classes == {dict}:
        return as_array(values, JSON)
    if classes == {UUID}:
        return as_array(values, UUIDS)
    if set in classes or (len(classes) > 1 and not classes <= {int, float} and not classes <= {int, Decimal}):
        return _texts(values)  # Arrow would make bytes of text, or a date of a time
    if Decimal in classes and not all(value is None or Decimal(value).is_finite() for value in values):
        return _texts(values)
    try:
        array = pa.array(values)
    except OverflowError:
        array = pa.array([None if value is None else Decimal(value) for value in values])
    return array.cast(ZONED) if pa.types.is_timestamp(array.type) and array.type.tz else array


def _storage(type_: pa.DataType) -> pa.DataType:
    if pa.types.is_list(type_):
        return pa.list_(_storage(type_.value_type))
    return type_.storage_type if isinstance(type_, pa.BaseExtensionType) else type_


def _widest(type_: pa.DataType) -> pa.DataType:
    """So that a decimal's precision does not depend on the day's largest value."""
    if pa.types.is_list(type_):
        return pa.list_(_widest(type_.value_type))
    if pa.types.is_decimal(type_):
        return pa.decimal128(38, type_.scale) if type_.precision <= 38 else pa.decimal256(76, type_.scale)
    return type_
