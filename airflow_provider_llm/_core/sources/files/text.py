"""Text files, read as lines, or whole as the one row of a document."""

from __future__ import annotations

import gzip
import logging
import zlib
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import IO, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.chunks import PAGE_LENGTHS
from airflow_provider_llm._core.storage.locations import Location, file_type, open_text

log = logging.getLogger(__name__)

GZIP_ERRORS = (gzip.BadGzipFile, EOFError, zlib.error)
BAD_GZIP = "the gzip data is cut off or damaged. If the file is not gzipped, take .gz off its name"
IF_PARQUET = 'If it is Parquet, set source_options={"format": "parquet"}'
IF_TEXT = 'set source_options={"format": "csv"} or "jsonl"'
_WORKBOOKS = ("xlsx", "xls", "ods")
# Not every format that the library knows, since some signatures are two or three letters that start many a text.
_REMEDIES = {
    **dict.fromkeys(_WORKBOOKS, 'Set source_options={"format": "xlsx"}'),
    **dict.fromkeys(("zip", "bz2", "xz", "zst", "lz4", "7z", "rar", "tar"), "Unpack it first"),
    **dict.fromkeys(("pdf", "docx", "pptx", "sqlite", "png", "jpg", "webp", "tif"), "Convert it first"),
    "gz": "End its name in .gz",
}
_PDF_OR_IMAGE = ("pdf", "png", "jpg", "webp", "tif")
_HEAD_BYTES = 8192

_DOCUMENT = pa.schema([("path", pa.string()), ("text", pa.string())])
_BLOCK = 2**16
# The row holds the path too.
TEXT_BYTES = limits.ROW_BYTES - _BLOCK
_EXTRACT = 'To extract its text, set source_options={"format": "documents"}'
ATTACH = 'To send a PDF or an image as it is, set file_columns=["path"] and leave row.text out of the prompt'


def line_error(file: object, line: int, problem: str) -> InputError:
    return InputError(f"{file}, line {line}: {problem}.")


def line_span(first: int, last: int) -> str:
    return f"line {first}" if first == last else f"lines {first} to {last}"


def misnamed(file: Location, *, is_workbook: bool = False) -> InputError | None:
    """For a file that could not be read: the error, if its content shows another format."""
    try:
        with file.open_unpacked() as stream:
            kind = file_type(stream.read(_HEAD_BYTES)).extension
    except GZIP_ERRORS:
        return None
    if kind not in _REMEDIES or (is_workbook and kind in (*_WORKBOOKS, "zip")):
        return None
    return InputError(f"{file} is in the {kind} format. {_REMEDIES[kind]}.")


@contextmanager
def open_lines(file: Location, encoding: str, *, newline: str) -> Iterator[Iterator[str]]:
    """Lines with their endings. `newline` is as for `open`."""
    with file.open_unpacked() as stream, open_text(stream, encoding, newline) as text:
        yield _lines(text, file, encoding)


def _lines(text: IO[str], file: Location, encoding: str) -> Iterator[str]:
    number, readline, most = 1, text.readline, limits.ROW_BYTES
    try:
        while line := readline(most):
            if len(line if line.isascii() else line.encode()) >= most:
                raise line_error(file, number, limits.ROW_TOO_LARGE)
            yield line
            number += 1
    except UnicodeError as error:
        # The codecs for UTF-16 and UTF-32 fail ahead of the lines handed out.
        where = "" if isinstance(error, UnicodeEncodeError) else ", here or a little further down"
        problem = (
            f"the text is not valid {encoding}{where}. Name its encoding, as in "
            'source_options={"encoding": "cp1252"} (Excel\'s "CSV") or "utf-16" (its "Unicode text")'
        )
        raise misnamed(file) or line_error(
            file, number, f"{problem}. {IF_PARQUET}" if number == 1 else problem
        ) from None
    except GZIP_ERRORS:
        raise line_error(file, number, BAD_GZIP) from None


class NoText(Exception):
    """Says why."""


class Text(NamedTuple):
    text: str | None
    pages: list[int] | None = None  # how many characters each has


def open_document(file: Location, text_of: Callable[[Location], Text], *, needs_text: bool, paged: bool) -> Readable:
    """A file without text has null. If the prompt needs text, that row fails and the others run."""
    schema = _DOCUMENT.append(PAGE_LENGTHS) if paged else _DOCUMENT

    def read() -> Iterator[Batch]:
        found, faults = Text(None), {}
        try:
            found = text_of(file)
        except FileNotFoundError:
            raise changed(file) from None
        except NoText as reason:
            log.log(logging.WARNING if needs_text else logging.DEBUG, "%s: %s.", file, reason)
            faults = {0: str(reason)} if needs_text else {}
        try:
            row = pa.table([[file.uri], [found.text], [found.pages]][: len(schema)], schema=schema)
        except UnicodeEncodeError:
            raise InputError(f"The name of {file.uri!a} is not valid UTF-8. Rename the file.") from None
        yield Batch(row, faults)

    return Readable(schema, read)


def container_of(head: bytes) -> str | None:
    """Which library opens a file that starts like this."""
    if head.startswith(b"%PDF-"):
        return "pdf"
    return "office" if head.startswith((b"PK\3\4", b"\xd0\xcf\x11\xe0", b"{\\rtf")) else None


def stored_text(encoding: str, file: Location) -> Text:
    try:
        with file.open_unpacked() as stream:
            return Text(decoded(stream, encoding, "files"))
    except GZIP_ERRORS:
        raise NoText(BAD_GZIP) from None


def decoded(stream: IO[bytes], encoding: str, format_: str) -> str:
    head, pieces, size = stream.read(_HEAD_BYTES), [], 0
    # Some PDFs are plain ASCII, and in some encodings any bytes are valid.
    if (kind := file_type(head).extension) in _PDF_OR_IMAGE:
        raise NoText(f"the file is a {kind.upper()}, not text. {f'{_EXTRACT}. ' * (kind == 'pdf')}{ATTACH}")
    stream.seek(0)
    try:
        with open_text(stream, encoding, newline="") as text:
            for piece in iter(partial(text.read, _BLOCK), ""):
                if "\0" in piece:  # valid in most encodings, and in no document
                    raise UnicodeError
                pieces.append(piece)
                size += len(piece.encode())
                if size > TEXT_BYTES:
                    raise NoText(f"the file is larger than the limit of {limits.ROW_BYTES >> 20} MB")
        return "".join(pieces)
    except UnicodeError:
        if container_of(head):
            raise NoText(f"the file is an Office document or an archive, not text. {_EXTRACT}") from None
        raise NoText(
            f"the file is not {encoding} text. If it is text, name its encoding, as in "
            f'source_options={{"format": "{format_}", "encoding": "cp1252"}} or "utf-16". {ATTACH}'
        ) from None
