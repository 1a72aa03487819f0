"""Tells Airflow about a task's work in its own terms: the XComs that the tabs read, asset events and metrics."""

from __future__ import annotations

import logging
from collections.abc import Mapping
from typing import Any, Literal

from airflow.providers.common.compat.sdk import Stats, redact
from airflow.sdk import Asset
from pydantic import BaseModel, NonNegativeFloat

from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.run.loop import Run

log = logging.getLogger(__name__)

RUN_XCOM = "llm_run"
RECEIPT_XCOM = "receipt"
NOTE_XCOM = "llm_note"
EVALUATION_XCOM = "llm_evaluation"
SUMMARY_XCOM = "summary"
SHAPE_XCOM = "llm_shape"
DEPLOYMENT_XCOM = "llm_deployment"
_NOTE_CHARS = 4_000

NoteKind = Literal["failed", "estimated", "repeated", "starting"]


class ShapeNote(BaseModel):
    """How shapes were compared. `shape` is None if none fits."""

    format_version: Literal[1] = 1
    shape: str | None
    hourly_usd: NonNegativeFloat | None
    why: str
    remarks: list[str]
    table: list[list[str]]  # a row for each shape, best first


def announce_run(context: Mapping[str, Any], handle: Handle) -> None:
    """This is how the UI finds the run's records."""
    context["ti"].xcom_push(RUN_XCOM, handle.model_dump(mode="json"))


def leave_note(context: Mapping[str, Any], kind: NoteKind, text: str = "", **facts: str) -> None:
    """Tells the UI of a try of which no ledger holds anything: it estimates, never begins, or finds all work done."""
    note = {"format_version": 1, "kind": kind, "text": str(redact(text))[:_NOTE_CHARS].replace("\0", " "), **facts}
    try:
        context["ti"].xcom_push(NOTE_XCOM, note)
    except Exception as error:  # it must not hide the failure that it tells of
        log.warning(f"A note for the LLM tab could not be left ({type(error).__name__}).")


def remember_console(task: Any, run: Run) -> None:
    if job_ids := run.space.state.job_ids:
        task._console_url = run.space.batch_backend(run.current).console_url(job_ids[-1])


def report_receipt(context: Mapping[str, Any], receipt: dict[str, Any], *, is_new: bool = True) -> None:
    ti = context["ti"]
    ti.xcom_push(RECEIPT_XCOM, receipt)  # a task that goes on to fail returns nothing, but its output exists
    for outlet in getattr(context.get("task"), "outlets", None) or ():
        if isinstance(outlet, Asset):
            context["outlet_events"][outlet].extra["receipt"] = receipt
    if is_new:
        count_receipt(ti, receipt)


def count_receipt(ti: Any, receipt: dict[str, Any]) -> None:
    # Counters take whole numbers, and a row often costs less than a cent.
    dollars = {} if receipt["cost_usd"] is None else {"cost_micro_usd": round(receipt["cost_usd"] * 1e6)}
    figures = {
        **{f"rows.{status}": count for status, count in receipt["counts"].items()},
        "rows.reused": receipt["reused"],
        "requests": receipt["sent"] + receipt["resent"],
        "tokens.input": receipt["input_tokens"],
        "tokens.output": receipt["output_tokens"],
        **dollars,
    }
    for name, count in figures.items():
        Stats.incr(f"llm.{name}", count, tags={"dag_id": ti.dag_id, "task_id": ti.task_id})


def note_shapes(context: Mapping[str, Any], explanation: Mapping[str, Any]) -> None:
    leave(context, SHAPE_XCOM, ShapeNote(**explanation))


def leave(context: Mapping[str, Any], key: str, note: BaseModel) -> None:
    if "ti" in context:  # the selector and the sensor also work outside a task
        context["ti"].xcom_push(key, note.model_dump(mode="json"))
