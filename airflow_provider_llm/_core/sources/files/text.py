"""The lines of a text file, gzipped or not."""

from __future__ import annotations

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import filetype

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.storage.locations import Location

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
_REMOTE_BLOCK = 4 * 2**20
_NAMES = {"text": "text", "parquet": "Parquet", "xlsx": "a workbook"}
_FORMAT_OF_KIND = {"parquet": "parquet", "xlsx": "xlsx", "xls": "xlsx", "ods": "xlsx"}


def line_error(file: object, line: int, problem: str) -> InputError:
    return InputError(f"{file}, line {line}: {problem}.")


def line_span(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first} to {last}"


def misnamed(file: Location, wanted: str) -> InputError | None:
    """For a file that could not be read in the wanted format: the error, if its content shows another."""
    try:
        with open_bytes(file) as stream:
            head = stream.read(8192)
    except GZIP_ERRORS:
        return None
    kind = "parquet" if head.startswith(b"PAR1") else head and filetype.guess_extension(head)
    # A text's first letters may look like a signature.
    if head and not re.search(rb"[\0-\x08]", head) and kind not in ("parquet", "pdf"):
        fix = 'If it is a table, set source_options={"format": "csv"} or "jsonl". Save HTML or XML as .xlsx or CSV'
        return None if wanted == "text" else InputError(f"{file} holds text, and is not {_NAMES[wanted]}. {fix}.")
    format_ = _FORMAT_OF_KIND.get(kind)
    if (
        not kind or format_ == wanted or (wanted == "xlsx" and kind in ("zip", "doc", "ppt"))
    ):  # which share its containers
        return None
    fix = f'Set source_options={{"format": "{format_}"}}' if format_ else "Unpack or convert it first"
    return InputError(f"{file} is in the {kind} format, and is not {_NAMES[wanted]}. {fix}.")


@contextmanager
def open_bytes(file: Location, **options: Any) -> Iterator[Any]:
    with file.open(block_size=_REMOTE_BLOCK, **options) as stream:
        if _is_gzip(stream):
            with gzip.GzipFile(fileobj=stream) as unpacked:
                yield unpacked
        else:
            yield stream


def _is_gzip(stream: IO[bytes]) -> bool:
    # Not by name: some stores unpack a `.gz` file as they serve it.
    start = stream.read(2)
    stream.seek(0)
    return start == b"\x1f\x8b"


@contextmanager
def open_lines(file: Location, encoding: str, *, newline: str) -> Iterator[Iterator[str]]:
    """Lines with their endings and without a byte-order mark. `newline` is as for `open`."""
    with open_bytes(file) as stream, io.TextIOWrapper(stream, encoding, newline=newline) as text:
        yield _lines(text, file, encoding)


def _lines(text: IO[str], file: Location, encoding: str) -> Iterator[str]:
    number, readline, most = 1, text.readline, limits.ROW_BYTES
    try:
        line = readline(most + 1).removeprefix("\ufeff")
        while line:
            if len(line) >= most // 4 and (len(line) >= most or len(line.encode()) >= most):
                raise line_error(file, number, limits.ROW_TOO_LARGE)
            yield line
            number += 1
            line = readline(most + 1)
    except UnicodeError as error:
        if isinstance(error, UnicodeDecodeError):
            # Decoding runs ahead of the lines handed out.
            ahead = error.object[: error.start].decode(encoding, "replace")
            number += ahead.count("\n") or ahead.count("\r")
        problem = (
            f"the text is not valid {encoding}. Name its encoding, as in "
            'source_options={"encoding": "cp1252"} (Excel\'s "CSV") or "utf-16" (its "Unicode text")'
        )
        raise misnamed(file, "text") or line_error(file, number, problem) from None
    except GZIP_ERRORS:
        raise line_error(file, number, "the gzip data is cut off or damaged") from None
