"""Connections to the table's database. Whatever one has not committed is undone when it ends."""

from __future__ import annotations

import logging
import threading
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any, TypeVar

import pyarrow as pa
import tenacity

from airflow_provider_llm._core.contract.errors import InputError, Interrupted, LLMError, RecordError
from airflow_provider_llm._core.contract.sql import Database, SQLTable
from airflow_provider_llm._core.output.sql.columns import Column
from airflow_provider_llm._core.output.sql.dialects import DIALECTS, Dialect, Link
from airflow_provider_llm._core.sources.sql.query import fetch
from airflow_provider_llm._core.sources.sql.statement import is_lock_wait, is_passing

log = logging.getLogger(__name__)

T = TypeVar("T")
_PATIENCE_SECONDS = 600
_ONE_THREAD = threading.RLock()


class Contended(LLMError):
    """Another session was in the way. Nothing was changed."""


class Session:
    def __init__(self, database: Database, dialect: Dialect, table: str, link: Link) -> None:
        self.dialect = dialect
        self._database, self._table, self._link = database, table, link
        self._has_rows = False

    def run(self, *statements: str) -> None:
        for statement in statements:
            self._rows(statement)

    def value(self, query: str) -> Any:
        return self._rows(query)[0][0]

    def count(self, query: str) -> int:
        return int(self.value(query))

    def change(self, statement: str) -> int:
        """Returns how many rows it changed."""
        rows = self._rows(statement)
        return int(rows[0][0]) if rows else self._link.cursor.rowcount

    def fetch(self, query: str, scratch: Path) -> pa.RecordBatchReader:
        # A DuckDB cursor is a connection of its own, and ours has the temporary tables.
        connection = self._link.cursor if self._database.dialect == "duckdb" else self._link.connection
        with self._explained():
            return fetch(self._database.dialect, connection, query, None, "The table", scratch)

    def now(self) -> int:
        """By the database's clock, in microseconds."""
        moment = datetime.fromisoformat(_decoded(self.value(f"SELECT {self.dialect.now}"))).replace(tzinfo=None)
        return (moment - datetime.fromisoformat("1970-01-01")) // timedelta(microseconds=1)

    def lock(self) -> None:
        number = zlib.crc32(self._database.parts(self._table)[-1].lower().encode())
        self.run(*(statement.format(number=number) for statement in self.dialect.lock))

    def columns(self) -> list[Column]:
        """None at all if there is no such table."""
        found = []
        for name, declared, *flags in self._about_table(self.dialect.describe):
            facts = dict(zip(("required", "has_default", "generated", "moves"), map(bool, flags), strict=True))
            found.append(replace(self.dialect.read_type(_decoded(name), _decoded(declared)), **facts))  # type: ignore[arg-type]
        return found

    def comment(self) -> str:
        return "".join(_decoded(text or "") for (text,) in self._about_table(self.dialect.read_comment))

    def load(self, stage: str, tables: Iterable[pa.Table]) -> None:
        self._has_rows = True
        for table in filter(len, tables):
            with self._explained():
                self.dialect.load(self._link, stage, table)

    def drop(self, stage: str) -> None:
        self.run(self.dialect.drop_stage.format(stage=stage))
        self._has_rows = False

    def _about_table(self, query: str) -> list[Sequence[Any]]:
        parts = (None, None, *self._database.parts(self._table))[-3:]
        return self._rows(query.format(database=f"{self._database.quote(parts[0])}." if parts[0] else ""), parts)

    def _rows(self, statement: str, *parameters: Sequence[Any]) -> list[Sequence[Any]]:
        cursor = self._link.cursor
        with self._explained():
            cursor.execute(statement, *parameters)
            rows = cursor.fetchall() if cursor.description else []
        return [list(row.values()) if isinstance(row, Mapping) else row for row in rows]

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except (LLMError, OSError) as error:  # the second from our own disk
            if isinstance(error, ConnectionError | TimeoutError):
                raise LLMError(f"The connection to {self.dialect.title} was lost.") from None
            raise
        except Exception as error:  # drivers share no base class
            if is_lock_wait(error):
                raise Contended("Another transaction holds a lock on it. End that one, and try again.") from None
            if self._has_rows:
                state = getattr(error, "sqlstate", None) or getattr(error, "pgcode", None)
                constraint = getattr(getattr(error, "diag", None), "constraint_name", None)
                codes = (state, getattr(error, "errno", None), getattr(error, "sqlite_errorname", None), constraint)
                facts = ", ".join(map(str, filter(None, (type(error).__name__, *codes))))
                what = "it broke off" if is_passing(error) else "it refused the rows"
                reason = f"{what} ({facts}). Its own message may quote the rows, so look in its log."
            else:
                reason = self._database.without_secrets(" ".join(str(error).split()))
            kind = LLMError if is_passing(error) else InputError
            raise kind(f"{self.dialect.title} cannot write to it: {reason}") from None


class Connector:
    """Opens a session for each piece of work on one table."""

    def __init__(self, table: SQLTable, database: Database) -> None:
        if database.dialect not in DIALECTS:
            raise InputError(
                f"The connection {table.conn_id!r} leads to a {database.dialect} database. An SQLTable can be written "
                f"in {', '.join(dialect.title for dialect in DIALECTS.values())}. Write to a folder instead."
            )
        self.table, self.database, self.dialect = table, database, DIALECTS[database.dialect]
        self.quoted_name = database.quote_table(table.name)

    def run(self, work: Callable[[Session], T], *, writes: bool = False) -> T:
        """Work that meets a lock is undone, so that nobody queues behind it, and then done again."""

        def say_so(state: tenacity.RetryCallState) -> None:
            if state.attempt_number == 1:
                log.info(f"Another transaction holds a lock on {self.table.name}. Trying again until it ends.")

        for attempt in tenacity.Retrying(
            retry=tenacity.retry_if_exception_type(Contended),
            wait=tenacity.wait_exponential_jitter(0.5, max=10),
            stop=tenacity.stop_after_delay(_PATIENCE_SECONDS),
            before_sleep=say_so,
            reraise=True,
        ):
            with attempt, self._session(writes) as session:
                return work(session)
        raise AssertionError

    @contextmanager
    def _session(self, writes: bool) -> Iterator[Session]:
        try:
            with ExitStack() as stack:
                if self.dialect.one_thread:
                    stack.enter_context(_ONE_THREAD)
                connection = _connect(stack, self.database, self.dialect)
                link = Link(connection, connection.cursor(), self.database.placeholder)
                session = Session(self.database, self.dialect, self.table.name, link)
                stack.callback(_roll_back, session)
                session.run(*self.dialect.setup, *self.dialect.begin_staging)
                for word, differences in self.dialect.flavours.items():
                    if word in _decoded(session.value("SELECT VERSION()")):
                        self.dialect = session.dialect = replace(self.dialect, **differences)
                if writes and self.dialect.locks_first:
                    session.lock()
                yield session
        except (Interrupted, RecordError):
            raise
        except LLMError as error:
            raise type(error)(f"The table {self.table.name} was not written. {error}") from None


def _roll_back(session: Session) -> None:
    with suppress(LLMError):  # there may be no transaction left, or no connection
        session.run("ROLLBACK")


def _connect(stack: ExitStack, database: Database, dialect: Dialect) -> Any:
    deadline = time.monotonic() + _PATIENCE_SECONDS
    while True:
        try:
            return stack.enter_context(database.connect())
        except LLMError as error:
            if not (dialect.busy and dialect.busy in str(error)) or time.monotonic() > deadline:
                raise
        time.sleep(0.5)


def _decoded(text: str | bytes | bytearray) -> str:
    return text if isinstance(text, str) else text.decode()
