"""One checked description of a table job. Operators, the command line and `run_table` all build it here."""

from __future__ import annotations

import os
import re
import sys
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from difflib import get_close_matches
from typing import Annotated, Any, Self

import jinja2
from pydantic import BeforeValidator, Field, PlainValidator

from airflow_provider_llm._core.contract.arguments import JobArguments, OutputFormat, Prompt, WholeJobArguments
from airflow_provider_llm._core.contract.declarations import declared, is_unset, with_defaults
from airflow_provider_llm._core.contract.errors import InputError, about
from airflow_provider_llm._core.contract.output_types import require_closed, schema_of
from airflow_provider_llm._core.contract.settings import (
    Generation,
    Model,
    Policy,
    Settings,
    SourceOptions,
    Strict,
    Target,
    checked,
)
from airflow_provider_llm._core.contract.sql import Query, SQLTable, check_query, check_table, comes_later

_NOT_ROWS = (str, bytes, bytearray, memoryview, os.PathLike, Mapping, set, frozenset)

_MOST_STEPS = 10
_FIRST_STEP_ONLY = ("fallback", "group", "min_agreement", "embedding_column", "canary_rows")
# A variant of an evaluation cannot change these either.
OF_THE_WHOLE_TASK = (
    *("source", "source_options", "limit", "subject_column", "work_dir", "reuse_scope", "incremental"),
    *("destination", "output_format", "estimate_only", "max_requests", "deadline", "cancel_on_kill"),
    *("max_cost_usd", "budget"),
)
_OF_THE_WHOLE_TABLE = (*OF_THE_WHOLE_TASK, *_FIRST_STEP_ONLY, "output_column", "task", "max_failed_fraction")

_OF_ROW = r"""row(?:\.(?P<attribute>[^\W\d]\w*)|\[\s*["']?(?P<item>[^]"'{}]+)["']?\s*\])"""
_NAMED = re.compile(rf"""(?:\{{\s*|\$|%\(){_OF_ROW}(?:[^{{}}\n]*\}}|\)\w)?""")
_BARE = re.compile(
    r"""
    \\[a-z]+(?:\{[^{}]*\})+  # LaTeX, which is passed over
    | \$?\{\s*(\w[\w -]*)(?:\.\w+|\[\w+\])*(?:![rsa])?(?::[<>^.,0][^\s{}]*|\|[^{}]*)?\}
    | %\((\w[\w -]*)\)[-#+.\d]*[a-z]
    | (?<!")\$([^\W\d]\w*)  # but not JSON Schema's "$id"
    """,
    re.VERBOSE,
)


def is_a(value: object, library: str, name: str) -> bool:
    """`isinstance` that imports nothing: a library that nobody has loaded has no instances."""
    return isinstance(value, getattr(sys.modules.get(library), name, ()))


def speaks_arrow(value: object) -> bool:
    return hasattr(type(value), "__arrow_c_stream__") or hasattr(type(value), "__arrow_c_array__")


def holds_rows(value: object) -> bool:
    """Whether the value is rows itself, unlike a path or a receipt, which only point to some."""
    if speaks_arrow(value) or is_a(value, "polars", "LazyFrame") or is_a(value, "pandas", "DataFrame"):
        return True
    if isinstance(value, _NOT_ROWS) or not isinstance(value, Iterable):
        return False
    # An open file iterates too, but its lines are not its rows.
    return isinstance(value, Sequence) or not hasattr(value, "readline")


def not_a_table(value: object) -> InputError:
    found = "None" if value is None else type(value).__name__
    return InputError(
        "source must be a path or a URI, a pandas or polars frame, an Arrow table or stream, "
        f"a list or an iterator of dicts or strings, a Query, an SQLTable, or another task's receipt, not {found}."
    )


def refuse_placeholders(name: str, template: str, is_column: Callable[[str], bool] = lambda word: False) -> None:
    """`{row.text}` is always a mistake, and `{text}` is one where `is_column` says so."""
    previous = ""
    for _, kind, text in jinja2.Environment().lex(template):
        if kind == "data" and previous != "raw_begin":
            if found := _NAMED.search(text):
                raise _mistake(name, found[0], found["attribute"] or found["item"])
            for found in _BARE.finditer(text):
                if found.lastindex and is_column(column := found[found.lastindex].strip()):
                    raise _mistake(name, found[0], column)
        previous = kind


def _mistake(name: str, placeholder: str, column: str) -> InputError:
    meant = "row | tojson" if column == "row" else f"row.{column}" if column.isidentifier() else f"row[{column!r}]"
    return InputError(
        f"The {name} template has {placeholder}, which would be sent as it stands for every row. Write "
        f"{{{{ {meant} }}}}, with double braces and not in an f-string. If the model is meant to see it, "
        "put it between {% raw %} and {% endraw %}."
    )


def _flag_or_column(value: object) -> bool | str:
    if isinstance(value, str) and value.strip():
        return {"True": True, "true": True, "False": False, "false": False}.get(value, value)
    if not isinstance(value, bool):
        raise ValueError("must be a boolean or a column's name")
    return value


def _names(value: object) -> object:
    return () if value is None else (value,) if isinstance(value, str) else value


Columns = Annotated[tuple[Annotated[str, Field(min_length=1)], ...], BeforeValidator(_names)]


class Grouping(Strict):
    by: Columns
    prompt: Any
    order_by: Columns = ()
    max_chars: Annotated[int, Field(ge=1, le=10_000_000)] = 40_000


class TableOptions(Strict):
    group: Grouping | None = None
    source_options: SourceOptions = Field(default_factory=SourceOptions)
    inputs: str | dict[str, str] | None = None
    file_columns: tuple[str, ...] = ()
    subject_column: Annotated[str, Field(min_length=1)] | None = None
    limit: Annotated[int, Field(ge=0)] | None = None
    incremental: Annotated[bool | str, PlainValidator(_flag_or_column)] = JobArguments.incremental
    output_column: Annotated[str, Field(min_length=1)] = JobArguments.output_column
    output_format: OutputFormat = WholeJobArguments.output_format  # type: ignore[assignment]
    estimate_only: bool = bool(WholeJobArguments.estimate_only)


@dataclass(frozen=True)
class TableSpec:
    settings: Settings
    table: TableOptions
    output_type: Any
    source: Any = None
    prompt: Prompt | None = None
    system: Prompt | None = None
    input_file: Any = None
    destination: Any = None
    work_dir: Any = None
    fallback: tuple[TableSpec, ...] = ()
    is_judged: bool = False  # it is a variant of an evaluation

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """`arguments` are final values, with their defaults filled in."""
        check_arguments(arguments)
        implied = {"prepared": "input_file" in arguments, "flex": arguments.get("mode") == "flex"}
        steps = _fallback_steps(cls, arguments)
        return cls(
            fallback=steps,
            settings=Settings(
                target=Target.parse(arguments["model"], arguments.get("conn_id"), arguments.get("options")),
                generation=fields_of(Generation, {**arguments, **implied}),
                policy=fields_of(Policy, arguments),
                steps_left=len(steps),
            ),
            table=fields_of(TableOptions, arguments),
            **{name: arguments[name] for name in arguments if name in cls.__dataclass_fields__ and name != "fallback"},
        )

    def but(self, **policy: Any) -> Self:
        """With these settings changed in every step."""
        steps = tuple(step.but(**policy) for step in self.fallback)
        return replace(self, settings=self.settings.but(**policy), fallback=steps)


def _fallback_steps(spec: type[TableSpec], arguments: Mapping[str, Any]) -> tuple[TableSpec, ...]:
    entries, steps = arguments.get("fallback") or (), []
    for number, entry in enumerate(entries, 1):
        with naming_step(number):
            step = spec.of(_step_arguments(arguments, entry))
        settings = step.settings.model_copy(update={"steps_left": len(entries) - number})
        steps.append(replace(step, settings=settings.but(max_failed_fraction=1.0)))  # the whole table is judged
    return tuple(steps)


def _step_arguments(first: Mapping[str, Any], entry: Mapping[str, Any]) -> dict[str, Any]:
    # A model that is None is refused here, or the default model would answer these rows.
    models = [Target.parse(each.get("model", first["model"]), None, None) for each in (first, entry)]
    left_out = {*_FIRST_STEP_ONLY, *entry}
    if models[0] != models[1]:
        left_out.add("prices")
    if models[0].service != models[1].service:  # one service's key must never be sent to another
        left_out |= {"conn_id", "options"}
    return {name: value for name, value in first.items() if name not in left_out} | overridden(entry)


def overridden(overrides: Mapping[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in with_defaults(JobArguments, overrides).items() if name in overrides}


def check_overrides(overrides: object, fixed: Collection[str], why: str) -> None:
    """For the arguments that a variant or a step overrides. `why` completes a sentence about one that is `fixed`."""
    if not isinstance(overrides, Mapping):
        raise InputError('Give the arguments that it overrides, as in {"model": "openai:gpt-5-mini"}.')
    own = declared(JobArguments).keys() - fixed
    for name in overrides:
        if name in fixed:
            raise InputError(f"{name} {why}")
        if name not in own:
            hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(str(name), own, 1))
            raise InputError(f"There is no argument {name!r}.{hint}")
    check_arguments(overridden(overrides))


def naming_step(number: int) -> AbstractContextManager[None]:
    return about(f"Fallback {number}") if number else nullcontext()


def _check_fallback(arguments: Mapping[str, Any]) -> None:
    entries = arguments["fallback"]
    if not isinstance(entries, list | tuple) or len(entries) > _MOST_STEPS:
        raise InputError(f'fallback must be a list of up to {_MOST_STEPS} dicts, as in [{{"model": "openai:gpt-5"}}].')
    if entries and ("input_file" in arguments or arguments.get("task") == "embedding"):
        raise InputError("fallback cannot be used with an input_file or with embeddings, which fit only one model.")
    for number, entry in enumerate(entries, 1):
        with naming_step(number):
            if entry == {}:
                raise InputError("It overrides nothing, so its rows would only fail again.")
            check_overrides(entry, _OF_THE_WHOLE_TABLE, "holds for the whole table, so give it beside fallback.")


def fields_of(model: type[Model], arguments: Mapping[str, Any]) -> Model:
    return checked(model, {name: value for name, value in arguments.items() if name in model.model_fields})


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise InputError for whatever can never work. Takes any subset of the arguments, and does no I/O."""
    for model in (Generation, Policy, TableOptions):
        if not arguments.keys().isdisjoint(model.model_fields):  # a model's first use builds its validator
            fields_of(model, arguments)
    Target.parse(arguments.get("model", JobArguments.model), arguments.get("conn_id"), arguments.get("options"))
    schema_of(arguments.get("output_type", str))
    for name in ("prompt", "system"):
        if arguments.get(name):
            _check_prompt(name, arguments[name])
    for name in ("destination", "work_dir", "input_file"):
        if name == "destination" and isinstance(arguments.get(name), SQLTable):
            check_table(arguments[name])
        elif name in arguments and not is_place(arguments[name]):
            raise InputError(f"{name} must be a path or a URI, not {type(arguments[name]).__name__}.")
    if "fallback" in arguments:
        _check_fallback(arguments)
    if "budget" in arguments and (budget := fields_of(Policy, arguments).budget) and is_unset(budget.name):
        raise InputError('budget.name is "None", as a template makes of a value that is not set. Name the budget.')
    if "group" in arguments:
        _check_grouping(arguments)
    if "source" in arguments:
        _check_source(arguments["source"])
    if "incremental" in arguments and fields_of(TableOptions, arguments).incremental:
        _check_incremental(arguments)
    if arguments.get("limit") is not None and getattr(arguments.get("destination"), "delete_missing", False):
        raise InputError(
            "delete_missing cannot be used with limit: the rows past the limit would be taken for missing, and "
            "deleted. Leave one of them out."
        )
    if "reuse" in arguments and fields_of(Policy, arguments).reuse == "any":
        _check_reuse_any(fields_of(Generation, {**arguments, "prepared": "input_file" in arguments}))
    if arguments.get("min_agreement") is not None:
        _check_predicting(arguments)
    if "rows_per_request" in arguments and fields_of(Policy, arguments).rows_per_request > 1:
        _check_packing(arguments)
    if arguments.get("prompt") and arguments.get("inputs"):
        raise InputError("Give either prompt or inputs.")
    if "input_file" in arguments and ("source" in arguments or arguments.get("prompt") or arguments.get("system")):
        raise InputError("Give either input_file, or source and prompt.")


def _check_incremental(arguments: Mapping[str, Any]) -> None:
    if "input_file" in arguments:
        raise InputError("incremental cannot be used with an input_file, which has no keys. Give source and prompt.")
    if "destination" in arguments and not isinstance(arguments["destination"], SQLTable):
        raise InputError(
            "incremental needs an SQLTable as the destination, since only that remembers which rows were answered. "
            "Give one, or leave incremental out: stored answers are reused either way."
        )


def _check_source(source: object) -> None:
    if isinstance(source, Mapping) and "estimate" in source and "format_version" in source:
        raise InputError(
            "source is the receipt of an estimate. The task before this one ran with estimate_only=True, so it wrote "
            "no table. Run that task without estimate_only first."
        )
    if isinstance(source, SQLTable):
        check_table(source)
        if source.delete_missing:
            raise InputError("delete_missing is for an SQLTable that is a destination. Leave it out of a source.")
    elif isinstance(source, Query):
        check_query(source)
        for name, table in source.tables.items() if isinstance(source.tables, Mapping) else ():
            try:
                if not comes_later(table):
                    _check_source(table)
            except InputError as error:
                raise InputError(f"Query's table {name!r}: {error}") from None
    elif not (is_place(source) or is_receipt(source) or holds_rows(source)):
        raise not_a_table(source)


def is_place(value: object) -> bool:
    # Airflow's ObjectStoragePath is no PathLike.
    return isinstance(value, str | os.PathLike) or hasattr(type(value), "protocol")


def is_receipt(value: object) -> bool:
    return isinstance(value, Mapping) and bool(value.get("destination")) and "format_version" in value


def _check_predicting(arguments: Mapping[str, Any]) -> None:
    if arguments.get("file_columns") or "input_file" in arguments:
        what = "an input_file" if "input_file" in arguments else "attachments (file_columns)"
        raise InputError(f"min_agreement cannot be used with {what}: the classifier reads only the text of prompts.")
    require_closed(arguments.get("output_type", str))


def _check_grouping(arguments: Mapping[str, Any]) -> None:
    grouping = checked(Grouping, arguments["group"], "group")
    if not grouping.prompt:
        raise InputError("group needs a prompt, which is the question about each group.")
    _check_prompt("group's prompt", grouping.prompt)
    if isinstance(grouping.prompt, str) and (single := re.search(r"(?<!\{)\{\s*group\.\w+\s*\}", grouping.prompt)):
        raise InputError(f"The group's prompt has {single[0]}, which would be sent as it stands. Write double braces.")
    for step in (arguments, *arguments.get("fallback", ())):
        unfit = [name for name in ("min_agreement", "file_columns", "inputs", "input_file") if step.get(name)]
        unfit += [name for name in ("prompt", "system") if name in step and step is not arguments]
        unfit += ["rows_per_request"] * (fields_of(Policy, overridden(step)).rows_per_request > 1)
        unfit += ["incremental"] * bool(fields_of(TableOptions, overridden(step)).incremental)
        unfit += [f"task={step['task']!r}"] if step.get("task", "chat") != "chat" else []
        if unfit:
            raise InputError(f"group cannot be used with {unfit[0]}{' in a fallback' * (step is not arguments)}.")


def _check_packing(arguments: Mapping[str, Any]) -> None:
    unfit = [name for name in ("file_columns", "input_file", "inputs") if arguments.get(name)]
    if (task := arguments.get("task", "chat")) != "chat":
        unfit.append(f"task={task!r}")
    if unfit:
        raise InputError(
            f"rows_per_request is for chat prompts that are plain text, so it cannot be used with {unfit[0]}."
        )


def _check_reuse_any(generation: Generation) -> None:
    if not generation.takes_earlier_answers:
        what = "an input_file" if generation.prepared else f"task={generation.task!r}"
        raise InputError(
            f'reuse="any" is for chat prompts only, not for {what}, where the answers of two models may not be '
            "comparable. Use reuse=True."
        )


def _check_prompt(name: str, prompt: object) -> None:
    if isinstance(prompt, str):
        try:
            jinja2.Environment().parse(prompt)
        except jinja2.TemplateSyntaxError as error:
            raise InputError(f"The {name} template is broken on line {error.lineno}: {error.message}") from None
        refuse_placeholders(name, prompt)
    elif not callable(prompt):
        raise InputError(f"{name} must be a Jinja template or a function of the row.")
