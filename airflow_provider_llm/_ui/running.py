"""What is running now: our tasks as Airflow knows them, and our deployments as OCI lists them."""

from __future__ import annotations

import logging
import re
import threading
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from datetime import datetime
from functools import lru_cache, partial
from typing import Any, NamedTuple

from airflow.models.connection import Connection
from airflow.models.dag import DagModel
from airflow.models.dagrun import DagRun
from airflow.models.serialized_dag import SerializedDagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from cachetools import TTLCache, cached
from sqlalchemy import select

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.reporting import EVALUATION_XCOM, RUN_XCOM
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.maintenance.spend import Line
from airflow_provider_llm._oci.client import DataScience, Json
from airflow_provider_llm._oci.notes import Sighting
from airflow_provider_llm._oci.tags import maker_of
from airflow_provider_llm._ui import gpus
from airflow_provider_llm._ui.database import same_task
from airflow_provider_llm._ui.gpus import Deployment, GPUTask
from airflow_provider_llm._ui.records import Read, Unread, read_all
from airflow_provider_llm.hooks.oci import OCIDataScienceHook

log = logging.getLogger(__name__)

NAMES_A_RUN = XComModel.key.in_((RUN_XCOM, EVALUATION_XCOM))
_AT_WORK = ("running", "deferred", "up_for_reschedule", "up_for_retry", "scheduled", "queued")
_PARAM = re.compile(r"\{\{\s*params\.(\w+)\s*\}\}")
ANY_CONNECTION = ""  # where each run can name another
_ONLY_A_DEPLOY_HAS = "capacity_reservation_ids"  # a subclass has another name, but the same template fields


@dataclass(frozen=True)
class RunningTask:
    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    state: str | None
    started: datetime | None

    def has(self, line: Line) -> bool:
        """A variant, a level and a fallback's step each have a run whose id begins with the task's."""
        own = (self.dag_id, self.task_id, self.map_index)
        return bool(
            (task := line.task)
            and (task.dag_id, task.task_id, task.map_index) == own
            and f"{task.run_id}/".startswith(f"{self.run_id}/")
        )


def running_tasks(dag_ids: Collection[str]) -> list[RunningTask]:
    ti = TaskInstance
    ours = select(XComModel.key).where(same_task(ti), NAMES_A_RUN).exists()
    query = (
        select(ti.dag_id, ti.run_id, ti.task_id, ti.map_index, ti.state, ti.start_date)
        .where(ti.state.in_(_AT_WORK), ti.dag_id.in_(dag_ids), ours)
        .order_by(ti.dag_id, ti.run_id, ti.task_id, ti.map_index)
    )
    with create_session() as session:
        return [RunningTask(*row) for row in session.execute(query)]


def run_exists(dag_id: str, run_id: str) -> bool:
    with create_session() as session:
        return session.scalar(select(DagRun.id).where(DagRun.dag_id == dag_id, DagRun.run_id == run_id)) is not None


class Scope(NamedTuple):
    """Where a DAG deploys. None stands for the connection's own."""

    conn_id: str
    compartment_id: str | None
    project_id: str | None


def declared_scopes() -> dict[str, set[Scope]]:
    """By DAG, from its definition, which outlasts the XComs of a run that is deleted."""
    dag = SerializedDagModel
    current = select(DagModel.dag_id).where(~DagModel.is_stale)
    query = select(dag.dag_id, dag.id, dag.dag_hash).where(dag.dag_id.in_(current)).order_by(dag.created_at)
    with create_session() as session:
        latest = {dag_id: version for dag_id, *version in session.execute(query)}
        stored = session.scalars(
            select(Connection.conn_id).where(Connection.conn_type == OCIDataScienceHook.conn_type)
        ).all()
    return {
        dag_id: {
            scope._replace(conn_id=conn_id)
            for scope in scopes
            for conn_id in (stored if scope.conn_id == ANY_CONNECTION else [scope.conn_id])
        }
        for dag_id, version in latest.items()
        if (scopes := _declared(*version))
    }


@lru_cache(maxsize=50_000)
def _declared(id_: Any, _hash: str) -> set[Scope]:
    with create_session() as session:
        found = session.get(SerializedDagModel, id_)
        return set(scopes_in(found.data)) if found and found.data else set()


def scopes_in(serialized: Mapping[str, Any]) -> Iterator[Scope]:
    """No template is run in the API server, but one that only names a param stands for the param's default."""
    defaults = {name: param.get("default") for name, param in dict(serialized["dag"].get("params", ())).items()}

    def plain(value: Any) -> str | None:
        if isinstance(value, str) and (param := _PARAM.fullmatch(value)):
            value = defaults.get(param[1])
        return value if isinstance(value, str) and value and "{" not in value else None

    for task in (each["__var"] for each in serialized["dag"]["tasks"]):
        if _ONLY_A_DEPLOY_HAS in task.get("template_fields", ()):
            given = {"conn_id": OCIDataScienceHook.default_conn_name} | task | task.get("partial_kwargs", {})
            place = plain(given.get("compartment_id")), plain(given.get("project_id"))
            if conn_id := plain(given["conn_id"]):
                yield Scope(conn_id, *place)
            if conn_id != given["conn_id"]:
                yield Scope(ANY_CONNECTION, *place)


class Billed(NamedTuple):
    deployments: list[Deployment]
    unasked: list[str]  # the DAGs whose deployments OCI has not listed


def billed_now(tasks: Sequence[GPUTask], declared: Mapping[str, set[Scope]]) -> Billed:
    """Of the DAGs that these name, and of no other. OCI has the last word, since it knows what was done elsewhere."""
    users = _users(tasks, declared)
    known = gpus.last_seen(tasks)
    # With the time of the last sighting in the key, a listing is never older than what a task has seen.
    since = max((each.seen_at for each in known.values()), default=0.0)
    reads = [Read("OCI", (scope, since), partial(_list, scope, since)) for scope in users]
    listed: dict[str, Deployment] = {}
    unasked = set[str]()
    for scope, listing in zip(users, read_all(reads, gpus.WAIT_SECONDS), strict=True):
        if isinstance(listing, Unread):
            unasked |= users[scope]
            continue
        for resource in listing:
            seen, maker = Sighting.of(resource), maker_of(resource)
            if seen.id in known:
                listed[seen.id] = replace(known[seen.id], state=seen.state)
            elif maker and maker.dag_id in users[scope]:
                task = GPUTask(maker.dag_id, maker.run_id, maker.task_id, maker.map_index, None, None)
                listed[seen.id] = Deployment.of(seen, task, scope.conn_id, since)
    unlisted = gpus.asked([each for each in known.values() if each.id not in listed and each.may_be_billed])
    return Billed([each for each in (*listed.values(), *unlisted) if each.may_be_billed], sorted(unasked))


def _users(tasks: Sequence[GPUTask], declared: Mapping[str, set[Scope]]) -> dict[Scope, set[str]]:
    used = [
        (task.dag_id, Scope(task.note.conn_id, seen.compartment_id, seen.project_id))
        for task in tasks
        if task.note
        for seen in task.note.deployments
        if seen.compartment_id or seen.state != "DELETED"
    ]
    users: dict[Scope, set[str]] = {}
    for dag_id, scope in (*used, *((dag_id, scope) for dag_id, scopes in declared.items() for scope in scopes)):
        users.setdefault(scope, set()).add(dag_id)
    return users


@cached(TTLCache(maxsize=1_024, ttl=15), lock=threading.Lock())
def _list(scope: Scope, since: float) -> list[Json] | Unread:
    try:
        api = DataScience(AirflowAccess().connection(scope.conn_id))
        # Another Airflow can have the same DAG ids. Its project tells it apart.
        project_id = scope.project_id or api.connection.extra.get("project_id")
        return api.list_deployments(scope.compartment_id, **({"project_id": project_id} if project_id else {}))
    except LLMError as error:
        log.warning(f"OCI cannot be asked for its deployments. {error}")
        return Unread("")
