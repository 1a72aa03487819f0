"""What becomes of one row of the table, given what it holds and what tonight brought. No I/O."""

from __future__ import annotations

from enum import IntEnum
from typing import NamedTuple

from airflow_provider_llm._core.contract.results import ROW_STATUSES
from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.state import NOTHING, RowState, WriterEntry
from airflow_provider_llm._core.planning.plan import Reading

_OUT_OF_DATE = "This answer is out of date, and the request for a new one failed."
_CALL = "c"  # starts the name of a writer that is no task


class Action(IntEnum):
    INSERT = 1
    UPDATE = 2  # the answer's columns
    UPDATE_ALL = 3  # the source's too
    DELETE = 4


class Value(IntEnum):
    """What becomes of the columns that hold the answer itself."""

    KEEP = 0
    SET = 1
    FILL = 2  # only those that are null


class StoredRow(NamedTuple):
    """A row of the table that has the key."""

    state: str | None
    status: str | None
    error: str | None
    unstated: bool  # it has an answer from before rows had a state
    raw: str | None  # only then
    drifted: bool  # its source columns differ from tonight's
    version: int | None  # in its own column of that name, if that is a time

    @property
    def is_reviewed(self) -> bool:
        return bool(self.status) and self.status.strip().lower() == states.REVIEWED  # type: ignore[union-attr]


class WorkedRow(NamedTuple):
    """A row that was worked on tonight."""

    entry: WriterEntry
    status: str
    error: str | None
    raw: str | None
    had: bool  # the table had its key when the source was read
    carries: bool  # its source columns are staged
    unreadable: bool
    unasked: bool  # it was not sent because of what the table held


class Change(NamedTuple):
    action: Action
    state: str | None
    status: str | None = None
    error: str | None = None
    value: Value = Value.KEEP
    origin: bool = False  # whether the model's text, the bill and the time are written
    shows: bool = False  # whether a reader would see a difference


class Untouched:
    """The row is not ours to write tonight."""


def insertion(row: WorkedRow, reading: Reading, fields: str) -> Change | type[Untouched]:
    if row.had or row.unasked:
        return Untouched
    owner = states.DERIVED if reading.reads == "only" else states.OURS
    state = RowState(owner, reading.at, reading.logical_date, fields, (row.entry,))
    return Change(Action.INSERT, str(state), row.status, row.error, Value.SET, True, True)


def update(row: WorkedRow, found: StoredRow, state: RowState, reading: Reading, fields: str) -> Change | None:
    """None if the row stays untouched."""
    last = own_entry(state, reading)
    # The answer in the table is the last that anyone wrote. Ours may lie below another task's repair.
    on_top = next((entry for entry in reversed(state.entries) if entry.outcome != NOTHING), None)
    is_shown = on_top is None or (last is not None and on_top.outcome == last.outcome)
    carries = row.carries and state.owner in states.carrying_owners(reading)
    writes_source = carries and found.drifted and not row.unreadable
    entry, status, error = row.entry, found.status, found.error
    kept = entry._replace(answer=last.answer if last else NOTHING, outcome=last.outcome if last else NOTHING)
    value, origin = Value.KEEP, False
    if found.is_reviewed or row.unasked:
        is_held = not found.is_reviewed and last is not None and last.request == entry.request
        entry = kept._replace(standing=last.standing if last and is_held else states.UNDER_REVIEW)
    elif row.status == "ok":
        if not state.entries and found.unstated and row.raw is not None and found.raw == row.raw:
            value = Value.FILL
        elif last is None or last.answer != entry.answer or status is None or (writes_source and not is_shown):
            value = Value.SET
        elif not is_shown:
            entry = kept
        elif (last.outcome, last.request) != (entry.outcome, entry.request) or (error or "").startswith(_OUT_OF_DATE):
            origin, error = True, row.error
    elif status is None or not _is_same_row(row, found, state, last, reading, carries):
        value = Value.SET
    elif row.status == "skipped" and is_shown and (last is None or last.answer != entry.answer):
        value = Value.SET  # today's prompt has nothing to ask
    elif last and last.standing in (states.ANSWERED, states.PREDICTED) and last.request == entry.request != NOTHING:
        entry = kept._replace(standing=last.standing)  # the answer in the table is to this very request
    elif status != "ok" and status in ROW_STATUSES and is_shown:
        if last is None and (status, found.raw) == (row.status, row.raw):
            value = Value.FILL
        elif last is None or last.outcome != entry.outcome:
            origin, status, error = True, row.status, row.error
    else:
        entry = kept
        if status == "ok" and is_shown and (last.answer != row.entry.answer if last else found.raw != row.raw):
            error = f"{_OUT_OF_DATE} {row.error or ''}".rstrip()
    if value is Value.SET:
        origin, status, error = True, row.status, row.error
    if last and last.standing == entry.standing == states.AGAIN and last.request == entry.request:
        entry = entry._replace(run=last.run)  # the night on which it first failed
    shows = writes_source or origin or (status, error) != (found.status, found.error)
    if not shows and last in state.entries and not _is_news(entry, last, reading, carries):
        return None
    fields = state.fields if value is Value.KEEP else fields
    written = RowState(state.owner, reading.at, reading.logical_date, fields, _with(state, entry, value is Value.SET))
    action = Action.UPDATE_ALL if writes_source else Action.UPDATE
    return Change(action, str(written), status, error, value, origin, shows)


def restamp(version: str, chunks: str, found: StoredRow, state: RowState, reading: Reading) -> Change | None:
    """For a row whose values are as they were, under a new version."""
    if (last := own_entry(state, reading)) not in state.entries:
        return None
    assert last is not None
    entries = _with(state, last._replace(version=version, chunks=chunks), False)
    written = RowState(state.owner, reading.at, reading.logical_date, state.fields, entries)
    return Change(Action.UPDATE, str(written), found.status, found.error)


def deletion(state: RowState, reading: Reading) -> Change | None:
    """Tasks that share a table leave each other's rows alone."""
    tasks = {entry.writer for entry in state.entries if not entry.writer.startswith(_CALL)}
    is_anothers = bool(tasks) and reading.writer not in tasks and not reading.writer.startswith(_CALL)
    return None if state.owner == states.USERS or is_anothers else Change(Action.DELETE, None, shows=True)


def own_entry(state: RowState, reading: Reading) -> WriterEntry | None:
    """A writer that is new to the row, such as a renamed task, goes on from one that had its settings."""
    alike = None
    for entry in state.entries:
        if entry.writer == reading.writer:
            return entry
        alike = entry._replace(writer=reading.writer) if entry.settings == reading.settings else alike
    return alike


def writer_name(digest: str, *, is_task: bool) -> str:
    return ("t" if is_task else _CALL) + digest[:7]


def _is_same_row(
    row: WorkedRow, found: StoredRow, state: RowState, last: WriterEntry | None, reading: Reading, carries: bool
) -> bool:
    """Whether the answer in the table is still about this row's values."""
    if row.unreadable:
        return True
    if not state.entries:
        return not (carries and found.drifted)
    if last is None and reading.reads != "no" and not (carries and found.drifted):
        return True  # a repair, which took the row from this table
    now = row.entry
    # A check may read values that the request does not hold.
    request = NOTHING if row.status == "invalid" else now.request
    return any(
        now.values == then.values or now.asked == then.asked or request == then.request != NOTHING
        for then in ([last] if last else state.entries)
    )


def _is_news(entry: WriterEntry, last: WriterEntry | None, reading: Reading, carries: bool) -> bool:
    """Whether the state alone is worth a write. In a user's row, each write may set off a trigger."""
    names = ["standing", "request", "answer", "outcome", "chunks"]
    if reading.incremental:
        names += ["settings", *["version"] * (carries or reading.restamps)]
    if carries:
        names += ["values", "asked"]
    elif entry.request == NOTHING:
        names += ["asked"] * reading.restamps
    return any(getattr(entry, name) != getattr(last, name) for name in names)


def _with(state: RowState, entry: WriterEntry, replaces_answer: bool) -> tuple[WriterEntry, ...]:
    """A new answer ends the repairs that others made to our last one."""
    entries = state.entries
    place = next((at for at, other in enumerate(entries) if other.writer == entry.writer), len(entries))
    entries = (*entries[:place], entry, *(() if replaces_answer else entries[place + 1 :]))
    return entries if len(entries) <= states.MOST_ENTRIES else (entries[0], *entries[2:])
