"""The rule alone, with made-up classifiers in place of the real one."""

from dataclasses import dataclass
from functools import cache

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from scipy.stats import binom

from airflow_provider_llm._core.learning import promise, study
from airflow_provider_llm._core.learning.study import Study, StudyStep, next_round

RIGHT, WRONG = '{"a":true}', '{"a":false}'
REQUESTS = 2_000


@dataclass
class World:
    """Evidence and guesser in one. The model always says RIGHT, and a request's vector is its place."""

    wrong: np.ndarray
    risks: np.ndarray
    labels = 2
    texts = (RIGHT, WRONG)

    def earlier(self):
        return range(10_000)

    def answers(self, places):
        return [RIGHT] * len(places)

    def vectors(self, places):
        return places[:, None]

    def all_vectors(self, places):
        yield places, self.vectors(places)

    def guess(self, vectors):
        return self.wrong[vectors[:, 0]].astype(int), self.risks[vectors[:, 0]]


def useless(random):
    return np.ones(REQUESTS, int), random.random(REQUESTS) < 0.12, random.random(REQUESTS)


def overconfident(random):
    """It is wrong most where it is surest."""
    risks = random.random(REQUESTS)
    return np.ones(REQUESTS, int), random.random(REQUESTS) < np.where(risks < 0.5, 0.13, 0.02), risks


def drifting(random):
    """Its risks are yesterday's, and some rows have changed since."""
    risks = random.random(REQUESTS) ** 8
    return np.ones(REQUESTS, int), (random.random(REQUESTS) < risks) | (random.random(REQUESTS) < 0.08), risks


def repeated(random):
    rows = np.minimum(random.zipf(2.0, REQUESTS), 400)
    return rows, random.random(REQUESTS) < np.where(rows > 3, 0.15, 0.04), random.random(REQUESTS) / rows


@pytest.mark.parametrize("trials", [100, pytest.param(2_000, marks=[pytest.mark.slow, pytest.mark.sweep])])
@pytest.mark.parametrize("classifier", [useless, overconfident, drifting, repeated])
def test_the_promise_breaks_no_more_often_than_its_confidence_allows(monkeypatch, classifier, trials):
    monkeypatch.setattr(study, "_guesser", lambda _, world: world)
    monkeypatch.setattr(promise, "_could_hide", cache(promise._could_hide))
    monkeypatch.setattr(study, "LEAST_SHARE", 0)  # which would hide some failures
    broken = under_bound = predicting = 0
    for seed in range(trials):
        rows, wrong, risks = classifier(np.random.default_rng(seed))
        state, world = Study.of(rows, 0.95, seed), World(wrong, risks * 1e-6)
        while state.stage is not StudyStep.REST:
            state = next_round(state, world)
        agreement = 1 - rows[wrong & ~state.bought].sum() / rows.sum()
        broken += agreement < 0.95 - 1e-9
        under_bound += agreement < state.report.bound - 1e-9
        predicting += not state.bought.all()
    print(f"{classifier.__name__}: {broken} of {trials} broke the promise, {predicting} predicted")
    assert predicting > trials / 10, "the trials hardly test the rule"
    assert max(broken, under_bound) <= binom.ppf(0.95, trials, promise.RISK)


@settings(max_examples=50)
@given(st.integers(0, 3_000), st.floats(0.001, 0.9))
def test_the_allowance_is_the_largest_that_is_safe(tolerated, chance):
    allowed = promise.allowed_misses(tolerated, chance, 10**6)
    assert allowed < 0 or binom.cdf(allowed, tolerated + allowed + 1, chance) <= 0.05
    assert binom.cdf(allowed + 1, tolerated + allowed + 2, chance) > 0.05


@pytest.mark.parametrize(("rows", "share", "tolerated"), [(1000, 0.9, 100), (100, 0.93, 7), (19, 0.95, 0), (7, 0.5, 3)])
def test_the_tolerance_is_exact(rows, share, tolerated):
    assert promise.tolerated_rows(rows, share) == tolerated
