"""Tests a service's settings with calls that are free. No model is ever asked anything."""

from __future__ import annotations

from collections.abc import Iterator
from functools import partial
from typing import Any

import msgspec

from airflow_provider_llm._backends.findings import PROBE, CannotTell, Finding, finding
from airflow_provider_llm._backends.http import Rejected
from airflow_provider_llm._core.contract.backend import Backend, BatchBackend
from airflow_provider_llm._core.contract.errors import AccessError, LLMError
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._formats.replies import MALFORMED

_NO_FREE_CALL = {
    "huggingface": "No call was made: any call may wake an endpoint, which is billed.",
    "local": "The model runs on this machine. It was not downloaded or loaded.",
}


def check_service(backend: Backend) -> Iterator[Finding]:
    connection = finding("connection", partial(_connect, backend))
    yield connection
    if connection.outcome == "failed":
        yield Finding("model", "unchecked", "It needs a connection that works.")
    else:
        yield finding("model", partial(_look_up_model, backend))
    if backend.target.service == "bedrock":
        from airflow_provider_llm._backends.bedrock.checks import check_batch_settings

        yield from check_batch_settings(backend)


def check_folder(name: str, folder: Location) -> Finding:
    def write_read_delete() -> str:
        probe = folder / f"_probe-{new_id()}"
        try:
            probe.write(PROBE)
            try:
                content = probe.read()
            finally:
                probe.delete()
        except Exception as error:  # each file system has errors of its own
            raise LLMError(f"{probe} could not be written, read and deleted: {error}") from None
        if content != PROBE:
            raise LLMError(f"{probe} did not read back as it was written.")
        return f"Wrote, read and deleted a probe in {folder}"

    return finding(name, write_read_delete)


def _connect(backend: Backend) -> str:
    service = backend.target.service
    if isinstance(backend, BatchBackend):
        next(backend.list_jobs(), None)
        return f"{service} accepts the credentials and lists batch jobs."
    backend.identity()
    if service in _NO_FREE_CALL:
        raise CannotTell(_NO_FREE_CALL[service])
    if service == "openai-compatible":
        _served_models(backend)
        return "The server lists its models. Some servers do that without checking the key."
    return "The deployment is ACTIVE." if service == "oci" else "The service is ready."


def _look_up_model(backend: Any) -> str:
    service, model = backend.target.service, backend.identity()["model"]
    if service == "openai-compatible":
        served = _served_models(backend)
        if model not in served:
            raise CannotTell(f"The server lists {', '.join(served[:10])}, not {model!r}. Some servers take any name.")
    elif service in ("openai", "anthropic", "gemini"):
        with backend.translated():
            if service == "anthropic":
                backend.client.models.retrieve(model)
            elif service == "gemini":
                backend.client.models.get(model=model)
            elif model not in [each.id for each in backend.client.models.list()]:
                raise AccessError(f"{model} is not among the models that this key can see.")
    elif service != "bentoml":  # whose `identity` has just found the method
        raise CannotTell("Only a request to the model would show that it answers you.")
    return f"The service has {model}. It was not asked anything, so quota and credit are untested."


def _served_models(server: Any) -> list[str]:
    try:
        reply = server.request("GET", server.url_for("/models"), timeout=20)
        return [str(model["id"]) for model in msgspec.json.decode(reply.content)["data"]]
    except Rejected as error:
        raise CannotTell(f"The server answers, but lists no models. Is the URL right? {error}") from None
    except LLMError:
        raise
    except MALFORMED:
        raise CannotTell("The server answers, but not with a list of models. Is the URL right?") from None
