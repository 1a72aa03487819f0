"""Tonight's rows in a temporary table, beside the rows of the table that have their keys."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.sql.changes import Found
from airflow_provider_llm._core.output.sql.columns import Kind
from airflow_provider_llm._core.output.sql.dialects import Dialect
from airflow_provider_llm._core.output.sql.layout import Role, Target, key_names, layout_of
from airflow_provider_llm._core.output.sql.session import Connector, Session
from airflow_provider_llm._core.output.sql.statements import STAGE, STAGE_NUMBERS, Statements
from airflow_provider_llm._core.output.sql.values import fitted, storable
from airflow_provider_llm._core.storage.spool import Spool
from airflow_provider_llm._core.storage.tables import numbers

BLOCK = 1 << 24  # a staged row's number is its block's times this, plus its place there
_TEXTS = ("state", "status", "error", "raw")
_FOUND = pa.schema(
    [(name, pa.string() if name in _TEXTS else pa.int64()) for name in ("number", "document", *Found._fields)]
)


def statements(connector: Connector, session: Session, schema: pa.Schema, answer: str) -> Statements:
    """For rows of that flat schema, and the table as it is now."""
    database, existing = connector.database, session.columns()
    keys = key_names(connector.table._keys, schema, answer)
    layout = layout_of(schema, answer, keys, existing, session.dialect, database.fold)
    return Statements(connector.quoted_name, layout, session.dialect, database.quote)


class Stage:
    def __init__(self, session: Session, sql: Statements, targets: Sequence[Target]) -> None:
        self._session, self._sql, self._targets = session, sql, targets
        session.run(sql.create_stage(targets))

    def load(self, block: int, values: Mapping[Target, pa.Array], documents: pa.ChunkedArray | None = None) -> None:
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

    def take(self, block: int) -> dict[int, list[Found]]:
        places, _, *columns = (column.to_pylist() for column in self._spool.take(block).columns)
        matches: dict[int, list[Found]] = defaultdict(list)
        for number, found in zip(places, map(Found, *columns), strict=True):
            if all(found[:2] != other[:2] for other in matches[number % BLOCK]):
                matches[number % BLOCK].append(found)
        return matches


def source_values(rows: pa.Table, targets: Iterable[Target], dialect: Dialect) -> dict[Target, pa.Array]:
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
