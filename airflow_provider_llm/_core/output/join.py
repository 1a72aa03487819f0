"""Joins a finished pass's answers to its rows, a chunk at a time, in input order."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT, AnswerBlocks, Segment, answer_bytes
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.results import PREDICTED, ROW_STATUSES
from airflow_provider_llm._core.output.samples import Samples
from airflow_provider_llm._core.output.sink import Sink
from airflow_provider_llm._core.parsing.reasons import Reasons
from airflow_provider_llm._core.parsing.types import MISFIT, AnswerType, Invalid
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import KEY, few_values, is_first, rows_for, stretches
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
_NARROW = ("key", "row", "status", "input_tokens", "output_tokens", "cost_usd")
_WIDE = ("text", "data", "error", "model", "retry", "final")
_PICKED = pa.schema([*map(SEGMENT.field, (*_NARROW, *_WIDE)), ("own", pa.bool_())])
_USES = pa.schema([("key", KEY), ("chunk", pa.int64()), ("rows", pa.int64())])
_ANSWERS = pa.schema([*map(SEGMENT.field, _NARROW), ("address", pa.int64()), ("own", pa.bool_())])
_SUMS = ("input_tokens", "output_tokens", "cost_usd")
_PICKS = pa.schema([*map(_ANSWERS.field, ("row", *_SUMS, "address", "own")), ("chunk", pa.int64())])
_ANSWERED = 1 << 60

OUTPUT_ANSWER_BYTES = 16 << 20  # in one chunk of the output, which one large answer can pass
_SIZES = pa.schema([("key", KEY), ("bytes", pa.int64())])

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
        self, files: PlanFiles, answer_files: Sequence[Location], priced: bool, scratch: Path
    ) -> Iterator[pa.Table]:
        self.samples.prompt_columns = files.plan.prompt_columns
        by_chunk = _partition_by_chunk(files, answer_files, scratch, self.learn, self.savings)
        for chunk in files.chunks:
            all_requests = files.requests(chunk, ["row", "unsent", "reason", *files.marks])
            rows = files.source_rows(chunk)
            for cut, answers in by_chunk.take(chunk, all_requests["key"]):
                requests = all_requests[cut]
                paid = pc.fill_null(pc.equal(requests["row"], answers["row"]), False)
                free = pa.scalar(0.0 if priced else None, pa.float64())
                yield self.join(
                    rows[cut],
                    answers,
                    statuses=few_values(pc.coalesce(answers["status"], requests["unsent"])),
                    errors=few_values(pc.coalesce(answers["error"], requests["reason"])),
                    costs=pc.if_else(paid, answers["cost_usd"], free),
                    reused=pc.and_not(requests["key"].is_valid(), paid),
                    requests=requests,
                )

    def schema(self, rows: pa.Table) -> pa.Schema:
        """Of the table that such source rows become."""
        none, answers = rows[:0], _PICKED.empty_table()
        reused = pa.array([], pa.bool_())
        return self.join(none, answers, statuses=[], errors=[], costs=answers["cost_usd"], reused=reused).schema

    def learn(self, answers: pa.Table) -> None:
        if not self._learnt and (place := pc.index(answers["status"], "ok").as_py()) >= 0:
            self._learnt = True
            self._answer_type.learn(answers[self._answer_type.payload][place].as_py() or b"")

    def join(
        self,
        rows: pa.Table,
        answers: pa.Table,
        *,
        statuses: list[str],
        errors: list[str | None],
        costs: pa.Array,
        reused: pa.Array,
        requests: pa.Table | None = None,
    ) -> pa.Table:
        values = self._values(answers, statuses, errors)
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

    def _values(self, answers: pa.Table, statuses: list[str], errors: list[str | None]) -> pa.Array:
        """The answer column. Corrects the status and error of each row whose answer does not fit it."""
        cell, arrow_type = self._answer_type.cell, self._answer_type.arrow_type
        values: list[Any] = [None] * len(statuses)
        for place, text in enumerate(answers[self._answer_type.payload].to_pylist()):
            if statuses[place] in ("ok", "invalid", PREDICTED):
                try:
                    values[place], statuses[place], errors[place] = cell(text), "ok", None
                except Invalid as problem:
                    statuses[place], errors[place] = "invalid", errors[place] or str(problem)
        try:
            return self._answer_type.column(values)
        except MISFIT:
            for place, value in enumerate(values):
                try:
                    pa.scalar(value, arrow_type)
                except MISFIT:
                    values[place], statuses[place] = None, "invalid"
                    errors[place] = "A value in the answer does not fit its column, such as a number over 64 bits."
            return self._answer_type.column(values)


def _partition_by_chunk(
    files: PlanFiles,
    answer_files: Sequence[Location],
    scratch: Path,
    learn: Callable[[pa.Table], None],
    savings: Savings,
) -> ChunkAnswers:
    """Copy each answer to a partition for every chunk that needs it. Each block is read once, in any row order."""

    def uses() -> Iterator[pa.Table]:
        for chunk, table in enumerate(files.keyed(["key"])):
            keys, rows = table["key"].value_counts().flatten()
            yield pa.table([keys, pa.repeat(chunk, len(keys)), rows], schema=_USES)

    blocks, partitions = AnswerBlocks(), partitions_for(files.plan.rows)
    scanned = (savings.marked(t) for file in answer_files for t in blocks.scan(Segment(file), (*_NARROW, "buyer")))
    stored = Spool(_ANSWERS, scratch).add_by_key(scanned, partitions)
    picks, by_chunk = Spool(_PICKS, scratch), ChunkAnswers(scratch)
    for used, outcomes in Spool(_USES, scratch).add_by_key(uses(), partitions).join(stored):
        found = rows_for(_last_outcomes(outcomes), used["key"])
        assert not found["key"].null_count, "a request has no outcome"
        savings.add(found, used["rows"])
        blocks.pick(picks, found.append_column("chunk", used["chunk"]))
    for picked, answers in blocks.fetch(picks, [name for name in _PICKED.names if name not in _PICKS.names]):
        learn(answers)
        columns = [(picked if name in _PICKS.names else answers)[name] for name in _PICKED.names]
        by_chunk.add(pa.table(columns, schema=_PICKED), picked["chunk"])
    return by_chunk


def _last_outcomes(answers: pa.Table) -> pa.Table:
    """A row shows its last answer, or its last error if it never got one, and what all its rounds cost this pass."""
    rank = pc.add(answers["address"], pc.if_else(pc.equal(answers["status"], "error"), 0, _ANSWERED))
    cost = pc.if_else(answers["row"].is_valid(), answers["cost_usd"], 0.0)
    ranked = answers.drop_columns("cost_usd").append_column("cost_usd", cost).append_column("rank", rank)
    sums = [(name, "sum", pc.ScalarAggregateOptions(skip_nulls=name != "cost_usd")) for name in _SUMS]
    ranked = ranked.append_column("worth", answers["cost_usd"])
    sums += [("worth", "sum", pc.ScalarAggregateOptions(skip_nulls=False)), ("own", "any", None)]
    totals = ranked.group_by("key", use_threads=False).aggregate([("rank", "max"), ("row", "min"), *sums])
    address = pc.bit_wise_and(totals["rank_max"], _ANSWERED - 1)
    summed = {name: totals[f"{name}_sum"] for name in (*_SUMS, "worth")}
    return pa.table(
        {"key": totals["key"], "row": totals["row_min"], "address": address, "own": totals["own_any"], **summed}
    )


class ChunkAnswers:
    def __init__(self, scratch: Path) -> None:
        self._answers, self._sizes, self._scratch = Spool(_PICKED, scratch), Spool(_SIZES, scratch), scratch

    def add(self, answers: pa.Table, chunks: pa.ChunkedArray) -> None:
        self._answers.add(answers, chunks)
        self._sizes.add(pa.table([answers["key"], answer_bytes(answers)], schema=_SIZES), chunks)

    def take(self, chunk: int, keys: pa.ChunkedArray) -> Iterator[tuple[slice, pa.Table]]:
        """Stretches of a chunk's rows, each with an answer for every row. A row with no key has nulls."""
        cuts = stretches(pc.fill_null(rows_for(self._sizes.take(chunk), keys)["bytes"], 0), OUTPUT_ANSWER_BYTES)
        if len(cuts) <= 1:
            yield slice(0, len(keys)), rows_for(self._answers.take(chunk), keys)
            return
        again, wanted = Spool(_PICKED, self._scratch), [keys[cut].unique() for cut in cuts]
        for piece in self._answers.pieces(chunk):
            for number, its_keys in enumerate(wanted):
                if len(found := piece.filter(pc.is_in(piece["key"], its_keys))):
                    again.add(found, pa.repeat(number, len(found)))
        for number, cut in enumerate(cuts):
            yield cut, rows_for(again.take(number), keys[cut])


class Savings:
    def __init__(self, own_buyers: Iterable[str] = ()) -> None:
        """`own_buyers` are this run's passes and parts. What an earlier try bought is reused, but saves nothing."""
        self.rows = 0
        self.usd: float | None = 0.0
        self._own_buyers = pa.array(list(own_buyers), pa.string())

    def marked(self, answers: pa.Table) -> pa.Table:
        """With `own` in place of `buyer`."""
        own = pc.or_(answers["row"].is_valid(), pc.is_in(answers["buyer"], self._own_buyers))
        return answers.drop_columns("buyer").append_column("own", own)

    def add(self, outcomes: pa.Table, rows: pa.ChunkedArray) -> None:
        """Each outcome serves that many rows. A key may repeat here, but comes in no other call."""
        if pc.any(outcomes["own"]).as_py():
            paid = pc.and_(outcomes["own"], is_first(outcomes["key"].combine_chunks()))
            rows = pc.subtract(rows, paid.cast(pa.int64()))
        saved = pc.multiply(outcomes["worth"], rows).filter(pc.greater(rows, 0))
        self.rows += pc.sum(rows, min_count=0).as_py()
        self.usd = total([self.usd, pc.sum(saved, min_count=0, skip_nulls=False).as_py()])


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
