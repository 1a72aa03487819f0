"""Files that travel with a prompt, and files of prepared requests. Only declared columns are ever opened."""

from __future__ import annotations

import base64
import posixpath
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass, replace
from pathlib import Path

import msgspec
import pyarrow as pa

from airflow_provider_llm._core.contract.backend import BatchBackend
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import File
from airflow_provider_llm._core.planning.prompts import Prompter
from airflow_provider_llm._core.sources.files.discovery import version_of
from airflow_provider_llm._core.storage.locations import Location, file_type, numbered_lines
from airflow_provider_llm._core.storage.tables import TableWriter

_MAX_FILE_BYTES = 70_000_000  # 100 MB as base64
_CHAT_TYPES = ("image/png", "image/jpeg", "image/gif", "image/webp", "application/pdf")

_ROWS = pa.schema([("id", pa.string()), ("request", pa.string())])
BODY_PROMPTER = Prompter(lambda row: msgspec.json.decode(row["request"]))


@dataclass(frozen=True)
class FileReader:
    locate: Callable[[str], Location]
    base: Location | None = None  # the folder that relative paths start from

    def __call__(self, cell: object) -> bytes | None:
        """Errors leave the path out, since it is row text."""
        if cell is None or isinstance(cell, bytes):
            return cell
        if not isinstance(cell, str):
            raise InputError(f"A column in file_columns must hold paths or bytes, not {type(cell).__name__}.")
        if not cell.strip():
            return None
        try:
            file = self._file(cell)
            facts = file.fs.info(file.path)
            if facts["type"] != "file" or facts["size"] > _MAX_FILE_BYTES:
                raise RowError(f"The path is not a file of at most {_MAX_FILE_BYTES:,} bytes.", "bad_file")
            return file.fs.cat_file(file.path)
        except (FileNotFoundError, NotADirectoryError, PermissionError, ValueError) as error:
            raise RowError(f"The file cannot be read ({type(error).__name__}).", "bad_file") from None

    def version(self, cell: object) -> str | None:
        """Changes when the file that the cell names does."""
        with suppress(OSError, ValueError):  # reading it says what is wrong
            if isinstance(cell, str) and cell.strip():
                file = self._file(cell)
                return version_of(file.fs.info(file.path))
        return None

    def _file(self, cell: str) -> Location:
        if self.base and cell.startswith(below := self.base.uri.rstrip("/") + "/"):
            # A name from a listing may hold `#` or `?`, which a URI would read differently.
            return self.base / cell.removeprefix(below)
        relative = "://" not in cell and not cell.startswith(("/", "~"))
        return self.base / cell if self.base and relative else self.locate(cell)


def source_folder(source: Location) -> Location:
    """The source if it is a folder, else the nearest folder above the file or glob."""
    path = source.path
    while "/" in path.strip("/") and not source.fs.isdir(path):
        path = posixpath.dirname(path)
    return replace(source, path=path)


def any_file(data: bytes) -> File:
    return {"media_type": file_type(data).media_type, "data": base64.b64encode(data).decode()}


def attachment(data: bytes) -> File:
    file = any_file(data)
    if file["media_type"] not in _CHAT_TYPES:
        raise RowError("The attachment is not a PNG, JPEG, GIF, WebP or PDF file.", "bad_file")
    return file


def prepared_requests(file: Location, backend: BatchBackend) -> Iterator[tuple[str, dict[str, object]]]:
    """Each line's id and body. A line with no id takes its line number."""
    try:
        with file.open_unpacked() as stream:
            for number, line in numbered_lines(stream):
                try:
                    given, body = backend.read_prepared(msgspec.json.decode(line or b"", type=dict))
                except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
                    raise InputError(f"{file}, line {number}: not a JSON object in UTF-8.") from None
                except InputError as error:
                    raise InputError(f"{file}, line {number}: {error}") from None
                yield str(number if given is None else given), body
    except (FileNotFoundError, IsADirectoryError):
        raise InputError(f"There is no file at {file}.") from None


def prepared_table(file: Location, backend: BatchBackend, scratch: Path) -> Location:
    with TableWriter(scratch / "prepared.parquet", _ROWS) as writer:
        for id_, body in prepared_requests(file, backend):
            writer.write(pa.table([[id_], [msgspec.json.encode(body)]], schema=_ROWS))
    return Location.local(writer.file)
