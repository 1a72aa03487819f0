"""A run's history: numbered records, each created only if its number is still free.

A purge leaves a mark with the last number that it frees, and no number up to that counts again. So a process that
slept through the purge can neither add to a later ledger of the run nor delete from it.
"""

from __future__ import annotations

import json
from collections.abc import Callable, Iterator
from dataclasses import replace

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.events import (
    Collected,
    Event,
    Planned,
    Postponed,
    Purged,
    Record,
    Replaced,
    Try,
)
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.storage.locations import Location, delete_all, in_parallel
from airflow_provider_llm._core.storage.names import folder_name, new_id
from airflow_provider_llm._core.storage.sequence import NumberedFiles
from airflow_provider_llm._core.storage.versions import parse_record

_READ_TOGETHER = 16
PURGE_MARKS = "purged"  # in work_dir, so that the run's own folder can go
_LAST_TRY = "last-try.json"
_UNCHECKED_SECONDS = 1.0  # a reader looks for a mark only this often

_REMOVED = "The service's message was removed with the run's rows."


class Ledger:
    def __init__(self, run_folder: Location, now: Callable[[], float]) -> None:
        self.run_folder = run_folder
        self.writer = new_id()
        self._now = now
        self._state: State | None = None
        self._unquoted: dict[int, Record] = {}
        work_dir, *run = run_folder.path.rsplit("/", 4)  # as TaskRun.folder lays it out
        self._marks = NumberedFiles(replace(run_folder, path=work_dir) / PURGE_MARKS / folder_name("/".join(run[::-1])))
        self._purged = 0  # a purge up to this number does not concern the state
        self._checked_at = 0.0

    @property
    def state(self) -> State:
        """As last read. One object for the life of the ledger, brought up to date in place."""
        while self._state is None:
            try:
                self._state = self._load()
            except RecordError:
                if self._last_purge() <= self._purged:
                    raise
        return self._state

    @property
    def _records(self) -> NumberedFiles:
        return NumberedFiles(self.run_folder / "ledger")

    def refresh(self) -> State:
        state = self.state
        while True:
            try:
                while (record := self._read(state.records + 1)) is not None:
                    self.replay(state, record)
            except RecordError:
                if not self._skip_purged(state):
                    raise
            else:
                if abs(self._now() - self._checked_at) < _UNCHECKED_SECONDS or not self._skip_purged(state):
                    return state

    def purge(self, records: int, files: list[Location]) -> bool:
        """Delete the run's `files`, unless the ledger has grown beyond that many records."""
        if passes := self.state.passes:
            (self._marks.folder / _LAST_TRY).write(json.dumps([passes[-1].by.number, passes[-1].attached_at]).encode())
        if not self.append(Purged(after=records)):
            return False
        self._marks.file(records + 1).write(b"{}")
        delete_all([*files, self.file(records + 1)])
        return True

    def purged_a_later_try(self, by: Try, started_at: float) -> bool:
        """Whether a later try came, and was purged, since this one started."""
        if self.state.passes or not self._purged or not (data := (self._marks.folder / _LAST_TRY).read()):
            return False
        number, attached_at = json.loads(data)
        return number > by.number and attached_at > started_at

    def _last_purge(self) -> int:
        self._checked_at = self._now()
        return self._marks.last()

    def _skip_purged(self, state: State) -> bool:
        """Go on after a purge whose record was gone before it could be read. False if there is none."""
        if (last := self._last_purge()) <= self._purged:
            return False
        state.records, self._unquoted = last - 1, {}
        self._take(state, Record(at=self._now(), writer=self.writer, event=Purged(after=last - 1)))
        return True

    def forget_if_purged(self) -> None:
        """For a reader that lives long: the run's folder may be deleted, and numbering then starts again."""
        if self._state and self._state.records:
            last = self._read(self._state.records)
            if last is None or last.at != self._state.updated_at:
                self._state, self._unquoted = None, {}

    def append(self, event: Event) -> bool:
        """Record the event, unless what others have recorded makes it stale."""
        state = self.state
        while state.accepts(event):
            record = Record(at=self._now(), writer=self.writer, event=event)
            if self._records.create(number := state.records + 1, record.model_dump_json().encode()):
                if self._last_purge() < number:
                    self._take(state, record)
                    return True
                self.file(number).delete()  # the number was free only because it had been purged
                self._skip_purged(state)
            self.refresh()
        return False

    def suppose(self, event: Event) -> None:
        """Go on as if the event had been recorded. For an estimate, which writes nothing."""
        self.state.apply(Record(at=self._now(), writer=self.writer, event=event))

    def remove_quotes(self) -> None:
        """The one change to a written record. No decision rests on the words that it removes."""
        records, self._unquoted, last = self._unquoted, {}, self.state.records
        for number, record in records.items():
            self.file(number).write(record.model_dump_json().encode())
        if records and (self._read(last) is None or not self.refresh().passes):  # a purge came in between
            delete_all([self.file(number) for number in records])

    def file(self, number: int) -> Location:
        return self._records.file(number)

    def history(self) -> Iterator[State]:
        """Each piece of work since the last purge as it ended, oldest first. Read anew from storage."""
        listed, purged = self._unpurged()
        records = dict(zip(listed, in_parallel(self._read, listed), strict=True))
        starts = [number for number, record in records.items() if record and _follows_nothing(record.event)]
        state = State(records=max(starts, default=purged + 1) - 1)
        for number in range(state.records + 1, max(listed, default=0) + 1):
            record = self._required(number, records)
            if _starts_afresh(record.event) and state.passes:
                yield state
                state = State(records=state.records)
            self.replay(state, record)
        if state.passes:
            yield state

    def _unpurged(self) -> tuple[list[int], int]:
        # In this order, since a purge leaves its mark before it deletes.
        listed, purged = self._records.numbers(), self._last_purge()
        return [number for number in listed if number > purged], purged

    def _required(self, number: int, read: dict[int, Record | None]) -> Record:
        # A listing made while another try writes may skip a record.
        if record := read.get(number) or self._read(number):
            return record
        raise self._error(number, "is missing, though later records exist")

    def _load(self) -> State:
        listed, self._purged = self._unpurged()
        records: dict[int, Record | None] = {}
        starts: list[int] = []
        # From the end, since a command that is run every day has a long history that no longer matters.
        for end in range(len(listed), 0, -_READ_TOGETHER):
            some = listed[max(0, end - _READ_TOGETHER) : end]
            records.update(zip(some, in_parallel(self._read, some), strict=True))
            if starts := [number for number in some if (record := records[number]) and _needs_no_past(record.event)]:
                break
        self._purged = max(starts, default=self._purged + 1) - 1
        state = State(records=self._purged)
        for number in range(state.records + 1, max(listed, default=0) + 1):
            self.replay(state, self._required(number, records))
        return state

    def replay(self, state: State, record: Record) -> None:
        if not (_starts_afresh(record.event) or state.accepts(record.event)):
            raise self._error(state.records + 1, "does not follow from the records before it")
        self._take(state, record)

    def _take(self, state: State, record: Record) -> None:
        state.apply(record)
        if isinstance(record.event, Purged):
            self._purged = max(self._purged, state.records)
        if cleaned := unquoted(record):
            self._unquoted[state.records] = cleaned

    def _read(self, number: int) -> Record | None:
        try:
            data = self.file(number).read()
        except (PermissionError, IsADirectoryError) as error:
            raise self._error(number, f"cannot be read ({type(error).__name__})") from error
        if data is None:
            return None
        if record := parse_record(Record, data, self.file(number)):
            return record
        raise self._error(number, "is damaged")

    def _error(self, number: int, problem: str) -> RecordError:
        return RecordError(
            f"The record {self.file(number)} {problem}. It may tell of a job that was paid for, so "
            "nothing more is sent. Restore the file or access to it. Otherwise check at the service that "
            f"none of this task's jobs is running, delete {self.run_folder} and clear the task: stored "
            "answers are reused, and only those not yet collected are bought again."
        )


def _needs_no_past(event: Event) -> bool:
    return _starts_afresh(event) or _follows_nothing(event)


def _follows_nothing(event: Event) -> bool:
    return isinstance(event, Purged) or (isinstance(event, Planned) and event.replaces is None)


def _starts_afresh(event: Event) -> bool:
    return isinstance(event, Purged) or (isinstance(event, Planned) and event.afresh)


def unquoted(record: Record) -> Record | None:
    """The record without the service's words. None if it has none."""
    field = _quoting_field(record.event)
    if field is None or getattr(record.event, field) in ("", _REMOVED):
        return None
    return record.model_copy(update={"event": record.event.model_copy(update={field: _REMOVED})})


def _quoting_field(event: Event) -> str | None:
    if isinstance(event, Postponed | Replaced):
        return "reason"
    # The message of a deadline ends with the reason for the last wait.
    if isinstance(event, Collected) or (event.kind == "stopped" and event.cause == "deadline"):
        return "message"
    return None
