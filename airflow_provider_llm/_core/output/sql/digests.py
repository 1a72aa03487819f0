"""Values as bytes and digests that depend on their own row alone, and not on a type that other rows decided."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from hashlib import sha256

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.output.sql.columns import Column, Kind, kind_of
from airflow_provider_llm._core.output.sql.dialects import Dialect
from airflow_provider_llm._core.output.sql.layout import Role, takes
from airflow_provider_llm._core.output.sql.state import DIGEST, LONGEST_VERSION
from airflow_provider_llm._core.output.sql.values import fitted, storable
from airflow_provider_llm._core.storage.values import text_values

_SEPARATOR, _NULL = pa.scalar(b"\xff"), "\0"  # no text holds the first


def cells(column: pa.Array | pa.ChunkedArray) -> pa.Array:
    values = column.combine_chunks() if isinstance(column, pa.ChunkedArray) else column
    values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
    kind = kind_of(values.type)
    if kind in (Kind.TIMESTAMP, Kind.INSTANT):
        return cells(values.view(pa.int64()))
    if kind is Kind.DECIMAL:
        return _without_trailing_zeros(pa.array(text_values(values), pa.string()).cast(pa.binary()))
    if kind in (Kind.BOOL, Kind.INT, Kind.NULL) or values.type in (pa.float32(), pa.float64()):
        return values.cast(pa.string()).cast(pa.binary())
    if kind in (Kind.TEXT, Kind.BYTES):
        return values.cast(pa.binary())
    if kind is Kind.UUID:
        return values.storage.cast(pa.binary())
    if kind is Kind.ARRAY and values.type.value_type == pa.float32():
        return _packed(values.cast(pa.list_(pa.float32())))
    return pa.array(text_values(values), pa.string()).cast(pa.binary())


def digests(columns: Sequence[pa.Array], rows: int, names: Iterable[str] = ()) -> list[str]:
    """Of each row of these `cells`."""
    parts = [pa.repeat(pa.scalar(sha256(repr(list(names)).encode()).digest()[:8]), rows), *columns]
    joined = pc.binary_join_element_wise(*parts, _SEPARATOR, null_handling="replace", null_replacement=_NULL)
    return [sha256(row).hexdigest()[:DIGEST] for row in joined.to_pylist()]


def versions(column: pa.Array | pa.ChunkedArray, query: str) -> pa.Array:
    """As a state holds them, after the digest of the query that gave them. A null becomes empty."""
    values = cells(column)
    is_text = kind_of(column.type) not in (Kind.TIMESTAMP, Kind.INSTANT, Kind.INT)
    if is_text and not pc.all(plain := pc.match_substring_regex(values, f"^[ -:<-~]{{0,{LONGEST_VERSION}}}$")).as_py():
        values = pc.if_else(plain, values, pa.array(digests([values], len(values)), pa.binary()))
    return pc.binary_join_element_wise(pa.scalar(query.encode()), values, pa.scalar(b"")).fill_null(b"")


def key_cells(column: pa.ChunkedArray, stored_in: Column | None, dialect: Dialect) -> pa.Array:
    """The same for a key in the source and for that key read back from the table. Null if the table cannot hold it."""
    is_as_stored = stored_in is None or stored_in.kind is Kind.UUID is kind_of(column.type)
    if stored_in is None or is_as_stored or not takes(stored_in, column.type, Role.KEY, dialect):
        return cells(column)
    values = fitted(storable(column, dialect), stored_in, dialect)
    if stored_in.kind is Kind.UUID:
        return pa.array([text and bytes.fromhex(text.replace("-", "")) for text in values.to_pylist()], pa.binary())
    if stored_in.declared.lower().startswith(("character(", "char(")):
        return cells(pc.utf8_rtrim(values, " "))
    return _without_trailing_zeros(cells(values)) if stored_in.kind is Kind.DECIMAL else cells(values)


def joined_keys(parts: Sequence[pa.Array], rows: int) -> pa.Array:
    if len(parts) == 1:
        return parts[0]
    return pc.binary_join_element_wise(pa.repeat(pa.scalar(b""), rows), *parts, _SEPARATOR)


def _without_trailing_zeros(numbers: pa.Array) -> pa.Array:
    return pc.replace_substring_regex(numbers, r"(\.\d*[1-9])0+$|\.0+$", r"\1")


def _packed(vectors: pa.Array) -> pa.Array:
    numbers = pa.concat_arrays([vectors.flatten().fill_null(0.0)])  # a copy, which starts where its buffer does
    sizes = pc.multiply(pc.list_value_length(vectors).fill_null(0), pa.scalar(4, pa.int32()))
    ends = pa.concat_arrays([pa.array([0], pa.int32()), pc.cumulative_sum(sizes)])
    data = pa.Array.from_buffers(pa.binary(), len(vectors), [None, ends.buffers()[1], numbers.buffers()[1]])
    return pc.if_else(vectors.is_valid(), data, None)
