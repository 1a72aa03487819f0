"""How a template prints a value. Wherever it makes text of one, a null skips the row and a date reads as a date."""

from __future__ import annotations

import json
from collections.abc import Callable, ItemsView, ValuesView
from copy import copy
from datetime import date, time, timedelta
from decimal import Decimal
from functools import wraps
from types import GeneratorType
from typing import Any, NoReturn
from uuid import UUID

import jinja2
from jinja2.defaults import DEFAULT_FILTERS

from airflow_provider_llm._core.contract.errors import InputError

_PLAIN = frozenset({str, int, bool})


class Skip(Exception):
    """There is nothing to ask about this row."""


def is_null(value: object) -> bool:
    return value is None or (isinstance(value, float) and value != value)


class Null(jinja2.Undefined):
    """A template may test it or give it a default; any other use skips the row."""

    __slots__ = ()

    def _skip(self, *args: object, **kwargs: object) -> NoReturn:
        raise Skip(f"{self._undefined_name or 'a value in the prompt'} is null")

    __str__ = __repr__ = __format__ = __iter__ = __len__ = __getitem__ = __call__ = __int__ = __float__ = _skip
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = __truediv__ = __rtruediv__ = _skip
    __floordiv__ = __rfloordiv__ = __pow__ = __rpow__ = __neg__ = __pos__ = __abs__ = __round__ = _skip
    __index__ = __rmod__ = __mod__ = __lt__ = __le__ = __gt__ = __ge__ = _fail_with_undefined_error = _skip

    def __eq__(self, other: object) -> bool:
        return other is None or isinstance(other, Null)

    __hash__ = jinja2.Undefined.__hash__


class _Printed:
    """Stands in a list or dict, which prints its members by `repr`, for a value whose `repr` is Python code."""

    def __init__(self, value: Any) -> None:
        self._value = value

    def __repr__(self) -> str:
        text = str(printable(self._value))
        return text if isinstance(self._value, Decimal) else repr(text)

    def __str__(self) -> str:
        return str(printable(self._value))

    def __format__(self, spec: str) -> str:
        return format(self._value, spec)

    def __float__(self) -> float:
        return float(self._value)

    def __int__(self) -> int:
        return int(self._value)

    def __getattr__(self, name: str) -> Any:
        return getattr(self._value, name)


def with_leaves(value: Any, change: Callable[[Any], Any]) -> Any:
    """With `change` applied to the single values in it. It is the same object if none of them changed."""
    if value.__class__ in _PLAIN:
        return value
    if not isinstance(value, dict | list | tuple | ValuesView | ItemsView):
        return change(value)
    old = list(value.items() if isinstance(value, dict) else value)
    new = [with_leaves(member, change) for member in old]
    if all(ours is theirs for ours, theirs in zip(new, old, strict=True)):
        return value
    if isinstance(value, dict):
        dict.update(changed := copy(value), new)  # a row stays a row
        return changed
    return tuple(new) if isinstance(value, tuple) else new


def as_null(value: Any) -> Any:
    return Null() if is_null(value) else value


def _as_member(value: Any) -> Any:
    return _Printed(value) if isinstance(value, date | time | timedelta | Decimal | UUID | bytes) else as_null(value)


def spelled(value: Any) -> Any:
    """Ready to be made text. A null in it skips the row only if it is printed."""
    if isinstance(value, GeneratorType):  # what `select` and `map` give, which would print as its address
        value = list(value)
    ready = with_leaves(value, _as_member)
    return value if isinstance(ready, _Printed) else ready


def printable(value: Any) -> Any:
    if value.__class__ in _PLAIN:
        return value
    if isinstance(value, bytes):
        raise InputError("A template cannot print bytes. To attach a file, name its column in file_columns.")
    return spelled(value)


def _prepared(name: str, prepare: Callable[[Any], Any], count: int | None = 1) -> Callable[..., Any]:
    """Jinja's filter, with its first `count` arguments prepared. None stands for all, also those with names."""
    original: Any = DEFAULT_FILTERS[name]
    start = int(hasattr(original, "jinja_pass_arg"))
    stop = count and start + count

    @wraps(original)
    def preparing(*args: Any, **kwargs: Any) -> Any:
        ready = [*args]
        ready[start:stop] = map(prepare, args[start:stop])
        return original(*ready, **(kwargs if count else {key: prepare(value) for key, value in kwargs.items()}))

    return preparing


def _to_json(value: Any, indent: int | None = None) -> str:
    """Jinja's own filter escapes for HTML, which a model would read as noise."""
    text = json.dumps(value, indent=indent, ensure_ascii=False, default=str)
    if "NaN" not in text:
        return text
    value = with_leaves(value, lambda leaf: None if is_null(leaf) else leaf)
    return json.dumps(value, indent=indent, ensure_ascii=False, default=str)


_MAKE_TEXT = "capitalize center e escape forceescape lower safe string striptags title trim upper urlencode"
FILTERS: dict[str, Callable[..., Any]] = {
    **{name: _prepared(name, spelled) for name in (*_MAKE_TEXT.split(), "urlize", "wordcount")},
    **{name: _prepared(name, as_null) for name in ("d", "default", "float", "int")},
    "format": _prepared("format", spelled, None),
    "pprint": _prepared("pprint", lambda value: with_leaves(value, _as_member)),
    "replace": _prepared("replace", spelled, 3),
    "join": _prepared("join", lambda values: map(spelled, as_null(values))),
    "tojson": _to_json,
}
