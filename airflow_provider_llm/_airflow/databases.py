"""Opens the database of an Airflow connection."""

from __future__ import annotations

from functools import partial
from typing import Any

from airflow.providers.common.compat.sdk import AirflowException
from airflow.sdk import BaseHook

from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.database import Database
from airflow_provider_llm._core.contract.errors import InputError, needs_extra

_DIALECTS = {"postgres": "postgresql", "pgvector": "postgresql", "mariadb": "mysql"}
_BACKTICKS = ("mysql", "hiveserver2")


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
