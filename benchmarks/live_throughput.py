"""How busy LLMTableOperator keeps a server that answers in half a second, and in how much memory.

Run from the repository's root: python -m benchmarks.live_throughput [ROWS ...]
"""

from __future__ import annotations

import asyncio
import json
import multiprocessing
import os
import re
import socket
import sys
import tempfile
import time
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor
from contextlib import closing, suppress
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Any

from benchmarks import peak_bytes

ANSWER_SECONDS = 0.5
CONCURRENCY = 128
POSSIBLE_RATE = CONCURRENCY / ANSWER_SECONDS
TARGET_SHARE = 0.9
MAX_MEMORY_GROWTH = 1.15

_ANSWER = {
    "choices": [{"message": {"content": "A summary of the ticket. " * 8}, "finish_reason": "stop"}],
    "usage": {"prompt_tokens": 120, "completion_tokens": 50},
}
# Fresh processes, so that one size's peak memory says nothing about the next one's.
_PROCESSES = multiprocessing.get_context("spawn")


@dataclass(frozen=True)
class Measurement:
    rows: int
    end_to_end_rate: float  # rows a second over the whole task: imports, planning, sending and writing
    steady_rate: float  # as the server saw it, without the first and last tenth of the rows
    cpu_ms_per_row: float
    peak_mb: float
    load_average: float


def serve(listener: socket.socket, answered: Any, times: Any) -> None:
    """A bare HTTP server, so that it takes little of the CPU that it shares with the worker."""
    body = json.dumps(_ANSWER).encode()
    reply = b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%b" % (len(body), body)

    async def converse(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
        with closing(writer), suppress(asyncio.IncompleteReadError, ConnectionError):
            while length := re.search(rb"(?i)content-length: (\d+)", await reader.readuntil(b"\r\n\r\n")):
                await reader.readexactly(int(length[1]))
                await asyncio.sleep(ANSWER_SECONDS)
                writer.write(reply)
                times[answered.value] = time.monotonic()
                answered.value += 1

    async def listen() -> None:
        await (await asyncio.start_server(converse, sock=listener, backlog=1024)).serve_forever()

    asyncio.run(listen())


def run_operator(folder: Path, url: str, changes: dict[str, Any]) -> tuple[int, float, float, float]:
    """Rows that are ok, seconds, CPU seconds and peak megabytes."""
    os.environ.update(AIRFLOW_HOME=str(folder / "airflow"), AIRFLOW__LOGGING__LOGGING_LEVEL="WARNING")
    from airflow_provider_llm import LLMTableOperator
    from tests.harness import run_task

    task = LLMTableOperator(
        task_id="summarise",
        source=str(folder / "tickets.jsonl"),
        prompt="Summarise: {{ row.text }}",
        model="openai-compatible:benchmark",
        options={"base_url": url},
        concurrency=CONCURRENCY,
        destination=str(folder / "out"),
        work_dir=str(folder / "work"),
        **changes,
    )
    started, cpu_before = time.monotonic(), time.process_time()
    receipt = run_task(lambda: task)
    seconds, cpu_seconds = time.monotonic() - started, time.process_time() - cpu_before
    return receipt["counts"]["ok"], seconds, cpu_seconds, peak_bytes() / 1e6


def measure(rows: int, **changes: Any) -> Measurement:
    answered, times = _PROCESSES.RawValue("q", 0), _PROCESSES.RawArray("d", rows)
    with tempfile.TemporaryDirectory() as folder, socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        with Path(folder, "tickets.jsonl").open("w") as source:
            for number in range(rows):
                print(json.dumps({"id": number, "text": f"Ticket {number}. " + "It is broken. " * 32}), file=source)
        server = _PROCESSES.Process(target=serve, args=(listener, answered, times), daemon=True)
        server.start()
        try:
            with ProcessPoolExecutor(1, _PROCESSES) as worker:
                url = f"http://127.0.0.1:{listener.getsockname()[1]}"
                ok, seconds, cpu_seconds, peak_mb = worker.submit(run_operator, Path(folder), url, changes).result()
        finally:
            server.kill()
            server.join()
    if not ok == answered.value == rows:
        raise RuntimeError(f"Of {rows} rows, {answered.value} were answered and {ok} are ok.")
    # Answers come in waves, so the stretch is a whole number of them.
    first, counted = rows // 10, rows * 8 // 10 // CONCURRENCY * CONCURRENCY
    steady_rate = counted / (times[first + counted] - times[first])
    return Measurement(rows, rows / seconds, steady_rate, 1000 * cpu_seconds / rows, peak_mb, os.getloadavg()[0])


def main(sizes: Sequence[int] = (20_000, 60_000)) -> dict[str, Any]:
    """Prints and returns the figures. `passed` says whether they meet the targets."""
    runs = []
    for rows in sorted(sizes):
        runs.append(run := measure(rows))
        print(
            f"{rows:,} rows: {run.end_to_end_rate:.0f} a second end to end ({run.end_to_end_rate / POSSIBLE_RATE:.1%}),"
            f" {run.steady_rate:.0f} in steady state ({run.steady_rate / POSSIBLE_RATE:.1%}),"
            f" {run.cpu_ms_per_row:.2f} CPU ms a row, peak {run.peak_mb:.0f} MB, load {run.load_average:.1f}",
            flush=True,
        )
    fast = all(run.end_to_end_rate >= TARGET_SHARE * POSSIBLE_RATE for run in runs)
    flat = runs[-1].peak_mb <= MAX_MEMORY_GROWTH * runs[0].peak_mb
    return {"runs": [asdict(run) for run in runs], "passed": fast and flat}


def metered(rows: int = 10_000) -> None:
    """The bound is about 15 times the bill. Under twice the bill, a few requests first find out the answers' length."""
    bill, money = rows * (120 + 5 * 50) / 1e6, {"prices": {"input": 1, "output": 5}, "max_tokens": 1_000}
    for name, cap in (("No cap", None), ("A cap of four bills", 4 * bill), ("A cap of two bills", 2 * bill)):
        run = measure(rows, max_cost_usd=cap, **money)
        print(f"{name}: {rows / run.end_to_end_rate:.1f} s, {run.cpu_ms_per_row:.2f} CPU ms a row", flush=True)


if __name__ == "__main__":
    report = main([int(rows) for rows in sys.argv[1:]]) if sys.argv[1:] else main()
    sys.exit(0 if report["passed"] else "The targets were missed.")
