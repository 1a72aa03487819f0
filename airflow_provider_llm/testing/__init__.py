"""Local stand-ins for model services, for testing DAGs without an account or a bill."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from airflow_provider_llm.testing._anthropic import AnthropicStandIn
    from airflow_provider_llm.testing._bedrock.service import BedrockStandIn
    from airflow_provider_llm.testing._calls import Call, Reply
    from airflow_provider_llm.testing._google.gemini import GeminiStandIn
    from airflow_provider_llm.testing._google.vertex import VertexStandIn
    from airflow_provider_llm.testing._oci.service import OCIStandIn
    from airflow_provider_llm.testing._openai.azure import AzureStandIn
    from airflow_provider_llm.testing._openai.service import OpenAIStandIn

__all__ = [
    "AnthropicStandIn",
    "AzureStandIn",
    "BedrockStandIn",
    "Call",
    "GeminiStandIn",
    "OCIStandIn",
    "OpenAIStandIn",
    "Reply",
    "VertexStandIn",
]

_MODULES = {
    "AnthropicStandIn": "._anthropic",
    "AzureStandIn": "._openai.azure",
    "BedrockStandIn": "._bedrock.service",
    "Call": "._calls",
    "GeminiStandIn": "._google.gemini",
    "OCIStandIn": "._oci.service",
    "OpenAIStandIn": "._openai.service",
    "Reply": "._calls",
    "VertexStandIn": "._google.vertex",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    try:
        return getattr(import_module(_MODULES[name], __name__), name)
    except ModuleNotFoundError as error:
        extras = "oci,testing" if name == "OCIStandIn" else "testing"
        raise ImportError(f"{name} needs {error.name}. Run: pip install 'airflow-provider-llm[{extras}]'") from error
