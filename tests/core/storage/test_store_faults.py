"""Stores that drop a condition, lose a delete, refuse a read or ask for patience."""

import errno
import json
import os

import pyarrow as pa
import pytest
from fsspec.implementations.memory import MemoryFile, MemoryFileSystem

from airflow_provider_llm import forget, purge
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.errors import InputError, RecordError
from airflow_provider_llm._core.storage import locations
from airflow_provider_llm._core.storage.locations import Location, delete_all, require_conditional_create
from airflow_provider_llm._core.storage.tables import StoredTable, write_table
from airflow_provider_llm.testing import VertexStandIn
from airflow_provider_llm.testing._calls import ServiceError
from tests.core.sql.conftest import heavy
from tests.core.sql.nights import FAILURES
from tests.harness import Bench, tickets

CONFLICT = ServiceError(409, "A conflicting operation occurred.", "ConditionalRequestConflict")


@pytest.fixture
def store(bedrock):
    return bedrock.service._storage


@pytest.fixture
def lake(bedrock):
    return AirflowAccess(bedrock.conn_id).location(f"s3://{bedrock.service.bucket}/work")


@pytest.fixture(autouse=True)
def _no_waiting(monkeypatch):
    monkeypatch.setattr(locations._patiently, "sleep", lambda seconds: None)


def test_a_sound_store_is_proved_again_with_one_call(lake, store, monkeypatch):
    require_conditional_create(lake)
    calls, serve = [], store.serve
    monkeypatch.setattr(store, "serve", lambda request: calls.append(request.method) or serve(request))
    require_conditional_create(lake)
    assert calls == ["PUT"]


@pytest.mark.parametrize("copied_from_a_sound_one", [False, True])
def test_a_store_that_drops_the_condition_is_refused(lake, store, copied_from_a_sound_one):
    if copied_from_a_sound_one:
        require_conditional_create(lake)
    store.ignores_conditions = True
    for _ in range(2):
        with pytest.raises(InputError, match=r"work_dir s3://.* only if it is absent .*If-None-Match"):
            require_conditional_create(lake)
    assert lake.files() == []


@pytest.mark.parametrize(
    ("status", "code"), [(501, "NotImplemented"), (400, "NotImplemented"), (400, "InvalidArgument")]
)
def test_a_store_that_refuses_the_condition_is_refused(lake, store, status, code):
    store.create_errors = [ServiceError(status, "That header is not supported.", code)]
    with pytest.raises(InputError, match=r"only if it is absent .*That header is not supported"):
        require_conditional_create(lake)


def test_a_passing_fault_does_not_condemn_the_store(lake, store):
    store.create_errors = [CONFLICT] * 12
    with pytest.raises(OSError, match="conflicting"):
        require_conditional_create(lake)
    require_conditional_create(lake)


def test_a_disk_needs_hard_links_and_keeps_no_probe(tmp_path, monkeypatch):
    def link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    require_conditional_create(Location.local(tmp_path / "sound"))
    monkeypatch.setattr(os, "link", link)
    require_conditional_create(Location.local(tmp_path / "sound"))
    with pytest.raises(InputError, match="hard links"):
        require_conditional_create(Location.local(tmp_path / "other"))
    assert Location.local(tmp_path).files() == []


@pytest.mark.parametrize("place", ["work_dir", "destination"])
def test_a_run_buys_nothing_on_a_store_that_drops_the_condition(bedrock, lake, store, place):
    store.ignores_conditions = True
    with pytest.raises(FAILURES, match=f"{place} s3://.* only if it is absent"):
        bedrock.run(tickets(2), **{place: lake.uri})
    assert (bedrock.service.bill.live, bedrock.service.bill.batch) == (0, 0)


@pytest.mark.parametrize("rival_won", [False, True])
def test_a_conflict_is_followed_by_another_create(lake, store, rival_won):
    if rival_won:
        (lake / "record").write(b"theirs")
    store.create_errors = [CONFLICT] * 2
    assert (lake / "record").create(b"ours") is not rival_won
    assert (lake / "record").read() == (b"theirs" if rival_won else b"ours")


def test_a_file_that_stays_is_an_error(lake, store):
    files = [lake / name for name in ("a/1", "a/2", "b/3")]
    for file in files:
        file.write(b"row")
    store.undeletable = {"work/a/2"}
    with pytest.raises(PermissionError):
        delete_all(files)
    assert lake.files() == [files[1]]


@pytest.mark.parametrize("names", [["a"], ["a", "b"], ["a", "b[1]"]])
def test_a_delete_that_only_claims_success_is_an_error(tmp_path, names):
    class Store(MemoryFileSystem):
        rm = rm_file = lambda self, path: None

    files = [Location(Store(), f"{tmp_path}/{name}") for name in names]
    for file in files:
        file.write(b"row")
    with pytest.raises(OSError, match="a is still there"):
        delete_all(files)


@heavy
@pytest.mark.parametrize(
    ("kept", "remove"),
    [
        (".parquet", lambda uri: forget(["ticket 0"], work_dir=uri)),
        ("/samples/", lambda uri: purge("0s", work_dir=uri)),
    ],
    ids=["forget", "purge"],
)
def test_upkeep_claims_no_success_while_rows_stay(bedrock, lake, store, kept, remove):
    bedrock.run(tickets(3), work_dir=lake.uri, subject_column="text")
    store.undeletable = {file.path.partition("/")[2] for file in lake.files() if kept in file.path}
    with pytest.raises(PermissionError):
        remove(lake.uri)


@pytest.mark.parametrize(("rows", "step"), [(1, "cat_file"), (500, "cat_file"), (500, "open"), (500, "read")])
def test_a_refused_read_is_not_damage(tmp_path, monkeypatch, rows, step):
    def forbidden(*args, **options):
        raise OSError("Forbidden")  # as gcsfs words a 403

    table = pa.table({"answer": [os.urandom(1_000) for _ in range(rows)]})
    file = Location(MemoryFileSystem(), str(tmp_path / "stored"))
    file.upload(write_table(tmp_path / "local", table))
    stored = StoredTable(file, "Delete it.")
    with monkeypatch.context() as patches:
        patches.setattr(MemoryFile if step == "read" else MemoryFileSystem, step, forbidden)
        with pytest.raises(OSError, match="Forbidden"):
            stored.read()
    assert stored.read() == table
    file.write(file.read()[:4] + b"\xff" * 40 + file.read()[44:])
    with pytest.raises(RecordError, match="is damaged"):
        stored.read()


def test_a_write_outwaits_the_limit_for_one_name(tmp_path):
    from gcsfs.retry import HttpError

    class Store(MemoryFileSystem):
        refusals = 3

        def pipe_file(self, *args, **options):
            if self.refusals:
                self.refusals -= 1
                raise HttpError({"code": 429, "message": "The object exceeded the rate limit."})
            super().pipe_file(*args, **options)

    file = Location(Store(skip_instance_cache=True), str(tmp_path / "progress"))
    file.write(b"news")
    assert file.read() == b"news"


@heavy
@pytest.mark.parametrize("mode", ["batch", "live"])
def test_a_run_ends_well_where_a_name_changes_once_a_second(tmp_path, monkeypatch, mode):
    with VertexStandIn() as service:
        service._storage.seconds_between_changes = 1
        bench, root = Bench(service, tmp_path, monkeypatch), f"gs://{service.bucket}"
        receipt = bench.run(tickets(5), work_dir=f"{root}/work", destination=f"{root}/out", mode=mode)
        assert receipt["counts"]["ok"] == 5
        assert json.loads(service._storage.read("out/_manifest.json"))["complete"]
        bench.assert_billed_once(tickets(5))


def test_an_edited_connection_opens_the_store_with_its_new_keys(bedrock, lake, store, monkeypatch):
    signed, serve = [], store.serve
    monkeypatch.setattr(
        store, "serve", lambda request: signed.append(request.headers["Authorization"]) or serve(request)
    )
    assert AirflowAccess().location(lake.uri).fs is lake.fs
    bedrock.connect(bedrock.service.connection | {"login": "rotated"})
    AirflowAccess().location(f"{lake.uri}/record").write(b"")
    assert "Credential=rotated/" in signed[-1]
