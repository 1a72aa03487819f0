"""Decides, a round at a time, which requests go to the model and which are predicted.

A first day buys typical training examples, then doubtful ones, then more doubtful ones together with the sample, and
then the rest. With a classifier from an earlier run, it begins at the third of these.
"""

from __future__ import annotations

import math
from bisect import bisect_left
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from enum import IntEnum
from typing import Protocol

import numpy as np
from sklearn.cluster import KMeans, kmeans_plusplus
from sklearn.metrics import pairwise_distances_argmin

from airflow_provider_llm._core.learning import promise
from airflow_provider_llm._core.learning.classifier import Examples, Guesser
from airflow_provider_llm._core.learning.promise import allowed_misses, by_label, failure_label
from airflow_provider_llm._core.ledger.events import LabelAgreement, Prediction

LEAST_SHARE = 0.2  # of the rows. Predicting fewer is not worth a wrong answer
_LEAST_LABEL_ROWS = 10  # in the sample. Fewer say too little of a label
_POOL = 20_000  # the requests that training examples are chosen from
_TOO_SMALL = "the table has too few new requests to train and check a classifier"
_NO_TRAINING_EXAMPLES = "the model gave too few usable answers to learn from"

MOST_TRAINING_EXAMPLES = 2_000  # in one round
_LEAST_SAMPLED_MISSES = 6.0
_SPREAD = 2  # candidates for each request that is chosen
CANDIDATES_FOR_A_TYPICAL = 12


class StudyStep(IntEnum):
    START = 0
    TYPICAL = 1
    DOUBTFUL = 2
    SAMPLE = 3
    REST = 4


# Of the requests that the check would refuse today, the share to buy as training examples.
_TRAINING_EXAMPLE_SHARE = {StudyStep.DOUBTFUL: 0.2, StudyStep.SAMPLE: 0.5}


class Evidence(Protocol):
    """Requests are named by their places in the study."""

    labels: int  # the values of all fields

    def spelling(self, text: str) -> str | None: ...

    def earlier(self) -> Examples:
        """Answers to requests that are not in the study."""

    def answers(self, places: np.ndarray) -> list[str | None]:
        """None where the model gave no usable answer."""

    def failures(self, places: np.ndarray) -> list[str]:
        """The statuses of requests that have no usable answer."""

    def vectors(self, places: np.ndarray) -> np.ndarray: ...

    def all_vectors(self, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places and their vectors, some at a time."""


@dataclass(frozen=True)
class Study:
    """Each array has an item for each request that the run had to answer. They are in a random order."""

    min_agreement: float
    seed: int
    rows: np.ndarray  # how often the request occurs
    bought: np.ndarray  # in this round or an earlier one
    sampled: np.ndarray  # how many of its rows are in the sample
    guess: np.ndarray  # a place in `texts`, for those that end up predicted
    stage: StudyStep = StudyStep.START
    rounds: int = 0
    chance: float = 0.0
    texts: tuple[str | None, ...] = ()
    report: Prediction | None = None

    @classmethod
    def of(cls, rows: np.ndarray, min_agreement: float, seed: int) -> Study:
        nothing = np.zeros(len(rows), np.int32)
        return cls(min_agreement, seed, rows, nothing.astype(bool), nothing, nothing)

    @property
    def tolerated(self) -> int:
        return promise.tolerated_rows(int(self.rows.sum()), self.min_agreement)

    @property
    def training_examples(self) -> np.ndarray:
        return np.flatnonzero(self.bought & (self.sampled == 0))

    def chance_for(self, places: np.ndarray) -> float:
        return sampling_chance(self.tolerated, int(self.rows[places].sum()), len(places))

    def predictable(self, places: np.ndarray) -> float:
        """The share of all rows that lie in these requests and are expected to stay out of the sample."""
        rows = self.rows[places]
        return float((rows * (1 - self.chance_for(places)) ** rows).sum() / self.rows.sum())

    def buying(self, places: np.ndarray, stage: StudyStep) -> Study:
        bought = self.bought.copy()
        bought[places] = True
        return replace(self, bought=bought, stage=stage, rounds=self.rounds + int(bought.sum() > self.bought.sum()))


def next_round(study: Study, evidence: Evidence) -> Study:
    """Call it once all that `study` buys has been answered."""
    if study.stage is StudyStep.START:
        return _first_round(study, evidence)
    if study.bought.all():
        return _all_to_the_model(study, _TOO_SMALL)
    if study.stage is StudyStep.SAMPLE:
        return _check(study, evidence)
    return _doubtful(study, evidence, StudyStep(study.stage + 1))


def _first_round(study: Study, evidence: Evidence) -> Study:
    places, needed = np.arange(len(study.rows)), first_training_examples(len(study.rows), evidence.labels)
    if study.predictable(places) >= LEAST_SHARE:
        if len(evidence.earlier()) >= needed:
            return _doubtful(study, evidence, StudyStep.SAMPLE)
        if study.predictable(places[needed:]) >= LEAST_SHARE:
            pool = places[: CANDIDATES_FOR_A_TYPICAL * needed]
            return study.buying(typical(evidence.vectors(pool), needed, study.seed), StudyStep.TYPICAL)
    return _all_to_the_model(study, _TOO_SMALL)


def _doubtful(study: Study, evidence: Evidence, stage: StudyStep) -> Study:
    undecided = np.flatnonzero(~study.bought)
    if not (guesser := _guesser(study, evidence)):
        return _all_to_the_model(study, _NO_TRAINING_EXAMPLES)
    pool, chance = undecided[:_POOL], study.chance_for(undecided)
    vectors, rows, share = evidence.vectors(pool), study.rows[pool], len(pool) / len(undecided)
    risks = np.minimum(guesser.guess(vectors)[1], 1)
    refused = too_risky(risks, rows, study.tolerated, chance, share) / share
    # The estimate is rough, so only a clear miss ends the study before its check.
    if stage is StudyStep.SAMPLE and 1 - refused / len(undecided) < LEAST_SHARE / 2:
        return _all_to_the_model(study, "the classifier cannot tell the model's answers well enough")
    count = min(MOST_TRAINING_EXAMPLES, int(_TRAINING_EXAMPLE_SHARE[stage] * refused))
    examples = pool[doubtful(vectors, risks * rows, count, study.seed)]
    if stage is StudyStep.DOUBTFUL and len(examples):
        return study.buying(examples, stage)
    # The sample would most likely buy these anyway, and one mistake on them would use up the tolerance.
    examples = np.union1d(examples, undecided[(study.rows[undecided] > 1) & (study.rows[undecided] * chance >= 1)])
    undecided, sampled = np.setdiff1d(undecided, examples), np.zeros_like(study.sampled)
    chance = study.chance_for(undecided)
    sampled[undecided] = promise.draw(study.rows[undecided], chance, np.random.default_rng([study.seed, 1]))
    study = study.buying(np.union1d(examples, np.flatnonzero(sampled)), StudyStep.SAMPLE)
    return replace(study, sampled=sampled, chance=chance)


def _check(study: Study, evidence: Evidence) -> Study:
    if not (guesser := _guesser(study, evidence)):
        return _all_to_the_model(study, _NO_TRAINING_EXAMPLES)
    checked, sample = np.flatnonzero(~study.bought | (study.sampled > 0)), np.flatnonzero(study.sampled)
    guess, risks = np.zeros_like(study.guess), np.zeros(len(study.rows))
    for places, vectors in evidence.all_vectors(checked):
        guess[places], risks[places] = guesser.guess(vectors)
    answers, misses = evidence.answers(sample), np.zeros_like(study.sampled)
    wrong = [answer is None or answer != guesser.texts[n] for answer, n in zip(answers, guess[sample], strict=True)]
    misses[sample] = study.sampled[sample] * wrong
    # Any request saves one answer, and risks as many rows as it has.
    order = checked[np.argsort((risks * study.rows)[checked], kind="stable")]
    order = order[np.isfinite(risks[order])]
    rows = int(study.rows.sum())
    order = order[: promise.accepted(misses[order], study.tolerated, study.chance, rows)]
    failures = iter(evidence.failures(sample[[answer is None for answer in answers]]) if None in answers else ())
    said = [answer or failure_label(next(failures)) for answer in answers]

    def labels_after(count: int) -> list[LabelAgreement]:
        guessed = zip(sample, said, np.isin(sample, order[:count]), strict=True)
        held = [guesser.texts[guess[place]] if is_taken else answer for place, answer, is_taken in guessed]
        return by_label(said, held, study.sampled[sample].tolist())

    count, lost = _sparing_labels(len(order), labels_after)
    taken = np.zeros_like(study.bought)
    taken[order[:count]] = True
    predicted = taken & ~study.bought
    if (predicted_rows := int(study.rows[predicted].sum())) < LEAST_SHARE * rows:
        why = f"the sample allows predicting only {predicted_rows / rows:.0%} of the rows"
        return _all_to_the_model(study, f"{why} without losing most of {', '.join(lost[:5])}" if lost else why)
    study = study.buying(np.flatnonzero(~predicted), StudyStep.REST)
    sample_rows, missed = int(study.sampled[taken].sum()), int(misses[taken].sum())
    # A cut for a label's sake depends on the sample, so the bound stays that of the check's own cut.
    most_wrong = promise.most_wrong(int(misses[order].sum()), study.tolerated, study.chance)
    report = Prediction(
        counted_rows=rows,
        rounds=study.rounds,
        predicted_rows=predicted_rows,
        predicted_requests=int(predicted.sum()),
        sample_rows=sample_rows,
        sample_agreement=1 - missed / sample_rows if sample_rows else None,
        bound=1 - min(predicted_rows, most_wrong) / rows,
        by_label=labels_after(count),
    )
    return replace(study, guess=guess, texts=tuple(guesser.texts), report=report)


def _sparing_labels(accepted: int, labels_after: Callable[[int], list[LabelAgreement]]) -> tuple[int, list[str]]:
    """How many of the accepted requests to predict, and the labels that would otherwise lose most of their rows.

    Such a label must be shown to keep most. A cut at just half of its sample would lose most every other time.
    """
    labels = labels_after(accepted)
    lost = [(one.field, one.label) for one in labels if one.rows >= _LEAST_LABEL_ROWS and 2 * one.agreed < one.rows]

    def loses(count: int) -> bool:
        watched = (one for one in labels_after(count) if (one.field, one.label) in lost)
        return not all(promise.keeps_most(one.agreed, one.rows) for one in watched)

    count = bisect_left(range(accepted + 1), True, key=loses) - 1 if lost else accepted
    return count, [f"{field}={label}" for field, label in lost]


def _guesser(study: Study, evidence: Evidence) -> Guesser | None:
    answers = evidence.answers(study.training_examples)
    usable = study.training_examples[[answer is not None for answer in answers]]
    examples = Examples(evidence.vectors(usable), list(filter(None, answers))).then(evidence.earlier())
    return Guesser(examples, evidence.spelling) if len(examples) > 1 else None


def _all_to_the_model(study: Study, because: str) -> Study:
    study = study.buying(np.arange(len(study.rows)), StudyStep.REST)
    return replace(study, report=Prediction(counted_rows=int(study.rows.sum()), rounds=study.rounds, unused=because))


def first_training_examples(requests: int, labels: int) -> int:
    """The examples that a first classifier needs."""
    return min(MOST_TRAINING_EXAMPLES, max(60, 4 * labels, round(4 * math.sqrt(requests))))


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
