"""What a change to a large group buys, and the memory that a million rows in groups take."""

from __future__ import annotations

import random
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm import run_table
from benchmarks import peak_bytes
from benchmarks.predicting import Forgetful

GROUP = {"by": "product", "prompt": "What do the reviews of {{ group.product }} say?"}


def _review(number: int) -> str:
    return random.Random(number).randbytes(200).hex()


def _receipt(source: object, folder: Path, note_chars: int) -> dict:
    service = Forgetful(time.time, lambda call: random.Random(call.prompt).randbytes(note_chars // 2).hex())
    with pytest.MonkeyPatch.context() as patches:
        job = {"model": service.install(patches).model, "work_dir": folder / "work", "destination": folder / "out"}
        options = {"limits": {"max_bytes": 20_000_000}}  # the service shares this process
        return run_table(
            source, prompt="{{ row.text }}", group=GROUP, options=options, max_active_jobs=1, poll_interval=0.01, **job
        ).receipt


def changes() -> None:
    rows = [{"product": "kettle", "text": _review(number)} for number in range(100_000)]
    for note_chars in (500, 2_000):
        with tempfile.TemporaryDirectory() as folder:
            first, bought = _receipt(rows, Path(folder), note_chars)["sent"], []
            for night in range(1, 6):
                chance = random.Random(night)
                added = [
                    {"product": "kettle", "text": _review(night * 10**6 + note_chars + number)} for number in range(5)
                ]
                rows = chance.sample(rows, len(rows) - 5) + added
                bought.append(_receipt(rows, Path(folder), note_chars)["sent"])
        print(f"Notes of {note_chars:,} characters: {first:,} requests, and after ten changes and a new order {bought}")


def a_million_rows() -> None:
    for groups in (1, 1_000, 500_000):
        with tempfile.TemporaryDirectory() as folder:
            schema = pa.schema([("product", pa.string()), ("text", pa.string())])
            with pq.ParquetWriter(Path(folder, "source.parquet"), schema) as writer:
                for start in range(0, 1_000_000, 10_000):
                    texts = random.Random(start).randbytes(2_000_000).hex()
                    products = [f"product {number % groups}" for number in range(start, start + 10_000)]
                    writer.write_table(
                        pa.table([products, [texts[at : at + 400] for at in range(0, len(texts), 400)]], schema)
                    )
            subprocess.run([sys.executable, "-m", __spec__.name, folder], check=True)


if __name__ == "__main__":
    receipt = _receipt(Path(sys.argv[1], "source.parquet"), Path(sys.argv[1]), 500)
    peak = peak_bytes()
    print(
        f"{receipt['rows']:,} groups: {receipt['sent']:,} requests, "
        f"{time.process_time():.0f} CPU s, peak {peak / 1e6:.0f} MB"
    )
