"""Declares an argument once, as a class attribute: `name: Annotated[type, "Its meaning."] = default`.

Editors read such a class as they would a dataclass. This module gives `help()`, Airflow and the command line the
same view.
"""

from __future__ import annotations

import inspect
from collections.abc import Mapping
from dataclasses import field
from functools import cache
from typing import Annotated, Any, NamedTuple, TypeVar, dataclass_transform

from pydantic import BeforeValidator
from pydantic_core import PydanticUseDefault

T = TypeVar("T")
REQUIRED = inspect.Parameter.empty
_MARKS = ("templated", "may be unset")

Templated = Annotated[T, "templated"]
# A number, a flag or one of a few words. A template makes text of it, and "None" of a Param that is not set.
Setting = Annotated[T | str, "templated", "may be unset"]


def is_unset(value: object) -> bool:
    return value is None or (isinstance(value, str) and value.strip() in ("", "None"))


def _default_if_unset(value: object) -> object:
    if is_unset(value):
        raise PydanticUseDefault
    return value


# An optional number or flag whose template rendered to nothing counts as not given.
OR_DEFAULT = BeforeValidator(_default_if_unset)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(field,))
class Declared:
    """The base of classes that declare arguments."""


class Argument(NamedTuple):
    annotation: Any
    default: Any
    meaning: str
    templated: bool
    may_be_unset: bool


def declared(owner: Any) -> dict[str, Argument]:
    return _declared(owner)


@cache
def _declared(owner: type) -> dict[str, Argument]:
    """The arguments of a class, those of its bases first. An attribute with no sentence is not an argument."""
    arguments = {}
    for base in reversed(owner.__mro__):
        if issubclass(base, Declared) and base.__module__.partition(".")[0] == __name__.partition(".")[0]:
            for name, annotation in inspect.get_annotations(base, eval_str=True).items():
                notes = getattr(annotation, "__metadata__", ())
                if notes and notes[-1] not in _MARKS:
                    default, marks = vars(base).get(name, REQUIRED), (mark in notes for mark in _MARKS)
                    arguments[name] = Argument(annotation.__origin__, default, notes[-1], *marks)
    return arguments


def with_defaults(owner: type, given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that have a value. None, or a setting that a template left unset, stands for the default."""
    values = {}
    for name, argument in declared(owner).items():
        value = given.get(name)
        if argument.may_be_unset and isinstance(value, str):
            value = None if is_unset(value) else value.strip()
        value = argument.default if value is None else value
        if value is not None and value is not REQUIRED:
            values[name] = value
    return values


def signature_with(function: Any, arguments: Mapping[str, Argument], *, keep_kwargs: bool) -> inspect.Signature:
    """The function's signature, with the arguments spelt out that it takes as `**kwargs`."""
    own = inspect.signature(function)
    *named, kwargs = own.parameters.values()
    added = [
        inspect.Parameter(
            name, inspect.Parameter.KEYWORD_ONLY, default=argument.default, annotation=argument.annotation
        )
        for name, argument in arguments.items()
        if name not in own.parameters
    ]
    return own.replace(parameters=[*named, *added, *([kwargs] if keep_kwargs else [])])


def documented(summary: str | None, arguments: Mapping[str, Argument], *, in_airflow: bool) -> str:
    lines = (
        f":param {name}: {argument.meaning}{' (templated)' if in_airflow and argument.templated else ''}"
        for name, argument in arguments.items()
    )
    return "\n".join([inspect.cleandoc(summary or ""), "", *lines])
