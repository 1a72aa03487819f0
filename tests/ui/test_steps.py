"""A task with a fallback has one card, with a line for each step."""

import json
import re
import time
from datetime import UTC, datetime, timedelta
from types import SimpleNamespace
from typing import Annotated, Literal

import pytest
from airflow.sdk import DAG, task
from pydantic import AfterValidator

from airflow_provider_llm import purge, spend
from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm._core.contract.errors import Unreachable
from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.progress import ProgressWriter
from airflow_provider_llm._core.status.account import packing_in_words
from airflow_provider_llm._ui.pages import history_page
from airflow_provider_llm.testing import Reply
from tests import memory_service
from tests.harness import MINUTE, execute, fire, run_task, tickets
from tests.memory_service import MemoryBackend, MemoryService
from tests.tab import Tab, next_try, tab, task_of

DEAR = [{"model": "dear:large", "prices": {"input": 1_000, "output": 5_000}}]


@pytest.fixture
def dear(memory, monkeypatch):
    memory.service.respond = lambda call: Reply("No.", finish="refusal") if call.prompt.endswith("0") else "small"
    return MemoryService(time.time, lambda call: "large").install(monkeypatch, "dear")


def lines(page):
    return [row for row in page.table_rows if row[0].startswith(("First choice", "Fallback"))]


def test_the_card_follows_each_step_and_ends_with_the_receipts_figures(memory, dear):
    memory.service.hold(), dear.hold()
    make = memory.task(tickets(30) * 2, fallback=DEAR, deferrable=True)
    deferred = execute(make, memory.ti)
    page = tab(task_of(memory.ti, "deferred"))
    assert [line[1:3] for line in lines(page)] == [["running", "60 30 distinct"], ["not begun", ""]]

    memory.service.release()
    deferred = execute(make, memory.ti, fire(deferred.trigger))
    page = tab(task_of(memory.ti, "deferred"))
    assert (page.states, page["Answered", "Failed", "Requests sent"]) == (["running"], ("27", "0", "33"))
    assert "27 of 30 distinct rows done" in page.text
    assert "not checked" not in page.text
    assert [line[1:6] for line in lines(page)] == [
        ["finished", "60 30 distinct", "27", "3", "30"],
        ["running", "6 3 distinct", "0", "0", "3"],
    ]
    assert [row[1] for row in page.table_rows[-2:]] == ["Fallback 1", "First choice"]  # the jobs, open ones first

    dear.release()
    receipt = execute(make, memory.ti, fire(deferred.trigger))
    page = tab(task_of(memory.ti))
    assert (page.states, page["Answered", "Cost"]) == (["finished"], ("60", dollars(receipt["cost_usd"])))
    first, second = (dollars(step["cost_usd"]) for step in receipt["steps"])
    assert lines(page) == [
        ["First choice memory:echo", "finished", "60", "54", "6", "30", first],
        ["Fallback 1 dear:large", "finished", "6", "6", "0", "3", second],
    ]
    assert f"Step 2:  dear:large answered 6 of 6 rows: 3 requests, costing {second}." in summary(receipt)


def test_a_step_that_a_later_try_drops_still_counts_in_the_cost(memory, dear):
    paid = memory.run(tickets(30), fallback=DEAR)["cost_usd"]
    next_try(memory.ti)
    memory.run(tickets(30), max_failed_fraction=1)
    page = tab(task_of(memory.ti))
    assert (lines(page), page["Failed", "Cost of all tries"]) == ([], ("3", dollars(paid)))


def test_a_step_with_no_price_makes_the_cost_a_least_one(memory, dear, monkeypatch):
    monkeypatch.setattr(MemoryBackend, "list_price", lambda self: None)
    receipt = memory.run(tickets(30), fallback=DEAR)
    least = f"at least {dollars(receipt['steps'][1]['cost_usd'])}"
    assert tab(task_of(memory.ti))["Cost"] == Tab(history_page([task_of(memory.ti)])).table_rows[1][3] == least


def test_spend_and_purge_count_each_answer_and_each_run_once(memory, dear):
    paid = memory.run(tickets(30), fallback=DEAR)["cost_usd"]
    memory.next_day()
    memory.run(tickets(30), fallback=DEAR)
    before = spend(work_dir=memory.work_dir, by="model")
    assert [(row["model"], row["requests"]) for row in before["rows"]] == [("dear:large", 3), ("memory:echo", 30)]
    assert (before["total_usd"], before["total"]["reused"]) == (pytest.approx(paid), 30)
    memory.next_day()
    memory.service.hold()
    execute(memory.task(tickets(60), fallback=DEAR, deferrable=True), memory.ti)
    report = purge(timedelta(0), work_dir=memory.work_dir)
    assert (report["runs"], len(report["in_use"])) == (2, 1)
    assert spend(work_dir=memory.work_dir, by="model")["rows"] == before["rows"]


def test_an_outage_is_told_while_it_is_waited_out_and_afterwards(memory, dear, monkeypatch):
    monkeypatch.setitem(memory_service.FAULTS, "down", Unreachable)
    memory.service.fail_next("live", "down", times=100_000)
    execute(memory.task(tickets(5), fallback=DEAR, mode="live", deferrable=True), memory.ti)
    page = tab(task_of(memory.ti, "deferred"))
    assert (page.states, page["Failed"]) == (["waiting"], "0")
    assert "Waiting: memory:echo has given no answer since" in page.text
    monkeypatch.setattr(decisions, "OUTAGE_SECONDS", 0)
    memory.run(tickets(5), fallback=DEAR, mode="live")
    assert "memory:echo was down, so its rows went to the fallback." in tab(task_of(memory.ti)).text


def test_leaving_batch_is_told(memory):
    memory.service.hold()
    memory.let_a_minute_pass(after_polls=2)
    memory.run(tickets(30), batch_until=MINUTE)
    assert "What had no answer by then went on demand." in tab(task_of(memory.ti)).text


def polled(memory, status, done):
    folder = task_of(memory.ti).handle.run_folder()
    [job] = Ledger(folder, time.time).refresh().running_jobs
    ProgressWriter(lambda: folder)([SimpleNamespace(id=job, status=status, native_status="", succeeded=done, failed=0)])


def test_leaving_batch_is_told_ahead_and_needs_no_other_try(memory):
    memory.service.hold()
    execute(memory.task(tickets(30), batch_until=timedelta(minutes=90), deferrable=True), memory.ti)
    assert re.search(r"Goes on demand in 1 h \d+ min · Times out in 7 days", tab(task_of(memory.ti, "deferred")).text)

    polled(memory, BatchStatus.CANCELLED, 7)
    assert "are kept. The task is about to collect them" in tab(task_of(memory.ti, "deferred")).text
    assert "are kept. The next try collects them" in tab(task_of(memory.ti, "failed")).text


def test_what_a_service_counts_as_done_is_not_passed_off_as_checked(memory, dear):
    memory.service.hold()
    execute(memory.task(tickets(30), fallback=DEAR, deferrable=True), memory.ti)
    polled(memory, BatchStatus.IN_PROGRESS, 12)
    assert "Answered 12 12 not checked yet" in tab(task_of(memory.ti, "deferred")).text


def test_a_runs_totals_count_the_rows_that_were_never_sent(memory):
    memory.run(tickets(3))
    done = task_of(memory.ti)
    memory.ti.task_id = "capped"
    with pytest.raises(Exception, match="Nothing was sent"):
        memory.run(tickets(30), task_id="capped", max_requests=1)
    assert tab(done, task_of(memory.ti, "failed"))["Total rows", "Total failed", "Not done"] == ("33", "0", "30")


def test_the_shared_budget_is_named(memory):
    memory.run(tickets(3), budget={"name": "team", "usd": 1_000})
    assert "It draws on the shared budget team" in tab(task_of(memory.ti)).text


@pytest.mark.parametrize("first", [1, 10])
def test_the_packs_of_every_step_count(memory, dear, first):
    def label_all(call):
        return json.dumps({"answers": [{"id": row["id"], "answer": {"label": "a"}} for row in json.loads(call.prompt)]})

    memory.service.respond, dear.respond = lambda call: Reply("No.", finish="refusal"), label_all
    fallback = [DEAR[0] | {"rows_per_request": 20}]
    receipt = memory.run(tickets(20), output_type=Literal["a", "b"], rows_per_request=first, fallback=fallback)
    each = [step["packing"] for step in receipt["steps"] if step["packing"]]
    assert each[-1]["packs"] == 1
    for name in ("packs", "asked_again", "saved_usd"):
        assert receipt["packing"][name] == pytest.approx(sum(one[name] for one in each))
    assert f"Packing: {packing_in_words(receipt)}." in tab(task_of(memory.ti)).text


def test_a_steps_cost_says_when_it_is_of_all_tries(memory, dear):
    memory.run(tickets(30), fallback=DEAR)
    assert tab(task_of(memory.ti)).table_rows[0][-1] == "Cost"
    next_try(memory.ti)
    memory.run(tickets(30), fallback=DEAR)
    assert tab(task_of(memory.ti)).table_rows[0][-1] == "Cost of all tries"


def never(answer):
    raise ValueError(f"<b>{answer} is not in the text")


def test_a_trial_of_repair_is_told_and_failed_rows_have_the_validators_words(memory):
    memory.service.respond, memory.service.job_seconds = lambda call: '{"value": 7}', 0.05
    job = {"output_type": Annotated[int, AfterValidator(never)], "mode": "batch", "max_failed_fraction": 1}
    make = memory.task(tickets(60), deferrable=True, **job)
    event = fire(execute(make, memory.ti).trigger)
    memory.service.hold()
    execute(make, memory.ti, event)
    page = tab(task_of(memory.ti, "deferred"))
    assert "a repair is being tried on 20 rows before it is bought for 40 more" in page.text
    assert (page["Failed"], "Requests sent 60 and 20 again" in page.text) == ("0", True)
    memory.service.release()
    receipt = memory.run(tickets(60), **job)
    page = tab(task_of(memory.ti))
    assert f"Requests sent {receipt['sent']} and {receipt['resent']} again" in page.text
    assert "mended too few" in page.text
    assert "&lt;b&gt;7 is not in the text" in page.html


def test_the_decorator_renders_fallback_and_batch_until(memory, dear):
    def make():
        entry = {"model": "{{ 'dear' }}:large", "prompt": "{{ ds }} {{ row.text }}"}
        late = "{{ '" + datetime.now(UTC).isoformat() + "' }}"
        arguments = memory.arguments(None, fallback=[entry], batch_until=late, destination=str(memory.folder / "out"))
        del arguments["source"]
        with DAG("d"):
            return task.llm_table(**arguments)(lambda: tickets(10))().operator

    assert run_task(make)["counts"]["ok"] == 10
    assert (list(dear.bill.answers), memory.service.bill.live) == (["2026-01-01 ticket 0"], 10)
