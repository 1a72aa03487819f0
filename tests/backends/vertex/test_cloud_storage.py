"""`gs://` as source, destination and work_dir, through gcsfs.

gcp-storage-emulator ignores `ifGenerationMatch`, so creating a file only if it is absent is tested on our stand-in.
"""

import json
import socket
from concurrent.futures import ThreadPoolExecutor

import pyarrow.parquet as pq
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import run_table
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.storage.locations import delete_all
from tests.harness import tickets

ROWS = tickets(12)
SWEEP = (pytest.mark.slow, pytest.mark.sweep)


@pytest.fixture(params=["stand-in", pytest.param("emulator", marks=SWEEP)])
def root(request, bench):
    """A bucket's URI, with a connection that opens it."""
    if request.param == "stand-in":
        yield f"gs://{bench.service.bucket}"
        return
    from gcp_storage_emulator.server import create_server

    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    server = create_server("127.0.0.1", port, in_memory=True, default_bucket="lake")
    server.start()
    extra = {"gcs.endpoint": f"http://127.0.0.1:{port}"}
    connection = {"conn_type": "google_cloud_platform", "password": "testing", "extra": extra}
    request.getfixturevalue("monkeypatch").setenv("AIRFLOW_CONN_LAKE", json.dumps(connection))
    yield "gs://lake@lake"
    server.stop()


@pytest.mark.parametrize("root", [pytest.param("emulator", marks=SWEEP)], indirect=True)
def test_a_store_that_lets_a_second_create_through_serves_only_as_a_source(bench, root):
    (AirflowAccess(bench.conn_id).location(root) / "in/a.jsonl").write("\n".join(map(json.dumps, ROWS)).encode())
    for place in ("work_dir", "destination"):
        with pytest.raises(AirflowFailException, match="cannot create a file only if it is absent"):
            bench.run(f"{root}/in/*.jsonl", mode="batch", **{place: f"{root}/{place}"})
    assert not bench.service.bill.total
    assert bench.run(f"{root}/in/*.jsonl", mode="batch")["sent"] == 12
    bench.assert_each_row_has_its_answer(ROWS)


@pytest.mark.parametrize("root", ["stand-in"], indirect=True)
def test_a_table_goes_from_a_bucket_to_a_bucket_and_is_bought_once(bench, root):
    bucket = AirflowAccess(bench.conn_id).location(root)
    (bucket / "in/a.jsonl").write("\n".join(map(json.dumps, ROWS)).encode())
    places = {"destination": f"{root}/out", "work_dir": f"{root}/work", "mode": "batch"}
    assert bench.run(f"{root}/in/*.jsonl", **places)["sent"] == 12
    bench.next_day()
    assert bench.run(f"{root}/out", **places | {"destination": f"{root}/again", "output_column": "b"})["reused"] == 12
    [name] = json.loads((bucket / "again/_manifest.json").read())["files"]
    with (bucket / "again" / name).open() as file:
        assert pq.read_table(file)["b"].to_pylist() == [f"echo: {row['text']}" for row in ROWS]
    bench.assert_billed_once(ROWS)


def test_a_csv_file_in_a_bucket_is_one_object(bench, root):
    bench.run(tickets(1), destination=f"{root}/out/a.csv", mode="batch")
    [file] = AirflowAccess(bench.conn_id).location(f"{root}/out").files()
    assert (file.name, b'"echo: ticket 0"' in file.read()) == ("a.csv", True)


def test_one_client_sees_at_once_what_another_writes_and_deletes(bench, root):
    mine, theirs = (AirflowAccess(bench.conn_id).location(f"{root}/folder") for _ in range(2))
    (mine / "a").write(b"a")
    assert ([file.name for file in mine.files()], (mine / "b").read()) == (["a"], None)
    (theirs / "b").write(b"b")
    (theirs / "a").write(b"longer")
    assert ((mine / "b").read(), (mine / "a").read()) == (b"b", b"longer")
    delete_all(theirs.files())
    (mine / "a").delete()
    assert ((mine / "a").read(), mine.files()) == (None, [])


def test_of_several_writers_one_creates_the_file(bench):
    files = [AirflowAccess(bench.conn_id).location(f"gs://{bench.service.bucket}/claim") for _ in range(6)]
    with ThreadPoolExecutor(6) as pool:
        won = list(pool.map(lambda number: files[number].create(b"%d" % number), range(6)))
    assert (sum(won), files[0].read()) == (1, b"%d" % won.index(True))


@pytest.mark.usefixtures("default_credentials")
def test_a_call_with_no_connection_uses_default_credentials(bench):
    import gcsfs

    gcsfs.GCSFileSystem.clear_instance_cache()
    arguments = {"model": bench.service.model, "prompt": "{{ row.text }}", "mode": "live"}
    for _ in range(2):
        run_table(ROWS, work_dir=f"gs://{bench.service.bucket}/work", **arguments)
    gcsfs.GCSFileSystem.clear_instance_cache()
    bench.assert_billed_once(ROWS)
