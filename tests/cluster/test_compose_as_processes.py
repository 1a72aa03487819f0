"""The settings of docker-compose.yaml, with a process on loopback in place of each container."""

import sys
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime

import boto3
import pytest
import s3fs

from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._demo.sandbox import OFFSETS, VARIABLES_FILE
from tests.cluster.celery_cluster import CeleryCluster
from tests.cluster.compose import PROJECT, SERVICES, SETTINGS
from tests.cluster.servers import postgres, redis, seaweedfs
from tests.servers.support import free_port, serving

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("celery"), pytest.mark.timeout(1200)]

STORE = SERVICES["object-store"]["environment"]
BUCKET, KEY, SECRET = STORE["S3_BUCKET"], STORE["AWS_ACCESS_KEY_ID"], STORE["AWS_SECRET_ACCESS_KEY"]
# Compose has no warehouse for the first two, and no embedding model for the third.
CANNOT_RUN = ("postgres_nightly", "pgvector_folder", "fewer_rows")
EXAMPLES = [file for file in PROJECT.glob("dags_examples/*.py") if file.stem not in CANNOT_RUN]
# The cluster has its own address for the first, and the second would listen on every interface.
LEFT_OUT = ("AIRFLOW__CORE__EXECUTION_API_SERVER_URL", "AIRFLOW__SCHEDULER__ENABLE_HEALTH_CHECK")


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with seaweedfs(tmp_path_factory.mktemp("objects"), STORE) as url:
        client = boto3.client("s3", endpoint_url=url, aws_access_key_id=KEY, aws_secret_access_key=SECRET)
        client.create_bucket(Bucket=BUCKET)
        yield s3fs.S3FileSystem(key=KEY, secret=SECRET, endpoint_url=url, use_listings_cache=False)


@pytest.fixture
def cluster(tmp_path, store):
    port, *_ = [free_port() for _ in OFFSETS]  # so that no server takes one before its stand-in does
    connections = tmp_path / "connections"
    moves = {f"stand-ins:{8790 + offset}": f"127.0.0.1:{port + offset}" for offset in OFFSETS.values()}
    moves |= {"http://object-store:8333": store.endpoint_url, "/opt/airflow/connections": str(connections)}
    environment = {name: value for name, value in SETTINGS.items() if name not in LEFT_OUT}
    for there, here in moves.items():
        environment = {name: value.replace(there, here) for name, value in environment.items()}
    environment["AIRFLOW__SCHEDULER__USE_JOB_SCHEDULE"] = "false"  # the test triggers each example itself
    _, *module = SERVICES["stand-ins"]["entrypoint"]
    stand_ins = [sys.executable, *module, "--base-port", port, "--secrets-dir", connections]
    with (
        serving(stand_ins, f"tcp://127.0.0.1:{port}"),
        postgres() as database,
        redis() as broker,
        CeleryCluster(tmp_path / "airflow", EXAMPLES, database=database, broker=broker, environment=environment) as up,
    ):
        up.wait((connections / VARIABLES_FILE).exists, "the stand-ins")
        yield up


def test_the_store_lets_one_of_many_writers_create_a_file(store):
    with ThreadPoolExecutor(8) as writers:
        for number in range(5):  # SeaweedFS makes each loser wait a second
            file = Location(store, f"{BUCKET}/race/{number}")
            assert sum(writers.map(file.create, [b"writer %d" % writer for writer in range(8)])) == 1


def test_the_example_dags_run_and_the_health_checks_pass(cluster, store):
    def all_dags():
        assert cluster.api.call("GET", "/importErrors")["import_errors"] == []
        dags = cluster.api.call("GET", "/dags")["dags"]
        return len(dags) == len(EXAMPLES) and [dag["dag_id"] for dag in dags]

    now = datetime.now(UTC).isoformat()
    runs = [cluster.trigger(dag_id, logical_date=now) for dag_id in cluster.wait(all_dags, "the DAGs to be parsed")]
    assert {run.dag_id: run.wait() for run in runs} == {run.dag_id: "success" for run in runs}
    assert store.find(f"{BUCKET}/llm/store")
    logged = {folder.rpartition("dag_id=")[2] for folder in store.ls(f"{BUCKET}/logs")}
    assert logged == {run.dag_id for run in runs}

    for name in ("dag-processor", "triggerer"):
        _, *check = SERVICES[name]["healthcheck"]["test"]
        assert "Found one alive job" in cluster.python("-m", *check)
    _, check = SERVICES["worker-1"]["healthcheck"]["test"]
    assert "pong" in cluster.python("-m", *check.replace('"celery@$$(hostname)"', "celery@worker-1").split())
