"""A server whose replies are scripted byte by byte, and back ends that call it."""

import json
import re
import socket
import threading
from contextlib import suppress

import boto3

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.bentoml.methods import TEXT, Method
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target

HTTP_SERVICES = ["openai", "azure", "anthropic", "gemini", "bedrock", "openai-compatible", "huggingface", "bentoml"]


def reply(status, body, *headers):
    body = body if isinstance(body, bytes) else json.dumps(body).encode()
    lines = [f"HTTP/1.1 {status} Status", "content-type: application/json", f"content-length: {len(body)}", *headers]
    return "\r\n".join(lines).encode() + b"\r\n\r\n" + body


class RawServer:
    """Answers each call with the next script: an iterable of the pieces to write."""

    def __init__(self, *scripts, tls=None):
        self._scripts, self._tls = iter(scripts), tls
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"http{'s' if tls else ''}://127.0.0.1:{self._listener.getsockname()[1]}"
        self.connections = 0
        self.hung_up = threading.Event()

    def __enter__(self):
        threading.Thread(target=self._serve, daemon=True).start()
        return self

    def __exit__(self, *error):
        self._listener.shutdown(socket.SHUT_RDWR)
        self._listener.close()

    def _serve(self):
        with suppress(OSError):
            while True:
                client, _ = self._listener.accept()
                self.connections += 1
                with self._tls.wrap_socket(client, server_side=True) if self._tls else client as peer:
                    with suppress(OSError):
                        self._converse(peer)
                    self.hung_up.set()

    def _converse(self, peer):
        with peer.makefile("rb") as calls:
            while head := b"".join(iter(lambda: calls.readline().strip(), b"")):
                calls.read(int(re.search(rb"(?i)content-length: (\d+)", head)[1]))
                for piece in next(self._scripts):
                    peer.sendall(piece)


class AccessTo:
    def __init__(self, url, verify=True):
        self._url, self._verify = url, verify

    def connection(self, conn_id):
        return Connection(host=self._url, password="dummy-key", extra={"verify": self._verify})

    def aws_client(self, conn_id, service, *, region, verify, config):
        return boto3.client(service, endpoint_url=self._url, verify=self._verify, config=config)


def connected(service, access, model="amazon.nova-lite-v1:0", **options):
    backend = open_backend(access, Target(service=service, model=model, conn_id="c", options=options), Generation())
    if service == "bentoml":
        backend._method = Method("answer", TEXT, "application/json", "/answer")
    backend.connect()
    return backend


def caller(*arguments, **options):
    backend = connected(*arguments, **options)
    return lambda text="hello": backend.send([Request("r1", None, text)])
