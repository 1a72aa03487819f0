"""`airflow-llm purge`."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable
from contextlib import redirect_stdout
from datetime import timedelta

from airflow_provider_llm._cli.flags import place
from airflow_provider_llm._cli.terminal import printable
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.contract.words import counted


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Delete old plans and stored answers. Running work is spared."
    parser = add_parser("purge", help=summary, description=f"{summary} A purged answer is bought again when needed.")
    parser.add_argument("--older-than", required=True, type=_age, metavar="AGE", help="such as 90d, 12w or 36h")
    parser.add_argument("--work-dir", type=place, metavar="FOLDER", help="default: Airflow's and this command line's")
    parser.add_argument("--dry-run", action="store_true", help="say what would be deleted, and delete nothing")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(execute=execute)


def _age(text: str) -> timedelta:
    from airflow_provider_llm._calls.maintenance import parse_age

    try:
        return parse_age(text)
    except InputError:
        raise ArgumentTypeError("give a number and a unit (s, m, h, d or w), such as 90d") from None


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._calls.maintenance import purge

    with redirect_stdout(sys.stderr):  # Airflow logs to stdout
        report = purge(arguments.older_than, work_dir=arguments.work_dir, dry_run=arguments.dry_run)
    if arguments.json:
        print(json.dumps(report, indent=2))
    else:
        print(
            f"{'Would delete' if arguments.dry_run else 'Deleted'} {counted(report['runs'], 'run')} and "
            f"{counted(report['answer_files'], 'answer file')} ({report['bytes'] / 1e6:,.1f} MB) in "
            f"{printable(' and '.join(report['work_dirs']))}. "
            f"Spared {counted(len(report['in_use']), 'run that is', 'runs that are')} under way."
        )
    if damaged := report["damaged"]:
        runs = counted(len(damaged), "run could not be read and was", "runs could not be read and were")
        raise LLMError(f"{runs} left. {damaged[0]}")
