"""Cloud Storage's JSON API, as far as Vertex AI's clients and gcsfs use it."""

import itertools
import re
import secrets
import threading
import time
from dataclasses import dataclass, field
from datetime import UTC, datetime

import msgspec
from werkzeug import Request, Response

from airflow_provider_llm.testing._base import timestamp
from airflow_provider_llm.testing._calls import Json, ServiceError
from airflow_provider_llm.testing._server import json_response

_BETWEEN_PARTS = re.compile(rb"\r?\n\r?\n")


@dataclass
class _Object:
    content: bytes
    generation: int
    created: datetime = field(default_factory=lambda: datetime.now(UTC))


@dataclass
class _ObjectUpload:
    name: str
    generation: str | None
    content: bytes = b""


class CloudStorage:
    """One bucket. Each handler takes the request, the bucket that it names and perhaps an object's name."""

    def __init__(self, bucket: str) -> None:
        self.bucket = bucket
        self._objects: dict[str, _Object] = {}
        self._uploads: dict[str, _ObjectUpload] = {}
        self._generations = itertools.count(1)
        self._lock = threading.RLock()
        self.seconds_between_changes = 0.0  # of one name. The service wants about 1
        self._changed: dict[str, float] = {}

    def names(self, prefix: str = "") -> list[str]:
        with self._lock:
            return sorted(name for name in self._objects if name.startswith(prefix))

    def read(self, name: str) -> bytes | None:
        return found.content if (found := self._objects.get(name)) else None

    def write(self, name: str, content: bytes, if_generation: str | None = None) -> Json:
        with self._lock:
            current = self._objects[name].generation if name in self._objects else 0
            if if_generation not in (None, str(current)):
                raise ServiceError(412, "At least one of the pre-conditions you specified did not hold.")
            self._count_change(name)
            self._objects[name] = _Object(content, next(self._generations))
            return self._describe(name)

    def discard(self, name: str) -> None:
        with self._lock:
            self._objects.pop(name, None)

    def get_bucket(self, request: Request, bucket: str) -> Response:
        self._require(bucket)
        return json_response({"kind": "storage#bucket", "name": bucket})

    def upload(self, request: Request, bucket: str) -> Response:
        self._require(bucket)
        if "upload_id" in request.args:
            return self._continue_upload(request)
        kind, generation = request.args.get("uploadType"), request.args.get("ifGenerationMatch")
        name, content = request.args.get("name"), request.get_data()
        if kind == "multipart":
            _, first, second, _ = content.split(b"--" + request.mimetype_params["boundary"].strip("'").encode())
            name = name or msgspec.json.decode(_BETWEEN_PARTS.split(first, 1)[1])["name"]
            content = _BETWEEN_PARTS.split(second, 1)[1].removesuffix(b"\r\n" if second[:1] == b"\r" else b"\n")
        elif kind == "resumable":
            upload_id = secrets.token_hex(8)
            self._uploads[upload_id] = _ObjectUpload(name or msgspec.json.decode(content)["name"], generation)
            return Response(headers={"Location": f"{request.base_url}?uploadType=resumable&upload_id={upload_id}"})
        if not name:
            raise ServiceError(400, "Required parameter: name")
        return json_response(self.write(name, content, generation))

    def get(self, request: Request, bucket: str, name: str) -> Response:
        with self._lock:
            self._require(bucket, name)
            content, facts = self._objects[name].content, self._describe(name)
        if request.args.get("alt") != "media":
            return json_response(facts)
        if request.range is None:
            return Response(content)
        if (span := request.range.range_for_length(len(content))) is None:
            raise ServiceError(416, "The requested range cannot be satisfied.")
        headers = {"Content-Range": f"bytes {span[0]}-{span[1] - 1}/{len(content)}"}
        return Response(content[span[0] : span[1]], 206, headers)

    def copy(self, request: Request, bucket: str, name: str, to_bucket: str, to_name: str) -> Response:
        with self._lock:
            self._require(bucket, name)
            self._require(to_bucket)
            copied = self.write(to_name, self._objects[name].content)
        return json_response({"kind": "storage#rewriteResponse", "done": True, "resource": copied})

    def delete(self, request: Request, bucket: str, name: str) -> Response:
        with self._lock:
            self._require(bucket, name)
            self._count_change(name)
            del self._objects[name]
        return Response(status=204)

    def list_objects(self, request: Request, bucket: str, *, page_size: int) -> Response:
        self._require(bucket)
        prefix, delimiter = request.args.get("prefix", ""), request.args.get("delimiter")
        start = request.args.get("pageToken") or request.args.get("startOffset", "")
        size = min(page_size, request.args.get("maxResults", page_size, int))
        with self._lock:
            entries: dict[str, Json | None] = {}  # None stands for a folder
            for name in self.names(prefix):
                head, found, _ = name[len(prefix) :].partition(delimiter) if delimiter else (name, "", "")
                entries |= {prefix + head + found: None} if found else {name: self._describe(name)}
        names = sorted(name for name in entries if name >= start)
        page = {
            "kind": "storage#objects",
            "items": [entries[name] for name in names[:size] if entries[name]],
            "prefixes": [name for name in names[:size] if not entries[name]],
            "nextPageToken": names[size] if len(names) > size else None,
        }
        return json_response({name: value for name, value in page.items() if value})

    def _continue_upload(self, request: Request) -> Response:
        if (upload := self._uploads.get(request.args["upload_id"])) is None:
            raise ServiceError(404, "No such upload.")
        content = upload.content + request.get_data()
        if request.headers.get("Content-Range", "").rpartition("/")[2] not in ("", str(len(content))):
            upload.content = content
            return Response(status=308, headers={"Range": f"bytes=0-{len(content) - 1}"})
        written = self.write(upload.name, content, upload.generation)
        del self._uploads[request.args["upload_id"]]
        return json_response(written)

    def _count_change(self, name: str) -> None:
        now = time.monotonic()
        if name in self._changed and now - self._changed[name] < self.seconds_between_changes:
            raise ServiceError(429, f"The object {name} exceeded the rate limit for object mutation operations.")
        self._changed[name] = now

    def _require(self, bucket: str, name: str | None = None) -> None:
        if bucket != self.bucket:
            raise ServiceError(404, "The specified bucket does not exist.")
        if name is not None and name not in self._objects:
            raise ServiceError(404, f"No such object: {bucket}/{name}")

    def _describe(self, name: str) -> Json:
        found = self._objects[name]
        return {
            "kind": "storage#object",
            "bucket": self.bucket,
            "name": name,
            "size": str(len(found.content)),
            "generation": str(found.generation),
            "timeCreated": timestamp(found.created),
            "updated": timestamp(found.created),
        }
