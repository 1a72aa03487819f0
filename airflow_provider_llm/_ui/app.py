"""The routes, and who may call them."""

from __future__ import annotations

from pathlib import Path
from typing import Annotated, Any

from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity
from airflow.api_fastapi.core_api.security import get_user, requires_access_dag
from airflow.models.dag import DagModel
from fastapi import Depends, FastAPI, Query
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, PlainTextResponse, Response
from starlette.exceptions import HTTPException

from airflow_provider_llm._core.evaluation.report import STYLES
from airflow_provider_llm._ui import database, errors, overview, pages
from airflow_provider_llm._ui.gpus import gpu_cards
from airflow_provider_llm._ui.rendering import HEADERS
from airflow_provider_llm._ui.running import run_exists

_ASSETS = {file.name: file for file in (*Path(__file__).with_name("assets").iterdir(), STYLES)}
_MEDIA_TYPES = {".css": "text/css", ".js": "text/javascript"}
_DAG_ACCESS = [Depends(requires_access_dag("GET", DagAccessEntity.XCOM))]

Page = Annotated[int, Query(ge=1)]
Name = Annotated[str, Query(pattern=r"^[^\x00]*$")]  # Postgres raises on NUL

# Airflow leaves a plugin's routes open. Generated docs and mounted folders would bypass this dependency.
app = FastAPI(dependencies=[Depends(get_user)], openapi_url=None)
app.include_router(overview.router)
app.exception_handler(HTTPException)(errors.refused)
app.exception_handler(RequestValidationError)(errors.malformed)


@app.get("/assets/{name}")
def asset(name: str) -> Response:
    if name not in _ASSETS:
        raise HTTPException(404)
    return Response(_ASSETS[name].read_bytes(), 200, HEADERS, _MEDIA_TYPES[_ASSETS[name].suffix])


def _origin(dag_id: str, overview: Name | None = None) -> dict[str, Any]:
    """The overview opens pages in its own frame, where Airflow names no DAG. `overview` is the query to go back to."""
    return {} if overview is None else {"dag": dag_id, "overview": overview}


Origin = Annotated[dict[str, Any], Depends(_origin)]


def _place(
    dag_id: str,
    origin: Origin,
    run_id: Name,
    task_id: Name | None = None,
    map_index: str = "",
    from_history: bool = False,
) -> dict[str, Any]:
    """What an address names, as the links between pages carry it on."""
    if "\0" in dag_id or not run_exists(dag_id, run_id):
        raise errors.Absent("run")
    # For a task that is not mapped, Airflow leaves its placeholder in the address.
    index = int(map_index) if map_index.isdecimal() and len(map_index) < 10 else None
    named = {"run_id": run_id, "task_id": task_id, "map_index": index, "from_history": from_history or None}
    return {name: value for name, value in named.items() if value is not None} | origin


Place = Annotated[dict[str, Any], Depends(_place)]


@app.get("/dags/{dag_id}/task", dependencies=_DAG_ACCESS)
@app.get("/dags/{dag_id}/run", dependencies=_DAG_ACCESS)
def cards(dag_id: str, place: Place, page: Page = 1) -> HTMLResponse:
    tasks, evaluations = database.tasks_of_run(dag_id, place["run_id"])
    gpus = gpu_cards(dag_id, place["run_id"], place.get("task_id"), place.get("map_index"))
    return HTMLResponse(pages.cards_page(tasks, place, evaluations, gpus, page), headers=HEADERS)


@app.get("/dags/{dag_id}/failures", dependencies=_DAG_ACCESS)
def failures(dag_id: str, place: Place, card: Name = "", reason: Page = 1, page: Page = 1) -> HTMLResponse:
    tasks, evaluations = database.tasks_of_run(dag_id, place["run_id"])
    html = pages.failures_page(tasks, place, evaluations, label=card, reason=reason, page=page)
    return HTMLResponse(html, headers=HEADERS)


@app.get("/dags/{dag_id}/changed", dependencies=_DAG_ACCESS)
def changed(dag_id: str, run_id: Name | None = None) -> PlainTextResponse:
    """What a page on which nothing is under way asks in place of a refresh, since it costs one small query."""
    if "\0" in dag_id:
        raise errors.Absent("DAG")
    return PlainTextResponse(str(database.last_change(dag_id, run_id)), headers=HEADERS)


@app.get("/dags/{dag_id}/history", dependencies=_DAG_ACCESS)
def history(dag_id: str, origin: Origin) -> HTMLResponse:
    if "\0" in dag_id or DagModel.get_dagmodel(dag_id) is None:
        raise errors.Absent("DAG")
    return HTMLResponse(pages.history_page(*database.tasks_of_latest_runs(dag_id), origin), headers=HEADERS)
