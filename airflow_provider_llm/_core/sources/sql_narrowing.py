"""Queries over a user's query, which fetch some of its columns or some of its rows."""

from __future__ import annotations

import re
from collections.abc import Sequence
from datetime import date
from typing import Any
from uuid import UUID

from airflow_provider_llm._core.contract.database import Database
from airflow_provider_llm._core.sources.sql_text import without_semicolon

# The databases that take any query as a subquery, each with the longest list of values that we put in one.
MOST_VALUES = {"postgresql": 200_000, "mysql": 200_000, "sqlite": 200_000, "duckdb": 200_000, "snowflake": 16_000}
_MOST_CHARACTERS = {"snowflake": 900_000}
# Without these, a doubled quote is all that a literal needs, whatever the server's settings.
_UNSAFE = re.compile(r"[\\\x00-\x1f]")


def some_columns(database: Database, sql: str, columns: Sequence[str] | None, condition: str = "") -> str:
    names = ", ".join(f"q.{database.quote(name)}" for name in columns) if columns else "*"
    return f"SELECT {names} FROM ({without_semicolon(sql)}\n) AS q" + f" WHERE {condition}" * bool(condition)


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
