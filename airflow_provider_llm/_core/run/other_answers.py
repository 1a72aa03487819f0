"""Takes answers that other settings gave, for reuse="any", or counts those that it would take."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from math import inf
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.absorbing import absorb
from airflow_provider_llm._core.answers.borrowing import Reach, borrow, keys_elsewhere
from airflow_provider_llm._core.answers.lookup import KEYS, Lookup, Pending, PendingWriter, is_failure
from airflow_provider_llm._core.answers.segments import SEGMENT, Segment
from airflow_provider_llm._core.answers.visibility import oldest_reused
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.planning.plan import INDEX, PlanFiles
from airflow_provider_llm._core.run.lenders import Lender, lenders_of
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, key_tags, piles_for
from airflow_provider_llm._core.storage.tables import MissingFile, TableWriter, rows_for

log = logging.getLogger(__name__)

_MOST_KEYS_HELD = 100_000  # with more, an index would spare hardly any block


def reach_of(state: State) -> Reach | None:
    """None if the current pass borrows nothing. Whatever `reuse` now says, a clear finds what the run borrowed."""
    current, digest = state.current, state.current.planned.plan.settings_digest
    alike = [owner for owner in state.passes if owner.planned.plan.settings_digest == digest]
    borrowers = [p for p in alike if p.policy.reuse == "any" and any(r.borrowed_file for r in p.rounds)]
    seen_before = tuple((oldest_reused(owner), owner.ended_at) for owner in borrowers if owner.receipt)
    if current.policy.reuse != "any":
        return Reach(inf, seen_before) if seen_before else None
    return Reach(min(map(oldest_reused, [current, *borrowers])), seen_before)


def with_borrowed(
    space: Workspace, files: PlanFiles, found: Lookup, scratch: Path, *, may_store: bool = True
) -> tuple[Lookup, Path | None]:
    """The lookup, counting borrowed answers as reused, and the file of those. They replace stored failures too."""
    if not (found.pending.count or found.reused_failures) or not (reach := reach_of(space.state)):
        return found, None
    lenders, unknown = lenders_of(space, space.state.current.planned, may_store=may_store)
    for lender in unknown:
        log.warning(
            f"The answers under the settings {lender.digest} are not used. The records of the runs that bought them "
            "are gone, so it cannot be told what kind of answer they are."
        )
    for lender in lenders if may_store else ():
        absorb(space.work_dir, *lender)
    file, count = _borrow(space, files, _lacking(files, found, scratch), lenders, reach, scratch)
    if not count:
        return found, None
    return _without(found, Segment(Location.local(file)), count, scratch), file


def could_borrow(
    space: Workspace, files: PlanFiles, found: Lookup, changed: Sequence[str], scratch: Path, *, may_store: bool = True
) -> int:
    """How many of the pending requests reuse="any" would spare, where a change of settings is about to buy them."""
    current = space.state.current
    may_help = current.policy.reuse is True and current.planned.settings.generation.may_borrow
    if not may_help or not found.pending.count or set(changed) <= {"prompt", "system"}:
        return 0
    try:
        lenders, _ = lenders_of(space, current.planned, may_store=may_store)
        return _borrow(space, files, found.pending, lenders, Reach(oldest_reused(current)), scratch)[1]
    except RecordError:  # advice must not stop a run that needs none of those answers
        return 0


def _borrow(
    space: Workspace, files: PlanFiles, wanted: Pending, lenders: Sequence[Lender], reach: Reach, scratch: Path
) -> tuple[Path, int]:
    answer_type = space.required_judge(space.state.current.planned)
    while lenders:
        asked = keys_elsewhere(files, wanted.blocks(["row", "key"]), [lender.digest for lender in lenders])
        tags = None
        if wanted.count * len(lenders) <= _MOST_KEYS_HELD:
            held = list(asked)
            asked, tags = iter(held), pa.concat_arrays([key_tags(table["key"]) for table in held])
        segments = {lender.digest: lender.segments(tags) for lender in lenders}
        try:
            return borrow(asked, wanted.count, segments, reach, answer_type, scratch)
        except MissingFile as error:  # merged or absorbed meanwhile
            if error.file not in [segment.file for some in segments.values() for segment in some]:
                raise
            if shelf := next((one.shelf for one in lenders if error.file.is_within(one.shelf.folder)), None):
                shelf.drop_if_deleted(error.file)
    return scratch, 0


def _lacking(files: PlanFiles, found: Lookup, scratch: Path) -> Pending:
    """The requests that have no good answer."""
    if not found.reused_failures:
        return found.pending
    piles, lacking = piles_for(files.plan.rows), PendingWriter(scratch)
    failed = Spool(KEYS, scratch).add_by_key(_failures(found, ["key", "status"]), piles)
    for pile, requests in Spool(INDEX, scratch).add_by_key(files.keyed(INDEX.names), piles):
        lacking.add(rows_for(requests, failed.take(pile)["key"]))
    for block in found.pending.blocks():
        lacking.add(block)
    return lacking.close()


def _failures(found: Lookup, columns: Sequence[str]) -> Iterator[pa.Table]:
    for block in Segment(Location.local(found.reused_file)).blocks(columns):
        yield block.filter(is_failure(block))


def _without(found: Lookup, borrowed: Segment, count: int, scratch: Path) -> Lookup:
    """Take the borrowed requests out of the pending ones, and out of the reused failures."""
    piles = piles_for(found.pending.count + found.reused_failures)

    def keep_others(tables: Iterator[pa.Table], schema: pa.Schema, keep: Callable[[pa.Table], None]) -> None:
        keys = Spool(KEYS, scratch).add_by_key(borrowed.blocks(["key"]), piles)
        for pile, table in Spool(schema, scratch).add_by_key(tables, piles):
            keep(table.filter(pc.invert(pc.is_in(table["key"], keys.take(pile)["key"].combine_chunks()))))

    writer = PendingWriter(scratch)
    keep_others(found.pending.blocks(), INDEX, writer.add)
    pending = writer.close()
    spared = found.pending.count - pending.count
    result = replace(found, pending=pending, reused=found.reused + spared)
    if spared == count:
        return result
    with TableWriter(scratch / f"reused-{new_id()}.parquet", SEGMENT) as reused:
        for block in Segment(Location.local(found.reused_file)).blocks():
            reused.write(block.filter(pc.invert(is_failure(block))))
        keep_others(_failures(found, SEGMENT.names), SEGMENT, reused.write)
    return replace(result, reused_file=reused.file, reused_failures=found.reused_failures - (count - spared))
