"""Private: transport, limits and statuses, one module for each service."""

from __future__ import annotations

from functools import partial
from importlib import import_module
from typing import TYPE_CHECKING, NamedTuple

from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.settings import Generation, Target

if TYPE_CHECKING:
    from airflow_provider_llm._core.contract.backend import Access, Backend, Backends


class _Service(NamedTuple):
    module: str
    backend: str
    extra: str | None = None


SERVICES = {
    "bedrock": _Service("bedrock.backend", "Bedrock", "aws"),
    "openai": _Service("openai", "OpenAI", "openai"),
    "azure": _Service("openai", "Azure", "openai"),
    "anthropic": _Service("anthropic", "Anthropic", "anthropic"),
    "gemini": _Service("gemini", "Gemini", "gemini"),
    "vertex": _Service("vertex.backend", "Vertex", "vertex"),
    "openai-compatible": _Service("openai_compatible", "OpenAICompatible"),
    "huggingface": _Service("huggingface", "HuggingFace"),
    "bentoml": _Service("bentoml.backend", "BentoML"),
    "oci": _Service("oci", "OCIDeployment", "oci"),
    "local": _Service("local", "open_local", "local"),
}


def service_named(name: str) -> _Service:
    if name not in SERVICES:
        raise InputError(f"Unknown service {name!r}. The services are: {', '.join(SERVICES)}.")
    return SERVICES[name]


def open_backend(access: Access, target: Target, generation: Generation) -> Backend:
    service = service_named(target.service)
    with needs_extra(service.extra):
        return getattr(import_module(f"{__name__}.{service.module}"), service.backend)(target, generation, access)


def backends(access: Access) -> Backends:
    from airflow_provider_llm._core.contract.backend import (
        Backends,
    )  # an operator's constructor needs only the names above

    return Backends(partial(open_backend, access))
