"""What LLMEvaluateOperator does once it runs. Kept apart so that parsing a DAG loads none of it."""

from __future__ import annotations

import logging
from dataclasses import replace
from typing import Any

from airflow_provider_llm._airflow.execution import Context, OperatorLike, explained
from airflow_provider_llm._airflow.reporting import SUMMARY_XCOM, count_receipt, leave_note
from airflow_provider_llm._airflow.runtime import program_runtime, within_timeout
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.evaluation import program
from airflow_provider_llm._core.storage.values import for_xcom

log = logging.getLogger(__name__)


@explained
def execute(task: OperatorLike, context: Context, event: dict[str, Any] | None = None) -> dict[str, Any]:
    job = _describe(task)
    return _publish(context, program.execute(job, *program_runtime(task, context, job.shared, event)))


def _describe(task: OperatorLike) -> EvaluationJob:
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
    for key in ("best", "model", "rows_per_request") if summary["best"] else ():
        ti.xcom_push(key, summary[key])
    return summary
