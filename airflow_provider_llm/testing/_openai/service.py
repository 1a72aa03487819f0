"""OpenAI's files, batches, chat completions and embeddings on one local port."""

import secrets
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime, timedelta
from typing import ClassVar

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Route, StandIn
from airflow_provider_llm.testing._calls import Answer, Json, Question, Reply, ServiceError, count_tokens
from airflow_provider_llm.testing._jobs import Job, Outcome, Record, Rejection, Results
from airflow_provider_llm.testing._openai.bodies import (
    CHAT,
    EMBEDDINGS,
    check_model,
    error_body,
    invalid,
    read_questions,
    write_chat,
    write_embeddings,
)
from airflow_provider_llm.testing._openai.files import (
    Files,
    InputLimits,
    bare_endpoint,
    check_settings,
    lifetime,
    page,
    page_limit,
    read_input,
)
from airflow_provider_llm.testing._server import json_body, json_response

_WINDOW_SECONDS = 24 * 3600

_TIERS = ("auto", "default", "flex", "scale", "priority", "fast")
_LONGEST_CANCEL_SECONDS = 0.5
_FAULTS: dict[str, tuple[int, str, str | None]] = {
    "throttle": (429, "Rate limit reached for requests. Please try again later.", "rate_limit_exceeded"),
    "server": (500, "The server had an error while processing your request.", None),
    "denied": (403, "You have insufficient permissions for this operation.", None),
    "quota": (429, "Too many batches are in progress. Try again once some have ended.", "rate_limit_exceeded"),
    "no_key": (401, "You didn't provide an API key.", None),
}
_EXPIRED = {
    "code": "batch_expired",
    "message": "This request could not be executed before the completion window expired.",
}
_UNREACHED = {
    "expired": _EXPIRED,
    "partial": _EXPIRED,
    "cancelled": {"code": "batch_cancelled", "message": "This request was not executed: the batch was cancelled."},
}


@dataclass
class Batch:
    """What OpenAI knows of a job beyond what every vendor does."""

    job: Job
    model: str | None
    problems: list[Json]
    cancelling_for: timedelta = timedelta()
    unreached: int = 0
    reasoning_tokens: int = 0
    file_ids: dict[str, str] = field(default_factory=dict)

    @property
    def status(self) -> str:
        job = self.job
        if job.state == "running":
            if job.phase in ("submitted", "validating"):
                return "validating"
            return "finalizing" if job.processed == job.records else "in_progress"
        if job.state == "cancelled" and job.ended and datetime.now(UTC) < job.ended + self.cancelling_for:
            return "cancelling"
        return "expired" if job.state == "partial" else job.state

    def describe(self, status: str | None = None) -> Json:
        job, status = self.job, status or self.status
        created = int(job.created.timestamp())
        validated = job.phase in ("queued", "working")
        description = {
            "id": job.id,
            "object": "batch",
            "endpoint": job.request["endpoint"],
            "model": self.model,
            "input_file_id": job.request["input_file_id"],
            "completion_window": job.request["completion_window"],
            "metadata": job.request.get("metadata"),
            "status": status,
            "errors": {"object": "list", "data": self._errors()} if status == "failed" else None,
            "output_file_id": None,
            "error_file_id": None,
            "created_at": created,
            "in_progress_at": created if validated else None,
            "expires_at": created + _WINDOW_SECONDS,
            **self._ending_times(status),
            "request_counts": {
                "total": job.records if validated else 0,
                "completed": job.succeeded,
                "failed": job.errored + self.unreached,
            },
            "usage": {
                "input_tokens": job.input_tokens,
                "input_tokens_details": {"cached_tokens": 0},
                "output_tokens": job.output_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": job.input_tokens + job.output_tokens,
            },
        }
        return description if status == "cancelling" else description | self.file_ids

    def _ending_times(self, status: str) -> Json:
        ended = int(self.job.ended.timestamp()) if self.job.ended else None
        passed = (status, {"completed": "finalizing", "cancelled": "cancelling"}.get(status))
        names = ("finalizing", "completed", "failed", "expired", "cancelling", "cancelled")
        return {f"{name}_at": ended if name in passed else None for name in names}

    def _errors(self) -> list[Json]:
        job = self.job
        code = job.rejection.code if job.rejection else "server_error"
        # The shared wording leads with the code, which OpenAI keeps in its own field.
        message = job.message.removeprefix(f"{code}: ") or "The batch could not be processed."
        return self.problems or [{"code": code, "message": message, "param": None, "line": None}]


@dataclass(eq=False, repr=False, kw_only=True)
class OpenAIStandIn(StandIn):
    """Serves `openai.OpenAI(base_url=f"{url}/v1")`.

    `respond(call)` returns each answer as text or a `Reply`. It and the limits are attributes that
    may be changed while the stand-in runs. `max_records=None` is the service's own limit.
    """

    model = "openai:gpt-4o-mini"
    embedding_model = "openai:text-embedding-3-small"

    _unknown_path_code = "unknown_url"
    _no_flex_capacity = (429, "Resource unavailable. Please try again later.", "resource_unavailable")
    _no_flex_tier = (400, "Invalid service_tier argument: this model does not support flex.")
    _usual_max_records: ClassVar[int] = 50_000
    _max_files: ClassVar[int | None] = None
    _endpoints: ClassVar[tuple[str, ...]] = (f"/v1{CHAT}", f"/v1{EMBEDDINGS}")

    max_records: int | None = None  # type: ignore[assignment]
    max_bytes: float = 200e6
    page_size: int = 100

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.max_records is None:
            self.max_records = self._usual_max_records
        self._files = Files(self._max_files)
        self._batches: dict[str, Batch] = {}

    @property
    def connection(self) -> Json:
        return {"conn_type": "openai", "host": f"{self.url}/v1", "password": "testing"}

    def stored_files(self) -> list[str]:
        self._advance()
        return [file["id"] for file in self._files.descriptions()]

    def expire_files(self) -> None:
        self._advance()
        self._files.clear()

    # HTTP

    def _routes(self) -> list[Route]:
        return [
            ("POST /files", "upload", self._files.upload),
            ("GET /files", None, self._files.browse),
            ("GET /files/([^/]+)", None, self._files.retrieve),
            ("GET /files/([^/]+)/content", "download", self._files.download),
            ("DELETE /files/([^/]+)", "delete", self._files.delete),
            ("POST /batches", "create", self._create),
            ("GET /batches", "list", self._list),
            ("GET /batches/([^/]+)", "get", self._get),
            ("POST /batches/([^/]+)/cancel", "cancel", self._cancel_batch),
            (f"POST ({CHAT}|{EMBEDDINGS})", "live", self._live),
            ("GET /models", None, self._models),
        ]

    def _api_path(self, request: Request) -> str | None:
        return request.path.removeprefix("/v1") if request.path.startswith("/v1/") else None

    def _access_key(self, request: Request) -> str | None:
        scheme, _, key = request.headers.get("Authorization", "").partition(" ")
        return key if scheme == "Bearer" else None

    def _fault_error(self, request: Request, fault: str) -> ServiceError:
        if fault in ("expired_credentials", "wrong_key"):
            return ServiceError(401, f"Incorrect API key provided: {self._access_key(request)}.", "invalid_api_key")
        return ServiceError(*_FAULTS[fault])

    def _error_response(self, request: Request, error: ServiceError) -> Response:
        return json_response(error_body(error), error.status)

    # Inference

    def _models(self, request: Request) -> Response:
        names = (model.partition(":")[2] for model in (self.model, self.embedding_model))
        models = [{"id": name, "object": "model", "created": 0, "owned_by": "system"} for name in names]
        return json_response({"object": "list", "data": models})

    def _live(self, request: Request, endpoint: str, deployment: str | None = None) -> Response:
        body = json_body(request)
        body["model"] = check_model(deployment or body.get("model"))
        self._stopped.wait(self.live_seconds)
        answer, response = self._infer(endpoint, body, batch=False)
        return json_response(response, answer.reply.error or 200)

    def _infer(self, endpoint: str, body: Json, *, batch: bool) -> tuple[Answer, Json]:
        """What became of a request as a whole, and the body that says so."""
        try:
            questions = read_questions(endpoint, body)
            questions[0].flex = not batch and self._serves_flex(body.get("service_tier"), _TIERS)
        except ServiceError as error:
            return Answer(Reply(error=error.status, message=error.message)), error_body(error)
        answers = self._answer_together(questions, body["model"], body, batch=batch)
        worst = max(answers, key=_severity)
        if worst.reply.error:
            return worst, error_body(ServiceError(worst.reply.error, worst.reply.message))
        if endpoint == CHAT:
            tier = {"service_tier": "flex" if questions[0].flex else "default"}
            return worst, self._write_chat(questions[0], worst, body["model"]) | tier
        whole = replace(worst, input_tokens=sum(answer.input_tokens for answer in answers))
        return whole, write_embeddings(questions, body)

    def _write_chat(self, question: Question, answer: Answer, model: str) -> Json:
        return write_chat(question, answer, model)

    # Batches

    def _create(self, request: Request) -> Response:
        settings = json_body(request)
        check_settings(settings, self._endpoints)
        file = self._files.find(settings["input_file_id"])
        if file.description["purpose"] != "batch":
            raise invalid("The input file must be uploaded with the purpose 'batch'.", "invalid_value")
        urls = [url for url in self._endpoints if bare_endpoint(url) == bare_endpoint(settings["endpoint"])]
        assert self.max_records is not None
        found = read_input(file.content, urls, InputLimits(self.min_records, self.max_records, self.max_bytes))
        job = Job(f"batch_{secrets.token_hex(16)}", found.lines, len(file.content), settings)
        if found.problems:
            job.rejection = Rejection(found.problems[0]["message"], found.problems[0]["code"])
        batch = Batch(job, found.model, found.problems)
        # However soon the job ends, the reply to its creation says `validating`.
        accepted = batch.describe()
        with self._jobs_lock:
            self._admit(request, job, found.records)
            self._batches[job.id] = batch
            self._submit(job, found.records)
        return json_response(accepted)

    def _admit(self, request: Request, job: Job, records: list[Record]) -> None:
        self._require_room(request)  # OpenAI leaves the other limits to validation

    def _get(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            return json_response(self._find(batch_id).describe())

    def _list(self, request: Request) -> Response:
        size = min(page_limit(request, usual=20, most=100), self.page_size)
        with self._jobs_lock:
            return page(request, [self._batches[job.id].describe() for job in reversed(self.jobs)], size)

    def _cancel_batch(self, request: Request, batch_id: str) -> Response:
        with self._jobs_lock:
            batch = self._find(batch_id)
            if batch.job.state != "running" and batch.status != "cancelling":
                raise ServiceError(409, f"Cannot cancel a batch with status '{batch.status}'.")
            self.cancel(batch_id)
            return json_response(batch.describe("cancelling" if batch.job.state == "cancelled" else None))

    def _find(self, batch_id: str) -> Batch:
        self._advance()
        if batch_id not in self._batches:
            raise ServiceError(404, f"No batch found with id '{batch_id}'.")
        return self._batches[batch_id]

    # Records

    def _read_record(self, job: Job, record: Record) -> Question:
        first, *others = read_questions(bare_endpoint(job.request["endpoint"]), record.body)
        return replace(first, turns=first.turns + [turn for other in others for turn in other.turns])

    def _work(self, job: Job, record: Record) -> Outcome:
        answer, body = self._infer(bare_endpoint(job.request["endpoint"]), record.body, batch=True)
        reply = answer.reply
        if reply.reasoning and answer.output_tokens and not reply.error and reply.line != "missing":
            self._batches[job.id].reasoning_tokens += count_tokens(reply.reasoning)
        response = {"status_code": reply.error or 200, "request_id": secrets.token_hex(16), "body": body}
        return Outcome(answer, self._result_line({"custom_id": record.id, "response": response, "error": None}))

    def _result_line(self, fields: Json) -> bytes:
        return msgspec.json.encode({"id": f"batch_req_{secrets.token_hex(16)}", **fields})

    def _deliver(self, job: Job, results: Results, unreached: list[str]) -> None:
        batch = self._batches[job.id]
        lines = results.get("", [])
        answers = [line for line, is_error in lines if not is_error]
        errors = [line for line, is_error in lines if is_error]
        if error := _UNREACHED.get(job.state):
            errors += [self._result_line({"custom_id": name, "response": None, "error": error}) for name in unreached]
            batch.unreached = len(unreached)
        batch.cancelling_for = timedelta(seconds=min(self.job_seconds / 5, _LONGEST_CANCEL_SECONDS))
        seconds = lifetime(job.request.get("output_expires_after"))
        for kind, kept in (("output", answers), ("error", errors)):
            if kept:
                file = self._files.add(f"{job.id}_{kind}.jsonl", "batch_output", b"\n".join(kept) + b"\n", seconds)
                batch.file_ids[f"{kind}_file_id"] = file["id"]


def _severity(answer: Answer) -> tuple[bool, bool, bool]:
    reply = answer.reply
    return reply.error is not None, reply.line == "missing", reply.line != "whole"
