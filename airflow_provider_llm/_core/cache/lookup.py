"""Sets a plan against the stored answers: what is reused, and what is left to send."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial, reduce
from pathlib import Path
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import Catalog
from airflow_provider_llm._core.cache.files import (
    ALONE,
    PACKED,
    SEGMENT,
    UNJUDGED,
    AnswerBlocks,
    Segment,
    is_remembered,
)
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.results import PREDICTED, SERVER_CONTEXT, UNKNOWN_FINISH
from airflow_provider_llm._core.ledger.state import Pass, State
from airflow_provider_llm._core.parsing.judge import Judge
from airflow_provider_llm._core.planning.plan import INDEX, PlanFiles
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, has_key_in, key_tags, partitions_for
from airflow_provider_llm._core.storage.tables import KEY, StoredTable, TableWriter, is_first, rows_for

KEYS = pa.schema([("key", KEY)])
_ROWS_SORTED_TOGETHER = 200_000
MOST_TAGS = 100_000  # with more, nearly every block would be read anyway

NARROW = ("key", "status", "error_code", "final", "answered_at", "max_tokens", "wire", "buyer", "agreement")
# A stored outcome that may serve a request. Of several, the one of highest rank is tried first.
CANDIDATES = pa.schema([("key", KEY), ("rank", pa.float64()), ("address", pa.int64())])
_MATCHES = pa.schema([*INDEX, *list(CANDIDATES)[1:]])
AGES = 1e10  # more than any time, so that a rank can put merit before age
_GOOD = 16  # the merit of a good answer, which comes first however many failures are newer

# Takes the keys of requests and their stored outcomes. Gives those as they count today, and which are usable.
Verdicts = Callable[[pa.ChunkedArray, pa.Table], tuple[pa.Table, pa.Array]]


@dataclass(frozen=True)
class Pending:
    """A local file of requests to send, in row order."""

    file: Path
    count: int
    schema: pa.Schema = INDEX

    def blocks(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        return StoredTable(Location.local(self.file), "").blocks(columns)

    def keys(self) -> pa.Array:
        """All of them, in memory."""
        return StoredTable(Location.local(self.file), "").read(["key"])["key"].combine_chunks()

    def without(self, keys: pa.Array, scratch: Path) -> Pending:
        wanted, rest, start = pc.invert(pc.is_in(self.keys(), keys)), PendingWriter(scratch, self.schema), 0
        for block in self.blocks():
            rest.add(block.filter(wanted.slice(start, len(block))))
            start += len(block)
        return rest.close()


@dataclass(frozen=True)
class Lookup:
    pending: Pending
    reused_file: Path
    reused: int  # distinct requests
    reused_failures: int


class PendingWriter:
    """Takes requests in any order."""

    def __init__(self, scratch: Path, schema: pa.Schema = INDEX) -> None:
        self._spool, self._file = Spool(schema, scratch), scratch / f"pending-{new_id()}.parquet"

    def add(self, requests: pa.Table) -> None:
        self._spool.add(requests, pc.divide(requests["row"], _ROWS_SORTED_TOGETHER))

    def close(self) -> Pending:
        with TableWriter(self._file, self._spool.schema) as writer:
            for _, requests in self._spool:
                writer.write(requests.sort_by("row"))
        return Pending(writer.file, writer.rows, self._spool.schema)


def tags_of(files: PlanFiles) -> pa.Array | None:
    """What a cache needs to pass over the blocks that a small plan has no use for."""
    if files.plan.rows > MOST_TAGS:
        return None
    return pa.concat_arrays([key_tags(table["key"]) for table in files.keyed(["key"])])


def segments_of(cache: Cache, catalog: Catalog, tags: pa.Array | None = None) -> list[Segment]:
    return [segment for file in catalog.answers if (segment := cache.narrowed(file, tags)).only != ()]


def look_up(
    files: PlanFiles,
    visibility: Visibility,
    judge: Judge,
    *,
    settled: Iterable[pa.Table],
    own: Sequence[Segment],
    shared: Sequence[Segment],
    scratch: Path,
) -> Lookup:
    """`settled` are the keys for which this pass has its outcome. `own` hold what this run bought or reused before."""
    blocks, partitions = AnswerBlocks(), partitions_for(files.plan.rows + sum(segment.rows for segment in shared))
    wanted = Spool(INDEX, scratch).add_by_key(files.keyed(INDEX.names), partitions)
    done, stored = Spool(KEYS, scratch).add_by_key(settled, partitions), Spool(CANDIDATES, scratch)
    for segments, is_own in ((own, True), (shared, False)):
        tables = (table for segment in segments for table in blocks.scan(segment, NARROW))
        stored.add_by_key((visibility.candidates(table, own=is_own) for table in tables), partitions)
    pending, failures = PendingWriter(scratch), 0

    def matches() -> Iterator[pa.Table]:
        for partition, requests in wanted:
            requests, candidates = _distinct(requests, done.take(partition)), stored.take(partition)
            pending.add(requests.filter(pc.invert(has_key_in(requests, candidates))))
            yield _unreplaced(matched(requests, candidates, _MATCHES))

    verdicts = partial(_judged, judge=judge, visibility=visibility)
    with TableWriter(scratch / f"reused-{new_id()}.parquet", SEGMENT) as reused:
        for _, answers in best_usable(matches(), _MATCHES, partitions, blocks, verdicts, scratch, on_none=pending.add):
            failures += pc.sum(is_failure(answers), min_count=0).as_py()
            reused.write(answers)
    return Lookup(pending.close(), reused.file, reused.rows, failures)


def _unreplaced(matches: pa.Table) -> pa.Table:
    """Each key's best good answer and its best failure. What reuse=False has replaced must not return."""
    good = pc.greater_equal(matches["rank"], _GOOD * AGES)
    return pa.concat_tables(best_per_key(matches.filter(some))[0] for some in (good, pc.invert(good)))


def best_per_key(matches: pa.Table) -> tuple[pa.Table, pa.Table]:
    """And the others."""
    matches = matches.sort_by([("rank", "descending"), ("address", "descending")])
    best = is_first(matches["key"].combine_chunks())
    return matches.filter(best), matches.filter(pc.invert(best))


def matched(requests: pa.Table, candidates: pa.Table, schema: pa.Schema) -> pa.Table:
    """A row for each candidate whose key is a request's."""
    found = rows_for(requests, candidates["key"])
    return pa.table([*found.columns, *candidates.columns[1:]], schema=schema).filter(found["key"].is_valid())


def best_usable(
    matches: Iterable[pa.Table],
    schema: pa.Schema,
    partitions: int,
    blocks: AnswerBlocks,
    judge: Verdicts,
    scratch: Path,
    on_none: Callable[[pa.Table], None] = lambda requests: None,
) -> Iterator[tuple[pa.Table, pa.Table]]:
    """Each key's best match that `judge` accepts, with its outcome. One table of `matches` holds all of a key's."""
    while True:
        picks, spare, rejected = (Spool(schema, scratch) for _ in range(3))
        for table in matches:
            best, others = best_per_key(table)
            blocks.pick(picks, best)
            spare.add_by_key([others], partitions)
        for picked, answers in blocks.fetch(picks):
            answers, usable = judge(picked["key"], answers.set_column(1, "row", pa.nulls(len(answers), pa.int64())))
            yield picked.filter(usable), answers.filter(usable)
            rejected.add_by_key([picked.filter(pc.invert(usable))], partitions)
        if not rejected.rows:
            return
        matches = _next_best(rejected, spare, on_none)


def _next_best(rejected: Spool, spare: Spool, on_none: Callable[[pa.Table], None]) -> Iterator[pa.Table]:
    for requests, others in rejected.join(spare):
        on_none(requests.filter(pc.invert(has_key_in(requests, others))))
        yield others.filter(has_key_in(others, requests))


def is_failure(answers: pa.Table) -> pa.ChunkedArray:
    return pc.invert(pc.is_in(answers["status"], pa.array(["ok", PREDICTED])))


def _distinct(requests: pa.Table, done: pa.Table) -> pa.Table:
    """The first row of each request that is not done."""
    return requests.filter(pc.and_not(is_first(requests["key"].combine_chunks()), has_key_in(requests, done)))


def _judged(
    keys: pa.ChunkedArray, answers: pa.Table, judge: Judge, visibility: Visibility
) -> tuple[pa.Table, pa.Array]:
    """Judge the answers again: a validator can change while the schema, and so the key, stays."""
    status, payloads = answers["status"], answers[judge.answer_type.payload]
    finished = pc.is_in(status, pa.array(["ok", "invalid", PREDICTED])).combine_chunks()
    problems = judge.problems(keys.filter(finished), payloads.filter(finished).to_pylist())
    good = pc.replace_with_mask(finished, finished, pa.array([one is None for one in problems], pa.bool_()))
    never_good = pc.or_(pc.equal(status, "invalid"), pc.equal(answers["error_code"], UNJUDGED).fill_null(False))
    still_invalid = pc.and_(never_good, visibility.failure_stands(answers))
    usable = pc.if_else(finished, pc.or_(good, still_invalid), True).combine_chunks()
    is_error = pc.equal(status, "error").combine_chunks()
    errors = answers.select(["error_code", "error"]).filter(is_error).to_pylist()
    stand = pa.array([is_remembered(error["error_code"], error["error"]) for error in errors], pa.bool_())
    status = pc.if_else(never_good, pc.if_else(good, "ok", "invalid"), status)
    return answers.set_column(2, "status", status), pc.replace_with_mask(usable, is_error, stand)


@dataclass(frozen=True)
class Visibility:
    own_buyers: frozenset[str]  # no setting hides what this run bought
    seen_before: tuple[tuple[float, float], ...]  # or what its finished passes could reuse, from one time to another
    since: float  # for all other answers
    # With retry_failed, failures stand only if these bought them: else each retry would buy them once more.
    failures_of: frozenset[str] | None
    max_tokens: int
    wire: str
    min_agreement: float = 1.0  # a prediction serves if it was made under this promise or a stricter one
    # The rows that a promise counts are fixed at the first try, so another run's later predictions do not serve.
    predicted_before: float = 0.0
    takes_packed: bool = True
    only_packs_of: int | None = None  # a variant is never judged on the answers of another pack size

    @classmethod
    def of(cls, state: State, *, is_judged: bool = False) -> Self:
        current, rows = state.current, state.current.policy.rows_per_request
        alike = [p for p in state.passes if p.planned.plan.settings_digest == current.planned.plan.settings_digest]
        retried = [p for p in alike if p is current or current.by.is_retry_of(p.by)]
        awaited = {pass_id for p in retried for turn in p.turns for pass_id, _ in turn.rounds[0].holders}
        return cls(
            own_buyers=frozenset(p.id for p in alike),
            seen_before=tuple((oldest_reused(p), p.ended_at) for p in alike if p.receipt and p.policy.reuse),
            since=oldest_reused(current),
            failures_of=frozenset(p.id for p in retried) | awaited if current.policy.retry_failed else None,
            max_tokens=current.planned.settings.generation.max_tokens,
            wire=current.planned.wire,
            min_agreement=current.policy.min_agreement or 1.0,
            predicted_before=state.passes[0].started_at,
            takes_packed=rows > 1 or current.policy.reuse == "any",
            only_packs_of=rows if is_judged else None,
        )

    def candidates(self, stored: pa.Table, *, own: bool = False) -> pa.Table:
        """Of rows with the `NARROW` columns and an address, those that may do. A higher rank is better.

        A cut-off stands until max_tokens rises or, if the server's context caused it, until `wire` changes.
        A rejection stands until max_tokens falls or `wire` changes, since either may have been its cause.
        """
        stored = self._of_our_packs(stored)
        status, at, max_tokens = stored["status"], stored["answered_at"], stored["max_tokens"]
        ours = pc.or_(_among(stored["buyer"], self.own_buyers), own)
        periods = (pc.and_(pc.greater_equal(at, start), pc.less_equal(at, end)) for start, end in self.seen_before)
        seen = reduce(pc.or_, periods, ours)
        ok, error = pc.equal(status, "ok"), pc.equal(status, "error")
        code, rewired = stored["error_code"].fill_null(""), pc.not_equal(stored["wire"], self.wire)
        roomier = pc.if_else(pc.equal(code, SERVER_CONTEXT), rewired, pc.less(max_tokens, self.max_tokens))
        outgrown = pc.and_(pc.equal(status, "truncated"), roomier.fill_null(False))
        rejected = pc.and_(error, pc.not_equal(code, UNKNOWN_FINISH))
        changed = pc.or_(pc.fill_null(pc.greater(max_tokens, self.max_tokens), False), rewired)
        stands = pc.and_not(self.failure_stands(stored), pc.or_(outgrown, pc.and_(rejected, changed)))
        sure_enough = pc.fill_null(pc.greater_equal(stored["agreement"], self.min_agreement), False)
        predicted = pc.and_(sure_enough, pc.or_(ours, pc.less_equal(at, self.predicted_before)))
        # Today's output_type may accept what was invalid.
        may_do = reduce(pc.or_, [ok, pc.equal(status, "invalid"), stands, predicted])
        merits = [stored["final"], pc.invert(error), ours, seen]
        merit = reduce(lambda sum_, flag: pc.add(pc.multiply(sum_, 2), flag.cast(pa.float64())), merits, 0.0)
        merit = pc.if_else(ok, pc.add(merit, _GOOD), merit)
        table = pa.table([stored["key"], pc.add(pc.multiply(merit, AGES), at), stored["address"]], schema=CANDIDATES)
        return table.filter(pc.and_(may_do, pc.or_(seen, pc.greater_equal(at, self.since))))

    def _of_our_packs(self, stored: pa.Table) -> pa.Table:
        """With the plain `wire`."""

        def serves(mark: str) -> bool:
            if self.only_packs_of:
                return mark in (
                    [f"{how}{self.only_packs_of}" for how in (PACKED, ALONE)] if self.only_packs_of > 1 else [""]
                )
            return self.takes_packed or not mark.startswith(PACKED)

        wires = stored["wire"].fill_null("")
        distinct = wires.unique()
        marks = [
            next((wire[wire.index(how) :] for how in (PACKED, ALONE) if how in wire), "")
            for wire in distinct.to_pylist()
        ]
        if not any(marks) and serves(""):
            return stored
        plain = pa.array(
            [wire.removesuffix(mark) for wire, mark in zip(distinct.to_pylist(), marks, strict=True)], pa.string()
        )
        places = pc.index_in(wires, distinct)
        stored = stored.set_column(stored.column_names.index("wire"), "wire", plain.take(places))
        return stored.filter(pa.array(map(serves, marks), pa.bool_()).take(places))

    def failure_stands(self, stored: pa.Table) -> pa.ChunkedArray:
        if self.failures_of is None:
            return stored["final"]
        return pc.and_(stored["final"], _among(stored["buyer"], self.failures_of))


def oldest_reused(owner: Pass) -> float:
    if not owner.policy.reuse:
        return float("inf")
    return owner.started_at - owner.policy.reuse_for.total_seconds() if owner.policy.reuse_for else 0.0


def _among(buyers: pa.ChunkedArray, ids: frozenset[str]) -> pa.ChunkedArray:
    return pc.is_in(buyers, pa.array(list(ids), pa.string()))
