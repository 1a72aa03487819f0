"""Builds each page from what Airflow's database said of the tasks."""

from __future__ import annotations

import logging
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

from pydantic import BaseModel, ValidationError

from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.evaluation.metrics import WrongRow, read_wrong_rows
from airflow_provider_llm._core.evaluation.report import unstyled
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._ui.cards import card, failure_page
from airflow_provider_llm._ui.database import EvaluationTask, Task
from airflow_provider_llm._ui.history import charts, drifts, lacking_receipts, totals, totals_by_run
from airflow_provider_llm._ui.records import Read, Unread, group_by_run, read_all, read_records
from airflow_provider_llm._ui.rendering import render

_CARDS_PER_PAGE = 10

log = logging.getLogger(__name__)


def cards_page(
    tasks: Sequence[Task],
    query: Mapping[str, Any],
    evaluations: Sequence[EvaluationTask] = (),
    gpus: Sequence[Any] = (),
    page: int = 1,
) -> str:
    """`tasks` are all of the DAG run's, since another may be following the work of the one that `query` names."""
    of_one_task = "task_id" in query
    evaluations = [each for each in evaluations if not of_one_task or _is_named(each.task, query)]
    groups = [
        group
        for group in group_by_run([*_variants([each for each in evaluations if each.summary is None]), *tasks])
        if not of_one_task or any(_is_named(task, query) for task in group)
    ]
    pages = max(1, -(-len(groups) // _CARDS_PER_PAGE))
    page = min(page, pages)
    shown = groups[(page - 1) * _CARDS_PER_PAGE : page * _CARDS_PER_PAGE]
    summed = [] if of_one_task else group_by_run([*_variants(evaluations), *tasks])
    readings = read_records(shown, lacking_receipts(summed))
    cards = [card(group, readings) for group in shown]
    whole = of_one_task and len(evaluations) == 1
    reports = [_report(each, whole=whole) for each in evaluations if each.summary is not None and page == 1]
    return render(
        "cards.html",
        cards=cards,
        total=totals(summed, readings) if len(summed) > 1 else None,
        reports=reports,
        gpus=gpus,
        page=page,
        pages=pages,
        query=query,
        busy=any(each.busy for each in cards) if cards else not whole or not reports,
    )


def failures_page(
    tasks: Sequence[Task],
    query: Mapping[str, Any],
    evaluations: Sequence[EvaluationTask] = (),
    *,
    label: str,
    reason: int,
    page: int = 1,
) -> str:
    """`query` is that of the page with the card, and `label` names one of the card's tasks."""
    groups = group_by_run([*_variants(evaluations), *tasks])
    group = next((group for group in groups if label in (task.label for task in group)), None)
    shown = card(group, read_records([group])) if group else None
    found = shown and failure_page(shown, reason, page)
    return render("failures.html", card=shown, found=found, query=query, reason=reason, busy=bool(shown and shown.slow))


def history_page(
    newest_first: Sequence[Task], evaluations: Sequence[EvaluationTask] = (), query: Mapping[str, Any] | None = None
) -> str:
    tasks = sorted([*newest_first, *_variants(evaluations)], key=lambda task: task.run_date, reverse=True)
    groups = group_by_run(tasks)
    runs = totals_by_run(groups, read_records([], lacking_receipts(groups)))
    busy = any(run.state in ("queued", "running") for run in runs)
    return render(
        "history.html", runs=runs, charts=charts(runs), drifts=drifts(list(newest_first)), query=query or {}, busy=busy
    )


def _variants(evaluations: Sequence[EvaluationTask]) -> list[Task]:
    return [task for evaluation in evaluations for task in _variant_tasks(evaluation)]


def _is_named(task: Task, query: Mapping[str, Any]) -> bool:
    return task.task_id == query["task_id"] and query.get("map_index", task.map_index) == task.map_index


class _Started(BaseModel):
    format_version: Literal[1]
    variants: dict[str, Handle]


@dataclass(frozen=True)
class _VariantTask(Task):
    variant: str = ""

    @property
    def label(self) -> str:
        return f"{super().label}: {self.variant}"

    @property
    def own_handle(self) -> Handle | None:
        named = self.handle and (self.handle.task.dag_id, self.handle.task.run_id)
        return self.handle if named == (self.dag_id, f"{self.run_id}/{self.variant}") else None


@dataclass(frozen=True)
class Report:
    label: str
    note: str = ""
    html: str = ""


def _variant_tasks(evaluation: EvaluationTask) -> list[Task]:
    try:
        variants = _Started.model_validate(evaluation.started).variants
    except ValidationError:
        return [evaluation.task]  # which has no handle, so its card says that the XCom was changed
    return [_VariantTask(**vars(replace(evaluation.task, handle=h)), variant=name) for name, h in variants.items()]


def _report(evaluation: EvaluationTask, *, whole: bool) -> Report:
    summary: Any = evaluation.summary
    try:
        if whole:
            rows, note = _wrong_rows(evaluation)
            return Report(evaluation.task.label, html=unstyled(summary, rows), note=note)
        return Report(evaluation.task.label, f"{summary['conclusion']} The task's own LLM tab has the report.")
    except Exception:  # anyone who may edit an XCom can give it any shape
        log.exception("The summary of %s.%s cannot be shown", evaluation.task.dag_id, evaluation.task.label)
        note = "The XCom summary was changed, or was written by another version of the provider."
        return Report(evaluation.task.label, note)


def _wrong_rows(evaluation: EvaluationTask) -> tuple[list[WrongRow], str]:
    """With a note if they cannot be read."""
    handles = {task.label: task.own_handle for task in _variant_tasks(evaluation)}
    own = {label: handle for label, handle in handles.items() if handle}
    if not own or len(own) < len(handles):
        return [], ""
    task, place = evaluation.task, next(iter(own.values())).work_dir
    [rows] = read_all([Read(place, ("wrong rows", task.dag_id, task.run_id, task.label), partial(_read, own))])
    return ([], rows.note) if isinstance(rows, Unread) else (rows, "")


def _read(handles: dict[str, Handle]) -> list[WrongRow]:
    runs = {}
    for label, handle in handles.items():
        folder = handle.run_folder()
        folder.fs.invalidate_cache()  # `forget` may have replaced a file since the last refresh
        state = Ledger(folder, time.time).refresh()
        if not state.passes:
            return []
        runs[label] = (folder, state.current.id)
    return read_wrong_rows(runs)
