import json

import pytest
from cryptography.hazmat.primitives import serialization
from cryptography.hazmat.primitives.asymmetric import rsa

from airflow_provider_llm.testing import VertexStandIn
from tests.harness import Bench


@pytest.fixture
def bench(tmp_path, monkeypatch):
    with VertexStandIn() as service:
        yield Bench(service, tmp_path, monkeypatch)


@pytest.fixture(scope="session")
def private_key():
    form = serialization.Encoding.PEM, serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
    return rsa.generate_private_key(65537, 2048).private_bytes(*form).decode()


@pytest.fixture
def key(bench, private_key):
    """A service account's key, whose tokens come from the stand-in."""
    return {
        "type": "service_account",
        "project_id": "the-keys-project",
        "client_email": "batch@the-keys-project.iam.gserviceaccount.com",
        "private_key": private_key,
        "token_uri": f"{bench.service.url}/token",
    }


@pytest.fixture
def key_file(key, tmp_path):
    file = tmp_path / "key.json"
    file.write_text(json.dumps(key))
    return str(file)


@pytest.fixture
def default_credentials(bench, key_file, monkeypatch):
    monkeypatch.setenv("GOOGLE_APPLICATION_CREDENTIALS", key_file)
    monkeypatch.setenv("GOOGLE_VERTEX_BASE_URL", bench.service.url)
    monkeypatch.setenv("STORAGE_EMULATOR_HOST", bench.service.url)
