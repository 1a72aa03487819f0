"""Ways to tell a model the shape of its answer."""

from __future__ import annotations

import math
from collections.abc import Mapping
from functools import partial
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._formats.replies import json_text

_LISTS_OF_SCHEMAS = ("anyOf", "oneOf", "allOf", "prefixItems")
_FORMATS = ("date-time", "date", "time", "duration", "email", "uuid")
_MAX_DEPTH = 10
# What at least one strict decoder refuses.
BOUNDS = frozenset(("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf", "pattern")).union(
    ("minLength", "maxLength", "minItems", "maxItems", "uniqueItems")
)


def instruction(schema: Mapping[str, Any]) -> str:
    """For the system text, where the service cannot enforce a schema."""
    return f"Reply with one JSON value and nothing else. It must fit this JSON schema:\n{json_text(schema)}"


def instructed(request: Request, text: str | None) -> Request:
    return request._replace(system="\n\n".join(filter(None, (request.system, text)))) if text else request


def closed(
    schema: Mapping[str, Any], *, without: frozenset[str] = frozenset(), maps: bool = False, place: str = ""
) -> dict[str, Any]:
    """The schema as strict decoders want it: every object closed, with all of its fields required.

    Keywords in `without` move into the description. Answers are still checked against them here.
    """
    result = {key: value for key, value in schema.items() if key not in ("default", "discriminator")}
    if "$ref" in result and "$defs" not in result:
        return {"$ref": result["$ref"]}  # services refuse keywords beside a reference
    if "$ref" in result:  # a model that refers to itself
        result |= result["$defs"][result.pop("$ref").rpartition("/")[2]]
    where = f"output_type{place}"
    if not any(key in result for key in ("type", "enum", "const", *_LISTS_OF_SCHEMAS)):
        raise InputError(f"{where} may hold anything, which this service cannot enforce. Give it a type.")
    if "prefixItems" in result and not maps:
        raise InputError(f"{where} is a tuple, which this service cannot enforce. Use a list or a nested model.")
    unknown_format = {"format"} if result.get("format") not in _FORMATS else set()
    if moved := {key: result.pop(key) for key in sorted((without | unknown_format).intersection(result))}:
        result["description"] = f"{result.get('description', '')} {json_text(moved)}".strip()
    if "oneOf" in result:
        result["anyOf"] = result.pop("oneOf")
    if "const" in result:
        result["enum"] = [result.pop("const")]
    if "properties" in result:
        result |= {"required": list(result["properties"]), "additionalProperties": False}
    elif result.get("type") == "object" and not maps:
        raise InputError(
            f"{where} is a dict with free keys, which this service cannot enforce. "
            "Use a nested model, or a list of models with a key and a value."
        )
    child = partial(closed, without=without, maps=maps)
    for key in result.keys() & {"properties", "$defs"}:
        result[key] = {name: child(part, place=f"{place}.{name}") for name, part in result[key].items()}
    for key in result.keys() & set(_LISTS_OF_SCHEMAS):
        result[key] = [child(part, place=place) for part in result[key]]
    if "items" in result:
        result["items"] = child(result["items"], place=f"{place}[]")
    return result


def depth(schema: Mapping[str, Any], definitions: Any = None, inside: tuple[str, ...] = ()) -> float:
    """How deeply objects nest: infinite for a model that refers to itself."""
    definitions = schema.get("$defs", {}) if definitions is None else definitions
    if name := schema.get("$ref", "").rpartition("/")[2]:
        return math.inf if name in inside else depth(definitions[name], definitions, (*inside, name))
    parts = [*schema.get("properties", {}).values(), *(p for key in _LISTS_OF_SCHEMAS for p in schema.get(key, []))]
    parts += [schema["items"]] if "items" in schema else []
    return ("properties" in schema) + max((depth(part, definitions, inside) for part in parts), default=0)


def response_format(schema: Mapping[str, Any]) -> dict[str, Any]:
    """OpenAI's strict structured output."""
    strict = closed(schema, without=BOUNDS)
    if "properties" not in strict:
        raise InputError(
            "This service needs a model with fields. In place of a RootModel, give the type that it holds."
        )
    if _MAX_DEPTH < depth(schema) < math.inf:
        raise InputError(f"output_type nests more than {_MAX_DEPTH} models, which this service cannot enforce.")
    return {
        "response_format": {"type": "json_schema", "json_schema": {"name": "answer", "schema": strict, "strict": True}}
    }


def without_unlisted_keys(schema: Any) -> Any:
    """Pydantic's objects are open, and a small model invents keys until max_tokens."""
    if isinstance(schema, list):
        return [without_unlisted_keys(item) for item in schema]
    if not isinstance(schema, dict):
        return schema
    is_model = schema.get("type") == "object" and "properties" in schema
    parts = {key: without_unlisted_keys(value) for key, value in schema.items()}
    return {"additionalProperties": False} | parts if is_model else parts
