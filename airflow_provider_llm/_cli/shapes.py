"""`airflow-llm shapes`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING

from airflow_provider_llm._cli.terminal import log_lines, plain_console, printable

if TYPE_CHECKING:
    from rich.console import Console

    from airflow_provider_llm.gpu._selection import ShapeSurvey


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Find the OCI shape that fits a model. Needs no account."
    parser = add_parser("shapes", help=summary, description=summary, epilog="Set HF_TOKEN for a gated model.")
    add = parser.add_argument
    add("model", metavar="MODEL", help="a Hub id, a folder, a config.json or a GGUF file")
    add("--context-length", type=int, metavar="N", help="tokens of prompt and answer (default: up to 8192)")
    add("--concurrency", type=int, metavar="N", help="full-length requests at once (default: 1)")
    add("--optimize", choices=("cost", "performance"), help="default: cost")
    add("--weight-bytes", type=int, metavar="N", help="the size of the weights, in place of the estimate")
    add("--revision", metavar="REF", help="a branch, tag or commit on the Hub")
    add("--shape-index", metavar="FILE", help="a JSON file of changes to the shapes and prices")
    add("--instance-count", type=int, metavar="N", help="instances to price (default: 1)")
    add("--json", action="store_true", help="print only the pick on stdout, as JSON")
    parser.set_defaults(execute=execute)


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._core.contract.settings import checked
    from airflow_provider_llm.gpu._needs import Needs
    from airflow_provider_llm.gpu._report import conclusion
    from airflow_provider_llm.gpu._selection import survey

    console = plain_console(stderr=arguments.json)
    with log_lines(plain_console(stderr=True)):
        needs = checked(Needs, {name: getattr(arguments, name) for name in Needs.model_fields})
        found = survey(arguments.model, needs, revision=arguments.revision, shape_index=arguments.shape_index)
        _print_table(console, found)
        choice = found.pick()
    if arguments.json:
        print(json.dumps(choice, indent=2))
    else:
        for line in conclusion(choice):
            console.print(printable(line), style="bold" if line.startswith("Pick") else "", soft_wrap=True)


def _print_table(console: Console, found: ShapeSurvey) -> None:
    from rich.table import Table

    from airflow_provider_llm.gpu._report import COLUMNS, NUMBER_COLUMNS, cells, table_lines

    for line in found.heading():
        console.print(printable(line), soft_wrap=True)
    console.print()
    if console.is_terminal:
        table = Table(box=None, pad_edge=False)
        for column in COLUMNS:
            justify_right = column in NUMBER_COLUMNS
            table.add_column(column, justify="right" if justify_right else "left", no_wrap=column != COLUMNS[-1])
        for place, verdict in enumerate(found.verdicts):
            style = "dim" if not verdict.fits else "bold green" if place == 0 else ""
            table.add_row(*map(printable, cells(verdict)), style=style)
        console.print(table)
    else:  # one line for each shape, for grep
        for line in table_lines(found.verdicts):
            console.print(printable(line), soft_wrap=True)
    console.print()
