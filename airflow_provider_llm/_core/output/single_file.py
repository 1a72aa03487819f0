"""Writes the output as one CSV file or workbook, which is replaced whole or not at all."""

from __future__ import annotations

import os
import posixpath
import secrets
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.output.folder import FILES_FOLDER, require_outside_records, require_writable, usable
from airflow_provider_llm._core.output.folder_lock import FolderLock, HasLeft, Owner
from airflow_provider_llm._core.output.sheets import admit_sheet, cut_answers, write_sheet
from airflow_provider_llm._core.output.sink import Delivery, Sink, read_flattened, write_flattened
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.sources import source_files, would_read
from airflow_provider_llm._core.storage.locations import Location, require_exclusive


@dataclass(frozen=True)
class SingleFile(Sink):
    file: Location
    spelling: str
    format: str

    def check(self, source: Location | None, work_dir: Location | None) -> None:
        if source and (would_read(source, self.file) or any(map(self._is, _files_of(source)))):
            raise InputError(f"The destination {self.file} overlaps the source {source}. Choose another file.")
        require_outside_records(self.file, work_dir)
        if self.file.fs.isdir(self.file.path):
            raise InputError(f"The destination {self.file} is a folder. End it with a slash, or choose another name.")

    def admit(self, files: PlanFiles, output: pa.Schema, column: str) -> None:
        admit_sheet(self.format, files, files.plan.rows, output, column)

    def misfits(self, values: pa.Array, outcomes: pa.Table, column: str) -> dict[int, str]:
        return cut_answers(self.format, values, column)

    def reserve(self, comer: Owner | None, clock: Clock, has_left: HasLeft = lambda owner: False) -> None:
        """A mapped instance also makes the file its own for the DAG run, in a hidden folder beside it."""
        require_writable(self.file, self._draft())
        if comer is None:
            return
        owners, (stem, extension) = self._beside(f".{self.file.name}.owners"), posixpath.splitext(self.spelling)
        own = f'file, as in destination="{stem}-{{{{ ti.map_index }}}}{extension}"'
        with usable(self.file):
            require_exclusive(owners, f"The destination {self.file}")
            FolderLock(owners).reserve(comer, clock, has_left, place=self.file, own=own, marks=owners)

    def build(self, number: int, table: pa.Table, column: str, scratch: Path) -> Path:
        return write_flattened(scratch / f"sheet-{number}", table, column)

    def publish(self, delivery: Delivery) -> None:
        whole, draft = delivery.scratch / "sheet", self._draft()
        write_sheet(whole, _chunks(delivery.parts), self.format)
        delivery.require_current()
        for answer in sorted(delivery.scratch.glob(f"{FILES_FOLDER}/*")):
            self._beside(f"{FILES_FOLDER}/{answer.name}").upload(answer)
        try:
            # The upload can be slow, so it is over before the last look at whether this table is still wanted.
            draft.upload(whole)
            delivery.require_current()
            if draft.is_local:
                os.replace(draft.path, self.file.path)
            else:
                draft.fs.cp_file(draft.path, self.file.path)
        finally:
            draft.delete()

    def _is(self, other: Location) -> bool:
        if self.file.is_local and other.is_local and os.path.exists(self.file.path):
            return os.path.samefile(other.path, self.file.path)  # some disks ignore letter case
        return other.is_within(self.file)

    def _beside(self, name: str) -> Location:
        return replace(self.file, path=posixpath.dirname(self.file.path)) / name

    def _draft(self) -> Location:
        return self._beside(f".{secrets.token_hex(8)}.draft")


def _files_of(source: Location) -> list[Location]:
    try:
        return source_files(source)
    except InputError:  # whoever reads it says why
        return []


def _chunks(parts: Sequence[Path]) -> Iterator[pa.Table]:
    for part in parts:
        yield read_flattened(part)
        part.unlink()
