"""An estimate says where it looked for stored answers, and which other task has them."""

import logging
import shutil

from airflow_provider_llm._core.storage.locations import Location
from tests.harness import TaskInstance, tickets


def estimate(bench, rows, **changes):
    bench.ti = TaskInstance("estimate")
    return bench.run(rows, task_id="estimate", estimate_only=True, **changes)["estimate"]


def test_it_names_its_scope_and_the_one_that_holds_the_answers(memory, caplog):
    caplog.set_level(logging.INFO)
    memory.ti = TaskInstance("group.triage")
    memory.run(tickets(8))
    figures, other = estimate(memory, tickets(10)), "support_tickets/group.triage"
    assert (figures["to_send"], figures["scope"], figures["other_scopes"]) == (
        10,
        "support_tickets/estimate",
        {other: 8},
    )
    assert all(words in caplog.text for words in ("'support_tickets/estimate'", f"{other!r} holds answers to 8"))

    figures = estimate(memory, tickets(10), reuse_scope=other)
    assert (figures["to_send"], figures["scope"], figures["other_scopes"]) == (2, other, {})
    for rows, changes in ((tickets(3, 50), {}), (tickets(8), {"model": "memory:next"}), (tickets(8), {"reuse": False})):
        assert estimate(memory, rows, **changes)["other_scopes"] == {}


def test_more_scopes_cost_no_more_storage_calls(memory, monkeypatch):
    memory.run(tickets(2))
    [scope], calls = (memory.work_dir / "store").iterdir(), []
    for name in ("files", "read", "open"):
        method = getattr(Location, name)
        monkeypatch.setattr(Location, name, lambda *a, method=method, **k: calls.append(a) or method(*a, **k))

    def calls_with(scopes):
        for number in scopes:
            shutil.copytree(scope, scope.with_name(f"another-{number:012}"), ignore=shutil.ignore_patterns("last-*"))
        calls.clear()
        assert estimate(memory, tickets(2))["other_scopes"]["support_tickets/triage"] == 2
        return len(calls)

    assert calls_with(range(25)) == calls_with(range(25, 60))
