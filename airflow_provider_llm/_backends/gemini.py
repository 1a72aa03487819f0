"""Google's Gemini API."""

from __future__ import annotations

import io
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlencode

import google.genai as genai  # `from google import` would hide which module is missing
import httpx
import msgspec
from google.genai import errors

from airflow_provider_llm._backends.http import Rejected, status_error, transport_error, try_all
from airflow_provider_llm._backends.vendor_api import CREATE_SECONDS, GoogleApi, unless_gone
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import AccessError, Busy, InputError, NoBatch, TokenQuota
from airflow_provider_llm._core.contract.jobs import Job
from airflow_provider_llm._core.contract.prices import Price, list_price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._formats import gemini
from airflow_provider_llm._formats.replies import embeddings, read_results

_VERSION = re.compile(r"/(v1(?:beta|alpha)?)$")
_MAX_FILE_ID = 40
_TEXTS_PER_CALL = 32  # of the 100 allowed, since a quota may count each as a request
_TOO_FEW_BYTES_FOR_A_QUOTA = 100_000  # far below any tier's limit on enqueued tokens
_GONE = "may not exist"  # in a 403, how Google says that a file is gone
# The SDK would load the certificates three more times for each client, and a triggerer holds hundreds.
_tls_context = cache(httpx.create_ssl_context)


class Gemini(GoogleApi):
    tasks = ("chat", "embedding")
    # Google limits only the file (2 GB, December 2026). An expired job delivers nothing, so jobs stay modest.
    default_limits = {"max_records": 50_000, "max_bytes": 2_000_000_000}
    console = "https://aistudio.google.com/usage"

    @cached_property
    def _stated_url(self) -> str:
        default = "https://generativelanguage.googleapis.com"
        return self.configured_url(None, os.environ.get("GOOGLE_GEMINI_BASE_URL"), default)

    @property
    def url(self) -> str:
        return _VERSION.sub("", self._stated_url)

    @cached_property
    def _key(self) -> str:
        if key := self.connection.password or os.environ.get("GEMINI_API_KEY") or os.environ.get("GOOGLE_API_KEY"):
            return key
        raise InputError("gemini needs an API key: the connection's password.")

    @cached_property
    def client(self) -> genai.Client:
        tls = _tls_context()
        transport = httpx.Client(verify=tls, limits=httpx.Limits(max_connections=None), **self.client_settings())
        options: Any = {
            "base_url": self.url,
            "api_version": version[1] if (version := _VERSION.search(self._stated_url)) else None,
            "timeout": int(self.options.timeout * 1_000),
            "retry_options": {"attempts": 1},
            "httpx_client": transport,
            "client_args": {"verify": tls},
            "async_client_args": {"verify": tls, "ssl": tls},
        }
        return genai.Client(vertexai=False, api_key=self._key, http_options=options)

    @contextmanager
    def translated(self, *, on_demand: bool = False) -> Iterator[None]:
        try:
            yield
        except errors.APIError as error:
            headers = getattr(error.response, "headers", {})
            raise status_error(error.code, error.details, headers, self._key, on_demand=on_demand) from None
        except httpx.RequestError as error:
            raise transport_error(error) from None

    def list_price(self) -> Price | None:
        return list_price(self.price_provider, self.target.model.removeprefix("models/"))

    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode({"key": request.id, "request": self._job_body(request)})

    @property
    def rows_per_call(self) -> int:  # type: ignore[override]
        return _TEXTS_PER_CALL if self._embedding and not self.generation.prepared else 1

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        if len(requests) > 1:
            return self._embed(requests)
        method = "embedContent" if self._embedding else "generateContent"
        body = self._body(requests[0], self._settings)
        if self.generation.flex:
            body.pop("service_tier", None)  # the same field, by its other name
            body["serviceTier"] = "flex"
        reply = self._request("post", f"{self._model}:{method}", body, self.options.timeout)
        result = gemini.parse(msgspec.json.decode(reply.body or "{}"))
        result.flex |= reply.headers.get("x-gemini-service-tier", "").lower() == "flex"
        return [result]

    def _embed(self, requests: Sequence[Request]) -> list[Result]:
        named = {"model": f"models/{self.target.model.removeprefix('models/')}"}
        body = {"requests": [self._body(request, self._settings) | named for request in requests]}
        reply = self._request("post", f"{self._model}:batchEmbedContents", body, self.options.timeout)
        told = msgspec.json.decode(reply.body or "{}")
        tokens = (told.get("usageMetadata") or {}).get("promptTokenCount")
        return embeddings([each["values"] for each in told["embeddings"]], requests, tokens)

    def stage(self, submission: Submission, lines: Path) -> str:
        with self.translated():
            config: Any = {"mime_type": "application/jsonl", "display_name": submission.token}
            return str(self.client.files.upload(file=lines, config=config).name)

    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        method = "asyncBatchEmbedContent" if self._embedding else "batchGenerateContent"
        batch = {"displayName": self._job_name(submission), "inputConfig": {"fileName": staged}}
        try:
            return self._call("post", f"{self._model}:{method}", {"batch": batch})["name"]
        except Busy as error:
            # Google does not say which quota is spent, so it may be that of enqueued tokens.
            suspect = "exceeded your current quota" in str(error) or submission.bytes > _TOO_FEW_BYTES_FOR_A_QUOTA
            if error.retry_after or not suspect:  # a rate, which waiting mends
                raise
            raise TokenQuota(str(error)) from None
        except Rejected as error:
            if f"not supported for {method}" in str(error):
                raise NoBatch(f"Or else its name is wrong, for Google says the same of both: {error}") from None
            raise

    def get(self, job_id: str) -> Job:
        return _job(self._call("get", _path(job_id)))

    def list_jobs(self, **hints: Any) -> Iterator[Job]:
        return map(_job, self._listed("operations", lambda query: self._call("get", f"batches?{urlencode(query)}")))

    def stop(self, job_id: str) -> None:
        self._call("post", f"{_path(job_id)}:cancel")

    def results(self, job: Job) -> Iterator[Result]:
        output = _output(job)
        if file := output.get("responsesFile"):
            return self.result_lines(file, partial(self._download, file), gemini.parse_line)
        # Small jobs have come back inline although their input was a file.
        inline = output.get("inlinedResponses") or output.get("inlinedEmbedContentResponses") or {}
        lines = msgspec.json.Encoder().encode_lines(inline.get("inlinedResponses", []))
        return read_results(io.BytesIO(lines), f"the results of {job.id}", gemini.parse_line)

    def clean_up(self, submission: Submission, staged: str, job_id: str | None) -> None:
        try_all(partial(self._delete, staged), partial(self._delete_results, job_id))

    @property
    def _embedding(self) -> bool:
        return self.generation.task == "embedding"

    @property
    def _model(self) -> str:
        return f"models/{quote(self.target.model.removeprefix('models/'), safe='')}"

    @cached_property
    def _settings(self) -> dict[str, Any]:
        if not self._embedding:
            return gemini.settings(self.generation)
        params = self.generation.request_params
        return {"outputDimensionality" if name == "dimensions" else name: value for name, value in params.items()}

    @cached_property
    def _job_settings(self) -> dict[str, Any]:
        return self._settings if self._embedding else gemini.job_settings(self.generation)

    def _body(self, request: Request, settings: dict[str, Any]) -> dict[str, Any]:
        if self._embedding and not isinstance(request.content, dict):
            return settings | {"content": {"parts": [{"text": request.text}]}}
        return super()._body(request, settings)

    def _call(self, method: str, path: str, body: Any = None) -> dict[str, Any]:
        return msgspec.json.decode(self._request(method, path, body, CREATE_SECONDS).body or "{}")

    def _request(self, method: str, path: str, body: Any, seconds: float) -> Any:
        # The SDK's typed methods drop a job's counters and error, and refuse settings that they do not know.
        with self.translated(on_demand=path.endswith(("generateContent", "embedContent", "batchEmbedContents"))):
            return self.client._api_client.request(method, path, body or {}, {"timeout": int(seconds * 1_000)})

    def _delete_results(self, job_id: str | None) -> None:
        with unless_gone():
            if job_id and (file := _output(self.get(job_id)).get("responsesFile")):
                self._delete(file)

    def _delete(self, file: str) -> None:
        try:
            with unless_gone(), self.translated():
                self.client.files.delete(name=file)
        except AccessError as error:
            # The name of an output file can be too long for Google's own API, so no later try could delete it.
            too_long = isinstance(error, Rejected) and len(file.removeprefix("files/")) > _MAX_FILE_ID
            if _GONE not in str(error) and not too_long:
                raise

    def _download(self, file: str, copy: Any) -> None:
        try:
            with self.translated():
                self.client.files.download(file=file, destination=copy)
        except AccessError as error:
            if _GONE not in str(error):
                raise


def _path(job_id: str) -> str:
    return f"batches/{quote(job_id.removeprefix('batches/'), safe='')}"


def _output(job: Job) -> dict[str, Any]:
    return job.native.get("metadata", {}).get("output") or job.native.get("response") or {}


def _job(operation: dict[str, Any]) -> Job:
    facts = operation.get("metadata", {})
    counts = facts.get("batchStats", {})
    return gemini.job(
        "gemini",
        operation,
        facts,
        total=int(counts["requestCount"]) if "requestCount" in counts else None,
        succeeded=int(counts.get("successfulRequestCount", 0)) if counts else None,
        failed=int(counts.get("failedRequestCount", 0)) if counts else None,
    )
