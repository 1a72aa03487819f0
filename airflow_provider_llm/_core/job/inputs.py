"""Opens what a job's description names: its source, its prompt, its destination and its run."""

from __future__ import annotations

import logging
import posixpath
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from itertools import chain, pairwise, repeat
from pathlib import Path
from typing import Any, NamedTuple

from airflow_provider_llm._core.budget.bounds import why_unbounded
from airflow_provider_llm._core.budget.limits import Spend
from airflow_provider_llm._core.contract.backend import Access, Backend
from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.output_types import labels_of
from airflow_provider_llm._core.contract.prices import PriceList
from airflow_provider_llm._core.contract.settings import Settings, SourceOptions
from airflow_provider_llm._core.contract.spec import OutputFormat, TableSpec, is_place, is_receipt, naming_step
from airflow_provider_llm._core.contract.sql import Database, Query, SQLTable, table_spelled
from airflow_provider_llm._core.job.fallback import RunWithFallback
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import Try
from airflow_provider_llm._core.output.folder import Destination
from airflow_provider_llm._core.output.join import output_columns
from airflow_provider_llm._core.output.sheets import SHEET_EXTENSIONS
from airflow_provider_llm._core.output.single_file import SingleFile
from airflow_provider_llm._core.output.sink import Sink
from airflow_provider_llm._core.output.sql.sink import TableSink
from airflow_provider_llm._core.parsing.types import AnswerType, answer_type_for, task_answer_type
from airflow_provider_llm._core.planning.attachments import BODY_PROMPTER, FileReader, prepared_table, source_folder
from airflow_provider_llm._core.planning.packs import Packer
from airflow_provider_llm._core.planning.plan import VERSION_OF, Plan, PlanFiles
from airflow_provider_llm._core.planning.prompts import Inputs, Prompter, with_labels
from airflow_provider_llm._core.planning.requests import make_plan
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.sources import Source, open_source
from airflow_provider_llm._core.sources.columns import listed, match_column, require_columns, used_by
from airflow_provider_llm._core.sources.files.documents import library_versions
from airflow_provider_llm._core.sources.sql.query import first_rows, lacks_order, read_query, some_columns
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun

log = logging.getLogger(__name__)


class Opened(NamedTuple):
    """A source that has been found or queried already, so that several jobs can be planned over it."""

    rows: Source
    place: Location | None  # where relative paths in its cells start from
    is_whole: bool = True  # false for the rows that changed


def settings_of(job: TableSpec) -> Settings:
    """As they are stored. The schema is left until now, so that describing a job needs no table library."""
    generation = job.settings.generation.model_copy(update={"output_schema": answer_type_for(job.output_type).schema})
    return job.settings.model_copy(update={"generation": generation})


def source_of(job: TableSpec) -> Any:
    return job.source if job.input_file is None else job.input_file


def plan_job(job: TableSpec, settings: Settings, runtime: Runtime, scratch: Path) -> PlanFiles:
    """Read the whole source and build every request, in scratch space."""
    table, backend = job.table, runtime.backends.get(settings.target, settings.generation)
    if settings.policy.mode == "batch":
        runtime.backends.batch(settings.target, settings.generation).check_batch()
    backends = [backend, *(_step_backend(job, number, runtime) for number in range(1, len(job.fallback) + 1))]
    rows, prompters = _rows_and_prompters(job, settings, runtime, scratch)
    _check_columns(rows.schema.names, table.output_column, settings.policy.min_agreement is not None)
    files = make_plan(
        rows,
        list(zip(prompters, backends, strict=True)),
        scratch,
        (task_answer_type(backend) or AnswerType).chunk_rows,
        table.limit,
        table.subject_column,
        job.source.is_whole if isinstance(job.source, Opened) else True,
    )
    for number, (step, own, plan) in enumerate(zip(job.fallback, backends[1:], files.fallback, strict=True), 1):
        prices = PriceList.of(own.list_price(), own.batch_share, step.settings.policy.prices)
        if why := step.settings.policy.cap_name and why_unbounded(plan.plan, step.settings, prices.live):
            raise InputError(
                f"Nothing was sent. Fallback {number}: {settings.policy.cap_name} cannot be kept, because {why}"
            )
    for number, (step, plan) in enumerate(zip((job, *job.fallback), (files, *files.fallback), strict=True)):
        if step.settings.policy.rows_per_request > 1:
            with naming_step(number):
                (packer := Packer(plan, settings_of(step), runtime.backends)).check()
            if advice := packer.advice():
                log.warning(advice)
    if settings.policy.predicts:
        with needs_extra("predict"):
            from airflow_provider_llm._core.run.prediction import check_plan

            check_plan(files, settings.policy)
    if table.source_options.format == "documents":
        noted = files.plan.setting_digests | {VERSION_OF + name: found for name, found in library_versions().items()}
        files = replace(files, plan=files.plan.model_copy(update={"setting_digests": noted}))
    return files


def _step_backend(job: TableSpec, number: int, runtime: Runtime) -> Backend:
    """A step is checked before the first one sends anything, as far as that takes no call."""

    def opened(step: TableSpec) -> tuple[Backend, AnswerType]:
        settings = settings_of(step)
        backend = runtime.backends.get(settings.target, settings.generation)
        return backend, task_answer_type(backend) or answer_type_for(step.output_type)

    with naming_step(number):
        step = job.fallback[number - 1]
        (backend, own), (_, first) = opened(step), opened(job)
        if own.payload != "text":
            raise InputError("A fallback takes only answers that are text or typed, since others fit only one model.")
        if own.arrow_type != first.arrow_type:
            raise InputError("Its output_type changes the answer's columns. Only the checks may differ between steps.")
        if step.settings.policy.mode == "batch":
            runtime.backends.batch(backend.target, backend.generation).check_batch()
        if not job.table.estimate_only:
            backend.access.connection(backend.target.conn_id)
    return backend


def _rows_and_prompters(
    job: TableSpec, settings: Settings, runtime: Runtime, scratch: Path
) -> tuple[Source, list[Prompter]]:
    if isinstance(job.source, Opened):
        prompters = prompters_of(job, job.source.place, runtime)
        if names := job.source.rows.schema.names:
            require_columns(_columns_of(prompters), names, job.source.place or "The source")
        return job.source.rows, prompters
    options, limit = job.table.source_options, job.table.limit
    source = rows_of(source_of(job), runtime.access, options, scratch, limit)
    if job.input_file is None:
        prompters = prompters_of(job, source, runtime)
    else:
        assert isinstance(source, Location)
        source = prepared_table(source, runtime.backends.batch(settings.target, settings.generation), scratch)
        prompters = [BODY_PROMPTER]
    with used_by("file_columns", job.table.file_columns):
        rows = open_source(source, needed=_columns_of(prompters), scratch=scratch, options=options, limit=limit)
    return rows, prompters


def _columns_of(prompters: Sequence[Prompter]) -> list[str]:
    return list(dict.fromkeys(column for prompter in prompters for column in prompter.columns))


def prompters_of(job: TableSpec, source: object, runtime: Runtime) -> list[Prompter]:
    return [prompter_of(step, source, runtime) for step in (job, *job.fallback)]


def prompter_of(job: TableSpec, source: object, runtime: Runtime) -> Prompter:
    backend = runtime.backends.get(job.settings.target, settings_of(job).generation)
    files, labels = job.table.file_columns, labels_of(job.output_type)
    columns = job.table.inputs or {name: name for name in backend.input_names}
    prompt: Any = Inputs(columns) if columns and not job.prompt else job.prompt
    names, filters = runtime.template_context()
    if labels:
        names = {**names, "choices": list(labels)}
    return Prompter(prompt, with_labels(job.system, labels), names, filters, files, file_reader(job, source, runtime))


def file_reader(job: TableSpec, source: object, runtime: Runtime) -> FileReader:
    has_base = job.table.file_columns and isinstance(source, Location)
    return FileReader(runtime.access.location, source_folder(source) if has_base else None)  # type: ignore[arg-type]


def _check_columns(source_columns: Sequence[str], output_column: str, marks_predictions: bool) -> None:
    # Most warehouses ignore letter case, so `Answer` and `answer` would collide there.
    added = {name.casefold() for name in output_columns(output_column, marks_predictions)}
    if clashes := [name for name in source_columns if name.casefold() in added]:
        raise InputError(
            f"The source has a column named {clashes[0]!r}, like one that this task adds. "
            "Set output_column to another name."
        )


def locations_of(source: Any, access: Access) -> Iterator[Location]:
    """The files and folders that the source reads."""
    if isinstance(source, Query):
        for table in (source.tables or {}).values():
            yield from locations_of(table, access)
    elif is_receipt(source) and not table_spelled(source["destination"]):
        yield access.location(source["destination"])
    elif is_place(source):
        yield access.location(source)


def query_of(source: Any, access: Access) -> tuple[Database, str, Any] | None:
    """The statement and its parameters, if the source is one query in a database."""
    if isinstance(source, Query):
        return (
            (access.database(source.conn_id), source.sql, _parameters(source)) if source.conn_id is not None else None
        )
    table = (source.conn_id, source.name) if isinstance(source, SQLTable) else None
    if table := table or (table_spelled(source["destination"]) if is_receipt(source) else None):
        database = access.database(table[0])
        return database, f"SELECT * FROM {database.quote_table(table[1])}", None
    return None


def queries_of(source: Any, access: Access) -> Iterator[tuple[Database, str, Any]]:
    """All that the source runs in databases."""
    if query := query_of(source, access):
        yield query
    elif isinstance(source, Query):
        for table in (source.tables or {}).values():
            yield from queries_of(table, access)


def rows_of(source: Any, access: Access, options: SourceOptions, scratch: Path, limit: int | None = None) -> object:
    """A Location, or the rows themselves. This is where a query is run."""
    if query := query_of(source, access):
        database, sql, parameters = query
        if isinstance(source, SQLTable):
            sql += _order_by(source, database, sql, scratch)
        if limit is not None and lacks_order(database, sql):
            with suppress(InputError):  # Not every statement can be a subquery, nor every type be sorted.
                schema = read_query(database, some_columns(database, sql, None, "1 = 0"), parameters, scratch, 0).schema
                return read_query(database, first_rows(database, sql, schema, limit), parameters, scratch, limit)
        return read_query(database, sql, parameters, scratch, limit)
    if not isinstance(source, Query):
        return next(locations_of(source, access), source)
    from airflow_provider_llm._core.sources.sql.over_sources import query_tables  # loads DuckDB

    # The options describe the user's files, not another task's output. It is the result that is split.
    for_files = options.model_copy(update={"split": None})
    tables = {
        name: open_source(
            rows_of(given, access, for_files, scratch),
            needed=(),
            scratch=scratch,
            options=for_files if is_place(given) else SourceOptions(),
        )
        for name, given in (source.tables or {}).items()
    }
    return query_tables(source.sql, _parameters(source), tables, scratch, limit)


def _parameters(query: Query) -> Any:
    """Drivers differ in which other mappings and sequences they take."""
    if query.parameters is None:
        return None
    return tuple(query.parameters) if isinstance(query.parameters, Sequence) else dict(query.parameters)


def _order_by(table: SQLTable, database: Database, sql: str, scratch: Path) -> str:
    keys, columns = table._keys, read_query(database, f"{sql} WHERE 1 = 0", None, scratch, 0).schema.names
    found = [column for key in keys if (column := match_column(key, columns))]
    if len(found) < len(keys):
        raise InputError(f"The table {table.name} lacks a column of the key {listed(keys)}. It has: {listed(columns)}.")
    return " ORDER BY " + ", ".join(map(database.quote, found))


def destination_at(place: Any, output_format: OutputFormat, access: Access) -> Sink | None:
    if place is None:
        return None
    if isinstance(place, SQLTable):
        return TableSink(place, access.database(place.conn_id))
    location = access.location(place)
    spelling = str(location) if location.is_local else str(place)
    if not str(place).endswith("/") and (file_format := _file_format(location, output_format)):
        return SingleFile(location, spelling, file_format)
    return Destination(location, spelling, output_format)


def _file_format(place: Location, output_format: OutputFormat) -> str | None:
    """The format of the one file that the place names, or None for a folder."""
    extension = posixpath.splitext(place.name)[1].lower().lstrip(".")
    if extension not in SHEET_EXTENSIONS.values():
        return None
    if output_format in SHEET_EXTENSIONS:
        if SHEET_EXTENSIONS[output_format] != extension:
            raise InputError(f"The destination ends in .{extension}, but output_format is {output_format!r}.")
        return output_format
    # Parquet is the default, so the name decides. A folder of parts that has such a name stays one.
    return extension if output_format == "parquet" and not place.fs.isdir(place.path) else None


def open_run(job: TableSpec, runtime: Runtime, plan: Plan) -> Run:
    task = runtime.task_run(plan)
    assert task is not None
    return run_named(task, job, runtime)


def run_named(task: TaskRun, job: TableSpec | None, runtime: Runtime, pass_id: str | None = None) -> Run:
    """With `pass_id`, the steps are those that the pass began with, whatever the job says by now."""
    space = Workspace(runtime.work_dir, task, runtime.backends, None, runtime.clock, runtime.repeats)
    settings = Run(space, pass_id).current.planned.settings if pass_id or not job else job.settings
    later = [Run(replace(space, task=task.step(number + 1))) for number in range(settings.steps_left)]
    run = RunWithFallback(space, later, pass_id) if later else Run(space, pass_id)
    run.share_limits(Spend)
    if job:
        give_types(run, job)
    return run


def give_types(run: Run, job: TableSpec) -> None:
    for step, own in zip(run.steps, chain([job], job.fallback, repeat(job)), strict=False):
        step.space.answer_type = answer_type_for(own.output_type)
        step.space.is_judged = job.is_judged


def begin_steps(run: Run, job: TableSpec, files: PlanFiles, by: Try) -> None:
    """Each step follows one pass of the step before it, and so starts again whenever that one does."""
    run.begin(files, settings_of(job), by)
    for (before, step), own, plan in zip(pairwise(run.steps), job.fallback, files.fallback, strict=True):
        step.space.repeats = run.current.planned.afresh  # what it spent counts for as long as the first step's does
        step.begin(plan, settings_of(own).model_copy(update={"follows": before.pass_id}), by)
