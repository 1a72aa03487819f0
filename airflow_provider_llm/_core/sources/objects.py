"""Rows that are Python objects: the items of a list or an iterator, or parsed JSON lines."""

from __future__ import annotations

import pickle
import re
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import islice
from pathlib import Path
from typing import IO, Any

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.inference import (
    InferredType,
    ShapeError,
    foreign_classes,
    is_nan,
    native,
    plain_copy,
)
from airflow_provider_llm._core.sources.own_values import LAYOUT, layout_column, own_column, own_field

_SURROGATE = re.compile("[\ud800-\udfff]")
# Every column takes room in every row, also where the row does not have it.
_BATCH_CELLS = 1_000_000
_BLOCK_BYTES = 2 * limits.BATCH_BYTES

_Blocks = Iterator[Sequence[Any]]


def open_list(items: Sequence[Any], origin: str) -> Readable | None:
    def blocks() -> _Blocks:
        rest = iter(items)
        while block := list(islice(rest, limits.OBJECT_ROWS)):
            yield block

    return _open(blocks(), blocks, origin)


def open_iterable(items: Iterable[Any], origin: str, scratch: Path, limit: int | None) -> Readable | None:
    """The items can be read only once, so they are copied to local disk on the way."""
    scratch.mkdir(parents=True, exist_ok=True)
    copy, counts = scratch / f"{uuid.uuid4().hex}.pickles", list[int]()

    def first_reading() -> _Blocks:
        with copy.open("wb") as file:
            for block in _copied_blocks(islice(items, limit), file):
                counts.append(len(block))
                yield block

    def read_again() -> _Blocks:
        with copy.open("rb") as file:
            for count in counts:
                yield [pickle.load(file) for _ in range(count)]

    return _open(first_reading(), read_again, origin)


def _copied_blocks(items: Iterable[Any], file: IO[bytes]) -> _Blocks:
    block, size = [], 0
    for index, item in enumerate(items):
        try:
            # At once, because a generator may fill the same dict again for its next row.
            block.append(plain_copy(item) if isinstance(item, dict | str | Mapping) else item)
            size += file.write(pickle.dumps(block[-1]))
        except RecursionError:
            raise ShapeError(limits.TOO_DEEP) from None
        except ShapeError as error:
            raise ShapeError(f"the item at index {index} holds {error}") from None
        except (pickle.PicklingError, TypeError, ValueError, AttributeError):
            raise ShapeError(f"the item at index {index} holds a value that cannot be stored in a table") from None
        if len(block) == limits.OBJECT_ROWS or size > _BLOCK_BYTES:
            yield block
            block, size = [], 0
    if block:
        yield block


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


def settled_schema(shape: InferredType) -> pa.Schema:
    if not shape.fields:
        raise ShapeError("the rows have no columns")
    columns = list(shape.settle())
    own = [own_field(name) for name, field in shape.fields.items() if field.is_uneven()]
    return pa.schema(columns + own + [LAYOUT] * (len(shape.layouts) > 1))


def to_batches(rows: Sequence[Mapping[str, Any]], shape: InferredType) -> Iterator[Batch]:
    step = min(limits.BATCH_ROWS, _BATCH_CELLS // _leaves(shape) or 1)
    for start in range(0, len(rows), step):
        faults: dict[int, str] = {}
        some = rows[start : start + step]
        columns = {
            name: to_column(name, [row.get(name) for row in some], field, faults)
            for name, field in shape.fields.items()
        }
        for name, field in shape.fields.items():
            if field.is_uneven():
                columns[own_field(name).name] = own_column(field.clean(row.get(name)) for row in some)
        if len(shape.layouts) > 1:
            columns[LAYOUT.name] = layout_column(some, list(shape.fields))
        yield Batch(pa.table(columns), faults)


def _leaves(shape: InferredType) -> int:
    return sum(map(_leaves, shape.fields.values())) or 1


def to_column(name: str, values: list[Any], shape: InferredType, faults: dict[int, str]) -> pa.Array:
    if shape.needs_cleaning:
        values = [shape.clean(value) for value in values]
    if shape.holds_text:
        values = [shape.fit(value) for value in values]
    try:
        return _array(name, values, shape.type)
    except UnicodeEncodeError:
        pass
    for position, value in enumerate(values):
        values[position], count = _repaired(value)
        if count:
            faults[position] = f"{name!r} holds a lone surrogate, which is not valid text"
    return _array(name, values, shape.type)


def _array(name: str, values: list[Any], type_: pa.DataType) -> pa.Array:
    try:
        return pa.array(values, type_)
    except (pa.ArrowInvalid, pa.ArrowTypeError, OverflowError):
        raise ShapeError(f"a value of {name!r} cannot be stored in a table") from None


def _repaired(value: Any) -> tuple[Any, int]:
    """The value with U+FFFD for each surrogate, and how many there were."""
    if isinstance(value, str):
        return _SURROGATE.subn("\ufffd", value)
    if isinstance(value, Mapping):
        items, count = _repaired(list(value.values()))
        return dict(zip(value, items, strict=True)), count
    if isinstance(value, list | tuple):
        pairs = [_repaired(item) for item in value]
        return [item for item, _ in pairs], sum(count for _, count in pairs)
    return value, 0
