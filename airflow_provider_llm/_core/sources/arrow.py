"""Anything with the Arrow stream protocol, in plain layouts and in batches that depend on the data alone.

Views, dictionaries and runs share data between rows, so `nbytes` says nothing about a slice of them.
"""

from __future__ import annotations

import sys
from bisect import bisect_right
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.contract.spec import is_a
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable, combined
from airflow_provider_llm._core.sources.columns import listed
from airflow_provider_llm._core.storage.tables import ArrowFile
from airflow_provider_llm._core.storage.values import LISTS, map_entries

_VIEWS = {pa.string_view(): pa.string(), pa.binary_view(): pa.binary()}
_VARIABLE = (pa.string(), pa.large_string(), pa.binary(), pa.large_binary())
# Enough for a value's offset and validity, or for any number but a decimal.
_SLOT_BYTES = 9
_MOST_DIGITS = 76
_SPAN = pa.struct([("months", pa.int32()), ("days", pa.int32()), ("nanoseconds", pa.int64())])


def open_table(table: Any, origin: str) -> Readable | None:
    """For what lies in memory and gives the same stream each time."""
    reader = _reader(table, origin)
    schema = _plain_schema(reader, origin)
    if schema is None:
        return None
    return Readable(
        schema, lambda: (Batch(cut, {}) for cut in _recut(_batches(_reader(table, origin), origin), schema))
    )


def open_stream(stream: Any, origin: str, scratch: Path, limit: int | None) -> Readable | None:
    """For what may give its rows only once."""
    reader = _reader(stream, origin)
    schema = _plain_schema(reader, origin)
    if schema is None:
        return None
    copy = ArrowFile.create(scratch, _recut(_batches(reader, origin, limit), schema))
    return Readable(schema, lambda: (Batch(cut, {}) for cut in copy.tables()))


def unfit_column(origin: str, name: str, what: str) -> InputError:
    return InputError(
        f"{origin} has a column {name!r} that holds {what}, which a table cannot store. Convert it to text, or drop it."
    )


def require_distinct(names: Sequence[str], origin: str) -> None:
    if repeated := [name for name, count in Counter(names).items() if count > 1]:
        raise InputError(f"{origin} has several columns named {listed(repeated)}. Rename all but one.")


def storable_type(name: str, type_: pa.DataType, origin: str) -> pa.DataType:
    """The type that the column has once it is plain, if Parquet takes that."""
    try:
        empty = plain(pa.nulls(0, type_))
        pq.write_table(pa.table([empty], [name]), pa.BufferOutputStream())
    except (pa.ArrowException, OSError):
        raise unfit_column(origin, name, f"values of type {type_}") from None
    return empty.type


def _reader(source: Any, origin: str) -> pa.RecordBatchReader:
    if isinstance(source, pa.RecordBatchReader):
        return source
    if isinstance(source, pa.Table):  # before version 25, pyarrow crashes as it exports some views
        return source.to_reader()
    if is_a(source, "duckdb", "DuckDBPyRelation"):
        try:
            # Through the protocol, DuckDB would hand over a million rows at a time.
            return source.to_arrow_reader(limits.OBJECT_ROWS)
        except sys.modules["duckdb"].Error as error:
            raise _broken(origin, error, 0) from None
    try:
        return pa.RecordBatchReader.from_stream(source)
    except pa.ArrowException:
        raise InputError(f"{origin} is not a table of named columns whose types Arrow knows.") from None


def _broken(origin: str, error: Exception, rows: int) -> LLMError:
    """Leaves out the error's own message, in which a database often quotes a value."""
    read = counted(rows, "row")
    return LLMError(f"{origin} failed with {type(error).__name__} after {read}. Read it directly to see why.")


def _plain_schema(reader: pa.RecordBatchReader, origin: str) -> pa.Schema | None:
    if not reader.schema.names:
        if any(_batches(reader, origin)):
            raise InputError(f"{origin}: the rows have no columns.")
        return None
    require_distinct(reader.schema.names, origin)
    return pa.schema((field.name, storable_type(field.name, field.type, origin)) for field in reader.schema)


def _batches(reader: pa.RecordBatchReader, origin: str, limit: int | None = None) -> Iterator[pa.RecordBatch]:
    """Slices that still share the source's memory. No batch is asked for once `limit` rows have come."""
    count = 0
    while limit is None or count < limit:
        try:
            batch = reader.read_next_batch()
        except StopIteration:
            return
        except (pa.ArrowException, OSError) as error:
            raise _broken(origin, error, count) from None
        if limit is not None:
            batch = batch.slice(0, limit - count)
        count += len(batch)
        for start in range(0, len(batch), limits.BATCH_ROWS):
            yield batch.slice(start, limits.BATCH_ROWS)


def _recut(batches: Iterable[pa.RecordBatch], schema: pa.Schema) -> Iterator[pa.Table]:
    """Plain tables, each as full as the limits allow, wherever the batches happened to end."""
    held: list[pa.Table] = []
    rows = size = 0
    for batch in batches:
        ends = pc.cumulative_sum(reduce(pc.add, map(_row_bytes, batch.columns))).to_pylist()
        start = 0
        while start < len(batch):
            before = ends[start - 1] if start else 0
            stop = min(bisect_right(ends, before + limits.BATCH_BYTES - size), start + limits.BATCH_ROWS - rows)
            if not held:
                stop = max(stop, start + 1)
            if stop > start:
                held.append(pa.table([plain(column[start:stop]) for column in batch.columns], schema=schema))
                rows, size, start = rows + stop - start, size + ends[stop - 1] - before, stop
            if start < len(batch):
                yield combined(held)
                held, rows, size = [], 0, 0
    if held:
        yield combined(held)


def plain(array: pa.Array) -> pa.Array:
    """The same values, with nothing shared, at every depth."""
    type_ = array.type
    if type_ in _VIEWS:
        return array.cast(_VIEWS[type_])
    if pa.types.is_dictionary(type_):
        return plain(_take(array.dictionary, array.indices))
    if pa.types.is_run_end_encoded(type_):
        return plain(_runs_as_dictionary(array))
    if isinstance(type_, pa.BaseExtensionType):
        storage = plain(array.storage)
        return array if storage.type == type_.storage_type else storage
    if (nearest := _nearest_in_parquet(array)) is not array:
        return plain(nearest)
    if pa.types.is_struct(type_):
        names = [field.name for field in type_]
        return pa.StructArray.from_arrays([plain(child) for child in array.flatten()], names, mask=array.is_null())
    if pa.types.is_map(type_):
        entries = plain(map_entries(array))
        return pa.MapArray.from_arrays(entries.offsets, *entries.values.flatten(), mask=array.is_null())
    if isinstance(type_, LISTS):
        return pa.ListArray.from_arrays(_offsets(array).cast(pa.int32()), plain(array.flatten()), mask=array.is_null())
    return array


def _row_bytes(array: pa.Array) -> pa.Array:
    """At least the size of each row once it is plain. Depends on the values alone, not on their layout."""
    return pc.add(_content_bytes(array), _SLOT_BYTES)


def _content_bytes(array: pa.Array) -> pa.Array:
    type_ = array.type
    if type_ in _VARIABLE:
        return pc.binary_length(array).cast(pa.int64()).fill_null(0)
    if type_ in _VIEWS:
        # A view is four 32-bit words, of which the first is the length.
        words = pa.Array.from_buffers(pa.int32(), 4 * len(array), [None, array.buffers()[1]], offset=4 * array.offset)
        lengths = pc.list_element(pa.FixedSizeListArray.from_arrays(words, 4), 0)
        return pc.if_else(array.is_valid(), lengths, 0).cast(pa.int64())
    if pa.types.is_dictionary(type_):
        if type_.value_type in _VARIABLE or type_.value_type.num_fields:
            return _content_bytes(array.dictionary).take(array.indices).fill_null(0)
        return _content_bytes(_take(array.dictionary, array.indices))
    if pa.types.is_run_end_encoded(type_):
        return _content_bytes(_runs_as_dictionary(array))
    if isinstance(type_, pa.BaseExtensionType):
        return _content_bytes(array.storage)
    if (nearest := _nearest_in_parquet(array)) is not array:
        return _content_bytes(nearest)
    if pa.types.is_map(type_):
        return _content_bytes(map_entries(array))
    if isinstance(type_, LISTS):
        ends = _running_total(_row_bytes(array.flatten())).take(_offsets(array))
        return pc.subtract(ends[1:], ends[:-1])
    wide = pa.types.is_decimal(type_) or pa.types.is_fixed_size_binary(type_)
    sizes = pa.repeat(type_.byte_width if wide else 0, len(array))
    for child in array.flatten() if pa.types.is_struct(type_) else ():
        sizes = pc.add(sizes, _row_bytes(child))
    return sizes


def _nearest_in_parquet(array: pa.Array) -> pa.Array:
    """The array itself, unless Parquet lacks its type."""
    type_ = array.type
    if pa.types.is_union(type_):
        return _union_as_struct(array)
    if type_ == pa.month_day_nano_interval():
        # Not a duration, since a month has no fixed length.
        return pa.array([span and dict(zip(_SPAN.names, span, strict=True)) for span in array.to_pylist()], _SPAN)
    if pa.types.is_struct(type_) and not type_.num_fields:
        return pc.if_else(array.is_valid(), "{}", pa.scalar(None, pa.string()))
    if type_ == pa.binary(0):
        return pa.array(array.to_pylist(), pa.binary())
    if pa.types.is_decimal(type_) and not 0 <= type_.scale <= type_.precision:
        digits = max(type_.precision - type_.scale, type_.scale)
        if digits <= _MOST_DIGITS:
            return array.cast((pa.decimal128 if digits <= 38 else pa.decimal256)(digits, max(type_.scale, 0)))
    return array


def _union_as_struct(array: pa.Array) -> pa.Array:
    """A field for each member, of which one at most has a value."""
    type_, buffers = array.type, array.buffers()
    if not len(array):
        return pa.nulls(0, pa.struct([(field.name, field.type) for field in type_]))
    # `type_codes` and `offsets` take no account of a slice.
    codes = pa.Array.from_buffers(pa.int8(), len(array), [None, buffers[1]], offset=array.offset)
    if type_.mode == "dense":
        places = pa.Array.from_buffers(pa.int32(), len(array), [None, buffers[2]], offset=array.offset)
    else:
        places = pa.array(range(len(array)), pa.int32())
    members = [
        _take(array.field(at), pc.if_else(pc.equal(codes, code), places, None))
        for at, code in enumerate(type_.type_codes)
    ]
    nothing = reduce(pc.and_, (member.is_null() for member in members))
    return pa.StructArray.from_arrays(members, [field.name for field in type_], mask=nothing)


def _take(values: pa.Array, indices: pa.Array) -> pa.Array:
    if values.type not in _VIEWS:
        return (plain(values) if values.type.num_fields else values).take(indices)
    if not len(values):
        return pa.nulls(len(indices), values.type)
    # Arrow cannot take from views, so the 16-byte views are taken and the text stays where it is.
    buffers = values.buffers()
    views = pa.Array.from_buffers(pa.binary(16), len(values), buffers[:2], offset=values.offset).take(indices)
    return pa.Array.from_buffers(values.type, len(views), [*views.buffers(), *buffers[2:]])


def _runs_as_dictionary(array: pa.Array) -> pa.Array:
    first, count = array.find_physical_offset(), array.find_physical_length()
    numbers = pa.array(range(count), pa.int64())
    runs = pa.RunEndEncodedArray.from_arrays(array.run_ends.slice(first, count), numbers)
    indices = pc.run_end_decode(runs.slice(array.offset, len(array))) if count else numbers
    return pa.DictionaryArray.from_arrays(indices, array.values.slice(first, count))


def _offsets(lists: pa.Array) -> pa.Array:
    """Where each list starts in `lists.flatten()`, and where the last one ends."""
    return _running_total(pc.list_value_length(lists).cast(pa.int64()).fill_null(0))


def _running_total(numbers: pa.Array) -> pa.Array:
    return pc.cumulative_sum(pa.concat_arrays([pa.array([0], pa.int64()), numbers]))
