"""What the ledger's records add up to, and which record may come next. No I/O."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass, field
from enum import Enum, auto
from typing import Any

from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import Interrupted
from airflow_provider_llm._core.contract.results import failed_share
from airflow_provider_llm._core.contract.settings import Budget, Policy
from airflow_provider_llm._core.ledger import events
from airflow_provider_llm._core.ledger.events import Event, Part, Record, StopCause, Try


class PartStatus(Enum):
    NEW = auto()
    INTENDED = auto()  # a job that may exist, or on-demand work under way
    RUNNING = auto()
    CLOSED = auto()


@dataclass(eq=False)
class Turn:
    owner: Pass
    number: int
    rounds: list[events.RoundOpened] = field(default_factory=list)
    parts: list[PartState] = field(default_factory=list)
    committed: bool = False

    @property
    def ended(self) -> bool:
        return not (self.rounds[-1].parts or self.rounds[-1].is_pause)

    @property
    def last_round(self) -> events.RoundOpened:
        return next(opened for opened in reversed(self.rounds) if not opened.is_pause)

    def hold_of(self, opened: events.RoundOpened) -> str | None:
        return opened.hold or self.rounds[0].hold

    @property
    def cut_short(self) -> bool:
        return self.rounds[-1].cut_short

    @property
    def left_rows(self) -> bool:
        """Whether some request is left for another turn."""
        first = self.rounds[0]
        return self.cut_short or first.partial or bool(first.awaited) or any(part.left_rows for part in self.parts)

    @property
    def last_parts(self) -> list[PartState]:
        return [part for part in self.parts if part.opened is self.last_round and not part.handed_on]

    @property
    def may_do_better(self) -> bool:
        """Whether another round may have something to send."""
        most = self.owner.policy.max_rounds
        return bool(self.last_round.held) or any(
            part.may_hold_failures and (part.part.round < most or part.part.packs) for part in self.last_parts
        )


@dataclass(eq=False)
class Pass:
    planned: events.Planned
    started_at: float
    by: Try
    deadline: float
    attached_at: float  # when `by` came
    turns: list[Turn] = field(default_factory=list)
    ended_at: float = 0.0
    attended: bool = True  # false once its try has said that it left
    compacted: bool = False
    stop: tuple[StopCause, str] | None = None
    receipt: dict[str, Any] | None = None
    saved_rows: int | None = None
    narrowed: events.Narrowed | None = None
    left_batch_at: float | None = None
    silence: events.Silent | None = None  # until the service answers again

    @property
    def id(self) -> str:
        return self.planned.pass_id

    @property
    def policy(self) -> Policy:
        return self.planned.settings.policy

    @property
    def rounds(self) -> list[events.RoundOpened]:
        return [opened for turn in self.turns for opened in turn.rounds]

    @property
    def open_parts(self) -> list[PartState]:
        return [part for turn in self.turns for part in turn.parts if part.stage is not PartStatus.CLOSED]

    @property
    def answered(self) -> bool:
        return bool(self.turns) and self.turns[-1].ended and (self.left_service or not self.turns[-1].left_rows)

    @property
    def open_turn(self) -> Turn | None:
        return self.turns[-1] if self.turns and not self.turns[-1].ended else None

    @property
    def awaited_usd(self) -> float:
        """What other runs must give back before its next round can send."""
        wave = self.turns[-1].rounds[-1].wave if self.turns else None
        return wave.awaited_usd if wave else 0.0

    @property
    def left_service(self) -> bool:
        return self.silence is not None and self.silence.until is None

    @property
    def active(self) -> bool:
        return self.stop is None and self.receipt is None

    @property
    def succeeded(self) -> bool:
        return self.receipt is not None and failed_share(self.receipt) <= self.policy.max_failed_fraction


@dataclass(eq=False)
class PartState:
    part: Part
    turn: Turn
    opened: events.RoundOpened
    intents: int = 0
    intent: Record | None = None
    staged: str | None = None
    staged_at: float = 0.0
    job_id: str | None = None
    submitted_at: float | None = None
    not_before: float = 0.0
    setbacks: Counter[str] = field(default_factory=Counter)
    replaced: bool = False
    collected: events.Collected | None = None
    closed_at: float | None = None
    cleaned_up: bool = False
    handed_on: bool = False  # its requests moved to other parts
    sent_in_doubt: bool = False  # it was sent again while an earlier create had no known outcome
    duplicates: list[str] = field(default_factory=list)
    doubtful_usd: float = 0.0

    @property
    def owner(self) -> Pass:
        return self.turn.owner

    @property
    def outcomes(self) -> int:
        return sum(self.collected.totals.counts.values()) if self.collected else 0

    @property
    def good(self) -> int:
        return self.collected.totals.counts.get("ok", 0) if self.collected else 0

    @property
    def may_hold_failures(self) -> bool:
        return self.good < self.outcomes or bool(self.collected and self.collected.unjudged)

    @property
    def answers(self) -> int:
        """Good or not."""
        return self.outcomes - self.collected.totals.counts.get("error", 0) if self.collected else 0

    @property
    def left_rows(self) -> bool:
        return self.stage is PartStatus.CLOSED and not self.handed_on and self.outcomes < self.part.requests

    @property
    def stage(self) -> PartStatus:
        if self.collected or self.replaced:
            return PartStatus.CLOSED
        if self.job_id:
            return PartStatus.RUNNING
        return PartStatus.INTENDED if self.intent else PartStatus.NEW

    @property
    def submission(self) -> Submission:
        label, since = self.owner.planned.task.label, self.intent.at if self.intent else 0.0
        return Submission(self.part.id, label, self.part.calls, self.part.bytes, since)


@dataclass
class State:
    records: int = 0
    updated_at: float = 0.0
    compacted_at: int = 0  # a record's number
    passes: list[Pass] = field(default_factory=list)
    parts: dict[str, PartState] = field(default_factory=dict)
    # A quota holds back every part, not only the one that met it.
    quota_until: float = 0.0
    quota_refusals: int = 0
    waiting_for: str = ""

    @property
    def current(self) -> Pass:
        if not self.passes:
            raise Interrupted("The run's records were purged while this try was at work. Run it again.")
        return self.passes[-1]

    @property
    def open_parts(self) -> list[PartState]:
        return [part for part in self.parts.values() if part.stage is not PartStatus.CLOSED]

    @property
    def budgets(self) -> list[Budget]:
        """Those that any pass has named, each once."""
        return list({budget.name: budget for owner in self.passes if (budget := owner.policy.budget)}.values())

    @property
    def running_jobs(self) -> list[str]:
        return [part.job_id for part in self.open_parts if part.job_id]

    @property
    def job_ids(self) -> list[str]:
        return [part.job_id for part in self.parts.values() if part.owner is self.current and part.job_id]

    def collected(self, owner: Pass | None = None) -> list[tuple[Part, events.Collected]]:
        chosen = (part for part in self.parts.values() if owner is None or part.owner is owner)
        return [(part.part, part.collected) for part in chosen if part.collected]

    @property
    def sent(self) -> int:
        """The requests of the current pass that are collected. One that was sent again counts once."""
        return sum(part.outcomes for part in self.parts.values() if part.owner is self.current and part.part.round == 1)

    @property
    def budget_usd(self) -> float:
        """What counts against max_cost_usd so far."""
        return sum(collected.budget_usd or 0.0 for _, collected in self.collected()) + self.doubtful_usd()

    def doubtful_usd(self, owner: Pass | None = None) -> float:
        return sum(part.doubtful_usd for part in self.parts.values() if owner in (None, part.owner))

    def affords(self, doubtful_usd: float) -> bool:
        """Whether the open parts still fit under the cap, if this much more may have been billed."""
        cap, open_usd = self.current.policy.max_cost_usd, sum(p.part.max_cost_usd or 0.0 for p in self.open_parts)
        return cap is None or not doubtful_usd or self.budget_usd + open_usd + doubtful_usd <= cap

    @property
    def is_settled(self) -> bool:
        """Whether all that was bought is in a cache."""
        return not self.open_parts and all(turn.committed for owner in self.passes for turn in owner.turns)

    def pass_named(self, pass_id: str) -> Pass | None:
        return next((owner for owner in self.passes if owner.id == pass_id), None)

    def is_over(self, owner: Pass, turn: int) -> bool:
        """Whether that turn of the pass, opened or not, can buy nothing more."""
        if turn < len(owner.turns) or (turn == len(owner.turns) and owner.turns[-1].ended):
            return True
        return not owner.open_parts and (owner is not self.current or not owner.active)

    @property
    def uncommitted(self) -> list[Turn]:
        turns = (turn for owner in self.passes for turn in owner.turns if not turn.committed)
        return [turn for turn in turns if self.is_over(turn.owner, turn.number)]

    def accepts(self, event: Event) -> bool:
        """Whether the facts on which `event` was decided still hold."""
        if isinstance(event, events.Purged):
            return event.after == self.records
        if isinstance(event, events.Compacted):
            return event.after == self.records and bool(self.passes) and self.is_settled
        if isinstance(event, events.Planned):
            follows = event.replaces == (self.current.id if self.passes else None)
            return follows and event.compacted_at == self.compacted_at and not (event.afresh and self.open_parts)
        if isinstance(event, events.PartEvent):
            return event.part_id in self.parts and self._part_accepts(self.parts[event.part_id], event)
        if isinstance(event, events.Committed):
            return any((turn.owner.id, turn.number) == (event.pass_id, event.turn) for turn in self.uncommitted)
        if not self.passes or event.pass_id != self.current.id or not self.current.active:
            return False
        if isinstance(event, events.RoundOpened):
            return event.number == len(self.current.rounds) + 1 and not self.open_parts
        if isinstance(event, events.Stopped | events.Left):
            return event.try_id == self.current.by.id
        if isinstance(event, events.Narrowed):
            return self.current.narrowed is None
        if isinstance(event, events.LeftBatch):
            return self.current.left_batch_at is None
        return not (isinstance(event, events.Silent) and self.current.left_service)

    def _part_accepts(self, part: PartState, event: events.PartEvent) -> bool:
        match event:
            case events.Intended():
                is_next = part.stage in (PartStatus.NEW, PartStatus.INTENDED) and event.number == part.intents + 1
                return (
                    is_next and part.owner is self.current and self.current.active and self.affords(event.doubtful_usd)
                )
            case events.Submitted():
                return event.reopens or (part.job_id is None and not part.replaced)
            case events.Duplicated():
                return event.job_id not in (part.job_id, *part.duplicates)
            case events.Collected():
                return part.stage is not PartStatus.CLOSED and event.claims in (None, part.intents)
            case events.CleanedUp():
                return not part.cleaned_up
            case events.Replaced():
                return part.stage is not PartStatus.CLOSED and event.claims == part.intents
        return part.stage is not PartStatus.CLOSED

    def apply(self, record: Record) -> None:
        self.records += 1
        self.updated_at = record.at
        match event := record.event:
            case events.Purged():
                self._start_afresh()
            case events.Compacted():
                self.compacted_at = self.records
                for owner in self.passes:
                    owner.compacted = True
                if self.current.active:
                    self.current.stop = "compacted", "The run's files were removed. The next try plans it again."
            case events.Planned():
                if event.afresh:
                    self._start_afresh()
                self.passes.append(Pass(event, record.at, event.by, event.deadline, record.at))
                self._forget_faults()
            case events.Attached():
                self.current.by, self.current.deadline, self.current.attached_at = event.by, event.deadline, record.at
                self.current.attended = True
                self._forget_faults()
            case events.Left():
                self.current.attended = False
            case events.Narrowed():
                self.current.narrowed = event
            case events.LeftBatch():
                self.current.left_batch_at, self.quota_until, self.waiting_for = record.at, 0.0, ""
                self._forget_faults()
            case events.Silent():
                self.current.silence = event
                self._forget_faults()
            case events.RoundOpened():
                if event.turn > len(self.current.turns):
                    self.current.turns.append(Turn(self.current, event.turn))
                self.current.turns[-1].rounds.append(event)
                self._add(PartState(part, self.current.turns[-1], event) for part in event.parts)
            case events.Committed():
                next(owner for owner in self.passes if owner.id == event.pass_id).turns[event.turn - 1].committed = True
            case events.Stopped():
                self.current.stop = event.cause, event.message
            case events.Finished():
                self.current.receipt, self.current.ended_at = event.receipt, record.at
                self.current.saved_rows = event.saved_rows
            case _:
                self._apply_to_part(self.parts[event.part_id], event, record)

    def _apply_to_part(self, part: PartState, event: events.PartEvent, record: Record) -> None:
        match event:
            case events.Intended():
                part.staged_at = part.staged_at if event.staged == part.staged else record.at
                part.sent_in_doubt |= part.intent is not None
                part.doubtful_usd += event.doubtful_usd
                part.intents, part.intent, part.staged = event.number, record, event.staged
            case events.Submitted():
                part.job_id, part.submitted_at, part.not_before = event.job_id, record.at, 0.0
                part.replaced = part.cleaned_up = False
                del part.setbacks["fault"]
                self.waiting_for = ""
                if part.part.round == 1:
                    _end_silence(part.owner)
            case events.Duplicated():
                part.duplicates.append(event.job_id)
                part.doubtful_usd += part.part.max_cost_usd or 0.0
            case events.Postponed():
                part.not_before, self.waiting_for = event.until, event.reason
                part.setbacks[event.cause] += 1
                if event.void_claim == part.intents:
                    part.intent = None
                    if event.cause == "quota":
                        part.not_before = 0.0
                        self._hold_back(event.until)
            case events.Replaced():
                part.replaced, part.handed_on, part.closed_at = True, bool(event.by), record.at
                part.doubtful_usd += event.doubtful_usd
                times = part.setbacks["replaced"] + 1
                self._add(PartState(new, part.turn, part.opened, setbacks=Counter(replaced=times)) for new in event.by)
                if event.until:
                    self.waiting_for = event.reason
                    self._hold_back(event.until)
            case events.Collected():
                part.collected, part.closed_at = event, record.at
                part.doubtful_usd += event.doubtful_usd
                self.quota_until, self.quota_refusals, self.waiting_for = 0.0, 0, ""  # room was freed
                if part.answers:
                    _end_silence(part.owner)
                if event.stop and part.owner.active:
                    part.owner.stop = event.stop, event.message
            case events.CleanedUp():
                part.cleaned_up = True

    def _start_afresh(self) -> None:
        self.passes, self.parts, self.quota_until, self.compacted_at = [], {}, 0.0, 0

    def _add(self, parts: Iterable[PartState]) -> None:
        for part in parts:
            self.parts[part.part.id] = part
            part.turn.parts.append(part)

    def _hold_back(self, until: float) -> None:
        self.quota_until = until
        self.quota_refusals += 1

    def _forget_faults(self) -> None:
        for part in self.parts.values():
            part.not_before = 0.0
            del part.setbacks["fault"]


def _end_silence(owner: Pass) -> None:
    if not owner.left_service:
        owner.silence = None
