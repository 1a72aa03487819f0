"""What runs cost and what reuse saved, before and after a purge."""

import csv
import io
import json
import shutil
import time
from datetime import UTC, date, datetime, timedelta, timezone
from pathlib import Path

import pyarrow.parquet as pq
import pytest

from airflow_provider_llm import LLMError, purge, run_table, spend
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.maintenance.spend import archive
from airflow_provider_llm._core.run import live_worker
from airflow_provider_llm._core.storage.locations import Location
from tests.crashes import Crash, Crasher
from tests.harness import TaskInstance, Triage, tickets
from tests.memory_service import MemoryBackend

VERSION_1 = Path(__file__).parents[2] / "frozen/v1/work"


def total(bench, *names):
    figures = spend(work_dir=bench.work_dir)["total"]
    return tuple(figures[name] for name in names)


def command(bench, capsys, *arguments):
    capsys.readouterr()
    code = main(["spend", "--work-dir", str(bench.work_dir), *arguments])
    return code, *capsys.readouterr()


def test_spend_is_the_sum_of_the_receipts_with_what_reuse_saved(memory):
    first = memory.run(tickets(4))
    memory.next_day()
    second = memory.run(tickets(6))
    assert (first["saved_usd"], second["saved_usd"]) == (0, pytest.approx(first["cost_usd"]))
    assert first["model"] == "memory:echo"
    assert datetime.fromisoformat(first["started_at"]) <= datetime.fromisoformat(first["finished_at"])
    report = spend(work_dir=memory.work_dir, by=["dag", "task", "model"])
    assert report["total_usd"] == pytest.approx(first["cost_usd"] + second["cost_usd"])
    assert report["rows"] == [
        {"dag_id": "support_tickets", "task_id": "triage", "model": "memory:echo"} | report["total"]
    ]
    tokens = first["input_tokens"] + second["input_tokens"]
    assert total(memory, "requests", "input_tokens", "reused", "saved_usd") == (6, tokens, 4, second["saved_usd"])


def test_a_clear_saves_nothing_more(memory):
    memory.run(tickets(4))
    memory.next_day()
    rows = tickets(6) + tickets(1, start=5)
    receipt = memory.run(rows)
    before = spend(work_dir=memory.work_dir)
    assert before["total"]["reused"] == 5  # four stored answers, and a row that is there twice
    for changed in (rows, rows[::-1]):
        memory.ti.clear()
        assert memory.run(changed)["saved_usd"] == pytest.approx(receipt["saved_usd"])
        assert spend(work_dir=memory.work_dir) == before


def test_each_repeat_of_a_call_counts(memory):
    arguments = {"prompt": "{{ row.text }}", "model": "memory:echo", "poll_interval": 0.02}
    places = {"work_dir": str(memory.work_dir), "destination": str(memory.destination)}
    costs = [run_table(tickets(count), **arguments, **places).receipt["cost_usd"] for count in (2, 3, 3)]
    assert total(memory, "requests", "reused", "cost_usd") == (3, 5, pytest.approx(sum(costs)))


def test_a_failed_run_counts(memory):
    with pytest.raises(Exception, match="rows failed"):
        memory.run(tickets(3), output_type=Triage, max_rounds=2, canary_rows=0)
    assert total(memory, "requests") == (memory.service.bill.answers.total(),) == (6,)


def test_answers_that_a_killed_worker_saved_count_once(memory, monkeypatch):
    def die(*arguments):
        raise Crash

    monkeypatch.setattr(live_worker, "LEASE_SECONDS", 0.0)
    with monkeypatch.context() as patches:
        patches.setattr(live_worker.LiveParts, "close", die)
        with pytest.raises(Crash):
            memory.run(tickets(5), mode="live")
    requests, cost = total(memory, "requests", "cost_usd")
    assert requests == 5
    memory.ti.retry()
    assert memory.run(tickets(5), mode="live")["run_cost_usd"] == pytest.approx(cost)
    assert total(memory, "requests", "reused") == (5, 0)


def test_an_unknown_price_is_never_zero(memory, monkeypatch, capsys):
    with monkeypatch.context() as patches:
        patches.setattr(MemoryBackend, "list_price", lambda self: None)
        memory.run(tickets(2))
    assert spend(work_dir=memory.work_dir)["total_usd"] is None
    assert next(csv.DictReader(io.StringIO(command(memory, capsys, "--csv")[1])))["cost_usd"] == "unknown"
    memory.next_day()
    priced = memory.run(tickets(3))
    assert priced["saved_usd"] is None
    assert total(memory, "cost_usd", "unpriced_requests", "saved_usd") == (priced["cost_usd"], 2, None)
    table = command(memory, capsys)[1]
    assert "+ unknown" in table
    assert "leaves out 2 requests" in table


def test_both_dates_count_and_are_in_utc(memory):
    memory.run(tickets(1))
    day = date.fromisoformat(spend(work_dir=memory.work_dir)["rows"][0]["day"])
    late = datetime(day.year, day.month, day.day, 23, tzinfo=UTC).astimezone(timezone(timedelta(hours=9)))
    assert spend(work_dir=memory.work_dir, since=late, until=str(day))["total"]["requests"] == 1
    assert not spend(work_dir=memory.work_dir, since=day + timedelta(1))["rows"]
    assert not spend(work_dir=memory.work_dir, until=day - timedelta(1))["rows"]


@pytest.mark.parametrize(
    "arguments",
    [{"since": "May"}, {"until": 5}, {"since": "2026-02-01", "until": "2026-01-01"}, {"by": "run"}, {"by": []}],
)
def test_a_bad_argument_is_named(tmp_path, arguments):
    with pytest.raises(LLMError, match=f"^{next(iter(arguments))} "):
        spend(work_dir=tmp_path, **arguments)


def test_names_stay_text(memory, capsys):
    memory.ti = TaskInstance("triage", dag_id='=1+1,"\x1b[2J\n')
    memory.run(tickets(1))
    assert "\x1b" not in command(memory, capsys)[1]
    [row] = csv.DictReader(io.StringIO(command(memory, capsys, "--csv")[1]))
    assert row["dag_id"] == "'=1+1,\"\\x1b[2J "
    assert json.loads(command(memory, capsys, "--json")[1])["rows"][0]["dag_id"] == memory.ti.dag_id


def test_a_damaged_ledger_is_named_and_the_rest_reported(memory, capsys):
    memory.run(tickets(2))
    [record] = memory.work_dir.rglob("ledger/000002.json")
    memory.next_day()
    memory.run(tickets(3, start=10))
    record.write_text("{")
    code, out, errors = command(memory, capsys, "--json")
    assert (code, json.loads(out)["total"]["requests"]) == (1, 3)
    assert str(record) in errors


def test_a_run_id_that_is_used_again_after_a_purge_counts_anew(memory):
    for runs in range(1, 4):
        memory.run(tickets(2), reuse=False)
        assert total(memory, "requests") == (2 * runs,)
        assert purge("0s", work_dir=memory.work_dir)["runs"] == 1
        assert total(memory, "requests") == (2 * runs,)


def test_a_purge_that_is_killed_at_any_step_changes_no_figure(memory, monkeypatch, tmp_path):
    for count in (2, 3):
        memory.next_day()
        memory.run(tickets(count))
    before, crasher = spend(work_dir=memory.work_dir)["rows"], Crasher(monkeypatch, "memory:echo")
    for steps in range(1, 200):
        copy = shutil.copytree(memory.work_dir, tmp_path / str(steps))
        finished = crasher.survives(lambda copy=copy: purge("0s", work_dir=copy), steps)
        for _ in range(2):
            report = spend(work_dir=copy)
            assert (report["rows"], report["damaged"]) == (before, [])
            purge("0s", work_dir=copy)
        if finished:
            break
    assert finished
    assert not list(copy.rglob("ledger/*"))


def test_the_archive_stays_a_few_files_and_follows_a_run_that_goes_on(memory):
    work_dir = Location.local(memory.work_dir)
    for number in range(1, 9):
        memory.ti.clear()
        memory.run(tickets(number))
        [ledger] = memory.work_dir.rglob("ledger")
        archive(work_dir, Ledger(Location.local(ledger.parent), time.time))
        assert total(memory, "requests") == (number,)
    shutil.rmtree(memory.work_dir / "runs")
    assert total(memory, "requests", "reused") == (8, 0)
    [file] = (memory.work_dir / "spend").iterdir()
    file.write_bytes(b"torn")
    assert str(file) in spend(work_dir=memory.work_dir)["damaged"][0]


def test_version_1_ledgers_count(tmp_path):
    work_dir = shutil.copytree(VERSION_1, tmp_path / "work")
    [checkpoint] = work_dir.rglob("*.checkpoint.parquet")  # of the killed run
    bought = pq.read_table(checkpoint)["cost_usd"].to_pylist()
    for ledger in work_dir.rglob("ledger"):
        events = [json.loads(file.read_text())["event"] for file in sorted(ledger.glob("*.json"))]
        bought += [event["totals"]["cost_usd"] for event in events if event["kind"] == "collected"]
    report = spend(work_dir=work_dir)
    assert not report["damaged"]
    assert report["total_usd"] == pytest.approx(sum(bought))
