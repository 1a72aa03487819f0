"""Queries, tables and the databases that hold them, as a job's arguments name them. Cheap to import."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import KW_ONLY, dataclass, field
from typing import Any, Self

from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.contract.words import counted

_PART = r'"(?:[^"\0]|"")+"|`(?:[^`\0]|``)+`|[^."`\0][^.\0]*'
_PLAIN = re.compile(r"[A-Za-z_][A-Za-z0-9_$]*")
# What these do to a name that is written without quotes.
_FOLDS = {"postgresql": str.lower, "redshift": str.lower, "snowflake": str.upper, "oracle": str.upper}

_CHANGES = re.compile(r"\s*(insert|update|delete|merge|replace|create|alter|drop|truncate|grant|copy)\b", re.I)


@dataclass(frozen=True)
class Database:
    conn_id: str
    dialect: str  # "postgresql", "mysql", "sqlite", "duckdb", "snowflake", or else the connection's type
    open: Callable[[], Any] = field(repr=False)
    placeholder: str = "%s"
    quotes: str = '""'
    secrets: tuple[str, ...] = field(default=(), repr=False)

    @contextmanager
    def connect(self) -> Iterator[Any]:
        """A new DB-API connection, which is closed afterwards. Nothing is committed."""
        try:
            connection = self.open()
        except LLMError:
            raise
        except Exception as error:  # drivers share no base class
            reason = self.without_secrets(" ".join(str(error).split()))
            raise LLMError(f"The database of the connection {self.conn_id!r} cannot be opened: {reason}") from None
        try:
            yield connection
        finally:
            with suppress(Exception):  # a broken connection must not hide the error that broke it
                connection.close()

    def without_secrets(self, text: str) -> str:
        for secret in self.secrets:
            text = text.replace(secret, "***")
        return text

    def quote(self, name: str) -> str:
        """One name, exactly as it is. In a statement with `%s` parameters, the caller doubles any `%`."""
        left, right = self.quotes[0], self.quotes[1]
        return left + name.replace(right, right * 2) + right

    def fold(self, name: str) -> str:
        """The name that the database would store if it were typed without quotes, where it can be."""
        return _FOLDS.get(self.dialect, str)(name) if _PLAIN.fullmatch(name) else name

    def parts(self, table: str) -> tuple[str, ...]:
        """The stored names in "schema.table". A part in quotes keeps its case and its dots."""
        return tuple(
            part[1:-1].replace(part[0] * 2, part[0]) if part[0] in '"`' else self.fold(part)
            for part in split_name(table)
        )

    def quote_table(self, table: str) -> str:
        return ".".join(map(self.quote, self.parts(table)))


def split_name(table: str) -> list[str]:
    if not table.strip() or not re.fullmatch(rf"(?:{_PART})(?:\.(?:{_PART})){{0,2}}", table):
        raise InputError(f'{table!r} is not a table\'s name. Write "table", "schema.table" or "database.schema.table".')
    return re.findall(_PART, table)


@dataclass
class Query:
    """A source: the result of `sql`, in the database of `conn_id` or over the sources in `tables`."""

    sql: str
    _: KW_ONLY
    conn_id: str | None = None
    parameters: Mapping[str, Any] | Sequence[Any] | None = None
    tables: Mapping[str, Any] | None = None

    template_fields = ("sql", "conn_id", "parameters", "tables")

    def __repr__(self) -> str:
        """Without any rows, since Airflow stores this with the DAG and shows it."""
        given = {"conn_id": self.conn_id, "parameters": self.parameters}
        parts = [repr(self.sql), *(f"{name}={value!r}" for name, value in given.items() if value is not None)]
        if isinstance(self.tables, Mapping):
            parts.append("tables={" + ", ".join(f"{n!r}: {_shown(table)}" for n, table in self.tables.items()) + "}")
        return f"Query({', '.join(parts)})"

    def __deepcopy__(self, memo: object) -> Self:
        return self  # Airflow copies tasks, and a table may be large or readable only once


@dataclass
class SQLTable:
    """A table in the database of `conn_id`. As a destination, its rows are upserted by `key`.

    With `delete_missing`, the rows that we inserted are deleted once the source no longer has their keys.
    """

    name: str
    _: KW_ONLY
    conn_id: str
    key: str | Sequence[str]
    delete_missing: bool = False

    template_fields = ("name", "conn_id")

    def __str__(self) -> str:
        """How a receipt's `destination` spells it. `table_spelled` reads that back."""
        return f"sql://{self.conn_id}/{self.name}"

    @property
    def _keys(self) -> tuple[str, ...]:
        return (self.key,) if isinstance(self.key, str) else tuple(self.key)


def table_spelled(destination: str) -> tuple[str, str] | None:
    """The connection and the name in `str(SQLTable(...))`, or None for any other destination."""
    conn_id, _, name = destination.removeprefix("sql://").partition("/")
    return (conn_id, name) if destination.startswith("sql://") else None


def check_table(table: SQLTable) -> None:
    _require_texts(table, "name", "conn_id")
    if isinstance(table.name, str) and "{" not in table.name:  # a template's dots are not the name's
        split_name(table.name)
    keys = table._keys if isinstance(table.key, str | list | tuple) else ()
    if not keys or not all(isinstance(key, str) and key for key in keys) or len(set(keys)) < len(keys):
        raise InputError("SQLTable's key must be a column's name, or a list of different names.")
    if not isinstance(table.delete_missing, bool):
        raise InputError(f"SQLTable's delete_missing must be True or False, not {type(table.delete_missing).__name__}.")


def check_query(query: Query) -> None:
    """All but the sources in its `tables`."""
    if (query.conn_id is None) == (query.tables is None):
        raise InputError("Query needs either conn_id, to run in a database, or tables, to run over other sources.")
    _require_texts(query, "sql", *(["conn_id"] if query.tables is None else []))
    if isinstance(query.sql, str) and (change := _CHANGES.match(query.sql)):
        raise InputError(f"Query's sql must be one statement that returns rows, not {change[1].upper()}.")
    if not (isinstance(query.parameters, Mapping | list | tuple | None) or comes_later(query.parameters)):
        raise InputError(f"Query's parameters must be a dict or a list, not {type(query.parameters).__name__}.")
    if query.tables is None or comes_later(query.tables):
        return
    names = list(query.tables) if isinstance(query.tables, Mapping) else []
    if not names or not all(isinstance(name, str) and name.strip() for name in names):
        raise InputError('Query\'s tables must be a dict of names and sources, such as {"tickets": "/data/tickets/"}.')
    if len({name.lower() for name in names}) < len(names):
        raise InputError("Query's tables have names that differ only in letter case, which SQL ignores.")


def comes_later(value: object) -> bool:
    """Whether this is another task's output, which Airflow fills in when the task runs."""
    return hasattr(type(value), "resolve") and not isinstance(value, os.PathLike)


def _require_texts(owner: object, *fields: str) -> None:
    for name in fields:
        value = getattr(owner, name)
        if not (comes_later(value) or (isinstance(value, str) and value.strip())):
            raise InputError(f"{type(owner).__name__}'s {name} must be a text that is not empty.")


def _shown(table: object) -> str:
    if isinstance(table, Query | SQLTable):
        return repr(table)
    if isinstance(table, Mapping) and "format_version" in table:
        return repr(table.get("destination"))
    if isinstance(table, str | os.PathLike) or comes_later(table):
        return repr(str(table))
    return f"<{counted(len(table), 'row')}>" if isinstance(table, list | tuple) else f"<{type(table).__name__}>"
