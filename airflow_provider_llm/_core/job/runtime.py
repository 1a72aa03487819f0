"""All that differs between an operator, the command line and `run_table`."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from datetime import datetime
from typing import Any

from airflow_provider_llm._core.contract.backend import Access, Backends
from airflow_provider_llm._core.ledger.events import Try
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun


class Runtime(ABC):
    # A task is one piece of work for good. Calls that share a name start another each time one finishes.
    repeats = False
    logical_date: datetime | None = None

    def __init__(self, access: Access, backends: Backends, work_dir: Location, by: Try) -> None:
        self.access = access
        self.backends = backends
        self.work_dir = work_dir
        self.by = by
        self.clock = Clock()

    def template_context(self) -> tuple[Mapping[str, Any], Mapping[str, Callable[..., Any]]]:
        """The names, besides `row`, and the filters that a prompt may use."""
        return {}, {}

    @abstractmethod
    def task_run(self, plan: Plan | None) -> TaskRun | None:
        """The name of the run. None if it has none until there is a plan."""

    @abstractmethod
    def attending(self, run: Run) -> AbstractContextManager[None]:
        """Around the work: show its progress, and answer signals."""

    def step_aside(self) -> None:  # noqa: B027
        """For a runtime that `repeats`: from now on, give the run a name that no other has."""

    def complete(self, run: Run) -> None:
        """Return once every row has its outcome. A runtime that cannot block leaves by an exception."""
        run.complete()

    def attending_stages(self, runs: Mapping[str, Run]) -> AbstractContextManager[None]:
        """As `attending`, for all the stages that a program has so far."""
        return nullcontext()

    def defer_stages(self, wait: Wait, runs: Mapping[str, Run], notes: Mapping[str, Any]) -> None:  # noqa: B027
        """A runtime that cannot block leaves by an exception, and brings `notes` back when it wakes."""


class StageRuntime(Runtime):
    """What a program gives to one of its jobs."""

    def __init__(self, outer: Runtime, name: str) -> None:
        super().__init__(outer.access, outer.backends, outer.work_dir, outer.by)
        self.clock, self.repeats, self.logical_date = outer.clock, outer.repeats, outer.logical_date
        self._outer, self._name = outer, name

    def template_context(self) -> tuple[Mapping[str, Any], Mapping[str, Callable[..., Any]]]:
        return self._outer.template_context()

    def task_run(self, plan: Plan | None) -> TaskRun | None:
        task = self._outer.task_run(plan)
        return task and task.stage(self._name)

    def attending(self, run: Run) -> AbstractContextManager[None]:
        return self._outer.attending_stages({self._name: run})
