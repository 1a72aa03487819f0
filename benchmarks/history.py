"""What a long history costs: the size of `work_dir`, calls to S3, and the CPU of a lookup."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.stand_in import remote
from benchmarks.tables import run_once, table, write_source


def daily_runs() -> None:
    _in_worker("size")


def calls_to_s3() -> None:
    _in_worker("calls")


def calls_of_a_budget() -> None:
    _in_worker("budget-calls")


def _in_worker(case: str) -> None:
    with tempfile.TemporaryDirectory() as folder, remote("bare") as service:
        facts = service.ask()
        environment = os.environ | {
            "AIRFLOW_HOME": f"{folder}/airflow",
            "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR",
            "AIRFLOW_CONN_BENCHMARK": json.dumps(facts["connection"] | {"conn_type": "pydanticai"}),
            "AWS_EC2_METADATA_DISABLED": "true",
        }
        command = [sys.executable, "-m", "benchmarks.days", case, folder, json.dumps(facts)]
        subprocess.run(command, env=environment, check=True)
        print(f"{service.ask()['billed']:,} billed")


def a_large_store(stored: int = 10_000_000, rows: int = 1_000, repeats: int = 3) -> None:
    with table(rows) as (full, service), table(rows) as (empty, other_service):
        run_once("ours", full, service, rows)
        _add_answers(full / "work", stored)
        cpu: dict[Path, list[float]] = {full: [], empty: []}
        for repeat in range(1, repeats + 1):
            (empty / "work").mkdir(exist_ok=True)
            (empty / "work").rename(empty / f"work-{repeat}")
            for folder, its_service in ((full, service), (empty, other_service)):
                write_source(folder, rows, 1_000, first=repeat * rows)
                run = run_once("ours", folder, its_service, rows, f"repeat{repeat}")
                if run["billed"] != rows:
                    raise RuntimeError(f"{run['billed']} of {rows} new rows were billed")
                cpu[folder].append(run["cpu"])
    many, none = map(statistics.median, cpu.values())
    print(
        f"{rows:,} new rows: {many:.2f} CPU s against {stored:,} answers, {none:.2f} against none (x{many / none:.2f})"
    )


def _add_answers(work_dir: Path, count: int) -> None:
    """Copies of a stored answer under random keys."""
    [first] = work_dir.glob("store/*/*/answers-*.parquet")
    sample = pq.read_table(first)

    def copies(rows: int) -> Iterator[pa.Table]:
        block = sample.take(pa.repeat(0, rows))
        for _ in range(count // rows):
            keys = pa.Array.from_buffers(pa.binary(16), rows, [None, pa.py_buffer(os.urandom(16 * rows))])
            yield block.set_column(0, "key", keys)

    from airflow_provider_llm._core.cache.store import Cache, NewRows
    from airflow_provider_llm._core.storage.locations import Location

    cache = Cache(Location.local(first.parent))
    if not cache.rewrite(cache.catalog.read(), [], copies(10_000), NewRows()):
        raise RuntimeError("The answers were not stored")
