"""What a row would hold if it were alone in its source, so that its prompt does not depend on the other rows.

A column has one type: beside 0.5, the integer 1 is stored as 1.0, and an object gains the keys of all the others.
A reader therefore adds a hidden column with the values as they were given, which only the prompt sees.
"""

from __future__ import annotations

import pickle
import secrets
from collections.abc import Collection, Iterable, Sequence
from contextlib import suppress
from datetime import date, time, timedelta
from functools import lru_cache
from typing import Any, Self

import pyarrow as pa

from airflow_provider_llm._core.sources.columns import folded
from airflow_provider_llm._core.sources.inference import InferredType, ShapeError
from airflow_provider_llm._core.storage.values import python_values

# These columns hold pickles, so no file may be able to name one.
_HIDDEN = f"own{secrets.token_hex(16)}"
LAYOUT = pa.field(_HIDDEN, pa.large_binary())  # which columns the row has, and in what order
_AS_GIVEN = (str, bool, bytes, type(None))


class Sparse(dict[str, Any]):
    """An object in which a key that only other rows have is null, but is not listed."""

    _absent: Collection[str] = ()

    def lacking(self, names: Collection[str]) -> Self:
        self._absent = names
        return self

    def __missing__(self, name: str) -> Any:
        if name not in self._absent:
            raise KeyError(name)


def is_hidden(name: str) -> bool:
    return name.startswith(_HIDDEN)


def own_field(name: str) -> pa.Field:
    return LAYOUT.with_name(f"{_HIDDEN}.{name}")


def without_own(table: pa.Table) -> pa.Table:
    return table.drop_columns(list(filter(is_hidden, table.column_names)))


def own_column(values: Iterable[Any]) -> pa.Array:
    """Null where the table's value will do."""

    def packed(value: Any) -> bytes | None:
        if value is not None and not isinstance(value, str):
            with suppress(pickle.PicklingError, TypeError, AttributeError):
                return pickle.dumps(value)
        return None

    return pa.array(list(map(packed, values)), LAYOUT.type)


def layout_column(rows: Iterable[Iterable[str]], columns: Sequence[str]) -> pa.Array:
    """`rows` gives the names that each row has."""

    @lru_cache(1_000)
    def packed(names: tuple[str, ...]) -> bytes | None:
        return None if list(names) == columns else pickle.dumps((names, set(columns).difference(names)))

    return pa.array([packed(tuple(row)) for row in rows], LAYOUT.type)


def has_own(table: pa.Table, name: str) -> bool:
    hidden = own_field(name).name
    return hidden in table.schema.names and table[hidden].null_count < len(table)


def own_values(table: pa.Table, name: str) -> list[Any]:
    values, type_ = python_values(table[name]), table.schema.field(name).type
    for place, packed in enumerate(table[own_field(name).name].to_pylist() if has_own(table, name) else ()):
        if packed:
            with suppress(ShapeError):
                values[place] = _sparse(_alone(pickle.loads(packed)), type_)
    return values


def own_layouts(table: pa.Table) -> list[tuple[list[str], set[str]] | None]:
    """For each row, its columns in its own order, and those that it lacks. None if it has the table's."""
    columns = [name for name in table.column_names if not is_hidden(name)]

    @lru_cache(1_000)
    def unpacked(packed: bytes) -> tuple[list[str], set[str]]:
        names, lacking = pickle.loads(packed)
        # An earlier file may have spelled a name otherwise, and a folder or a split may have added columns.
        ranks = {spelling: rank for rank, name in enumerate(names) for spelling in (folded(name), name)}
        absent = {name for name in columns if name in lacking and name not in names}
        present = (name for name in columns if name not in absent)
        return sorted(present, key=lambda name: ranks.get(name, ranks.get(folded(name), len(names)))), absent

    layouts = table[LAYOUT.name].to_pylist() if LAYOUT.name in table.schema.names else [None] * len(table)
    return [packed and unpacked(packed) for packed in layouts]


def _alone(value: Any) -> Any:
    if value.__class__ in _AS_GIVEN or isinstance(value, date | time | timedelta):
        return value
    if value.__class__ is int and abs(value) < 2**63:
        return value
    if value.__class__ is float:
        return value if value == value else None
    if value.__class__ is dict and all(isinstance(key, str) for key in value):
        return {key: _alone(member) for key, member in value.items()}
    if value.__class__ is list and all(member.__class__ is str for member in value):
        return value
    shape = InferredType(depth=1)
    shape.observe([value])
    type_ = shape.settle(None)
    return pa.scalar(shape.fit(shape.clean(value)), type_).as_py()


def _sparse(value: Any, type_: pa.DataType) -> Any:
    if isinstance(value, dict) and pa.types.is_struct(type_):
        types = {field.name: field.type for field in type_}
        members = Sparse({key: _sparse(member, types[key]) for key, member in value.items()})
        return members.lacking(types.keys() - value.keys())
    if isinstance(value, list) and pa.types.is_list(type_):
        return [_sparse(member, type_.value_type) for member in value]
    return value
