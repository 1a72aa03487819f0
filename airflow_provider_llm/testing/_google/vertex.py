"""Vertex AI's batch and on-demand inference with Gemini, and a Cloud Storage bucket, on a local port."""

import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime
from functools import partial
from http import HTTPStatus
from typing import Any

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Handler, Route, StandIn, timestamp
from airflow_provider_llm.testing._calls import Answer, Json, Question, Reply, ServiceError
from airflow_provider_llm.testing._google.bodies import fields, read_generate, repeated, write_generate
from airflow_provider_llm.testing._google.cloud_storage import CloudStorage
from airflow_provider_llm.testing._google.files import error_body, rpc_status
from airflow_provider_llm.testing._jobs import Job, Outcome, Record, Rejection, Results
from airflow_provider_llm.testing._server import json_body, json_response

_MAX_LEVELS = 15

_PROJECT_NUMBER = "123456789012"
_STAGING = "staging/"
_JOB_FIELDS = ("displayName", "model", "inputConfig", "outputConfig", "labels", "encryptionSpec", "modelParameters")
_STATES = {
    "completed": "SUCCEEDED",
    "partial": "PARTIALLY_SUCCEEDED",
    "expired": "EXPIRED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
}
_ENDING_ERRORS = {"cancelled": (499, "CANCELED"), "expired": (504, "Deadline exceeded."), "failed": (500, "INTERNAL")}
_BAD_TOKEN = (
    "Request had invalid authentication credentials. Expected OAuth 2 access token, login cookie or other valid "
    "authentication credential."
)
_REFUSALS = {
    "throttle": (429, "Resource exhausted. Please try again later."),
    "server": (500, "Internal error encountered."),
    "denied": (403, "Permission denied on resource (or it may not exist)."),
    "expired_credentials": (401, _BAD_TOKEN),
    "quota": (
        429,
        "The following quota metrics exceed quota limits: "
        "aiplatform.googleapis.com/gemini_pro_concurrent_batch_prediction_jobs",
    ),
    "wrong_key": (401, _BAD_TOKEN),
    "no_key": (401, "Request is missing required authentication credential."),
}


class ImportFailure(Exception):
    """One breach, which fails the whole job."""


def read_records(content: bytes) -> list[Record]:
    """Each record's body is its whole line."""
    records: list[Record] = []
    columns: dict[str, str] = {}
    for number, text in enumerate(content.splitlines(), 1):
        try:
            line = msgspec.json.decode(text, type=Json)
        except ValueError:
            raise ImportFailure(f"Error while reading data: JSON parsing error in row {number}.") from None
        if not isinstance(line.get("request"), dict):
            raise ImportFailure('The lines in the specified input JSONL file must contain the "request" property.')
        _learn(columns, "", line)
        records.append(Record(str(number), line))
    return records


def _learn(columns: dict[str, str], parent: str, struct: Json) -> None:
    if not struct:
        raise ImportFailure(f"Unsupported empty struct type for field '{parent[:-1]}'")
    if parent.count(".") > _MAX_LEVELS:
        raise ImportFailure(f"Field {parent[:-1]} is too deeply nested. The limit is {_MAX_LEVELS} levels.")
    for name, value in struct.items():
        if not re.fullmatch(r"[A-Za-z_]\w{0,299}", name, re.ASCII):
            raise ImportFailure(
                f'Invalid field name "{name}". Fields must contain only letters, numbers, and underscores, start with '
                "a letter or underscore, and be at most 300 characters long."
            )
        for item in value if isinstance(value, list) else [value]:
            if item is None:
                continue
            kind = ("REPEATED " if isinstance(value, list) else "") + _column_type(item)
            if (known := columns.setdefault(parent + name, kind)) != kind:
                raise ImportFailure(f"Field {parent}{name} has changed type from {known} to {kind}")
            if isinstance(item, dict):
                _learn(columns, f"{parent}{name}.", item)


def _column_type(value: Any) -> str:
    if isinstance(value, list):
        raise ImportFailure("Nested arrays not allowed.")
    return {dict: "RECORD", str: "STRING", bool: "BOOLEAN"}.get(type(value), "FLOAT")


def echo(line: Json, *, keys: bool) -> Json:
    """What comes back of an input line. Text that looks like a number has become one."""
    beside = {name: value for name, value in line.items() if keys and name != "request"}
    typed = {
        name: int(value) if isinstance(value, str) and value.isdecimal() else value for name, value in beside.items()
    }
    return typed | {"request": line["request"]}


@dataclass(eq=False, repr=False, kw_only=True)
class VertexStandIn(StandIn):
    """Serves Vertex AI's `generateContent` and `batchPredictionJobs` at `url`, with the Cloud Storage `bucket`.

    Any bearer token but "wrong-key" is taken, and `url` + "/token" gives one for any key whose `token_uri` it is. A
    model with "no-such" in its name is not found, and one with "no-batch" takes no jobs. A repeated create is a
    second job. The input is imported under BigQuery's rules: a name such as `$defs`, an empty object, more than 15
    levels or a field with two types fails the job after it was accepted, as do a missing file, another bucket and
    more than `max_records` or `max_bytes`. A bad request is a line with a `status`. A job that ends early delivers
    what it answered.

    The service has no quota of queued tokens; `max_queued_tokens` is here for tests that run on every stand-in.
    The `upload`, `download` and `delete` operations are those on files under `options["staging_uri"]`.
    With `echo_keys` off, which is also an attribute, result lines lose the fields that stood beside `request`.
    """

    model = "vertex:gemini-2.5-flash"
    project = "stand-in"
    _conn_type = "google_cloud_platform"
    _refusals = _REFUSALS
    _no_flex_capacity = _REFUSALS["throttle"]
    _no_flex_tier = (400, "Flex API is not supported for this model or location.")

    max_records: int = 200_000
    max_bytes: float = 1e9
    bucket: str = "stand-in"
    echo_keys: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        self._storage = CloudStorage(self.bucket)

    @property
    def connection(self) -> Json:
        return super().connection | {"extra": {"project": self.project, "gcs.endpoint": self.url}}

    @property
    def options(self) -> Json:
        return {"staging_uri": f"gs://{self.bucket}/{_STAGING}", "location": "us-central1"}

    def stored_files(self) -> list[str]:
        self._advance()
        return [f"gs://{self.bucket}/{name}" for name in self._storage.names(_STAGING)]

    def expire_files(self) -> None:
        self._advance()
        for name in self._storage.names(_STAGING):
            self._storage.discard(name)

    # HTTP

    def _route(self, request: Request) -> tuple[str | None, Handler]:
        if request.path == "/token":
            return None, partial(json_response, {"access_token": "testing", "expires_in": 3599, "token_type": "Bearer"})
        operation, handle = super()._route(request)
        name = request.args.get("name") or request.path.partition("/o/")[2]
        elsewhere = "/storage/v1/" in request.path and not name.startswith(_STAGING)
        return None if elsewhere else operation, handle

    def _routes(self) -> list[Route]:
        parent = "/v1(?:beta1)?/projects/[^/]+/locations/([^/]+)"
        jobs, bucket, storage = f"{parent}/batchPredictionJobs", "/storage/v1/b/([^/]+)", self._storage
        return [
            (f"POST {parent}/publishers/google/models/([^/:]+):generateContent", "live", self._generate),
            (f"POST {jobs}", "create", self._create),
            (f"GET {jobs}", "list", self._list),
            (rf"GET {jobs}/(\d+)", "get", self._get),
            (rf"POST {jobs}/(\d+):cancel", "cancel", self._cancel_job),
            (f"(?:POST|PUT) /upload{bucket}/o", "upload", storage.upload),
            (f"GET {bucket}/?", None, storage.get_bucket),
            (f"GET {bucket}/o/?", None, partial(storage.list_objects, page_size=self.page_size)),
            (f"GET (?:/download)?{bucket}/o/(.+)", "download", storage.get),
            (f"POST {bucket}/o/(.+)/rewriteTo/b/([^/]+)/o/(.+)", "upload", storage.copy),
            (f"DELETE {bucket}/o/(.+)", "delete", storage.delete),
        ]

    def _access_key(self, request: Request) -> str | None:
        return request.headers.get("Authorization", "").removeprefix("Bearer ") or None

    def _error_response(self, request: Request, error: ServiceError) -> Response:
        return json_response(error_body(error), error.status)

    def _generate(self, request: Request, location: str, model: str) -> Response:
        _require_model(model)
        body = json_body(request)
        question, tier = _read_request(body), request.headers.get("X-Vertex-AI-LLM-Shared-Request-Type")
        if tier == "flex" and location != "global":
            raise ServiceError(*self._no_flex_tier)
        question.flex = self._serves_flex(tier, ("flex", "priority"))
        reply = write_generate(body, self._answer_live(question, model, body), model, block_prompts=False)
        reply["usageMetadata"]["trafficType"] = "ON_DEMAND_FLEX" if question.flex else "ON_DEMAND"
        return json_response(reply)

    # Jobs

    def _create(self, request: Request, location: str) -> Response:
        body = fields(json_body(request), _JOB_FIELDS)
        try:
            [source] = repeated(body["inputConfig"]["gcsSource"]["uris"])
            target = body["outputConfig"]["gcsDestination"]["outputUriPrefix"]
            formats = body["inputConfig"]["instancesFormat"], body["outputConfig"]["predictionsFormat"]
            model, display_name = body["model"], body["displayName"]
        except (KeyError, TypeError, ValueError):
            raise ServiceError(400, "The stand-in needs a name, a model, one gcsSource and a gcsDestination.") from None
        if formats != ("jsonl", "jsonl") or len(display_name) > 128:
            raise ServiceError(400, "Request contains an invalid argument.")
        _require_model(model)
        _require_labels(body)
        if "no-batch" in model:
            raise ServiceError(400, f"Do not support publisher model {model.rpartition('/')[2]}")
        # Names hold the project's number, whatever the request called it.
        name = f"projects/{_PROJECT_NUMBER}/locations/{location}/batchPredictionJobs/{secrets.randbits(62)}"
        job = Job(id=name, records=0, bytes=0, request=body, region=location)
        records = self._import(job, source, target)
        with self._jobs_lock:
            if not job.rejection:
                self._admit(request, job, records)
            accepted = self._describe(job)
            self._submit(job, records)
        return json_response(accepted)

    def _import(self, job: Job, source: str, target: str) -> list[Record]:
        root = f"gs://{self.bucket}/"
        content = self._storage.read(source.removeprefix(root))
        try:
            if content is None or not target.startswith(root):
                raise ImportFailure(f"Not found: URI {source if content is None else target}")
            job.bytes = len(content)
            if job.bytes > self.max_bytes:
                raise ImportFailure(f"The input file size exceeds the limit of {self.max_bytes:.0f} bytes.")
            records = read_records(content)
            job.records = len(records)
            if job.records > self.max_records:
                raise ImportFailure(f"The number of requests exceeds the limit of {self.max_records}.")
        except ImportFailure as failure:
            job.rejection = Rejection(f"Failed to import data. {failure}")
            return []
        return records

    def _find(self, location: str, number: str) -> Job:
        self._advance()
        if job := self._jobs.get(f"projects/{_PROJECT_NUMBER}/locations/{location}/batchPredictionJobs/{number}"):
            return job
        raise ServiceError(404, "The BatchPredictionJob does not exist.")

    def _get(self, request: Request, location: str, number: str) -> Response:
        with self._jobs_lock:
            return json_response(self._describe(self._find(location, number)))

    def _list(self, request: Request, location: str) -> Response:
        if "filter" in request.args:
            raise ServiceError(400, "The stand-in takes no filter.")
        size = self._page_length(request, "pageSize", 100)
        with self._jobs_lock:
            jobs = [job for job in self.jobs if job.region == location]
            end = request.args.get("pageToken", len(jobs), int)
            shown = [self._describe(job) for job in reversed(jobs[max(end - size, 0) : end])]
        page = {"batchPredictionJobs": shown, "nextPageToken": str(end - size) if end > size else None}
        return json_response({name: value for name, value in page.items() if value})

    def _cancel_job(self, request: Request, location: str, number: str) -> Response:
        with self._jobs_lock:
            job = self._find(location, number)
            if job.ended:
                raise ServiceError(400, f'The BatchPredictionJob "{job.id}" has ended and cannot be canceled.')
            self.cancel(job.id)
        return json_response({})

    def _describe(self, job: Job) -> Json:
        state = _STATES.get(job.state) or {"working": "RUNNING", "queued": "QUEUED"}.get(job.phase, "PENDING")
        facts = job.request | {"name": job.id, "state": f"JOB_STATE_{state}", "createTime": timestamp(job.created)}
        if job.phase == "working":
            counts = {"successful": job.succeeded, "failed": job.errored, "incomplete": job.records - job.processed}
            facts["completionStats"] = {f"{name}Count": str(count) for name, count in counts.items() if count}
            facts["outputInfo"] = {"gcsOutputDirectory": _output_folder(job)}
        if job.ended:
            facts["endTime"] = timestamp(job.ended)
        if job.state in _ENDING_ERRORS:
            status, message = _ENDING_ERRORS[job.state]
            facts["error"] = rpc_status(400 if job.rejection else status, job.message or message)
        return facts

    def _read_record(self, job: Job, record: Record) -> Question:
        if "cachedContent" in fields(record.body["request"]):
            raise ServiceError(400, "Explicit caching is not supported in batch prediction.")
        return _read_request(record.body["request"])

    def _work(self, job: Job, record: Record) -> Outcome:
        body, model = record.body["request"], job.request["model"].rpartition("/")[2]
        try:
            answer = self._answer(self._read_record(job, record), model, body, batch=True)
        except ServiceError as error:
            answer = Answer(Reply(error=error.status, message=error.message))
        line = echo(record.body, keys=self.echo_keys) | {"status": "", "processed_time": timestamp(datetime.now(UTC))}
        if status := answer.reply.error:
            phrase = next((known.phrase for known in HTTPStatus if known == status), "Error")
            stated = msgspec.json.encode(error_body(ServiceError(status, answer.reply.message))).decode()
            line |= {"status": f"{phrase}: {stated}", "response": {}}
        else:
            line["response"] = write_generate(body, answer, model, block_prompts=False)
        return Outcome(answer, msgspec.json.encode(line))

    def _deliver(self, job: Job, results: Results, unreached: list[str]) -> None:
        if lines := [line + b"\n" for line, _ in results.get("", [])]:
            folder = _output_folder(job).removeprefix(f"gs://{self.bucket}/")
            self._storage.write(f"{folder}/predictions.jsonl", b"".join(lines))


def _output_folder(job: Job) -> str:
    prefix = job.request["outputConfig"]["gcsDestination"]["outputUriPrefix"]
    return f"{prefix.rstrip('/')}/prediction-model-{timestamp(job.created)}"


def _read_request(body: Json) -> Question:
    _require_labels(body)
    if not all(fields(content).get("role") for content in repeated(body.get("contents", []))):
        raise ServiceError(400, "Please use a valid role: user, model.")
    return read_generate(body)


def _require_labels(holder: Json) -> None:
    for name, value in dict(holder.get("labels") or {}).items():
        if not all(
            isinstance(text, str) and re.fullmatch(r"[^\WA-Z]{0,63}", text.replace("-", "_")) for text in (name, value)
        ):
            raise ServiceError(400, "Labels may hold at most 63 lowercase letters, digits, underscores and dashes.")


def _require_model(model: str) -> None:
    if "no-such" in model or not model.rpartition("/")[2].startswith("gemini"):
        raise ServiceError(404, f"Publisher Model `{model}` was not found or your project does not have access to it.")
