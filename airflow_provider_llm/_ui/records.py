"""Reads what work_dir says of the runs that tasks name, within a time limit."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Hashable, Iterable, Sequence
from concurrent.futures import Future, wait
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Generic, NamedTuple, TypeVar

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.output.samples import read_samples
from airflow_provider_llm._core.status.joint import read_job
from airflow_provider_llm._core.status.overview import Overview
from airflow_provider_llm._ui.database import Task

log = logging.getLogger(__name__)
T = TypeVar("T")

LIMIT_SECONDS = 5.0
_THREADS_PER_PLACE, _MOST_PLACES = 8, 16

Group = list[Task]  # tasks that share a run


@dataclass(frozen=True)
class Read(Generic[T]):
    place: str  # the work_dir: reads that are stuck there hold up no other
    key: Hashable  # reads of one place and key give the same thing, so one that is under way is joined
    call: Callable[[], T]


@dataclass(frozen=True)
class Unread:
    note: str  # a sentence for the page
    slow: bool = False  # so the next refresh may do better


@dataclass
class _StoreQueue:
    queued: dict[Hashable, Callable[[], Any]] = field(default_factory=dict)
    futures: dict[Hashable, Future[Any]] = field(default_factory=dict)  # queued or under way
    threads: int = 0


_SLOW = Unread("The records did not arrive in time: work_dir is slow, or out of the API server's reach.", slow=True)
_PLACES: dict[str, _StoreQueue] = {}
_LOCK = threading.Lock()


def read_all(reads: Sequence[Read[T]], seconds: float | None = None) -> list[T | Unread]:
    """In the order given. Never raises, and never takes longer than the limit."""
    with _LOCK:
        futures = [_begin(read) for read in reads]
    wait(futures, LIMIT_SECONDS if seconds is None else seconds)
    with _LOCK:
        for read in reads:
            if (place := _PLACES.get(read.place)) and place.queued.pop(read.key, None):
                place.futures.pop(read.key).set_result(_SLOW)
    return [future.result() if future.done() else _SLOW for future in futures]


def _begin(read: Read[Any]) -> Future[Any]:
    future: Future[Any] = Future()
    if read.place not in _PLACES and len(_PLACES) >= _MOST_PLACES:
        future.set_result(_SLOW)
        return future
    place = _PLACES.setdefault(read.place, _StoreQueue())
    if read.key not in place.futures:
        place.futures[read.key], place.queued[read.key] = future, read.call
        if place.threads < _THREADS_PER_PLACE:
            place.threads += 1
            # A pool's threads are joined at exit, so one stuck read would keep the server from stopping.
            threading.Thread(target=_work, args=(read.place, place), name="llm-tab-read", daemon=True).start()
    return place.futures[read.key]


def _work(name: str, place: _StoreQueue) -> None:
    while True:
        with _LOCK:
            if not place.queued:
                place.threads -= 1
                if not place.threads:
                    del _PLACES[name]
                return
            key = next(iter(place.queued))
            call = place.queued.pop(key)
        result = _attempt(call)
        with _LOCK:
            place.futures.pop(key).set_result(result)


def _attempt(call: Callable[[], T]) -> T | Unread:
    try:
        return call()
    except LLMError as error:
        return Unread(f"The records cannot be read. {error}")
    except Exception as error:  # each storage library has its own
        log.exception("The records of an LLM task cannot be read")
        return Unread(f"The records cannot be read ({type(error).__name__}). See the API server's log.")


class Records(NamedTuple):
    run: Overview
    kept: dict[str, Any] | None  # the samples, where they were asked for and the output is written


Reading = Records | Unread | None  # None where there are no records
Readings = dict[object, Reading]  # by `key_of`


def key_of(task: Task) -> object:
    named = (task.handle.work_dir, task.handle.task.model_dump_json()) if task.handle else task.label
    return task.run_id, named


def group_by_run(tasks: Iterable[Task]) -> list[Group]:
    """A create task, its sensor and its results task all name one run."""
    groups: dict[object, Group] = {}
    for task in tasks:
        groups.setdefault(key_of(task), []).append(task)
    return list(groups.values())


def read_records(with_samples: Sequence[Group], without: Sequence[Group] = ()) -> Readings:
    """All within one time limit."""
    reads: dict[object, Read[Records | None]] = {}
    for groups, samples in ((with_samples, True), (without, False)):
        for first, *_ in groups:
            if handle := first.own_handle:
                read = Read(handle.work_dir, (key_of(first), samples), partial(_read, handle, samples))
                reads.setdefault(key_of(first), read)
    found = read_all(list(reads.values()))
    return dict(zip(reads, found, strict=True))


def _read(handle: Handle, samples: bool) -> Records | None:
    work_dir = AirflowAccess(handle.conn_id).location(handle.work_dir)
    work_dir.fs.invalidate_cache()  # s3fs would take a listing from an earlier refresh as proof that nothing is new
    folder = handle.task.folder(work_dir)
    if (run := read_job(work_dir, handle.task)) is None:
        return None
    return Records(run, read_samples(folder, run.written.pass_id) if samples and run.written else None)
