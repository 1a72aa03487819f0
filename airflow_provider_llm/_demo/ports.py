"""Where to find the demo's stand-ins."""

from airflow_provider_llm._demo.sandbox import OFFSETS, VARIABLES_FILE

__all__ = ["OFFSETS", "VARIABLES_FILE"]
