"""What a try does next, from the ledger's state and the time. No I/O."""

from __future__ import annotations

import math
from collections import defaultdict
from datetime import datetime, timedelta
from enum import Enum, auto
from functools import partial
from itertools import takewhile

from airflow_provider_llm._core.contract.errors import Outage
from airflow_provider_llm._core.contract.settings import Settings
from airflow_provider_llm._core.ledger.events import Planned, RoundOpened, Silent, StopCause, Try, Wave
from airflow_provider_llm._core.ledger.state import PartState, PartStatus, Pass, State
from airflow_provider_llm._core.run.waiting import Wait, Watched

# Another try would only repeat these, or undo what a person did on purpose.
NOT_FOR_A_RETRY: tuple[StopCause, ...] = ("cancelled_outside", "refused", "canary")
# A holder that is due to act, and silent for this long, loses its unsent requests to a run that waits for them.
PATIENCE_SECONDS = 12.0
_SLOW_UPLOAD_BYTES_A_SECOND = 1e6
LONGEST_WAIT = 15  # poll intervals
CANCEL_SECONDS = 300.0  # that a job is given to stop, after batch_until
OUTAGE_SECONDS = 1_800.0  # with no answer, after which rows go to the fallback
STALE_SECONDS = 12 * 3_600.0  # a batch_until that is this far past at the first try is a backfill's
FEW = 20  # requests, which go on demand or try something for all
_QUEUED_SECONDS = 60.0  # from a trigger's firing to its task's start
_LEAST_MENDED = 2  # of those few
_UNKNOWN = Wave(requests=0, expected_usd=0.0)  # in a pause that another run makes


class Start(Enum):
    REFUSE = auto()  # repeat the last pass's failure
    ATTACH = auto()
    SAME_PLAN = auto()  # a new pass, on the plan that is stored
    NEW_PLAN = auto()


class PassStep(Enum):
    FAIL = auto()
    DONE = auto()
    COMMIT = auto()
    OPEN_TURN = auto()  # once the runs that it waits for have let go
    OPEN_RETRY_ROUND = auto()  # once there is money for it
    LEAVE_BATCH = auto()
    GIVE_UP = auto()
    SEND = auto()


class PartStep(Enum):
    NOTHING = auto()
    POLL = auto()
    CANCEL = auto()  # and poll
    ABANDON = auto()  # unless a last look finds it ended
    DROP = auto()
    FIND_OR_DROP = auto()
    CLOSE = auto()  # keep what its worker saved
    SUBMIT = auto()
    FIND_OR_SUBMIT = auto()
    WORK = auto()


class Trial(Enum):
    """Whether a retry round sends only a few requests, to see how the others would fare."""

    NONE = auto()
    BEGIN = auto()  # of repair
    UNDER_WAY = auto()
    FAILED = auto()
    SERVICE = auto()  # it has answered nothing yet, and a fallback waits


def trial(current: Pass) -> Trial:
    turn = current.turns[-1]
    if is_silent(current):
        return Trial.SERVICE
    if not turn.last_round.on_trial:
        invalid = sum(part.collected.totals.counts.get("invalid", 0) for part in turn.last_parts if part.collected)
        return Trial.BEGIN if 2 * invalid > sum(part.outcomes for part in turn.last_parts) else Trial.NONE
    rounds = list(takewhile(lambda opened: opened.on_trial or opened.is_pause, reversed(turn.rounds)))
    tried = [part for part in turn.parts if part.part.repair and part.opened in rounds]
    if sum(part.good for part in tried) >= _LEAST_MENDED or not any(part.answers for part in tried):
        return Trial.NONE
    goes_on = any(p.part.repair and p.part.round < current.policy.max_rounds for p in turn.last_parts)
    return Trial.UNDER_WAY if goes_on else Trial.FAILED


def is_silent(current: Pass) -> bool:
    """Whether a step that has a fallback has met nothing but errors."""
    parts = [part for turn in current.turns for part in turn.parts]
    waits = current.planned.settings.steps_left and current.policy.max_rounds > 1
    return bool(waits) and any(part.outcomes for part in parts) and not any(map(_was_heard, parts))


def _was_heard(part: PartState) -> bool:
    # A pack that is refused has only errors for its rows, but its tokens show that the model ran.
    return bool(part.answers or (part.collected and part.collected.totals.input_tokens))


def silence(current: Pass, outage: Outage, now: float) -> Silent | None:
    """What becomes of a pass whose service is down. None if the try fails."""
    settings, until = current.planned.settings, now + current.policy.poll_interval
    if not (settings.steps_left or (settings.generation.flex and outage.busy)):
        return None
    since = current.silence.since if current.silence and not outage.had_answered else now - outage.silent
    leaves = settings.steps_left and (now >= since + OUTAGE_SECONDS or is_late(current.planned, now))
    return Silent(pass_id=current.id, since=since, until=None if leaves else until)


def batch_until(given: datetime | timedelta | None, first_try: float) -> float | None:
    if isinstance(given, timedelta):
        return first_try + given.total_seconds()
    return given.timestamp() if given and given.timestamp() >= first_try - STALE_SECONDS else None


def is_late(planned: Planned, now: float) -> bool:
    return planned.batch_until is not None and now >= planned.batch_until


def is_worth_awaiting(holder: Pass, waiter: Pass, now: float) -> bool:
    """After batch_until, nobody waits for another run's job, unless that is being cancelled too."""
    may_have_job = any(not part.part.live and part.stage is not PartStatus.NEW for part in holder.open_parts)
    if not (is_late(waiter.planned, now) and may_have_job):
        return True
    return (
        is_late(holder.planned, now)
        and now < (holder.left_batch_at or holder.planned.batch_until or 0) + CANCEL_SECONDS
    )


def takes_over(waiter: Pass, part: PartState, now: float) -> bool:
    """After batch_until, a job that is not made yet is taken from its run, which would otherwise buy it as well."""
    return is_late(waiter.planned, now) and not part.part.live and part.stage is PartStatus.NEW


def is_overtaken(last: Pass | None, by: Try, started_at: float) -> bool:
    """Whether a later try has come since this one started. Numbers begin again when a DAG run is made anew."""
    return last is not None and last.by.number > by.number and last.attached_at > started_at


def start(last: Pass | None, fingerprint: str, settings: Settings, by: Try) -> Start:
    if last and last.stop and last.stop[0] in NOT_FOR_A_RETRY and by.is_retry_of(last.by):
        return Start.REFUSE
    if last is None or last.compacted or last.planned.plan.fingerprint != fingerprint:
        return Start.NEW_PLAN
    return Start.ATTACH if last.active and last.planned.settings == settings else Start.SAME_PLAN


def pass_step(state: State, now: float) -> PassStep:
    current = state.current
    if state.uncommitted:
        return PassStep.COMMIT
    if current.stop:
        return PassStep.FAIL
    if is_late(current.planned, now) and current.active and not (current.left_batch_at or current.answered):
        return PassStep.LEAVE_BATCH
    if state.open_parts:
        return PassStep.GIVE_UP if now >= current.deadline else PassStep.SEND
    if current.answered:
        return PassStep.DONE
    return PassStep.OPEN_RETRY_ROUND if current.turns and not current.turns[-1].ended else PassStep.OPEN_TURN


def free_step(state: State, part: PartState, now: float, *, expired: bool = False) -> PartStep:
    """What brings a part up to date without paying for anything."""
    if part.stage is PartStatus.CLOSED:
        return PartStep.NOTHING
    if part.stage is not PartStatus.NEW and now >= abandoned_at(state, part):
        return PartStep.ABANDON
    if now < part.not_before:
        return PartStep.NOTHING
    if part.stage is PartStatus.RUNNING:
        return PartStep.CANCEL if state.current.left_batch_at else PartStep.POLL
    if is_to_be_sent(state, part) and part.owner.active and not expired:
        return PartStep.NOTHING
    if part.stage is PartStatus.NEW:
        return PartStep.DROP
    return PartStep.CLOSE if part.part.live else PartStep.FIND_OR_DROP


def abandoned_at(state: State, part: PartState) -> float:
    """When a job that has not stopped, or cannot be found, counts as doubtful."""
    current = state.current
    if part.part.live:
        return math.inf
    if current.left_service and (current.left_batch_at or not part.job_id):
        return 0.0
    return current.left_batch_at + CANCEL_SECONDS if current.left_batch_at else math.inf


def is_to_be_sent(state: State, part: PartState) -> bool:
    owner = part.owner
    if part.part.metered and any(p.left_rows and p.opened is part.opened for p in part.turn.parts):
        return False  # one has run out of money, so the real costs decide about the rest
    return owner is state.current and not owner.left_service and (part.part.live or not owner.left_batch_at)


def paid_step(state: State, part: PartState, now: float, *, leave_live: bool = False) -> PartStep:
    """With `leave_live`, on-demand parts other than the canary are for other workers."""
    if not state.current.active or not any(part is other for other in unsent(state)) or now < earliest(state, part):
        return PartStep.NOTHING
    if part.part.live:
        return PartStep.NOTHING if leave_live and not part.part.canary else PartStep.WORK
    return PartStep.SUBMIT if part.stage is PartStatus.NEW else PartStep.FIND_OR_SUBMIT


def unsent(state: State) -> list[PartState]:
    """The current pass's parts that are still to be sent. A canary holds back all others."""
    parts = [part for part in state.open_parts if is_to_be_sent(state, part)]
    parts = [part for part in parts if part.part.canary] or parts
    return [part for part in parts if part.stage is not PartStatus.RUNNING]


def earliest(state: State, part: PartState) -> float:
    """When the part may next be sent. Infinite while it waits for one of our own jobs to end."""
    cap, silent = part.owner.policy.max_active_jobs, part.owner.silence
    not_before = max(part.not_before, (silent and silent.until) or 0.0)
    if part.part.live or part.stage is not PartStatus.NEW:
        return not_before
    if cap and sum(not p.part.live and p.stage is not PartStatus.NEW for p in state.open_parts) >= cap:
        return float("inf")
    return max(not_before, state.quota_until)


def wait(state: State, now: float) -> Wait:
    current = state.current
    times = [_next_change(current), *(earliest(state, part) for part in unsent(state))]
    times += [abandoned_at(state, part) for part in state.open_parts]
    job_ids = defaultdict(list)
    for part in state.open_parts:
        if part.job_id and now >= part.not_before:
            job_ids[part.owner.id].append(part.job_id)
        elif part.job_id or not is_to_be_sent(state, part):
            times.append(part.not_before)
    watched = (
        Watched(target=owner.planned.settings.target, job_ids=tuple(job_ids[owner.id]))
        for owner in state.passes
        if owner.id in job_ids
    )
    return Wait(watched=tuple(watched), until=min(times), poll_interval=current.policy.poll_interval)


def _next_change(current: Pass) -> float:
    leaves_batch = None if current.left_batch_at else current.planned.batch_until
    return min(current.deadline, leaves_batch or math.inf)


def has_given_up(state: State, holder: Pass, now: float) -> bool:
    return holder is not state.current or not holder.active or now >= holder.deadline


def expired_at(state: State, holder: Pass, last_sign: float) -> float:
    """When a silent holder's unsent parts may be closed. Too early costs it time, and nobody money."""
    if holder is not state.current or not holder.active:
        return 0.0
    waiting = [part for part in holder.open_parts if part.stage is not PartStatus.RUNNING and not part.part.live]
    due = max([state.updated_at, last_sign, min((earliest(state, part) for part in waiting), default=0.0)])
    polls = any(not part.part.live for turn in holder.turns[-1:] for part in turn.parts)
    upload = max((part.part.bytes for part in waiting), default=0) / _SLOW_UPLOAD_BYTES_A_SECOND
    # Doubled each time, or two slow runs could take the same requests from each other for ever.
    times = sum(turn.cut_short for turn in holder.turns[-6:]) + sum(r.wave == _UNKNOWN for r in holder.rounds[-12:])
    patience = (PATIENCE_SECONDS + upload + polls * holder.policy.poll_interval) * 2 ** min(times, 6)
    return min(due + patience, holder.deadline)


def idle_until(state: State) -> float:
    """How long a run that is between two waves may be silent, and keep the money that it expects to need."""
    current = state.current
    patience = 2 * LONGEST_WAIT * current.policy.poll_interval + _QUEUED_SECONDS
    return min(state.updated_at + patience, current.deadline) if current.active and current.attended else 0.0


def ending(state: State, holder: Pass, turn: int, expired: bool, *, may_pause: bool = False) -> RoundOpened | None:
    """The record with which another run may end the holder's turn now. A pause frees only its money."""
    if state.is_over(holder, turn) or state.open_parts:
        return None
    opened = holder.turns[-1] if turn == len(holder.turns) else None
    dropped = opened is not None and any(part.left_rows for part in opened.parts)
    done = opened is not None and not opened.may_do_better
    if not (done or dropped or expired):
        return None
    record = partial(RoundOpened, pass_id=holder.id, number=len(holder.rounds) + 1, turn=turn, parts=())
    return record(wave=_UNKNOWN) if may_pause and opened and not done else record(cut_short=dropped or not done)


def wait_for_holder(holder: Pass, expired: float, now: float) -> Wait:
    jobs = tuple(part.job_id for part in holder.open_parts if part.job_id)
    others = [part for part in holder.open_parts if not part.job_id]
    until = max(expired, min((part.not_before for part in others), default=0.0)) if others or not jobs else math.inf
    watched = (Watched(target=holder.planned.settings.target, job_ids=jobs),) if jobs else ()
    return Wait(watched=watched, until=min(max(until, now), now + 86_400), poll_interval=holder.policy.poll_interval)


def wait_for_others(state: State, waits: list[Wait], now: float) -> Wait:
    """A trigger sees only jobs end, so the task also looks for itself: soon at first, and then less often."""
    interval, waited = state.current.policy.poll_interval, now - state.updated_at
    look_again = now + min(max(waited / 4, min(interval, 1.0)), LONGEST_WAIT * interval)
    if all(wait.watched for wait in waits):
        look_again = now + max(LONGEST_WAIT * interval, waited / 4)
    until = max(min(look_again, *(wait.until for wait in waits)), now + min(interval, 1.0))
    watched = tuple(jobs for wait in waits for jobs in wait.watched)
    return Wait(watched=watched, until=min(until, _next_change(state.current)), poll_interval=interval)
