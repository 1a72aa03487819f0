"""The steps of a table job as separate tasks. `LLMBatchSensor` goes between create and results."""

from __future__ import annotations

from typing import Annotated, Any

from airflow.sdk import BaseOperator

from airflow_provider_llm._airflow.arguments import JobFollower, JudgesAnswers, TableTask, Traceable
from airflow_provider_llm._airflow.links import ConsoleLink, OutputLink
from airflow_provider_llm._core.contract.arguments import OutputArguments, Path
from airflow_provider_llm._core.contract.declarations import Setting, Templated


class LLMBatchCreateOperator(TableTask, constructor=True):
    """Plans a table, or a prepared `input_file`, and creates its jobs.

    Returns the handle that the other tasks take as `job`. On a service with no batch API it does the work.
    """

    input_file: Annotated[
        Templated[Path | None], "In place of source and prompt, a JSONL file of requests in the service's own format."
    ] = None

    operator_extra_links = (ConsoleLink(),)

    def execute(self, context: Any) -> dict[str, Any]:
        from airflow_provider_llm._airflow import separate_tasks

        return separate_tasks.create(self, context)


class LLMBatchResultsOperator(Traceable, JudgesAnswers, OutputArguments, JobFollower, BaseOperator, constructor=True):
    """Returns the rows with their answers, writes them to `destination`, or both."""

    return_rows: Annotated[
        Setting[bool | None],
        "Return the rows in place of the receipt. By default they are returned when there is no destination.",
    ] = None
    max_xcom_bytes: Annotated[
        Setting[int], "The most bytes of rows to return. Above it the task fails, and no answer is lost."
    ] = 5_000_000
    max_failed_fraction: Annotated[
        Setting[float | None],
        "If a larger share of the rows failed, the task fails after writing. The default is the create task's.",
    ] = None

    operator_extra_links = (OutputLink(),)
    ui_color = TableTask.ui_color

    def execute(self, context: Any) -> list[dict[str, Any]] | dict[str, Any]:
        from airflow_provider_llm._airflow import separate_tasks

        return separate_tasks.results(self, context)


class LLMBatchCancelOperator(JobFollower, BaseOperator, constructor=True):
    """Cancels the jobs that are still running, and returns their ids. Finished answers are kept."""

    ui_color = TableTask.ui_color

    def execute(self, context: Any) -> list[str]:
        from airflow_provider_llm._airflow import separate_tasks

        return separate_tasks.cancel(self, context)
