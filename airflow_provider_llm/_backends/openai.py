"""OpenAI, and Azure OpenAI, which has the same API behind other URLs."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager
from datetime import UTC, datetime
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import msgspec
import openai

from airflow_provider_llm._backends.http import Rejected, cause_in, try_all
from airflow_provider_llm._backends.vendor_api import CREATE_SECONDS, VendorApi, VendorOptions, sdk_errors, unless_gone
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import (
    Busy,
    InputError,
    LLMError,
    NoBatch,
    RowError,
    ServerError,
    TooLarge,
    TransientError,
)
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.prices import Price, list_price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._formats import openai as openai_lines
from airflow_provider_llm._formats.openai import OpenAIBodies

_TOKEN, _NAME = "airflow_llm_token", "airflow_llm_name"
_TEXTS_PER_CALL = 256  # of the 2,048 allowed. More would save little, and hold more memory
_STATUSES = ("validating", "in_progress", "finalizing", "cancelling", "completed", "failed", "expired", "cancelled")


class OpenAI(VendorApi):
    tasks = ("chat", "embedding")
    flex_tasks = ("chat",)
    default_limits = {"max_records": 50_000, "max_bytes": 200_000_000}  # OpenAI's batch guide, December 2026
    price_provider = "openai"
    console = "https://platform.openai.com/batches/{job_id}"
    line_keys = ("custom_id", "body")
    max_image_tokens = 50_000

    @cached_property
    def _bodies(self) -> OpenAIBodies:
        return OpenAIBodies(self.generation, "max_completion_tokens")

    @cached_property
    def _client_arguments(self) -> dict[str, Any]:
        if self.connection.extra.get("auth_type", "api_key") != "api_key":
            raise InputError("Only connections with an API key are supported, not workload identity.")
        return dict(self.connection.extra.get("openai_client_kwargs") or {})

    @cached_property
    def url(self) -> str:
        stated = self._client_arguments.get("base_url")
        return self.configured_url(stated, os.environ.get("OPENAI_BASE_URL"), "https://api.openai.com/v1")

    @cached_property
    def client(self) -> openai.OpenAI:
        arguments = {"timeout": self.options.timeout, **self._client_arguments, "max_retries": 0}
        arguments["api_key"] = arguments.get("api_key") or self.connection.password
        arguments["http_client"] = openai.DefaultHttpxClient(**self.client_settings())
        try:
            return self._open(arguments)
        except openai.OpenAIError:
            raise InputError(f"{self.target.service} needs an API key: the connection's password.") from None

    def _open(self, arguments: dict[str, Any]) -> openai.OpenAI:
        arguments["base_url"] = self.url
        return openai.OpenAI(**arguments)

    def translated(self, *, on_demand: bool = False) -> AbstractContextManager[None]:
        return sdk_errors(openai, self.client.api_key, on_demand)

    @property
    def rows_per_call(self) -> int:  # type: ignore[override]
        return _TEXTS_PER_CALL if self._bodies.takes_many_rows else 1

    @property
    def _live_model(self) -> str:
        return self.target.model

    @property
    def _live_url(self) -> str:
        return self._bodies.path

    @property
    def _line_url(self) -> str:
        return f"/v1{self._bodies.path}"

    @property
    def _job_endpoint(self) -> Any:
        return self._line_url

    def encode(self, request: Request) -> bytes:
        body = self._bodies.build([request], self.target.model)
        return msgspec.json.encode({"custom_id": request.id, "method": "POST", "url": self._line_url, "body": body})

    def send(self, requests: Sequence[Request]) -> list[Result]:
        try:
            return super().send(requests)
        except RowError as error:
            result = openai_lines.error_result({"code": error.code, "message": str(error)}, 400)
            if result.status == "error" or len(requests) > 1:
                raise
            return [result]

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        body = self._bodies.build(requests, self._live_model)
        if self.generation.flex:
            body["service_tier"] = "flex"
        if len(requests) > 1:
            return self._bodies.parse(self._bodies.in_base64(self._vectors, body, len(requests)), requests)
        return self._bodies.parse(self.client.post(self._live_url, body=body, cast_to=object), requests)

    def _vectors(self, body: dict[str, Any]) -> Any:
        with self.translated(on_demand=True):
            return msgspec.json.decode(self.client.post(self._live_url, body=body, cast_to=bytes))

    def stage(self, submission: Submission, lines: Path) -> str:
        with self.translated(), lines.open("rb") as file:
            return self.client.files.create(file=(f"{submission.token}.jsonl", file), purpose="batch").id

    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        with self.translated():
            return self.client.batches.create(
                input_file_id=staged,
                endpoint=self._job_endpoint,
                completion_window="24h",
                metadata={_TOKEN: submission.token, _NAME: submission.label[:500]},
                timeout=CREATE_SECONDS,
            ).id

    def find(self, submission: Submission) -> str | None:
        ours = (job for job in self.list_jobs() if (job.native.get("metadata") or {}).get(_TOKEN) == submission.token)
        return next((job.id for job in ours if job.id not in submission.other_jobs), None)

    def get(self, job_id: str) -> Job:
        with self.translated():
            return self._job(self.client.batches.retrieve(job_id, timeout=CREATE_SECONDS))

    def list_jobs(self, **hints: Any) -> Iterator[Job]:
        with self.translated():
            yield from map(self._job, self.client.batches.list(limit=100))

    def stop(self, job_id: str) -> None:
        with self.translated():
            self.client.batches.cancel(job_id, timeout=CREATE_SECONDS)

    def results(self, job: Job) -> Iterator[Result]:
        for file_id in _result_files(job):
            yield from self.result_lines(file_id, partial(self._download, file_id), openai_lines.parse_line)

    def clean_up(self, submission: Submission, staged: str, job_id: str | None) -> None:
        try_all(partial(self._delete, staged), partial(self._delete_results, job_id))

    def read_prepared(self, line: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        if not str(line.get("url", self._bodies.path)).endswith(self._bodies.path):
            raise InputError(f"the url must end in {self._bodies.path}, as task={self.generation.task!r} says.")
        return super().read_prepared(line)

    def failure_cause(self, job: Job) -> LLMError | None:
        if "not supported by the Batch API" in (job.message or ""):
            return NoBatch(f"Or else its name is wrong, for OpenAI says the same of both: {job.message}")
        return super().failure_cause(job)

    def _delete_results(self, job_id: str | None) -> None:
        with unless_gone():
            files = _result_files(self.get(job_id)) if job_id else []
            try_all(*(partial(self._delete, file_id) for file_id in files))

    def _delete(self, file_id: str) -> None:
        with unless_gone(), self.translated():
            # Azure may answer with no body.
            if getattr(self.client.files.delete(file_id), "deleted", None) is False:
                raise ServerError(f"The file {file_id} was not deleted.")

    def _download(self, file_id: str, copy: IO[bytes]) -> None:
        with self.client.files.with_streaming_response.content(file_id) as response:
            copy.writelines(response.iter_bytes())

    def _job(self, batch: Any) -> Job:
        native = batch.to_dict(mode="json", warnings=False)
        counts, errors = native.get("request_counts") or {}, (native.get("errors") or {}).get("data") or []
        ends = (native.get(f"{end}_at") for end in ("completed", "failed", "expired", "cancelled"))
        return Job(
            id=batch.id,
            service=self.target.service,
            status=BatchStatus(batch.status) if batch.status in _STATUSES else BatchStatus.UNKNOWN,
            native_status=batch.status,
            name=(native.get("metadata") or {}).get(_NAME),
            model=native.get("model"),
            message="; ".join(f"{error.get('code')}: {error.get('message')}" for error in errors[:3]) or None,
            created_at=_time(native.get("created_at")),
            ended_at=_time(next(filter(None, ends), None)),
            total=counts.get("total"),
            succeeded=counts.get("completed"),
            failed=counts.get("failed"),
            native=native,
        )


class AzureOptions(VendorOptions):
    api_version: str | None = None
    live_deployment: str | None = None  # a batch deployment takes no on-demand calls
    base_model: str | None = None  # for the price, where the deployment is not named after its model


class _AzureV1Client(openai.AzureOpenAI):
    """Azure's ways to sign a call, for the API that takes no version."""

    @property
    def default_query(self) -> dict[str, object]:
        return {name: value for name, value in super().default_query.items() if name != "api-version"}


class Azure(OpenAI):
    # Microsoft gives both 50,000 and 100,000 requests, so OpenAI's limits are kept.
    Options = AzureOptions
    console = "https://ai.azure.com/"

    @cached_property
    def url(self) -> str:
        stated = self._client_arguments.get("base_url")
        if url := self.configured_url(stated, os.environ.get("AZURE_OPENAI_ENDPOINT"), ""):
            return url.removesuffix("/v1").removesuffix("/openai")
        raise InputError("azure needs a connection whose host is the resource's URL.")

    @cached_property
    def _dated_version(self) -> str | None:
        stated = self.options.api_version or self.connection.extra.get("api_version")
        return None if stated in ("", "v1", "preview", "latest") else stated

    def _open(self, arguments: dict[str, Any]) -> openai.OpenAI:
        arguments.pop("base_url", None)
        if self._dated_version:
            return openai.AzureOpenAI(azure_endpoint=self.url, api_version=self._dated_version, **arguments)
        return _AzureV1Client(base_url=f"{self.url}/openai/v1", api_version="v1", **arguments)

    @property
    def _live_url(self) -> str:
        # The client would put a deployment before a relative path.
        return self._bodies.path if self._dated_version else f"{self.url}/openai/v1{self._bodies.path}"

    @property
    def _line_url(self) -> str:
        return self._bodies.path if self._dated_version else super()._line_url

    @property
    def _job_endpoint(self) -> Any:
        return self._bodies.path  # Microsoft's guide has no /v1 here, on either API

    @property
    def _live_model(self) -> str:
        return self.options.live_deployment or self._client_arguments.get("azure_deployment") or self.target.model

    def list_price(self) -> Price | None:
        return list_price("azure", self.options.base_model or self.target.model)

    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        try:
            return super().create(submission, staged, lines)
        except Rejected as error:
            cause = cause_in(str(error))
            if isinstance(cause, Busy | TooLarge):  # some regions refuse at once what others fail in validation
                raise cause from None
            with self.translated():
                if self.client.files.retrieve(staged).status in ("pending", "running", "uploaded"):
                    raise Busy("Azure is still importing the input file.") from None
            if error.status == 400 and error.code != "quotaExceeded" and self.generation.task == "embedding":
                raise _no_embedding_jobs(str(error)) from None
            raise

    def failure_cause(self, job: Job) -> LLMError | None:
        cause = cause_in(job.message)
        if (
            self.generation.task == "embedding"
            and not job.succeeded
            and not isinstance(cause, TransientError | TooLarge)
        ):
            return _no_embedding_jobs(job.message or "no reason given")
        return cause


def _no_embedding_jobs(refusal: str) -> NoBatch:
    """Asking is free, so Azure is asked, in case its list is out of date."""
    return NoBatch(f"Microsoft lists no embedding model for batch, and Azure refused the job: {refusal}")


def _result_files(job: Job) -> list[str]:
    return [job.native[name] for name in ("output_file_id", "error_file_id") if job.native.get(name)]


def _time(seconds: int | None) -> datetime | None:
    return datetime.fromtimestamp(seconds, UTC) if seconds else None
