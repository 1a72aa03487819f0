"""The folder that an evaluation's report, summary and sheet are written to."""

from __future__ import annotations

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.evaluation.fields import WHOLE, short
from airflow_provider_llm._core.evaluation.labels import Expected
from airflow_provider_llm._core.evaluation.metrics import Variant
from airflow_provider_llm._core.evaluation.verdict import Verdict
from airflow_provider_llm._core.job.inputs import locations_of
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.output.folder import require_outside_records, require_writable
from airflow_provider_llm._core.output.places import note_destination
from airflow_provider_llm._core.output.sheets import (
    SHEET_EXTENSIONS,
    require_cells,
    require_room,
    write_sheet,
    xlsxwriter,
)
from airflow_provider_llm._core.sources import would_read
from airflow_provider_llm._core.sources.files.csv import AGREE_COLUMN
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
    def of(cls, job: EvaluationJob, runtime: Runtime) -> Self | None:
        """`runtime` is the first variant's."""
        if job.shared.destination is None:
            return None
        # A job's arguments may be passed as they are, with the format of its table.
        sheet_format = job.options.output_format if job.options.output_format in SHEET_EXTENSIONS else "xlsx"
        task = runtime.task_run(None)
        assert task is not None  # a call is named after its destination
        folder = runtime.access.location(job.shared.destination)
        return cls(folder, None if job.options.expected else sheet_format, task.folder(runtime.work_dir))

    @property
    def report(self) -> Location:
        return self.folder / "report.html"

    @property
    def summary(self) -> Location:
        return self.folder / "summary.json"

    @property
    def sheet(self) -> Location | None:
        return self.folder / f"sample.{SHEET_EXTENSIONS[self.sheet_format]}" if self.sheet_format else None

    def check(self, source: Any, runtime: Runtime) -> None:
        require_outside_records(self.folder, runtime.work_dir)
        if self.folder.name.lower().endswith(_FILE_ENDINGS) and not self.folder.fs.isdir(self.folder.path):
            raise InputError(f"The destination {self.folder} is named like a file. An evaluation writes a folder.")
        files = filter(None, (self.report, self.summary, self.sheet))
        if any(
            would_read(place, file) or file == place for file in files for place in locations_of(source, runtime.access)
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


class Sheet(NamedTuple):
    table: pa.Table  # for `write_sheet`
    expected: Expected  # what to pass with it, once it is labelled


def labelling_sheet(sample: pa.Table, variants: Mapping[str, Variant], verdict: Verdict) -> Sheet:
    """The source's columns, empty ones for the labels, and each variant's answer. Disagreements come first."""
    table, taken = sample, {name.casefold() for name in sample.column_names}

    def add(name: str, values: pa.Array) -> str:
        nonlocal table
        free = next(n for k in range(len(taken) + 1) if (n := f"{name}_{k + 1}" if k else name).casefold() not in taken)
        taken.add(free.casefold())
        table = table.append_column(free, values)
        return free

    def named(start: str, field: str) -> str:
        return start if field == WHOLE else f"{start}__{field}"

    first = next(iter(variants.values()))
    expected = {field: add(named("label", field), pa.nulls(len(sample), pa.string())) for field in first.fields}
    add(AGREE_COLUMN, pa.array([not count for count in verdict.dissent], pa.bool_()))
    for name, variant in variants.items():
        for field, read in variant.fields.items():
            answers = zip(variant.values(read), variant.statuses, strict=True)
            cells = [short(value, None) if status == "ok" else f"({status})" for value, status in answers]
            add(named(f"{name}_said", field), pa.array(cells, pa.string()))
    order = sorted(range(len(sample)), key=lambda row: -verdict.dissent[row])
    return Sheet(table.take(pa.array(order, pa.int64())), expected[WHOLE] if list(expected) == [WHOLE] else expected)
