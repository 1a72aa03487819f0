"""OpenAI's Files API, and the cursor paging that it shares with batches."""

import secrets
import threading
import time
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._calls import Json, ServiceError
from airflow_provider_llm.testing._jobs import Record
from airflow_provider_llm.testing._openai.bodies import EMBEDDINGS, allow_parameters, check_model, invalid
from airflow_provider_llm.testing._server import json_response

_REQUIRED_SETTINGS = ("input_file_id", "endpoint", "completion_window")
_METADATA_PAIRS, _METADATA_KEY, _METADATA_VALUE = 16, 64, 512
_SHORTEST_LIFE, _LONGEST_LIFE = 3600, 2_592_000
_MAX_EMBEDDING_INPUTS = 50_000
_MAX_PROBLEMS = 100

_PURPOSES = ("assistants", "batch", "fine-tune", "vision", "user_data", "evals")
_MAX_UPLOAD_BYTES = 512 * 2**20
_MAX_LISTED = 10_000


class _OpenAIInputLine(msgspec.Struct):
    custom_id: str
    method: str
    url: str
    body: Json


_decode_line = msgspec.json.Decoder(_OpenAIInputLine).decode


@dataclass(frozen=True)
class InputLimits:
    min_records: int
    max_records: int
    max_bytes: float


@dataclass
class BatchInput:
    """A batch's records, and the entries of its `errors.data`."""

    records: list[Record] = field(default_factory=list)
    lines: int = 0
    model: str | None = None
    problems: list[Json] = field(default_factory=list)

    def reject(self, code: str | None, message: str, line: int | None = None) -> None:
        self.problems.append({"code": code, "message": message, "param": None, "line": line})


def bare_endpoint(url: str) -> str:
    return url.removeprefix("/v1")


def check_settings(settings: Json, endpoints: Collection[str]) -> None:
    allow_parameters(settings, (*_REQUIRED_SETTINGS, "metadata", "output_expires_after"))
    for name in _REQUIRED_SETTINGS:
        if not isinstance(settings.get(name), str):
            raise invalid(f"Missing required parameter: '{name}'.", "missing_required_parameter")
    if settings["endpoint"] not in endpoints:
        raise invalid(f"Invalid 'endpoint'. Supported values are: {', '.join(endpoints)}.", "invalid_value")
    if settings["completion_window"] != "24h":
        raise invalid("Invalid 'completion_window'. The supported value is '24h'.", "invalid_value")
    _check_metadata(settings.get("metadata") or {})
    lifetime(settings.get("output_expires_after"))


def lifetime(policy: Any) -> int:
    """The seconds that a batch's file is kept under an expiry policy, or by default."""
    if policy is None:
        return _LONGEST_LIFE
    if isinstance(policy, dict) and policy.get("anchor") == "created_at":
        seconds = str(policy.get("seconds"))
        if seconds.isdecimal() and _SHORTEST_LIFE <= int(seconds) <= _LONGEST_LIFE:
            return int(seconds)
    message = f"An expiry needs the anchor 'created_at' and {_SHORTEST_LIFE} to {_LONGEST_LIFE} seconds."
    raise invalid(message, "invalid_value")


def _check_metadata(metadata: Any) -> None:
    if not isinstance(metadata, dict) or len(metadata) > _METADATA_PAIRS:
        raise invalid(f"Invalid 'metadata': expected an object of at most {_METADATA_PAIRS} pairs.", "invalid_value")
    for key, value in metadata.items():
        if len(key) > _METADATA_KEY:
            raise invalid(f"Invalid 'metadata': a key is longer than {_METADATA_KEY} characters.", "invalid_value")
        if not isinstance(value, str) or len(value) > _METADATA_VALUE:
            message = f"Invalid 'metadata.{key}': expected a string of at most {_METADATA_VALUE} characters."
            raise invalid(message, "invalid_value")


def read_input(content: bytes, urls: Collection[str], limits: InputLimits) -> BatchInput:
    """Read a batch's file. `urls` are the accepted spellings of its endpoint."""
    lines = content.removesuffix(b"\n").split(b"\n") if content else []
    found = BatchInput(lines=len(lines))
    if not lines:
        found.reject("empty_file", "The input file is empty. It must hold at least one request.")
    elif len(lines) < limits.min_records:
        found.reject("too_few_tasks", f"The file has fewer requests than the minimum of {limits.min_records}.")
    if len(lines) > limits.max_records:
        found.reject("too_many_tasks", "The number of requests in the input file exceeds the maximum allowed value.")
    if len(content) > limits.max_bytes:
        message = f"The batch input file is larger than the {limits.max_bytes:.0f} maximum for the model."
        found.reject("maximum_input_file_size_exceeded", f"{message} Please try again with a smaller batch.")

    seen: set[str] = set()
    for number, text in enumerate(lines, 1):
        try:
            record = _read_line(text, urls, seen, found.model)
        except ServiceError as error:
            found.reject(error.code, error.message, number)
            if len(found.problems) >= _MAX_PROBLEMS:
                break
        else:
            seen.add(record.id)
            found.model = record.body["model"]
            found.records.append(record)

    if any(bare_endpoint(url) == EMBEDDINGS for url in urls):
        inputs = (record.body.get("input") for record in found.records)
        limit = max(_MAX_EMBEDDING_INPUTS, limits.max_records)
        if sum(len(texts) if isinstance(texts, list) else 1 for texts in inputs) > limit:
            found.reject("too_many_tasks", f"The file has more embedding inputs than the maximum of {limit}.")
    return found


def _read_line(text: bytes, urls: Collection[str], seen: set[str], model: str | None) -> Record:
    try:
        line = _decode_line(text)
    except msgspec.ValidationError as error:
        raise invalid(f"This line is not a valid request: {error}", "invalid_request") from error
    except ValueError as error:
        raise invalid("This line is not parseable as valid JSON.", "invalid_json_line") from error
    if line.method != "POST":
        raise invalid("The method for this request must be POST.", "invalid_request")
    if line.url not in urls:
        raise invalid("The URL provided for this request does not match the batch endpoint.", "url_mismatch")
    if line.custom_id in seen:
        raise invalid("The custom_id for this request is a duplicate of another request.", "duplicate_custom_id")
    named = check_model(line.body.get("model"))
    if model not in (None, named):
        raise invalid("Each batch must contain requests for a single model.", "mismatched_model")
    return Record(line.custom_id, line.body)


@dataclass(frozen=True)
class File:
    description: Json
    content: bytes


class Files:
    def __init__(self, max_files: int | None) -> None:
        self._max_files = max_files
        self._files: dict[str, File] = {}
        self._lock = threading.RLock()

    def add(self, name: str, purpose: str, content: bytes, seconds: int | None) -> Json:
        file_id, now = f"file-{secrets.token_hex(12)}", int(time.time())
        description = {
            "id": file_id,
            "object": "file",
            "bytes": len(content),
            "created_at": now,
            "expires_at": now + seconds if seconds else None,
            "filename": name,
            "purpose": purpose,
            "status": "processed",
        }
        with self._lock:
            self._files[file_id] = File(description, content)
        return description

    def find(self, file_id: str) -> File:
        if file := self._files.get(file_id):
            return file
        raise ServiceError(404, f"No such File object: {file_id}")

    def descriptions(self) -> list[Json]:
        with self._lock:
            return [file.description for file in self._files.values()]

    def clear(self) -> None:
        with self._lock:
            self._files.clear()

    def upload(self, request: Request) -> Response:
        sent, purpose = request.files.get("file"), request.form.get("purpose", "")
        if sent is None:
            raise invalid("'file' is a required property.")
        if purpose not in _PURPOSES:
            raise invalid(f"'purpose' must be one of {', '.join(_PURPOSES)}.")
        name, content = sent.filename or "upload", sent.read()
        if purpose == "batch" and not name.endswith(".jsonl"):
            raise invalid("Invalid file format for Batch API. Must be .jsonl")
        if len(content) > _MAX_UPLOAD_BYTES:
            raise ServiceError(413, f"The file is larger than {_MAX_UPLOAD_BYTES} bytes.")
        policy = {key: value for key in ("anchor", "seconds") if (value := request.form.get(f"expires_after[{key}]"))}
        seconds = lifetime(policy or None) if policy or purpose == "batch" else None
        with self._lock:
            if self._max_files is not None and len(self._files) >= self._max_files:
                raise invalid(f"The resource has reached its limit of {self._max_files} files.", "quotaExceeded")
            return json_response(self.add(name, purpose, content, seconds))

    def retrieve(self, request: Request, file_id: str) -> Response:
        return json_response(self.find(file_id).description)

    def download(self, request: Request, file_id: str) -> Response:
        return Response(self.find(file_id).content, content_type="application/octet-stream")

    def delete(self, request: Request, file_id: str) -> Response:
        with self._lock:
            self.find(file_id)
            del self._files[file_id]
        return json_response({"id": file_id, "object": "file", "deleted": True})

    def browse(self, request: Request) -> Response:
        files = [file for file in self.descriptions() if request.args.get("purpose") in (None, file["purpose"])]
        if request.args.get("order") != "asc":
            files.reverse()
        return page(request, files, page_limit(request, usual=_MAX_LISTED, most=_MAX_LISTED))


def page_limit(request: Request, *, usual: int, most: int) -> int:
    limit = request.args.get("limit", str(usual))
    if not limit.isdecimal() or not 1 <= int(limit) <= most:
        raise invalid(f"Invalid 'limit': expected an integer from 1 to {most}.", "invalid_value")
    return int(limit)


def page(request: Request, items: list[Json], size: int) -> Response:
    if after := request.args.get("after"):
        ids = [item["id"] for item in items]
        if after not in ids:
            raise invalid(f"Invalid 'after': nothing has the id '{after}'.", "invalid_value")
        items = items[ids.index(after) + 1 :]
    shown = items[:size]
    first, last = (shown[0]["id"], shown[-1]["id"]) if shown else (None, None)
    return json_response(
        {"object": "list", "data": shown, "first_id": first, "last_id": last, "has_more": len(items) > size}
    )
