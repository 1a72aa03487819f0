"""Gives a column of a table that we created a wider type, when tonight's values need one."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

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


class _Widening(NamedTuple):
    field: pa.Field
    role: Role
    column: Column
    own: Column  # as it would be created for tonight's values


def widen(
    connector: Connector,
    existing: Sequence[Column],
    fields: Iterable[pa.Field],
    answer: str,
    values: Callable[[str], Iterable[pa.ChunkedArray]],
    is_unsigned_ours: bool,
) -> bool:
    """Whether a column changed. `values` gives those of a source column.

    `is_unsigned_ours` says that we wrote the table before we signed our tables, and may have created it.
    """
    keys, quote, table = [key.lower() for key in connector.table._keys], connector.database.quote, connector.quoted_name
    adopts = is_unsigned_ours and _looks_made_by_us(existing, keys)

    def any_row(session: Session, column: Column, condition: str) -> bool:
        rows = f"SELECT 1 AS one FROM {table} WHERE {quote(column.name)} {condition} LIMIT 1"
        return bool(session.count(f"SELECT COUNT(*) FROM ({rows}) AS r"))

    def chosen(session: Session, need: _Widening) -> Column:
        (field, role, column, own), dialect = need, session.dialect
        if not any_row(session, column, "IS NOT NULL"):
            return own
        is_large = column.kind is Kind.INT and any_row(session, column, f"NOT BETWEEN {-(2**53)} AND {2**53}")
        types = _wider(column, field.type, is_large, dialect)
        for wider in [column, *(new_column(column.name, type_, role, len(keys), dialect) for type_ in types)]:
            tried = () if role is Role.VALUE else values(field.name)
            if takes(wider, field.type, role, dialect) and all(_holds(wider, part, dialect) for part in tried):
                return wider
        return column

    def change(session: Session) -> bool:
        session.lock()
        dialect, comment, changed = session.dialect, session.comment(), False
        if adopts and not comment and dialect.comment:
            session.run(dialect.comment.format(table=table, text=SIGNATURE))

        def run(steps: Sequence[str], name: str, declared: str = "") -> None:
            names = {"column": quote(name), "spare": quote(name + _SPARE), "type": declared}
            session.run(*(step.format(table=table, add=dialect.add_column, **names) for step in steps))

        for name in _cut_off(session.columns()):
            run(dialect.retype[-1:], name)
        for need in _needs(session.columns(), fields, keys, answer, dialect) if adopts or SIGNATURE in comment else ():
            if (wider := chosen(session, need)) is not need.column:
                run(dialect.retype, wider.name, wider.declared)
                log.info(f"The column {wider.name!r} now has the type {wider.declared}, which tonight's values need.")
                changed = True
        session.run("COMMIT")
        return changed

    is_due = adopts or _cut_off(existing) or any(_needs(existing, fields, keys, answer, connector.dialect))
    return bool(existing and is_due and (connector.run(change, writes=True) or _cut_off(existing)))


def _needs(
    existing: Sequence[Column], fields: Iterable[pa.Field], keys: Sequence[str], answer: str, dialect: Dialect
) -> Iterator[_Widening]:
    """The columns whose type is not the one that tonight's values would get."""
    for field in fields:
        role = Role.KEY if field.name.lower() in keys else role_of(field.name, answer)
        column = column_named(field.name, existing)
        if column and _is_plain(column) and role not in (Role.VERDICT, Role.ORIGIN) and field.type != pa.null():
            own = new_column(column.name, field.type, role, len(keys), dialect)
            if (own.kind, own.item) != (column.kind, column.item) or column.scale not in (None, own.scale):
                yield _Widening(field, role, column, own)


def _cut_off(existing: Sequence[Column]) -> list[str]:
    """Columns whose change was killed before its last step, in a database that cannot undo one."""
    names = (column.name.removesuffix(_SPARE) for column in existing if column.name.endswith(_SPARE))
    return [name for name in names if not column_named(name, existing)]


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
    is_parsed = kind is Kind.TEXT and column.kind not in (Kind.TEXT, Kind.JSON)
    may_change = is_parsed or (kind is Kind.FLOAT and column.kind is Kind.DECIMAL)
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
