"""Which stored answers a purge keeps for the runs that outlive it, and which it drops."""

from __future__ import annotations

import logging
import math
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import Catalog
from airflow_provider_llm._core.cache.examples import drop_orphans
from airflow_provider_llm._core.cache.files import SEGMENT, Segment
from airflow_provider_llm._core.cache.lookup import KEYS
from airflow_provider_llm._core.cache.store import USES, NewRows
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.events import Planned, Record
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.maintenance.inventory import CacheFolders, RunFolder, is_old, size_of
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import Spool, has_key_in, partitions_for
from airflow_provider_llm._core.storage.tables import MissingFile, StoredTable, numbers
from airflow_provider_llm._core.storage.versions import parse_record

log = logging.getLogger(__name__)

_CLASHES = 8

# A lookup may prefer an older outcome that differs in one of these, so only an equal one supersedes it.
_KIND = ["key", "status", "final", "max_tokens", "wire"]
_WHERE = pa.schema([("block", pa.int64()), ("place", pa.int64())])
_ANSWERS = pa.schema([*map(SEGMENT.field, [*_KIND, "answered_at"]), ("recent", pa.bool_()), *_WHERE])
_USES = pa.schema([*USES, ("recent", pa.bool_()), *_WHERE])


@dataclass(frozen=True)
class Need:
    """Of one pass. Until it is committed, no `uses` row speaks for it, so its own files do."""

    pass_id: str
    place: CacheFolders
    started_at: float
    plan: PlanFiles | None
    reused: tuple[Location, ...]
    reuses_any: bool  # and so reads the earlier caches of its scope

    @classmethod
    def of(cls, work_dir: Location, folder: Location, owner: Pass) -> Need:
        told = owner.compacted or (bool(owner.turns) and all(turn.committed for turn in owner.turns))
        return cls(
            owner.id,
            CacheFolders.of(work_dir, owner.planned),
            owner.started_at,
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
            with suppress(MissingFile):  # compacted meanwhile, and so committed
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
            scope = CacheFolders.of(self._work_dir, planned).scope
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
                        scopes.add(CacheFolders.of(self._work_dir, record.event).scope)
        self._damaged.add(run.folder)
        self._in_doubt |= scopes or {None}

    def in_doubt(self, scope: str) -> bool:
        return bool(self._in_doubt & {scope, None})

    def needs(self, place: CacheFolders) -> list[Need]:
        return [need for need in self._needs[place.scope].values() if need.place == place or need.reuses_any]

    def horizon(self, place: CacheFolders) -> float:
        """What was used or answered in the cache from this time on may be a kept run's."""
        needs = self.needs(place)
        if any(need.plan and need.place != place for need in needs):
            return -math.inf  # a run has yet to say what it took from this earlier cache
        return min((need.started_at for need in needs), default=math.inf)

    def has_newcomer(self, place: CacheFolders) -> bool:
        """Look again. True if a pass has begun on this cache since the last look."""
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


@dataclass
class Pruned:
    answer_files: int = 0
    bytes: int = 0  # of a file that is rewritten, the share of the rows that it loses
    holds_answers: bool = True


@dataclass(frozen=True)
class Pruner:
    place: CacheFolders
    kept: KeptRuns
    cutoff: float
    now: Callable[[], float]
    dry_run: bool

    def prune(self) -> Pruned:
        cache, clashes = self.place.cache, 0
        missing: set[Location] = set()
        while clashes < _CLASHES:
            try:
                with scratch_folder() as scratch:
                    pruned = self._try(missing, scratch)
                if pruned and not self.dry_run:
                    drop_orphans(cache)
            except MissingFile as error:  # merged meanwhile, or deleted by hand
                missing.add(error.file)
                if not self.dry_run and error.file.is_within(cache.folder):
                    cache.drop_if_deleted(error.file)
                continue
            if pruned:
                pruned.bytes += self._sweep()
                if not self.dry_run:
                    self._release_reservations()
                return pruned
            clashes += 1
        log.warning(f"Runs kept changing {cache.folder}, so its old answers are left for the next purge.")
        return Pruned()

    def _try(self, missing: set[Location], scratch: Path) -> Pruned | None:
        """None if a run or a merge came in the way."""
        cache, needs = self.place.cache, self.kept.needs(self.place)
        horizon = self.kept.horizon(self.place)

        def source(file: Location, rows: int, holds_answers: bool = True) -> AnswerFile:
            # No row is younger than its file, whatever the clock of its writer said.
            return AnswerFile(
                file, rows, horizon if is_old(file, self.cutoff) else min(horizon, self.cutoff), holds_answers
            )

        base = cache.catalog.read()
        stored = {
            source(cache.folder / file.name, file.rows, file in base.answers): file
            for file in (*base.answers, *base.uses)
            if cache.folder / file.name not in missing
        }
        wanted = chain(*(need.keys() for need in needs))
        sifted = Sifted(list(stored), wanted, sum(need.rows for need in needs), scratch)
        losing = [each for each in stored if sifted.lost[each] or not sifted.rows[each]]
        answers, uses = [s for s in losing if s.holds_answers], [s for s in losing if not s.holds_answers]
        pruned = Pruned(
            len(answers),
            sum(size_of(each.file) * sifted.lost[each] // max(sifted.rows[each], 1) for each in losing),
            any(each.holds_answers for each in sifted.rows - sifted.lost),
        )
        if self.dry_run or not losing:
            return pruned

        def unless_used_since(swapped: Catalog) -> Catalog | None:
            used = self.kept.has_newcomer(self.place) or cache.catalog.read().uses != base.uses
            return None if used else swapped

        replaced = [stored[each] for each in losing]
        kept_uses = NewRows(sifted.survivors(uses), sum(each.rows for each in uses))
        if not cache.rewrite(base, replaced, sifted.survivors(answers), kept_uses, unless_used_since):
            return None
        return pruned

    def _sweep(self) -> int:
        """Only where there is a stray, since a sweep makes every writer under way start again."""
        cache = self.place.cache
        listed, catalog = cache.folder.files(), cache.catalog.read()
        named = cache.files_of(catalog.files)
        size = sum(size_of(f) for f in listed if f not in named and not f.is_within(cache.catalog.folder))
        if size and not self.dry_run:
            cache.sweep()
        return size

    def _release_reservations(self) -> None:
        catalog = self.place.cache.catalog
        for held in catalog.read().reservations:
            if not Ledger(held.task.folder(self.place.work_dir), self.now).state.pass_named(held.pass_id):
                catalog.update(lambda newest, holder=held.holder: newest.released_by(holder))  # type: ignore[misc]


@dataclass(frozen=True)
class AnswerFile:
    file: Location
    rows: int
    since: float  # from this time on, a row is recent
    holds_answers: bool = True

    def blocks(self, columns: Sequence[str] | None = None) -> Iterator[pa.Table]:
        if self.holds_answers:
            return Segment(self.file).blocks(columns or SEGMENT.names)
        return StoredTable(self.file, "Restore it, or delete it.").blocks(columns)


def dropped(answers: pa.Table, uses: pa.Table, wanted: pa.Table) -> tuple[pa.Table, pa.Table]:
    """The answers and uses that go.

    Recent rows stay. Of a key that is in use, the newest older answer stays too, since a kept run may have taken
    it. So does each row that names a subject of that key, or its answer could not be erased.
    """
    in_use = pa.concat_tables([wanted, *(rows.select(["key"]).filter(rows["recent"]) for rows in (uses, answers))])
    old = answers.filter(pc.invert(answers["recent"])).sort_by([("answered_at", "descending")])
    places = numbers(0, len(old))
    newest = old.append_column("n", places).group_by(_KIND, use_threads=False).aggregate([("n", "min")])["n_min"]
    stays = pc.and_(has_key_in(old, in_use), pc.is_in(places, newest.combine_chunks()))
    use_stays = pc.or_(uses["recent"], pc.and_(uses["subject"].is_valid(), has_key_in(uses, in_use)))
    return old.filter(pc.invert(stays)), uses.filter(pc.invert(use_stays))


class Sifted:
    """`wanted` are keys, about `wanted_rows` of them, that are in use whatever the cache says."""

    def __init__(
        self, sources: Sequence[AnswerFile], wanted: Iterable[pa.Table], wanted_rows: int, scratch: Path
    ) -> None:
        self.rows: Counter[AnswerFile] = Counter()
        self.lost: Counter[AnswerFile] = Counter()
        self._blocks: list[AnswerFile] = []
        self._dropped = Spool(_WHERE, scratch)
        partitions = partitions_for(wanted_rows + sum(source.rows for source in sources))
        answers, uses = Spool(_ANSWERS, scratch), Spool(_USES, scratch)
        for source in sources:
            (answers if source.holds_answers else uses).add_by_key(self._scan(source), partitions)
        keys = Spool(KEYS, scratch).add_by_key(wanted, partitions)
        for partition in range(partitions):
            for rows in dropped(answers.take(partition), uses.take(partition), keys.take(partition)):
                self._dropped.add(rows, rows["block"])
                for line in rows["block"].value_counts().to_pylist():
                    self.lost[self._blocks[line["values"]]] += line["counts"]

    def survivors(self, sources: Iterable[AnswerFile]) -> Iterator[pa.Table]:
        """A source can be read once."""
        for source in sources:
            if self.lost[source] < self.rows[source]:
                for block, table in enumerate(source.blocks(), self._blocks.index(source)):
                    gone = self._dropped.take(block)["place"].combine_chunks()
                    yield table.filter(pc.invert(pc.is_in(numbers(0, len(table)), gone)))

    def _scan(self, source: AnswerFile) -> Iterator[pa.Table]:
        columns = [*_KIND, "answered_at"] if source.holds_answers else USES.names
        for table in source.blocks(columns):
            recent = pc.greater_equal(table[columns[-1]], source.since)
            where = [pa.repeat(len(self._blocks), len(table)), numbers(0, len(table))]
            self._blocks.append(source)
            self.rows[source] += len(table)
            yield pa.table([*table.columns, recent, *where], names=[*columns, "recent", *_WHERE.names])
