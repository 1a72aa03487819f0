"""Create, sensor, results and cancel as separate tasks, and the hook."""

import threading
from datetime import UTC, datetime, timedelta

import pytest
from airflow.providers.common.compat.sdk import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    TaskDeferred,
)

from airflow_provider_llm import (
    BatchStatus,
    LLMBatchCancelOperator,
    LLMBatchResultsOperator,
    LLMBatchSensor,
    LLMError,
)
from airflow_provider_llm.testing import Reply
from tests.contract.conftest import one_vendor
from tests.contract.steps import Steps, elsewhere, hook_for
from tests.harness import TaskInstance, Triage, execute, fire, run_task, tickets


@pytest.mark.parametrize("deferrable", [False, True])
@one_vendor
def test_the_sensor_sends_what_is_left_and_results_returns_typed_rows(bench, deferrable):
    def respond(call):
        return "prose" if call.attempt == 1 and call.prompt.endswith("0") else '{"category":"billing","urgent":true}'

    bench.service.respond, bench.service.job_seconds = respond, 0.1
    steps = Steps(bench, tickets(100), output_type=Triage, max_active_jobs=1)
    run_task(steps.then(LLMBatchSensor, poke_interval=0.02, deferrable=deferrable))
    rows = execute(steps.then(LLMBatchResultsOperator))
    assert [(row["id"], row["answer"]["category"]) for row in rows] == [(n, "billing") for n in range(100)]
    assert (bench.service.bill.total, bench.service.peak_active_jobs) == (110, 1)


@pytest.mark.parametrize("deferrable", [False, True])
@pytest.mark.parametrize("ours", [False, True])
@one_vendor
def test_the_sensor_is_never_green_on_a_running_job(bench, deferrable, ours):
    bench.service.hold(answered=20)
    steps = Steps(bench, tickets(20))
    arguments = {"poke_interval": 0.02, "timeout": 0.3, "deferrable": deferrable}
    job_id = steps.job["jobs"][0]
    make = steps.then(LLMBatchSensor, **arguments) if ours else elsewhere(bench, LLMBatchSensor, job_id, **arguments)
    with pytest.raises(AirflowSensorTimeout):
        run_task(make)
    with pytest.raises(AirflowException, match="LLMBatchSensor before"):
        execute(steps.then(LLMBatchResultsOperator) if ours else elsewhere(bench, LLMBatchResultsOperator, job_id))
    assert bench.service.jobs[0].state == "running"


@one_vendor
def test_results_past_the_xcom_limit_point_to_destination(bench):
    steps = Steps(bench, tickets(20))
    with pytest.raises(AirflowFailException, match=r"max_xcom_bytes=1,000. Set destination"):
        steps.finish(max_xcom_bytes=1_000)
    assert steps.finish(max_xcom_bytes=1_000, destination=str(bench.destination))["rows"] == 20
    assert len(steps.finish(destination=str(bench.destination), return_rows=True)) == 20
    bench.assert_each_row_has_its_answer(tickets(20))
    bench.assert_billed_once(tickets(20))


@one_vendor
def test_nul_and_nan_do_not_reach_xcom(bench):
    [row] = Steps(bench, [{"text": "a\0b", "score": float("nan"), "blob": b"\xff"}]).finish()
    assert (row["answer"], row["score"], row["blob"]) == ("echo: a\ufffdb", None, "/w==")


@one_vendor
def test_cancel_stops_the_jobs_and_only_a_clear_buys_the_rest(bench):
    bench.service.hold(answered=15)
    steps = Steps(bench, tickets(100))
    assert execute(steps.then(LLMBatchCancelOperator)) == steps.job["jobs"]
    assert [job.state for job in bench.service.jobs] == ["cancelled"] * 2
    sensor, ti = steps.then(LLMBatchSensor, poke_interval=0.02), TaskInstance("next")
    with pytest.raises(AirflowFailException, match="stopped the run"):
        run_task(sensor, ti)
    bench.service.release()
    ti.clear()
    run_task(sensor, ti)
    assert len(execute(steps.then(LLMBatchResultsOperator))) == 100
    assert bench.billed_twice() == bench.lost_on_cancel(30)


def test_a_job_made_elsewhere_is_awaited_and_read(bench):
    bench.service.hold()
    job = hook_for(bench).create_job([f"ticket {n}" for n in range(12)])
    sensor = elsewhere(bench, LLMBatchSensor, job.id, deferrable=True, poke_interval=0.02)
    deferred = execute(sensor)
    assert isinstance(deferred, TaskDeferred)
    bench.service.release()
    assert execute(sensor, event=fire(deferred.trigger)) is None
    rows = execute(elsewhere(bench, LLMBatchResultsOperator, job.id))
    assert {int(row["id"]): row["answer"] for row in rows} == {n: f"echo: ticket {n}" for n in range(12)}
    assert execute(elsewhere(bench, LLMBatchCancelOperator, job.id)) == []


def test_a_job_made_elsewhere_is_cancelled_and_then_fails_the_sensor(bench):
    bench.service.hold()
    job = hook_for(bench).create_job(["a"] * 12)
    assert execute(elsewhere(bench, LLMBatchCancelOperator, job.id)) == [job.id]
    with pytest.raises(AirflowFailException, match="ended cancelled"):
        run_task(elsewhere(bench, LLMBatchSensor, job.id, poke_interval=0.02))


def test_the_hook_creates_reads_lists_and_cancels(bench):
    hook, prompts = hook_for(bench), {f"record{n:05}": f"ticket {n}" for n in range(10)}
    bench.service.page_size = 2
    bench.service.respond = lambda call: Reply(error=400, message="bad") if call.prompt == "ticket 3" else "fine"
    done = [hook.create_job(prompts).id for _ in range(4)]
    bench.service.hold()
    running = hook.create_job(prompts)

    assert not running.status.ended
    assert [job.id for job in hook.list_jobs()] == [running.id, *reversed(done)]
    assert [job.id for job in hook.list_jobs(status="completed", limit=3)] == done[:0:-1]
    assert list(hook.list_jobs(created_after=datetime.now(UTC) + timedelta(hours=1))) == []
    assert {r.id: r.status for r in hook.iter_results(done[0])} == {
        id_: "error" if prompt == "ticket 3" else "ok" for id_, prompt in prompts.items()
    }
    with pytest.raises(LLMError, match="no results yet"):
        hook.iter_results(running.id)
    assert hook.cancel_job(running.id).status in (BatchStatus.CANCELLED, BatchStatus.CANCELLING)
    assert hook.cancel_job(done[0]).status is BatchStatus.COMPLETED


@one_vendor
def test_a_poking_sensor_that_is_marked_failed_between_pokes_cancels(bench, monkeypatch):
    bench.service.hold()
    sensor, cancelled = Steps(bench, tickets(20)).then(LLMBatchSensor)(), threading.Event()
    monkeypatch.setattr("airflow_provider_llm._airflow.handle.airflow_states", lambda task: ("failed", None))
    bench.service.after("cancel", cancelled.set)
    assert not sensor.poke({"ti": TaskInstance("next")})
    sensor.on_kill()
    assert cancelled.wait(60)
