"""Takes answers that other settings gave, for reuse="any", or counts those that it would take."""

from __future__ import annotations

import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import AnswerKind
from airflow_provider_llm._core.cache.earlier import ORIGINS, Window, keys_elsewhere, look_up_earlier
from airflow_provider_llm._core.cache.files import SEGMENT, Segment
from airflow_provider_llm._core.cache.lookup import (
    KEYS,
    MOST_TAGS,
    Lookup,
    Pending,
    PendingWriter,
    is_failure,
    oldest_reused,
    segments_of,
)
from airflow_provider_llm._core.cache.store import USES, Cache, NewRows
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.events import Planned
from airflow_provider_llm._core.ledger.state import Pass, State
from airflow_provider_llm._core.parsing.judge import Judge
from airflow_provider_llm._core.planning.plan import INDEX, PlanFiles
from airflow_provider_llm._core.run.reservations import uses_of
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, key_tags, partitions_for
from airflow_provider_llm._core.storage.tables import MissingFile, StoredTable, TableWriter, rows_for

log = logging.getLogger(__name__)

LAST_SETTINGS = "last-settings.json"
_DIGEST = re.compile(r"[0-9a-f]{32}")


def window_of(state: State) -> Window | None:
    """None if the current pass takes none. Whatever `reuse` now says, a clear finds what the run took."""
    current, digest = state.current, state.current.planned.plan.settings_digest
    alike = [owner for owner in state.passes if owner.planned.plan.settings_digest == digest]
    takers = [p for p in alike if p.policy.reuse == "any" and any(r.borrowed_file for r in p.rounds)]
    seen_before = tuple((oldest_reused(owner), owner.ended_at) for owner in takers if owner.receipt)
    if current.policy.reuse != "any":
        return Window(inf, seen_before) if seen_before else None
    return Window(min(map(oldest_reused, [current, *takers])), seen_before)


def with_earlier_answers(
    space: Workspace, files: PlanFiles, found: Lookup, scratch: Path
) -> tuple[Lookup, Path | None]:
    """The lookup, counting earlier answers as reused, and the file of those. They replace stored failures too."""
    if not (found.pending.count or found.reused_failures) or not (window := window_of(space.state)):
        return found, None
    caches, unknown = earlier_caches(space, space.state.current.planned)
    for cache in unknown:
        log.warning(
            f"The answers under the settings {cache.folder.name} are not used. The records of the runs that bought "
            "them are gone, so it cannot be told what kind of answer they are."
        )
    file, count = _look_up(space, files, _lacking(files, found, scratch), caches, window, scratch)
    if not count:
        return found, None
    return _without(found, Segment(Location.local(file)), count, scratch), file


def count_earlier_answers(
    space: Workspace, files: PlanFiles, found: Lookup, changed: Sequence[str], scratch: Path
) -> int:
    """How many of the pending requests reuse="any" would spare, where a change of settings is about to buy them."""
    current = space.state.current
    may_help = current.policy.reuse is True and current.planned.settings.generation.takes_earlier_answers
    if not may_help or not found.pending.count or set(changed) <= {"prompt", "system"}:
        return 0
    try:
        caches, _ = earlier_caches(space, current.planned)
        return _look_up(space, files, found.pending, caches, Window(oldest_reused(current)), scratch)[1]
    except RecordError:  # advice must not stop a run that needs none of those answers
        return 0


def _look_up(
    space: Workspace, files: PlanFiles, wanted: Pending, caches: Sequence[Cache], window: Window, scratch: Path
) -> tuple[Path, int]:
    judge = Judge(space.required_type(space.state.current.planned), files)
    while caches:
        asked = keys_elsewhere(files, wanted.blocks(["row", "key"]), [cache.folder.name for cache in caches])
        tags = None
        if wanted.count * len(caches) <= MOST_TAGS:
            held = list(asked)
            asked, tags = iter(held), pa.concat_arrays([key_tags(table["key"]) for table in held])
        segments = [segment for cache in caches for segment in segments_of(cache, cache.catalog.read(), tags)]
        try:
            return look_up_earlier(asked, wanted.count * len(caches), segments, window, judge, scratch)
        except MissingFile as error:  # merged meanwhile
            if cache := next((one for one in caches if error.file.is_within(one.folder)), None):
                cache.drop_if_deleted(error.file)
            else:
                raise
    return scratch, 0


def _lacking(files: PlanFiles, found: Lookup, scratch: Path) -> Pending:
    """The requests that have no good answer."""
    if not found.reused_failures:
        return found.pending
    partitions, lacking = partitions_for(files.plan.rows), PendingWriter(scratch)
    failed = Spool(KEYS, scratch).add_by_key(_failures(found, ["key", "status"]), partitions)
    for requests, keys in Spool(INDEX, scratch).add_by_key(files.keyed(INDEX.names), partitions).join(failed):
        lacking.add(rows_for(requests, keys["key"]))
    for block in found.pending.blocks():
        lacking.add(block)
    return lacking.close()


def _failures(found: Lookup, columns: Sequence[str]) -> Iterator[pa.Table]:
    for block in Segment(Location.local(found.reused_file)).blocks(columns):
        yield block.filter(is_failure(block))


def _without(found: Lookup, taken: Segment, count: int, scratch: Path) -> Lookup:
    """Take the requests that were found out of the pending ones, and out of the reused failures."""
    partitions = partitions_for(found.pending.count + found.reused_failures)

    def others(tables: Iterator[pa.Table], schema: pa.Schema) -> Iterator[pa.Table]:
        keys = Spool(KEYS, scratch).add_by_key(taken.blocks(["key"]), partitions)
        return Spool(schema, scratch).add_by_key(tables, partitions).anti_join(keys)

    writer = PendingWriter(scratch)
    for block in others(found.pending.blocks(), INDEX):
        writer.add(block)
    pending = writer.close()
    spared = found.pending.count - pending.count
    result = replace(found, pending=pending, reused=found.reused + spared)
    if spared == count:
        return result
    with TableWriter(scratch / f"reused-{new_id()}.parquet", SEGMENT) as reused:
        for block in Segment(Location.local(found.reused_file)).blocks():
            reused.write(block.filter(pc.invert(is_failure(block))))
        for block in others(_failures(found, SEGMENT.names), SEGMENT):
            reused.write(block)
    return replace(result, reused_file=reused.file, reused_failures=found.reused_failures - (count - spared))


def last_noted(scope: Location, name: str) -> Any:
    """What `remember_settings` wrote under that name for the last run in the scope, or None."""
    try:
        return msgspec.json.decode((scope / LAST_SETTINGS).read() or b"")[name]
    except (msgspec.DecodeError, KeyError, TypeError):
        return None


def cache_at(space: Workspace, planned: Planned, digest: str) -> Cache:
    return Cache(space.scope(planned) / digest)


def earlier_caches(space: Workspace, planned: Planned) -> tuple[list[Cache], list[Cache]]:
    """The other caches that hold today's kind of answer, and those whose kind cannot be told."""
    alike, unknown, today = [], [], AnswerKind.of(planned.settings.generation)
    for digest in digests_in(space.scope(planned)):
        if digest != planned.plan.settings_digest:
            catalog = (cache := cache_at(space, planned, digest)).catalog.read()
            if (kind := catalog.kind) == today:
                alike.append(cache)
            elif catalog.answers and (not kind or not kind.task or (kind.typed and not kind.question)):
                unknown.append(cache)
    return alike, unknown


def digests_in(scope: Location) -> list[str]:
    """The settings that have a cache in the scope."""
    return sorted(filter(_DIGEST.fullmatch, {file.relative_to(scope).partition("/")[0] for file in scope.files()}))


def record_uses(space: Workspace, owner: Pass, earlier_answers: Path, scratch: Path) -> None:
    """Count earlier answers as used where they are stored, so that a purge keeps them and an erasure finds them."""
    partitions, digests = partitions_for(owner.planned.plan.rows), []
    blocks = StoredTable(Location.local(earlier_answers), "").blocks(ORIGINS.names)
    origins, uses = Spool(ORIGINS, scratch).add_by_key(blocks, partitions), Spool(USES, scratch)
    for used, taken in Spool(USES, scratch).add_by_key(uses_of(space, owner), partitions).join(origins):
        found = rows_for(taken, used["key"])
        digests += [digest for digest in taken["lender"].unique().to_pylist() if digest not in digests]
        places = pc.index_in(found["lender"], pa.array(digests, pa.string()))
        uses.add(used.set_column(0, "key", found["lent_key"]).filter(places.is_valid()), places.drop_null())
    for place, used in uses:
        _add_uses(cache_at(space, owner.planned, digests[place]), used)


def _add_uses(cache: Cache, used: pa.Table) -> None:
    merge = True
    while True:
        try:
            if cache.add(cache.catalog.read(), NewRows(), NewRows([used], len(used)), lambda now: now, merge=merge):
                return
        except MissingFile as error:
            cache.drop_if_deleted(error.file)
        merge = False  # so that many runs which end together all get through
