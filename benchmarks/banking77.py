"""What a fallback and packs save on Banking77, replaying the recorded answers of real models."""

from __future__ import annotations

import csv
import json
import os
import tempfile
import time
from pathlib import Path
from statistics import mean
from typing import Annotated, Any, Literal

import pytest
from pydantic import AfterValidator, ValidationInfo
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC

from airflow_provider_llm import run_table
from airflow_provider_llm.testing import Call
from tests.memory_service import MemoryService

CHEAP, BETTER = "gpt35-label_rep", "gpt-label"
CANDIDATES = 3


def read(name: str) -> list[dict[str, Any]]:
    file = Path(os.environ["LLM_REFERENCE_DATA"], "labelled", name)
    return list(csv.DictReader(file.read_text().splitlines(keepends=True)))


def recorded() -> list[dict[str, Any]]:
    """The test rows, with each label by its name."""
    rows, named = read("banking77-gpt-test.csv"), read("banking77-test.csv")
    names = {row["label"]: other["category"] for row, other in zip(rows, named, strict=True)}
    return [
        {key: names.get(value, "other") for key, value in row.items()} | {"text": row["text"].strip()} for row in rows
    ]


def is_a_candidate(label: str, info: ValidationInfo) -> str:
    if label not in info.context["row"]["candidates"]:
        raise ValueError("that is not among this row's candidates")
    return label


def fallback() -> None:
    """The check sees no test label: a row's candidates come from a classifier of the training texts."""
    rows, train = recorded(), read("banking77-train.csv")
    classifier = make_pipeline(TfidfVectorizer(), LinearSVC())
    classifier.fit([row["text"] for row in train], [row["category"] for row in train])
    scores = classifier.decision_function([row["text"] for row in rows])
    source = [
        {"text": row["text"], "candidates": classifier.classes_[own.argsort()[-CANDIDATES:]].tolist()}
        for row, own in zip(rows, scores, strict=True)
    ]
    by_text = {row["text"]: row for row in rows}
    cheap = MemoryService(time.time, lambda call: by_text[call.prompt][CHEAP])
    better = MemoryService(time.time, lambda call: by_text[call.prompt][BETTER])
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        table = run_table(
            source,
            prompt="{{ row.text }}",
            output_type=Annotated[str, AfterValidator(is_a_candidate)],
            model=cheap.install(patches, "cheap").model,
            max_rounds=1,  # a recording cannot be repaired
            fallback=[{"model": better.install(patches, "better").model, "output_type": str}],
            work_dir=folder,
        ).to_arrow()
    for column in (CHEAP, BETTER):
        print(f"{column} alone: {mean(row[column] == row['label'] for row in rows):.1%}, {len(by_text):,} calls")
    right = mean(answer == row["label"] for answer, row in zip(table["answer"].to_pylist(), rows, strict=True))
    print(f"With the fallback: {right:.1%}, {cheap.bill.total:,} and {better.bill.total:,} calls")


def packs() -> None:
    """A token is four bytes of a request's system text, schema and message, or of its reply."""
    small = [(row["text"], row[BETTER]) for row in recorded()]
    large = [
        (row["text"].strip(), row["category"]) for name in ("train", "test") for row in read(f"banking77-{name}.csv")
    ]
    for name, rows in (("Recorded GPT answers", small), ("People's labels", large)):
        (batch, cpu_alone), (packed, cpu_packed) = _bill(rows), _bill(rows, rows_per_request=20)
        predicted, _ = _bill(rows, rows_per_request=20, min_agreement=0.95)
        print(
            f"{name}, {len(rows):,} rows: packs cost {packed / batch:.1%} of the unpacked job, and with min_agreement "
            f"{predicted / (2 * batch):.1%} of one on-demand call a row. CPU a row: {cpu_packed / len(rows) * 1e6:.0f} "
            f"µs packed, and {cpu_alone / len(rows) * 1e6:.0f} alone."
        )


def _bill(rows: list[tuple[str, str]], **arguments: Any) -> tuple[float, float]:
    """In input tokens at the on-demand price, with output at eight times that, and the CPU seconds."""
    labels, bill = dict(rows), 0.0

    def respond(call: Call) -> str:
        nonlocal bill
        if "answers" in call.schema["properties"]:
            entries = [
                {"id": item["id"], "answer": {"label": labels[item["input"]]}} for item in json.loads(call.prompt)
            ]
            reply = json.dumps({"answers": entries})
        else:
            reply = json.dumps({"label": labels[call.prompt]})
        asked = len(f"{call.system}{json.dumps(call.schema)}{call.prompt}".encode())
        bill += (asked + 8 * len(reply)) / 4 * (0.5 if call.batch else 1)
        return reply

    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patches:
        service, began = MemoryService(time.time, respond).install(patches), time.process_time()
        run_table(
            [{"text": text} for text, _ in rows],
            system="What does this customer of a bank want?",
            prompt="{{ row.text }}",
            output_type=Literal[tuple(sorted(set(labels.values())))],
            model=service.model,
            work_dir=folder,
            **arguments,
        )
        return bill, time.process_time() - began
