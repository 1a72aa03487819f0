"""How a task or a trigger finds the run that another began, and stops it when Airflow stops the task.

Airflow gives the same signal for a clear, an eviction and a task marked failed. Only its states tell them apart.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, NamedTuple

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._backends import backends
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun

if TYPE_CHECKING:
    from airflow_provider_llm._core.parsing.types import AnswerType
    from airflow_provider_llm._core.run.loop import Run

log = logging.getLogger(__name__)


class Handle(Strict):
    format_version: Literal[1] = 1
    work_dir: str
    task: TaskRun
    conn_id: str | None = None
    output_column: str = "answer"
    jobs: tuple[str, ...] = ()

    def run_folder(self) -> Location:
        return self.task.folder(AirflowAccess(self.conn_id).location(self.work_dir))

    def open(self, answer_type: AnswerType | None = None, pass_id: str | None = None) -> Run:
        # Imported here so that a trigger, which mostly just polls, loads no table library.
        from airflow_provider_llm._core.run.loop import Run
        from airflow_provider_llm._core.run.workspace import Workspace

        access = AirflowAccess(self.conn_id)
        return Run(Workspace(access.location(self.work_dir), self.task, backends(access), answer_type), pass_id)


def meant_to_end(task_state: str | None, dag_run_state: str | None) -> bool:
    # A DAG run that times out marks its unfinished tasks skipped.
    return task_state == "failed" or (dag_run_state == "failed" and task_state in ("skipped", "deferred", "running"))


class Charge(NamedTuple):
    """A run that a task answers for."""

    handle: Handle
    try_id: str
    cancel_on_kill: bool
    job_ids: list[str]


def after_kill(killed: TaskRun, charges: Sequence[Charge]) -> None:
    jobs = ", ".join(job_id for charge in charges for job_id in charge.job_ids) or "none on record yet"
    try:
        ended = meant_to_end(*airflow_states(killed))
    except Exception as error:
        log.warning(f"Airflow did not say why the task was stopped ({type(error).__name__}). Still running: {jobs}")
        return
    message = "The task was marked failed, or its DAG run ended."
    stopped = [
        ended and cancel_on_kill and handle.open().stop("killed", message, cancel=True, try_id=try_id)
        for handle, try_id, cancel_on_kill, _ in charges
    ]
    if not any(stopped):
        log.info(f"The task was stopped. Its jobs keep running, and the next try attaches to them: {jobs}")


def airflow_states(task: TaskRun) -> tuple[str | None, str | None]:
    from airflow.sdk.execution_time.task_runner import RuntimeTaskInstance

    states = RuntimeTaskInstance.get_task_states(
        task.dag_id, map_index=task.map_index, task_ids=[task.task_id], run_ids=[task.run_id]
    )
    name = task.task_id if task.map_index < 0 else f"{task.task_id}_{task.map_index}"
    state = states.get(task.run_id, {}).get(name)
    if state == "failed":
        return state, None
    return state, RuntimeTaskInstance.get_dagrun_state(task.dag_id, task.run_id)
