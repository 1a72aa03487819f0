"""A run buys a request only while it holds the earliest reservation on it, so overlapping runs pay once."""

from __future__ import annotations

import logging
from base64 import b64decode, b64encode
from collections.abc import Iterator, Sequence
from itertools import count, takewhile
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.shared import Balance, BudgetFolder
from airflow_provider_llm._core.cache.catalog import AnswerKind, Catalog, OrphanedFiles, Reservation
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.cache.lookup import KEYS, Pending, PendingWriter
from airflow_provider_llm._core.cache.store import USES, NewRows
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import LLMError, RecordError
from airflow_provider_llm._core.ledger.events import Committed, Planned
from airflow_provider_llm._core.ledger.state import Pass, Turn
from airflow_provider_llm._core.planning.plan import INDEX
from airflow_provider_llm._core.planning.subjects import subject_pairs
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.spool import Spool, has_key_in, partitions_for
from airflow_provider_llm._core.storage.tables import KEY, MissingFile, StoredTable, TableWriter

_HELD = pa.schema([*KEYS, ("holder", pa.int64())])
_TAG, _MOST_TAGS = 4, 1_000

log = logging.getLogger(__name__)

_MOST_UNMERGED = 64
_ORPHAN_SECONDS = 30 * 86_400  # by then every service has let its files expire


class Share(NamedTuple):
    ours: Pending
    awaited: int  # requests that are left to other runs
    holders: tuple[tuple[str, int], ...]
    awaited_keys: Path | None = None


def reserve(
    space: Workspace, owner: Pass, turn: int, pending: Pending, seen: Catalog, scratch: Path
) -> tuple[Catalog, list[Reservation]]:
    """Join the queue. Returns the catalog as of then, and the reservations that come first."""
    tags = b64encode(b"".join(_tags(pending.keys()).to_pylist())).decode() if pending.count <= _MOST_TAGS else None
    ours = Reservation(
        id=new_id(),
        task=space.task,
        pass_id=owner.id,
        turn=turn,
        at=space.clock.now(),
        tags=tags,
        rows_per_request=owner.policy.rows_per_request,
    )
    with TableWriter(scratch / "reserved.parquet", KEYS) as writer:
        for block in pending.blocks(["key"]):
            writer.write(block)
    ours.keys_file(space.work_dir).upload(writer.file)
    catalog = space.cache(owner.planned).catalog.update(
        lambda catalog: (
            catalog if ours in catalog.reservations else catalog.but(reservations=(*catalog.reservations, ours))
        ),
        seen,
    )
    earlier = takewhile(lambda other: other != ours, catalog.reservations)
    # Another try at this very turn is no rival: the ledger lets only one of us open it.
    return catalog, [other for other in earlier if other.holder != ours.holder]


def share_out(
    space: Workspace, pending: Pending, reserved: Pending, earlier: Sequence[Reservation], scratch: Path
) -> Share:
    """Of what is pending, we may buy what we reserved and nobody had reserved before us."""
    if any(other.tags for other in earlier):
        own = pa.chunked_array([_tags(b["key"].combine_chunks()) for b in pending.blocks(["key"])], pa.binary())
        earlier = [other for other in earlier if other.tags is None or _may_share(own, b64decode(other.tags))]
    if pending is reserved and not earlier:
        return Share(pending, 0, ())
    partitions = partitions_for(4 * pending.count)
    held, holders = Spool(_HELD, scratch), set()
    for place, other in enumerate(earlier):
        try:
            keys = StoredTable(other.keys_file(space.work_dir), "").blocks()
            held.add_by_key((table.append_column("holder", pa.repeat(place, len(table))) for table in keys), partitions)
        except RecordError:  # it may hold any of them
            holders.add(place)
    unknown, ours = bool(holders), PendingWriter(scratch)
    allowed = Spool(KEYS, scratch).add_by_key(reserved.blocks(["key"]), partitions)
    with TableWriter(scratch / "awaited.parquet", KEYS) as awaited:
        for partition, requests in Spool(INDEX, scratch).add_by_key(pending.blocks(), partitions):
            others = held.take(partition)
            holders.update(others["holder"].filter(has_key_in(others, requests)).unique().to_pylist())
            is_ours = pc.and_(has_key_in(requests, allowed.take(partition)), not unknown)
            is_ours = pc.and_not(is_ours, has_key_in(requests, others))
            ours.add(requests.filter(is_ours))
            awaited.write(requests.select(["key"]).filter(pc.invert(is_ours)))
    named = tuple(sorted({earlier[place].holder for place in holders}))
    return Share(ours.close(), awaited.rows, named, awaited.file if named else None)


def _tags(keys: pa.Array) -> pa.Array:
    return pc.binary_slice(keys.cast(pa.binary()), 0, _TAG)


def _may_share(tags: pa.ChunkedArray, others: bytes) -> bool:
    listed = pa.array([others[at : at + _TAG] for at in range(0, len(others), _TAG)], pa.binary())
    return pc.any(pc.is_in(tags, listed), min_count=0).as_py()


def saved_by(reservation: Reservation, work_dir: Location) -> list[Location]:
    """The answers that its holder has saved so far. They reach the cache only when its turn ends."""
    files = (reservation.task.folder(work_dir) / "bought").files()
    return [file for file in files if file.name.endswith(".parquet") and ".predicted." not in file.name]


def awaited_reservations(owner: Pass, catalog: Catalog) -> list[Reservation]:
    """Those that the pass's last turn left requests to, and that still stand."""
    holders = owner.turns[-1].rounds[0].holders if owner.turns else ()
    return list({held.holder: held for held in catalog.reservations if held.holder in holders}.values())


def commit(space: Workspace, turn: Turn) -> None:
    """Safe for several runs to do at once, for their own turn or another's."""
    cache, holder = space.cache(turn.owner.planned), (turn.owner.id, turn.number)
    for attempt in count():
        base = cache.catalog.read()
        space.ledger.refresh()
        held = base.is_held_by(holder)
        if turn.committed and held:  # a try reserved too late to open this turn
            cache.catalog.update(lambda catalog: catalog.released_by(holder), base)
        if turn.committed or (turn.rounds[0].reserved and not held):
            break
        if turn.number > 1 and not turn.rounds[0].reserved and not turn.rounds[0].predicted_file:
            break  # it bought nothing, and the first turn has recorded what the pass uses
        # Of many runs that end together, the last merges, so that they all get through.
        is_crowded = len(base.released_by(holder).reservations) > 1 and len(base.answers) < _MOST_UNMERGED
        try:
            if _add(space, turn, base, merge=not attempt and not is_crowded):
                break
        except MissingFile as error:
            if error.file.is_within(cache.folder):
                cache.drop_if_deleted(error.file)
            elif not space.ledger.refresh() or not turn.committed:
                raise
    if not turn.committed:
        release_holds(space)
    space.ledger.append(Committed(pass_id=turn.owner.id, turn=turn.number))


def release_holds(space: Workspace, hold: str | None = None) -> None:
    """Settle the run's turns that are over or paused, and give up a `hold` unless a round on record has it."""
    state = space.state
    if any(opened.hold == hold for owner in state.passes for opened in owner.rounds):
        hold = None

    def released(balance: Balance) -> Balance:
        balance, has_left = balance.settled(state), not (state.current.active and state.current.attended)
        for held in balance.holds:
            if held.id == hold or (has_left and not held.round and held.task == space.task):
                balance = balance.without(held)
        return balance

    for budget in state.budgets:
        try:
            BudgetFolder.of(budget, space.work_dir).update(released)
        except RecordError:
            # A new name is the way out of a damaged record. If that is restored, its holds are settled by others.
            if (named := state.current.policy.budget) and named.name == budget.name:
                raise


def _add(space: Workspace, turn: Turn, base: Catalog, *, merge: bool) -> bool:
    owner, holder = turn.owner, (turn.owner.id, turn.number)
    bought = [part.collected for part in turn.parts if part.collected]
    orphans = tuple(
        OrphanedFiles(
            target=owner.planned.settings.target,
            token=part.part.id,
            label=part.submission.label,
            staged=part.staged,
            job_id=part.job_id,
            since=space.clock.now(),
        )
        for part in turn.parts
        if part.staged and not part.cleaned_up
    )

    def answers() -> Iterator[pa.Table]:
        for collected in bought:
            for block in Segment(space.work_dir / collected.segment).blocks():
                if turn.rounds[-1].futile:  # or else every later run would buy them again
                    final = pc.or_(block["final"], pc.equal(block["status"], "invalid"))
                    block = block.set_column(block.column_names.index("final"), "final", final)
                yield block.filter(pc.or_(block["final"], pc.not_equal(block["status"], "error")))
        if predicted := turn.rounds[0].predicted_file:
            yield from Segment(space.folder / predicted).blocks()

    def release(catalog: Catalog) -> Catalog | None:
        if base.is_held_by(holder) and not catalog.is_held_by(holder):
            return None
        kind = AnswerKind.of(owner.planned.settings.generation)
        return catalog.released_by(holder).but(litter=catalog.litter + orphans, kind=kind)

    rows = sum(part.outcomes for part in turn.parts)
    rows += report.predicted_requests if (report := turn.rounds[0].prediction) else 0
    cache = space.cache(owner.planned)
    return cache.add(
        base, NewRows(answers(), rows), NewRows(uses_of(space, owner), owner.planned.plan.rows), release, merge=merge
    )


def uses_of(space: Workspace, owner: Pass) -> Iterator[pa.Table]:
    files = space.plan_files(owner)
    for keys in files.keyed(files.marks + ["subjects"] * files.plan.has_many_subjects):
        keys = subject_pairs(keys) if files.plan.has_many_subjects else keys
        subjects = keys["subject"] if files.plan.has_subjects else pa.nulls(len(keys), KEY)
        yield pa.table([keys["key"], subjects, pa.repeat(owner.started_at, len(keys))], schema=USES)


def clear_orphaned_files(space: Workspace, planned: Planned, catalog: Catalog) -> None:
    """Try again to delete what earlier runs left at the service."""
    gone = []
    for orphans in catalog.litter:
        try:
            backend = space.backends.batch(orphans.target, planned.settings.generation)
            backend.clean_up(Submission(orphans.token, orphans.label, 0), orphans.staged, orphans.job_id)
        except LLMError as error:
            log.warning(f"The files of {orphans.job_id or orphans.staged} still cannot be deleted: {error}")
            if space.clock.now() < orphans.since + _ORPHAN_SECONDS:
                continue
        gone.append(orphans)
    if gone:
        space.cache(planned).catalog.update(lambda now: now.but(litter=tuple(x for x in now.litter if x not in gone)))
