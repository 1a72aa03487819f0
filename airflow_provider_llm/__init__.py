"""Run language models over whole tables in Apache Airflow.

The names in `__all__`, `airflow_provider_llm.gpu` and `airflow_provider_llm.testing` are public.
Modules and names that start with an underscore are not.
"""

from __future__ import annotations

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_provider_llm._calls.evaluate import Evaluation as Evaluation
    from airflow_provider_llm._calls.evaluate import evaluate as evaluate
    from airflow_provider_llm._calls.maintenance import forget as forget
    from airflow_provider_llm._calls.maintenance import purge as purge
    from airflow_provider_llm._calls.maintenance import spend as spend
    from airflow_provider_llm._calls.run_table import TableResult as TableResult
    from airflow_provider_llm._calls.run_table import run_table as run_table
    from airflow_provider_llm._core.contract.errors import LLMError as LLMError
    from airflow_provider_llm._core.contract.jobs import BatchStatus as BatchStatus
    from airflow_provider_llm._core.contract.jobs import Job as Job
    from airflow_provider_llm._core.contract.results import Result as Result
    from airflow_provider_llm._core.contract.sql import Query as Query
    from airflow_provider_llm._core.contract.sql import SQLTable as SQLTable
    from airflow_provider_llm._core.direct.single import Response as Response
    from airflow_provider_llm.hooks.batch import LLMBatchHook as LLMBatchHook
    from airflow_provider_llm.hooks.endpoint import LLMEndpointHook as LLMEndpointHook
    from airflow_provider_llm.hooks.oci import OCIDataScienceHook as OCIDataScienceHook
    from airflow_provider_llm.hooks.results import parse_results as parse_results
    from airflow_provider_llm.operators.batch import LLMBatchCancelOperator as LLMBatchCancelOperator
    from airflow_provider_llm.operators.batch import LLMBatchCreateOperator as LLMBatchCreateOperator
    from airflow_provider_llm.operators.batch import LLMBatchResultsOperator as LLMBatchResultsOperator
    from airflow_provider_llm.operators.evaluate import LLMEvaluateOperator as LLMEvaluateOperator
    from airflow_provider_llm.operators.gpu import GPUShapeSelectOperator as GPUShapeSelectOperator
    from airflow_provider_llm.operators.oci import OCIDeploymentDeleteOperator as OCIDeploymentDeleteOperator
    from airflow_provider_llm.operators.oci import OCIModelDeployOperator as OCIModelDeployOperator
    from airflow_provider_llm.operators.table import LLMTableOperator as LLMTableOperator
    from airflow_provider_llm.operators.task_group import LLMTableTaskGroup as LLMTableTaskGroup
    from airflow_provider_llm.sensors.batch import LLMBatchSensor as LLMBatchSensor
    from airflow_provider_llm.sensors.oci import OCIDeploymentSensor as OCIDeploymentSensor

__version__ = "0.3.0"

_HOMES = {
    "run_table": "_calls.run_table",
    "TableResult": "_calls.run_table",
    "evaluate": "_calls.evaluate",
    "Evaluation": "_calls.evaluate",
    "LLMEvaluateOperator": "operators.evaluate",
    "Query": "_core.contract.sql",
    "SQLTable": "_core.contract.sql",
    "forget": "_calls.maintenance",
    "purge": "_calls.maintenance",
    "spend": "_calls.maintenance",
    "BatchStatus": "_core.contract.jobs",
    "Job": "_core.contract.jobs",
    "LLMError": "_core.contract.errors",
    "Result": "_core.contract.results",
    "LLMBatchHook": "hooks.batch",
    "parse_results": "hooks.results",
    "LLMBatchCancelOperator": "operators.batch",
    "LLMBatchCreateOperator": "operators.batch",
    "LLMBatchResultsOperator": "operators.batch",
    "LLMTableOperator": "operators.table",
    "LLMTableTaskGroup": "operators.task_group",
    "LLMEndpointHook": "hooks.endpoint",
    "Response": "_core.direct.single",
    "LLMBatchSensor": "sensors.batch",
    "GPUShapeSelectOperator": "operators.gpu",
    "OCIModelDeployOperator": "operators.oci",
    "OCIDeploymentDeleteOperator": "operators.oci",
    "OCIDeploymentSensor": "sensors.oci",
    "OCIDataScienceHook": "hooks.oci",
}
__all__ = sorted(_HOMES)


def _public(name: str, package: str) -> Any:
    home = f"{__name__}.{_HOMES.get(name)}"
    if name not in _HOMES or not home.startswith(package):
        raise AttributeError(f"module {package!r} has no attribute {name!r}")
    return getattr(import_module(home), name)


def __getattr__(name: str) -> Any:
    return _public(name, __name__)
