"""At batch_until, jobs give way to on-demand calls, and their finished answers are kept."""

import logging
from datetime import UTC, datetime, timedelta

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, TaskDeferred

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.run import decisions
from tests.harness import MINUTE, execute, tickets

SOON = timedelta(seconds=0.3)


def ago(**span):
    return datetime.now(UTC) - timedelta(**span)


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_late_job_is_cancelled_and_only_the_rest_is_bought(memory, deferrable):
    memory.service.hold(answered=30)
    memory.let_a_minute_pass(after_polls=4)
    receipt = memory.run(tickets(100), batch_until=MINUTE, deferrable=deferrable, max_rounds=1, max_requests=100)
    memory.assert_each_row_has_its_answer(tickets(100))
    memory.assert_billed_once(tickets(100))
    assert (memory.service.bill.batch, [job.state for job in memory.service.jobs]) == (30, ["cancelled"])
    assert (receipt["sent"], receipt["resent"], receipt["doubtful_usd"]) == (100, 0, 0)


def test_a_job_that_ends_in_time_is_left_alone(memory):
    memory.run(tickets(50), batch_until=timedelta(hours=1))
    assert (memory.service.bill.live, memory.service.operations["cancel"]) == (0, 0)


@pytest.mark.parametrize(("hours", "live"), [(1, 50), (11.9, 50), (12.1, 0)])
def test_a_late_start_goes_on_demand_but_a_backfill_does_not(memory, caplog, hours, live):
    with caplog.at_level(logging.INFO):
        memory.run(tickets(50), batch_until=ago(hours=hours).isoformat(), mode="batch")
    assert (memory.service.bill.live, "batch_until is ignored" in caplog.text) == (live, not live)


def test_a_job_that_will_not_stop_counts_as_doubtful(memory, monkeypatch):
    monkeypatch.setattr(decisions, "CANCEL_SECONDS", 0.2)
    monkeypatch.setattr(memory.service, "cancel", lambda job_id: None)
    memory.service.hold()
    memory.let_a_minute_pass(after_polls=2)
    receipt = memory.run(tickets(50), batch_until=MINUTE)
    memory.assert_each_row_has_its_answer(tickets(50))
    assert receipt["doubtful_usd"] > 0


@pytest.mark.parametrize("fault", ["quota", "server"])
def test_it_ends_a_wait_for_a_job_that_cannot_be_made(memory, fault):
    memory.service.fail_next("create", fault, times=10_000)
    memory.run(tickets(50), batch_until=SOON, options={"limits": {"settle_seconds": 0}})
    memory.assert_billed_once(tickets(50))


def test_it_ends_a_wait_for_another_runs_job_and_leaves_that_job_alone(memory):
    memory.service.hold()
    assert isinstance(execute(memory.task(tickets(50), deferrable=True), memory.ti), TaskDeferred)
    memory.next_day()
    memory.run(tickets(50), batch_until=SOON)
    assert (memory.service.bill.live, [job.state for job in memory.service.jobs]) == (50, ["running"])


def test_a_duration_counts_from_the_first_try(memory):
    memory.service.hold()
    execute(memory.task(tickets(50), deferrable=True, batch_until=MINUTE), memory.ti)
    memory.let_a_minute_pass()
    memory.ti.clear()
    receipt = execute(memory.task(tickets(50), deferrable=True, batch_until=MINUTE, max_rounds=2), memory.ti)
    assert receipt["counts"]["ok"] == 50


@pytest.mark.parametrize("given", [ago().replace(tzinfo=None), "2027-01-02T06:00", "2027-01-02", "06:00", -5, "soon"])
def test_a_time_with_no_zone_is_refused(memory, given):
    with pytest.raises(InputError, match="batch_until: must be a time with a zone"):
        memory.task(tickets(1), batch_until=given)()


@pytest.mark.parametrize("given", [-5, "-5", 0, timedelta(hours=-1)])
def test_a_deadline_that_is_negative_says_so(memory, given):
    with pytest.raises(AirflowFailException, match="deadline: it has passed already"):
        memory.task(tickets(1), deadline=given)()


@pytest.mark.parametrize("stops", [True, False])
def test_a_passed_deadline_is_not_retried_and_calls_only_a_cancelled_job_cancelled(memory, monkeypatch, stops):
    if not stops:
        monkeypatch.setattr(memory.service, "cancel", lambda job_id: None)
    memory.service.hold()
    with pytest.raises(AirflowFailException, match="has passed") as failed:
        memory.run(tickets(5), deadline=0.1)
    assert ("Cancelled: job-0" in str(failed.value), "Still running" in str(failed.value)) == (stops, not stops)
