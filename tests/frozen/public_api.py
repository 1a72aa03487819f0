"""Describes the public names that the manual shows. After adding one: `python -m tests.frozen.public_api`."""

import argparse
import dataclasses
import enum
import inspect
import json
import re
from pathlib import Path

from airflow.sdk import BaseOperator

import airflow_provider_llm
from airflow_provider_llm import gpu, testing
from airflow_provider_llm._cli.main import build_parser

SNAPSHOT = Path(__file__).with_suffix(".json")
ROOT = Path(__file__).parents[2]
PAGES = [ROOT / "README.md", *ROOT.glob("docs/*.md")]
SHOWN = {word for page in PAGES for word in re.findall(r"\w+", page.read_text())}
AIRFLOWS_OWN = inspect.signature(BaseOperator.__init__).parameters.keys() - {"task_id"}


def parameters(function):
    """For each parameter: its position, if it may be given by position, and its default."""
    described = {}
    for position, (name, parameter) in enumerate(inspect.signature(function).parameters.items()):
        if name != "self" and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
            default = "required" if parameter.default is parameter.empty else repr(parameter.default)
            described[name] = default if parameter.kind is parameter.KEYWORD_ONLY else f"{position}: {default}"
    return described


def describe(name, value):
    if not inspect.isclass(value):
        yield name, parameters(value)
        return
    if issubclass(value, enum.Enum):
        yield name, {member.name: repr(member.value) for member in value}
    # Not `is_dataclass`: every operator inherits Airflow's fields, which would hide our arguments.
    elif "__dataclass_fields__" in vars(value) and not name.endswith(("Reply", "StandIn")):
        yield name, {field.name: "field" for field in dataclasses.fields(value)}
    elif hasattr(value, "__struct_fields__"):
        yield name, dict.fromkeys(value.__struct_fields__, "field")
    else:
        ours = [base for base in value.__mro__ if base.__module__.startswith("airflow_provider_llm")]
        bases = ours if not name.startswith("testing.") else ours[:1]
        inits = [base.__init__ for base in reversed(bases) if "__init__" in vars(base)]
        inherited = AIRFLOWS_OWN if issubclass(value, BaseOperator) else ()
        yield name, {key: facts for init in inits for key, facts in parameters(init).items() if key not in inherited}
    for member, attribute in inspect.getmembers(
        value, lambda member: inspect.isroutine(member) or isinstance(member, property)
    ):
        function = attribute.fget if isinstance(attribute, property) else attribute
        if (
            member in SHOWN
            and not member.startswith("_")
            and (getattr(function, "__module__", None) or "").startswith("airflow_provider_llm")
        ):
            yield f"{name}.{member}", parameters(function)


def commands(parser):
    yield (
        parser.prog,
        {
            flag: "required" if action.required else "optional"
            for action in parser._actions
            if not isinstance(action, argparse._SubParsersAction)
            for flag in action.option_strings or [action.dest]
        },
    )
    for action in parser._actions:
        if isinstance(action, argparse._SubParsersAction):
            for child in action.choices.values():
                yield from commands(child)


def public_api():
    found = dict(commands(build_parser()))
    for prefix, module in (("", airflow_provider_llm), ("gpu.", gpu), ("testing.", testing)):
        for name in module.__all__:
            found.update(describe(prefix + name, getattr(module, name)))
    return found


if __name__ == "__main__":
    SNAPSHOT.write_text(json.dumps(public_api(), indent=1, sort_keys=True) + "\n")
