"""Groups as a program: a stage for each level of notes, and then the task's own run, with a row for each group."""

from __future__ import annotations

import logging
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.groups.estimate import LevelsAbove, estimate_of
from airflow_provider_llm._core.groups.levels import NOTE, Level, Question, first_level, level_above
from airflow_provider_llm._core.groups.rows import read_groups
from airflow_provider_llm._core.job import execute as steps
from airflow_provider_llm._core.job.program import Bookmark, Program, run_program
from airflow_provider_llm._core.job.receipt import Outcome
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.output.sink import EachTable
from airflow_provider_llm._core.planning.prepared import SUBJECTS, PreparedPrompt, PreparedSystem
from airflow_provider_llm._core.storage.names import level_name
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import ArrowFile

log = logging.getLogger(__name__)


def execute(
    job: TableSpec, runtime: Runtime, each: EachTable | None = None, forget_shown: Callable[[], None] = lambda: None
) -> Outcome:
    """Any table job, with groups or without. The arguments are those of `job.execute`."""
    if not job.table.group:
        return steps.execute(job, runtime, each, forget_shown)
    with scratch_folder() as scratch:
        if not job.table.estimate_only:
            steps.checked_sinks(job, runtime, has_reader=each is not None)
        question = Question(job, runtime)
        level = first_level(*read_groups(job, runtime, scratch), question, scratch)
        if not level.parts:
            return steps.execute(_answering(job, level), runtime, each, forget_shown)
        if job.table.estimate_only:
            return Outcome(
                estimate_of(_taking_notes(job, level), _answering(job, level), level, question, runtime), None
            )
        steps.rehearse(_answering(job, level, sends=False), runtime, has_reader=each is not None)
        return run_program(partial(_climb, job, level, each, scratch), job, runtime)


def resume(job: TableSpec, runtime: Runtime, bookmark: Bookmark) -> Outcome:
    """The source is not read again, since the first level has all that is needed of it."""
    with scratch_folder() as scratch:
        return run_program(partial(_climb, job, None, None, scratch), job, runtime, bookmark)


def _climb(job: TableSpec, level: Level | None, each: EachTable | None, scratch: Path, program: Program) -> Outcome:
    question = Question(job, program.runtime)
    for number in count(1):
        if level and not level.parts:
            break
        if level and not program.has_begun(level_name(number)):
            log.info(
                f"Level {number}: notes on {counted(level.parts, 'part')} of the groups that do not fit one request."
            )
            if job.settings.policy.cap_name:  # noted, since a wake-up lacks the first level
                ahead = LevelsAbove.of(level, _answering(job, level), question, program.runtime)
                program.notes["above"] = ahead.model_dump(mode="json")
        notes, above = ArrowFile.create(scratch, compression="lz4"), program.notes.get("above")
        later = LevelsAbove.model_validate(above).expected_usd if above else None
        program.ask_each(level_name(number), _taking_notes(job, level), notes.append, later)
        level = level_above(number + 1, notes, question, scratch)
    assert level is not None
    return program.conclude(_answering(job, level), each, level.taken())


def _taking_notes(job: TableSpec, level: Level | None) -> TableSpec:
    stage = _stage(job, level and level.to_take_notes(), is_upper=bool(level and level.number > 1), output_type=str)
    table = stage.table.model_copy(update={"output_column": NOTE})
    return replace(stage, table=table, destination=None)


def _answering(job: TableSpec, level: Level, *, sends: bool = True) -> TableSpec:
    return _stage(job, level.to_answer(sends=sends), is_upper=level.number > 1 or bool(level.parts))


def _stage(job: TableSpec, source: pa.RecordBatchReader | None, *, is_upper: bool, **changes: Any) -> TableSpec:
    """The job, with every step of its fallback, over requests that are written already."""
    options = SourceOptions(format=job.table.source_options.format)  # so that its libraries' versions are noted
    table = {"group": None, "limit": None, "source_options": options}
    return replace(
        job,
        source=source,
        prompt=PreparedPrompt(),
        system=PreparedSystem(),
        settings=job.settings.model_copy(update={"is_upper_level": is_upper}),
        table=job.table.model_copy(update=table | {"subject_column": job.table.subject_column and SUBJECTS}),
        fallback=tuple(_stage(step, None, is_upper=is_upper, **changes) for step in job.fallback),
        **changes,
    )
