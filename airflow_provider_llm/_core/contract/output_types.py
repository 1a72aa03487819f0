"""What can be told of an output_type without a table library."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, Literal, get_args, get_origin

from pydantic import BaseModel

from airflow_provider_llm._core.contract.errors import InputError


def labels_of(output_type: object) -> tuple[Any, ...]:
    """The labels of a Literal, and none for the other types that an answer can have."""
    if output_type is str or (isinstance(output_type, type) and issubclass(output_type, BaseModel)):
        return ()
    if get_origin(output_type) is not Literal:
        raise InputError("output_type must be str, a Literal of labels or a Pydantic model class.")
    labels = get_args(output_type)
    if len(labels) < 2 or set(map(type, labels)) not in ({str}, {int}, {bool}):
        raise InputError("A Literal as output_type needs at least two labels: all texts, all integers or all booleans.")
    return labels


def field_values(schema: Mapping[str, Any] | None) -> dict[str, tuple[Any, ...] | None]:
    """For each field of a JSON schema, the values of its enum or boolean. None for a field of any other type."""
    if schema is None:
        return {}
    definitions = schema.get("$defs", {})

    def resolved(node: Mapping[str, Any]) -> Mapping[str, Any]:
        return definitions.get(node["$ref"].rpartition("/")[2], {}) if "$ref" in node else node

    def values(node: Mapping[str, Any]) -> tuple[Any, ...] | None:
        node = resolved(node)
        if "enum" in node or "const" in node:
            return tuple(node.get("enum") or [node["const"]])
        if choices := node.get("anyOf") or node.get("oneOf"):
            each = [values(choice) for choice in choices]
            return None if None in each else tuple(value for some in each for value in some or ())
        return {"boolean": (False, True), "null": (None,)}.get(str(node.get("type")))

    return {name: values(field) for name, field in resolved(schema).get("properties", {}).items()}


def require_closed(output_type: Any) -> None:
    """Raise InputError unless a classifier could give such answers."""
    if labels_of(output_type):
        return
    fields = {} if output_type is str else field_values(output_type.model_json_schema())
    if not fields or None in fields.values():
        free = ", ".join(repr(name) for name, values in fields.items() if values is None)
        raise InputError(
            "min_agreement needs an output_type whose fields are all closed (enums, Literals and booleans), since a "
            f"classifier cannot write free text or numbers. Not closed: {free or 'the answer'}."
        )
