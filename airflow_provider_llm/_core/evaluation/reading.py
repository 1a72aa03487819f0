"""Opens an evaluation's source, once for all variants, and draws the sample from it."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path

from airflow_provider_llm._core.contract.description import TableJob
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.job.door import Door
from airflow_provider_llm._core.job.inputs import Opened, prompter_of
from airflow_provider_llm._core.job.queries import rows_of
from airflow_provider_llm._core.judging.labels import Expected
from airflow_provider_llm._core.sources import Source, match_column, open_source
from airflow_provider_llm._core.storage.locations import Location


def open_whole(job: TableJob, door: Door, scratch: Path) -> Opened:
    options, limit = job.table.source_options, job.table.limit
    found = rows_of(job.source, door.access, options, scratch, limit)
    place = found if isinstance(found, Location) else None
    rows = open_source(found, needed=(), scratch=scratch, options=options, limit=limit)
    return Opened(rows, place)


def spelled_as_in(source: Source, expected: Expected | None) -> str | dict[str, str] | None:
    def spelled(column: str) -> str:
        return match_column(column, source.schema.names) or column

    if expected is None:
        return None
    return spelled(expected) if isinstance(expected, str) else {f: spelled(column) for f, column in expected.items()}


def columns_read(job: TableJob, door: Door, source: Source) -> list[str]:
    """Those that the job's templates name. None are known of a function."""
    prompter = prompter_of(job, None, door)
    return [] if prompter.uses_whole_row else list(prompter.bind(source.schema.names).values())


def drawn_by(job: EvaluationJob) -> TableJob:
    """The job whose columns decide the draw. Where the prompt is shared, no change of the variants changes them."""
    first, shared = next(iter(job.variants.values())), job.shared
    if not (shared.prompt or shared.table.inputs):
        return first
    return replace(first, prompt=shared.prompt, system=shared.system, table=shared.table)
