"""What an earlier release began, today's code finishes."""

import json
import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.providers.common.compat.sdk import TaskDeferred

from airflow_provider_llm import forget, purge, spend
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.events import Found
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.maintenance.inventory import caches
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import StoredTable
from airflow_provider_llm.testing import Reply
from tests.core.maintenance.ageing import left_behind
from tests.crashes import Crash
from tests.frozen import FROZEN, backdate, version_1
from tests.frozen.make_sample import ARGUMENTS, as_on_aws
from tests.harness import TaskInstance, execute, fire, tickets

ANSWER = '{"category": "billing", "urgent": %s}'
versions = pytest.mark.parametrize("version", ["v1", "v2"])


def copy(version, work):
    return shutil.copytree(FROZEN / version / "work", work)


def files_in(work):
    return {str(file.relative_to(work)): file.read_bytes() for file in work.rglob("*") if file.is_file()}


def meaning(work):
    """All but the names of the caches' files, which are random."""
    found = {name: data for name, data in files_in(work).items() if not name.startswith("store/")}
    for place in caches(Location.local(work)):
        catalog = place.cache.catalog.read()
        answers = [row for file in catalog.answers for row in place.cache.segment(file).read().to_pylist()]
        found[place.settings_digest] = (answers, catalog.kind, catalog.reservations, catalog.uses)
    return found


def migrate_with(monkeypatch, work, step, interruption):
    """Calls `interruption` before that write. False if there are fewer."""
    writes = []

    def interrupted(method):
        def write(*args):
            writes.append(method)
            if len(writes) == step:
                interruption()
            return method(*args)

        return write

    with monkeypatch.context() as patch:
        for name in ("write", "create", "upload", "delete"):
            patch.setattr(Location, name, interrupted(getattr(Location, name)))
        try:
            migrate(Location.local(work))
        except Crash:
            return True
    return len(writes) >= step


def crash():
    raise Crash


@versions
@pytest.mark.parametrize("event", ["killed", "overtaken"])
def test_a_migration_that_is_interrupted_at_any_write_ends_the_same(tmp_path, monkeypatch, version, event):
    migrate(Location.local(copy(version, tmp_path / "whole")))
    expected = meaning(tmp_path / "whole")
    for step in range(1, 100):
        work = copy(version, tmp_path / str(step))
        interruption = crash if event == "killed" else lambda work=work: migrate(Location.local(work))
        if not migrate_with(monkeypatch, work, step, interruption):
            break
        migrate(Location.local(work))
        assert meaning(work) == expected, step
    assert 4 < step < 99


@versions
def test_workers_that_migrate_at_once_end_the_same(tmp_path, version):
    migrate(Location.local(copy(version, tmp_path / "alone")))
    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(migrate, [Location.local(copy(version, tmp_path / "together"))] * 4))
    assert meaning(tmp_path / "together") == meaning(tmp_path / "alone")


@pytest.mark.parametrize(
    ("version", "pattern"),
    [
        ("v1", "answers/*/*/*/*.parquet"),
        ("v1", "runs/*/*/running-*/reused/*"),
        ("v1", "runs/*/*/running-*/parts/*.parquet"),
        ("v1", "runs/*/*/finished-*/ledger/000009.json"),
        ("v2", "runs/*/*/running-*/ledger/000001.json"),
        ("v2", "store/*/*/answers-*"),
        ("v2", "store/*/*/catalog/000000009.json"),
    ],
)
def test_damage_stops_it_names_the_file_and_changes_nothing(tmp_path, version, pattern):
    work = copy(version, tmp_path / "work")
    (damaged := max(work.glob(pattern))).write_bytes(b"\0" * 40)
    before = files_in(work)
    with pytest.raises(RecordError, match=f"{damaged.name} is damaged"):
        migrate(Location.local(work))
    assert files_in(work) == before


@pytest.mark.parametrize(
    "call",
    [spend, lambda **given: purge("9999d", **given), lambda **given: forget(["1"], **given)],
    ids=["spend", "purge", "forget"],
)
def test_maintenance_migrates_first(tmp_path, call):
    call(work_dir=(work := copy("v1", tmp_path / "work")))
    assert ((work / "format.json").exists(), (work / "answers").exists()) == (True, False)


def test_an_empty_work_dir_stays_empty_and_a_marked_one_costs_one_read(tmp_path, monkeypatch):
    assert (migrate(Location.local(tmp_path)), files_in(tmp_path)) == (False, {})
    migrate(work := Location.local(copy("v2", tmp_path / "work")))
    read, calls = Location.read, []
    monkeypatch.setattr(Location, "read", lambda file: calls.append(file.name) or read(file))
    monkeypatch.setattr(Location, "files", calls.append)
    assert (migrate(work), calls) == (True, ["format.json"])


def test_unfinished_runs_of_version_1_hold_their_requests_in_object_storage_too(bedrock):
    bedrock.service.s3.create_bucket(Bucket="old")
    for name, data in (files_in(FROZEN / "v1/work") | {"answers/mine.parquet": b"mine"}).items():
        bedrock.service.s3.put_object(Bucket="old", Key=f"work/{name}", Body=data)
    migrate(work := AirflowAccess(bedrock.conn_id).location("s3://old/work"))
    [place] = caches(work)
    held = {each.task.run_id: StoredTable(each.keys_file(work), "") for each in place.cache.catalog.read().reservations}
    assert {run: len(keys.read()) for run, keys in held.items()} == {"killed": 3, "running": 12}
    assert [file.name for file in (work / "answers").files()] == ["mine.parquet"]


def test_a_newer_work_dir_is_refused(tmp_path):
    (tmp_path / "format.json").write_text('{"format_version": 4}')
    with pytest.raises(RecordError, match="Upgrade this worker"):
        migrate(Location.local(tmp_path))


def test_a_run_gets_back_the_answers_that_version_2_moved_to_the_cache(tmp_path):
    migrate(Location.local(copy("v1", tmp_path / "whole")))
    work = copy("v1", tmp_path / "work")
    [moved] = work.glob("answers/**/lunn2e9a*")
    [expected] = (tmp_path / "whole").glob(f"runs/**/{moved.name}")
    answers = pq.read_table(expected)
    buyers = pa.repeat(moved.name.partition("-")[0], len(answers))
    [place] = caches(Location.local(tmp_path / "whole"))
    (cache := work / "store" / place.scope / place.settings_digest / "catalog").mkdir(parents=True)
    pq.write_table(answers.set_column(answers.column_names.index("buyer"), "buyer", buyers), cache.parent / "a.parquet")
    entry = {"name": "a.parquet", "rows": len(answers), "bytes": 1}
    (cache / "000000001.json").write_text(json.dumps({"format_version": 2, "answers": [entry], "spared": []}))
    moved.unlink()
    migrate(Location.local(work))
    assert Segment(Location.local(next(work.glob(f"runs/**/{moved.name}")))).read().to_pylist() == answers.to_pylist()
    stored, whole = (meaning(folder)[place.settings_digest][0] for folder in (work, tmp_path / "whole"))
    assert sorted(stored, key=repr) == sorted(whole, key=repr)


def test_a_job_that_version_1_learned_of_late_is_still_followed(tmp_path):
    [ledger] = copy("v1", tmp_path / "work").glob("runs/*/*/running-*/ledger")
    submitted = json.loads((ledger / "000004.json").read_text())
    (ledger / "000006.json").write_text(json.dumps(submitted))
    replaced = {"kind": "replaced", "part_id": submitted["event"]["part_id"], "claims": 1}
    (ledger / "000004.json").write_text(json.dumps(submitted | {"event": replaced}))
    migrate(Location.local(tmp_path / "work"))
    assert Ledger(Location.local(ledger.parent), time.time).state.running_jobs == [submitted["event"]["job_id"]]


def lay_out(version, work, replacements):
    """The sample in today's places, with time left. Returns the running task's ledger, and its trigger."""

    def moved(file):
        text = file.read_text()
        for old, new in replacements.items():
            text = text.replace(old, new)
        return json.loads(text)

    [ledger] = copy(version, work).glob("runs/*/*/running-*/ledger")
    for file in ledger.iterdir():
        record = moved(file)
        if "deadline" in record["event"]:
            record["event"]["deadline"] = time.time() + 3_600
        file.write_text(json.dumps(record))
    return ledger, moved(FROZEN / version / "in_airflow.json")["trigger"]


@versions
def test_a_deferred_task_resumes_collects_its_job_and_retries_its_failed_row(bedrock, monkeypatch, version):
    def respond(call):
        first_try = (call.prompt, call.attempt) == ("ticket 17", 1)
        return Reply("not JSON") if first_try else ANSWER % str(call.prompt == "ticket 17").lower()

    as_on_aws(monkeypatch)
    rows, service, stored = tickets(20, 4), bedrock.service, (FROZEN / version / "in_airflow.json").read_text()
    handle = json.loads(stored)["handle"]
    bedrock.conn_id, bedrock.ti, service.respond = "aws", TaskInstance("triage", run_id="running"), respond
    bedrock.connect(service.connection)
    service.s3.create_bucket(Bucket="lake")
    service.min_records = 10
    service.hold()
    make = bedrock.task(rows, deferrable=True, **ARGUMENTS)
    places = {handle["work_dir"]: str(bedrock.work_dir)}

    # The sample's service is gone. A copy of the run that has yet to submit creates the same job at today's.
    ledger, (_, trigger) = lay_out(version, bedrock.work_dir, places)
    for record in sorted(ledger.iterdir())[2:]:
        record.unlink()
    Handle.model_validate(trigger["run"]["handle"]).open().advance()
    [job_id] = Ledger(Location.local(ledger.parent), time.time).state.running_jobs
    shutil.rmtree(bedrock.work_dir)

    _, trigger = lay_out(version, bedrock.work_dir, places | {handle["jobs"][0]: job_id})
    service.release()
    result = execute(make, bedrock.ti, fire(SimpleNamespace(serialize=lambda: trigger)))
    while isinstance(result, TaskDeferred):
        result = execute(make, bedrock.ti, fire(result.trigger))

    answers = bedrock.column("answer")[-20:]  # version 1's table begins with four failed rows
    assert [answer["urgent"] for answer in answers] == [number == 17 for number in range(4, 24)]
    assert (result["sent"], result["resent"], len(service.jobs), service.bill.total) == (12, 1, 1, 13)
    bedrock.next_day()
    assert bedrock.run(rows, **ARGUMENTS)["sent"] == 0


@pytest.mark.parametrize("run_first", [False, True])
def test_a_purge_goes_by_a_runs_age_before_the_migration(bedrock, monkeypatch, run_first):
    as_on_aws(monkeypatch)
    version_1("two_days", bedrock.work_dir)
    backdate(next(bedrock.work_dir.glob("runs/*/*/recent-*")), days=1)
    backdate(next(bedrock.work_dir.glob("runs/*/*/old-*")), days=100)
    if run_first:
        assert bedrock.run(tickets(3))["sent"] == 0
    report = purge("90d", work_dir=bedrock.work_dir)
    assert (report["runs"], report["damaged"]) == (1, [])
    bedrock.next_day()
    assert bedrock.run(tickets(3))["sent"] == 0
    bedrock.assert_each_row_has_its_answer(tickets(3))
    backdate(bedrock.work_dir, days=91)
    purge("90d", work_dir=bedrock.work_dir)
    assert (left_behind(bedrock), bedrock.service.bill.total) == ([], 0)


@pytest.mark.parametrize(("status", "unreached"), [("completed", 0), ("expired", 1)])
def test_version_1_is_given_its_lookups_and_its_unreached_requests(tmp_path, status, unreached):
    work = copy("v1", tmp_path / "work")
    [finished], [running] = (work.glob(f"runs/*/*/{run}-*") for run in ("finished", "running"))
    for file in (finished / "ledger").iterdir():
        if (record := json.loads(file.read_text()))["event"].get("job_status"):
            record["event"]["job_status"] = status
            file.write_text(json.dumps(record))
    migrate(Location.local(work))
    finished, running = (Ledger(Location.local(folder), time.time).state for folder in (finished, running))
    assert [done.unreached for _, done in finished.collected() if done.job_status] == [unreached]
    assert running.current.rounds[0].found == Found(stored=12, pending=12)
