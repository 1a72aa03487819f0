"""The flags that are made from a job's declared arguments, and the checks of a flag's text."""

from __future__ import annotations

import json
import re
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime, timedelta
from types import UnionType
from typing import Any, Literal, Union, get_args, get_origin

from airflow_provider_llm._core.contract.declarations import Argument, declared

CONN_ID_HELP = "an Airflow connection (default: credentials from the environment)"


def text(given: str) -> str:
    if not given.strip():  # usually an unset shell variable, which would mean the current folder
        raise ArgumentTypeError("must not be empty")
    return given


def place(given: str) -> str:
    """A path or URI, which will be printed."""
    if re.match(r"\w+://[^/@]*:[^/@]*@", given):
        raise ArgumentTypeError("must not hold a password")
    return text(given)


def number_up_to(most: int) -> Callable[[str], int]:
    def number(given: str) -> int:
        if not given.isdecimal() or not 1 <= int(given) <= most:
            raise ArgumentTypeError(f"must be a number from 1 to {most}")
        return int(given)

    return number


def json_object(given: str) -> dict[str, Any]:
    try:
        value = json.loads(given)
    except json.JSONDecodeError as error:
        raise ArgumentTypeError(f"not JSON: {error}") from None
    if not isinstance(value, dict):
        raise ArgumentTypeError("must be a JSON object")
    return value


def names(given: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, given.split(",")))))


def _labels(given: str) -> Any:
    labels = names(given)
    if len(labels) < 2:
        raise ArgumentTypeError("needs at least two different labels, separated by commas")
    return Literal[labels]


def _text_or_object(given: str) -> Any:
    return json_object(given) if given.lstrip().startswith("{") else text(given)


def _entries(given: str) -> list[Any]:
    if not given.lstrip().startswith(("{", "[")):
        return [{"model": model} for model in names(given) or [text("")]]
    entries = json_object(f'{{"": {given}}}')[""]
    return entries if isinstance(entries, list) else [entries]


def add_declared(parser: ArgumentParser, owner: type) -> None:
    """Adds SOURCE, and a flag for each other argument that `owner` declares."""
    parser.add_argument("source", type=text, metavar="SOURCE", help="A table or documents: a file, folder, glob or URI")
    parser.add_argument(
        "--choices", dest="output_type", type=_labels, metavar="A,B,C", help="Answer with one of these labels."
    )
    for name, argument in declared(owner).items():
        if name not in ("source", "output_type"):
            default = f" Default: {argument.default}" if argument.default else ""
            meaning = (argument.meaning + default).replace("%", "%%")  # argparse takes help for a format string
            parser.add_argument(f"--{name.replace('_', '-')}", help=meaning, **_parsing(name, argument))


def _parsing(name: str, argument: Argument) -> dict[str, Any]:
    """How a flag's text becomes a value of the argument's type."""
    is_union = get_origin(argument.annotation) in (Union, UnionType)
    members = get_args(argument.annotation) if is_union else (argument.annotation,)
    kinds = {get_origin(member) or member: member for member in members}
    if name == "incremental":  # every setting may be text, so its type cannot say that text is a column here
        return {"type": text, "nargs": "?", "const": True, "metavar": "COLUMN"}
    if name == "fallback":
        return {"type": _entries, "action": "extend", "metavar": "MODEL|JSON"}
    if datetime in kinds:
        return {"type": text, "metavar": "TIME|SECONDS"}
    if Literal in kinds:
        return {"type": str.lower, "choices": ("true", "false") * (bool in kinds) + get_args(kinds[Literal])}
    if bool in kinds:
        return {"action": BooleanOptionalAction if argument.default else "store_true"}
    if Mapping in kinds and str in kinds:
        return {"type": _text_or_object, "metavar": "COLUMN|JSON"}
    for kind, parse, metavar in (
        (Mapping, json_object, "JSON"),
        (Sequence, names, "A,B"),
        (Callable, str, "JINJA"),
        (timedelta, float, "SECONDS"),
        (float, float, "NUMBER"),
        (int, int, "N"),
    ):
        if kind in kinds:
            return {"type": parse, "metavar": metavar}
    return {"type": text}
