"""What all levels would cost. Those above the first depend on notes that are not written yet."""

from __future__ import annotations

import logging

from airflow_provider_llm._core.contract.prices import PriceList, total
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.groups.levels import Level, Question
from airflow_provider_llm._core.job.estimate import estimate, estimate_in_words
from airflow_provider_llm._core.job.inputs import settings_of
from airflow_provider_llm._core.job.receipt import Receipt
from airflow_provider_llm._core.job.runtime import Runtime, StageRuntime
from airflow_provider_llm._core.run.partition import BYTES_PER_TOKEN
from airflow_provider_llm._core.storage.names import level_name

log = logging.getLogger(__name__)

_ADDED = ("to_send", "jobs", "on_demand", "input_tokens")
_OTHER_TOKENS = 1_000  # of an upper request, beside its notes


def estimate_of(notes: TableSpec, answers: TableSpec, level: Level, question: Question, runtime: Runtime) -> Receipt:
    first, whole = (
        estimate(notes, StageRuntime(runtime, level_name(1)), quiet=True)["estimate"],
        estimate(answers, runtime, quiet=True),
    )
    fitting, settings = whole["estimate"], settings_of(notes)
    backend = runtime.backends.get(settings.target, settings.generation)
    price, longest = (
        PriceList.of(backend.list_price(), backend.batch_share, settings.policy.prices).live,
        settings.generation.max_tokens,
    )
    likely, worst = (
        _upper_levels(level, first["to_send"], tokens, question.max_chars)
        for tokens in (first["answer_tokens"], longest)
    )
    upper = {
        "to_send": likely[0],
        "expected_cost_usd": price.cost(likely[1], round(likely[0] * first["answer_tokens"])) if price else None,
        "max_cost_usd": price.cost(worst[0] * (question.max_chars + _OTHER_TOKENS), worst[0] * longest)
        if price
        else None,
    }
    figures = first | {name: first[name] + fitting[name] for name in _ADDED}
    figures |= {
        name: total([first[name], fitting[name], upper[name]]) for name in ("expected_cost_usd", "max_cost_usd")
    }
    figures |= {
        "to_send": figures["to_send"] + likely[0],
        "on_demand": figures["on_demand"] + likely[0],
        "input_tokens": figures["input_tokens"] + likely[1],
        "max_output_tokens": (figures["to_send"] + worst[0]) * longest,
        "levels": {
            name: {key: each[key] for key in upper}
            for name, each in (("first", first), ("upper", upper), ("groups_that_fit", fitting))
        },
    }
    log.info(estimate_in_words(figures))
    log.info(f"About {counted(likely[0], 'request')} of those combine notes, whose length is not known yet.")
    return whole | {"reused": 0, "estimate": figures}


def _upper_levels(level: Level, changed: int, note_tokens: float, max_chars: int) -> tuple[int, int]:
    """Their requests and input tokens, if that many parts of the first level are bought. A part is half full."""
    per_part = max(2.0, max_chars / 2 / (max(note_tokens, 1) * BYTES_PER_TOKEN))
    notes, requests, tokens = level.parts, 0, 0.0
    while notes > level.large_groups:
        fits = notes <= 2 * per_part * level.large_groups
        parts = level.large_groups if fits else -int(-notes // per_part)
        changed = min(changed, parts)
        notes, requests, tokens = parts, requests + changed, tokens + changed * notes / parts * note_tokens
    return requests, round(tokens)
