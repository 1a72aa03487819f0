"""Finds keys under which a reply put what a field should hold. Validation ignores them, and fills in the default."""

from __future__ import annotations

from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any

from airflow_provider_llm._core.answers.labels import Schema, branches, of_key, of_place


def has_defaults(schema: Schema) -> bool:
    """Whether an answer may leave out a field, at any depth."""
    objects = (schema, *schema.get("$defs", {}).values())
    return any(one.get("properties", {}).keys() - set(one.get("required", ())) for one in objects)


def without_strays(value: Any, schemas: Iterable[Any], root: Schema) -> Any:
    if not isinstance(value, dict | list):
        return value
    kind = "object" if isinstance(value, dict) else "array"
    fitting = [branch for branch in branches(schemas, root) if branch.get("type", kind) == kind]
    if not fitting:
        return value
    if isinstance(value, list):
        return [without_strays(item, (of_place(a, n) for a in fitting), root) for n, item in enumerate(value)]
    fitting = [one for one in fitting if value.keys() >= set(one.get("required", ()))] or fitting
    strays = min((_strays(value, one.get("properties", {})) for one in fitting), key=len)
    kept = ((key, item) for key, item in value.items() if key not in strays)
    return {key: without_strays(item, (of_key(one, key) for one in fitting), root) for key, item in kept}


def _strays(value: dict[str, Any], fields: Schema) -> list[str]:
    """A remark beside a real answer is none."""
    unknown, missing = [key for key in value if key not in fields], [name for name in fields if name not in value]
    if not (unknown and missing):
        return []
    if all(value.get(name) in (None, "", [], {}) for name in fields):
        return unknown
    return [key for key in unknown if any(_is_like(key, name) or _holds(value[key], name) for name in missing)]


def _is_like(key: str, name: str) -> bool:
    key, name = key.casefold(), name.casefold()
    return name in key.split("_") or bool(get_close_matches(key, [name], cutoff=0.8))


def _holds(value: Any, name: str) -> bool:
    if isinstance(value, dict):
        return name in value or any(_holds(item, name) for item in value.values())
    return isinstance(value, list) and any(_holds(item, name) for item in value)
