import asyncio
import logging
import time

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException

from airflow_provider_llm._airflow import handle
from tests.contract.conftest import one_vendor
from tests.harness import execute, fire, rebuilt, tickets

ROWS = tickets(200)


def defer(bench, **changes):
    bench.service.hold(answered=20)
    return execute(bench.task(ROWS, deferrable=True, **changes), bench.ti).trigger


def kill(trigger, monkeypatch, task_state, dag_run_state="running"):
    monkeypatch.setattr(handle, "airflow_states", lambda task: (task_state, dag_run_state))
    asyncio.run(rebuilt(trigger).on_kill())


def states(bench):
    return [job.state for job in bench.service.jobs]


def finish(bench, cancelled_jobs):
    bench.service.release()
    bench.run(ROWS)
    bench.assert_each_row_has_its_answer(ROWS)
    assert bench.billed_twice() == bench.lost_on_cancel(20 * cancelled_jobs)


@pytest.mark.parametrize(("task_state", "dag_run_state"), [("failed", "running"), ("skipped", "failed")])
def test_marked_failed_cancels_and_keeps_the_answers(bench, monkeypatch, task_state, dag_run_state):
    kill(defer(bench), monkeypatch, task_state, dag_run_state)
    assert states(bench) == ["cancelled"] * 4
    bench.ti.clear()
    finish(bench, cancelled_jobs=4)


@pytest.mark.parametrize(("task_state", "cancel_on_kill"), [(None, True), ("up_for_retry", True), ("failed", False)])
@one_vendor
def test_otherwise_the_jobs_run_on_with_their_ids_logged(bench, monkeypatch, caplog, task_state, cancel_on_kill):
    caplog.set_level(logging.INFO)
    trigger = defer(bench, cancel_on_kill=cancel_on_kill)
    caplog.clear()
    kill(trigger, monkeypatch, task_state)
    assert all(job.state == "running" and job.id in caplog.text for job in bench.service.jobs)
    bench.ti.clear()
    finish(bench, cancelled_jobs=0)


@one_vendor
def test_when_airflow_cannot_say_why_the_jobs_run_on(bench, caplog):
    asyncio.run(rebuilt(defer(bench)).on_kill())
    assert all(job.state == "running" and job.id in caplog.text for job in bench.service.jobs)


@one_vendor
def test_a_late_on_kill_spares_the_next_trys_jobs(bench, monkeypatch):
    old = defer(bench)
    bench.ti.clear()
    defer(bench)
    kill(old, monkeypatch, "failed")
    assert states(bench) == ["running"] * 4


@pytest.mark.parametrize("cancel_on_kill", [True, False])
@one_vendor
def test_a_moved_trigger_keeps_the_deadline(bench, monkeypatch, cancel_on_kill):
    from datetime import timedelta

    changes = {"execution_timeout": timedelta(hours=1), "cancel_on_kill": cancel_on_kill}
    trigger = defer(bench, **changes)
    asyncio.run(trigger.cleanup())
    with pytest.raises(TimeoutError):
        fire(trigger, timeout=0.3)
    assert states(bench) == ["running"] * 4

    with monkeypatch.context() as later:
        later.setattr(time, "time", lambda now=time.time: now() + 3_601)
        with pytest.raises(AirflowException, match="deadline of 1:00:00 has passed") as failure:
            execute(bench.task(ROWS, deferrable=True, **changes), bench.ti, fire(trigger))
    assert all(job.id in str(failure.value) for job in bench.service.jobs)
    assert states(bench) == ["cancelled" if cancel_on_kill else "running"] * 4
    bench.ti.retry()
    finish(bench, cancelled_jobs=4 if cancel_on_kill else 0)


def test_a_job_cancelled_outside_is_not_bought_again_by_a_retry(bench):
    defer(bench)
    bench.service.cancel(bench.service.jobs[1].id)
    for _ in range(2):
        bench.ti.retry()
        with pytest.raises(AirflowFailException, match="cancelled outside"):
            execute(bench.task(ROWS, deferrable=True), bench.ti)
    assert len(bench.service.jobs) == 4
    bench.ti.clear()
    finish(bench, cancelled_jobs=1)


@one_vendor
def test_the_next_day_collects_what_a_failed_run_left(bench, monkeypatch):
    kill(defer(bench), monkeypatch, "failed")
    bench.next_day()
    finish(bench, cancelled_jobs=4)
