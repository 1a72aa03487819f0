"""The names that `_ui` imports from here are in `reporting`."""

from airflow_provider_llm._airflow.reporting import DEPLOYMENT_XCOM, SHAPE_XCOM, DeploymentNote, ShapeNote

__all__ = ["DEPLOYMENT_XCOM", "SHAPE_XCOM", "DeploymentNote", "ShapeNote"]
