"""Just enough of OpenAI's API for millions of rows. The full stand-in would take longer than the task."""

from __future__ import annotations

import base64
import json
import logging
import random
import re
import threading
from array import array
from collections import Counter
from collections.abc import Callable, Iterator
from functools import cache
from itertools import count
from types import SimpleNamespace
from typing import Any, Self

from werkzeug import Request, Response
from werkzeug.serving import make_server

_BODY = (
    b'{"id": "chatcmpl-0", "object": "chat.completion", "model": "gpt-4o-mini", "choices": [{"index": 0, '
    b'"message": {"role": "assistant", "content": %b}, "finish_reason": "stop"}], '
    b'"usage": {"prompt_tokens": 260, "completion_tokens": 12, "total_tokens": 272}}'
)
_LINE = b'{"custom_id": "%b", "response": {"status_code": 200, "body": %b}, "error": null}\n'
_VECTORS = b'{"object": "list", "data": [%b], "model": "%b", "usage": {"prompt_tokens": %d, "total_tokens": %d}}'
_VECTOR = b'{"object": "embedding", "index": %d, "embedding": %b}'
_DIMENSIONS = 1_536
_REQUEST = re.compile(rb'"custom_id":"(\w+)"(?:,"method":"POST","url":"/v1/embeddings","body":(.*)})?')


@cache
def _numbers() -> bytes:
    chance = random.Random(0)
    return array("f", (chance.gauss(0, 0.025) for _ in range(2_000_000))).tobytes()


def _vector(encoding: str | None) -> bytes:
    start = 4 * random.randrange(len(_numbers()) // 4 - _DIMENSIONS)
    vector = _numbers()[start : start + 4 * _DIMENSIONS]
    if encoding == "base64":
        return b'"%b"' % base64.b64encode(vector)
    return b"[%b]" % b",".join(b"%.8g" % number for number in array("f", vector))


def _vectors(body: dict[str, Any]) -> bytes:
    texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
    items = b",".join(_VECTOR % (place, _vector(body.get("encoding_format"))) for place in range(len(texts)))
    tokens = sum(map(len, texts)) // 4
    return _VECTORS % (items, body["model"].encode(), tokens, tokens)


class BareOpenAI:
    """Checks nothing, and ends each job at once with its answers shuffled."""

    model = "openai:gpt-4o-mini"
    options: dict[str, Any] = {}

    def __init__(self, respond: Callable[[None], str], **ignored: object) -> None:
        logging.getLogger("werkzeug").setLevel(logging.ERROR)
        self._respond = respond
        self._files: dict[str, list[tuple[bytes, bytes]]] = {}
        self._jobs: dict[str, dict[str, Any]] = {}
        self._numbers = count()
        self._server = make_server("127.0.0.1", 0, Request.application(self._serve))
        self.connection = {"host": f"http://127.0.0.1:{self._server.port}/v1", "password": "key"}
        self.bill = SimpleNamespace(total=0)
        self.operations: Counter[str] = Counter()

    def __enter__(self) -> Self:
        threading.Thread(target=self._server.serve_forever, daemon=True).start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._server.shutdown()

    def _body(self, embedding: bytes = b"") -> bytes:
        return _vectors(json.loads(embedding)) if embedding else _BODY % json.dumps(self._respond(None)).encode()

    def _results(self, lines: list[tuple[bytes, bytes]]) -> Iterator[bytes]:
        for start in range(0, len(lines), 100):
            yield b"".join(_LINE % (id_, self._body(embedding)) for id_, embedding in lines[start : start + 100])

    def _serve(self, request: Request) -> Response:
        new_id = str(next(self._numbers))
        reply: dict[str, Any] = {"id": new_id}
        match request.method, *request.path.split("/")[2:]:
            case "POST", "files":
                self._files[new_id] = _REQUEST.findall(request.get_data())
            case "POST", "batches":
                file = request.get_json()["input_file_id"]
                self.bill.total += len(self._files[file])
                reply = self._jobs[new_id] = {"id": new_id, "status": "completed", "output_file_id": file}
            case "GET", "batches", job:
                reply = self._jobs[job]
            case "GET", "files", file, "content":
                random.shuffle(self._files[file])
                return Response(self._results(self._files[file]))
            case "POST", "chat", "completions":
                self.bill.total += 1
                return Response(self._body(), mimetype="application/json")
            case "POST", "embeddings":
                return Response(self._body(request.get_data()), mimetype="application/json")
            case "DELETE", "files", file:
                self._files.pop(file, None)
        return Response(json.dumps(reply), mimetype="application/json")
