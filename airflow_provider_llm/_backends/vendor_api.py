"""What the vendors' batch APIs have in common, and what Google's two share beyond that."""

from __future__ import annotations

import re
import tempfile
from abc import abstractmethod
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from types import ModuleType
from typing import IO, Any, ClassVar
from urllib.parse import quote

from pydantic import AfterValidator, Field

from airflow_provider_llm._backends.http import (
    Rejected,
    base_url,
    cause_in,
    client_settings,
    endpoint_name,
    httpx_packages,
    row_level,
    status_error,
    tier_refusals,
    transport_error,
)
from airflow_provider_llm._core.contract.backend import Access, BatchBackend, Connection, HttpFacts, Limits, Submission
from airflow_provider_llm._core.contract.errors import AccessError, InputError, LLMError
from airflow_provider_llm._core.contract.jobs import Job
from airflow_provider_llm._core.contract.prices import Price, list_price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Strict, Target, checked
from airflow_provider_llm._formats import gemini, schemas
from airflow_provider_llm._formats.replies import ACCOUNT_DISABLED, read_results

CREATE_SECONDS = 30.0  # well inside settle_seconds
_FLEX_SECONDS = 900.0  # a flex call may queue for a quarter of an hour


class VendorOptions(Strict):
    limits: dict[str, Any] = {}
    keep_files: bool = False
    timeout: float = Field(default=600.0, gt=0)


class VendorApi(BatchBackend):
    """A service with a key or token, and no idempotent create."""

    Options: ClassVar[type[VendorOptions]] = VendorOptions
    default_limits: ClassVar[dict[str, int]]
    price_provider: ClassVar[str]
    console: ClassVar[str]
    line_keys: ClassVar[tuple[str, str]]  # where a line of a job's input has its id and its body

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        defaults = {"timeout": _FLEX_SECONDS} if generation.flex else {}
        self.options: Any = checked(self.Options, defaults | target.options, "options")
        self.limits = checked(Limits, self.default_limits | self.options.limits, "options.limits")
        self.keep_files = self.options.keep_files

    @cached_property
    def connection(self) -> Connection:
        return self.access.connection(self.target.conn_id)

    @property
    @abstractmethod
    def url(self) -> str: ...

    @property
    @abstractmethod
    def client(self) -> Any:
        """The SDK's client, with its retries off."""

    @abstractmethod
    def translated(self, *, on_demand: bool = False) -> AbstractContextManager[None]:
        """Turns the SDK's exceptions into ours."""

    @abstractmethod
    def ask(self, requests: Sequence[Request]) -> list[Result]: ...

    def identity(self) -> dict[str, Any]:
        if not self.target.model:
            raise InputError(f"model must name a model after {self.target.service}:.")
        self.connect()  # a missing key shows now, before the table is read
        return {"endpoint": endpoint_name(self.url), "model": self.target.model}

    def list_price(self) -> Price | None:
        return list_price(self.price_provider, self.target.model)

    def connect(self) -> None:
        assert self.client

    def send(self, requests: Sequence[Request]) -> list[Result]:
        with row_level(), tier_refusals(self.generation.flex), self.translated(on_demand=True):
            results = self.ask(requests)
        if results and results[0].error_code == ACCOUNT_DISABLED:
            raise AccessError(results[0].error)
        return results

    @cached_property
    def call_seconds(self) -> float:
        stated = getattr(self.client, "timeout", None)  # a connection's arguments for the SDK override the option
        return stated if isinstance(stated, int | float) else self.options.timeout

    def read_prepared(self, line: Mapping[str, Any]) -> tuple[str | None, dict[str, Any]]:
        id_key, body_key = self.line_keys
        if not isinstance(line.get(body_key), dict) or not line[body_key]:
            raise InputError(f"each line needs an object under {body_key!r}.")
        return line.get(id_key), line[body_key]

    def console_url(self, job_id: str) -> str:
        return self.console.format(job_id=quote(job_id, safe=""))

    def failure_cause(self, job: Job) -> LLMError | None:
        return cause_in(job.message)

    def client_settings(self) -> dict[str, Any]:
        """For the SDK's HTTP client."""

        def remember(response: Any) -> None:
            self.last_reply = HttpFacts(response.status_code, response.headers, response.cookies.jar)

        settings = client_settings(self.url)
        settings["event_hooks"]["response"] = [remember]
        return settings

    def configured_url(self, from_extra: object, from_environment: str | None, default: str) -> str:
        return str(from_extra or base_url(self.connection) or from_environment or default).rstrip("/")

    def result_lines(
        self, name: str, download: Callable[[IO[bytes]], object], parse_line: Callable[[bytes], Result]
    ) -> Iterator[Result]:
        """Downloads first: a stream that breaks must not pass for a file with lines missing."""
        with tempfile.TemporaryFile(buffering=1 << 20) as copy:
            with unless_gone(), self.translated():
                download(copy)
            copy.seek(0)
            yield from read_results(copy, name, parse_line)


class GoogleApi(VendorApi):
    flex_tasks = ("chat",)
    price_provider = "google"
    line_keys = ("key", "request")

    @property
    @abstractmethod
    def _job_settings(self) -> dict[str, Any]: ...

    def find(self, submission: Submission) -> str | None:
        # Unfiltered: a filter that matched nothing by mistake would buy the job again.
        ours = (job for job in self.list_jobs() if (job.name or "").endswith(submission.token))
        return next((job.id for job in ours if job.id not in submission.other_jobs), None)

    def _job_name(self, submission: Submission) -> str:
        return f"{submission.label[:100]}-{submission.token}"

    def _listed(self, field: str, get_page: Callable[[dict[str, Any]], dict[str, Any]]) -> Iterator[dict[str, Any]]:
        query: dict[str, Any] = {"pageSize": 100}
        while True:
            page = get_page(query)
            yield from page.get(field, [])
            if not (token := page.get("nextPageToken")):
                return
            query["pageToken"] = token

    @cached_property
    def _instruction(self) -> str | None:
        return schemas.instruction(self.generation.output_schema) if self.generation.output_schema else None

    def _job_body(self, request: Request) -> dict[str, Any]:
        """Instructed, so that the model knows the shape, whatever a job does with the schema's field."""
        return self._body(schemas.instructed(request, self._instruction), self._job_settings)

    def _body(self, request: Request, settings: dict[str, Any]) -> dict[str, Any]:
        if isinstance(request.content, dict):
            return self.generation.request_params | request.content
        return settings | gemini.prompt(request)


@contextmanager
def unless_gone() -> Iterator[None]:
    try:
        yield
    except Rejected as error:
        if error.status not in (404, 410):
            raise


@contextmanager
def sdk_errors(sdk: ModuleType, secret: str | None, on_demand: bool) -> Iterator[None]:
    """For the OpenAI and Anthropic SDKs, whose exceptions are alike."""
    try:
        yield
    except sdk.APIStatusError as error:
        raise status_error(error.status_code, error.body, error.response.headers, secret, on_demand=on_demand) from None
    except sdk.APIConnectionError as error:
        raise transport_error(error.__cause__ or error) from None
    except tuple(http.RequestError for http in httpx_packages()) as error:  # in the middle of a download
        raise transport_error(error) from None


def staging_folder(scheme: str, *, bucket: str, refused: str) -> AfterValidator:
    """Validates a `staging_uri`, and puts a dash for each character of its folders that the service would refuse."""

    def make_acceptable(uri: str) -> str:
        if not (parts := re.fullmatch(rf"{scheme}://(?:[^/@]*@)?({bucket})(?:/(.*))?", uri, re.DOTALL)):
            raise ValueError(f"must read {scheme}://bucket/prefix")
        folders = [re.sub(refused, "-", name) for name in (parts[2] or "").split("/") if name]
        return "/".join([f"{scheme}://{parts[1]}", *folders])

    return AfterValidator(make_acceptable)
