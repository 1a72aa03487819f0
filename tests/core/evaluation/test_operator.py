"""LLMEvaluateOperator."""

import asyncio

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException
from airflow.sdk import DAG, task

from airflow_provider_llm import LLMEvaluateOperator, forget, purge, spend
from airflow_provider_llm._airflow import handle
from tests.airflow.serialized import stored
from tests.core.evaluation.conftest import CHEAP, SLOPPY, labelled
from tests.harness import TaskInstance, execute, fire, rebuilt, run_task

TWO = {"large": {}, "small": CHEAP}


def test_it_defers_with_all_jobs_in_flight_and_hands_on_the_winner(desk):
    variants = {"large": {"prompt": "Well? {{ row.text }}"}, "small": CHEAP | {"model": "memory:{{ params.size }}"}}
    make = desk.task(labelled(50), variants=variants, sample=30, min_accuracy=0.8, deferrable=True, max_requests=60)
    ti, context = TaskInstance("evaluate"), {"params": {"size": "tiny"}}
    desk.service.hold()
    execute(make, ti, **context)
    ti.retry()
    deferred = execute(make, ti, **context)
    assert [job.state for job in desk.service.jobs] == ["running"] * 2
    assert list(ti.xcoms["llm_evaluation"]["variants"]) == ["large", "small"]
    assert "ticket 1" not in str(deferred.trigger.serialize())
    desk.service.release()
    summary = execute(make, ti, fire(deferred.trigger), **context)
    assert (ti.xcoms["summary"], ti.xcoms["best"], ti.xcoms["model"]) == (summary, "small", "memory:tiny")
    assert (summary["rows"], desk.bought) == (50, 60)

    work_dir = desk.bench.work_dir
    assert spend(work_dir=work_dir, by=["task"])["rows"][0]["requests"] == 60
    forget("nobody", work_dir=work_dir)
    assert purge("0s", work_dir=work_dir)["damaged"] == list((work_dir / "runs").rglob("*.json")) == []


def test_a_wake_up_judges_the_sample_that_was_sent_and_only_the_same_variants(desk):
    desk.service.hold()
    deferred = execute(desk.task(labelled(5), variants=TWO, deferrable=True))
    desk.service.release()
    event = fire(deferred.trigger)
    del event["carried"]["inputs"]  # which stored triggers may lack
    with pytest.raises(AirflowException, match="variants have changed"):
        execute(desk.task(labelled(5), variants={"large": {}}, deferrable=True), event=event)
    summary = execute(desk.task(str(desk.folder / "gone.csv"), variants=TWO, deferrable=True), event=event)
    assert (summary["rows"], summary["best"], desk.bought) == (5, "small", 10)


def test_marking_it_failed_cancels_every_variants_job(desk, monkeypatch):
    desk.service.hold()
    deferred = execute(desk.task(labelled(5), variants=TWO, deferrable=True))
    monkeypatch.setattr(handle, "airflow_states", lambda task: ("failed", None))
    asyncio.run(rebuilt(deferred.trigger).on_kill())
    assert [job.state for job in desk.service.jobs] == ["cancelled"] * 2


def test_the_deadline_cancels_every_variants_job(desk):
    desk.service.hold()
    with pytest.raises(AirflowException, match="deadline"):
        run_task(desk.task(labelled(5), variants=TWO, deadline=0.5))
    assert [job.state for job in desk.service.jobs] == ["cancelled"] * 2


def test_a_failed_gate_is_not_retried_and_names_no_model(desk):
    ti = TaskInstance("evaluate")
    with pytest.raises(AirflowFailException, match="min_accuracy"):
        run_task(desk.task(labelled(10), min_accuracy=0.9, **SLOPPY), ti)
    assert (ti.xcoms["summary"]["best"], "model" in ti.xcoms) == (None, False)


def test_the_budget_outlasts_a_clear_with_other_variants(desk):
    ti, rows, other = TaskInstance("evaluate"), labelled(10), {"b": {"model": "memory:other"}}
    bound = run_task(desk.task(rows, variants=other, estimate_only=True), ti)["estimate"]["max_cost_usd"]
    spent = run_task(desk.task(rows, variants={"a": {}}, max_cost_usd=bound), ti)["variants"]["a"]["cost_usd"]
    ti.clear()
    with pytest.raises(AirflowFailException, match=r"has spent \$0.0*[1-9]"):
        run_task(desk.task(rows, variants=other, max_cost_usd=spent * 1.5), ti)
    assert desk.bought == 10


@pytest.mark.parametrize(
    "changes",
    [
        {"variants": {"a": {"model": "nowhere:x"}}},
        {"variants": {"a": {"prompt": "{{ row.text"}}},
        {"variants": {"a": {"mode": "bach"}}},
        {"variants": {"a": "openai:gpt-5"}},
        {"variants": ["a"]},
        {"min_accuracy": 0.9},
        {"sample": -1},
    ],
)
def test_what_can_never_work_is_refused_when_the_dag_is_parsed(changes):
    with pytest.raises(ValueError, match="Task t"):
        LLMEvaluateOperator(task_id="t", source="in", prompt="{{ row.text }}", **changes)


def test_variants_may_hold_functions_and_upstream_outputs():
    with DAG("d") as dag:
        model = task(lambda: "local:", task_id="choose")()
        variants = {"a": {"model": model, "prompt": lambda row: row.text}}
        plain = LLMEvaluateOperator(task_id="t", source="in", variants=variants)
        mapped = LLMEvaluateOperator.partial(task_id="m", variants=variants).expand(source=["in"])
    assert plain.upstream_task_ids == mapped.upstream_task_ids == {"choose"}
    assert " at 0x" not in stored(dag)
