"""Finds good answers to the same requests in other caches, under the keys that the requests had there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT, AnswerBlocks, Segment
from airflow_provider_llm._core.contract.requests import repeat_key, request_key
from airflow_provider_llm._core.parsing.types import AnswerType
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import KEY, TableWriter, is_first, rows_for

# A request's key today, the digest of other settings, and the key that it has under those.
LOANS = pa.schema([("key", KEY), ("lender", pa.string()), ("lent_key", KEY)])
BORROWED = pa.schema([*SEGMENT, *list(LOANS)[1:]])
_ASKED = pa.schema([("key", KEY), ("today", KEY), ("lender", pa.string())])
_STORED = pa.schema([("key", KEY), ("rank", pa.float64()), ("address", pa.int64())])
_OFFERS = pa.schema([*LOANS, *list(_STORED)[1:]])
_KEYS = pa.schema([("key", KEY)])
_AGES = 1e10  # more than any time


@dataclass(frozen=True)
class Reach:
    """When an answer must have been given, to be borrowed."""

    since: float
    # What this run could borrow each time it finished. The earliest comes first, so that a clear changes no answer.
    seen_before: tuple[tuple[float, float], ...] = ()

    def ranked(self, stored: pa.Table) -> pa.Table:
        at = stored["answered_at"]
        rank = pc.if_else(pc.greater_equal(at, self.since), at, None)
        for merit, (start, end) in enumerate(reversed(self.seen_before), 1):
            seen = pc.and_(pc.greater_equal(at, start), pc.less_equal(at, end))
            rank = pc.if_else(seen, pc.add(at, merit * _AGES), rank)
        return stored.append_column("rank", rank).filter(pc.and_(pc.equal(stored["status"], "ok"), rank.is_valid()))


def keys_elsewhere(files: PlanFiles, wanted: Iterable[pa.Table], digests: Sequence[str]) -> Iterator[pa.Table]:
    """For `wanted` requests, in row order: a table for each of the other settings, a stretch of rows at a time."""
    repeats: dict[bytes, int] = {}
    for keys, texts in _texts(files, wanted):
        lent: dict[str, list[bytes]] = {digest: [] for digest in digests}
        for key, system, content, is_text in zip(*(c.to_pylist() for c in (keys, *texts.columns)), strict=True):
            encoded, occurrence = content.encode(), 0
            if (first := request_key(files.plan.settings_digest, system, encoded, is_text=is_text)) != key:
                # A further sample takes only the same sample of other settings, so that samples stay distinct.
                later = range(repeats.get(first, 0) + 1, files.plan.rows)
                occurrence = repeats[first] = next(n for n in later if repeat_key(first, n) == key)
            for digest, found in lent.items():
                there = request_key(digest, system, encoded, is_text=is_text)
                found.append(repeat_key(there, occurrence) if occurrence else there)
        for digest, found in lent.items():
            yield pa.table([pa.array(found, KEY), keys, pa.repeat(digest, len(found))], schema=_ASKED)


def _texts(files: PlanFiles, wanted: Iterable[pa.Table]) -> Iterator[tuple[pa.ChunkedArray, pa.Table]]:
    for block in wanted:
        start = 0
        for chunk, length in enumerate(files.plan.chunk_rows):
            places = pc.subtract(block["row"], start)
            within = pc.and_(pc.greater_equal(places, 0), pc.less(places, length))
            if pc.any(within).as_py():
                texts = files.requests(chunk, ["system", "content", "is_text"])
                yield block["key"].filter(within), texts.take(places.filter(within))
            start += length


def borrow(
    asked: Iterable[pa.Table],
    count: int,
    segments: Mapping[str, Sequence[Segment]],
    reach: Reach,
    answer_type: AnswerType,
    scratch: Path,
) -> tuple[Path, int]:
    """Write the newest answer that passes `answer_type` for each of `count` requests, in the form of `BORROWED`."""
    blocks, every = AnswerBlocks(), [segment for some in segments.values() for segment in some]
    partitions, own_partitions = (
        partitions_for(count * len(segments) + sum(segment.rows for segment in every)),
        partitions_for(4 * count),
    )
    scanned = (table for segment in every for table in blocks.scan(segment, ["key", "status", "answered_at"]))
    stored = Spool(_STORED, scratch).add_by_key(map(reach.ranked, scanned), partitions)
    matches = (
        _offers(keys, stored.take(partition))
        for partition, keys in Spool(_ASKED, scratch).add_by_key(asked, partitions)
    )
    offers, taken = Spool(_OFFERS, scratch).add_by_key(matches, own_partitions), Spool(_KEYS, scratch)
    with TableWriter(scratch / f"borrowed-{new_id()}.parquet", BORROWED) as writer:
        while offers.rows:
            picks, spare = Spool(_OFFERS, scratch), Spool(_OFFERS, scratch)
            for partition, offered in offers:
                best, rest = _best(offered, taken.take(partition))
                blocks.pick(picks, best)
                spare.add_by_key([rest], own_partitions)
            for picked, answers in blocks.fetch(picks):
                passes = pa.array([answer_type.problem(text) is None for text in answers["text"].to_pylist()])
                columns = [picked["key"], pa.nulls(len(picked), pa.int64()), *answers.columns[2:]]
                good = pa.table([*columns, picked["lender"], picked["lent_key"]], schema=BORROWED).filter(passes)
                writer.write(good)
                taken.add_by_key([good.select(["key"])], own_partitions)
            offers = spare
    return writer.file, writer.rows


def _offers(asked: pa.Table, stored: pa.Table) -> pa.Table:
    found = rows_for(asked, stored["key"])
    offers = pa.table([found["today"], found["lender"], *stored.columns], schema=_OFFERS)
    return offers.filter(offers["key"].is_valid())


def _best(offers: pa.Table, taken: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The best offer for each request that has no answer yet, and its others."""
    offers = offers.filter(pc.invert(pc.is_in(offers["key"], taken["key"].combine_chunks())))
    offers = offers.sort_by([("rank", "descending"), ("address", "descending")])
    keys = offers["key"].combine_chunks()
    first = is_first(keys)
    return offers.filter(first), offers.filter(pc.invert(first))
