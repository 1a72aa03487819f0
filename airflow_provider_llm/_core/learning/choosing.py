"""How many requests each round buys, and which. These choices set the price, and never the promise. No I/O."""

from __future__ import annotations

import math

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin

from airflow_provider_llm._core.learning.promise import allowed_misses

MOST_LESSONS = 2_000  # in one round
_LEAST_SAMPLED_MISSES = 6.0
_SPREAD = 2  # candidates for each request that is chosen
CANDIDATES_FOR_A_TYPICAL = 12


def first_lessons(requests: int, labels: int) -> int:
    """The examples that a first classifier needs."""
    return min(MOST_LESSONS, max(60, 4 * labels, round(4 * math.sqrt(requests))))


def sampling_chance(tolerated: int, rows: int, requests: int) -> float:
    """A larger sample costs more, and leaves less of the tolerance unused. This is about where the two balance."""
    misses = (5 * tolerated**2 * requests / max(rows, 1) ** 2) ** (2 / 3)
    return min(1.0, max(misses, _LEAST_SAMPLED_MISSES) / (tolerated + 1))


def too_risky(risks: np.ndarray, rows: np.ndarray, tolerated: int, chance: float, share: float) -> int:
    """About how many of these requests the check will refuse. They stand for `share` of the undecided ones."""
    affordable = (allowed_misses(tolerated, chance, round(rows.sum() / share)) + 1) / chance * share
    return len(risks) - int(np.searchsorted(np.cumsum(np.sort(risks * rows)), affordable))


def typical(vectors: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The places of requests that lie in the middle of the table's clusters."""
    vectors = vectors.astype(np.float32)
    distinct = np.unique(vectors, axis=0, return_index=True)[1]
    if len(distinct) <= count:
        return distinct
    clusters = KMeans(count, init="random", n_init=1, max_iter=10, random_state=seed).fit(vectors[distinct])
    return np.unique(pairwise_distances_argmin(clusters.cluster_centers_, vectors))


def doubtful(vectors: np.ndarray, stakes: np.ndarray, count: int, seed: int) -> np.ndarray:
    """The places of requests with much at stake, and unlike each other."""
    candidates = np.argsort(-stakes, kind="stable")[: _SPREAD * count]
    if len(candidates) <= count or not count:
        return candidates
    places = kmeans_plusplus(
        vectors[candidates].astype(np.float32),
        count,
        sample_weight=stakes[candidates] + 1e-9,
        random_state=seed,
        n_local_trials=1,
    )[1]
    return candidates[np.unique(places)]
