"""Bounds what requests can cost, and says why a run may not send them. No I/O."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.prices import Price, total
from airflow_provider_llm._core.contract.settings import Settings
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.ledger.events import Part, Planned
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.planning.bounds import CACHE_WEIGHT, BodySize
from airflow_provider_llm._core.planning.plan import Plan

_LEAST_CACHED_TOKENS = 1024  # no service caches a shorter prompt unasked


class Spend(NamedTuple):
    """What counts against max_cost_usd and max_requests."""

    usd: float = 0.0
    requests: int = 0

    def plus(self, *others: Spend) -> Spend:
        return Spend(*map(sum, zip(self, *others, strict=True)))


def spend_of(states: Sequence[State]) -> Spend:
    """What these runs have spent and sent, with the most that their open parts can add."""
    usd, requests = 0.0, 0
    for state in (state for state in states if state.passes):
        usd += state.budget_usd + sum(part.part.max_cost_usd or 0.0 for part in state.open_parts)
        requests += state.sent + _new([part.part for part in state.current.open_parts])
    return Spend(usd, requests)


def bound_of(planned: Planned, index: pa.Table, *, live: bool) -> float | None:
    """The most that one call for each request of the index can cost. None when that is not known."""
    if not len(index):
        return 0.0
    price = planned.tariff.price(live=live)
    if price is None or _why_unbounded(planned, live):
        return None
    rate = price.rate(max(planned.plan.bounds.longest_input, pc.max(index["max_input_tokens"]).as_py()))
    input_tokens = _billed_input(planned, index["max_input_tokens"], live)
    return (input_tokens * rate.input + len(index) * (output_bound(planned) or 0) * rate.output) / 1e6


def _billed_input(planned: Planned, tokens: pa.ChunkedArray, live: bool) -> float:
    """In tokens at the price of input, if all that can be written to the prompt cache is written and never read."""
    target, whole = planned.settings.target, pc.sum(tokens).as_py()
    caching = planned.tariff.caching(target.service, live=live)
    dearest = max(1.0, caching.read, caching.write, caching.write_1h)
    # A plan weighs the marks in a row's own body, but those that a setting adds only as the first row has them.
    if target.options.get("cache_system") or BodySize.of(planned.settings.generation.request_params, 0).writes_cache:
        return whole * max(1.0, dearest / planned.plan.bounds.weight)
    cacheable = pc.sum(tokens.filter(pc.greater_equal(tokens, _LEAST_CACHED_TOKENS)), min_count=0).as_py()
    unasked = max(1.0, caching.read, caching.write if caching.writes_unasked else 1.0, dearest / CACHE_WEIGHT)
    return whole + cacheable * (unasked - 1)


def output_bound(planned: Planned) -> int | None:
    """The most output tokens of one request. A plan outlives a change of max_tokens, so that is read here."""
    return planned.plan.output_tokens(planned.settings.generation.max_tokens)


def budget_problem(
    state: State, planned: Planned, parts: Sequence[Part], elsewhere: Spend, changed: Sequence[str] = ()
) -> str | None:
    """Why `parts` would break max_requests or max_cost_usd, after what runs under the same limits took `elsewhere`.

    `changed` names the settings that differ from last time.
    """
    if not parts:
        return None
    sent, spent = state.sent + elsewhere.requests, state.budget_usd + elsewhere.usd
    return _too_many(state, planned, parts, sent, changed) or _too_dear(planned, parts, spent)


def _new(parts: Sequence[Part]) -> int:
    return sum(part.requests for part in parts if part.round == 1)


def _too_many(state: State, planned: Planned, parts: Sequence[Part], sent: int, changed: Sequence[str]) -> str | None:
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


def _too_dear(planned: Planned, parts: Sequence[Part], spent: float) -> str | None:
    cap = planned.settings.policy.max_cost_usd
    if cap is None:
        return None
    bound = total([part.max_cost_usd for part in parts])
    if bound is None:
        return why_no_cap(planned, parts)
    if within(spent + bound, cap):
        return None
    return (
        f"{counted(sum(part.requests for part in parts), 'request')} could cost {dollars(bound)}, and this run has "
        f"spent {dollars(spent)}: more than max_cost_usd={cap:g}. {_way_out(planned, parts, spent + bound, cap)}"
    )


def why_no_cap(planned: Planned, parts: Sequence[Part]) -> str | None:
    """None if the cost of each part has a bound."""
    reasons = (_why_unbounded(planned, part.live) for part in parts if part.max_cost_usd is None)
    return next((f"max_cost_usd cannot be kept, because {reason}" for reason in reasons), None)


def _why_unbounded(planned: Planned, live: bool) -> str | None:
    return why_unbounded(planned.plan, planned.settings, planned.tariff.price(live=live))


def why_unbounded(plan: Plan, settings: Settings, price: Price | None) -> str | None:
    bounds = plan.bounds
    prices = 'Pass prices={"input": ..., "output": ...} in dollars per million tokens.'
    if price is None:
        return f"the model has no known price. {prices}"
    if not any(rate.input or rate.output for rate in price.rates):
        return None
    if bounds.unbounded:
        return f"a request {bounds.unbounded}. Leave that out, or use max_requests in place of max_cost_usd."
    if bounds.surcharge and not settings.policy.prices:
        return f"a request {bounds.surcharge}. {prices}"
    if plan.max_output_tokens is None and any(rate.output for rate in price.rates):
        return "a request body has no token limit. Give each a positive one, under the name that the service uses."
    return None


def _way_out(planned: Planned, parts: Sequence[Part], needed: float, cap: float) -> str:
    plan, now = planned.plan, output_bound(planned) or 0
    token_cost = sum(
        part.requests * price.rate(plan.bounds.longest_input).output / 1e6
        for part in parts
        if (price := planned.tariff.price(live=part.live))
    )

    def is_refused(max_tokens: int) -> bool:
        return not within(needed - (now - (plan.output_tokens(max_tokens) or 0)) * token_cost, cap)

    if fitting := bisect_left(range(1, planned.settings.generation.max_tokens), True, key=is_refused):
        return f"It would fit with max_tokens={fitting}. Or raise max_cost_usd, or lower limit."
    if plan.max_output_tokens:
        return "No max_tokens would fit. Lower the token limit in the request bodies, or limit, or raise max_cost_usd."
    return "No max_tokens would fit. Raise max_cost_usd, or lower limit."


def within(amount: float, cap: float) -> bool:
    return round(amount, 10) <= cap
