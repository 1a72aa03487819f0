"""What `airflow-llm jobs` does and shows."""

from __future__ import annotations

import json
import sys
from argparse import Namespace
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import fields
from datetime import UTC, datetime
from typing import Any

from airflow_provider_llm._backends import backends
from airflow_provider_llm._cli.access import command_access
from airflow_provider_llm._cli.text import aligned
from airflow_provider_llm._core.contract.backend import BatchBackend
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.jobs import Job
from airflow_provider_llm._core.contract.settings import Target
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.direct.single import matching_jobs
from airflow_provider_llm._core.run.clock import patiently

_HEADINGS = ("ID", "STATUS", "CREATED (UTC)", "OK", "FAILED", "TOTAL", "NAME")


def list_jobs(arguments: Namespace) -> None:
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


def cancel_jobs(arguments: Namespace) -> None:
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
    with command_access(arguments.conn_id) as access:
        yield backends(access).batch(Target.parse(f"{arguments.service}:", arguments.conn_id, arguments.options))


def _cancel(backend: BatchBackend, job_id: str) -> dict[str, Any]:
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
