"""A quiet, threaded HTTP server that starts and stops at once."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NoReturn

import msgspec
from werkzeug import Request, Response
from werkzeug.serving import WSGIRequestHandler, make_server

from airflow_provider_llm.testing._calls import Json, ServiceError

_STOP_CHECK_SECONDS = 0.02


class _QuietHandler(WSGIRequestHandler):
    # Headers and body are separate writes; Nagle's algorithm would delay the second.
    disable_nagle_algorithm = True

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Keep the access log out of test output."""


class Server:
    def __init__(self, host: str, port: int, handle: Callable[[Request], Response]) -> None:
        # Bound here because werkzeug exits the process when a port is taken.
        with socket.create_server((host, port), backlog=1024) as listener:
            port = listener.getsockname()[1]
            self._http = make_server(
                host,
                port,
                Request.application(handle),
                threaded=True,
                request_handler=_QuietHandler,
                fd=listener.fileno(),
            )
        self.url = f"http://{'127.0.0.1' if host == '0.0.0.0' else host}:{port}"
        self._thread = threading.Thread(
            target=self._http.serve_forever, args=(_STOP_CHECK_SECONDS,), name="stand-in", daemon=True
        )
        self._thread.start()

    def stop(self) -> None:
        self._http.shutdown()
        self._thread.join()


def drop_connection(request: Request) -> NoReturn:
    with suppress(OSError):
        request.environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)
    raise ConnectionAbortedError


def json_body(request: Request) -> Json:
    try:
        return msgspec.json.decode(request.get_data(), type=Json)
    except ValueError as error:
        raise ServiceError(400, f"The request body is not a JSON object: {error}") from error


def json_response(body: Any, status: int = 200, headers: dict[str, str] | None = None) -> Response:
    return Response(msgspec.json.encode(body), status, headers, content_type="application/json")
