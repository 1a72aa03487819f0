"""What can be known about docker-compose.yaml without starting a container."""

import json
import re
import shutil
import subprocess
from urllib.parse import urlsplit

import pytest
from cryptography.fernet import Fernet

from airflow_provider_llm._demo.sandbox import CONNECTIONS_FILE, OFFSETS, VARIABLES_FILE
from tests.cluster.compose import FILE, PROJECT, SERVICES, SETTINGS
from tests.cluster.servers import conda_program
from tests.servers.support import require

DOCKERFILE = (PROJECT / "Dockerfile").read_text()
AIRFLOW = ("api-server", "scheduler", "dag-processor", "triggerer", "worker-1", "worker-2")


def test_every_image_names_a_release():
    pulled = [service["image"] for service in SERVICES.values() if "build" not in service]
    (base,) = re.findall(r"^FROM (\S+)", DOCKERFILE, re.MULTILINE)
    assert [image for image in [*pulled, base] if not re.fullmatch(r"[\w/]+:\d+(\.\d+)+(-[\w.]+)?", image)] == []


def test_every_lasting_service_has_a_health_check():
    checked = {name for name, service in SERVICES.items() if service.get("healthcheck", {}).get("test")}
    assert checked == {*AIRFLOW, "postgres", "redis", "object-store", "stand-ins"} == set(SERVICES) - {"migrate"}


def test_ports_are_published_on_loopback_only():
    ports = [port for service in SERVICES.values() for port in service.get("ports", [])]
    assert {port.rsplit(":", 2)[0] for port in ports} == {"127.0.0.1"}
    assert [name for name, service in SERVICES.items() if "network_mode" in service] == []


@pytest.mark.parametrize("name", AIRFLOW)
def test_airflow_processes_have_the_same_settings_and_no_shared_disk(name):
    assert SERVICES[name]["environment"] == SETTINGS
    assert SERVICES[name]["volumes"] == ["connections:/opt/airflow/connections:ro"]


def test_the_fernet_key_is_valid():
    cipher = Fernet(SETTINGS["AIRFLOW__CORE__FERNET_KEY"])
    assert cipher.decrypt(cipher.encrypt(b"trigger")) == b"trigger"


def test_work_dir_and_logs_are_in_the_object_store():
    store, connection = SERVICES["object-store"]["environment"], json.loads(SETTINGS["AIRFLOW_CONN_OBJECT_STORE"])
    assert urlsplit(connection["extra"]["endpoint_url"]).hostname == "object-store"
    assert (connection["login"], connection["password"]) == (store["AWS_ACCESS_KEY_ID"], store["AWS_SECRET_ACCESS_KEY"])
    assert SETTINGS["AIRFLOW__LLM__WORK_DIR"].startswith(f"s3://object_store@{store['S3_BUCKET']}/")
    assert SETTINGS["AIRFLOW__LOGGING__REMOTE_BASE_LOG_FOLDER"].startswith(f"s3://{store['S3_BUCKET']}/")
    assert SETTINGS["AIRFLOW__LOGGING__REMOTE_LOG_CONN_ID"] == "object_store"


def test_airflow_looks_for_the_stand_ins_where_they_are():
    words = SERVICES["stand-ins"]["command"].split()
    flags = dict(zip(words[::2], words[1::2], strict=True))
    for setting, service in (("AWS_ENDPOINT_URL", "bedrock"), ("HF_ENDPOINT", "huggingface")):
        assert SETTINGS[setting] == f"http://{flags['--advertise']}:{int(flags['--base-port']) + OFFSETS[service]}"
    assert json.loads(SETTINGS["AIRFLOW__SECRETS__BACKEND_KWARGS"]) == {
        "connections_file_path": f"{flags['--secrets-dir']}/{CONNECTIONS_FILE}",
        "variables_file_path": f"{flags['--secrets-dir']}/{VARIABLES_FILE}",
    }


def test_the_build_gets_what_it_copies_and_nothing_else():
    copied = {name for line in re.findall(r"^COPY \S+ (.+) \S+$", DOCKERFILE, re.MULTILINE) for name in line.split()}
    everything, *rules = (PROJECT / ".dockerignore").read_text().split()
    assert (everything, {rule[1:] for rule in rules if rule.startswith("!")}) == ("*", copied)
    assert [name for name in copied if not (PROJECT / name).exists()] == []


def test_the_package_builds_from_what_is_copied_before_it_is_installed(tmp_path):
    for line in re.findall(r"^COPY \S+ (.+) /tmp/provider/", DOCKERFILE.partition("RUN pip")[0], re.MULTILINE):
        for name in line.split():
            (shutil.copytree if (PROJECT / name).is_dir() else shutil.copy)(PROJECT / name, tmp_path / name)
    done = subprocess.run([require("uv"), "build", "--wheel"], cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_compose_accepts_the_file():
    command = [conda_program("docker-compose"), "--file", FILE, "config", "--format", "json"]
    done = subprocess.run(command, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (0, "")
    assert set(json.loads(done.stdout)["services"]) == set(SERVICES)
