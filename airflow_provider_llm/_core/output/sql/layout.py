"""Decides which column of the table each column of the output goes to, and what has to be added."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from enum import Enum, auto

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.output.sql.columns import Column, Kind, kind_of
from airflow_provider_llm._core.output.sql.dialects import Dialect
from airflow_provider_llm._core.output.sql.state import LONGEST_STATE


class Role(Enum):
    KEY = auto()
    SOURCE = auto()
    VALUE = auto()  # the answer itself, or one of its fields
    VERDICT = auto()  # the status, the error and the state, which are decided row by row
    ORIGIN = auto()  # where the answer came from, and what it cost


_VERDICT = ("_status", "_error", "_state")
_ORIGIN = ("_raw", "_model", "_input_tokens", "_output_tokens", "_cost_usd", "_reused", "_predicted", "_at")
_NEVER_NULL = ("_status", "_reused", "_predicted", "_state", "_at")
_KEY_CHARACTERS = 750  # of four bytes each, in MySQL's index of 3,072 bytes
_NUMBERS, _MOMENTS = {Kind.INT, Kind.FLOAT, Kind.DECIMAL}, {Kind.TIMESTAMP, Kind.INSTANT}
_ALSO_FITS: dict[Kind, set[Kind]] = {
    Kind.NULL: set(Kind),
    Kind.INT: _NUMBERS,
    Kind.FLOAT: {Kind.DECIMAL},
    Kind.DECIMAL: {Kind.FLOAT, Kind.TEXT},
    Kind.TEXT: {Kind.JSON},
    Kind.DATE: _MOMENTS,
    Kind.TIMESTAMP: _MOMENTS,
    Kind.INSTANT: _MOMENTS,
    Kind.JSON: {Kind.TEXT},
    Kind.ARRAY: {Kind.TEXT, Kind.JSON},
}
# A source's values are known beforehand, so these can be tried.
_MAY_FIT = {Kind.TEXT: set(Kind) - {Kind.BYTES, Kind.ARRAY}, Kind.OTHER: {Kind.OTHER}} | dict.fromkeys(
    _NUMBERS, _NUMBERS
)


@dataclass(frozen=True)
class TargetColumn:
    field: pa.Field
    column: Column
    role: Role
    is_new: bool


@dataclass(frozen=True)
class TableLayout:
    targets: tuple[TargetColumn, ...]
    answer: str
    existing: tuple[Column, ...]
    lacking: tuple[str, ...]  # required columns that the output does not have, so that no row can be added

    def having(self, *roles: Role) -> list[TargetColumn]:
        return [target for target in self.targets if target.role in roles]

    def added(self, suffix: str) -> TargetColumn:
        return next(target for target in self.targets if target.field.name == self.answer + suffix)

    def found(self, suffix: str) -> Column | None:
        return column_named(self.answer + suffix, self.existing)

    @property
    def retired(self) -> list[Column]:
        """Those that are named like an answer's, and that today's answer does not have."""
        written = {target.column.name for target in self.targets}
        alike = (column for column in self.existing if role_of(column.name, self.answer) is Role.VALUE)
        return [column for column in alike if column.name not in written and not column.generated]


def column_named(name: str, columns: Sequence[Column]) -> Column | None:
    by_name = {column.name.lower(): column for column in columns} | {column.name: column for column in columns}
    return by_name.get(name) or by_name.get(name.lower())


def layout_of(
    output: pa.Schema,
    answer: str,
    keys: Sequence[str],
    existing: Sequence[Column],
    dialect: Dialect,
    fold: Callable[[str], str],
) -> TableLayout:
    """`output` is flat, and `keys` are among its names. Raises InputError where it cannot go into the table."""
    [(name, count)] = Counter(name.lower() for name in output.names).most_common(1)
    if count > 1:
        raise InputError(f"Two columns would be named {name!r}, apart from letter case. Rename one in the source.")
    targets = []
    for field in output:
        role = Role.KEY if field.name in keys else role_of(field.name, answer)
        found = column_named(field.name, existing)
        if role is Role.KEY and existing and (found is None or found.generated):
            raise InputError(f"The table has no column for the key {field.name!r} that can be written.")
        if found and found.generated and role is not Role.VERDICT:
            continue
        if found:
            _require_fit(field, found, role, answer, dialect)
        name = fold(field.name) if field.name.islower() else field.name
        column = found or new_column(name, field.type, role, len(keys), dialect)
        if role is Role.KEY and dialect.max_key_bytes:
            column = replace(column, max_bytes=dialect.max_key_bytes // len(keys))
        targets.append(TargetColumn(field, column, role, is_new=found is None))
    written = {target.column.name for target in targets}
    lacking = (c.name for c in existing if c.required and not (c.has_default or c.generated or c.name in written))
    return TableLayout(tuple(targets), answer, tuple(existing), tuple(lacking))


def key_names(keys: Sequence[str], output: pa.Schema, answer: str) -> list[str]:
    """As the source spells them. Some databases give every name in capitals."""
    names = [name for name in output.names if role_of(name, answer) is Role.SOURCE]
    by_name = {name.lower(): name for name in names} | {name: name for name in names}
    for key in keys:
        if key not in by_name and key.lower() not in by_name:
            raise InputError(f"The key {key!r} is not a column of the source, which has: {', '.join(names)}.")
    return [by_name.get(key) or by_name[key.lower()] for key in keys]


def role_of(name: str, answer: str) -> Role:
    name, answer = name.lower(), answer.lower()
    suffix = name.removeprefix(answer) if name.startswith(answer) else None
    if suffix is not None and (not suffix or suffix.startswith("__")):
        return Role.VALUE
    return Role.VERDICT if suffix in _VERDICT else Role.ORIGIN if suffix in _ORIGIN else Role.SOURCE


def new_column(name: str, type_: pa.DataType, role: Role, keys: int, dialect: Dialect) -> Column:
    if not name or "\0" in name or len(name.encode()) > (dialect.max_name_bytes or len(name.encode())):
        raise InputError(f"{name!r} is too long for a column's name in {dialect.title}, is empty or holds NUL.")
    declared = _sql_type(type_, dialect)
    if role is not Role.KEY:
        return dialect.read_type(name, declared)
    if kind_of(type_) in (Kind.JSON, Kind.ARRAY):
        raise InputError(f"The key {name!r} holds {kind_of(type_)}. Choose a column of single values.")
    if dialect.text_key and declared == dialect.types[Kind.TEXT]:
        declared = dialect.text_key.format(length=_KEY_CHARACTERS // keys)
    elif dialect.text_key and kind_of(type_) is Kind.BYTES:
        declared = f"VARBINARY({_KEY_CHARACTERS // keys})"
    return dialect.read_type(name, declared)


def _sql_type(type_: pa.DataType, dialect: Dialect) -> str:
    type_ = type_.value_type if pa.types.is_dictionary(type_) else type_
    kind, text = kind_of(type_), dialect.types[Kind.TEXT]
    if kind is Kind.ARRAY and kind not in dialect.types:
        kind = Kind.JSON
    template = dialect.types.get(kind, text)
    if kind is Kind.ARRAY:
        single = type_.value_type == pa.float32()
        return template.format(item="REAL" if single else _sql_type(type_.value_type, dialect))
    if kind is Kind.DECIMAL and dialect.any_decimal:
        return dialect.any_decimal
    if kind is Kind.DECIMAL:
        digits, scale = 20, 0  # of a uint64
        if pa.types.is_decimal(type_):
            # With room to spare, since a source that infers its types may bring longer numbers tomorrow.
            digits, scale = max(38, type_.precision - min(type_.scale, 0), type_.scale), max(type_.scale, 0)
        fits = digits <= dialect.max_decimal[0] and scale <= dialect.max_decimal[1]
        return template.format(digits=digits, scale=scale) if fits else text
    return template


def takes(column: Column, type_: pa.DataType, role: Role, dialect: Dialect) -> bool:
    """Whether values of that type may go into the column. A source's are then tried one by one."""
    kind, from_source = kind_of(type_), role in (Role.KEY, Role.SOURCE)
    if pa.types.is_list(type_) and pa.types.is_decimal(type_.value_type) and column.item is Kind.TEXT:
        return True
    if kind is Kind.ARRAY and column.kind in (Kind.ARRAY, Kind.VECTOR):
        item, size, wanted = kind_of(type_.value_type), getattr(type_, "list_size", None), column.item or Kind.FLOAT
        as_text = from_source and wanted is Kind.TEXT
        fits = item in (wanted, Kind.NULL) or (item, wanted) == (Kind.INT, Kind.FLOAT) or as_text
        return fits and (not (size and column.length) or size == column.length)
    fitting = {kind, Kind.NULL, dialect.read_type("", _sql_type(type_, dialect)).kind, *_ALSO_FITS.get(kind, ())}
    if from_source:
        return column.kind in fitting | {Kind.TEXT, Kind.JSON, *_MAY_FIT.get(kind, ())}
    return column.kind in fitting - {Kind.OTHER} and (kind is not Kind.FLOAT or column.scale != 0)


def _require_fit(field: pa.Field, column: Column, role: Role, answer: str, dialect: Dialect) -> None:
    suffix, holds = field.name.removeprefix(answer), str(kind_of(field.type))
    fits = takes(column, field.type, role, dialect)
    if kind_of(field.type) is Kind.ARRAY:
        size = getattr(field.type, "list_size", None)
        holds = f"lists of {f'{size} ' if size else ''}{kind_of(field.type.value_type)}"
    if role is Role.VERDICT and suffix == "_state":
        room = min(filter(None, (column.length, column.max_bytes, LONGEST_STATE)))
        fits, holds = column.kind in (Kind.TEXT, Kind.NULL) and room == LONGEST_STATE, "texts of up to 1,000 characters"
    if not fits or column.generated:
        raise InputError(
            f"The table's column {column.name!r} has the type {column.declared}, but {field.name!r} holds {holds}. "
            "Change the column's type, or write to another table."
        )
    if column.required and role not in (Role.KEY, Role.SOURCE) and suffix not in _NEVER_NULL:
        raise InputError(f"The table's column {column.name!r} is NOT NULL, but some rows leave it empty. Allow nulls.")
