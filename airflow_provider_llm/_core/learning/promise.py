"""The rule behind min_agreement, and how each label fared under it. No I/O.

Every undecided row is sampled with the same chance, and the classifier never sees the sample's answers. Rows are then
accepted in the classifier's own order, up to the sample's first disagreement too many. The promise breaks only if
more than `tolerated` unsampled disagreements come before that one. So at most `allowed` of the first
`tolerated + allowed + 1` disagreements were sampled, and that has a binomial probability.
"""

from __future__ import annotations

import zlib
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable, Sequence
from fractions import Fraction

import msgspec
import numpy as np
from scipy.stats import binom

from airflow_provider_llm._core.ledger.events import LabelAgreement, Prediction

RISK = 0.05  # of a broken promise
_LABEL_RISK = 0.005  # lower, since a label is tested only once it has been seen to vanish

_MOST_LABELS_KEPT = 200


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


def failure_label(status: str) -> str:
    """Stands for the answer where the model gave none, so that a refusal is a label like any other."""
    return msgspec.json.encode({"(status)": status}).decode()


def by_label(answers: Sequence[str], held: Sequence[str | None], rows: Sequence[int]) -> list[LabelAgreement]:
    """`held` is what each sampled request would hold had it not been sampled. The worst label comes first."""
    counts = []
    for answer, other, count in zip(answers, held, rows, strict=True):
        others = msgspec.json.decode(other or "{}")
        for field, value in msgspec.json.decode(answer).items():
            label = value if isinstance(value, str) else msgspec.json.encode(value).decode()
            counts.append((field, label, count, count * (others.get(field) == value)))
    return _summed(counts)


def stored_findings(report: Prediction) -> bytes:
    """Each predicted row holds these, so they last as long as it does. Parquet stores the repeats once."""
    worst = report.model_copy(update={"by_label": report.by_label[:_MOST_LABELS_KEPT]})
    return zlib.compress(worst.model_dump_json().encode())


def with_reused(own: Prediction, reused: Iterable[tuple[bytes | None, float]]) -> Prediction:
    """The lowest bound, and all samples together. `reused` has predictions' distinct findings and their promises."""
    reports, stored = [own], stored_findings(own)
    for findings, promised in reused:
        if not findings:
            reports.append(Prediction(counted_rows=0, rounds=0, bound=promised))
        elif findings != stored:
            reports.append(Prediction.model_validate_json(zlib.decompress(findings)))
    rows = sum(one.sample_rows for one in reports)
    agreed = sum(round(one.sample_rows * (one.sample_agreement or 0)) for one in reports)
    labels = ((one.field, one.label, one.rows, one.agreed) for report in reports for one in report.by_label)
    findings_of_all = {
        "bound": min(one.bound for one in reports),
        "sample_rows": rows,
        "sample_agreement": 1 - (rows - agreed) / rows if rows else None,
        "by_label": _summed(labels),
    }
    return own.model_copy(update=findings_of_all)


def _summed(counts: Iterable[tuple[str, str, int, int]]) -> list[LabelAgreement]:
    seen: Counter[tuple[str, str]] = Counter()
    kept: Counter[tuple[str, str]] = Counter()
    for field, label, rows, agreed in counts:
        seen[field, label] += rows
        kept[field, label] += agreed
    found = (LabelAgreement(field=key[0], label=key[1], rows=seen[key], agreed=kept[key]) for key in seen)
    return sorted(found, key=lambda one: (one.agreed / one.rows, -one.rows, one.field, one.label))
