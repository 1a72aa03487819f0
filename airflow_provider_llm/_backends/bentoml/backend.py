"""A BentoML service, over HTTP or gRPC."""

from __future__ import annotations

import logging
import math
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

import msgspec
from pydantic import Field

from airflow_provider_llm._backends.bentoml.methods import JSON, TEXT, Body, Method, body_for, choose, read_openapi
from airflow_provider_llm._backends.endpoint import Endpoint, EndpointOptions
from airflow_provider_llm._backends.http import Rejected, row_level
from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.errors import (
    AccessError,
    Busy,
    InputError,
    LLMError,
    RowError,
    ServerError,
    TransientError,
    Unreachable,
    needs_extra,
)
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Count, Generation, Target
from airflow_provider_llm._core.run.clock import backoff
from airflow_provider_llm._formats.replies import MALFORMED, json_text

if TYPE_CHECKING:
    from airflow_provider_llm._backends.bentoml.grpc import GrpcService

log = logging.getLogger(__name__)

_PROBE_SECONDS = 20.0
_MAX_UNREACHABLE = 3

Send = Callable[[Sequence[Request]], list[Result]]


class BentoMLOptions(EndpointOptions):
    protocol: Literal["http", "grpc"] = "http"
    ready_timeout: float = Field(default=600.0, ge=0)
    rows_per_call: Count = 16  # of a batchable method


class BentoML(Endpoint):
    Options = BentoMLOptions

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self._method: Method | None = None
        self._learning = threading.Lock()
        self._quarantine = Quarantine()

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"model": self._method_once_ready().name}

    def encode(self, request: Request) -> bytes:
        return body_for(self._method_once_ready(), [request], self.generation.request_params).content

    @property
    def call_seconds(self) -> float:
        """Each call is bounded here instead, so that a wait in quarantine is not timed and a slow call leaves it."""
        return math.inf

    def connect(self) -> None:
        # No call is made here. The engine reconnects during an outage, and only `send` may report one.
        super().connect()
        assert self.options.protocol == "http" or self._grpc

    def ask(self, requests: Sequence[Request]) -> list[Result]:
        if self._learn_method().batchable:
            return self._quarantine.send(self._answers, requests)
        if len(requests) > 1:
            raise RowError("The method is no longer batchable.")  # so the engine splits the call
        return self._answers(requests)

    def _answers(self, requests: Sequence[Request]) -> list[Result]:
        method = self._learn_method()
        with row_level():
            try:
                reply = self._call(method, body_for(method, requests, self.generation.request_params))
            except Rejected as error:
                # A method may raise NotFound about a row. It is the task's fault only if the method has gone.
                if error.status == 404 and method in self._methods():
                    raise RowError(str(error), error.code) from None
                raise
            values = msgspec.convert(reply, list) if method.batchable else [reply]
        return [
            Result(status="ok", text=value if isinstance(value, str) else json_text(value), body=value)
            for value in values
        ]

    def _call(self, method: Method, body: Body) -> Any:
        if self.options.protocol == "grpc":
            value, self.last_reply = self._grpc.call(method, body, self.options.timeout)
            return value
        headers = {"content-type": body.media_type}
        reply = self.request(
            "POST", self.url + method.route, content=body.content, headers=headers, timeout=self.options.timeout
        )
        media_type = reply.headers.get("content-type", method.gives).partition(";")[0]
        if media_type == JSON:
            return msgspec.json.decode(reply.content)
        if media_type not in (method.gives, TEXT):
            raise TransientError(f"The reply is {media_type}, not {method.gives}.")  # such as a gateway's login page
        return reply.text

    def _method_once_ready(self) -> Method:
        deadline = time.monotonic() + self.options.ready_timeout
        unreachable = waits = 0
        while True:
            try:
                return self._learn_method()
            except Unreachable as error:
                unreachable += 1
                if unreachable == _MAX_UNREACHABLE:
                    raise LLMError(f"The endpoint cannot be reached: {error}") from None
                time.sleep(backoff(0.25, unreachable, longest=1.0))
            except Busy as error:
                unreachable, left = 0, deadline - time.monotonic()
                if left <= 0:
                    limit = f"{self.options.ready_timeout:g} s (options.ready_timeout)"
                    raise LLMError(f"The service is not ready after {limit}. {error}") from None
                if waits % 12 == 0:
                    log.info(f"Waiting for the service to be ready. {error}")
                time.sleep(min(left, error.retry_after or backoff(0.1, waits, longest=5.0)))
                waits += 1

    def _learn_method(self) -> Method:
        with self._learning:
            if self._method is None:
                method = choose(self._methods(), self.target.model)
                if self.options.protocol == "grpc" and method.takes not in (TEXT, JSON):
                    raise InputError(f"The method {method.name} takes {method.takes}. gRPC carries Text and JSON.")
                self.rows_per_call = self.options.rows_per_call if method.batchable else 1
                self._method = method
            return self._method

    def _methods(self) -> list[Method]:
        """Raises Busy while the service is starting. No row is sent, so none can be at fault."""
        try:
            self._check_ready()
            return self._grpc.methods(_PROBE_SECONDS) if self.options.protocol == "grpc" else self._http_methods()
        except (Busy, Unreachable, InputError):
            raise
        except TransientError as error:
            raise Busy(str(error)) from None
        except (Rejected, *MALFORMED) as error:
            reason = error if isinstance(error, Rejected) else "The reply is not an OpenAPI document."
            raise AccessError(f"The endpoint lists no BentoML methods. Is its URL the service's? {reason}") from None

    def _check_ready(self) -> None:
        try:
            if self.options.protocol == "grpc":
                self._grpc.check_ready(_PROBE_SECONDS)
            else:
                self._get("/readyz")
        except Rejected as error:
            if error.status != 404:  # a gateway may keep health checks to itself
                raise

    def _http_methods(self) -> list[Method]:
        document = msgspec.json.decode(self._get("/docs.json"))
        methods, url = list(read_openapi(document, ())), self.url
        # OpenAPI shows a batchable method as any other that takes a list. The document that tells them apart lies
        # above the service's path_prefix, and below a gateway's.
        for _ in range(url.count("/") - 1):
            with suppress(AccessError, *MALFORMED):
                reply = self.request("GET", f"{url}/schema.json", timeout=_PROBE_SECONDS)
                routes = {route["name"]: route.get("batchable") for route in reply.json()["routes"]}
                if all(method.name in routes for method in methods):  # or it is another service's
                    return list(read_openapi(document, {name for name in routes if routes[name]}))
            url = url.rpartition("/")[0]
        return methods  # services with descriptors have no such document

    def _get(self, route: str) -> bytes:
        return self.request("GET", self.url + route, timeout=_PROBE_SECONDS).content

    @cached_property
    def _grpc(self) -> GrpcService:
        with needs_extra("bentoml"):
            from airflow_provider_llm._backends.bentoml.grpc import GrpcService
        return GrpcService(self.url, self.connection, self._client_arguments["headers"])


class Quarantine:
    """The server merges calls that arrive together, and fails them all if the method raises.

    So rows from a failed call are tried again while no other call is in flight, and only then blamed.
    """

    def __init__(self) -> None:
        self._changed = threading.Condition()
        self._suspects: set[str] = set()
        self._in_flight = self._started = self._wanting_quiet = 0

    def send(self, send: Send, requests: Sequence[Request]) -> list[Result]:
        ids = {request.id for request in requests}
        with self._changed:
            alone = not self._suspects.isdisjoint(ids)
            self._suspects -= ids
        with self._turn(alone) as had_company:
            try:
                return send(requests)
            except (RowError, ServerError):
                if len(requests) > 1:  # the engine halves the call and sends both halves
                    with self._changed:
                        self._suspects |= ids
                if len(requests) > 1 or not had_company():
                    raise
        with self._turn(alone=True):
            return send(requests)

    @contextmanager
    def _turn(self, alone: bool) -> Iterator[Callable[[], bool]]:
        with self._changed:
            self._wanting_quiet += alone
            self._changed.wait_for(lambda: not (self._in_flight if alone else self._wanting_quiet))
            self._in_flight += 1
            self._started += 1
            joined_others, number = self._in_flight > 1, self._started
        try:
            yield lambda: joined_others or self._started != number
        finally:
            with self._changed:
                self._in_flight -= 1
                self._wanting_quiet -= alone
                self._changed.notify_all()
