"""moto's S3, in an account of its own and one request at a time."""

import io
import os
import secrets
import threading
from functools import cache
from typing import Any
from xml.etree import ElementTree

from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.exceptions import MissingBucket
from moto.s3.models import s3_backends
from werkzeug import Request, Response

from airflow_provider_llm.testing._calls import ServiceError

# moto tests If-None-Match and then writes, with no lock between the two.
_LOCK = threading.RLock()


@cache
def _moto_app() -> Any:
    return create_backend_app("s3")


def split_uri(uri: str) -> tuple[str, str]:
    bucket, _, key = uri.removeprefix("s3://").partition("/")
    return bucket, key


class S3:
    def __init__(self) -> None:
        # moto lets this variable override the account that a request names.
        self._account = os.environ.get("MOTO_ACCOUNT_ID") or f"{secrets.randbelow(10**12):012}"
        self._backend = s3_backends[self._account]["aws"]
        self._app = _moto_app()
        self.ignores_conditions = False  # as some other stores do
        self.create_errors: list[ServiceError] = []  # each answers one conditional write
        self.undeletable: set[str] = set()  # keys

    def serve(self, request: Request) -> Response:
        environ = request.environ | {
            "wsgi.input": io.BytesIO(request.get_data()),
            "HTTP_X_MOTO_ACCOUNT_ID": self._account,
        }
        if self.ignores_conditions:
            environ.pop("HTTP_IF_NONE_MATCH", None)
        with _LOCK:
            if request.method == "PUT" and "If-None-Match" in request.headers and self.create_errors:
                return error_response(self.create_errors.pop(0))
            if request.method == "DELETE" and request.path.split("/", 2)[-1] in self.undeletable:
                return error_response(ServiceError(403, "Access Denied", "AccessDenied"))
            if self.undeletable and "delete" in request.args:
                return self._delete_some(request)
            response = Response.from_app(self._app, environ, buffered=True)
        # The server adds its own, and aiohttp refuses some repeated headers.
        response.headers.remove("Date")
        response.headers.remove("Server")
        return response

    def _delete_some(self, request: Request) -> Response:
        """The call succeeds, and its body names the keys that stay."""
        result = ElementTree.Element("DeleteResult")
        for key in ElementTree.fromstring(request.get_data()).iterfind(".//{*}Key"):
            if key.text in self.undeletable:
                error = ElementTree.SubElement(result, "Error")
                ElementTree.SubElement(error, "Key").text = key.text
                ElementTree.SubElement(error, "Code").text = "AccessDenied"
            else:
                self._backend.delete_object(request.path.strip("/"), key.text or "")
        return Response(ElementTree.tostring(result), content_type="application/xml")

    def create_bucket(self, bucket: str, region: str) -> None:
        with _LOCK:
            if not self.has_bucket(bucket):
                self._backend.create_bucket(bucket, region)

    def has_bucket(self, bucket: str) -> bool:
        return bucket in self._backend.buckets

    def uris(self, prefix_uri: str) -> list[str]:
        bucket, prefix = split_uri(prefix_uri)
        with _LOCK:
            if not self.has_bucket(bucket):
                return []
            keys = [key for key in self._backend.buckets[bucket].keys if key.startswith(prefix)]
            return sorted(f"s3://{bucket}/{key}" for key in keys if self._backend.get_object(bucket, key))

    def read_all(self, prefix_uri: str) -> dict[str, bytes]:
        """The object with this URI, or else every object in the folder of that name."""
        with _LOCK:
            uris = self.uris(prefix_uri)
            if prefix_uri in uris and not prefix_uri.endswith("/"):
                uris = [prefix_uri]
            else:
                uris = [uri for uri in uris if uri.startswith(prefix_uri.rstrip("/") + "/")]
            return {uri: key.value for uri in uris if (key := self._backend.get_object(*split_uri(uri)))}

    def write(self, uri: str, content: bytes) -> None:
        with _LOCK:
            try:
                self._backend.put_object(*split_uri(uri), content)
            except MissingBucket as error:
                raise FileNotFoundError(uri) from error

    def delete_all(self, prefix_uri: str) -> None:
        with _LOCK:
            for uri in self.uris(prefix_uri):
                self._backend.delete_object(*split_uri(uri))

    def delete_buckets(self) -> None:
        """Free the memory, and the bucket names, which moto shares among all accounts."""
        with _LOCK:
            for name, bucket in list(self._backend.buckets.items()):
                for upload in bucket.multiparts.values():
                    upload.dispose()
                for key in list(bucket.keys):
                    bucket.keys.pop(key)
                self._backend.delete_bucket(name)


def file_operation(request: Request, prefix_uri: str) -> str | None:
    """Upload, download or delete, if the request does that to an object under the prefix."""
    uri = "s3:/" + request.path
    if request.method == "POST" and "delete" in request.args:
        keys = ElementTree.fromstring(request.get_data()).findall(".//{*}Key")
        staged = any(f"{uri.rstrip('/')}/{key.text}".startswith(prefix_uri) for key in keys)
        return "delete" if staged else None
    if not uri.startswith(prefix_uri):
        return None
    if "uploadId" in request.args:
        # A multipart upload counts once, when it is completed.
        return "upload" if request.method == "POST" else None
    return {"PUT": "upload", "GET": "download", "DELETE": "delete"}.get(request.method)


def error_response(error: ServiceError) -> Response:
    body = ElementTree.Element("Error")
    ElementTree.SubElement(body, "Code").text = error.code
    ElementTree.SubElement(body, "Message").text = error.message
    return Response(ElementTree.tostring(body), error.status, content_type="application/xml")
