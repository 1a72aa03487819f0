"""The Arrow type of an answer column, and the question that it answers, derived from a JSON schema."""

from __future__ import annotations

import json
from collections.abc import Callable, Mapping
from datetime import date, datetime
from itertools import chain
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.requests import digest


class Column(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any] | None = None  # from a JSON value, where Arrow cannot take it as it is
    fields: dict[str, Column] | None = None  # of a struct


MISFIT = (OverflowError, TypeError, ValueError, AttributeError, pa.ArrowException)  # from a value of another type
_JSON_TEXT = Column(pa.string(), lambda value: json.dumps(value, ensure_ascii=False))
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TIMES = {
    "date": Column(pa.date32(), date.fromisoformat),
    "date-time": Column(pa.timestamp("us", "UTC"), datetime.fromisoformat),
}


def column_for(schema: Mapping[str, Any]) -> Column:
    """What has no fixed shape (a union of types, `Any`, recursion) becomes JSON text."""
    return _column(schema, schema.get("$defs", {}), ())


def question_of(schema: Mapping[str, Any]) -> str:
    """The same for schemas that differ only in the names of their classes and the order of their fields."""
    definitions = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}
    references: list[str] = []

    def numbered(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {
                k: sorted(v, key=str) if k == "required" and isinstance(v, list) else numbered(v)
                for k, v in sorted(node.items())
            }
        if not (isinstance(node, str) and node in definitions):
            return list(map(numbered, node)) if isinstance(node, list) else node
        if node not in references:
            references.append(node)
        return references.index(node)

    # The references grow as the classes are read.
    classes = chain([schema], map(definitions.__getitem__, references))
    return digest([numbered({k: v for k, v in one.items() if k not in ("title", "$defs")}) for one in classes])


def apply(column: Column, value: Any) -> Any:
    return value if value is None or column.convert is None else column.convert(value)


def fits(column: Column, value: Any) -> bool:
    """Whether the column would give the value back."""
    try:
        value = apply(column, value)
        return _same_shape(value, pa.scalar(value, column.type).as_py())
    except MISFIT:
        return False


def _same_shape(given: Any, held: Any) -> bool:
    """Arrow takes a text for a list of its letters, and any dict for a struct."""
    if isinstance(held, dict):
        return (
            isinstance(given, dict)
            and (not given or not held.keys().isdisjoint(given))
            and all(_same_shape(given.get(name), value) for name, value in held.items())
        )
    if isinstance(held, list | tuple):
        return isinstance(given, list | tuple) and all(map(_same_shape, given, held))
    return True


def _column(schema: Any, definitions: Mapping[str, Any], inside: tuple[str, ...]) -> Column:
    if not isinstance(schema, Mapping):
        return _JSON_TEXT
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _JSON_TEXT if name in inside else _column(definitions[name], definitions, (*inside, name))

    def child(part: Any) -> Column:
        return _column(part, definitions, inside)

    if "anyOf" in schema:
        choices = [child(choice) for choice in schema["anyOf"] if choice.get("type") != "null"]
        if choices and all(choice == choices[0] for choice in choices):
            return choices[0]
        return Column(pa.float64()) if {c.type for c in choices} == {pa.int64(), pa.float64()} else _JSON_TEXT
    kind = schema.get("type")
    if kind == "array" and "items" in schema and "prefixItems" not in schema:
        item = child(schema["items"])
        return Column(pa.list_(item.type), item.convert and (lambda items: [apply(item, i) for i in items]))
    if kind == "object" and schema.get("properties") and not schema.get("additionalProperties"):
        return _struct({name: child(part) for name, part in schema["properties"].items()})
    if kind == "object" and not schema.get("properties") and isinstance(schema.get("additionalProperties"), Mapping):
        value = child(schema["additionalProperties"])
        return Column(pa.map_(pa.string(), value.type), lambda items: [(k, apply(value, v)) for k, v in items.items()])
    if kind == "string" and schema.get("format") in _TIMES:
        return _TIMES[schema["format"]]
    return Column(_SCALARS[kind]) if isinstance(kind, str) and kind in _SCALARS else _JSON_TEXT


def _struct(fields: dict[str, Column]) -> Column:
    arrow_type = pa.struct([(name, field.type) for name, field in fields.items()])
    if not any(field.convert for field in fields.values()):
        return Column(arrow_type, None, fields)
    return Column(arrow_type, lambda value: {name: apply(f, value.get(name)) for name, f in fields.items()}, fields)
