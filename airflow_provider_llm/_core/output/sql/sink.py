"""An SQLTable as a destination."""

from __future__ import annotations

import logging
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.database import Database
from airflow_provider_llm._core.contract.errors import InputError, Interrupted, LLMError
from airflow_provider_llm._core.contract.sql import SQLTable
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.flat import flattened, read_flattened, write_flattened
from airflow_provider_llm._core.output.owners import HasLeft, Owner
from airflow_provider_llm._core.output.sinks import Sink
from airflow_provider_llm._core.output.sql.columns import Kind, kind_of
from airflow_provider_llm._core.output.sql.dialects import DIALECTS
from airflow_provider_llm._core.output.sql.layout import Role, Target, key_names, layout_of
from airflow_provider_llm._core.output.sql.session import Session, session_with
from airflow_provider_llm._core.output.sql.statements import Statements
from airflow_provider_llm._core.output.sql.values import fitted, storable
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)


class TableSink(Sink):
    takes_files = False
    takes_failed_runs = False

    def __init__(self, table: SQLTable, database: Database) -> None:
        if database.dialect not in DIALECTS:
            raise InputError(
                f"The connection {table.conn_id!r} leads to a {database.dialect} database. An SQLTable can be written "
                f"in {', '.join(dialect.title for dialect in DIALECTS.values())}. Write to a folder instead."
            )
        self.spelling = str(table)
        self._table, self._database, self._dialect = table, database, DIALECTS[database.dialect]
        self._answer = ""

    def check(self, source: Location | None, work_dir: Location | None) -> None:
        with self._session() as session:
            session.columns()

    def reserve(self, comer: Owner | None, clock: Clock, has_left: HasLeft = lambda owner: False) -> None:
        """`admit` has proved it, and mapped instances may share a table."""

    def admit(self, files: PlanFiles, output: pa.Schema, column: str) -> None:
        """Try the source's rows, then rehearse the whole write with no rows and undo it."""
        schema, self._answer = flattened(pa.Table.from_batches([], output), column).schema, column
        if not files.plan.rows and not self._knows_keys(schema):
            return
        with self._session() as session:
            sql = self._statements(session, schema)
            tried = [t for t in sql.layout.having(Role.KEY, Role.SOURCE) if not t.is_new or t.role is Role.KEY]
            # Only the database can tell whether a text is one of its own special values.
            staged = [t for t in tried if t.role is Role.KEY or t.column.kind is Kind.OTHER]
            session.run(sql.create_stage(staged))
            rows = (self._source_values(files.source_rows(chunk), tried) for chunk in files.chunks)
            session.load(pa.table({sql.staged_name(t): values[t] for t in staged}) for values in rows)
            self._check_keys(session, sql)
            session.drop_stage()
            sql = self._extend(session, schema)
            session.run(sql.create_stage(sql.layout.targets))
            _merge(session, sql)

    def build(self, number: int, table: pa.Table, column: str, scratch: Path) -> Path:
        self._answer = column
        return write_flattened(scratch / f"rows-{number:06}.arrow", table, column)

    def publish(
        self,
        parts: Sequence[Path],
        scratch: Path,
        receipt: Mapping[str, Any],
        clock: Clock,
        require_current: Callable[[], None],
    ) -> None:
        schema = read_flattened(parts[0]).schema
        if not receipt["rows"] and not self._knows_keys(schema):
            return
        require_current()
        with self._session() as session:
            sql = self._extend(session, schema)
            session.run("COMMIT")  # on its own, since readers wait for as long as a change of columns is open
        lost: Counter[str] = Counter()
        with self._session() as session:
            session.run(sql.create_stage(sql.layout.targets))
            session.load(self._staged(read_flattened(part), sql, lost) for part in parts)
            self._check_keys(session, sql)
            session.lock()
            require_current()
            rewritten, added = _merge(session, sql)
            # A newer try waits for the lock, so it writes after this one.
            require_current()
            session.run("COMMIT")
        same = max(0, receipt["rows"] - added - rewritten)
        log.info(f"{self._table.name}: {counted(added, 'row')} added, {rewritten:,} rewritten, {same:,} unchanged.")
        for name, count in lost.items():
            log.warning(f"The column {name!r} cannot hold {count:,} of its values, which were written as nulls.")

    @contextmanager
    def _session(self) -> Iterator[Session]:
        try:
            with session_with(self._database, self._dialect, self._table.name) as session:
                yield session
        except Interrupted:
            raise
        except LLMError as error:
            raise type(error)(f"The table {self._table.name} was not written. {error}") from None

    def _knows_keys(self, schema: pa.Schema) -> bool:
        """A source with no rows may have no columns, or no types."""
        typed = {field.name.lower() for field in schema if kind_of(field.type) is not Kind.NULL}
        return typed.issuperset(key.lower() for key in self._table._keys)

    def _statements(self, session: Session, schema: pa.Schema) -> Statements:
        keys, database = key_names(self._table._keys, schema, self._answer), self._database
        existing, mark = session.columns(), f"{self._answer}_predicted"
        # A real answer that replaces a prediction must not keep its mark.
        if mark not in schema.names and mark.lower() in (column.name.lower() for column in existing):
            schema = schema.append(pa.field(mark, pa.bool_()))
        layout = layout_of(schema, self._answer, keys, existing, self._dialect, database.fold)
        return Statements(database.quote_table(self._table.name), layout, self._dialect, database.quote)

    def _extend(self, session: Session, schema: pa.Schema) -> Statements:
        """Create the table, or add the columns that it lacks."""
        session.lock()
        session.run(*self._statements(session, schema).extend_table())
        sql = self._statements(session, schema)
        if any(target.is_new for target in sql.layout.targets):
            raise LLMError("Another task created it at the same moment, with other columns. Try again.")
        return sql

    def _check_keys(self, session: Session, sql: Statements) -> None:
        key, layout = f"the key ({', '.join(self._table._keys)})", sql.layout
        session.run(*sql.analyze())
        alike = "The table's collation may take texts that differ by case, accents or trailing spaces for the same."
        has_text = layout.exists and any(target.column.kind is Kind.TEXT for target in layout.having(Role.KEY))
        if count := session.count(sql.count_repeated_keys()):
            advice = alike if has_text else "Each row needs its own."
            raise InputError(f"{count:,} of the values of {key} are repeated. {advice}")
        if has_text and (count := session.count(sql.count_confused_keys())):
            raise InputError(
                f"In {counted(count, 'row')}, {key} would overwrite a row that spells it differently. {alike}"
            )
        if layout.lacking and (count := session.count(sql.count_new_keys())):
            raise InputError(
                f"{counted(count, 'row is', 'rows are')} new to it, "
                f"and its column {layout.lacking[0]!r} is NOT NULL and has no default. "
                "Add that column to the source, or allow nulls."
            )

    def _source_values(self, rows: pa.Table, targets: Iterable[Target]) -> dict[Target, pa.Array]:
        """Raises if a column's own limits would lose a value."""
        columns = {}
        for target in targets:
            given, column = storable(rows[target.field.name], self._dialect), target.column
            columns[target] = values = fitted(given, column, self._dialect)
            if (target.role is Role.KEY or column.required) and given.null_count:
                what = "a key" if target.role is Role.KEY else "NOT NULL"
                raise InputError(f"The column {target.field.name!r} is {what}, but is null in some rows of the source.")
            if values.null_count > given.null_count and target.role is Role.KEY:
                raise InputError(
                    f"The key {column.name!r} ({column.declared}) cannot hold some of the source's values, "
                    f"which are too long or of another type."
                )
            if values.null_count > given.null_count:
                raise InputError(
                    f"The table's column {column.name!r} has the type {column.declared}, which cannot hold some of "
                    f"the source's values of {target.field.name!r}. Widen the column, or change the source."
                )
        return columns

    def _staged(self, rows: pa.Table, sql: Statements, lost: Counter[str]) -> pa.Table:
        """Each row that loses a value says so in its error column."""
        layout, dialect = sql.layout, self._dialect
        columns = self._source_values(rows, layout.having(Role.KEY))
        if (mark := layout.added("_predicted")) and mark.field.name not in rows.column_names:
            rows = rows.append_column(mark.field, pa.repeat(False, len(rows)))
        errors = rows[f"{self._answer}_error"].combine_chunks()
        for target in layout.having(Role.SOURCE, Role.ANSWER, Role.BILL):
            given, name = rows[target.field.name], target.column.name
            columns[target] = values = fitted(storable(given, dialect), target.column, dialect)
            if values.null_count > given.null_count:
                gone = pc.and_(given.is_valid(), values.is_null())
                lost[name] += pc.sum(gone).as_py()
                note = f"The column {name!r} cannot hold this row's value."
                noted = pc.coalesce(pc.binary_join_element_wise(errors, note, " "), note)
                errors = pc.if_else(gone.combine_chunks(), noted, errors)
        if target_of_errors := layout.added("_error"):
            columns[target_of_errors] = fitted(errors, target_of_errors.column, dialect)
        return pa.table({sql.staged_name(target): columns[target] for target in layout.targets})


def _merge(session: Session, sql: Statements) -> tuple[int, int]:
    """How many rows were rewritten and added. Unlike an upsert statement, these two need no unique index."""
    session.run(*sql.dialect.begin_merge)
    return session.change(sql.update()), 0 if sql.layout.lacking else session.change(sql.insert())
