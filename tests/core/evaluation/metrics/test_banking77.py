"""Published answers of three real models, replayed."""

import csv
import json
from statistics import fmean, median
from types import SimpleNamespace
from typing import Literal

import pyarrow as pa
import pytest
from sklearn.metrics import precision_recall_fscore_support

from airflow_provider_llm import evaluate
from airflow_provider_llm._core.contract.prices import Price, PriceList
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.evaluation.projection import FullRun, Usage, projected_cost
from airflow_provider_llm._core.evaluation.sample import draw
from airflow_provider_llm._core.evaluation.verdict import judge
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.scratch import scratch_folder
from tests.core.evaluation.metrics.answers import variant

MODELS = {"gpt-label": 0.831, "gpt35-label_rep": 0.752, "gpt4-label_nonrep": 0.742}
Intent = Literal[tuple(range(77))]


@pytest.fixture
def file(reference):
    return reference / "labelled" / "banking77-gpt-test.csv"


@pytest.fixture
def rows(file):
    with file.open(newline="", encoding="utf-8") as stream:
        return [{name: v if name == "text" else int(v) for name, v in row.items()} for row in csv.DictReader(stream)]


@pytest.mark.slow
@pytest.mark.sweep
def test_the_published_accuracies_come_back(memory, file, rows):
    by_text = {row["text"]: row for row in rows}

    def replay(call):
        model, text = call.prompt.removesuffix("|").split(" ", 1)
        return json.dumps({"label": by_text[text][model]})

    memory.service.respond = replay
    job = {name: value for name, value in memory.arguments([]).items() if name not in ("task_id", "conn_id", "source")}
    variants = {model: {"prompt": model + " {{ row.text }}|"} for model in MODELS}
    summary = evaluate(file, **job, output_type=Intent, expected="label", variants=variants, sample=5_000).summary
    assert {model: round(each["accuracy"], 3) for model, each in summary["variants"].items()} == MODELS
    assert (summary["sample"], summary["best"]) == (3_080, "gpt-label")
    for model, each in summary["variants"].items():
        labels, answers = [row["label"] for row in rows], [row[model] for row in rows]  # some are no intent at all
        theirs = precision_recall_fscore_support(labels, answers, labels=range(77), zero_division=0)
        for name, column in zip(("precision", "recall", "f1", "support"), theirs, strict=True):
            assert [each["fields"]["answer"]["labels"][str(n)][name] for n in range(77)] == pytest.approx(list(column))


@pytest.mark.slow
def test_intervals_hold_the_truth_and_projections_come_near(rows):
    def usage(row):
        """The output varies with nothing that the projection can see."""
        tokens = {"input_tokens": 5 + len(row["text"].split()), "output_tokens": 2 + row["label"]}
        return Usage(len(row["text"]), [Result(status="ok", **tokens)])

    target = SimpleNamespace(target=SimpleNamespace(service="memory"))
    planned = SimpleNamespace(tariff=PriceList(live=Price.flat(2, 8), batch=Price.flat(1, 4)), settings=target)
    whole = FullRun(requests=len(rows), mean_size=fmean(usage(row).size for row in rows), live=False)
    cost = sum(result.input_tokens + 4 * result.output_tokens for row in rows for result in usage(row).results) / 1e6
    truths = {model: fmean(row[model] == row["label"] for row in rows) for model in MODELS}
    held, errors = dict.fromkeys(MODELS, 0), []
    with scratch_folder() as scratch:
        source = open_source(pa.Table.from_pylist(rows), needed=(), scratch=scratch, options=SourceOptions())
        for seed in range(1_000):
            with scratch_folder() as partitions:
                sample = draw(source, ["text"], "label", 200, seed, None, partitions).batch.table
            variants = {model: variant(sample[model].to_pylist(), Intent) for model in MODELS}
            for model, each in judge(sample, "label", variants, rows=len(rows)).summary["variants"].items():
                held[model] += each["interval"][0] <= truths[model] <= each["interval"][1]
            errors.append(abs(projected_cost(planned, whole, list(map(usage, sample.to_pylist()))) / cost - 1))
    print(f"held {held} of 1,000; median error {median(errors):.1%}")
    assert min(held.values()) >= 930
    assert median(errors) <= 0.1
