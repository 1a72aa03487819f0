"""Credentials outside a task. Airflow is imported only for a connection that is named."""

from __future__ import annotations

import logging
import os
import re
import sys
import warnings
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import TYPE_CHECKING

from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._core.contract.backend import Access
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.storage.locations import Location

if TYPE_CHECKING:
    from airflow_provider_llm._airflow.access import AirflowAccess


def call_access(conn_id: str | None) -> Access:
    if conn_id is None:
        return _UnlessNamed()
    access = airflow_access(conn_id)
    access.connection(conn_id)
    return access


def airflow_access(conn_id: str | None = None) -> AirflowAccess:
    with nullcontext() if "airflow" in sys.modules else _own_logging():
        from airflow_provider_llm._airflow.access import AirflowAccess
    return AirflowAccess(conn_id)


@contextmanager
def _own_logging() -> Iterator[None]:
    """Airflow's first import replaces the logging setup of the process, which here is the caller's."""
    root, show_warning = logging.getLogger(), warnings.showwarning
    known = logging._handlerList  # type: ignore[attr-defined]
    handlers, level, hidden = root.handlers[:], root.level, known[:]
    known.clear()  # or `dictConfig` would close them, and a file that is open for writing would stay closed
    try:
        yield
    finally:
        known[:0], root.handlers, warnings.showwarning = hidden, handlers, show_warning
        root.setLevel(level)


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
        return airflow_access().location(str(uri))


def home_folder() -> Path:
    return Path(os.environ.get("AIRFLOW_LLM_HOME") or "~/.airflow-llm").expanduser()
