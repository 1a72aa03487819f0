"""What can be told of an output_type without a table library."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import is_dataclass
from enum import Enum
from typing import Annotated, Any, Literal, get_args, get_origin

from pydantic import BaseModel, PydanticUndefinedAnnotation, PydanticUserError, TypeAdapter, create_model
from pydantic_core import SchemaError

from airflow_provider_llm._core.contract.errors import InputError


def base_of(output_type: Any) -> Any:
    """The type without its alias, validators and constraints."""
    if get_origin(output_type) is Annotated:
        return base_of(get_args(output_type)[0])
    inner = getattr(output_type, "__supertype__", None) or getattr(output_type, "__value__", None)
    return base_of(inner) if inner and not get_origin(output_type) else output_type


def has_fields(output_type: Any) -> bool:
    """Whether it is a model, a dataclass or a TypedDict."""
    base = base_of(output_type)
    kind = get_origin(base) or base
    return isinstance(kind, type) and (issubclass(kind, BaseModel) or is_dataclass(kind) or hasattr(kind, "__total__"))


def as_object(output_type: Any) -> Any:
    """The type that is asked for. Services demand an object, so any other value travels in one."""
    if has_fields(output_type):
        return output_type
    if get_origin(base_of(output_type)) is Literal:
        return create_model("Choice", label=(output_type, ...))
    return create_model("Answer", answer=(output_type, ...))


def schema_of(output_type: Any) -> dict[str, Any] | None:
    """The JSON schema that is sent. A text has none. Raises InputError for what cannot be an answer's type."""
    base = base_of(output_type)
    if base is str:
        return None
    if not (isinstance(base, type) or get_origin(base)):
        raise InputError(
            "output_type must be a type, such as str, bool, a Literal of labels, list[str] or a Pydantic model class."
        )
    labels = get_args(base)
    if get_origin(base) is Literal and (len(labels) < 2 or set(map(type, labels)) not in ({str}, {int}, {bool})):
        raise InputError("A Literal as output_type needs at least two labels: all texts, all integers or all booleans.")
    try:
        asked = as_object(output_type)
        is_model = isinstance(asked, type) and issubclass(asked, BaseModel)
        schema: dict[str, Any] = asked.model_json_schema() if is_model else TypeAdapter(asked).json_schema()
    except (PydanticUserError, PydanticUndefinedAnnotation, SchemaError, TypeError) as error:
        raise InputError(f"output_type has no JSON schema: {getattr(error, 'message', error)}") from None
    return schema


def labels_of(output_type: object) -> tuple[Any, ...]:
    """The labels of a Literal or an Enum, and none for the other types that an answer can have."""
    base = base_of(output_type)
    if isinstance(base, type) and issubclass(base, Enum):
        return tuple(member.value for member in base)
    return get_args(base) if get_origin(base) is Literal else ()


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
    fields = field_values(schema_of(output_type))
    if not fields or None in fields.values():
        free = ", ".join(repr(name) for name, values in fields.items() if values is None)
        raise InputError(
            "min_agreement needs an output_type whose fields are all closed (enums, Literals and booleans), since a "
            f"classifier cannot write free text or numbers. Not closed: {free or 'the answer'}."
        )
