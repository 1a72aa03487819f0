"""Azure storage, on Azurite, in an installation that has the azure provider."""

import base64
import json
import os
from pathlib import Path

import pytest

from airflow_provider_llm.testing import OpenAIStandIn
from tests.install.environments import Environment
from tests.servers.support import free_port, require, serving

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

KEY = base64.b64encode(b"dummy-secret").decode()
LONG = "lake@tests.dfs.core.windows.net"
# A container's long address, with a connection and without, and its short one.
ADDRESSES = {"long": f"abfss://{LONG}", "named": f"abfss://azurite@{LONG}", "short": "abfs://azurite@lake"}


@pytest.fixture(scope="module")
def azurite(tmp_path_factory):
    """Yields a connection string."""
    port, program = free_port(), require("azurite-blob")
    options = ["--blobHost", "127.0.0.1", "--blobPort", port, "--skipApiVersionCheck", "--disableTelemetry", "--silent"]
    command = [program, "--location", tmp_path_factory.mktemp("azurite"), *options]
    with serving(command, f"tcp://127.0.0.1:{port}", {"AZURITE_ACCOUNTS": f"tests:{KEY}"}):
        yield f"DefaultEndpointsProtocol=http;AccountName=tests;AccountKey={KEY};BlobEndpoint=http://127.0.0.1:{port}/tests"


@pytest.fixture(scope="module")
def installed(azurite, wheel, tmp_path_factory):
    return Environment(tmp_path_factory.mktemp("azure"), f"{wheel}[openai]", "apache-airflow-providers-microsoft-azure")


@pytest.fixture(autouse=True)
def _credentials(azurite, monkeypatch):
    for name in [name for name in os.environ if name.startswith("AZURE_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("AZURE_STORAGE_CONNECTION_STRING", azurite)
    connection = {"conn_type": "wasb", "extra": {"connection_string": azurite}}
    monkeypatch.setenv("AIRFLOW_CONN_AZURITE", json.dumps(connection))


@pytest.mark.parametrize("form", ADDRESSES)
def test_it_serves_as_work_dir_source_and_destination(installed, form, monkeypatch):
    with OpenAIStandIn() as service:
        monkeypatch.setenv("AIRFLOW_CONN_MODEL", json.dumps(service.connection))
        script, folder = Path(__file__).with_name("use_azure.py"), f"{ADDRESSES[form]}/{form}"
        seen = json.loads(installed.run("python", script, folder, service.model).splitlines()[-1])
        assert service.bill.live + service.bill.batch == 3
    assert seen == {
        "uri": folder,
        "sent_and_reused": [[3, 0], [0, 3]],
        "answers": ["echo: a", "echo: b", "echo: c"],
        "creates": [True, False],
        "erased": True,
        "runs_after_purge": [],
    }


@pytest.mark.parametrize("connection", ["", "azurite@"])
def test_credentials_for_another_account_are_refused(installed, connection):
    code = "import sys; from airflow_provider_llm._airflow.access import *; AirflowAccess().location(sys.argv[1])"
    with pytest.raises(AssertionError, match=r"InputError: .* open another account, tests"):
        installed.run("python", "-c", code, f"abfss://{connection}lake@other.dfs.core.windows.net/work")
