"""CPU for embeddings of 1,536 numbers, against a plain loop over OpenAI's SDK that writes Parquet."""

from __future__ import annotations

import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path

import openai
import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_llm import run_table
from benchmarks.stand_in import remote
from benchmarks.tables import write_source

MODEL = "text-embedding-3-small"


def loop(folder: Path) -> None:
    """The SDK asks for base64 and decodes it with NumPy. Nothing is checked, priced or stored for another run."""
    client, source = openai.OpenAI(), pq.ParquetFile(folder / "source.parquet")
    schema = source.schema_arrow.append(pa.field("answer", pa.list_(pa.float32())))
    with pq.ParquetWriter(folder / "out.parquet", schema) as writer:
        for rows in source.iter_batches(500):
            reply = client.embeddings.create(model=MODEL, input=rows["text"].to_pylist())
            vectors = pa.array([item.embedding for item in reply.data], schema.field("answer").type)
            writer.write_batch(rows.append_column("answer", vectors))


def ours(folder: Path, mode: str) -> None:
    receipt = run_table(
        folder / "source.parquet",
        prompt="{{ row.text }}",
        task="embedding",
        model=f"openai:{MODEL}",
        mode=mode,
        destination=folder / "out",
        work_dir=folder / "work",
        poll_interval=0.1,
    ).receipt
    if not receipt["counts"]["ok"] == receipt["sent"] == receipt["rows"]:
        raise RuntimeError(f"Not every row was answered: {receipt['counts']}")


WAYS: dict[str, Callable[[Path], None]] = {
    "loop": loop,
    "live": partial(ours, mode="live"),
    "batch": partial(ours, mode="batch"),
}


def cpu_a_row(way: str, small: int = 5_000, large: int = 25_000) -> float:
    """Seconds for each added row, after a run that has imported everything."""
    spent = []
    for rows in (10, small, large):
        with tempfile.TemporaryDirectory() as folder:
            write_source(Path(folder), rows, 400)
            start = time.process_time()
            WAYS[way](Path(folder))
            spent.append(time.process_time() - start)
    return (spent[2] - spent[1]) / (large - small)


def main(repeats: int = 3) -> None:
    costs: dict[str, list[float]] = {way: [] for way in WAYS}
    with remote("bare") as service:
        environment = os.environ | {"OPENAI_BASE_URL": service.ask()["connection"]["host"], "OPENAI_API_KEY": "key"}
        for way in list(WAYS) * repeats:
            output = subprocess.check_output([sys.executable, "-m", __spec__.name, way], env=environment)
            costs[way].append(json.loads(output.splitlines()[-1]))
    for way, each in costs.items():
        ratios = [cost / plain for cost, plain in zip(each, costs["loop"], strict=True)]
        print(
            f"{way}: {statistics.median(each) * 1e6:.0f} µs for each added row, "
            f"{statistics.median(ratios):.2f} of the loop's (from {min(ratios):.2f} to {max(ratios):.2f})"
        )


if __name__ == "__main__":
    print(cpu_a_row(sys.argv[1]))
