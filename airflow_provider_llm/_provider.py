"""What Airflow's provider manager is told."""

from __future__ import annotations

from typing import Any

from airflow_provider_llm import __version__


def get_provider_info() -> dict[str, Any]:
    return {
        "package-name": "airflow-provider-llm",
        "name": "LLM tables",
        "description": "Run language models over whole tables: no row lost, nothing paid twice.",
        "versions": [__version__],
        "extra-links": [
            "airflow_provider_llm._airflow.links.ConsoleLink",
            "airflow_provider_llm._airflow.links.OutputLink",
        ],
        "task-decorators": [
            {"name": "llm_table", "class-name": "airflow_provider_llm.decorators.table.llm_table_task"}
        ],
        "connection-types": [_oci_connection_type()],
        "config": {
            "llm": {
                "description": "Settings of airflow-provider-llm.",
                "options": {
                    "work_dir": {
                        "description": "Where plans, ledgers and stored answers go. Every worker must see it. "
                        "Empty means the folder llm in AIRFLOW_HOME, which only the local executor may use.",
                        "version_added": "0.1.0",
                        "type": "string",
                        "example": "s3://aws_default@lake/_llm/",
                        "default": "",
                    }
                },
            }
        },
    }


def _oci_connection_type() -> dict[str, Any]:
    def field(label: str, description: str, **schema: Any) -> dict[str, Any]:
        return {"label": label, "description": description, "schema": {"type": ["string", "null"], **schema}}

    auth_types = ["api_key", "config_file", "instance_principal", "resource_principal", "workload_identity"]
    return {
        "connection-type": "oci_data_science",
        "hook-class-name": "airflow_provider_llm.hooks.oci.OCIDataScienceHook",
        "hook-name": "OCI Data Science",
        "ui-field-behaviour": {
            "hidden-fields": ["host", "schema", "port"],
            "relabeling": {"login": "User OCID", "password": "Key passphrase"},
            "placeholders": {"login": "ocid1.user.oc1..example"},
        },
        "conn-fields": {
            "auth_type": field("Authentication", "How requests are signed.", enum=auth_types, default="api_key"),
            "tenancy": field("Tenancy OCID", "For api_key."),
            "fingerprint": field("Key fingerprint", "For api_key."),
            "region": field("Region", "Such as us-ashburn-1."),
            # Airflow masks it because its name holds "private_key". The format only hides it in the form.
            "private_key_content": field("Private key", "For api_key: the PEM text.", format="password"),
            "key_file": field("Private key file", "For api_key: a path on every worker, instead of the text."),
            "config_file": field("Config file", "For config_file. The default is ~/.oci/config."),
            "profile": field("Profile", "For config_file. The default is DEFAULT."),
            "compartment_id": field("Compartment OCID", "For tasks that name none."),
            "project_id": field("Project OCID", "The Data Science project, for tasks that name none."),
            "service_endpoint": field("Service endpoint", "Replaces the endpoint of every OCI client."),
        },
    }
