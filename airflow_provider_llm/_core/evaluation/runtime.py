"""What an evaluation needs of a runtime, and the runtime that it gives to each variant's job."""

from __future__ import annotations

from abc import abstractmethod
from collections.abc import Callable, Mapping
from contextlib import AbstractContextManager, nullcontext
from functools import cached_property
from typing import Any

from airflow_provider_llm._core.contract.backend import Backends
from airflow_provider_llm._core.contract.evaluation import EvaluationJob, naming
from airflow_provider_llm._core.evaluation.projection import Survey
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.storage.names import TaskRun


class EvaluationRuntime(Runtime):
    def backends_for(self, conn_id: str | None) -> Backends:
        return self.backends

    def of_variants(self, job: EvaluationJob) -> dict[str, VariantRuntime]:
        for name in job.variants.keys() - self._variant_runtimes.keys():
            with naming(name):
                self._variant_runtimes[name] = VariantRuntime(self, name, job.variants[name].settings.target.conn_id)
        return {name: self._variant_runtimes[name] for name in job.variants}

    @cached_property
    def _variant_runtimes(self) -> dict[str, VariantRuntime]:
        return {}  # kept, since a runtime keeps its back ends

    @abstractmethod
    def attending_all(self, runs: Mapping[str, Run]) -> AbstractContextManager[None]:
        """Around the work of all variants: show its progress, and answer signals."""

    def leave_if_deferring(self, wait: Wait, runs: Mapping[str, Run], survey: Survey) -> None:
        """A runtime that cannot block leaves by an exception, and brings `survey` back when it wakes."""


class VariantRuntime(Runtime):
    def __init__(self, outer: EvaluationRuntime, name: str, conn_id: str | None) -> None:
        super().__init__(outer.access, outer.backends_for(conn_id), outer.work_dir, outer.by)
        self.clock, self.repeats = outer.clock, outer.repeats
        self._outer, self._name = outer, name

    def template_context(self) -> tuple[Mapping[str, Any], Mapping[str, Callable[..., Any]]]:
        return self._outer.template_context()

    def task_run(self, plan: Plan | None) -> TaskRun | None:
        """Only the run's id differs, so the scope of its answers and the line in `spend` are the task's."""
        task = self._outer.task_run(plan)
        return task and task.model_copy(update={"run_id": f"{task.run_id}/{self._name}"})

    def attending(self, run: Run) -> AbstractContextManager[None]:
        return nullcontext()
