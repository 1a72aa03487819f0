"""Amazon Bedrock: batch jobs over S3, and the on-demand API."""

from __future__ import annotations

import logging
import re
import shutil
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from datetime import datetime
from functools import cache, partial
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import msgspec
from boto3.exceptions import S3UploadFailedError
from botocore import exceptions
from botocore.config import Config
from botocore.parsers import ResponseParserError
from urllib3.exceptions import HTTPError

from airflow_provider_llm._backends.bedrock.options import DEFAULT_LIMITS, BedrockBodies, BedrockOptions
from airflow_provider_llm._backends.http import (
    Rejected,
    cause_in,
    passing_fault,
    quota,
    row_level,
    seconds_in,
    tier_refusals,
    try_all,
)
from airflow_provider_llm._core.contract.backend import Access, BatchBackend, HttpFacts, Limits, Submission
from airflow_provider_llm._core.contract.errors import (
    AccessError,
    InputError,
    LLMError,
    NoBatch,
    TransientError,
    Unreachable,
)
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.prices import Price, list_price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Target, checked
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._formats import converse
from airflow_provider_llm._formats.bedrock import account_refusal, answers_in_known_shape, parse_body, parse_line
from airflow_provider_llm._formats.replies import MALFORMED, read_results

log = logging.getLogger(__name__)

# botocore would repeat a paid call after a time-out.
_ONCE = {"mode": "standard", "total_max_attempts": 1}
_CONFIGS = {
    "bedrock": Config(retries=_ONCE, connect_timeout=10, read_timeout=30),
    "s3": Config(retries={"mode": "standard", "total_max_attempts": 2}),
}
_MANIFEST = "manifest.json.out"
_ABOUT_THE_MODEL = re.compile(r"model identifier|on-demand throughput|support the model|model is not supported")
_NO_BATCH = re.compile(r"batch inference is not supported|not supported for batch inference", re.IGNORECASE)
_JOB_NAME_PART = re.compile(r"[a-zA-Z0-9][a-zA-Z0-9+.-]{0,62}")

_LAPSED = {"ExpiredToken", "ExpiredTokenException", "RequestExpired", "TokenRefreshRequired"}
_BUSY = {"ThrottlingException", "ServiceQuotaExceededException", "ModelNotReadyException", "SlowDown"}


class Bedrock(BatchBackend):
    tasks = ("chat", "embedding")
    flex_tasks = ("chat",)

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self.options = checked(BedrockOptions, target.options, "options")
        self.limits = checked(Limits, DEFAULT_LIMITS | self.options.limits, "options.limits")
        self.keep_files = self.options.keep_files
        if bool(self.options.subnet_ids) != bool(self.options.security_group_ids):
            raise InputError("options: a VPC needs both subnet_ids and security_group_ids.")
        self._bodies = BedrockBodies(target.model, generation, self.options)
        self._owner = {"ExpectedBucketOwner": self.options.bucket_owner} if self.options.bucket_owner else {}
        self._clients: dict[tuple[str, str | None], Any] = {}

    def identity(self) -> dict[str, Any]:
        if not self.target.model:
            raise InputError("model must name a model, as in bedrock:amazon.nova-lite-v1:0.")
        # A model is the same in every region and through any of AWS's own endpoints.
        url = urlsplit(self._client("bedrock-runtime").meta.endpoint_url)
        own = (url.hostname or "").endswith((".amazonaws.com", ".amazonaws.com.cn", ".api.aws"))
        native = {"structured_output": "native"} if self._bodies.native_schema else {}
        return {
            "endpoint": "" if own else url.netloc.rpartition("@")[2],
            "model": self.target.model,
            **native,
        }

    @property
    def wire(self) -> str:
        return self._bodies.wire

    @property
    def call_seconds(self) -> float:
        return self.options.timeout

    def list_price(self) -> Price | None:
        return list_price("aws", re.sub(r"^arn:.*:(inference-profile|foundation-model)/", "", self.target.model))

    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode({"recordId": request.id, "modelInput": self._bodies.build(request)})

    def connect(self) -> None:
        self._client("bedrock-runtime")

    def send(self, requests: Sequence[Request]) -> list[Result]:
        [request], client, model = requests, self._client("bedrock-runtime"), self.target.model
        body, flex = self._bodies.build(request), self.generation.flex
        with row_level():
            try:
                with tier_refusals(flex), translated(on_demand=True):
                    if self._bodies.invocation_type == "Converse":
                        tier: dict[str, Any] = {"serviceTier": {"type": "flex"}} if flex else {}
                        reply = client.converse(modelId=model, **converse.with_raw_bytes(body) | tier)
                    else:
                        tier = {"serviceTier": "flex"} if flex else {}
                        reply = client.invoke_model(modelId=model, body=msgspec.json.encode(body), **tier)
                        reply["body"] = reply["body"].read()
            except Rejected as error:
                raise (AccessError(str(error)) if _ABOUT_THE_MODEL.search(str(error)) else error) from None
            facts = reply.pop("ResponseMetadata")
            headers = facts["HTTPHeaders"]
            self.last_reply = HttpFacts(facts["HTTPStatusCode"], headers, ())
            strict = self._expects_known_shape(model, self._bodies.invocation_type)
            result = parse_body(msgspec.json.decode(reply["body"]) if "body" in reply else reply, strict)
            result.flex |= reply.get("serviceTier") in ("flex", {"type": "flex"})  # InvokeModel's, and Converse's
            if result.input_tokens is None and "x-amzn-bedrock-input-token-count" in headers:
                uncached, output, read, written = (
                    max(0, int(headers.get(f"x-amzn-bedrock-{kind}-token-count", 0)))
                    for kind in ("input", "output", "cache-read-input", "cache-write-input")
                )
                result.input_tokens = uncached + read + written or None
                result.output_tokens = (output or None) if result.text else output
                result.cache_read_tokens, result.cache_write_tokens = read or None, written or None
        return [result]

    def check_batch(self) -> None:
        if missing := [name for name in ("role_arn", "staging_uri") if not getattr(self.options, name)]:
            raise InputError(f'Bedrock batch jobs need options: {" and ".join(missing)}. mode="live" does not.')
        self._bodies.check_batch()

    def stage(self, submission: Submission, lines: Path) -> str:
        folder = f"{self.options.staging_uri}/{submission.token}"
        key = self.options.kms_key_id
        extra = self._owner | ({"ServerSideEncryption": "aws:kms", "SSEKMSKeyId": key} if key else {})
        with translated():
            self._client("s3").upload_file(str(lines), *_split(f"{folder}/requests.jsonl"), ExtraArgs=extra)
        return folder

    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        options = self.options
        owner = _present(s3BucketOwner=options.bucket_owner)
        vpc = {"subnetIds": options.subnet_ids, "securityGroupIds": options.security_group_ids}
        label = re.sub(r"[^a-zA-Z0-9.]+", "-", submission.label).strip("-.")[: 62 - len(submission.token)]
        source = {"s3Uri": f"{staged}/requests.jsonl", "s3InputFormat": "JSONL", **owner}
        sink = {"s3Uri": f"{staged}/output/", **owner, **_present(s3EncryptionKeyId=options.kms_key_id)}
        try:
            with translated():
                reply = self._client("bedrock").create_model_invocation_job(
                    jobName=f"{label or 'llm'}-{submission.token}",
                    clientRequestToken=submission.token,
                    modelId=self.target.model,
                    roleArn=options.role_arn,
                    modelInvocationType=self._bodies.invocation_type,
                    inputDataConfig={"s3InputDataConfig": source},
                    outputDataConfig={"s3OutputDataConfig": sink},
                    **_present(
                        tags=[{"key": key, "value": value} for key, value in options.tags.items()],
                        vpcConfig=options.subnet_ids and vpc,
                        timeoutDurationInHours=options.timeout_hours,
                    ),
                )
        except Rejected as error:
            if error.code == "ConflictException" or "in use" in str(error):
                raise TransientError(f"The job seems to exist already. {error}") from None
            if _NO_BATCH.search(str(error)):
                raise NoBatch(f"Bedrock answered for {self.target.model}: {error}") from None
            raise
        if not reply.get("jobArn"):  # AWS does not promise the ARN for a repeated token
            raise TransientError("CreateModelInvocationJob returned no job.")
        return reply["jobArn"]

    def find(self, submission: Submission) -> str | None:
        jobs = self.list_jobs(name_contains=submission.token)
        ours = (job for job in jobs if (job.name or "").endswith(submission.token))
        return next((job.id for job in ours if job.id not in submission.other_jobs), None)

    def get(self, job_id: str) -> Job:
        with translated():
            return _job(self._client("bedrock", job_id).get_model_invocation_job(jobIdentifier=job_id))

    def list_jobs(
        self,
        *,
        status: BatchStatus | None = None,
        name_contains: str | None = None,
        created_after: datetime | None = None,
        created_before: datetime | None = None,
    ) -> Iterator[Job]:
        words = status.to_bedrock() if status else ()
        filters = _present(
            statusEquals=words[0] if len(words) == 1 else None,
            nameContains=name_contains if _JOB_NAME_PART.fullmatch(name_contains or "") else None,
            submitTimeAfter=created_after,
            submitTimeBefore=created_before,
        )
        with translated():
            pages = self._client("bedrock").get_paginator("list_model_invocation_jobs")
            for page in pages.paginate(sortBy="CreationTime", sortOrder="Descending", **filters):
                yield from map(_job, page.get("invocationJobSummaries", []))

    def stop(self, job_id: str) -> None:
        with translated():
            self._client("bedrock", job_id).stop_model_invocation_job(jobIdentifier=job_id)

    def results(self, job: Job) -> Iterator[Result]:
        output = job.native["outputDataConfig"]["s3OutputDataConfig"]["s3Uri"]
        bucket, prefix = _split(f"{output.rstrip('/')}/{job.id.rpartition('/')[2]}/")
        s3, lines, stated = self._client("s3", job.id), 0, None
        strict = self._expects_known_shape(job.model or "", job.native.get("modelInvocationType"))
        with translated():
            for key in self._keys(s3, bucket, prefix):
                if key == prefix + _MANIFEST:
                    stated = _processed(s3.get_object(Bucket=bucket, Key=key, **self._owner)["Body"].read())
                elif key.endswith(".out"):
                    with tempfile.TemporaryFile(buffering=1 << 20) as copy:
                        shutil.copyfileobj(s3.get_object(Bucket=bucket, Key=key, **self._owner)["Body"], copy)
                        copy.seek(0)
                        for result in read_results(copy, f"s3://{bucket}/{key}", partial(parse_line, strict=strict)):
                            lines += 1
                            yield result
        if stated is not None and stated != lines:
            log.warning(f"Job {job.id}: the manifest counts {counted(stated, 'record')}, but the files hold {lines:,}.")

    def clean_up(self, submission: Submission, staged: str, job_id: str | None) -> None:
        s3, (bucket, prefix) = self._client("s3"), _split(f"{staged}/")

        def delete(key: str) -> None:
            with translated():
                s3.delete_object(Bucket=bucket, Key=key, **self._owner)

        with translated():
            keys = self._keys(s3, bucket, prefix)
        try_all(*(partial(delete, key) for key in keys))

    def read_prepared(self, line: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        if not isinstance(line.get("modelInput"), dict) or not line["modelInput"]:
            raise InputError("a Bedrock record needs a modelInput object.")
        return line.get("recordId"), line["modelInput"]

    def console_url(self, job_id: str) -> str:
        region = _region(job_id)
        return f"https://{region}.console.aws.amazon.com/bedrock/home?region={region}#/batch-inference"

    def failure_cause(self, job: Job) -> LLMError | None:
        if refusal := account_refusal(job.message):
            return AccessError(refusal)
        return NoBatch(job.message) if job.message and _NO_BATCH.search(job.message) else cause_in(job.message)

    def _client(self, service: str, arn: str | None = None) -> Any:
        """An ARN names its own region, whatever the connection's is."""
        region = _region(arn) or self.options.region_name or _region(self.target.model)
        if (service, region) not in self._clients:
            on_demand = service == "bedrock-runtime"
            with translated():
                self._clients[service, region] = self.access.aws_client(
                    self.target.conn_id,
                    service,
                    region=region,
                    verify=self.options.verify,
                    config=_runtime_config(self.options.timeout) if on_demand else _CONFIGS[service],
                )
        return self._clients[service, region]

    def _expects_known_shape(self, model: str, invocation_type: str | None) -> bool:
        return invocation_type == "Converse" or (self.options.model_family != "raw" and answers_in_known_shape(model))

    def _keys(self, s3: Any, bucket: str, prefix: str) -> list[str]:
        pages = s3.get_paginator("list_objects_v2").paginate(Bucket=bucket, Prefix=prefix, **self._owner)
        return [item["Key"] for page in pages for item in page.get("Contents", [])]


@cache  # triggers share a client only if its configuration is the same object
def _runtime_config(timeout: float) -> Config:
    return Config(retries=_ONCE, connect_timeout=min(10, timeout), read_timeout=timeout, max_pool_connections=1024)


def _job(reply: dict[str, Any]) -> Job:
    reply.pop("ResponseMetadata", None)
    return Job(
        id=reply["jobArn"],
        service="bedrock",
        status=BatchStatus.from_bedrock(reply.get("status")),
        native_status=reply.get("status", ""),
        name=reply.get("jobName"),
        model=reply.get("modelId"),
        message=reply.get("message"),
        created_at=reply.get("submitTime"),
        ended_at=reply.get("endTime"),
        total=reply.get("totalRecordCount"),
        succeeded=reply.get("successRecordCount"),
        failed=reply.get("errorRecordCount"),
        native=reply,
    )


def _processed(manifest: bytes) -> int | None:
    try:
        return int(msgspec.json.decode(manifest)["processedRecordCount"])
    except MALFORMED:
        return None


def _region(arn: str | None) -> str | None:
    found = re.match(r"arn:[^:]+:bedrock:([a-z0-9-]+):", arn or "")
    return found[1] if found else None


def _split(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


def _present(**values: Any) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value}


@contextmanager
def translated(*, on_demand: bool = False) -> Iterator[None]:
    try:
        yield
    except exceptions.ClientError as error:
        raise _from_reply(error, on_demand) from None
    except S3UploadFailedError as error:
        cause = error.__context__
        raise (
            _from_reply(cause, False) if isinstance(cause, exceptions.ClientError) else TransientError(str(error))
        ) from None
    except exceptions.ParamValidationError as error:
        # The rest of botocore's report quotes values, which may be row text.
        first_words = (line.split(", value:")[0] for line in str(error).splitlines())
        raise InputError(" ".join(first_words)) from None
    except (exceptions.NoCredentialsError, exceptions.NoRegionError, exceptions.ProfileNotFound) as error:
        raise AccessError(f"{error} Set it in the aws connection.") from None
    except (
        exceptions.EndpointConnectionError,
        exceptions.ConnectTimeoutError,
        exceptions.ProxyConnectionError,
    ) as error:
        raise Unreachable(str(error)) from None
    except exceptions.CredentialRetrievalError as error:
        raise Unreachable(str(error)) from None
    except exceptions.BotoCoreError as error:
        raise TransientError(str(error)) from None
    except (ResponseParserError, HTTPError) as error:  # its message may quote the reply
        raise TransientError(f"The call ended in {type(error).__name__}.") from None


def _from_reply(error: exceptions.ClientError, on_demand: bool) -> LLMError:
    code, reply = error.response.get("Error", {}).get("Code", ""), error.response.get("ResponseMetadata", {})
    status = reply.get("HTTPStatusCode", 500)
    message = f"{error.operation_name}: {code}: {error.response.get('Error', {}).get('Message', '')}"
    if code in _LAPSED:
        return Unreachable(message)
    if refusal := account_refusal(message):
        return AccessError(refusal)
    if code in _BUSY or status == 429 or (on_demand and status == 503) or "quota for number of concurrent" in message:
        return quota(message, seconds_in(reply.get("HTTPHeaders", {}).get("retry-after")))
    if code in ("RequestTimeout", "ModelTimeoutException"):
        return TransientError(message)
    if fault := passing_fault(status, message):
        return fault
    return Rejected(message, code, status) if status in (400, 409, 413) or code == "NoSuchKey" else AccessError(message)
