"""Credentials outside a task. Airflow is imported only for a connection that is named."""

from __future__ import annotations

import os
import re
from pathlib import Path

from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.storage.locations import Location


def call_access(conn_id: str | None) -> Access:
    if conn_id is None:
        return _UnlessNamed()
    from airflow_provider_llm._airflow.access import AirflowAccess

    access = AirflowAccess(conn_id)
    access.connection(conn_id)
    return access


def default_work_dir() -> str:
    """A call inside a task is tried again wherever the task is."""
    if "AIRFLOW_CTX_TASK_ID" in os.environ and not os.environ.get("AIRFLOW_LLM_HOME"):
        from airflow_provider_llm._airflow.access import require_one_machine

        require_one_machine(None, "this call's work_dir")
    return str(home_folder() / "work")


class _UnlessNamed(EnvironmentAccess):
    def database(self, conn_id: str) -> Database:
        return call_access(conn_id).database(conn_id)

    def location(self, uri: object) -> Location:
        if not re.match(r"\w+://[^/]*@", str(uri)):
            return super().location(uri)
        from airflow_provider_llm._airflow.access import AirflowAccess

        return AirflowAccess().location(str(uri))


def home_folder() -> Path:
    return Path(os.environ.get("AIRFLOW_LLM_HOME") or "~/.airflow-llm").expanduser()
