"""What the create, sensor, results and cancel tasks, and those of the task group, do once they run."""

from __future__ import annotations

import logging
import re
import time
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

import msgspec
import pyarrow as pa
from airflow.providers.common.compat.sdk import AirflowSensorTimeout

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.arguments import (
    DeclaredTask,
    JobFollower,
    Stoppable,
    TableTask,
    arguments_of,
    not_a_job,
    revealed,
)
from airflow_provider_llm._airflow.execution import (
    Context,
    airflow_errors,
    explained,
    logical_date,
    supervised,
    task_run,
    this_try,
    watch_of,
)
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.reporting import announce_run, leave_note
from airflow_provider_llm._airflow.runtime import TaskRuntime, publish
from airflow_provider_llm._backends import backends
from airflow_provider_llm._core.contract.backend import BatchBackend
from airflow_provider_llm._core.contract.errors import InputError, LLMError, TransientError
from airflow_provider_llm._core.contract.settings import Policy, Target, checked
from airflow_provider_llm._core.contract.spec import TableOptions, fields_of, is_place
from airflow_provider_llm._core.contract.sql import Query, SQLTable
from airflow_provider_llm._core.direct import foreign
from airflow_provider_llm._core.direct.foreign import require_results
from airflow_provider_llm._core.job import execute
from airflow_provider_llm._core.job.incremental import MAPPED_DELETES, read_late
from airflow_provider_llm._core.job.inputs import destination_at
from airflow_provider_llm._core.job.receipt import Outcome
from airflow_provider_llm._core.output.folder_lock import Owner
from airflow_provider_llm._core.output.single_file import SingleFile
from airflow_provider_llm._core.output.sink import Sink
from airflow_provider_llm._core.output.sql.sink import TableSink
from airflow_provider_llm._core.parsing.types import answer_type_for
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.waiting import Wait, Watched, describe
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.values import for_xcom, plain_rows
from airflow_provider_llm.triggers.jobs import LLMJobsTrigger

log = logging.getLogger(__name__)

_ABOUT_ITS_TASK = re.compile(r"\{[{%].*\b(ti|task|task_instance)\b", re.DOTALL)

_MAX_MAPPED_TASKS = 1_024  # Airflow's default for max_map_length


def _first_of_several(task: TableTask, context: Context) -> TaskRuntime:
    runtime = TaskRuntime(task, context).announced()
    if runtime.job.fallback:
        raise InputError("fallback needs the whole job in one task. Use LLMTableOperator.")
    return runtime


@explained
def create(task: TableTask, context: Context) -> dict[str, Any]:
    runtime = _first_of_several(task, context)
    run = execute.begin(runtime.job, runtime, writes=False, later=_written_later(task, context))
    if run.current.answered:
        leave_note(context, "repeated", pass_id=run.current.id)
    with runtime.attending(run):
        # On-demand work is done here. Jobs, and other runs' answers, are waited for by the sensor.
        state = run.space.state
        run.complete(until=lambda: not all(part.part.live for part in state.open_parts) or not state.open_parts)
    return runtime.handle.model_copy(update={"jobs": tuple(run.space.state.job_ids)}).model_dump(mode="json")


@explained
def results(task: JobFollower, context: Context) -> list[dict[str, Any]] | dict[str, Any]:
    given, options = task._arguments(), task._options()
    return_rows = "destination" not in given if options.return_rows is None else options.return_rows
    rows = _XComRows(options.max_xcom_bytes)
    each = rows.add if return_rows else None
    tolerated = fields_of(Policy, given).max_failed_fraction
    conn_id = task.conn_id or (task.job.get("conn_id") if isinstance(task.job, Mapping) else None)
    if destination := _destination_of(task, conn_id):
        destination.check(None, None)
    is_new = True
    if isinstance(task.job, str):
        if isinstance(destination, TableSink) and destination.connector.table.delete_missing:
            raise InputError("delete_missing needs a source, which a job that was made elsewhere does not have.")
        task._has_begun = True
        answer_type = answer_type_for(given.get("output_type", str))
        clock = Clock()
        _reserve(destination, context, task.job, clock)
        receipt, error = foreign.finish(_elsewhere(task), task.job, answer_type, tolerated, destination, each, clock)
    else:
        handle, run = _open_run(task, context)
        if isinstance(destination, SingleFile):
            destination.check(_source_of(task, handle, context), None)
        planned, is_new = run.current.planned, not run.current.receipt
        _read_late(task, context, handle, planned.plan, destination)
        execute.admit(
            destination,
            run.space.plan_files(run.current),
            run.space.required_type(planned),
            handle.output_column,
            run.current.policy,
        )
        _reserve(destination, context, execute.work_of(planned.plan), run.space.clock)
        with supervised(task, context, handle, run):
            if run.advance():
                raise LLMError("The jobs have not ended. Put an LLMBatchSensor before this task.")
            stated = tolerated if "max_failed_fraction" in given else None
            receipt, error = execute.finish(run, handle.output_column, destination, each, stated)
    publish(context, Outcome(receipt, error or rows.error), is_new=is_new)
    return rows.rows if return_rows else receipt


def _read_late(task: Any, context: Context, handle: Handle, plan: Plan, destination: Sink | None) -> None:
    if isinstance(destination, TableSink):
        if destination.connector.table.delete_missing and task_run(context).map_index >= 0:
            raise InputError(MAPPED_DELETES)
        source = _given_to_creator(task, handle).get("source")
        source = task.render_template(source, context) if isinstance(revealed(source), Query | SQLTable) else None
        read_late(destination, plan, source, AirflowAccess(), handle.task, logical_date(context))


def _written_later(task: Any, context: Context) -> list[Sink | None]:
    """For each results task that takes this task's handle, its file or table if that can be known now."""
    sinks: list[Sink | None] = []
    for other in task.get_flat_relatives(upstream=False) if task.has_dag() else ():
        given = arguments_of(other)
        creator, place, sink = getattr(given.get("job"), "operator", None), given.get("destination"), None
        if getattr(creator, "task_id", None) != task.task_id or "destination" not in other.template_fields:
            continue
        if isinstance(place, SQLTable) and not _ABOUT_ITS_TASK.search(str(place)):
            sink = destination_at(task.render_template(place, context), "parquet", AirflowAccess())
        elif is_place(place):
            with suppress(Exception):  # its templates may name what only that task has
                output_format = fields_of(TableOptions, other._arguments()).output_format
                access = AirflowAccess(other.conn_id or task.conn_id)
                sink = destination_at(task.render_template(place, context), output_format, access)
        sinks.append(sink if isinstance(sink, SingleFile | TableSink) else None)
    return sinks


def _given_to_creator(task: Any, handle: Handle) -> Mapping[str, Any]:
    creator = task.dag.task_dict.get(handle.task.task_id) if task.has_dag() else None
    return arguments_of(creator) if creator else {}


def _source_of(task: Any, handle: Handle, context: Context) -> Location | None:
    """The files that the create task read, where the DAG names them."""
    source = _given_to_creator(task, handle).get("source")
    if not is_place(source):
        return None
    with suppress(Exception):  # its template may name what only that task has
        return AirflowAccess(handle.conn_id).location(task.render_template(source, context))
    return None


def _reserve(destination: Sink | None, context: Context, work: str, clock: Clock) -> None:
    if destination:
        destination.reserve(Owner.of(task_run(context), this_try(context).number, work), clock)


def _destination_of(task: DeclaredTask, conn_id: str | None) -> Sink | None:
    given = task._arguments()
    return destination_at(
        given.get("destination"), fields_of(TableOptions, given).output_format, AirflowAccess(conn_id)
    )


@airflow_errors()
def cancel(task: JobFollower, context: Context) -> list[str]:
    if isinstance(task.job, str):
        backend = _elsewhere(task)
        if backend.get(task.job).status.ended:
            log.info(f"Job {task.job} has already ended.")
            return []
        backend.cancel(task.job)
        return [task.job]
    if task.job is None:
        log.warning("The create task returned no job, so there is nothing to cancel.")
        return []
    run = _handle(task.job).open()
    if run.current.answered:
        return []
    message = f"Task {task_run(context).task_id} stopped the run. Finished answers are kept; a clear buys the rest."
    run.stop("cancelled_outside", message, cancel=True)
    if run.not_cancelled:
        raise LLMError(f"These jobs could not be cancelled: {', '.join(run.not_cancelled)}")
    return run.space.state.running_jobs


def _elsewhere(task: JobFollower) -> BatchBackend:
    """The service of a job that was not made by a create task."""
    return backends(AirflowAccess()).batch(Target.parse(f"{task.service}:", task.conn_id, task.options))


def _open_run(task: Any, context: Context) -> tuple[Handle, Run]:
    handle = _handle(task.job)
    output_type = task.output_type
    if output_type is None:
        # A class cannot travel in an XCom, but the create task that holds it is in the same DAG.
        output_type = _given_to_creator(task, handle).get("output_type", str)
    run = handle.open(answer_type_for(output_type))
    if run.current.compacted:
        raise InputError(
            "The run's rows have been removed from work_dir. Clear the task that planned it; stored answers are reused."
        )
    if run.space.type_of(run.current.planned) is None:
        raise InputError(
            "output_type is not the one that the jobs were created with. Pass it, or clear the create task."
        )
    announce_run(context, handle)
    if run.current.receipt and this_try(context).number > 1:
        leave_note(context, "repeated", pass_id=run.current.id)
    return handle, run


def _handle(job: object) -> Handle:
    if not isinstance(job, Mapping):
        raise not_a_job(job)
    return checked(Handle, job, "job")


class _XComRows:
    def __init__(self, max_bytes: int) -> None:
        self.rows: list[dict[str, Any]] = []
        self.error: InputError | None = None
        self._max_bytes = max_bytes
        self._bytes = 0

    def add(self, table: pa.Table) -> None:
        if self.error:
            return
        rows = for_xcom(plain_rows(table))
        self.rows += rows
        self._bytes += len(msgspec.json.encode(rows))
        if self._bytes > self._max_bytes:
            self.rows = []
            self.error = InputError(
                f"The rows are larger than max_xcom_bytes={self._max_bytes:,}. Set destination, without return_rows, "
                "and read the table from there. No answer is lost or bought again."
            )


@airflow_errors()
def check(
    sensor: JobFollower, context: Context, timeout: float, poll_interval: float
) -> tuple[Wait, dict[str, Any] | None] | None:
    """None when all is done. Otherwise what to wait for, and the run that a trigger would answer for."""
    if isinstance(sensor.job, str):
        wait = _check_elsewhere(_elsewhere(sensor), sensor.job, timeout, poll_interval)
        return (wait, None) if wait else None
    handle, run = _open_run(sensor, context)
    ti, current = context["ti"], run.current
    # Every poke, reschedule and wake-up of one try has the same id.
    by = this_try(context, f"{ti.task_id}/{ti.try_number}/{getattr(ti, 'id', '')}")
    # A first try does not restart a run that was stopped before it came, as by a cancel task.
    if by.id != current.by.id and not current.receipt and (current.active or by.number > 1):
        run.begin(run.space.plan_files(current), current.planned.settings, by)
    with supervised(sensor, context, handle, run):
        wait = run.advance()
    if wait:
        log.info(f"Still running: {', '.join(run.space.state.running_jobs) or 'no job; waiting to send one'}")
    return (wait, watch_of(context, handle, run)) if wait else None


def trigger_for(
    sensor: JobFollower, context: Context, timeout: float, poll_interval: float, timeout_at: float | None
) -> LLMJobsTrigger | None:
    """None when all is done. `timeout_at` is what the last trigger carried."""
    timeout_at = timeout_at or time.time() + timeout
    if not (waiting := check(sensor, context, timeout, poll_interval)):
        return None
    if time.time() >= timeout_at:
        raise AirflowSensorTimeout(f"The sensor's timeout of {timeout:g} s has passed. The jobs run on.")
    wait, run = waiting
    wait = wait.model_copy(update={"until": min(wait.until, timeout_at), "poll_interval": poll_interval})
    return LLMJobsTrigger(wait.model_dump(mode="json"), run, carried=timeout_at)


def _check_elsewhere(backend: BatchBackend, job_id: str, timeout: float, poll_interval: float) -> Wait | None:
    try:
        job = backend.get(job_id)
    except TransientError as error:
        log.warning(f"The status of job {job_id} is not known just now: {error}")
    else:
        log.info(describe(job))
        if job.status.ended:
            require_results(job)
            return None
    watched = Watched(target=backend.target, job_ids=(job_id,))
    return Wait(watched=(watched,), until=time.time() + timeout, poll_interval=poll_interval)


@explained
def plan(task: TableTask, context: Context) -> list[list[str]]:
    runtime = _first_of_several(task, context)
    run = execute.begin(runtime.job, runtime)
    with runtime.attending(run):
        parts = run.hand_out()
    context["ti"].xcom_push("job", runtime.handle.model_dump(mode="json"))
    return [parts[first::_MAX_MAPPED_TASKS] for first in range(min(len(parts), _MAX_MAPPED_TASKS))]


@airflow_errors()
def work(task: Stoppable, context: Context, parts: list[str]) -> None:
    _, run = _open_run(task, context)
    # One worker that is stopped saves its answers, and has no say over the others.
    task._on_sigterm = run.space.clock.stopping.set
    for part_id in parts:
        run.work_on(part_id)


@explained
def merge(task: Any, context: Context) -> dict[str, Any]:
    handle, run = _open_run(task, context)
    with supervised(task, context, handle, run):
        run.complete()
        destination = _destination_of(task, handle.conn_id)
        _read_late(task, context, handle, run.current.planned.plan, destination)
        is_new = not run.current.receipt
        return publish(context, execute.finish(run, handle.output_column, destination), is_new=is_new)
