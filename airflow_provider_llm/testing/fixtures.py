"""A pytest plugin. Enable it with `pytest_plugins = ["airflow_provider_llm.testing.fixtures"]`."""

import json
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from typing import Any

import pytest

from airflow_provider_llm.testing._calls import Call, Reply, require_choice

from .. import testing

_SERVICES = {
    "anthropic": ("AnthropicStandIn", "anthropic_default"),
    "azure": ("AzureStandIn", "azure_default"),
    "bedrock": ("BedrockStandIn", "aws_default"),
    "gemini": ("GeminiStandIn", "gemini_default"),
    "oci": ("OCIStandIn", "oci_data_science_default"),
    "openai": ("OpenAIStandIn", "openai_default"),
    "vertex": ("VertexStandIn", "google_cloud_default"),
}


@pytest.fixture
def llm_stand_in(monkeypatch: pytest.MonkeyPatch) -> Iterator[Callable[..., Any]]:
    """`llm_stand_in(service, respond=None, *, conn_id=None, **settings)` returns a running stand-in.

    The Airflow connection `conn_id` points at it until the test ends. `settings` go to its constructor.
    """
    with ExitStack() as running:

        def start(
            service: str,
            respond: Callable[[Call], str | Reply] | None = None,
            *,
            conn_id: str | None = None,
            **settings: Any,
        ) -> Any:
            require_choice("service", service, _SERVICES)
            class_name, usual_conn_id = _SERVICES[service]
            stand_in = running.enter_context(getattr(testing, class_name)(respond, **settings))
            monkeypatch.setenv(f"AIRFLOW_CONN_{(conn_id or usual_conn_id).upper()}", json.dumps(stand_in.connection))
            return stand_in

        yield start
