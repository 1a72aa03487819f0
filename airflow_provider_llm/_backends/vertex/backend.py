"""Gemini on Vertex AI: batch jobs over Cloud Storage, and the on-demand API."""

from __future__ import annotations

import logging
import math
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Annotated, Any

import httpx
import msgspec
from pydantic import Field

from airflow_provider_llm._backends.http import (
    Rejected,
    cause_in,
    detail_of,
    endpoint_name,
    status_error,
    transport_error,
    try_all,
)
from airflow_provider_llm._backends.vendor_api import CREATE_SECONDS, GoogleApi, VendorOptions, staging_folder
from airflow_provider_llm._backends.vertex.account import Buckets, GoogleAccount
from airflow_provider_llm._core.contract.backend import Access, HttpFacts, Submission
from airflow_provider_llm._core.contract.errors import AccessError, Busy, InputError, LLMError, NoBatch, TransientError
from airflow_provider_llm._core.contract.jobs import Job
from airflow_provider_llm._core.contract.prices import Price, list_price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._formats import gemini, vertex

_LOCATION = r"[a-z][a-z0-9-]{0,40}"
PROJECT = r"[a-z0-9][a-z0-9.:-]{0,100}"
# Vertex AI reads `*`, `?` and `[` in the name of its input as a pattern.
_STAGING = staging_folder("gs", bucket=r"[a-z0-9][a-z0-9._-]{1,220}[a-z0-9]", refused=r"[^a-zA-Z0-9_=.-]")
_LabelKey = Annotated[str, Field(pattern=r"^[\p{Ll}\p{Lo}][\p{Ll}\p{Lo}\p{N}_-]{0,62}$")]
_LabelValue = Annotated[str, Field(pattern=r"^[\p{Ll}\p{Lo}\p{N}_-]{0,63}$")]

_JOB_NAME = re.compile(rf"projects/{PROJECT}/locations/({_LOCATION})/batchPredictionJobs/(\d+)")
_MODEL = re.compile(r"(?:publishers/google/models/|google/|models/)?(gemini-[\w.@-]+)")
_REGIONAL_SHARE, _REGIONAL_PRICES_SINCE = 1.1, 3.5  # of the global price, and from which version of Gemini
_MAX_FLEX_SECONDS = 1_800
_NO_BATCH = "Do not support publisher model"
# By the gRPC code of a failed job's error.
_CAUSES: dict[int, type[LLMError]] = {
    **dict.fromkeys((5, 7, 16), AccessError),
    **dict.fromkeys((4, 10, 13, 14), TransientError),
    8: Busy,
}
_tls_context = cache(httpx.create_ssl_context)  # a triggerer holds hundreds of clients


class VertexOptions(VendorOptions):
    project: Annotated[str, Field(pattern=f"^{PROJECT}$")] | None = None
    location: Annotated[str, Field(pattern=f"^{_LOCATION}$")] | None = None
    staging_uri: Annotated[str, Field(max_length=800), _STAGING] | None = None
    labels: dict[_LabelKey, _LabelValue] = Field(default={}, max_length=64)


def _host_of(location: str) -> str:
    if location == "global":
        return "aiplatform.googleapis.com"
    if location in ("us", "eu"):
        return f"aiplatform.{location}.rep.googleapis.com"
    return f"{location}-aiplatform.googleapis.com"


class Vertex(GoogleApi):
    Options = VertexOptions
    default_limits = {"max_records": 200_000, "max_bytes": 1_000_000_000}  # Google's, December 2026
    console = "https://console.cloud.google.com/vertex-ai/batch-predictions"

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        if generation.flex and self._location != "global":
            raise InputError(
                f'Vertex AI has mode="flex" only in the location "global", not in {self._location}. '
                'Set options: location to "global", or use mode="auto".'
            )

    @property
    def url(self) -> str:
        return self._url_in(self._location)

    @cached_property
    def client(self) -> httpx.Client:
        logging.getLogger("httpx").setLevel(logging.WARNING)  # or the task log gets a line for each row
        # It calls several of Google's hosts, and follows no redirect, so the token reaches no other.
        limits = httpx.Limits(max_connections=None)
        return httpx.Client(verify=_tls_context(), limits=limits)

    def connect(self) -> None:
        assert self.client
        assert self._account.credentials

    def identity(self) -> dict[str, Any]:
        model = self._model
        self.connect()
        assert self._parent  # a missing project shows now, before the table is read
        # A model is the same in every project and location.
        endpoint = endpoint_name(self.url)
        return {"endpoint": _host_of("global") if endpoint.endswith(".googleapis.com") else endpoint, "model": model}

    def list_price(self) -> Price | None:
        listed, version = list_price(self.price_provider, self._model), re.match(r"gemini-(\d+(\.\d+)?)", self._model)
        if not listed or self._location == "global" or (version and float(version[1]) < _REGIONAL_PRICES_SINCE):
            return listed
        return listed.scaled(_REGIONAL_SHARE).model_copy(update={"cache": listed.cache})

    @contextmanager
    def translated(self, *, on_demand: bool = False) -> Iterator[None]:
        try:
            yield
        except httpx.RequestError as error:
            raise transport_error(error) from None
        except msgspec.MsgspecError:
            raise TransientError("The reply cannot be read.") from None

    def encode(self, request: Request) -> bytes:
        return vertex.line(request.id, self._job_body(request))

    def splice(self, system: str | None) -> None:
        """A line holds its id twice."""

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        url = f"{self.url}/v1/{self._parent}/publishers/google/models/{self._model}:generateContent"
        body = vertex.labelled(self._body(requests[0], self._settings), self.options.labels)
        reply = self._call("POST", url, body, self._tier_headers, timeout=self.options.timeout, on_demand=True)
        return [gemini.parse(reply)]

    def check_batch(self) -> None:
        if not self.options.staging_uri:
            raise InputError('Vertex AI batch jobs need options: staging_uri. mode="live" does not.')
        vertex.ImportColumns().add(self._job_settings)

    def stage(self, submission: Submission, lines: Path) -> str:
        with lines.open("rb") as content:
            vertex.check_lines(content)
        folder = f"{self.options.staging_uri}/{submission.token}"
        self.buckets.upload(f"{folder}/requests.jsonl", lines)
        return folder

    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        job = {
            "displayName": self._job_name(submission),
            "model": f"publishers/google/models/{self._model}",
            "inputConfig": {"instancesFormat": "jsonl", "gcsSource": {"uris": [f"{staged}/requests.jsonl"]}},
            "outputConfig": {"predictionsFormat": "jsonl", "gcsDestination": {"outputUriPrefix": f"{staged}/output"}},
        }
        try:
            return _job(self._call("POST", self._jobs_url, vertex.labelled(job, self.options.labels))).id
        except Rejected as error:
            if _NO_BATCH in str(error):
                raise NoBatch(f"Vertex AI answered in {self._location}: {error}") from None
            raise

    def get(self, job_id: str) -> Job:
        return _job(self._call("GET", self._job_url(job_id)))

    def list_jobs(self, **hints: Any) -> Iterator[Job]:
        jobs = self._listed("batchPredictionJobs", lambda query: self._call("GET", self._jobs_url, params=query))
        return map(_job, jobs)

    def stop(self, job_id: str) -> None:
        self._call("POST", f"{self._job_url(job_id)}:cancel", {})

    def results(self, job: Job) -> Iterator[Result]:
        folder = _output_folder(job)
        files = [uri for uri in self.buckets.files(folder) if uri.endswith(".jsonl")] if folder else []
        final = [uri for uri in files if uri.rpartition("/")[0] == folder]
        lines, answered = 0, set()
        for uri in [*final, *(uri for uri in files if uri not in final)]:
            # A job also exports rows while it runs. They count only where its final files fall short.
            is_early = uri not in final
            if is_early and lines >= ((job.succeeded or 0) + (job.failed or 0) or math.inf):
                return
            for result in self._read(uri):
                if is_early and result.id in answered:
                    continue
                lines += not is_early
                if result.id and result.status != "error":
                    answered.add(result.id)
                yield result

    def clean_up(self, submission: Submission, staged: str, job_id: str | None) -> None:
        try_all(*(partial(self.buckets.delete, uri) for uri in self.buckets.files(staged)))

    def failure_cause(self, job: Job) -> LLMError | None:
        kind = _CAUSES.get(job.native.get("error", {}).get("code"))
        return cause_in(job.message) or (kind(job.message or "The service gave no reason.") if kind else None)

    @cached_property
    def buckets(self) -> Buckets:
        return Buckets(self._account.storage_url, partial(self._exchange, timeout=self.options.timeout))

    @cached_property
    def _account(self) -> GoogleAccount:
        return GoogleAccount(self.connection)

    @cached_property
    def _location(self) -> str:
        location = self.options.location or os.environ.get("GOOGLE_CLOUD_LOCATION") or "global"
        if not re.fullmatch(_LOCATION, location):
            raise InputError(f"GOOGLE_CLOUD_LOCATION must name a location, such as us-central1: {location!r}")
        return location

    @cached_property
    def _parent(self) -> str:
        project = self.options.project or self._account.project or os.environ.get("GOOGLE_CLOUD_PROJECT")
        if not re.fullmatch(PROJECT, str(project or "")):
            raise InputError("vertex needs the id of a project: the connection's project, or options: project.")
        return f"projects/{project}/locations/{self._location}"

    @cached_property
    def _model(self) -> str:
        if not (name := _MODEL.fullmatch(self.target.model)) or "embedding" in name[1]:
            raise InputError("model must name one of Google's Gemini chat models, as in vertex:gemini-2.5-flash.")
        return name[1]

    @property
    def _tier_headers(self) -> dict[str, str]:
        seconds = min(math.ceil(self.options.timeout), _MAX_FLEX_SECONDS)  # or the service gives up before we do
        flex = {"x-vertex-ai-llm-shared-request-type": "flex", "x-server-timeout": str(seconds)}
        return flex if self.generation.flex else {}

    @property
    def _jobs_url(self) -> str:
        return f"{self.url}/v1/{self._parent}/batchPredictionJobs"

    @cached_property
    def _settings(self) -> dict[str, Any]:
        return vertex.settings(self.generation, for_job=False)

    @cached_property
    def _job_settings(self) -> dict[str, Any]:
        return vertex.settings(self.generation, for_job=True)

    def _url_in(self, location: str) -> str:
        return self.configured_url(None, os.environ.get("GOOGLE_VERTEX_BASE_URL"), f"https://{_host_of(location)}")

    def _job_url(self, job_id: str) -> str:
        """A full name has its own project and location, whatever the task's are."""
        if job_id.isdecimal():
            return f"{self._jobs_url}/{job_id}"
        if not (name := _JOB_NAME.fullmatch(job_id)):
            raise InputError(f"A job's id is a number, or projects/…/locations/…/batchPredictionJobs/…: {job_id!r}")
        return f"{self._url_in(name[1])}/v1/{job_id}"

    def _read(self, uri: str) -> Iterator[Result]:
        return map(vertex.with_own_id, self.result_lines(uri, partial(self.buckets.download, uri), vertex.parse_line))

    def _call(self, method: str, url: str, body: Any = None, headers: Any = None, **arguments: Any) -> dict[str, Any]:
        if body is not None:
            arguments["content"] = msgspec.json.encode(body)
            headers = {"content-type": "application/json"} | (headers or {})
        arguments.setdefault("timeout", CREATE_SECONDS)
        with self._exchange(method, url, headers=headers, **arguments) as reply:
            return msgspec.json.decode(reply.read(), type=dict)

    @contextmanager
    def _exchange(
        self, method: str, url: str, *, on_demand: bool = False, headers: Any = None, **arguments: Any
    ) -> Iterator[httpx.Response]:
        headers = self._account.headers(self.options.timeout) | (headers or {})
        with self.translated(), self.client.stream(method, url, headers=headers, **arguments) as reply:
            self.last_reply = HttpFacts(reply.status_code, reply.headers, reply.cookies.jar)
            if not reply.is_success:
                token = self._account.credentials.token
                raise status_error(reply.status_code, detail_of(reply), reply.headers, token, on_demand=on_demand)
            yield reply


def _output_folder(job: Job) -> str | None:
    destination = job.native.get("outputConfig", {})
    if "bigqueryDestination" in destination:
        raise InputError(f"Job {job.id} wrote to BigQuery. Only results in Cloud Storage can be read.")
    if folder := job.native.get("outputInfo", {}).get("gcsOutputDirectory"):
        return folder.rstrip("/")
    # A job that ended early may name no folder. Its prefix serves if it is ours, since others' may be shared.
    prefix = destination.get("gcsDestination", {}).get("outputUriPrefix", "")
    return prefix if prefix.endswith(f"/{(job.name or '').rpartition('-')[2]}/output") else None


def _job(facts: dict[str, Any]) -> Job:
    if not facts.get("name"):
        raise TransientError("The reply names no job.")
    stats = facts.get("completionStats")
    # Protobuf's JSON leaves out zeros, and -1 stands for an unknown number.
    counts = [int((stats or {}).get(f"{name}Count", 0)) for name in ("successful", "failed", "incomplete")]
    return gemini.job(
        "vertex",
        facts,
        facts,
        total=sum(counts) if stats and min(counts) >= 0 else None,
        succeeded=counts[0] if stats else None,
        failed=counts[1] if stats else None,
    )
