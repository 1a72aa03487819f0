"""Builds the output from the rows and their outcomes, a chunk at a time, and counts what it holds."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.results import PREDICTED, ROW_STATUSES
from airflow_provider_llm._core.output.outcomes import (
    PICKED,
    Outcomes,
    Savings,
    StepAnswers,
    best_of,
    judged,
    learn_from,
    outcomes_of,
    side_by_side,
    with_earlier,
)
from airflow_provider_llm._core.output.samples import Samples
from airflow_provider_llm._core.output.sink import Sink
from airflow_provider_llm._core.parsing.reasons import Reasons
from airflow_provider_llm._core.parsing.types import AnswerType
from airflow_provider_llm._core.storage.values import plain_values, python_values, text_values

_SUFFIXES = (
    "",
    "_status",
    "_error",
    "_raw",
    "_model",
    "_input_tokens",
    "_output_tokens",
    "_cost_usd",
    "_reused",
)

_OTHER = "(other)"  # what a serializer made of a value may be any text, which a receipt must not hold


def output_columns(name: str, marks_predictions: bool = False) -> list[str]:
    return [name + suffix for suffix in _SUFFIXES] + [f"{name}_predicted"] * marks_predictions


class Assembly:
    """Iterate once. The counts and reasons are complete afterwards."""

    def __init__(
        self,
        answer_type: AnswerType,
        column: str,
        own_buyers: Iterable[str] = (),
        marks_predictions: bool = False,
        destination: Sink | None = None,
    ) -> None:
        self.counts = Counter(dict.fromkeys(ROW_STATUSES, 0))
        self.by_step: list[Counter[str]] = []  # the rows that each step took, by their status there
        self.reused = self.predicted = 0
        self.savings = Savings(own_buyers)
        self.reasons = Reasons()
        self.samples = Samples()
        self.value_counts = ValueCounts(answer_type.closed_fields)
        self._answer_type = answer_type
        self._names = output_columns(column, marks_predictions)
        self._destination = destination
        self._learnt = False

    def tables(
        self, steps: Sequence[StepAnswers], scratch: Path, earlier: pa.Table | None = None
    ) -> Iterator[pa.Table]:
        """`earlier` is what other stages took for each row."""
        self.samples.prompt_columns = steps[0].files.plan.prompt_columns
        self.by_step = [Counter(dict.fromkeys(ROW_STATUSES, 0)) for _ in steps]
        for each in side_by_side([outcomes_of(step, scratch, self.savings) for step in steps]):
            for counts, outcomes in zip(self.by_step, each, strict=True):
                counts.update(filter(None, outcomes.statuses))
            best, start = best_of(each) if len(each) > 1 else each[0], self.counts.total()
            yield self._table(best if earlier is None else with_earlier(best, earlier.slice(start, len(best.rows))))

    def schema(self, rows: pa.Table) -> pa.Schema:
        """Of the table that such source rows become."""
        none, answers = rows[:0], PICKED.empty_table()
        reused = pa.array([], pa.bool_())
        return self.join(none, answers, statuses=[], errors=[], costs=answers["cost_usd"], reused=reused).schema

    def learn(self, answers: pa.Table) -> None:
        self._learnt = self._learnt or learn_from(self._answer_type, answers)

    def join(
        self,
        rows: pa.Table,
        answers: pa.Table,
        *,
        statuses: list[str],
        errors: list[str | None],
        costs: pa.Array,
        reused: pa.Array,
    ) -> pa.Table:
        """For answers that have no plan."""
        verdicts = judged(self._answer_type, answers, statuses, errors, None)
        return self._table(Outcomes(rows, answers, *verdicts, costs, reused))

    def _table(self, outcomes: Outcomes) -> pa.Table:
        rows, answers, values, statuses, errors, details, costs, reused, requests = outcomes
        if self._destination and (misfits := self._destination.misfits(values, answers, self._names[0])):
            for place, reason in misfits.items():
                statuses[place], errors[place] = "invalid", reason
            values = values.take(pa.array([None if at in misfits else at for at in range(len(values))], pa.int64()))
        rows_before, wants_answers = self.counts.total(), self.samples.wanted(None)
        for place, status in enumerate(statuses):
            if (status == "ok" and not wants_answers) or status == "skipped":
                continue
            cells = (python_values(column.slice(place, 1))[0] for column in rows.columns)
            group = None if status == "ok" else self.reasons.add(status, errors[place], cells)
            errors[place] = details.get(place, errors[place])  # only now, since reasons are logged
            if self.samples.wanted(group):
                [answer] = plain_values((answers["text"] if group else values).slice(place, 1))
                number, request = rows_before + place + 1, requests and requests.slice(place, 1)
                guessed = answers["status"][place].as_py() == PREDICTED
                self.samples.add(group, number, rows.slice(place, 1), answer, errors[place], request, guessed)
                wants_answers = self.samples.wanted(None)
        self.counts.update(statuses)
        self.value_counts.add(values, statuses)
        self.reused += pc.sum(reused, min_count=0).as_py()
        added = [
            values,
            pa.array(statuses, pa.string()),
            pa.array(errors, pa.string()),
            *(answers[name] for name in ("text", "model", "input_tokens", "output_tokens")),
            costs,
            reused,
            predicted := pc.fill_null(pc.equal(answers["status"], PREDICTED), False),
        ][: len(self._names)]
        self.predicted += pc.sum(predicted, min_count=0).as_py()
        schema = pa.schema([*rows.schema, *zip(self._names, (a.type for a in added), strict=True)])
        return pa.table([*rows.columns, *added], schema=schema)


class ValueCounts:
    def __init__(self, closed_fields: Mapping[str, tuple[Any, ...]]) -> None:
        self.by_field = {name: dict.fromkeys(map(_text, values), 0) for name, values in closed_fields.items()}
        # The column of a field whose values are of several types holds JSON.
        self._quoted = {msgspec.json.encode(v).decode(): _text(v) for values in closed_fields.values() for v in values}

    def add(self, answers: pa.Array, statuses: list[str]) -> None:
        if not self.by_field:
            return
        good = answers.filter(pa.array([status == "ok" for status in statuses], pa.bool_()))
        for name, counts in self.by_field.items():
            values, rows = (good.field(name) if pa.types.is_struct(good.type) else good).value_counts().flatten()
            for value, count in zip(map(_text, text_values(values)), rows.to_pylist(), strict=True):
                known = value if value in counts else self._quoted.get(value, _OTHER)
                counts[known] = counts.get(known, 0) + count


def _text(value: Any) -> str:
    return value if isinstance(value, str) else msgspec.json.encode(value).decode()
