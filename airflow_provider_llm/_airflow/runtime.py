"""A job in an Airflow task. Kept apart from the operators, so that parsing a DAG loads none of it."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from functools import cache
from typing import Any, Self

from airflow_provider_llm._airflow.access import AirflowAccess, configured_work_dir, require_one_machine
from airflow_provider_llm._airflow.execution import (
    Context,
    OperatorLike,
    all_supervised,
    explained,
    logical_date,
    supervised,
    task_run,
    this_try,
    watch_of,
)
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.reporting import EVALUATION_XCOM, announce_run, leave_note, report_receipt
from airflow_provider_llm._backends import backends
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.groups import program as groups
from airflow_provider_llm._core.job import execute as steps
from airflow_provider_llm._core.job.estimate import estimate_in_words
from airflow_provider_llm._core.job.inputs import run_named
from airflow_provider_llm._core.job.program import Bookmark
from airflow_provider_llm._core.job.receipt import Outcome, Receipt
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm.triggers.jobs import LLMJobsTrigger


def describe(task: OperatorLike) -> TableSpec:
    return within_timeout(TableSpec.of(task._arguments()), task)


def within_timeout(job: TableSpec, task: OperatorLike) -> TableSpec:
    # Airflow does not count deferred time against execution_timeout, so it becomes our deadline.
    if task.execution_timeout and task.execution_timeout < job.settings.policy.deadline:
        return job.but(deadline=task.execution_timeout, deadline_is_timeout=True)
    return job


class TaskRuntime(Runtime):
    def __init__(
        self,
        task: OperatorLike,
        context: Context,
        job: TableSpec | None = None,
        *,
        defers: bool = False,
        handle: Handle | None = None,
    ) -> None:
        """`job` is the task's own unless it is given. `handle` is given on waking, when the run has its name."""
        self.job = job or describe(task)
        conn_id = self.job.settings.target.conn_id
        access = AirflowAccess(conn_id)
        work_dir = access.work_dir(handle.work_dir if handle else self.job.work_dir)
        super().__init__(access, backends(access), work_dir, this_try(context))
        self._task, self._context, self._defers = task, context, defers
        self.logical_date = logical_date(context)
        if handle is None:
            if not (self.job.work_dir or configured_work_dir() or self.job.table.estimate_only):
                require_one_machine(task.executor, "the task's work_dir or [llm] work_dir (AIRFLOW__LLM__WORK_DIR)")
            column = self.job.table.output_column
            handle = Handle(work_dir=work_dir.uri, task=task_run(context), conn_id=conn_id, output_column=column)
        self.handle = handle

    def template_context(self) -> tuple[Mapping[str, Any], Mapping[str, Callable[..., Any]]]:
        environment = self._task.get_template_env()
        names = {**environment.globals, **self._context}
        if "var" in names:
            names["var"] = {kind: _Remembered(accessor) for kind, accessor in names["var"].items()}
        if "conn" in names:
            names["conn"] = _Remembered(names["conn"])
        return names, environment.filters

    def task_run(self, plan: Plan | None) -> TaskRun:
        return self.handle.task

    def announced(self) -> Self:
        """Before the input is read, so that what earlier tries cost stays in view if this one gets no further."""
        announce_run(self._context, self.handle)
        return self

    def attending(self, run: Run) -> AbstractContextManager[None]:
        return supervised(self._task, self._context, self.handle, run)

    def complete(self, run: Run) -> None:
        if not self._defers:
            run.complete()
        elif wait := run.advance():
            trigger = LLMJobsTrigger(wait.model_dump(mode="json"), watch_of(self._context, self.handle, run))
            self._task.defer(trigger=trigger, method_name="execute_complete")

    def attending_stages(self, runs: Mapping[str, Run]) -> AbstractContextManager[None]:
        if not self.job.table.group:  # whose levels are found from the task's own handle
            handles = {name: self._handle_of(run).model_dump(mode="json") for name, run in runs.items()}
            told = {"format_version": 1, "work_dir": self.work_dir.uri, "variants": handles}
            self._context["ti"].xcom_push(EVALUATION_XCOM, told)
        return all_supervised(self._task, self._context, [(self._handle_of(run), run) for run in runs.values()])

    def defer_stages(self, wait: Wait, runs: Mapping[str, Run], notes: Mapping[str, Any]) -> None:
        if self._defers:
            stages = {
                name: watch_of(self._context, self._handle_of(run), run) | {"job_ids": run.space.state.running_jobs}
                for name, run in runs.items()
            }
            carried = {**notes, "handle": self.handle.model_dump(mode="json")}
            trigger = LLMJobsTrigger(wait.model_dump(mode="json"), carried=carried, variants=stages)
            self._task.defer(trigger=trigger, method_name="execute_complete")

    def _handle_of(self, run: Run) -> Handle:
        return self.handle.model_copy(update={"task": run.space.task, "output_column": self.job.table.output_column})


def program_runtime(
    task: OperatorLike, context: Context, job: TableSpec, event: Mapping[str, Any] | None
) -> tuple[TaskRuntime, Bookmark | None]:
    """`event` is that of the trigger which `defer_stages` made, on waking."""
    handle = Handle.model_validate(event["carried"]["handle"]) if event else None
    runtime = TaskRuntime(task, context, job, defers=task._options().deferrable, handle=handle)
    if not event:
        return runtime, None
    return runtime, Bookmark({name: run["pass_id"] for name, run in event["variants"].items()}, event["carried"])


class _Remembered:
    """Asks Airflow for each variable or connection once, not once for each row."""

    def __init__(self, accessor: Any) -> None:
        self.__get = cache(lambda name: getattr(accessor, name))
        self.__ask = accessor.get
        self.__asked: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or name in ("unsafe_callable", "alters_data", "jinja_pass_arg"):
            raise AttributeError(name)
        try:
            return self.__get(name)
        except Exception as error:
            raise InputError(f"The prompt uses {name!r}, which Airflow cannot provide: {error}") from None

    def get(self, *args: Any, **kwargs: Any) -> Any:
        call = repr((args, kwargs))
        if call not in self.__asked:
            self.__asked[call] = self.__ask(*args, **kwargs)
        return self.__asked[call]


@explained
def execute(task: OperatorLike, context: Context) -> Receipt:
    runtime = TaskRuntime(task, context, defers=task._options().deferrable).announced()
    outcome = groups.execute(runtime.job, runtime)
    if not runtime.job.table.estimate_only:
        return publish(context, outcome)
    leave_note(context, "estimated", estimate_in_words(outcome.receipt["estimate"]))
    return outcome.receipt


@explained
def resume(task: OperatorLike, context: Context, event: dict[str, Any]) -> Receipt:
    if event.get("variants"):
        runtime, bookmark = program_runtime(task, context, describe(task), event)
        assert bookmark is not None
        return publish(context, groups.resume(runtime.job, runtime, bookmark))
    handle = Handle.model_validate(event["run"]["handle"])
    runtime = TaskRuntime(task, context, defers=task._options().deferrable, handle=handle).announced()
    run = run_named(handle.task, runtime.job, runtime, event["run"]["pass_id"])
    return publish(context, steps.go_on(runtime.job, runtime, run))


def publish(context: Context, outcome: Outcome, *, is_new: bool = True) -> Receipt:
    """Metrics count only a new one, and not that of a table which is written again."""
    report_receipt(context, outcome.receipt, is_new=is_new)
    if outcome.error:
        raise outcome.error
    return outcome.receipt
