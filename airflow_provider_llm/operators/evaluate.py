"""An evaluation as a task."""

from __future__ import annotations

from typing import Any

from airflow_provider_llm._airflow.arguments import Deferrable, TableTask
from airflow_provider_llm._airflow.links import OutputLink
from airflow_provider_llm._core.contract.arguments import EvaluationArguments
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.evaluation import NEEDS_EXPECTED, check_evaluation, naming


class LLMEvaluateOperator(TableTask, Deferrable, EvaluationArguments, constructor=True):
    """Has each variant answer one sample, and says how right and how dear it is. Returns the summary.

    `output["best"]` is the winner's name, and `output["model"]` is its model. Its `rows_per_request`, `fallback`,
    `conn_id`, `options` and `max_tokens` are handed on in the same way.
    """

    operator_extra_links = (OutputLink(),)

    def execute(self, context: Any) -> dict[str, Any]:
        from airflow_provider_llm._airflow import evaluation

        return evaluation.execute(self, context)

    def execute_complete(self, context: Any, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_provider_llm._airflow import evaluation

        return evaluation.execute(self, context, event)

    def _check(self, arguments: dict[str, Any]) -> None:
        check_evaluation(arguments)
        super()._check(arguments)
        for name, overrides in arguments.get("variants", {}).items():
            with naming(name):
                super()._check({key: value for key, value in (overrides or {}).items() if value is not None})
        if "min_accuracy" in arguments and self.expected is None:
            raise InputError(NEEDS_EXPECTED)
