"""What Airflow's database knows about our tasks."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from types import SimpleNamespace
from typing import Any, NamedTuple

from airflow.models.dagrun import DagRun
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.sdk.execution_time.xcom import XCom
from airflow.utils.session import create_session
from pydantic import BaseModel, ValidationError
from sqlalchemy import and_, func, or_, select

import airflow_provider_llm
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.reporting import (
    DEPLOYMENT_XCOM,
    EVALUATION_XCOM,
    NOTE_XCOM,
    RECEIPT_XCOM,
    RUN_XCOM,
    SHAPE_XCOM,
    SUMMARY_XCOM,
    NoteKind,
)

_LATEST_RUNS, _LATEST_XCOMS = 60, 10_000
_OURS = (RUN_XCOM, NOTE_XCOM, EVALUATION_XCOM)
_KEYS = (*_OURS, RECEIPT_XCOM)
_OF_GPUS = (SHAPE_XCOM, DEPLOYMENT_XCOM)
_OPERATORS = [name for name in airflow_provider_llm.__all__ if name.endswith(("Operator", "Sensor"))]
_OWNERS = ("LLMTableOperator", "LLMBatchCreateOperator", "LLMEvaluateOperator")
_RUN_DATE = func.coalesce(DagRun.logical_date, DagRun.run_after)


class Note(BaseModel):
    kind: NoteKind
    text: str
    pass_id: str | None = None  # that a repeated try found finished


@dataclass(frozen=True)
class Task:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    run_state: str
    run_date: datetime
    handle: Handle | None
    receipt: Any = None
    note: Note | None = None
    try_number: int = 0

    @property
    def label(self) -> str:
        return self.task_id if self.map_index < 0 else f"{self.task_id} [{self.map_index}]"

    @property
    def is_owner(self) -> bool:
        """Whether it began the run, and does not just follow it."""
        return self.handle is not None and self.handle.task.task_id == self.task_id

    @property
    def own_handle(self) -> Handle | None:
        """The caller was cleared for this DAG only, and an XCom can name any."""
        named = self.handle and (self.handle.task.dag_id, self.handle.task.run_id)
        return self.handle if named == (self.dag_id, self.run_id) else None


@dataclass(frozen=True)
class EvaluationTask:
    task: Task
    started: Any  # the XCom that names its variants' runs
    summary: Any  # None until it ends


class Tasks(NamedTuple):
    tables: list[Task]
    evaluations: list[EvaluationTask]


def tasks_of_run(dag_id: str, run_id: str) -> Tasks:
    """In the order in which they began. The instances of a mapped task stay together."""
    query = _xcoms(dag_id, (*_KEYS, *_OF_GPUS, SUMMARY_XCOM)).where(XComModel.run_id == run_id)
    with create_session() as session:
        rows = session.execute(query.order_by(TaskInstance.start_date.is_(None), TaskInstance.start_date)).all()
    places = {task_id: place for place, task_id in enumerate(dict.fromkeys(row.task_id for row in rows))}
    found = _tasks(dag_id, sorted(rows, key=lambda row: (places[row.task_id], row.map_index)))
    return found._replace(tables=found.tables + _silent_tasks(dag_id, run_id))


def _silent_tasks(dag_id: str, run_id: str) -> list[Task]:
    """Those that have left no XCom: they are just starting, or failed before any code of ours ran."""
    ti = TaskInstance
    is_decorated = ti.custom_operator_name.startswith("@task.llm_table")
    has_failed = and_(ti.state.in_(("failed", "up_for_retry")), or_(ti.operator.in_(_OPERATORS), is_decorated))
    is_starting = and_(ti.state == "running", or_(ti.operator.in_(_OWNERS), is_decorated))
    has_spoken = select(XComModel.key).where(same_task(ti), XComModel.key.in_((*_OURS, *_OF_GPUS))).exists()
    query = (
        select(ti.task_id, ti.map_index, ti.state, DagRun.state, _RUN_DATE, ti.try_number)
        .join(DagRun, and_(DagRun.dag_id == ti.dag_id, DagRun.run_id == ti.run_id))
        .where(ti.dag_id == dag_id, ti.run_id == run_id, or_(has_failed, is_starting), ~has_spoken)
        .order_by(ti.task_id, ti.map_index)
    )
    notes = {
        True: Note(kind="starting", text="The task is starting."),
        False: Note(kind="failed", text="The task failed. Its log says why."),
    }
    with create_session() as session:
        return [
            Task(
                dag_id,
                run_id,
                task_id,
                index,
                state,
                run_state,
                date,
                None,
                note=notes[state == "running"],
                try_number=number,
            )
            for task_id, index, state, run_state, date, number in session.execute(query)
        ]


def last_change(dag_id: str, run_id: str | None) -> datetime | None:
    """Of that DAG run or of any, as when it is cleared."""
    query = select(func.max(DagRun.updated_at)).where(DagRun.dag_id == dag_id)
    with create_session() as session:
        return session.scalar(query.where(DagRun.run_id == run_id) if run_id else query)


def tasks_of_latest_runs(dag_id: str) -> Tasks:
    """Newest run first. Evaluations come without their summaries."""
    ours = select(XComModel.key).where(XComModel.dag_run_id == DagRun.id, XComModel.key.in_(_OURS)).exists()
    newest_first = (_RUN_DATE.desc(), DagRun.id.desc())
    latest = select(DagRun.id).where(DagRun.dag_id == dag_id, ours).order_by(*newest_first).limit(_LATEST_RUNS)
    query = _xcoms(dag_id, _KEYS).order_by(*newest_first).limit(_LATEST_XCOMS)
    with create_session() as session:
        rows = list(session.execute(query.where(DagRun.id.in_(session.scalars(latest).all()))))
    if len(rows) == _LATEST_XCOMS:  # the oldest run may have been cut short
        rows = [row for row in rows if row.run_id != rows[-1].run_id] or rows
    return _tasks(dag_id, rows)


def _xcoms(dag_id: str, keys: Sequence[str]) -> Any:
    names = (XComModel.run_id, XComModel.task_id, XComModel.map_index)
    facts = (TaskInstance.state, DagRun.state, _RUN_DATE, TaskInstance.try_number)
    return (
        select(*names, *facts, XComModel.key, XComModel.value)
        .select_from(XComModel)
        .join(TaskInstance, same_task(TaskInstance))
        .join(DagRun, DagRun.id == XComModel.dag_run_id)
        .where(XComModel.dag_id == dag_id, XComModel.key.in_(keys))
    )


def same_task(other: Any) -> Any:
    names = ("dag_id", "run_id", "task_id", "map_index")
    return and_(*(getattr(other, name) == getattr(XComModel, name) for name in names))


def _tasks(dag_id: str, rows: Sequence[Any]) -> Tasks:
    stored: dict[tuple[Any, ...], dict[str, Any]] = {}
    for *facts, key, value in rows:
        stored.setdefault(tuple(facts), {})[key] = value
    found = Tasks([], [])
    for (run_id, task_id, map_index, state, run_state, run_date, try_number), xcoms in stored.items():
        # Any task may push a "receipt" or a "summary". A task that found no shape says why on its own card.
        if any(key in xcoms for key in _OURS) and SHAPE_XCOM not in xcoms:
            values = {key: xcom_value(value) for key, value in xcoms.items()}
            bare = Task(dag_id, run_id, task_id, map_index, state, run_state, run_date, None, try_number=try_number)
            task = with_xcoms(bare, values)
            if EVALUATION_XCOM in values:
                found.evaluations.append(EvaluationTask(task, values[EVALUATION_XCOM], values.get(SUMMARY_XCOM)))
            else:
                found.tables.append(task)
    return found


def with_xcoms(task: Task, xcoms: Mapping[str, Any]) -> Task:
    """Anyone who may edit an XCom can give it any shape."""
    task = replace(task, receipt=xcoms.get(RECEIPT_XCOM))
    with suppress(ValidationError):
        task = replace(task, handle=Handle.model_validate(xcoms.get(RUN_XCOM)))
    with suppress(ValidationError):
        task = replace(task, note=Note.model_validate(xcoms.get(NOTE_XCOM)))
    return task


def xcom_value(stored: Any) -> Any:
    """A string is JSON that was encoded twice, or a custom XCom backend's reference."""
    if not isinstance(stored, str):
        return stored
    with suppress(ValueError):
        return json.loads(stored)
    with suppress(Exception):
        return XCom.deserialize_value(SimpleNamespace(value=stored))
    return None
