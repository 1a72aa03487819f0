"""What the runs that outlive a purge need from each shelf."""

from __future__ import annotations

import math
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass

import pyarrow as pa

from airflow_provider_llm._core.answers.segments import Segment
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.events import Planned, Record
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import MissingFile
from airflow_provider_llm._core.storage.versions import parse_record
from airflow_provider_llm._core.upkeep.listing import RunFolder, ShelfFolders


@dataclass(frozen=True)
class Need:
    """Of one pass. Until it is shelved, no `uses` row speaks for it, so its own files do."""

    pass_id: str
    place: ShelfFolders
    started_at: float
    part_ids: frozenset[str]  # they begin the names of its files of format version 1
    plan: PlanFiles | None
    reused: tuple[Location, ...]
    borrows: bool  # from the other shelves of its scope

    @classmethod
    def of(cls, work_dir: Location, folder: Location, owner: Pass) -> Need:
        told = owner.compacted or (bool(owner.turns) and all(turn.shelved for turn in owner.turns))
        return cls(
            owner.id,
            ShelfFolders.of(work_dir, owner.planned),
            owner.started_at,
            frozenset(part.part.id for turn in owner.turns for part in turn.parts),
            None if told else PlanFiles(owner.planned.plan, folder / "plans" / owner.planned.plan.id),
            tuple(folder / opened.reused_file for opened in owner.rounds if opened.reused_file and not told),
            owner.policy.reuse == "any",
        )

    @property
    def rows(self) -> int:
        return self.plan.plan.rows * (1 + bool(self.reused)) if self.plan else 0

    def keys(self) -> Iterator[pa.Table]:
        sources = [Segment(file).blocks(["key"]) for file in self.reused]
        for source in [*sources, self.plan.keyed(["key"])] if self.plan else ():
            with suppress(MissingFile):  # compacted meanwhile, and so shelved
                yield from source


class KeptRuns:
    def __init__(self, work_dir: Location, now: Callable[[], float]) -> None:
        self._work_dir, self._now = work_dir, now
        self._needs: dict[str, dict[str, Need]] = defaultdict(dict)  # by scope and pass
        self._records: dict[Location, int] = {}  # how far each kept run's ledger was read
        self._task_folders: dict[str, set[Location]] = defaultdict(set)  # by scope
        self._damaged: set[Location] = set()
        self._in_doubt: set[str | None] = set()  # scopes, or None for all

    def watch(self, ledger: Ledger) -> None:
        """The task of this run, kept or not, may start another during the purge."""
        for planned in (owner.planned for owner in ledger.state.passes):
            scope = ShelfFolders.of(self._work_dir, planned).scope
            self._task_folders[scope].add(planned.task.task_folder(self._work_dir))

    def keep(self, ledger: Ledger) -> None:
        self._records[ledger.run_folder] = ledger.state.records
        for owner in ledger.state.passes:
            need = Need.of(self._work_dir, ledger.run_folder, owner)
            self._needs[need.place.scope][need.pass_id] = need

    def keep_damaged(self, run: RunFolder) -> None:
        """It may need anything in the scopes that its readable records name. If they name none, anything at all."""
        scopes: set[str | None] = set()
        for file in run.files:
            if file.is_within(run.folder / "ledger"):
                with suppress(RecordError):
                    record = parse_record(Record, file.read() or b"", file)
                    if record and isinstance(record.event, Planned):
                        scopes.add(ShelfFolders.of(self._work_dir, record.event).scope)
        self._damaged.add(run.folder)
        self._in_doubt |= scopes or {None}

    def in_doubt(self, scope: str) -> bool:
        return bool(self._in_doubt & {scope, None})

    def needs(self, place: ShelfFolders) -> list[Need]:
        return [need for need in self._needs[place.scope].values() if need.place == place or need.borrows]

    def horizon(self, place: ShelfFolders) -> float:
        """What was used or answered on the shelf from this time on may be a kept run's."""
        needs = self.needs(place)
        if any(need.plan and need.place != place for need in needs):
            return -math.inf  # a borrower has yet to say what it took
        return min((need.started_at for need in needs), default=math.inf)

    def markers(self) -> set[Location]:
        """By these, later runs find the jobs of an unfinished run of format version 1."""
        places = {need.place for needs in self._needs.values() for need in needs.values()}
        found = (marker for place in places for marker in place.old.unfinished_runs())
        return {file for file, task in found if task.folder(self._work_dir) in self._records}

    def has_newcomer(self, place: ShelfFolders) -> bool:
        """Look again. True if a pass has begun on this shelf since the last look."""
        before = len(self.needs(place))
        for task_folder in self._task_folders[place.scope]:
            last: dict[str, int] = defaultdict(int)
            for file in task_folder.files():
                run, _, name = file.relative_to(task_folder).partition("/ledger/")
                if (number := name.removesuffix(".json")).isdecimal():
                    last[run] = max(last[run], int(number))
            for run, records in last.items():
                if (folder := task_folder / run) not in self._damaged and records != self._records.get(folder):
                    self.keep(Ledger(folder, self._now))
        return len(self.needs(place)) > before
