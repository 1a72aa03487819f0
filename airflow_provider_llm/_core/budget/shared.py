"""A budget that runs share: what it has spent in each period, and what each run holds of it.

A turn adds its hold before the ledger opens it. Whoever commits the turn swaps the hold for what the ledger says that
it cost, in one change, so no dollar is counted twice or dropped. A turn that pauses for money settles in the same way,
and goes on under a new hold. So whoever waits holds only an expected cost, which an older run may use.
"""

from __future__ import annotations

from datetime import UTC, datetime
from typing import Self

from airflow_provider_llm._core.budget.limits import Limit
from airflow_provider_llm._core.contract.errors import InputError, RecordError
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.settings import Budget, Period, Strict
from airflow_provider_llm._core.ledger.state import PartState, Pass, State, Turn
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, folder_name
from airflow_provider_llm._core.storage.sequence import Snapshot, Snapshots

BUDGETS = "budgets"  # in work_dir
_PERIODS = {None: "", "day": "%Y-%m-%d", "month": "%Y-%m"}


class Hold(Strict):
    id: str
    task: TaskRun
    pass_id: str
    turn: int
    at: float
    since: float  # the run's first try. An older run may use what a younger one only expects to need
    period: str
    round: int = 0  # the last that `bound_usd` covers. None does between two waves, or in a pause
    bound_usd: float = 0.0
    expected_usd: float = 0.0  # of all that the run has left

    @property
    def holder(self) -> tuple[str, int]:
        return self.pass_id, self.turn

    def usd_in(self, period: str) -> float:
        return max(self.bound_usd * (self.period == period), self.expected_usd)

    def is_used_by(self, turn: Turn) -> bool:
        return any(opened.hold == self.id for opened in turn.rounds)

    def is_paused(self, owner: Pass) -> bool:
        """Whether a pause has come after all the rounds that it covers."""
        return any(opened.is_pause and 0 < self.round <= opened.number for opened in owner.rounds)


class Balance(Snapshot):
    name: str
    per: Period | None
    usd: float  # as the last run that reserved had it
    spent: dict[str, float]  # by period
    holds: tuple[Hold, ...]
    checksum: str = ""

    def sealed(self) -> Self:
        return self.but(checksum=digest(self.model_dump(exclude={"checksum", "change_id", "format_version"})))

    def period_at(self, now: float) -> str:
        return datetime.fromtimestamp(now, UTC).strftime(_PERIODS[self.per])

    def limit(self, budget: Budget, state: State, now: float) -> Limit:
        """For the next round of the run whose state this is."""
        if budget.per != self.per:
            ours, theirs = (f"for each {per}" if per else "in all" for per in (budget.per, self.per))
            raise InputError(
                f"The budget {budget.name!r} is a cap {theirs} in this work_dir, and this task has it {ours}. "
                "Give the same `per` everywhere, or another name."
            )
        current, since, period = state.current, state.passes[0].started_at, self.period_at(now)
        turn = current.open_turn
        others = [h for h in self.holds if h.pass_id != current.id or h.turn < len(current.turns) + (not turn)]
        own, paid = self.in_use(turn)
        period = own.period if own else period
        has_begun = bool(state.collected() or current.planned.settings.follows)
        reserved = sum(
            hold.bound_usd * (hold.period == period)
            if has_begun and (since, current.id) < (hold.since, hold.pass_id)
            else hold.usd_in(period)
            for hold in others
        )
        return Limit(budget.usd, self.spent.get(period, 0.0) + paid, reserved, self.name, period)

    def in_use(self, turn: Turn | None) -> tuple[Hold | None, float]:
        """The hold that an open turn has not settled yet, and what has been paid under it."""
        own = next((hold for hold in self.holds if turn and hold.is_used_by(turn)), None)
        return own, cost_of(turn, own) if turn and own else 0.0

    def holding(self, hold: Hold) -> Self:
        """In place of the turn's hold so far, unless that is for a later round."""
        own = next((other for other in self.holds if other.id == hold.id), None)
        if own and (own.round, own.bound_usd) >= (hold.round, hold.bound_usd):
            return self
        if own:
            hold = own.model_copy(update={"round": hold.round, "bound_usd": hold.bound_usd})
        kept = (other for other in self.holds if other is not own and (other.round or other.holder != hold.holder))
        return self.but(holds=(*kept, hold))

    def without(self, hold: Hold, usd: float = 0.0) -> Self:
        """`usd` is spent in its place. Nothing changes if it is gone already."""
        if hold not in self.holds:
            return self
        spent = {hold.period: round(self.spent.get(hold.period, 0.0) + usd, 10)} if usd else {}
        return self.but(spent=self.spent | spent, holds=tuple(other for other in self.holds if other != hold))

    def settled(self, state: State) -> Self:
        """With the cost of the run's turns that are over or paused. What is left keeps its expected cost reserved."""
        balance = self
        for hold in self.holds:
            owner = state.pass_named(hold.pass_id)
            if not (owner and (state.is_over(owner, hold.turn) or hold.is_paused(owner))):
                continue
            turn = owner.turns[hold.turn - 1] if hold.turn <= len(owner.turns) else None
            balance = balance.without(hold, cost_of(turn, hold) if turn else 0.0)
            goes_on = owner is state.current and owner.active and owner.attended and not owner.left_service
            if not (turn and goes_on and turn is owner.turns[-1] and (hold.is_used_by(turn) or not hold.round)):
                continue
            retry = turn.rounds[-1].wave if turn.rounds[-1].is_pause else None
            if rest := rest_of(turn) + (retry.expected_usd if retry else 0.0):
                number = hold.turn + turn.ended
                idle = {"id": f"{owner.id}.{number}", "turn": number, "round": 0, "bound_usd": 0.0}
                balance = balance.holding(hold.model_copy(update=idle | {"expected_usd": rest}))
        return balance


def cost_of(turn: Turn, hold: Hold) -> float:
    return sum(_cost_of_part(part) for part in turn.parts if turn.hold_of(part.opened) == hold.id)


def _cost_of_part(part: PartState) -> float:
    if part.collected:
        return (part.collected.budget_usd or 0.0) + part.doubtful_usd
    is_lost = part.job_id and part.replaced and not part.handed_on  # a job that nobody collected
    return max(part.doubtful_usd, (part.part.max_cost_usd or 0.0) if is_lost else 0.0)


def rest_of(turn: Turn) -> float:
    """The expected cost of the requests that it leaves to later waves."""
    if not (wave := turn.rounds[0].wave):
        return 0.0
    sent = sum(part.outcomes for part in turn.parts if part.part.round == 1)
    each = sum(map(_cost_of_part, turn.parts)) / sent if sent else wave.expected_usd / wave.requests
    return round((wave.requests - sent) * each, 10)


class BudgetFolder(Snapshots[Balance]):
    def __init__(self, folder: Location, empty: Balance | None = None) -> None:
        super().__init__(folder, Balance, empty or Balance(name="", per=None, usd=0.0, spent={}, holds=()))

    @classmethod
    def of(cls, budget: Budget, work_dir: Location) -> Self:
        empty = Balance(name=budget.name, per=budget.per, usd=budget.usd, spent={}, holds=())
        return cls(work_dir / BUDGETS / folder_name(budget.name), empty)

    def damaged(self, file: Location) -> RecordError:
        return RecordError(
            f"{file} is damaged. It says what a budget has spent, so nothing more is bought. Restore it, or give the "
            "budget a new name and the dollars that you know to be left."
        )
