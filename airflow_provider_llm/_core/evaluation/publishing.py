"""The folder that an evaluation's report, summary and sheet are written to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.evaluation.doors import EvaluationDoor
from airflow_provider_llm._core.job.door import Door
from airflow_provider_llm._core.job.queries import locations_of
from airflow_provider_llm._core.output.destination import require_outside_records, require_writable
from airflow_provider_llm._core.output.places import note_destination
from airflow_provider_llm._core.output.sheets import SHEET_EXTENSIONS, write_sheet
from airflow_provider_llm._core.output.xlsx_writer import require_cells, require_room, xlsxwriter
from airflow_provider_llm._core.sources import would_read
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder

_FILE_ENDINGS = (".html", ".htm", ".xlsx", ".csv", ".json")


@dataclass(frozen=True)
class ReportFolder:
    folder: Location
    sheet_format: str | None  # None where there are labels, and so no sheet
    run_folder: Location  # whose records say what was written

    @classmethod
    def of(cls, job: EvaluationJob, door: EvaluationDoor) -> Self | None:
        if job.shared.destination is None:
            return None
        # A job's arguments may be passed as they are, with the format of its table.
        sheet_format = job.options.output_format if job.options.output_format in SHEET_EXTENSIONS else "xlsx"
        task = next(iter(door.of_variants(job).values())).task_run(None)
        assert task is not None  # a call is named after its destination
        folder = door.access.location(job.shared.destination)
        return cls(folder, None if job.options.expected else sheet_format, task.folder(door.work_dir))

    @property
    def report(self) -> Location:
        return self.folder / "report.html"

    @property
    def summary(self) -> Location:
        return self.folder / "summary.json"

    @property
    def sheet(self) -> Location | None:
        return self.folder / f"sample.{SHEET_EXTENSIONS[self.sheet_format]}" if self.sheet_format else None

    def check(self, source: Any, door: Door) -> None:
        require_outside_records(self.folder, door.work_dir)
        if self.folder.name.lower().endswith(_FILE_ENDINGS) and not self.folder.fs.isdir(self.folder.path):
            raise InputError(f"The destination {self.folder} is named like a file. An evaluation writes a folder.")
        files = filter(None, (self.report, self.summary, self.sheet))
        if any(
            would_read(place, file) or file == place for file in files for place in locations_of(source, door.access)
        ):
            raise InputError(f"The destination {self.folder} overlaps the source. Choose another folder.")
        if self.sheet_format == "xlsx":
            try:
                xlsxwriter()
            except InputError as error:
                raise InputError(f'{error} Or pass output_format="csv" for the sheet to label.') from None

    def admit(self, sample: pa.Table) -> None:
        if self.sheet_format == "xlsx":
            require_room(len(sample), sample.num_columns)
            require_cells([sample])
        require_writable(self.folder, self.folder / f".{new_id()}.draft")

    def write(self, summary: Mapping[str, Any], page: str, sheet: pa.Table | None) -> None:
        for file in filter(None, (self.report, self.sheet)):
            note_destination(self.run_folder, str(file))
        if self.sheet and sheet is not None:
            with scratch_folder() as scratch:
                write_sheet(scratch / self.sheet.name, sheet, self.sheet_format)
                self.sheet.upload(scratch / self.sheet.name)
        self.report.write(page.encode(errors="replace"))
        self.summary.write(json.dumps(summary, indent=2).encode())
