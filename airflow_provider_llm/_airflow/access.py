"""Credentials, storage and databases through Airflow's connections."""

from __future__ import annotations

import logging
import os
import re
import threading
from collections.abc import Callable, Hashable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

import fsspec
from airflow.providers.common.compat.sdk import AirflowException, AirflowNotFoundException, conf
from airflow.sdk import BaseHook, ObjectStoragePath
from airflow.sdk.io import get_fs, has_fs
from cachetools import TTLCache, cached

from airflow_provider_llm._backends.environment import google_file_system
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.storage.locations import Location

_AWS_DEFAULT = "aws_default"
_GOOGLE = "google_cloud_platform"
_CONN_TYPES = {"s3": "aws", "gs": _GOOGLE, "gcs": _GOOGLE}
_AZURE_SCHEMES = ("abfs", "abfss")
_AZURE_ADDRESS = re.compile(r"(.+)(@[^@.]+\.[^@]+)")  # a container's name has no dots
_PROVIDERS = {"s3": "airflow-provider-llm[aws]"} | dict.fromkeys(
    _AZURE_SCHEMES, "apache-airflow-providers-microsoft-azure"
)
_ONE_MACHINE = ("LocalExecutor", "SequentialExecutor")
# An edited connection takes effect at once. Keys rotated outside Airflow are read after this long.
RENEW_SECONDS = 300

_DIALECTS = {"postgres": "postgresql", "pgvector": "postgresql", "mariadb": "mysql"}
_BACKTICKS = ("mysql", "hiveserver2")


class AirflowAccess:
    """`conn_id` is the task's connection. If it is a cloud's, it also opens that cloud's URIs that name none."""

    def __init__(self, conn_id: str | None = None) -> None:
        self._conn_id = conn_id

    def connection(self, conn_id: str | None) -> Connection:
        if conn_id is None:
            return Connection()
        try:
            found = BaseHook.get_connection(conn_id)
        except AirflowNotFoundException:
            if conn_id == _AWS_DEFAULT:  # as in the amazon provider, this means boto3's own credentials
                return Connection(conn_type="aws")
            raise InputError(f"There is no Airflow connection named {conn_id!r}.") from None
        return Connection(
            found.conn_type,
            found.host,
            found.schema,
            found.port,
            found.login,
            found.password,
            found.extra_dejson,
        )

    def location(self, uri: str | os.PathLike[str] | ObjectStoragePath) -> Location:
        if not isinstance(uri, str | os.PathLike | ObjectStoragePath) or not str(uri).strip():
            raise InputError(f"Expected a path or a URI, not {type(uri).__name__ if uri else 'an empty value'}.")
        scheme, separator, rest = str(uri).partition("://")
        if not separator or scheme in ("file", "local"):
            return Location.local(rest or scheme)
        # Split by hand: a URL parser would take the `?` of a glob for a query.
        host, slash, key = rest.partition("/")
        conn_id, bucket, account = split_host(scheme, host)
        if ":" in conn_id:
            raise InputError(f"A {scheme}:// URI may name a connection before the @, but not hold a password.")
        if not conn_id and scheme in _CONN_TYPES and self.connection(self._conn_id).conn_type == _CONN_TYPES[scheme]:
            conn_id = self._conn_id or ""
        fs = self._file_system(scheme, bucket, conn_id or None, account[1:])
        if account and (opened := fs.service_client.account_name) not in (None, account[1:].partition(".")[0]):
            raise InputError(
                f"The credentials for {uri} open another account, {opened}. Name a connection to this one."
            )
        return Location(fs, (bucket + slash + key).rstrip("/"), f"{scheme}://", conn_id or None, account)

    def _file_system(self, scheme: str, bucket: str, conn_id: str | None, azure_host: str) -> Any:
        connection = self.connection(conn_id)
        # Airflow opens Cloud Storage only through the google provider, which brings some sixty client libraries.
        if _CONN_TYPES.get(scheme) == _GOOGLE and not has_fs(scheme):
            return google_file_system(connection)
        try:
            if conn_id and has_fs(scheme):
                return _opened(scheme, conn_id, repr(astuple(connection)))
            if azure_host and not conn_id:
                name, blobs = azure_host.partition(".")[0], azure_host.replace(".dfs.", ".blob.")
                return fsspec.filesystem("abfs", account_name=name, account_host=blobs, anon=False)
            return ObjectStoragePath(f"{scheme}://{bucket}", conn_id=conn_id).fs
        except (ImportError, ValueError) as error:
            advice = f' Install "{_PROVIDERS[scheme]}".' if scheme in _PROVIDERS else ""
            raise InputError(f"{scheme}:// cannot be opened: {error}{advice}") from None

    def database(self, conn_id: str) -> Database:
        return database_of(conn_id, self.connection(conn_id))

    def work_dir(self, given: str | os.PathLike[str] | None) -> Location:
        home = os.environ.get("AIRFLOW_HOME", "~/airflow")
        return self.location(given or configured_work_dir() or os.path.join(home, "llm"))

    def aws_client(
        self, conn_id: str | None, service: str, *, region: str | None, verify: bool | str | None, config: Any
    ) -> Any:
        with needs_extra("aws"):
            from airflow.providers.amazon.aws.hooks.base_aws import AwsBaseHook

        # It announces the same credentials for every client and poll.
        logging.getLogger("airflow.providers.amazon.aws.utils.connection_wrapper").setLevel(logging.WARNING)
        # The hook would pass over a misspelt name and bill whichever account the machine belongs to.
        self.connection(conn_id)
        hook = AwsBaseHook(aws_conn_id=conn_id or _AWS_DEFAULT, client_type=service, region_name=region, verify=verify)
        return hook.get_client_type(region_name=hook.region_name, config=hook.config.merge(config))


def split_host(scheme: str, host: str) -> tuple[str, str, str]:
    """The connection, the bucket, and the `@account...` of Azure's long address. The first and last may be empty."""
    long = _AZURE_ADDRESS.fullmatch(host) if scheme in _AZURE_SCHEMES else None
    conn_id, _, bucket = (long[1] if long else host).rpartition("@")
    return conn_id, bucket, long[2] if long else ""


@cached(TTLCache(maxsize=64, ttl=RENEW_SECONDS), condition=threading.Condition())
def _opened(scheme: str, conn_id: str, _fields: str) -> Any:
    """ObjectStoragePath would keep a connection's first keys for the life of the process."""
    fs = get_fs(scheme, conn_id)
    fs.clear_instance_cache()  # or fsspec would keep every one
    return fs


def configured_work_dir() -> str:
    return conf.get("llm", "work_dir", fallback="") or ""


def require_one_machine(executor: str | None, setting: str) -> None:
    """For a task whose work_dir is a default folder. `executor` is the task's own, and `setting` the way out."""
    configured = [name.strip() for name in str(conf.get("core", "executor", fallback=_ONE_MACHINE[0])).split(",")]
    executor = next((name for name in configured if not executor or name.startswith(f"{executor}:")), executor)
    # The configuration in such a pod or container may name the local executor.
    if os.environ.get("AIRFLOW_IS_K8S_EXECUTOR_POD") or os.environ.get("AIRFLOW_IS_EXECUTOR_CONTAINER"):
        executor = "the executor"
    if not str(executor).endswith(_ONE_MACHINE):
        raise InputError(
            f"The default work_dir is on this machine's disk, but {executor} may run the next try on another machine, "
            f"which would pay again. Set {setting} to object storage, or to a folder that every machine mounts."
        )


def database_of(conn_id: str, connection: Connection) -> Database:
    kind = connection.conn_type or ""
    dialect = _DIALECTS.get(kind, kind)
    secrets = tuple(filter(None, [connection.password]))
    try:
        hook = BaseHook.get_hook(conn_id)
    except (AirflowException, ImportError):
        if kind == "duckdb":
            return Database(conn_id, dialect, partial(_open_duckdb, _duckdb_file(conn_id, connection)), "?")
        raise InputError(
            f"The connection {conn_id!r} has the type {kind!r}, which no installed provider opens. "
            "Install that database's Airflow provider."
        ) from None
    if kind == "databricks":  # whose own hook is for the REST API
        return Database(conn_id, dialect, partial(_open_databricks, conn_id), "?", "``", secrets)
    if kind == "gcpbigquery":  # whose hook's cursor gives timestamps as numbers, and defaults to legacy SQL
        return Database(conn_id, dialect, partial(_open_bigquery, hook), "%s", "``", secrets)
    with needs_extra("sql"):
        from airflow.providers.common.sql.hooks.sql import DbApiHook
    if not isinstance(hook, DbApiHook):
        raise InputError(f"The connection {conn_id!r} has the type {kind!r}, which is not an SQL database.")
    return Database(conn_id, dialect, hook.get_conn, hook.placeholder, "``" if dialect in _BACKTICKS else '""', secrets)


def _open_databricks(conn_id: str) -> Any:
    from airflow.providers.databricks.hooks.databricks_sql import DatabricksSqlHook  # type: ignore[import-not-found]

    return DatabricksSqlHook(conn_id).get_conn()  # a hook that was kept would give its closed connection again


def _open_bigquery(hook: Any) -> Any:
    from google.cloud.bigquery import dbapi  # type: ignore[import-not-found,import-untyped,unused-ignore]

    return dbapi.connect(hook.get_client(hook.project_id, hook.location), prefer_bqstorage_client=False)


def _duckdb_file(conn_id: str, connection: Connection) -> str:
    """Where DuckDB's own provider looks. A URI such as duckdb:////data/x.duckdb leaves the path in `schema`."""
    if path := connection.extra.get("database") or connection.host or connection.schema:
        return str(path)
    raise InputError(f"The DuckDB connection {conn_id!r} names no file. Put the file's path in its host.")


def _open_duckdb(path: str) -> Any:
    import duckdb

    return duckdb.connect(path, config={"autoinstall_known_extensions": False})


class TriggerAccess(AirflowAccess):
    """Shares AWS clients between triggers.

    Each client holds 10 MB of parsed API models. With one for each trigger, Python's garbage collector stops the
    triggerer's loop for seconds.
    """

    def aws_client(self, conn_id: str | None, service: str, **settings: Any) -> Any:
        key = conn_id, repr(astuple(self.connection(conn_id))), service, *settings.values()
        return _SharedClient(key, partial(super().aws_client, conn_id, service, **settings))


@dataclass
class _SharedClient:
    """Looks the client up for each call, so that a trigger that waits for days keeps no old one alive."""

    key: Hashable
    build: Callable[[], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(_current(self), name)


@cached(TTLCache(maxsize=256, ttl=RENEW_SECONDS), key=lambda shared: shared.key, condition=threading.Condition())
def _current(shared: _SharedClient) -> Any:
    return shared.build()
