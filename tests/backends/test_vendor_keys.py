"""A request to OpenAI, Azure or Gemini has the key that release ed8f08a gave it. That release computed these."""

import pytest

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.vendor_api import VendorApi
from airflow_provider_llm._core.contract.requests import request_key, settings_digest
from airflow_provider_llm._core.contract.settings import Generation, Target
from tests.backends.holding import Holding

AZURE, GOOGLE = "https://acme.openai.azure.com", "https://generativelanguage.googleapis.com"
SCHEMA = {"type": "object", "properties": {"label": {"type": "string"}}}
ACME = "7c9af709a3bc8a0a1ee28cde33029334"
CASES = [
    ("azure:nightly", {"host": AZURE}, {}, ACME),
    ("azure:nightly", {"host": "acme.openai.azure.com"}, {}, ACME),
    ("azure:nightly", {"host": "https://ACME.openai.azure.com/"}, {}, ACME),
    ("azure:nightly", {"host": f"{AZURE}/openai"}, {}, ACME),
    ("azure:nightly", {"host": f"{AZURE}/openai/v1/"}, {}, ACME),
    ("azure:nightly", {"host": f"{AZURE}/v1"}, {}, ACME),
    ("azure:nightly", {"host": AZURE, "schema": "openai/v1", "conn_type": "http"}, {}, ACME),
    ("azure:nightly", {"host": AZURE}, {"api_version": "2024-10-21", "live_deployment": "standard"}, ACME),
    ("azure:nightly", {"host": AZURE, "extra": {"api_version": "v1"}}, {}, ACME),
    ("azure:nightly", {"extra": {"openai_client_kwargs": {"base_url": f"{AZURE}/openai/v1/"}}}, {}, ACME),
    ("azure:nightly", {"host": AZURE, "port": 443}, {}, "e214751536d977498ce600b94dc0c112"),
    ("azure:nightly", {"host": f"{AZURE}/openai/deployments/nightly"}, {}, "2712f401b66dfaba0ee23c7fe70569d7"),
    ("azure:nightly", {"host": "https://gateway.example/team/openai/v1"}, {}, "c0ed001b323b4a5034f53cf7f83a63fb"),
    ("openai:gpt-4o-mini", {}, {}, "8fa8968d4f63abc0fc63fc3f457da501"),
    ("openai:gpt-4o-mini", {"host": "api.openai.com/v1/"}, {}, "8fa8968d4f63abc0fc63fc3f457da501"),
    ("openai:gpt-4o-mini", {"host": "https://eu.api.openai.com/v1"}, {}, "97c657125cdf1b1ed05e5c4f8e3e1a89"),
    ("gemini:gemini-2.5-flash", {}, {}, "07ca2eda390efb9917a5f2b82d3c7c8a"),
    ("gemini:gemini-2.5-flash", {"host": f"{GOOGLE}/v1beta"}, {}, "07ca2eda390efb9917a5f2b82d3c7c8a"),
    ("gemini:models/gemini-2.5-flash", {}, {}, "dc89b022b6c05b851e81c44c5585f845"),
]


def key_of(model, fields, options):
    """No call is made."""
    backend = open_backend(Holding(fields), Target.parse(model, "c", options), Generation(output_schema=SCHEMA))
    asked = {"task": "chat", "request_params": {}, "output_type": SCHEMA}
    digest = settings_digest({"service": backend.target.service, **backend.identity(), **asked})
    return request_key(digest, "Be brief.", b"hello", is_text=True).hex()


@pytest.mark.parametrize(("model", "fields", "options", "key"), CASES)
def test_the_key_is_the_first_releases(model, fields, options, key, monkeypatch):
    for name in ("OPENAI_BASE_URL", "AZURE_OPENAI_ENDPOINT", "GOOGLE_GEMINI_BASE_URL"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(VendorApi, "connect", lambda self: None)  # a client takes long to make
    assert key_of(model, fields, options) == key
