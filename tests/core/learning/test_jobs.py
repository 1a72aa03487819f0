import json
import logging
import sqlite3
from collections import Counter
from contextlib import closing
from typing import Literal

import pyarrow.parquet as pq
import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, TaskDeferred
from pydantic import BaseModel, Field, model_validator

from airflow_provider_llm import (
    LLMBatchCreateOperator,
    LLMBatchResultsOperator,
    LLMBatchSensor,
    LLMTableOperator,
    SQLTable,
    forget,
    purge,
    spend,
)
from airflow_provider_llm._cli.main import main
from airflow_provider_llm.testing import Reply
from tests.core.learning.conftest import PREDICTING, TOPICS, Sorted, agreement, predicted, respond, table, truth
from tests.harness import TaskInstance, execute, fire, run_task


def examples(bench):
    return [row for file in bench.work_dir.rglob("examples-*") for row in pq.read_table(file).to_pylist()]


def test_most_rows_are_predicted_and_marked_as_such(bench):
    receipt = bench.day(table(1500))
    rows, billed = bench.rows, bench.service.bill.answers
    assert agreement(rows) >= receipt["prediction"]["bound"] >= 0.95
    assert {row["text"] for row in rows if not row["answer_predicted"]} == set(billed)
    assert (receipt["sent"], bench.billed_twice()) == (len(billed), 0)
    assert receipt["predicted"] == 1500 - len(billed) > 900
    assert receipt["prediction"]["rounds"] == len(bench.service.jobs) <= 4
    assert {(r["answer_status"], r["answer_model"], r["answer_cost_usd"]) for r in predicted(rows)} == {
        ("ok", "predicted:echo", 0)
    }
    saved = receipt["cost_usd"] / receipt["sent"] * receipt["predicted"]
    assert receipt["prediction"]["saved_usd"] == pytest.approx(saved)
    assert spend(work_dir=bench.work_dir)["total"]["prediction_saved_usd"] == pytest.approx(saved)
    assert {one["label"] for one in receipt["prediction"]["by_label"]} == {*TOPICS, "true", "false"}
    assert not list(bench.work_dir.rglob("study"))


def test_predictions_serve_the_same_or_a_looser_promise_and_no_other_run(bench):
    source = table(800)
    first, answers = bench.day(source), bench.column("answer")
    for promise in (0.95, 0.9):
        again = bench.day(source, min_agreement=promise)
        assert (again["sent"], again["predicted"], again["reused"]) == (0, first["predicted"], 800)
        assert bench.column("answer") == answers
    stricter = bench.day(source[:400], min_agreement=0.96)
    assert (stricter["predicted"], agreement(bench.rows)) == (0, 1)
    bench.day(source, min_agreement=None, reuse="any")
    assert "answer_predicted" not in bench.rows[0]
    bench.assert_billed_once(source)
    assert (bench.day(source)["predicted"], agreement(bench.rows)) == (0, 1)


def test_the_next_day_starts_from_the_classifier_and_counts_only_its_new_rows(bench):
    first = bench.day(table(1000))
    second = bench.day(table(1000) + table(1000, 1000))
    assert second["prediction"]["counted_rows"] == 1000
    assert second["prediction"]["rounds"] <= 2
    assert second["sent"] < first["sent"]
    assert agreement(bench.rows[1000:]) >= 0.95
    assert len(examples(bench)) == first["sent"] + second["sent"]


def test_drift_costs_money_and_not_the_promise(bench):
    bench.day(table(1000))
    assert bench.day(table(1000, 1000, turned=1))["prediction"]["rounds"] <= 2
    assert agreement(bench.rows) >= 0.95


def test_answers_that_were_bought_without_it_train_the_first_classifier(bench):
    bench.day(table(400), min_agreement=None)
    receipt = bench.day(table(400) + table(800, 400))
    assert receipt["prediction"]["rounds"] <= 2
    assert receipt["predicted"] > 500


def test_another_models_answers_never_train_it(bench):
    bench.day(table(400), min_agreement=None, model="memory:old")
    receipt = bench.day(table(400) + table(800, 400), reuse="any")
    assert (receipt["reused"], len(examples(bench))) == (400, receipt["sent"])


@pytest.mark.parametrize(
    ("source", "why", "jobs"), [(table(80), "too few new requests", 1), (table(800, noise=50), "cannot tell", 3)]
)
def test_a_small_or_unlearnable_table_goes_to_the_model_once(bench, caplog, source, why, jobs):
    receipt = bench.day(source)
    bench.assert_billed_once(source)
    assert (receipt["predicted"], len(bench.service.jobs)) == (0, jobs)
    assert why in caplog.text
    assert why in receipt["prediction"]["unused"]


def test_a_text_that_repeats_weighs_as_often_as_it_occurs(bench):
    misleading = table(1, 5000, noise=0, turned=1)
    source = table(1500) + misleading * 300
    assert bench.day(source)["prediction"]["counted_rows"] == 1800
    assert agreement(bench.rows) >= 0.95
    assert bench.billed_twice() == 0


class Kind(BaseModel):
    kind: Literal["usual", "rare"] = Field(alias="Kind")


@pytest.mark.parametrize("rare", ['{"Kind": "rare"}', Reply("No.", finish="refusal")])
def test_a_label_that_cannot_be_learnt_keeps_most_of_its_rows(bench, rare):
    bench.service.respond = lambda call: '{"Kind": "usual"}' if int(call.prompt.split()[0]) % 15 else rare
    made = bench.day(table(3000), output_type=Kind, min_agreement=0.85, max_failed_fraction=1)["prediction"]
    assert sum(not row["answer_predicted"] for row in bench.rows[::15]) > 100
    assert all(2 * one["agreed"] >= one["rows"] for one in made["by_label"])
    assert ("refused" if isinstance(rare, Reply) else "rare") in str([made["by_label"], made["unused"]])


def test_a_label_with_few_sampled_rows_is_warned_of_by_each_run_that_uses_the_predictions(bench, caplog):
    bench.service.respond = lambda call: json.dumps({"Kind": "usual" if int(call.prompt.split()[0]) % 70 else "rare"})
    source, job = table(3000), {"output_type": Kind, "min_agreement": 0.92}
    first = bench.day(source, **job)["prediction"]
    assert [(one["label"], one["agreed"]) for one in first["vanishing"]] == [("rare", 0)]
    caplog.clear()
    again, findings = bench.day(source[:500], **job)["prediction"], ("sample_agreement", "by_label", "vanishing")
    assert [again[name] for name in findings] == [first[name] for name in findings]
    assert (again["counted_rows"], again["bound"], "Kind=rare" in caplog.text) == (0, first["bound"], True)
    assert bench.day(source + table(20, 3000), **job)["prediction"]["bound"] == first["bound"] < 1


def test_an_answer_that_output_type_rejects_is_never_predicted(bench):
    class Checked(Sorted):
        @model_validator(mode="after")
        def returns_can_wait(self):
            assert not (self.topic == "returns" and self.urgent)
            return self

    bench.day(table(1500, noise=0.1), output_type=Checked, max_failed_fraction=1, max_rounds=1)
    assert {row["answer_status"] for row in predicted(bench.rows)} == {"ok"}
    assert {"topic": "returns", "urgent": True} not in bench.column("answer")


def test_rows_that_the_model_fails_on_count_as_disagreements(bench):
    bench.service.respond = lambda c: respond(c) if int(c.prompt.split()[0]) % 3 else Reply("", finish="refusal")
    assert bench.day(table(900, noise=0.1), max_failed_fraction=1)["predicted"] == 0


def test_one_predicts_nothing_and_needs_no_features(bench):
    source = table(300)
    bench.day(source, min_agreement=1, embedding_column="absent")
    bench.assert_billed_once(source)
    assert set(bench.column("answer_predicted")) == {False}


def test_a_deferred_task_that_is_retried_in_another_order_at_every_round_pays_for_the_same_rows(bench):
    source = table(900)
    clean = bench.day(source, reuse_scope="clean")
    billed, task = Counter(bench.service.bill.answers), bench.task(source, **PREDICTING, deferrable=True)
    bench.service.job_seconds, ti, deferrals = 0.2, TaskInstance("triage", run_id="bad day"), 0
    while isinstance(result := execute(task, ti), TaskDeferred):
        fire(result.trigger)
        ti.retry()
        deferrals += 1
        task = bench.task(source[deferrals:] + source[:deferrals], **PREDICTING, deferrable=True)
    assert deferrals == clean["prediction"]["rounds"]
    assert bench.service.bill.answers - billed == billed
    assert (result["predicted"], result["prediction"]["counted_rows"]) == (clean["predicted"], 900)


def test_two_runs_side_by_side_pay_once(bench):
    bench.service.job_seconds, task = 0.1, bench.task(table(900), **PREDICTING, deferrable=True)
    runs = {name: (TaskInstance("triage", run_id=name), None) for name in "ab"}
    while runs:
        for name, (ti, waiting) in list(runs.items()):
            result = execute(task, ti, waiting and fire(waiting.trigger))
            runs[name] = ti, result
            if not isinstance(result, TaskDeferred):
                assert result["predicted"] > 450
                del runs[name]
    assert bench.billed_twice() == 0


def test_a_cap_stops_the_round_that_could_pass_it_and_a_higher_one_goes_on(bench):
    source = table(900)
    whole = bench.day(source, reuse_scope="clean")["sent"]
    with pytest.raises(AirflowFailException, match="more than max_requests=150"):
        bench.day(source, max_requests=150)
    assert 0 < bench.service.bill.answers.total() - whole <= 150
    bench.ti.clear()
    assert bench.run(source, **PREDICTING)["prediction"]["counted_rows"] == 900
    assert bench.service.bill.answers.total() == 2 * whole


def test_an_estimate_gives_the_cost_of_every_row(bench, caplog):
    caplog.set_level(logging.INFO)
    assert bench.day(table(500), estimate_only=True)["estimate"]["to_send"] == 500
    assert "buying every row" in caplog.text
    assert not bench.work_dir.exists()


def test_forget_and_purge_reach_the_examples_and_the_predictions(bench):
    source = [row | {"customer": row["id"] % 2} for row in table(800)]
    bench.day(source, subject_column="customer")
    theirs = sum(row["customer"] and not row["answer_predicted"] for row in bench.rows)
    before = len(examples(bench))
    assert forget("1", work_dir=str(bench.work_dir))["answers"] == 400
    assert len(examples(bench)) == before - theirs
    assert bench.day(source[::2], subject_column="customer")["sent"] == 0
    purge("0d", work_dir=bench.work_dir)
    assert not examples(bench)


def test_a_table_in_a_database_loses_the_mark_when_the_real_answer_comes(bench, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_SQLITE", json.dumps({"conn_type": "sqlite", "host": str(tmp_path / "db")}))
    source, destination = table(600), SQLTable("sorted", conn_id="sqlite", key="id")

    def marked():
        with closing(sqlite3.connect(tmp_path / "db")) as connection:
            return connection.execute("SELECT SUM(answer_predicted) FROM sorted").fetchone()[0]

    assert bench.day(source, destination=destination)["predicted"] == marked() > 0
    bench.day(source, destination=destination, min_agreement=None)
    assert marked() == 0


def test_the_steps_as_separate_tasks_go_through_every_round(bench):
    arguments = bench.arguments(table(900), **PREDICTING)
    job = run_task(lambda: LLMBatchCreateOperator(**arguments), bench.ti)
    run_task(lambda: LLMBatchSensor(task_id="wait", job=job, output_type=Sorted, poke_interval=0.01))
    last = {"task_id": "results", "job": job, "output_type": Sorted, "destination": str(bench.destination)}
    assert run_task(lambda: LLMBatchResultsOperator(**last))["predicted"] == len(predicted(bench.rows)) > 450
    assert agreement(bench.rows) >= 0.95


class Explained(Sorted):
    reason: str


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"output_type": Explained}, "Not closed: 'reason'"),
        ({"output_type": str}, "Not closed: the answer"),
        ({"file_columns": ["scan"]}, "attachments"),
        ({"min_agreement": 0.49}, "0.5"),
        ({"min_agreement": 95}, "less than or equal to 1"),
        ({"min_agreement": float("nan")}, "min_agreement"),
    ],
)
def test_what_can_never_be_predicted_is_refused_when_the_dag_is_parsed(bench, changes, reason):
    with pytest.raises(Exception, match=reason):
        LLMTableOperator(**bench.arguments([], **PREDICTING | changes))


@pytest.mark.parametrize(
    ("last", "changes", "reason"),
    [
        ({}, {"embedding_column": "absent"}, "not among the columns"),
        ({}, {"embedding_column": "text"}, "a list of numbers"),
        ({"vector": [1.0]}, {}, "not all of one length"),
        ({"answer_predicted": 1}, {}, "like one that this task adds"),
        (
            {},
            {"prompt": lambda row: [{"role": r, "content": "a"} for r in ("user", "assistant", "user")]},
            "plain text",
        ),
    ],
)
def test_rows_that_cannot_be_predicted_are_refused_before_anything_is_sent(bench, last, changes, reason):
    source = table(300)
    source[-1] |= last
    with pytest.raises(AirflowException, match=reason):
        run_task(bench.task(source, **PREDICTING | changes))
    assert not bench.service.bill.answers


def test_the_command_line_takes_labels_and_embeddings_in_a_csv_file(bench, tmp_path, capsys):
    bench.service.respond = lambda call: json.dumps({"label": truth(call.prompt)["topic"]})
    lines = [f'{row["text"]},"{row["vector"] if row["id"] % 100 else ""}"' for row in table(800)]
    (tmp_path / "in.csv").write_text("\n".join(["text,Vector", *lines]))
    flags = f"--destination {bench.destination} --work-dir {bench.work_dir} --model memory:echo --min-agreement 0.9"
    more = ["--embedding-column", "vector", "--choices", ",".join(TOPICS), "--prompt", "{{ row.text }}"]
    assert not main(["run", str(tmp_path / "in.csv"), *flags.split(), *more])
    assert f"Predicted: {len(predicted(bench.rows))} of 800 new rows" in capsys.readouterr().out
    assert sum(row["answer"] == truth(row["text"])["topic"] for row in bench.rows) >= 720
