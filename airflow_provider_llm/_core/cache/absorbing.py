"""Moves the answers of format version 1 to their cache."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT, Segment
from airflow_provider_llm._core.cache.kinds import Kinds
from airflow_provider_llm._core.cache.store import Cache, NewRows
from airflow_provider_llm._core.cache.version_1 import OldFolder, part_of
from airflow_provider_llm._core.storage.locations import Location, delete_all, remove_empty_folders
from airflow_provider_llm._core.storage.tables import MissingFile, TableWriter


def absorb(work_dir: Location, old: OldFolder, cache: Cache) -> None:
    """Files that an unfinished run names stay where they are, and lookups read them there."""
    if not (segments := old.segments()):
        return
    base = cache.catalog.read()
    if {file.name for file in segments} <= set(base.spared):
        return
    base = Kinds(work_dir).remembered(old, cache, base)
    needed = _parts_of_unfinished_runs(work_dir)
    moving = [file for file in segments if part_of(file) not in needed]
    spared = tuple(file.name for file in segments if part_of(file) in needed)
    old.put_up_signpost()
    answers = (block for file in moving for block in Segment(file).blocks())
    with suppress(MissingFile):  # another run is doing the same
        if cache.rewrite(base, [], answers, NewRows(), lambda catalog: catalog.but(spared=spared)):
            delete_all(moving)
            remove_empty_folders(old.scope / old.settings_digest)


def restored(files: Sequence[Location], old: OldFolder, cache: Cache, scratch: Path) -> Iterator[Location]:
    """For a results task that is run again: each absorbed file of its pass, made anew from the cache."""
    present = old.segments() if any(file.is_within(old.scope) for file in files) else []
    for file in files:
        if not file.is_within(old.scope) or file in present:
            yield file
            continue
        with TableWriter(scratch / file.name, SEGMENT) as writer:
            for stored in cache.catalog.read().answers:
                for block in cache.segment(stored).blocks():
                    writer.write(block.filter(pc.equal(block["buyer"], part_of(file))))
        yield Location.local(writer.file) if writer.rows else file


def _parts_of_unfinished_runs(work_dir: Location) -> set[str]:
    """From one listing. A run stores its samples as it finishes, so a plan with none is still to be finished."""
    runs: dict[str, dict[str, set[str]]] = defaultdict(lambda: defaultdict(set))
    for file in (work_dir / "runs").files():
        if len(steps := file.relative_to(work_dir / "runs").split("/")) > 4:
            runs["/".join(steps[:3])][steps[3]].add(steps[4].partition(".")[0])
    return {part for run in runs.values() if len(run["samples"]) < len(run["plans"]) for part in run["parts"]}
