"""One task, run day after day in one process."""

from __future__ import annotations

import json
import os
import statistics
import sys
from datetime import date, timedelta
from pathlib import Path
from typing import Any
from unittest.mock import patch

from airflow_provider_llm.testing import BedrockStandIn
from benchmarks.tables import write_source
from benchmarks.worker import ours
from tests.harness import TaskInstance, run_task


def _run_day(day: int, folder: Path, service: dict[str, Any], rows: int, first: int = 0, **changes: Any) -> None:
    write_source(folder, rows, 1_000, first=first)
    ti = TaskInstance("triage", run_id=f"scheduled__{date(2026, 1, 1) + timedelta(day)}")
    receipt = run_task(lambda: ours(folder, service, **changes), ti)
    if receipt["counts"]["ok"] != rows:
        raise RuntimeError(f"{receipt['counts']['ok']} of {rows} rows are ok")


def _files(folder: Path) -> list[Path]:
    return [file for file in folder.rglob("*") if file.is_file()]


def size(folder: Path, service: dict[str, Any], days: int = 120) -> None:
    for day in range(days):
        _run_day(day, folder, service, 1_000 + 5 * day)
    files = _files(folder / "work")
    print(
        f"After {days} runs: {sum(file.stat().st_size for file in files) / 1e6:.1f} MB in {len(files):,} files, "
        f"{sum(file.suffix == '.parquet' for file in files):,} of them Parquet"
    )


def calls(folder: Path, service: dict[str, Any], days: int = 365) -> None:
    [(first, *counts)] = _calls(folder, service, days, [{}])
    print(f"The first run: {first} calls")
    print(f"After {days} runs: {statistics.mean(counts):.0f} calls a run (from {min(counts)} to {max(counts)})")


def budget_calls(folder: Path, service: dict[str, Any], days: int = 730) -> None:
    budget = {"budget": {"name": "support", "usd": 1_000}}
    first, *added = (a - b for a, b in zip(*_calls(folder, service, days, [budget, {}]), strict=True))
    print(f"A budget adds {first} calls to the first run")
    print(f"After {days} runs it adds {statistics.mean(added):.1f} (from {min(added)} to {max(added)})")


def _calls(
    folder: Path, service: dict[str, Any], days: int, variants: list[dict[str, Any]], month: int = 30, rows: int = 10
) -> list[list[int]]:
    """For each variant of the task, the calls of a first run and of each run in the month after `days`.

    The history is the first variant's. It is made on disk and copied, since only the last month is counted.
    """
    with BedrockStandIn() as aws, patch.object(aws._storage, "serve", wraps=aws._storage.serve) as served:
        os.environ["AIRFLOW_CONN_LAKE"] = json.dumps(aws.connection)

        def count(day: int, prefix: str, variant: dict[str, Any]) -> int:
            places = {"work_dir": f"{prefix}/work", "destination": f"{prefix}/out"}
            served.reset_mock()
            on_s3 = {name: f"s3://lake@{aws.bucket}/{place}" for name, place in places.items()}
            _run_day(day, folder, service, rows, day * rows, **on_s3, **variant)
            return served.call_count

        for day in range(days):
            _run_day(day, folder, service, rows, day * rows, **variants[0])
        counts = []
        for number, variant in enumerate(variants):
            for file in [*_files(folder / "work"), *_files(folder / "out")]:
                aws._storage.write(f"s3://{aws.bucket}/old{number}/{file.relative_to(folder)}", file.read_bytes())
            later = [count(day, f"old{number}", variant) for day in range(days, days + month)]
            counts.append([count(0, f"new{number}", variant), *later])
    return counts


if __name__ == "__main__":
    cases = {"size": size, "calls": calls, "budget-calls": budget_calls}
    cases[sys.argv[1]](Path(sys.argv[2]), json.loads(sys.argv[3]))  # type: ignore[operator]
