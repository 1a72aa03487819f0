"""Erases answers from one shelf, and from the files of format version 1 that belong to it."""

from __future__ import annotations

from collections.abc import Collection

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.example_file import drop_orphans
from airflow_provider_llm._core.answers.lookup import KEYS
from airflow_provider_llm._core.answers.segments import Segment
from airflow_provider_llm._core.answers.shelf import Batch
from airflow_provider_llm._core.answers.version_1 import part_of
from airflow_provider_llm._core.storage.locations import Location, delete_all
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import Spool, piles_for
from airflow_provider_llm._core.upkeep.forget_runs import abandoned_drafts
from airflow_provider_llm._core.upkeep.forget_traces import Traces
from airflow_provider_llm._core.upkeep.listing import ShelfFolders


def uses_files(folders: ShelfFolders) -> list[Location]:
    return [folders.shelf.folder / file.name for file in folders.shelf.catalog.read().uses]


def names_subjects(folders: ShelfFolders) -> bool:
    blocks = (block for file in folders.shelf.catalog.read().uses for block in folders.shelf.uses(file))
    return any(block["subject"].null_count < len(block) for block in blocks)


def erase_answers(folders: ShelfFolders, traces: Traces, needed_parts: Collection[str], *, dry_run: bool) -> bool:
    """Returns whether there was anything to erase. If so, it is gone only once a later call finds nothing.

    Files of format version 1 stay where they are while a run under way names them.
    """
    shelf, old = folders.shelf, folders.old
    base = shelf.catalog.read()
    moving = [file for file in old.segments() if traces.has_answers(file) and part_of(file) not in needed_parts]
    if not dry_run:
        if moving:  # to the shelf, where every change is ordered
            old.put_up_signpost()
            if shelf.rewrite(base, [], (block for file in moving for block in Segment(file).blocks()), Batch()):
                delete_all(moving)
        delete_all(abandoned_drafts((old.scope / old.settings_digest).files()))
        if shelf.folder.files():
            shelf.sweep()  # after this, no writer that has read an erased answer can add it again
        base = shelf.catalog.read()
    answers = [file for file in base.answers if traces.has_answers(shelf.folder / file.name)]
    uses = [file for file in base.uses if traces.keys_in(shelf.folder / file.name)]
    if (answers or uses) and not dry_run:
        kept_answers = (traces.without(block) for file in answers for block in shelf.segment(file).blocks())
        kept_uses = (traces.without(block) for file in uses for block in shelf.uses(file))
        shelf.rewrite(base, [*answers, *uses], kept_answers, Batch(kept_uses, sum(file.rows for file in uses)))
    return (not dry_run and drop_orphans(shelf)) or bool(moving or answers or uses)


def count_without_subject(folders: ShelfFolders, traces: Traces, starts: Collection[float]) -> int:
    """The stored answers that no pass with subject_column has used. Such passes began at the times in `starts`.

    A use bears that time, which tells a row that is nobody's from one whose subject was not asked for.
    """
    known = pc.field("subject").is_valid() | pc.field("used_at").isin(pa.array(starts, pa.float64()))
    shelf, old = folders.shelf, folders.old.segments()
    catalog = shelf.catalog.read()
    segments = [*map(Segment, old), *map(shelf.segment, catalog.answers)]
    piles = piles_for(sum(file.rows for file in (*catalog.answers, *catalog.uses)))
    uses = (block.filter(known).select(["key"]) for file in catalog.uses for block in shelf.uses(file))
    answers = (traces.without(block) for segment in segments for block in segment.blocks(["key"]))

    with scratch_folder() as scratch:
        owned, count = Spool(KEYS, scratch).add_by_key(uses, piles), 0
        for pile, stored in Spool(KEYS, scratch).add_by_key(answers, piles):
            count += pc.is_in(stored["key"].unique(), owned.take(pile)["key"].combine_chunks()).false_count
        return count
