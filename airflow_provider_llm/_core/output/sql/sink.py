"""An SQLTable as a destination."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import UTC, datetime, timedelta
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.results import PREDICTED
from airflow_provider_llm._core.contract.sql import Database, SQLTable
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.folder_lock import HasLeft, Owner
from airflow_provider_llm._core.output.sink import Delivery, Sink, flattened, read_flattened, write_flattened
from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.changes import Action, writer_name
from airflow_provider_llm._core.output.sql.columns import Column, Kind, kind_of
from airflow_provider_llm._core.output.sql.digests import cells, digests
from airflow_provider_llm._core.output.sql.layout import Role, column_named, new_column, role_of
from airflow_provider_llm._core.output.sql.merge import Merge, StagingTable, require_room, source_values, statements
from airflow_provider_llm._core.output.sql.review import MARKS
from airflow_provider_llm._core.output.sql.session import Connector, Session
from airflow_provider_llm._core.output.sql.statements import STAGE, Statements
from airflow_provider_llm._core.output.sql.values import lost_rows
from airflow_provider_llm._core.output.sql.widening import widen
from airflow_provider_llm._core.planning.plan import PlanFiles, Reading
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import StoredTable, write_table

log = logging.getLogger(__name__)

_INSTANT = pa.timestamp("us", "UTC")
_EPOCH = datetime.fromtimestamp(0, UTC)


class TableSink(Sink):
    takes_files = False

    def __init__(self, table: SQLTable, database: Database) -> None:
        self.spelling = str(table)
        self.connector = Connector(table, database)
        self.reading: Reading | None = None  # for a plan that was made without this table in view
        self._table, self._answer = table, ""
        self._files: PlanFiles | None = None
        self._marks: Iterator[pa.Table] = iter(())
        self._chunk = self._outcomes = MARKS.empty_table()
        self._columns: list[Column] | None = None
        self._remembered = 0

    @property
    def takes_failed_runs(self) -> bool:  # type: ignore[override]
        return self._reading.incremental

    def begin_reading(self, **facts: Any) -> Reading:
        """Of a source that is read from now on."""
        unknown = {
            "writer": writer_name(digest(""), is_task=False),
            "run": digest(new_id())[:6],
            "settings": states.NOTHING,
        }
        at, self._columns = self.connector.run(lambda session: (session.now(), session.columns()))
        return Reading(table=self.spelling, keys=self._table._keys, at=at, **unknown | facts)

    def check(self, source: Location | None, work_dir: Location | None) -> None:
        """`begin_reading` opens the database before the source is read."""

    def reserve(self, comer: Owner | None, clock: Clock, has_left: HasLeft = lambda owner: False) -> None:
        """`admit` has proved it, and mapped instances may share a table."""

    def expect(self, files: PlanFiles) -> None:
        if files.plan.reading and files.plan.reading.table == self.spelling:
            self.reading, self._files = files.plan.reading, files
            self._marks = filter(len, (files.read("marks", chunk) for chunk in files.chunks))
        elif self._table.delete_missing:
            raise InputError(
                "delete_missing must be known when the source is read. Give the create task one results task, whose "
                "table's name does not depend on that task or on an XCom."
            )

    def admit(self, files: PlanFiles, output: pa.Schema, column: str) -> None:
        """Try the source's rows, then rehearse the whole write with no rows and undo it."""
        self.expect(files)
        self._answer = column
        schema = self._schema(flattened(pa.Table.from_batches([], output), column).schema, files.plan.rows)
        if schema is None:
            return

        def carried(chunk: int, names: Sequence[str]) -> pa.Table:
            rows = files.source_rows(chunk, names)
            return rows.filter(files.read("marks", chunk, ["carries"])["carries"]) if self._files else rows

        def rehearse(session: Session) -> None:
            sql = statements(self.connector, session, schema, column)
            _require_no_answers_of_the_users(session, sql)
            keys = sql.layout.having(Role.KEY)
            tried = keys + [target for target in sql.layout.having(Role.SOURCE) if not target.is_new]
            # Only the database can tell whether a text is one of its own special values.
            staged = keys + [target for target in tried[len(keys) :] if target.column.kind is Kind.OTHER]
            stage, new_rows = StagingTable(session, sql, staged), 0
            for chunk in files.chunks if files.plan.rows else ():
                values = source_values(carried(chunk, [t.field.name for t in tried]), tried, session.dialect)
                if not self._files or staged != keys:  # the keys of a plan with marks have been tried
                    stage.load(chunk, values)
                if self._files:
                    new_rows += pc.sum(pc.invert(files.read("marks", chunk, ["had"])["had"]), min_count=0).as_py()
            if not self._files:
                stage.check_keys()
            require_room(sql, new_rows)
            session.drop(STAGE)
            sql, reading = self._extend(session, schema), self._reading
            actions = {Action.UPDATE: True, Action.UPDATE_ALL: reading.carries}
            actions |= {
                Action.INSERT: reading.carries and not sql.layout.lacking,
                Action.DELETE: reading.other_chunks > 0,
            }
            with scratch_folder() as scratch:
                Merge(session, sql, reading, scratch).carry_out(action for action in actions if actions[action])

        self.widen(schema, column, lambda name: (carried(chunk, [name])[name] for chunk in files.chunks))
        self.connector.run(rehearse, writes=True)

    def widen(self, fields: pa.Schema, answer: str, values: Callable[[str], Iterator[pa.ChunkedArray]]) -> None:
        names = {column.name.lower() for column in self.columns()}
        has_old_answers = f"{answer}_reused".lower() in names and f"{answer}_state".lower() not in names
        if widen(
            self.connector, self.columns(), fields, answer, values, has_old_answers and self._reading.reads == "no"
        ):
            self._columns = None

    def misfits(self, values: pa.Array, outcomes: pa.Table, column: str) -> dict[int, str]:
        self._outcomes, flat, dialect = outcomes, flattened(pa.table({column: values}), column), self.connector.dialect
        reasons: dict[int, str] = {}
        for field, given in zip(flat.schema, flat.columns, strict=True):
            kept_in = column_named(field.name, self.columns()) or new_column(
                field.name, field.type, Role.VALUE, 1, dialect
            )
            reason = f"The table's column {kept_in.name!r} ({kept_in.declared}) cannot hold this answer."
            reasons |= dict.fromkeys(lost_rows(given, kept_in, dialect), reason)
        return reasons

    def build(self, number: int, table: pa.Table, column: str, scratch: Path) -> Path:
        self._answer, file = column, scratch / f"rows-{number:06}.arrow"
        marks = self._marks_of(table)
        standings, remembered = _standings(table[f"{column}_status"], self._outcomes, marks)
        self._remembered += remembered * self._reading.incremental
        write_table(file.with_suffix(".parquet"), marks.append_column("standing", standings))
        return write_flattened(file, table, column)

    def figures(self, receipt: Mapping[str, Any]) -> dict[str, Any]:
        counts = dict.fromkeys(("added", "rewritten", "deleted", "left"), 0) | {"unchanged": self._reading.unchanged}
        return counts | {"remembered_failures": self._remembered, "earlier_rows": self._reading.earlier_rows}

    def publish(self, delivery: Delivery) -> Mapping[str, Any]:
        figures, reading = self.figures(delivery.receipt), self._reading
        schema = self._schema(read_flattened(delivery.parts[0]).schema, delivery.receipt["rows"])

        def extend(session: Session) -> Statements:
            assert schema is not None
            delivery.clock.check()
            if not self._files:
                _require_no_answers_of_the_users(session, statements(self.connector, session, schema, self._answer))
            sql = self._extend(session, schema)
            session.run("COMMIT")  # on its own, since readers wait for as long as a change of columns is open
            return sql

        def write(session: Session) -> Merge:
            delivery.clock.check()
            merge = Merge(session, sql, reading, delivery.scratch)
            for number in range(reading.other_chunks if self._files else 0):
                merge.add_others(self._files.read("others", number))  # type: ignore[union-attr]
            for part in delivery.parts if delivery.receipt["rows"] else ():
                marks = StoredTable(Location.local(part.with_suffix(".parquet")), "").read()
                if was_absent:  # it was dropped since the source was read, which is no word on any one row
                    marks = marks.set_column(
                        MARKS.names.index("had"), "had", pc.and_(marks["had"], reading.reads != "no")
                    )
                merge.add_rows(self._completed(read_flattened(part)), marks)
            merge.write(delivery.require_current)
            return merge

        if schema is not None:
            delivery.require_current()
            was_absent = not self.columns()
            sql = self.connector.run(extend, writes=True)
            merge = self.connector.run(write, writes=True)
            figures |= {name: figures[name] + count for name, count in merge.figures.items()}
            for name, count in merge.lost.items():
                log.warning(f"The column {name!r} cannot hold {count:,} of its values, which were written as nulls.")
        log.info(f"{self._table.name}: {changes_in_words(figures)}.")
        return figures

    @property
    def _reading(self) -> Reading:
        self.reading = self.reading or self.begin_reading()
        return self.reading

    def columns(self) -> list[Column]:
        if self._columns is None:
            self._columns = self.connector.run(Session.columns)
        return self._columns

    def _schema(self, output: pa.Schema, rows: int) -> pa.Schema | None:
        """Of what is written to the table. None if nothing is."""
        reading, answer, keys = self._reading, self._answer, [key.lower() for key in self._table._keys]
        fields = [
            f for f in output if reading.carries or f.name.lower() in keys or role_of(f.name, answer) is not Role.SOURCE
        ]
        if not rows:
            # A source with no rows may have no columns, or no types.
            typed = {field.name.lower() for field in output if kind_of(field.type) is not Kind.NULL}
            if not reading.other_chunks and (self.columns() or not typed.issuperset(keys)):
                return None
            fields = list(output)
            if reading.other_chunks:
                own = [field for field in output if role_of(field.name, answer) in (Role.VERDICT, Role.ORIGIN)]
                fields = [*(pa.field(key, pa.null()) for key in self._table._keys), *own]
        # A real answer that replaces a prediction must not keep its mark.
        if f"{answer}_predicted" not in output.names and column_named(f"{answer}_predicted", self.columns()):
            fields.append(pa.field(f"{answer}_predicted", pa.bool_()))
        return pa.schema([*fields, (f"{answer}_at", _INSTANT), (f"{answer}_state", pa.string())])

    def _completed(self, rows: pa.Table) -> pa.Table:
        at = pa.scalar(_EPOCH + timedelta(microseconds=self._reading.at), _INSTANT)
        for name, value in {f"{self._answer}_at": at, f"{self._answer}_predicted": False}.items():
            rows = rows if name in rows.column_names else rows.append_column(name, pa.repeat(value, len(rows)))
        return rows

    def _marks_of(self, table: pa.Table) -> pa.Table:
        """The output comes in the plan's order, and no piece of it spans two chunks."""
        if self._files:
            held = self._chunk if len(self._chunk) else next(self._marks, self._chunk)
            self._chunk = held[len(table) :]
            return held[: len(table)]
        names = sorted(name for name in table.column_names if role_of(name, self._answer) is Role.SOURCE)
        values = digests([cells(table[name]) for name in names], len(table), names)
        is_own = self._reading.reads == "only"
        same = {"version": "", "request": states.NOTHING, "chunks": 1, "had": is_own, "carries": not is_own}
        blank = {field.name: False if field.type == pa.bool_() else 0 for field in MARKS}
        columns = {name: pa.repeat(value, len(table)) for name, value in (blank | same).items()}
        return pa.table(columns | {"values": values, "asked": values}).cast(MARKS)

    def _extend(self, session: Session, schema: pa.Schema) -> Statements:
        """Create the table, or add the columns that it lacks."""
        session.lock()
        session.run(*statements(self.connector, session, schema, self._answer).extend_table())
        sql = statements(self.connector, session, schema, self._answer)
        if any(target.is_new for target in sql.layout.targets):
            raise LLMError("Another task created it at the same moment, with other columns. Try again.")
        return sql


def changes_in_words(figures: Mapping[str, Any]) -> str:
    words = f"{counted(figures['added'], 'row')} added, {figures['rewritten']:,} rewritten"
    words += f", {figures['unchanged']:,} unchanged"
    words += f", {figures['deleted']:,} deleted" * bool(figures["deleted"])
    left = f", {figures['left']:,} left as they were, since a later run wrote them or they were deleted meanwhile"
    return words + left * bool(figures["left"])


def _standings(statuses: pa.ChunkedArray, outcomes: pa.Table, marks: pa.Table) -> tuple[pa.Array, int]:
    """Where each row stands after tonight, and how many of the failures are those of earlier nights."""

    def flag(name: str) -> pa.Array:
        return outcomes[name].fill_null(False) if name in outcomes.column_names else pa.repeat(False, len(outcomes))

    stored, failed = outcomes["status"], pc.invert(pc.is_in(statuses, pa.array(["ok", "skipped"])))
    is_own_fault = pc.and_(flag("final"), pc.equal(stored, statuses).fill_null(False))
    standings = pc.case_when(
        pc.make_struct(
            pc.and_(failed, pc.or_(is_own_fault, marks["unreadable"])),
            failed,
            pc.equal(stored, PREDICTED),
            field_names=list("abc"),
        ),
        states.FAILED,
        states.AGAIN,
        states.PREDICTED,
        states.ANSWERED,
    )
    is_passing = pc.and_(flag("retry"), pc.equal(statuses, "error"))
    is_reused = pc.and_not(pc.and_(is_own_fault, stored.is_valid()), flag("own"))
    remembered = pc.and_(failed, pc.or_(is_reused, pc.and_not(marks["failed_before"], is_passing)))
    return standings, pc.sum(remembered, min_count=0).as_py()


def _require_no_answers_of_the_users(session: Session, sql: Statements) -> None:
    layout = sql.layout
    if not layout.existing or (layout.found("_state") and session.count(sql.any_row(sql.is_stated))):
        return
    suspects = [layout.found("_at"), layout.found("_state")]
    if not session.count(sql.any_row(sql.is_unstated)):
        suspects += [target.column for target in layout.having(Role.VALUE) if not target.is_new]
        suspects += map(layout.found, ("", "_error", "_raw", "_model"))
    for column in filter(None, suspects):
        if not column.generated and session.count(sql.any_row(f"{sql.is_filled(column)} AND {sql.status_kind} < 2")):
            raise InputError(
                f"Its column {column.name!r} holds values that this provider did not write, and they would be "
                "overwritten. Set output_column to another name."
            )
