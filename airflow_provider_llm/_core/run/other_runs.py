"""Other runs that hold reservations in this run's cache, or money in its budget.

Their ledgers are open to all, so whoever waits for a run can also act for it: collect its jobs, close the parts
that it has abandoned, and commit its answers. A reservation never waits for another, and a run that waits for money
has settled its own, so no wait lasts for good.
"""

from __future__ import annotations

import logging
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.limits import within
from airflow_provider_llm._core.budget.shared import BudgetFolder, Hold
from airflow_provider_llm._core.cache.catalog import Reservation
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.contract.errors import LLMError, RecordError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.migrations.work_dir import mark
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.batch_jobs import UnreadableResults
from airflow_provider_llm._core.run.funding import limits_of
from airflow_provider_llm._core.run.live_worker import last_heartbeat
from airflow_provider_llm._core.run.parts import PartSteps
from airflow_provider_llm._core.run.reservations import awaited_reservations, clear_orphaned_files, commit, saved_by
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._core.storage.tables import MissingFile, StoredTable

log = logging.getLogger(__name__)


class Neighbours:
    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._spaces = {(space.task, True): space}
        self._awaited: dict[str, pa.Array] = {}  # by the turn's file, the keys that no holder is known to have saved
        self._read: set[tuple[str, str]] = set()
        self._announced: set[str] = set()

    def arrive(self) -> None:
        """Before a pass looks for answers: store those of runs that have given up."""
        planned = self._space.state.current.planned
        if not self._space.is_marked:
            mark(self._space.work_dir)
            self._space.is_marked = True
        catalog = self._space.cache(planned).catalog.read()
        clear_orphaned_files(self._space, planned, catalog)
        # Each arrival looks after a few, or many runs at once would all read each other's ledgers.
        for reservation in catalog.reservations[:1] + catalog.reservations[1:][-1:]:
            try:
                self._tend(reservation, awaited=False)
            except LLMError as error:
                log.warning(f"The answers of run {reservation.task.run_id} were not collected: {error}")

    def wait(self) -> Wait | None:
        """None once the runs that the last turn left requests to have saved their answers, or let go of them."""
        current = self._space.state.current
        if not current.turns or not current.turns[-1].rounds[0].holders:
            return None
        standing = awaited_reservations(current, self._space.cache(current.planned).catalog.read())
        waits = {held: wait for held in standing if (wait := self._tend(held, awaited=True))}
        if not waits or not all(map(self.is_awaited, waits)) or self._are_saved(current, standing):
            return None
        for reservation in waits:
            self._announce(current, reservation)
        return decisions.wait_for_others(self._space.state, list(waits.values()), self._space.clock.now())

    def wait_for_money(self) -> Wait | None:
        """None once as much is free as the last round wanted, or once that can no longer happen."""
        space, current = self._space, self._space.state.current
        if not (wanted := current.awaited_usd):
            return None

        def is_short() -> bool:
            limits = limits_of(space)
            can_be_had = all(within(wanted, limit.left) for limit in limits)
            return can_be_had and not all(within(wanted, limit.free) for limit in limits)

        if is_short() and (budget := current.policy.budget):
            folder = BudgetFolder.of(budget, space.work_dir)
            for hold in folder.read().holds:
                if hold.task != space.task or not space.state.pass_named(hold.pass_id):
                    self._tend_hold(folder, hold)
        if not is_short():
            return None
        anything = Wait(watched=(), until=current.deadline, poll_interval=current.policy.poll_interval)
        return decisions.wait_for_others(space.state, [anything], space.clock.now())

    def _tend_hold(self, folder: BudgetFolder, hold: Hold) -> None:
        space = self._space_of(hold.task, judges=False)  # it may be any task's
        state = space.ledger.refresh()
        if not (owner := state.pass_named(hold.pass_id)):
            folder.update(lambda now: now.without(hold, hold.bound_usd))
            if hold.bound_usd:
                log.warning(
                    f"The records in {space.folder} are gone, so all that the run had reserved counts as spent."
                )
        elif not hold.round:
            if owner is not state.current or space.clock.now() >= decisions.idle_until(state):
                folder.update(lambda now: now.without(hold))
        else:
            try:
                waits = None if hold.is_paused(owner) else self._act_for(space, owner, hold)
                if not waits or hold.is_paused(owner):
                    folder.update(lambda now: now.settled(state))
            except (LLMError, ImportError) as error:  # its connection or its SDK may be out of this run's reach
                log.warning(f"Run {hold.task.run_id} has money reserved, and its jobs cannot be collected: {error}")

    def is_awaited(self, reservation: Reservation) -> bool:
        current, now = self._space.state.current, self._space.clock.now()
        rows, theirs = current.policy.rows_per_request, reservation.rows_per_request
        if rows != theirs and (self._space.is_judged or (rows == 1 and current.policy.reuse != "any")):
            return False  # its answers would not serve
        if not decisions.is_late(current.planned, now):
            return True
        holder = self._space_of(reservation.task).ledger.refresh().pass_named(reservation.pass_id)
        return holder is None or decisions.is_worth_awaiting(holder, current, now)

    def _are_saved(self, current: Pass, holders: Sequence[Reservation]) -> bool:
        *earlier, opened = (turn.rounds[0] for turn in current.turns[-2:])
        # A turn that gained nothing from what was saved would gain nothing again, as when our validator rejects it.
        if not opened.awaited_file or any(other.awaited == opened.awaited and not opened.parts for other in earlier):
            return False
        name, keys = opened.awaited_file, self._awaited_keys(opened.awaited_file)
        # A holder that has let go has put its share in the cache, or left it to us.
        if len(holders) < len(opened.holders):
            held = [StoredTable(holder.keys_file(self._space.work_dir), "") for holder in holders]
            with suppress(RecordError):
                keys = keys.filter(pc.is_in(keys, pa.concat_tables(table.read() for table in held)["key"]))
        for file in (file for holder in holders for file in saved_by(holder, self._space.work_dir)):
            if len(keys) and (name, file.path) not in self._read:
                with suppress(MissingFile):  # merged into another, which the next look finds
                    answers = Segment(file).read(["key", "final"])
                    keys = keys.filter(pc.invert(pc.is_in(keys, answers["key"].filter(answers["final"]))))
                    self._read.add((name, file.path))
        self._awaited[name] = keys
        return not len(keys)

    def _awaited_keys(self, name: str) -> pa.Array:
        if name not in self._awaited:
            self._awaited = {name: StoredTable(self._space.folder / name, "").read()["key"].combine_chunks()}
        return self._awaited[name]

    def _announce(self, current: Pass, reservation: Reservation) -> None:
        """Someone who expects an answer in seconds must not be left to wonder for days."""
        space, name = self._space_of(reservation.task), current.turns[-1].rounds[0].awaited_file
        for part in space.state.open_parts:
            if name and part.job_id and part.job_id not in self._announced:
                self._announced.add(part.job_id)
                with suppress(MissingFile):  # it has ended
                    if shared := len(
                        space.part_index(part.part).filter(pc.field("key").isin(self._awaited_keys(name)))
                    ):
                        log.log(
                            logging.WARNING if not current.policy.makes_jobs or self._space.repeats else logging.INFO,
                            f"Waiting for the batch job {part.job_id} of another run, which is buying "
                            f"{counted(shared, 'request')} that this one needs too. With reuse=False, they are "
                            "bought again now.",
                        )

    def _tend(self, reservation: Reservation, *, awaited: bool) -> Wait | None:
        """Do for a holder what can be done now. Returns what it still waits for."""
        space, clock = self._space_of(reservation.task), self._space.clock
        state = space.ledger.refresh()
        if (owner := state.pass_named(reservation.pass_id)) is None:
            if not state.passes:
                log.warning(f"The records in {space.folder} are gone. Answers that it had not stored are bought again.")
            self._release(reservation)
            return None
        if not awaited and not decisions.has_given_up(state, owner, clock.now()):
            return None
        wait = self._act_for(space, owner, reservation)
        if not wait and reservation.turn > len(owner.turns):
            self._release(reservation)
        return wait

    def _act_for(self, space: Workspace, owner: Pass, reservation: Reservation | Hold) -> Wait | None:
        """None once the turn is over, and committed if it was opened."""
        state, clock = space.state, self._space.clock
        given_up = decisions.has_given_up(state, owner, clock.now())

        def expired_at() -> float:
            if not owner.attended:
                return 0.0
            beats = (last_heartbeat(space.folder, part) for part in owner.open_parts if part.part.live)
            return decisions.expired_at(state, owner, max([reservation.at, *(beat.at for beat in beats if beat)]))

        if not state.is_over(owner, reservation.turn):
            steps, expired = PartSteps(space, self._space.state.current.policy), clock.now() >= expired_at()
            try:
                for part in owner.open_parts:
                    is_taken = expired or decisions.takes_over(self._space.state.current, part, clock.now())
                    steps.follow(part, expired=is_taken and not state.is_over(owner, reservation.turn))
                steps.clean_up(owner)
            except LLMError as error:
                if given_up or isinstance(error, RecordError | UnreadableResults):
                    raise
                log.warning(f"Waiting for run {reservation.task.run_id} to collect its own jobs: {error}")
            may_pause = isinstance(reservation, Hold) and not given_up
            ending = decisions.ending(state, owner, reservation.turn, clock.now() >= expired_at(), may_pause=may_pause)
            if ending and space.ledger.append(ending) and ending.cut_short:
                log.info(f"Run {reservation.task.run_id} has gone quiet, so its unsent requests are taken over.")
        if not state.is_over(owner, reservation.turn):
            return decisions.wait_for_holder(owner, expired_at(), clock.now())
        if reservation.turn <= len(owner.turns):
            commit(space, owner.turns[reservation.turn - 1])
        return None

    def _release(self, reservation: Reservation) -> None:
        cache = self._space.cache(self._space.state.current.planned)
        cache.catalog.update(lambda catalog: catalog.released_by(reservation.holder))

    def _space_of(self, task: TaskRun, *, judges: bool = True) -> Workspace:
        if (task, judges) not in self._spaces:
            answer_type = self._space.answer_type if judges else None
            self._spaces[task, judges] = replace(
                self._space, task=task, answer_type=answer_type, on_progress=lambda state, done: None
            )
        return self._spaces[task, judges]
