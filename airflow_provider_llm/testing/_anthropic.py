"""Anthropic's Messages and Message Batches APIs on a local port."""

import random
import secrets
from collections import Counter
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Annotated

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Route, StandIn, timestamp
from airflow_provider_llm.testing._calls import Answer, Json, Question, Reply, ServiceError
from airflow_provider_llm.testing._chat_bodies import MESSAGES, PromptCache, require_model
from airflow_provider_llm.testing._jobs import Job, Outcome, Record, Results
from airflow_provider_llm.testing._server import json_body, json_response

_MODELS = ("claude-haiku-4-5", "claude-sonnet-4-5", "claude-opus-4-5")
_ERROR_TYPES = {
    401: "authentication_error",
    402: "billing_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
    504: "timeout_error",
    529: "overloaded_error",
}
_SPEND_LIMIT = "You have reached your specified API usage limits. You will regain access on 2027-01-01 at 00:00 UTC."
_REFUSALS = {
    "throttle": (429, "This request would exceed your organization's rate limit of requests per minute."),
    "server": (500, "Internal server error"),
    "denied": (403, "Your API key does not have permission to use the specified resource."),
    "expired_credentials": (401, "invalid x-api-key"),
    "quota": (429, "This batch would exceed your organization's limit on the processing queue."),
    "wrong_key": (401, "invalid x-api-key"),
    "no_key": (401, "x-api-key header is required"),
}


class _BatchRequest(msgspec.Struct, forbid_unknown_fields=True):
    custom_id: Annotated[str, msgspec.Meta(pattern=r"^[a-zA-Z0-9_-]{1,64}\Z")]
    params: Json


class _CreateBody(msgspec.Struct, forbid_unknown_fields=True):
    requests: list[_BatchRequest]


@dataclass
class _Batch:
    job: Job
    results: bytes | None = None
    archived: datetime | None = None
    deleted: bool = False


@dataclass(eq=False, repr=False, kw_only=True)
class AnthropicStandIn(StandIn):
    """Serves the `anthropic` SDK's messages, message batches and models at `url`.

    The key "wrong-key" and revoked keys get a 401, and a model with "no-such" in its name is not found.
    A batch has no name or token, so a repeated create is a second job. Create gives a 413 over
    `max_bytes`, a 429 over `max_active_jobs` or `max_queued_tokens`, and a 400 for the wrong number of
    requests or a bad or repeated `custom_id`. `job.request` holds the `anthropic-beta` header, if sent.

    A fault in one request's `params` is an `errored` line: an unknown model, an unknown key such as
    `betas`, or an `output_config.format` schema with an open object, a bound or recursion. Requests
    that a job never reached are `canceled`, `expired` (also after a "partial" ending) or, after a
    "failed" ending, `errored` with an `api_error`. Outcome counters stay 0 until the batch has ended.

    While `spend_limit_reached` is true, every message and create gets a 400. `prompt_cache` counts the
    tokens of marked system texts.

    `stored_files()` lists the batches whose results are held, and `expire_files()` archives them.
    """

    model = "anthropic:claude-haiku-4-5"
    _conn_type = "anthropic"
    _refusals = _REFUSALS

    def __post_init__(self) -> None:
        super().__post_init__()
        self._batches: dict[str, _Batch] = {}
        self.spend_limit_reached = False
        self.prompt_cache = PromptCache()

    def stored_files(self) -> list[str]:
        with self._jobs_lock:
            self._advance()
            return [batch.job.id for batch in self._batches.values() if batch.results is not None]

    def expire_files(self) -> None:
        with self._jobs_lock:
            for batch_id in self.stored_files():
                batch = self._batches[batch_id]
                batch.results, batch.archived = None, datetime.now(UTC)

    # HTTP

    def _routes(self) -> list[Route]:
        return [
            ("POST /v1/messages", "live", self._message),
            ("POST /v1/messages/batches", "create", self._create),
            ("GET /v1/messages/batches", "list", self._list),
            ("GET /v1/messages/batches/([^/]+)", "get", self._get),
            ("POST /v1/messages/batches/([^/]+)/cancel", "cancel", self._cancel_batch),
            ("GET /v1/messages/batches/([^/]+)/results", "download", self._download),
            ("DELETE /v1/messages/batches/([^/]+)", "delete", self._delete),
            ("GET /v1/models", None, self._list_models),
            ("GET /v1/models/([^/]+)", None, self._get_model),
        ]

    def _access_key(self, request: Request) -> str | None:
        return request.headers.get("x-api-key") or request.headers.get("authorization", "").removeprefix("Bearer ")

    def _error_response(self, request: Request, error: ServiceError) -> Response:
        return json_response(_error_body(error.status, error.message), error.status)

    def _page(self, request: Request, ids: list[str], hidden: frozenset[str] = frozenset()) -> tuple[list[str], Json]:
        """The ids on the page asked for, and the cursors that go with them. A hidden id still marks a place."""
        size = self._page_length(request, "limit", 20)
        before, after = request.args.get("before_id"), request.args.get("after_id")
        if cursor := before or after:
            if cursor not in ids:
                raise ServiceError(400, f"The pagination cursor {cursor} is not valid.")
            place = ids.index(cursor)
            ids = ids[:place] if before else ids[place + 1 :]
        ids = [name for name in ids if name not in hidden]
        page = ids[-size:] if before else ids[:size]
        first, last = (page[0], page[-1]) if page else (None, None)
        return page, {"has_more": len(ids) > size, "first_id": first, "last_id": last}

    # Models and on-demand calls

    def _list_models(self, request: Request) -> Response:
        page, cursors = self._page(request, list(_MODELS))
        return json_response({"data": [_describe_model(model) for model in page], **cursors})

    def _get_model(self, request: Request, model: str) -> Response:
        require_model(model)
        return json_response(_describe_model(model))

    def _message(self, request: Request) -> Response:
        self._check_account()
        body = json_body(request)
        question = MESSAGES.read(body)
        answer = self._answer_live(question, body["model"], body)
        return json_response(self._write(question, answer, body))

    def _write(self, question: Question, answer: Answer, body: Json) -> Json:
        return self.prompt_cache.charge(body["model"], question, body, MESSAGES.write(question, answer, body["model"]))

    def _check_account(self) -> None:
        if self.spend_limit_reached:
            raise ServiceError(400, _SPEND_LIMIT)

    # Batches

    def _create(self, request: Request) -> Response:
        content = request.get_data()
        self._check_account()
        if len(content) > self.max_bytes:
            raise ServiceError(413, "Request exceeds the maximum allowed number of bytes.")
        records = _read_requests(content)
        beta = request.headers.get("anthropic-beta")
        job = Job(
            id=f"msgbatch_{secrets.token_hex(12)}",
            records=len(records),
            bytes=len(content),
            request={"anthropic-beta": beta} if beta else {},
        )
        batch = _Batch(job)
        with self._jobs_lock:
            self._admit(request, job, records)
            self._batches[job.id] = batch
            # Described first: the service never replies to a create with an ended batch.
            accepted = _describe(request, batch)
            self._submit(job, records)
        return json_response(accepted)

    def _find(self, batch_id: str) -> _Batch:
        self._advance()
        batch = self._batches.get(batch_id)
        if batch is None or batch.deleted:
            raise ServiceError(404, f"No message batch has the id {batch_id}.")
        return batch

    def _get(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            return json_response(_describe(request, self._find(batch_id)))

    def _list(self, request: Request) -> Response:
        with self._jobs_lock:
            self._advance()
            deleted = frozenset(name for name, batch in self._batches.items() if batch.deleted)
            page, cursors = self._page(request, list(reversed(self._batches)), deleted)
            return json_response({"data": [_describe(request, self._batches[name]) for name in page], **cursors})

    def _cancel_batch(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            batch = self._find(batch_id)
            if batch.job.ended:
                raise ServiceError(400, f"Batch {batch_id} cannot be canceled because it has already ended.")
            running = _describe(request, batch)
            self.cancel(batch_id)
            initiated = timestamp(batch.job.ended)
        return json_response(running | {"processing_status": "canceling", "cancel_initiated_at": initiated})

    def _download(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            results = self._find(batch_id).results
        if results is None:
            raise ServiceError(404, f"Message Batch {batch_id} has no available results.")
        return Response(results, content_type="application/x-jsonl")

    def _delete(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            batch = self._find(batch_id)
            if not batch.job.ended:
                raise ServiceError(400, f"Batch {batch_id} cannot be deleted while it is processing. Cancel it first.")
            batch.results, batch.deleted = None, True
        return json_response({"id": batch_id, "type": "message_batch_deleted"})

    def _read_record(self, job: Job, record: Record) -> Question:
        return MESSAGES.read(record.body)

    def _work(self, job: Job, record: Record) -> Outcome:
        try:
            self._check_account()
            question = self._read_record(job, record)
            answer = self._answer(question, record.body["model"], record.body, batch=True)
        except ServiceError as error:
            answer = Answer(Reply(error=error.status, message=error.message))
        if answer.reply.error:
            result = _errored(answer.reply.error, answer.reply.message)
        else:
            result = {"type": "succeeded", "message": self._write(question, answer, record.body)}
            result["message"]["usage"]["service_tier"] = "batch"
        return Outcome(answer, _line(record.id, result))

    def _deliver(self, job: Job, results: Results, unreached: list[str]) -> None:
        lines = [line for line, _ in results.get("", [])]
        lines += [_line(custom_id, _unreached_result(job)) for custom_id in unreached]
        random.Random(job.records + 1).shuffle(lines)
        self._batches[job.id].results = b"".join(line + b"\n" for line in lines)


def _read_requests(content: bytes) -> list[Record]:
    try:
        requests = msgspec.json.decode(content, type=_CreateBody).requests
    except ValueError as error:
        raise ServiceError(400, str(error)) from error
    for custom_id, uses in Counter(item.custom_id for item in requests).items():
        if uses > 1:
            raise ServiceError(400, f"requests: custom_id must be unique within a batch; {custom_id} is repeated.")
    return [Record(item.custom_id, item.params) for item in requests]


def _describe(request: Request, batch: _Batch) -> Json:
    job = batch.job
    counts = {"processing": job.records, "succeeded": 0, "errored": 0, "canceled": 0, "expired": 0}
    if job.ended:
        counts.update(processing=0, succeeded=job.succeeded, errored=job.errored)
        counts[_unreached_result(job)["type"]] += job.records - job.processed
    return {
        "id": job.id,
        "type": "message_batch",
        "processing_status": "ended" if job.ended else "in_progress",
        "request_counts": counts,
        "created_at": timestamp(job.created),
        "expires_at": timestamp(job.created + timedelta(hours=24)),
        "ended_at": timestamp(job.ended),
        "archived_at": timestamp(batch.archived),
        "cancel_initiated_at": timestamp(job.ended) if job.state == "cancelled" else None,
        "results_url": f"{request.host_url}v1/messages/batches/{job.id}/results" if job.ended else None,
    }


def _describe_model(model: str) -> Json:
    released = "2025-10-01T00:00:00Z"
    return {"type": "model", "id": model, "display_name": model, "created_at": released, "lifecycle": "active"}


def _unreached_result(job: Job) -> Json:
    if job.state == "failed":
        return _errored(500, job.message or "Internal server error")
    return {"type": "canceled" if job.state == "cancelled" else "expired"}


def _errored(status: int, message: str) -> Json:
    return {"type": "errored", "error": _error_body(status, message)}


def _error_body(status: int, message: str) -> Json:
    kind = _ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
    return {"type": "error", "error": {"type": kind, "message": message}, "request_id": None}


def _line(custom_id: str, result: Json) -> bytes:
    return msgspec.json.encode({"custom_id": custom_id, "result": result})
