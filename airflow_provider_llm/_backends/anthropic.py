"""Anthropic's Message Batches, which carry no name: a lost one is known only by its request ids."""

from __future__ import annotations

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import IO, Any

import anthropic
import msgspec

from airflow_provider_llm._backends.http import Rejected, status_error
from airflow_provider_llm._backends.vendor_api import CREATE_SECONDS, VendorApi, VendorOptions, sdk_errors, unless_gone
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import AccessError, Busy, FinalError, InputError, TooLarge
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._formats import anthropic as messages
from airflow_provider_llm._formats import system_cache

_BATCHES = "/v1/messages/batches"
_CLOCK_SKEW_SECONDS = 300
_BYTES_PER_SETTLE = 25_000_000  # requests travel in the create itself, so a large one takes longer to appear


class AnthropicOptions(VendorOptions):
    betas: list[str] = []
    cache_system: bool = False


class Anthropic(VendorApi):
    Options = AnthropicOptions
    default_limits = {"max_records": 100_000, "max_bytes": 255_000_000}  # Anthropic's batch guide, December 2026
    price_provider = "anthropic"
    console = "https://platform.claude.com/workspaces/default/batches"
    line_keys = ("custom_id", "params")

    @cached_property
    def _client_arguments(self) -> dict[str, Any]:
        extra = self.connection.extra
        if extra.get("platform", "anthropic") != "anthropic" or extra.get("workload_identity"):
            raise InputError("Only connections to Anthropic's own API with an API key are supported.")
        return dict(extra.get("anthropic_client_kwargs") or {})

    @cached_property
    def url(self) -> str:
        stated = self._client_arguments.get("base_url")
        url = self.configured_url(stated, os.environ.get("ANTHROPIC_BASE_URL"), "https://api.anthropic.com")
        return url.removesuffix("/v1")

    @cached_property
    def client(self) -> anthropic.Anthropic:
        arguments = {"timeout": self.options.timeout, **self._client_arguments, "max_retries": 0, "base_url": self.url}
        key = arguments.get("api_key") or self.connection.password or os.environ.get("ANTHROPIC_API_KEY")
        if not key and not arguments.get("auth_token"):
            raise InputError("anthropic needs an API key: the connection's password.")
        # Beta flags are a header of the batch. In a request's own params they make it fail.
        if flags := ",".join(self._betas):
            arguments["default_headers"] = {**arguments.get("default_headers", {}), "anthropic-beta": flags}
        http_client = anthropic.DefaultHttpxClient(**self.client_settings())
        arguments |= {"api_key": key, "http_client": http_client}
        return anthropic.Anthropic(**arguments)

    @contextmanager
    def translated(self, *, on_demand: bool = False) -> Iterator[None]:
        with sdk_errors(anthropic, self.client.api_key, on_demand):
            try:
                yield
            except anthropic.APIStatusError as error:
                if not (advice := messages.account_advice(error.body)):
                    raise
                said = status_error(error.status_code, error.body, {}, self.client.api_key)
                raise AccessError(f"{said} {advice}") from None

    def encode(self, request: Request) -> bytes:
        return msgspec.json.encode({"custom_id": request.id, "params": self._body(request)})

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        reply: Any = self.client.post("/v1/messages", body=self._body(requests[0]), cast_to=object)
        return [messages.parse(reply)]

    def settle_seconds(self, submission: Submission) -> float:
        return self.limits.settle_seconds * (1 + submission.bytes / _BYTES_PER_SETTLE)

    def stage(self, submission: Submission, lines: Path) -> str:
        return "inline"

    def create(self, submission: Submission, staged: str, lines: Callable[[], Path]) -> str:
        try:
            with self.translated(), _as_one_body(lines()).open("rb") as body:
                options: Any = {"timeout": self.settle_seconds(submission) / 2 + CREATE_SECONDS / 2}
                reply: Any = self.client.post(_BATCHES, content=body, cast_to=object, options=options)
        except Rejected as error:
            raise (TooLarge(str(error)) if error.status == 413 else error) from None
        return reply["id"]

    def find(self, submission: Submission) -> str | None:
        if not submission.since:
            raise InputError("Anthropic's batches carry no name, so idempotency_key cannot find one again.")
        running, unreadable = [], []
        for job in self._candidates(submission):
            if not job.status.ended:
                running.append(job.id)
            elif (first := next((result.id for result in self.results(job) if result.id), None)) is None:
                unreadable.append(job.id)
            elif first.startswith(submission.id_prefix):
                return job.id
        if running:
            raise Busy(f"A create got no reply. It may be {', '.join(running)}, whose request ids show when it ends.")
        # One that its owner deleted since it was listed is not ours.
        if unreadable := [job.id for job in self._candidates(submission) if job.id in unreadable] if unreadable else []:
            raise FinalError(
                f"A create of {counted(submission.requests, 'request')} got no reply. "
                f"The results of {', '.join(unreadable)} "
                f"cannot be read to tell whether it made them. Check in Anthropic's console whether their request ids "
                f"start with {submission.id_prefix}. To buy the requests again, delete this run's folder in work_dir."
            )
        return None

    def duplicate_of(self, submission: Submission) -> None:
        """A running batch cannot be told from a stranger's, and one that has ended is past cancelling."""

    def get(self, job_id: str) -> Job:
        with self.translated():
            return _job(self.client.messages.batches.retrieve(job_id, timeout=CREATE_SECONDS))

    def list_jobs(self, **hints: Any) -> Iterator[Job]:
        with self.translated():
            yield from map(_job, self.client.messages.batches.list(limit=1_000))

    def stop(self, job_id: str) -> None:
        with self.translated():
            self.client.messages.batches.cancel(job_id, timeout=CREATE_SECONDS)

    def results(self, job: Job) -> Iterator[Result]:
        return self.result_lines(f"the results of {job.id}", partial(self._download, job.id), messages.parse_line)

    def clean_up(self, submission: Submission, staged: str, job_id: str | None) -> None:
        if job_id:
            with unless_gone(), self.translated():
                self.client.messages.batches.delete(job_id)

    @cached_property
    def _betas(self) -> list[str]:
        stated: Any = self.generation.request_params.get("betas") or []
        return [*self.options.betas, *stated]

    @property
    def _is_claude(self) -> bool:
        """Other makers serve this API too, with rules of their own."""
        return "claude" in self.target.model

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings = messages.settings(self.generation)
        settings.pop("betas", None)
        schema = self.generation.output_schema
        return messages.with_schema(settings, schema, claude=self._is_claude) if schema else settings

    def _body(self, request: Request) -> dict[str, Any]:
        own = request.content if isinstance(request.content, dict) else messages.prompt(request)
        body = self._settings | own | {"model": self.target.model}
        if self._is_claude:
            messages.check_settings(self.target.model, request, body, self._betas)
        # A batch may take longer between two requests than the five minutes of the cheaper cache.
        return system_cache.in_messages(body, hour=True) if self.options.cache_system else body

    def _candidates(self, submission: Submission) -> Iterator[Job]:
        latest = submission.since + self.settle_seconds(submission) + _CLOCK_SKEW_SECONDS
        for job in self.list_jobs():
            created = job.created_at.timestamp() if job.created_at else submission.since
            if created < submission.since - _CLOCK_SKEW_SECONDS:
                return
            if created <= latest and job.total == submission.requests and job.id not in submission.other_jobs:
                yield job

    def _download(self, job_id: str, copy: IO[bytes]) -> None:
        # The SDK's own reader stops at the first damaged line.
        with closing(self.client.messages.batches.results(job_id).http_response) as response:
            copy.writelines(response.iter_bytes())


def _as_one_body(lines: Path) -> Path:
    """Joins the lines into the create's body on disk, so that 256 MB are never held as objects."""
    body = lines.with_suffix(".json")
    with lines.open("rb") as source, body.open("wb") as sink:
        sink.write(b'{"requests":[')
        while block := source.read(1 << 20):
            sink.write(block.replace(b"\n", b","))
        sink.seek(-1, os.SEEK_CUR)
        sink.write(b"]}")
    return body


def _job(batch: Any) -> Job:
    counts = batch.request_counts
    status = {"in_progress": BatchStatus.IN_PROGRESS, "canceling": BatchStatus.CANCELLING}.get(batch.processing_status)
    if batch.processing_status == "ended":
        status = BatchStatus.COMPLETED
        if counts.canceled:
            status = BatchStatus.CANCELLED
        elif counts.expired:
            status = BatchStatus.PARTIALLY_COMPLETED if counts.succeeded else BatchStatus.EXPIRED
    failed = counts.errored + counts.canceled + counts.expired
    return Job(
        id=batch.id,
        service="anthropic",
        status=status or BatchStatus.UNKNOWN,
        native_status=batch.processing_status,
        created_at=batch.created_at,
        ended_at=batch.ended_at,
        total=counts.processing + counts.succeeded + failed,
        succeeded=counts.succeeded,
        failed=failed,
        native=batch.to_dict(mode="json", warnings=False),
    )
