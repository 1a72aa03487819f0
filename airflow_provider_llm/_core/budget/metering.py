"""Counts the real cost of on-demand calls as they end, so that as many may start as the money left can cover."""

from __future__ import annotations

from bisect import bisect_right
from collections.abc import Iterable
from itertools import accumulate

import pyarrow as pa

from airflow_provider_llm._core.budget.bounds import bounds_of
from airflow_provider_llm._core.cache.files import BAD_REPLY, NO_REPLY
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.ledger.events import Part, Planned
from airflow_provider_llm._core.planning.packs import call_starts

_TELLING = 30  # answers, from which the cost of the rest can be told


class Metering:
    def __init__(self, planned: Planned, part: Part, index: pa.Table) -> None:
        self._planned, self._usd = planned, part.max_cost_usd or 0.0
        bounds = bounds_of(planned, index, live=True)
        self._bounds = [bounds[start] for start in call_starts(index)[:-1]]
        self._bound_of_first = list(accumulate(self._bounds))
        self._ended, self._ended_bound, self._spent = 0, 0.0, 0.0

    def add(self, results: Iterable[tuple[int, Result]]) -> None:
        """By each call's place in the part."""
        for place, result in results:
            cost, _ = self._planned.tariff.bill(result, self._planned.settings.target.service, live=True)
            is_unknown = cost is None or result.error_code in (NO_REPLY, BAD_REPLY)
            self._spent += self._bounds[place] if is_unknown else cost or 0.0
            self._ended, self._ended_bound = self._ended + 1, self._ended_bound + self._bounds[place]

    @property
    def affordable(self) -> int:
        """How many of the part's calls may have started. With all of them it is one more, to find the end."""
        count = bisect_right(self._bound_of_first, self._usd - self._spent + self._ended_bound + 1e-10)
        return count + (count == len(self._bounds))

    @property
    def is_spent(self) -> bool:
        """Whether no call is under way or can start, or real costs show that the rest cannot fit."""
        is_telling = self._ended >= _TELLING and self._ended_bound
        return self._ended >= self.affordable or bool(
            is_telling and self._spent / self._ended_bound * self._bound_of_first[-1] > self._usd
        )
