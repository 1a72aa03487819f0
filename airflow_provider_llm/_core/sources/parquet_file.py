"""Parquet files, a few pages at a time however large their row groups are."""

from __future__ import annotations

import gzip
import re
import shutil
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.int96 import (
    Int96Columns,
    Needs,
    holding_type,
    int96_names,
    joint_needs,
    survey,
    with_far_dates,
)
from airflow_provider_llm._core.sources.text import GZIP_ERRORS, misnamed, open_bytes
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import WatchedFile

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


class _Footer(NamedTuple):
    schema: pa.Schema
    rows: int
    int96: Int96Columns


def open_parquets(files: Sequence[Location], scratch: Path) -> list[Readable | None]:
    """Together, since one far date decides how that column is read in all of them."""
    footers = [_footer(file, scratch) for file in files]
    needs = joint_needs(footer.int96 for footer in footers if footer)
    return [footer and _readable(file, scratch, footer, needs) for file, footer in zip(files, footers, strict=True)]


def _footer(file: Location, scratch: Path) -> _Footer | None:
    with file.open(cache_type="none") as stream:
        if not stream.read(1):
            return None
    with _opened(file, scratch) as parquet:
        schema, rows = parquet.schema_arrow, _rows(parquet)
        names = int96_names(parquet)
    if len(set(schema.names)) < len(schema):
        raise InputError(f"{file} has several columns of the same name. Rename all but one.")
    if not names:
        return _Footer(schema, rows, {})
    with ExitStack() as stack:
        readers = [stack.enter_context(_opened(file, scratch, unit)) for unit in ("ns", "us", "ms")]
        return _Footer(schema, rows, survey(readers, names, str(file)))


def _readable(file: Location, scratch: Path, footer: _Footer, needs: Needs) -> Readable:
    schema = footer.schema
    for name, column in footer.int96.items():
        type_ = holding_type(name, column, needs[name], str(file))
        schema = schema.set(schema.get_field_index(name), schema.field(name).with_type(type_))
    return Readable(schema, partial(_read, file, scratch, footer, schema))


@contextmanager
def _opened(file: Location, scratch: Path, int96_unit: str = "ns") -> Iterator[pq.ParquetFile]:
    with ExitStack() as stack:
        # Columns are read in turns from all over the file, so reading ahead would be wasted.
        stream = stack.enter_context(open_bytes(file, cache_type="none"))
        if isinstance(stream, gzip.GzipFile):
            scratch.mkdir(parents=True, exist_ok=True)
            stream = stack.enter_context(tempfile.TemporaryFile(dir=scratch))
            try:
                with open_bytes(file) as packed:
                    if stream.write(packed.read(4).removesuffix(b"PAR1")):
                        raise _unreadable(file)
                    packed.seek(0)
                    shutil.copyfileobj(packed, stream)
            except GZIP_ERRORS:
                raise _unreadable(file) from None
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
    return misnamed(file, "parquet") or InputError(f"{file} is cut off, damaged or not Parquet. Export it again.")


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
            pieces = (with_far_dates(*both, schema) for both in zip(pieces, in_micros, strict=True))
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
