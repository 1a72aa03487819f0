"""What all levels would cost. Those above the first depend on notes that are not written yet."""

from __future__ import annotations

import logging
import math
from dataclasses import replace
from typing import NamedTuple, Self

from airflow_provider_llm._core.contract.backend import BatchBackend
from airflow_provider_llm._core.contract.prices import PriceList, total
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.groups.levels import Level, Question
from airflow_provider_llm._core.job.estimate import estimate, estimate_in_words, known_cost
from airflow_provider_llm._core.job.inputs import settings_of
from airflow_provider_llm._core.job.receipt import Receipt
from airflow_provider_llm._core.job.runtime import Runtime, StageRuntime
from airflow_provider_llm._core.run.partition import BYTES_PER_TOKEN
from airflow_provider_llm._core.run.turns import SMALL_LEVEL
from airflow_provider_llm._core.storage.names import level_name

log = logging.getLogger(__name__)

_ADDED = ("to_send", "jobs", "on_demand", "input_tokens")
_OTHER_TOKENS = 1_000  # of an upper request, beside its notes


class Cost(NamedTuple):
    requests: int
    input_tokens: int
    usd: float | None


class LevelsAbove(Strict):
    """What is known of the work that follows a level before its notes are written."""

    parts: int
    large_groups: int
    room: int  # characters for the notes in one request
    other_tokens: int  # of a request, beside its notes
    prices: PriceList
    flex: bool
    least_in_jobs: int | None  # requests. None if all go on demand
    answer_tokens: float  # zero if no answer is stored
    fitting_usd: float  # of the groups that need no more notes

    @classmethod
    def of(cls, level: Level, answers: TableSpec, question: Question, runtime: Runtime) -> Self:
        settings = settings_of(answers)
        backend, policy = runtime.backends.get(settings.target, settings.generation), settings.policy
        fitting_usd, answer_tokens = known_cost(answers, runtime)
        return cls(
            parts=level.parts,
            large_groups=level.large_groups,
            room=question.max_chars - level.opening_chars // level.parts,
            other_tokens=(level.opening_chars + level.system_chars) // level.parts // BYTES_PER_TOKEN,
            prices=PriceList.of(backend.list_price(), backend.batch_share, policy.prices),
            flex=settings.generation.flex,
            least_in_jobs=max(backend.limits.min_records, (SMALL_LEVEL + 1) * (policy.mode == "auto"))
            if policy.makes_jobs and isinstance(backend, BatchBackend)
            else None,
            answer_tokens=answer_tokens,
            fitting_usd=fitting_usd,
        )

    def expected_usd(self, bought: int, note_tokens: float) -> float:
        return self.fitting_usd + (self.upper(bought, note_tokens, self.answer_tokens).usd or 0.0)

    def upper(self, bought: int, note_tokens: float, answer_tokens: float) -> Cost:
        """The large groups' requests, if that many of the level's parts are bought. A part is half full."""
        per_part = max(2.0, self.room / 2 / ((note_tokens + 1) * BYTES_PER_TOKEN))  # with the quotes around a note
        notes, levels = self.parts, list[Cost]()
        while notes > self.large_groups:
            fits = notes <= 2 * per_part * self.large_groups
            parts = self.large_groups if fits else -int(-notes // per_part)
            bought, each = min(bought, parts), round(self.other_tokens + notes / parts * (note_tokens + 1))
            price = self.prices.expected(live=bought < (self.least_in_jobs or math.inf), flex=self.flex)
            usd = price.cost(each, round(answer_tokens if fits else note_tokens)) if price else None
            levels.append(Cost(bought, bought * each, usd and bought * usd))
            notes = parts
        requests, tokens = sum(level.requests for level in levels), sum(level.input_tokens for level in levels)
        return Cost(requests, tokens, total([level.usd for level in levels]))


def estimate_of(notes: TableSpec, answers: TableSpec, level: Level, question: Question, runtime: Runtime) -> Receipt:
    above = LevelsAbove.of(level, answers, question, runtime)
    first = estimate(notes, StageRuntime(runtime, level_name(1)), quiet=True, later=above.expected_usd)["estimate"]
    whole = estimate(replace(answers, source=level.to_answer()), runtime, quiet=True)  # its own has been read
    fitting, price, longest = whole["estimate"], above.prices.live, notes.settings.generation.max_tokens
    likely = above.upper(first["to_send"], first["answer_tokens"], above.answer_tokens or first["answer_tokens"])
    worst = above.upper(first["to_send"], longest, longest).requests
    upper = {
        "to_send": likely.requests,
        "expected_cost_usd": likely.usd,
        "max_cost_usd": price.cost(worst * (question.max_chars + _OTHER_TOKENS), worst * longest) if price else None,
    }
    figures = first | {name: first[name] + fitting[name] for name in _ADDED}
    figures |= {
        name: total([first[name], fitting[name], upper[name]]) for name in ("expected_cost_usd", "max_cost_usd")
    }
    figures |= {
        "to_send": figures["to_send"] + likely.requests,
        "on_demand": figures["on_demand"] + likely.requests,
        "input_tokens": figures["input_tokens"] + likely.input_tokens,
        "max_output_tokens": (figures["to_send"] + worst) * longest,
        "levels": {
            name: {key: each[key] for key in upper}
            for name, each in (("first", first), ("upper", upper), ("groups_that_fit", fitting))
        },
    }
    log.info(estimate_in_words(figures))
    log.info(f"About {counted(likely.requests, 'request')} of those combine notes, whose length is not known yet.")
    return whole | {"reused": 0, "estimate": figures}
