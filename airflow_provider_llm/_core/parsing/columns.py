"""The column that holds the values of a JSON schema."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from datetime import date, datetime
from decimal import Context, Decimal, Inexact, InvalidOperation
from functools import cache
from typing import Any, NamedTuple

import pyarrow as pa
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core.core_schema import DecimalSchema, FrozenSetSchema, SetSchema

_MOST_DIGITS = 38  # of a decimal, in Arrow's usual type and in most databases


class ColumnSchema(GenerateJsonSchema):
    """Keeps what JSON Schema has no words for: the digits that a Decimal states, and that a set has no order."""

    def decimal_schema(self, schema: DecimalSchema) -> dict[str, Any]:
        # Pydantic adds digits that are stated after a validator under the same names.
        digits = {name: value for name, value in schema.items() if name in ("max_digits", "decimal_places")}
        return {"type": "string", "format": "decimal"} | digits

    def set_schema(self, schema: SetSchema) -> dict[str, Any]:
        return super().set_schema(schema) | {"format": "set"}

    def frozenset_schema(self, schema: FrozenSetSchema) -> dict[str, Any]:
        return super().frozenset_schema(schema) | {"format": "set"}


class AnswerColumn(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any] | None = None  # from a JSON value, where Arrow cannot take it as it is
    fields: dict[str, AnswerColumn] | None = None  # of a struct


MISFIT = (ArithmeticError, TypeError, ValueError, AttributeError, pa.ArrowException)  # from a value of another type
_JSON_TEXT = AnswerColumn(pa.string(), lambda value: json.dumps(value, ensure_ascii=False))
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TIMES = {
    "date": AnswerColumn(pa.date32(), date.fromisoformat),
    "date-time": AnswerColumn(pa.timestamp("us", "UTC"), datetime.fromisoformat),
}


def converted(column: AnswerColumn, value: Any) -> Any:
    return value if value is None or column.convert is None else column.convert(value)


def fits(column: AnswerColumn, value: Any) -> bool:
    """Whether the column would give the value back."""
    try:
        value = converted(column, value)
        return _same_shape(value, pa.scalar(value, column.type).as_py())
    except MISFIT:
        return False


def _same_shape(given: Any, held: Any) -> bool:
    """Arrow takes a text for a list of its letters, any dict for a struct, and 2.5 for 2."""
    if isinstance(held, dict):
        return (
            isinstance(given, dict)
            and (not given or not held.keys().isdisjoint(given))
            and all(_same_shape(given.get(name), value) for name, value in held.items())
        )
    if isinstance(held, list | tuple):
        return isinstance(given, list | tuple) and all(map(_same_shape, given, held))
    return not isinstance(held, int) or given == held


def _column(schema: Any, definitions: Mapping[str, Any], inside: tuple[str, ...] = ()) -> AnswerColumn:
    """What has no fixed shape (a union of types, `Any`, recursion) becomes JSON text."""
    if not isinstance(schema, Mapping):
        return _JSON_TEXT
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _JSON_TEXT if name in inside else _column(definitions[name], definitions, (*inside, name))

    def child(part: Any) -> AnswerColumn:
        return _column(part, definitions, inside)

    if "anyOf" in schema:
        choices = [child(choice) for choice in schema["anyOf"] if choice.get("type") != "null"]
        if choices and all(choice == choices[0] for choice in choices):
            return choices[0]
        return AnswerColumn(pa.float64()) if {c.type for c in choices} == {pa.int64(), pa.float64()} else _JSON_TEXT
    kind = schema.get("type")
    if kind == "array" and "items" in schema and "prefixItems" not in schema:
        item = child(schema["items"])
        if schema.get("format") == "set":  # Python's order differs from one process to the next
            return AnswerColumn(pa.list_(item.type), lambda items: [converted(item, i) for i in _sorted(items)])
        return AnswerColumn(pa.list_(item.type), item.convert and (lambda items: [converted(item, i) for i in items]))
    if kind == "object" and schema.get("properties") and not schema.get("additionalProperties"):
        return _struct({name: child(part) for name, part in schema["properties"].items()})
    if kind == "object" and not schema.get("properties") and isinstance(schema.get("additionalProperties"), Mapping):
        value = child(schema["additionalProperties"])
        return AnswerColumn(
            pa.map_(pa.string(), value.type), lambda items: [(k, converted(value, v)) for k, v in items.items()]
        )
    if schema.get("format") == "decimal" and (scale := schema.get("decimal_places")) is not None:
        precision = schema.get("max_digits", _MOST_DIGITS)
        if scale <= precision and 0 < precision <= _MOST_DIGITS:
            return _decimal(precision, scale)
    if kind == "string" and schema.get("format") in _TIMES:
        return _TIMES[schema["format"]]
    return AnswerColumn(_SCALARS[kind]) if isinstance(kind, str) and kind in _SCALARS else _JSON_TEXT


def _sorted(items: Any) -> list[Any]:
    if not isinstance(items, list):
        raise TypeError
    return sorted(items, key=lambda item: (0, item) if isinstance(item, int | float) else (1, str(item)))


def _struct(fields: dict[str, AnswerColumn]) -> AnswerColumn:
    arrow_type = pa.struct([(name, field.type) for name, field in fields.items()])
    if not any(field.convert for field in fields.values()):
        return AnswerColumn(arrow_type, None, fields)
    return AnswerColumn(
        arrow_type, lambda value: {name: converted(f, value.get(name)) for name, f in fields.items()}, fields
    )


@cache  # so that equal decimals in a union have equal columns
def _decimal(precision: int, scale: int) -> AnswerColumn:
    unit, exact = Decimal(1).scaleb(-scale), Context(precision, traps=[Inexact, InvalidOperation])
    return AnswerColumn(
        pa.decimal128(precision, scale), lambda value: Decimal(str(value)).quantize(unit, context=exact)
    )


def column_of(schema: Mapping[str, Any]) -> AnswerColumn:
    return _column(schema, schema.get("$defs", {}))
