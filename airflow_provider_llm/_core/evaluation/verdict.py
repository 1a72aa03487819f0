"""From the variants' answers to the summary of an evaluation."""

from __future__ import annotations

from collections import Counter
from collections.abc import Mapping
from dataclasses import asdict, dataclass
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.evaluation.labels import Expected, check_sample, label_columns, labels_in, shared_fields
from airflow_provider_llm._core.evaluation.metrics import Marking, Variant, WrongRow, share, wrong_rows
from airflow_provider_llm._core.evaluation.statistics import choose
from airflow_provider_llm._core.evaluation.wording import comparison_in_words, conclusion, partly_labelled
from airflow_provider_llm._core.storage.values import for_xcom

Markings = dict[str, dict[str, Marking]]  # by variant and field


@dataclass(frozen=True)
class Verdict:
    summary: dict[str, Any]  # plain JSON, with no row text. Its "warnings" and "conclusion" are for the log
    wrong_rows: list[WrongRow]
    dissent: list[int]  # for each row of the sample, how many variants got it wrong or did not agree

    @property
    def failure(self) -> LLMError | None:
        """Set if there is no best variant. To be raised once the report is written."""
        return LLMError(self.summary["conclusion"]) if self.summary["best"] is None else None


def judge(
    sample: pa.Table,
    expected: Expected | None,
    variants: Mapping[str, Variant],
    *,
    rows: int,
    labelled_rows: int | None = None,
    min_accuracy: float | None = None,
) -> Verdict:
    """`rows` and `labelled_rows` count the whole source."""
    warnings = check_sample(sample, expected, {name: v.output_type for name, v in variants.items()}, min_accuracy)
    first = next(iter(variants))
    if expected is None:
        measure, markings = "agreement", _against_first(variants, warnings)
    else:
        measure, markings = "accuracy", _against_labels(sample, expected, variants)
        if labelled_rows is not None and labelled_rows < rows:
            warnings.append(partly_labelled(labelled_rows, rows, sample.column_names))
    judged = sorted({row for marking in markings[first].values() for row in marking.labels})
    right = {
        name: [all(marking.right.get(row, True) for marking in fields.values()) for row in judged]
        for name, fields in markings.items()
    }
    costs = {name: variant.figures.get("projected_cost_usd") for name, variant in variants.items()}
    choice = choose(right, costs, min_accuracy, leader=first if expected is None else None)
    best = choice.best
    entries = {}
    for name, variant in variants.items():
        compared = choice.comparisons.get(name)
        entries[name] = {
            **share(right[name], measure),
            "failed": sum(status != "ok" for status in variant.statuses),
            "failures": dict(Counter(status for status in variant.statuses if status != "ok")),
            **dict.fromkeys(("model", "cost_usd", "projected_cost_usd")),
            **variant.figures,
            "comparison": compared and asdict(compared),
            "verdict": comparison_in_words(compared, choice.leader, measure, len(variants)),
            "fields": {field: marking.figures(measure) for field, marking in markings[name].items()},
        }
        if min_accuracy is not None:
            entries[name] |= {"at_least": choice.floors[name], "passes": choice.floors[name] > min_accuracy}
    summary = {
        "rows": rows,
        "sample": sample.num_rows,
        "best": best,
        "model": None if best is None else entries[best]["model"],
        "rows_per_request": None if best is None else entries[best].get("rows_per_request"),
        "measure": measure,
        "compared_with": choice.leader,
        **({} if expected is None else {"labelled_rows": labelled_rows, "min_accuracy": min_accuracy}),
        "warnings": warnings,
        "variants": entries,
    }
    summary["conclusion"] = conclusion(summary, choice.good)
    dissent = [0] * sample.num_rows if expected else [len(variants)] * sample.num_rows
    for place, row in enumerate(judged):
        dissent[row] = sum(not each[place] for each in right.values())
    hidden = label_columns(expected).values() if expected else ()
    shown = wrong_rows(sample.drop_columns(list(set(hidden))), markings, variants, dissent)
    summary["wrong_rows"] = sum(map(bool, dissent))
    return Verdict(for_xcom(summary), shown, dissent)


def _against_labels(sample: pa.Table, expected: Expected, variants: Mapping[str, Variant]) -> Markings:
    columns = label_columns(expected)
    markings: Markings = {name: {} for name in variants}
    for field, column in columns.items():
        labels = {row: label for row, label in enumerate(labels_in(sample[column])) if label is not None}
        for name, variant in variants.items():
            read, answers = variant.read(field, len(columns))
            markings[name][field] = Marking(read.for_labels(sample[column].type), answers, variant.statuses, labels)
    return markings


def _against_first(variants: Mapping[str, Variant], warnings: list[str]) -> Markings:
    first_name, first = next(iter(variants.items()))
    markings: Markings = {name: {} for name in variants}
    answered = [row for row, status in enumerate(first.statuses) if status == "ok"]
    for field in shared_fields([variant.fields for variant in variants.values()]):
        values = first.values(first.fields[field])
        labels = {row: values[row] for row in answered}
        for name, variant in variants.items():
            markings[name][field] = Marking(*variant.read(field, len(first.fields)), variant.statuses, labels)
    own = markings[first_name]
    prose = [name for name, m in own.items() if pa.types.is_string(m.field.kind) and not m.has_categories]
    if answered and 0 < len(prose) < len(own):
        warnings.append(f"Agreement leaves out free text, which is seldom worded alike: {', '.join(prose)}.")
        markings = {name: {f: m for f, m in fields.items() if f not in prose} for name, fields in markings.items()}
    if missing := len(first.statuses) - len(answered):
        warnings.append(f"Agreement leaves out the rows that {first_name} did not answer: {missing:,}.")
    return markings
