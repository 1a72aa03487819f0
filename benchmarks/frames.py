"""The memory that `run_table` takes for a polars frame, beyond the frame's own."""

from __future__ import annotations

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import polars as pl
import psutil
import pyarrow.parquet as pq

from benchmarks import peak_bytes
from benchmarks.stand_in import remote
from benchmarks.tables import write_source


def main(rows: int = 1_000_000) -> None:
    with tempfile.TemporaryDirectory() as folder, remote("bare") as service:
        write_source(Path(folder), rows, row_bytes=1_000)
        facts = service.ask()
        connection = facts["connection"]
        environment = os.environ | {"OPENAI_BASE_URL": connection["host"], "OPENAI_API_KEY": connection["password"]}
        subprocess.run([sys.executable, "-m", __spec__.name, folder, facts["model"]], env=environment, check=True)
        print(f"{service.ask()['billed']:,} billed")


def _measure(folder: Path, model: str) -> None:
    # Read in pieces, so that loading leaves neither a peak of its own nor freed memory for the job to hide in.
    source = pq.ParquetFile(folder / "source.parquet")
    frame = pl.concat([pl.DataFrame(source.read_row_group(number)) for number in range(source.num_row_groups)])
    own, before = frame.estimated_size(), psutil.Process().memory_info().rss
    cpu, wall = time.process_time(), time.monotonic()

    from pydantic import create_model

    from airflow_provider_llm import run_table

    result = run_table(
        frame,
        prompt="Triage this ticket: {{ row.text }}",
        output_type=create_model("Triage", category=str, urgent=bool),
        model=model,
        work_dir=folder / "work",
        max_active_jobs=2,  # or the stand-in would hold the whole table in memory
        poll_interval=1,
    )
    if (ok := result.receipt["counts"]["ok"]) != len(frame):
        raise RuntimeError(f"{ok} of {len(frame)} rows are ok")
    peak = peak_bytes()
    print(
        f"{len(frame):,} rows in a frame of {own / 1e6:.0f} MB: {time.process_time() - cpu:.1f} CPU s, "
        f"{time.monotonic() - wall:.0f} s, peak {(peak - own) / 1e6:.0f} MB beyond the frame, "
        f"of which {(before - own) / 1e6:.0f} were taken before the call"
    )


if __name__ == "__main__":
    _measure(Path(sys.argv[1]), sys.argv[2])
