"""Shared budgets as they stand now. A budget's record can lag the ledgers of the runs that hold some of it."""

from __future__ import annotations

import time
from contextlib import suppress
from typing import NamedTuple

from airflow_provider_llm._core.budget.shared import BUDGETS, Balance, BudgetFolder, Hold, cost_of
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Period
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import PartStatus, State
from airflow_provider_llm._core.maintenance.inventory import is_attended, our_files
from airflow_provider_llm._core.run.decisions import idle_until
from airflow_provider_llm._core.status.account import Uncollected
from airflow_provider_llm._core.status.overview import uncollected
from airflow_provider_llm._core.storage.locations import Location, in_parallel
from airflow_provider_llm._core.storage.names import TaskRun, folder_name


class BudgetStatus(NamedTuple):
    name: str
    per: Period | None
    period: str | None  # the present day or month
    usd: float
    spent_usd: float
    reserved_usd: float
    left_usd: float


def all_budgets(work_dir: Location, damaged: list[str]) -> list[BudgetStatus]:
    top, found = work_dir / BUDGETS, []
    for folder in sorted({file.relative_to(top).partition("/")[0] for file in our_files(top)}):
        try:
            found.append(_read(work_dir, top / folder))
        except RecordError as error:
            damaged.append(str(error))
    return list(filter(None, found))


def budget_named(work_dir: Location, name: str) -> BudgetStatus | None:
    """None if no run has reserved any of it. Raises RecordError if its record is damaged."""
    return _read(work_dir, work_dir / BUDGETS / folder_name(name))


def _read(work_dir: Location, folder: Location) -> BudgetStatus | None:
    def records(task: TaskRun) -> tuple[State, Uncollected] | None:
        with suppress(RecordError):  # what it holds stays reserved, and the reader of the runs names it
            state = Ledger(task.folder(work_dir), time.time).state
            return state, uncollected(work_dir, state, [])
        return None

    if not (balance := BudgetFolder(folder).read()).number:
        return None
    tasks, now = list(dict.fromkeys(hold.task for hold in balance.holds)), time.time()
    for task, run in zip(tasks, in_parallel(records, tasks), strict=True):
        if run:
            balance = up_to_date(balance, task, *run, now)
    period = balance.period_at(now)
    spent, reserved = balance.spent.get(period, 0.0), round(sum(h.usd_in(period) for h in balance.holds), 10)
    left = max(0.0, round(balance.usd - spent - reserved, 10))
    return BudgetStatus(balance.name, balance.per, period or None, balance.usd, spent, float(reserved), left)


def up_to_date(balance: Balance, task: TaskRun, state: State, saved: Uncollected, now: float) -> Balance:
    """With what one run has paid so far as spent, and only what it may still pay as held. To show, never to store."""
    balance = balance.settled(state)
    for hold in [hold for hold in balance.holds if hold.task == task]:
        paid, bound, expected = _shares(hold, state, saved, now)
        balance = balance.without(hold, paid)
        rest = hold.model_copy(update={"bound_usd": max(0.0, bound), "expected_usd": max(0.0, expected)})
        balance = balance.but(holds=(*balance.holds, rest))
    return balance


def _shares(hold: Hold, state: State, saved: Uncollected, now: float) -> tuple[float, float, float]:
    """What is paid, and the bound and the expected cost of the rest."""
    if not (owner := state.pass_named(hold.pass_id)):
        return hold.bound_usd, 0.0, 0.0  # as the next run that needs the money will count it
    turn = next((turn for turn in owner.turns if hold.is_used_by(turn)), None)
    sent = [p.part for p in turn.parts if p.stage in (PartStatus.INTENDED, PartStatus.RUNNING)] if turn else []
    so_far = sum(saved[part.id][1].cost_usd or 0.0 for part in sent if part.id in saved)
    paid = so_far + (cost_of(turn, hold) if turn else 0.0)
    if owner is state.current and is_attended(state, now) and (hold.round or now < idle_until(state)):
        return paid, hold.bound_usd - paid, hold.expected_usd - paid
    return paid, sum(part.max_cost_usd or 0.0 for part in sent) - so_far, 0.0
