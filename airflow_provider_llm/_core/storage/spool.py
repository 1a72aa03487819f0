"""Tables split into numbered partitions. This is how any number of rows is joined or sorted in bounded memory."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator
from itertools import count
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

_HELD_BYTES = 16 << 20
_ROWS_PER_PARTITION = 200_000
_NUMBERS = count()


class Spool:
    """Rows keep their order within a partition. What does not fit in memory waits in `scratch`."""

    def __init__(self, schema: pa.Schema, scratch: Path) -> None:
        self.schema = schema
        self.rows = 0
        self._stem = scratch / f"spool-{next(_NUMBERS)}"
        self._held: dict[int, list[pa.Table]] = defaultdict(list)
        self._held_bytes = 0
        self._spilt: set[int] = set()

    def add(self, table: pa.Table, partitions: pa.Array | pa.ChunkedArray) -> None:
        table, sizes = table.select(self.schema.names), partitions.value_counts().to_pylist()
        if len(sizes) > 1:
            table = table.take(pc.sort_indices(partitions))
        start = 0
        for partition, size in sorted((line["values"], line["counts"]) for line in sizes):
            self._held[partition].append(table.slice(start, size))
            start += size
        self.rows += len(table)
        self._held_bytes += table.nbytes
        if self._held_bytes > _HELD_BYTES:
            self._spill()

    def append(self, table: pa.Table) -> None:
        """To partition 0, for rows that only wait."""
        self.add(table, pa.repeat(0, len(table)))

    def add_by_text(self, tables: Iterable[pa.Table], column: str, partitions: int) -> Spool:
        """As `add_by_key`, for values that are no hashes. The partitions mean nothing to another process."""
        for table in tables:
            self.add(table, pa.array([hash(value) % partitions for value in table[column].to_pylist()], pa.int64()))
        return self

    def add_by_key(self, tables: Iterable[pa.Table], partitions: int) -> Spool:
        """Equal keys meet in partitions of the same number."""
        for table in tables:
            tags = key_tags(table["key"]).cast(pa.int64())
            self.add(table, pc.shift_right(pc.multiply(tags, partitions), 32))
        return self

    def pieces(self, partition: int) -> Iterator[pa.Table]:
        """A partition can be read once."""
        if partition in self._spilt:
            self._spilt.remove(partition)
            with pa.OSFile(str(self._file(partition))) as file:
                for message in pa.ipc.MessageReader.open_stream(file):
                    yield pa.Table.from_batches([pa.ipc.read_record_batch(message, self.schema)])
            self._file(partition).unlink()
        yield from self._held.pop(partition, ())

    def take(self, partition: int) -> pa.Table:
        return pa.concat_tables(list(self.pieces(partition)) or [self.schema.empty_table()]).combine_chunks()

    def __iter__(self) -> Iterator[tuple[int, pa.Table]]:
        for partition in sorted({*self._held, *self._spilt}):
            yield partition, self.take(partition)

    def join(self, other: Spool) -> Iterator[tuple[pa.Table, pa.Table]]:
        """Each partition, with that of `other` which holds the same keys."""
        for partition, table in self:
            yield table, other.take(partition)

    def anti_join(self, other: Spool) -> Iterator[pa.Table]:
        """The rows whose key `other` lacks."""
        for table, others in self.join(other):
            yield table.filter(pc.invert(has_key_in(table, others)))

    def _spill(self) -> None:
        for partition, tables in self._held.items():
            with self._file(partition).open("ab") as file:
                for batch in pa.concat_tables(tables).combine_chunks().to_batches():
                    file.write(batch.serialize())
        self._spilt.update(self._held)
        self._held.clear()
        self._held_bytes = 0

    def _file(self, partition: int) -> Path:
        return self._stem.with_suffix(f".{partition}")


def has_key_in(table: pa.Table, others: pa.Table) -> pa.ChunkedArray:
    return pc.is_in(table["key"], others["key"].combine_chunks())


def partitions_for(rows: int) -> int:
    return rows // _ROWS_PER_PARTITION + 1


def key_tags(keys: pa.ChunkedArray) -> pa.Array:
    """The first four bytes of each key, as a number. Keys are hashes, so these are spread evenly."""
    return pc.binary_slice(keys.combine_chunks(), 0, 4).view(pa.uint32())
