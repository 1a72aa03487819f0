"""Opens what a job's description names: its source and prompt."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_llm._core.answers.answer_types import AnswerType, answer_type_for
from airflow_provider_llm._core.answers.vectors import task_answer_type
from airflow_provider_llm._core.contract.description import TableJob, labels_of
from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.settings import Settings
from airflow_provider_llm._core.job.door import Door
from airflow_provider_llm._core.job.queries import rows_of
from airflow_provider_llm._core.output.assembly import output_columns
from airflow_provider_llm._core.planning.attachments import FileReader, source_folder
from airflow_provider_llm._core.planning.input_files import BODY_PROMPTER, prepared_table
from airflow_provider_llm._core.planning.labels import with_labels
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.planning.prompts import Inputs, Prompter
from airflow_provider_llm._core.planning.request_builder import make_plan
from airflow_provider_llm._core.sources import Source, open_source
from airflow_provider_llm._core.sources.columns import require_columns
from airflow_provider_llm._core.storage.locations import Location


class Opened(NamedTuple):
    """A source that has been found or queried already, so that several jobs can be planned over it."""

    rows: Source
    place: Location | None  # where relative paths in its cells start from
    is_whole: bool = True  # false for the rows that changed


def settings_of(job: TableJob) -> Settings:
    """As they are stored. The schema is left until now, so that describing a job needs no table library."""
    generation = job.settings.generation.model_copy(update={"output_schema": answer_type_for(job.output_type).schema})
    return job.settings.model_copy(update={"generation": generation})


def source_of(job: TableJob) -> Any:
    return job.source if job.input_file is None else job.input_file


def plan_job(job: TableJob, settings: Settings, door: Door, scratch: Path) -> PlanFiles:
    """Read the whole source and build every request, in scratch space."""
    backend, table = door.backends.get(settings.target, settings.generation), job.table
    if settings.policy.mode == "batch":
        door.backends.batch(settings.target, settings.generation).check_batch()
    rows, prompter = _rows_and_prompter(job, settings, door, scratch)
    _check_columns(rows.schema.names, table.output_column, settings.policy.min_agreement is not None)
    files = make_plan(
        rows,
        prompter,
        backend,
        scratch,
        (task_answer_type(backend) or AnswerType).chunk_rows,
        table.limit,
        table.subject_column,
        job.source.is_whole if isinstance(job.source, Opened) else True,
    )
    if settings.policy.predicts:
        with needs_extra("predict"):
            from airflow_provider_llm._core.run.predicting import check_plan

            check_plan(files, settings.policy)
    return files


def _rows_and_prompter(job: TableJob, settings: Settings, door: Door, scratch: Path) -> tuple[Source, Prompter]:
    if isinstance(job.source, Opened):
        prompter = prompter_of(job, job.source.place, door)
        if names := job.source.rows.schema.names:
            require_columns(prompter.columns, names, job.source.place or "The source")
        return job.source.rows, prompter
    options, limit = job.table.source_options, job.table.limit
    source = rows_of(source_of(job), door.access, options, scratch, limit)
    if job.input_file is None:
        prompter = prompter_of(job, source, door)
    else:
        assert isinstance(source, Location)
        source = prepared_table(source, door.backends.batch(settings.target, settings.generation), scratch)
        prompter = BODY_PROMPTER
    return open_source(source, needed=prompter.columns, scratch=scratch, options=options, limit=limit), prompter


def prompter_of(job: TableJob, source: object, door: Door) -> Prompter:
    backend = door.backends.get(job.settings.target, settings_of(job).generation)
    files, labels = job.table.file_columns, labels_of(job.output_type)
    columns = job.table.inputs or {name: name for name in backend.input_names}
    prompt: Any = Inputs(columns) if columns and not job.prompt else job.prompt
    names, filters = door.template_context()
    if labels:
        names = {**names, "choices": list(labels)}
    return Prompter(prompt, with_labels(job.system, labels), names, filters, files, file_reader(job, source, door))


def file_reader(job: TableJob, source: object, door: Door) -> FileReader:
    has_base = job.table.file_columns and isinstance(source, Location)
    return FileReader(door.access.location, source_folder(source) if has_base else None)  # type: ignore[arg-type]


def _check_columns(source_columns: Sequence[str], output_column: str, marks_predictions: bool) -> None:
    # Most warehouses ignore letter case, so `Answer` and `answer` would collide there.
    added = {name.casefold() for name in output_columns(output_column, marks_predictions)}
    if clashes := [name for name in source_columns if name.casefold() in added]:
        raise InputError(
            f"The source has a column named {clashes[0]!r}, like one that this task adds. "
            "Set output_column to another name."
        )
