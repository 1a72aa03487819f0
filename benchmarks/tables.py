"""CPU and memory for tables of growing size, from Parquet to Parquet, through the `openai` service."""

from __future__ import annotations

import json
import os
import random
import shutil
import statistics
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks.stand_in import Remote, made_up_prose, remote

_SCHEMA = pa.schema([("id", pa.int64()), ("text", pa.string())])
_BLOCK = 10_000


def write_source(folder: Path, rows: int, row_bytes: int, edited: int = 0, first: int = 0) -> None:
    """Distinct rows of made-up words, which compress about as badly as real text."""
    chance, prose = random.Random(first), made_up_prose()
    edits = range(0, rows, rows // edited) if edited else ()

    def text(row: int) -> str:
        start = chance.randrange(len(prose) - row_bytes)
        return f"{row}{'!' if row in edits else ' '}{prose[start : start + row_bytes]}"[:row_bytes]

    with pq.ParquetWriter(folder / "source.parquet", _SCHEMA) as writer:
        for start in range(first, first + rows, _BLOCK):
            ids = range(start, min(start + _BLOCK, first + rows))
            writer.write_table(pa.table([ids, list(map(text, ids))], schema=_SCHEMA))


@contextmanager
def table(
    rows: int, row_bytes: int = 1_000, stand_in: str = "bare", answers: str = "short"
) -> Iterator[tuple[Path, Remote]]:
    with tempfile.TemporaryDirectory() as folder, remote(stand_in, answers=answers) as service:
        write_source(Path(folder), rows, row_bytes)
        yield Path(folder), service


def run_once(
    which: str, folder: Path, service: Remote, rows: int, run_id: str = "first", runner: str = "execute"
) -> dict[str, Any]:
    before = service.ask()
    environment = os.environ | {
        "AIRFLOW_HOME": str(folder / "airflow"),
        "AIRFLOW__CORE__LOAD_EXAMPLES": "false",
        "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR",
        "AIRFLOW_CONN_BENCHMARK": json.dumps(before["connection"] | {"conn_type": "pydanticai"}),
    }
    command = [sys.executable, "-m", "benchmarks.worker", which, runner, str(folder), run_id, json.dumps(before)]
    subprocess.run(command, env=environment, stdout=subprocess.DEVNULL, check=True)
    figures = json.loads((folder / "figures.json").read_text())
    if figures["ok"] != rows:
        raise RuntimeError(f"{which}: {figures['ok']} of {rows} rows are ok")
    return figures | {"billed": service.ask()["billed"] - before["billed"]}


def against_the_peer(runner: str = "execute", repeats: int = 3, small: int = 1_000, large: int = 50_000) -> None:
    per_row: dict[str, list[float]] = {"ours": [], "peer": []}
    with table(small, stand_in="OpenAIStandIn") as few, table(large, stand_in="OpenAIStandIn") as many:
        for repeat in range(repeats):
            for which, costs in per_row.items():
                runs = []
                for (folder, service), rows in ((few, small), (many, large)):
                    shutil.rmtree(folder / "work", ignore_errors=True)
                    runs.append(run_once(which, folder, service, rows, f"repeat{repeat}", runner))
                costs.append((runs[1]["cpu"] - runs[0]["cpu"]) / (large - small) * 1e6)
                print(f"{which}: {costs[-1]:.0f} µs for each added row, peak {runs[1]['peak_mb']:.0f} MB", flush=True)
    ratios = [ours / peer for ours, peer in zip(*per_row.values(), strict=True)]
    print(f"CPU against the peer: {statistics.median(ratios):.2f} (from {min(ratios):.2f} to {max(ratios):.2f})")


def a_million_rows() -> None:
    with table(100_000) as (folder, service):
        small = report("100,000 rows", run_once("ours", folder, service, 100_000))
    with table(1_000_000) as (folder, service):
        large = report("1,000,000 rows", run_once("ours", folder, service, 1_000_000))
        write_source(folder, 1_000_000, 1_000, edited=10)
        rerun = report("The same with 10 edited", run_once("ours", folder, service, 1_000_000, "second"))
    growth = ", ".join(f"{name} x{large[name] / small[name]:.2f}" for name in ("cpu", "wall", "peak_mb"))
    print(f"Ten times the rows: {growth}. The rerun: cpu x{rerun['cpu'] / large['cpu']:.2f}")


def a_workbook() -> None:
    for rows in (50_000, 200_000):
        with table(rows) as (folder, service):
            runs = []
            for which in ("csv", "xlsx"):
                shutil.rmtree(folder / "work", ignore_errors=True)
                runs.append(report(f"{rows:,} rows to {which}", run_once(which, folder, service, rows)))
        print(f"The workbook against CSV: cpu x{runs[1]['cpu'] / runs[0]['cpu']:.2f}")


def large_answers(rows: int = 10_000) -> None:
    for which, distinct in (("batch", rows), ("live", rows), ("batch", 1)):
        with table(distinct, row_bytes=40, answers="large") as (folder, service):
            source = pq.read_table(folder / "source.parquet")
            pq.write_table(source.take([row % distinct for row in range(rows)]), folder / "source.parquet")
            report(f"{distinct:,} distinct, {which}", run_once(which, folder, service, rows))
            report("The same, all reused", run_once(which, folder, service, rows, "second"))


def ten_million_rows(rows: int = 10_000_000) -> None:
    with table(rows, row_bytes=40) as (folder, service):
        report(f"{rows:,} short rows", run_once("ours", folder, service, rows))


def report(name: str, run: dict[str, Any]) -> dict[str, Any]:
    print(
        f"{name}: {run['billed']:,} billed, {run['cpu']:.1f} CPU s, {run['wall']:.0f} s, peak {run['peak_mb']:.0f} MB",
        flush=True,
    )
    return run
