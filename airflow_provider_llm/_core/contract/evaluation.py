"""One checked description of an evaluation, which all three runtimes build."""

from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from airflow_provider_llm._core.contract.arguments import EvaluationArguments, JobArguments
from airflow_provider_llm._core.contract.declarations import declared, with_defaults
from airflow_provider_llm._core.contract.errors import InputError, about
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.contract.spec import (
    OF_THE_WHOLE_TASK,
    TableOptions,
    TableSpec,
    check_overrides,
    fields_of,
    is_place,
    overridden,
)

ANSWER_COLUMN = "_evaluated"  # a source with labels often has a column named `answer`
NEEDS_EXPECTED = "min_accuracy needs expected, which names the column with the right answers."
_ONLY_VARIANT = "default"
_MOST_VARIANTS = 50
_FOR_ALL_VARIANTS = {*OF_THE_WHOLE_TASK, *declared(EvaluationArguments).keys() - declared(JobArguments)} - {
    "incremental"
}
# Only the model's own answer to each row is judged, and a failed row is a wrong answer and no reason to stop.
_FOR_THE_FULL_RUN = ("min_agreement", "embedding_column", "canary_rows", "destination", "output_format")
_WHILE_EVALUATING = {"max_failed_fraction": 1.0, "output_column": ANSWER_COLUMN}


class EvaluationOptions(Strict):
    expected: str | dict[str, str] | None = None
    sample: Annotated[int, Field(ge=1)] = 500
    seed: int = 0
    min_accuracy: Annotated[float, Field(ge=0, le=1)] | None = None
    output_format: Literal["xlsx", "csv", "csv_exact", "parquet", "jsonl"] = "xlsx"


@dataclass(frozen=True)
class EvaluationJob:
    options: EvaluationOptions
    shared: TableSpec  # the arguments as they were given, before any variant overrides them
    variants: dict[str, TableSpec]

    @classmethod
    def of(cls, owner: type, arguments: Mapping[str, Any]) -> Self:
        """`arguments` are final values, with the defaults of `owner` filled in."""
        check_evaluation(arguments)
        options, shared = (
            fields_of(EvaluationOptions, arguments),
            TableSpec.of({**arguments, "output_column": ANSWER_COLUMN}),
        )
        if options.min_accuracy is not None and options.expected is None:
            raise InputError(NEEDS_EXPECTED)
        variants = {}
        for name, overrides in (arguments.get("variants") or {_ONLY_VARIANT: {}}).items():
            with naming(name):
                variants[name] = _answering(with_defaults(owner, {**arguments, **(overrides or {})}))
        return cls(options, shared, variants)


def _answering(arguments: Mapping[str, Any]) -> TableSpec:
    kept = {name: value for name, value in arguments.items() if name not in _FOR_THE_FULL_RUN}
    reuse = bool(TableSpec.of(arguments).settings.policy.reuse)  # "any" would take the other variants' answers
    return replace(TableSpec.of(kept | _WHILE_EVALUATING).but(reuse=reuse), is_judged=True)


def check_evaluation(arguments: Mapping[str, Any]) -> None:
    """Raise InputError for whatever can never work. Takes any subset of the arguments, and does no I/O."""
    _refuse_incremental(arguments)
    if "group" in arguments:
        raise InputError("An evaluation judges rows, so it takes no group.")
    if fields_of(EvaluationOptions, arguments).expected in ("", {}):
        raise InputError("expected is empty. Name the column with the right answers, or leave it out.")
    if not is_place(arguments.get("destination", "")):
        raise InputError("The destination of an evaluation must be a folder, as a path or a URI.")
    variants = arguments.get("variants", {})
    if not isinstance(variants, Mapping) or len(variants) > _MOST_VARIANTS:
        raise InputError(f"variants must map up to {_MOST_VARIANTS} names to the arguments that each overrides.")
    for name, overrides in variants.items():
        if not isinstance(name, str) or not name.strip() or not name.isprintable() or len(name) > 100:
            raise InputError("The name of a variant must be a text of 1 to 100 printable characters.")
        with naming(name):
            _check_overrides({} if overrides is None else overrides)


def _check_overrides(overrides: object) -> None:
    if isinstance(overrides, Mapping):
        _refuse_incremental(overridden(overrides))
    check_overrides(overrides, _FOR_ALL_VARIANTS, "holds for all variants, so give it beside variants.")


def _refuse_incremental(arguments: Mapping[str, Any]) -> None:
    if "incremental" in arguments and fields_of(TableOptions, {"incremental": arguments["incremental"]}).incremental:
        raise InputError(
            "An evaluation cannot be incremental: it draws its sample from the whole source, and writes no SQLTable. "
            "Leave incremental out."
        )


def naming(variant: str) -> AbstractContextManager[None]:
    return about(f"Variant {variant!r}")
