"""Kernel ridge regression on embeddings, with one output for each value of each field. No I/O."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from scipy.linalg import inv
from sklearn.linear_model import LogisticRegression

MOST_EXAMPLES = 6_000  # the fit holds a matrix of their square
_SHARPNESS, _RIDGE = 1.0, 0.4
_ROWS_AT_ONCE = 2_000

# An answer here is the JSON text of its fields, spelt in one way, so that equal answers have equal texts.
Spelling = Callable[[str], str | None]


class Classifier:
    """Its examples are all that it is made of. `labels` has a column for each field, of numbers from 0."""

    def __init__(self, vectors: np.ndarray, labels: np.ndarray) -> None:
        vectors = vectors.astype(np.float32)
        self._centre = vectors.mean(axis=0)
        self._scale = float(np.sqrt(vectors.var(axis=0).sum())) or 1.0
        self._examples = (vectors - self._centre) / self._scale
        starts = np.cumsum([0, *labels.max(axis=0) + 1])
        self._fields = [slice(*ends) for ends in pairwise(starts)]
        targets = np.zeros((len(labels), starts[-1]), np.float32)
        np.put_along_axis(targets, labels + starts[:-1], 1, axis=1)
        self._base = targets.mean(axis=0)
        kernel = self._kernel(self._examples)
        kernel[np.diag_indices_from(kernel)] += _RIDGE
        inverse = inv(kernel.T, overwrite_a=True, check_finite=False)
        self._weights = inverse @ (targets - self._base)
        # What each example would be given by a fit without it, which shows how far a margin can be trusted.
        guesses, margins = self._best(targets - self._weights / inverse.diagonal()[:, None])
        self._curves = [_trust(*pair) for pair in zip(margins.T, (guesses == labels).T, strict=True)]

    def guess(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The labels, and about how likely each row is to have a wrong one."""
        scaled = (
            (vectors[start : start + _ROWS_AT_ONCE].astype(np.float32) - self._centre) / self._scale
            for start in range(0, len(vectors), _ROWS_AT_ONCE)
        )
        guesses, margins = self._best(np.vstack([self._kernel(some) @ self._weights + self._base for some in scaled]))
        slopes, offsets = np.transpose(self._curves)
        return guesses, -np.expm1(-np.logaddexp(0, -(margins * slopes + offsets)).sum(axis=1))

    def _kernel(self, scaled: np.ndarray) -> np.ndarray:
        closeness = scaled @ self._examples.T
        closeness -= np.square(scaled).sum(axis=1)[:, None] / 2
        closeness -= np.square(self._examples).sum(axis=1) / 2
        closeness *= 2 * _SHARPNESS
        return np.exp(closeness, out=closeness)

    def _best(self, scores: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each field, its likeliest value and the lead over the next."""
        padded = [np.pad(scores[:, field], ((0, 0), (0, 1))) for field in self._fields]
        margins = [np.diff(np.partition(field, -2, axis=1)[:, -2:])[:, 0] for field in padded]
        return np.transpose([scores[:, field].argmax(axis=1) for field in self._fields]), np.transpose(margins)


def _trust(margins: np.ndarray, right: np.ndarray) -> tuple[float, float]:
    """The log-odds of a right guess as a line in its margin. Two made-up guesses keep the line rising and finite."""
    fit = LogisticRegression(C=100).fit(np.append(margins, [0, 1])[:, None], np.append(right, [False, True]))
    return max(float(fit.coef_[0, 0]), 0.01), float(fit.intercept_[0])


@dataclass(frozen=True)
class Examples:
    vectors: np.ndarray
    answers: Sequence[str]

    def __len__(self) -> int:
        return len(self.answers)

    def then(self, older: Examples) -> Examples:
        if not (self and older):
            return self or older
        return Examples(np.vstack([self.vectors, older.vectors]), [*self.answers, *older.answers])


class Guesser:
    """Numbers each whole answer that it guesses. `texts` has None for one that output_type would not accept."""

    def __init__(self, examples: Examples, spelling: Spelling) -> None:
        answers = [msgspec.json.decode(text, type=dict[str, msgspec.Raw]) for text in examples.answers[:MOST_EXAMPLES]]
        self._values: dict[str, Any] = {}
        labels = []
        for name in answers[0]:
            self._values[name], column = np.unique([bytes(answer[name]) for answer in answers], return_inverse=True)
            labels.append(column)
        self._classifier = Classifier(examples.vectors[:MOST_EXAMPLES], np.transpose(labels))
        self._spelling = spelling
        self._numbers: dict[tuple[int, ...], int] = {}
        self.texts: list[str | None] = []

    def guess(self, vectors: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Places in `texts`, and the risk of each. It is infinite for an answer that cannot be given."""
        labels, risks = self._classifier.guess(vectors)
        distinct, which = np.unique(labels, axis=0, return_inverse=True)
        numbers = np.array([self._number(tuple(label)) for label in distinct.tolist()])
        usable = np.array([self.texts[number] is not None for number in numbers])
        return numbers[which.ravel()], np.where(usable[which.ravel()], risks, np.inf)

    def _number(self, label: tuple[int, ...]) -> int:
        if label not in self._numbers:
            fields = zip(self._values.items(), label, strict=True)
            text = msgspec.json.encode({name: msgspec.Raw(values[n]) for (name, values), n in fields}).decode()
            self._numbers[label] = len(self.texts)
            self.texts.append(text if self._spelling(text) == text else None)
        return self._numbers[label]
