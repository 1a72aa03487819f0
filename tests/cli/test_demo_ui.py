import os
import signal
import socket
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import httpx
import psutil
import pytest

from airflow_provider_llm._cli import demo
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._demo import example_dags, services
from airflow_provider_llm._demo.sandbox import sandbox_environment
from airflow_provider_llm.testing._server import Server

EXAMPLES = list(Path(__file__).parents[2].glob("dags_examples/*.py"))


def test_a_missing_extra_is_named_before_anything_is_made(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(demo, "find_spec", lambda name: None)
    assert main(["demo", "--ui", "--home", str(tmp_path / "home")]) == 2
    assert "airflow-provider-llm[demo-ui]" in capsys.readouterr().err
    assert not (tmp_path / "home").exists()


def test_an_example_that_cannot_run_is_left_out_with_the_reason(tmp_path, monkeypatch):
    monkeypatch.setattr(example_dags, "find_spec", lambda name: None if name in ("oci", "sklearn") else name)
    assert list(example_dags.install(tmp_path)) == [
        'The example fewer_rows is left out. It needs "airflow-provider-llm[demo-ui]".',
        'The example oci_gpu is left out. It needs "airflow-provider-llm[oci]".',
    ]
    assert {file.name for file in EXAMPLES} - set(os.listdir(tmp_path / "dags")) == {"fewer_rows.py", "oci_gpu.py"}


def test_a_port_in_use_is_bad_input(tmp_path, capsys):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        assert main(["demo", "--ui", "--home", str(tmp_path), "--port", str(taken.getsockname()[1])]) == 2
    assert "Give --port another" in capsys.readouterr().err


def test_the_users_credentials_and_settings_stay_outside(tmp_path, monkeypatch):
    names = ("AWS_PROFILE", "AWS_ENDPOINT_URL_S3", "AIRFLOW_CONN_AWS_DEFAULT", "AIRFLOW_VAR_LAKE_URI", "HF_TOKEN")
    for name in (*names, "OPENAI_API_KEY", "AWS_ACCESS_KEY_ID", "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN", "HOME"):
        monkeypatch.setenv(name, "the-users-own")
    environment = sandbox_environment(tmp_path, 8080, 8081, 8790)
    assert "the-users-own" not in environment.values()
    assert environment["AWS_ENDPOINT_URL"] == "http://127.0.0.1:8790"


def test_the_hub_look_alike_has_the_model_of_the_oci_example(tmp_path):
    hub = Server("127.0.0.1", 0, services.hugging_face)
    try:
        done = subprocess.run(
            [sys.executable, "-m", "airflow_provider_llm._cli", "shapes", "Qwen/Qwen2.5-7B-Instruct"],
            env=sandbox_environment(tmp_path, 8080, 8081, 8790) | {"HF_ENDPOINT": hub.url},
            capture_output=True,
            text=True,
        )
    finally:
        hub.stop()
    assert "Pick" in done.stdout, done.stderr


def finished(api, dag_id):
    """Starts a DAG as its user would, and gives the receipt of each of its tasks that has one."""
    dag = f"/api/v2/dags/{dag_id}"
    if api.get(dag).json()["is_paused"]:
        api.patch(f"{dag}?update_mask=is_paused", json={"is_paused": False}).raise_for_status()
    elif not api.get(f"{dag}/dagRuns").json()["dag_runs"]:
        api.post(f"{dag}/dagRuns", json={"logical_date": None}).raise_for_status()
    while not (runs := api.get(f"{dag}/dagRuns").json()["dag_runs"]) or runs[0]["state"] in ("queued", "running"):
        time.sleep(2)
    assert runs[0]["state"] == "success", dag_id
    tasks = f"{dag}/dagRuns/{runs[0]['dag_run_id']}/taskInstances"
    ids = {task["task_id"] for task in api.get(tasks).json()["task_instances"]}
    found = (api.get(f"{tasks}/{task_id}/xcomEntries/receipt") for task_id in ids)
    return [response.json()["value"] for response in found if response.is_success]


@pytest.mark.slow
@pytest.mark.timeout(1_800)
def test_the_demo_runs_every_example_on_loopback_and_leaves_nothing(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = ["-m", "airflow_provider_llm._cli", "demo", "--ui", "--home", str(tmp_path), "--port", str(port)]
    unusable = {"AWS_PROFILE": "no-such", "AIRFLOW_VAR_LAKE_URI": str(tmp_path / "no-such")}
    demo = psutil.Popen([sys.executable, *command], env=os.environ | unusable, stdout=subprocess.PIPE, text=True)
    try:
        address, user, password = (demo.stdout.readline().split()[-1] for _ in range(3))
        with httpx.Client(base_url=address.partition("/dags")[0], trust_env=False, timeout=90) as api:
            assert api.get("/api/v2/dags").status_code == 401
            token = api.post("/auth/token", json={"username": user, "password": password}).json()["access_token"]
            api.headers["Authorization"] = f"Bearer {token}"
            while len(dags := api.get("/api/v2/dags").json()["dags"]) < len(EXAMPLES):
                assert api.get("/api/v2/importErrors").json()["import_errors"] == []
                time.sleep(2)
            ids = [dag["dag_id"] for dag in dags]
            with ThreadPoolExecutor(4) as users:
                receipts = dict(zip(ids, users.map(lambda dag_id: finished(api, dag_id), ids), strict=True))
            for dag_id, of_tasks in receipts.items():
                assert of_tasks, dag_id
                assert all(each["counts"]["ok"] >= 0.99 * each["rows"] > 0 for each in of_tasks), dag_id
            assert receipts["fewer_rows"][0]["predicted"] > 1_000
            assert api.get("/api/v2/importErrors").json()["import_errors"] == []
        family = demo.children(recursive=True)
        pids = {process.pid for process in family}
        listening = [each for each in psutil.net_connections() if each.pid in pids and each.status == "LISTEN"]
        assert {each.laddr.ip for each in listening} == {"127.0.0.1"}
    finally:
        demo.send_signal(signal.SIGINT)
        code = demo.wait(60)
    assert code == 0
    assert [each for each in family if each.is_running() and each.status() != psutil.STATUS_ZOMBIE] == []
    assert list(tmp_path.iterdir()) == []
