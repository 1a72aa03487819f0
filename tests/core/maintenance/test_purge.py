import re
import time

from airflow_provider_llm._core.maintenance.purge import purge
from airflow_provider_llm._core.storage.locations import Location
from tests.core.maintenance.ageing import DAY, age, left_behind
from tests.crashes import Crasher
from tests.harness import execute, tickets


def purge_month(bedrock, **options):
    return purge(Location.local(bedrock.work_dir), 30 * DAY, time.time, **options)


def test_old_plans_and_answers_go_and_nothing_else(bedrock):
    bedrock.run(tickets(5))
    (bedrock.work_dir / "store" / "mine.parquet").write_text("mine")
    age(bedrock, 29)
    assert purge_month(bedrock).bytes == 0
    age(bedrock, 31)
    before = set(bedrock.work_dir.rglob("*"))
    dry = purge_month(bedrock, dry_run=True)
    assert set(bedrock.work_dir.rglob("*")) == before
    assert purge_month(bedrock) == dry
    assert (dry.runs, dry.answer_files) == (1, 1)
    assert left_behind(bedrock) == ["store/mine.parquet"]
    assert bedrock.run(tickets(5))["sent"] == 5


def test_running_work_and_what_it_reused_are_spared(bedrock):
    bedrock.run(tickets(5))
    bedrock.next_day()
    bedrock.service.hold()
    execute(bedrock.task(tickets(110), deferrable=True, canary_rows=2), bedrock.ti)
    age(bedrock, 31)
    report = purge_month(bedrock)
    assert (report.runs, len(report.in_use)) == (1, 1)
    bedrock.service.release()
    bedrock.run(tickets(110), canary_rows=2)
    bedrock.assert_each_row_has_its_answer(tickets(110))
    bedrock.assert_billed_once(tickets(110))


def test_an_interrupted_purge_leaves_a_run_that_can_be_cleared(bedrock, monkeypatch):
    crasher = Crasher(monkeypatch, bedrock.service.model)
    for steps in (1, 3, 8, 11):
        bedrock.run(tickets(5))
        bedrock.assert_each_row_has_its_answer(tickets(5))
        age(bedrock, 31)
        assert not crasher.survives(lambda: purge_month(bedrock), steps)
    assert purge_month(bedrock).damaged == []
    assert left_behind(bedrock) == []


def test_a_plan_that_is_about_to_be_recorded_is_spared_for_an_hour(bedrock):
    bedrock.service.hold()
    execute(bedrock.task(tickets(110), deferrable=True, canary_rows=0), bedrock.ti)
    for record in bedrock.work_dir.glob("runs/*/*/*/ledger/*"):
        record.unlink()
    assert purge(Location.local(bedrock.work_dir), 0, time.time).runs == 0
    assert purge(Location.local(bedrock.work_dir), 0, lambda: time.time() + 3_700).runs == 1


def test_a_try_that_starts_as_a_purge_ends_leaves_a_ledger_that_opens(bedrock):
    bedrock.run(tickets(5))
    for record in sorted(bedrock.work_dir.glob("runs/*/*/*/ledger/*"), reverse=True):
        record.write_text(re.sub(r'"after":(\d+)', lambda after: f'"after":{int(after[1]) + 20}', record.read_text()))
        record.rename(record.with_stem(f"{int(record.stem) + 20:06}"))
    assert bedrock.run(tickets(5))["sent"] == 0


def test_a_damaged_run_is_reported_and_left(bedrock):
    bedrock.run(tickets(5))
    [record] = bedrock.work_dir.rglob("000002.json")
    record.write_text("{")
    age(bedrock, 31)
    assert str(record) in purge_month(bedrock).damaged[0]
    assert record.exists()


def test_the_command(bedrock, capsys):
    from airflow_provider_llm._cli.main import main

    bedrock.run(tickets(5))
    age(bedrock, 31)
    command = ["purge", "--work-dir", str(bedrock.work_dir), "--older-than"]
    capsys.readouterr()
    assert [main([*command, *rest]) for rest in (["5 weeks"], ["30d", "--dry-run"], ["30d"])] == [0, 0, 0]
    lines = [line.partition(" and ")[0] for line in capsys.readouterr().out.splitlines()]
    assert lines == ["Deleted 0 runs", "Would delete 1 run", "Deleted 1 run"]
    assert main(["purge", "--work-dir", str(bedrock.folder / "absent"), "--older-than", "1d"]) == 2
