"""Runs an evaluation, from its description to its summary, behind any runtime."""

from __future__ import annotations

import logging
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import FinalError, InputError, LLMError
from airflow_provider_llm._core.contract.evaluation import EvaluationJob, naming
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.evaluation import variants as allowance
from airflow_provider_llm._core.evaluation import variants as entering
from airflow_provider_llm._core.evaluation.metrics import WrongRow, store_wrong_rows
from airflow_provider_llm._core.evaluation.projection import Survey
from airflow_provider_llm._core.evaluation.report import page, terminal_table
from airflow_provider_llm._core.evaluation.report_folder import ReportFolder, labelling_sheet
from airflow_provider_llm._core.evaluation.runtime import EvaluationRuntime
from airflow_provider_llm._core.evaluation.variants import Answered, answered, estimate_in_words, estimate_of
from airflow_provider_llm._core.evaluation.verdict import judge
from airflow_provider_llm._core.job.execute import Overtaken, remove_working_files
from airflow_provider_llm._core.job.inputs import open_run
from airflow_provider_llm._core.job.receipt import Receipt
from airflow_provider_llm._core.parsing.types import answer_type_for
from airflow_provider_llm._core.run.loop import Run, name_leftovers
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.sources.own_values import without_own
from airflow_provider_llm._core.storage.locations import require_conditional_create
from airflow_provider_llm._core.storage.scratch import scratch_folder, sweep_scratch
from airflow_provider_llm._core.storage.tables import MissingFile

log = logging.getLogger(__name__)


class Findings(NamedTuple):
    summary: dict[str, Any]
    wrong_rows: Sequence[WrongRow] = ()
    receipts: Sequence[Receipt] = ()
    error: LLMError | None = None  # there is no best variant; to be raised once the summary is published


def execute(job: EvaluationJob, runtime: EvaluationRuntime) -> Findings:
    sweep_scratch()
    try:
        begun = _begin(job, runtime)
    except Exception as error:
        with suppress(Exception):  # the same fault may keep the ledgers from being read
            tasks = filter(None, (own.task_run(None) for own in runtime.of_variants(job).values()))
            name_leftovers(error, *(Workspace(runtime.work_dir, task, runtime.backends).state for task in tasks))
        raise
    return begun if isinstance(begun, Findings) else _go_on(job, runtime, *begun)


def _begin(job: EvaluationJob, runtime: EvaluationRuntime) -> Findings | tuple[dict[str, Run], Survey]:
    """An estimate ends here."""
    if destination := ReportFolder.of(job, runtime):
        destination.check(job.shared.source, runtime)
    with scratch_folder() as scratch:
        entry = entering.enter(job, runtime, scratch)
        tasks = [variant_plan.run.space.task for variant_plan in entry.variant_plans.values()]
        dropped_usd = allowance.spent_by_dropped(runtime, tasks)
        forecasts = allowance.forecasts(entry.variant_plans, runtime.by, scratch)
        refusal = allowance.refusal(forecasts, job.shared.settings.policy, dropped_usd)
        if job.shared.table.estimate_only:
            if refusal:
                log.warning(f"A real evaluation would be refused. {refusal}")
            return Findings(estimate_of(job, entry, forecasts))
        if refusal:
            raise InputError(f"Nothing was sent. {refusal}")
        require_conditional_create(runtime.work_dir)
        if destination:
            destination.admit(without_own(entry.sample.batch.table))
        survey, runs = entering.survey(job, runtime, entry), {}
        try:
            allowance.enrol(runtime, tasks)
            for name, own_runtime in runtime.of_variants(job).items():
                _, files, settings = entry.variant_plans[name]
                with naming(name):
                    runs[name] = open_run(job.variants[name], own_runtime, files.plan)
                    runs[name].begin(files, settings, runtime.by)
        except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
            raise InputError(f"work_dir {runtime.work_dir} cannot be written: {error}") from None
    return runs, survey


def resume(job: EvaluationJob, runtime: EvaluationRuntime, passes: Mapping[str, str], survey: Survey) -> Findings:
    """On waking. `passes` has the id of each variant's pass."""
    if passes.keys() != job.variants.keys():
        raise LLMError("The variants have changed while the task waited. The next try plans them again.")
    runs = {}
    for name, own in runtime.of_variants(job).items():
        answer_type, task = answer_type_for(job.variants[name].output_type), own.task_run(None)
        assert task is not None
        runs[name] = Run(Workspace(own.work_dir, task, own.backends, answer_type, own.clock), passes[name])
    return _go_on(job, runtime, runs, survey)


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


def _go_on(job: EvaluationJob, runtime: EvaluationRuntime, runs: Mapping[str, Run], survey: Survey) -> Findings:
    allowance.share_limits(runs, allowance.spent_by_dropped(runtime, [run.space.task for run in runs.values()]))
    for run in runs.values():
        run.space.is_variant = True
    with runtime.attending_all(runs):
        passes = {run: run.current for run in runs.values()}
        try:
            # No run is finished before all are answered: a finished call's spend no longer counts.
            complete(runs, lambda wait: runtime.leave_if_deferring(wait, runs, survey))
            sample = _sample_of(next(iter(runs.values())))
            answers = {
                name: answered(name, job.variants[name], run, survey.full_runs[name]) for name, run in runs.items()
            }
        except MissingFile:
            for run in passes:
                run.space.ledger.refresh()
            if not any(current.compacted for current in passes.values()):
                raise
            raise Overtaken("Another try finished this work first. Run it again, which buys nothing.") from None
    try:
        _require_no_gaps(answers)
        return _conclude(job, ReportFolder.of(job, runtime), sample, answers, survey)
    finally:
        for run, current in passes.items():
            remove_working_files(run, current.id)


def _require_no_gaps(answers: Mapping[str, Answered]) -> None:
    if gaps := [f"{counted(each.gaps, 'row')} of {name}" for name, each in answers.items() if each.gaps]:
        raise LLMError(
            f"Nothing was judged, since a passing fault such as a server error left {' and '.join(gaps)} unanswered. "
            "The answers are kept, and another try sends only those rows. If the same rows fail every time, leave "
            "them out of the source."
        )


def _sample_of(run: Run) -> pa.Table:
    files = run.space.plan_files(run.current.planned)
    return pa.concat_tables(map(files.source_rows, files.chunks))


def _conclude(
    job: EvaluationJob,
    destination: ReportFolder | None,
    sample: pa.Table,
    answers: Mapping[str, Answered],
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
    return Findings(summary, verdict.wrong_rows, [each.receipt for each in answers.values()], error)


def complete(runs: Mapping[str, Run], before_waiting: Callable[[Wait], None]) -> None:
    """Return once every row has its outcome in every run."""
    # Each takes its share of the budget before any can spend more on a retry round.
    for name, run in runs.items():
        if not run.current.turns:
            log.info(f"Variant {name}:")
        with naming(name):
            run.prepare()
    while True:
        _advance(runs, leave_live=True)  # so that no job waits to be created while others' calls go on
        if not (waits := _advance(runs, leave_live=False)):
            return
        joint = Wait(
            watched=tuple(jobs for wait in waits.values() for jobs in wait.watched),
            until=min(wait.until for wait in waits.values()),
            poll_interval=min(wait.poll_interval for wait in waits.values()),
        )
        before_waiting(joint)
        first, *others = (run.poller(wait) for run, wait in waits.items())
        first.block(next(iter(waits)).space.clock, *others)
        for run in runs.values():
            run.space.backends.renew()


def _advance(runs: Mapping[str, Run], *, leave_live: bool) -> dict[Run, Wait]:
    waits = {}
    for name, run in runs.items():
        try:
            with naming(name):
                if wait := run.advance(leave_live=leave_live):
                    waits[run] = wait
        except LLMError:
            if (stop := run.space.state.passes and run.space.state.current.stop) and stop[0] == "deadline":
                _give_up([other for other in runs.values() if other is not run], stop[1])
            raise
    return waits


def _give_up(runs: list[Run], message: str) -> None:
    for run in runs:
        current = run.current
        run.stop("deadline", message, cancel=current.policy.cancel_on_kill, try_id=current.by.id)
