"""What `spend` says of budgets, and that `purge` and `forget` lose none of their money."""

import shutil
import time
from contextlib import suppress

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import forget, purge, spend
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.maintenance import purge as purging
from airflow_provider_llm._core.maintenance.retention import Pruner
from airflow_provider_llm._core.storage.locations import Location
from tests.core.maintenance.ageing import DAY
from tests.core.run.test_budgets import MONEY, balance, billed, day, learn_length, one_token  # noqa: F401
from tests.crashes import Crasher
from tests.harness import execute, run_task, tickets


def shown(memory):
    [budget] = spend(work_dir=memory.work_dir)["budgets"]
    return budget["spent_usd"], budget["reserved_usd"], budget["left_usd"]


def stored(memory):
    return {file: file.read_bytes() for file in memory.work_dir.glob("budgets/*/*")}


def later(monkeypatch, days):
    now = time.time
    monkeypatch.setattr(time, "time", lambda: now() + days * DAY)


def purge_in(memory, days):
    """`purge` itself takes the time from the store, which cannot be moved."""
    work_dir = Location.local(memory.work_dir)
    return purging._Purge(work_dir, time.time() + days * DAY, lambda: time.time() + days * DAY, False).run()


@pytest.mark.parametrize("exists", [False, True])
def test_before_the_first_run_it_says_zero_and_writes_nothing(tmp_path, exists):
    report = spend(work_dir=tmp_path if exists else tmp_path / "work")
    assert (report["total_usd"], report["budgets"], report["in_flight"]["max_cost_usd"]) == (0, [], 0)
    assert list(tmp_path.iterdir()) == []


def test_a_budget_and_what_is_in_flight_beside_it(memory, capsys):
    run_task(*day(memory, 1, 10, 200, "month"))
    memory.service.hold()
    execute(*day(memory, 2, 10, 200, "month", deferrable=True))
    execute(memory.task(tickets(3), deferrable=True, **MONEY), memory.ti)
    before, report = stored(memory), spend(work_dir=memory.work_dir, until="2001-01-01")
    assert report["in_flight"] == {"max_cost_usd": 24, "requests": 3, "unpriced_requests": 0}
    assert (shown(memory), stored(memory)) == ((10, 80, 110), before)
    main(["spend", "--work-dir", str(memory.work_dir)])
    printed = " ".join(capsys.readouterr().out.split())
    assert f"team {time.strftime('%Y-%m', time.gmtime())} $200.00 $10.00 $80.00 $110.00" in printed
    assert "In flight outside these budgets: 3 requests, costing at most $24.00." in printed


def test_a_new_period_begins_at_zero(memory, monkeypatch):
    run_task(*day(memory, 1, 10, 200, "day"))
    later(monkeypatch, 1)
    assert shown(memory) == (0, 0, 200)


def test_a_run_that_has_ended_holds_only_what_it_sent(memory, monkeypatch):
    learn_length(memory)
    memory.service.hold()
    options = {"limits": {"max_records": 5}}
    execute(*day(memory, 1, 100, 160, deferrable=True, max_active_jobs=1, options=options))
    assert shown(memory) == (0, 160, 0)
    later(monkeypatch, 30)
    assert shown(memory) == (0, 40, 120)


def test_a_hold_with_no_records_counts_as_spent_and_one_with_damaged_records_stays(memory):
    memory.service.hold()
    execute(*day(memory, 1, 10, 85, deferrable=True))
    [folder] = memory.work_dir.glob("runs/*/*/*")
    (folder / "ledger" / "000001.json").write_text("{")
    assert (shown(memory), len(spend(work_dir=memory.work_dir)["damaged"])) == ((0, 80, 5), 1)
    shutil.rmtree(folder)
    assert shown(memory) == (80, 0, 5)


def test_a_damaged_budget_is_named_and_keeps_no_run_from_a_purge(memory):
    run_task(*day(memory, 1, 1, 100))
    (record := max(stored(memory))).write_text("{}")
    report, purged = spend(work_dir=memory.work_dir), purge("0s", work_dir=memory.work_dir)
    assert (report["budgets"], report["total_usd"], purged["runs"]) == ([], 1, 1)
    assert [str(record) in problem for problem in report["damaged"] + purged["damaged"]] == [True, True]


def test_it_groups_by_scope_also_after_a_purge(memory):
    run_task(*day(memory, 1, 2, 100))
    run_task(*day(memory, 2, 3, 100, reuse_scope="everyone"))
    for _ in range(2):
        rows = spend(work_dir=memory.work_dir, by="scope")["rows"]
        assert [(row["scope"], row["cost_usd"]) for row in rows] == [("everyone", 3), ("support_tickets/triage", 2)]
        purge("0s", work_dir=memory.work_dir)


def test_a_budget_holds_through_forget_purge_migration_and_check(memory):
    run_task(*day(memory, 1, 10, 80, subject_column="id"))
    before = stored(memory)
    assert forget(1_000, work_dir=memory.work_dir)["complete"]
    (memory.work_dir / "format.json").unlink()
    assert purge("0s", work_dir=memory.work_dir)["runs"] == 1
    assert not main(["check", "--model", memory.service.model, "--work-dir", str(memory.work_dir)])
    assert (stored(memory), shown(memory)) == (before, (10, 0, 70))
    with pytest.raises(AirflowFailException, match=r"has spent \$10.00"):
        run_task(*day(memory, 2, 100, 80))


@pytest.mark.parametrize(
    ("mode", "step"),
    [
        pytest.param(mode, step, marks=() if step == 12 else (pytest.mark.slow, pytest.mark.sweep))
        for mode in ("batch", "live")
        for step in range(1, 36)
    ],
)
def test_the_purge_of_a_killed_run_settles_for_it(memory, monkeypatch, mode, step):
    crasher = Crasher(monkeypatch, memory.service.model)
    with suppress(AirflowFailException):
        crasher.survives(lambda: run_task(*day(memory, 1, 10, 80, mode=mode)), step)
    ledger = "".join(file.read_text() for file in memory.work_dir.glob("runs/*/*/*/ledger/0*.json"))
    report = purge_in(memory, 100)
    assert (report.damaged, report.in_use, list(memory.work_dir.glob("runs/**/*.json"))) == ([], [], [])
    spent = balance(memory).spent.get("", 0)
    assert (balance(memory).holds, billed(memory) <= spent <= 80) == ((), True)
    if '"collected"' in ledger or '"claimed"' not in ledger:
        assert spent == billed(memory)
    elif mode == "batch":
        assert spent == 80


def test_forget_is_complete_after_a_purge_that_died_before_it_reached_the_answers(memory, monkeypatch):
    rows = [{"who": "ann", "text": "hers"}, {"who": None, "text": "nobody's"}]
    memory.run(rows, subject_column="who")
    with monkeypatch.context() as patches, pytest.raises(ZeroDivisionError):  # noqa: PT012
        patches.setattr(Pruner, "prune", lambda self: 1 / 0)
        purge("0s", work_dir=memory.work_dir)
    report = forget("ann", work_dir=memory.work_dir)
    assert (report["complete"], report["answers"], report["answers_without_subject"]) == (True, 1, 0)
