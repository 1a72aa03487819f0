"""Takes a part through an on-demand endpoint: claim, work, close."""

from __future__ import annotations

import logging
from contextlib import suppress
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.reasons import Reasons
from airflow_provider_llm._core.answers.segments import BAD_REPLY, NO_REPLY, SEGMENT, Segment
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.ledger.events import Claimed, Replaced, StopCause, Totals
from airflow_provider_llm._core.ledger.state import PartState
from airflow_provider_llm._core.run.budget import bound_of
from airflow_provider_llm._core.run.heartbeats import Heartbeat, heartbeat_file, last_heartbeat
from airflow_provider_llm._core.run.live_engine import AllRejected
from airflow_provider_llm._core.run.stint import Stint
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location, delete_all
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile, TableWriter

log = logging.getLogger(__name__)

SAVE_SECONDS = 3.0
# A worker that has not saved for this long is taken for dead.
LEASE_SECONDS = 12.0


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
        if not (beat and beat.at and part.claim):
            return 0.0
        clock, folder = self._space.clock, self._space.folder
        file = heartbeat_file(folder, part, part.claim.writer, part.claims)
        for again in (False, True):  # this machine's clock may have jumped since it was set
            clock.set_by(folder, again=again)
            with suppress(FileNotFoundError):
                if (left := LEASE_SECONDS - max(0.0, clock.age_of(file))) > 0:
                    return left
        return 0.0

    def work(self, part: PartState) -> None:
        space, number = self._space, part.claims + 1
        beat = last_heartbeat(space.folder, part)
        if self._lease_left(part, beat):
            return None
        try:
            unsaved = self._unsaved(part, space.checkpoints(part) if part.claims else [])
        except MissingFile as error:
            return self._unless_closed(part, error)
        lost_usd = self._lost_usd(part, unsaved, beat)
        if lost_usd and not space.state.affords(lost_usd + space.elsewhere().usd):
            return self.close(part)  # what is left of it meets the budget again, in the next turn
        heartbeat = heartbeat_file(space.folder, part, self._ledger.writer, number)
        stint = Stint(space, part, number, unsaved, heartbeat, SAVE_SECONDS, self._window)
        stint.beat()
        if not self._ledger.append(Claimed(part_id=part.part.id, number=number, doubtful_usd=lost_usd)):
            return heartbeat.delete()
        try:
            finished = stint.run()
        except AllRejected as error:
            return self.close(part, ("rejected", str(error)))
        self._window = stint.window
        return self.close(part) if finished and part.claims == number else None

    def close(self, part: PartState, stop: tuple[StopCause | None, str] = (None, "")) -> None:
        """Merge what was saved into one segment. Requests that were not saved go back to the pass."""
        space, claims = self._space, part.claims
        beat = last_heartbeat(space.folder, part)
        if self._lease_left(part, beat):
            return None
        with scratch_folder() as scratch:
            try:
                checkpoints = space.checkpoints(part)
                merged = _merge(checkpoints, scratch / "segment.parquet")
                lost_usd = self._lost_usd(part, self._unsaved(part, [Location.local(merged)]), beat) if beat else 0.0
            except MissingFile as error:
                return self._unless_closed(part, error)
            if not checkpoints:
                self._ledger.refresh()
                self._ledger.append(Replaced(part_id=part.part.id, claims=claims, doubtful_usd=lost_usd))
                return None
            collected = space.collected(part, merged, (NO_REPLY, BAD_REPLY))
            if part.part.canary and not stop[0] and sum(collected.totals.counts.values()) == part.part.requests:
                stop = self._canary_verdict(part, collected.totals, merged)
        facts = {
            "claims": claims,
            "stop": stop[0],
            "message": stop[1],
            "doubtful_usd": collected.doubtful_usd + lost_usd,
        }
        collected = collected.model_copy(update=facts)
        return delete_all(checkpoints if self._ledger.append(collected) else [space.work_dir / collected.segment])

    def _unless_closed(self, part: PartState, error: MissingFile) -> None:
        """A file is missing. That is in order only if someone else has closed the part meanwhile."""
        self._ledger.refresh()
        if not part.collected and not part.replaced:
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
        # A throttle or a server error says nothing about the prompt, unless nothing else came back.
        telling = answers.filter((pc.field("status") != "error") | ~pc.field("retry"))
        telling = telling if len(telling) else answers
        failed = telling.filter(pc.field("status") != "ok")
        if len(failed) <= part.owner.policy.max_failed_fraction * len(telling):
            log.info(f"Canary: {totals.counts.get('ok', 0)} of {counted(len(answers), 'row is', 'rows are')} ok.")
            return None, ""
        reasons = Reasons()
        requests = self._space.plan_files(part.owner.planned).select(failed["row"])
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
