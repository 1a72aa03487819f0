"""What an output_type's validators are given, and what is said when they object."""

from __future__ import annotations

from collections.abc import Container, Iterator, Mapping
from typing import Any, NoReturn

from pydantic import ValidationError

USER_FAULT = (Exception, SystemExit)  # whatever the code of an output_type may raise

_MOST_CHARS = 1_000
_MOST_PROBLEMS = 5


class Invalid(Exception):
    """The model finished, but its answer cannot be used. The message holds none of the answer."""

    def __init__(self, message: str, detail: str | None = None) -> None:
        super().__init__(message)
        detail = (detail or message).encode(errors="replace").decode()
        # With a validator's own words, which may quote the row and so are never logged.
        self.detail = detail if len(detail) <= _MOST_CHARS else detail[: _MOST_CHARS - 1] + "…"


class _NoRow(dict[str, Any]):
    """A check that cannot be made has not been passed."""

    def __missing__(self, column: str) -> NoReturn:
        message = "A validator of output_type reads the row, and this answer has none."
        raise Invalid(message, f"{message} It asked for {column!r}.")


def context_of(row: Mapping[str, Any] | None) -> dict[str, Any]:
    return {"row": _NoRow() if row is None else row}


def nodes_of(schema: Any) -> Iterator[dict[str, Any]]:
    """Every object in a schema, at any depth."""
    if isinstance(schema, dict):
        yield schema
        schema = list(schema.values())
    for part in schema if isinstance(schema, list | tuple) else ():
        yield from nodes_of(part)


def takes_context(core_schema: Any) -> bool:
    return any(
        node.get("type") == "with-info"
        # Pydantic sets private attributes by the same hook.
        or (
            isinstance(node.get("post_init"), str)
            and getattr(node["cls"], node["post_init"]).__name__ != "init_private_attributes"
        )
        for node in nodes_of(core_schema)
    )


def invalid_for(error: BaseException, field_names: Container[str] = (), wrapper: str | None = None) -> Invalid:
    """`wrapper` is the key that a value travelled under, which is no part of its place."""
    if isinstance(error, Invalid):
        return error
    if not isinstance(error, ValidationError):
        raised = f"A validator of output_type raised {type(error).__name__}"
        return Invalid(f"{raised}.", f"{raised}: {error}" if str(error) else None)
    safe, full = [], []
    for problem in error.errors(include_input=False)[:_MOST_PROBLEMS]:
        kind, steps, words = problem["type"], problem["loc"], problem["msg"]
        if kind == "json_invalid" and not steps:
            return unreadable(words)
        # Other keys, a validator's words and a union's tag are the model's text, or may quote it.
        place = ".".join(str(step) if isinstance(step, int) or step in field_names else "*" for step in steps)
        quotes = kind in ("value_error", "assertion_error", "union_tag_invalid") or "url" not in problem
        safe.append(f"{place or 'answer'}: {'rejected by a validator' if quotes else words}")
        place = ".".join(map(str, steps[1:] if steps[:1] == (wrapper,) else steps))
        words = words.removeprefix("Value error, ").removeprefix("Assertion failed, ") or "rejected by a validator"
        full.append(f"{place}: {words}" if place else words)
    if (more := error.error_count() - _MOST_PROBLEMS) > 0:
        full.append(f"and {more} more")
    return Invalid("The answer fails output_type. " + "; ".join(safe), "; ".join(full))


def unreadable(why: str = "") -> Invalid:
    message = "The answer holds no JSON that can be read."
    return Invalid(message, f"{message} {why}".strip())
