"""A task with `group` has one card, with a line for each level."""

import time
from datetime import timedelta

import pytest
from airflow.providers.common.compat.sdk import AirflowException

from airflow_provider_llm import purge, spend
from airflow_provider_llm._cli.summary import summary
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._ui.pages import history_page
from airflow_provider_llm.testing import Reply
from tests.core.groups.test_groups import SUMS, add_up, sales
from tests.harness import execute, fire
from tests.memory_service import MemoryService
from tests.tab import Tab, next_try, tab, task_of

ROWS = sales(big=60, small=3)


@pytest.fixture(autouse=True)
def adding(memory):
    memory.service.respond = add_up


def lines(page):
    return [row for row in page.table_rows if row[0].startswith(("Level", "Last level"))]


def charted(memory, state="success"):
    return Tab(history_page([task_of(memory.ti, state)])).table_rows[1][3:5]


def test_the_card_follows_each_level_and_ends_with_the_receipts_figures(memory):
    memory.service.job_seconds = 0.03
    memory.service.hold(answered=2)
    make = memory.task(ROWS, deferrable=True, mode="batch", **SUMS)
    deferred = execute(make, memory.ti)
    page = tab(task_of(memory.ti, "deferred"))
    [[name, state, parts, *_]] = lines(page)
    assert (page.states, name, state, page["Requests sent"]) == (["running"], "Level 1", "running", parts)
    assert (f"of {parts} parts of this level done" in page.text, "Not sent" in page.text) == (True, False)
    assert charted(memory, "deferred") == ["$0.00 so far", "unknown"]
    report = purge(timedelta(0), work_dir=memory.work_dir, dry_run=True)
    assert (report["runs"], len(report["in_use"])) == (0, 1)

    memory.service.release()
    event = fire(deferred.trigger)
    memory.service.hold()
    deferred = execute(make, memory.ti, event)
    page = tab(task_of(memory.ti, "deferred"))
    assert [(line[0], line[1]) for line in lines(page)] == [("Level 1", "finished"), ("Last level", "running")]
    assert "0 of 2 groups done" in page.text

    memory.service.release()
    receipt = execute(make, memory.ti, fire(deferred.trigger))
    page, cost = tab(task_of(memory.ti)), dollars(receipt["cost_usd"])
    assert (page.states, page["Answered", "Requests sent", "Cost"]) == (["finished"], ("2", str(receipt["sent"]), cost))
    first, last = (dollars(stage["cost_usd"]) for stage in receipt["stages"].values())
    assert [line[2:] for line in lines(page)] == [[parts, parts, "0", parts, first], ["2", "2", "0", "2", last]]
    assert ("_llm_" in page.html, page.table_rows[-1][1:], charted(memory)) == (False, ["small", "3", "3"], [cost, "2"])
    assert f"Level 1: {parts} of {parts} parts answered: {parts} requests, costing {first}." in summary(receipt)


def test_groups_that_need_no_level_are_not_called_rows(memory):
    memory.run(sales(one=2, other=3), **SUMS)
    assert "2 of 2 groups done" in tab(task_of(memory.ti)).text
    memory.next_day()
    memory.run(sales(one=2, other=3), **SUMS)
    assert "level" not in tab(task_of(memory.ti)).text


def test_spend_and_purge_count_each_answer_and_each_run_once(memory):
    first = memory.run(ROWS, **SUMS)
    memory.next_day()
    assert memory.run(ROWS, **SUMS)["saved_usd"] == pytest.approx(first["cost_usd"])
    total = spend(work_dir=memory.work_dir)["total"]
    assert (total["requests"], total["reused"]) == (first["sent"], first["sent"])
    assert total["cost_usd"] == pytest.approx(total["saved_usd"]) == pytest.approx(first["cost_usd"])
    assert purge(timedelta(0), work_dir=memory.work_dir)["runs"] == 2
    assert spend(work_dir=memory.work_dir)["total"] == total


def test_each_level_has_the_steps_of_its_fallback(memory, monkeypatch):
    memory.service.respond = lambda call: Reply("No.", finish="refusal") if "Sold 7 " in call.prompt else add_up(call)
    MemoryService(time.time, add_up).install(monkeypatch, "dear")
    receipt = memory.run(ROWS, fallback=[{"model": "dear:large", "prices": {"input": 9, "output": 9}}], **SUMS)
    page = tab(task_of(memory.ti))
    assert [(line[0], line[4]) for line in lines(page)] == [
        ("Level 1, first choice memory:echo", "1"),
        ("Level 1, fallback 1 dear:large", "0"),
        ("Last level, first choice memory:echo", "0"),
        ("Last level, fallback 1 dear:large", "0"),
    ]
    assert page["Requests sent", "Cost"] == (str(receipt["sent"]), dollars(receipt["cost_usd"]))
    assert purge(timedelta(0), work_dir=memory.work_dir)["runs"] == 1


def test_what_the_levels_of_earlier_tries_cost_stays_in_view(memory):
    def shown(state):
        page = tab(task_of(memory.ti, state))
        assert page["Cost of all tries"] == dollars(spend(work_dir=memory.work_dir)["total_usd"])
        assert "_llm_" not in page.html
        return page

    memory.run(ROWS, **SUMS)
    next_try(memory.ti)
    memory.service.end_next("cancelled", answered=1)
    with pytest.raises(Exception, match="cancelled"):
        memory.run(sales(other=60), **SUMS)
    assert ([line[0] for line in lines(shown("failed"))], "Sample" in shown("failed").text) == (["Level 1"], False)
    next_try(memory.ti)
    cost = dollars(memory.run(sales(tiny=2), **SUMS)["cost_usd"])
    assert (lines(shown("success")), shown("success")["Cost of this try"]) == ([], cost)


def test_a_group_whose_part_failed_is_shown_with_its_own_columns(memory):
    memory.service.respond = lambda call: Reply(error=400) if "Sold 7 " in call.prompt else add_up(call)
    with pytest.raises(AirflowException):
        memory.run(ROWS, **SUMS)
    page = tab(task_of(memory.ti, "failed"))
    assert (page["Answered", "Failed"], "_llm_" in page.html) == (("1", "1"), False)
    assert "parts in level 1 failed" in page.text


def test_an_estimate_has_a_line_for_each_kind_of_level(memory):
    printed = summary(memory.run(ROWS, estimate_only=True, **SUMS))
    assert "Groups:  2" in printed
    assert [name for name in ("Level 1: ", "Above:   about", "Whole:   1 request") if name not in printed] == []
