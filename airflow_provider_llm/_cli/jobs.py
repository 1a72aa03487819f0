"""`airflow-llm jobs`."""

from __future__ import annotations

import json
import sys
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from datetime import UTC, datetime
from typing import TYPE_CHECKING, Any

from airflow_provider_llm._cli.flags import CONN_ID_HELP, json_object, number_up_to, text
from airflow_provider_llm._cli.terminal import aligned, command_access
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.words import counted

if TYPE_CHECKING:
    from airflow_provider_llm._core.contract.backend import BatchBackend


_SERVICES = ("bedrock", "openai", "azure", "anthropic", "gemini", "vertex")
_HEADINGS = ("ID", "STATUS", "CREATED (UTC)", "OK", "FAILED", "TOTAL", "NAME")


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "List or cancel a service's batch jobs, whoever made them."
    actions = add_parser("jobs", help=summary, description=summary).add_subparsers(metavar="ACTION", required=True)

    summary = "List batch jobs, newest first."
    listing = actions.add_parser("list", help=summary, description=summary)
    listing.set_defaults(execute=_list_jobs)
    _add_shared(listing)
    statuses = [status.value for status in BatchStatus]
    add = listing.add_argument_group("filters").add_argument
    add("--status", choices=statuses, metavar="STATUS", help=", ".join(statuses))
    add("--name-contains", metavar="TEXT", help="part of the job's name")
    add("--created-after", type=_moment, metavar="TIME", help="such as 2026-01-31 or 2026-01-31T08:00, in UTC")
    add("--created-before", type=_moment, metavar="TIME", help="in the same form")
    add("--limit", type=number_up_to(1_000_000), default=20, metavar="N", help="the most jobs to list (default: 20)")

    summary = "Ask the service to stop jobs. What they have answered is still billed."
    exits = "A job that has ended is left as it is. Exits with 1 if any job could not be cancelled."
    cancel = actions.add_parser("cancel", help=summary, description=f"{summary} {exits}")
    cancel.set_defaults(execute=_cancel_jobs)
    cancel.add_argument("ids", nargs="+", type=text, metavar="ID", help="as `jobs list` shows it")
    _add_shared(cancel)


def _add_shared(parser: ArgumentParser) -> None:
    parser.add_argument("--service", required=True, choices=_SERVICES, help="whose jobs")
    parser.add_argument("--conn-id", metavar="ID", help=CONN_ID_HELP)
    parser.add_argument("--options", type=json_object, metavar="JSON", help='such as \'{"region_name": "eu-west-1"}\'')
    parser.add_argument("--json", action="store_true", help="print a JSON list, with an object for each job")


def _moment(given: str) -> datetime:
    try:
        return datetime.fromisoformat(given)
    except ValueError:
        raise ArgumentTypeError("must be a date or time such as 2026-01-31 or 2026-01-31T08:00") from None


def _list_jobs(arguments: Namespace) -> None:
    from airflow_provider_llm._core.direct.single import matching_jobs
    from airflow_provider_llm._core.run.clock import patiently

    filters = (arguments.status, arguments.name_contains, arguments.created_after, arguments.created_before)
    with _backend(arguments) as backend:
        # One more than is shown tells whether the list is whole.
        found = patiently(lambda: list(matching_jobs(backend, *filters, arguments.limit + 1)))()
    jobs = found[: arguments.limit]
    if arguments.json:
        print(json.dumps(list(map(_record, jobs)), indent=2, default=datetime.isoformat))
    else:
        print(aligned([_HEADINGS, *map(_cells, jobs)]) if jobs else "No jobs match.")
    if len(found) > len(jobs):
        print(f"More jobs match than these {len(jobs):,}. Raise --limit to see them.", file=sys.stderr)


def _cancel_jobs(arguments: Namespace) -> None:
    with _backend(arguments) as backend:
        reports = [_cancel(backend, job_id) for job_id in dict.fromkeys(arguments.ids)]
    if arguments.json:
        print(json.dumps(reports, indent=2))
    else:
        print(aligned([(each["id"], each["outcome"], each["error"] or each["status"] or "") for each in reports]))
    if failed := sum(each["outcome"] == "failed" for each in reports):
        raise LLMError(f"{failed} of {counted(len(reports), 'job')} could not be cancelled, and may still be running.")


@contextmanager
def _backend(arguments: Namespace) -> Iterator[BatchBackend]:
    from airflow_provider_llm._backends import backends
    from airflow_provider_llm._core.contract.settings import Target

    with command_access(arguments.conn_id) as access:
        yield backends(access).batch(Target.parse(f"{arguments.service}:", arguments.conn_id, arguments.options))


def _cancel(backend: BatchBackend, job_id: str) -> dict[str, Any]:
    from airflow_provider_llm._core.run.clock import patiently

    report: dict[str, Any] = {"id": job_id, "outcome": "requested", "status": None, "error": None}
    try:
        if (status := patiently(backend.get)(job_id).status).ended:
            return report | {"outcome": "already_ended", "status": status}
        patiently(backend.cancel)(job_id)
    except LLMError as error:
        return report | {"outcome": "failed", "error": str(error)}
    with suppress(LLMError):  # the service has taken the request, whatever becomes of this look
        report["status"] = backend.get(job_id).status
    return report


def _record(job: Job) -> dict[str, Any]:
    return {field.name: getattr(job, field.name) for field in fields(job) if field.name != "native"}


def _cells(job: Job) -> tuple[str, ...]:
    created = f"{job.created_at.astimezone(UTC):%Y-%m-%d %H:%M}" if job.created_at else "-"
    counts = ("-" if count is None else f"{count:,}" for count in (job.succeeded, job.failed, job.total))
    return job.id, job.status, created, *counts, job.name or "-"
