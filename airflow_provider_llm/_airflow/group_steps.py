"""What the three tasks of LLMTableTaskGroup do. They all advance one ledger."""

from __future__ import annotations

from typing import Any

from airflow_provider_llm._airflow.batch_steps import destination_of, open_run, read_late_for
from airflow_provider_llm._airflow.execution import Context, airflow_errors, explained, supervised
from airflow_provider_llm._airflow.table_steps import publish
from airflow_provider_llm._airflow.task_door import TaskDoor
from airflow_provider_llm._core.job import steps

_MAX_MAPPED_TASKS = 1_024  # Airflow's default for max_map_length


@explained
def plan(task: Any, context: Context) -> list[list[str]]:
    door = TaskDoor(task, context).announced()
    run = steps.begin(door.job, door)
    with door.attending(run):
        parts = run.hand_out()
    context["ti"].xcom_push("job", door.handle.model_dump(mode="json"))
    return [parts[first::_MAX_MAPPED_TASKS] for first in range(min(len(parts), _MAX_MAPPED_TASKS))]


@airflow_errors()
def work(task: Any, context: Context) -> None:
    _, run = open_run(task, context)
    # One worker that is stopped saves its answers, and has no say over the others.
    task._on_sigterm = run.space.clock.stopping.set
    for part_id in task.parts:
        run.work_on(part_id)


@explained
def merge(task: Any, context: Context) -> dict[str, Any]:
    handle, run = open_run(task, context)
    with supervised(task, context, handle, run):
        run.complete()
        destination = destination_of(task, handle.conn_id)
        read_late_for(task, context, handle, run.current.planned.plan, destination)
        return publish(context, steps.finish(run, handle.output_column, destination))
