"""Keeps an on-demand endpoint busy without overrunning it."""

from __future__ import annotations

import logging
import math
import queue
import sys
from collections import Counter, deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import islice, takewhile

from airflow_provider_llm._core.cache.files import BAD_REPLY, NO_REPLY
from airflow_provider_llm._core.contract.backend import GRACE_SECONDS, Backend
from airflow_provider_llm._core.contract.errors import (
    Busy,
    LLMError,
    Outage,
    RowError,
    ServerError,
    TransientError,
    Unreachable,
)
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result, about_the_row, failure
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.parsing.reasons import blank, kind_of_reason, without_requests
from airflow_provider_llm._core.run.clock import Clock, backoff
from airflow_provider_llm._core.run.partition import BYTES_PER_TOKEN

log = logging.getLogger(__name__)

_TICK_SECONDS = 0.2
_IDLE_SECONDS = 0.005
_CHARS_PER_CALL = 100_000  # a call then takes no further row, so that it fits even a small quota of tokens a minute
_MAX_UNREACHABLE = 5
_MAX_DECLINES_OF_ONE_CALL = 8
_MAX_SERVER_ERRORS = 50
_BUSY_SECONDS, _BUSY_WHEN_DUE_SECONDS = 900.0, 30.0

Answered = list[tuple[Request, Result]]
_Reply = list[Result] | BaseException | None  # None if the call was not sent


class AllRejected(LLMError):
    """The first calls all failed alike, for a reason that is not known to be their rows' own."""


@dataclass(eq=False)
class _Call:
    requests: list[Request]
    declines: int = 0
    pause: int = 0  # how many pauses there had been when it was sent


class LiveEngine:
    """Sends each request once. Only a call that surely had no effect is repeated.

    A call that outlasts the back end's `call_seconds` is abandoned: it fails as one that may have been billed, another
    thread takes its place, and its reply is dropped if it ever comes.

    `known_good` says that the endpoint has answered before, so that errors are blamed on their rows.
    """

    def __init__(
        self,
        backend: Callable[[], Backend],
        renew: Callable[[], None],
        policy: Policy,
        clock: Clock,
        known_good: bool,
    ) -> None:
        self._open_backend, self._renew, self._clock = backend, renew, clock
        self._backend = self._connect()
        self._known_good = known_good
        self._max_server_errors = _MAX_SERVER_ERRORS * (20 if known_good else 1)
        self._policy = policy
        self._next_start = 0.0
        self._exhausted = False
        self._concurrency = policy.concurrency or self._backend.concurrency
        self._first_pause = min(policy.poll_interval, 1.0) / 2
        self._window = float(self._concurrency)
        self._calls: queue.SimpleQueue[_Call | None] = clock.mailbox()
        self._replies: queue.SimpleQueue[tuple[_Call, _Reply]] = clock.mailbox()
        self._again: deque[_Call] = deque()
        self._sent_at: dict[_Call, float] = {}  # the calls in flight, oldest first
        self._threads = self._abandoned = 0
        self._pauses = self._pauses_in_a_row = self._server_errors = 0
        self._paused_until = 0.0
        self._last_answer = clock.now()
        self._rejections: Counter[str] | None = Counter()  # None once a call has been answered
        self.error: BaseException | None = None
        self.started = 0  # requests, counted when they are first sent
        self.rows_in_flight = self._concurrency * self._backend.rows_per_call
        # The caller's say over new calls.
        self.allowed = self.affordable = sys.maxsize
        self.allowed_until = self.most_alike = math.inf
        self.due = math.inf  # from then on, a fallback is better than a long wait
        self.closing = False

    def run(self, requests: Iterator[Request]) -> Iterator[Answered]:
        """Yield what has been answered, several times a second. It never ends while a call is in flight."""
        while self.in_flight or not (self.error or self.closing or (self._exhausted and not self._again)):
            while self._may_start and self._clock.now() >= self._not_before:
                if not (call := self._next_call(requests)):
                    break
                if self._may_start:
                    self._start(call)
                else:  # reading the request took so long that the time allowed has run out
                    self._again.appendleft(call)
            yield self._receive()

    @property
    def in_flight(self) -> int:
        return len(self._sent_at)

    @property
    def held_back(self) -> bool:
        """Whether nothing happens until the caller allows more."""
        spent = self.started >= self.allowed and not self._again and not self._exhausted
        return not self.in_flight and (spent or self._clock.now() >= self.allowed_until)

    @property
    def _room(self) -> int:
        return min(self.allowed, self.affordable) - self.started

    @property
    def _may_start(self) -> bool:
        has_room = self.in_flight < int(self._window) and self._clock.now() < self.allowed_until
        return has_room and not self.error and not self.closing

    def _next_call(self, requests: Iterator[Request]) -> _Call | None:
        # New requests go first while the server declines, so that no row uses up its tries on it.
        if (self._pauses_in_a_row or not self._again) and self._room > 0:
            if fresh := _filled(islice(requests, min(self._backend.rows_per_call, self._room))):
                self.started += len(fresh)
                return _Call(fresh)
            self._exhausted = True
        return self._again.popleft() if self._again else None

    def drain(self, seconds: float) -> Answered:
        """Wait for the calls in flight, which are billed whether or not we listen, and end the threads."""
        answered, until = [], self._clock.now() + seconds
        self._exhausted = True
        while self.in_flight and self._clock.now() < until:
            answered += self._receive()
        for _ in range(self._threads):
            self._calls.put(None)
        self._threads = 0
        return answered

    def _connect(self) -> Backend:
        backend = self._open_backend()
        backend.connect()
        return backend

    @property
    def _not_before(self) -> float:
        return max(self._paused_until, self._next_start)

    def _spacing(self, call: _Call) -> float:
        """Seconds that the call takes from the rate limits. Even spacing leaves no burst for a server to refuse."""
        requests, tokens = self._policy.requests_per_minute, self._policy.tokens_per_minute
        seconds = max(60 / requests if requests else 0.0, 60 / self._backend.max_requests_per_minute)
        if tokens:
            generation = self._backend.generation
            answer = 0 if generation.task == "embedding" else generation.max_tokens  # services reserve it in full
            asked = sum(_about_tokens(request, self._backend.max_image_tokens) + answer for request in call.requests)
            seconds = max(seconds, 60 * asked / tokens)
        return seconds

    def _start(self, call: _Call) -> None:
        # A start that is a moment late does not push back those after it.
        self._next_start = max(self._next_start, self._clock.now() - 0.02) + self._spacing(call)
        call.pause = self._pauses
        self._sent_at[call] = self._clock.monotonic()
        if self._threads < self.in_flight + self._abandoned:
            self._threads += 1
            self._clock.spawn(self._work)
        self._calls.put(call)

    def _work(self) -> None:
        while (call := self._calls.get()) is not None:
            try:
                # Asked again at the last moment, since the process may have been paused since the call was queued.
                allowed = self._clock.now() < self.allowed_until and call in self._sent_at
                self._replies.put((call, self._backend.send(call.requests) if allowed else None))
            except BaseException as error:
                self._replies.put((call, error))

    def _receive(self) -> Answered:
        answered: Answered = []
        until_due = min(_TICK_SECONDS, self._not_before - self._clock.now())
        if not self.in_flight:
            self._clock.pause(max(_IDLE_SECONDS if self.held_back else 0.0, until_due))
            return answered
        has_room = self._may_start and not self._exhausted and self._room > 0
        try:
            reply = self._replies.get(timeout=max(0.0, until_due) if until_due > 0 or has_room else _TICK_SECONDS)
            while True:
                if reply[0] in self._sent_at:
                    answered += self._end(*reply)
                else:
                    self._abandoned -= 1
                reply = self._replies.get_nowait()
        except queue.Empty:
            return answered + self._abandon_overdue()

    def _abandon_overdue(self) -> Answered:
        cutoff = self._clock.monotonic() - self._backend.call_seconds - GRACE_SECONDS
        overdue = list(takewhile(lambda call: self._sent_at[call] < cutoff, self._sent_at))
        self._abandoned += len(overdue)
        return [pair for call in overdue for pair in self._end(call, self._backend.timed_out())]

    def _end(self, call: _Call, reply: _Reply) -> Answered:
        seconds = self._clock.monotonic() - self._sent_at.pop(call)
        if type(reply) is TransientError and seconds >= self._backend.call_seconds:
            reply = self._backend.timed_out()  # in the same words, whichever timeout came first
        return list(zip(call.requests, self._settle(call, reply), strict=False))

    def _settle(self, call: _Call, reply: _Reply) -> list[Result]:
        if reply is None:
            self._again.appendleft(call)
            return []
        if isinstance(reply, list):
            if len(reply) != len(call.requests):
                return [failure("The endpoint returned the wrong number of answers.", BAD_REPLY)] * len(call.requests)
            self._known_good, self._last_answer, self._rejections = True, self._clock.now(), None
            self._pauses_in_a_row = self._server_errors = 0
            self._window = min(self._concurrency, self._window + 4 / self._window)
            return reply
        if isinstance(reply, Busy | Unreachable):
            return self._decline(call, reply)
        if not isinstance(reply, RowError | TransientError):
            blank(reply, call.requests)
            self.error = self.error or reply
            return []
        if isinstance(reply, TransientError):
            self._server_errors += 1
            if self._server_errors >= self._max_server_errors:
                self.error = self.error or self._outage(
                    f"The endpoint failed {self._server_errors} calls in a row: {_unquoted(reply, call)}"
                )
        if isinstance(reply, RowError | ServerError) and len(call.requests) > 1:
            middle = len(call.requests) // 2
            self._again.extendleft([_Call(call.requests[middle:]), _Call(call.requests[:middle])])
            return []
        if isinstance(reply, RowError):
            self._pauses_in_a_row, self._last_answer = 0, self._clock.now()
            self._note_rejection(call, reply)
            return [failure(reply, reply.code, 400)]
        return [failure(reply, "server_error" if isinstance(reply, ServerError) else NO_REPLY)] * len(call.requests)

    def _note_rejection(self, call: _Call, error: RowError) -> None:
        if self._rejections is not None and not about_the_row(error.code, str(error)):
            wording = _unquoted(error, call)
            self._rejections[kind := kind_of_reason(wording)] += 1
            if self._rejections[kind] >= self.most_alike:
                self.error = self.error or AllRejected(
                    f"The first {self._rejections[kind]:,} calls all failed alike, so no more were sent: {wording}"
                )

    def _decline(self, call: _Call, error: Busy | Unreachable) -> list[Result]:
        now = self._clock.now()
        if call.pause == self._pauses:  # calls that were in flight together count as one refusal
            wait = backoff(self._first_pause, self._pauses_in_a_row, longest=120 * self._first_pause)
            self._pauses += 1
            self._pauses_in_a_row += 1
            self._paused_until = max(self._paused_until, now + wait)
            self._window = max(1.0, self._window * 0.7)
            if self._pauses_in_a_row > 2 or self._pauses == 1:
                log.info(f"The endpoint is not taking requests; slowing down. {_unquoted(error, call)}")
            if isinstance(error, Unreachable):
                self._renew()
                try:
                    self._backend = self._connect()
                except LLMError as problem:  # raised here, it would drop answers that are not yet handed over
                    self.error = self.error or problem
        if isinstance(error, Unreachable):
            if self._pauses_in_a_row >= _MAX_UNREACHABLE:
                self.error = self.error or self._outage(f"The endpoint cannot be reached: {_unquoted(error, call)}")
        else:
            call.declines += 1
            self._paused_until = max(self._paused_until, now + (error.retry_after or 0))
            if (silent := now - self._last_answer) > (_BUSY_WHEN_DUE_SECONDS if now >= self.due else _BUSY_SECONDS):
                lasting = "15 minutes" if silent > _BUSY_SECONDS else f"{silent:.0f} seconds"
                message = f"The endpoint has taken no request for {lasting}: {_unquoted(error, call)}"
                self.error = self.error or self._outage(message, busy=True)
            elif self._known_good and call.declines >= _MAX_DECLINES_OF_ONE_CALL and not self._backend.generation.flex:
                return [failure(error, "throttled", 429)] * len(call.requests)
        self._again.append(call)
        return []

    def _outage(self, message: str, *, busy: bool = False) -> Outage:
        return Outage(message, self._clock.now() - self._last_answer, had_answered=self._rejections is None, busy=busy)


def _filled(requests: Iterator[Request]) -> list[Request]:
    taken, chars = [], 0
    for request in requests:
        taken.append(request)
        chars += len(request.content) if isinstance(request.content, str) else 0
        if chars >= _CHARS_PER_CALL:
            break
    return taken


def _about_tokens(request: Request, image_tokens: int) -> int:
    files = request.files
    text = len(request.system or "") + len(str(request.content)) - sum(len(file["data"]) for file in files)
    return text // BYTES_PER_TOKEN + len(files) * image_tokens


def _unquoted(error: Exception, call: _Call) -> str:
    return without_requests(str(error), call.requests)[:300]
