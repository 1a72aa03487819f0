"""One task, ours or the peer's, run in a fresh process. Writes what it cost to its folder."""

from __future__ import annotations

import json
import os
import runpy
import subprocess
import sys
import time
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow.parquet as pq
from airflow.sdk import DAG, task

from airflow_provider_llm import LLMTableOperator, Query, SQLTable
from benchmarks import peak_bytes
from tests.harness import TaskInstance, Triage, run_task

PROMPT = "Triage this ticket: "


class _TaskInstance(TaskInstance):
    def xcom_pull(self, *args: object, **kwargs: object) -> None:
        return None


def ours(folder: Path, service: dict[str, Any], **changes: Any) -> Any:
    arguments = {"output_type": Triage, "destination": str(folder / "out"), "work_dir": str(folder / "work")}
    arguments["source"] = str(folder / "source.parquet")
    return LLMTableOperator(
        task_id="triage",
        prompt=PROMPT + "{{ row.text }}",
        model=service["model"],
        conn_id="benchmark",
        options=service["options"],
        max_active_jobs=2,  # or the stand-in would hold the whole table in memory
        poll_interval=1,
        **arguments | changes,
    )


def nightly(folder: Path, service: dict[str, Any], incremental: bool | str) -> Any:
    return ours(
        folder,
        service,
        source=Query("SELECT id, text, updated_at FROM tickets", conn_id="warehouse"),
        destination=SQLTable("triage", conn_id="warehouse", key="id", delete_missing=True),
        incremental=incremental,
    )


def peer(folder: Path, service: dict[str, Any]) -> Any:
    """It takes a list of prompts and leaves JSONL. Joining that back to the table is not counted against it."""

    @task.llm_batch(  # type: ignore[attr-defined]
        llm_conn_id="benchmark",
        model_id=service["model"],
        output_type=Triage,
        result_path=f"file://{folder}/peer",
        poll_interval=30,
    )
    def triage() -> list[str]:
        return [PROMPT + text for text in pq.read_table(folder / "source.parquet")["text"].to_pylist()]

    return triage().operator


TASKS: dict[str, Callable[..., Any]] = {
    "ours": ours,
    "peer": peer,
    "postgres": partial(
        ours,
        source=Query("SELECT id, text FROM tickets", conn_id="warehouse"),
        destination=SQLTable("triage", conn_id="warehouse", key="id"),
    ),
    "column": partial(nightly, incremental="updated_at"),
    "values": partial(nightly, incremental=True),
    "csv": lambda folder, service: ours(folder, service, destination=str(folder / "out.csv")),
    "xlsx": lambda folder, service: ours(folder, service, destination=str(folder / "out.xlsx")),
    "batch": partial(ours, output_type=str, mode="batch"),
    "live": partial(ours, output_type=str, mode="live"),
}


def build(which: str, folder: str, service: str) -> DAG:
    with DAG("benchmark") as dag:
        TASKS[which](Path(folder), json.loads(service))
    return dag


def _by_execute(which: str, folder: str, run_id: str, service: str) -> Callable[[], Any]:
    operator, ti = build(which, folder, service).task_dict["triage"], _TaskInstance("triage", run_id=run_id)
    return lambda: run_task(lambda: operator, ti, task_instance=ti, run_id=run_id)


def _by_task_runner(which: str, folder: str, run_id: str, service: str) -> Callable[[], Any]:
    home = Path(os.environ["AIRFLOW_HOME"])
    if not (home / "dags").exists():
        subprocess.run([sys.executable, "-m", "airflow", "db", "migrate"], check=True, capture_output=True)
        (home / "dags").mkdir()
    file = home / "dags" / "benchmark.py"
    file.write_text(
        f"# An Airflow DAG\nfrom benchmarks.worker import build\ndag = build(*{(which, folder, service)!r})\n"
    )
    dag = runpy.run_path(str(file))["dag"]
    return lambda: dag.test().get_task_instance("triage").xcom_pull("triage")


def main(which: str, runner: str, folder: str, run_id: str, service: str) -> None:
    run = {"execute": _by_execute, "dag.test": _by_task_runner}[runner](which, folder, run_id, service)
    cpu, wall = time.process_time(), time.monotonic()
    result = run()
    figures = {
        "cpu": time.process_time() - cpu,
        "wall": time.monotonic() - wall,
        "peak_mb": peak_bytes() / 1e6,
        "ok": result["counts"]["succeeded" if which == "peer" else "ok"],
    }
    Path(folder, "figures.json").write_text(json.dumps(figures))  # Airflow logs to stdout, also as it exits


if __name__ == "__main__":
    main(*sys.argv[1:])
