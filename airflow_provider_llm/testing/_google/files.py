"""The Gemini Files API: resumable uploads, and the files that batches write."""

import re
import secrets
import threading
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import timestamp
from airflow_provider_llm.testing._calls import Json, ServiceError
from airflow_provider_llm.testing._google.bodies import fields
from airflow_provider_llm.testing._jobs import Job, Record
from airflow_provider_llm.testing._server import json_body, json_response

MAX_ID_LENGTH = 40

_TYPE_PREFIX = "type.googleapis.com/google.ai.generativelanguage.v1main."
_STATES = {
    "completed": "SUCCEEDED",
    "partial": "SUCCEEDED",
    "expired": "EXPIRED",
    "failed": "FAILED",
    "cancelled": "CANCELLED",
}
# HTTP statuses as gRPC numbers and names.
_RPC_CODES = {
    401: (16, "UNAUTHENTICATED"),
    403: (7, "PERMISSION_DENIED"),
    404: (5, "NOT_FOUND"),
    409: (6, "ALREADY_EXISTS"),
    429: (8, "RESOURCE_EXHAUSTED"),
    499: (1, "CANCELLED"),
    503: (14, "UNAVAILABLE"),
    504: (4, "DEADLINE_EXCEEDED"),
}
_ENDING_ERRORS = {
    "cancelled": (499, "The batch was cancelled."),
    "expired": (504, "The batch expired before it finished."),
    "failed": (500, "Internal error encountered."),
}


@dataclass
class File:
    id: str
    mime_type: str = "application/jsonl"
    display_name: str | None = None
    content: bytes = b""
    generated: bool = False
    created: datetime = field(default_factory=lambda: datetime.now(UTC))

    def describe(self, request: Request) -> Json:
        uri = f"{request.host_url}v1beta/files/{self.id}"
        described = {
            "name": f"files/{self.id}",
            "displayName": self.display_name,
            "mimeType": self.mime_type,
            "sizeBytes": str(len(self.content)),
            "createTime": timestamp(self.created),
            "expirationTime": None if self.generated else timestamp(self.created + timedelta(hours=48)),
            "uri": uri,
            "downloadUri": f"{uri}:download?alt=media" if self.generated else None,
            "state": "ACTIVE",
            "source": "GENERATED" if self.generated else "UPLOADED",
        }
        return {name: value for name, value in described.items() if value is not None}


@dataclass
class _Upload:
    file: File
    size: int | None
    received: bytearray = field(default_factory=bytearray)


class Files:
    def __init__(self) -> None:
        self._files: dict[str, File] = {}
        self._uploads: dict[str, _Upload] = {}
        self._lock = threading.Lock()

    def all(self) -> list[File]:
        with self._lock:
            return list(self._files.values())

    def add(self, file: File) -> None:
        with self._lock:
            if file.id in self._files:
                raise ServiceError(409, f"File {file.id} already exists.")
            self._files[file.id] = file

    def discard(self, file_id: str) -> None:
        with self._lock:
            self._files.pop(file_id, None)

    def find(self, file_id: str) -> File:
        _check_id(file_id)
        if file := self._files.get(file_id):
            return file
        raise ServiceError(403, f"You do not have permission to access the File {file_id} or it may not exist.")

    def start_upload(self, request: Request, max_bytes: float) -> Response:
        if request.headers.get("x-goog-upload-command") != "start":
            raise ServiceError(400, "The stand-in takes only resumable uploads.")
        size = request.headers.get("x-goog-upload-header-content-length", type=int)
        if size is not None and size > max_bytes:
            raise ServiceError(413, f"Media is too large. Limit: {max_bytes:.0f}")
        asked = fields(json_body(request).get("file", {})) if request.get_data() else {}
        file_id = asked.get("name", secrets.token_hex(6)).removeprefix("files/")
        _check_id(file_id)
        mime_type = request.headers.get("x-goog-upload-header-content-type", "application/octet-stream")
        upload_id = secrets.token_hex(12)
        self._uploads[upload_id] = _Upload(File(file_id, mime_type, asked.get("displayName")), size)
        url = f"{request.base_url}?upload_id={upload_id}&upload_protocol=resumable"
        return Response(headers={"x-goog-upload-url": url, "x-goog-upload-status": "active"})

    def continue_upload(self, request: Request) -> Response:
        upload_id = request.args["upload_id"]
        upload = self._uploads.get(upload_id)
        if upload is None:
            raise ServiceError(404, "No upload is in progress at this URL.")
        if request.headers.get("x-goog-upload-offset", type=int) != len(upload.received):
            raise ServiceError(400, f"The upload continues at offset {len(upload.received)}.")
        upload.received += request.get_data()
        if not is_last_chunk(request):
            return Response(headers={"x-goog-upload-status": "active"})
        del self._uploads[upload_id]
        if upload.size not in (None, len(upload.received)):
            raise ServiceError(400, f"The upload announced {upload.size} bytes and sent {len(upload.received)}.")
        upload.file.content = bytes(upload.received)
        self.add(upload.file)
        return json_response({"file": upload.file.describe(request)}, headers={"x-goog-upload-status": "final"})

    def get(self, request: Request, file_id: str) -> Response:
        return json_response(self.find(file_id).describe(request))

    def delete(self, request: Request, file_id: str) -> Response:
        self.discard(self.find(file_id).id)
        return json_response({})

    def download(self, request: Request, file_id: str) -> Response:
        file = self._files.get(file_id)
        if file is None:
            raise ServiceError(404, f"File {file_id} was not found.")
        if not file.generated:
            raise ServiceError(400, "Only GENERATED files can be downloaded.")
        return Response(file.content, content_type="application/octet-stream")


def is_last_chunk(request: Request) -> bool:
    return "finalize" in request.headers.get("x-goog-upload-command", "")


def _check_id(file_id: str) -> None:
    if len(file_id) > MAX_ID_LENGTH:
        raise ServiceError(400, f"File ID (name excluding 'files/') cannot be more than {MAX_ID_LENGTH} characters.")
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]*[a-z0-9])?", file_id):
        raise ServiceError(400, "A file ID takes lowercase letters, digits and inner dashes.")


class _GeminiInputLine(msgspec.Struct, forbid_unknown_fields=True):
    key: str
    request: Json


_decode_line = msgspec.json.Decoder(_GeminiInputLine).decode


@dataclass
class Batch:
    job: Job
    model: str
    embeds: bool
    display_name: str
    input_file: str
    output: Json | None = None
    deleted: bool = False

    def describe(self) -> Json:
        job = self.job
        kind = _TYPE_PREFIX + ("EmbedContentBatch" if self.embeds else "GenerateContentBatch")
        state = _STATES.get(job.state) or ("RUNNING" if job.phase == "working" else "PENDING")
        metadata: Json = {
            "@type": kind,
            "name": job.id,
            "model": f"models/{self.model}",
            "displayName": self.display_name,
            "inputConfig": {"fileName": self.input_file},
            "createTime": timestamp(job.created),
            "updateTime": timestamp(job.ended or job.created),
            "batchStats": self._statistics(),
            "state": f"BATCH_STATE_{state}",
        }
        operation: Json = {"name": job.id, "metadata": metadata}
        if job.ended:
            metadata["endTime"] = timestamp(job.ended)
            operation["done"] = True
        if self.output is not None:
            metadata["output"] = self.output
            operation["response"] = {"@type": f"{kind}Output", **self.output}
        if job.state in _ENDING_ERRORS:
            status, message = _ENDING_ERRORS[job.state]
            operation["error"] = rpc_status(status, job.message or message)
        return operation

    def _statistics(self) -> Json:
        job = self.job
        failed = job.records - job.succeeded if job.state == "partial" else job.errored
        counts = {
            "requestCount": job.records,
            "successfulRequestCount": job.succeeded,
            "failedRequestCount": failed,
            "pendingRequestCount": job.records - job.succeeded - failed,
        }
        # Protobuf's JSON writes 64-bit integers as strings and leaves out zeros.
        return {name: str(count) for name, count in counts.items() if count}


def read_records(content: bytes) -> list[Record]:
    records = []
    for number, text in enumerate(content.removesuffix(b"\n").split(b"\n") if content else [], 1):
        try:
            line = _decode_line(text)
        except ValueError as error:
            raise ServiceError(400, f"Line {number} of the input file is not valid: {error}") from error
        records.append(Record(line.key, line.request))
    return records


def inline_output(lines: list[bytes]) -> Json:
    responses = []
    for line in lines:
        with suppress(msgspec.DecodeError):  # a damaged line has no inline form
            response = msgspec.json.decode(line)
            response["metadata"] = {"key": response.pop("key")}
            responses.append(response)
    return {"inlinedResponses": {"inlinedResponses": responses}}


def _rpc_code(status: int) -> tuple[int, str]:
    return _RPC_CODES.get(status, (3, "INVALID_ARGUMENT") if status < 500 else (13, "INTERNAL"))


def rpc_status(status: int, message: str) -> Json:
    return {"code": _rpc_code(status)[0], "message": message}


def error_body(error: ServiceError) -> Json:
    body: Json = {"code": error.status, "message": error.message, "status": _rpc_code(error.status)[1]}
    if error.code:
        kind = "type.googleapis.com/google.rpc.ErrorInfo"
        body["details"] = [{"@type": kind, "reason": error.code, "domain": "googleapis.com"}]
    return {"error": body}
