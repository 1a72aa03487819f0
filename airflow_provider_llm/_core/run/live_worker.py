"""Takes a part through an on-demand endpoint, under a lease that heartbeats renew."""

from __future__ import annotations

import io
import logging
import math
import queue
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import Any

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.bounds import bound_of
from airflow_provider_llm._core.budget.metering import Metering
from airflow_provider_llm._core.cache.files import BAD_REPLY, NO_REPLY, SEGMENT, Segment, SegmentWriter
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import Intended, Replaced, StopCause, Totals
from airflow_provider_llm._core.ledger.state import PartState, PartStatus
from airflow_provider_llm._core.parsing.packs import SPLIT, UNANSWERED
from airflow_provider_llm._core.parsing.reasons import Reasons
from airflow_provider_llm._core.planning.calls import calls_of
from airflow_provider_llm._core.planning.packs import call_starts
from airflow_provider_llm._core.planning.plan import place_of
from airflow_provider_llm._core.run.live_client import AllRejected, Answered, LiveEngine
from airflow_provider_llm._core.run.workspace import Workspace, checkpoints_of
from airflow_provider_llm._core.storage.locations import Location, delete_all
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile, TableWriter
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION

log = logging.getLogger(__name__)

SAVE_SECONDS = 3.0
# A worker that has not saved for this long is taken for dead.
LEASE_SECONDS = 12.0

_LOG_SECONDS = 15.0
_LATE_SECONDS = 4.0  # a save that is later than this may find the part taken over, so no call starts
_LAPSED_SECONDS = 6.0  # after one that is later than this, another worker may be about to take the part
_FAILED_SAVES = 4
# Once told to stop, a worker may be killed at any moment. It saves often, and waits as long as it is let.
_SAVE_WHEN_STOPPING_SECONDS = 0.2
_LONGEST_GOODBYE_SECONDS = 60.0
_FIRST_CALLS = 20


class Heartbeat(msgspec.Struct):
    at: float  # zero once the worker has left
    done: int
    # The intent to pay: the worker starts no more of the part's requests than this, counting those that are saved.
    allowed: int = 0
    format_version: int = FORMAT_VERSION


def heartbeat_file(run_folder: Location, part: PartState, writer: str, intent: int) -> Location:
    return run_folder / "parts" / f"{part.part.id}.{writer}.{intent}.alive"


def last_heartbeat(run_folder: Location, part: PartState) -> Heartbeat | None:
    """None if the worker left in good order."""
    if not part.intent or (data := heartbeat_file(run_folder, part, part.intent.writer, part.intents).read()) is None:
        return None
    try:
        return msgspec.json.decode(data, type=Heartbeat)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return Heartbeat(part.intent.at, 0, allowed=part.part.requests)


class LiveParts:
    def __init__(self, space: Workspace) -> None:
        self._space = space
        self._ledger = space.ledger
        self._window = 0  # requests that a worker may start ahead of its last heartbeat, as the last part ended

    def taken(self, part: PartState) -> bool:
        """Whether another worker is at work on the part just now."""
        if left := self._lease_left(part, last_heartbeat(self._space.folder, part)):
            part.not_before = self._space.clock.now() + min(left, SAVE_SECONDS)
        return bool(left)

    def _lease_left(self, part: PartState, beat: Heartbeat | None) -> float:
        """By the store's stamp on the heartbeat, so neither machine's clock has a say."""
        if not (beat and beat.at and part.intent):
            return 0.0
        clock, folder = self._space.clock, self._space.folder
        file = heartbeat_file(folder, part, part.intent.writer, part.intents)
        for again in (False, True):  # this machine's clock may have jumped since it was set
            clock.set_by(folder, again=again)
            with suppress(FileNotFoundError):
                if (left := LEASE_SECONDS - max(0.0, clock.age_of(file))) > 0:
                    return left
        return 0.0

    def work(self, part: PartState) -> None:
        space, number = self._space, part.intents + 1
        beat = last_heartbeat(space.folder, part)
        if self._lease_left(part, beat):
            return None
        try:
            unsaved = self._unsaved(part, checkpoints_of(space.work_dir, part) if part.intents else [])
        except MissingFile as error:
            return self._unless_closed(part, error)
        lost_usd = self._lost_usd(part, unsaved, beat)
        others = space.elsewhere().written_off().usd if lost_usd else 0.0
        is_short = lost_usd and (part.owner.policy.budget or not space.state.affords(lost_usd + others))
        if is_short or (part.part.metered and part.intents):
            return self.close(part)  # what is left of it meets the budget again, in the next turn
        lease = Lease(space, part, number, unsaved, self._window)
        lease.beat()
        if not self._ledger.append(Intended(part_id=part.part.id, number=number, doubtful_usd=lost_usd)):
            return lease.heartbeat.delete()
        try:
            finished = lease.run()
        except AllRejected as error:
            return self.close(part, ("rejected", str(error)))
        self._window = lease.window
        return self.close(part) if finished and part.intents == number else None

    def close(self, part: PartState, stop: tuple[StopCause | None, str] = (None, "")) -> None:
        """Merge what was saved into one segment. Requests that were not saved go back to the pass."""
        space, intents = self._space, part.intents
        beat = last_heartbeat(space.folder, part)
        if self._lease_left(part, beat):
            return None
        with scratch_folder() as scratch:
            try:
                checkpoints = checkpoints_of(space.work_dir, part)
                merged = _merge(checkpoints, scratch / "segment.parquet")
                lost_usd = self._lost_usd(part, self._unsaved(part, [Location.local(merged)]), beat) if beat else 0.0
            except MissingFile as error:
                return self._unless_closed(part, error)
            most_usd = (part.part.max_cost_usd or 0.0) if part.part.metered else math.inf
            if not checkpoints:
                self._ledger.refresh()
                self._ledger.append(
                    Replaced(part_id=part.part.id, claims=intents, doubtful_usd=min(lost_usd, most_usd))
                )
                return None
            collected = space.collected(part, merged, (NO_REPLY, BAD_REPLY))
            if part.part.canary and not stop[0] and sum(collected.totals.counts.values()) == part.part.requests:
                stop = self._canary_verdict(part, collected.totals, merged)
        facts = {
            "claims": intents,
            "stop": stop[0],
            "message": stop[1],
            "doubtful_usd": min(collected.doubtful_usd + lost_usd, max(0.0, most_usd - (collected.budget_usd or 0.0))),
        }
        collected = collected.model_copy(update=facts)
        return delete_all(checkpoints if self._ledger.append(collected) else [space.work_dir / collected.segment])

    def _unless_closed(self, part: PartState, error: MissingFile) -> None:
        """A file is missing. That is in order only if someone else has closed the part meanwhile."""
        self._ledger.refresh()
        if part.stage is not PartStatus.CLOSED:
            raise error

    def _unsaved(self, part: PartState, saved: list[Location]) -> pa.Table:
        index = self._space.part_index(part.part)
        for file in saved:
            index = index.filter(pc.invert(pc.is_in(index["row"], Segment(file).read(["row"])["row"].combine_chunks())))
        return index

    def _lost_usd(self, part: PartState, unsaved: pa.Table, beat: Heartbeat | None) -> float:
        """The most that a dead worker's unsaved calls can have cost. It started its requests in order."""
        started = beat.allowed - (part.part.requests - len(unsaved)) if beat else 0
        return bound_of(part.owner.planned, unsaved.slice(0, max(0, started)), live=True) or 0.0

    def _canary_verdict(self, part: PartState, totals: Totals, segment: Path) -> tuple[StopCause | None, str]:
        answers = Segment(Location.local(segment)).read().sort_by("row")
        answers = answers.filter(~pc.field("error_code").isin([SPLIT, UNANSWERED]))  # those are asked about again
        # A throttle or a server error says nothing about the prompt, unless nothing else came back.
        telling = answers.filter((pc.field("status") != "error") | ~pc.field("retry"))
        telling = telling if len(telling) else answers
        failed = telling.filter(pc.field("status") != "ok")
        # Some rows are expected to fail a step that has a fallback.
        tolerated = max(part.owner.policy.max_failed_fraction, 0.5 * bool(part.owner.planned.settings.steps_left))
        if len(failed) <= tolerated * len(telling):
            log.info(f"Canary: {totals.counts.get('ok', 0)} of {counted(len(answers), 'row is', 'rows are')} ok.")
            return None, ""
        reasons = Reasons()
        requests = self._space.plan_files(part.owner).select(failed["row"])
        for answer, request in zip(failed.to_pylist(), requests, strict=True):
            reasons.add(answer["status"], answer["error"], [request.system, request.content])
        return "canary", (
            f"{len(failed)} of {counted(len(telling), 'canary row')} failed, so the rest were not sent. "
            f"{reasons.summary()}"
        )


def _merge(checkpoints: list[Location], file: Path) -> Path:
    seen = pa.array([], pa.int64())
    with TableWriter(file, SEGMENT) as writer:
        for checkpoint in checkpoints:
            for block in Segment(checkpoint).blocks():
                # Only a worker that was wrongly taken for dead can have saved a row a second time.
                writer.write(block.filter(pc.invert(pc.is_in(block["row"], seen))))
                seen = pa.concat_arrays([seen, *block["row"].chunks])
    return file


class Lease:
    def __init__(self, space: Workspace, part: PartState, intent: int, index: pa.Table, window: int) -> None:
        self._space, self._part, self._intent, self._index = space, part, intent, index
        self.heartbeat, owner = heartbeat_file(space.folder, part, space.ledger.writer, intent), part.owner
        known_good = part.part.round > 1 or any(opened.reused_file for opened in owner.rounds)
        self._engine = LiveEngine(
            lambda: space.backend(owner, part.part.pack), space.backends.renew, owner.policy, space.clock, known_good
        )
        self._starts = call_starts(index)
        self._calls = len(self._starts) - 1
        # A pack that is turned down is split, and its rows alone show whether the settings are at fault.
        if not (part.part.packs or any(done.totals.counts.get("ok") for _, done in space.state.collected(owner))):
            # Fewer rejections than the task tolerates may be a few bad rows, which must not hold up the rest.
            self._engine.most_alike = max(
                _FIRST_CALLS, int(owner.policy.max_failed_fraction * owner.planned.plan.rows) + 1
            )
        self._metering = Metering(owner.planned, part.part, index) if part.part.metered else None
        self._engine.affordable = self._metering.affordable if self._metering else self._engine.affordable
        self._least_window = 4 * self._engine.rows_in_flight
        self.window = max(window, self._least_window)
        self._done = self._done_before = self._answered = part.part.requests - len(index)
        self._unsaved: Answered = []
        self._saving: Answered = []  # with whatever an earlier save failed to store
        self._saved = space.clock.mailbox()
        self._save_under_way = False
        self._failed_saves = self._started_by_last_save = 0
        self._started = self._saved_at = self._beat_at = self._logged_at = space.clock.now()

    def beat(self) -> None:
        """The first heartbeat, which comes before the intent."""
        self._allow(*self._write_heartbeat(self.window))

    def run(self) -> bool:
        """True if every request of the part now has a saved result, or its money is spent."""
        space, engine, clock, owner = self._space, self._engine, self._space.clock, self._part.owner
        self._judge = space.judge(owner)
        due = owner.planned.batch_until or float("inf")
        engine.due = due if owner.planned.settings.steps_left else engine.due
        ends_at = min(owner.deadline, due) if space.backend(owner).generation.flex else owner.deadline
        leave_at, grace = float("inf"), _LONGEST_GOODBYE_SECONDS
        try:
            for answered in engine.run(calls_of(space.plan_files(owner), self._index)):
                self._unsaved += answered
                if self._metering:
                    self._metering.add((self._place(request), result) for request, result in answered)
                    engine.affordable = self._metering.affordable
                    engine.closing |= self._metering.is_spent
                now = clock.now()
                if clock.stopping.is_set():
                    leave_at = min(leave_at, now + _LONGEST_GOODBYE_SECONDS)
                if now >= leave_at:
                    break
                engine.closing |= clock.stopping.is_set() or now >= ends_at
                self._keep_saving(now)
                self._report(self._rows_in(answered))
            grace = 0.0
        except KeyboardInterrupt:
            grace = 0.0
            raise
        finally:
            self._unsaved += engine.drain(grace)
            self._leave()
        if engine.error:
            raise engine.error
        return self._done == self._part.part.requests or bool(self._metering and self._metering.is_spent)

    def _keep_saving(self, now: float) -> None:
        """Saves go on beside the calls, or slow storage would leave the endpoint idle every few seconds."""
        engine = self._engine
        if self._save_under_way:
            with suppress(queue.Empty):
                self._after_save(self._saved.get(timeout=0.2 if engine.held_back else 0))
            return
        interval = _SAVE_WHEN_STOPPING_SECONDS if engine.closing and self._unsaved else SAVE_SECONDS
        # Either way, since a clock that is put back must not hold up the heartbeats.
        due = abs(now - self._saved_at) >= (min(interval, 0.5) if self._failed_saves else interval)
        running_out = (
            engine.allowed < min(self._calls + 1, engine.started + self.window // 2) and not self._failed_saves
        )
        if due:
            self.window = max(self._least_window, 2 * (engine.started - self._started_by_last_save))
            self._saving += self._unsaved
            self._unsaved, self._saved_at, self._started_by_last_save = [], now, engine.started
        elif running_out:
            self.window *= 4
        if due or running_out:
            self._save_under_way, allowed = True, max(engine.allowed, engine.started + self.window)
            self._space.clock.spawn(lambda: self._save_aside(allowed))

    def _save_aside(self, allowed: int) -> None:
        try:
            self._store_answers()
            self._saved.put(self._write_heartbeat(allowed))
        except BaseException as error:
            self._saved.put(error)

    def _after_save(self, outcome: tuple[float, int] | BaseException) -> None:
        self._save_under_way = False
        if isinstance(outcome, tuple):
            self._failed_saves = 0
            # A late heartbeat cannot win the part back. Only a new intent can, since the ledger orders intents.
            lapsed = self._space.clock.now() > self._beat_at + SAVE_SECONDS + _LAPSED_SECONDS
            try:
                state, part = self._space.ledger.refresh(), self._part
            except Exception as error:  # raised here, it would end the heartbeats of the calls in flight
                self._engine.error = self._engine.error or error
                return None
            ours = part.intents == self._intent and part.stage is PartStatus.INTENDED and not lapsed
            self._engine.closing |= not ours or state.current is not part.owner or not part.owner.active
            return self._allow(*outcome)
        if not isinstance(outcome, Exception):
            raise outcome
        self._failed_saves += 1
        self._engine.allowed_until = 0.0
        if self._failed_saves >= _FAILED_SAVES:
            self._engine.error = self._engine.error or self._cannot_store(outcome)
        return None

    def _allow(self, at: float, allowed: int) -> None:
        self._beat_at = at
        self._engine.allowed, self._engine.allowed_until = allowed, at + SAVE_SECONDS + _LATE_SECONDS

    def _leave(self) -> None:
        """Store the rest. The heartbeat stays if some call may have been billed and is not stored."""
        if (
            self._save_under_way
            and isinstance(outcome := self._saved.get(), BaseException)
            and not isinstance(outcome, Exception)
        ):
            raise outcome
        self._saving += self._unsaved
        for attempt in range(1, _FAILED_SAVES + 1):
            try:
                self._store_answers()
                break
            except Exception as error:
                if attempt == _FAILED_SAVES:
                    raise self._cannot_store(error) from error
                self._space.clock.pause(0.2 * attempt)
        if self._engine.in_flight:
            self.heartbeat.write(
                msgspec.json.encode(Heartbeat(0.0, self._done, self._rows_up_to(self._engine.started)))
            )
        else:
            self.heartbeat.delete()

    def _store_answers(self) -> None:
        if not self._saving:
            return
        space, part = self._space, self._part
        data: Any = io.BytesIO()  # in memory, so that a full temporary folder loses no answer
        with SegmentWriter(data, part, self._index, self._judge, space.clock.now()) as writer:
            for request, result in self._saving:
                writer.add(self._place(request), result)
        space.store_checkpoint(data.getvalue(), part)
        self._done += self._rows_in(self._saving)
        self._saving.clear()

    def _place(self, request: Request) -> int:
        place = place_of(request.id, "", self._calls)
        assert place is not None
        return place

    def _rows_in(self, answered: Answered) -> int:
        if not self._part.part.packs:
            return len(answered)
        return sum(self._starts[(place := self._place(request)) + 1] - self._starts[place] for request, _ in answered)

    def _rows_up_to(self, calls: int) -> int:
        return self._done_before + self._starts[min(calls, self._calls)]

    def _write_heartbeat(self, allowed: int) -> tuple[float, int]:
        now = self._space.clock.now()
        self.heartbeat.write(msgspec.json.encode(Heartbeat(now, self._done, self._rows_up_to(allowed))))
        return now, allowed

    def _cannot_store(self, error: Exception) -> LLMError:
        return LLMError(f"Answers cannot be stored in {self._space.folder}, so no more are bought: {error}")

    def _report(self, newly_answered: int) -> None:
        now = self._space.clock.now()
        self._answered += newly_answered
        if newly_answered:
            self._space.on_progress(self._space.state, {self._part.part.id: self._answered})
        if now < self._logged_at + _LOG_SECONDS and self._answered < self._part.part.requests:
            return
        self._logged_at = now
        done, wanted = round_progress(self._part, self._answered)
        rate = (self._answered - self._done_before) / max(now - self._started, 1e-3)
        left = f"{timedelta(seconds=round((wanted - done) / rate))} left" if rate else "time left unknown"
        log.info(f"On demand: {done:,} of {counted(wanted, 'request')} done, {rate:,.1f} a second, {left}.")


def round_progress(part: PartState, answered: int) -> tuple[int, int]:
    """The on-demand requests of the part's round, done and in all. Another worker may have closed the part itself."""
    others = [p for p in part.turn.parts if p is not part and p.part.live and p.opened is part.opened]
    wanted = sum(p.outcomes if p.stage is PartStatus.CLOSED else p.part.requests for p in others)
    return answered + sum(p.outcomes for p in others), part.part.requests + wanted
