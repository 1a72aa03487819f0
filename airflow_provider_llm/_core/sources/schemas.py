"""One schema for parts that differ, and parts brought to it."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.columns import folded
from airflow_provider_llm._core.sources.own_values import LAYOUT, is_hidden, layout_column, own_column, own_field
from airflow_provider_llm._core.storage.values import python_values

_FAMILIES = {
    "decimal": pa.types.is_decimal,
    "float": pa.types.is_floating,
    "text": lambda type_: type_ in (pa.string(), pa.large_string()),
    "bytes": lambda type_: type_ in (pa.binary(), pa.large_binary()),
}
# Arrow would merge these pairs, at the cost of digits or of text being text.
_LOSSY = ({"decimal", "float"}, {"text", "bytes"})


class Columns:
    """The columns of all parts so far, in the order first seen."""

    def __init__(self) -> None:
        self._fields: dict[str, pa.Field] = {}
        self._first_seen: dict[str, str] = {}
        self._spellings: dict[str, str] = {}

    @property
    def schema(self) -> pa.Schema:
        return pa.schema(field for field in self._fields.values() if not is_hidden(field.name))

    def with_own(self, parts: Sequence[Sequence[str]]) -> pa.Schema:
        """The schema and its hidden columns, for parts with these names."""
        hidden = {name: field for name, field in self._fields.items() if is_hidden(name)}
        if len({tuple(name for name in names if not is_hidden(name)) for names in parts}) > 1:
            hidden[LAYOUT.name] = LAYOUT
        return pa.schema([*self.schema, *hidden.values()])

    def add(self, schema: pa.Schema, origin: str) -> list[str]:
        """Take in a part's columns and give their names here: `Text` joins an earlier part's `text`."""
        names, taken = [], set(schema.names)
        for field in schema:
            name = field.name
            earlier = self._spellings.setdefault(folded(name), name)
            if name not in self._fields and earlier not in taken:
                name = earlier
                taken.add(name)
            self._merge(pa.field(name, _plain(field.type)), origin)
            names.append(name)
        if len(self._fields) > limits.COLUMNS and len(self.schema) > limits.COLUMNS:
            raise InputError(f"{origin}: {limits.TOO_MANY_COLUMNS}.")
        return names

    def _merge(self, field: pa.Field, origin: str) -> None:
        leaves = list(_leaves(field.type, origin))
        known = self._fields.setdefault(field.name, field)
        first = self._first_seen.setdefault(field.name, origin)
        if known.type == field.type:
            return
        clash = InputError(
            f"The column {field.name!r} is {known.type} in {first} but {field.type} in {origin}. "
            "Export them with the same type."
        )
        families = dict(_leaves(known.type, first))
        if any({family, families.get(path)} in _LOSSY for path, family in leaves):
            raise clash
        try:
            both = [pa.schema([known]), pa.schema([field])]
            self._fields[field.name] = pa.unify_schemas(both, promote_options="permissive").field(0)
        except pa.ArrowException:
            raise clash from None
        merged = self._fields[field.name].type
        if pa.null() not in (known.type, field.type) and (
            merged.num_fields or pa.types.is_floating(merged) or pa.types.is_decimal(merged)
        ):
            self._fields.setdefault(own_field(field.name).name, own_field(field.name))


def _plain(type_: pa.DataType) -> pa.DataType:
    """Without encodings that share data between rows, which would hide the size of a batch."""
    if pa.types.is_dictionary(type_):
        return _plain(type_.value_type)
    if pa.types.is_string_view(type_):
        return pa.string()
    return pa.binary() if pa.types.is_binary_view(type_) else type_


def _leaves(
    type_: pa.DataType, origin: str, path: tuple[str, ...] = ()
) -> Iterator[tuple[tuple[str, ...], str | None]]:
    if len(path) > limits.NESTING:
        raise InputError(f"{origin}: {limits.TOO_DEEP}.")
    if not type_.num_fields:
        yield path, next((family for family, test in _FAMILIES.items() if test(type_)), None)
    for at in range(type_.num_fields):
        child = type_.field(at)
        yield from _leaves(child.type, origin, (*path, child.name if pa.types.is_struct(type_) else ""))


def conform(
    columns: dict[str, pa.ChunkedArray], constants: dict[str, str | None], schema: pa.Schema, origin: str
) -> pa.Table:
    """The columns in the schema's order and types. Those that are missing hold a constant or nulls."""
    rows = len(next(iter(columns.values())))
    columns, arrays = columns | _own_columns(columns, constants, schema, rows), []
    for field in schema:
        column = columns.get(field.name)
        if column is None:
            value = constants.get(field.name)
            column = _nulls(rows, field.type) if value is None else pa.repeat(value, rows)
        try:
            arrays.append(column if column.type == field.type else column.cast(field.type))
        except (pa.ArrowInvalid, pa.ArrowTypeError, pa.ArrowNotImplementedError):
            raise InputError(
                f"{origin}: a value of {field.name!r} would change as {field.type}, the type that "
                "the other parts need. Export them with the same type."
            ) from None
    return pa.Table.from_arrays(arrays, schema=schema)


def _own_columns(
    columns: dict[str, pa.ChunkedArray], constants: dict[str, str | None], schema: pa.Schema, rows: int
) -> dict[str, pa.Array]:
    """Keeps for the prompt what the other parts would change in this one."""
    own, wanted = {}, set(filter(is_hidden, schema.names))
    for name, column in columns.items() if wanted else ():
        if (hidden := own_field(name).name) in wanted and column.type != schema.field(name).type:
            own[hidden] = own_column(python_values(column))
    if LAYOUT.name in wanted:
        names, all_names = ([n for n in each if not is_hidden(n)] for each in ([*columns, *constants], schema.names))
        own[LAYOUT.name] = pa.repeat(layout_column([names], all_names)[0], rows)
    return {name: pc.coalesce(columns[name], ours) if name in columns else ours for name, ours in own.items()}


def _nulls(rows: int, type_: pa.DataType) -> pa.Array:
    try:
        # Before pyarrow 27, Parquet refuses the structs of `pa.nulls` if they have required fields.
        return pa.array([None] * rows, type_)
    except pa.ArrowNotImplementedError:  # a nested extension type, such as UUID
        return pa.nulls(rows, type_)
