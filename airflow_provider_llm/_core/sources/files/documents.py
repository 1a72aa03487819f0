"""A file as one row: its path and its text."""

from __future__ import annotations

import codecs
import logging
from collections.abc import Iterator

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.files.text import GZIP_ERRORS, open_bytes
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)

_SCHEMA = pa.schema([("path", pa.string()), ("text", pa.string())])
_BLOCK = 2**16
# The row holds the path too.
_MOST_BYTES = limits.ROW_BYTES - _BLOCK
_ATTACH = 'To send a PDF or an image as it is, set file_columns=["path"] and leave row.text out of the prompt'


class _NoText(Exception):
    """Says why."""


def open_document(file: Location, encoding: str, *, needs_text: bool) -> Readable:
    """A file without text has null. If the prompt needs text, that row fails and the others run."""

    def read() -> Iterator[Batch]:
        text, faults = None, {}
        try:
            text = _text(file, encoding)
        except FileNotFoundError:
            raise changed(file) from None
        except _NoText as reason:
            log.log(logging.WARNING if needs_text else logging.DEBUG, "%s: %s.", file, reason)
            faults = {0: str(reason)} if needs_text else {}
        try:
            row = pa.table([[file.uri], [text]], schema=_SCHEMA)
        except UnicodeEncodeError:
            raise InputError(f"The name of {file.uri!a} is not valid UTF-8. Rename the file.") from None
        yield Batch(row, faults)

    return Readable(_SCHEMA, read)


def _text(file: Location, encoding: str) -> str:
    decoder = codecs.getincrementaldecoder(encoding)()
    pieces, size = [], 0
    try:
        with open_bytes(file) as stream:
            while block := stream.read(_BLOCK):
                # Some PDFs are plain ASCII, and none of it is the document's text.
                if not size and block.startswith(b"%PDF-"):
                    raise _NoText(f"the file is a PDF, not text. {_ATTACH}")
                pieces.append(decoder.decode(block))
                if "\0" in pieces[-1]:
                    raise UnicodeError
                size += len(pieces[-1].encode())
                if size > _MOST_BYTES:
                    raise _NoText(f"the file is larger than the limit of {limits.ROW_BYTES >> 20} MB")
        return "".join([*pieces, decoder.decode(b"", final=True)]).removeprefix("\ufeff")
    except UnicodeError:
        raise _NoText(
            f"the file is not {encoding} text. If it is text, name its encoding, as in "
            f'source_options={{"format": "files", "encoding": "cp1252"}} or "utf-16". {_ATTACH}'
        ) from None
    except GZIP_ERRORS:
        raise _NoText("the gzip data is cut off or damaged") from None
