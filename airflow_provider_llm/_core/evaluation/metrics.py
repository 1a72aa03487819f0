"""One variant's answers beside the labels, and the figures of one field."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from decimal import Decimal
from functools import cached_property
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.evaluation.fields import Field, fields_of, find_field, short
from airflow_provider_llm._core.evaluation.labels import impossible_labels
from airflow_provider_llm._core.evaluation.statistics import wilson
from airflow_provider_llm._core.output.samples import hex_marks, read_edition, shown_values, write_samples
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.values import plain_values

FAILED, OTHER = "(failed)", "(another answer)"
_MOST_LABELS, _LABEL_CHARS = 300, 80

# {"row": from 1, "values": by column, "expected": by field,
#  "answers": {variant: {"status", "error", "fields", "wrong"}}}
WrongRow = dict[str, Any]

_MOST_ROWS = 500


@dataclass(frozen=True)
class Variant:
    table: pa.Table  # the output table, in the order of the sample. Only the answer's columns are read
    output_type: Any
    # Copied into the summary: model, cost_usd, projected_cost_usd, input_tokens, output_tokens and any others.
    figures: dict[str, Any] = field(default_factory=dict)
    output_column: str = "answer"

    @cached_property
    def fields(self) -> dict[str, Field]:
        return fields_of(self.output_type)

    @cached_property
    def statuses(self) -> list[str]:
        return list(self.table[f"{self.output_column}_status"].to_pylist())

    @cached_property
    def errors(self) -> list[str | None]:
        """They can quote a row, so they are kept with the wrong rows and never in the summary."""
        return [error and short(error) for error in self.table[f"{self.output_column}_error"].to_pylist()]

    def read(self, name: str, wanted: int) -> tuple[Field, list[Any]]:
        found = find_field(self.fields, name, wanted)
        assert found, "check_fields has passed"
        return found, self.values(found)

    def values(self, of: Field) -> list[Any]:
        column = self.table[self.output_column]
        return plain_values(column if of.name is None else column.flatten()[column.type.get_field_index(of.name)])


class Marking:
    """One field of one variant. `labels` holds only the rows that have one, by their place in the sample."""

    def __init__(self, of: Field, answers: Sequence[Any], statuses: Sequence[str], labels: dict[int, Any]) -> None:
        self.field, self.answers, self.labels = of, answers, labels
        self._truths = {row: of.key(label) for row, label in labels.items()}
        self._given = {row: of.key(answers[row]) for row in labels if statuses[row] == "ok"}
        self.right = {row: row in self._given and self._given[row] == key for row, key in self._truths.items()}

    def figures(self, measure: str) -> dict[str, Any]:
        figures = share(list(self.right.values()), measure)
        if never := impossible_labels(self.field, list(self.labels.values())):
            figures["impossible_labels"] = never
        if self.field.is_number:
            figures |= self._errors()
        return figures | (self._by_label() if self.has_categories else {})

    @cached_property
    def has_categories(self) -> bool:
        """Open values that seldom repeat are taken for row text, which stays out of the summary."""
        counts = Counter(self._truths.values())
        if len(counts) > _MOST_LABELS:
            return False
        if self.field.choices is not None:
            return True
        is_brief = all(len(short(label, None)) <= _LABEL_CHARS for label in self.labels.values())
        return is_brief and 2 * sum(rows for rows in counts.values() if rows > 1) >= counts.total() > 0

    def _errors(self) -> dict[str, Any]:
        pairs = [(given, self._truths[row]) for row, given in self._given.items()]
        errors = [float(a - b) for a, b in pairs if isinstance(a, Decimal) and isinstance(b, Decimal)]
        errors = [error for error in errors if abs(error) < 1e150]  # so that the sums are finite
        if not errors:
            return {}
        return {
            "mean_absolute_error": math.fsum(map(abs, errors)) / len(errors),
            "root_mean_squared_error": math.hypot(*errors) / math.sqrt(len(errors)),
            "mean_error": math.fsum(errors) / len(errors),
        }

    def _by_label(self) -> dict[str, Any]:
        names = self._names()
        pairs = Counter(
            (names[key], names.get(self._given[row], OTHER) if row in self._given else FAILED)
            for row, key in self._truths.items()
        )
        support: Counter[str] = Counter()
        given: Counter[str] = Counter()
        for (truth, answer), rows in pairs.items():
            support[truth] += rows
            given[answer] += rows
        labels = {}
        for name in sorted(set(names.values()), key=in_natural_order):
            if total := support[name] + given[name]:
                right = pairs[name, name]
                labels[name] = {
                    "precision": right / (given[name] or 1),
                    "recall": right / (support[name] or 1),
                    "f1": 2 * right / total,
                    "support": support[name],
                }
        wrong = sorted((-rows, truth, answer) for (truth, answer), rows in pairs.items() if truth != answer)
        return {"labels": labels, "confusions": [{"expected": t, "answer": a, "rows": -n} for n, t, a in wrong]}

    def _names(self) -> dict[Hashable, str]:
        names: dict[Hashable, str] = {self.field.key(c): short(c, None) for c in self.field.choices or ()}
        for row, key in self._truths.items():
            if key not in names:
                is_whole = isinstance(key, Decimal) and key == key.to_integral_value()
                names[key] = " ".join(short(int(key) if is_whole else self.labels[row], _LABEL_CHARS).split())  # type: ignore[call-overload]
        return names


def share(right: Sequence[bool], measure: str) -> dict[str, Any]:
    rows, count = len(right), sum(right)
    return {measure: count / rows if rows else None, "interval": list(wilson(count, rows)), "judged": rows}


def in_natural_order(name: str) -> tuple[int, str]:
    return (len(name) if name.isdigit() else _LABEL_CHARS, name.casefold() + name)


class VariantRun(NamedTuple):
    folder: Location  # `run.space.folder`
    pass_id: str  # `run.current.id`
    marks: pa.Table  # from `marks_of`


def wrong_rows(
    sample: pa.Table,
    markings: Mapping[str, Mapping[str, Marking]],
    variants: Mapping[str, Variant],
    dissent: Sequence[int],
) -> list[WrongRow]:
    """Those that most variants got wrong come first."""
    first = next(iter(markings.values()))
    return [
        {
            "row": row + 1,
            "values": shown_values(sample.slice(row, 1)),
            "expected": {field: short(m.labels[row]) for field, m in first.items() if row in m.labels},
            "answers": {
                name: {
                    "status": variants[name].statuses[row],
                    "error": variants[name].errors[row],
                    "fields": {
                        f: short(m.answers[row]) for f, m in fields.items() if variants[name].statuses[row] == "ok"
                    },
                    "wrong": [field for field, m in fields.items() if not m.right.get(row, True)],
                }
                for name, fields in markings.items()
            },
        }
        for row in sorted((r for r, count in enumerate(dissent) if count), key=lambda r: -dissent[r])[:_MOST_ROWS]
    ]


def marks_of(files: PlanFiles) -> pa.Table:
    """The key and subject of each row of `run.space.plan_files(run.current)`."""
    return pa.concat_tables(files.requests(chunk, list(files.marks)) for chunk in files.chunks)


def store_wrong_rows(rows: Sequence[WrongRow], runs: Mapping[str, VariantRun]) -> None:
    """Each variant's run keeps its own answers, under its own marks."""
    for name, run in runs.items():
        own = [
            row | {"answers": {name: row["answers"][name]}} | hex_marks(run.marks.slice(row["row"] - 1, 1))
            for row in rows
        ]
        write_samples(run.folder, _file_name(run.pass_id), own)


def read_wrong_rows(runs: Mapping[str, tuple[Location, str]]) -> list[WrongRow]:
    """From each variant's folder and pass. A row that was erased from any of them is left out."""
    stored = [
        {row["row"]: row for row in read_edition(folder, _file_name(pass_id)).get("samples", [])}
        for folder, pass_id in runs.values()
    ]
    return [
        {name: row[name] for name in ("row", "values", "expected")}
        | {"answers": {name: answer for each in stored for name, answer in each[number]["answers"].items()}}
        for number, row in (stored[0] if stored else {}).items()
        if all(number in each for each in stored)
    ]


def _file_name(pass_id: str) -> str:
    return f"{pass_id}_judged"
