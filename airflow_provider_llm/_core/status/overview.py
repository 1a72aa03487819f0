"""One run as it stands, read from its records: rows by outcome, jobs by state, dollars by try, and why it stopped."""

from __future__ import annotations

import threading
import time
from collections.abc import Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from cachetools import TTLCache

from airflow_provider_llm._core.cache.files import Segment, totals_in
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.results import failed_rows
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.ledger.events import Totals, Try
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import PartState, PartStatus, Pass, State, Turn
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.planning.prepared import PreparedPrompt
from airflow_provider_llm._core.planning.prompts import Prompter
from airflow_provider_llm._core.run.decisions import OUTAGE_SECONDS, is_silent
from airflow_provider_llm._core.run.progress import JobProgress, read_progress
from airflow_provider_llm._core.run.workspace import checkpoints_of
from airflow_provider_llm._core.status.account import (
    RunFigures,
    Uncollected,
    account,
    cost_of,
    figures_of,
    model_named,
    standing_prediction,
)
from airflow_provider_llm._core.storage.locations import Location

Phase = Literal["planning", "running", "waiting", "refused", "stopped", "finished"]

_SAVED = ("row", "status", "input_tokens", "output_tokens", "cost_usd", "answered_at")
# A job whose groups each fit one request has no levels, and only its prompt tells it from any other.
_PROMPT_OF_GROUPS = digest(Prompter(PreparedPrompt()).description["prompt"])
_READERS: TTLCache[str, _Reader] = TTLCache(maxsize=512, ttl=300)
_LOCK = threading.Lock()


class _Outcomes(NamedTuple):
    """Of one part's requests."""

    ok: int = 0
    failed: int = 0
    unreached: int = 0  # its job ended before them

    @property
    def done(self) -> int:
        return self.ok + self.failed

    @classmethod
    def of(cls, totals: Totals, unreached: int = 0) -> _Outcomes:
        ok = totals.counts.get("ok", 0)
        return cls(ok, sum(totals.counts.values()) - ok - unreached, unreached)


@dataclass(frozen=True)
class Rows:
    """`ok`, `failed`, `skipped` and `repeats` do not overlap. The rest of `total` is open."""

    total: int
    ok: int = 0
    failed: int = 0
    skipped: int = 0
    repeats: int = 0  # until the output is written, it is not known whose outcome they share
    reused: int = 0  # of those that are done
    predicted: int = 0  # of those that are ok
    withheld: int = 0  # of those that are open, by min_agreement

    @property
    def done(self) -> int:
        return self.ok + self.failed + self.skipped

    @property
    def distinct(self) -> int:
        return self.total - self.repeats


def rows_in(receipt: Mapping[str, Any]) -> Rows:
    counts = {"ok": 0, "skipped": 0, **receipt["counts"]}
    return Rows(
        receipt["rows"],
        ok=counts["ok"],
        failed=failed_rows(counts)[0],
        skipped=counts["skipped"],
        reused=receipt["reused"],
        predicted=receipt.get("predicted", 0),
    )


def _rows(owner: Pass, outcomes: Mapping[str, _Outcomes]) -> Rows:
    """`outcomes` are by part id."""
    if owner.receipt:
        return rows_in(owner.receipt)
    plan, settings = owner.planned.plan, owner.planned.settings
    # A later step of a fallback is given no row that has nothing to send.
    rows, unsent = owner.narrowed.rows if owner.narrowed else plan.rows, 0 if settings.follows else plan.unsent
    # Another run may have ended a turn before it looked anything up.
    lookups = [(opened.found, opened.cut_short) for opened in owner.rounds if opened.found]
    if not lookups:
        return Rows(rows, skipped=unsent)
    first, last = lookups[0][0], lookups[-1][0]
    # A refused turn keeps nothing, so the next one finds its stored answers again.
    kept = [*(found for found, refused in lookups[:-1] if not refused), last]
    reused, reused_failures = sum(found.stored for found in kept), sum(found.failures for found in kept)
    predicted = sum(opened.found.pending for opened in owner.rounds if opened.predicted_file and opened.found)
    bought = sum(outcomes[part.part.id].ok for turn in owner.turns for part in turn.parts)
    # What failed in a turn that was cut short is left to the next.
    failed = sum(_failed(turn, outcomes) for turn in owner.turns if not turn.cut_short or turn is owner.turns[-1])
    return Rows(
        rows,
        ok=reused - reused_failures + bought + predicted,
        failed=reused_failures + failed,
        skipped=unsent,
        repeats=rows - unsent - first.stored - first.pending,
        reused=reused - reused_failures if settings.steps_left else reused,
        predicted=predicted,
        withheld=0 if predicted else last.withheld,
    )


def _failed(turn: Turn, outcomes: Mapping[str, _Outcomes]) -> int:
    """A request that goes into another round is open again, and has failed only if it fails there too."""
    parts = [(part.part, outcomes[part.part.id]) for part in turn.parts if not part.handed_on]
    last_round = max((part.round for part, _ in parts), default=1)
    not_ok = sum(each.failed + each.unreached * (part.round < last_round) for part, each in parts)
    # What a round did not get to is in a later one, and what is held back waits for one.
    again = sum(
        part.outcomes if part.left_rows and part.opened is not turn.last_round else part.part.requests
        for part in turn.parts
        if part.part.round > 1 and not part.handed_on
    )
    return not_ok - again - sum(part.requests for part in turn.last_round.held)


class JobLine(NamedTuple):
    id: str
    status: str
    native_status: str
    requests: int
    done: int
    round: int
    created_at: float | None
    ended_at: float | None  # when it was collected
    line: str = ""  # the name of its run, among several

    @property
    def cancelled_uncollected(self) -> bool:
        return self.status in (BatchStatus.CANCELLED, BatchStatus.CANCELLING) and self.ended_at is None

    @property
    def may_be_running(self) -> bool:
        return not (self.ended_at or self.cancelled_uncollected or BatchStatus(self.status).ended)


class TryCost(NamedTuple):
    """Tries that attach to the same work are one entry, as they are in a receipt's `cost_usd`."""

    first: int
    last: int
    usd: float | None
    follower: str = ""  # the task whose tries these are, unless it owns the run


class Written(NamedTuple):
    """A pass that wrote the table."""

    pass_id: str
    destination: str | None
    saved_rows: int | None  # those that no try of this run paid for


class RunLine(NamedTuple):
    """One of several runs that are shown as one."""

    name: str
    run: Overview
    rows: Rows | None  # None until it is known which it takes


@dataclass(frozen=True)
class Overview:
    pass_id: str
    phase: Phase
    why_stopped: str | None
    rows: Rows
    figures: RunFigures
    sent: int  # as in `figures`, and the requests of parts that are not collected yet
    to_send: int
    resent: int  # as `sent`, in later rounds
    unchecked: int  # of `rows.ok`: a service has counted them, but their job is not collected, so they may yet fail
    round: int
    max_rounds: int
    wave: int | None  # None unless a cap has split the work
    jobs: list[JobLine]
    tries: list[TryCost]
    under_way_usd: float | None  # the most that jobs which are running can add
    cap_usd: float | None
    budget: str | None
    batch_until: float | None  # None where that would change nothing
    waiting_for: str | None
    waiting_until: float | None
    deadline: float
    receipt: dict[str, Any] | None
    remarks: list[str]  # sentences on where the run has left its usual course
    answered: bool  # it has nothing more to send
    planned_rows: int  # of the whole table, of which a step of a fallback takes some
    has_rows: bool  # whether it is settled which
    follows: str | None  # the pass of the step before it
    steps_left: int
    most_steps_left: int  # in any try
    last_try: int  # of the task that owns the run
    known_usd: float  # what is known of `run_cost_usd`
    paid_before: bool  # whether an earlier pass bought anything
    written: Written | None  # the latest of the same input
    lines: list[RunLine] = field(default_factory=list)
    unit: Literal["row", "group", "part"] = "row"  # what `rows` counts

    @property
    def saved_rows(self) -> int | None:
        """As `rows.reused`, over all tries: what an earlier one bought is paid for."""
        return (self.written and self.written.saved_rows) if self.paid_before else self.rows.reused


def overview_of(state: State, polled: Mapping[str, JobProgress], saved: Uncollected) -> Overview:
    """`polled` is what the last poll saw of each job, and `saved` what workers have stored of open parts. No I/O."""
    current, entries = state.current, account(state, saved)
    figures = figures_of(state, entries)
    figures["prediction"] = standing_prediction(state)
    outcomes = {name: _outcomes(part, polled, saved) for name, part in state.parts.items()}
    unfinished = [p for p in state.parts.values() if p.owner is current and not p.replaced and not p.collected]
    sending, again = [p for p in unfinished if p.part.round == 1], [p for p in unfinished if p.part.round > 1]
    jobs = [
        _job(part, polled, outcomes[name])
        for name, part in state.parts.items()
        if part.job_id and (part.owner is current or part.stage is PartStatus.RUNNING)
    ]
    waiting, silence = bool(state.waiting_for and current.active), _silence(current)
    last_round = max((part.part.round for turn in current.turns[-1:] for part in turn.parts), default=1)
    held_until = max(state.quota_until, *(p.not_before for p in state.open_parts), 0.0) if waiting else None
    return Overview(
        pass_id=current.id,
        phase=_phase(state),
        why_stopped=_why_stopped(current),
        rows=_rows(current, outcomes),
        figures=figures,
        sent=figures["sent"] + _sent(sending, outcomes),
        to_send=figures["sent"] + sum(part.part.requests for part in sending) + _in_later_waves(current),
        resent=figures["resent"] + _sent(again, outcomes),
        unchecked=sum(outcomes[part.part.id].ok for part in unfinished if part.job_id),
        round=last_round,
        max_rounds=max(current.policy.max_rounds, last_round),  # the rows of a pack are asked again in any case
        wave=_wave(current),
        jobs=jobs,
        tries=[_try_cost(owner, cost_of(entries, owner)) for owner in state.passes],
        under_way_usd=_under_way_usd(state, {job.id for job in jobs if job.cancelled_uncollected}),
        cap_usd=current.policy.max_cost_usd,
        budget=current.policy.budget.name if current.policy.budget else None,
        batch_until=current.planned.batch_until if any(not part.part.live for part in unfinished) else None,
        waiting_for=silence or (state.waiting_for if waiting else _other_wait(state)),
        waiting_until=current.silence.until if silence and current.silence else held_until,
        deadline=current.deadline,
        receipt=current.receipt,
        remarks=_remarks(current),
        answered=current.answered,
        planned_rows=current.planned.plan.rows,
        has_rows=current.narrowed is not None,
        follows=current.planned.settings.follows,
        steps_left=current.planned.settings.steps_left,
        most_steps_left=max(owner.planned.settings.steps_left for owner in state.passes),
        last_try=max((by.number for p in state.passes for by in (p.planned.by, p.by) if not _follower(by)), default=0),
        known_usd=sum(entry.figures.cost_usd for entry in entries),
        paid_before=any(entry.figures.requests for entry in entries if entry.pass_id != current.id),
        written=_written(state),
        unit="group" if current.planned.plan.setting_digests.get("prompt") == _PROMPT_OF_GROUPS else "row",
    )


def _sent(parts: list[PartState], outcomes: Mapping[str, _Outcomes]) -> int:
    return sum(outcomes[p.part.id].done if p.part.live else p.part.requests * bool(p.job_id) for p in parts)


def _follower(by: Try) -> str:
    """A sensor's try has the sensor's name in its id, and a number that says nothing of the owner's tries."""
    return by.id.partition("/")[0] if "/" in by.id else ""


def _try_cost(owner: Pass, usd: float | None) -> TryCost:
    first = owner.planned.by
    last = owner.by if _follower(owner.by) == _follower(first) else first
    return TryCost(first.number, last.number, usd, _follower(first))


def _written(state: State) -> Written | None:
    for owner in reversed(state.passes):
        if owner.receipt and owner.planned.plan.fingerprint == state.current.planned.plan.fingerprint:
            return Written(owner.id, owner.receipt.get("destination"), owner.saved_rows)
    return None


def _wave(owner: Pass) -> int | None:
    """The last that was sent. Calls that are counted as they end make one wave, of which there is nothing to say."""
    sent = [turn for turn in owner.turns if turn.parts]
    return len(sent) if any(turn.rounds[0].wave and turn.left_rows for turn in sent) else None


def _in_later_waves(owner: Pass) -> int:
    turn = next((turn for turn in reversed(owner.turns) if turn.rounds[0].found and not turn.rounds[0].refusal), None)
    if not (turn and (wave := turn.rounds[0].wave)) or owner.answered:
        return 0
    first = (part for part in turn.parts if part.part.round == 1 and not part.replaced)
    return wave.requests - sum(part.outcomes if part.collected else part.part.requests for part in first)


def _awaited_money(owner: Pass) -> str | None:
    if not (owner.active and owner.awaited_usd):
        return None
    if budget := owner.policy.budget:
        return f"It needs {dollars(owner.awaited_usd)} of the budget {budget.name!r}, which other runs have reserved."
    return f"It needs {dollars(owner.awaited_usd)} of max_cost_usd, which the task's other jobs have reserved."


def _phase(state: State) -> Phase:
    if not state.current.active:
        return "stopped" if state.current.stop else "finished"
    if _refusal(state.current):
        return "refused"
    if (state.waiting_for or _silence(state.current) or _awaited_money(state.current)) and not state.running_jobs:
        return "waiting"
    return "running" if state.current.rounds or state.running_jobs else "planning"


def _why_stopped(owner: Pass) -> str | None:
    if owner.receipt and not owner.succeeded:
        return f"More rows failed than max_failed_fraction={owner.policy.max_failed_fraction:g} allows."
    return owner.stop[1] if owner.stop else _refusal(owner)


def _refusal(owner: Pass) -> str | None:
    return (owner.rounds[-1].refusal or None) if owner.rounds else None


def _silence(owner: Pass) -> str | None:
    if not (owner.active and owner.silence) or owner.left_service or owner.answered:
        return None
    since, leaves = owner.silence.since, owner.silence.since + OUTAGE_SECONDS
    words = f"{model_named(owner.planned)} has given no answer since {_clock_time(since)}."
    if not owner.planned.settings.steps_left:
        return words
    leaves = min(leaves, owner.planned.batch_until or leaves)
    return f"{words} If that lasts until {_clock_time(leaves)}, its rows go to the fallback."


def _remarks(owner: Pass) -> list[str]:
    model, remarks = model_named(owner.planned), []
    parts = [part for turn in owner.turns for part in turn.parts]
    if owner.left_batch_at and owner.policy.mode != "live" and parts:
        goes = "goes" if owner.active and not owner.answered else "went"
        when = _clock_time(owner.planned.batch_until or owner.left_batch_at)
        remarks.append(f"The run left batch at {when} (batch_until). What had no answer by then {goes} on demand.")
    if owner.left_service:
        remarks.append(f"{model} was down, so its rows went to the fallback.")
    elif owner.active and not owner.answered and owner.rounds and (held := owner.rounds[-1].held):
        few, others = (sum(part.requests for part in some) for some in (owner.rounds[-1].parts, held))
        if is_silent(owner):
            remarks.append(f"{model} has given only errors, so {few:,} requests are sent again before {others:,} more.")
        elif any(part.repair for part in held):
            few = sum(part.requests for part in owner.rounds[-1].parts if part.repair)
            remarks.append(
                f"Most answers of {model} were invalid, so a repair is being tried on {counted(few, 'row')} "
                f"before it is bought for {others:,} more."
            )
    if any(opened.futile for opened in owner.rounds):
        remarks.append(f"A repair by {model} was tried on a few rows and mended too few, so no more were bought.")
    return remarks


def _clock_time(seconds: float) -> str:
    return f"{datetime.fromtimestamp(seconds, UTC):%H:%M} UTC"


def _other_wait(state: State) -> str | None:
    current, cap = state.current, state.current.policy.max_active_jobs
    if current.active and state.running_jobs and not current.rounds:
        return "The jobs of an earlier try are collected first."
    if money := _awaited_money(current):
        return money
    if current.active and current.turns and (awaited := current.turns[-1].rounds[0].awaited):
        return f"{counted(awaited, 'request is', 'requests are')} being bought by other runs."
    held = any(part.stage is PartStatus.NEW and not part.part.live for part in state.open_parts)
    if current.active and held and cap and len(state.running_jobs) >= cap:
        return f"More jobs follow as these end (max_active_jobs={cap})."
    return None


def _outcomes(part: PartState, polled: Mapping[str, JobProgress], saved: Uncollected) -> _Outcomes:
    if part.collected:
        return _Outcomes.of(part.collected.totals, part.collected.unreached or 0)
    if part.part.id in saved:
        return _Outcomes.of(saved[part.part.id][1])
    if part.replaced or not (seen := polled.get(part.job_id or "")):
        return _Outcomes()
    # Some services count the requests of a cancelled or expired job as failed.
    cut_off = seen.status in (BatchStatus.CANCELLING, BatchStatus.CANCELLED, BatchStatus.EXPIRED)
    # A service counts packs, and does not say which, so each stands for the mean number of rows.
    done, failed = (count * part.part.requests // part.part.calls for count in (seen.done, seen.failed))
    return _Outcomes(done - failed, 0 if cut_off else failed)


def _job(part: PartState, polled: Mapping[str, JobProgress], outcomes: _Outcomes) -> JobLine:
    seen = polled.get(part.job_id or "") if part.stage is PartStatus.RUNNING else None
    ended = part.collected.job_status if part.collected else BatchStatus.FAILED if part.replaced else None
    return JobLine(
        id=part.job_id or "",
        status=str(ended or (seen.status if seen else BatchStatus.VALIDATING)),
        native_status=seen.native_status if seen else "",
        requests=part.part.requests,
        done=outcomes.done,
        round=part.part.round,
        created_at=part.submitted_at,
        ended_at=part.closed_at,
    )


def _under_way_usd(state: State, cancelled: set[str]) -> float | None:
    jobs = (part for part in state.open_parts if not part.part.live and part.stage is not PartStatus.NEW)
    return total([part.part.max_cost_usd for part in jobs if part.job_id not in cancelled])


def uncollected(
    work_dir: Location, state: State, damaged: list[str], known: dict[str, pa.Table] | None = None
) -> dict[str, tuple[float, Totals]]:
    """By part id: when it last saved, and the totals. `known` spares a caller that asks again the files it has read."""
    known, found, seen = {} if known is None else known, {}, set()
    for part in state.open_parts:
        tables = []
        for file in checkpoints_of(work_dir, part) if part.part.live and part.intents else ():
            seen.add(file.path)
            try:
                if file.path not in known:
                    known[file.path] = Segment(file).read(_SAVED)
                tables.append(known[file.path])
            except RecordError as error:
                damaged.append(str(error))
        if sum(map(len, tables)):
            answers = pa.concat_tables(tables)
            rows = answers["row"].combine_chunks()
            distinct = answers.take(pc.index_in(rows.unique(), rows))  # as collecting them will
            found[part.part.id] = pc.max(answers["answered_at"]).as_py(), totals_in(distinct)
    for path in known.keys() - seen:
        del known[path]
    return found


@dataclass
class _Reader:
    ledger: Ledger
    checkpoints: dict[str, pa.Table] = field(default_factory=dict)
    lock: threading.Lock = field(default_factory=threading.Lock)
    is_marked: bool = False


def read_overview(work_dir: Location, run_folder: Location) -> Overview | None:
    """None if there are no records."""
    with _LOCK:
        reader = _READERS[run_folder.uri] = _READERS.get(run_folder.uri) or _Reader(Ledger(run_folder, time.time))
    with reader.lock:
        reader.ledger.run_folder = run_folder  # its credentials may be newer
        reader.is_marked = reader.is_marked or migrate(work_dir)
        reader.ledger.forget_if_purged()
        state = reader.ledger.refresh()
        if not state.passes:
            return None
        # A checkpoint that is gone has just been collected, and the next reading has the record.
        saved = uncollected(work_dir, state, [], reader.checkpoints)
        return overview_of(state, read_progress(run_folder).jobs if state.running_jobs else {}, saved)
