"""What LLMEvaluateOperator does once it runs. Kept apart so that parsing a DAG loads none of it."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from airflow.providers.common.compat.sdk import redact

from airflow_provider_llm._airflow.execution import Context, OperatorLike, explained
from airflow_provider_llm._airflow.reporting import SUMMARY_XCOM, count_receipt, leave_note
from airflow_provider_llm._airflow.runtime import program_runtime, within_timeout
from airflow_provider_llm._core.contract.declarations import with_defaults
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.evaluation import program
from airflow_provider_llm._core.storage.values import for_xcom

log = logging.getLogger(__name__)


@explained
def execute(task: OperatorLike, context: Context, event: dict[str, Any] | None = None) -> dict[str, Any]:
    job = _describe(task)
    summary = _publish(context, program.execute(job, *program_runtime(task, context, job.shared, event)))
    # An estimate has no winner, and a task that got None as its model would take the default.
    if summary["best"]:
        _hand_on(task, context, summary)
    return summary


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
    return summary


def _hand_on(task: OperatorLike, context: Context, summary: Mapping[str, Any]) -> None:
    """An XCom for each argument. One that is left out fails the task that asks for it, before that buys anything."""
    ti, shared = context["ti"], task._arguments()
    own = with_defaults(type(task), {**shared, **(shared.get("variants", {}).get(summary["best"]) or {})})
    for name in ("best", "model", "rows_per_request"):
        ti.xcom_push(name, summary[name])
    own = {"options": {}, "fallback": []} | own  # Airflow takes an XCom that is None for a missing one
    for name in (name for name in ("conn_id", "options", "max_tokens", "fallback") if name in own):
        if fault := _why_unfit(own[name], name):
            log.warning(f"The winner's {name} is not handed on, since it holds {fault}. Give it to the next task.")
        else:
            ti.xcom_push(name, for_xcom(own[name]))


def _why_unfit(value: Any, name: str) -> str | None:
    try:
        plain = for_xcom(value)
    except TypeError:
        return "a function or a type"
    # Without the arguments' own names, since Airflow takes whatever is named like max_tokens for a secret.
    values = [each for entry in plain for each in entry.values()] if name == "fallback" else [plain]
    return "a secret" if any(redact(each) != each for each in values) else None
