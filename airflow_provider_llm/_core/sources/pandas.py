"""pandas frames, converted a slice at a time. Only the frame's own methods are used, so pandas is not imported."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.spec import is_a
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.arrow import plain, require_distinct, storable_type, unfit_column
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.inference import InferredType, ShapeError, is_encodable, is_nan
from airflow_provider_llm._core.sources.objects import to_column
from airflow_provider_llm._core.sources.own_values import own_column, own_field


class _FrameColumn(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any, dict[int, str]], pa.Array]
    """Takes a slice of the pandas array, and notes the rows that cannot be used."""
    uneven: InferredType | None = None


def open_pandas(frame: Any, origin: str) -> Readable | None:
    named = [(name, frame.index.get_level_values(at)) for at, name in enumerate(frame.index.names) if name is not None]
    # `set_index("id", drop=False)` leaves the same values in both places.
    named = [(name, level) for name, level in named if not _repeats_a_column(frame, name, level)] + list(frame.items())
    names, arrays = [_as_name(name) for name, _ in named], [values.array for _, values in named]
    if not names:
        if len(frame):
            raise InputError(f"{origin}: the rows have no columns.")
        return None
    if not all(map(is_encodable, names)):
        raise InputError(f"{origin}: a column name is not valid text.")
    require_distinct(names, origin)
    columns = [_open_column(name, array, origin) for name, array in zip(names, arrays, strict=True)]
    uneven = {at: column.uneven for at, column in enumerate(columns) if column.uneven}
    fields = zip(names, (column.type for column in columns), strict=True)
    schema = pa.schema([*fields, *(own_field(names[at]) for at in uneven)])

    def read() -> Iterator[Batch]:
        for pieces in zip(*map(_slices, arrays), strict=True):
            faults: dict[int, str] = {}
            try:
                converted = [column.convert(piece, faults) for column, piece in zip(columns, pieces, strict=True)]
            except ShapeError as error:
                raise InputError(f"{origin}: {error}.") from None
            converted += [own_column(map(shape.clean, _cells(pieces[at]))) for at, shape in uneven.items()]
            yield Batch(pa.table(converted, schema=schema), faults)

    return Readable(schema, read)


def _repeats_a_column(frame: Any, name: object, level: Any) -> bool:
    return any(label == name and level.array.equals(column.array) for label, column in frame.items())


def _as_name(label: object) -> str:
    """The levels of a name such as `("price", "mean")` are joined, so that a prompt can write it."""
    return "_".join(str(level) for level in label if level != "") if isinstance(label, tuple) else str(label)


def _slices(array: Any) -> Iterator[Any]:
    return (array[start : start + limits.OBJECT_ROWS] for start in range(0, len(array), limits.OBJECT_ROWS))


def _open_column(name: str, array: Any, origin: str) -> _FrameColumn:
    dtype = array.dtype
    if is_a(dtype, "pandas", "CategoricalDtype"):
        return _of_categories(name, array, origin)
    if is_a(dtype, "pandas", "SparseDtype"):
        dense = _of_objects(name, array, origin) if dtype.kind == "O" else _typed(name, array[:0].to_dense(), origin)
        return _FrameColumn(dense.type, lambda piece, faults: dense.convert(piece.to_dense(), faults))
    if is_a(dtype, "pandas", "PeriodDtype") or is_a(dtype, "pandas", "IntervalDtype"):
        # Arrow would show the model the number that pandas keeps for "2024-03".
        return _FrameColumn(
            pa.string(), lambda piece, _: pa.array(map(str, piece), pa.string(), mask=piece.isna(), size=len(piece))
        )
    if dtype.name == "object" or getattr(dtype, "storage", None) == "python":
        return _of_objects(name, array, origin)
    return _typed(name, array, origin)


def _typed(name: str, array: Any, origin: str) -> _FrameColumn:
    try:
        type_ = pa.array(array[:0], from_pandas=True).type
    except (pa.ArrowException, TypeError):
        raise unfit_column(origin, name, f"values of type {array.dtype}") from None

    def convert(piece: Any, _: dict[int, str]) -> pa.Array:
        values = pa.array(piece, from_pandas=True)
        values = plain(values.combine_chunks() if isinstance(values, pa.ChunkedArray) else values)
        is_float = values.type in (pa.float32(), pa.float64())
        return pc.if_else(pc.is_nan(values), None, values) if is_float else values

    return _FrameColumn(storable_type(name, type_, origin), convert)


def _of_categories(name: str, array: Any, origin: str) -> _FrameColumn:
    categories = array.categories.array
    inner = _open_column(name, categories, origin)

    def convert(piece: Any, faults: dict[int, str]) -> pa.Array:
        missing = piece.codes < 0
        found: dict[int, str] = {}
        present = inner.convert(categories.take(piece.codes[~missing]), found)
        rows = (~missing).nonzero()[0]
        faults.update((int(rows[at]), reason) for at, reason in found.items())
        return present.take(pa.array((~missing).cumsum() - 1, mask=missing))

    return _FrameColumn(inner.type, convert)


def _of_objects(name: str, array: Any, origin: str) -> _FrameColumn:
    shape = InferredType(depth=1)
    try:
        for piece in _slices(array):
            shape.observe(_cells(piece))
    except ShapeError as error:
        raise InputError(f"{origin}, column {name!r}: {error}.") from None
    if shape.is_mixed():
        raise unfit_column(origin, name, "values of several types or Python objects")
    type_, uneven = shape.settle(name), shape if shape.is_uneven() else None
    return _FrameColumn(type_, lambda piece, faults: to_column(name, _cells(piece), shape, faults), uneven)


def _cells(piece: Any) -> list[Any]:
    return [None if is_nan(cell) else cell for cell in piece.tolist()]
