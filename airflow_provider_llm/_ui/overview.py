"""The page in Airflow's navigation: what every DAG that the user may read has spent, and what is running."""

from __future__ import annotations

import threading
import time
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field
from datetime import UTC, date, datetime, timedelta
from functools import lru_cache, partial
from typing import Annotated, Any, NamedTuple

from airflow.api_fastapi.app import get_auth_manager
from airflow.api_fastapi.auth.managers.models.resource_details import DagAccessEntity, DagDetails
from airflow.api_fastapi.core_api.security import get_user
from airflow.models.dag import DagModel
from airflow.models.taskinstance import TaskInstance
from airflow.models.xcom import XComModel
from airflow.utils.session import create_session
from cachetools import LRUCache
from fastapi import APIRouter, Depends, HTTPException, Query
from fastapi.responses import HTMLResponse
from sqlalchemy import and_, or_, select
from sqlalchemy.orm import aliased

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.reporting import DEPLOYMENT_XCOM, EVALUATION_XCOM, NOTE_XCOM, RECEIPT_XCOM, RUN_XCOM
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.maintenance.budgets import BudgetStatus, budget_named
from airflow_provider_llm._core.maintenance.inventory import RunFolder, run_folders
from airflow_provider_llm._core.maintenance.spend import Line, archived, latest, report, run_lines
from airflow_provider_llm._core.storage.locations import Location, in_parallel
from airflow_provider_llm._ui.database import same_task, xcom_value
from airflow_provider_llm._ui.gpus import latest_gpu_tasks
from airflow_provider_llm._ui.records import Read, Unread, read_all
from airflow_provider_llm._ui.rendering import HEADERS, render
from airflow_provider_llm._ui.running import (
    NAMES_A_RUN,
    RunningTask,
    billed_now,
    declared_scopes,
    run_exists,
    running_tasks,
)

PERIODS = {"7": "7 days", "30": "30 days", "90": "90 days", "all": "All time"}
_STACKED = ("cost_usd", "saved_usd", "prediction_saved_usd")  # from the bottom
_MOST_DAILY_BARS = 120

Row = dict[str, Any]

_FIRST_WAIT_SECONDS, _LATER_WAIT_SECONDS = 3.0, 1.0
_REST_FACTOR = 5  # reading takes at most a sixth of the time, however many pages are open
_OLD_SECONDS = 60
_PLACES = 8  # half of those that `read_all` has, so the tabs keep theirs
_NOT_YET = "Its records are still being read: there are many, or work_dir is slow."
_NO_RECORDS = "It has no records. They were deleted, or the API server cannot see work_dir."

_Period = Annotated[str, Query(pattern=r"^([1-9][0-9]{0,3}|all)$")]
_Filter = Annotated[str, Query(pattern=r"^[^\x00]*$", max_length=2_000)]

router = APIRouter()


@dataclass(frozen=True)
class Bar:
    name: str  # of the day or month
    row: Row | None  # None if nothing was recorded
    pieces: list[tuple[str, float, float]]  # each amount's name, top and height, in percent of the scale


@dataclass(frozen=True)
class AllDags:
    total: Row
    by_dag: list[Row]
    by_model: list[Row]
    unit: str
    top_usd: float
    bars: list[Bar]


def figures(lines: Sequence[Line], period: str, today: date) -> AllDags:
    first = min([today, *(line.day for line in lines)])
    since = first if period == "all" else today - timedelta(days=int(period) - 1)
    shown = [line for line in lines if line.day >= since]
    until = max([today, *(line.day for line in shown)])  # a worker's clock may be ahead
    by_dag, by_model = (report(shown, [name], None, None) for name in ("dag_id", "model"))
    days = [since + timedelta(days=n) for n in range((until - since).days + 1)]
    monthly = len(days) > _MOST_DAILY_BARS
    if monthly:
        days = sorted({day.replace(day=1) for day in days})
        shown = [line._replace(day=line.day.replace(day=1)) for line in shown]
    rows = {row["day"]: row for row in report(shown, ["day"], None, None)["rows"]}
    top = max((sum(row[name] or 0 for name in _STACKED) for row in rows.values()), default=0.0)
    bars = [_bar(f"{day:%Y-%m}" if monthly else str(day), rows.get(str(day)), top) for day in days]
    unit = "month" if monthly else "day"
    return AllDags(by_dag["total"], _dearest_first(by_dag["rows"]), _dearest_first(by_model["rows"]), unit, top, bars)


def _dearest_first(rows: list[Row]) -> list[Row]:
    return sorted(rows, key=lambda row: -(row["cost_usd"] or 0))


def _bar(name: str, row: Row | None, top_usd: float) -> Bar:
    pieces, level = [], 100.0
    for amount in _STACKED:
        if row and row[amount]:
            height = 100 * row[amount] / top_usd
            level -= height
            pieces.append((amount, round(level, 2), round(height, 2)))
    return Bar(name, row, pieces)


class SpendSource(NamedTuple):
    dag_id: str
    work_dir: str
    conn_id: str | None = None


class Gap(NamedTuple):
    """What the figures leave out of one DAG."""

    dag_id: str
    note: str
    slow: bool = False


class BudgetBar(NamedTuple):
    name: str
    dag_ids: list[str]  # of those that were asked about
    status: BudgetStatus | None  # None if its record is damaged


class DagSpend(NamedTuple):
    lines: list[Line]
    gaps: list[Gap]
    budgets: list[BudgetBar]


@dataclass(frozen=True)
class _RunReading:
    began: float = 0.0
    due: float = 0.0
    lines: list[Line] = field(default_factory=list)
    note: str | None = None
    runs: dict[int, list[Line]] = field(default_factory=dict)  # by a hash of the names of a run's files
    budgets: dict[tuple[str, str], BudgetStatus | None] = field(default_factory=dict)  # by name and work_dir


_NEVER = _RunReading()
_READINGS: LRUCache[SpendSource, _RunReading] = LRUCache(maxsize=10_000)
_LOCK = threading.Lock()


def read_spend(sources: Sequence[SpendSource], unused: Collection[SpendSource] = ()) -> DagSpend:
    """A reading that outlasts the wait goes on, and a later call has it. Until then the one before stands.

    No records are missed in the `unused` sources.
    """
    due = sorted((source for source in sources if _last(source).due <= time.time()), key=lambda each: _last(each).due)
    places = {name: f"overview {n % _PLACES}" for n, name in enumerate(sorted({each.work_dir for each in sources}))}
    wait = _FIRST_WAIT_SECONDS if any(_last(source) is _NEVER for source in due) else _LATER_WAIT_SECONDS
    outcomes = read_all([Read(places[source.work_dir], source, partial(_read, source)) for source in due], wait)
    unread = {source: outcome for source, outcome in zip(due, outcomes, strict=True) if isinstance(outcome, Unread)}
    missed = [source for source in sources if source not in unused or _last(source).note != _NO_RECORDS]
    gaps = {gap for source in missed if (gap := _gap(source.dag_id, _last(source), unread.get(source)))}
    return DagSpend(latest(_last(source).lines for source in sources), sorted(gaps), _budget_bars(sources))


def _budget_bars(sources: Sequence[SpendSource]) -> list[BudgetBar]:
    """A budget that DAGs share is shown once, as it was last read."""
    bars: dict[tuple[str, str], BudgetBar] = {}
    for source in sorted(sources, key=lambda each: _last(each).began):
        for key, status in _last(source).budgets.items():
            bars[key] = BudgetBar(key[0], sorted({source.dag_id, *(bars[key].dag_ids if key in bars else ())}), status)
    return [bars[key] for key in sorted(bars)]


def _gap(dag_id: str, last: _RunReading, unread: Unread | None) -> Gap | None:
    age = time.time() - last.began
    if unread and last is _NEVER:
        return Gap(dag_id, f"{_NOT_YET if unread.slow else unread.note} The figures leave them out.", unread.slow)
    if unread and (not unread.slow or age > _OLD_SECONDS):
        then = time.strftime("%Y-%m-%d %H:%M", time.gmtime(last.began))
        return Gap(dag_id, f"{_NOT_YET if unread.slow else unread.note} Its figures are of {then} UTC.", unread.slow)
    return Gap(dag_id, last.note) if last.note else None


def _last(source: SpendSource) -> _RunReading:
    with _LOCK:
        return _READINGS.get(source, _NEVER)


def _read(source: SpendSource) -> None:
    began, known = time.time(), _last(source).runs
    work_dir = AirflowAccess(source.conn_id).location(source.work_dir)
    work_dir.fs.invalidate_cache()  # s3fs would take an earlier listing as proof that nothing is new
    folders = {_fingerprint(run): run.folder for run in run_folders(work_dir, source.dag_id)}
    listed = time.time()
    runs = {key: known[key] for key in folders if key in known}
    new = [key for key in folders if key not in known]
    read = dict(zip(new, in_parallel(lambda key: run_lines(work_dir, folders[key]), new), strict=True))
    damaged = [problem for _, problems in read.values() for problem in problems]
    # The archive is read last, since a purge writes to it before it deletes a ledger. It holds every DAG's lines.
    found = [*runs.values(), *(lines for lines, _ in read.values()), archived(work_dir, damaged)]
    lines = [line for line in latest(found) if line.dag_id == source.dag_id]
    runs |= {key: lines for key, (lines, problems) in read.items() if not problems}
    note = None if folders or lines else _NO_RECORDS
    if damaged:
        note = "Some of its records are damaged, and the figures leave them out. `airflow-llm spend` names them."
    budgets = dict(_budgets(work_dir, {line.budget for line in lines if line.budget}))
    with _LOCK:
        _READINGS[source] = _RunReading(began, listed + _REST_FACTOR * (listed - began), lines, note, runs, budgets)


def _budgets(work_dir: Location, names: Collection[str]) -> Iterator[tuple[tuple[str, str], BudgetStatus | None]]:
    for name in names:
        try:
            if status := budget_named(work_dir, name):
                yield (name, work_dir.uri), status
        except RecordError:
            yield (name, work_dir.uri), None


def _fingerprint(run: RunFolder) -> int:
    """Records and answers are written once, and a plan's files have a random id in their names."""
    return hash(tuple(file.path for file in run.files))


def _dags_with_our_tasks() -> list[str]:
    query = select(XComModel.dag_id).where(XComModel.key.in_((RUN_XCOM, EVALUATION_XCOM, DEPLOYMENT_XCOM)))
    with create_session() as session:
        return sorted(session.scalars(query.distinct()))


def _work_dirs(dag_ids: Collection[str]) -> tuple[list[SpendSource], set[SpendSource]]:
    """All, and those of them where no task is known to have got as far as a record."""
    ti, other = TaskInstance, aliased(XComModel)
    has = select(other.key).where(same_task(other))
    has_receipt, has_note = (has.where(other.key == key).exists() for key in (RECEIPT_XCOM, NOTE_XCOM))
    began = or_(has_receipt, and_(ti.state.in_(("deferred", "success")), ~has_note))
    query = select(XComModel.dag_id, XComModel.value, began).join(ti, same_task(ti))
    query = query.where(NAMES_A_RUN, XComModel.dag_id.in_(dag_ids)).order_by(XComModel.timestamp)
    with create_session() as session:
        rows = session.execute(query).all()
    found = [(each, has_begun) for dag_id, stored, has_begun in rows for each in sources_in(dag_id, _decoded(stored))]
    # The newest run's connection is the likeliest to exist still.
    sources = {(source.dag_id, source.work_dir): source for source, _ in found}
    used = {(source.dag_id, source.work_dir) for source, has_begun in found if has_begun}
    return list(sources.values()), {source for key, source in sources.items() if key not in used}


def sources_in(dag_id: str, xcom: Any) -> Iterator[SpendSource]:
    """An XCom can be given any shape. One that names another DAG's run adds nothing to this DAG."""
    match xcom:
        case {"variants": dict(variants)}:
            handles = list(variants.values())
        case _:
            handles = [xcom]
    for handle in handles:
        match handle:
            case {"work_dir": str(work_dir), "task": {"dag_id": named}} if named == dag_id:
                conn_id = handle.get("conn_id")
                yield SpendSource(dag_id, work_dir, conn_id if isinstance(conn_id, str) else None)


def _decoded(stored: Any) -> Any:
    return _fetched(stored) if isinstance(stored, str) else stored


_fetched = lru_cache(maxsize=50_000)(xcom_value)  # a custom XCom backend reads a file for each


# As deep as the tabs' addresses, so that the same relative links hold.
@router.get("/all/dags/overview")
def overview_page(
    user: Annotated[Any, Depends(get_user)], days: _Period = "30", dag_id: _Filter = "", model: _Filter = ""
) -> HTMLResponse:
    if dag_id and not _may(user, dag_id):
        raise HTTPException(403)
    declared = declared_scopes()
    ours = sorted({*_dags_with_our_tasks(), *declared})
    dag_ids = [each for each in ours if dag_id in ("", each) and _may(user, each)]
    spend = read_spend(*_work_dirs(dag_ids))
    lines, running, budgets = spend.lines, running_tasks(dag_ids), spend.budgets
    if model:
        lines, running, budgets = of_model(model, spend, running)
        dag_ids = sorted({line.dag_id for line in lines})
    billed = billed_now(latest_gpu_tasks(dag_ids), {each: declared[each] for each in dag_ids if each in declared})
    html = render(
        "overview.html",
        figures=figures(lines, days, datetime.now(UTC).date()),
        gaps=spend.gaps,
        budgets=budgets,
        running=running,
        deployments=[(each, run_exists(each.task.dag_id, each.task.run_id)) for each in billed.deployments],
        unasked=billed.unasked,
        matches_nothing=bool((dag_id or model) and not dag_ids and not spend.gaps),
        periods=PERIODS,
        query={name: value for name, value in {"days": days, "dag_id": dag_id, "model": model}.items() if value},
        busy=bool(running or billed.deployments or any(gap.slow for gap in spend.gaps)),
    )
    return HTMLResponse(html, headers=HEADERS)


def of_model(
    model: str, spend: DagSpend, running: Sequence[RunningTask]
) -> tuple[list[Line], list[RunningTask], list[BudgetBar]]:
    lines = [line for line in spend.lines if line.model == model]
    budgets = {line.budget for line in lines}
    tasks = [task for task in running if any(map(task.has, lines))]
    return lines, tasks, [bar for bar in spend.budgets if bar.name in budgets]


def _may(user: Any, dag_id: str) -> bool:
    """Read the DAG, and its XComs as the tabs require."""
    details = DagDetails(id=dag_id, team_name=DagModel.get_team_name(dag_id))
    return all(
        get_auth_manager().is_authorized_dag(method="GET", access_entity=entity, details=details, user=user)
        for entity in (None, DagAccessEntity.XCOM)
    )
