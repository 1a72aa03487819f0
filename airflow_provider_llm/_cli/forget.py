"""`airflow-llm forget`."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from contextlib import redirect_stdout
from typing import Any

from airflow_provider_llm._cli.flags import place
from airflow_provider_llm._cli.terminal import printable
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.words import counted

_LISTED = 10
_WHY = {
    "starting": "is starting. If it was killed, forget can clear it from {until}",
    "running": "is running. If it was killed, run its task again, or forget can clear it from {until}",
    "job_not_collected": "has a job whose answers are not collected. Run its task again, or wait until {until}",
}
_SCOPE = {
    True: "{folder} has answers that may be theirs, so the erasure is not complete.",
    False: "{folder} has never been used with subject_column.",
}


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Erase a subject's rows, prompts, samples and answers."
    parser = add_parser("forget", help=summary, description=f"{summary} Everyone else's answers stay reusable.")
    # Several values after one flag are taken too, or the parser's error would print them.
    parser.add_argument(
        "--subject", required=True, action="extend", nargs="+", metavar="VALUE", help="a value of subject_column"
    )
    parser.add_argument("--work-dir", type=place, metavar="FOLDER", help="default: Airflow's and this command line's")
    parser.add_argument("--dry-run", action="store_true", help="say what would be erased, and erase nothing")
    parser.add_argument("--json", action="store_true", help="print the report as JSON")
    parser.set_defaults(execute=execute)


def execute(arguments: Namespace) -> None:
    with redirect_stdout(sys.stderr):  # Airflow logs to stdout
        from airflow_provider_llm._calls.maintenance import forget

        report = forget(arguments.subject, work_dir=arguments.work_dir, dry_run=arguments.dry_run)
    print(json.dumps(report, indent=2) if arguments.json else "\n".join(_lines(report)))
    if report["damaged"]:
        raise LLMError(f"The erasure is not complete, because some files cannot be read. {report['damaged'][0]}")


def _lines(report: dict[str, Any]) -> Iterator[str]:
    yield (
        f"{'Would erase' if report['dry_run'] else 'Erased'} {counted(report['answers'], 'answer')}, "
        f"{counted(report['samples'], 'sample')} and the working files of {counted(report['runs'], 'run')} "
        f"in {printable(' and '.join(report['work_dirs']))}."
    )
    for position in report["not_found"]:
        yield f"Subject {position} of {report['subjects']} matches nothing."
    if runs := report["under_way"]:
        some = counted(len(runs), "run")
        yield f"Not reached: {some} under way. Run forget again afterwards to complete the erasure."
        yield from _listed([f"{_name(run)} {_WHY[run['why']].format(**run)}." for run in runs])
    if scopes := report["unsearched_scopes"]:
        runs = report["unsearched_runs"]
        yield (
            f"Not searched: {counted(len(runs), 'run')} without subject_column, "
            f"and {counted(report['answers_without_subject'], 'stored answer')} with no subject."
        )
        yield from _listed([_SCOPE[scope["has_used_subject_column"]].format(**scope) for scope in scopes])
        yield from _listed([f"{_name(run)}, last changed at {run['last_changed']}" for run in runs])
        yield (
            "  To remove them, run each task once with subject_column, which keeps the answers that it uses. "
            "Then run `airflow-llm purge --older-than AGE` with an age that spares only those new runs."
        )
    yield "Not reached: destinations, and any copies that you made of them."
    yield from _listed(report["destinations"])
    if report["staged"]:
        yield "Not reached: files that are still staged for batch jobs."
        yield from _listed(report["staged"])
    yield f"Not reached: whatever the vendor keeps{''.join(f' ({name})' for name in report['vendors'])}."


def _listed(lines: list[str]) -> Iterator[str]:
    yield from (f"  {printable(line)}" for line in lines[:_LISTED])
    if len(lines) > _LISTED:
        yield f"  There are {len(lines) - _LISTED:,} more, which --json lists."


def _name(run: dict[str, Any]) -> str:
    return f"{run['dag_id']}.{run['task_id']} {run['run_id']}" if "dag_id" in run else run["folder"]
