"""What back ends for a user's own HTTP server share."""

from __future__ import annotations

import ssl
import threading
from abc import abstractmethod
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from functools import cached_property, lru_cache, partial
from typing import Any, ClassVar

import httpx
import msgspec
from pydantic import Field

from airflow_provider_llm._backends.http import (
    base_url,
    client_settings,
    detail_of,
    endpoint_name,
    row_level,
    status_error,
    transport_error,
)
from airflow_provider_llm._core.contract.backend import GRACE_SECONDS, Access, Backend, Connection, HttpFacts
from airflow_provider_llm._core.contract.errors import InputError, TransientError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Strict, Target, checked

# What Airflow's HTTP hook reads from a connection's extra. Every other key is a header.
_NOT_HEADERS = ("timeout", "verify", "verify_ssl", "cert", "proxies", "proxy", "stream", "trust_env", "allow_redirects")
_parsed = lru_cache(maxsize=16)(httpx.URL)  # parsing is a tenth of a call's CPU time


class EndpointOptions(Strict):
    base_url: str | None = None  # for a server that needs no credentials, in place of a connection
    timeout: float = Field(default=600.0, gt=0)
    # Takes the URL's place in keys, so that answers outlive a move, or end when the server's model changes.
    endpoint_name: str | None = None


class Endpoint(Backend):
    Options: ClassVar[type[EndpointOptions]] = EndpointOptions
    concurrency = 16

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target, generation, access)
        self.options: Any = checked(self.Options, target.options, "options")
        self._threads = threading.local()

    @abstractmethod
    def ask(self, requests: Sequence[Request]) -> list[Result]:
        """One call through `request`. A reply of the wrong shape may raise whatever its parser raises."""

    def default_url(self) -> str:
        raise InputError(f"{self.target.service} needs a connection whose host is the server's URL.")

    def auth(self) -> httpx.Auth | None:
        """Signs each request. With None, the connection's password is sent as a bearer token."""
        login, password = self.connection.login, self.connection.password
        return httpx.BasicAuth(login, password or "") if login else None

    @cached_property
    def connection(self) -> Connection:
        return self.access.connection(self.target.conn_id)

    @cached_property
    def url(self) -> str:
        if self.options.base_url and self.target.conn_id:
            raise InputError("Give conn_id or options.base_url, not both: credentials go only to their own host.")
        stated = Connection(conn_type="http", host=self.options.base_url) if self.options.base_url else self.connection
        return base_url(stated) or self.default_url()

    def identity(self) -> dict[str, Any]:
        url = endpoint_name(self.url)
        return {"endpoint": self.options.endpoint_name or url, "model": self.target.model}

    @property
    def call_seconds(self) -> float:
        return self.options.timeout

    def connect(self) -> None:
        assert self._client_arguments

    def send(self, requests: Sequence[Request]) -> list[Result]:
        with row_level():
            return self.ask(requests)

    def request(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        """Takes httpx's arguments. Any reply but a success is raised as one of our errors.

        A `timeout` bounds the whole call. It is for those that the engine does not time, such as probes.
        """
        # A client for each thread: one pool's bookkeeping grows with the square of its connections.
        if not hasattr(self._threads, "client"):
            self._threads.client = httpx.Client(**self._client_arguments)
        if seconds := arguments.get("timeout"):
            arguments["timeout"] = _socket_timeouts(seconds)
        with _transport_errors():
            call = partial(self._threads.client.request, method, _parsed(url), **arguments)
            response = _within(seconds, call) if seconds else call()
        cookies = response.cookies.jar if "set-cookie" in response.headers else ()  # even an empty jar is slow to make
        self.last_reply = HttpFacts(response.status_code, response.headers, cookies)
        if response.is_success:
            return response
        detail = detail_of(response)
        raise status_error(response.status_code, detail, response.headers, self.connection.password, on_demand=True)

    def post_json(self, url: str, body: Any) -> Any:
        reply = self.request(
            "POST", url, content=msgspec.json.encode(body), headers={"content-type": "application/json"}
        )
        return msgspec.json.decode(reply.content)

    @cached_property
    def _client_arguments(self) -> dict[str, Any]:
        connection, extra = self.connection, self.connection.extra
        stated = extra.items() if connection.conn_type == "http" else ()
        headers = {name: value for name, value in stated if isinstance(value, str) and name not in _NOT_HEADERS}
        auth = self.auth()
        if connection.password and not auth:
            headers["Authorization"] = f"Bearer {connection.password.strip()}"
        if not all(value.isascii() and value.isprintable() for value in headers.values()):
            raise InputError("The connection's password or a header in its extra holds a character that HTTP forbids.")
        verify = extra.get("verify", extra.get("verify_ssl", True))
        return {
            "headers": headers,
            "auth": auth,
            "verify": ssl.create_default_context(cafile=verify)
            if isinstance(verify, str)
            else httpx.create_ssl_context(verify),
            "timeout": _socket_timeouts(self.options.timeout),
            **client_settings(self.url),
        }


def _socket_timeouts(seconds: float) -> httpx.Timeout:
    return httpx.Timeout(seconds, connect=min(10.0, seconds))


def _within(seconds: float, call: Callable[[], httpx.Response]) -> httpx.Response:
    reply: Future[httpx.Response] = Future()

    def work() -> None:
        try:
            reply.set_result(call())
        except BaseException as error:
            reply.set_exception(error)

    threading.Thread(target=work, daemon=True).start()  # an executor would wait for it when the process ends
    try:
        return reply.result(seconds + GRACE_SECONDS)
    except TimeoutError:
        raise TransientError(f"The call timed out after {seconds:g} s.") from None


@contextmanager
def _transport_errors() -> Iterator[None]:
    try:
        yield
    except (httpx.UnsupportedProtocol, httpx.InvalidURL, httpx.TooManyRedirects) as error:
        raise InputError(f"The endpoint's URL cannot be used ({type(error).__name__}).") from None
    except httpx.RequestError as error:
        raise transport_error(error) from None
