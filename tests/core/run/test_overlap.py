"""Runs that share a scope buy each request once between them."""

import shutil
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, TaskDeferred

from airflow_provider_llm import LLMBatchCancelOperator, LLMBatchCreateOperator, LLMBatchSensor
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm.testing import Reply
from tests.crashes import Crasher
from tests.harness import TaskInstance, execute, fire, read_output, run_task, tickets

SMALL_JOBS = {"options": {"limits": {"max_records": 10}}}


@pytest.fixture
def impatient(monkeypatch):
    monkeypatch.setattr(decisions, "PATIENCE_SECONDS", 0.0)


def day(bench, name, rows, map_index=-1, **changes):
    """The arguments of `execute` and `run_task`."""
    make = bench.task(rows, destination=str(bench.folder / f"{name}{map_index}"), **changes)
    return make, TaskInstance("triage", run_id=name, map_index=map_index)


def answers_of(receipt):
    return read_output(receipt["destination"])["answer"].to_pylist()


def echoes(rows):
    return [f"echo: {row['text']}" for row in rows]


def four_together(bench, mapped=False, **changes):
    together = threading.Barrier(4)

    def one(number):
        rows = tickets(1_000, 200 * number)
        together.wait()
        receipt = run_task(*day(bench, *(("day", rows, number) if mapped else (f"day{number}", rows)), **changes))
        assert answers_of(receipt) == echoes(rows)
        return receipt

    with ThreadPoolExecutor(4) as pool:
        receipts = list(pool.map(one, range(4)))
    bench.assert_billed_once(tickets(1_600))
    assert sum(receipt["sent"] for receipt in receipts) == 1_600


@pytest.mark.parametrize("mapped", [False, True])
@pytest.mark.parametrize("mode", ["batch", "live"])
def test_four_runs_that_start_together_pay_once(memory, mode, mapped):
    memory.service.job_seconds = 0.5
    four_together(memory, mapped, mode=mode)


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.slow
@pytest.mark.sweep
def test_the_same_on_s3(bedrock, mode):
    bedrock.service.job_seconds = 0.5
    four_together(bedrock, mode=mode, work_dir=f"s3://{bedrock.service.bucket}/work")


def test_a_waiting_run_sends_its_own_rows_and_defers_and_its_budget_counts_only_those(memory):
    memory.service.hold()
    money = {"prices": {"input": 0, "output": 2e6}, "max_tokens": 10, "deferrable": True}
    execute(*day(memory, "first", tickets(30), **money))
    second = day(memory, "second", tickets(15, 20), max_cost_usd=50, max_requests=5, **money)
    deferred = execute(*second)
    assert [job.records for job in memory.service.jobs] == [30, 5]
    memory.service.release()
    receipt = execute(*second, fire(deferred.trigger))  # the first run never wakes
    assert (receipt["sent"], receipt["reused"], answers_of(receipt)) == (5, 10, echoes(tickets(15, 20)))
    assert run_task(*day(memory, "first", tickets(30), **money))["sent"] == 30
    memory.assert_billed_once(tickets(35))


def test_a_run_with_nothing_of_its_own_is_woken_by_the_other_runs_job(memory):
    memory.service.hold()
    execute(*day(memory, "first", tickets(10), deferrable=True))
    deferred = execute(*day(memory, "second", tickets(5), deferrable=True))
    assert deferred.trigger.serialize()[1]["wait"]["watched"][0]["job_ids"] == [memory.service.jobs[0].id]


def test_create_leaves_the_wait_to_the_sensor(memory):
    memory.service.hold()
    execute(*day(memory, "first", tickets(10), deferrable=True))
    handle = execute(lambda: LLMBatchCreateOperator(**memory.arguments(tickets(10))), memory.ti)
    sensor = lambda: LLMBatchSensor(task_id="wait", job=handle, deferrable=True, poke_interval=0.02)  # noqa: E731
    assert isinstance(execute(sensor), TaskDeferred)
    memory.service.release()
    run_task(sensor)
    memory.assert_billed_once(tickets(10))


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.slow
@pytest.mark.sweep
def test_wherever_the_buyer_dies_another_run_takes_over(memory, monkeypatch, impatient, mode):
    crasher, sent = Crasher(monkeypatch, memory.service.model), []
    changes = {"mode": mode, "options": {"limits": {"max_records": 4, "settle_seconds": 0}}}
    for steps in range(1, 100):
        first, second = tickets(8, 100 * steps), tickets(8, 100 * steps + 3)
        sent += tickets(11, 100 * steps)
        buyer = day(memory, f"buyer{steps}", first, **changes)
        finished = crasher.survives(lambda: run_task(*buyer), steps)  # noqa: B023
        assert answers_of(run_task(*day(memory, f"heir{steps}", second, **changes))) == echoes(second)
        buyer[1].retry()
        assert answers_of(run_task(*buyer)) == echoes(first)
        memory.assert_billed_once(sent)
        if finished:
            break
    assert finished


def test_what_a_cancelled_job_did_not_answer_is_taken_over(memory):
    memory.service.hold(answered=4)
    handle = execute(lambda: LLMBatchCreateOperator(**memory.arguments(tickets(10))), memory.ti)
    waiter = day(memory, "second", tickets(10), deferrable=True)
    deferred = execute(*waiter)
    execute(lambda: LLMBatchCancelOperator(task_id="cancel", job=handle))
    memory.service.release()
    assert execute(*waiter, fire(deferred.trigger))["sent"] == 6
    memory.assert_billed_once(tickets(10))


def test_unsent_parts_are_taken_over_once_the_holders_deadline_has_passed(memory):
    memory.service.fail_next("create", "quota")
    execute(*day(memory, "first", tickets(10), deferrable=True, poll_interval=600, deadline=1))
    assert run_task(*day(memory, "second", tickets(10)))["sent"] == 10


def test_a_waiting_run_gives_up_at_its_own_deadline_and_cancels_nothing_of_the_other(memory):
    memory.service.hold()
    execute(*day(memory, "first", tickets(10), deferrable=True))
    with pytest.raises(AirflowException, match=r"deadline.*another run"):
        run_task(*day(memory, "second", tickets(10), deadline=0.3))
    assert [job.state for job in memory.service.jobs] == ["running"]


def test_a_refused_run_holds_nothing(memory):
    with pytest.raises(AirflowFailException, match="max_cost_usd"):
        run_task(*day(memory, "first", tickets(3), max_cost_usd=0))
    assert execute(*day(memory, "second", tickets(3), deferrable=True))["sent"] == 3


def test_retry_failed_does_not_buy_again_what_it_waited_for(memory):
    memory.service.respond = lambda call: Reply("no", finish="refusal")
    memory.service.hold()
    changes = {"deferrable": True, "retry_failed": True, "max_failed_fraction": 1, "max_rounds": 1}
    runs = [day(memory, name, tickets(3), **changes) for name in "ab"]
    triggers = [execute(*run).trigger for run in runs]
    memory.service.release()
    assert [execute(*run, fire(trigger))["sent"] for run, trigger in zip(runs, triggers, strict=True)] == [3, 0]


def test_a_lost_create_of_a_run_that_gave_up_is_found_by_the_next(memory):
    memory.service.fail_next("create", "lost_reply")
    memory.service.fail_next("list", "server", times=7)
    with pytest.raises(AirflowException, match=r"failed 8 times.*may have made a job"):
        run_task(*day(memory, "first", tickets(10)))
    assert run_task(*day(memory, "second", tickets(10)))["sent"] == 0
    memory.assert_billed_once(tickets(10))


@pytest.mark.parametrize(
    ("pattern", "content", "outcome"),
    [
        ("first-*/ledger/000002.json", "{", "is damaged"),
        ("first-*/ledger/000002.json", '{"format_version": 9}', "Upgrade"),
        ("catalog/*.json", "[]", "is damaged"),
        ("*.reserved.parquet", "junk", TaskDeferred),
    ],
)
def test_a_damaged_record_of_another_run_costs_an_error_or_a_wait(memory, pattern, content, outcome):
    memory.service.hold()
    execute(*day(memory, "first", tickets(10), deferrable=True))
    [file] = memory.work_dir.rglob(pattern)
    file.write_text(content)
    if outcome is TaskDeferred:
        assert isinstance(execute(*day(memory, "second", tickets(10), deferrable=True)), TaskDeferred)
    else:
        with pytest.raises(AirflowFailException, match=outcome):
            run_task(*day(memory, "second", tickets(10)))
    assert len(memory.service.jobs) == 1


def test_a_holder_whose_records_were_deleted_is_replaced_with_a_warning(memory, caplog):
    memory.service.hold()
    execute(*day(memory, "first", tickets(10), deferrable=True))
    shutil.rmtree(memory.work_dir / "runs")
    memory.service.release()
    assert run_task(*day(memory, "second", tickets(10)))["sent"] == 10
    assert "are bought again" in caplog.text


def test_a_holder_at_work_is_not_taken_over(memory, monkeypatch):
    monkeypatch.setattr(decisions, "PATIENCE_SECONDS", 0.0)
    at_work = threading.Event()

    def slowly(call):
        at_work.set()
        time.sleep(0.05)
        return f"echo: {call.prompt}"

    memory.service.respond = slowly
    with ThreadPoolExecutor(1) as pool:
        first = pool.submit(run_task, *day(memory, "first", tickets(20), mode="live"))
        assert at_work.wait(60)
        assert (run_task(*day(memory, "second", tickets(20), mode="live"))["sent"], first.result()["sent"]) == (0, 20)
