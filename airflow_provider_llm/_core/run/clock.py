"""Time as the run loop sees it, and how long it waits after a failure."""

from __future__ import annotations

import math
import queue
import random
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

import tenacity

from airflow_provider_llm._core.contract.errors import Interrupted, TransientError
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id

P = ParamSpec("P")
T = TypeVar("T")

_STAMP_SECONDS = 1.0  # some stores round a file's time down to the second
_CLOSE_ENOUGH_SECONDS = 1.5
_PROBES = 4
# Beyond this, it may as well be the store that is wrong, and deadlines keep to the machine's calendar.
_LARGEST_CORRECTION_SECONDS = 1_800.0


class Clock:
    """Time, threads, and the request to stop that cuts a sleep short.

    Machines disagree about the time, so each sets its clock by the store that they share.
    """

    def __init__(self, machine_time: Callable[[], float] = lambda: time.time()) -> None:
        self.stopping = threading.Event()
        self._machine_time, self._made_at = machine_time, machine_time()
        self._store_ahead: float | None = None

    def now(self) -> float:
        return self._machine_time() + self._correction

    def monotonic(self) -> float:
        """For durations, which a correction of the time must not stretch."""
        return time.monotonic()

    @property
    def started_at(self) -> float:
        """Each try has a clock of its own."""
        return self._made_at + self._correction

    @property
    def _correction(self) -> float:
        return ahead if abs(ahead := self._store_ahead or 0.0) <= _LARGEST_CORRECTION_SECONDS else 0.0

    def set_by(self, folder: Location, *, again: bool = False) -> None:
        """Learn the store's time from the stamp on a new file. A machine that agrees with it keeps its own."""
        if self._store_ahead is not None and not again:
            return
        least, most = -math.inf, math.inf
        for _ in range(_PROBES):  # a slow call says little about when the stamp was made
            probe, before = folder / f"clock-{new_id()}.json", self._machine_time()
            probe.write(b"{}")
            with suppress(FileNotFoundError):  # the folder was being emptied
                stamp = _stamp_of(probe)
                least, most = max(least, stamp - self._machine_time()), min(most, stamp + _STAMP_SECONDS - before)
            probe.delete()
            if most - least <= _CLOSE_ENOUGH_SECONDS:
                break
        self._store_ahead = 0.0 if least <= 0 <= most else (least + most) / 2

    def age_of(self, file: Location) -> float:
        """Seconds since the file was written, by the store's time alone. A slow answer adds none."""
        return self._machine_time() + (self._store_ahead or 0.0) - _stamp_of(file)

    def pause(self, seconds: float) -> None:
        self.stopping.wait(seconds)

    def spawn(self, work: Callable[[], None]) -> None:
        # A daemon, so that a call that hangs cannot keep a stopped worker alive.
        threading.Thread(target=work, daemon=True).start()

    def mailbox(self) -> queue.SimpleQueue[Any]:
        return queue.SimpleQueue()

    def check(self) -> None:
        if self.stopping.is_set():
            raise Interrupted("The task was told to stop. Its answers so far are kept.")


def _stamp_of(file: Location) -> float:
    file.fs.invalidate_cache(file.path)
    return file.fs.modified(file.path).timestamp()


def backoff(first: float, failures: int, *, longest: float) -> float:
    """Doubles with each failure. The jitter keeps the tasks of a backfill from returning together."""
    return min(first * 2 ** min(failures, 30), longest) * random.uniform(0.5, 1.0)


def patiently(call: Callable[P, T], sleep: Callable[[float], None] = time.sleep) -> Callable[P, T]:
    """For calls that cost nothing and are safe to repeat."""
    return tenacity.retry(
        retry=tenacity.retry_if_exception_type(TransientError),
        wait=tenacity.wait_random_exponential(0.5),
        stop=tenacity.stop_after_attempt(4),
        sleep=sleep,
        reraise=True,
    )(call)
