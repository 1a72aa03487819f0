"""The loop. A first try, a wake-up, a retry and a clear all read the ledger and advance it."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial

from airflow_provider_llm._core.budget.limits import Spend, spend_of
from airflow_provider_llm._core.contract.backend import BatchBackend
from airflow_provider_llm._core.contract.errors import (
    FinalError,
    InputError,
    Interrupted,
    LLMError,
    Outage,
    RecordError,
)
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.prices import PriceList
from airflow_provider_llm._core.contract.settings import Settings
from airflow_provider_llm._core.ledger.events import (
    Attached,
    Compacted,
    Left,
    LeftBatch,
    Planned,
    StopCause,
    Stopped,
    Try,
)
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import PartStatus, Pass, State
from airflow_provider_llm._core.planning.plan import Plan, PlanFiles
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.decisions import PartStep, PassStep, Start
from airflow_provider_llm._core.run.other_runs import Neighbours
from airflow_provider_llm._core.run.parts import PartSteps
from airflow_provider_llm._core.run.progress import ProgressWriter, note_cancelled
from airflow_provider_llm._core.run.reservations import commit, release_holds
from airflow_provider_llm._core.run.retries import open_retry_round
from airflow_provider_llm._core.run.turns import open_turn
from airflow_provider_llm._core.run.waiting import Poller, Wait
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import delete_all, remove_empty_folders
from airflow_provider_llm._core.storage.names import new_id

log = logging.getLogger(__name__)

_POLLS_AFTER_CANCEL = 20


class Overtaken(Interrupted):
    """Another try has taken this run over, or has finished it and removed the files that this one was reading."""


class Run:
    def __init__(self, space: Workspace, pass_id: str | None = None) -> None:
        self.space = space
        self.pass_id = pass_id
        self.not_cancelled: list[str] = []
        self._try_id: str | None = None  # where this process began the try
        self._steps = PartSteps(space)
        self._batch, self._live = self._steps.batch, self._steps.live
        self._neighbours = Neighbours(space)
        self._save_progress = ProgressWriter(lambda: space.folder)

    @property
    def steps(self) -> Sequence[Run]:
        """This run, and those of its fallback."""
        return [self]

    @property
    def states(self) -> list[State]:
        return [step.space.state for step in self.steps]

    def share_limits(self, elsewhere: Callable[[], Spend]) -> None:
        """`elsewhere` is what other runs have taken of max_cost_usd and max_requests."""

        def beside(step: Run) -> Spend:
            others = [other.space.ledger.refresh() for other in self.steps if other is not step]
            return elsewhere().plus(spend_of(others), Spend(spend_of(self.dropped_steps()).written_off().usd))

        for step in self.steps:
            step.space.elsewhere = partial(beside, step)

    def dropped_steps(self) -> list[State]:
        """Those that only an earlier try had. What they spent still counts."""
        space = self.space
        most = max((owner.planned.settings.steps_left for owner in space.state.passes), default=0)
        states = (replace(space, task=space.task.step(number)).state for number in range(len(self.steps), most + 1))
        return [state for state in states if state.passes]

    @property
    def current(self) -> Pass:
        state = self.space.state
        if not state.passes:
            raise RecordError(
                f"There are no records in {self.space.folder}. Every worker must see the same work_dir. "
                "If they were purged, clear the task that made them."
            )
        if self.pass_id not in (None, state.current.id):
            raise Overtaken("A newer try, with other input or settings, has taken over this run.")
        return state.current

    def describe(self, plan: Plan, settings: Settings, by: Try) -> Planned:
        """The record that would start a pass."""
        space, state = self.space, self.space.state
        backend = space.backends.get(settings.target, settings.generation)
        afresh = space.repeats and bool(state.passes) and state.current.succeeded and not state.open_parts
        first_try = state.passes[0].started_at if state.passes and not afresh else space.clock.started_at
        return Planned(
            pass_id=new_id(),
            replaces=state.current.id if state.passes else None,
            task=space.task,
            by=by,
            plan=plan,
            settings=settings,
            tariff=PriceList.of(backend.list_price(), backend.batch_share, settings.policy.prices),
            wire=f"{backend.wire}/{'batch' if settings.policy.makes_jobs else 'live'}"
            if isinstance(backend, BatchBackend)
            else backend.wire,
            deadline=space.clock.now() + settings.policy.deadline.total_seconds(),
            batch_until=decisions.batch_until(settings.policy.batch_until, first_try),
            compacted_at=state.compacted_at,
            afresh=afresh,
        )

    def begin(self, files: PlanFiles, settings: Settings, by: Try) -> None:
        """Attach to the pass under way if its input and settings are these; otherwise start another."""
        self.space.clock.set_by(self.space.folder)
        space, stored, stored_after, self._try_id = self.space, files.plan, None, by.id
        while True:
            state = space.ledger.refresh()
            last = state.current if state.passes else None
            started_at = space.clock.started_at
            if decisions.is_overtaken(last, by, started_at) or space.ledger.purged_a_later_try(by, started_at):
                same_rows = last and last.planned.plan.fingerprint == files.plan.fingerprint
                if last and same_rows and last.planned.settings == settings:
                    self.pass_id = last.id  # the same work, so it may help without taking the run back
                    return
                raise Interrupted("A newer try has taken over this run while this one was reading its input.")
            step = decisions.start(last, files.plan.fingerprint, settings, by)
            if step is Start.NEW_PLAN and stored_after != state.compacted_at:
                stored, stored_after = self._store_plan(files), state.compacted_at
            plan = last.planned.plan if last and step is not Start.NEW_PLAN else stored
            event: Planned | Attached = self.describe(plan, settings, by)
            if last and step is Start.REFUSE:
                raise self._failure(last)
            if last and step is Start.ATTACH:
                deadline = last.deadline if by.is_retry_of(last.by) else event.deadline
                event = Attached(pass_id=last.id, by=by, deadline=deadline)
            if space.ledger.append(event):
                break
        self.pass_id = event.pass_id
        if settings.policy.batch_until is not None and self.current.planned.batch_until is None:
            log.info("batch_until is ignored: it was over 12 hours past at the run's first try, as in a backfill.")
        if running := ", ".join(state.running_jobs):
            if isinstance(event, Attached):
                log.info(f"Attached to the jobs that already exist: {running}")
            else:
                log.info(f"The answers of an earlier try are collected before anything is sent: {running}")

    def _store_plan(self, files: PlanFiles) -> Plan:
        plan = files.plan.model_copy(update={"id": new_id()})
        for file in files.folder.files():
            (self.space.folder / "plans" / plan.id / file.name).upload(file.local_path)
        return plan

    @contextmanager
    def attending(self) -> Iterator[None]:
        """A try that fails or is interrupted says that it has left, so that nobody waits for it."""
        ledger, current = self.space.ledger, self.current
        if not current.attended:
            ledger.append(Attached(pass_id=current.id, by=current.by, deadline=current.deadline))
        left = Left(pass_id=current.id, try_id=self._try_id or current.by.id)
        try:
            yield
        except (Exception, KeyboardInterrupt):
            with suppress(Exception):  # the same fault may keep it from being written
                if current.attended:
                    ledger.append(left)
                release_holds(self.space)
            raise

    def advance(self, *, leave_live: bool = False) -> Wait | None:
        """Do all that can be done now. None means that every row has its outcome."""
        self.space.clock.set_by(self.space.folder)
        with self.attending():
            while True:
                try:
                    return self._advance(leave_live)
                except Outage as outage:
                    if not self._waits_out(outage):
                        raise

    def _waits_out(self, outage: Outage) -> bool:
        if not (silent := decisions.silence(self.current, outage, self.space.clock.now())):
            return False
        self.space.ledger.append(silent)
        what = "It is tried again shortly" if silent.until else "Its rows go to the fallback"
        log.warning(
            f"The service has given no answer for {self.space.clock.now() - silent.since:.0f} s. {what}. {outage}"
        )
        return True

    def settle(self) -> Wait | None:
        """Only collect and store what earlier tries have bought."""
        state = self.space.ledger.refresh()
        if decisions.pass_step(state, self.space.clock.now()) is PassStep.LEAVE_BATCH and state.open_parts:
            self._leave_batch()
        for part in state.open_parts:
            self._steps.follow(part)
        self._commit()
        if state.open_parts and self.space.clock.now() >= self.current.deadline:
            self._give_up(self.current)
            raise self._failure(self.current)
        return decisions.wait(state, self.space.clock.now()) if state.open_parts else None

    def _leave_batch(self) -> None:
        if self.space.ledger.append(LeftBatch(pass_id=self.current.id)) and self.current.policy.mode != "live":
            log.info("batch_until has come, so what has no answer yet goes on demand, at the on-demand price.")

    def _advance(self, leave_live: bool) -> Wait | None:
        space = self.space
        while True:
            space.clock.check()
            state = space.ledger.refresh()
            current, records = self.current, state.records
            for part in state.open_parts:
                self._steps.follow(part)
            for owner in state.passes:
                self._steps.clean_up(owner)
            space.on_progress(state, {})
            match decisions.pass_step(state, space.clock.now()):
                case _ if self.current is not current:
                    continue
                case PassStep.COMMIT:
                    self._commit()
                case PassStep.FAIL:
                    raise self._failure(current)
                case PassStep.DONE:
                    return None
                case PassStep.OPEN_TURN | PassStep.OPEN_RETRY_ROUND if wait := self._wait_for_others(current):
                    if space.clock.now() < current.deadline:
                        return wait
                    self._give_up(current)
                case PassStep.OPEN_TURN:
                    self._open_turn()
                case PassStep.OPEN_RETRY_ROUND:
                    open_retry_round(space)
                    if decisions.is_silent(current) and current.open_parts:
                        raise Outage("Every request has failed.")
                case PassStep.LEAVE_BATCH:
                    self._leave_batch()
                case PassStep.GIVE_UP:
                    self._give_up(current)
                case PassStep.SEND:
                    self._send(current, leave_live)
                    if state.records == records and not space.clock.stopping.is_set():
                        self._report([job for job in self._batch.seen.values() if not job.status.ended])
                        return decisions.wait(state, space.clock.now())

    def _wait_for_others(self, current: Pass) -> Wait | None:
        """An open turn has a reservation, so it waits for nobody's answers."""
        return (None if current.open_turn else self._neighbours.wait()) or self._neighbours.wait_for_money()

    def prepare(self) -> None:
        """Open the first turn if it is due, which takes its share of the budget. Nothing is sent."""
        self.space.clock.set_by(self.space.folder)
        state = self.space.ledger.refresh()
        if self.current.active and state.is_settled and not self.current.turns:
            with self.attending():
                self._open_turn()

    def _open_turn(self) -> None:
        if not self.current.turns:
            self._neighbours.arrive()
        try:
            open_turn(self.space, self.current, self._neighbours.is_awaited)
        except InputError:
            self._commit()  # lets go of what the refused turn had reserved
            raise

    def _commit(self) -> None:
        for turn in self.space.state.uncommitted:
            commit(self.space, turn)

    def complete(self, until: Callable[[], bool] = lambda: False, *, leave_live: bool = False) -> None:
        """Advance, and block between steps, until every row has its outcome or `until` says enough."""
        while (wait := self.advance(leave_live=leave_live)) and not until():
            with self.attending():
                self.poller(wait).block(self.space.clock)
            self.space.backends.renew()  # as a wake-up on another worker would

    def poller(self, wait: Wait) -> Poller:
        return Poller(wait, self.space.backends, self._report)

    def hand_out(self) -> list[str]:
        """Advance until on-demand parts are ready for other workers to take, and return their ids."""
        state = self.space.state

        def ready() -> bool:
            return bool(self.current.rounds) and not any(part.part.canary for part in state.open_parts)

        self.complete(ready, leave_live=True)
        return [part.part.id for part in state.open_parts if part.part.live]

    def work_on(self, part_id: str) -> None:
        """Finish one on-demand part, waiting out any other worker that has it."""
        self.space.clock.set_by(self.space.folder)
        clock = self.space.clock
        while (part := self.space.ledger.refresh().parts.get(part_id)) and part.stage is not PartStatus.CLOSED:
            clock.check()
            if part.owner is not self.current or part.owner.stop or clock.now() >= part.owner.deadline:
                raise FinalError("The run was stopped or planned again, or its deadline passed. Clear the whole group.")
            if self._live.taken(part):
                clock.pause(part.not_before - clock.now())
            else:
                self._live.work(part)

    def stop(self, cause: StopCause, message: str, *, cancel: bool, try_id: str | None = None) -> bool:
        """End the pass. With `try_id`, do nothing if a later try has attached since."""
        state = self.space.ledger.refresh()
        if not state.passes:
            return False
        current = state.current
        stopped = Stopped(pass_id=current.id, try_id=try_id or current.by.id, cause=cause, message=message)
        # The record comes first: it is how the next try knows that we cancelled, not someone outside.
        if not self.space.ledger.append(stopped) and not (current.stop and stopped.try_id == current.by.id):
            return False
        if cancel:
            for part in state.open_parts:
                if not part.part.live and not self._batch.cancel(part):
                    self.not_cancelled.append(part.job_id or part.part.id)
            if self._batch.stopped:
                note_cancelled(self.space.folder, list(self._batch.stopped.values()))
        return True

    def _send(self, current: Pass, leave_live: bool) -> None:
        """Every job that may be created, then one on-demand part."""
        state, clock = self.space.state, self.space.clock
        for part in decisions.unsent(state):
            self._steps.take(decisions.paid_step(state, part, clock.now()), part)
        if current.stop and current.stop[0] == "killed" and current.policy.cancel_on_kill:
            self.stop(*current.stop, cancel=True)  # it was stopped during a create
        for part in decisions.unsent(state):
            step = decisions.paid_step(state, part, clock.now(), leave_live=leave_live)
            if step is PartStep.WORK and not self._live.taken(part):
                return self._live.work(part)
        return None

    def _give_up(self, current: Pass) -> None:
        state, cancel = self.space.state, current.policy.cancel_on_kill
        message = f"The deadline of {current.policy.deadline} has passed."
        if state.waiting_for:
            message += f" The task was waiting because: {state.waiting_for}"
        elif current.awaited_usd:
            message += " The task was waiting for money that other runs have reserved."
        elif current.turns and current.turns[-1].ended:
            message += " The task was waiting for answers that another run is buying."
        if self.stop("deadline", f"{message} Finished answers are kept for the next try.", cancel=cancel) and cancel:
            # Most jobs stop within moments, and what is stored now serves other runs too.
            for _ in range(_POLLS_AFTER_CANCEL):
                for part in state.open_parts:
                    self._steps.follow(part)
                if not state.running_jobs:
                    break
                self.space.clock.pause(min(current.policy.poll_interval, 3.0))

    def _failure(self, stopped: Pass) -> LLMError:
        assert stopped.stop is not None
        cause, message = stopped.stop
        if cause != "deadline":
            return FinalError(message) if cause in decisions.NOT_FOR_A_RETRY else LLMError(message)
        parts = [part for part in self.space.state.parts.values() if part.job_id in self._batch.stopped]
        if jobs := [str(p.job_id) for p in parts if p.collected and p.collected.job_status is BatchStatus.CANCELLED]:
            message += f" Cancelled: {', '.join(jobs)}."
        return LLMError(message) if stopped.policy.deadline_is_timeout else FinalError(message)

    def _report(self, jobs: list[Job]) -> None:
        self._save_progress(jobs)
        done = {job.id: (job.succeeded or 0) + (job.failed or 0) for job in jobs}
        parts = self.space.state.open_parts
        self.space.on_progress(self.space.state, {p.part.id: done[p.job_id] for p in parts if p.job_id in done})


def compact(ledger: Ledger, pass_id: str) -> bool:
    """False if the run still needs its files, or has gone on to another pass. Safe to repeat."""
    state, folder = ledger.refresh(), ledger.run_folder
    if not state.passes or state.current.id != pass_id:
        return False
    # Listed first: what a newer try uploads before the record, it uploads again under another name.
    event, kept = Compacted(after=state.records), ("ledger/", "destinations/", f"samples/{state.current.id}")
    files = [file for file in folder.files() if not file.relative_to(folder).startswith(kept)]
    if not ledger.append(event):
        return False
    ledger.remove_quotes()
    delete_all(files)
    remove_empty_folders(folder)
    return True


def left_running(*states: State) -> str:
    """A sentence, or nothing."""
    parts = [part for state in states for part in state.open_parts]
    running = [part.job_id for part in parts if part.job_id]
    unsure = [part.part.id for part in parts if part.stage is PartStatus.INTENDED and not part.part.live]
    sentences = [
        f"Still running or not yet collected, and kept for the next try: {', '.join(running)}." * bool(running),
        f"A create with no reply may have made a job, which the next try looks for: {', '.join(unsure)}."
        * bool(unsure),
    ]
    return " ".join(filter(None, sentences))


def name_leftovers(error: Exception, *states: State) -> None:
    if note := left_running(*states):
        if isinstance(error, LLMError):
            error.args = (f"{error} {note}",)
        else:
            error.add_note(note)
