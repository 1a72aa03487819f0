"""Files on disk or in object storage: written whole or not at all, and read as bytes or text."""

from __future__ import annotations

import codecs
import errno
import gzip
import io
import os
import posixpath
import secrets
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass, replace
from functools import cache
from glob import has_magic
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple, TypeVar

import filetype
import tenacity
from fsspec import AbstractFileSystem
from fsspec.implementations.local import LocalFileSystem

from airflow_provider_llm._core.contract.errors import InputError

# A result line repeats its request, which may be 100 MB.
MAX_LINE_BYTES = 256 << 20
_REMOTE_BLOCK = 4 << 20

A = TypeVar("A")
B = TypeVar("B")

# Both mean that nothing was changed. S3 answers 409 to writes of one name that overlap, and Cloud Storage answers 429
# to more than about one change of a name in a second.
_patiently = tenacity.Retrying(
    retry=tenacity.retry_if_exception(lambda error: _status(error) in (409, 429)),
    wait=tenacity.wait_random_exponential(0.1, max=5),
    stop=tenacity.stop_after_attempt(12) | tenacity.stop_after_delay(60),
    reraise=True,
)


class FileType(NamedTuple):
    media_type: str
    extension: str


UNKNOWN_FILE = FileType("application/octet-stream", "bin")


@dataclass(frozen=True)
class Location:
    """A path on an fsspec file system. As text, it is the URI that any other tool would take."""

    fs: AbstractFileSystem
    path: str
    root: str = ""  # such as s3://
    conn_id: str | None = None
    account: str = ""  # what follows the container in Azure's long address, such as @name.dfs.core.windows.net

    @classmethod
    def local(cls, path: str | os.PathLike[str]) -> Location:
        return cls(LocalFileSystem(), os.path.abspath(os.path.expanduser(path)))

    def __truediv__(self, name: str) -> Location:
        return replace(self, path=posixpath.join(self.path, name))

    def __str__(self) -> str:
        bucket, slash, key = self.path.partition("/")
        return self.root + bucket + self.account + slash + key

    @property
    def uri(self) -> str:
        """Opens it again in another task, with the same credentials."""
        return str(self).replace("://", f"://{self.conn_id}@", 1) if self.conn_id else str(self)

    @property
    def name(self) -> str:
        return posixpath.basename(self.path)

    @property
    def is_local(self) -> bool:
        return isinstance(self.fs, LocalFileSystem)

    @property
    def local_path(self) -> Path:
        assert self.is_local
        return Path(self.path)

    def relative_to(self, folder: Location) -> str:
        return posixpath.relpath(self.path, folder.path)

    def is_within(self, folder: Location) -> bool:
        """Whether this is `folder` or lies below it, whichever connection or link leads there."""
        if self.fs.protocol != folder.fs.protocol:
            return False
        resolve = os.path.realpath if self.is_local else posixpath.normpath
        return (resolve(self.path) + "/").startswith(resolve(folder.path).rstrip("/") + "/")

    def open(self, **options: Any) -> IO[bytes]:
        self.fs.invalidate_cache(self.path)
        return self.fs.open(self.path, "rb", **options)

    @property
    def is_gzip(self) -> bool:
        return self.name.lower().endswith((".gz", ".gzip"))

    @contextmanager
    def open_unpacked(self, **options: Any) -> Iterator[Any]:
        with (
            self.open(block_size=_REMOTE_BLOCK, **options) as stream,
            gzip.open(stream) if self.is_gzip else nullcontext(stream) as unpacked,
        ):
            yield unpacked

    def read(self) -> bytes | None:
        """The content, or None where there is no such file. Any other failure is raised."""
        self.fs.invalidate_cache(self.path)  # s3fs would take an earlier listing as proof that it is not there
        try:
            return self.fs.cat_file(self.path, start=0)  # without a range, s3fs first asks for the size
        except FileNotFoundError:
            return None
        except OSError as error:
            if _status(error) == 416:  # an empty file has no range
                return b""
            raise

    def files(self) -> list[Location]:
        """Every file below this folder, sorted. A folder that is not there is empty."""
        self.fs.invalidate_cache(self.path)
        # By default fsspec leaves out a folder that it cannot read, which would look like "nothing here".
        if self.is_local:
            found = self._walk_disk()
        elif "s3" in self.fs.protocol and "/" in self.path:  # or s3fs makes three calls to find nothing
            found = self.fs.find(posixpath.dirname(self.path), prefix=f"{self.name}/")
        else:
            found = self.fs.find(self.path)
        return [replace(self, path=path) for path in sorted(found) if not path.endswith("/")]

    def write(self, data: bytes) -> None:
        if self.is_local:
            self._publish(lambda draft: draft.write_bytes(data), os.replace)
        else:
            _patiently(self.fs.pipe_file, self.path, data)

    def create(self, data: bytes) -> bool:
        """Write the file unless it exists. Of several writers, exactly one gets True."""
        # A client that repeats a write after a lost reply collides with itself.
        return self._write_new(data) or self.read() == data

    def _write_new(self, data: bytes) -> bool:
        try:
            if self.is_local:
                self._publish(lambda draft: draft.write_bytes(data), os.link)
            else:
                _patiently(self.fs.pipe_file, self.path, data, mode="create")
        except OSError as error:
            if not _says_it_exists(error):
                raise
            return False
        return True

    def upload(self, file: Path) -> None:
        if self.is_local:
            self._publish(lambda draft: shutil.copyfile(file, draft), os.replace)
        else:
            _patiently(self.fs.put_file, str(file), self.path)

    def delete(self) -> None:
        with suppress(FileNotFoundError):
            _patiently(self.fs.rm_file, self.path)

    def _walk_disk(self) -> list[str]:
        def check(error: OSError) -> None:
            if not isinstance(error, FileNotFoundError):
                raise error

        walk = os.walk(self.path, onerror=check)
        return [os.path.join(folder, name) for folder, _, names in walk for name in names]

    def _publish(self, fill: Callable[[Path], object], place: Callable[[Path, Path], None]) -> None:
        """Give a disk what object storage has built in: a killed writer leaves no half file."""
        target = Path(self.path)
        draft = target.with_name(f".{target.name}.{secrets.token_hex(4)}.draft")
        # Another process may remove the folder while it is empty, or sweep the draft away.
        again = tenacity.retry_if_exception_type(FileNotFoundError)
        for attempt in tenacity.Retrying(retry=again, stop=tenacity.stop_after_attempt(5), reraise=True):
            with attempt:
                target.parent.mkdir(parents=True, exist_ok=True)
                try:
                    fill(draft)
                    with draft.open("rb") as written:
                        os.fsync(written.fileno())
                    place(draft, target)
                finally:
                    draft.unlink(missing_ok=True)


def require_conditional_create(work_dir: Location) -> None:
    """Refuse a work_dir in which two runs could both create the same record."""
    if work_dir.is_local:
        _probe_disk(work_dir)
    else:  # The probe stays, so one refused call proves it again, even of a copy in another store.
        _require_refusal(work_dir / "probe.json", f"work_dir {work_dir}")


@cache
def _probe_disk(work_dir: Location) -> None:
    require_exclusive(work_dir, f"work_dir {work_dir}")


def require_exclusive(folder: Location, place: str) -> None:
    """The same test of any folder, leaving nothing in it. `place` opens the error's sentence."""
    _require_refusal(probe := folder / f".{secrets.token_hex(8)}.draft", place)
    probe.delete()


def _require_refusal(probe: Location, place: str) -> None:
    try:
        if not (probe._write_new(b"{}") and probe._write_new(b"{}")):
            return
        probe.delete()
        fault = "it let a second create replace the first"
    except OSError as error:
        lacks_it = error.errno in (errno.EPERM, errno.ENOSYS, errno.ENOTSUP)  # such as a disk with no hard links
        if not lacks_it and isinstance(error, PermissionError | NotADirectoryError | FileNotFoundError):
            raise InputError(f"{place} cannot be written: {error}") from None
        if not lacks_it and _status(error) not in (400, 405, 501):
            raise
        fault = f"it answered: {error}"
    raise InputError(
        f"{place} cannot create a file only if it is absent ({fault}), so runs would overwrite each other. "
        "Use S3, Cloud Storage, Azure, another store that honours If-None-Match, or a disk with hard links."
    )


def delete_all(files: Sequence[Location]) -> None:
    """With one call where the store has one. Raises if a file stays. The files lie on one file system."""
    # fsspec would take some names for patterns.
    if len(files) > 1 and not files[0].is_local and not any(has_magic(file.path) for file in files):
        with suppress(FileNotFoundError):
            files[0].fs.rm([file.path for file in files])
        files = _still_there(files)  # S3 reports failures key by key, and s3fs discards them
    for file in files:
        file.delete()
    if files and not files[0].is_local and (left := _still_there(files)):
        raise OSError(f"{left[0]} is still there after it was deleted. Check the store's permissions and retention.")


def _still_there(files: Sequence[Location]) -> list[Location]:
    folder = replace(files[0], path=posixpath.commonpath([posixpath.dirname(file.path) for file in files]))
    listed = {file.path for file in folder.files()}
    return [file for file in files if file.path in listed]


def remove_empty_folders(top: Location) -> None:
    """Object storage has none."""
    for folder, _, _ in os.walk(top.path, topdown=False) if top.is_local else ():
        with suppress(OSError):  # not empty
            os.rmdir(folder)


def in_parallel(read: Callable[[A], B], items: Sequence[A]) -> list[B]:
    """For many small reads, whose time goes into waiting."""
    with ThreadPoolExecutor(8) as pool:
        return list(pool.map(read, items))


def _says_it_exists(error: OSError) -> bool:
    # s3fs knows a lost race only by a detail of Amazon's reply, which other S3 stores leave out.
    code = _s3_reply(error).get("Error", {}).get("Code")
    return isinstance(error, FileExistsError) or code == "PreconditionFailed" or _status(error) == 412


def _status(error: BaseException) -> object:
    """The HTTP status behind an error of s3fs or gcsfs."""
    return _s3_reply(error).get("ResponseMetadata", {}).get("HTTPStatusCode") or getattr(error, "code", None)


def _s3_reply(error: BaseException) -> dict[str, Any]:
    reply = getattr(error.__cause__, "response", None)
    return reply if isinstance(reply, dict) else {}


def file_type(data: bytes) -> FileType:
    """By a file's first bytes. A text may happen to start like another format."""
    kind = filetype.guess(data) if data else None
    return FileType(kind.mime, kind.extension) if kind else UNKNOWN_FILE


def open_text(stream: IO[bytes], encoding: str = "utf-8", newline: str = "\n") -> IO[str]:
    """Bytes that are not valid become surrogates, which `encode` refuses, so that a caller knows the line at fault."""
    codec = "utf-8-sig" if codecs.lookup(encoding).name == "utf-8" else encoding
    return io.TextIOWrapper(stream, codec, "surrogateescape", newline)


def numbered_lines(stream: IO[bytes]) -> Iterator[tuple[int, bytes | None]]:
    """Blank lines are left out. One that is over the limit comes as None and ends the stream."""
    with open_text(stream) as text:
        for number in count(1):
            line = text.readline(MAX_LINE_BYTES + 1).encode(errors="surrogateescape")
            if len(line) > MAX_LINE_BYTES:
                yield number, None
            if not line or len(line) > MAX_LINE_BYTES:
                return
            if not line.isspace():
                yield number, line
