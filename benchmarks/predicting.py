"""What min_agreement pays for, replaying public labels, and what it takes in memory and CPU."""

from __future__ import annotations

import csv
import json
import os
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm import run_table
from airflow_provider_llm._core.learning.encoder import Encoder
from benchmarks import peak_bytes
from tests.memory_service import MemoryService

SEEDS = range(10)
PROMPT = "What does this customer of a bank want? "
TABLES = {
    "Banking77, people's labels": (("banking77-train.csv", "banking77-test.csv"), "category"),
    "Real GPT answers": (("banking77-gpt-test.csv", "banking77-gpt-dev.csv"), "gpt-label"),
}
Labelled = list[tuple[str, str]]


def paid_rows() -> None:
    for name, (files, column) in TABLES.items():
        rows = _read(files, column)
        with _replaying(rows) as run:
            _show(f"{name}, {len(rows):,} rows", [run(_shuffled(rows, seed), f"seed {seed}") for seed in SEEDS])


def ten_days() -> None:
    rows = _read(*TABLES["Banking77, people's labels"])
    with _replaying(rows) as run:
        seeds = [[run(_shuffled(rows, seed)[day::10], f"seed {seed}") for day in range(10)] for seed in SEEDS]
    for day, runs in enumerate(zip(*seeds, strict=True), 1):
        _show(f"Day {day}", list(runs))


def _read(files: tuple[str, ...], column: str) -> Labelled:
    folder = Path(os.environ["LLM_REFERENCE_DATA"], "labelled")
    readers = (csv.DictReader((folder / name).read_text().splitlines(keepends=True)) for name in files)
    return [(row["text"].strip(), row[column]) for reader in readers for row in reader]


def _shuffled(rows: Labelled, seed: int) -> Labelled:
    return random.Random(seed).sample(rows, len(rows))


# The same texts come back under every seed.
_embed_once = cache(Encoder.embed)


@contextmanager
def _replaying(rows: Labelled) -> Iterator[Callable[[Labelled, str], dict[str, float]]]:
    answers = dict(rows)
    labels: Any = Literal[tuple(sorted(set(answers.values())))]
    service = MemoryService(time.time, lambda call: json.dumps({"label": answers[call.prompt.removeprefix(PROMPT)]}))
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        service.install(patches)
        patches.setattr(Encoder, "embed", _embed_once)

        def run(some: Labelled, scope: str) -> dict[str, float]:
            billed, jobs = service.bill.answers.total(), len(service.jobs)
            table = run_table(
                [{"text": text} for text, _ in some],
                prompt=PROMPT + "{{ row.text }}",
                output_type=labels,
                model=service.model,
                min_agreement=0.95,
                work_dir=folder,
                reuse_scope=scope,
            ).to_arrow()
            return {
                "paid": (service.bill.answers.total() - billed) / len(some),
                "agreement": mean(row["answer"] == answers[row["text"]] for row in table.to_pylist()),
                "rounds": len(service.jobs) - jobs,
            }

        yield run


def _show(name: str, runs: list[dict[str, float]]) -> None:
    paid, agreement, rounds = ([run[figure] for run in runs] for figure in ("paid", "agreement", "rounds"))
    print(
        f"{name}: paid for {mean(paid):.1%} ({min(paid):.1%} to {max(paid):.1%}), agreement {mean(agreement):.1%} "
        f"(lowest {min(agreement):.1%}, {sum(one < 0.95 for one in agreement)} under 95%), {max(rounds)} rounds",
        flush=True,
    )


def a_million_rows() -> None:
    _at_scale(1_000_000, "column")


def text_features() -> None:
    _at_scale(int(os.environ.get("LLM_BENCHMARK_ROWS", 30_000)), "text")


def _at_scale(rows: int, features: str) -> None:
    with tempfile.TemporaryDirectory() as folder:
        _write_source(Path(folder, "source.parquet"), rows, 384 if features == "column" else 1)
        subprocess.run([sys.executable, "-m", __spec__.name, folder, features], check=True)


def _write_source(file: Path, rows: int, dimensions: int) -> None:
    """Noisy embeddings of 20 labels, so that every round is as large as it can be."""
    texts, generator = [text for text, _ in _read(*TABLES["Real GPT answers"])], np.random.default_rng(0)
    centres = generator.normal(size=(20, dimensions)) / 6
    schema = pa.schema([("text", pa.string()), ("vector", pa.list_(pa.float32(), dimensions))])
    with pq.ParquetWriter(file, schema, use_dictionary=False) as writer:
        for start in range(0, rows, 10_000):
            places = np.arange(start, min(rows, start + 10_000))
            vectors = (centres[places % 20] + generator.normal(size=(len(places), dimensions))).astype(np.float32)
            column = pa.FixedSizeListArray.from_arrays(vectors.ravel(), dimensions)
            writer.write_table(pa.table([[f"{n % 20}: {texts[n % len(texts)]} {n}" for n in places], column], schema))


class Forgetful(MemoryService):
    """It shares the measured process, so it holds the requests of one job at a time."""

    def submit(self, token: str, staged: str) -> str:
        for job in self.jobs:
            job.bodies, job.results = [], []
        self._attempts.clear()
        self._bill.answers.clear()
        return super().submit(token, staged)


def _measure(folder: Path, features: str) -> None:
    cpu, labels = time.process_time(), tuple(map(str, range(20)))
    service = Forgetful(time.time, lambda call: json.dumps({"label": call.prompt.partition(":")[0]}))
    with pytest.MonkeyPatch.context() as patches:
        receipt = run_table(
            folder / "source.parquet",
            prompt="{{ row.text }}",
            output_type=Literal[labels],
            model=service.install(patches).model,
            min_agreement=0.95,
            embedding_column="vector" if features == "column" else None,
            work_dir=folder / "work",
            destination=folder / "out",
            max_active_jobs=1,
            poll_interval=0.1,
        ).receipt
    cpu = time.process_time() - cpu
    peak = peak_bytes()
    output = pq.read_table(folder / "out", columns=["text", "answer"])
    right = pc.sum(pc.equal(pc.list_element(pc.split_pattern(output["text"], ":"), 0), output["answer"])).as_py()
    print(
        f"{receipt['rows']:,} rows with features from the {features}: {receipt['sent']:,} sent, agreement "
        f"{right / len(output):.2%}, {cpu / receipt['rows'] * 1e3:.2f} CPU ms a row, peak {peak / 1e6:.0f} MB"
    )


if __name__ == "__main__":
    _measure(Path(sys.argv[1]), sys.argv[2])
