"""Removes old runs from a work_dir, and then the answers that no remaining run has used."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

from airflow_provider_llm._core.budget.shared import Balance, BudgetFolder
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Budget
from airflow_provider_llm._core.ledger.records import PURGE_MARKS, Ledger
from airflow_provider_llm._core.ledger.state import PartStatus, State
from airflow_provider_llm._core.maintenance import spend
from airflow_provider_llm._core.maintenance.inventory import (
    RESULTS_KEPT_SECONDS,
    CacheFolders,
    RunFolder,
    caches,
    end_turns,
    is_old,
    is_under_way,
    modified_at,
    our_files,
    run_folders,
    settle,
    size_of,
    store_clock,
)
from airflow_provider_llm._core.maintenance.retention import KeptRuns, Pruner
from airflow_provider_llm._core.migrations.work_dir import MARKER, migrate
from airflow_provider_llm._core.storage.locations import Location, delete_all, remove_empty_folders
from airflow_provider_llm._core.storage.names import is_folder_name

_LONGEST_START_SECONDS = 3_600


@dataclass
class PurgeReport:
    runs: int = 0
    answer_files: int = 0
    bytes: int = 0
    in_use: list[str] = field(default_factory=list)
    damaged: list[str] = field(default_factory=list)


def in_use(state: State, now: float) -> bool:
    """Under way, or holding a job whose answers a later try may still collect."""
    uncollected = any(part.stage is not PartStatus.NEW for part in state.open_parts)
    return is_under_way(state, now) or (uncollected and now < state.current.deadline + RESULTS_KEPT_SECONDS)


def purge(work_dir: Location, older_than: float, now: Callable[[], float], *, dry_run: bool = False) -> PurgeReport:
    clock = store_clock(work_dir, now, dry_run)  # first, so that a slow migration makes nothing old enough to go
    migrate(work_dir)
    return _Purge(work_dir, clock.started_at - older_than, clock.now, dry_run).run()


class _Purge:
    def __init__(self, work_dir: Location, cutoff: float, now: Callable[[], float], dry_run: bool) -> None:
        self._work_dir, self._cutoff, self._now, self._dry_run = work_dir, cutoff, now, dry_run
        self._report, self._kept = PurgeReport(), KeptRuns(work_dir, now)
        self._removed: set[str] = set()
        self._migrated_at = modified_at(work_dir / MARKER) or 0.0

    def run(self) -> PurgeReport:
        # Twice, since what becomes of a dead run's answers depends on which runs are kept.
        runs = run_folders(self._work_dir)
        for step in (self._is_due, self._remove):
            runs = [run for run in runs if self._take(step, run)]
        self._report.runs = len(self._removed - set(self._report.in_use))
        scopes_in_use = {place.scope for place in caches(self._work_dir) if self._prune(place)}
        self._remove_leftovers(scopes_in_use)
        if not self._dry_run:
            marks = our_files(self._work_dir / PURGE_MARKS)
            delete_all([mark for mark in marks if is_old(mark, self._now() - RESULTS_KEPT_SECONDS)])
        if self._work_dir.is_local and not self._dry_run:
            for top in ("runs", "store", PURGE_MARKS):
                for folder in (self._work_dir / top).local_path.glob("*"):
                    if is_folder_name(folder.name):
                        remove_empty_folders(Location.local(folder))
        return self._report

    def _take(self, step: Callable[[RunFolder, Ledger], bool], run: RunFolder) -> bool:
        """A run for which the step says no is kept."""
        ledger = Ledger(run.folder, self._now)
        try:
            self._kept.watch(ledger)
            if step(run, ledger):
                return True
            self._kept.keep(ledger)
        except RecordError as error:
            self._report.damaged.append(str(error))
            self._kept.keep_damaged(run)
        return False

    def _is_due(self, run: RunFolder, ledger: Ledger) -> bool:
        state = ledger.state
        if in_use(state, self._now()) or _is_starting(state, run.files, self._now()):
            if (job := self._job_of(run, state)) not in self._report.in_use:
                self._report.in_use.append(job)
            return False
        # A ledger that ends in an interrupted purge has no age that matters.
        dated = [file for file in run.files if state.passes or not file.is_within(run.folder / "ledger")]
        # A migration writes files anew, so up to then only the records tell a run's age.
        is_stale = bool(state.passes) and state.updated_at <= self._cutoff
        cutoff = max(self._cutoff, self._migrated_at) if is_stale else self._cutoff
        return _is_as_listed(run, ledger) and all(is_old(file, cutoff) for file in dated)

    def _remove(self, run: RunFolder, ledger: Ledger) -> bool:
        if not _is_as_listed(run, ledger):
            return False
        size, job = sum(map(size_of, run.files)), self._job_of(run, ledger.state)
        if not self._dry_run and not self._delete(run, ledger):
            return False
        self._removed.add(job)
        self._report.bytes += size
        return True

    def _job_of(self, run: RunFolder, state: State) -> str:
        """The folder of the job's own run, since its levels and the steps of its fallback are reported as one."""
        return str(state.current.planned.task.job.folder(self._work_dir) if state.passes else run.folder)

    def _delete(self, run: RunFolder, ledger: Ledger) -> bool:
        state, files = ledger.state, run.files
        budgets, is_wanted = state.budgets, self._has_wanted_answers(run, state)
        if is_wanted or (budgets and not state.is_settled):
            last_try, close = state.current.by, settle if is_wanted else end_turns
            if not close(self._work_dir, ledger, self._now) or state.current.by != last_try:
                return False
            written = [file for name in ("bought", "ledger") for file in (run.folder / name).files()]
            files = list(dict.fromkeys([*files, *written]))
        records, passes = state.records, {owner.id for owner in state.passes}
        spend.archive(self._work_dir, ledger)
        settled = self._update(budgets, lambda balance: balance.settled(state))
        if not ledger.purge(records, files):
            return False
        # What is still held is for turns that were never opened, and only now is it certain that none will be.
        self._update(settled, lambda now: now.but(holds=tuple(h for h in now.holds if h.pass_id not in passes)))
        return True

    def _update(self, budgets: Iterable[Budget], change: Callable[[Balance], Balance]) -> list[Budget]:
        """Returns those that are not damaged. One that is restored later counts a purged run's hold as spent."""
        updated = []
        for budget in budgets:
            try:
                BudgetFolder.of(budget, self._work_dir).update(change)
                updated.append(budget)
            except RecordError as error:
                if str(error) not in self._report.damaged:
                    self._report.damaged.append(str(error))
        return updated

    def _has_wanted_answers(self, run: RunFolder, state: State) -> bool:
        """Whether it paid for answers that are on no cache, and that a kept run may be waiting for."""
        places = (CacheFolders.of(self._work_dir, owner.planned) for owner in state.passes)
        return (
            not state.is_settled
            and any(file.is_within(run.folder / "bought") for file in run.files)
            and any(self._kept.needs(place) or self._kept.in_doubt(place.scope) for place in places)
        )

    def _prune(self, place: CacheFolders) -> bool:
        """True if the cache still holds answers."""
        if self._kept.in_doubt(place.scope):
            return True
        try:
            pruned = Pruner(place, self._kept, self._cutoff, self._now, self._dry_run).prune()
        except RecordError as error:
            self._report.damaged.append(str(error))
            return True
        self._report.answer_files += pruned.answer_files
        self._report.bytes += pruned.bytes
        return pruned.holds_answers

    def _remove_leftovers(self, scopes_in_use: set[str]) -> None:
        """Half-written files, and the notes of scopes that hold nothing."""
        for file in our_files(top := self._work_dir / "store"):
            scope, *rest = file.relative_to(top).split("/")
            is_note = len(rest) == 1 and file.name.endswith(".json")
            unwanted = is_note and scope not in scopes_in_use and not self._kept.in_doubt(scope)
            if (unwanted or file.name.endswith(".draft")) and is_old(file, self._cutoff):
                self._report.bytes += size_of(file)
                if not self._dry_run:
                    file.delete()


def _is_as_listed(run: RunFolder, ledger: Ledger) -> bool:
    """False if a try has added to the ledger since its files were listed."""
    return not ledger.state.passes or ledger.file(ledger.state.records) in run.files


def _is_starting(state: State, files: list[Location], now: float) -> bool:
    """Whether a try has just stored a plan, and is about to write the record that names it."""
    named = {owner.planned.plan.id for owner in state.passes}
    since = max(now - _LONGEST_START_SECONDS, state.current.started_at if state.passes else 0.0)
    plans = (file for file in files if file.path.split("/")[-3] == "plans")
    return any(file.path.split("/")[-2] not in named and not is_old(file, since) for file in plans)
