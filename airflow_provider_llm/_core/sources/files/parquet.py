"""Parquet files, a few pages at a time however large their row groups are.

An INT96 timestamp can have both nanoseconds and a far date. Arrow holds only one of the two, and by default wraps a far
date round. So a column is read in nanoseconds where its dates allow, else in microseconds, or as text if it needs both.
"""

from __future__ import annotations

import re
import shutil
import tempfile
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from enum import Flag, auto
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.files.text import GZIP_ERRORS, IF_TEXT, misnamed
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import WatchedFile
from airflow_provider_llm._core.storage.values import leaves, timestamp_text

_NEAR_MICROS = 2**63 // 1_000 - 1

# The footer does not tell how large rows are once decoded, so reads start at one row and grow to this.
_MOST_ROWS_PER_READ = 100
_COLUMN_BUFFERS = 16 * 2**20
_REASONS = {
    "encrypt|decrypt": "is encrypted. Export it without encryption",
    "invalid utf-?8": "has a text column whose bytes are not UTF-8. Export it as UTF-8, or as binary",
    "checksum": "is damaged: a page does not match its checksum. Export it again",
    "too deep|deeply nested": f"cannot be read: {limits.TOO_DEEP}",
    "not (yet )?(implemented|supported)|unsupported|not built": (
        "uses a compression, an encoding or a type that pyarrow cannot read. Export it with Snappy and plain types"
    ),
}


class _Int96Range(Flag):
    FAR_DATES = auto()
    NANOSECONDS = auto()


class _Int96Column(NamedTuple):
    in_nanos: pa.DataType
    in_micros: pa.DataType
    need: _Int96Range


_Int96Columns = dict[str, _Int96Column]
_Needs = dict[str, _Int96Range]


def _int96_names(parquet: pq.ParquetFile) -> list[str]:
    """The columns that hold any, at whatever depth."""
    paths = zip(parquet.reader.column_paths, parquet.schema, strict=True)
    return list(dict.fromkeys(path[0] for path, leaf in paths if leaf.physical_type == "INT96"))


def _survey(files: list[pq.ParquetFile], names: list[str], origin: str) -> _Int96Columns:
    """From one file, opened in nanoseconds, microseconds and milliseconds."""
    needs = dict.fromkeys(names, _Int96Range(0))
    pieces = (file.iter_batches(1_000, columns=names, use_threads=False) for file in files)
    for batches in zip(*pieces, strict=True):
        for name in names:
            for nanos, micros, millis in zip(*(leaves(batch[name]) for batch in batches), strict=True):
                if nanos.type == micros.type:
                    continue
                if _is_wrapped(nanos, micros, millis):
                    raise InputError(
                        f"{origin}: {name!r} holds an INT96 timestamp that cannot be read for certain, such as one "
                        "after the year 287,000 or before 4713 BC. Export it in microseconds, or as text."
                    )
                needs[name] |= _need(nanos, micros)
    schemas = files[0].schema_arrow, files[1].schema_arrow
    return {name: _Int96Column(schemas[0].field(name).type, schemas[1].field(name).type, needs[name]) for name in names}


def _holding_type(name: str, column: _Int96Column, need: _Int96Range, origin: str) -> pa.DataType:
    if _Int96Range.FAR_DATES not in need:
        return column.in_nanos
    if _Int96Range.NANOSECONDS not in need:
        return column.in_micros
    if pa.types.is_timestamp(column.in_nanos):
        return pa.string()
    raise InputError(
        f"{origin}: the timestamps inside {name!r} have both nanoseconds and dates outside the years 1678 to 2261, "
        "which no one type holds. Export them in microseconds, or as text."
    )


def _with_far_dates(nanos: pa.RecordBatch, micros: pa.RecordBatch, schema: pa.Schema) -> pa.RecordBatch:
    """The first batch, with the columns that the second holds better."""
    columns = dict(zip(schema.names, nanos.columns, strict=True))
    for name in micros.schema.names:
        if schema.field(name).type == pa.string():
            parts = micros[name].view(pa.int64()).to_pylist(), _rest(nanos[name], micros[name]).to_pylist()
            texts = [None if at is None else timestamp_text(at * 1_000 + rest) for at, rest in zip(*parts, strict=True)]
            columns[name] = pa.array(texts, pa.string())
        elif micros[name].type == schema.field(name).type:
            columns[name] = micros[name]
    return pa.record_batch(list(columns.values()), schema=schema)


def _is_wrapped(nanos: pa.Array, micros: pa.Array, millis: pa.Array) -> bool:
    """Arrow takes a negative day or time of day, which writers leave when they overflow, for a huge one.

    Such a day is too far for microseconds. Such a time adds 2**64 nanoseconds, which are no whole microseconds.
    """
    ticks = millis.view(pa.int64())
    moved = pc.and_(pc.greater(ticks, _NEAR_MICROS // 1_000), pc.less(ticks, 2**64 // 10**6 + 86_400_000))
    return bool(pc.any(pc.or_(pc.greater(ticks, _NEAR_MICROS), pc.and_(moved, _is_fine(nanos, micros)))).as_py())


def _is_fine(nanos: pa.Array, micros: pa.Array) -> pa.Array:
    return pc.not_equal(_rest(nanos, micros), 0)


def _need(nanos: pa.Array, micros: pa.Array) -> _Int96Range:
    far = any(abs(end or 0) > _NEAR_MICROS for end in pc.min_max(micros.view(pa.int64())).as_py().values())
    fine = pc.any(_is_fine(nanos, micros)).as_py()
    return (_Int96Range.FAR_DATES if far else _Int96Range(0)) | (_Int96Range.NANOSECONDS if fine else _Int96Range(0))


def _rest(nanos: pa.Array, micros: pa.Array) -> pa.Array:
    """The nanoseconds past each microsecond. The product wraps round just as the reading did."""
    return pc.subtract(nanos.view(pa.int64()), pc.multiply(micros.view(pa.int64()), 1_000))


class _Footer(NamedTuple):
    schema: pa.Schema
    rows: int
    int96: _Int96Columns


def open_parquets(files: Sequence[Location], scratch: Path) -> list[Readable | None]:
    """Together, since one far date decides how that column is read in all of them."""
    footers = [_footer(file, scratch) for file in files]
    needs: _Needs = defaultdict(lambda: _Int96Range(0))
    for footer in filter(None, footers):
        for name, column in footer.int96.items():
            needs[name] |= column.need
    return [footer and _readable(file, scratch, footer, needs) for file, footer in zip(files, footers, strict=True)]


def _footer(file: Location, scratch: Path) -> _Footer | None:
    with file.open(cache_type="none") as stream:
        if not stream.read(1):
            return None
    with _opened(file, scratch) as parquet:
        schema, rows = parquet.schema_arrow, _rows(parquet)
        names = _int96_names(parquet)
    if len(set(schema.names)) < len(schema):
        raise InputError(f"{file} has several columns of the same name. Rename all but one.")
    if not names:
        return _Footer(schema, rows, {})
    with ExitStack() as stack:
        readers = [stack.enter_context(_opened(file, scratch, unit)) for unit in ("ns", "us", "ms")]
        return _Footer(schema, rows, _survey(readers, names, str(file)))


def _readable(file: Location, scratch: Path, footer: _Footer, needs: _Needs) -> Readable:
    schema = footer.schema
    for name, column in footer.int96.items():
        type_ = _holding_type(name, column, needs[name], str(file))
        schema = schema.set(schema.get_field_index(name), schema.field(name).with_type(type_))
    return Readable(schema, partial(_read, file, scratch, footer, schema))


@contextmanager
def _opened(file: Location, scratch: Path, int96_unit: str = "ns") -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        if file.is_gzip:
            scratch.mkdir(parents=True, exist_ok=True)
            stream = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            try:
                with file.open_unpacked() as packed:
                    if stream.write(packed.read(4).removesuffix(b"PAR1")):
                        raise _unreadable(file)
                    packed.seek(0)
                    shutil.copyfileobj(packed, stream)
            except GZIP_ERRORS:
                raise _unreadable(file) from None
        else:
            # Columns are read in turns from all over the file, so reading ahead would be wasted.
            stream = stack.enter_context(file.open_unpacked(cache_type="none"))
        watched = WatchedFile(stream)
        try:
            metadata = pq.read_metadata(watched)
            yield pq.ParquetFile(
                watched,
                metadata=metadata,
                pre_buffer=False,
                buffer_size=max(_COLUMN_BUFFERS // (metadata.num_columns or 1), 2**12),
                page_checksum_verification=True,
                coerce_int96_timestamp_unit=int96_unit,
            )
        except (pa.ArrowException, OSError, UnicodeDecodeError) as error:
            if watched.failed or isinstance(error, MemoryError):
                raise
            raise _unreadable(file, str(error)) from None


def _unreadable(file: Location, complaint: str = "") -> InputError:
    """Arrow's complaint is not passed on, since it may quote a value."""
    for words, reason in _REASONS.items():
        if re.search(words, complaint, re.I):
            return InputError(f"{file} {reason}.")
    problem = f"{file} is cut off, damaged or not Parquet. Export it again. If it holds text, {IF_TEXT}."
    return misnamed(file) or InputError(problem)


def _rows(parquet: pq.ParquetFile) -> int:
    """Some writers leave the file's own count at 0."""
    return sum(parquet.metadata.row_group(at).num_rows for at in range(parquet.num_row_groups))


def _read(file: Location, scratch: Path, footer: _Footer, schema: pa.Schema) -> Iterator[Batch]:
    far = [name for name in footer.int96 if schema.field(name) != footer.schema.field(name)]
    with ExitStack() as stack:
        readers = [stack.enter_context(_opened(file, scratch, unit)) for unit in (("ns", "us") if far else ("ns",))]
        parquet, rows = readers[0], footer.rows
        if parquet.schema_arrow != footer.schema or _rows(parquet) != rows:
            raise changed(file)
        pieces = parquet.iter_batches(batch_size=1, use_threads=False)
        if far:
            in_micros = readers[1].iter_batches(batch_size=1, columns=far, use_threads=False)
            pieces = (_with_far_dates(*both, schema) for both in zip(pieces, in_micros, strict=True))
        held: list[pa.RecordBatch] = []
        count = size = total = 0
        for piece in pieces:
            piece_size = piece.get_total_buffer_size()
            if held and (count + len(piece) > limits.BATCH_ROWS or size + piece_size > limits.BATCH_BYTES):
                yield _joined(held)
                held, count, size = [], 0, 0
            held.append(piece)
            count, size, total = count + len(piece), size + piece_size, total + len(piece)
            fitting = len(piece) * limits.BATCH_BYTES // (piece_size or 1)
            for reader in readers:
                reader.reader.set_batch_size(max(1, min(fitting, 4 * len(piece), _MOST_ROWS_PER_READ)))
        if total != rows:
            raise pa.ArrowInvalid("fewer rows than the footer promises")
        if held:
            yield _joined(held)


def _joined(pieces: list[pa.RecordBatch]) -> Batch:
    table = pa.Table.from_batches(pieces).combine_chunks()
    table.validate(full=True)  # Reading does not check that strings are UTF-8.
    return Batch(table, {})
