"""The whole job in one task."""

from __future__ import annotations

from typing import Any

from airflow_provider_llm._airflow.arguments import Deferrable, TableTask
from airflow_provider_llm._airflow.links import ConsoleLink, OutputLink
from airflow_provider_llm._core.contract.arguments import WholeJobArguments


class LLMTableOperator(TableTask, Deferrable, WholeJobArguments, constructor=True):
    """Asks a model about every row of a table, and writes the table back with the answers. Returns a small receipt."""

    operator_extra_links = (ConsoleLink(), OutputLink())

    def execute(self, context: Any) -> dict[str, Any]:
        from airflow_provider_llm._airflow import runtime

        return runtime.execute(self, context)

    def execute_complete(self, context: Any, event: dict[str, Any]) -> dict[str, Any]:
        from airflow_provider_llm._airflow import runtime

        return runtime.resume(self, context, event)
