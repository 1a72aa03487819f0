"""Copies on local disk of what can be read only once. They go when the scratch folder does."""

from __future__ import annotations

import io
import pickle
import uuid
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from types import FunctionType
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.inference import ShapeError

_BLOCK_BYTES = 2 * limits.BATCH_BYTES


def _new_file(scratch: Path) -> Path:
    scratch.mkdir(parents=True, exist_ok=True)
    return scratch / f"source-{uuid.uuid4().hex}"


def spool_tables(tables: Iterable[pa.Table], schema: pa.Schema, scratch: Path) -> Callable[[], Iterator[pa.Table]]:
    """Write the tables, each of one chunk, and give a function that reads them back."""
    path = str(_new_file(scratch))
    with pa.OSFile(path, "wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for table in tables:
            writer.write_table(table)

    def read() -> Iterator[pa.Table]:
        with pa.OSFile(path) as file:
            for batch in pa.ipc.open_stream(file):
                yield pa.Table.from_batches([batch])

    return read


def _definition(key: int) -> Any:
    """Stands in a pickle for the look-up of a class or function, which `_Unpickler` does."""
    raise NotImplementedError


class _Pickler(pickle.Pickler):
    """Leaves classes and functions in memory, since pickle cannot name those defined inside a task."""

    definitions: dict[int, Any]

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, type | FunctionType) and value is not _definition:
            self.definitions[id(value)] = value
            return _definition, (id(value),)
        if isinstance(value, Mapping):
            return dict, (), None, None, iter(value.items())
        return NotImplemented


class _Unpickler(pickle.Unpickler):
    definitions: dict[int, Any]

    def find_class(self, module: str, name: str) -> Any:
        if (module, name) == (__name__, _definition.__name__):
            return self.definitions.__getitem__
        return super().find_class(module, name)


class ItemSpool:
    """An iterator's items, in blocks. Only this object reads what it has pickled."""

    def __init__(self, scratch: Path) -> None:
        self._path = _new_file(scratch)
        self._definitions: dict[int, Any] = {}
        self._blocks: list[tuple[int, int]] = []

    def keep(self, items: Iterator[Any]) -> Iterator[list[Any]]:
        """Write the items and pass them on."""
        with self._path.open("wb") as file:
            while True:
                count, data = self._dump_block(items)
                if not count:
                    return
                file.write(data)
                self._blocks.append((count, len(data)))
                yield self._load_block(count, data)

    def read(self) -> Iterator[list[Any]]:
        with self._path.open("rb") as file:
            for count, size in self._blocks:
                yield self._load_block(count, file.read(size))

    def _dump_block(self, items: Iterator[Any]) -> tuple[int, bytes]:
        buffer, count = io.BytesIO(), 0
        # One at a time, because a generator may fill the same dict again for its next row.
        for item in items:
            pickler = _Pickler(buffer, pickle.HIGHEST_PROTOCOL)
            pickler.definitions = self._definitions
            try:
                pickler.dump(item)
            except RecursionError:
                raise ShapeError(limits.TOO_DEEP) from None
            except (pickle.PicklingError, TypeError, ValueError, AttributeError):
                index = count + sum(rows for rows, _ in self._blocks)
                raise ShapeError(f"the item at index {index} holds a value that cannot be stored in a table") from None
            count += 1
            if count == limits.OBJECT_ROWS or buffer.tell() > _BLOCK_BYTES:
                break
        return count, buffer.getvalue()

    def _load_block(self, count: int, data: bytes) -> list[Any]:
        buffer, items = io.BytesIO(data), []
        for _ in range(count):
            unpickler = _Unpickler(buffer)
            unpickler.definitions = self._definitions
            items.append(unpickler.load())
        return items
