"""Finds good answers to the same requests in other caches, under the keys that the requests had there."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT, AnswerBlocks, Segment
from airflow_provider_llm._core.cache.lookup import AGES, CANDIDATES, best_usable, matched
from airflow_provider_llm._core.contract.requests import repeat_key, request_key
from airflow_provider_llm._core.parsing.judge import Judge
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import KEY, TableWriter

# A request's key today, the digest of other settings, and the key that it has under those.
ORIGINS = pa.schema([("key", KEY), ("lender", pa.string()), ("lent_key", KEY)])
EARLIER_ANSWERS = pa.schema([*SEGMENT, *list(ORIGINS)[1:]])
_ASKED = pa.schema([("key", KEY), ("today", KEY), ("lender", pa.string())])
_MATCHES = pa.schema([("lent_key", KEY), ("key", KEY), ("lender", pa.string()), *list(CANDIDATES)[1:]])


@dataclass(frozen=True)
class Window:
    """When an answer must have been given, to be taken."""

    since: float
    # What this run could take each time it finished. The earliest comes first, so that a clear changes no answer.
    seen_before: tuple[tuple[float, float], ...] = ()

    def ranked(self, stored: pa.Table) -> pa.Table:
        at = stored["answered_at"]
        rank = pc.if_else(pc.greater_equal(at, self.since), at, None)
        for merit, (start, end) in enumerate(reversed(self.seen_before), 1):
            seen = pc.and_(pc.greater_equal(at, start), pc.less_equal(at, end))
            rank = pc.if_else(seen, pc.add(at, merit * AGES), rank)
        return stored.append_column("rank", rank).filter(pc.and_(pc.equal(stored["status"], "ok"), rank.is_valid()))


def keys_elsewhere(files: PlanFiles, wanted: Iterable[pa.Table], digests: Sequence[str]) -> Iterator[pa.Table]:
    """For `wanted` requests, in row order: a table for each of the other settings, a stretch of rows at a time."""
    repeats: dict[bytes, int] = {}
    for keys, texts in _texts(files, wanted):
        others: dict[str, list[bytes]] = {digest: [] for digest in digests}
        for key, system, content, is_text in zip(*(c.to_pylist() for c in (keys, *texts.columns)), strict=True):
            encoded, occurrence = content.encode(), 0
            if (first := request_key(files.plan.settings_digest, system, encoded, is_text=is_text)) != key:
                # A further sample takes only the same sample of other settings, so that samples stay distinct.
                later = range(repeats.get(first, 0) + 1, files.plan.rows)
                occurrence = repeats[first] = next(n for n in later if repeat_key(first, n) == key)
            for digest, found in others.items():
                there = request_key(digest, system, encoded, is_text=is_text)
                found.append(repeat_key(there, occurrence) if occurrence else there)
        for digest, found in others.items():
            yield pa.table([pa.array(found, KEY), keys, pa.repeat(digest, len(found))], schema=_ASKED)


def _texts(files: PlanFiles, wanted: Iterable[pa.Table]) -> Iterator[tuple[pa.ChunkedArray, pa.Table]]:
    for block in wanted:
        start = 0
        for chunk, length in enumerate(files.plan.chunk_rows):
            places = pc.subtract(block["row"], start)
            within = pc.and_(pc.greater_equal(places, 0), pc.less(places, length))
            if pc.any(within).as_py():
                yield block["key"].filter(within), files.texts(chunk, places.filter(within))
            start += length


def look_up_earlier(
    asked: Iterable[pa.Table],
    count: int,
    segments: Sequence[Segment],
    window: Window,
    judge: Judge,
    scratch: Path,
) -> tuple[Path, int]:
    """Write the newest answer that passes the judge for each request, of `count` keys that are `asked`."""
    blocks, partitions = AnswerBlocks(), partitions_for(count + sum(segment.rows for segment in segments))
    scanned = (table for segment in segments for table in blocks.scan(segment, ["key", "status", "answered_at"]))
    stored = Spool(CANDIDATES, scratch).add_by_key(map(window.ranked, scanned), partitions)
    pairs = Spool(_ASKED, scratch).add_by_key(asked, partitions).join(stored)
    # Once more by today's key, since a request has another in each cache.
    matches = Spool(_MATCHES, scratch).add_by_key((matched(*pair, _MATCHES) for pair in pairs), partitions)

    def verdicts(keys: pa.ChunkedArray, answers: pa.Table) -> tuple[pa.Table, pa.Array]:
        return answers, pa.array([one is None for one in judge.problems(keys, answers["text"].to_pylist())])

    with TableWriter(scratch / f"earlier-{new_id()}.parquet", EARLIER_ANSWERS) as writer:
        for found, answers in best_usable((t for _, t in matches), _MATCHES, partitions, blocks, verdicts, scratch):
            columns = [found["key"], *answers.columns[1:], found["lender"], found["lent_key"]]
            writer.write(pa.table(columns, schema=EARLIER_ANSWERS))
    return writer.file, writer.rows
