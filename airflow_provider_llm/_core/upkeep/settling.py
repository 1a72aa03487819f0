"""Puts on the shelf what a dead run paid for, with no call to any service."""

from __future__ import annotations

import time
from collections.abc import Callable
from typing import NoReturn

from airflow_provider_llm._core.contract.backend import Backends
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.ledger.events import Replaced
from airflow_provider_llm._core.ledger.records import PURGE_MARKS, Ledger
from airflow_provider_llm._core.ledger.state import Stage, State
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_parts import LiveParts
from airflow_provider_llm._core.run.shelving import shelve
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import folder_name

# No service keeps a job's results for longer than this.
RESULTS_KEPT_SECONDS = 45 * 86_400


def store_clock(work_dir: Location, machine_time: Callable[[], float], dry_run: bool) -> Clock:
    """The time by which runs date their records. A dry run writes nothing, and so keeps the machine's."""
    clock = Clock(machine_time)
    if not dry_run and (not work_dir.is_local or work_dir.local_path.is_dir()):
        clock.set_by(work_dir / PURGE_MARKS / folder_name("clock"))  # where a purge sweeps up
    return clock


def is_under_way(state: State, now: float) -> bool:
    return bool(state.passes) and state.current.active and now < state.current.deadline


def may_have_a_job(state: State, now: float) -> bool:
    """Running, or with answers that a later try may still collect."""
    jobs = any(not part.part.live and part.stage is not Stage.NEW for part in state.open_parts)
    return jobs and now < state.current.deadline + RESULTS_KEPT_SECONDS


def settle(work_dir: Location, ledger: Ledger, now: Callable[[], float] = time.time) -> bool:
    """Close a run's parts, end its turns and shelve its answers. Safe to repeat, and beside a new try.

    False if it is under way, if a worker is still at it, or if one of its jobs may be running.
    """
    state = ledger.refresh()
    if is_under_way(state, now()) or may_have_a_job(state, now()):
        return False
    if state.is_settled:
        return True
    current, by = state.current, state.current.by
    space = Workspace(work_dir, current.planned.task, Backends(_no_service), clock=Clock(now))
    space.ledger, space.folder = ledger, ledger.run_folder
    for part in state.open_parts:
        if state.current is not current or current.by != by:
            return False
        if part.part.live and part.stage is Stage.CLAIMED:
            LiveParts(space).close(part)
        else:
            ledger.append(Replaced(part_id=part.part.id, claims=part.claims))
    if current.turns and (ending := decisions.ending(state, current, len(current.turns), forsaken=True)):
        ledger.append(ending)
    for turn in state.unshelved:
        shelve(space, turn)
    return ledger.refresh().is_settled


def _no_service(*_: object) -> NoReturn:
    raise LLMError("Upkeep calls no service.")
