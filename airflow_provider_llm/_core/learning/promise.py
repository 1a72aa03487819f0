"""The rule behind min_agreement. No I/O.

Every undecided row is sampled with the same chance, and the classifier never sees the sample's answers. Rows are then
accepted in the classifier's own order, up to the sample's first disagreement too many. The promise breaks only if
more than `tolerated` unsampled disagreements come before that one. So at most `allowed` of the first
`tolerated + allowed + 1` disagreements were sampled, and that has a binomial probability.
"""

from __future__ import annotations

from bisect import bisect_left
from fractions import Fraction

import numpy as np
from scipy.stats import binom

RISK = 0.05  # of a broken promise
_LABEL_RISK = 0.005  # lower, since a label is tested only once it has been seen to vanish


def tolerated_rows(rows: int, min_agreement: float) -> int:
    return int(rows * (1 - Fraction(str(min_agreement))))


def _could_hide(tolerated: int, misses: int, chance: float) -> bool:
    """Whether a sample with this many disagreements is too likely when there are too many outside it."""
    return bool(binom.cdf(misses, tolerated + misses + 1, chance) > RISK)


def allowed_misses(tolerated: int, chance: float, rows: int) -> int:
    """The most sampled disagreements among the accepted rows. -1 if the sample is too thin to accept any row."""
    return bisect_left(range(rows + 1), True, key=lambda misses: _could_hide(tolerated, misses, chance)) - 1


def draw(rows: np.ndarray, chance: float, random: np.random.Generator) -> np.ndarray:
    """How many of each request's rows are in the sample."""
    return random.binomial(rows, chance)


def accepted(misses: np.ndarray, tolerated: int, chance: float, rows: int) -> int:
    """How many requests may keep the classifier's answer, given the sampled disagreements of each, in its order."""
    return int(np.searchsorted(np.cumsum(misses), allowed_misses(tolerated, chance, rows), side="right"))


def keeps_most(agreed: int, rows: int) -> bool:
    """Whether a label's sampled rows show that it keeps over half of all its rows."""
    return bool(binom.sf(agreed - 1, rows, 0.5) <= _LABEL_RISK)


def most_wrong(misses: int, tolerated: int, chance: float) -> int:
    """An upper bound on the predicted rows that disagree, at the same confidence."""
    return bisect_left(range(tolerated), True, key=lambda wrong: not _could_hide(wrong, misses, chance))
