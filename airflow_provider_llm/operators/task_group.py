"""A large on-demand table, spread over Airflow's workers."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Annotated, Any

from airflow.sdk import BaseOperator, TaskGroup, XComArg

from airflow_provider_llm._airflow.arguments import Stoppable, TableTask, Traceable
from airflow_provider_llm._airflow.links import OutputLink
from airflow_provider_llm._core.contract.arguments import JobArguments, OutputArguments, Path
from airflow_provider_llm._core.contract.declarations import Setting, Templated, declared, documented, signature_with
from airflow_provider_llm._core.contract.settings import ROWS_PER_PART
from airflow_provider_llm._core.contract.sql import SQLTable


class _GroupArguments(OutputArguments, JobArguments):
    mode: Annotated[
        Setting[str], 'How requests are sent. Only the on-demand calls of mode="live" are spread over the workers.'
    ] = "live"
    rows_per_part: Annotated[Setting[int], "How many requests each work task sends."] = ROWS_PER_PART


class LLMTableTaskGroup(TaskGroup):
    """`plan`, then a mapped `work` task for each part of `rows_per_part` requests, then `merge`.

    Takes the arguments of LLMTableOperator. Airflow's own, such as `retries` and `pool`, go to all three tasks.

    :param group_id: The name of the group, and the prefix of its tasks' ids.
    :param max_workers: The most work tasks that run at one time.
    """

    def __init__(
        self,
        group_id: str,
        *,
        destination: Path | SQLTable,
        output_format: str = OutputArguments.output_format,
        rows_per_part: int | str = ROWS_PER_PART,
        max_workers: int | None = None,
        **kwargs: Any,
    ) -> None:
        place = {"dag": kwargs.get("dag"), "parent_group": kwargs.pop("task_group", None)}
        super().__init__(group_id=group_id, **{name: value for name, value in place.items() if value})
        table: dict[str, Any] = {"mode": _GroupArguments.mode} | {
            name: kwargs.pop(name) for name in declared(_PlanOperator).keys() & kwargs
        }
        outlets, trigger_rule = kwargs.pop("outlets", None), kwargs.pop("trigger_rule", "all_success")
        shared = {"task_group": self, **kwargs}
        output: dict[str, Any] = {"destination": destination, "output_format": output_format}
        plan = _PlanOperator(
            task_id="plan", rows_per_part=rows_per_part, trigger_rule=trigger_rule, **output, **table, **shared
        )
        job = XComArg(plan, key="job")
        work = _Work.partial(task_id="work", job=job, max_active_tis_per_dagrun=max_workers, **shared)
        # When every answer is reused there is nothing to map over, and Airflow skips `work`.
        merge = _MergeOperator(
            task_id="merge", job=job, trigger_rule="none_failed_min_one_success", outlets=outlets, **output, **shared
        )
        work.expand(parts=plan.output) >> merge
        self._merge_id = merge.task_id

    @property
    def output(self) -> XComArg:
        """The receipt."""
        return self.children[self._merge_id].output  # type: ignore[attr-defined]


LLMTableTaskGroup.__doc__ = documented(LLMTableTaskGroup.__doc__, declared(_GroupArguments), in_airflow=True)
LLMTableTaskGroup.__init__.__signature__ = signature_with(  # type: ignore[attr-defined]
    LLMTableTaskGroup.__init__, declared(_GroupArguments), keep_kwargs=True
)


class _PlanOperator(TableTask, _GroupArguments, constructor=True):
    custom_operator_name = "LLMTablePlan"

    def execute(self, context: Any) -> list[list[str]]:
        from airflow_provider_llm._airflow import separate_tasks

        return separate_tasks.plan(self, context)


class _Work(Stoppable, BaseOperator):
    custom_operator_name = "LLMTableWork"
    template_fields: Sequence[str] = ("job",)
    ui_color = TableTask.ui_color
    output_type = None

    def __init__(self, *, job: Any, parts: list[str], **kwargs: Any) -> None:
        super().__init__(**kwargs)
        self.job = job
        self.parts = parts

    def execute(self, context: Any) -> None:
        from airflow_provider_llm._airflow import separate_tasks

        separate_tasks.work(self, context, self.parts)


class _MergeOperator(Stoppable, Traceable, OutputArguments, BaseOperator, constructor=True):
    job: Annotated[Templated[Any], "The handle that the plan task made."]

    custom_operator_name = "LLMTableMerge"
    operator_extra_links = (OutputLink(),)
    ui_color = TableTask.ui_color
    output_type = None

    def execute(self, context: Any) -> dict[str, Any]:
        from airflow_provider_llm._airflow import separate_tasks

        return separate_tasks.merge(self, context)
