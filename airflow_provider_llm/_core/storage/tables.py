"""Tables in files, a block at a time: Parquet with a format version to keep, and Arrow for scratch space."""

from __future__ import annotations

import io
import uuid
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from itertools import accumulate, pairwise
from pathlib import Path
from typing import IO, Any, Self

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.requests import KEY_BYTES
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION, newer_format

KEY = pa.binary(KEY_BYTES)
BLOCK_ROWS = 10_000
BLOCK_BYTES = 8 << 20
_VERSION_KEY = b"airflow_provider_llm.format_version"
# Trying a dictionary on other columns, which mostly hold distinct texts, only costs time.
_REPETITIVE = ["system", "pieces", "status", "error", "model", "wire", "buyer"]
_SAMPLE_BYTES = 128 << 10
_SMALL_BYTES = 256 << 10  # such a file is fetched with one call


class TableWriter:
    """Writes a versioned Parquet file in row groups of about one block, however the rows arrive."""

    def __init__(self, file: Path, schema: pa.Schema, compression: str = "snappy") -> None:
        self.file = file
        self.rows = self.blocks = 0
        self._writer = pq.ParquetWriter(
            file,
            schema.with_metadata({**(schema.metadata or {}), _VERSION_KEY: str(FORMAT_VERSION)}),
            compression=compression,
            write_statistics=False,
            write_page_checksum=True,
            use_dictionary=_REPETITIVE,
        )
        self._held: list[pa.Table] = []
        self._held_rows = self._held_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._flush()
        self._writer.close()

    def write(self, table: pa.Table) -> None:
        self._held.append(table)
        self.rows += len(table)
        self._held_rows += len(table)
        self._held_bytes += table.nbytes
        if self._held_rows >= BLOCK_ROWS or self._held_bytes >= BLOCK_BYTES:
            self._flush()

    def _flush(self) -> None:
        if self._held_rows:
            self._writer.write_table(pa.concat_tables(self._held), row_group_size=self._held_rows)
            self.blocks += 1
        self._held, self._held_rows, self._held_bytes = [], 0, 0


def write_table(file: Path, table: pa.Table) -> Path:
    with TableWriter(file, table.schema, _compression_for(table)) as writer:
        writer.write(table)
    return file


def _compression_for(table: pa.Table) -> str:
    """Compressing takes most of the time of writing and reading a plan, so it has to halve a large table."""
    if table.nbytes < 16 * _SAMPLE_BYTES:
        return "snappy"
    sample, sizes = table.slice(0, len(table) * _SAMPLE_BYTES // table.nbytes + 1), {}
    for compression in ("snappy", "none"):
        sink = pa.MockOutputStream()
        pq.write_table(sample, sink, compression=compression, use_dictionary=_REPETITIVE, write_statistics=False)
        sizes[compression] = sink.size()
    return "snappy" if 2 * sizes["snappy"] <= sizes["none"] else "none"


class WatchedFile(io.RawIOBase):
    """Notes a failure of the storage, since Arrow reports damaged data as OSError too."""

    def __init__(self, stream: IO[bytes]) -> None:
        self.stream = stream
        self.failed = False

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        try:
            return self.stream.read(size)
        except Exception:
            self.failed = True
            raise

    def seek(self, offset: int, whence: int = 0) -> int:
        return self.stream.seek(offset, whence)

    def tell(self) -> int:
        return self.stream.tell()


class StoredTable:
    """A Parquet file that we wrote. Damage is an error that names the file and `way_out`."""

    def __init__(self, location: Location, way_out: str) -> None:
        self.location = location
        self._way_out = way_out

    @contextmanager
    def _open(self) -> Iterator[pq.ParquetFile]:
        watched = None
        try:
            with self._stream() as stream:
                watched = WatchedFile(stream)
                file = pq.ParquetFile(watched, page_checksum_verification=True)
                version = int((file.schema_arrow.metadata or {}).get(_VERSION_KEY, 0))
                if version > FORMAT_VERSION:
                    raise newer_format(self.location, version)
                if not version:
                    raise pa.ArrowInvalid("no format version")
                yield file
        except FileNotFoundError:
            raise MissingFile(self.location, self._way_out) from None
        except (pa.ArrowInvalid, OSError):
            if watched is None or watched.failed:
                raise
            raise RecordError(f"{self.location} is damaged. {self._way_out}") from None

    def _stream(self) -> IO[bytes]:
        if self.location.is_local:
            return self.location.open()
        start = self.location.fs.cat_file(self.location.path, start=0, end=_SMALL_BYTES)
        return io.BytesIO(start) if len(start) < _SMALL_BYTES else self.location.open(cache_type="none")

    def read(self, columns: Sequence[str] | None = None) -> pa.Table:
        with self._open() as file:
            return file.read(columns, use_threads=False).replace_schema_metadata(None)

    def blocks(self, columns: Sequence[str] | None = None, only: Iterable[int] | None = None) -> Iterator[pa.Table]:
        with self._open() as file:
            for number in range(file.num_row_groups) if only is None else only:
                yield file.read_row_group(number, columns, use_threads=False).replace_schema_metadata(None)


class MissingFile(RecordError):
    """A file that a record or a listing named is not there."""

    def __init__(self, file: Location, way_out: str) -> None:
        super().__init__(f"{file} is missing. {way_out}")
        self.file = file


class ArrowFile:
    """A temporary file of tables, each with its own schema, which can be read any number of times."""

    def __init__(self, path: Path, compression: str | None = None) -> None:
        self.path = path
        self._options = pa.ipc.IpcWriteOptions(compression=compression, use_threads=False)

    @classmethod
    def create(cls, scratch: Path, tables: Iterable[pa.Table] = (), compression: str | None = None) -> Self:
        scratch.mkdir(parents=True, exist_ok=True)
        file = cls(scratch / f"{uuid.uuid4().hex}.arrows", compression)
        file.path.touch()
        for table in tables:
            file.append(table)
        return file

    def append(self, table: pa.Table) -> None:
        with (
            pa.OSFile(str(self.path), "ab") as file,
            pa.ipc.new_stream(file, table.schema, options=self._options) as writer,
        ):
            writer.write_table(table)

    def tables(self) -> Iterator[pa.Table]:
        with pa.OSFile(str(self.path)) as file:
            while file.tell() < file.size():
                yield pa.ipc.open_stream(file).read_all()

    def batches(self) -> Iterator[pa.RecordBatch]:
        return (batch for table in self.tables() for batch in table.to_batches())


def table_of(columns: Iterable[Any], schema: pa.Schema) -> pa.Table:
    arrays = [pa.array(column, field.type) for column, field in zip(columns, schema, strict=True)]
    return pa.table(arrays, schema=schema)


def mapped(table: pa.Table) -> pa.Table:
    """The same table, read from disk as it is used. A mapping outlives its file's name."""
    with scratch_folder() as scratch:
        with pa.ipc.new_stream(file := str(scratch / "table.arrow"), table.schema) as writer:
            writer.write_table(table)
        with pa.memory_map(file) as source:
            return pa.ipc.open_stream(source).read_all()


def stretches(sizes: pa.Array | pa.ChunkedArray, limit: int) -> list[slice]:
    """Cuts a series of rows so that no stretch passes the limit by more than its last row."""
    counts = pc.divide(pc.subtract(pc.cumulative_sum(sizes), sizes), limit).value_counts().field("counts")
    return [slice(*ends) for ends in pairwise(accumulate(counts.to_pylist(), initial=0))]


def few_values(column: pa.ChunkedArray) -> list[Any]:
    """`to_pylist` for a column that mostly repeats itself."""
    distinct = column.unique()
    values = distinct.to_pylist()
    if len(values) == 1:
        return values * len(column)
    return [values[place] for place in pc.index_in(column, distinct).to_pylist()]


def rows_for(table: pa.Table, keys: pa.Array | pa.ChunkedArray) -> pa.Table:
    """For each key, the table's first row that has it, or nulls."""
    return table.take(pc.index_in(keys, table["key"].combine_chunks()))


def is_first(keys: pa.Array) -> pa.Array:
    """For each key, whether no equal one comes before it."""
    return pc.equal(pc.index_in(keys, keys), numbers(0, len(keys)))


def numbers(start: int, count: int) -> pa.Array:
    # Airflow's constraints may pin a PyArrow that has no `arange`.
    return pc.cumulative_sum(pa.repeat(1, count), start=start - 1)
