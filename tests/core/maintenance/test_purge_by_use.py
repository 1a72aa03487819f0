"""A purge keeps the answers that a kept run used, and no others."""

import os
import shutil
import time
from datetime import timedelta
from unittest import mock

import pyarrow as pa
import pytest

from airflow_provider_llm import LLMError, purge
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.maintenance import purge as purging
from airflow_provider_llm._core.maintenance.inventory import caches, run_folders, settle
from airflow_provider_llm._core.run import loop
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_worker import LiveParts
from airflow_provider_llm._core.storage import spool
from airflow_provider_llm._core.storage.locations import Location
from tests.core.maintenance.ageing import DAY, age, left_behind
from tests.crashes import Crash, Crasher
from tests.harness import execute, tickets


@pytest.fixture
def run_ago(memory, monkeypatch):
    """Runs the task as if it were that many days ago."""

    def run(days, rows, **changes):
        memory.next_day()
        began = time.time() - 0.02
        with monkeypatch.context() as patch:
            patch.setattr(Clock, "now", lambda self: time.time() - days * DAY)
            try:
                return memory.run(rows, **changes)
            finally:
                for file in memory.work_dir.rglob("*"):
                    if file.stat().st_mtime >= began:
                        os.utime(file, (time.time() - days * DAY,) * 2)

    return run


def stored(bench):
    places = caches(Location.local(bench.work_dir))
    files = [(place.cache, file) for place in places for file in place.cache.catalog.read().answers]
    return sorted(text for cache, file in files for text in cache.segment(file).read()["text"].to_pylist())


def uses(bench):
    [place] = caches(Location.local(bench.work_dir))
    return pa.concat_tables(table for file in place.cache.catalog.read().uses for table in place.cache.uses(file))


def answers_to(rows):
    return sorted(f"echo: {row['text']}" for row in rows)


def purge_90(bench, **options):
    return purge("90d", work_dir=bench.work_dir, **options)


def die(*arguments):
    raise Crash


def test_a_nightly_dag_buys_nothing_again_and_rows_that_left_the_table_go(memory, run_ago, monkeypatch):
    for night, days in enumerate(range(119, 0, -10)):
        run_ago(days, tickets(3) + tickets(20, start=10 + night))
    monkeypatch.setattr(spool, "_ROWS_PER_PARTITION", 7)
    monkeypatch.setattr(spool, "_HELD_BYTES", 100)
    dry, report = purge_90(memory, dry_run=True), purge_90(memory)
    assert dry | {"dry_run": False} == report
    assert (report["runs"], report["answer_files"]) == (3, 1)
    assert stored(memory) == answers_to(tickets(3) + tickets(28, start=13))
    assert len(uses(memory)) == 31
    assert run_ago(0, tickets(3) + tickets(28, start=13))["sent"] == 0


def test_a_file_that_loses_nothing_is_not_written_again(memory, run_ago):
    run_ago(100, tickets(5))
    run_ago(1, tickets(5))
    before = set((memory.work_dir / "store").rglob("*"))
    assert purge_90(memory)["runs"] == 1
    assert set((memory.work_dir / "store").rglob("*")) == before


def test_recent_use_counts_when_the_run_folder_was_deleted_by_hand(memory, run_ago):
    run_ago(100, tickets(5))
    run_ago(1, tickets(3))
    shutil.rmtree(memory.work_dir / "runs")
    purge_90(memory)
    assert stored(memory) == answers_to(tickets(3))


def test_a_superseded_answer_goes_once_no_kept_run_can_have_used_it(memory, run_ago):
    for days, text in ((120, "first"), (110, "second"), (10, "third")):
        memory.service.respond = lambda call, text=text: text
        run_ago(days + 1, tickets(1))
        run_ago(days, tickets(1), reuse=False)
    purge_90(memory)
    assert stored(memory) == ["second", "third"]


def test_a_kept_answer_keeps_all_of_its_subjects(memory, run_ago):
    run_ago(100, tickets(5), subject_column="id")
    run_ago(1, tickets(2))
    purge_90(memory)
    assert (len(uses(memory)), uses(memory)["subject"].null_count) == (4, 2)


def test_what_a_kept_run_took_from_other_settings_is_kept(memory, run_ago):
    run_ago(100, tickets(5))
    for _ in range(2):
        assert run_ago(1, tickets(3), options={"temperature": 0.5}, reuse="any")["sent"] == 0
        purge_90(memory)
        assert stored(memory) == answers_to(tickets(3))


def test_a_damaged_run_protects_the_answers_of_its_scope(memory, run_ago):
    run_ago(100, tickets(5))
    [record] = memory.work_dir.rglob("000002.json")
    run_ago(100, tickets(2, start=7), reuse_scope="other")
    record.write_text("{")
    assert len(purge_90(memory)["damaged"]) == 1
    assert stored(memory) == answers_to(tickets(5))


def test_a_damaged_answer_file_is_reported_and_left(memory, run_ago):
    run_ago(100, tickets(5))
    [file] = memory.work_dir.rglob("answers-*")
    file.write_text("torn")
    assert str(file) in purge_90(memory)["damaged"][0]
    assert file.exists()


@pytest.mark.parametrize("wanted", [True, False])
def test_a_dead_run_lets_go_and_leaves_its_answers_only_to_a_kept_run(memory, run_ago, monkeypatch, wanted):
    with monkeypatch.context() as patch:
        patch.setattr(loop, "commit", die)
        with pytest.raises(Crash):
            run_ago(100, tickets(5), mode="live")
        patch.setattr(loop.Neighbours, "arrive", die)
        if wanted:
            with pytest.raises(Crash):
                run_ago(0, tickets(3), mode="live")
    assert purge_90(memory)["runs"] == 1
    assert stored(memory) == answers_to(tickets(3) if wanted else [])
    assert not caches(Location.local(memory.work_dir))[0].cache.catalog.read().reservations


def test_settling_caches_checkpoints_but_leaves_a_job_that_may_be_running(memory, run_ago):
    with mock.patch.object(LiveParts, "close", die), pytest.raises(Crash):
        run_ago(10, tickets(5), mode="live", canary_rows=2)
    memory.next_day()
    memory.service.hold()
    execute(memory.task(tickets(200), mode="batch", canary_rows=0, deferrable=True, reuse_scope="other"), memory.ti)
    work_dir, calls = Location.local(memory.work_dir), memory.service.operations.copy()
    ledgers = [Ledger(run.folder, time.time) for run in run_folders(work_dir)]
    assert sorted(settle(work_dir, ledger, lambda: time.time() + 10 * DAY) for ledger in ledgers) == [False, True]
    assert (len(stored(memory)), memory.service.operations) == (2, calls)


@pytest.mark.parametrize("finishes", [True, False])
def test_what_a_run_takes_during_a_purge_is_kept(memory, run_ago, monkeypatch, finishes):
    run_ago(100, tickets(5))
    rewrite = Cache.rewrite

    def overtaken(*arguments):
        monkeypatch.setattr(Cache, "rewrite", rewrite)
        if finishes:
            run_ago(0, tickets(3))
        else:
            with mock.patch.object(loop, "commit", die), pytest.raises(Crash):
                run_ago(0, tickets(3))
        return rewrite(*arguments)

    monkeypatch.setattr(Cache, "rewrite", overtaken)
    purge_90(memory)
    assert stored(memory) == answers_to(tickets(3))


def test_a_purge_that_is_killed_at_any_step_loses_no_other_answer(memory, run_ago, monkeypatch, tmp_path):
    run_ago(100, tickets(5))
    run_ago(1, tickets(3))
    shutil.copytree(memory.work_dir, tmp_path / "before")
    crasher, steps = Crasher(monkeypatch, memory.service.model), 1

    def work():
        purging.purge(Location.local(memory.work_dir), 90 * DAY, time.time)

    while not crasher.survives(work, steps):
        assert set(stored(memory)) >= set(answers_to(tickets(3)))
        work()
        assert stored(memory) == answers_to(tickets(3))
        assert len(list(memory.work_dir.glob("store/**/*.parquet"))) == 2
        assert len(run_folders(Location.local(memory.work_dir))) == 1
        shutil.rmtree(memory.work_dir)
        shutil.copytree(tmp_path / "before", memory.work_dir)
        steps += 1
    assert steps > 10


def test_everything_goes_when_nothing_is_used(memory):
    memory.run(tickets(5))
    age(memory, 91)
    assert purge(timedelta(days=90), work_dir=memory.work_dir)["runs"] == 1
    assert left_behind(memory) == []


@pytest.mark.parametrize("older_than", [90, "90", "-1d", None, timedelta(days=-1)])
def test_an_age_needs_a_unit_and_cannot_be_negative(tmp_path, older_than):
    with pytest.raises(LLMError, match="older_than"):
        purge(older_than, work_dir=tmp_path)
