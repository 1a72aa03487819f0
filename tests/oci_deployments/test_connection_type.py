import json
import os
import subprocess
import sys

import pytest

SCRIPT = """
from airflow_provider_llm._airflow.access import AirflowAccess
for conn_id in ("oci", "oci", "other"):
    print("found", AirflowAccess().connection(conn_id).conn_type)
"""


@pytest.mark.slow
@pytest.mark.sweep
def test_only_the_warning_about_our_own_type_is_dropped(tmp_path):
    file = tmp_path / "connections.json"
    file.write_text(json.dumps({"oci": {"conn_type": "oci_data_science"}, "other": {"conn_type": "their_type"}}))
    environment = os.environ | {
        "AIRFLOW__SECRETS__BACKEND": "airflow.secrets.local_filesystem.LocalFilesystemBackend",
        "AIRFLOW__SECRETS__BACKEND_KWARGS": json.dumps({"connections_file_path": str(file)}),
    }
    done = subprocess.run([sys.executable, "-c", SCRIPT], env=environment, capture_output=True, text=True, check=True)
    said = done.stdout + done.stderr
    assert said.count("found oci_data_science") == 2
    assert ["their_type" in line for line in said.splitlines() if "RFC3986" in line] == [True]
