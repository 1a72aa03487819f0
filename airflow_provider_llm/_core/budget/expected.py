"""What requests are likely to cost. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.bounds import output_bound
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import Part, Planned
from airflow_provider_llm._core.ledger.state import State

_TOKENS_PER_FIELD = 20
_TOKENS_OF_FREE_TEXT = 200

# The expected dollars of the stages that follow from a run, if it buys that many answers of that many tokens.
Later = Callable[[int, float], float]


class Expected(NamedTuple):
    usd: float | None
    basis: str | None  # for people
    guessed_usd: float = 0.0  # the part of it that rests on a guess at the answers' length
    answer_tokens: float = 0.0
    is_guess: bool = False  # whether `answer_tokens` is


def expected_cost(planned: Planned, parts: Sequence[Part], recent: pa.Table) -> Expected:
    """Input is counted from the text to send, and output from the `recent` answers, or else guessed."""
    if not parts:
        return Expected(0.0, None)
    answer_tokens, basis, is_guess = answer_length(planned, recent)
    if any(part.max_cost_usd is None for part in parts):
        return Expected(None, None, answer_tokens=answer_tokens, is_guess=is_guess)
    usd = _cost(planned, parts, answer_tokens)
    return Expected(usd, basis, usd - _cost(planned, parts, 0) if is_guess else 0.0, answer_tokens, is_guess)


def expected_in_run(state: State, parts: Sequence[Part], recent: Callable[[], pa.Table]) -> Expected:
    """By what the run has really paid so far, retries and cached prompts included, once it has paid anything."""
    planned = state.current.planned
    bought = [
        (part, part.collected)
        for part in state.parts.values()
        if part.collected
        and (part.answers or part.part.packs)
        and part.owner.planned.plan.settings_digest == planned.plan.settings_digest
    ]
    if not (first := [part for part, _ in bought if part.part.round == 1 and part.answers]) or not parts:
        return expected_cost(planned, parts, recent())
    answers = sum(part.answers for part in first)
    answer_tokens = sum(done.totals.output_tokens for _, done in bought) / answers
    modelled = sum(_cost(planned, [part.part], answer_tokens) * part.answers / part.part.requests for part in first)
    paid = sum(done.budget_usd or 0.0 for _, done in bought)
    usd = _cost(planned, parts, answer_tokens) * (paid / modelled if modelled else 1.0)
    return Expected(
        round(usd, 10), f"the cost of this run's {counted(answers, 'answer')} so far", answer_tokens=answer_tokens
    )


def _cost(planned: Planned, parts: Sequence[Part], answer_tokens: float) -> float:
    usd = 0.0
    for part in parts:
        price = planned.tariff.expected(live=part.live, flex=planned.settings.generation.flex)
        assert price is not None
        rate = price.rate(part.tokens // part.calls)
        usd += (part.tokens * rate.input + part.requests * answer_tokens * rate.output) / 1e6
    return round(usd, 10)


def answer_length(planned: Planned, recent: pa.Table) -> tuple[float, str, bool]:
    """In tokens, then in words, and whether it is a guess."""
    generation, most = planned.settings.generation, output_bound(planned) or 0
    if generation.task == "embedding":
        return 0, "no output tokens", False
    lengths = recent.filter(pc.field("status") != "error")["output_tokens"].drop_null()
    if len(lengths):
        mean = pc.mean(pc.min_element_wise(lengths, most)).as_py()
        stored = counted(len(lengths), "stored answer")
        return mean, f"{counted(mean, 'output token')} a request, the mean of {stored}", False
    fields = len((generation.output_schema or {}).get("properties", ()))
    guess = min(most, (fields * _TOKENS_PER_FIELD or _TOKENS_OF_FREE_TEXT) * max(1, planned.plan.bounds.answers))
    return (
        guess,
        f"{counted(guess, 'output token')} a request, a guess that leaves out reasoning, since no answer is stored",
        True,
    )
