"""Gives a column of a table that we created a wider type, when tonight's values need one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.output.sql.columns import Column, Kind, kind_of
from airflow_provider_llm._core.output.sql.dialects import SIGNATURE, Dialect
from airflow_provider_llm._core.output.sql.layout import Role, column_named, new_column, role_of, takes
from airflow_provider_llm._core.output.sql.session import Connector, Session
from airflow_provider_llm._core.output.sql.values import fitted, storable

log = logging.getLogger(__name__)

_NUMBERS = {Kind.INT, Kind.FLOAT, Kind.DECIMAL}
_SPARE = "__wider"
_LEAST_SCALE = 18  # so that one change serves for most nights


def widen(
    connector: Connector,
    fields: Iterable[pa.Field],
    answer: str,
    values: Callable[[str], Iterable[pa.ChunkedArray]],
    is_unsigned_ours: bool,
) -> None:
    """`values` gives those of a source column. `is_unsigned_ours` vouches for a table that has no comment."""
    keys, quote, table = [key.lower() for key in connector.table._keys], connector.database.quote, connector.quoted_name

    def any_row(session: Session, column: Column, condition: str) -> bool:
        rows = f"SELECT 1 AS one FROM {table} WHERE {condition.format(quote(column.name))} LIMIT 1"
        return bool(session.count(f"SELECT COUNT(*) FROM ({rows}) AS r"))

    def choose(session: Session) -> list[Column]:
        existing, dialect, comment, chosen = session.columns(), session.dialect, session.comment(), []
        is_ours = SIGNATURE in comment or (is_unsigned_ours and _looks_made_by_us(existing, keys))
        if is_ours and not comment and dialect.comment:
            chosen.append(Column("", "", Kind.NULL))
        for field in fields if is_ours else ():
            role = Role.KEY if field.name.lower() in keys else role_of(field.name, answer)
            column = column_named(field.name, existing) or column_named(field.name + _SPARE, existing)
            if (
                not column
                or role in (Role.VERDICT, Role.ORIGIN)
                or not _is_plain(column)
                or kind_of(field.type) is Kind.NULL
            ):
                continue
            if column.name.lower().endswith(_SPARE) and not field.name.lower().endswith(_SPARE):
                chosen.append(column)  # a change was cut off before its last step
                continue

            def made(type_: pa.DataType, column: Column = column, role: Role = role) -> Column:
                return new_column(column.name, type_, role, len(keys), dialect)

            own = made(field.type)
            if (own.kind, own.item) == (column.kind, column.item) and (
                column.scale is None or own.scale == column.scale
            ):
                continue
            is_empty = not any_row(session, column, "{} IS NOT NULL")
            is_large = column.kind is Kind.INT and any_row(session, column, f"{{}} NOT BETWEEN {-(2**53)} AND {2**53}")
            for wider in [own] if is_empty else [column, *map(made, _wider(column, field.type, is_large, dialect))]:
                tried = () if role is Role.VALUE else values(field.name)
                if takes(wider, field.type, role, dialect) and all(_holds(wider, part, dialect) for part in tried):
                    chosen += [wider] * (wider is not column)
                    break
        return chosen

    def change(session: Session) -> None:
        session.lock()
        dialect = session.dialect
        for column in choose(session):
            name = column.name[: -len(_SPARE)] if column.name.lower().endswith(_SPARE) else column.name
            names = {"column": quote(name), "spare": quote(name + _SPARE), "type": column.declared}
            steps = [dialect.comment or ""] if not name else dialect.retype[-1 if name != column.name else 0 :]
            session.run(*(step.format(table=table, add=dialect.add_column, text=SIGNATURE, **names) for step in steps))
            if name:
                log.info(f"The column {name!r} now has the type {column.declared}, which tonight's values need.")
        session.run("COMMIT")

    if connector.run(choose):
        connector.run(change, writes=True)


def _wider(column: Column, given: pa.DataType, is_large: bool, dialect: Dialect) -> Iterator[pa.DataType]:
    """Types that hold all that the column does, the narrowest first. `is_large` is of numbers that floats round."""
    kinds = {column.kind, kind_of(given)}
    if kinds == {Kind.INT, Kind.FLOAT} and not is_large:
        yield pa.float64()
    if kinds <= _NUMBERS and column.kind is not Kind.FLOAT:
        digits, most = dialect.max_decimal
        yield pa.decimal256(digits, min(max(_LEAST_SCALE, column.scale or 0, getattr(given, "scale", 0)), most))
    if column.kind is Kind.DATE and kind_of(given) in (Kind.TIMESTAMP, Kind.INSTANT):
        yield given
    if column.kind is Kind.ARRAY is kind_of(given):
        if (column.item, kind_of(given.value_type)) == (Kind.INT, Kind.FLOAT):
            yield pa.list_(pa.float64())
        yield pa.list_(pa.string())
    yield pa.string()


def _holds(column: Column, part: pa.ChunkedArray, dialect: Dialect) -> bool:
    """Without a change, such as from "007" to 7."""
    given = storable(part, dialect)
    kept, kind = fitted(given, column, dialect), kind_of(given.type)
    if kept.null_count > given.null_count:
        return False
    may_change = (kind is Kind.TEXT and column.kind not in (Kind.TEXT, Kind.JSON)) or (kind, column.kind) == (
        Kind.FLOAT,
        Kind.DECIMAL,
    )
    return not may_change or pc.all(pc.equal(kept.cast(given.type), given), min_count=0).as_py()


def _is_plain(column: Column) -> bool:
    """Any other type was chosen by a person."""
    is_short = column.kind is Kind.INT and column.bounds is not None and column.bounds[1] < 2**63 - 1
    is_narrow = (
        column.kind is Kind.DECIMAL
        and column.bounds is not None
        and column.bounds[1] * 10 ** (column.scale or 0) < 10**38
    )
    return not (is_short or is_narrow or column.generated or column.kind in (Kind.VECTOR, Kind.OTHER))


def _looks_made_by_us(existing: Sequence[Column], keys: Sequence[str]) -> bool:
    def is_as_ours(column: Column) -> bool:
        is_key = column.name.lower() in keys
        return _is_plain(column) and not column.has_default and (is_key or not (column.required or column.pattern))

    return all(map(is_as_ours, existing))
