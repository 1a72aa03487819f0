"""Writes the output folder so that a reader can always tell whether it is whole."""

from __future__ import annotations

import errno
import hashlib
import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.parquet as pq
from msgspec.structs import replace

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.spec import OutputFormat
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.output.folder_lock import (
    LOCK_FOLDER,
    FolderLock,
    HasLeft,
    HeldLock,
    LockRecord,
    Owner,
    lease_for,
)
from airflow_provider_llm._core.output.sheets import SHEET_EXTENSIONS, admit_sheet, cut_answers, write_sheet
from airflow_provider_llm._core.output.sink import Delivery, Sink, flattened
from airflow_provider_llm._core.parsing.types import AnswerType, Invalid
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.sources import source_files, would_read
from airflow_provider_llm._core.sources.files.manifests import GENERATOR, MANIFEST, WRITING, checksum
from airflow_provider_llm._core.storage.locations import Location, file_type, require_exclusive
from airflow_provider_llm._core.storage.values import LISTS, plain_rows
from airflow_provider_llm._core.storage.versions import newer_format

log = logging.getLogger(__name__)

_PASSING = (None, errno.EIO, errno.EBUSY, getattr(errno, "EREMOTEIO", None))

# The underscore makes Parquet readers pass over the folder.
FILES_FOLDER = "_files"
_FILE_NAME = re.compile(rf"{FILES_FOLDER}/[0-9a-f]{{32}}\.\w+")


class _Manifest(msgspec.Struct, kw_only=True):
    format_version: int
    generator: str
    complete: bool
    files: list[str]
    # Releases that know no checksums pass over this key, so the version is the same with and without it.
    checksums: dict[str, str] | None = None
    receipt: dict[str, Any] | None = None


@dataclass(frozen=True)
class Destination(Sink):
    folder: Location
    spelling: str  # as the user wrote it, so that the next task can open it in the same way
    format: OutputFormat = "parquet"

    def check(self, source: Location | None, work_dir: Location | None) -> None:
        """Raise InputError for a folder in which a write would do harm. This and `reserve` come before any money."""
        if source and (
            would_read(source, self.folder / self._part_name(0))
            or any(file.is_within(self.folder) for file in source_files(source))
        ):
            raise InputError(f"The destination {self.folder} overlaps the source {source}. Choose another folder.")
        require_outside_records(self.folder, work_dir)
        with usable(self.folder):
            found = self._lock.names()
        ours = self._listed(found)
        if _strays(found, ours):
            # Read after the listing, since a writer names its parts before it uploads them.
            ours.update(self._lock.latest()[1].parts, self._listed([WRITING, MANIFEST]))
            self._refuse_strays(found, ours)
        if others := [name for name in found if name not in ours and not name.startswith(("_", "."))]:
            files = counted(len(others), "file that is", "files that are")
            log.warning(f"{self.folder} holds {files} not ours, such as {others[0]}. They stay.")

    def admit(self, files: PlanFiles, output: pa.Schema, column: str) -> None:
        if self.format in SHEET_EXTENSIONS:
            admit_sheet(self.format, files, max(files.plan.chunk_rows), output, column)

    def misfits(self, values: pa.Array, outcomes: pa.Table, column: str) -> dict[int, str]:
        return cut_answers(self.format, values, column)

    def reserve(self, comer: Owner | None, clock: Clock, has_left: HasLeft = lambda owner: False) -> None:
        """Prove that the folder can be written. A mapped instance does so by making it its own for the DAG run."""
        with usable(self.folder):
            require_exclusive(self.folder, f"The destination {self.folder}")
        if comer is None:
            return
        own = f'folder, as in destination="{self.spelling.rstrip("/")}/{{{{ ti.map_index }}}}"'
        with usable(self.folder):
            self._lock.reserve(comer, clock, has_left, place=self.folder, own=own, marks=self.folder / LOCK_FOLDER)

    def build(self, number: int, table: pa.Table, column: str, scratch: Path) -> Path:
        file = scratch / self._part_name(number)
        if self.format in SHEET_EXTENSIONS:
            write_sheet(file, flattened(table, column), self.format)
        elif self.format == "jsonl":
            file.write_bytes(msgspec.json.Encoder().encode_lines(plain_rows(table)))
        else:
            # A dictionary of a vector's numbers is given up only after it has taken most of the time.
            pq.write_table(table, file, use_dictionary=table.column_names if _has_vectors(table) else True)
        return file

    def publish(self, delivery: Delivery) -> None:
        """Replace the folder's table with `parts`, and any answer files in `scratch`, once the lock is ours.

        A writer of a newer table has to wait for the lock, so it is enough to call `require_current` under it.
        """
        checksums = {part.name: checksum(part) for part in delivery.parts}
        uploads = {
            file.relative_to(delivery.scratch).as_posix(): file
            for file in [*sorted(delivery.scratch.glob(f"{FILES_FOLDER}/*")), *delivery.parts]
        }
        lease = lease_for(max((file.stat().st_size for file in uploads.values()), default=0))

        def amend(last: LockRecord) -> LockRecord:
            return replace(last, lease=lease, parts=tuple(sorted({*last.parts, *checksums})))

        with self._lock.holding(delivery.clock, amend) as held:
            found, earlier = held.found, self._earlier_files(held, delivery.require_current)
            mark = MANIFEST if MANIFEST in found else WRITING
            held.keep()
            (self.folder / mark).write(_manifest(sorted({*filter(_is_part_name, earlier), *checksums})))
            for name, file in uploads.items():
                held.keep()
                (self.folder / name).upload(file)
                file.unlink()
            for name in sorted(earlier.difference(uploads)):
                held.keep()
                (self.folder / name).delete()
            delivery.require_current()
            held.confirm()
            (self.folder / MANIFEST).write(_manifest(list(checksums), checksums, dict(delivery.receipt)))
            held.keep()
            if WRITING in (mark, *found):
                (self.folder / WRITING).delete()
                held.keep()

    def was_replaced(self, receipt: Mapping[str, Any], clock: Clock) -> bool:
        # Under the lock, since a third try may be half way through writing the same table.
        with self._lock.holding(clock, lambda last: replace(last, lease=lease_for(0))):
            manifest = _read_manifest(self.folder / MANIFEST)
        return not (manifest and manifest.receipt) or manifest.receipt.get("started_at") != receipt.get("started_at")

    @property
    def _lock(self) -> FolderLock:
        return FolderLock(self.folder)

    def _earlier_files(self, held: HeldLock, require_current: Callable[[], None]) -> set[str]:
        """The files of ours that are in the folder. Raises if the lock must not be used."""
        try:
            require_current()
            ours = self._listed(held.found).union(filter(_is_part_name, held.before.parts))
            self._refuse_strays(held.found, ours)
        except Exception:
            # Nothing was uploaded, so a file of one of these names is still someone else's.
            held.record = replace(held.record, parts=held.before.parts)
            raise
        return {name for name in held.found if name in ours or (ours and is_answer_file(name))}

    def _part_name(self, number: int) -> str:
        return f"answers-{number:06}.{SHEET_EXTENSIONS.get(self.format, self.format)}"

    def _listed(self, found: list[str]) -> set[str]:
        """The parts that the manifests among `found` name."""
        manifests = (_read_manifest(self.folder / name) for name in (WRITING, MANIFEST) if name in found)
        return {name for manifest in manifests if manifest for name in manifest.files if _is_part_name(name)}

    def _refuse_strays(self, found: list[str], ours: set[str]) -> None:
        if strays := _strays(found, ours):
            raise InputError(
                f"{self.folder / min(strays)} has the name of one of our parts, but no manifest lists it. "
                "Remove it or choose another destination."
            )


def require_outside_records(place: Location, work_dir: Location | None) -> None:
    if work_dir and any(place.is_within(work_dir / name) for name in ("runs", "answers", "store", "spend", "purged")):
        raise InputError(f"The destination {place} lies among the records in work_dir.")


def require_writable(place: Location, probe: Location) -> None:
    with usable(place):
        probe.write(b"{}")
        probe.delete()


@contextmanager
def usable(place: Location) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        # A store's own passing faults come with these numbers, or with none.
        if isinstance(error, TimeoutError | ConnectionError) or (type(error) is OSError and error.errno in _PASSING):
            raise
        raise InputError(f"The destination {place} cannot be written: {error}") from None


def _manifest(
    files: list[str], checksums: dict[str, str] | None = None, receipt: dict[str, Any] | None = None
) -> bytes:
    manifest = _Manifest(
        format_version=1,
        generator=GENERATOR,
        complete=receipt is not None,
        files=files,
        checksums=checksums,
        receipt=receipt,
    )
    return msgspec.json.format(msgspec.json.encode(manifest))


def _read_manifest(file: Location) -> _Manifest | None:
    if (data := file.read()) is None:
        return None
    try:
        manifest = msgspec.json.decode(data, type=_Manifest)
    except (msgspec.DecodeError, UnicodeDecodeError):
        manifest = None
    if manifest is None or manifest.generator != GENERATOR:
        raise InputError(f"{file} is damaged or not ours. Empty the folder or choose another destination.")
    if manifest.format_version > 1:
        raise newer_format(file, manifest.format_version)
    return manifest


def _strays(found: list[str], ours: set[str]) -> set[str]:
    return set(filter(_is_part_name, found)) - ours


def _has_vectors(table: pa.Table) -> bool:
    return any(isinstance(kind, LISTS) and pa.types.is_floating(kind.value_type) for kind in table.schema.types)


def _is_part_name(name: str) -> bool:
    stem, _, extension = name.partition(".")
    return extension in ("parquet", "jsonl", "csv", "xlsx") and stem.startswith("answers-") and stem[8:].isdigit()


def is_answer_file(name: str) -> bool:
    return _FILE_NAME.fullmatch(name) is not None


def keep_in(scratch: Path, data: bytes) -> str:
    """Named after its content, so that nothing in a row or a reply can steer where it goes."""
    name = f"{FILES_FOLDER}/{hashlib.sha256(data).hexdigest()[:32]}.{file_type(data).extension}"
    (scratch / FILES_FOLDER).mkdir(exist_ok=True)
    (scratch / name).write_bytes(data)
    return name


class FileAnswer(AnswerType):
    """For results whose `body` is the file's bytes."""

    payload = "data"
    chunk_rows = 50
    has_files = True

    def parse(self, data: Any) -> bytes:
        if not data:
            raise Invalid("The model gave an empty file.")
        return data

    def cell(self, data: Any, row: Mapping[str, Any] | None = None) -> Any:
        return self.keep_file(self.parse(data))
