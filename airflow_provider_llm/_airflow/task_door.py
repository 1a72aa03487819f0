"""The door to a table job from an Airflow task."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager
from dataclasses import replace
from functools import cache
from typing import Any, Self

from airflow_provider_llm._airflow.access import AirflowAccess, configured_work_dir, require_one_machine
from airflow_provider_llm._airflow.arguments import TableTask
from airflow_provider_llm._airflow.execution import Context, logical_date, supervised, task_run, this_try, watch_of
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._airflow.reporting import announce_run
from airflow_provider_llm._backends import backends
from airflow_provider_llm._core.contract.description import TableJob
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.job.door import Door
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm.triggers.jobs import LLMJobsTrigger


def describe(task: TableTask) -> TableJob:
    return within_timeout(TableJob.of(task._arguments()), task)


def within_timeout(job: TableJob, task: TableTask) -> TableJob:
    # Airflow does not count deferred time against execution_timeout, so it becomes our deadline.
    if task.execution_timeout and task.execution_timeout < job.settings.policy.deadline:
        policy = job.settings.policy.model_copy(update={"deadline": task.execution_timeout})
        return replace(job, settings=job.settings.model_copy(update={"policy": policy}))
    return job


class TaskDoor(Door):
    def __init__(
        self, task: TableTask, context: Context, *, defers: bool = False, handle: Handle | None = None
    ) -> None:
        """`handle` is given on waking, when the run has been named already."""
        self.job = describe(task)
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
