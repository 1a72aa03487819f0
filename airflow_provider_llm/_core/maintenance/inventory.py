"""What a work_dir holds. Only folders that are named as we name them count, in case it is shared with other data."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from typing import NoReturn

from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.backend import Backends
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.ledger.events import Planned, Replaced
from airflow_provider_llm._core.ledger.records import PURGE_MARKS, Ledger
from airflow_provider_llm._core.ledger.state import PartStatus, State
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_worker import LiveParts
from airflow_provider_llm._core.run.reservations import commit
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import folder_name, is_folder_name

_OUR_ENDINGS = (".parquet", ".json", ".alive", ".draft")
_DIGEST = re.compile(r"[0-9a-f]{12,}")

# No service keeps a job's results for longer than this.
RESULTS_KEPT_SECONDS = 45 * 86_400


@dataclass(frozen=True)
class RunFolder:
    folder: Location
    files: list[Location]


@dataclass(frozen=True)
class CacheFolders:
    """Where a cache lies."""

    work_dir: Location
    scope: str
    settings_digest: str

    @classmethod
    def of(cls, work_dir: Location, planned: Planned) -> CacheFolders:
        return cls(work_dir, planned.task.scope_name(planned.settings.policy.reuse_scope), planned.plan.settings_digest)

    @property
    def cache(self) -> Cache:
        return Cache(self.work_dir / "store" / self.scope / self.settings_digest)


def run_folders(work_dir: Location, dag_id: str | None = None) -> list[RunFolder]:
    runs = defaultdict(list)
    for file in our_files(work_dir / "runs" if dag_id is None else work_dir / "runs" / folder_name(dag_id)):
        if len(steps := file.relative_to(work_dir).split("/")) > 4:
            runs["/".join(steps[:4])].append(file)
    return [RunFolder(work_dir / folder, files) for folder, files in runs.items()]


def caches(work_dir: Location) -> list[CacheFolders]:
    paths = (file.relative_to(work_dir).split("/") for file in our_files(work_dir / "store"))
    names = {(steps[1], steps[2]) for steps in paths if len(steps) > 3 and _DIGEST.fullmatch(steps[2])}
    return [CacheFolders(work_dir, *name) for name in sorted(names)]


def our_files(top: Location) -> list[Location]:
    """`top` is a folder whose own folders we name, such as one directly in work_dir."""
    files = (file for file in top.files() if file.name.endswith(_OUR_ENDINGS))
    return [file for file in files if is_folder_name(file.relative_to(top).partition("/")[0])]


def modified_at(file: Location) -> float | None:
    try:
        return file.fs.modified(file.path).timestamp()
    except FileNotFoundError:
        return None


def is_old(file: Location, cutoff: float) -> bool:
    return (modified := modified_at(file)) is not None and modified <= cutoff


def size_of(file: Location) -> int:
    try:
        return file.fs.size(file.path)
    except FileNotFoundError:
        return 0


def store_clock(work_dir: Location, machine_time: Callable[[], float], dry_run: bool) -> Clock:
    """The time by which runs date their records. A dry run writes nothing, and so keeps the machine's."""
    clock = Clock(machine_time)
    if not dry_run and (not work_dir.is_local or work_dir.local_path.is_dir()):
        clock.set_by(work_dir / PURGE_MARKS / folder_name("clock"))  # where a purge sweeps up
    return clock


def is_under_way(state: State, now: float) -> bool:
    return bool(state.passes) and state.current.active and now < state.current.deadline


def is_attended(state: State, now: float) -> bool:
    """Whether a try may be at work on it."""
    return is_under_way(state, now) and state.current.attended


def may_have_a_job(state: State, now: float) -> bool:
    """Running, or with answers that a later try may still collect."""
    jobs = any(not part.part.live and part.stage is not PartStatus.NEW for part in state.open_parts)
    return jobs and now < state.current.deadline + RESULTS_KEPT_SECONDS


def settle(work_dir: Location, ledger: Ledger, now: Callable[[], float] = time.time) -> bool:
    """End a run's turns and commit its answers. False if they cannot be ended."""
    if not end_turns(work_dir, ledger, now):
        return False
    for turn in ledger.state.uncommitted:
        commit(_workspace(work_dir, ledger, now), turn)
    return ledger.refresh().is_settled


def end_turns(work_dir: Location, ledger: Ledger, now: Callable[[], float]) -> bool:
    """Close a run's parts, so that nothing more is bought for them. Safe to repeat, and beside a new try.

    False if it is under way, if a worker is still at it, or if one of its jobs may be running.
    """
    state = ledger.refresh()
    if is_under_way(state, now()) or may_have_a_job(state, now()):
        return False
    if state.is_settled:
        return True
    current, by = state.current, state.current.by
    for part in state.open_parts:
        if state.current is not current or current.by != by:
            return False
        if part.part.live and part.stage is PartStatus.INTENDED:
            LiveParts(_workspace(work_dir, ledger, now)).close(part)
        else:
            may_exist = part.stage is PartStatus.INTENDED  # a job that nobody looked for
            doubtful_usd = (part.part.max_cost_usd or 0.0) * may_exist
            ledger.append(Replaced(part_id=part.part.id, claims=part.intents, doubtful_usd=doubtful_usd))
    if current.turns and (ending := decisions.ending(state, current, len(current.turns), expired=True)):
        ledger.append(ending)
    return not state.open_parts


def _workspace(work_dir: Location, ledger: Ledger, now: Callable[[], float]) -> Workspace:
    task = ledger.state.current.planned.task
    space = Workspace(work_dir, task, Backends(_no_service), clock=Clock(now), is_marked=True)
    space.ledger, space.folder = ledger, ledger.run_folder
    return space


def _no_service(*_: object) -> NoReturn:
    raise LLMError("Maintenance calls no service.")
