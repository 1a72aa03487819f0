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
from airflow_provider_llm._core.contract.results import failed_rows
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._core.status.overview import Rows, rows_in
from airflow_provider_llm._ui.database import Task
from airflow_provider_llm._ui.records import Group, Readings, Records, group_by_run, key_of
from airflow_provider_llm._ui.rendering import cost, count, percent

_ENDED = ("success", "failed", "skipped")

_MOST_CHARTS, _COLOURS = 12, 8

_Shares = dict[str, float]


class _Step(BaseModel):
    run_cost_usd: NonNegativeFloat | None


class _Receipt(BaseModel):
    rows: NonNegativeInt
    reused: NonNegativeInt
    counts: dict[str, NonNegativeInt]
    run_cost_usd: NonNegativeFloat | None
    cost_usd: NonNegativeFloat | None = None
    steps: list[_Step] = []
    estimate: None = None  # an estimate bought nothing, so it is no receipt


class _TaskFigures(NamedTuple):
    rows: Rows | None  # not known until a job with groups has come to its last level
    saved_rows: int | None  # like the dollars, over all tries
    usd: float | None
    known_usd: float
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
    known_usd: float = 0.0  # the part of the cost that has a price
    rows: int | None = None
    failed: int | None = None
    open: int | None = None
    share_reused: float | None = None


@dataclass(frozen=True)
class RunBar:
    run: RunTotals
    text: str
    height: float | None  # in percent of the scale
    partial: bool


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
    """Those whose figures have to be read from work_dir. A receipt's rows are those of one try."""

    def is_told(group: Group) -> bool:
        return bool(_from_receipt(group)) and all(task.state in _ENDED and task.try_number <= 1 for task in group)

    return [group for group in groups if not is_told(group)]


def charts(runs: list[RunTotals]) -> list[Chart]:
    def chart(title: str, kind: str, show: Callable[[float | None], str], top: float | None = None) -> Chart:
        values, texts, partial = zip(*(_plotted(run, kind, show) for run in runs), strict=True) if runs else ((),) * 3
        top = top or max((value for value in values if value is not None), default=None)
        heights = [None if value is None else 100 * value / (top or 1) for value in values]
        return Chart(title, kind, show(top), list(map(RunBar, runs, texts, heights, partial)))

    return [
        chart("Cost", "cost_usd", dollars),
        chart("Rows", "rows", count),
        chart("Share reused", "share_reused", percent, top=1),
    ]


def _plotted(run: RunTotals, kind: str, show: Callable[[float | None], str]) -> tuple[float | None, str, bool]:
    """A bar's value, its words, and whether it falls short of a whole run's."""
    value = getattr(run, kind)
    if kind == "cost_usd":
        is_least = value is None and bool(run.known_usd)
        words = cost(value, run.known_usd) + " so far" * run.uncollected
        return run.known_usd if is_least else value, words, run.unread or run.uncollected or is_least
    lacking = (run.failed or 0) + (run.open or 0)
    words = show(value) + f", of which {lacking:,} have no answer" * (kind == "rows" and bool(lacking))
    return value, words, run.unread or bool(run.open) or 2 * lacking > (run.rows or 0)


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
        known_usd=sum(share.known_usd for share in shares),
        has_figures=True,
    )
    if len(each := [share.rows for share in shares if share.rows]) < len(shares):
        return paid
    rows, saved = sum(one.total for one in each), total([share.saved_rows for share in shares])
    return replace(
        paid,
        rows=rows,
        failed=sum(one.failed for one in each),
        open=sum(one.distinct - one.done for one in each),
        share_reused=saved and saved / rows,
    )


def _share(group: Group, readings: Readings) -> _TaskFigures | None:
    """A receipt outlasts a purge, but a try that fails leaves none."""
    key = key_of(group[0])
    if isinstance(found := readings.get(key), Records):
        run = found.run
        rows = None if run.unit == "part" else run.rows
        uncollected = any(job.ended_at is None for job in run.jobs)
        return _TaskFigures(rows, run.saved_rows, run.figures["run_cost_usd"], run.known_usd, uncollected)
    if share := _from_receipt(group):
        return share
    never_began = found is None and all(task.note and (task.handle or task.try_number <= 1) for task in group)
    return _TaskFigures(Rows(0), 0, 0.0, 0.0) if never_began else None


def _from_receipt(group: Group) -> _TaskFigures | None:
    for task in group:
        with suppress(ValidationError):
            receipt = _Receipt.model_validate(task.receipt)
            usd, is_one_try = receipt.run_cost_usd, all(each.try_number <= 1 for each in group)
            saved_rows = receipt.reused if is_one_try or (usd is not None and usd == receipt.cost_usd) else None
            known_usd = usd or sum(step.run_cost_usd or 0.0 for step in receipt.steps)
            return _TaskFigures(rows_in(receipt.model_dump()), saved_rows, usd, known_usd)
    return None


class _StoredCounts(BaseModel):
    value_counts: dict[str, dict[str, NonNegativeInt]]
    counts: dict[str, NonNegativeInt] = {}

    @property
    def mostly_failed(self) -> bool:
        failed, asked = failed_rows({"ok": 0, "skipped": 0} | self.counts)
        return 2 * failed > asked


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
    left_out: int  # runs


def drifts(newest_first: list[Task]) -> list[Drift]:
    """The instances of a mapped task are added up. The few good rows of a failed run say nothing of the rest."""
    left_out: dict[str, set[str]] = defaultdict(set)
    counts: dict[tuple[str, str], dict[tuple[str, datetime], Counter[str]]] = defaultdict(lambda: defaultdict(Counter))
    for group in group_by_run(task for task in newest_first if task.own_handle):
        for task in group:
            with suppress(ValidationError):
                stored, owner = (
                    _StoredCounts.model_validate(task.receipt),
                    task.handle.task.task_id if task.handle else "",
                )
                if task.state in ("failed", "up_for_retry") or stored.mostly_failed:
                    left_out[owner].add(task.run_id)
                for field, rows in stored.value_counts.items():
                    if any(rows.values()):
                        counts[owner, field][task.run_id, task.run_date].update(rows)
                break
    charted = {
        (owner, field): whole
        for (owner, field), runs in counts.items()
        if (whole := {run: rows for run, rows in reversed(runs.items()) if run[0] not in left_out[owner]})
    }
    return [_drift(*key, charted[key], len(left_out[key[0]])) for key in sorted(list(charted)[:_MOST_CHARTS])]


def _drift(task_id: str, field: str, runs: dict[tuple[str, datetime], Counter[str]], left_out: int) -> Drift:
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
    return Drift(task_id, field, stacks, _largest_change(values, *shares[-2:]) if len(shares) > 1 else None, left_out)


def _largest_change(values: list[str], before: _Shares, after: _Shares) -> tuple[str, float, float] | None:
    moves = [(value, before.get(value, 0), after.get(value, 0)) for value in values]
    largest = max(moves, key=lambda move: (round(abs(move[2] - move[1]), 9), move[2] > move[1]))
    return largest if abs(largest[2] - largest[1]) >= 0.01 else None
