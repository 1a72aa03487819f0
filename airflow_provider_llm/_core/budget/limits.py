"""What the limits on a run allow it to send now, and why they refuse it. No I/O."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

from airflow_provider_llm._core.budget.expected import Expected
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.ledger.events import Part, Planned
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.planning.packs import for_packs

PROBE_REQUESTS, _PROBE_SHARE = 100, 0.05  # that may find out how long the answers are
_MOST_WAVES = 1_000  # that are counted


class Spend(NamedTuple):
    """What counts against max_cost_usd and max_requests."""

    usd: float = 0.0
    requests: int = 0
    open_usd: float = 0.0  # the most that open parts can add

    def plus(self, *others: Spend) -> Spend:
        return Spend(*map(sum, zip(self, *others, strict=True)))

    def written_off(self) -> Spend:
        """For runs whose open parts nobody will collect."""
        return Spend(self.usd + self.open_usd, self.requests)


def spend_of(states: Sequence[State]) -> Spend:
    return Spend().plus(
        *(
            Spend(
                state.budget_usd,
                state.sent + _new([part.part for part in state.current.open_parts]),
                sum(part.part.max_cost_usd or 0.0 for part in state.open_parts),
            )
            for state in states
            if state.passes
        )
    )


class Limit(NamedTuple):
    """max_cost_usd, or the shared budget that has a `name`."""

    usd: float
    spent: float
    reserved: float  # by other runs, which may yet give it back
    name: str | None = None
    period: str = ""

    @property
    def left(self) -> float:
        return self.usd - self.spent

    @property
    def free(self) -> float:
        return self.left - self.reserved


class Need(NamedTuple):
    """Of the requests that a round would send."""

    parts: Sequence[Part]
    expected: Expected
    least_usd: float  # the bound of the smallest wave
    has_begun: bool = True
    later_usd: float = 0.0  # that the stages after this run are expected to cost
    later_guessed_usd: float = 0.0

    @property
    def requests(self) -> int:
        return sum(part.requests for part in self.parts)

    @property
    def bound_usd(self) -> float:
        return sum(part.max_cost_usd or 0.0 for part in self.parts)

    @property
    def expected_usd(self) -> float:
        return min(self.expected.usd or 0.0, self.bound_usd)

    @property
    def enough_usd(self) -> float:
        """To finish, since the last wave needs room for its bound."""
        return min(self.bound_usd, self.expected_usd + self.least_usd) + self.later_usd

    @property
    def guessed_usd(self) -> float:
        return self.expected.guessed_usd + self.later_guessed_usd


class Allowance(NamedTuple):
    """A round may be bound by `usd`. With none, it waits until `awaited_usd` is free."""

    usd: float = 0.0
    awaited_usd: float = 0.0
    is_probe: bool = False


def allowance(planned: Planned, need: Need, limits: Sequence[Limit]) -> Allowance:
    """Raises InputError if waiting would not help."""
    tightest, free = min(limits, key=lambda limit: limit.left), min(limit.free for limit in limits)
    expected = need.expected_usd + need.later_usd
    if within(wanted := max(expected, need.least_usd), tightest.left):
        if not need.has_begun:  # or it would take the room that the others' last waves need, and none would finish
            wanted = min(need.enough_usd, tightest.left)
        return Allowance(free) if within(wanted, free) else Allowance(awaited_usd=wanted)
    probe = min(tightest.left, *(_PROBE_SHARE * limit.usd for limit in limits))
    is_doubtful = need.guessed_usd and within(expected - need.guessed_usd, tightest.left)
    if is_doubtful and not need.has_begun and not within(probe, 0.0):
        return Allowance(probe, is_probe=True) if within(probe, free) else Allowance(awaited_usd=probe)
    raise too_dear(planned, need, tightest)


def too_dear(planned: Planned, need: Need, limit: Limit) -> InputError:
    enough = limit.spent + need.enough_usd
    cost = f"{counted(need.requests, 'request')} would cost about {dollars(need.expected_usd)}"
    cost += ", by a guess at the answers' length," * bool(need.guessed_usd)
    cost += f" and could cost {dollars(need.bound_usd)}"
    cost += f", the levels that follow about {dollars(need.later_usd)} more" * bool(need.later_usd)
    tokens = fitting_max_tokens(planned, need, limit.left - need.later_usd)
    other_way = f" It would fit with max_tokens={tokens}." if tokens else ""
    if planned.plan.max_output_tokens:
        other_way = other_way or " Or lower the token limit in the request bodies."
    if limit.name is None:
        cap = f"{limit.usd:.10f}".rstrip("0").rstrip(".")
        return InputError(
            f"{cost}, and this run has spent {dollars(limit.spent)}: more than max_cost_usd={cap}. "
            f"Finishing would take a max_cost_usd of about {dollars(enough, up=True)}.{other_way}"
        )
    return InputError(
        f"{cost}, and the budget {limit.name!r} has spent {dollars(limit.spent)} of its {dollars(limit.usd)}"
        f"{limit.period and f' for {limit.period}'}. Finishing would take about "
        f"{dollars(enough - limit.usd, up=True)} more. "
        f"Raise its usd and clear the task, or repeat the call, and no answer is bought again.{other_way}"
    )


def fitting_max_tokens(planned: Planned, need: Need, usd: float) -> int:
    """The largest with which the whole bound is within `usd`. Zero if there is none."""
    plan, generation = planned.plan, planned.settings.generation

    def output_usd(max_tokens: int) -> float:
        asked = generation.model_copy(update={"max_tokens": max_tokens})
        return sum(
            part.calls
            * (plan.output_tokens(for_packs(asked, part.pack).max_tokens) or 0)
            * price.rate(plan.bounds.longest_input).output
            / 1e6
            for part in need.parts
            if (price := planned.tariff.price(live=part.live))
        )

    others = need.bound_usd - output_usd(generation.max_tokens)

    def is_over(max_tokens: int) -> bool:
        return not within(others + output_usd(max_tokens), usd)

    return bisect_left(range(1, planned.settings.generation.max_tokens), True, key=is_over)


def waves(need: Need, usd: float) -> int:
    """How many times the run would wait for jobs. On-demand calls are counted one by one, with no wait."""
    count, rest = 0, 1.0
    if all(part.live for part in need.parts) or within(need.bound_usd, usd):
        return 1
    while rest > 1e-9 and count < _MOST_WAVES:
        share = min(rest, usd / need.bound_usd)
        count, rest, usd = count + 1, rest - share, usd - share * need.expected_usd
    return count


def waves_in_words(planned: Planned, need: Need, usd: float) -> str:
    room = f"{counted(need.requests, 'request')} could cost {dollars(need.bound_usd)}, and {dollars(usd)} is free."
    if (count := waves(need, usd)) == 1:
        return f"{room} They should cost about {dollars(need.expected_usd)}, so each call is counted as it ends."
    tokens = fitting_max_tokens(planned, need, usd)
    return (
        f"{room} They should cost about {dollars(need.expected_usd)}, so they go in about {count:,} waves."
        + f" With max_tokens={tokens} they would go in one." * bool(tokens)
    )


def _new(parts: Sequence[Part]) -> int:
    return sum(part.requests for part in parts if part.round == 1)


def too_many(state: State, parts: Sequence[Part], elsewhere: Spend, changed: Sequence[str] = ()) -> str | None:
    """Why `parts` would break max_requests. `changed` names the settings that differ from last time."""
    planned, sent = state.current.planned, state.sent + elsewhere.requests
    most, new = planned.settings.policy.max_requests, _new(parts)
    if most is None or not new or sent + new <= most:
        return None
    changed = changed or [name for opened in state.current.rounds[:1] for name in opened.changed]
    already = f", after the {sent:,} that it has sent" if sent else ""
    if not planned.settings.policy.reuse:
        why = " With reuse=False, no other run's answers are used."
    else:
        why = f" Changed since the last run: {', '.join(changed)}." if changed else ""
    return (
        f"This run would send {counted(new, 'request')}{already}: more than max_requests={most}.{why} "
        f"If that is intended, raise max_requests to {sent + new}."
    )


def within(amount: float, cap: float) -> bool:
    return round(amount - cap, 10) <= 0
