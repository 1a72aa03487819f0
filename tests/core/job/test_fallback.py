"""Rows that still have no good answer go to the next step, and no rerun pays for them again."""

import json
import re
import time
from datetime import timedelta
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, TaskDeferred
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from airflow_provider_llm import LLMBatchCreateOperator, forget, run_table
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.contract.errors import Unreachable
from airflow_provider_llm._core.output import outcomes
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm.testing import Reply
from tests import memory_service
from tests.harness import MINUTE, execute, fire, read_output, tickets
from tests.memory_service import MemoryService

DEAR = [{"model": "dear:large"}]


@pytest.fixture
def dear(memory, monkeypatch):
    monkeypatch.setitem(memory_service.FAULTS, "down", Unreachable)
    memory.service.respond = lambda call: Reply(finish="refusal") if is_hard(call.prompt) else "small"
    return MemoryService(time.time, lambda call: "large").install(monkeypatch, "dear")


def is_hard(text):
    return text.endswith("0")


def go_down(service):
    for operation in ("upload", "create", "get", "list", "cancel", "live"):
        service.fail_next(operation, "down", times=100_000)


@pytest.mark.parametrize("deferrable", [False, True])
def test_one_table_says_who_answered_and_the_next_night_buys_only_what_is_new(memory, dear, deferrable):
    memory.service.job_seconds = dear.job_seconds = 0.05
    receipt = memory.run(tickets(50), fallback=DEAR, deferrable=deferrable)
    expected = [("large", "large") if is_hard(row["text"]) else ("small", "echo") for row in tickets(50)]
    assert [(row["answer"], row["answer_model"]) for row in memory.rows] == expected
    assert [(s["model"], s["rows"], s["counts"]["ok"], s["sent"]) for s in receipt["steps"]] == [
        ("memory:echo", 50, 45, 50),
        ("dear:large", 5, 5, 5),
    ]
    assert receipt["cost_usd"] == pytest.approx(sum(step["cost_usd"] for step in receipt["steps"]))
    assert receipt["cost_usd"] == pytest.approx(sum(memory.column("answer_cost_usd")))
    assert not list(memory.work_dir.glob("runs/**/*.parquet"))
    memory.next_day()
    receipt = memory.run(tickets(51), fallback=DEAR, deferrable=deferrable)
    assert (receipt["reused"], memory.service.bill.total, dear.bill.total) == (50, 51, 6)


def test_more_tokens_for_the_answers_that_were_cut_off(memory):
    memory.service.respond = lambda call: "long " * (20 if is_hard(call.prompt) else 1)
    for _ in range(2):
        assert memory.run(tickets(20), max_tokens=5, fallback=[{"max_tokens": 100}])["counts"]["ok"] == 20
        assert memory.service.bill.total == 22
        memory.next_day()


@pytest.mark.parametrize("mode", ["auto", "live"])
def test_a_service_that_stays_down_is_left_and_its_return_buys_nothing(memory, dear, monkeypatch, mode):
    monkeypatch.setattr(decisions, "OUTAGE_SECONDS", 0.3)
    go_down(memory.service)
    receipt = memory.run(tickets(30), fallback=DEAR, mode=mode)
    assert (set(memory.column("answer")), receipt["steps"][0]["down"]) == ({"large"}, True)
    memory.service._faults.clear()
    memory.next_day()
    assert memory.run(tickets(30), fallback=DEAR, mode=mode)["reused"] == 30
    assert (memory.service.bill.total, dear.bill.total) == (0, 30)


@pytest.mark.parametrize(("fault", "times"), [("down", 30), ("server", 70)])
def test_a_short_outage_moves_nothing(memory, dear, fault, times):
    memory.service.respond = lambda call: "small"
    memory.service.fail_next("live", fault, times=times)
    memory.run(tickets(10), fallback=DEAR, mode="live", concurrency=1)
    assert (set(memory.column("answer")), dear.bill.total) == ({"small"}, 0)


@pytest.mark.parametrize("job_was_made", [False, True])
def test_a_service_that_is_down_at_batch_until_is_left_at_once(memory, dear, job_was_made):
    task = memory.task(tickets(30), fallback=DEAR, batch_until=MINUTE, deferrable=True)
    memory.service.hold()
    if job_was_made:
        execute(task, memory.ti)
        memory.let_a_minute_pass()
    go_down(memory.service)
    memory.run(tickets(30), fallback=DEAR, batch_until=MINUTE if job_was_made else timedelta(seconds=0.3))
    assert (set(memory.column("answer")), dear.bill.live) == ({"large"}, 30)


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize("status", [400, 401])
@pytest.mark.parametrize("rows", [1, 60])
def test_a_wrong_key_or_setting_fails_the_task(memory, dear, mode, status, rows):
    memory.service.respond = lambda call: Reply(error=status, message="Unknown parameter: top_q")
    with pytest.raises((AirflowFailException, AirflowException), match="top_q"):
        memory.run(tickets(rows), fallback=DEAR, mode=mode)
    assert dear.bill.total == 0


@pytest.mark.parametrize(
    ("entry", "message"),
    [
        ({"source": [{"text": "x"}]}, "source holds for the whole table"),
        ({"destination": "elsewhere"}, "destination holds for the whole table"),
        ({"output_column": "other"}, "output_column holds for the whole table"),
        ({"output_type": Literal[1, 2]}, "changes the answer's columns"),
        ({"modell": "dear:large"}, "Did you mean 'model'"),
        ({"model": "nobody:large"}, "Unknown service"),
        ({"model": "dear:large", "conn_id": "missing"}, "missing"),
        ({"prompt": "{{ row.absent }}"}, "absent"),
        ({"max_tokens": -1}, "max_tokens"),
        ({}, "overrides nothing"),
        ("dear:large", "Give the arguments"),
    ],
)
def test_a_bad_entry_is_refused_before_anything_is_sent(memory, dear, entry, message):
    with pytest.raises(AirflowFailException, match=message):
        memory.run(tickets(5), fallback=[entry])
    assert memory.service.bill.total == 0


def test_the_separate_tasks_refuse_it(memory, dear):
    with pytest.raises(AirflowFailException, match="LLMTableOperator"):
        execute(lambda: LLMBatchCreateOperator(**memory.arguments(tickets(5), fallback=DEAR)))


def test_the_cap_holds_over_all_steps(memory, dear):
    memory.service.respond, dear.respond = lambda call: Reply("1234", finish="refusal"), lambda call: "1234"
    prices = {"input": 0, "output": 1e6, "batch_output": 1e6}
    money = {"prices": prices, "max_tokens": 1, "fallback": [DEAR[0] | {"prices": prices}]}
    with pytest.raises(AirflowFailException, match=r"Fallback 1: .*max_cost_usd"):
        memory.run(tickets(10), max_cost_usd=10, **money)
    memory.ti.clear()
    assert memory.run(tickets(10), max_cost_usd=20, **money)["run_cost_usd"] == 20


def test_a_step_that_a_later_try_leaves_out_still_counts(memory, dear):
    first = memory.run(tickets(10), fallback=DEAR)
    memory.ti.clear()
    assert memory.run(tickets(10), max_failed_fraction=1)["run_cost_usd"] == first["run_cost_usd"]


def test_an_estimate_gives_every_step(memory, dear):
    memory.run(tickets(20), fallback=DEAR)
    memory.next_day()
    steps = memory.run(tickets(25), fallback=DEAR, estimate_only=True)["estimate"]["steps"]
    assert [(step["model"], step["to_send"]) for step in steps] == [("memory:echo", 5), ("dear:large", 5)]


def test_forget_reaches_every_step(memory, dear):
    memory.run(tickets(20), fallback=DEAR, subject_column="id")
    forget([10], work_dir=memory.work_dir)
    memory.next_day()
    memory.run(tickets(20), fallback=DEAR, subject_column="id")
    assert (memory.service.bill.total, dear.bill.total) == (21, 3)


def test_a_clear_at_each_wait_pays_for_nothing_twice(memory, dear):
    memory.service.hold(), dear.hold()
    task = memory.task(tickets(30), fallback=DEAR, deferrable=True)
    for service in (memory.service, dear):
        for _ in range(2):
            memory.ti.clear()
            deferred = execute(task, memory.ti)
            assert isinstance(deferred, TaskDeferred)
        service.release()
    assert execute(task, memory.ti, fire(deferred.trigger))["counts"]["ok"] == 30
    assert (memory.service.bill.total, dear.bill.total) == (30, 3)


def test_entries_are_rendered_as_their_arguments_are(memory, dear):
    entry = {"model": "{{ 'dear' }}:large", "prompt": "Think: {{ row.text }}"}
    memory.run(tickets(1), fallback=[entry])
    assert list(dear.bill.answers) == ["Think: ticket 0"]


def test_the_command_line_takes_a_model_or_json(memory, dear, tmp_path):
    (source := tmp_path / "in.jsonl").write_text("\n".join(map(json.dumps, tickets(3))))
    flags = ["--model", "memory:echo", "--prompt", "{{ row.text }}", "--work-dir", str(memory.work_dir)]
    steps = ["--fallback", '{"max_tokens": 5}', "--fallback", "dear:large", "--batch-until", "600"]
    assert not main(["run", str(source), "--destination", str(tmp_path / "out"), *flags, *steps])
    assert read_output(tmp_path / "out")["answer"].to_pylist() == ["large", "small", "small"]


@settings(max_examples=8, deadline=None, derandomize=True, suppress_health_check=list(HealthCheck))
@given(st.lists(st.tuples(st.integers(0, 3), st.integers(1, 400)) | st.none(), max_size=25))
def test_each_row_has_the_answer_of_the_first_step_that_can_give_one(tmp_path_factory, monkeypatch, needs):
    monkeypatch.setattr(outcomes, "OUTPUT_ANSWER_BYTES", 900)  # so that steps cut their chunks differently

    def step(number):
        def respond(call):
            level, length = json.loads(call.prompt)
            return str(number) * length if level <= number else Reply(finish="refusal")

        return MemoryService(time.time, respond).install(monkeypatch, f"step{number}")

    first, *later = services = [step(number) for number in range(3)]
    table = run_table(
        [{"id": 0, "text": json.dumps([0, 1])}] + [{"id": 1, "text": need and json.dumps(need)} for need in needs],
        prompt="{{ row.text }}",
        model=first.model,
        fallback=[{"model": service.model} for service in later],
        work_dir=tmp_path_factory.mktemp("work"),
        max_failed_fraction=1,
    ).to_arrow()[1:]
    assert table["answer"].to_pylist() == [str(n[0]) * n[1] if n and n[0] < 3 else None for n in needs]
    assert table["answer_status"].to_pylist() == [
        "skipped" if not n else "ok" if n[0] < 3 else "refused" for n in needs
    ]
    for number, service in enumerate(services[1:], 1):
        assert service.bill.answers == {json.dumps(n): 1 for n in needs if n and n[0] >= number}


def test_a_task_that_fails_leaves_no_step_in_the_way_of_an_erasure(memory, dear):
    with pytest.raises(AirflowFailException, match="Nothing was sent"):
        memory.run(tickets(20), fallback=DEAR, subject_column="id", max_cost_usd=0)
    report = forget(3, work_dir=memory.work_dir)
    assert (report["under_way"], report["complete"]) == ([], True)


def test_a_wrong_setting_is_put_down_to_the_step_that_has_it(memory, dear):
    dear.respond = lambda call: Reply(error=400, message="No such parameter.")
    with pytest.raises(AirflowFailException, match=r"^Fallback 1: dear:large turned down"):
        memory.run(tickets(30), fallback=[*DEAR, {"max_tokens": 9}])


def test_an_entry_whose_model_is_unset_does_not_go_to_the_default_model(memory):
    with pytest.raises(AirflowFailException, match="Fallback 1: model must read service:model"):
        memory.run(tickets(1), fallback=[{"model": None}])


def test_the_cap_that_a_refusal_names_is_enough(memory):
    money = {"prices": {"input": 1, "output": 100}, "max_tokens": 1220, "mode": "live"}
    with pytest.raises(AirflowFailException, match=r"max_cost_usd=0\.00001\. ") as refused:
        memory.run(tickets(1), max_cost_usd=1e-5, **money)
    memory.ti.clear()
    memory.run(
        tickets(1), max_cost_usd=re.search(r"max_cost_usd of about \$(\d+\.\d+)", str(refused.value))[1], **money
    )
    assert memory.service.bill.total == 1
