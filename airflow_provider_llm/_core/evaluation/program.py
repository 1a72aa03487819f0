"""An evaluation as a program: draw a sample, have the variants answer it side by side, and judge them."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import FinalError, InputError, LLMError
from airflow_provider_llm._core.contract.evaluation import ANSWER_COLUMN, EvaluationJob, naming
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.evaluation.labels import check_fields, check_sample, is_labelled, label_columns
from airflow_provider_llm._core.evaluation.metrics import Variant, VariantRun, WrongRow, marks_of, store_wrong_rows
from airflow_provider_llm._core.evaluation.projection import (
    FullRun,
    Survey,
    estimate_in_words,
    estimate_of,
    full_run,
    projected_total,
    usage_of,
)
from airflow_provider_llm._core.evaluation.report import page
from airflow_provider_llm._core.evaluation.report_folder import ReportFolder, labelling_sheet
from airflow_provider_llm._core.evaluation.sample import Sample, columns_read, draw, drawn_by, open_whole, spelled_as_in
from airflow_provider_llm._core.evaluation.verdict import judge
from airflow_provider_llm._core.evaluation.wording import terminal_table
from airflow_provider_llm._core.job.estimate import estimate
from airflow_provider_llm._core.job.inputs import Opened, plan_job, settings_of
from airflow_provider_llm._core.job.program import Bookmark, Forecast, Program, Stage, run_program
from airflow_provider_llm._core.job.receipt import Receipt
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.parsing.types import task_answer_type
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.sources.own_values import without_own
from airflow_provider_llm._core.status.account import model_named
from airflow_provider_llm._core.storage.locations import require_conditional_create
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_NO_ROWS = "The source has no rows, so there is nothing to evaluate."


class Findings(NamedTuple):
    summary: dict[str, Any]
    wrong_rows: Sequence[WrongRow] = ()
    receipts: Sequence[Receipt] = ()
    error: LLMError | None = None  # there is no best variant; to be raised once the summary is published


class _Drawn(NamedTuple):
    whole: Opened
    sample: Sample
    expected: str | dict[str, str] | None
    warnings: list[str]


class _Answered(NamedTuple):
    variant: Variant
    kept: VariantRun
    gaps: int


def execute(job: EvaluationJob, runtime: Runtime, bookmark: Bookmark | None = None) -> Findings:
    return run_program(partial(_evaluate, job), job.shared, runtime, bookmark, noun="variant")


def in_words(summary: Mapping[str, Any]) -> str:
    if "estimate" in summary:
        return estimate_in_words(summary)
    lines = [terminal_table(summary)]
    if summary["report"]:
        lines.append(f"Report: {summary['report']}")
    if sheet := summary.get("sheet"):
        lines.append(f"Label {sheet}, and give it back as the source with expected={summary['sheet_expected']!r}.")
    elif summary["measure"] == "agreement":
        lines.append("With a destination, the sample is written as a sheet to label.")
    return "\n".join(lines)


def _evaluate(job: EvaluationJob, program: Program) -> Findings:
    runtimes = {name: program.runtime_of(name) for name in job.variants}
    destination, stages = ReportFolder.of(job, next(iter(runtimes.values()))), job.variants
    if "survey" not in program.notes:  # a wake-up does not read the source again
        if destination:
            destination.check(job.shared.source, program.runtime)
        with scratch_folder() as scratch:
            drawn = _draw(job, program.runtime, runtimes, scratch)
            rows = drawn.whole._replace(rows=drawn.sample.rows)
            stages = {name: replace(variant, source=rows) for name, variant in job.variants.items()}
            forecasts = program.plan(stages)
            _warn(job, runtimes, drawn)
            if job.shared.table.estimate_only:
                falling_back = {name: stage for name, stage in stages.items() if stage.fallback}
                steps = {name: estimate(own, runtimes[name])["estimate"]["steps"] for name, own in falling_back.items()}
                return Findings(estimate_of(drawn.sample, forecasts, steps))
            require_conditional_create(program.runtime.work_dir)
            if destination:
                destination.admit(without_own(drawn.sample.batch.table))
            program.notes["survey"] = _survey(job, runtimes, drawn, forecasts).model_dump(mode="json")
    survey = Survey.model_validate(program.notes["survey"])
    if survey.full_runs.keys() != stages.keys():
        raise LLMError("The variants have changed while the task waited. The next try plans them again.")
    done = program.ask_all(stages)
    sample = _sample_of(next(iter(done.values())).run)
    answers = {name: _answered(stages[name], stage, survey.full_runs[name]) for name, stage in done.items()}
    receipts = list(program.finish()["stages"].values())
    _require_no_gaps(answers)
    return _conclude(job, destination, sample, answers, survey)._replace(receipts=receipts)


def _draw(job: EvaluationJob, runtime: Runtime, runtimes: Mapping[str, Runtime], scratch: Path) -> _Drawn:
    options, output_types = job.options, {name: variant.output_type for name, variant in job.variants.items()}
    check_fields(options.expected, output_types, options.min_accuracy)
    for name, variant in job.variants.items():
        with naming(name):
            _require_judgeable(variant, runtimes[name])
    whole = open_whole(job.shared, runtime, scratch)
    if not whole.rows.schema.names:
        raise InputError(_NO_ROWS)
    if expected := spelled_as_in(whole.rows, options.expected):
        is_labelled(pa.Table.from_batches([], whole.rows.schema), expected)
    with naming(first := next(iter(runtimes))):
        asked = columns_read(drawn_by(job), runtimes[first], whole.rows)
    sample = draw(whole.rows, asked, expected, options.sample, options.seed, job.shared.table.limit, scratch)
    if not sample.source_rows:
        raise InputError(_NO_ROWS)
    return _Drawn(
        whole, sample, expected, check_sample(sample.batch.table, expected, output_types, options.min_accuracy)
    )


def _require_judgeable(job: TableSpec, runtime: Runtime) -> None:
    settings = settings_of(job)
    if task_answer_type(runtime.backends.get(settings.target, settings.generation)):
        raise InputError(f"Only text and typed answers can be judged, not those of task={settings.generation.task!r}.")


def _warn(job: EvaluationJob, runtimes: Mapping[str, Runtime], drawn: _Drawn) -> None:
    labels = label_columns(drawn.expected).values() if drawn.expected else ()
    for name, variant in job.variants.items():
        steps = (variant, *variant.fallback)
        read = {column for step in steps for column in columns_read(step, runtimes[name], drawn.whole.rows)}
        if shown := [column for column in labels if column in read]:
            drawn.warnings.append(
                f"The prompt of {name} reads the labels in {shown[0]!r}, which flatters its accuracy."
            )
    for warning in drawn.warnings:
        log.warning(warning)


def _survey(
    job: EvaluationJob, runtimes: Mapping[str, Runtime], drawn: _Drawn, forecasts: Mapping[str, Forecast]
) -> Survey:
    """Each variant is planned over the whole source, which is how its distinct requests are counted."""
    full_runs, sample = {}, drawn.sample
    for name, runtime in runtimes.items():
        files, settings = forecasts[name].files, forecasts[name].planned.settings
        with naming(name), scratch_folder() as scratch:
            if sample.size < sample.source_rows:
                files = plan_job(replace(job.variants[name], source=drawn.whole), settings, runtime, scratch)
            each = [settings, *map(settings_of, job.variants[name].fallback)]
            first, *later = (
                full_run(plan, runtime.backends.get(own.target, own.generation), own.policy, scratch)
                for plan, own in zip((files, *files.fallback), each, strict=True)
            )
            full_runs[name] = first.model_copy(update={"fallback": tuple(later)})
    return Survey(
        rows=sample.source_rows,
        labelled_rows=sample.labelled_rows,
        expected=drawn.expected,
        full_runs=full_runs,
        warnings=tuple(drawn.warnings),
    )


def _answered(job: TableSpec, stage: Stage, whole: FullRun) -> _Answered:
    table, run, receipt = stage
    status = f"{ANSWER_COLUMN}_status"
    steps, statuses, gaps = usage_of(run, table[status].to_pylist())
    used = [result for step in steps for each in step.usage.values() for result in each.results]
    figures = {
        "model": model_named(run.current.planned),
        "rows_per_request": run.current.policy.rows_per_request,
        **{kind: sum(getattr(result, kind) or 0 for result in used) for kind in ("input_tokens", "output_tokens")},
        **{figure: receipt[figure] for figure in ("sent", "reused", "cost_usd")},
        "projected_cost_usd": projected_total(whole, steps),
    }
    if "steps" in receipt:
        figures["steps"] = [
            {name: step[name] for name in ("model", "rows", "sent", "cost_usd")} | {"answered": step["counts"]["ok"]}
            for step in receipt["steps"]
        ]
    table = table.select([ANSWER_COLUMN, f"{ANSWER_COLUMN}_error"]).append_column(
        status, pa.array(statuses, pa.string())
    )
    kept = VariantRun(run.space.folder, run.current.id, marks_of(replace(run.space.plan_files(run.current), only=None)))
    return _Answered(Variant(table, job.output_type, figures, ANSWER_COLUMN), kept, gaps)


def _require_no_gaps(answers: Mapping[str, _Answered]) -> None:
    if gaps := [f"{counted(each.gaps, 'row')} of {name}" for name, each in answers.items() if each.gaps]:
        raise LLMError(
            f"Nothing was judged, since a passing fault such as a server error left {' and '.join(gaps)} unanswered. "
            "The answers are kept, and another try sends only those rows. If the same rows fail every time, leave "
            "them out of the source."
        )


def _sample_of(run: Run) -> pa.Table:
    files = run.space.plan_files(run.current)
    return pa.concat_tables(map(files.source_rows, files.chunks))


def _conclude(
    job: EvaluationJob,
    destination: ReportFolder | None,
    sample: pa.Table,
    answers: Mapping[str, _Answered],
    survey: Survey,
) -> Findings:
    variants = {name: each.variant for name, each in answers.items()}
    counts = {"rows": survey.rows, "labelled_rows": survey.labelled_rows}
    verdict = judge(sample, survey.expected, variants, **counts, min_accuracy=job.options.min_accuracy)
    store_wrong_rows(verdict.wrong_rows, {name: each.kept for name, each in answers.items()})
    summary, sheet = dict(verdict.summary), None
    for warning in summary["warnings"]:
        if warning not in survey.warnings:
            log.warning(warning)
    summary |= {
        "warnings": [*dict.fromkeys([*summary["warnings"], *survey.warnings])],
        "report": destination and str(destination.report),
    }
    if destination:
        if destination.sheet:
            sheet, expected = labelling_sheet(sample, variants, verdict)
            summary |= {"sheet": str(destination.sheet), "sheet_expected": expected}
        destination.write(summary, page(summary, verdict.wrong_rows), sheet)
    # The answers are stored, so another try would come to the same verdict.
    error = verdict.failure and FinalError(
        f"{verdict.failure}" + (f" Report: {summary['report']}" if destination else "")
    )
    return Findings(summary, verdict.wrong_rows, error=error)
