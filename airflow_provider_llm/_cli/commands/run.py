"""The arguments of `airflow-llm run`."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace, _ArgumentGroup
from collections.abc import Callable
from typing import Any, Literal

from airflow_provider_llm._cli.argument_types import OUTPUT_FORMATS, json_object, text
from airflow_provider_llm._core.contract.arguments import CallArguments
from airflow_provider_llm._core.contract.declarations import declared


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Ask a model about each row of a table, and write the table back with the answers."
    parser = add_parser("run", help=summary, description=summary)
    parser.set_defaults(execute=execute)
    add_job_flags(parser, needs_prompt=True)

    group = parser.add_argument_group("predicting")
    add_flag(group, "min_agreement", type=float, metavar="SHARE")
    add_flag(group, "embedding_column", type=text, metavar="NAME")

    group = parser.add_argument_group("output")
    group.add_argument(
        "--destination", type=text, metavar="PLACE", help="A folder, a .csv or .xlsx file, or sql://CONN_ID/TABLE."
    )
    add_flag(group, "output_format", choices=OUTPUT_FORMATS)
    add_flag(group, "output_column", metavar="NAME")
    group.add_argument("--json", action="store_true", help="Print only the receipt on stdout.")

    group = parser.add_argument_group("SQL tables", "SOURCE and --destination may be sql://CONN_ID/TABLE.")
    group.add_argument("--key", type=_names, metavar="A,B", help="The columns that identify a row.")
    add_flag(group, "incremental", type=text, nargs="?", const=True, metavar="COLUMN")
    group.add_argument(
        "--delete-missing", action="store_true", help="Delete the destination's rows that the source no longer has."
    )


def add_job_flags(parser: ArgumentParser, *, needs_prompt: bool) -> None:
    group = parser.add_argument_group("input")
    group.add_argument("source", type=text, metavar="SOURCE", help="A table or documents: a file, folder, glob or URI")
    group.add_argument("--prompt", required=needs_prompt, metavar="JINJA", help="Such as 'Summarise: {{ row.text }}'.")
    group.add_argument("--system", metavar="JINJA", help="The system text.")
    add_flag(group, "limit", type=int, metavar="N")
    add_flag(group, "subject_column", type=text, metavar="NAME")
    add_flag(group, "source_options", type=json_object, metavar="JSON")

    group = parser.add_argument_group("model")
    add_flag(group, "model", metavar="SERVICE:MODEL")
    group.add_argument(
        "--choices", dest="output_type", type=_labels, metavar="A,B,C", help="Answer with one of these labels."
    )
    add_flag(group, "max_tokens", type=int, metavar="N")
    add_flag(group, "options", type=json_object, metavar="JSON")
    add_flag(group, "conn_id", metavar="ID")
    add_flag(group, "mode", choices=("auto", "batch", "live"))

    group = parser.add_argument_group("money")
    add_flag(group, "work_dir", type=text, metavar="FOLDER")
    add_flag(group, "reuse", type=str.lower, choices=("true", "false", "any"))
    add_flag(group, "reuse_scope", type=text, metavar="NAME")
    add_flag(group, "max_cost_usd", type=float, metavar="USD")
    add_flag(group, "max_requests", type=int, metavar="N")
    add_flag(group, "estimate_only", action="store_true")
    add_flag(group, "retry_failed", action="store_true")


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._cli.run_steps import run_command

    run_command(arguments)


def add_flag(group: _ArgumentGroup, name: str, owner: type = CallArguments, **parsing: Any) -> None:
    argument = declared(owner)[name]
    default = f" Default: {argument.default}" if argument.default else ""
    meaning = (argument.meaning + default).replace("%", "%%")  # argparse takes help for a format string
    group.add_argument(f"--{name.replace('_', '-')}", help=meaning, **parsing)


def _names(given: str) -> tuple[str, ...]:
    return tuple(dict.fromkeys(filter(None, map(str.strip, given.split(",")))))


def _labels(given: str) -> Any:
    labels = _names(given)
    if len(labels) < 2:
        raise ArgumentTypeError("needs at least two different labels, separated by commas")
    return Literal[labels]
