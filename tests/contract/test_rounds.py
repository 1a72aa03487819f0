"""Rows are retried, not jobs, and a quota is a wait."""

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, TaskDeferred
from pydantic import BaseModel

from airflow_provider_llm.testing import Reply
from tests.contract.conftest import one_vendor
from tests.harness import execute, fire, tickets


def test_shuffled_results_are_joined_by_key(bench):
    bench.run(tickets(12), mode="batch")
    bench.assert_each_row_has_its_answer(tickets(12))


@one_vendor
def test_answers_are_validated_here(bench):
    class Score(BaseModel):
        score: int

    answers = {
        "ticket 0": '{"score":null}',
        "ticket 1": "About seven.",
        "ticket 2": 'Sure.\n```json\n{"score":12}\n```',
    }
    bench.service.respond = lambda call: answers.get(call.prompt, '{"score":1}')
    bench.run(tickets(12), output_type=Score, max_failed_fraction=1, max_rounds=1)
    assert [(row["answer_status"], row["answer"], row["answer_raw"]) for row in bench.rows[:3]] == [
        ("invalid", None, answers["ticket 0"]),
        ("invalid", None, answers["ticket 1"]),
        ("ok", {"score": 12}, answers["ticket 2"]),
    ]
    assert {(call.batch, tuple(call.schema["properties"])) for call in bench.service.calls} == {(True, ("score",))}


def test_only_rows_that_can_do_better_are_sent_again(bench):
    first = [
        Reply(error=429),
        Reply(error=500),
        Reply(line="missing"),
        Reply(""),
        Reply(error=400),
        Reply(finish="refusal"),
    ]
    first = {f"ticket {n}": reply for n, reply in enumerate(first)}
    bench.service.respond = lambda call: first.get(call.prompt, "fine") if call.attempt == 1 else "better"
    receipt = bench.run(tickets(20), max_failed_fraction=0.1)
    assert bench.column("answer")[:7] == ["better"] * 4 + [None, None, "fine"]
    assert (receipt["sent"], receipt["resent"], len(bench.service.calls)) == (20, 4, 24)


def test_a_repeated_or_damaged_line_affects_only_its_row(bench):
    lines = {"ticket 0": "repeated", "ticket 1": "damaged"}
    bench.service.respond = lambda call: Reply(f"echo: {call.prompt}", line=lines.get(call.prompt, "whole"))
    bench.run(tickets(20), max_rounds=1, max_failed_fraction=0.05)
    assert bench.column("answer_status") == ["ok", "error"] + ["ok"] * 18
    assert "line" in bench.column("answer_error")[1]


def test_every_row_failing_fails_the_task_with_the_reason(bench):
    bench.service.respond = lambda call: Reply(error=400, message="Unsupported parameter: seed")
    with pytest.raises(AirflowException, match=r"10 of 10 rows failed.*Unsupported parameter: seed"):
        bench.run(tickets(10))
    assert all("Unsupported parameter" in error for error in bench.column("answer_error"))
    assert len(bench.service.calls) == 10


@pytest.mark.parametrize("ending", ["expired", "partial", "failed"])
def test_answers_of_an_unfinished_job_are_kept(bench, ending):
    bench.service.end_next(ending, answered=38, message="Internal error")
    receipt = bench.run(tickets(50))
    bench.assert_each_row_has_its_answer(tickets(50))
    lost = bench.billed_twice()
    assert lost in (0, bench.lost_on_cancel(38))
    in_jobs = [job.records for job in bench.service.jobs][1:]
    assert (in_jobs, bench.service.bill.live) == (([], 12) if receipt["resent"] == 12 else ([50], 0))
    assert receipt["resent"] in (12, 12 + bench.lost_on_cancel(38))


def test_results_that_vanished_are_bought_again_but_not_for_ever(bench):
    bench.service.after("get", bench.service.expire_files)
    with pytest.raises(AirflowException, match="no result file"):
        bench.run(tickets(30), max_rounds=9)
    assert len(bench.service.jobs) == 2


@one_vendor
def test_max_active_jobs_paces_a_task(bench):
    bench.service.job_seconds = 0.1
    bench.run(tickets(250), max_active_jobs=2, deferrable=True)
    assert (bench.service.peak_active_jobs, len(bench.service.jobs)) == (2, 5)


def test_a_quota_of_jobs_is_a_wait(bench):
    bench.service.max_active_jobs = 2
    bench.service.hold()
    make = bench.task(tickets(250), deferrable=True)
    deferred = execute(make, bench.ti)
    assert isinstance(execute(make, bench.ti, fire(deferred.trigger)), TaskDeferred)
    bench.service.release()
    bench.ti.retry()
    bench.run(tickets(250), deferrable=True)
    bench.assert_billed_once(tickets(250))
    assert bench.service.stored_files() == []


def test_a_part_waits_for_room_in_the_token_queue(bench):
    rows = [{"text": f"{n:04}" + "x" * 3_996} for n in range(150)]
    bench.service.max_queued_tokens, bench.service.job_seconds = 111_000, 0.5
    bench.run(rows, max_rounds=1, max_tokens=2_000)
    bench.assert_billed_once(rows)
    assert sum(job.records for job in bench.service.jobs if job.state == "completed") == 150


def test_a_part_that_can_never_fit_is_split(bench):
    rows = [{"text": f"{n:04}" + "x" * 3_996} for n in range(40)]
    bench.service.max_queued_tokens = 15_000
    bench.run(rows, max_rounds=1, max_tokens=2_000, deadline=120)
    bench.assert_billed_once(rows)


@one_vendor
def test_a_part_that_can_neither_fit_nor_shrink_ends_the_task(bench):
    bench.service.max_queued_tokens = 10
    with pytest.raises((AirflowException, AirflowFailException), match=r"cannot be made smaller|deadline"):
        bench.run(tickets(15), deadline=2)
    assert bench.service.bill.total == 0


@pytest.mark.parametrize("deferrable", [False, True])
def test_a_failed_status_call_is_not_the_jobs_state(bench, deferrable):
    bench.service.job_seconds = 0.3
    for operation, fault in [("get", "throttle"), ("get", "server"), ("download", "server"), ("upload", "server")]:
        bench.service.fail_next(operation, fault, times=3)
    bench.run(tickets(20), deferrable=deferrable, max_rounds=1)
    bench.assert_each_row_has_its_answer(tickets(20))
    assert (len(bench.service.jobs), bench.service.operations["cancel"]) == (1, 0)


@pytest.mark.parametrize("deferrable", [False, True])
def test_credentials_are_renewed(bench, deferrable):
    service, polls = bench.service, []
    field = "login" if service.connection["conn_type"] == "aws" else "password"

    def rotate():
        polls.append(1)
        if len(polls) % 3 == 0:
            service.revoke(f"key{len(polls) - 3}" if len(polls) > 3 else service.connection[field])
            bench.connect(service.connection | {field: f"key{len(polls)}"})
        if len(polls) == 9:
            service.release()

    service.hold()
    service.after("get", rotate)
    bench.run(tickets(20), deferrable=deferrable)
    bench.assert_billed_once(tickets(20))
    assert len(service.jobs) == 1


@pytest.mark.parametrize(("mode", "operation"), [("batch", "create"), ("live", "live")])
def test_a_refused_key_fails_at_once_with_no_retry_and_no_secret(bench, mode, operation):
    bench.service.fail_next(operation, "denied", times=1_000)
    with pytest.raises(AirflowFailException) as failure:
        bench.run(tickets(100), mode=mode, concurrency=2)
    assert bench.service.operations[operation] <= 2
    assert bench.service.connection["password"] not in str(failure.value)
