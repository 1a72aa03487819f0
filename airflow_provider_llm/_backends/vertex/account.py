"""Who calls Google Cloud, and the few Cloud Storage calls that a job needs with those credentials."""

from __future__ import annotations

import json
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager
from functools import cached_property
from pathlib import Path
from typing import IO, Any
from urllib.parse import quote

import google.auth
import httpx
import msgspec
from google.auth import exceptions, impersonated_credentials
from google.auth.transport.requests import Request
from google.oauth2 import service_account
from google.oauth2.credentials import Credentials as AccessToken

from airflow_provider_llm._backends.vendor_api import unless_gone
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import AccessError, InputError, Unreachable

_SCOPE = "https://www.googleapis.com/auth/cloud-platform"
_OLD_PREFIX = "extra__google_cloud_platform__"
_KEY_FIELDS = ("key_path", "keyfile_dict", "credential_config_file")
# Passing over one of these would bill whichever account the machine belongs to.
_UNSUPPORTED = ("key_secret_name", "idp_issuer_url", "is_anonymous")
_TOKEN_SECONDS = 20.0


class GoogleAccount:
    def __init__(self, connection: Connection) -> None:
        self._fields = {name.removeprefix(_OLD_PREFIX): value for name, value in connection.extra.items() if value}
        self._access_token = connection.password
        self._refreshing = threading.Lock()
        if unsupported := [name for name in _UNSUPPORTED if name in self._fields]:
            raise InputError(f"The connection's {unsupported[0]} is not supported. Use {' or '.join(_KEY_FIELDS)}.")

    @property
    def project(self) -> str | None:
        return self._fields.get("project") or self._source[1]

    @property
    def storage_url(self) -> str:
        stated = self._fields.get("gcs.endpoint") or os.environ.get("STORAGE_EMULATOR_HOST")
        url = str(stated or "https://storage.googleapis.com").rstrip("/")
        return url if "://" in url else f"http://{url}"

    @cached_property
    def credentials(self) -> Any:
        credentials = self._source[0]
        if chain := _listed(self._fields.get("impersonation_chain")):
            credentials = impersonated_credentials.Credentials(credentials, chain[-1], self._scopes, chain[:-1])
        if payer := self._fields.get("quota_project_id"):
            credentials = credentials.with_quota_project(payer)
        return credentials

    def headers(self, seconds: float = _TOKEN_SECONDS) -> dict[str, str]:
        """For one call, with a token that is still good."""
        headers: dict[str, str] = {}
        with self._refreshing, _translated():
            if not self.credentials.valid:
                self.credentials.refresh(_BoundedRequest(min(seconds, _TOKEN_SECONDS)))
            self.credentials.apply(headers)
        return headers

    @property
    def _scopes(self) -> list[str]:
        return _listed(self._fields.get("scope")) or [_SCOPE]

    @cached_property
    def _source(self) -> tuple[Any, str | None]:
        """Credentials before any impersonation, and their own project."""
        given = [name for name in _KEY_FIELDS if name in self._fields]
        if len(given) > 1:
            raise InputError(f"The connection has both {' and '.join(given)}. Keep one.")
        if given:
            with _translated():  # a federated identity asks Google for its project
                return _from_key(given[0], self._fields[given[0]], self._scopes)
        if self._access_token:
            return AccessToken(self._access_token), None
        try:
            with _translated():
                return google.auth.default(scopes=self._scopes)
        except AccessError:
            raise InputError(
                "Google Cloud needs credentials: a google_cloud_platform connection with a key, or default "
                "credentials, such as those in the file that GOOGLE_APPLICATION_CREDENTIALS names."
            ) from None


class _BoundedRequest(Request):
    """google-auth would wait two minutes for a token, however soon the call must end."""

    def __init__(self, seconds: float) -> None:
        super().__init__()
        self._seconds = seconds

    def __call__(self, *arguments: Any, timeout: float | None = None, **named: Any) -> Any:
        return super().__call__(*arguments, **named | {"timeout": min(timeout or self._seconds, self._seconds)})


def _from_key(field: str, value: Any, scopes: list[str]) -> tuple[Any, str | None]:
    try:
        if isinstance(value, str):
            value = json.loads(value if value.lstrip().startswith("{") else Path(value).read_text())
        if value.get("type") == "service_account":
            key = service_account.Credentials.from_service_account_info(value, scopes=scopes)
            return key, key.project_id
        return google.auth.load_credentials_from_dict(value, scopes=scopes)
    except (OSError, ValueError, AttributeError, exceptions.DefaultCredentialsError) as error:  # may quote the key
        raise InputError(f"The connection's {field} gives no key in Google's JSON ({type(error).__name__}).") from None


def _listed(value: str | list[str] | None) -> list[str]:
    parts = value.split(",") if isinstance(value, str) else value or []
    return [part.strip() for part in parts if part.strip()]


@contextmanager
def _translated() -> Iterator[None]:
    try:
        yield
    except exceptions.GoogleAuthError as error:
        message = f"Google gave no access token: {str(error.args[0] if error.args else error)[:300]}"
        # The metadata server's credentials report a failed connection as a refusal.
        unreached = any(isinstance(each, exceptions.TransportError) for each in (error, error.__cause__))
        raise (Unreachable if unreached or error.retryable else AccessError)(message) from None


class Buckets:
    """`exchange` takes the arguments of `httpx.stream`, and raises our errors."""

    def __init__(self, url: str, exchange: Callable[..., AbstractContextManager[httpx.Response]]) -> None:
        self._url = url
        self._exchange = exchange

    def upload(self, uri: str, file: Path) -> None:
        bucket, name = _split(uri)
        url, query = f"{self._url}/upload/storage/v1/b/{bucket}/o", {"uploadType": "media", "name": name}
        headers = {"content-type": "application/jsonl"}
        with file.open("rb") as content, self._exchange("POST", url, params=query, content=content, headers=headers):
            pass

    def download(self, uri: str, copy: IO[bytes]) -> None:
        with self._exchange("GET", self._object(uri), params={"alt": "media"}) as reply:
            copy.writelines(reply.iter_bytes())

    def delete(self, uri: str) -> None:
        with unless_gone(), self._exchange("DELETE", self._object(uri)):
            pass

    def files(self, folder: str) -> Iterator[str]:
        """The URI of every file below `folder`. A bucket that is gone has none."""
        bucket, prefix = _split(f"{folder.rstrip('/')}/")
        query = {"prefix": prefix}
        with unless_gone():
            while True:
                with self._exchange("GET", f"{self._url}/storage/v1/b/{bucket}/o", params=query) as reply:
                    page = msgspec.json.decode(reply.read(), type=_Page)
                yield from (f"gs://{bucket}/{item.name}" for item in page.items)
                if not page.next_page_token:
                    return
                query["pageToken"] = page.next_page_token

    def _object(self, uri: str) -> str:
        bucket, name = _split(uri)
        return f"{self._url}/storage/v1/b/{bucket}/o/{quote(name, safe='')}"


class _Item(msgspec.Struct):
    name: str


class _Page(msgspec.Struct, rename="camel"):
    items: list[_Item] = []
    next_page_token: str = ""


def _split(uri: str) -> tuple[str, str]:
    bucket, _, name = uri.removeprefix("gs://").partition("/")
    return quote(bucket, safe=""), name
