"""Credentials and storage outside Airflow: each SDK's own defaults."""

from __future__ import annotations

from typing import Any

import fsspec

from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.storage.locations import Location


class EnvironmentAccess:
    def connection(self, conn_id: str | None) -> Connection:
        return Connection()

    def location(self, uri: Any) -> Location:
        if not (uri := str(uri)).strip():
            raise InputError("Expected a path or a URI, not an empty value.")
        scheme, separator, path = uri.partition("://")
        if not separator or scheme == "file":
            return Location.local(path or uri)
        if scheme in ("gs", "gcs"):
            return Location(google_file_system(Connection()), path.rstrip("/"), f"{scheme}://")
        try:
            return Location(fsspec.filesystem(scheme), path.rstrip("/"), f"{scheme}://")
        except (ImportError, ValueError) as error:
            raise InputError(f"{scheme}:// cannot be opened: {error}") from None

    def database(self, conn_id: str) -> Database:
        raise InputError(f"The connection {conn_id!r} can be opened only through Airflow.")

    def aws_client(
        self, conn_id: str | None, service: str, *, region: str | None, verify: bool | str | None, config: Any
    ) -> Any:
        import boto3

        return boto3.Session().client(service, region_name=region, verify=verify, config=config)


def google_file_system(connection: Connection) -> Any:
    with needs_extra("vertex"):
        import gcsfs

        from airflow_provider_llm._backends.vertex.account import GoogleAccount

    if connection == Connection():
        return gcsfs.GCSFileSystem()
    account = GoogleAccount(connection)
    return gcsfs.GCSFileSystem(
        project=account.project or "",
        token=account.credentials,
        endpoint_url=account.storage_url,
        skip_instance_cache=True,  # whose key would be the address of the credentials in memory
    )
