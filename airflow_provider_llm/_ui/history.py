"""Cost, rows, reuse and the shares of answers by DAG run, from the receipts or else from the records. No I/O."""

from __future__ import annotations

from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from itertools import accumulate
from typing import NamedTuple

from pydantic import BaseModel, NonNegativeFloat, NonNegativeInt, ValidationError

from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._core.status.overview import Rows, rows_in
from airflow_provider_llm._ui.database import Task
from airflow_provider_llm._ui.records import Group, Readings, Records, group_by_run, key_of
from airflow_provider_llm._ui.rendering import count, percent

_ENDED = ("success", "failed", "skipped")

_MOST_CHARTS, _COLOURS = 12, 8

_Shares = dict[str, float]


class _Receipt(BaseModel):
    rows: NonNegativeInt
    reused: NonNegativeInt
    counts: dict[str, NonNegativeInt]
    run_cost_usd: NonNegativeFloat | None
    estimate: None = None  # an estimate bought nothing, so it is no receipt


class _TaskFigures(NamedTuple):
    rows: Rows | None  # not known until a job with groups has come to its last level
    usd: float | None
    uncollected: bool = False


@dataclass(frozen=True)
class RunTotals:
    """None is unknown."""

    run_id: str
    date: datetime
    state: str
    has_figures: bool = False
    unread: bool = False  # some task has neither a receipt nor records
    uncollected: bool = False  # some job's cost is not known yet
    cost_usd: float | None = None
    rows: int | None = None
    failed: int | None = None
    open: int | None = None
    share_reused: float | None = None


@dataclass(frozen=True)
class RunBar:
    run: RunTotals
    text: str
    height: float | None  # in percent of the scale


@dataclass(frozen=True)
class Chart:
    title: str
    kind: str
    top: str
    bars: list[RunBar]


def totals_by_run(newest_first: Sequence[Group], readings: Readings) -> list[RunTotals]:
    """Oldest first."""
    runs: dict[str, list[Group]] = {}
    for group in newest_first:
        runs.setdefault(group[0].run_id, []).append(group)
    return [totals(groups, readings) for groups in reversed(runs.values())]


def lacking_receipts(groups: Sequence[Group]) -> list[Group]:
    """Those whose figures have to be read from work_dir."""
    return [group for group in groups if not (_from_receipt(group) and all(t.state in _ENDED for t in group))]


def charts(runs: list[RunTotals]) -> list[Chart]:
    def chart(title: str, kind: str, show: Callable[[float | None], str], top: float | None = None) -> Chart:
        values = [getattr(run, kind) for run in runs]
        top = top or max((value for value in values if value is not None), default=None)
        heights = [None if value is None else 100 * value / (top or 1) for value in values]
        return Chart(title, kind, show(top), list(map(RunBar, runs, map(show, values), heights)))

    return [
        chart("Cost", "cost_usd", dollars),
        chart("Rows", "rows", count),
        chart("Share reused", "share_reused", percent, top=1),
    ]


def totals(groups: Sequence[Group], readings: Readings) -> RunTotals:
    """Of one DAG run."""
    first = groups[0][0]
    found = [_share(group, readings) for group in groups if group[0].own_handle or group[0].note]
    shares = [share for share in found if share]
    if not shares:
        return RunTotals(first.run_id, first.run_date, first.run_state)
    paid = RunTotals(
        first.run_id,
        first.run_date,
        first.run_state,
        unread=len(shares) < len(found),
        uncollected=any(share.uncollected for share in shares),
        cost_usd=total([share.usd for share in shares]),
        has_figures=True,
    )
    if len(each := [share.rows for share in shares if share.rows]) < len(shares):
        return paid
    rows = sum(one.total for one in each)
    return replace(
        paid,
        rows=rows,
        failed=sum(one.failed for one in each),
        open=sum(one.distinct - one.done for one in each),
        share_reused=sum(one.reused for one in each) / rows if rows else 0,
    )


def _share(group: Group, readings: Readings) -> _TaskFigures | None:
    """A receipt outlasts a purge, but a try that fails leaves none."""
    key = key_of(group[0])
    if isinstance(found := readings.get(key), Records):
        run = found.run
        rows = None if run.unit == "part" else run.rows
        return _TaskFigures(rows, run.figures["run_cost_usd"], any(job.ended_at is None for job in run.jobs))
    if share := _from_receipt(group):
        return share
    never_began = found is None and all(task.note for task in group)
    return _TaskFigures(Rows(0), 0.0) if never_began else None


def _from_receipt(group: Group) -> _TaskFigures | None:
    for task in group:
        with suppress(ValidationError):
            receipt = _Receipt.model_validate(task.receipt)
            return _TaskFigures(rows_in(receipt.model_dump()), receipt.run_cost_usd)
    return None


class _StoredCounts(BaseModel):
    value_counts: dict[str, dict[str, NonNegativeInt]]


@dataclass(frozen=True)
class Slice:
    value: str
    colour: int | None  # None for the values that are drawn as one
    share: float
    top: float  # with those below it


@dataclass(frozen=True)
class Stack:
    run_id: str
    date: datetime
    rows: int
    slices: list[Slice]


@dataclass(frozen=True)
class Drift:
    task_id: str
    field: str
    stacks: list[Stack]  # oldest first
    change: tuple[str, float, float] | None  # the value that moved most in the latest run, from and to


def drifts(newest_first: list[Task]) -> list[Drift]:
    """The instances of a mapped task are added up."""
    counts: dict[tuple[str, str], dict[tuple[str, datetime], Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for group in group_by_run(task for task in newest_first if task.own_handle):
        for task in group:
            with suppress(ValidationError):
                for field, rows in _StoredCounts.model_validate(task.receipt).value_counts.items():
                    if any(rows.values()) and task.handle:
                        counts[task.handle.task.task_id, field][task.run_id, task.run_date].update(rows)
                break
    return [_drift(*key, dict(reversed(counts[key].items()))) for key in sorted(list(counts)[:_MOST_CHARTS])]


def _drift(task_id: str, field: str, runs: dict[tuple[str, datetime], Counter[str]]) -> Drift:
    shares = [{value: rows / counts.total() for value, rows in counts.items() if rows} for counts in runs.values()]
    # By the largest share in any run, so that a value which spikes once gets a colour.
    values = sorted({v for run in shares for v in run}, key=lambda v: (-max(run.get(v, 0) for run in shares), v))
    shown, rest = sorted(values[:_COLOURS]), values[_COLOURS:]

    def slices(run: _Shares) -> list[Slice]:
        parts: list[tuple[str, int | None, float]] = [(v, colour, run.get(v, 0)) for colour, v in enumerate(shown)]
        if rest:
            parts.append((f"{len(rest):,} more", None, sum(run.get(value, 0) for value in rest)))
        return [Slice(*part, top) for part, top in zip(parts, accumulate(part[2] for part in parts), strict=True)]

    stacks = [Stack(*key, counts.total(), slices(run)) for (key, counts), run in zip(runs.items(), shares, strict=True)]
    return Drift(task_id, field, stacks, _largest_change(values, *shares[-2:]) if len(shares) > 1 else None)


def _largest_change(values: list[str], before: _Shares, after: _Shares) -> tuple[str, float, float] | None:
    moves = [(value, before.get(value, 0), after.get(value, 0)) for value in values]
    largest = max(moves, key=lambda move: (round(abs(move[2] - move[1]), 9), move[2] > move[1]))
    return largest if abs(largest[2] - largest[1]) >= 0.01 else None
