"""Answers as they are stored: Parquet files that hold what the model said, and no prompt."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from operator import attrgetter
from pathlib import Path
from typing import Self

import msgspec
import pyarrow as pa
import pyarrow.compute as pc
from msgspec.structs import replace

from airflow_provider_llm._core.contract.prices import Rate
from airflow_provider_llm._core.contract.results import (
    SERVER_CONTEXT,
    UNKNOWN_FINISH,
    Result,
    about_the_row,
    as_float32,
)
from airflow_provider_llm._core.ledger.events import Planned, Totals
from airflow_provider_llm._core.ledger.state import PartState
from airflow_provider_llm._core.parsing.judge import Judge
from airflow_provider_llm._core.parsing.packs import rows_of
from airflow_provider_llm._core.parsing.types import Invalid
from airflow_provider_llm._core.planning.packs import call_starts
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.spool import Spool
from airflow_provider_llm._core.storage.tables import (
    BLOCK_BYTES,
    BLOCK_ROWS,
    KEY,
    StoredTable,
    TableWriter,
    numbers,
    stretches,
)

SEGMENT = pa.schema(
    [
        ("key", KEY),
        ("row", pa.int64()),  # the row that paid, in the plan that bought it
        ("status", pa.string()),
        ("text", pa.string()),
        ("data", pa.binary()),  # an embedding as float32, a file, or the findings behind a prediction
        ("error", pa.string()),
        ("error_code", pa.string()),
        ("model", pa.string()),
        ("input_tokens", pa.int64()),
        ("output_tokens", pa.int64()),
        ("cost_usd", pa.float64()),
        ("cache_read_tokens", pa.int64()),
        ("cache_write_tokens", pa.int64()),
        ("cache_saved_usd", pa.float64()),
        ("retry", pa.bool_()),  # another round could do better
        ("final", pa.bool_()),  # later runs take it as this request's outcome
        ("answered_at", pa.float64()),
        ("max_tokens", pa.int64()),
        ("wire", pa.string()),
        ("buyer", pa.string()),  # the pass that paid
        ("agreement", pa.float64()),  # the min_agreement under which a prediction was made
    ]
)
# Error codes of requests that may have been billed, though no answer arrived.
NO_REPLY, BAD_REPLY = "no_reply", "bad_reply"
# In place of an error code, for a last round's answer that was collected by a run which could not check it.
UNJUDGED = "unjudged"
_CACHE = ("cache_read_tokens", "cache_write_tokens", "cache_saved_usd")
_Bill = tuple[float | None, float | None]  # the cost, and what the prompt cache saved of it
PACKED, ALONE = "+packed-", "+alone-"
_OTHER_BYTES = 150  # of a row, beside its answer


@dataclass(frozen=True)
class Segment:
    """One file of answers. `only` narrows `blocks` to those that can hold what is looked for."""

    file: Location
    rows: int = 0  # where it is known
    only: tuple[int, ...] | None = None

    def read(self, columns: Sequence[str] = SEGMENT.names) -> pa.Table:
        return pa.concat_tables([*self.blocks(columns), SEGMENT.empty_table().select(columns)])

    def blocks(self, columns: Sequence[str] = SEGMENT.names, only: Sequence[int] | None = None) -> Iterator[pa.Table]:
        stored = StoredTable(self.file, "Restore it. Or delete it, and its answers are bought again.")
        for block in stored.blocks(columns, self.only if only is None else only):
            yield block.select(columns)


class _Line(msgspec.Struct, gc=False):
    """A row of a segment that is not written yet."""

    place: int  # in the part
    result: Result
    data: bytes | None
    cost_usd: float | None
    cache_saved_usd: float | None
    retry: bool = False
    final: bool = True


class SegmentWriter:
    """Judges and prices the results of one part, and writes them to a local file."""

    def __init__(self, file: Path, part: PartState, index: pa.Table, judge: Judge | None, now: float) -> None:
        planned = part.owner.planned
        self.file = file
        self._index = index
        self._starts = call_starts(index)
        self._sizes = index["size_alone"].to_pylist() if part.part.packs else None
        self._tariff, self._typed = (
            planned.tariff.price(live=True),
            planned.settings.generation.output_schema is not None,
        )
        self._judge = judge
        self._bill = partial(planned.tariff.bill, service=planned.settings.target.service, live=part.part.live)
        self._model = planned.settings.target.model
        self._last_round = part.part.round >= planned.settings.policy.max_rounds and not part.part.packs
        self._constants = {
            "answered_at": now,
            "max_tokens": None if planned.plan.has_raw_bodies else planned.settings.generation.max_tokens,
            "wire": wire_of(planned, packed=bool(part.part.packs)),
            "buyer": planned.pass_id,
            "agreement": None,
        }
        self._writer = TableWriter(file, SEGMENT)
        self._lines: list[_Line] = []
        self._held_bytes = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._flush()
        self._writer.__exit__()

    def add(self, call: int, result: Result) -> None:
        data, bill = stored_data(result), self._bill(result)
        if self._sizes:
            start, end = self._starts[call : call + 2]
            rows = rows_of(result, self._sizes[start:end], typed=self._typed)
            shares = zip(range(start, end), rows, self._shares(bill, rows), strict=True)
            self._lines += (_Line(place, row, None, *share) for place, row, share in shares)
        else:
            result.body = result.embedding = None  # a block of them would fill memory
            self._lines.append(_Line(call, result, data, *bill))
        self._held_bytes += len(result.text or data or "")
        if len(self._lines) >= BLOCK_ROWS or self._held_bytes >= BLOCK_BYTES:
            self._flush()

    def _shares(self, bill: _Bill, rows: list[Result]) -> list[_Bill]:
        """A pack is priced whole, since its tier and its cache are the request's."""
        rate = self._tariff.rates[0] if self._tariff else Rate(input=0, output=0)
        weights = [(row.input_tokens or 0) * rate.input + (row.output_tokens or 0) * rate.output for row in rows]
        whole, (cost, saved) = sum(weights), bill
        shares = [weight / whole if whole else 1 / len(rows) for weight in weights]
        return [(cost and cost * share, saved and saved * share) for share in shares]

    def _flush(self) -> None:
        if not (lines := self._lines):
            return
        requests = self._index.take(pa.array([line.place for line in lines], pa.int64()))
        problems = self._problems(requests["key"])
        for at, line in enumerate(lines):
            if (problem := problems.get(at)) or line.result.status != "ok":
                self._mark_failure(line, problem)
            elif self._last_round and not self._judge:
                line.result = replace(line.result, error_code=UNJUDGED)
        results = [line.result for line in lines]
        columns = {name: requests[name] for name in ("key", "row")}
        columns["model"] = pa.array([result.model or self._model for result in results], pa.string())
        for name, value in self._constants.items():
            columns[name] = pa.repeat(pa.scalar(value, SEGMENT.field(name).type), len(lines))
        for field in (field for field in SEGMENT if field.name not in columns):
            holders = lines if field.name in _Line.__struct_fields__ else results
            columns[field.name] = pa.array(list(map(attrgetter(field.name), holders)), field.type)
        self._writer.write(pa.table(columns, schema=SEGMENT))
        self._lines, self._held_bytes = [], 0

    def _problems(self, keys: pa.ChunkedArray) -> dict[int, Invalid | None]:
        if not self._judge:
            return {}
        payload = attrgetter("result.text" if self._judge.answer_type.payload == "text" else "data")
        finished = {at: payload(line) for at, line in enumerate(self._lines) if line.result.status == "ok"}
        problems = self._judge.problems(keys.take(pa.array(finished, pa.int64())), list(finished.values()))
        return dict(zip(finished, problems, strict=True))

    def _mark_failure(self, line: _Line, problem: Invalid | None) -> None:
        # Without a validator's own words, which may quote a row. They are had again whenever they are needed.
        line.result = result = replace(line.result, status="invalid", error=str(problem)) if problem else line.result
        if result.status != "error":
            line.retry = result.status == "invalid"
            line.final = not line.retry or self._last_round
            return
        line.retry = result.retryable and result.error_code not in (SERVER_CONTEXT, UNKNOWN_FINISH)
        line.final = not line.retry and is_remembered(result.error_code, result.error)
        # A repair that is turned down, as too long perhaps, says nothing of the row's own request.
        is_repair = "answer" in self._index.column_names
        if not line.retry and is_repair and (failed := self._index["answer"][line.place].as_py()):
            line.result, line.final = replace(result, status="invalid", text=failed, error=None), True


def wire_of(planned: Planned, *, packed: bool) -> str:
    """In a run that packs rows, it also says how an answer was had, and under which rows_per_request."""
    rows = planned.settings.policy.rows_per_request
    return planned.wire + f"{PACKED if packed else ALONE}{rows}" * (rows > 1)


def is_remembered(code: str | None, message: str | None) -> bool:
    """Whether later runs take an error as the outcome. An unknown finish was billed, and a context can be raised."""
    return code == UNKNOWN_FINISH or (code != SERVER_CONTEXT and about_the_row(code, message))


def stored_data(result: Result) -> bytes | None:
    if isinstance(result.body, bytes):
        return result.body
    return as_float32(result.embedding) if result.embedding else None


def answer_bytes(answers: pa.Table) -> pa.ChunkedArray:
    """About the memory that each row takes."""
    lengths = (pc.binary_length(answers[name]).cast(pa.int64()).fill_null(0) for name in ("text", "data", "error"))
    return reduce(pc.add, lengths, _OTHER_BYTES)


def totals_of(segment: Path) -> Totals:
    table = Segment(Location.local(segment)).read(["status", "input_tokens", "output_tokens", "cost_usd", *_CACHE])
    return totals_in(table).model_copy(update={name: pc.sum(table[name], min_count=0).as_py() for name in _CACHE})


def totals_in(table: pa.Table) -> Totals:
    return Totals(
        counts=Counter({line["values"]: line["counts"] for line in table["status"].value_counts().to_pylist()}),
        input_tokens=pc.sum(table["input_tokens"], min_count=0).as_py(),
        output_tokens=pc.sum(table["output_tokens"], min_count=0).as_py(),
        cost_usd=pc.sum(table["cost_usd"], min_count=0, skip_nulls=False).as_py(),
    )


class AnswerBlocks:
    """Finds answers in two steps: a join over the narrow columns, then only the blocks that hold a hit."""

    _BLOCK = 1 << 24  # an address is block * _BLOCK + place

    def __init__(self) -> None:
        self._blocks: list[tuple[Segment, int]] = []

    def scan(self, segment: Segment, columns: Sequence[str]) -> Iterator[pa.Table]:
        """With an `address` column. Addresses ascend in the order of scanning."""
        for place, table in enumerate(segment.blocks(columns)):
            address = len(self._blocks) * self._BLOCK
            self._blocks.append((segment, place if segment.only is None else segment.only[place]))
            yield table.append_column("address", numbers(address, len(table)))

    def pick(self, picks: Spool, table: pa.Table) -> None:
        """Note rows whose `address` is to be fetched."""
        picks.add(table, pc.divide(table["address"], self._BLOCK))

    def fetch(self, picks: Spool, columns: Sequence[str] = SEGMENT.names) -> Iterator[tuple[pa.Table, pa.Table]]:
        """A stretch of picks at a time, with the answers that they point to."""
        for block, picked in picks:
            segment, group = self._blocks[block]
            [answers] = segment.blocks(columns, [group])
            picked = picked.sort_by("address")
            places = pc.subtract(picked["address"], block * self._BLOCK)
            for cut in stretches(answer_bytes(answers).take(places), BLOCK_BYTES):  # an answer can be picked many times
                yield picked[cut], answers.take(places[cut])
