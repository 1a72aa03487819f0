"""What LLMEvaluateOperator does once it runs. Kept apart so that parsing a DAG loads none of it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from airflow_provider_llm._airflow.execution import Context, all_supervised, explained, watch_of
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.reporting import EVALUATION_XCOM, SUMMARY_XCOM, count_receipt, leave_note
from airflow_provider_llm._airflow.runtime import TaskRuntime, within_timeout
from airflow_provider_llm._core.contract.evaluation import ANSWER_COLUMN, EvaluationJob
from airflow_provider_llm._core.evaluation import program
from airflow_provider_llm._core.evaluation.projection import Survey
from airflow_provider_llm._core.evaluation.runtime import EvaluationRuntime
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.storage.values import for_xcom
from airflow_provider_llm.triggers.jobs import LLMJobsTrigger

if TYPE_CHECKING:
    from airflow_provider_llm.operators.evaluate import LLMEvaluateOperator

log = logging.getLogger(__name__)


class _Runtime(TaskRuntime, EvaluationRuntime):
    def attending_all(self, runs: Mapping[str, Run]) -> AbstractContextManager[None]:
        handles = {name: self._handle_of(run).model_dump(mode="json") for name, run in runs.items()}
        told = {"format_version": 1, "work_dir": self.work_dir.uri, "variants": handles}
        self._context["ti"].xcom_push(EVALUATION_XCOM, told)
        return all_supervised(self._task, self._context, [(self._handle_of(run), run) for run in runs.values()])

    def leave_if_deferring(self, wait: Wait, runs: Mapping[str, Run], survey: Survey) -> None:
        if self._defers:
            variants = {
                name: watch_of(self._context, self._handle_of(run), run) | {"job_ids": run.space.state.running_jobs}
                for name, run in runs.items()
            }
            carried = {"handle": self.handle.model_dump(mode="json"), "survey": survey.model_dump(mode="json")}
            trigger = LLMJobsTrigger(wait.model_dump(mode="json"), carried=carried, variants=variants)
            self._task.defer(trigger=trigger, method_name="execute_complete")

    def _handle_of(self, run: Run) -> Handle:
        return self.handle.model_copy(update={"task": run.space.task, "output_column": ANSWER_COLUMN})


@explained
def execute(task: LLMEvaluateOperator, context: Context) -> dict[str, Any]:
    job = _describe(task)
    return _publish(context, program.execute(job, _Runtime(task, context, defers=task._options().deferrable)))


@explained
def resume(task: LLMEvaluateOperator, context: Context, event: dict[str, Any]) -> dict[str, Any]:
    handle, survey = (
        Handle.model_validate(event["carried"]["handle"]),
        Survey.model_validate(event["carried"]["survey"]),
    )
    runtime = _Runtime(task, context, defers=task._options().deferrable, handle=handle)
    passes = {name: run["pass_id"] for name, run in event["variants"].items()}
    return _publish(context, program.resume(_describe(task), runtime, passes, survey))


def _describe(task: LLMEvaluateOperator) -> EvaluationJob:
    job = EvaluationJob.of(type(task), task._arguments())
    return replace(job, variants={name: within_timeout(variant, task) for name, variant in job.variants.items()})


def _publish(context: Context, outcome: program.Findings) -> dict[str, Any]:
    ti, summary = context["ti"], for_xcom(outcome.summary)
    ti.xcom_push(SUMMARY_XCOM, summary)  # a task that goes on to fail returns nothing, but its report exists
    log.info(program.in_words(summary))
    if "estimate" in summary:
        leave_note(context, "estimated", program.in_words(summary))
    for receipt in outcome.receipts:
        count_receipt(ti, receipt)
    if outcome.error:
        raise outcome.error
    # An estimate has no winner, and a task that got None as its model would take the default.
    for key in ("best", "model") if summary["best"] else ():
        ti.xcom_push(key, summary[key])
    return summary
