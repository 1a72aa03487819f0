"""BentoML over gRPC.

They are declared here because BentoML's generated classes come only with the whole of BentoML.
"""

from __future__ import annotations

import base64
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import grpc
from google.protobuf import (
    descriptor_pb2,
    descriptor_pool,
    json_format,
    message_factory,
    struct_pb2,
    text_format,
    wrappers_pb2,
)
from google.protobuf.message import DecodeError

from airflow_provider_llm._backends.bentoml.methods import JSON, TEXT, Body, Method
from airflow_provider_llm._backends.http import status_error
from airflow_provider_llm._core.contract.backend import Connection, HttpFacts
from airflow_provider_llm._core.contract.errors import (
    Busy,
    InputError,
    LLMError,
    ServerError,
    TransientError,
    Unreachable,
)

_SERVICE = "/bentoml.grpc.v1.BentoService"
_MEDIA_TYPES = {"bentoml.io.Text": TEXT, "bentoml.io.JSON": JSON}
_CHANNEL_OPTIONS = (
    ("grpc.enable_retries", 0),
    ("grpc.max_receive_message_length", -1),
    # Or a new channel inherits an old one's growing wait, and misses a server that has come back.
    ("grpc.use_local_subchannel_pool", 1),
)
_HTTP_STATUSES = {
    **dict.fromkeys(("INVALID_ARGUMENT", "FAILED_PRECONDITION", "OUT_OF_RANGE"), 400),
    "UNAUTHENTICATED": 401,
    "PERMISSION_DENIED": 403,
    "NOT_FOUND": 404,
    "UNIMPLEMENTED": 404,
    "RESOURCE_EXHAUSTED": 429,
    "UNAVAILABLE": 503,
}
# UNAVAILABLE covers a call that never left, one that was cut off, and one that the server declined.
_NEVER_SENT = re.compile(r"failed to connect|DNS resolution|errors? resolving|name resolution", re.IGNORECASE)
_CUT_OFF = re.compile(
    r"socket closed|reset|recvmsg|sendmsg|broken pipe|goaway|stream removed|end of tcp|cancelling all|timeout|timed out"
    r"|transport|\b50[24]\b",
    re.IGNORECASE,
)
# gRPC's own words for a broken call, under codes that a failing method also gets.
_BROKEN = re.compile(r"RST_STREAM|^stream removed|http2 header with status|deserializing response", re.IGNORECASE)

_DECLARATIONS = """
name: "bentoml_subset.proto" syntax: "proto2"
dependency: ["google/protobuf/struct.proto", "google/protobuf/wrappers.proto"]
message_type { name: "Request"
  field { name: "api_name" number: 1 type: TYPE_STRING }
  field { name: "serialized_bytes" number: 2 type: TYPE_BYTES }
  field { name: "text" number: 8 type_name: ".google.protobuf.StringValue" } }
message_type { name: "Response"
  field { name: "serialized_bytes" number: 2 type: TYPE_BYTES }
  field { name: "text" number: 7 type_name: ".google.protobuf.StringValue" }
  field { name: "json" number: 8 type_name: ".google.protobuf.Value" } }
message_type { name: "Descriptor"
  field { name: "descriptor_id" number: 1 type: TYPE_STRING } }
message_type { name: "Api"
  field { name: "name" number: 1 type: TYPE_STRING }
  field { name: "input" number: 2 type_name: ".Descriptor" }
  field { name: "output" number: 3 type_name: ".Descriptor" } }
message_type { name: "ServiceMetadata"
  field { name: "apis" number: 2 type_name: ".Api" label: LABEL_REPEATED } }
message_type { name: "Health"
  field { name: "status" number: 1 type: TYPE_INT32 } }
"""

# A pool of our own, so that nothing collides where BentoML is installed too.
_POOL = descriptor_pool.DescriptorPool()
_POOL.AddSerializedFile(struct_pb2.DESCRIPTOR.serialized_pb)
_POOL.AddSerializedFile(wrappers_pb2.DESCRIPTOR.serialized_pb)
_POOL.Add(text_format.Parse(_DECLARATIONS, descriptor_pb2.FileDescriptorProto()))


class GrpcService:
    def __init__(self, url: str, connection: Connection, headers: Mapping[str, str]) -> None:
        self._channel = _channel(url, connection)
        self._secret = connection.password
        metadata = {name.lower(): value for name, value in headers.items()}
        if connection.login:
            pair = f"{connection.login}:{connection.password or ''}"
            metadata["authorization"] = f"Basic {base64.b64encode(pair.encode()).decode()}"
        self._metadata = tuple(metadata.items())

    def check_ready(self, timeout: float) -> None:
        try:
            health, _ = self._call("/grpc.health.v1.Health/Check", b"", Health, timeout)
        except ServerError as error:  # a server that is only starting says so in its reply
            raise LLMError(f"The service's health check is broken; see its log. {error}") from None
        if health.status != SERVING:
            raise Busy("The health check says that it is not serving.")

    def methods(self, timeout: float) -> list[Method]:
        service, _ = self._call(f"{_SERVICE}/ServiceMetadata", b"", ServiceMetadata, timeout)
        return [Method(api.name, _media_type(api.input), _media_type(api.output)) for api in service.apis]

    def call(self, method: Method, body: Body, timeout: float) -> tuple[Any, HttpFacts]:
        content = {"text": {"value": body.content}} if method.takes == TEXT else {"serialized_bytes": body.content}
        request = Request(api_name=method.name, **content).SerializeToString()
        response, call = self._call(f"{_SERVICE}/Call", request, Response, timeout)
        metadata = [*(call.initial_metadata() or ()), *(call.trailing_metadata() or ())]
        facts = HttpFacts(200, {name: value for name, value in metadata if isinstance(value, str)}, ())
        if response.HasField("json"):
            return json_format.MessageToDict(response.json), facts
        return response.text.value or response.serialized_bytes.decode(), facts

    def _call(self, path: str, request: bytes, reply_type: Any, timeout: float) -> tuple[Any, Any]:
        try:
            reply, call = self._channel.unary_unary(path).with_call(request, timeout=timeout, metadata=self._metadata)
            return reply_type.FromString(reply), call
        except grpc.RpcError as error:
            raise _our_error(error.code().name, error.details() or "", self._secret) from None
        except DecodeError:
            raise TransientError("The reply cannot be read.") from None


def _channel(url: str, connection: Connection) -> grpc.Channel:
    parts = urlsplit(url)
    if parts.path or parts.scheme not in ("http", "https"):
        raise InputError("For gRPC the URL is http://host:port, or https://host:port for TLS, with no path.")
    if parts.scheme == "http":
        return grpc.insecure_channel(f"dns:///{parts.netloc}{'' if parts.port else ':80'}", _CHANNEL_OPTIONS)
    verify = connection.extra.get("verify", connection.extra.get("verify_ssl", True))
    if not verify:
        raise InputError("gRPC always checks the server's certificate. Set verify to the file of its authority.")
    authority = Path(verify).read_bytes() if isinstance(verify, str) else None
    return grpc.secure_channel(f"dns:///{parts.netloc}", grpc.ssl_channel_credentials(authority), _CHANNEL_OPTIONS)


def _media_type(descriptor: Any) -> str:
    return _MEDIA_TYPES.get(descriptor.descriptor_id, descriptor.descriptor_id)


def _our_error(code: str, details: str, secret: str | None) -> LLMError:
    if code == "UNAVAILABLE" and _NEVER_SENT.search(details):
        return Unreachable(details)
    if code in ("DEADLINE_EXCEEDED", "CANCELLED") or (code == "UNAVAILABLE" and _CUT_OFF.search(details)):
        return TransientError(f"The call ended in {code}.")
    if code == "DATA_LOSS" or (code in ("INTERNAL", "UNKNOWN") and _BROKEN.search(details)):
        return TransientError(f"The call ended in {code}.")
    too_large = code == "RESOURCE_EXHAUSTED" and "larger than max" in details
    status = 413 if too_large else _HTTP_STATUSES.get(code, 500)
    error = status_error(status, {"message": details or "no reason given"}, {}, secret, on_demand=True)
    error.args = (str(error).replace(f"HTTP {status}", f"gRPC {code}", 1),)
    return error


def _message(name: str) -> Any:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(name))


Request = _message("Request")
Response = _message("Response")
ServiceMetadata = _message("ServiceMetadata")
Health = _message("Health")
SERVING = 1
