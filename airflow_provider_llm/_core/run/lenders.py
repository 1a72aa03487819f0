"""The other shelves of a scope, which lend their answers to a pass with reuse="any"."""

from __future__ import annotations

from collections import defaultdict
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.borrowing import LOANS
from airflow_provider_llm._core.answers.catalog import Catalog, Kind
from airflow_provider_llm._core.answers.kinds import UNKNOWN, Kinds, digests_in
from airflow_provider_llm._core.answers.segments import Segment
from airflow_provider_llm._core.answers.shelf import USES, Batch, Shelf
from airflow_provider_llm._core.answers.version_1 import OldFolder
from airflow_provider_llm._core.ledger.events import Planned
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.run.shelving import uses_of
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.spool import Spool, piles_for
from airflow_provider_llm._core.storage.tables import MissingFile, StoredTable, rows_for


class Lender(NamedTuple):
    old: OldFolder
    shelf: Shelf

    @property
    def digest(self) -> str:
        return self.old.settings_digest

    def segments(self, tags: pa.Array | None = None) -> list[Segment]:
        # In this order, since answers move from the old folder to the shelf.
        old, catalog = self.old.segments(), self.shelf.catalog.read()
        segments = [*map(Segment, old), *(self.shelf.narrowed(file, tags) for file in catalog.answers)]
        return [segment for segment in segments if segment.only != ()]


def lender_at(space: Workspace, planned: Planned, digest: str) -> Lender:
    return Lender(replace(space.old_folder(planned), settings_digest=digest), Shelf(space.scope(planned) / digest))


def lenders_of(space: Workspace, planned: Planned, *, may_store: bool) -> tuple[list[Lender], list[Lender]]:
    """The other shelves that hold today's kind of answer, and those whose kind cannot be told."""
    kinds, by_kind = Kinds(space.work_dir), defaultdict(list)
    for digest in digests_in(space.scope(planned), space.old_folder(planned).scope):
        if digest != planned.plan.settings_digest:
            lender = lender_at(space, planned, digest)
            catalog = lender.shelf.catalog.read()
            kind = kinds.remembered(*lender, catalog).kind if may_store else kinds.of(lender.old, catalog)
            by_kind[kind].append(lender)
    return by_kind[Kind.of(planned.settings.generation)], by_kind[UNKNOWN]


def record_kinds(space: Workspace) -> None:
    """Before a ledger starts afresh: its passes of format version 1 are never shelved, which would record them."""
    for planned in (owner.planned for owner in space.state.passes if not all(turn.shelved for turn in owner.turns)):
        kind = Kind.of(planned.settings.generation)
        space.shelf(planned).catalog.update(partial(Catalog.but, kind=kind))


def record_loans(space: Workspace, owner: Pass, borrowed_file: Path, scratch: Path) -> None:
    """Count borrowed answers as used where they are stored, so that a purge keeps them and an erasure finds them."""
    piles, digests = piles_for(owner.planned.plan.rows), []
    blocks = StoredTable(Location.local(borrowed_file), "").blocks(LOANS.names)
    loans, lent = Spool(LOANS, scratch).add_by_key(blocks, piles), Spool(USES, scratch)
    for pile, used in Spool(USES, scratch).add_by_key(uses_of(space, owner), piles):
        borrowed = loans.take(pile)
        found = rows_for(borrowed, used["key"])
        digests += [digest for digest in borrowed["lender"].unique().to_pylist() if digest not in digests]
        places = pc.index_in(found["lender"], pa.array(digests, pa.string()))
        lent.add(used.set_column(0, "key", found["lent_key"]).filter(places.is_valid()), places.drop_null())
    for place, used in lent:
        _add_uses(lender_at(space, owner.planned, digests[place]).shelf, used)


def _add_uses(shelf: Shelf, used: pa.Table) -> None:
    merge = True
    while True:
        try:
            if shelf.add(shelf.catalog.read(), Batch(), Batch([used], len(used)), lambda now: now, merge=merge):
                return
        except MissingFile as error:
            shelf.drop_if_deleted(error.file)
        merge = False  # so that many runs which end together all get through
