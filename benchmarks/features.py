"""CPU for every feature through the operator, `run_table` and the command line, on ten rows and on many."""

from __future__ import annotations

import contextlib
import gc
import io
import json
import os
import random
import resource
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from datetime import UTC, datetime, timedelta
from decimal import Decimal
from pathlib import Path
from typing import Annotated, Any, Literal, get_args

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import AfterValidator, BaseModel, ValidationInfo

import airflow_provider_llm as llm
from airflow_provider_llm._core.output.sheets import write_sheet
from airflow_provider_llm.testing import Call
from benchmarks.stand_in import remote

Job = dict[str, Any]
LABELS = ("billing", "bug", "other")
Label = Literal[LABELS]  # type: ignore[valid-type]
_WORDS = ["Rechnung", "überfällig", "доставка", "ошибка", "配送", "請求書", "خطأ", "café", "🙂", "<b>&", '"so"', "a\nb"]


class Triage(BaseModel):
    category: Label
    urgent: bool
    amounts: list[int]


def _is_the_rows(label: str, info: ValidationInfo) -> str:
    if label != info.context["row"]["label"]:
        raise ValueError("that is not the row's label")
    return label


# What each changes in a batch job with labels, from Parquet to Parquet. `share` is of the large table's rows.
FEATURES: dict[str, Job] = {
    "Labels, batch": {},
    "Typed, batch": {"output_type": Triage},
    "Text, batch": {"output_type": str},
    "Typed, on demand": {"output_type": Triage, "mode": "live", "share": 0.2},
    "Text, on demand": {"output_type": str, "mode": "live", "share": 0.2},
    "Row checks, a tenth repaired": {"output_type": Annotated[Label, AfterValidator(_is_the_rows)], "system": "Err."},
    "Fallback for a tenth": {"system": "Fail.", "max_rounds": 1, "fallback": [{"system": "Answer."}]},
    "A cap, in waves": {"max_cost_usd": 0.3},
    "A budget": {"budget": {"name": "all", "usd": 100}},
    "Packs of 20": {"rows_per_request": 20},
    "Groups": {"output_type": str, "group": {"by": "customer", "prompt": "Sum up {{ group.customer }}."}},
    "Embeddings, 1,536 numbers": {
        "output_type": str,
        "task": "embedding",
        "model": "openai:text-embedding-3-small",
        "request_params": {"dimensions": 1_536},
        "mode": "live",
        "share": 0.4,
    },
    "Split": {"source_options": {"split": {"max_chars": 200}}, "share": 0.5},
    "`min_agreement`": {"min_agreement": 0.9, "embedding_column": "vector"},
    "Documents (HTML)": {"source": "html", "source_options": {"format": "documents"}, "share": 0.2},
    "From CSV": {"source": "csv"},
    "From JSONL": {"source": "jsonl"},
    "From Excel": {"source": "xlsx"},
    "To CSV": {"destination": "out.csv"},
    "To JSONL": {"output_format": "jsonl"},
    "To Excel": {"destination": "out.xlsx"},
    "To SQLite": {"destination": "sql"},
    "Evaluation of two": {"variants": {"a": {}, "b": {"system": "Answer."}}, "expected": "label", "share": 0.5},
    "Estimate": {"estimate_only": True},
}


def respond(call: Call) -> str:
    """A row's text begins with its label, and its id ends in 7 where a first answer goes wrong."""

    def answer(text: str) -> Any:
        label, number = [*text.split(), "", ""][:2]
        if number.endswith("7") and not call.feedback and (call.system or "").startswith(("Err.", "Fail.")):
            label = "other" if call.system.startswith("Err.") and label != "other" else "?"
        return {"label": label if label in (*LABELS, "?") else "other"}

    fields = list((call.schema or {}).get("properties", ()))
    if fields == ["answers"]:
        items = json.loads(call.prompt)
        return json.dumps({"answers": [{"id": item["id"], "answer": answer(item["input"])} for item in items]})
    if "category" in fields:
        return json.dumps({"category": answer(call.prompt)["label"], "urgent": False, "amounts": [len(call.prompt), 2]})
    return json.dumps(answer(call.prompt)) if fields else call.prompt[:200]


def table_of(rows: int) -> pa.Table:
    """Forty columns, with nulls, nested values and text in several scripts."""
    chance, start = random.Random(rows), datetime(2026, 1, 1, tzinfo=UTC)

    def words(count: int) -> str:
        return " ".join(f"{word}{chance.randrange(99)}" for word in chance.choices(_WORDS, k=count))

    others: dict[str, Callable[[], Any]] = {
        "note": lambda: words(3),
        "count": lambda: chance.randrange(10**6),
        "score": chance.random,
        "price": lambda: Decimal(chance.randrange(10**6)).scaleb(-2),
        "at": lambda: start + timedelta(seconds=chance.randrange(10**7)),
        "tags": lambda: chance.sample(_WORDS, 2),
        "address": lambda: {"city": words(1), "lines": [{"floor": chance.randrange(9)}]},
    }
    labels = chance.choices(LABELS, k=rows)
    columns = {
        "id": range(rows),
        "label": labels,
        "customer": [f"客户{number % (rows // 20 + 1)}" for number in range(rows)],
        "text": [f"{label} {number} {words(chance.randint(5, 60))}" for number, label in enumerate(labels)],
        "vector": [[(label == each) + chance.random() / 4 for each in LABELS] for label in labels],
    }
    for name, value in others.items():
        columns |= {f"{name}_{n}": [value() if chance.random() > 0.3 else None for _ in labels] for n in range(5)}
    return pa.table(columns)


def source_in(folder: Path, rows: int, kind: str) -> Path:
    if (file := folder / f"source-{rows}.{kind}").exists():
        return file
    table = table_of(rows)
    if kind == "parquet":
        pq.write_table(table, file)
    elif kind == "jsonl":
        file.write_text("".join(json.dumps(row, default=str) + "\n" for row in table.to_pylist()))
    elif kind == "html":
        (file := file.with_suffix("")).mkdir(exist_ok=True)
        for number, text in enumerate(table["text"].to_pylist()):
            (file / f"{number}.html").write_text(f"<html><body><p>{text}</p></body></html>", "utf-8")
    else:
        write_sheet(file, table)
    return file


def by_operator(job: Job) -> None:
    from tests.harness import run_task

    operator = llm.LLMEvaluateOperator if "variants" in job else llm.LLMTableOperator
    run_task(lambda: operator(task_id="task", **job))


def by_call(job: Job) -> None:
    (llm.evaluate if "variants" in job else llm.run_table)(**job)


def by_command(job: Job) -> None:
    from airflow_provider_llm._cli.main import main

    words = ["evaluate" if "variants" in job else "run", job.pop("source")]
    if labels := get_args(job.pop("output_type")):
        job["choices"] = ",".join(labels)
    if isinstance(job["destination"], llm.SQLTable):
        job |= {"destination": "sql://database/answers", "key": "id"}
    for name, value in job.items():
        words.append("--" + name.replace("_", "-"))
        words += [] if value is True else [value if isinstance(value, str) else json.dumps(value)]
    if main(words):
        raise RuntimeError(f"airflow-llm {words} failed")


RUNNERS = {"Operator": by_operator, "`run_table`": by_call, "Command line": by_command}


def cpu_of(runner: str, feature: Job, rows: int, sources: Path) -> float:
    """With that of the processes that read documents."""

    def spent() -> float:
        return time.process_time() + sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])

    with tempfile.TemporaryDirectory() as folder:
        job = {"prompt": "{{ row.text }}", "output_type": Label, "model": "openai:gpt-4o-mini", "mode": "batch"}
        job |= {"conn_id": "service", "work_dir": f"{folder}/work", "poll_interval": 0.5} | feature
        job["source"] = str(source_in(sources, rows, job.get("source", "parquet")))
        job["destination"] = f"{folder}/{job.get('destination', 'out')}"
        job |= {"sample": rows} if "variants" in job else {}
        job.pop("share", None)
        if feature.get("destination") == "sql":
            os.environ["AIRFLOW_CONN_DATABASE"] = json.dumps({"conn_type": "sqlite", "host": f"{folder}/answers.db"})
            job["destination"] = llm.SQLTable("answers", conn_id="database", key="id")
        gc.collect()
        start = spent()
        with contextlib.redirect_stdout(io.StringIO()):
            RUNNERS[runner](job)
        return spent() - start


def cell(runner: str, feature: Job, rows: int, sources: Path) -> str:
    if runner == "Command line" and feature.get("output_type", str) is not str:
        return "No such flag"
    rows = int(rows * feature.get("share", 1))
    ten, many = (min(cpu_of(runner, feature, count, sources) for _ in range(2)) for count in (10, rows))
    return f"{ten * 1e3:.0f} ms, {(many - ten) / (rows - 10) * 1e6:.0f} µs"


def main(rows: int = 5_000) -> None:
    """Each cell has the CPU for ten rows, once all is imported, and for each further row."""
    with tempfile.TemporaryDirectory() as folder, remote("OpenAIStandIn", answers="features") as service:
        environment = os.environ | {
            "AIRFLOW_HOME": folder,
            "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR",
            "AIRFLOW_CONN_SERVICE": json.dumps(service.ask()["connection"]),
        }
        print(f"| Feature | {' | '.join(RUNNERS)} |\n|---|---|---|---|", flush=True)
        command, starts = [sys.executable, "-m", __spec__.name, folder, str(rows)], []
        for runner in RUNNERS:
            starts.append(subprocess.check_output([*command, runner], env=environment, text=True).split()[-1])
        print(f"| Ten rows in a new process, with imports | {' s | '.join(starts)} s |", flush=True)
        subprocess.run(command, env=environment, check=True)


if __name__ == "__main__":
    if sys.argv[3:]:
        cpu_of(sys.argv[3], {}, 10, Path(sys.argv[1]))
        print(f"{time.process_time():.1f}")
    else:
        for name, changes in FEATURES.items():
            cells = [cell(runner, changes, int(sys.argv[2]), Path(sys.argv[1])) for runner in RUNNERS]
            print(f"| {name} | {' | '.join(cells)} |", flush=True)
