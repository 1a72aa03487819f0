"""Which variants really differ, which pass the gate, and which is best."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from airflow_provider_llm._core.judging.statistics import RISK, largest_lead, mcnemar, shared_tail, wilson

MARGIN = 0.03


@dataclass(frozen=True)
class Comparison:
    """Of one variant with the leader, on the same rows."""

    only_leader_right: int
    only_this_right: int
    p_value: float
    adjusted_p_value: float
    differs: bool
    behind_at_most: float
    within_margin: bool


@dataclass(frozen=True)
class Choice:
    leader: str
    best: str | None
    comparisons: dict[str, Comparison]  # of all but the leader
    floors: dict[str, float]  # the lower ends of the intervals, as the gate sees them


def choose(
    right: Mapping[str, Sequence[bool]],
    costs: Mapping[str, float | None],
    min_accuracy: float | None = None,
    leader: str | None = None,
) -> Choice:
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
    return Choice(leader, next((name for name in good if totals[name]), None), comparisons, floors)


def _compare(leader: Sequence[bool], other: Sequence[bool], variants: int) -> Comparison:
    wins = sum(a and not b for a, b in zip(leader, other, strict=True))
    losses = sum(b and not a for a, b in zip(leader, other, strict=True))
    p_value = mcnemar(wins, losses)
    # The sample itself picked the leader, so any pair could have been this one.
    adjusted = min(1.0, p_value * math.comb(variants, 2))
    behind = largest_lead(wins, losses, len(leader), shared_tail(variants - 1))
    return Comparison(wins, losses, p_value, adjusted, adjusted < RISK, behind, behind <= MARGIN)
