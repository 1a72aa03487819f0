"""A real worker process is stopped part-way through on-demand work, and the task is tried again."""

import logging
import re
import signal
import subprocess
import sys
import threading
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm._core.run import live_worker
from airflow_provider_llm._core.run import live_worker as lease
from airflow_provider_llm.testing import OpenAIStandIn
from tests.harness import Bench, tickets

CONCURRENCY = 16
WORKER = """
import signal
from tests.harness import LLMTableOperator, run_task
{prelude}
task = LLMTableOperator(**{arguments!r})
signal.signal(signal.SIGTERM, lambda *_: task.on_kill())  # as Airflow's task runner does
run_task(lambda: task)
"""
DIE_WHILE_SAVING = """
import os, pathlib
from airflow_provider_llm._core.run import live_worker
live_worker.SAVE_SECONDS, write = 0.1, pathlib.Path.write_bytes
def tear(draft, data):
    write(draft, data)
    if ".checkpoint." in draft.name and os.path.exists({signal_file!r}):
        os.truncate(draft, len(data) // 2)
        signal.raise_signal(signal.SIGKILL)
pathlib.Path.write_bytes = tear
"""


@pytest.fixture
def bench(tmp_path, monkeypatch):
    monkeypatch.setattr(live_worker, "LEASE_SECONDS", 0.5)  # the retry need not wait: the worker is surely dead
    with OpenAIStandIn(live_seconds=0.01) as service:
        service.model = "openai-compatible:my-model"
        yield Bench(service, tmp_path, monkeypatch)


def stop_then_retry(bench, rows, stop_at, stop, prelude="", **pace):
    """Returns the worker's exit code, and for each prompt, how long before `stop` the server first saw it."""
    source, seen_at, stopped_at, lock = bench.folder / "in.parquet", {}, [], threading.Lock()
    pq.write_table(pa.Table.from_pylist(rows), source)

    def respond(call):
        with lock:
            seen_at.setdefault(call.prompt, time.monotonic())
            if len(seen_at) == stop_at and not stopped_at:
                stopped_at.append(time.monotonic())
                stop(worker)
        return f"echo: {call.prompt}"

    bench.service.respond = respond
    arguments = bench.arguments(str(source), destination=str(bench.destination), concurrency=CONCURRENCY, **pace)
    code = WORKER.format(prelude=prelude, arguments=arguments)
    with subprocess.Popen([sys.executable, "-c", code], cwd=Path(__file__).parents[3]) as worker:
        try:
            worker.wait(300)
        finally:
            worker.kill()
    assert stop_at <= len(seen_at) < len(rows)
    bench.left_behind = {file.name: file.read_bytes() for file in bench.work_dir.rglob("*.draft")}
    bench.ti.retry()
    bench.run(str(source), concurrency=CONCURRENCY)
    bench.assert_each_row_has_its_answer(rows)
    return worker.returncode, {prompt: stopped_at[0] - moment for prompt, moment in seen_at.items()}


def sent_again(bench):
    return {prompt for prompt, times in bench.service.bill.answers.items() if times > 1}


@pytest.mark.slow
@pytest.mark.sweep
def test_after_sigkill_only_the_last_seconds_are_sent_again(bench):
    code, age = stop_then_retry(bench, tickets(3_000), 2_000, subprocess.Popen.kill, requests_per_minute=15_000)
    earlier = {prompt for prompt, seconds in age.items() if seconds > live_worker.SAVE_SECONDS + 2}
    print(f"Sent again: {len(sent_again(bench))}, the oldest from {max(map(age.get, sent_again(bench))):.1f} s before.")
    assert code == -signal.SIGKILL
    assert len(earlier) > 500  # the rate limit sees to it, or the next check would say little
    assert not sent_again(bench) & earlier


def test_after_sigterm_nothing_is_sent_again(bench):
    code, _ = stop_then_retry(bench, tickets(400), 200, subprocess.Popen.terminate)
    assert code == 1
    bench.assert_billed_once(tickets(400))


@pytest.mark.slow
@pytest.mark.sweep
def test_a_worker_dies_part_way_through_a_save(bench):
    signal_file, saved = bench.folder / "die", set()

    def die_at_the_next_save(worker):
        signal_file.touch()
        for checkpoint in bench.work_dir.rglob("*.checkpoint.parquet"):
            saved.update(text.removeprefix("echo: ") for text in pq.read_table(checkpoint)["text"].to_pylist())

    prelude = DIE_WHILE_SAVING.format(signal_file=str(signal_file))
    code, _ = stop_then_retry(bench, tickets(2_000), 700, die_at_the_next_save, prelude)
    [torn] = [data for name, data in bench.left_behind.items() if ".checkpoint.parquet." in name]
    with pytest.raises(pa.ArrowInvalid):
        pq.read_metadata(pa.BufferReader(torn))
    assert code == -signal.SIGKILL
    assert bench.column("id") == list(range(2_000))
    assert len(saved) > 350
    assert sent_again(bench)
    assert not sent_again(bench) & saved


def test_progress_rate_and_time_left_are_logged(bench, monkeypatch, caplog):
    monkeypatch.setattr(live_worker, "SAVE_SECONDS", 0)
    monkeypatch.setattr(lease, "_LOG_SECONDS", 0)
    with caplog.at_level(logging.INFO, lease.__name__):
        bench.run(tickets(10), concurrency=1)
    done = re.findall(r"(\d+) of 10 requests done, [\d.]+ a second, \d+:\d\d:\d\d left", caplog.text)
    assert set(map(int, done)) == set(range(1, 11))
    assert "ticket 1" not in caplog.text
