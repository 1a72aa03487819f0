"""Queries over a user's query, which fetch some of its columns or some of its rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import date
from typing import Any
from uuid import UUID

import pyarrow as pa

from airflow_provider_llm._core.contract.database import Database
from airflow_provider_llm._core.sources.sql_text import has_order, without_semicolon

# The databases that take any query as a subquery, each with the longest list of values that we put in one.
MOST_VALUES = {"postgresql": 200_000, "mysql": 200_000, "sqlite": 200_000, "duckdb": 200_000, "snowflake": 16_000}
_MOST_CHARACTERS = {"snowflake": 900_000}
# These may hand out the same rows in another order. MySQL and SQLite read along a key.
_UNORDERED = ("postgresql", "duckdb", "snowflake", "gcpbigquery", "databricks")
_SORTABLE = re.compile(r"u?int|float|double|decimal|bool|(large_)?string|date|time|extension<arrow.uuid")
# Without these, a doubled quote is all that a literal needs, whatever the server's settings.
_UNSAFE = re.compile(r"[\\\x00-\x1f]")


def some_columns(database: Database, sql: str, columns: Sequence[str] | None, condition: str = "") -> str:
    names = ", ".join(f"q.{database.quote(name)} AS F{at}" for at, name in enumerate(columns)) if columns else "*"
    return f"SELECT {names} FROM ({without_semicolon(sql)}\n) AS q" + f" WHERE {condition}" * bool(condition)


def lacks_order(database: Database, sql: str) -> bool:
    return database.dialect in _UNORDERED and not has_order(sql)


def first_rows(database: Database, sql: str, schema: pa.Schema, limit: int) -> str:
    """The same ones each time: the first by the columns' values, from left to right."""
    places = [str(at) for at, field in enumerate(schema, 1) if _SORTABLE.match(str(field.type))]
    return f"{some_columns(database, sql, None)} ORDER BY {', '.join(places)} LIMIT {limit:d}" if places else sql


def some_rows(database: Database, sql: str, column: str, values: Sequence[Any], has_parameters: bool) -> str | None:
    """The rows in which the column has one of these values. None if they cannot be written into a statement.

    They are not bound, since the query may have parameters in a style of its own, or none and a bare percent sign.
    """
    literals = list(map(_literal, values))
    if None in literals or len(literals) > MOST_VALUES[database.dialect]:
        return None
    listed = ", ".join(filter(None, literals))
    if len(listed) > _MOST_CHARACTERS.get(database.dialect, 4_000_000) or (has_parameters and "%" in listed + column):
        return None
    name = f"q.{database.quote(column)}"
    if database.dialect == "sqlite" and listed.startswith("'"):
        name = f"CAST({name} AS TEXT)"  # it was read as text if only some of its values are
    return some_columns(database, sql, None, f"{name} IN ({listed})" if listed else "1 = 0")


def _literal(value: Any) -> str | None:
    if type(value) is int:
        return str(value)
    if type(value) not in (str, UUID, date) or _UNSAFE.search(str(value)):
        return None
    return "'" + str(value).replace("'", "''") + "'"
