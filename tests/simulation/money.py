"""Checks the bill. An excuse covers one charge for one request, whose answer no program could have kept."""

import re
from collections import defaultdict
from itertools import pairwise

from airflow_provider_llm._core.budget.shared import BudgetFolder
from airflow_provider_llm._core.contract.settings import Budget
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.live_worker import LEASE_SECONDS, SAVE_SECONDS
from tests.simulation.scenario import BUDGET, MAX_DRIFT, MAX_ROUNDS, SETTLE_SECONDS
from tests.simulation.scheduler import EPOCH

_SLACK = 1.0  # for the calls that a save makes, none of them stalled
_LEAST_STALL = LEASE_SECONDS - SAVE_SECONDS - 2 * MAX_DRIFT - _SLACK

LOST_REPLY = "the reply to an on-demand call was lost"
KILLED = "in flight or unsaved when its worker was killed"
STALLED = "in flight or unsaved when its worker was frozen, or cut off from storage, past its lease"
NOT_STORED = "in flight or unsaved when storage began to refuse its worker's saves"
LATE_CREATE = "a create took effect after settle_seconds"
ABANDONED = "its job would not stop or could not be reached, and is on record as doubtful"
NOT_AWAITED = "after batch_until, a run did not wait for another run's job"
UNREPAIRED = "an invalid answer whose repair was cut short was asked for afresh"
DEAD_CALL = "a call died and nobody repeated it, so the next run that is short of money settles for it"


class Audit:
    def __init__(self, world):
        self._world = world

    def check(self):
        by_request, by_task = defaultdict(list), defaultdict(list)
        for charge in self._world.charges:
            if not charge.is_spoiled:
                by_request[charge.service, charge.prompt, charge.repairs].append(charge)
            if not charge.flaw:  # one good answer is enough, whichever round or step gave it
                by_request[charge.service, charge.prompt].append(charge)
                by_request[charge.task, charge.prompt].append(charge)
            self._was_called_for(charge)
            if charge.trip.process.cap is not None:
                by_task[charge.trip.process.task].append(charge)
        for charges in dict.fromkeys(map(tuple, by_request.values())):
            if len(charges) > 1:
                self._billed_once(charges)
        for task, charges in by_task.items():
            self._within_cap(task, charges)
        self._within_budget([charge for charge in self._world.charges if charge.trip.process.budget_usd])

    def _was_called_for(self, charge):
        world, task, shown = self._world, charge.task, charge.repairs
        if shown and (shown.flaw in (None, "refused") or shown.prompt != charge.prompt or _round(charge) > MAX_ROUNDS):
            world.violate("needless repair", f"{charge.answer} repairs {shown.answer} in round {_round(charge)}")
        step = task.arguments if charge.service is world.service else task.arguments["fallback"][0]
        is_for_batch = step["mode"] == "batch" and not step.get("canary_rows")
        if is_for_batch and not charge.job and not _is_late(charge):
            world.violate("left batch early", f"{charge.answer} was bought on demand at {charge.at:.1f}")
        first = world.service
        if charge.service is not first and charge.prompt not in first.habits.flaws:
            is_due = _is_late(charge) or charge.at >= task.plan.starts_at + decisions.OUTAGE_SECONDS - MAX_DRIFT
            if not first.has_failed(charge.prompt) and not (is_due and (first.failed_calls or first.errors)):
                world.violate("needless fallback", f"{charge.answer} was bought from {charge.service.model}")

    def _billed_once(self, charges):
        excuses = {charge: self._excuse(charge) or self._not_awaited(charge, charges) for charge in charges}
        for charge, following in pairwise([charge for charge in charges if not excuses[charge]]):
            excuses[charge] = self._unrepaired(charge, following)
        for charge, following in pairwise([charge for charge in charges if not excuses[charge]]):
            if not self._world.copies.is_committed(charge.answer) and self._world.upkeep.deleted(charge, following.at):
                del excuses[charge]  # a person asked for that
        charges = list(excuses)
        if len(bare := [charge for charge in charges if not excuses[charge]]) > 1:
            bills = ", ".join(f"{c.answer.rstrip('.')} by {c.trip.process.name} at {c.at:.1f}" for c in bare)
            self._world.violate("billed twice", bills)
        for excuse in list(filter(None, excuses.values()))[: len(charges) - 1]:
            self._world.excuse("billed twice", excuse)

    def _within_cap(self, task, charges):
        cap = charges[0].trip.process.cap
        purges = [at for at, _ in self._world.storage.purges_of(task.name)]
        spent = defaultdict(list)  # a purge of the run's records starts its budget again
        for charge in charges:
            spent[sum(at < charge.trip.sent_at for at in purges)].append(charge)
        over = [stretch for stretch in spent.values() if _usd(stretch) > cap]
        if any(_usd(charge for charge in stretch if not _created_late(charge)) > cap for stretch in over):
            self._world.violate("cap passed", f"{task.name} was billed ${_usd(charges)} under a cap of ${cap}")
        elif over:
            self._world.excuse("cap passed", LATE_CREATE)

    def _within_budget(self, charges):
        world = self._world
        balance = BudgetFolder.of(Budget(name=BUDGET, usd=0), world.work_dir).read()
        for usd in {charge.trip.process.budget_usd for charge in charges}:
            self._at_most(usd, [c for c in charges if c.trip.process.budget_usd <= usd], "budget passed")
        # Or else the next run could pass it.
        counted = sum(balance.spent.values()) + sum(hold.bound_usd for hold in balance.holds)
        self._at_most(counted, charges, "spending forgotten")
        for hold in balance.holds:
            task = world.tasks[re.match(r"run\d+", hold.task.run_id)[0]]
            if task.unfinished_calls:
                world.excuse("money reserved", DEAD_CALL)
            else:
                world.violate("money reserved", f"{task.name} has ended, and still has {hold!r}")

    def _at_most(self, usd, charges, promise):
        if _usd(charge for charge in charges if not _created_late(charge)) > usd + 1e-9:
            self._world.violate(promise, f"${_usd(charges)} was billed, which is more than ${usd}")
        elif _usd(charges) > usd + 1e-9:
            self._world.excuse(promise, LATE_CREATE)

    def _excuse(self, charge):
        if charge.job:
            return LATE_CREATE if _created_late(charge) else self._abandoned(charge)
        trip, process = charge.trip, charge.trip.process
        if trip.fault in ("fails after", "fails, and lands late"):
            return LOST_REPLY
        saved_at = self._saved_at(charge)
        for start, end in _joined(process.stalls):
            if end - start >= _LEAST_STALL and trip.sent_at <= start + LEASE_SECONDS and saved_at > start:
                return STALLED
        if process.ended_at is None or saved_at <= process.ended_at:
            return None
        if trip.returned_at is None:
            return KILLED if process.killed or process.told_to_stop_at is not None else None
        refusals = [at for at in process.failed_writes if at > self._last_write(process, trip.sent_at)]
        if sum(at > trip.returned_at for at in refusals) > 1 and trip.sent_at <= refusals[0] + _SLACK:
            return NOT_STORED
        held_up = sum(end - start for start, end in process.stalls if end > trip.returned_at)
        if process.killed and process.ended_at - trip.returned_at <= SAVE_SECONDS + _SLACK + held_up:
            return KILLED
        return None

    def _abandoned(self, charge):
        job, events = charge.job, self._world.copies.events
        doubted = (
            at for at, e in events if e["kind"] == "replaced" and e["part_id"] == job.token and e.get("doubtful_usd")
        )
        failed = charge.service.failed_calls
        for at in doubted:
            if job.deaf or any(job.trip.sent_at <= failed_at <= at for failed_at in failed):
                return ABANDONED
        return None

    def _not_awaited(self, charge, charges):
        """Whether a late run bought it too, while this one's run had a job out and had not stored the answer."""
        jobs = [job for job in charge.service.jobs if job.trip.process.task is charge.task]
        for other in charges:
            is_another_run = other.task is not charge.task or (other is not charge and charge.task.plan.twins)
            late_at = other.task.plan.late_at - MAX_DRIFT
            was_out = any(self._claimed_at(job) < other.at and job.cleaned_up_at > late_at for job in jobs)
            if is_another_run and _is_late(other) and not other.job and was_out and self._saved_at(charge) > late_at:
                return NOT_AWAITED
        return None

    def _unrepaired(self, charge, following):
        """Whether a wrong answer still had rounds to go when its turn was ended or another run took it up."""
        if charge.flaw in (None, "refused") or charge.repairs:
            return None
        later = [c for c in self._world.charges if _first(c) is charge and c.at < following.at and not self._excuse(c)]
        if any(not c.flaw or _round(c) == MAX_ROUNDS for c in later):
            return None
        between = (e for at, e in self._world.copies.events if charge.trip.sent_at < at < following.at)
        if following.task is not charge.task or any(e["kind"] == "planned" or e.get("cut_short") for e in between):
            return UNREPAIRED
        return None

    def _claimed_at(self, job):
        """From then on, other runs must take it that the job may exist."""
        return min(at for at, e in self._world.copies.events if e["kind"] == "claimed" and e["part_id"] == job.token)

    def _saved_at(self, charge):
        return min((copy.written_at for copy in self._world.copies.of(charge.answer)), default=float("inf"))

    def _last_write(self, process, before):
        versions = self._world.storage.versions
        return max(
            version.written_at for version in versions if version.writer is process and version.written_at < before
        )


def _usd(charges):
    return round(sum(charge.usd for charge in charges), 9)


def _first(charge):
    return _first(charge.repairs) if charge.repairs else charge


def _round(charge):
    return 1 + _round(charge.repairs) if charge.repairs else 1


def _is_late(charge):
    return charge.trip.sent_at >= charge.task.plan.late_at - MAX_DRIFT


def _created_late(charge):
    if charge.job is None:
        return False
    # A create is sent soon after its claim, so a clock that is behind excuses nothing.
    claimed_at = max(charge.job.claimed_at, EPOCH + charge.trip.sent_at - SETTLE_SECONDS / 2)
    return charge.job.created - claimed_at >= SETTLE_SECONDS - MAX_DRIFT


def _joined(stalls):
    """Stalls that follow each other closely hold up one save together. That save may begin with any of them."""
    joined = []
    for start, end in sorted(stalls):
        for earlier in joined:
            if start <= earlier[1] + _SLACK:
                earlier[1] = max(earlier[1], end)
        joined.append([start, end])
    return joined
