"""Sweeps trust the service in memory, so it must behave like a vendor and notice a double purchase."""

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import BatchStatus, LLMBatchHook
from tests.harness import execute, tickets

ROWS = tickets(20)


def test_a_job_ends_only_when_the_given_clock_says_so(memory):
    service, hook = memory.service, LLMBatchHook(memory.service.model)
    service.now, service.job_seconds = lambda: 100.0, 3_600
    job = hook.create_job(["a", "b"])
    service.now = lambda: 3_699.0
    assert (hook.get_job(job.id).status, service.bill.total) == (BatchStatus.IN_PROGRESS, 0)
    service.now = lambda: 3_700.0
    assert [result.text for result in hook.iter_results(job.id)] == ["echo: b", "echo: a"]
    assert [each.status for each in hook.list_jobs()] == [BatchStatus.COMPLETED]


def test_a_request_that_is_bought_twice_shows_on_the_bill(memory):
    for mode in ("batch", "live"):
        memory.next_day()
        memory.run(ROWS, mode=mode, reuse=False)
        memory.assert_each_row_has_its_answer(ROWS)
    assert (memory.service.bill.batch, memory.service.bill.live, memory.billed_twice()) == (20, 20, 20)


def test_a_create_whose_reply_was_lost_is_found_by_its_token(memory):
    memory.service.fail_next("create", "lost_reply")
    memory.run(ROWS)
    assert (len(memory.service.jobs), memory.service.operations["list"], memory.service.stored_files()) == (1, 1, [])


@pytest.mark.parametrize("ending", ["partial", "expired", "failed"])
def test_a_job_that_ends_early_delivers_what_it_billed(memory, ending):
    memory.service.end_next(ending, answered=8)
    memory.run(ROWS, mode="batch")
    assert [(job.state, job.records) for job in memory.service.jobs] == [(ending, 20), ("completed", 12)]
    memory.assert_billed_once(ROWS)


def test_a_cancelled_job_delivers_what_it_billed(memory):
    memory.service.hold(answered=8)
    execute(memory.task(ROWS, deferrable=True), memory.ti)
    LLMBatchHook(memory.service.model).cancel_job(memory.service.jobs[0].id)
    memory.service.release()
    with pytest.raises(AirflowFailException, match="8 finished answers are kept"):
        memory.run(ROWS)
    memory.ti.clear()
    memory.run(ROWS)
    memory.assert_billed_once(ROWS)
