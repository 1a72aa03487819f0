"""One checked description of a table job. Operators, the command line and `run_table` all build it here."""

import os
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self, get_args, get_origin

import jinja2
from pydantic import BaseModel, Field, PlainValidator

from airflow_provider_llm._core.contract.arguments import JobArguments, Prompt, WholeJobArguments
from airflow_provider_llm._core.contract.closed_fields import field_values
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.placeholders import refuse_placeholders
from airflow_provider_llm._core.contract.settings import Generation, Model, Policy, Settings, Strict, Target, checked
from airflow_provider_llm._core.contract.source_kinds import holds_rows, not_a_table
from airflow_provider_llm._core.contract.source_options import SourceOptions
from airflow_provider_llm._core.contract.sql import Query, SQLTable, check_query, check_table, comes_later

OutputFormat = Literal["parquet", "jsonl", "csv", "csv_exact", "xlsx"]


def _flag_or_column(value: object) -> bool | str:
    if isinstance(value, str) and value.strip():
        return {"True": True, "true": True, "False": False, "false": False}.get(value, value)
    if not isinstance(value, bool):
        raise ValueError("must be a boolean or a column's name")
    return value


class TableOptions(Strict):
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
class TableJob:
    settings: Settings
    table: TableOptions
    output_type: Any
    source: Any = None
    prompt: Prompt | None = None
    system: Prompt | None = None
    input_file: Any = None
    destination: Any = None
    work_dir: Any = None

    @classmethod
    def of(cls, arguments: Mapping[str, Any]) -> Self:
        """`arguments` are final values, with their defaults filled in."""
        check_arguments(arguments)
        prepared = {"prepared": "input_file" in arguments}
        return cls(
            settings=Settings(
                target=Target.parse(arguments["model"], arguments.get("conn_id"), arguments.get("options")),
                generation=fields_of(Generation, {**arguments, **prepared}),
                policy=fields_of(Policy, arguments),
            ),
            table=fields_of(TableOptions, arguments),
            **{name: value for name, value in arguments.items() if name in cls.__dataclass_fields__},
        )


def fields_of(model: type[Model], arguments: Mapping[str, Any]) -> Model:
    return checked(model, {name: value for name, value in arguments.items() if name in model.model_fields})


def check_arguments(arguments: Mapping[str, Any]) -> None:
    """Raise InputError for whatever can never work. Takes any subset of the arguments, and does no I/O."""
    for model in (Generation, Policy, TableOptions):
        if not arguments.keys().isdisjoint(model.model_fields):  # a model's first use builds its validator
            fields_of(model, arguments)
    Target.parse(arguments.get("model", JobArguments.model), arguments.get("conn_id"), arguments.get("options"))
    labels_of(arguments.get("output_type", str))
    for name in ("prompt", "system"):
        if arguments.get(name):
            _check_prompt(name, arguments[name])
    for name in ("destination", "work_dir", "input_file"):
        if name == "destination" and isinstance(arguments.get(name), SQLTable):
            check_table(arguments[name])
        elif name in arguments and not is_place(arguments[name]):
            raise InputError(f"{name} must be a path or a URI, not {type(arguments[name]).__name__}.")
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
        _check_borrowing(fields_of(Generation, {**arguments, "prepared": "input_file" in arguments}))
    if arguments.get("min_agreement") is not None:
        _check_predicting(arguments)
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
    if _is_estimate(source):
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


def _is_estimate(value: object) -> bool:
    return isinstance(value, Mapping) and "estimate" in value and "format_version" in value


def labels_of(output_type: object) -> tuple[Any, ...]:
    """The labels of a Literal, and none for the other types that an answer can have."""
    if output_type is str or (isinstance(output_type, type) and issubclass(output_type, BaseModel)):
        return ()
    if get_origin(output_type) is not Literal:
        raise InputError("output_type must be str, a Literal of labels or a Pydantic model class.")
    labels = get_args(output_type)
    if len(labels) < 2 or set(map(type, labels)) not in ({str}, {int}, {bool}):
        raise InputError("A Literal as output_type needs at least two labels: all texts, all integers or all booleans.")
    return labels


def _check_predicting(arguments: Mapping[str, Any]) -> None:
    if arguments.get("file_columns") or "input_file" in arguments:
        what = "an input_file" if "input_file" in arguments else "attachments (file_columns)"
        raise InputError(f"min_agreement cannot be used with {what}: the classifier reads only the text of prompts.")
    if labels_of(output_type := arguments.get("output_type", str)):
        return
    fields = {} if output_type is str else field_values(output_type.model_json_schema())
    if not fields or None in fields.values():
        free = ", ".join(repr(name) for name, values in fields.items() if values is None)
        raise InputError(
            "min_agreement needs an output_type whose fields are all closed (enums, Literals and booleans), since a "
            f"classifier cannot write free text or numbers. Not closed: {free or 'the answer'}."
        )


def _check_borrowing(generation: Generation) -> None:
    if not generation.may_borrow:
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
