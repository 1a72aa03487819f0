"""OpenLineage datasets for a task's source and destination."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Mapping
from typing import Any

from airflow_provider_llm._airflow.access import AirflowAccess, split_host
from airflow_provider_llm._core.contract.spec import TableOptions, fields_of, is_place
from airflow_provider_llm._core.contract.sql import Query, SQLTable, table_spelled

_PORTS = {"postgresql": 5432, "mysql": 3306}


def operator_lineage(given: Mapping[str, Any]) -> Any:
    """Only the OpenLineage provider calls this, so it is installed."""
    from airflow.providers.openlineage.extractors import OperatorLineage
    from openlineage.client.event_v2 import Dataset

    def datasets(*arguments: str) -> list[Any]:
        places = (place for argument in arguments for place in _places(given.get(argument)))
        return [Dataset(namespace=name[0], name=name[1]) for name in map(dataset_name, places) if name]

    writes = not fields_of(TableOptions, given).estimate_only
    return OperatorLineage(inputs=datasets("source", "input_file"), outputs=datasets("destination") if writes else [])


def dataset_name(place: Any) -> tuple[str, str] | None:
    """OpenLineage's namespace and name for a path, a URI or a table. Inline rows are no dataset."""
    if isinstance(place, Mapping):
        place = place.get("destination")
    if not isinstance(place, SQLTable) and not is_place(place):
        return None
    if table := table_spelled(str(place)):
        return _table_name(*table)
    uri = re.sub(r"/[^/]*[*?].*", "", str(place))  # a glob stands for its folder
    scheme, separator, path = uri.partition("://")
    if not separator or scheme == "file":
        return "file", os.path.abspath(path or uri)
    host, _, key = path.partition("/")
    _, bucket, account = split_host(scheme, host)
    return f"{scheme}://{bucket}{account}", key.rstrip("/") or "/"


def _places(source: Any) -> Iterator[Any]:
    if isinstance(source, Query):
        yield from (place for table in (source.tables or {}).values() for place in _places(table))
    else:
        yield source


def _table_name(conn_id: str, table: str) -> tuple[str, str]:
    """By OpenLineage's conventions, so that it meets what the SQL operators report. The database is not opened."""
    access = AirflowAccess()
    connection, database = access.connection(conn_id), access.database(conn_id)
    dialect, extra, parts = database.dialect, connection.extra, database.parts(table)
    place, defaults = connection.host or "", [connection.schema]
    if port := connection.port or _PORTS.get(dialect):
        place += f":{port}"
    if dialect == "postgresql":
        dialect, defaults = "postgres", [connection.schema, "public"]
    elif dialect == "snowflake":
        place = ".".join(filter(None, [extra.get("account"), extra.get("region")]))
        defaults = [database.fold(name or "") for name in (extra.get("database"), connection.schema or "public")]
    elif dialect in ("sqlite", "duckdb"):
        place, defaults = extra.get("database") or connection.host or connection.schema or "", ["main"]
    return f"{dialect}://{place}", ".".join(filter(None, [*defaults[: max(0, len(defaults) + 1 - len(parts))], *parts]))
