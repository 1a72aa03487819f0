"""How each label fared in the sample, and the findings that stay with a prediction. No I/O."""

from __future__ import annotations

import zlib
from collections import Counter
from collections.abc import Iterable, Sequence

import msgspec

from airflow_provider_llm._core.ledger.events import LabelAgreement, Prediction

_MOST_LABELS_KEPT = 200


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
