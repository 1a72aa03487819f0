import time

import pytest
from airflow.providers.common.compat.sdk import AirflowException
from pydantic import BaseModel, field_validator

from airflow_provider_llm.testing import Reply
from tests.harness import TaskInstance


def test_identical_requests_are_sent_once(bedrock):
    receipt = bedrock.run(["a", "b", "a", "a"], request_params={"temperature": 0})
    assert (receipt["sent"], receipt["reused"], bedrock.service.bill.total) == (2, 2, 2)
    assert bedrock.column("answer") == ["echo: a", "echo: b", "echo: a", "echo: a"]
    assert sum(bedrock.column("answer_cost_usd")) == pytest.approx(receipt["cost_usd"])


def test_with_a_temperature_repeats_are_samples_that_a_rerun_reuses(bedrock):
    bedrock.service.respond = lambda call: f"{call.prompt}{call.attempt}"
    bedrock.run(["a", "b", "a"], request_params={"temperature": 0.7})
    first = bedrock.column("answer")
    bedrock.next_day()
    bedrock.run(["a", "b", "a", "a"], request_params={"temperature": 0.7})
    assert (sorted(first), bedrock.column("answer")) == (["a1", "a2", "b1"], [*first, "a3"])


def test_repeats_are_found_across_chunks(bedrock):
    rows = [{"text": f"ticket {n % 150}"} for n in range(25_000)]
    assert bedrock.run(rows)["sent"] == 150
    bedrock.assert_each_row_has_its_answer(rows)
    assert bedrock.column("answer_reused").count(False) == 150


def test_another_model_is_sent_and_named(bedrock):
    bedrock.run(["a"])
    assert bedrock.run(["a"], model="bedrock:amazon.nova-lite-v1:0")["changed"] == ["model"]
    assert bedrock.run(["a"])["sent"] == 0


def test_reuse_false_buys_again_and_later_runs_get_the_newest(bedrock):
    bedrock.service.respond = lambda call: str(call.attempt)
    for changes, answer in [({}, "1"), ({"reuse": False}, "2"), ({}, "2")]:
        bedrock.next_day()
        bedrock.run(["a"], **changes)
        assert bedrock.column("answer") == [answer]


def test_reuse_scope_shares_answers_between_tasks(bedrock):
    sent = []
    for task_id, scope in [("one", None), ("two", None), ("three", "shared"), ("four", "shared")]:
        bedrock.ti = TaskInstance(task_id)
        sent.append(bedrock.run(["a"], reuse_scope=scope)["sent"])
    assert sent == [1, 1, 1, 0]


def test_reuse_for_sets_an_age_but_a_run_keeps_what_it_reused(bedrock, monkeypatch):
    from airflow_provider_llm._core.run.clock import Clock

    bedrock.run(["a"], reuse_for=3_600)
    bedrock.next_day()
    assert bedrock.run(["a"], reuse_for=3_600)["sent"] == 0
    monkeypatch.setattr(Clock, "now", lambda self: time.time() + 7_200)
    bedrock.ti.clear()
    assert bedrock.run(["a"], reuse_for=3_600)["sent"] == 0
    bedrock.next_day()
    assert bedrock.run(["a"], reuse_for=3_600)["sent"] == 1


def test_stored_answers_are_validated_on_read(bedrock):
    def model(least):
        class Score(BaseModel):
            score: int

            @field_validator("score")
            @classmethod
            def high_enough(cls, score):
                assert score >= least
                return score

        return Score

    bedrock.service.respond = lambda call: f'{{"score": {call.attempt}}}'
    for least, score in [(1, 1), (2, 2), (2, 2)]:
        bedrock.next_day()
        bedrock.run(["a"], output_type=model(least))
        assert bedrock.column("answer") == [{"score": score}]


def test_an_answer_that_was_replaced_does_not_return_when_its_successor_is_rejected(bedrock):
    def model(rejected):
        class Score(BaseModel):
            score: int

            @field_validator("score")
            @classmethod
            def is_allowed(cls, score):
                assert score != rejected
                return score

        return Score

    bedrock.service.respond = lambda call: f'{{"score": {call.attempt}}}'
    for rejected, reuse, score in [(0, True, 1), (0, False, 2), (2, True, 3)]:
        bedrock.next_day()
        bedrock.run(["a"], output_type=model(rejected), reuse=reuse)
        assert bedrock.column("answer") == [{"score": score}]


def test_an_unbilled_failure_is_tried_again_by_the_next_try(bedrock):
    bedrock.service.respond = lambda call: Reply(error=500) if call.attempt <= 3 else "fine"
    with pytest.raises(AirflowException, match="1 of 1 row failed"):
        bedrock.run(["a"])
    bedrock.ti.retry()
    assert bedrock.run(["a"])["counts"]["ok"] == 1


def test_retry_failed_buys_failures_once_for_all_retries(bedrock):
    bedrock.service.respond = lambda call: Reply("no", finish="refusal")
    for _ in range(3):
        with pytest.raises(AirflowException, match="refused"):
            bedrock.run(["a"], retry_failed=True)
        bedrock.ti.retry()
    assert bedrock.service.bill.total == 1


def test_a_rejection_that_max_tokens_caused_goes_when_it_is_lowered(bedrock):
    bedrock.service.respond = lambda call: Reply(error=400) if call.max_tokens > 2_048 else "fine"
    bedrock.run(["a"], max_tokens=9_000, max_failed_fraction=1)
    assert bedrock.run(["a"], max_tokens=2_000)["counts"]["ok"] == 1
