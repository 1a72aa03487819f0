"""Processes and their threads, as greenlets that take turns in simulated time."""

import heapq
import queue
from collections import deque
from dataclasses import dataclass, field
from itertools import count

from greenlet import GreenletExit, getcurrent, greenlet

from airflow_provider_llm._core.run.clock import Clock

EPOCH = 1_800_000_000.0


@dataclass(eq=False)
class Process:
    name: str
    drift: float = 0.0
    task: object = None
    cap: float | None = None
    budget_usd: float | None = None
    ended_at: float | None = None
    killed: bool = False
    is_call: bool = False  # of `run_table`, which nobody gives up on
    told_to_stop_at: float | None = None
    frozen_until: float = 0.0
    cut_off_until: list = field(default_factory=lambda: [0.0, 0.0])  # from the service, and from writing to storage
    stalls: list = field(default_factory=list)  # (from, until) of each freeze, stalled storage call and refused write
    failed_writes: list = field(default_factory=list)
    on_end: object = None


class Scheduler:
    def __init__(self):
        self.now = 0.0
        self.history = []
        self._due, self._order, self._threads = [], count(), []
        self._main, self._closed = getcurrent(), False

    @property
    def process(self):
        """None for the simulation's own code, whose calls take no time and meet no fault."""
        return getattr(getcurrent(), "process", None)

    def note(self, text, process=None):
        process = process or self.process
        self.history.append(f"{self.now:9.3f} {process.name if process else '-':12} {text}")

    def after(self, seconds, action):
        heapq.heappush(self._due, (self.now + max(0.0, seconds), next(self._order), action))

    def spawn(self, process, work):
        thread = greenlet(work, self._main)
        thread.process, thread.waits = process, 0
        self._threads.append(thread)
        self.waker(thread)()

    def map(self, work, items):
        """As a thread pool's, but in one thread and in reverse, which is an order that a pool may take."""
        return reversed([work(item) for item in reversed(items)])

    def waker(self, thread=None):
        """A function that ends the thread's next wait, and does nothing once that wait is over."""
        thread = getcurrent() if thread is None else thread
        wait = thread.waits

        def resume():
            if thread.waits != wait or thread.process.ended_at is not None:
                return
            if thread.process.frozen_until > self.now:
                self.after(thread.process.frozen_until - self.now + 1e-6, resume)
            else:
                thread.waits += 1
                thread.switch()

        return lambda seconds=0.0: self.after(seconds, resume)

    def wait(self, seconds=None):
        if self._closed:
            raise GreenletExit
        if seconds is not None:
            self.waker()(max(seconds, 0.001))  # a loop that never waits still uses up time
        self._main.switch()

    def end(self, process, *, killed):
        """No thread of the process runs again, not even its `finally` blocks."""
        if process.ended_at is None:
            process.ended_at, process.killed = self.now, killed
            if killed:
                self.note("is killed", process)
            if process.on_end:
                self.after(0, process.on_end)
        if self.process is process:
            self.wait()

    def run(self, until, done=lambda: False):
        while self._due and self._due[0][0] <= until and not done():
            self.now, _, action = heapq.heappop(self._due)
            action()
        if not done():
            self.now = until

    def close(self):
        """Unwinds the threads, after the checks, so that their files are closed."""
        self._closed, self.history = True, []
        for thread in self._threads:
            while thread:
                thread.throw()


class Mailbox:
    def __init__(self, scheduler):
        self._scheduler, self._items, self._waiting = scheduler, deque(), []

    def put(self, item):
        self._items.append(item)
        for wake in self._waiting:
            wake()
        self._waiting.clear()

    def get(self, timeout=None):
        until = None if timeout is None else self._scheduler.now + timeout
        while not self._items and (until is None or self._scheduler.now <= until):
            self._waiting.append(self._scheduler.waker())
            self._scheduler.wait(None if until is None else until - self._scheduler.now + 1e-6)
        return self.get_nowait()

    def get_nowait(self):
        if not self._items:
            raise queue.Empty
        return self._items.popleft()


class SimulatedClock(Clock):
    def __init__(self, scheduler, process):
        super().__init__(lambda: EPOCH + scheduler.now + process.drift)
        self._scheduler, self._process, self._sleepers = scheduler, process, {}

    def pause(self, seconds):
        self._sleepers[getcurrent()] = self._scheduler.waker()
        self._scheduler.wait(0.0 if self.stopping.is_set() else seconds)

    def spawn(self, work):
        self._scheduler.spawn(self._process, work)

    def monotonic(self):
        return self._scheduler.now

    def mailbox(self):
        return Mailbox(self._scheduler)

    def tell_to_stop(self):
        self._process.told_to_stop_at = self._scheduler.now
        self.stopping.set()
        for wake in self._sleepers.values():
            wake()
