"""A card for each OCI task: the shape, why it was picked, its price, and whether the deployment still runs."""

from __future__ import annotations

import logging
import threading
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, TypeVar

from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from cachetools import TTLCache, cached
from pydantic import BaseModel, ValidationError
from sqlalchemy import select

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.reporting import DEPLOYMENT_XCOM, SHAPE_XCOM, ShapeNote
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._oci.client import DataScience, NotFound
from airflow_provider_llm._oci.lifecycle import state_of
from airflow_provider_llm._oci.notes import DeploymentNote, Sighting
from airflow_provider_llm._ui.database import xcom_value
from airflow_provider_llm._ui.records import Read, Unread, read_all
from airflow_provider_llm.gpu._report import COLUMNS, NUMBER_COLUMNS

Note = TypeVar("Note", bound=BaseModel)

_LATEST_NOTES = 500

log = logging.getLogger(__name__)

WAIT_SECONDS = 3.0
_NOT_SHOWN = "NOT_SHOWN"

# For each of OCI's states: its name on the page, the badge's class, and what it means for the bill.
_STATES = {
    "CREATING": ("starting", "running", "It is starting."),
    "UPDATING": ("updating", "running", "It is still running, and is being changed."),
    "ACTIVE": ("running", "running", "It is still running, and is billed."),
    "INACTIVE": ("deactivated", "ok", "It is not running, and is not billed."),
    "FAILED": ("failed", "bad", "It failed."),
    "NEEDS_ATTENTION": ("needs attention", "bad", "It needs attention, and may still be billed."),
    "DELETING": ("being deleted", "waiting", "It is being deleted."),
    "DELETED": ("deleted", "ok", "It is not running, and is not billed."),
}
_UNKNOWN = ("unknown", "", "Its state is not known. Look in OCI's console.")


@dataclass(frozen=True)
class GPUTask:
    """If both notes are None, its XCom was changed."""

    dag_id: str
    run_id: str
    task_id: str
    map_index: int
    comparison: ShapeNote | None
    note: DeploymentNote | None

    @classmethod
    def of(cls, dag_id: str, run_id: str, task_id: str, map_index: int, xcoms: dict[str, Any]) -> GPUTask:
        notes = _valid(ShapeNote, xcoms.get(SHAPE_XCOM)), _valid(DeploymentNote, xcoms.get(DEPLOYMENT_XCOM))
        return cls(dag_id, run_id, task_id, map_index, *notes)

    @property
    def label(self) -> str:
        return self.task_id if self.map_index < 0 else f"{self.task_id} [{self.map_index}]"

    @property
    def deploys(self) -> bool:
        return bool(self.note and self.note.why)

    @property
    def deployment_ids(self) -> list[str]:
        return [seen.id for seen in self.note.deployments] if self.note else []


def gpu_tasks_of_run(dag_id: str, run_id: str) -> list[GPUTask]:
    query = _notes(SHAPE_XCOM, DEPLOYMENT_XCOM).where(XComModel.dag_id == dag_id, XComModel.run_id == run_id)
    return _tasks(query.order_by(XComModel.timestamp))


def latest_gpu_tasks(dag_ids: Collection[str]) -> list[GPUTask]:
    query = _notes(DEPLOYMENT_XCOM).where(XComModel.dag_id.in_(dag_ids))
    return _tasks(query.order_by(XComModel.timestamp.desc()).limit(_LATEST_NOTES))


def _notes(*keys: str) -> Any:
    names = (XComModel.dag_id, XComModel.run_id, XComModel.task_id, XComModel.map_index)
    return select(*names, XComModel.key, XComModel.value).where(XComModel.key.in_(keys))


def _tasks(query: Any) -> list[GPUTask]:
    with create_session() as session:
        rows = session.execute(query).all()
    xcoms: dict[tuple[str, str, str, int], dict[str, Any]] = {}
    for dag_id, run_id, task_id, map_index, key, stored in rows:
        xcoms.setdefault((dag_id, run_id, task_id, map_index), {})[key] = xcom_value(stored)
    return [GPUTask.of(*names, found) for names, found in xcoms.items()]


def _valid(kind: type[Note], value: Any) -> Note | None:
    try:
        return kind.model_validate(value)
    except ValidationError:
        return None


@dataclass(frozen=True)
class Deployment:
    id: str
    task: GPUTask  # the first that saw it
    conn_id: str
    state: str
    seen_at: float
    shape: str | None
    hourly_usd: float | None
    instances: int | None
    doubt: str | None = None  # why `state` is only what a task last saw

    @classmethod
    def of(cls, seen: Sighting, task: GPUTask, conn_id: str, seen_at: float) -> Deployment:
        return cls(seen.id, task, conn_id, seen.state, seen_at, seen.shape, seen.hourly_usd, seen.instances)

    @property
    def words(self) -> tuple[str, str, str]:
        return _STATES.get(self.state, _UNKNOWN)

    @property
    def may_be_billed(self) -> bool:
        return self.state not in ("INACTIVE", "FAILED", "DELETED", _NOT_SHOWN)


def last_seen(tasks: Iterable[GPUTask]) -> dict[str, Deployment]:
    """By id. The latest sighting gives the state, and the first the shape and price."""
    found: dict[str, Deployment] = {}
    for task, note in sorted(((task, task.note) for task in tasks if task.note), key=lambda pair: pair[1].seen_at):
        for seen in note.deployments:
            first = found.get(seen.id)
            if first and first.shape:
                found[seen.id] = replace(first, conn_id=note.conn_id, state=seen.state, seen_at=note.seen_at)
            else:
                found[seen.id] = Deployment.of(seen, first.task if first else task, note.conn_id, note.seen_at)
    return found


def asked(deployments: Sequence[Deployment]) -> list[Deployment]:
    """As they are now, or else as they were last seen and with a doubt. One that was deleted stays so."""
    living = [each for each in deployments if each.state != "DELETED"]
    # With the time of the sighting in the key, an answer is never older than what a task has seen.
    keys = [(each.conn_id, each.id, each.seen_at) for each in living]
    answers = read_all([Read("OCI", key, partial(_ask, *key)) for key in keys], WAIT_SECONDS)
    now = {each.id: _with_answer(each, answer) for each, answer in zip(living, answers, strict=True)}
    return [now.get(each.id, each) for each in deployments]


def _with_answer(deployment: Deployment, answer: str | Unread) -> Deployment:
    if isinstance(answer, Unread):
        return replace(deployment, doubt="OCI did not answer in time." if answer.slow else answer.note)
    if answer == _NOT_SHOWN:
        doubt = "OCI does not show it: it was deleted, or the connection may not read it."
        return replace(deployment, state=_NOT_SHOWN, doubt=doubt)
    return replace(deployment, state=answer)


@cached(TTLCache(maxsize=1_024, ttl=15), lock=threading.Lock())
def _ask(conn_id: str, id_: str, seen_at: float) -> str | Unread:
    try:
        return state_of(DataScience(AirflowAccess().connection(conn_id)).get_deployment(id_))
    except NotFound:
        return _NOT_SHOWN
    except LLMError as error:
        # The message may quote the connection, which the reader of a DAG need not be allowed to see.
        log.warning(f"OCI cannot be asked about a deployment. {error}")
        return Unread("The API server cannot ask OCI about it, and its log says why.")


@dataclass(frozen=True)
class GPUCard:
    task: GPUTask
    deployments: list[Deployment] = field(default_factory=list)
    shape: str | None = None  # the one that `why` explains
    why: list[str] = field(default_factory=list)
    comparison: ShapeNote | None = None
    columns = tuple((name, name in NUMBER_COLUMNS) for name in COLUMNS)


def gpu_cards(dag_id: str, run_id: str, task_id: str | None = None, map_index: int | None = None) -> list[GPUCard]:
    """With no `task_id`, those of the whole run."""
    return cards_of(gpu_tasks_of_run(dag_id, run_id), task_id, map_index)


def cards_of(run: Sequence[GPUTask], task_id: str | None = None, map_index: int | None = None) -> list[GPUCard]:
    if task_id is None:
        # Each deployment is shown once, under the task that made it.
        made = {id_ for task in run if task.deploys for id_ in task.deployment_ids}
        others = [task for task in run if not task.deploys and not (task.note and set(task.deployment_ids) <= made)]
        shown = [task for task in run if task.deploys] or others
    else:
        shown = [task for task in run if task.task_id == task_id and map_index in (None, task.map_index)]
    ids = [_deployments_of(task, run) for task in shown]
    known = last_seen(run)
    now = {each.id: each for each in asked([known[id_] for id_ in {id_ for some in ids for id_ in some}])}
    return [_card(task, [now[id_] for id_ in some], run) for task, some in zip(shown, ids, strict=True)]


def _deployments_of(task: GPUTask, run: Sequence[GPUTask]) -> list[str]:
    """A selector makes none, so it shows those that were made from its choice."""
    if task.note:
        return task.deployment_ids
    return [id_ for other in run if other.deploys and _selector_of(other, run) is task for id_ in other.deployment_ids]


def _selector_of(deployer: GPUTask, run: Sequence[GPUTask]) -> GPUTask | None:
    if deployer.comparison:
        return deployer
    named = [task for task in run if deployer.note and task.task_id == deployer.note.selector]
    return next((task for task in named if task.map_index in (-1, deployer.map_index)), None)


def _card(task: GPUTask, deployments: list[Deployment], run: Sequence[GPUTask]) -> GPUCard:
    related = (other for other in run if other.deploys and set(other.deployment_ids) & {d.id for d in deployments})
    deployer = task if task.deploys else next(related, None)
    selector = task if task.comparison else deployer and _selector_of(deployer, run)
    comparison = selector.comparison if selector else None
    note = deployer.note if deployer else None
    first_choice = comparison.shape if comparison else None
    shape = next((each.shape for each in reversed(deployments) if each.shape), None)
    no_room = [f"There was no room on {name}: {reason}." for name, reason in (note.refused if note else {}).items()]
    if comparison and shape and first_choice and shape != first_choice:
        why = [f"It is the next shape that fits the model and had room. The first choice was {first_choice}."]
    elif comparison and no_room and not shape:
        why, first_choice = [], None
    else:
        why = [comparison.why] if comparison else [note.why] if note and note.why else []
    return GPUCard(task, deployments, shape or first_choice, why + no_room, comparison)
