"""Ends a turn: its answers go on the shelf, and its reservation ends, in one change of the catalog."""

from __future__ import annotations

import logging
from collections.abc import Iterator
from itertools import count

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.catalog import Catalog, Kind, Litter
from airflow_provider_llm._core.answers.segments import Segment
from airflow_provider_llm._core.answers.shelf import USES, Batch
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.ledger.events import Planned, Shelved
from airflow_provider_llm._core.ledger.state import Pass, Turn
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.tables import KEY, MissingFile

log = logging.getLogger(__name__)

_MOST_UNMERGED = 64
_LITTER_SECONDS = 30 * 86_400  # by then every service has let its files expire


def shelve(space: Workspace, turn: Turn) -> None:
    """Safe for several runs to do at once, for their own turn or another's."""
    shelf, holder = space.shelf(turn.owner.planned), (turn.owner.id, turn.number)
    for attempt in count():
        base = shelf.catalog.read()
        space.ledger.refresh()
        held = base.is_held_by(holder)
        if turn.shelved and held:  # a try reserved too late to open this turn
            shelf.catalog.update(lambda catalog: catalog.released_by(holder), base)
        if turn.shelved or (turn.rounds[0].reserved and not held):
            break
        if turn.number > 1 and not turn.rounds[0].reserved and not turn.rounds[0].predicted_file:
            break  # it bought nothing, and the first turn has recorded what the pass uses
        # Of many runs that end together, the last merges, so that they all get through.
        is_crowded = len(base.released_by(holder).reservations) > 1 and len(base.answers) < _MOST_UNMERGED
        try:
            if _add(space, turn, base, merge=not attempt and not is_crowded):
                break
        except MissingFile as error:
            if error.file.is_within(shelf.folder):
                shelf.drop_if_deleted(error.file)
            elif not space.ledger.refresh() or not turn.shelved:
                raise
    space.ledger.append(Shelved(pass_id=turn.owner.id, turn=turn.number))


def _add(space: Workspace, turn: Turn, base: Catalog, *, merge: bool) -> bool:
    owner, holder = turn.owner, (turn.owner.id, turn.number)
    # What format version 1 collected is among the stored answers already.
    bought = [part.collected for part in turn.parts if part.collected and part.collected.segment.startswith("runs/")]
    litter = tuple(
        Litter(
            target=owner.planned.settings.target,
            token=part.part.id,
            label=part.submission.label,
            staged=part.staged,
            job_id=part.job_id,
            since=space.clock.now(),
        )
        for part in turn.parts
        if part.staged and not part.tidied
    )

    def answers() -> Iterator[pa.Table]:
        for collected in bought:
            for block in Segment(space.work_dir / collected.segment).blocks():
                yield block.filter(pc.or_(block["final"], pc.not_equal(block["status"], "error")))
        if predicted := turn.rounds[0].predicted_file:
            yield from Segment(space.folder / predicted).blocks()

    def release(catalog: Catalog) -> Catalog | None:
        if base.is_held_by(holder) and not catalog.is_held_by(holder):
            return None
        kind = Kind.of(owner.planned.settings.generation)
        return catalog.released_by(holder).but(litter=catalog.litter + litter, kind=kind)

    rows = sum(sum(collected.totals.counts.values()) for collected in bought)
    rows += report.predicted_requests if (report := turn.rounds[0].prediction) else 0
    shelf = space.shelf(owner.planned)
    return shelf.add(
        base, Batch(answers(), rows), Batch(uses_of(space, owner), owner.planned.plan.rows), release, merge=merge
    )


def uses_of(space: Workspace, owner: Pass) -> Iterator[pa.Table]:
    files = space.plan_files(owner.planned)
    for keys in files.keyed(files.marks):
        subjects = keys["subject"] if files.plan.has_subjects else pa.nulls(len(keys), KEY)
        yield pa.table([keys["key"], subjects, pa.repeat(owner.started_at, len(keys))], schema=USES)


def clear_litter(space: Workspace, planned: Planned, catalog: Catalog) -> None:
    """Try again to delete what earlier runs left at the service."""
    gone = []
    for litter in catalog.litter:
        try:
            backend = space.backends.batch(litter.target, planned.settings.generation)
            backend.tidy(Submission(litter.token, litter.label, 0), litter.staged, litter.job_id)
        except LLMError as error:
            log.warning(f"The files of {litter.job_id or litter.staged} still cannot be deleted: {error}")
            if space.clock.now() < litter.since + _LITTER_SECONDS:
                continue
        gone.append(litter)
    if gone:
        space.shelf(planned).catalog.update(lambda now: now.but(litter=tuple(x for x in now.litter if x not in gone)))
