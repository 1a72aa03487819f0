import itertools
import os
import signal
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm.testing import BedrockStandIn, Reply
from tests.contract.conftest import SmallJobs, one_vendor
from tests.crashes import Crasher
from tests.harness import Bench, TaskInstance, run_task, tickets


def crash_at_every_step(bench, monkeypatch, work_dir):
    """Two jobs, then a retry round that goes on demand. Returns the kinds of step that were crashed after."""
    flaky = lambda call: call.prompt.endswith("7") and call.attempt == 1  # noqa: E731
    bench.service.respond = lambda call: Reply(error=500) if flaky(call) else f"echo: {call.prompt}"
    crasher, sent = Crasher(monkeypatch, bench.service.model), []
    for steps in itertools.count(1):
        rows = tickets(20, start=100 * steps)
        sent += rows
        bench.next_day()
        arguments = {"work_dir": f"{work_dir}/{steps}", "options": {"limits": {"max_records": 10}}}
        finished = crasher.survives(lambda: bench.run(rows, **arguments), steps)  # noqa: B023
        kinds = set(crasher.steps)
        bench.ti.retry()
        bench.run(rows, **arguments)
        bench.assert_each_row_has_its_answer(rows)
        bench.assert_billed_once(sent)
        assert len(bench.service.jobs) == 2 * steps
        if finished:
            break
    return {kind.rpartition(".")[2] for kind in kinds}


@one_vendor
def test_a_crash_after_any_write_or_call_bills_each_request_once(bench, monkeypatch):
    kinds = crash_at_every_step(bench, monkeypatch, bench.work_dir)
    assert kinds >= {"write", "create", "upload", "delete", "stage", "get", "results", "clean_up"}


def test_the_same_on_the_service_in_memory(memory, monkeypatch):
    kinds = crash_at_every_step(SmallJobs(memory.service, memory.folder, monkeypatch), monkeypatch, memory.work_dir)
    assert kinds >= {"write", "create", "upload", "delete", "stage", "get", "results", "clean_up"}


@pytest.mark.slow
@pytest.mark.sweep
@pytest.mark.timeout(1800)
def test_the_same_with_the_records_on_s3(tmp_path, monkeypatch):
    with BedrockStandIn(min_records=10) as service:
        bench = SmallJobs(service, tmp_path, monkeypatch)
        assert "create" in crash_at_every_step(bench, monkeypatch, f"s3://{service.bucket}/work")
        assert service.stored_files() == []


@pytest.mark.parametrize("fault", ["lost_reply", "server", "throttle"])
def test_a_failed_create_ends_in_one_job(bench, fault):
    bench.service.page_size = 1
    bench.service.fail_next("create", fault, times=2)
    bench.run(tickets(120))
    bench.assert_billed_once(tickets(120))
    assert len(bench.service.jobs) == 3


@pytest.mark.parametrize("mode", ["batch", "live"])
@one_vendor
def test_tries_that_overlap_buy_each_request_once(bench, monkeypatch, mode):
    monkeypatch.setattr("airflow_provider_llm._core.run.live_worker.SAVE_SECONDS", 0.2)
    together = threading.Barrier(3)
    make = bench.task(tickets(100), mode=mode, options={"limits": {"settle_seconds": 30}})

    def one_try(number):
        together.wait()
        return run_task(make, TaskInstance("triage", try_number=number))

    with ThreadPoolExecutor(3) as pool:
        assert [receipt["counts"]["ok"] for receipt in pool.map(one_try, (1, 2, 3))] == [100] * 3
    bench.assert_each_row_has_its_answer(tickets(100))
    bench.assert_billed_once(tickets(100))
    assert len(bench.service.jobs) == (2 if mode == "batch" else 0)


def start_worker(bench, source, **changes):
    arguments = bench.arguments(str(source), destination=str(bench.destination), **changes)
    code = f"from tests.harness import LLMTableOperator, run_task\nrun_task(lambda: LLMTableOperator(**{arguments!r}))"
    return subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.DEVNULL)


@one_vendor
@pytest.mark.slow
@pytest.mark.sweep
def test_twenty_thousand_rows_then_ten_edits_then_the_next_day(stand_in, tmp_path, monkeypatch):
    with stand_in() as service:
        bench, rows, source = Bench(service, tmp_path, monkeypatch), tickets(20_000), tmp_path / "in.parquet"
        flaky = lambda call: int(call.prompt.split()[1]) % 50 == 0 and call.attempt == 1  # noqa: E731
        service.respond = lambda call: Reply(error=500) if flaky(call) else f"echo: {call.prompt}"

        def run():
            pq.write_table(pa.Table.from_pylist(rows), source)
            receipt = bench.run(str(source))
            bench.assert_each_row_has_its_answer(rows)
            return receipt["sent"], service.bill.total

        pq.write_table(pa.Table.from_pylist(rows), source)
        worker = start_worker(bench, source)
        spare = service.after("create", lambda: os.kill(worker.pid, signal.SIGKILL))
        assert worker.wait(300) == -signal.SIGKILL
        spare()
        bench.ti.retry()
        assert run() == (20_000, 20_000)

        for row in rows[1:10_000:1_000]:
            row["text"] += " (edited)"
        bench.ti.clear()
        assert run() == (10, 20_010)

        rows.reverse()
        bench.next_day()
        assert run() == (0, 20_010)
