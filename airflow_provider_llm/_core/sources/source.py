"""A source as one table: the reader for each of its parts, and one schema for parts that differ."""

from __future__ import annotations

import logging
from collections.abc import Collection, Container, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.contract.spec import holds_rows, is_a, not_a_table, speaks_arrow
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.arrow import open_stream, open_table, unfit_column
from airflow_provider_llm._core.sources.batches import Batch, Member, Readable, bounded
from airflow_provider_llm._core.sources.chunks import CHUNK, split_rows
from airflow_provider_llm._core.sources.columns import folded, match_column, require_columns, used_by
from airflow_provider_llm._core.sources.files.csv import open_csv
from airflow_provider_llm._core.sources.files.delta import open_delta
from airflow_provider_llm._core.sources.files.discovery import HIDDEN_RULE, SourceFile, format_of, list_source
from airflow_provider_llm._core.sources.files.documents import Extractor
from airflow_provider_llm._core.sources.files.excel import open_workbook
from airflow_provider_llm._core.sources.files.jsonl import open_jsonl
from airflow_provider_llm._core.sources.files.manifests import verified_copy
from airflow_provider_llm._core.sources.files.parquet import open_parquets
from airflow_provider_llm._core.sources.files.text import open_document, stored_text
from airflow_provider_llm._core.sources.objects import open_iterable, open_list
from airflow_provider_llm._core.sources.own_values import LAYOUT, is_hidden, layout_column, own_column, own_field
from airflow_provider_llm._core.sources.pandas import open_pandas
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.values import python_values

log = logging.getLogger(__name__)

_FRAME, _TABLE, _STREAM = "The source frame", "The source table", "The source stream"
_LIST, _ITERATOR, _SERIES = "The source list", "The source iterator", "The source series"
_FAMILIES = {
    "decimal": pa.types.is_decimal,
    "float": pa.types.is_floating,
    "text": lambda type_: type_ in (pa.string(), pa.large_string()),
    "bytes": lambda type_: type_ in (pa.binary(), pa.large_binary()),
}
# Arrow would merge these pairs, at the cost of digits or of text being text.
_LOSSY = ({"decimal", "float"}, {"text", "bytes"})


class Source:
    """A table whose schema is known. Each call of `batches` reads it from the start."""

    def __init__(self, members: Sequence[Member]) -> None:
        columns = _Columns()
        self._members = members
        self._names = [columns.add(member.part.schema, member.origin) for member in members]
        self._constants = []
        for origin, part, partition in members:
            # Some writers store the partition's value in the file as well, with its real type.
            extra = {key: value for key, value in partition.items() if key not in part.schema.names}
            names = columns.add(pa.schema((key, pa.string()) for key in extra), origin)
            self._constants.append(dict(zip(names, extra.values(), strict=True)))
        self.schema: pa.Schema = columns.schema
        self.own_schema = columns.with_own(self._names)

    def batches(self, limit: int | None = None, *, own: bool = False) -> Iterator[Batch]:
        """`own` adds the hidden columns of `own_values.py`, for rows that are on their way to a prompt."""
        for batch in self._all_batches(self.own_schema if own else self.schema):
            if limit is not None and len(batch.table) >= limit:
                yield Batch(batch.table.slice(0, limit), batch.faults)
                return
            limit = None if limit is None else limit - len(batch.table)
            yield batch

    def _all_batches(self, schema: pa.Schema) -> Iterator[Batch]:
        for (origin, part, _), names, constants in zip(self._members, self._names, self._constants, strict=True):
            rows_before = 0
            for table, faults in part.read():
                whole = _conform(dict(zip(names, table.columns, strict=True)), constants, schema, origin)
                yield from bounded(Batch(whole, faults), origin, rows_before)
                rows_before += table.num_rows


def open_source(
    source: object,
    *,
    needed: Collection[str],
    scratch: Path,
    options: SourceOptions,
    limit: int | None = None,
    only: Container[str] | None = None,
) -> Source:
    """Find the source's columns and check that `needed` are among them, as `match_column` sees it.

    What can be read only once is copied to `scratch`, no further than `limit` rows. Other sources keep all their rows.
    `only` names the files to keep.
    """
    if isinstance(source, Location):
        with used_by("split", [options.split.column] if options.split else []):
            origin, members = str(source), _open_files(source, _before_split(needed, options), scratch, options)
        members = [member for member in members if only is None or member.origin in only]
    else:
        origin, part = _open_in_memory(source, scratch, limit)
        members = [Member(origin, part, {})] if part else []
    table = Source(members)
    if members and options.split:
        paged = isinstance(source, Location) and _is_paged(options)
        whole = Readable(table.own_schema, partial(table.batches, own=True))
        table = Source([Member(origin, split_rows(whole, options.split, origin, paged=paged), {})])
    if members:
        require_columns(needed, table.schema.names, origin)
    return table


def _is_paged(options: SourceOptions) -> bool:
    return options.format == "documents" and options.split is not None and folded(options.split.column) == "text"


def _before_split(needed: Collection[str], options: SourceOptions) -> Collection[str]:
    if options.split is None:
        return needed
    return {options.split.column, *(name for name in needed if folded(name) != CHUNK)}


def _open_files(source: Location, needed: Collection[str], scratch: Path, options: SourceOptions) -> list[Member]:
    listed, hidden = list_source(source, documents=options.has_row_per_file)
    parts = zip(listed, _parts(listed, needed, scratch, options), strict=True)
    members = [Member(str(entry.location), part, entry.partition) for entry, part in parts if part]
    # Every document is a row, so none is opened to find that out.
    if hidden and not any(options.has_row_per_file or next(member.part.read(), None) for member in members):
        raise InputError(f"The source {source} has no rows, but it passed over {hidden}. {HIDDEN_RULE}")
    if hidden:
        log.warning("Passed over %s. %s", hidden, HIDDEN_RULE)
    return members


def _parts(
    listed: list[SourceFile], needed: Collection[str], scratch: Path, options: SourceOptions
) -> Iterator[Readable | None]:
    kinds = ["delta" if entry.in_delta else options.format or format_of(entry.location) for entry in listed]
    files = [
        verified_copy(entry.location, entry.checksum, scratch)
        if entry.checksum and not options.has_row_per_file
        else entry.location
        for entry, kind in zip(listed, kinds, strict=True)
    ]

    def all_of(wanted: str) -> list[Location]:
        return [file for file, kind in zip(files, kinds, strict=True) if kind == wanted]

    # In these formats, all files together decide a column's type.
    together = {
        "jsonl": iter(open_jsonl(all_of("jsonl"), options.encoding)),
        "parquet": iter(open_parquets(all_of("parquet"), scratch)),
    }
    is_extracted = options.format == "documents"
    text_of = Extractor(scratch, options.encoding) if is_extracted else partial(stored_text, options.encoding)
    for entry, file, kind in zip(listed, files, kinds, strict=True):
        in_file = [name for name in needed if match_column(name, list(entry.partition)) is None]
        if kind in together:
            yield next(together[kind])
        elif kind == "csv":
            yield open_csv(file, in_file, options)
        elif kind == "xlsx":
            yield open_workbook(file, in_file, scratch, options)
        elif kind == "delta":
            yield open_delta(file, entry.in_delta, scratch)
        else:
            needs_text = match_column("text", in_file) is not None
            yield open_document(file, text_of, needs_text=needs_text, paged=_is_paged(options))


def _open_in_memory(source: Any, scratch: Path, limit: int | None) -> tuple[str, Readable | None]:
    """What errors call the source, and its rows. None stands for no rows and no columns."""
    if not holds_rows(source):
        raise not_a_table(source)
    if is_a(source, "pandas", "DataFrame"):
        return _FRAME, open_pandas(source, _FRAME)
    if is_a(source, "polars", "LazyFrame"):
        source = (source if limit is None else source.head(limit)).collect()
    if is_a(source, "polars", "DataFrame"):
        _check_polars(source)
        return _FRAME, open_table(source, _FRAME)
    if isinstance(source, pa.Table | pa.RecordBatch):
        return _TABLE, open_table(source, _TABLE)
    if is_a(source, "pandas", "Series") or is_a(source, "polars", "Series"):
        return _SERIES, open_iterable(source, _SERIES, scratch, limit)
    if isinstance(source, pa.ChunkedArray) or (speaks_arrow(source) and not hasattr(source, "__arrow_c_stream__")):
        return _SERIES, open_iterable(_values(source), _SERIES, scratch, limit)
    if speaks_arrow(source):
        return _STREAM, open_stream(source, _STREAM, scratch, limit)
    if isinstance(source, Sequence):
        return _LIST, open_list(source, _LIST)
    return _ITERATOR, open_iterable(source, _ITERATOR, scratch, limit)


def _check_polars(frame: Any) -> None:
    for name, dtype in frame.schema.items():
        # polars exports Python objects as their addresses, and some of its types under names of its own.
        if is_a(dtype, "polars", "Object"):
            raise unfit_column(_FRAME, name, "Python objects")
        try:
            pa.chunked_array(frame.get_column(name).clear())
        except pa.ArrowException:
            raise unfit_column(_FRAME, name, f"values of type {dtype}") from None


def _values(array: Any) -> Iterator[Any]:
    array = array if isinstance(array, pa.Array | pa.ChunkedArray) else pa.array(array)
    for start in range(0, len(array), limits.OBJECT_ROWS):
        yield from array.slice(start, limits.OBJECT_ROWS).to_pylist()


class _Columns:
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


def _conform(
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
