"""Jobs handled one at a time, with no ledger behind them."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, datetime
from itertools import islice
from typing import Any

from airflow_provider_llm._core.contract.backend import BatchBackend, Submission
from airflow_provider_llm._core.contract.errors import (
    Busy,
    FinalError,
    InputError,
    LLMError,
    RowError,
    TransientError,
    Unreachable,
)
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.requests import Request, encode_content
from airflow_provider_llm._core.planning.content import normalise
from airflow_provider_llm._core.planning.input_files import prepared_requests
from airflow_provider_llm._core.planning.printing import Skip
from airflow_provider_llm._core.run.clock import patiently
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


def create(
    backend: BatchBackend,
    given: Location | Mapping[str, Any] | Sequence[Any],
    system: str | None,
    name: str,
    idempotency_key: str | None,
) -> Job:
    backend.check_batch()
    content = hashlib.sha256(repr((idempotency_key or new_id(), backend.identity())).encode())
    limits = backend.limits
    ids: set[str] = set()
    with scratch_folder() as scratch:
        file = scratch / "requests.jsonl"
        with file.open("wb") as lines:
            for id_, prompt in _prompts(backend, given):
                if not _PORTABLE_ID.fullmatch(id_) or id_ in ids:
                    raise InputError(
                        f"The id of request {len(ids) + 1} must be unique and match {_PORTABLE_ID.pattern}."
                    )
                try:
                    request = Request(id_, *normalise(system, prompt))
                    encode_content(request.content)
                    line = backend.encode(request) + b"\n"
                except (Skip, RowError) as error:
                    raise InputError(f"Request {id_} cannot be sent: {error}") from None
                ids.add(id_)
                lines.write(line)
                content.update(line)
        size = file.stat().st_size
        if not limits.min_records <= len(ids) <= limits.max_records or size > limits.max_bytes:
            raise InputError(
                f"Jobs hold {limits.min_records:,} to {limits.max_records:,} requests and {limits.max_bytes:,} "
                f"bytes; these are {len(ids):,} and {size:,}. LLMTableOperator takes any number."
            )
        token = content.hexdigest()[:20]
        job_id = patiently(backend.find)(Submission(token, name, len(ids))) if idempotency_key else None
        if job_id is None:
            submission = Submission(token, name, len(ids), size, time.time())
            staged = patiently(backend.stage)(submission, file)
            try:
                job_id = backend.create(submission, staged, lambda: file)
            except (Busy, Unreachable, FinalError):
                with suppress(LLMError):  # no job was made, so nothing else would delete the file
                    if not backend.keep_files:
                        backend.tidy(submission, staged, None)
                raise
            except TransientError as error:
                with suppress(TransientError):
                    job_id = patiently(backend.find)(submission)
                if job_id is None:
                    raise LLMError(f"The job may or may not have been created (token {token}): {error}") from None
    return patiently(backend.get)(job_id)


def _prompts(backend: BatchBackend, given: Location | Mapping[str, Any] | Sequence[Any]) -> Iterable[tuple[str, Any]]:
    if isinstance(given, Location):
        return prepared_requests(given, backend)
    if isinstance(given, Mapping):
        return ((str(id_), prompt) for id_, prompt in given.items())
    if isinstance(given, str):
        raise InputError("prompts must be a list or a dict of prompts, not one text.")
    return ((f"{place:011}", prompt) for place, prompt in enumerate(given))


def matching_jobs(
    backend: BatchBackend,
    status: BatchStatus | str | None,
    name_contains: str | None,
    created_after: datetime | None,
    created_before: datetime | None,
    limit: int | None,
) -> Iterator[Job]:
    if status and status not in list(BatchStatus):
        raise InputError(f"Unknown status {status!r}. The statuses are: {', '.join(BatchStatus)}.")
    wanted = BatchStatus(status) if status else None
    after, before = (t and (t if t.tzinfo else t.replace(tzinfo=UTC)) for t in (created_after, created_before))

    def matches(job: Job) -> bool:
        return (
            wanted in (None, job.status)
            and (name_contains or "") in (job.name or "")
            and not (after and job.created_at and job.created_at < after)
            and not (before and job.created_at and job.created_at > before)
        )

    jobs = backend.list_jobs(status=wanted, name_contains=name_contains, created_after=after, created_before=before)
    return islice(filter(matches, jobs), limit)
