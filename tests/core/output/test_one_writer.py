"""Several writers, one folder: on disk and on S3."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor

import pyarrow.dataset
import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException

from airflow_provider_llm import LLMBatchCreateOperator, LLMBatchResultsOperator, LLMBatchSensor
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.output.folder import Destination
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm.operators.task_group import _PlanOperator
from tests.harness import TaskInstance, run_task, tickets

LEASE = "airflow_provider_llm._core.output.folder_lock.LEASE_SECONDS"


def table(word, count=10_001):
    """Two parts, for one request."""
    return [{"text": word}] * count


class Folder:
    def __init__(self, bench, place):
        self.bench, self.place = bench, place
        self.location = AirflowAccess(bench.conn_id).location(place)

    def write(self, rows, below="", run_id="monday", **instance):
        ti = TaskInstance("triage", run_id=run_id, **instance)
        return run_task(self.bench.task(rows, destination=self.place + below, mode="live"), ti)

    def read(self, below=None):
        source = self.location / below if below else self.location
        opened = open_source(source, needed=(), scratch=self.bench.folder / "scratch", options=SourceOptions())
        return [{"text": text} for batch in opened.batches() for text in batch.table["text"].to_pylist()]


@pytest.fixture
def disk(memory):
    return Folder(memory, str(memory.destination))


@pytest.fixture(params=["disk", "s3"])
def folder(request):
    if request.param == "disk":
        return request.getfixturevalue("disk")
    bench = request.getfixturevalue("bedrock")
    return Folder(bench, f"s3://{bench.service.bucket}/out")


@pytest.fixture
def stalled(monkeypatch):
    """Starts work on a thread and holds it before a call. Returns what lets it go on to its end."""
    go, pool = threading.Event(), ThreadPoolExecutor(1)

    def stalled(work, owner, method, name=None):
        reached, real = threading.Event(), getattr(owner, method)

        def held(self, *args, **kwargs):
            if not reached.is_set() and (name is None or self.name == name):
                reached.set()
                assert go.wait(60)
            return real(self, *args, **kwargs)

        monkeypatch.setattr(owner, method, held)
        future = pool.submit(work)
        future.add_done_callback(lambda _: reached.set())
        assert reached.wait(60)
        assert not future.done(), future.result()
        return lambda: (go.set(), future.result(60))[1]

    yield stalled
    go.set()
    pool.shutdown()


def test_a_superseded_try_leaves_the_newer_output_and_fails(folder, stalled):
    go_on = stalled(lambda: folder.write(table("old")), Destination, "build")
    folder.write(table("new"), try_number=2)
    with pytest.raises(AirflowException, match="newer try"):
        go_on()
    assert folder.read() == table("new")


@pytest.mark.parametrize("held_at", [(Destination, "build"), (Location, "delete", "_writing.json")])
def test_a_try_whose_pass_was_stopped_fails(disk, stalled, held_at):
    go_on = stalled(lambda: disk.write(table("old")), *held_at)
    task = TaskRun(dag_id="support_tickets", task_id="triage", run_id="monday")
    assert Handle(work_dir=str(disk.bench.work_dir), task=task).open().stop("killed", "Marked failed.", cancel=False)
    with pytest.raises(AirflowException, match="stopped"):
        go_on()


def test_two_runs_take_turns(folder, stalled, monkeypatch):
    go_on = stalled(lambda: folder.write(table("first")), Location, "upload", "answers-000001.parquet")
    waiting_or_done = threading.Event()
    monkeypatch.setattr("airflow_provider_llm._core.output.folder_lock.log.info", lambda _: waiting_or_done.set())
    with ThreadPoolExecutor(1) as pool:
        second = pool.submit(folder.write, table("second"), run_id="tuesday")
        second.add_done_callback(lambda _: waiting_or_done.set())
        assert waiting_or_done.wait(60)
        assert go_on()["rows"] == second.result()["rows"] == 10_001
    assert folder.read() == table("second")


@pytest.mark.parametrize(("run_id", "is_replaced"), [("monday", False), ("tuesday", True)])
def test_a_late_try_waits_for_a_writer_before_it_judges_the_table(disk, stalled, monkeypatch, run_id, is_replaced):
    receipt = disk.write(table("first"))
    if is_replaced:
        receipt |= {"started_at": "2020-01-01T00:00:00+00:00"}
    write = lambda: disk.write(table("first"), run_id=run_id, try_number=2)  # noqa: E731
    go_on = stalled(write, Location, "upload", "answers-000001.parquet")
    waiting_or_done = threading.Event()
    monkeypatch.setattr("airflow_provider_llm._core.output.folder_lock.log.info", lambda _: waiting_or_done.set())
    with ThreadPoolExecutor(1) as pool:
        verdict = pool.submit(Destination(disk.location, disk.place).was_replaced, receipt, Clock())
        verdict.add_done_callback(lambda _: waiting_or_done.set())
        assert waiting_or_done.wait(60)
        go_on()
        assert verdict.result() is is_replaced


def test_a_late_try_names_a_damaged_manifest(disk):
    receipt = disk.write(table("first", 1))
    (disk.location / "_manifest.json").write(b"{")
    with pytest.raises(InputError, match=r"_manifest\.json is damaged"):
        Destination(disk.location, disk.place).was_replaced(receipt, Clock())


@pytest.mark.parametrize(
    ("method", "name", "newer_rows", "whole"),
    [
        ("upload", "answers-000000.parquet", 10_001, False),
        ("upload", "answers-000001.parquet", 1, True),
        ("write", "_manifest.json", 20_001, False),
    ],
)
def test_a_writer_that_stalls_past_its_lease_fails_and_no_mix_is_read(
    folder, stalled, monkeypatch, method, name, newer_rows, whole
):
    monkeypatch.setattr(LEASE, 0.1)
    go_on = stalled(lambda: folder.write(table("late")), Location, method, name)
    folder.write(table("new", newer_rows), run_id="tuesday")
    with pytest.raises(AirflowException, match="Another writer"):
        go_on()
    for glob in (None, "*.parquet", "**/answers-*"):
        if whole:
            assert folder.read(glob) == table("new", newer_rows)
        else:
            with pytest.raises(InputError, match=r"answers-000000\.parquet does not match its checksum"):
                folder.read(glob)
    folder.write(table("mended", 1), run_id="wednesday")
    assert folder.read() == table("mended", 1)
    assert len([file for file in folder.location.files() if file.name.endswith(".parquet")]) == 1


def test_a_source_that_is_replaced_while_it_is_read_stays_one_table(disk):
    disk.write(table("first"))
    opened = open_source(disk.location, needed=(), scratch=disk.bench.folder / "scratch", options=SourceOptions())
    disk.write(table("second"), run_id="tuesday")
    assert {text for batch in opened.batches() for text in batch.table["text"].to_pylist()} == {"first"}


def test_output_without_checksums_is_read_and_replaced(disk):
    disk.write(table("old"))
    manifest = json.loads((disk.location / "_manifest.json").read())
    assert (manifest["format_version"], list(manifest.pop("checksums"))) == (1, manifest["files"])
    (disk.location / "_manifest.json").write(json.dumps(manifest).encode())
    for claim in (disk.location / "_claims").files():
        claim.delete()
    assert disk.read() == table("old")
    disk.write(table("new", 1), run_id="tuesday")
    assert disk.read() == table("new", 1)


def test_the_folder_does_not_grow_and_other_readers_pass_over_the_claim(disk):
    for day in range(4):
        disk.write(tickets(2), run_id=f"day {day}", map_index=0)
    assert len(disk.location.files()) == 3
    assert pyarrow.dataset.dataset(disk.place).count_rows() == 2


@pytest.mark.parametrize("damage", [b"", b"[]", b"\xff", b'{"format_version": 1, "id": "a", "lease": 1e99}'])
def test_a_damaged_claim_costs_a_wait(disk, monkeypatch, damage):
    monkeypatch.setattr(LEASE, 0.1)
    disk.write(tickets(1))
    [claim] = (disk.location / "_claims").files()
    claim.write(damage)
    assert disk.write(tickets(2), run_id="tuesday")["rows"] == 2


def test_the_second_mapped_instance_fails_before_it_buys(folder):
    folder.write(tickets(2), map_index=0)
    folder.write(tickets(2), map_index=1, run_id="tuesday")
    for try_number in (1, 2):
        with pytest.raises(AirflowFailException, match=r"instance 0 .*/\{\{ ti.map_index \}\}"):
            folder.write(tickets(2, start=2), map_index=1, try_number=try_number)
    folder.bench.assert_billed_once(tickets(2))
    assert folder.write(tickets(3), map_index=0, try_number=2)["rows"] == 3


def test_of_mapped_instances_that_start_together_one_buys(folder):
    together = threading.Barrier(4)

    def instance(index):
        together.wait()
        return folder.write(tickets(1, start=index), map_index=index)

    with ThreadPoolExecutor(4) as pool:
        errors = [future.exception() for future in [pool.submit(instance, index) for index in range(4)]]
    assert [type(error) for error in errors if error] == [AirflowFailException] * 3
    folder.bench.assert_billed_once(tickets(1, start=errors.index(None)))


def test_the_advice_gives_each_instance_its_own_folder(disk):
    for index in range(2):
        disk.write(table(f"row {index}", 1), "/{{ ti.map_index }}", map_index=index)
    assert disk.read() == [{"text": "row 0"}, {"text": "row 1"}]


def test_a_clear_may_change_which_instance_has_which_folder(disk):
    for try_number, names in enumerate(["ab", "ba", "cba"], 1):
        for index, name in enumerate(names):
            disk.write(table(name, 1), f"/{name}", map_index=index, try_number=try_number if index < 2 else 1)
    assert disk.read() == [{"text": name} for name in "abc"]


def test_mapped_results_tasks_cannot_share_a_folder(disk):
    def results(index):
        def step(operator, **arguments):
            return run_task(lambda: operator(**arguments), TaskInstance(arguments["task_id"], map_index=index))

        job = step(LLMBatchCreateOperator, **disk.bench.arguments(table(f"row {index}", 1)))
        step(LLMBatchSensor, task_id="wait", job=job, poke_interval=0.02)
        return step(LLMBatchResultsOperator, task_id="results", job=job, destination=disk.place)

    results(0)
    with pytest.raises(AirflowFailException, match="instance 0"):
        results(1)
    assert disk.read() == table("row 0", 1)


def test_mapped_groups_cannot_share_a_folder(disk):
    def plan(index):
        arguments = disk.bench.arguments(tickets(1, start=index), destination=disk.place, mode="live")
        return run_task(lambda: _PlanOperator(**arguments), TaskInstance("triage.plan", map_index=index))

    plan(0)
    with pytest.raises(AirflowFailException, match="instance 0"):
        plan(1)
    assert "ticket 1" not in disk.bench.service.bill.answers
