"""A variant with a fallback is judged and priced over all of its steps."""

import json
import re
from datetime import timedelta

import pytest
from airflow.providers.common.compat.sdk import XComNotFound
from airflow.sdk import DAG
from airflow.sdk.log import mask_secret

from airflow_provider_llm import LLMError, LLMTableOperator, run_table
from airflow_provider_llm._core.contract.errors import Unreachable
from airflow_provider_llm._core.evaluation.program import in_words
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._ui.database import EvaluationTask
from airflow_provider_llm._ui.pages import cards_page
from airflow_provider_llm.testing import Reply
from tests import memory_service
from tests.core.evaluation.conftest import CHEAP, labelled, respond
from tests.harness import TaskInstance, execute, run_task
from tests.tab import Tab, task_of

LARGE = {"model": "memory:large", "prompt": "{{ row.text }}, with care", "prices": {"input": 10, "output": 50}}
CASCADE = {"cascade": CHEAP | {"fallback": [LARGE]}}


def small_fails(desk, reply):
    """On every tenth row. The fallback's prompt ends otherwise."""
    desk.service.respond = lambda call: reply if call.prompt.endswith("0") else respond(call)


def test_accuracy_tokens_and_projection_are_those_of_a_real_run(desk):
    small_fails(desk, Reply("No.", finish="refusal"))
    summary = desk.evaluate(labelled(40), variants=CASCADE)
    variant = summary["variants"]["cascade"]
    real = run_table(**desk.job(labelled(40), **CASCADE["cascade"], reuse=False)).receipt
    assert variant["accuracy"] == 1
    assert [variant[name] for name in ("input_tokens", "output_tokens", "sent", "projected_cost_usd")] == pytest.approx(
        [real[name] for name in ("input_tokens", "output_tokens", "sent", "cost_usd")]
    )
    assert "cascade: memory:small answered 36 of 40, then memory:large answered 4 of 4." in in_words(summary)


def next_task(desk, evaluation, names):
    """Runs a table task that takes these arguments from the evaluation's output."""
    evaluated, ti = TaskInstance("evaluate"), TaskInstance("triage")
    run_task(evaluation, evaluated, params={"size": "large"})
    # As in Airflow, an XCom that is None counts as missing.
    ti.xcom_pull = lambda key, default, **_: default if evaluated.xcoms.get(key) is None else evaluated.xcoms[key]

    def table():
        with DAG("support_tickets"):
            output = evaluation().output
            job = desk.job(labelled(40), destination=str(desk.folder / "table"))
            ti.task = LLMTableOperator(task_id="triage", **job | {name: output[name] for name in names})
        return ti.task

    return evaluated.xcoms, lambda: run_task(table, ti)


@pytest.mark.parametrize(("fails", "best", "answered"), [(True, "cascade", [36, 4]), (False, "alone", [40])])
def test_the_next_task_runs_the_winner_with_its_fallback(desk, fails, best, answered):
    if fails:
        small_fails(desk, Reply("No.", finish="refusal"))
    step = LARGE | {"model": "memory:{{ params.size }}", "batch_until": timedelta(hours=1)}
    variants = {"alone": CHEAP, "cascade": CHEAP | {"max_tokens": 30, "fallback": [step]}}
    evaluation = desk.task(labelled(200), variants=variants)
    xcoms, run = next_task(desk, evaluation, ("model", "rows_per_request", "fallback", "max_tokens", "options"))
    assert (xcoms["best"], xcoms["max_tokens"]) == (best, 30 if fails else 20)
    assert [(entry["model"], entry["prompt"]) for entry in xcoms["fallback"]] == [
        ("memory:large", LARGE["prompt"])
    ] * fails
    receipt = run()
    assert [each["counts"]["ok"] for each in receipt.get("steps", [receipt])] == answered


def test_the_winners_connection_is_handed_on_by_its_name(desk, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_OTHER", json.dumps({"conn_type": "generic", "password": "dummy-password-1"}))
    variants = {"cascade": CHEAP | {"conn_id": "other", "fallback": [LARGE | {"conn_id": "other"}]}}
    xcoms, run = next_task(desk, desk.task(labelled(6), variants=variants), ("model", "conn_id", "fallback"))
    assert (xcoms["conn_id"], xcoms["fallback"][0]["conn_id"], run()["counts"]["ok"]) == ("other", "other", 40)
    assert "dummy-password-1" not in json.dumps(xcoms)


@pytest.mark.parametrize(
    "unfit",
    [
        {"options": {"note": "Bearer dummy-secret-2"}},
        {"request_params": {"metadata": {"api_key": "dummy-secret-3"}}},
        {"prompt": lambda row: row["text"]},
    ],
)
def test_a_fallback_with_a_secret_or_a_function_is_not_handed_on_in_part(desk, caplog, unfit):
    mask_secret("dummy-secret-2")
    variants = {"cascade": CHEAP | {"fallback": [LARGE | unfit]}}
    xcoms, run = next_task(desk, desk.task(labelled(6), variants=variants), ("model", "fallback"))
    assert "dummy-secret" not in json.dumps(xcoms)
    assert "The winner's fallback is not handed on" in caplog.text
    with pytest.raises(XComNotFound, match="fallback"):
        run()
    assert desk.bought == 6


def test_a_step_is_projected_for_its_share_of_the_source(desk):
    small_fails(desk, Reply("No.", finish="refusal"))
    rows = labelled(1_000)[100:]  # all of one length
    variant = desk.evaluate(rows, variants=CASCADE, sample=90)["variants"]["cascade"]
    assert variant["steps"][1]["cost_usd"] > 0
    assert variant["projected_cost_usd"] == pytest.approx(10 * variant["cost_usd"])


def test_a_step_that_is_not_needed_adds_nothing_even_with_no_price(desk):
    variants = {"alone": CHEAP, "cascade": CHEAP | {"fallback": [{"model": "memory:unpriced"}]}}
    alone, cascade = desk.evaluate(labelled(6), variants=variants)["variants"].values()
    assert cascade["projected_cost_usd"] == alone["projected_cost_usd"] > 0


@pytest.mark.parametrize(("limit", "accuracy"), [(100, 1), (8, 0)])
def test_more_tokens_count_the_same_when_the_answers_are_reused(desk, limit, accuracy):
    desk.service.respond = lambda call: respond(call) + " " * 80
    variants = {"roomy": {"max_tokens": 100}, "grows": {"max_tokens": 5, "fallback": [{"max_tokens": limit}]}}
    first, again = (desk.evaluate(labelled(6), variants=variants)["variants"]["grows"] for _ in range(2))
    assert first["accuracy"] == again["accuracy"] == accuracy


def test_a_passing_fault_is_a_gap_only_if_no_step_mends_it(desk):
    desk.service.respond = lambda call: Reply(error=500) if "ticket 0" in call.prompt else respond(call)
    with pytest.raises(LLMError, match="1 row of cascade"):
        desk.evaluate(labelled(6), variants=CASCADE, max_rounds=1)
    small_fails(desk, Reply(error=500))
    assert desk.evaluate(labelled(6), variants=CASCADE, max_rounds=1)["variants"]["cascade"]["accuracy"] == 1


def test_a_fallback_is_not_judged_in_place_of_a_model_that_was_down(desk, monkeypatch):
    monkeypatch.setitem(memory_service.FAULTS, "down", Unreachable)
    monkeypatch.setattr(decisions, "OUTAGE_SECONDS", 0.1)
    memory_service.MemoryService(desk.service.now, respond).install(monkeypatch, "other")
    desk.service.fail_next("live", "down", times=100_000)
    with pytest.raises(LLMError, match="6 rows of default"):
        desk.evaluate(labelled(6), mode="live", fallback=[{"model": "other:large"}])


def test_an_estimate_gives_every_step(desk):
    summary = desk.evaluate(labelled(6), variants=CASCADE, estimate_only=True)
    assert [step["to_send"] for step in summary["variants"]["cascade"]["steps"]] == [6, 6]
    assert "memory:large would be sent 6 requests" in in_words(summary)
    assert desk.bought == 0


def test_a_fallback_that_reads_the_labels_is_pointed_out(desk):
    summary = desk.evaluate(labelled(6), fallback=[{"prompt": "{{ row.text }} {{ row.label }}"}])
    assert any("reads the labels" in warning for warning in summary["warnings"])


def test_a_variant_that_is_under_way_has_one_card_with_its_steps(desk):
    desk.service.hold()
    execute(desk.task(labelled(30), variants=CASCADE, deferrable=True), ti := desk.bench.ti)
    started = EvaluationTask(task_of(ti, "deferred"), ti.xcoms["llm_evaluation"], None)
    page = Tab(cards_page([], {"run_id": ti.run_id}, [started]))
    assert page.states == ["running"]
    steps = [(re.search(r"memory:\w+", row[0])[0], row[1]) for row in page.table_rows[1:3]]
    assert steps == [("memory:small", "running"), ("memory:large", "not begun")]


def test_the_first_step_is_asked_though_the_fallback_has_answered_as_a_variant_of_its_own(desk):
    desk.evaluate(labelled(10), variants={"large": LARGE})
    variants = {"large": LARGE, "cascade": CASCADE["cascade"] | {"prompt": "miss2 {{ row.text }}"}}
    assert desk.evaluate(labelled(10), variants=variants)["variants"]["cascade"]["accuracy"] == 0.5


def test_another_evaluation_buys_nothing_and_projects_the_same(desk):
    small_fails(desk, Reply("No.", finish="refusal"))
    first, again = (desk.evaluate(labelled(40), variants=CASCADE)["variants"]["cascade"] for _ in range(2))
    assert (again["sent"], again["projected_cost_usd"]) == (0, first["projected_cost_usd"])
