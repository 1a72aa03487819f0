"""Cuts pending requests into parts, so that no job is over a maximum or under the minimum."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from functools import partial
from itertools import accumulate, pairwise
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.bounds import bound_of, bounds_of
from airflow_provider_llm._core.budget.limits import within
from airflow_provider_llm._core.cache.lookup import Pending
from airflow_provider_llm._core.contract.backend import Limits
from airflow_provider_llm._core.ledger.events import Part, Planned
from airflow_provider_llm._core.planning.packs import Packer, call_starts, unpacked, with_output_bounds
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.tables import StoredTable, write_table

_WINDOW_ROWS = 100_000

BYTES_PER_TOKEN = 4  # typical for English; used for estimates, never for a bound


@dataclass
class PartCutter:
    """Writes each part's index to scratch space, under the part's id."""

    planned: Planned
    scratch: Path
    parts: list[Part] = field(default_factory=list)
    packer: Packer | None = None

    def cut(
        self, pending: Pending, limits: Limits | None, round_: int = 1, canary: int = 0, pack: int = 1
    ) -> list[Part]:
        """With no limits, everything goes on demand. Limits count calls, of up to `pack` rows each."""
        live_calls = max(1, self.planned.settings.policy.rows_per_part // pack)
        canary = min(canary, pending.count)
        rest = pending.count - canary
        # Windows keep memory flat. Each is a whole number of even jobs, so that none ends in a stub.
        per_part = live_calls * pack
        if limits:
            per_part = min(
                limits.max_records * pack, max(_WINDOW_ROWS, limits.max_records, 2 * limits.min_records * pack)
            )
        count, step = -(-rest // per_part), max(1, _WINDOW_ROWS // per_part)
        lengths = [min(n + step, count) * rest // count - n * rest // count for n in range(0, count, step)]
        windows = _windows(pending, [canary, *lengths])
        if pack > 1:
            assert self.packer is not None
            windows = (self.packer.pack(window, pack) for window in windows)
        add = partial(self.add, round_=round_)
        if len(first := next(windows)):
            add(first, live=True, canary=True)
        for window in windows:
            if limits:
                sizes = window["size"].filter(pc.greater(window["size"], 0))
                jobs, leftover = split(sizes.to_pylist(), limits)
                for job in jobs:
                    add(_take(window, job), live=False)
                window = _take(window, leftover)
            calls = len(call_starts(window)) - 1
            for start in range(0, calls, live_calls):
                add(_take(window, range(start, min(calls, start + live_calls))), live=True)
        return self.parts

    def add(self, index: pa.Table, round_: int, *, live: bool, canary: bool = False) -> None:
        is_packed, pack, unseen = "rows" in index.column_names, 1, self.planned.plan.bounds.unseen_tokens
        if is_packed:
            index, pack = with_output_bounds(index, self.planned.plan, self.planned.settings.generation)
        part = Part(
            id=new_id(),
            round=round_,
            live=live,
            canary=canary,
            repair="answer" in index.column_names,
            requests=len(index),
            bytes=pc.sum(index["size"]).as_py(),
            tokens=likely_tokens(index, unseen),
            max_cost_usd=bound_of(self.planned, index, live=live),
            pack=pack,
            packs=len(call_starts(index)) - 1 if is_packed else 0,
            tokens_alone=likely_tokens(unpacked(index), unseen) if is_packed else 0,
        )
        write_table(self.file(part), index if is_packed else index.sort_by("row"))
        self.parts.append(part)

    def divide(self, part: Part, index: pa.Table, calls: int) -> None:
        """Add that many of its calls as one part, and any others as another."""
        border = call_starts(index)[calls]
        for piece in filter(len, (index[:border], index[border:])):
            self.add(piece, part.round, live=part.live, canary=part.canary)

    def fit(self, usd: float, limits: Limits | None, most: int | None = None) -> list[Part]:
        """Keep the parts, and the start of one more, that `usd` and `most` requests allow. Returns the others."""
        parts, self.parts = self.parts, []
        if most is None and all(part.live for part in parts):
            self.parts = self._metered(parts, usd)
            return parts[len(self.parts) :]
        room = most or sum(part.calls for part in parts)
        while parts and parts[0].calls <= room and within(parts[0].max_cost_usd or 0.0, usd):
            self.parts.append(whole := parts.pop(0))
            usd, room = usd - (whole.max_cost_usd or 0.0), room - whole.calls
        if not parts:
            return []
        part, index = parts[0], self.index(parts[0])
        rows = bisect_right(list(accumulate(bounds_of(self.planned, index, live=part.live))), usd + 1e-10)
        count = min(room, part.calls - 1, bisect_right(call_starts(index), rows) - 1)
        least = limits.min_records if limits and not part.live else 1
        if len(parts) == 1 and part.calls >= 2 * least:  # so that the rest still makes a job
            count = min(count, part.calls - least)
        if count < least:
            return parts
        self.divide(part, index, count)
        return [self.parts.pop(), *parts[1:]]

    def _metered(self, parts: list[Part], usd: float) -> list[Part]:
        """Each has its share of the money, unless that would not pay for the very first call."""
        share = usd / sum(part.max_cost_usd or 0.0 for part in parts)
        shares = [share * (part.max_cost_usd or 0.0) for part in parts]
        if shares[0] < self.least_usd(parts[0], None):
            shares = [min(usd, parts[0].max_cost_usd or 0.0)]
        pairs = zip(parts, shares, strict=False)
        return [part.model_copy(update={"max_cost_usd": own, "metered": True}) for part, own in pairs]

    def least_usd(self, part: Part, limits: Limits | None) -> float:
        """The bound of the smallest wave that starts with this part."""
        count = limits.min_records if limits and not part.live else 1
        index = self.index(part)
        return bound_of(self.planned, _take(index, range(min(count, part.calls))), live=part.live) or 0.0

    def index(self, part: Part) -> pa.Table:
        return StoredTable(Location.local(self.file(part)), "").read()

    def file(self, part: Part) -> Path:
        return self.scratch / f"{part.id}.parquet"


def likely_tokens(index: pa.Table, unseen: int) -> int:
    # The allowance for an image can be far above its size.
    text_bytes = pc.max_element_wise(
        pc.min_element_wise(index["size"], pc.subtract(index["max_input_tokens"], unseen)), 0
    )
    return pc.sum(pc.divide(pc.add(text_bytes, BYTES_PER_TOKEN - 1), BYTES_PER_TOKEN)).as_py()


def _take(index: pa.Table, calls: Sequence[int]) -> pa.Table:
    starts = call_starts(index)
    if isinstance(calls, range):
        return index[starts[calls.start] : starts[calls.stop]]
    return index.take(pa.array([row for call in calls for row in range(starts[call], starts[call + 1])], pa.int64()))


def _windows(pending: Pending, lengths: Sequence[int]) -> Iterator[pa.Table]:
    blocks = pending.blocks()
    held = pending.schema.empty_table()
    for length in lengths:
        while len(held) < length:
            held = pa.concat_tables([held, next(blocks)])
        yield held.slice(0, length)
        held = held.slice(length)


def split(sizes: Sequence[int], limits: Limits) -> tuple[list[Sequence[int]], Sequence[int]]:
    """Each job's places in `sizes`, ascending, and those that are too few or too large to make a job."""
    max_bytes = min(limits.max_bytes, (limits.max_tokens or limits.max_bytes) * BYTES_PER_TOKEN)
    ends = list(accumulate(sizes, initial=0))

    def reach(start: int) -> int:
        by_bytes = bisect_right(ends, ends[start] + max_bytes) - 1
        return max(start + 1, min(start + limits.max_records, by_bytes))

    def fits(job: Sequence[int]) -> bool:
        size = ends[job.stop] - ends[job.start] if isinstance(job, range) else sum(sizes[p] for p in job)
        return limits.min_records <= len(job) <= limits.max_records and size <= max_bytes

    # Filling jobs from the end gives their least number, and the earliest place where each may start.
    earliest = [len(sizes)]
    while end := earliest[-1]:
        by_bytes = bisect_left(ends, ends[end] - max_bytes)
        earliest.append(min(end - 1, max(end - limits.max_records, by_bytes)))
    earliest.reverse()
    count = len(earliest) - 1

    cuts = [0]
    for job in range(1, count + 1):
        even = cuts[-1] + -(-(len(sizes) - cuts[-1]) // (count - job + 1))
        cuts.append(min(max(even, earliest[job]), reach(cuts[-1])))
    jobs: list[Sequence[int]] = [range(*cut) for cut in pairwise(cuts)]
    if all(map(fits, jobs)):
        return jobs, []

    # Large requests that lie together starve a job of records; taking them in turn by size spreads them.
    by_size = sorted(range(len(sizes)), key=sizes.__getitem__)
    for stride in range(count, min(2 * count, len(sizes) // limits.min_records) + 1):
        spread: list[Sequence[int]] = [sorted(by_size[job::stride]) for job in range(stride)]
        if all(map(fits, spread)):
            return spread, []

    full: list[Sequence[int]] = [range(*cut) for cut in pairwise(earliest)]
    return [job for job in full if fits(job)], [place for job in full if not fits(job) for place in job]
