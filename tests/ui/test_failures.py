"""The tab tells the truth when a task is stopped, retried, cleared or refused."""

import shutil
import threading
from dataclasses import replace
from urllib.parse import parse_qsl

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException
from airflow.sdk import DAG

from airflow_provider_llm import (
    GPUShapeSelectOperator,
    LLMBatchCreateOperator,
    LLMBatchSensor,
    LLMEvaluateOperator,
    spend,
)
from airflow_provider_llm._airflow import handle as stopping
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._core.output.sink import Sink
from airflow_provider_llm._core.run import live_worker
from airflow_provider_llm._ui import records
from airflow_provider_llm._ui import records as patience
from airflow_provider_llm._ui.pages import failures_page, history_page
from airflow_provider_llm.testing import Reply
from tests.harness import TaskInstance, Triage, execute, fire, rebuilt, run_task, tickets
from tests.memory_service import MemoryBackend
from tests.tab import Tab, next_try, tab, task_of

FAILURES = (AirflowException, AirflowFailException)


def fails(bench, source, **changes):
    with pytest.raises(FAILURES) as failure:
        bench.run(source, **changes)
    return str(failure.value)


def refuse_below(bench, count):
    bench.service.respond = lambda call: Reply(error=400, message="Too long.") if number(call) < count else "fine"


def number(call):
    return int(call.prompt.split()[-1])


def spent(bench):
    return dollars(spend(work_dir=str(bench.work_dir))["total_usd"])


def mark_failed(bench, monkeypatch, **changes):
    bench.service.hold(answered=53)
    trigger = execute(bench.task(tickets(300), deferrable=True, **changes), bench.ti).trigger
    monkeypatch.setattr(stopping, "airflow_states", lambda task: ("failed", None))
    rebuilt(trigger)._after_kill()
    return tab(task_of(bench.ti, "failed"))


def test_a_task_that_is_marked_failed_shows_its_job_as_cancelled(memory, monkeypatch):
    shown = mark_failed(memory, monkeypatch)
    assert "The job was cancelled, and its answers are kept." in shown.text
    assert ["job-0", "cancelled", "at least 53 of 300"] in [row[:3] for row in shown.table_rows]
    assert [claim for claim in ("last seen", "under way", "may still be running") if claim in shown.text] == []

    next_try(memory.ti)
    memory.service.release()
    memory.run(tickets(300))
    shown = tab(task_of(memory.ti))
    assert (shown["Reused"], shown["Cost of all tries"], "cancelled" in shown.text) == ("53", spent(memory), False)


@pytest.mark.parametrize(
    ("status", "said", "done"),
    [("completed", "has completed", "300 of 300"), ("cancelling", "was asked to stop", "at least 53 of 300")],
)
def test_a_job_that_outran_its_cancellation_is_not_said_to_be_cancelled(memory, monkeypatch, status, said, done):
    def get(self, job_id, real=MemoryBackend.get):
        job = real(self, job_id)
        return replace(job, status=BatchStatus(status)) if asked and not job.status.ended else job

    asked = []
    monkeypatch.setattr(MemoryBackend, "get", get)
    monkeypatch.setattr(
        MemoryBackend, "cancel", lambda *_: asked.append(status == "completed" and memory.service.release())
    )
    shown = mark_failed(memory, monkeypatch)
    assert f"The job {said}, and its answers are kept." in shown.text
    assert ["job-0", status, done] in [row[:3] for row in shown.table_rows]
    assert [claim for claim in ("cancelled", "last seen", "may still be running") if claim in shown.text] == []


def test_a_job_that_completed_before_its_task_woke_is_not_said_to_run(memory):
    memory.service.hold()
    trigger = execute(memory.task(tickets(5), deferrable=True), memory.ti).trigger
    memory.service.release()
    fire(trigger)
    shown = tab(task_of(memory.ti, "failed")).text
    assert ("The job has completed" in shown, "may still be running" in shown) == (True, False)


@pytest.mark.parametrize("refusing", [False, True])
def test_a_job_that_was_not_cancelled_is_not_said_to_be(memory, monkeypatch, refusing):
    memory.service.fail_next("cancel", "denied")
    shown = mark_failed(memory, monkeypatch, cancel_on_kill=refusing)
    assert ("1 job may still be running" in shown.text, "under way" in shown.text) == (True, True)
    assert "was cancelled" not in shown.text


def test_failures_stay_failures_when_the_task_is_retried(memory):
    refuse_below(memory, 20)
    for _ in range(2):
        fails(memory, tickets(200))
        shown = tab(task_of(memory.ti, "failed"))
        assert shown["Answered", "Failed"] == ("180", "20")
        assert "More rows failed than max_failed_fraction" in shown.text
        next_try(memory.ti, cleared=False)
    assert shown["Reused", "Cost of this try"] == ("200", "$0.00")


def test_rows_that_repeat_or_are_reused_count_by_their_outcome(memory):
    refuse_below(memory, 2)
    memory.run(tickets(20) * 10, max_failed_fraction=1)
    assert tab(task_of(memory.ti))["Answered", "Failed"] == ("180", "20")

    memory.next_day()
    memory.service.hold()
    execute(memory.task(tickets(25) * 10, deferrable=True), memory.ti)
    shown = tab(task_of(memory.ti, "deferred"))
    assert shown["Answered", "Failed", "Reused"] == ("18", "2", "20")
    assert ("20 of 25 distinct rows done" in shown.text, "225 more rows repeat" in shown.text) == (True, True)


def test_a_job_that_is_cancelled_at_the_service_counts_what_it_answered(memory):
    refuse_below(memory, 3)
    memory.service.end_next("cancelled", answered=53)
    fails(memory, tickets(300))
    shown = tab(task_of(memory.ti, "failed"))
    assert "17% · 53 of 300 rows done" in shown.text
    assert shown["Answered", "Failed", "Cost"] == ("50", "3", spent(memory))
    assert ["job-0", "cancelled", "53 of 300"] in [row[:3] for row in shown.table_rows]


def test_what_an_expired_job_left_is_open_again(memory):
    memory.service.end_next("expired", answered=53)
    memory.service.job_seconds = 0.05
    make = memory.task(tickets(300), deferrable=True)
    event = fire(execute(make, memory.ti).trigger)
    memory.service.hold()
    execute(make, memory.ti, event)
    shown = tab(task_of(memory.ti, "deferred"))
    assert (shown["Answered", "Failed"], "Round 2" in shown.text) == (("53", "0"), True)


def test_a_worker_that_stopped_in_good_order_shows_what_it_saved(memory):
    task = memory.task(tickets(200), mode="live", concurrency=1)()
    memory.service.respond = lambda call: (number(call) == 30 and task._on_sigterm()) or "fine"
    with pytest.raises(FAILURES):
        run_task(lambda: task, memory.ti)
    shown = tab(task_of(memory.ti, "up_for_retry"))
    assert 30 < memory.service.bill.live < 200
    assert shown["Answered", "Cost"] == (str(memory.service.bill.live), spent(memory))


def test_the_log_never_counts_more_requests_than_its_round_has(memory):
    execute(lambda: LLMBatchCreateOperator(**memory.arguments(tickets(3), mode="live")), memory.ti)
    [part] = Handle(**memory.ti.xcoms["llm_run"]).open().space.state.parts.values()
    assert part.collected  # as when another worker has taken it for dead, and closed it
    assert live_worker.round_progress(part, 2) == (2, 3)


def test_a_cleared_task_shows_this_try_beside_the_total(memory):
    cost = dollars(memory.run(tickets(200))["cost_usd"])
    assert tab(task_of(memory.ti))["Cost"] == cost
    for _ in range(2):
        next_try(memory.ti)
        memory.run(tickets(200))
    shown = tab(task_of(memory.ti))
    assert shown["Cost of this try", "Cost of all tries"] == ("$0.00", cost)
    assert f"Try 1: {cost}. Try 2: $0.00. Try 3: $0.00." in shown.text


def test_what_a_run_spent_stays_in_the_chart_whatever_follows(memory):
    def charted(state):
        [_, run] = Tab(history_page([task_of(memory.ti, state)])).table_rows
        return run[3]

    memory.service.end_next("cancelled", answered=53)
    fails(memory, tickets(300))
    assert charted("failed") == spent(memory) != "$0.00"
    next_try(memory.ti)
    fails(memory, "missing.csv")
    assert charted("failed") == spent(memory)
    shown = tab(task_of(memory.ti, "failed"))
    assert ("missing.csv" in shown.text, "an earlier try" in shown.text) == (True, True)
    assert shown["Cost of this try"] == "$0.00"

    next_try(memory.ti)
    memory.run(tickets(300))
    whole = spent(memory)
    assert charted(None) == charted("success") == whole
    shutil.rmtree(memory.work_dir)
    assert charted(None) == charted("success") == whole


def test_a_create_task_is_running_while_its_sensor_is_deferred(memory):
    memory.service.hold()
    create, sensor = TaskInstance("create"), TaskInstance("wait")
    job = execute(lambda: LLMBatchCreateOperator(**memory.arguments(tickets(5), task_id="create")), create)
    assert tab(task_of(create), task_id="create").states == ["unattended"]
    execute(lambda: LLMBatchSensor(task_id="wait", job=job, deferrable=True), sensor)
    memory.service.release()
    memory.run(tickets(1))
    shown = tab(task_of(create), task_of(sensor, "deferred"), task_of(memory.ti), task_id="create")
    assert (shown.states, "No task is following" in shown.text) == (["running"], False)


@pytest.mark.parametrize(
    ("source", "changes"),
    [("missing.csv", {}), (tickets(1), {"prompt": "{{ row.nope }}"}), (tickets(1), {"mode": "{{ 'bach' }}"})],
)
def test_a_task_that_fails_on_its_input_shows_the_reason(memory, source, changes):
    reason = fails(memory, source, **changes)
    shown = tab(task_of(memory.ti, "failed"))
    assert (shown.states, " ".join(reason.split()) in shown.text) == (["failed"], True)


@pytest.mark.parametrize(
    ("changes", "reason"),
    [
        ({"model": "{{ nope.model }}"}, "The template in model could not be rendered. UndefinedError: 'nope' is undef"),
        ({"destination": "{{ ds"}, "The template in destination could not be rendered. TemplateSyntaxError"),
        ({"model": "{{ ds.index('private') }}"}, "could not be rendered. ValueError was raised."),
        ({"model": "{{ 'nowhere' }}:model"}, "nowhere"),
    ],
)
def test_a_task_that_fails_on_a_template_says_why_and_keeps_its_earlier_cost(memory, changes, reason):
    def failed():
        with pytest.raises(Exception):  # noqa: B017, PT011
            run_task(in_a_dag(memory.task(tickets(1), **changes)), memory.ti)
        shown = tab(task_of(memory.ti, "failed"), task_id="triage")
        assert (shown.states, reason in shown.text) == (["failed"], True)
        return Tab(history_page([task_of(memory.ti, "failed")])).table_rows[1][3]

    assert failed() == "$0.00"
    cleared = tab(task_of(memory.ti, None))
    assert (cleared.states, reason in cleared.text) == (["queued"], False)
    next_try(memory.ti)
    memory.run(tickets(1))
    next_try(memory.ti)
    assert failed() == spent(memory) != "$0.00"


def in_a_dag(make):
    def made():
        with DAG("support_tickets"):  # only there is an unknown name an error
            return make()

    return made


@pytest.mark.parametrize(("model", "reason"), [("{{ nope.model }}", "'nope' is undefined"), ("./absent", "absent")])
def test_a_shape_selector_that_fails_says_why(model, reason):
    ti = TaskInstance("shape")
    with pytest.raises(Exception, match=reason):
        execute(in_a_dag(lambda: GPUShapeSelectOperator(task_id="shape", model=model)), ti)
    shown = tab(task_of(ti, "failed"), task_id="shape")
    assert (shown.states, reason in shown.text) == (["failed"], True)


def test_a_services_words_never_reach_an_xcom(memory):
    memory.service.end_next("failed", message="Cannot take 'a private row'.")
    assert "private" in fails(memory, tickets(5))
    assert "private" not in str(memory.ti.xcoms)
    assert "private" in tab(task_of(memory.ti, "failed")).text


def test_an_estimate_is_shown_as_one(memory):
    memory.run(tickets(1), estimate_only=True)
    shown = tab(task_of(memory.ti))
    assert (shown.states, "nothing was sent: 1 request, 1 job," in shown.text) == (["estimated"], True)
    assert Tab(history_page([task_of(memory.ti)])).table_rows[1][3] == "$0.00"

    evaluating = TaskInstance("evaluate")
    arguments = memory.arguments(tickets(9), estimate_only=True, variants={"a": {}, "b": {"prompt": "{{ row.id }}"}})
    execute(lambda: LLMEvaluateOperator(**arguments, output_type=Triage), evaluating)
    assert "Together: 18 to send" in tab(task_of(evaluating)).text


@pytest.mark.parametrize("cap", [{"max_cost_usd": 0.0001}, {"max_requests": 5}])
def test_a_plan_that_is_refused_shows_the_refusal_once(memory, cap):
    refusal = fails(memory, tickets(200), **cap)
    for task in (task_of(memory.ti, "failed"), replace(task_of(memory.ti, "failed"), note=None)):
        shown = tab(task)
        assert (shown.text.count(refusal), "job" in shown.text.replace(refusal, "")) == (1, False)
        assert (shown["Reused"], "0 of 200 rows done" in shown.text) == ("0", True)


def test_a_run_opens_from_the_chart_inside_the_frame(memory):
    memory.run(tickets(1))
    history = Tab(history_page([task_of(memory.ti)]))
    page, _, query = history.link(memory.ti.run_id).partition("?")
    assert (page, dict(parse_qsl(query))["run_id"], "target=" in history.html) == ("run", memory.ti.run_id, False)
    assert tab(task_of(memory.ti), from_history=True).link("All runs") == "history"


def test_failures_come_in_pages_and_then_point_to_the_destination(memory):
    refuse_below(memory, 1_010)
    memory.run(tickets(1_010), max_failed_fraction=1)
    task = task_of(memory.ti)
    query = dict(parse_qsl(tab(task).link("See the first 1,000 rows").partition("?")[2]))

    def page(number, reason=1):
        return Tab(failures_page([task], {"run_id": query["run_id"]}, label=query["card"], reason=reason, page=number))

    assert [row[0] for row in page(2).table_rows[1:]] == [str(row) for row in range(26, 51)]
    assert page(2).link("Next").endswith("page=3")
    last = page(99)
    assert ("976 to 1,000 of 1,000" in last.text, "Next" in last.text) == (True, False)
    assert f"kept 1,000 of 1,010 rows that failed so. Every failed row is in {memory.destination}" in last.text
    assert "no such failed rows" in page(1, reason=2).text


def test_a_destination_that_was_not_written_is_not_pointed_to(memory, monkeypatch):
    monkeypatch.setattr(Sink, "takes_failed_runs", False)  # as a table in a database
    refuse_below(memory, 5)
    fails(memory, tickets(5))
    shown = tab(task_of(memory.ti, "failed")).text
    assert (f"{memory.destination} was not written" in shown, "Every failed row is in" in shown) == (True, False)


def test_a_run_lists_its_tasks_with_their_total(memory):
    first = memory.run(tickets(10))
    other = TaskInstance("again")
    memory.service.end_next("cancelled", answered=4)
    with pytest.raises(FAILURES):
        run_task(memory.task(tickets(30), task_id="again", destination=str(memory.folder / "other")), other)
    shown = tab(task_of(memory.ti), task_of(other, "failed"))
    assert shown["Total rows", "Total cost"] == ("40", spent(memory)) != ("40", dollars(first["cost_usd"]))


def test_a_slow_work_dir_costs_one_card(memory, monkeypatch):
    memory.run(tickets(1))
    good, released, read = task_of(memory.ti), threading.Event(), records._read
    slow = replace(good, task_id="slow", handle=good.handle.model_copy(update={"work_dir": "slow"}))
    monkeypatch.setattr(patience, "LIMIT_SECONDS", 1.0)
    monkeypatch.setattr(records, "_read", lambda h, s: released.wait() if h.work_dir == "slow" else read(h, s))
    shown = tab(slow, good)
    released.set()
    assert ("did not arrive in time" in shown.text, shown["Answered"]) == (True, "1")


def test_samples_put_the_prompts_column_and_a_typed_answers_fields_first(memory):
    memory.service.respond = lambda call: '{"category": "billing", "urgent": false}'
    row = {f"c{n}": "x" for n in range(20)} | {"Text": "Where is my refund?"}
    for prompt in ("{{ row.text }}", lambda row: row["Text"] + "?"):
        memory.next_day()
        memory.run([row], output_type=Triage, prompt=prompt)
        head, sample = tab(task_of(memory.ti)).table_rows[-2:]
        assert head[:4] == ["Row", "Text", "Answer", "c0"]
        assert sample[1:3] == ["Where is my refund?", "category: billing urgent: false"]


def test_a_sample_embedding_shows_its_length_and_first_numbers(memory, monkeypatch):
    monkeypatch.setattr(MemoryBackend, "send", lambda self, requests: [Result(status="ok", embedding=[0.25] * 384)])
    monkeypatch.setattr(MemoryBackend, "tasks", ("embedding",), raising=False)
    memory.run(["a"], task="embedding", mode="live")
    assert "384 numbers: 0.25, 0.25, 0.25, 0.25, …" in tab(task_of(memory.ti)).text


def test_the_prompt_caches_saving_is_shown(memory, monkeypatch):
    reply = {"status": "ok", "text": "fine", "input_tokens": 9_000, "output_tokens": 1, "cache_read_tokens": 8_000}
    monkeypatch.setattr(MemoryBackend, "send", lambda self, requests: [Result(**reply)])
    memory.run(["a"], mode="live", prices={"input": 100, "output": 1, "cache_read": 0})
    assert "Prompt cache: 8,000 tokens read, 0 written, which saved $0.80." in tab(task_of(memory.ti)).text
