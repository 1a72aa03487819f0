"""Writes a night in one transaction: stage the rows, decide about each, and carry that out."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from hashlib import sha256
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.sql import changes
from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.changes import Action, Change, StoredRow, Untouched, Value, WorkedRow
from airflow_provider_llm._core.output.sql.columns import Column, Kind
from airflow_provider_llm._core.output.sql.dialects import Dialect
from airflow_provider_llm._core.output.sql.digests import cells, digests
from airflow_provider_llm._core.output.sql.layout import Role, TargetColumn, key_names, layout_of
from airflow_provider_llm._core.output.sql.session import Connector, Contended, Session
from airflow_provider_llm._core.output.sql.state import RowState, WriterEntry
from airflow_provider_llm._core.output.sql.statements import DECISION_TEXTS, DECISIONS, STAGE, STAGE_NUMBERS, Statements
from airflow_provider_llm._core.output.sql.values import fitted, storable
from airflow_provider_llm._core.planning.plan import Reading
from airflow_provider_llm._core.storage.spool import Spool
from airflow_provider_llm._core.storage.tables import numbers

_TEXTS = ("standing", "values", "asked", "request", "answer", "outcome", "chunks", "version", "status", "error", "raw")
_FLAGS = ("had", "carries", "unreadable", "unasked")
# A row that is not worked on has only the chunks, the version and the document. Without a version, it is to be deleted.
_FACTS = pa.schema(
    [*((name, pa.string()) for name in _TEXTS), *((name, pa.bool_()) for name in _FLAGS), ("document", pa.int64())]
)
_TAG = 4
_ABSENT: Sequence[StoredRow | None] = [None]

BLOCK = 1 << 24  # a staged row's number is its block's times this, plus its place there
_FOUND_TEXTS = ("state", "status", "error", "raw")
_FOUND = pa.schema(
    [(name, pa.string() if name in _FOUND_TEXTS else pa.int64()) for name in ("number", "document", *StoredRow._fields)]
)


class Merge:
    def __init__(self, session: Session, sql: Statements, reading: Reading, scratch: Path) -> None:
        self.figures = Counter(dict.fromkeys(("unchanged", "added", "rewritten", "deleted", "left"), 0))
        self.lost: Counter[str] = Counter()  # by column, the values that it could not hold
        self._session, self._sql, self._reading, self._scratch = session, sql, reading, scratch
        self._stage, self._facts = StagingTable(session, sql, sql.staged), Spool(_FACTS, scratch)
        self._blocks, self._decisions = count(), count()
        self._fields = "".join(sorted(_tag(target.column) for target in sql.layout.having(Role.VALUE)))
        self._decided: Counter[Action] = Counter()
        self._later_documents: set[int] = set()
        session.run(sql.create_decisions())

    def add_rows(self, rows: pa.Table, marks: pa.Table) -> None:
        """Rows of the output, flat. Each one that loses a value says so in its error column."""
        layout, dialect, answer = self._sql.layout, self._sql.dialect, self._sql.layout.answer
        values = source_values(rows, layout.having(Role.KEY), dialect)
        errors, carried = rows[f"{answer}_error"].combine_chunks(), pc.indices_nonzero(marks["carries"])
        for target in layout.having(Role.SOURCE, Role.VALUE, Role.ORIGIN):
            given, name = rows[target.field.name], target.column.name
            if target.role is Role.SOURCE and len(carried) < len(rows):
                given = given.take(carried.take(pc.index_in(pa.array(range(len(rows)), pa.uint64()), carried)))
            values[target] = kept = fitted(storable(given, dialect), target.column, dialect)
            if kept.null_count > given.null_count:
                gone = pc.and_(given.is_valid(), kept.is_null())
                self.lost[name] += pc.sum(gone).as_py()
                note = f"The column {name!r} cannot hold this row's value."
                noted = pc.coalesce(pc.binary_join_element_wise(errors, note, " "), note)
                errors = pc.if_else(gone.combine_chunks(), noted, errors)
        fields = sorted(target.field.name for target in layout.having(Role.VALUE))
        origin = [rows[f"{answer}{suffix}"] for suffix in ("_status", "_raw", "_model")]
        facts = {
            "answer": digests([cells(rows[name]) for name in fields], len(rows), fields),
            "outcome": digests(
                list(map(cells, [*origin, errors, marks["standing"]])), len(rows), [self._reading.writer[0]]
            ),
            "status": origin[0],
            "raw": origin[1],
            "error": errors,
        }
        self._add(values, facts | {name: marks[name] for name in _FACTS.names if name not in facts})

    def add_others(self, others: pa.Table) -> None:
        keys = self._sql.layout.having(Role.KEY)
        by_key = {name.lower(): others[f"k{at}"] for at, name in enumerate(self._reading.keys)}
        rows = pa.table({target.field.name: by_key[target.field.name.lower()] for target in keys})
        facts = {name: others[name] for name in ("chunks", "version", "document")}
        self._add(source_values(rows, keys, self._sql.dialect), facts)

    def write(self, require_current: Callable[[], None]) -> None:
        session, sql, reading = self._session, self._sql, self._reading
        self._stage.check_keys()
        session.lock()
        require_current()
        matches = Matches(self._noting_later(self._stage.found(self._scratch, reading.version_column)), self._scratch)
        session.load(DECISIONS, (self._decide(block, facts, matches.take(block)) for block, facts in self._facts))
        require_room(sql, self._decided[Action.INSERT])
        session.run(*sql.analyze(DECISIONS))
        self.carry_out(self._decided)
        # A newer try waits for the lock, so it writes after this one.
        require_current()
        session.run("COMMIT")
        if self.figures["added"] and not sql.dialect.enforces_keys:
            session.run(sql.delete_doubles(), "COMMIT")

    def carry_out(self, actions: Iterable[Action]) -> None:
        """Unlike an upsert statement, these need no unique index."""
        session, sql, reading, wanted = self._session, self._sql, self._reading, set(actions)
        session.run(*sql.dialect.begin_merge)
        steps = {
            Action.DELETE: ("deleted", sql.delete()),
            Action.UPDATE: ("rewritten", sql.update(Action.UPDATE, reading.version_column)),
            Action.UPDATE_ALL: ("rewritten", sql.update(Action.UPDATE_ALL, reading.version_column)),
            Action.INSERT: ("added", sql.insert()),
        }
        for action, (figure, statement) in steps.items():
            # Where writers have no lock to wait on, an update takes the table's.
            if action in wanted or (action is Action.UPDATE and not sql.dialect.lock):
                missed = max(self._decided[action] - session.change(statement), 0)
                if missed and not sql.dialect.lock:
                    raise Contended("Another task wrote the same rows meanwhile. Try again.")
                missed = min(missed, self.figures[figure])
                self.figures.update({figure: -missed, "left": missed})
        if Action.UPDATE in wanted and (follow := sql.follow_version(reading.version_column, reading.query)):
            session.run(follow)

    def _add(self, values: dict[Any, pa.Array], facts: dict[str, Any]) -> None:
        block, rows = next(self._blocks), len(facts["document"])
        self._stage.load(block, values, facts["document"])
        facts["chunks"] = pc.utf8_lpad(facts["chunks"].cast(pa.string()), 8, "0")
        table = pa.table([facts.get(name, pa.nulls(rows)) for name in _FACTS.names], _FACTS.names)
        self._facts.add(table.cast(_FACTS), pa.repeat(block, rows))

    def _noting_later(self, found: Iterable[pa.Table]) -> Iterator[pa.Table]:
        """A document's chunks all come from one read, so a later one of them speaks for the rest."""
        for table in found:
            if self._reading.split:
                for document, text in zip(table["document"].to_pylist(), table["state"].to_pylist(), strict=True):
                    if states.parsed(text, False, self._reading).is_later_than(self._reading):
                        self._later_documents.add(document)
            yield table

    def _decide(self, block: int, facts: pa.Table, matches: dict[int, list[StoredRow]]) -> pa.Table:
        reading, layout, lines = self._reading, self._sql.layout, []
        retired, figures = layout.retired, self.figures
        for place, fact in enumerate(zip(*(column.to_pylist() for column in facts.columns), strict=True)):
            standing, *digested, status, error, raw, had, carries, unreadable, unasked, document = fact
            row = None
            if standing:
                entry = WriterEntry(reading.writer, standing, reading.run, reading.settings, *digested)
                row = WorkedRow(entry, status, error, raw, had, carries, unreadable, unasked)
            chunks, version = digested[-2:]
            outcome = "left" if row else None
            for found in matches.get(place, _ABSENT):
                state = found and states.parsed(found.state, found.unstated, reading)
                change = (
                    Untouched if document in self._later_documents else self._change(row, chunks, version, found, state)
                )
                if change is Untouched:
                    continue
                outcome = "unchanged" if row and outcome == "left" else outcome
                if isinstance(change, Change):
                    self._decided[change.action] += 1
                    outcome = _FIGURES[change.action] if change.shows else outcome
                    lines.append(self._line(block * BLOCK + place, change, version, found, state, retired))
            if outcome:
                figures[outcome] += 1
        return self._decisions_of(lines)

    def _change(
        self, row: WorkedRow | None, chunks: str, version: str | None, found: StoredRow | None, state: RowState | None
    ) -> Change | type[Untouched] | None:
        if found is None or state is None:
            return changes.insertion(row, self._reading, self._fields) if row else None
        if state.is_later_than(self._reading):
            return Untouched
        if row:
            return changes.update(row, found, state, self._reading, self._fields)
        if version is None:
            return changes.deletion(state, self._reading)
        return changes.restamp(version, chunks, found, state, self._reading)

    def _line(
        self,
        number: int,
        change: Change,
        version: str | None,
        found: StoredRow | None,
        state: RowState | None,
        retired: Sequence[Column],
    ) -> tuple[Any, ...]:
        follows = found and found.version is not None and version == f"{self._reading.query}{found.version}"
        clears = [int(change.value is Value.SET and _is_ours(column, found, state)) for column in retired]
        numbers = (
            number,
            int(change.action),
            int(change.value),
            int(change.origin),
            found.version if found and follows else None,
        )
        old = (found.status, found.state) if found else (None, None)
        return (next(self._decisions), *numbers, *clears, change.status, change.error, change.state, *old)

    def _decisions_of(self, lines: list[tuple[Any, ...]]) -> pa.Table:
        sql = self._sql
        names = [*sql.decision_numbers, *DECISION_TEXTS]
        columns = {}
        for name, values in zip(names, zip(*lines, strict=True) if lines else [()] * len(names), strict=True):
            if name not in DECISION_TEXTS:
                columns[name] = pa.array(values, pa.int64())
                continue
            column, texts = sql.layout.added(DECISION_TEXTS[name]).column, pa.array(values, pa.string())
            if name == "NEW_ERROR" and column.length:
                texts = pc.utf8_slice_codeunits(texts, 0, column.length)
            columns[name] = fitted(texts, column, sql.dialect)
        return pa.table(columns)


_FIGURES = {
    Action.INSERT: "added",
    Action.UPDATE: "rewritten",
    Action.UPDATE_ALL: "rewritten",
    Action.DELETE: "deleted",
}


def _tag(column: Column) -> str:
    return sha256(column.name.lower().encode()).hexdigest()[:_TAG]


def _is_ours(column: Column, found: StoredRow | None, state: RowState | None) -> bool:
    """Whether we wrote this row's value of a column that the answer no longer has. A user's may be named alike."""
    if not found or not state:
        return False
    if state.entries:
        return _tag(column) in (state.fields[at : at + _TAG] for at in range(0, len(state.fields), _TAG))
    field, raw = column.name.lower().partition("__")[2], (found.raw or "").lower()
    return bool(raw) and (f'"{field}"' in raw if field else "{" not in raw or '"label"' in raw)


def statements(connector: Connector, session: Session, schema: pa.Schema, answer: str) -> Statements:
    """For rows of that flat schema, and the table as it is now."""
    database, existing = connector.database, session.columns()
    keys = key_names(connector.table._keys, schema, answer)
    layout = layout_of(schema, answer, keys, existing, session.dialect, database.fold)
    return Statements(connector.quoted_name, layout, session.dialect, database.quote)


class StagingTable:
    def __init__(self, session: Session, sql: Statements, targets: Sequence[TargetColumn]) -> None:
        self._session, self._sql, self._targets = session, sql, targets
        session.run(sql.create_stage(targets))

    def load(
        self, block: int, values: Mapping[TargetColumn, pa.Array], documents: pa.ChunkedArray | None = None
    ) -> None:
        """A column without `values` is null."""
        count, dialect = len(next(iter(values.values()))), self._sql.dialect
        own = [numbers(block * BLOCK, count), pa.repeat(0, count) if documents is None else documents]
        columns = [values[t] if t in values else fitted(pa.nulls(count), t.column, dialect) for t in self._targets]
        names = [*STAGE_NUMBERS, *map(self._sql.staged_name, self._targets)]
        self._session.load(STAGE, [pa.table([*own, *columns], names)])

    def check_keys(self) -> None:
        session, sql, keys = self._session, self._sql, self._sql.layout.having(Role.KEY)
        key = f"the key ({', '.join(target.field.name for target in keys)})"
        session.run(*sql.analyze())
        alike = "The table's collation may take texts that differ by case, accents or trailing spaces for the same."
        has_text = sql.layout.existing and any(target.column.kind is Kind.TEXT for target in keys)
        if count := session.count(sql.count_repeated_keys()):
            advice = alike if has_text else "Each row needs its own."
            raise InputError(f"{count:,} of the values of {key} are repeated. {advice}")
        if has_text and (count := session.count(sql.count_confused_keys())):
            raise InputError(
                f"In {counted(count, 'row')}, {key} would overwrite a row that spells it differently. {alike}"
            )

    def found(self, scratch: Path, version_column: str | None = None) -> Iterator[pa.Table]:
        if self._sql.layout.existing:
            for batch in self._session.fetch(self._sql.look_up(version_column), scratch):
                yield pa.table(batch.columns, _FOUND.names).cast(_FOUND)


class Matches:
    """What a stage found, by block and place. A table without a unique key can have several rows for one."""

    def __init__(self, found: Iterable[pa.Table], scratch: Path) -> None:
        self._spool = Spool(_FOUND, scratch)
        for table in found:
            self._spool.add(table, pc.divide(table["number"], BLOCK))

    def take(self, block: int) -> dict[int, list[StoredRow]]:
        places, _, *columns = (column.to_pylist() for column in self._spool.take(block).columns)
        matches: dict[int, list[StoredRow]] = defaultdict(list)
        for number, found in zip(places, map(StoredRow, *columns), strict=True):
            if all(found[:2] != other[:2] for other in matches[number % BLOCK]):
                matches[number % BLOCK].append(found)
        return matches


def source_values(rows: pa.Table, targets: Iterable[TargetColumn], dialect: Dialect) -> dict[TargetColumn, pa.Array]:
    """Raises if a column's own limits would lose a value."""
    columns = {}
    for target in targets:
        given, column = storable(rows[target.field.name], dialect), target.column
        columns[target] = values = fitted(given, column, dialect)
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


def require_room(sql: Statements, new_rows: int) -> None:
    if new_rows and sql.layout.lacking:
        raise InputError(
            f"{counted(new_rows, 'row is', 'rows are')} new to it, "
            f"and its column {sql.layout.lacking[0]!r} is NOT NULL and has no default. "
            "Add that column to the source, or allow nulls."
        )
