"""A card's progress at each record of a run that goes in waves or in packs."""

import json
import time
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.ledger.events import Record
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.run.progress import JobProgress
from airflow_provider_llm._core.status.overview import overview_of
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import Reply
from tests.core.run.test_budgets import MONEY, day, drafts, learn_length, one_token, short_of_money_to_retry  # noqa: F401
from tests.harness import execute, run_task, tickets
from tests.tab import tab, task_of


def states(memory, run="*"):
    [folder], state = memory.work_dir.glob(f"runs/*/*/{run}"), State()
    for file in sorted(folder.glob("ledger/??????.json")):
        Ledger(Location.local(folder), time.time).replay(state, Record.model_validate_json(file.read_text()))
        if state.current.rounds:
            yield state


@pytest.mark.parametrize(("mode", "usd"), [("batch", 200), ("live", 120)])
@pytest.mark.parametrize("flaky", [False, True])
def test_progress_holds_across_waves(memory, mode, usd, flaky):
    learn_length(memory)
    memory.service.respond = lambda call: (
        Reply(error=500) if flaky and call.attempt == 1 and call.prompt.endswith("7") else "1234"
    )
    task, ti = day(memory, 1, 100, usd, mode=mode)
    run_task(task, ti)
    seen = [overview_of(state, {}, {}) for state in states(memory, "day1-*")]
    assert {(run.to_send, run.rows.distinct, run.rows.reused) for run in seen} == {(100, 100, 0)}
    assert all(0 <= run.rows.failed <= 10 * flaky and run.rows.done <= run.sent for run in seen)
    good, waves = [run.rows.ok for run in seen], list(dict.fromkeys(run.wave for run in seen))
    assert (good == sorted(good), good[-1]) == (True, 100)
    assert waves == ([None] if mode == "live" else list(range(1, len(waves) + 1)))
    assert (f"{len(waves)} waves" in tab(task_of(ti)).text) == (mode == "batch")


def test_a_run_that_waits_to_retry_names_the_budget(memory):
    (task, ti), _ = short_of_money_to_retry(memory, drafts)
    assert "It needs $8.00 of the budget 'team'" in tab(task_of(ti, "deferred")).text
    memory.service.release()
    run_task(task, ti)
    seen = [overview_of(state, {}, {}) for state in states(memory, "day1-*")]
    assert all(0 <= run.rows.failed <= 5 - run.rows.ok for run in seen)
    assert (seen[-1].rows.ok, seen[-1].rows.failed) == (5, 0)


@pytest.mark.parametrize("mode", ["batch", "live"])
def test_a_run_that_stops_shows_what_it_did_not_send(memory, mode):
    learn_length(memory)
    memory.service.respond = lambda call: "1234" * 4
    task, ti = day(memory, 1, 100, 200, mode=mode)
    with pytest.raises(AirflowFailException):
        run_task(task, ti)
    card, bought = tab(task_of(ti, "failed")), memory.service.bill.total - 5
    assert card["Answered", "Failed", "Requests sent"] == (str(bought), "0", f"{bought} of 100")


def test_the_card_names_the_wave_and_the_budget_that_it_waits_for(memory):
    learn_length(memory)
    memory.service.hold()
    runs = day(memory, 1, 100, 160, deferrable=True), day(memory, 2, 10, 160, deferrable=True)
    for run in runs:
        execute(*run)
    first, second = (tab(task_of(ti, "deferred")) for _, ti in runs)
    assert ("Wave 1 · Times out" in first.text, first["Requests sent"]) == (True, "20 of 100")
    assert (second.states, second["Requests sent"]) == (["waiting"], "0 of 10")
    assert "Waiting: It needs $18.00 of the budget 'team'" in second.text


def test_the_estimate_on_the_command_line_tells_of_waves(memory):
    learn_length(memory)
    assert "in about 6 waves" in summary(memory.run(tickets(400), max_cost_usd=800, estimate_only=True, **MONEY))


def test_packs_count_as_their_rows(memory):
    def all_but_one(call):
        if "answers" not in call.schema["properties"]:
            return '{"label": "a"}'
        kept = (one for one in json.loads(call.prompt) if one["input"] != "ticket 3")
        return json.dumps({"answers": [{"id": one["id"], "answer": {"label": "a"}} for one in kept]})

    memory.service.respond = all_but_one
    job = {"output_type": Literal["a", "b"], "rows_per_request": 10, "max_rounds": 1}
    assert "Packs:   The rows go in 4 packs" in summary(memory.run(tickets(40), estimate_only=True, **job))
    receipt = memory.run(tickets(40), **job)
    running = next(state for state in states(memory) if state.running_jobs)
    half = overview_of(running, {running.running_jobs[0]: JobProgress(BatchStatus.IN_PROGRESS, "", 2, 0)}, {})
    assert (half.rows.done, half.jobs[0].done, half.jobs[0].requests) == (20, 20, 40)
    seen = [overview_of(state, {}, {}) for state in states(memory)]
    assert all(run.rows.failed >= 0 and run.rows.done <= 40 and run.round <= run.max_rounds for run in seen)
    for text in (tab(task_of(memory.ti)).text, summary(receipt)):
        assert "4 packs of up to 10 rows, which" in text
        assert f"{receipt['resent']} row{' was' if receipt['resent'] == 1 else 's were'} asked again alone" in text
