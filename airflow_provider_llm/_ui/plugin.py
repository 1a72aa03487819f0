"""Registers the tab. Every Airflow process imports this, so the pages load only when one is asked for."""

from __future__ import annotations

import asyncio
from importlib import import_module
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

from airflow.configuration import conf
from airflow.plugins_manager import AirflowPlugin

if TYPE_CHECKING:
    from starlette.types import ASGIApp, Receive, Scope, Send

_MOUNT = "/llm"
_PAGES = {
    "dag": "history",
    "dag_run": "run?run_id={RUN_ID}",
    "task_instance": "task?run_id={RUN_ID}&task_id={TASK_ID}&map_index={MAP_INDEX}",
}


class LazyApp:
    _app: ASGIApp | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._app is None:
            self._app = (await asyncio.to_thread(import_module, "airflow_provider_llm._ui.app")).app
        await self._app(scope, receive, send)


def _tabs() -> list[Any]:
    root = urlsplit(conf.get("api", "base_url", fallback="")).path.rstrip("/") + _MOUNT
    overview = {"name": "LLM", "destination": "nav", "url_route": "llm", "href": f"{root}/all/dags/overview"}
    return [overview] + [
        {"name": "LLM", "destination": place, "url_route": f"llm_{place}", "href": f"{root}/dags/{{DAG_ID}}/{page}"}
        for place, page in _PAGES.items()
    ]


class LLMPlugin(AirflowPlugin):
    name = "llm"
    fastapi_apps = [{"name": "LLM", "app": LazyApp(), "url_prefix": _MOUNT}]
    external_views = _tabs()
