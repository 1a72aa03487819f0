"""Intervals and tests for shares of rows, and by them which variants really differ and which is best."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import NormalDist

RISK = 0.05

MARGIN = 0.03


def wilson(right: int, rows: int, tail: float = RISK / 2) -> tuple[float, float]:
    """Wilson's score interval. `tail` is the chance that the truth lies beyond one given end."""
    if not rows:
        return 0.0, 1.0
    z = NormalDist().inv_cdf(1 - tail)
    middle, reach = right + z * z / 2, z * math.sqrt(right * (rows - right) / rows + z * z / 4)
    low, high = (middle - reach) / (rows + z * z), (middle + reach) / (rows + z * z)
    return low if right else 0.0, high if right < rows else 1.0


def mcnemar(wins: int, losses: int) -> float:
    """The exact two-sided p-value, from the rows that only one of two variants got right."""
    rows = wins + losses
    whole = math.lgamma(rows + 1) - rows * math.log(2)
    terms = (whole - math.lgamma(k + 1) - math.lgamma(rows - k + 1) for k in range(min(wins, losses) + 1))
    return min(1.0, 2 * math.fsum(map(math.exp, terms)))


def largest_lead(wins: int, losses: int, rows: int, tail: float) -> float:
    """The upper end of Tango's score interval for the difference of two paired shares."""
    if not rows:
        return 1.0
    z = NormalDist().inv_cdf(1 - tail)
    low, high = (wins - losses) / rows, 1.0
    for _ in range(50):
        lead = (low + high) / 2
        b = (2 * rows - wins + losses) * lead - wins - losses
        likeliest_losses = (math.sqrt(max(0.0, b * b + 8 * rows * losses * lead * (1 - lead))) - b) / (4 * rows)
        spread = math.sqrt(max(0.0, rows * (2 * likeliest_losses + lead * (1 - lead))))
        low, high = (lead, high) if rows * lead - (wins - losses) < z * spread else (low, lead)
    return high


def shared_tail(chances: int) -> float:
    """So that several chances to pass by luck add up to no more than RISK. Never laxer than a 95% interval."""
    return RISK / max(2, chances)


@dataclass(frozen=True)
class PairedTest:
    """Of one variant with the leader, on the same rows."""

    only_leader_right: int
    only_this_right: int
    p_value: float
    adjusted_p_value: float
    differs: bool
    behind_at_most: float
    within_margin: bool


@dataclass(frozen=True)
class Ranking:
    leader: str
    good: list[str]  # those that are shown to be good enough, cheapest first and unknown prices last
    comparisons: dict[str, PairedTest]  # of all but the leader
    floors: dict[str, float]  # the lower ends of the intervals, as the gate sees them

    @property
    def best(self) -> str | None:
        return next(iter(self.good), None)


def choose(
    right: Mapping[str, Sequence[bool]],
    costs: Mapping[str, float | None],
    min_accuracy: float | None = None,
    leader: str | None = None,
) -> Ranking:
    """`right` says for each variant which rows it got right. The leader is the most accurate, unless it is given."""
    totals = {name: sum(rows) for name, rows in right.items()}
    by_cost = sorted(right, key=lambda name: (math.inf if (cost := costs[name]) is None else cost, -totals[name]))
    leader = max(by_cost, key=totals.__getitem__) if leader is None else leader
    comparisons = {name: _compare(right[leader], right[name], len(right)) for name in right if name != leader}
    floors = {name: wilson(totals[name], len(right[name]), shared_tail(len(right)))[0] for name in right}
    if min_accuracy is None:
        good = [name for name in by_cost if name == leader or comparisons[name].within_margin]
    else:
        good = [name for name in by_cost if floors[name] > min_accuracy]
    return Ranking(leader, [name for name in good if totals[name]], comparisons, floors)


def _compare(leader: Sequence[bool], other: Sequence[bool], variants: int) -> PairedTest:
    wins = sum(a and not b for a, b in zip(leader, other, strict=True))
    losses = sum(b and not a for a, b in zip(leader, other, strict=True))
    p_value = mcnemar(wins, losses)
    # The sample itself picked the leader, so any pair could have been this one.
    adjusted = min(1.0, p_value * math.comb(variants, 2))
    behind = largest_lead(wins, losses, len(leader), shared_tail(variants - 1))
    return PairedTest(wins, losses, p_value, adjusted, adjusted < RISK, behind, behind <= MARGIN)
