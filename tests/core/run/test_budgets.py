"""Caps are spent in waves, and runs that name one budget share it."""

import json
import logging
import shutil
import time
from typing import Annotated

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, TaskDeferred
from pydantic import AfterValidator

from airflow_provider_llm._core.budget.shared import BudgetFolder
from airflow_provider_llm._core.contract.settings import Budget
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import Reply
from tests.harness import TaskInstance, execute, run_task, tickets

# An output token costs a dollar, in jobs too. An answer has one, and could have eight.
MONEY = {"prices": {"input": 0, "output": 1e6, "batch_output": 1e6}, "max_tokens": 8}


@pytest.fixture(autouse=True)
def one_token(memory, monkeypatch):
    monkeypatch.setattr(decisions, "PATIENCE_SECONDS", -1)  # no test here has two runs at work at once
    memory.service.respond = lambda call: "1234"


def billed(memory):
    return memory.service.bill.output_tokens


def balance(memory):
    return BudgetFolder.of(Budget(name="team", usd=0), Location.local(memory.work_dir)).read()


def learn_length(memory):
    memory.run(tickets(5, start=10_000), **MONEY)
    memory.next_day()
    memory.service.bill.output_tokens = 0


def day(memory, number, rows, usd, per=None, **more):
    """The arguments of `run_task` and `execute` for one run under the budget."""
    budget, place = {"name": "team", "usd": usd, "per": per}, str(memory.folder / f"out{number}")
    task = memory.task(tickets(rows, start=1_000 * number), budget=budget, destination=place, **MONEY | more)
    return task, TaskInstance("triage", run_id=f"day{number}")


@pytest.mark.parametrize("knows_length", [False, True])
def test_a_bound_of_eight_bills_finishes_under_two_in_at_most_eight_waves(memory, knows_length):
    if knows_length:
        learn_length(memory)
    jobs = len(memory.service.jobs)
    assert memory.run(tickets(400), max_cost_usd=800, **MONEY)["counts"]["ok"] == billed(memory) == 400
    assert len(memory.service.jobs) - jobs + (not knows_length) <= 8


def test_the_estimate_and_the_log_say_how_many_waves_and_what_would_make_one(memory, caplog):
    learn_length(memory)
    estimate = memory.run(tickets(400), max_cost_usd=800, estimate_only=True, **MONEY)["estimate"]
    assert (estimate["waves"], estimate["one_wave_max_tokens"]) == (6, 2)
    with caplog.at_level(logging.INFO):
        memory.run(tickets(400), max_cost_usd=800, **MONEY)
    assert "in about 6 waves. With max_tokens=2 they would go in one." in caplog.text
    assert len(memory.service.jobs) == 1 + 6


def test_on_demand_it_takes_one_round_and_spends_up_to_the_last_bound(memory, caplog):
    learn_length(memory)
    with caplog.at_level(logging.INFO):
        assert memory.run(tickets(400), max_cost_usd=407, mode="live", **MONEY)["counts"]["ok"] == 400
    assert "Round 2" not in caplog.text


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_once_real_costs_show_that_the_rest_cannot_fit_it_stops_and_keeps_the_answers(memory, mode):
    learn_length(memory)
    memory.service.respond = lambda call: "1234" * 4
    with pytest.raises(AirflowFailException, match=r"Nothing more was sent.*Finishing would take .* about \$1,608"):
        memory.run(tickets(400), max_cost_usd=800, mode=mode, **MONEY)
    assert billed(memory) <= 400
    memory.ti.clear()
    memory.run(tickets(400), max_cost_usd=1_608, mode=mode, **MONEY)
    assert billed(memory) == 1_600


def test_a_known_cost_over_the_cap_sends_nothing(memory):
    learn_length(memory)
    with pytest.raises(AirflowFailException, match="Nothing was sent"):
        memory.run(tickets(400), max_cost_usd=399, **MONEY)
    assert billed(memory) == 0


@pytest.mark.parametrize(("rows", "cap", "most"), [(400, 800, 5), (5_000, 30_000, 100), (100, 100, 0)])
def test_a_guess_over_the_cap_is_tested_on_a_few_requests(memory, caplog, rows, cap, most):
    memory.service.respond = lambda call: "1234" * 8
    for _ in range(2):
        with pytest.raises(AirflowFailException, match="more than max_cost_usd"):
            memory.run(tickets(rows), max_cost_usd=cap, **MONEY)
        memory.ti.clear()
    assert memory.service.bill.total == most
    assert "minimum" not in caplog.text  # they go on demand to be quick


@pytest.mark.parametrize(("mode", "finishes"), [("auto", True), ("batch", False)])
def test_a_wave_too_small_for_a_job_goes_on_demand_only_in_auto(memory, mode, finishes):
    learn_length(memory)
    task = memory.task(tickets(100), max_cost_usd=300, mode=mode, options={"limits": {"min_records": 100}}, **MONEY)
    if finishes:
        assert run_task(task)["counts"]["ok"] == memory.service.bill.live == 100
    else:
        with pytest.raises(AirflowFailException, match="Nothing was sent"):
            run_task(task)


def test_a_spent_budget_fails_for_good_and_a_clear_goes_on_once_it_is_raised(memory):
    learn_length(memory)
    run_task(*day(memory, 1, 50, 90))
    task, ti = day(memory, 2, 50, 90)
    with pytest.raises(AirflowFailException, match=r"'team' has spent \$50.00 of its \$90.00.* about \$18.00 more"):
        run_task(task, ti)
    ti.clear()
    run_task(day(memory, 2, 50, 108)[0], ti)
    assert (billed(memory), balance(memory).spent, balance(memory).holds) == (100, {"": 100}, ())


def test_a_guess_is_not_tried_on_a_budget_that_has_nothing_left(memory):
    memory.service.hold()
    execute(*day(memory, 1, 1, 8, deferrable=True))
    with pytest.raises(AirflowFailException, match=r"Nothing was sent.* has spent \$0.00 of its \$0.00"):
        execute(*day(memory, 2, 1, 0, mode="live", deadline=1))


def test_a_run_waits_deferred_for_money_that_another_has_reserved(memory, caplog):
    learn_length(memory)
    memory.service.hold()
    first, second = day(memory, 1, 10, 85, deferrable=True), day(memory, 2, 10, 85, deferrable=True)
    with caplog.at_level(logging.INFO):
        assert all(isinstance(execute(*run), TaskDeferred) for run in (first, second))
    assert (len(memory.service.jobs), "Waiting for $18.00 in the budget 'team'" in caplog.text) == (2, True)
    memory.service.release()
    # The first never wakes, so the second collects its job and settles for it.
    assert run_task(*second)["counts"]["ok"] == 10
    assert (billed(memory), balance(memory).spent, balance(memory).holds) == (20, {"": 20}, ())
    assert run_task(*first)["counts"]["ok"] == 10
    assert (billed(memory), balance(memory).spent) == (20, {"": 20})


def _is_not_a_draft(answer):
    if answer == "draf":
        raise ValueError("That is a draft.")
    return answer


def drafts(call):
    return "1234" if call.feedback else "draf"


def fails_once(call):
    return "1234" if call.attempt > 1 else Reply(error=500)


CHECKED = {"output_type": Annotated[str, AfterValidator(_is_not_a_draft)], "deferrable": True, "mode": "batch"}


def short_of_money_to_retry(memory, respond):
    """Two runs have a round to send again, and a third has reserved the rest of the budget for a job that goes on."""
    learn_length(memory)
    memory.service.respond = respond
    memory.service.hold()
    runs = [day(memory, number, 5, 100, max_failed_fraction=1.0, **CHECKED) for number in (1, 2)]
    for run in runs:
        execute(*run)
    memory.service.release()
    memory.service.hold()
    execute(*day(memory, 3, 12, 1_000, **CHECKED))
    assert all(isinstance(execute(*run), TaskDeferred) for run in runs * 2)
    assert len(memory.service.jobs) == 1 + 3
    return runs


@pytest.mark.parametrize(("respond", "bill"), [(drafts, 2 * 10 + 12), (fails_once, 10)])
def test_a_retry_round_waits_deferred_for_money_that_another_run_has_reserved(memory, caplog, respond, bill):
    with caplog.at_level(logging.INFO):
        runs = short_of_money_to_retry(memory, respond)
    assert caplog.text.count("Waiting for $8.00 in the budget 'team'") == 2
    memory.service.release()
    assert [run_task(*run)["counts"]["ok"] for run in runs] == [5, 5]
    assert (billed(memory), balance(memory).spent, balance(memory).holds) == (bill, {"": bill}, ())


@pytest.mark.parametrize(("retry_failed", "sent"), [(False, 0), (True, 12)])
def test_a_last_answer_that_another_run_collected_unchecked_is_not_bought_again(memory, retry_failed, sent):
    learn_length(memory)
    memory.service.respond, job = drafts, CHECKED | {"max_rounds": 1, "max_failed_fraction": 1.0}
    memory.service.hold()
    execute(*(first := day(memory, 1, 12, 100, **job)))
    memory.service.release()
    run_task(*day(memory, 2, 5, 100, **job))  # it needs what the first has reserved, and so settles for it
    assert balance(memory).holds == ()
    run_task(*first)
    make, _ = day(memory, 1, 12, 100, retry_failed=retry_failed, **job)
    receipt = run_task(make, TaskInstance("triage", run_id="next night"))
    assert (receipt["sent"], receipt["counts"]["invalid"]) == (sent, 12)


def test_a_run_that_waits_to_retry_holds_only_what_it_expects_to_need(memory):
    short_of_money_to_retry(memory, drafts)
    held = {hold.task.run_id: (hold.bound_usd, hold.expected_usd) for hold in balance(memory).holds}
    assert (balance(memory).spent, held) == ({"": 10}, {"day1": (0, 5), "day2": (0, 5), "day3": (96, 0)})


@pytest.mark.parametrize("first", [0, 1])
@pytest.mark.parametrize(("left", "good"), [(18, [5, 5]), (12, [5, 0])])
def test_runs_that_wait_to_retry_do_not_wait_for_each_other(memory, first, left, good):
    """With $12 left, neither can send beside what the other expects to need, so the older one goes."""
    runs, receipts = short_of_money_to_retry(memory, drafts), {}
    memory.service.respond = lambda call: (
        "1234" * (1 if call.feedback else 6 + (left == 12) * (int(call.prompt[-1]) % 2))
    )
    memory.service.release()
    for place in [first, 1 - first] * 10:
        if place not in receipts and not isinstance(result := execute(*runs[place]), TaskDeferred):
            receipts[place] = result["counts"]["ok"]
    assert (receipts, balance(memory).holds) == (dict(enumerate(good)), ())
    assert balance(memory).spent == {"": billed(memory)} == {"": 100 - left + sum(good)}


def test_a_run_whose_money_another_has_settled_still_repairs_its_rows(memory):
    learn_length(memory)
    memory.service.respond = drafts
    memory.service.hold()
    asleep = day(memory, 1, 10, 85, **CHECKED)
    execute(*asleep)
    memory.service.release()
    assert run_task(*day(memory, 2, 10, 85, **CHECKED))["counts"]["ok"] == 10
    assert (balance(memory).spent, balance(memory).holds) == ({"": 30}, ())
    assert run_task(*asleep)["counts"]["ok"] == 10
    assert (billed(memory), balance(memory).spent, balance(memory).holds) == (40, {"": 40}, ())


def test_a_run_that_has_begun_keeps_its_expected_cost(memory):
    learn_length(memory)
    memory.service.hold()
    first = day(memory, 1, 100, 160, deferrable=True)
    execute(*first)
    memory.service.release()
    memory.service.hold()
    assert isinstance(execute(*day(memory, 2, 100, 160, deferrable=True)), TaskDeferred)
    assert (balance(memory).spent, [hold.expected_usd for hold in balance(memory).holds]) == ({"": 20}, [80])
    memory.service.release()
    assert run_task(*first)["counts"]["ok"] == billed(memory) == 100


def test_a_run_does_not_begin_with_the_room_that_the_last_waves_need(memory):
    learn_length(memory)
    memory.service.hold()
    for number in (1, 2):
        assert isinstance(execute(*day(memory, number, 10, 95, deferrable=True)), TaskDeferred)
    assert [hold.task.run_id for hold in balance(memory).holds] == ["day1"]


def test_a_cleared_run_settles_what_it_had_reserved_before_it_was_purged(memory):
    learn_length(memory)
    memory.service.hold()
    task, ti = day(memory, 1, 10, 85, deferrable=True, deadline=2)
    execute(task, ti)
    [folder] = memory.work_dir.glob("runs/*/*/day1-*")
    shutil.rmtree(folder)
    ti.clear()
    with pytest.raises(AirflowFailException, match=r"has spent \$80.00"):
        run_task(task, ti)


def test_what_a_run_with_no_records_had_reserved_counts_as_spent(memory):
    learn_length(memory)
    memory.service.hold()
    execute(*day(memory, 1, 10, 85, deferrable=True))
    [folder] = memory.work_dir.glob("runs/*/*/day1-*")
    shutil.rmtree(folder)
    with pytest.raises(AirflowFailException, match=r"has spent \$80.00"):
        run_task(*day(memory, 2, 10, 85))


def test_spending_belongs_to_the_period_in_which_it_was_reserved(memory, monkeypatch):
    memory.service.hold()
    first, today = day(memory, 1, 10, 80, "day", deferrable=True), time.strftime("%Y-%m-%d", time.gmtime())
    execute(*first)
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + 86_400)
    memory.service.release()
    run_task(*day(memory, 2, 10, 80, "day"))
    run_task(*first)
    assert balance(memory).spent == {today: 10, time.strftime("%Y-%m-%d", time.gmtime(time.time())): 10}


def test_it_holds_together_with_max_cost_usd(memory):
    learn_length(memory)
    with pytest.raises(AirflowFailException, match="max_cost_usd=40"):
        run_task(*day(memory, 1, 50, 1_000, max_cost_usd=40))
    run_task(*day(memory, 2, 50, 1_000, max_cost_usd=100))
    assert balance(memory).spent == {"": 50}


def test_one_name_cannot_have_two_periods(memory):
    run_task(*day(memory, 1, 1, 100, "month"))
    with pytest.raises(AirflowFailException, match="a cap for each month in this work_dir"):
        run_task(*day(memory, 2, 1, 100, "day"))


@pytest.mark.parametrize("damage", [lambda _: "", lambda _: "{}", lambda text: text.replace('"":1.0', '"":0.0')])
def test_a_damaged_record_stops_the_buying(memory, damage):
    run_task(*day(memory, 1, 1, 100))
    record = max(memory.work_dir.glob("budgets/*/*.json"))
    assert json.loads(record.read_text())["spent"] == {"": 1}
    record.write_text(damage(record.read_text()))
    with pytest.raises(AirflowFailException, match="is damaged"):
        run_task(*day(memory, 2, 1, 100))
    assert billed(memory) == 1


@pytest.mark.parametrize(
    "budget",
    [
        {"name": "a"},
        {"usd": 1},
        {"name": " ", "usd": 1},
        {"name": "a", "usd": -1},
        {"name": "a", "usd": 1, "per": "week"},
        5,
    ],
)
def test_a_budget_that_is_not_whole_is_refused(memory, budget):
    with pytest.raises(AirflowFailException, match="budget"):
        memory.task(tickets(1), budget=budget)()


def test_a_budget_needs_a_price(memory, monkeypatch):
    monkeypatch.setattr("tests.memory_service.MemoryBackend.list_price", lambda self: None)
    with pytest.raises(
        AirflowFailException, match="The budget 'team' cannot be kept, because the model has no known price"
    ):
        run_task(*day(memory, 1, 1, 100, prices=None))


@pytest.mark.parametrize("has_job", [False, True])
def test_a_new_name_is_a_way_out_of_a_damaged_record(memory, has_job):
    run_task(*day(memory, 1, 1, 100))
    task, ti = day(memory, 2, 5, 100, deferrable=True)
    if has_job:
        memory.service.hold()
        execute(task, ti)
        memory.service.release()
    max(memory.work_dir.glob("budgets/*/*.json")).write_text("")
    with pytest.raises(AirflowFailException, match="give the budget a new name"):
        run_task(task, ti)
    ti.clear()
    renamed = memory.task(tickets(5, start=2_000), budget={"name": "other", "usd": 99}, **MONEY)
    assert (run_task(renamed, ti)["counts"]["ok"], billed(memory)) == (5, 6)


def test_a_job_finds_out_where_no_call_fits_a_twentieth_of_the_cap(memory):
    prices = {"input": 0, "output": 2e6, "batch_output": 1e6}
    assert memory.run(tickets(100), max_cost_usd=200, max_tokens=8, prices=prices)["counts"]["ok"] == 100
