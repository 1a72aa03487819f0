"""Calls and jobs that are handled one at a time, with no ledger behind them."""

from __future__ import annotations

import hashlib
import re
import time
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from itertools import islice
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.cache.files import stored_data
from airflow_provider_llm._core.contract.backend import Backend, BatchBackend, HttpFacts, Submission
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
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.parsing.reasons import without_row_text
from airflow_provider_llm._core.parsing.types import AnswerType, Invalid, task_answer_type
from airflow_provider_llm._core.planning.attachments import prepared_requests
from airflow_provider_llm._core.planning.plan import request_id
from airflow_provider_llm._core.planning.printing import Skip
from airflow_provider_llm._core.planning.requests import normalise
from airflow_provider_llm._core.run.clock import Clock, patiently
from airflow_provider_llm._core.run.live_client import LiveEngine
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder

_PORTABLE_ID = re.compile(r"[A-Za-z0-9_-]{1,64}")


@dataclass(frozen=True, kw_only=True)
class Response:
    """`answer` is what a table's answer column would hold, except that files are bytes. None unless `ok`."""

    answer: Any = field(repr=False)
    result: Result = field(repr=False)
    status_code: int | None
    headers: dict[str, str] = field(repr=False)
    cookies: dict[str, str] = field(repr=False)


def call(
    backend: Backend, system: str | None, inputs: Any, requested: AnswerType, row: Mapping[str, Any] | None = None
) -> Response:
    backend.identity()  # checks the connection and the model, as planning a table would
    try:
        request = Request(request_id("", 0), *normalise(system, inputs))
        encode_content(request.content)
        backend.encode(request)
    except (Skip, RowError) as error:
        raise InputError(f"The input cannot be sent: {error}") from None
    engine = LiveEngine(lambda: backend, lambda: None, Policy(), Clock(), known_good=False)
    try:
        results = [result for answered in engine.run(iter([request])) for _, result in answered]
    finally:
        engine.drain(0)
    if engine.error:
        raise engine.error
    [result] = results
    if result.status == "error":
        raise LLMError(without_row_text(result.error or "", [system, request.content]))
    answer = _answer(result, task_answer_type(backend) or requested, row) if result.status == "ok" else None
    reply = backend.last_reply or HttpFacts(None, {}, ())
    cookies = {cookie.name: cookie.value for cookie in reply.cookies}
    return Response(
        answer=answer, result=result, status_code=reply.status, headers=dict(reply.headers), cookies=cookies
    )


def _answer(result: Result, answer_type: AnswerType, row: Mapping[str, Any] | None) -> Any:
    payload = result.text if answer_type.payload == "text" else stored_data(result)
    try:
        answer_type.learn(payload or b"")
        cell = answer_type.cell(payload, row) if answer_type.reads_rows else answer_type.cell(payload)
        return cell if answer_type.has_files else answer_type.column([cell])[0].as_py(maps_as_pydicts="lossy")
    except (Invalid, OverflowError, pa.ArrowException) as problem:
        result.status = "invalid"
        result.error = problem.detail if isinstance(problem, Invalid) else "The answer does not fit its type."
        return None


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
                        backend.clean_up(submission, staged, None)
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
