"""Which stored outcomes a pass may take for its own, and which of several it prefers. No I/O."""

from __future__ import annotations

from dataclasses import dataclass
from functools import reduce
from typing import Self

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, UNKNOWN_FINISH
from airflow_provider_llm._core.ledger.state import Pass, State

NARROW = ("key", "status", "error_code", "final", "answered_at", "max_tokens", "wire", "buyer", "agreement")
CANDIDATES = pa.schema([("key", pa.binary(16)), ("ok", pa.bool_()), ("rank", pa.float64()), ("address", pa.int64())])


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

    @classmethod
    def of(cls, state: State) -> Self:
        current = state.current
        alike = [p for p in state.passes if p.planned.plan.settings_digest == current.planned.plan.settings_digest]
        retried = [p for p in alike if p is current or current.by.is_retry_of(p.by)]
        awaited = {pass_id for p in retried for turn in p.turns for pass_id, _ in turn.rounds[0].holders}
        return cls(
            own_buyers=_buyers(state, alike),
            seen_before=tuple((oldest_reused(p), p.ended_at) for p in alike if p.receipt and p.policy.reuse),
            since=oldest_reused(current),
            failures_of=_buyers(state, retried) | awaited if current.policy.retry_failed else None,
            max_tokens=current.planned.settings.generation.max_tokens,
            wire=current.planned.wire,
            min_agreement=current.policy.min_agreement or 1.0,
            predicted_before=state.passes[0].started_at,
        )

    def candidates(self, stored: pa.Table, *, own: bool = False) -> pa.Table:
        """Of rows with the `NARROW` columns and an address, those that may do. A higher rank is better.

        A cut-off stands until max_tokens rises or, if the server's context caused it, until `wire` changes.
        A rejection stands until max_tokens falls or `wire` changes, since either may have been its cause.
        """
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
        table = pa.table(
            [stored["key"], ok, pc.add(pc.multiply(merit, 1e10), at), stored["address"]], schema=CANDIDATES
        )
        return table.filter(pc.and_(may_do, pc.or_(seen, pc.greater_equal(at, self.since))))

    def failure_stands(self, stored: pa.Table) -> pa.ChunkedArray:
        if self.failures_of is None:
            return stored["final"]
        return pc.and_(stored["final"], _among(stored["buyer"], self.failures_of))


def oldest_reused(owner: Pass) -> float:
    if not owner.policy.reuse:
        return float("inf")
    return owner.started_at - owner.policy.reuse_for.total_seconds() if owner.policy.reuse_for else 0.0


def _buyers(state: State, passes: list[Pass]) -> frozenset[str]:
    ids = {owner.id for owner in passes}
    return frozenset(ids | {part_id for part_id, part in state.parts.items() if part.owner.id in ids})


def _among(buyers: pa.ChunkedArray, ids: frozenset[str]) -> pa.ChunkedArray:
    return pc.is_in(buyers, pa.array(list(ids), pa.string()))
