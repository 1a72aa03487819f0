"""The life of a batch job, as every vendor has it."""

import random
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Literal

from airflow_provider_llm.testing._calls import Answer, Json

State = Literal["running", "completed", "partial", "expired", "failed", "cancelled"]
Phase = Literal["submitted", "validating", "queued", "working"]

# The share of a job's time that has passed when each phase begins.
_VALIDATING_FROM, _QUEUED_FROM, _WORKING_FROM = 0.1, 0.2, 0.3


@dataclass(slots=True)
class Record:
    id: str
    body: Json
    file: str = ""


@dataclass(frozen=True)
class Ending:
    """How a job will end, and how many records it reaches first (None is all of them)."""

    state: State = "completed"
    answered: int | None = None
    message: str = ""


@dataclass(frozen=True)
class Rejection:
    """Why validation fails a job that was accepted."""

    message: str
    code: str = "invalid_request"


@dataclass(slots=True)
class Outcome:
    """A worked record and its native result line, without the line break."""

    answer: Answer
    line: bytes


@dataclass(eq=False)
class Job:
    id: str
    records: int
    bytes: int
    request: Json = field(repr=False)
    region: str | None = None
    state: State = "running"
    message: str = ""
    phase: Phase = field(default="submitted", repr=False)
    created: datetime = field(default_factory=lambda: datetime.now(UTC), repr=False)
    ended: datetime | None = field(default=None, repr=False)
    rejection: Rejection | None = field(default=None, repr=False)
    succeeded: int = field(default=0, repr=False)
    errored: int = field(default=0, repr=False)
    input_tokens: int = field(default=0, repr=False)
    output_tokens: int = field(default=0, repr=False)

    @property
    def processed(self) -> int:
        return self.succeeded + self.errored


# Result lines by input file, each with whether it reports an error, which some vendors file apart.
Results = dict[str, list[tuple[bytes, bool]]]


class Run:
    """The bulky half of a job, which is let go when the job ends."""

    def __init__(
        self,
        job: Job,
        records: list[Record],
        ending: Ending,
        work: Callable[[Job, Record], Outcome],
        deliver: Callable[[Job, Results, list[str]], None],
    ) -> None:
        self.job = job
        self.records = records
        self.queued_tokens: int | None = None
        self._ending = ending
        self._work = work
        self._deliver = deliver
        self._results: Results = {}
        self._started = time.monotonic()

    def advance(self, seconds: float, held_at: int | None) -> None:
        """Catch up with the clock for a job that takes `seconds`, or with a hold."""
        job, ending = self.job, self._ending
        share = min((time.monotonic() - self._started) / seconds, 1.0) if seconds > 0 else 1.0
        reach = len(self.records) if ending.answered is None else min(ending.answered, len(self.records))
        if job.rejection and (share >= _QUEUED_FROM or held_at is not None):
            self.end("failed", job.rejection.message)
        elif held_at is not None:
            self._work_until(min(held_at, reach))
        elif share >= _WORKING_FROM:
            self._work_until(int(reach * ((share - _WORKING_FROM) / (1 - _WORKING_FROM))))
            if share == 1:
                self.end(ending.state, ending.message)
        elif share >= _VALIDATING_FROM and job.phase != "working":
            job.phase = "queued" if share >= _QUEUED_FROM else "validating"

    def end(self, state: State, message: str = "") -> None:
        if self.job.state != "running":
            return
        for lines in self._results.values():
            random.Random(len(lines)).shuffle(lines)
        self.job.state, self.job.message, self.job.ended = state, message, datetime.now(UTC)
        self._deliver(self.job, self._results, [record.id for record in self.records[self.job.processed :]])

    def _work_until(self, count: int) -> None:
        job = self.job
        job.phase = "working"
        for record in self.records[job.processed : count]:
            if job.state != "running":  # `respond` may cancel the job it is answering
                return
            outcome = self._work(job, record)
            answer, reply = outcome.answer, outcome.answer.reply
            if reply.error or reply.line == "missing":
                job.errored += 1
            else:
                job.succeeded += 1
                job.input_tokens += answer.input_tokens
                job.output_tokens += answer.output_tokens
            line = outcome.line[: len(outcome.line) // 2] if reply.line == "damaged" else outcome.line
            copies = {"missing": 0, "repeated": 2}.get(reply.line, 1)
            self._results.setdefault(record.file, []).extend([(line, bool(reply.error))] * copies)
