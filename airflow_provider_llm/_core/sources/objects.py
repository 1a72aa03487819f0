"""Rows that are Python objects: the items of a list or an iterator, or parsed JSON lines."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch
from airflow_provider_llm._core.sources.inference import InferredType, ShapeError
from airflow_provider_llm._core.sources.own_values import LAYOUT, layout_column, own_column, own_field

_SURROGATE = re.compile("[\ud800-\udfff]")
# Every column takes room in every row, also where the row does not have it.
_BATCH_CELLS = 1_000_000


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
