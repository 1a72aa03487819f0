"""Tells the arguments that can be checked when a DAG is parsed from those that Airflow fills in later."""

from __future__ import annotations

import os
from collections.abc import Iterator, Mapping
from contextlib import contextmanager

from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import XComArg
from pydantic import BaseModel, ValidationError

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import checked
from airflow_provider_llm._core.contract.spec import holds_rows

_JINJA_MARKUP = ("{{", "{%", "{#")


class BadArgument(InputError, AirflowFailException):
    """A constructor's refusal. A mapped task is built on the worker, where another try would not help."""


def is_literal(value: object) -> bool:
    """Whether a template field's value is final. This follows the cases of Airflow's `render_template`."""
    if isinstance(value, str):
        return not any(markup in value for markup in _JINJA_MARKUP)
    if isinstance(value, os.PathLike):
        return is_literal(str(value))
    if isinstance(value, Mapping):
        return all(map(is_literal, value.values()))
    if isinstance(value, list | tuple | set):
        return all(map(is_literal, value))
    # Asked of the class, since a DataFrame has an attribute for each column.
    return not (hasattr(type(value), "resolve") or hasattr(type(value), "template_fields"))


def is_rows(value: object) -> bool:
    """Whether a source is rows itself, whose text must not be rendered."""
    if isinstance(value, list | tuple):
        return not (value and all(isinstance(item, XComArg) for item in value))
    return not isinstance(value, XComArg) and holds_rows(value)


@contextmanager
def refusing(task_id: str) -> Iterator[None]:
    """Names the task, since an import error is shown for the whole DAG file."""
    try:
        yield
    except InputError as error:
        raise BadArgument(f"Task {task_id}: {error}") from None


def check_literals(model: type[BaseModel], values: Mapping[str, object]) -> None:
    """Raises for each fault, at any depth, that no template or upstream output has a part in."""
    if is_literal(values):
        checked(model, values)
        return
    try:
        model.model_validate(_as_templates(values))
    except ValidationError as error:
        if faults := [
            f"{'.'.join(map(str, fault['loc']))}: {fault['msg'].removeprefix('Value error, ')}"
            for fault in error.errors()
            if is_literal(fault["input"])
        ]:
            raise InputError("; ".join(faults)) from None


def _as_templates(value: object) -> object:
    """Validators expect plain data, which an XComArg is not."""
    if isinstance(value, Mapping):
        return {name: _as_templates(inner) for name, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_as_templates(inner) for inner in value]
    return value if is_literal(value) else "{{ later }}"
