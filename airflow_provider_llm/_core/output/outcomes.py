"""Each row's outcome, in row order: its stored answer, judged for that row, from the step that did best."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, reduce
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT, AnswerBlocks, Segment, answer_bytes
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.results import PREDICTED
from airflow_provider_llm._core.parsing.judge import rows_in
from airflow_provider_llm._core.parsing.text import has_defaults
from airflow_provider_llm._core.parsing.types import MISFIT, AnswerType, Invalid
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import KEY, few_values, is_first, numbers, rows_for, stretches

_NARROW = ("key", "row", "status", "input_tokens", "output_tokens", "cost_usd")
_WIDE = ("text", "data", "error", "model", "retry", "final")
PICKED = pa.schema([*map(SEGMENT.field, (*_NARROW, *_WIDE)), ("own", pa.bool_())])
_USES = pa.schema([("key", KEY), ("chunk", pa.int64()), ("rows", pa.int64())])
_ANSWERS = pa.schema([*map(SEGMENT.field, _NARROW), ("address", pa.int64()), ("own", pa.bool_())])
_SUMS = ("input_tokens", "output_tokens", "cost_usd")
_PICKS = pa.schema([*map(_ANSWERS.field, ("row", *_SUMS, "address", "own")), ("chunk", pa.int64())])
_ANSWERED = 1 << 60

OUTPUT_ANSWER_BYTES = 16 << 20  # in one chunk of the output, which one large answer can pass
_SIZES = pa.schema([("key", KEY), ("bytes", pa.int64())])


class StepAnswers(NamedTuple):
    files: PlanFiles
    answer_files: Sequence[Location]
    answer_type: AnswerType
    priced: bool = False
    has_gaps: bool = False  # whether a request may have no outcome, as when its service was down


class Outcomes(NamedTuple):
    """Of a stretch of rows."""

    rows: pa.Table
    answers: pa.Table  # as they are stored
    values: pa.Array
    statuses: list[Any]  # None where the row is another step's
    errors: list[str | None]
    details: dict[int, str]  # by place, an error with a validator's own words
    costs: pa.Array
    reused: pa.Array
    requests: pa.Table | None = None

    def cut(self, start: int, stop: int) -> Outcomes:
        details = {at - start: detail for at, detail in self.details.items() if start <= at < stop}
        parts: list[Any] = [details if part is self.details else part[start:stop] for part in self]  # type: ignore[index]
        return Outcomes(*parts)


def outcomes_of(step: StepAnswers, scratch: Path, savings: Savings) -> Iterator[Outcomes]:
    files, by_chunk = step.files, _partition_by_chunk(step, scratch, savings)
    free = pa.scalar(0.0 if step.priced else None, pa.float64())
    for chunk in files.chunks:
        all_requests, rows = files.requests(chunk, ["row", "unsent", "reason", *files.marks]), files.source_rows(chunk)
        for cut, answers in by_chunk.take(chunk, all_requests["key"]):
            requests = all_requests[cut]
            paid = pc.fill_null(pc.equal(requests["row"], answers["row"]), False)
            statuses = few_values(pc.coalesce(answers["status"], requests["unsent"]))
            errors = few_values(pc.coalesce(answers["error"], requests["reason"]))
            yield Outcomes(
                rows[cut],
                answers,
                *judged(step.answer_type, answers, statuses, errors, rows[cut]),
                costs=pc.if_else(paid, answers["cost_usd"], free),
                reused=pc.and_not(answers["key"].is_valid(), paid),
                requests=requests,
            )


def judged(
    answer_type: AnswerType, answers: pa.Table, statuses: list[Any], errors: list[str | None], rows: pa.Table | None
) -> tuple[pa.Array, list[Any], list[str | None], dict[int, str]]:
    """The answer column, and the statuses, errors and details as they are for today's type and for each row."""
    # Labels and short typed answers repeat. A field that the model leaves out may differ each time, as an id does.
    repeats = answer_type.schema and not (answer_type.reads_rows or has_defaults(answer_type.schema))
    cell: Callable[..., Any] = cache(answer_type.cell) if repeats else answer_type.cell
    details = {}
    values: list[Any] = [None] * len(statuses)
    seen = rows_in(rows) if rows is not None and answer_type.reads_rows and any(statuses) else None
    for place, text in enumerate(answers[answer_type.payload].to_pylist()):
        row = next(seen) if seen else None
        if statuses[place] in ("ok", "invalid", PREDICTED):
            try:
                values[place] = cell(text, row) if seen else cell(text)
                statuses[place], errors[place] = "ok", None
            except Invalid as problem:
                statuses[place], errors[place] = "invalid", errors[place] or str(problem)
                if problem.detail != str(problem):
                    errors[place], details[place] = str(problem), problem.detail
    try:
        return answer_type.column(values), statuses, errors, details
    except MISFIT:
        for place, value in enumerate(values):
            try:
                pa.scalar(value, answer_type.arrow_type)
            except MISFIT:
                values[place], statuses[place] = None, "invalid"
                errors[place] = "A value in the answer does not fit its column, such as a number over 64 bits."
        return answer_type.column(values), statuses, errors, details


def learn_from(answer_type: AnswerType, answers: pa.Table) -> bool:
    """Show it the first good answer. False if there is none."""
    if (place := pc.index(answers["status"], "ok").as_py()) >= 0:
        answer_type.learn(answers[answer_type.payload][place].as_py() or b"")
    return place >= 0


def rows_that_are(statuses: Sequence[str], step: StepAnswers, scratch: Path) -> pa.BooleanArray:
    """For each row of the plan, whether it has one of these statuses in this step."""
    stretches_ = outcomes_of(step, scratch, Savings())
    return pa.concat_arrays([pa.array([s in statuses for s in some.statuses], pa.bool_()) for some in stretches_])


def side_by_side(steps: Sequence[Iterator[Outcomes]]) -> Iterator[list[Outcomes]]:
    """The same rows of every step. Each cuts its chunks by the size of its own answers."""
    while held := [some for step in steps if (some := next(step, None))]:
        while (length := min(len(some.rows) for some in held)) < max(len(some.rows) for some in held):
            yield [some.cut(0, length) for some in held]
            held = [
                s.cut(length, len(s.rows)) if len(s.rows) > length else next(step)
                for s, step in zip(held, steps, strict=True)
            ]
        yield held


def best_of(steps: Sequence[Outcomes]) -> Outcomes:
    """A row shows its good answer, or else its last, and what all steps took."""
    count, merit = len(steps[0].rows), {None: 0, "skipped": 1, "error": 2, "ok": 4}
    shown = [0] * count
    for number, step in enumerate(steps[1:], 1):
        for place, status in enumerate(step.statuses):
            if status and merit.get(status, 3) >= merit.get(steps[shown[place]].statuses[place], 3):
                shown[place] = number
    places = pc.add(pc.multiply(pa.array(shown, pa.int64()), count), numbers(0, count))
    answers = pa.concat_tables(step.answers for step in steps).take(places)
    asked = [step.answers["key"].is_valid() for step in steps]
    for name in ("input_tokens", "output_tokens"):
        summed = reduce(lambda a, b: pc.coalesce(pc.add(a, b), a, b), (step.answers[name] for step in steps))
        answers = answers.set_column(answers.column_names.index(name), name, summed)
    paid = reduce(pc.or_, (pc.and_not(has, step.reused) for has, step in zip(asked, steps, strict=True)))
    costs = (pc.if_else(has, step.costs, 0.0) for has, step in zip(asked[1:], steps[1:], strict=True))
    return Outcomes(
        steps[0].rows,
        answers,
        pa.concat_arrays([step.values for step in steps]).take(places),
        [steps[number].statuses[place] for place, number in enumerate(shown)],
        [steps[number].errors[place] for place, number in enumerate(shown)],
        {at: text for number, step in enumerate(steps) for at, text in step.details.items() if shown[at] == number},
        reduce(pc.add, costs, steps[0].costs),
        pc.and_not(reduce(pc.or_, asked), paid),
        pa.concat_tables(step.requests for step in steps).take(places),
    )


def with_earlier(outcomes: Outcomes, earlier: pa.Table) -> Outcomes:
    answers = outcomes.answers
    for name in ("input_tokens", "output_tokens"):
        answers = answers.set_column(
            answers.column_names.index(name), name, pc.add(answers[name].fill_null(0), earlier[name])
        )
    costs, reused = pc.add(outcomes.costs, earlier["cost_usd"]), pc.and_(outcomes.reused, earlier["reused"])
    return outcomes._replace(answers=answers, costs=costs, reused=reused)


def _partition_by_chunk(step: StepAnswers, scratch: Path, savings: Savings) -> ChunkAnswers:
    """Copy each answer to a partition for every chunk that needs it. Each block is read once, in any row order."""
    files, answer_files, learnt = step.files, step.answer_files, False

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
        if found["key"].null_count:
            assert step.has_gaps, "a request has no outcome"
            used, found = used.filter(found["key"].is_valid()), found.filter(found["key"].is_valid())
        savings.add(found, used["rows"])
        blocks.pick(picks, found.append_column("chunk", used["chunk"]))
    for picked, answers in blocks.fetch(picks, [name for name in PICKED.names if name not in _PICKS.names]):
        learnt = learnt or learn_from(step.answer_type, answers)
        columns = [(picked if name in _PICKS.names else answers)[name] for name in PICKED.names]
        by_chunk.add(pa.table(columns, schema=PICKED), picked["chunk"])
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
        self._answers, self._sizes, self._scratch = Spool(PICKED, scratch), Spool(_SIZES, scratch), scratch

    def add(self, answers: pa.Table, chunks: pa.ChunkedArray) -> None:
        self._answers.add(answers, chunks)
        self._sizes.add(pa.table([answers["key"], answer_bytes(answers)], schema=_SIZES), chunks)

    def take(self, chunk: int, keys: pa.ChunkedArray) -> Iterator[tuple[slice, pa.Table]]:
        """Stretches of a chunk's rows, each with an answer for every row. A row with no key has nulls."""
        cuts = stretches(pc.fill_null(rows_for(self._sizes.take(chunk), keys)["bytes"], 0), OUTPUT_ANSWER_BYTES)
        if len(cuts) <= 1:
            yield slice(0, len(keys)), rows_for(self._answers.take(chunk), keys)
            return
        again, wanted = Spool(PICKED, self._scratch), [keys[cut].unique() for cut in cuts]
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
