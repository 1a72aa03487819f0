"""One card for each run: our records, set against what Airflow says of its tasks. No I/O."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass, field, replace
from typing import Any

from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.status.overview import JobLine, Overview, TryCost
from airflow_provider_llm._ui.database import Task
from airflow_provider_llm._ui.records import Group, Readings, Unread, key_of

_OPEN = ("planning", "running", "waiting")
_AT_WORK = {"running", "deferred", "up_for_reschedule"}
_ABOUT_TO_WORK = {"scheduled", "queued", "restarting", None}
_FAILED = ("failed", "retrying")
_CHANGED = "The XCom llm_run was changed, or was written by another version of the provider."
_ELSEWHERE = "This task follows work that another DAG run began. Open the LLM tab of that run."
_NO_RECORDS = "There are no records. They were purged, or the API server cannot see work_dir."
_UNFOLLOWED = {
    "answered": "Every row has its outcome, and no results task has written them yet.",
    "unattended": "No task is following this run at the moment.",
}
_AGAIN = "The task is about to run again."
_EARLIER = "The figures are those of an earlier try."

ROWS_PER_PAGE = 25


@dataclass(frozen=True)
class Card:
    tasks: Group
    state: str | None = None
    notes: list[str] = field(default_factory=list)
    run: Overview | None = None
    kept: dict[str, Any] | None = None
    slow: bool = False
    idle_try: TryCost | None = None  # the latest, if it has left no record and so has sent nothing

    @property
    def live(self) -> bool:
        return self.state in _OPEN

    @property
    def busy(self) -> bool:
        return self.live or self.slow or any(task.run_state in ("queued", "running") for task in self.tasks)

    @property
    def key(self) -> str:
        """The label of the task that began the run, which stays when a clear changes the tasks' order."""
        first = self.tasks[0]
        if first.is_owner or not first.handle:
            return first.label
        return replace(first, task_id=first.handle.task.task_id, map_index=first.handle.task.map_index).label

    @property
    def names(self) -> list[str]:
        if len(self.tasks) == 1:
            return [self.tasks[0].label]
        return list(dict.fromkeys(task.task_id for task in sorted(self.tasks, key=lambda task: not task.is_owner)))

    @property
    def tries(self) -> list[TryCost]:
        tries, idle = self.run.tries if self.run else [], self.idle_try
        if idle and tries and tries[-1].follower == idle.follower:  # it may have attached to work that was done
            tries = [*tries[:-1], tries[-1]._replace(last=min(tries[-1].last, idle.first - 1))]
        return [*tries, idle] if idle else tries


def card(tasks: Group, readings: Readings) -> Card:
    first, found = tasks[0], readings.get(key_of(tasks[0]))
    state, told = _state_without_records(tasks), _told(tasks)
    if first.handle is None:
        return Card(tasks, state, told) if first.note else Card(tasks, notes=[_CHANGED])
    if first.own_handle is None:
        return Card(tasks, notes=[_ELSEWHERE])
    if isinstance(found, Unread):
        return Card(tasks, state if told else None, [*told, found.note], slow=found.slow)
    if found is None:
        return Card(tasks, state, told or [_why_no_records(state)])
    run = found.run
    if later := _unrecorded_try(tasks, run):
        notes = [*(told or ["The task is reading its input."]), _EARLIER]
    elif later := _coming_try(tasks, run):
        state, notes = "queued", [_AGAIN, _EARLIER]
    else:
        state = shown_state(run.phase, {task.state for task in tasks})
        state = "answered" if state == "unattended" and run.answered else state
        notes = _why(state, run, told)
        if later := _repeated_try(tasks, run):
            whose = later.follower or first.own_handle.task.task_id
            notes.append(f"Try {later.first} of {whose} found every row done, and sent nothing.")
    notes += _about_jobs(run, followed=state in _OPEN and not later)
    return Card(tasks, state, notes, run, found.kept, idle_try=later)


def shown_state(recorded: str, task_states: set[str | None]) -> str:
    """A task that is killed records nothing, so Airflow has the last word on whether a run is moving."""
    if task_states & _AT_WORK:
        return recorded
    if "up_for_retry" in task_states:
        return "retrying"
    if task_states & _ABOUT_TO_WORK:
        return recorded if recorded in _OPEN else "queued"
    if "failed" in task_states:
        return "failed"
    return "unattended" if recorded in _OPEN else recorded


def _state_without_records(tasks: Group) -> str | None:
    if all(task.state in _ABOUT_TO_WORK for task in tasks):
        return "queued"
    if any(task.note and task.note.kind == "estimated" for task in tasks):
        return "estimated"
    state = shown_state("planning", {task.state for task in tasks})
    return None if state == "unattended" else state


def _why_no_records(state: str | None) -> str:
    if state == "planning":
        return "The task is reading its input. If this lasts, check that the API server can see work_dir."
    if state == "queued":
        return _AGAIN
    if state in _FAILED:
        return f"The task failed, perhaps before it began. {_NO_RECORDS}"
    return _NO_RECORDS


def _told(tasks: Group) -> list[str]:
    """A task keeps the XComs of its last try until the next one starts."""
    texts = (
        _AGAIN if task.state in _ABOUT_TO_WORK else task.note.text for task in tasks if task.note and task.note.text
    )
    return list(dict.fromkeys(texts))


def _unrecorded_try(tasks: Group, run: Overview) -> TryCost | None:
    """One that has come since the last record: it is reading its input, or got no further."""
    begun = (task for task in tasks if task.is_owner and task.state not in _ABOUT_TO_WORK)
    later = (task for task in begun if task.try_number > run.last_try and not (task.note and task.note.pass_id))
    return next((_idle(task, task.try_number) for task in later if task.note or task.state == "running"), None)


def _coming_try(tasks: Group, run: Overview) -> TryCost | None:
    """That of a task which was cleared. If work is open, it will attach to that, and the figures are its own."""
    if run.phase in _OPEN and not run.answered:
        return None
    for task in (task for task in tasks if task.state in _ABOUT_TO_WORK):
        # A deferred task that wakes is queued too. Airflow counts a new try as it schedules it.
        if task.state is None or run.receipt or (task.is_owner and task.try_number > run.last_try):
            return _idle(task, task.try_number + (task.state is None))
    return None


def _repeated_try(tasks: Group, run: Overview) -> TryCost | None:
    """That of a task which was cleared, and found its work done. The tasks are in the order in which they began."""
    repeated = (task for task in reversed(tasks) if task.note and task.note.pass_id == run.pass_id)
    return next((_idle(task, task.try_number) for task in repeated), None)


def _idle(task: Task, number: int) -> TryCost:
    return TryCost(number, number, 0.0, "" if task.is_owner else task.task_id)


def _why(state: str, run: Overview, told: list[str]) -> list[str]:
    # A later task may tolerate more failed rows than the one that planned them.
    recorded = run.why_stopped if run.phase != "finished" or state in _FAILED else None
    reasons = told + ([recorded] if recorded and not any(text.startswith(recorded) for text in told) else [])
    if state == "retrying":
        return ["The last try failed. Airflow will try again.", *reasons]
    if state in _UNFOLLOWED:
        table = " The table is that of an earlier try, until the tasks that follow run again." * bool(run.written)
        return [_UNFOLLOWED[state] + table, *reasons]
    return reasons or (["The task failed. Its log says why."] if state == "failed" else [])


def _about_jobs(run: Overview, *, followed: bool) -> list[str]:
    uncollected = [job for job in run.jobs if job.ended_at is None and (job.cancelled_uncollected or not followed)]
    notes = []
    for (one, many), count in Counter(filter(None, map(_fate, uncollected))).items():
        jobs = f"The job {one}, and its" if count == 1 else f"{count:,} jobs {many}, and their"
        who = "The task is about to collect" if followed else "The next try collects"
        notes.append(f"{jobs} answers are kept. {who} them, and only then is their cost known.")
    if (left := sum(job.may_be_running for job in run.jobs)) and not followed:
        notes.append(f"{counted(left, 'job')} may still be running. The figures are as of the last poll.")
    return notes


def _fate(job: JobLine) -> tuple[str, str] | None:
    """Said of one job, and of several."""
    match job.status:
        case BatchStatus.CANCELLED:
            return "was cancelled", "were cancelled"
        case BatchStatus.CANCELLING:
            return "was asked to stop", "were asked to stop"
        case BatchStatus.COMPLETED:
            return "has completed", "have completed"
    return None if job.may_be_running else ("has ended", "have ended")


@dataclass(frozen=True)
class FailurePage:
    failure: dict[str, Any]
    samples: list[dict[str, Any]]
    number: int
    pages: int
    first: int  # the place of the first sample among those that were kept, from 1


def failure_page(card: Card, reason: int, page: int) -> FailurePage | None:
    """Both count from 1. None if the run has no such reason any more."""
    failures = card.kept["failures"] if card.kept else []
    if reason > len(failures):
        return None
    kept = failures[reason - 1]["samples"]
    pages = max(1, -(-len(kept) // ROWS_PER_PAGE))
    start = (min(page, pages) - 1) * ROWS_PER_PAGE
    return FailurePage(failures[reason - 1], kept[start : start + ROWS_PER_PAGE], min(page, pages), pages, start + 1)
