"""Runs the named benchmarks, or all of them."""

from __future__ import annotations

import argparse
import os
from collections.abc import Callable
from functools import partial

from benchmarks import (
    banking77,
    documents,
    embeddings,
    features,
    frames,
    groups,
    history,
    imports,
    incremental,
    live_throughput,
    nights,
    postgres,
    predicting,
    tables,
)
from benchmarks.triggerer import bare_loop, real

BENCHMARKS: dict[str, Callable[[], object]] = {
    "features": features.main,
    "embeddings": embeddings.main,
    "workbook": tables.a_workbook,
    "peer": tables.against_the_peer,
    "peer-in-airflow": partial(tables.against_the_peer, "dag.test"),
    "million": tables.a_million_rows,
    "postgres": postgres.main,
    "incremental": incremental.main,
    "ten-million": tables.ten_million_rows,
    "large-answers": tables.large_answers,
    "daily-runs": history.daily_runs,
    "s3-calls": history.calls_to_s3,
    "budget-calls": history.calls_of_a_budget,
    "large-store": history.a_large_store,
    "nights": nights.main,
    "frame": frames.main,
    "paid-rows": predicting.paid_rows,
    "ten-days": predicting.ten_days,
    "predicted-million": predicting.a_million_rows,
    "text-features": predicting.text_features,
    "fallback": banking77.fallback,
    "packs": banking77.packs,
    "group-changes": groups.changes,
    "group-million": groups.a_million_rows,
    "documents": documents.main,
    "imports": imports.main,
    "triggers": bare_loop.main,
    "real-triggerer": real.main,
    "live": live_throughput.main,
    "metered": live_throughput.metered,
}

if __name__ == "__main__":
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", choices=[*BENCHMARKS, "all"], default="all")
    names = parser.parse_args().names
    for name in BENCHMARKS if "all" in names else names:
        print(f"== {name} ({os.cpu_count()} cores, load {os.getloadavg()[0]:.1f})", flush=True)
        BENCHMARKS[name]()
