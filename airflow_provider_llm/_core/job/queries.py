"""Finds the rows behind whatever a job names as its source."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.database import Database
from airflow_provider_llm._core.contract.description import is_place, is_receipt
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.source_options import SourceOptions
from airflow_provider_llm._core.contract.sql import Query, SQLTable, table_spelled
from airflow_provider_llm._core.sources import open_source
from airflow_provider_llm._core.sources.columns import listed, match_column
from airflow_provider_llm._core.sources.sql_narrowing import first_rows, lacks_order, some_columns
from airflow_provider_llm._core.sources.sql_query import read_query
from airflow_provider_llm._core.storage.locations import Location


def locations_of(source: Any, access: Access) -> Iterator[Location]:
    """The files and folders that the source reads."""
    if isinstance(source, Query):
        for table in (source.tables or {}).values():
            yield from locations_of(table, access)
    elif is_receipt(source) and not table_spelled(source["destination"]):
        yield access.location(source["destination"])
    elif is_place(source):
        yield access.location(source)


def query_of(source: Any, access: Access) -> tuple[Database, str, Any] | None:
    """The statement and its parameters, if the source is one query in a database."""
    if isinstance(source, Query):
        return (
            (access.database(source.conn_id), source.sql, _parameters(source)) if source.conn_id is not None else None
        )
    table = (source.conn_id, source.name) if isinstance(source, SQLTable) else None
    if table := table or (table_spelled(source["destination"]) if is_receipt(source) else None):
        database = access.database(table[0])
        return database, f"SELECT * FROM {database.quote_table(table[1])}", None
    return None


def queries_of(source: Any, access: Access) -> Iterator[tuple[Database, str, Any]]:
    """All that the source runs in databases."""
    if query := query_of(source, access):
        yield query
    elif isinstance(source, Query):
        for table in (source.tables or {}).values():
            yield from queries_of(table, access)


def rows_of(source: Any, access: Access, options: SourceOptions, scratch: Path, limit: int | None = None) -> object:
    """A Location, or the rows themselves. This is where a query is run."""
    if query := query_of(source, access):
        database, sql, parameters = query
        if isinstance(source, SQLTable):
            sql += _order_by(source, database, sql, scratch)
        if limit is not None and lacks_order(database, sql):
            with suppress(InputError):  # Not every statement can be a subquery, nor every type be sorted.
                schema = read_query(database, some_columns(database, sql, None, "1 = 0"), parameters, scratch, 0).schema
                return read_query(database, first_rows(database, sql, schema, limit), parameters, scratch, limit)
        return read_query(database, sql, parameters, scratch, limit)
    if not isinstance(source, Query):
        return next(locations_of(source, access), source)
    from airflow_provider_llm._core.sources.sql_tables import query_tables  # loads DuckDB

    # The options describe the user's files, not another task's output. It is the result that is split.
    for_files = options.model_copy(update={"split": None})
    tables = {
        name: open_source(
            rows_of(given, access, for_files, scratch),
            needed=(),
            scratch=scratch,
            options=for_files if is_place(given) else SourceOptions(),
        )
        for name, given in (source.tables or {}).items()
    }
    return query_tables(source.sql, _parameters(source), tables, scratch, limit)


def _parameters(query: Query) -> Any:
    """Drivers differ in which other mappings and sequences they take."""
    if query.parameters is None:
        return None
    return tuple(query.parameters) if isinstance(query.parameters, Sequence) else dict(query.parameters)


def _order_by(table: SQLTable, database: Database, sql: str, scratch: Path) -> str:
    keys, columns = table._keys, read_query(database, f"{sql} WHERE 1 = 0", None, scratch, 0).schema.names
    found = [column for key in keys if (column := match_column(key, columns))]
    if len(found) < len(keys):
        raise InputError(f"The table {table.name} lacks a column of the key {listed(keys)}. It has: {listed(columns)}.")
    return " ORDER BY " + ", ".join(map(database.quote, found))
