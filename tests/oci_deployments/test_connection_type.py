import json

import structlog

from airflow_provider_llm._airflow.access import AirflowAccess


def test_a_connection_is_found_and_logging_is_left_as_it_was(monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_OCI", json.dumps({"conn_type": "oci_data_science"}))
    before = list(structlog.get_config()["processors"])
    assert AirflowAccess().connection("oci").conn_type == "oci_data_science"
    assert structlog.get_config()["processors"] == before
