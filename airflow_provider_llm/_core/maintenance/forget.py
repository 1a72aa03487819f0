"""Erases subjects from a work_dir, and reports what it could not reach."""

from __future__ import annotations

from collections import Counter
from collections.abc import Callable, Collection, Container, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.examples import drop_orphans
from airflow_provider_llm._core.cache.lookup import KEYS
from airflow_provider_llm._core.cache.store import NewRows
from airflow_provider_llm._core.contract.errors import LLMError, RecordError
from airflow_provider_llm._core.maintenance.forget_runs import Obstacle, RunEraser, Traces
from airflow_provider_llm._core.maintenance.inventory import CacheFolders, caches, run_folders, store_clock
from airflow_provider_llm._core.maintenance.purge import in_use
from airflow_provider_llm._core.maintenance.spend import archived
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.output.places import places_of, staged_at
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import MissingFile

_MOST_ROUNDS = 20


@dataclass
class ForgetReport:
    complete: bool = False  # nothing of these subjects can remain in a scope that has used subject_column
    subjects: int = 0
    not_found: list[int] = field(default_factory=list)  # positions, counted from 1
    answers: int = 0
    samples: int = 0
    runs: int = 0  # whose rows and prompts were removed
    under_way: list[dict[str, Any]] = field(default_factory=list)
    unsearched_runs: list[dict[str, Any]] = field(default_factory=list)
    unsearched_scopes: list[dict[str, Any]] = field(default_factory=list)
    answers_without_subject: int = 0
    destinations: list[str] = field(default_factory=list)
    staged: list[str] = field(default_factory=list)
    vendors: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


def forget(
    work_dir: Location, subjects: Sequence[bytes], now: Callable[[], float], *, dry_run: bool = False
) -> ForgetReport:
    """Goes round until a round finds nothing: a run may copy an answer just before it is erased."""
    migrate(work_dir)
    erasure = _Erasure(work_dir, subjects, store_clock(work_dir, now, dry_run).now, dry_run)
    for _ in range(_MOST_ROUNDS):
        erasure.go_round()
        if not erasure.again:
            report = erasure.report
            if not (dry_run or report.under_way or report.damaged):
                erasure.traces.delete_notes()
            return report
    raise LLMError("Other work keeps changing the files that hold these subjects. Run forget again to finish.")


class _Erasure:
    def __init__(self, work_dir: Location, subjects: Sequence[bytes], now: Callable[[], float], dry_run: bool) -> None:
        self.traces, self.report, self.again = Traces(work_dir, subjects), ForgetReport(), False
        self._work_dir, self._subjects, self._now, self._dry_run = work_dir, subjects, now, dry_run
        self._samples: set[tuple[str, int]] = set()
        self._round = 0
        self._missed: dict[str, int] = {}  # in which round each file was first missed
        self._cleared: set[str] = set()
        self._scopes: set[str] = set()  # that have used subject_column
        self._starts: set[float] = set()  # of the passes that had it

    def go_round(self) -> None:
        self.report, self.again, self._round = ForgetReport(), False, self._round + 1
        runs = [RunEraser(self._work_dir, run, self.traces, self._now) for run in run_folders(self._work_dir)]
        reused_any, mixed = False, set()
        for run in runs:
            with self._guard():
                run.learn_keys()
                reused_any |= run.reused_any
                for owner in run.passes:
                    if owner.planned.plan.has_subjects:
                        self._scopes.add(run.scope_of(owner))
                        self._starts.add(owner.started_at)
                    else:
                        mixed.add(run.scope_of(owner))
        # A purged run's answers can outlast it. After the runs, since a purge archives a ledger before it deletes it.
        purged = archived(self._work_dir, self.report.damaged)
        self._starts.update(line.subjects_at for line in purged if line.subjects_at is not None)
        # After the runs, since keys move from a run's plan to the index.
        for folders in caches(self._work_dir):
            with self._guard(folders):
                for file in uses_files(folders):
                    self.traces.learn(file)
                if folders.scope not in self._scopes and names_subjects(folders):
                    self._scopes.add(folders.scope)
        for run in runs:
            with self._guard():
                run.learn_earlier_keys()
        for folders in caches(self._work_dir) if reused_any else ():
            with self._guard(folders):
                for file in uses_files(folders):
                    self.traces.learn_sharers(file)
        if not self._dry_run:
            self.traces.note()
        # Answers with no subject need a purge, which would spare their runs if those had just been changed.
        doubtful = set(+self._without_subject(mixed & self._scopes))
        for run in runs:
            with self._guard():
                if obstacle := self._erase_run(run, doubtful):
                    self.report.under_way.append(_named(run) | {"why": obstacle.why, "until": _date(obstacle.until)})
        for folders in caches(self._work_dir) if self._scopes or self.traces.keys else ():
            with self._guard(folders):
                if erase_answers(folders, self.traces, dry_run=self._dry_run):
                    self.again |= not self._dry_run
        if not self.again:
            self._sum_up(runs, doubtful)

    def _without_subject(self, scopes: Container[str] | None = None) -> Counter[str]:
        answers: Counter[str] = Counter()
        for folders in caches(self._work_dir):
            if scopes is None or folders.scope in scopes:
                with self._guard(folders):
                    answers[folders.scope] += count_without_subject(folders, self.traces, self._starts)
        return answers

    def _erase_run(self, run: RunEraser, doubtful: set[str]) -> Obstacle | None:
        """Where subjects are named, a copy that names none goes too, unless it is left for a purge to take."""
        scopes = self._scopes if in_use(run.ledger.state, self._now()) else self._scopes - doubtful
        in_scope = not scopes.isdisjoint(set(map(run.scope_of, run.passes)) or scopes)
        holds = run.holds_subject() or (in_scope and run.holds_anybody())
        # First, since only the plan ties a sample with no key to its subject.
        samples = run.erase_samples(needed="subject" if in_scope else "key" if holds else None, dry_run=self._dry_run)
        self._samples |= samples
        if not self._dry_run:
            run.delete_strays()
        obstacle = run.obstacle() if holds else None
        if holds and not obstacle:
            if not (self._dry_run or run.clear()):
                return Obstacle("running", run.ledger.state.current.deadline)
            self._cleared.add(str(run.folder))
        self.again |= not self._dry_run and (bool(samples) or (holds and not obstacle))
        return obstacle

    def _sum_up(self, runs: Sequence[RunEraser], doubtful: set[str]) -> None:
        report, places, without_subjects = self.report, set(), []
        # All places are named: a run forgets its rows when it ends, and a row with nothing to send leaves no trace.
        for run in runs:
            with self._guard():
                places |= places_of(run.folder, run.history)
                if scopes := {run.scope_of(owner) for owner in run.passes if not owner.planned.plan.has_subjects}:
                    changed = {"last_changed": _date(run.history[-1].updated_at)}
                    without_subjects.append((_named(run) | changed, scopes))
        places.update(place for line in archived(self._work_dir, report.damaged) for place in line.places)
        report.damaged = list(dict.fromkeys(report.damaged))
        for folders in caches(self._work_dir):
            with self._guard(folders):
                places.update(staged_at(x.target, x.staged, x.job_id) for x in folders.cache.catalog.read().litter)
        unknown = self._without_subject()
        others = set(unknown).union(*(scopes for _, scopes in without_subjects)) - self._scopes
        unsearched = others | doubtful | set(+unknown)
        report.unsearched_runs = [run for run, scopes in without_subjects if scopes & unsearched]
        report.unsearched_scopes = [
            {
                "folder": str(self._work_dir / "store" / scope),
                "has_used_subject_column": scope in self._scopes,
                "answers_without_subject": unknown[scope],
            }
            for scope in sorted(unsearched)
        ]
        report.answers_without_subject = unknown.total()
        for kind, name in sorted(places):
            getattr(report, kind).append(name)
        report.subjects = len(self._subjects)
        report.not_found = [n for n, subject in enumerate(self._subjects, 1) if subject not in self.traces.found]
        report.answers, report.samples, report.runs = len(self.traces.answered), len(self._samples), len(self._cleared)
        report.complete = not (self._dry_run or report.under_way or report.damaged or unsearched & self._scopes)

    @contextmanager
    def _guard(self, folders: CacheFolders | None = None) -> Iterator[None]:
        """One bad file stops the erasure nowhere else."""
        try:
            yield
        except RecordError as error:
            if isinstance(error, MissingFile) and self._has_moved(error.file, folders):
                self.again = True
            elif not any(told.startswith(str(error).partition(". ")[0]) for told in self.report.damaged):
                self.report.damaged.append(str(error))

    def _has_moved(self, file: Location, folders: CacheFolders | None) -> bool:
        """A file that was merged away or compacted is missed only once."""
        if folders and not self._dry_run:
            folders.cache.drop_if_deleted(file)
        return self._missed.setdefault(str(file), self._round) == self._round


def _named(run: RunEraser) -> dict[str, Any]:
    passes = run.ledger.state.passes
    return {**(passes[-1].planned.task.model_dump() if passes else {}), "folder": str(run.folder)}


def _date(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def uses_files(folders: CacheFolders) -> list[Location]:
    return [folders.cache.folder / file.name for file in folders.cache.catalog.read().uses]


def names_subjects(folders: CacheFolders) -> bool:
    blocks = (block for file in folders.cache.catalog.read().uses for block in folders.cache.uses(file))
    return any(block["subject"].null_count < len(block) for block in blocks)


def erase_answers(folders: CacheFolders, traces: Traces, *, dry_run: bool) -> bool:
    """Returns whether there was anything to erase. If so, it is gone only once a later call finds nothing."""
    cache = folders.cache
    if not dry_run and cache.folder.files():
        cache.sweep()  # after this, no writer that has read an erased answer can add it again
    base = cache.catalog.read()
    answers = [file for file in base.answers if traces.has_answers(cache.folder / file.name)]
    uses = [file for file in base.uses if traces.keys_in(cache.folder / file.name)]
    if (answers or uses) and not dry_run:
        kept_answers = (traces.without(block) for file in answers for block in cache.segment(file).blocks())
        kept_uses = (traces.without(block) for file in uses for block in cache.uses(file))
        cache.rewrite(base, [*answers, *uses], kept_answers, NewRows(kept_uses, sum(file.rows for file in uses)))
    return (not dry_run and drop_orphans(cache)) or bool(answers or uses)


def count_without_subject(folders: CacheFolders, traces: Traces, starts: Collection[float]) -> int:
    """The stored answers that no pass with subject_column has used. Such passes began at the times in `starts`.

    A use bears that time, which tells a row that is nobody's from one whose subject was not asked for.
    """
    known = pc.field("subject").is_valid() | pc.field("used_at").isin(pa.array(starts, pa.float64()))
    cache = folders.cache
    catalog = cache.catalog.read()
    segments = map(cache.segment, catalog.answers)
    partitions = partitions_for(sum(file.rows for file in (*catalog.answers, *catalog.uses)))
    uses = (block.filter(known).select(["key"]) for file in catalog.uses for block in cache.uses(file))
    answers = (traces.without(block) for segment in segments for block in segment.blocks(["key"]))

    with scratch_folder() as scratch:
        owned = Spool(KEYS, scratch).add_by_key(uses, partitions)
        stored = Spool(KEYS, scratch).add_by_key(answers, partitions)
        return sum(len(unowned["key"].unique()) for unowned in stored.anti_join(owned))
