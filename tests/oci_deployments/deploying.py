"""The OCI stand-in, and the tasks that deploy to it."""

import functools
import json

import oci
import pytest

from airflow_provider_llm import OCIDeploymentDeleteOperator, OCIDeploymentSensor, OCIModelDeployOperator
from airflow_provider_llm._oci.client import DataScience
from airflow_provider_llm.testing import OCIStandIn

IMAGE = "iad.ocir.io/acme/vllm-openai:v0.11"
BUCKET = "oci://weights@acme/qwen"
SHAPES = ["VM.GPU.A10.1", "VM.GPU.A10.2", "BM.GPU.A10.4"]
LLAMA_8B = {
    "hidden_size": 4096,
    "intermediate_size": 14336,
    "num_hidden_layers": 32,
    "num_attention_heads": 32,
    "num_key_value_heads": 8,
    "vocab_size": 128256,
    "torch_dtype": "bfloat16",
}
SIZING = {"model": LLAMA_8B, "context_length": 4096, "weight_bytes": 16_060_000_000}
load_key_once = functools.cache(oci.signer.load_private_key)  # checking an RSA key is most of a task's time here


@pytest.fixture
def service(monkeypatch):
    monkeypatch.setattr(DataScience.call.retry, "sleep", lambda seconds: None)
    monkeypatch.setattr(oci.signer, "load_private_key", load_key_once)
    with OCIStandIn() as running:
        monkeypatch.setenv("AIRFLOW_CONN_OCI_DATA_SCIENCE_DEFAULT", json.dumps(running.connection))
        yield running


def deploy(**changes):
    arguments = {"task_id": "deploy", "model": BUCKET, "container": IMAGE, "shape": SHAPES[0], "poll_interval": 0.01}
    return lambda: OCIModelDeployOperator(**arguments | {"timeout": 20} | changes)


def delete(**changes):
    return lambda: OCIDeploymentDeleteOperator(**{"task_id": "delete", "poll_interval": 0.01, "timeout": 20} | changes)


def sensor(deployment, **changes):
    arguments = {"task_id": "wait", "deployment": deployment, "poke_interval": 0.01, "timeout": 20}
    return lambda: OCIDeploymentSensor(**arguments | changes)
