"""A call is no try of another call, and a run waits only for the requests that it shares."""

import logging
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, TaskDeferred
from fsspec.implementations.memory import MemoryFileSystem
from pydantic import BaseModel, field_validator

from airflow_provider_llm import LLMError, run_table
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.storage.locations import Location
from tests.harness import TaskInstance, execute, fire, read_output, run_task, tickets


def call(bench, rows, **changes):
    arguments = bench.arguments(rows, **changes)
    del arguments["task_id"]
    return run_table(**arguments)


def day(bench, name, rows, **changes):
    return bench.task(rows, destination=str(bench.folder / name), **changes), TaskInstance("triage", run_id=name)


def echoes(rows):
    return [f"echo: {row['text']}" for row in rows]


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize(
    "changes",
    [
        lambda number, folder: {},
        lambda number, folder: {"max_requests": 50 + number},
        lambda number, folder: {"destination": str(folder), "max_cost_usd": 5 + number % 2},
    ],
    ids=["identical", "other limits", "one folder"],
)
def test_calls_that_do_the_same_work_all_return_the_table(memory, mode, changes):
    memory.service.job_seconds, rows = 0.2, tickets(50)

    def one(number):
        time.sleep(0.05 * number)
        source = iter(rows) if number % 2 else rows
        return call(memory, source, mode=mode, **changes(number, memory.destination)).to_arrow()["answer"].to_pylist()

    with ThreadPoolExecutor(6) as pool:
        assert list(pool.map(one, range(6))) == [echoes(rows)] * 6
    memory.assert_billed_once(rows)


def test_a_run_takes_a_shared_answer_as_soon_as_its_job_has_ended(memory):
    small = {"options": {"limits": {"max_records": 10}}, "max_active_jobs": 1, "deferrable": True}
    backfill = day(memory, "backfill", tickets(80), **small)
    memory.service.job_seconds = 0.1
    execute(*backfill, fire(execute(*backfill).trigger))
    memory.service.hold()
    receipt = execute(*day(memory, "small", [*tickets(1, 3), *tickets(1, 900)], mode="live", deferrable=True))
    assert read_output(receipt["destination"])["answer"].to_pylist() == ["echo: ticket 3", "echo: ticket 900"]
    assert (receipt["sent"], receipt["reused"]) == (1, 1)
    memory.service.release()
    backfill[1].retry()
    run_task(*backfill)
    memory.assert_billed_once([*tickets(80), *tickets(1, 900)])


def test_the_same_while_the_other_run_is_making_calls(memory, monkeypatch):
    monkeypatch.setattr("airflow_provider_llm._core.run.live_worker.SAVE_SECONDS", 0.05)
    reached, done = threading.Event(), threading.Event()

    def respond(asked):
        if asked.prompt == "ticket 5":
            reached.set()
            assert done.wait(60)
        return f"echo: {asked.prompt}"

    memory.service.respond = respond
    monkeypatch.setattr(memory.service, "_lock", threading.Semaphore(100))
    with ThreadPoolExecutor(1) as pool:
        backfill = pool.submit(call, memory, tickets(8), mode="live", concurrency=1)
        assert reached.wait(60)
        try:
            assert call(memory, tickets(2), mode="live", deadline=30).receipt["reused"] == 2
        finally:
            done.set()
    assert backfill.result().receipt["sent"] == 8


def test_a_saved_answer_that_we_reject_is_waited_for_and_not_looked_up_for_ever(memory):
    def typed(accepts):
        class Answer(BaseModel):
            value: int

            @field_validator("value")
            @classmethod
            def check(cls, value):
                assert value in accepts
                return value

        return {"output_type": Answer, "deferrable": True, "options": {"limits": {"max_records": 1}}}

    memory.service.respond, memory.service.job_seconds = lambda asked: '{"value": 1}', 0.1
    first = day(memory, "first", tickets(3), max_active_jobs=1, **typed([1]))
    execute(*first, fire(execute(*first).trigger))
    memory.service.hold()
    assert isinstance(execute(*day(memory, "second", tickets(1), **typed([2]))), TaskDeferred)
    assert len(list(memory.work_dir.glob("runs/*/*/second*/ledger/*"))) < 8


def test_a_call_says_at_once_which_job_it_waits_for(memory, caplog):
    memory.service.hold()
    execute(*day(memory, "notebook", tickets(30), deferrable=True, reuse_scope="command-line"))
    [job] = memory.service.jobs
    with pytest.raises(LLMError, match="deadline"):
        call(memory, tickets(2, 29), mode="live", deadline=0.5)
    [said] = [record for record in caplog.records if job.id in record.getMessage() and "Waiting" in record.getMessage()]
    assert said.levelno == logging.WARNING
    assert "buying 1 request that this one needs too. With reuse=False" in said.getMessage()
    assert call(memory, tickets(2, 29), mode="live", reuse=False).receipt["counts"]["ok"] == 2


def test_a_try_that_fails_says_that_it_has_left(memory):
    def is_attended():
        [folder] = memory.work_dir.glob("runs/*/*/*")
        return Ledger(Location.local(folder), time.time).state.current.attended

    with pytest.raises(AirflowFailException, match="max_requests"):
        memory.run(tickets(3), max_requests=1)
    assert not is_attended()
    memory.service.hold()
    execute(memory.task(tickets(3), deferrable=True), memory.ti)
    assert is_attended()


class SlowStore(MemoryFileSystem):
    """Object storage that takes a moment for each call, so that runs really meet."""

    cachable = False
    calls = 0
    _inside, _lock = threading.local(), threading.RLock()

    def __getattribute__(self, name):
        method = super().__getattribute__(name)
        if name not in ("cat_file", "pipe_file", "put_file", "find", "rm", "rm_file", "open", "info", "ls"):
            return method

        def counted(*args, **kwargs):
            if getattr(self._inside, "call", False):
                return method(*args, **kwargs)
            time.sleep(0.003)
            with self._lock:
                SlowStore.calls += 1
                self._inside.call = True
                try:
                    return method(*args, **kwargs)
                finally:
                    self._inside.call = False

        return counted


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.parametrize(("runs", "step"), [(16, 10), (32, 10), (32, 5)])
def test_many_runs_at_once_make_at_most_twice_the_storage_calls_of_one(memory, runs, step):
    store = SlowStore()

    def calls_each(count):
        SlowStore.calls, together = 0, threading.Barrier(count)

        def one(number):
            together.wait()
            rows = tickets(10, 1000 * count + step * number)
            return run_task(*day(memory, f"day{count}-{number}", rows, poll_interval=1))["sent"]

        work_dir = Location(store, f"/{memory.conn_id}", "memory://")
        with patch.object(AirflowAccess, "work_dir", lambda *_: work_dir), ThreadPoolExecutor(count) as pool:
            assert sum(pool.map(one, range(count))) == 10 + step * (count - 1)
        return SlowStore.calls / count

    calls_each(2)
    alone, together = calls_each(1), calls_each(runs)
    assert together <= 2 * alone, (alone, together)
