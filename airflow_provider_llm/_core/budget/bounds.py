"""The most that requests can cost. No I/O."""

from __future__ import annotations

from collections.abc import Sequence

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.prices import Price
from airflow_provider_llm._core.contract.settings import Settings
from airflow_provider_llm._core.ledger.events import Part, Planned
from airflow_provider_llm._core.planning.bounds import CACHE_WEIGHT, BodySize
from airflow_provider_llm._core.planning.plan import Plan

_LEAST_CACHED_TOKENS = 1024  # no service caches a shorter prompt unasked


def bound_of(planned: Planned, index: pa.Table, *, live: bool) -> float | None:
    """The most that one call for each request of the index can cost. None when that is not known."""
    if not len(index):
        return 0.0
    return None if _why_unbounded(planned, live) else pc.sum(_micro_bounds(planned, index, live)).as_py() / 1e6


def bounds_of(planned: Planned, index: pa.Table, *, live: bool) -> list[float]:
    """For each row of an index that has a bound. A pack's is on its first row."""
    return pc.divide(_micro_bounds(planned, index, live), 1e6).to_pylist()


def _micro_bounds(planned: Planned, index: pa.Table, live: bool) -> pa.ChunkedArray:
    """A request can reach only the price tiers that its own length can."""
    price, tokens = planned.tariff.price(live=live), index["max_input_tokens"]
    assert price is not None
    output = index["max_output_tokens"] if "max_output_tokens" in index.column_names else output_bound(planned) or 0
    billed, most = _billed_input(planned, tokens, live), 0.0
    for rate in price.rates:
        cost = pc.add(pc.multiply(billed, rate.input), pc.multiply(output, float(rate.output)))
        most = pc.max_element_wise(most, pc.if_else(pc.greater_equal(tokens, rate.above), cost, 0.0))
    return most


def _billed_input(planned: Planned, tokens: pa.ChunkedArray, live: bool) -> pa.ChunkedArray:
    """In tokens at the price of input, if all that can be written to the prompt cache is written and never read."""
    target = planned.settings.target
    caching = planned.tariff.caching(target.service, live=live)
    dearest = max(1.0, caching.read, caching.write, caching.write_1h)
    # A plan weighs the marks in a row's own body, but those that a setting adds only as the first row has them.
    if target.options.get("cache_system") or BodySize.of(planned.settings.generation.request_params, 0).writes_cache:
        return pc.multiply(tokens, max(1.0, dearest / planned.plan.bounds.weight))
    unasked = max(1.0, caching.read, caching.write if caching.writes_unasked else 1.0, dearest / CACHE_WEIGHT)
    return pc.multiply(tokens, pc.if_else(pc.greater_equal(tokens, _LEAST_CACHED_TOKENS), unasked, 1.0))


def output_bound(planned: Planned) -> int | None:
    """The most output tokens of one request. A plan outlives a change of max_tokens, so that is read here."""
    return planned.plan.output_tokens(planned.settings.generation.max_tokens)


def why_no_cap(planned: Planned, parts: Sequence[Part]) -> str | None:
    """None if the cost of each part has a bound."""
    reasons = (_why_unbounded(planned, part.live) for part in parts if part.max_cost_usd is None)
    return next((f"{planned.settings.policy.cap_name} cannot be kept, because {reason}" for reason in reasons), None)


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
        return f"a request {bounds.unbounded}. Leave that out, or use max_requests in place of a cap on dollars."
    if bounds.surcharge and not settings.policy.prices:
        return f"a request {bounds.surcharge}. {prices}"
    if plan.max_output_tokens is None and any(rate.output for rate in price.rates):
        return "a request body has no token limit. Give each a positive one, under the name that the service uses."
    return None
