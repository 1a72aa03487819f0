"""Amazon Bedrock's batch and on-demand inference, with S3, on one local port."""

import re
import secrets
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cached_property, partial
from typing import Any, Self

import boto3
import msgspec
from botocore.config import Config
from botocore.utils import parse_timestamp
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Handler, Route, StandIn
from airflow_provider_llm.testing._bedrock import s3 as _s3
from airflow_provider_llm.testing._bedrock.bodies import BATCH_CONVERSE, CONVERSE, check_for_model, invoke_format
from airflow_provider_llm.testing._bedrock.validation import InputLimits, check_request, read_input
from airflow_provider_llm.testing._calls import Answer, Json, Question, Reply, ServiceError
from airflow_provider_llm.testing._chat_bodies import BodyFormat, PromptCache, malformed
from airflow_provider_llm.testing._jobs import Job, Outcome, Record, Rejection, Results
from airflow_provider_llm.testing._server import json_body, json_response

_ACCOUNT = "111122223333"
_REGION = "us-east-1"
_JOB_RECORDS = 100_000
_JOB_BYTES = 5e9
_DEFAULT_TIMEOUT_HOURS = 72
_LONGEST_STOP_SECONDS = 0.5
_TIERS = ("priority", "default", "flex", "reserved")
_TIER_HEADER = "X-Amzn-Bedrock-Service-Tier"

_CREDENTIAL = re.compile(r"(?P<key>[^/=\s]+)/\d{8}/(?P<region>[^/]+)/(?P<service>[^/]+)/aws4_request")
_STATUSES = {
    "submitted": "Submitted",
    "validating": "Validating",
    "queued": "Scheduled",
    "working": "InProgress",
    "completed": "Completed",
    "partial": "PartiallyCompleted",
    "expired": "Expired",
    "failed": "Failed",
    "cancelled": "Stopped",
}
_ERROR_CODES = {
    403: "AccessDeniedException",
    404: "ResourceNotFoundException",
    408: "ModelTimeoutException",
    424: "ModelErrorException",
    429: "ThrottlingException",
    503: "ServiceUnavailableException",
}
_BEDROCK_FAULTS: dict[str, tuple[int, str, str | None]] = {
    "throttle": (429, "Too many requests, please wait before trying again.", None),
    "server": (500, "An internal server error occurred. Retry your request.", None),
    "denied": (403, "The caller is not authorized to perform this operation.", None),
    "expired_credentials": (
        403,
        "The security token included in the request is expired",
        "ExpiredTokenException",
    ),
    "quota": (
        400,
        "You have reached the quota for number of concurrent invoke-model jobs. Try again later.",
        "ServiceQuotaExceededException",
    ),
}
_S3_FAULTS = {
    "throttle": (503, "Please reduce your request rate.", "SlowDown"),
    "server": (500, "We encountered an internal error. Please try again.", "InternalError"),
    "denied": (403, "Access Denied", "AccessDenied"),
    "expired_credentials": (400, "The provided token has expired.", "ExpiredToken"),
}


@dataclass(eq=False, repr=False, kw_only=True)
class BedrockStandIn(StandIn):
    """Serves boto3's `bedrock`, `bedrock-runtime` and `s3` clients at `url`.

    `respond(call)` returns each answer as text or a `Reply`. It and the limits are attributes that
    may be changed while the stand-in runs. `max_records` and `max_bytes` apply to each input file.
    A job is refused for a model whose id is in the set `models_without_batch`. While
    `account_verified` is false, every call to a model and every create gets a 400. `prompt_cache` counts
    the tokens of marked system texts, on demand only.
    """

    model = "bedrock:us.anthropic.claude-haiku-4-5-20251001-v1:0"
    embedding_model = "bedrock:amazon.titan-embed-text-v2:0"
    _unknown_path_code = "UnknownOperationException"
    _no_flex_capacity = _BEDROCK_FAULTS["throttle"]
    _no_flex_tier = (400, "The provided service tier is not supported for this model.")

    min_records: int = 100
    max_records: int = 50_000
    max_bytes: float = 1e9
    max_active_jobs: int | None = 20
    strict_record_ids: bool = True
    bucket: str | None = None

    def __post_init__(self) -> None:
        super().__post_init__()
        self.models_without_batch: set[str] = set()
        self.account_verified = True
        self.prompt_cache = PromptCache()
        # A fresh name keeps one test's cached listings out of the next.
        self.bucket = self.bucket or f"stand-in-{secrets.token_hex(4)}"
        self._staging_uri = f"s3://{self.bucket}/staging/"
        self._storage = _s3.S3()

    def start(self) -> Self:
        self._storage.create_bucket(str(self.bucket), _REGION)
        return super().start()

    def stop(self) -> None:
        super().stop()
        self._storage.delete_buckets()
        self.__dict__.pop("s3", None)

    @property
    def options(self) -> Json:
        return {"role_arn": f"arn:aws:iam::{_ACCOUNT}:role/batch", "staging_uri": self._staging_uri}

    @property
    def connection(self) -> Json:
        return {
            "conn_type": "aws",
            "login": "testing",
            "password": "testing",
            "extra": {"endpoint_url": self.url, "region_name": _REGION},
        }

    @cached_property
    def s3(self) -> Any:
        """A boto3 client with a key of its own, so that it outlives `revoke` of the connection's."""
        session = boto3.Session("stand-in-owner", "testing", region_name=_REGION)
        return session.client("s3", endpoint_url=self.url, config=Config(s3={"addressing_style": "path"}))

    def stored_files(self) -> list[str]:
        self._advance()
        return self._storage.uris(self._staging_uri)

    def expire_files(self) -> None:
        self._advance()
        self._storage.delete_all(self._staging_uri)

    # HTTP

    def _route(self, request: Request) -> tuple[str | None, Handler]:
        if _is_for_s3(request):
            return _s3.file_operation(request, self._staging_uri), partial(self._storage.serve, request)
        return super()._route(request)

    def _routes(self) -> list[Route]:
        return [
            ("POST /model-invocation-job", "create", self._create),
            ("GET /model-invocation-jobs", "list", self._list),
            ("POST /model-invocation-job/(.+)/stop", "cancel", self._stop_job),
            ("GET /model-invocation-job/(.+)", "get", self._get),
            ("POST /model/(.+)/converse", "live", self._converse),
            ("POST /model/(.+)/invoke", "live", self._invoke),
        ]

    def _with_key(self, request: Request, handle: Handler) -> Response:
        return handle()  # signatures are not verified

    def _access_key(self, request: Request) -> str | None:
        return _signed(request, "key")

    def _fault_error(self, request: Request, fault: str) -> ServiceError:
        return ServiceError(*(_S3_FAULTS[fault] if _is_for_s3(request) else _BEDROCK_FAULTS[fault]))

    def _error_response(self, request: Request, error: ServiceError) -> Response:
        if _is_for_s3(request):
            return _s3.error_response(error)
        usual = "ValidationException" if error.status < 500 else "InternalServerException"
        code = error.code or _ERROR_CODES.get(error.status, usual)
        return json_response({"message": error.message}, error.status, {"x-amzn-ErrorType": code})

    # On-demand inference

    def _converse(self, request: Request, model: str) -> Response:
        check_request("bedrock-runtime", "Converse", {"modelId": model})
        return self._infer(request, CONVERSE, model, json_body(request))

    def _invoke(self, request: Request, model: str) -> Response:
        check_request("bedrock-runtime", "InvokeModel", {"modelId": model})
        body = json_body(request)
        return self._infer(request, invoke_format(model, body), model, body)

    def _infer(self, request: Request, body_format: BodyFormat, model: str, body: Json) -> Response:
        self._check_account()
        question = body_format.read(body)
        check_for_model(model, body, question)
        is_converse = body_format is CONVERSE
        asked = (body.get("serviceTier") or {}).get("type") if is_converse else request.headers.get(_TIER_HEADER)
        question.flex = self._serves_flex(asked, _TIERS)
        answer = self._answer_live(question, model, body)
        headers = {
            "x-amzn-bedrock-input-token-count": str(answer.input_tokens),
            "x-amzn-bedrock-output-token-count": str(answer.output_tokens),
        }
        reply = self.prompt_cache.charge(model, question, body, body_format.write(question, answer, model))
        tier = "flex" if question.flex else "default"
        if asked and is_converse:
            reply["serviceTier"] = {"type": tier}
        elif asked:
            headers[_TIER_HEADER] = tier
        return json_response(reply, headers=headers)

    def _check_account(self) -> None:
        if not self.account_verified:
            raise ServiceError(400, "Operation not allowed")

    # Jobs

    def _create(self, request: Request) -> Response:
        settings = json_body(request)
        check_request("bedrock", "CreateModelInvocationJob", settings)
        self._check_account()
        if settings["modelId"] in self.models_without_batch:
            raise ServiceError(400, "Batch inference is not supported for the requested model")
        token, name = settings.get("clientRequestToken"), settings["jobName"]
        with self._jobs_lock:
            earlier = self._jobs_in_region(request)
            for job in earlier:
                if token and job.request.get("clientRequestToken") == token:
                    return json_response({"jobArn": job.id})
            if any(job.request["jobName"] == name for job in earlier):
                raise ServiceError(400, f"The provided job name {name} is currently in use.")
            self._require_room(request)
            return json_response({"jobArn": self._accept(settings, _region(request)).id})

    def _accept(self, settings: Json, region: str) -> Job:
        limits = InputLimits(
            min_records=self.min_records,
            file_records=self.max_records,
            job_records=max(_JOB_RECORDS, self.max_records),
            file_bytes=self.max_bytes,
            job_bytes=max(_JOB_BYTES, self.max_bytes),
            strict_record_ids=self.strict_record_ids,
        )
        uri = settings["inputDataConfig"]["s3InputDataConfig"]["s3Uri"]
        found = read_input(uri, self._storage.read_all(uri), limits)
        if not self._storage.has_bucket(_s3.split_uri(_output_uri(settings))[0]):
            found.reject(_cannot_write(settings))
        job = Job(
            id=f"arn:aws:bedrock:{region}:{_ACCOUNT}:model-invocation-job/{secrets.token_hex(6)}",
            records=found.lines,
            bytes=found.size,
            request=settings,
            region=region,
            rejection=Rejection(found.problem) if found.problem else None,
        )
        self._submit(job, found.records)
        return job

    def _get(self, request: Request, identifier: str) -> Response:
        with self._jobs_lock:
            return json_response(self._describe(self._find(request, identifier)))

    def _stop_job(self, request: Request, identifier: str) -> Response:
        with self._jobs_lock:
            job = self._find(request, identifier)
            if job.state != "running":
                raise ServiceError(400, f"The job cannot be stopped because it is {self._status(job)}.")
            self.cancel(job.id)
        return json_response({})

    def _list(self, request: Request) -> Response:
        query: Json = request.args.to_dict()
        if query.get("maxResults", "").isdigit():
            query["maxResults"] = int(query["maxResults"])
        check_request("bedrock", "ListModelInvocationJobs", query)
        with self._jobs_lock:
            jobs = self._jobs_in_region(request)
            if query.get("sortOrder") != "Ascending":
                jobs.reverse()
            # The token names a job, so that one created between pages shifts nothing.
            if token := query.get("nextToken"):
                ids = [_short_id(job) for job in jobs]
                if token not in ids:
                    raise ServiceError(400, "The nextToken is not valid.")
                jobs = jobs[ids.index(token) :]
            jobs = [job for job in jobs if self._matches(job, query)]
            size = min(query.get("maxResults", self.page_size), self.page_size)
            page: Json = {"invocationJobSummaries": [self._describe(job) for job in jobs[:size]]}
        if len(jobs) > size:
            page["nextToken"] = _short_id(jobs[size])
        return json_response(page)

    def _matches(self, job: Job, query: Json) -> bool:
        return (
            query.get("nameContains", "") in job.request["jobName"]
            and query.get("statusEquals") in (None, self._status(job))
            and ("submitTimeAfter" not in query or job.created > parse_timestamp(query["submitTimeAfter"]))
            and ("submitTimeBefore" not in query or job.created < parse_timestamp(query["submitTimeBefore"]))
        )

    def _jobs_in_region(self, request: Request) -> list[Job]:
        region = _region(request)
        return [job for job in self.jobs if job.region == region]

    def _find(self, request: Request, identifier: str) -> Job:
        check_request("bedrock", "GetModelInvocationJob", {"jobIdentifier": identifier})
        for job in self._jobs_in_region(request):
            if identifier in (job.id, _short_id(job)):
                return job
        raise ServiceError(404, f"The job {identifier} was not found in {_region(request)}.")

    def _status(self, job: Job) -> str:
        if job.state == "cancelled" and job.ended:
            stopping = timedelta(seconds=min(self.job_seconds / 5, _LONGEST_STOP_SECONDS))
            if datetime.now(UTC) < job.ended + stopping:
                return "Stopping"
        return _STATUSES[job.phase if job.state == "running" else job.state]

    def _describe(self, job: Job) -> Json:
        hours = job.request.get("timeoutDurationInHours", _DEFAULT_TIMEOUT_HOURS)
        description = {
            "modelInvocationType": "InvokeModel",
            **job.request,
            "tags": None,
            "jobArn": job.id,
            "status": self._status(job),
            "message": job.message or None,
            "submitTime": job.created,
            "lastModifiedTime": job.ended or job.created,
            "endTime": job.ended,
            "timeoutDurationInHours": hours,
            "jobExpirationTime": job.created + timedelta(hours=hours),
            **_counters(job),
        }
        return {key: value for key, value in description.items() if value is not None}

    # Records

    def _read_record(self, job: Job, record: Record) -> Question:
        if "modelId" in record.body:
            raise malformed("extraneous key [modelId] is not permitted")
        return _record_format(job, record).read(record.body)

    def _work(self, job: Job, record: Record) -> Outcome:
        model = job.request["modelId"]
        line: Json = {"modelInput": record.body}
        try:
            self._check_account()
            question = self._read_record(job, record)
            check_for_model(model, record.body, question)
        except ServiceError as error:
            answer = Answer(Reply(error=error.status, message=error.message))
        else:
            answer = self._answer(question, model, record.body, batch=True)
        if answer.reply.error:
            line["error"] = {"errorCode": answer.reply.error, "errorMessage": answer.reply.message}
        else:
            line["modelOutput"] = _record_format(job, record).write(question, answer, model)
        line["recordId"] = record.id
        return Outcome(answer, msgspec.json.encode(line))

    def _deliver(self, job: Job, results: Results, unreached: list[str]) -> None:
        if not results:
            return
        folder = f"{_output_uri(job.request).rstrip('/')}/{_short_id(job)}"
        manifest = _counters(job)
        if job.succeeded:
            manifest |= {"inputTokenCount": job.input_tokens, "outputTokenCount": job.output_tokens}
        try:
            for name, lines in results.items():
                self._storage.write(f"{folder}/{name}.out", b"".join(line + b"\n" for line, _ in lines))
            self._storage.write(f"{folder}/manifest.json.out", msgspec.json.encode(manifest))
        except FileNotFoundError:
            job.state, job.message = "failed", _cannot_write(job.request)


def _signed(request: Request, part: str) -> str | None:
    """The key, region or service in a request's signature, which is not itself verified."""
    match = _CREDENTIAL.search(request.headers.get("Authorization") or request.args.get("X-Amz-Credential", ""))
    return match[part] if match else None


def _region(request: Request) -> str:
    return _signed(request, "region") or _REGION


def _is_for_s3(request: Request) -> bool:
    if service := _signed(request, "service"):
        return service == "s3"
    return not request.path.startswith(("/model/", "/model-invocation-job"))


def _short_id(job: Job) -> str:
    return job.id.rpartition("/")[2]


def _output_uri(settings: Json) -> str:
    return settings["outputDataConfig"]["s3OutputDataConfig"]["s3Uri"]


def _cannot_write(settings: Json) -> str:
    return f"Cannot write to {_output_uri(settings)}. Check the bucket and the role's access to it."


def _record_format(job: Job, record: Record) -> BodyFormat:
    if job.request.get("modelInvocationType") == "Converse":
        return BATCH_CONVERSE
    return invoke_format(job.request["modelId"], record.body)


def _counters(job: Job) -> Json:
    return {
        "totalRecordCount": job.records if job.phase in ("queued", "working") else 0,
        "processedRecordCount": job.processed,
        "successRecordCount": job.succeeded,
        "errorRecordCount": job.errored,
    }
