"""Sources that lie in memory: lists and iterators, and which reader takes a frame."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.spec import holds_rows, is_a, not_a_table, speaks_arrow
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.arrow import open_stream, open_table, unfit_column
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.cells import foreign_classes, is_nan, native
from airflow_provider_llm._core.sources.inference import InferredType, ShapeError
from airflow_provider_llm._core.sources.objects import settled_schema, to_batches
from airflow_provider_llm._core.sources.pandas import open_pandas
from airflow_provider_llm._core.sources.spools import ItemSpool

_FRAME, _TABLE, _STREAM = "The source frame", "The source table", "The source stream"
_LIST, _ITERATOR, _SERIES = "The source list", "The source iterator", "The source series"

_Blocks = Iterator[Sequence[Any]]


def open_in_memory(source: Any, scratch: Path, limit: int | None) -> tuple[str, Readable | None]:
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


def open_list(items: Sequence[Any], origin: str) -> Readable | None:
    def blocks() -> _Blocks:
        rest = iter(items)
        while block := list(islice(rest, limits.OBJECT_ROWS)):
            yield block

    return _open(blocks(), blocks, origin)


def open_iterable(items: Iterable[Any], origin: str, scratch: Path, limit: int | None) -> Readable | None:
    spool = ItemSpool(scratch)
    return _open(spool.keep(islice(items, limit)), spool.read, origin)


def _open(first_reading: _Blocks, read_again: Callable[[], _Blocks], origin: str) -> Readable | None:
    shape, count = InferredType(), 0
    kind: type | None = None
    try:
        for block in first_reading:
            kind = kind or _kind(block)
            if kind:
                shape.observe(_as_rows(block, kind, origin, count))
            count += len(block)
        if not count:
            return None
        if not kind:
            shape.observe([{"text": None}])
        schema = settled_schema(shape)
    except ShapeError as error:
        raise InputError(f"{origin}: {error}.") from None

    def read() -> Iterator[Batch]:
        try:
            for block in read_again():
                yield from to_batches(_as_rows(block, kind or str, origin, 0), shape)
        except ShapeError as error:
            raise InputError(f"{origin}: {error}.") from None

    return Readable(schema, read)


def _is_missing(item: object) -> bool:
    value = native(item, foreign_classes())
    return value is None or is_nan(value)


def _kind(block: Sequence[Any]) -> type | None:
    """What the first item that is not missing says all items are."""
    return next((Mapping if isinstance(item, Mapping) else str for item in block if not _is_missing(item)), None)


def _as_rows(block: Sequence[Any], kind: type, origin: str, first_index: int) -> list[Mapping[str, Any]]:
    rows: list[Mapping[str, Any]] = []
    for index, item in enumerate(block, first_index):
        value: Any = item if isinstance(item, kind) else None
        if value is None and not _is_missing(item):
            raise InputError(
                f"{origin} must hold only dicts or only strings, "
                f"but the item at index {index} is of type {type(item).__name__}."
            )
        rows.append({"text": value} if kind is str else value if isinstance(value, dict) else dict(value or {}))
    return rows
