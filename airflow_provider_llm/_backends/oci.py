"""An OpenAI-compatible server in an OCI Data Science model deployment."""

from __future__ import annotations

import hashlib
import re
import threading
from collections.abc import Generator
from functools import cached_property
from types import SimpleNamespace
from typing import Any

import httpx
import msgspec
from pydantic import Field, JsonValue

from airflow_provider_llm._backends.http import Rejected
from airflow_provider_llm._backends.openai_compatible import CompatibleOptions, OpenAICompatible, ServerFacts
from airflow_provider_llm._core.contract.backend import Access, Connection
from airflow_provider_llm._core.contract.errors import (
    AccessError,
    InputError,
    LLMError,
    RowError,
    TransientError,
    Unreachable,
)
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._oci.auth import signer_for
from airflow_provider_llm._oci.client import DataScience, Json
from airflow_provider_llm._oci.ids import deployment_id

_DEFAULT_CONN_ID = "oci_data_science_default"
_SERVED_NAME = "odsc-llm"
_SERVING_TAG = "airflow-llm-serving"
_SERVING_FIELDS = ("image", "imageDigest", "entrypoint", "cmd", "environmentVariables")
_OPENAI_PATHS = ("/v1/chat/completions", "/v1/completions", "/v1/embeddings")
_CONTEXT_FLAG = re.compile(r"--(?:max-model-len|max-total-tokens|ctx-size)\W+(\d+)\b")
_MAX_BYTES = 10_000_000
_MAX_SECONDS = 60.0


class OCIOptions(CompatibleOptions):
    deployment: JsonValue
    timeout: float = Field(default=_MAX_SECONDS, gt=0, le=_MAX_SECONDS)


class OCIDeployment(OpenAICompatible):
    Options = OCIOptions
    max_requests_per_minute = 140 * 60  # a tenancy may make 150 a second, and calls do not arrive evenly

    def __init__(self, target: Target, generation: Generation, access: Access) -> None:
        super().__init__(target.model_copy(update={"model": target.model or _SERVED_NAME}), generation, access)
        if self.options.base_url:
            raise InputError("options.base_url does not apply to oci, which takes the URL from options.deployment.")
        self._id = deployment_id(self.options.deployment)

    @cached_property
    def connection(self) -> Connection:
        found = self.access.connection(self.target.conn_id or _DEFAULT_CONN_ID)
        # The command line has no connections, so there the SDK's own configuration file applies.
        return Connection(extra={"auth_type": "config_file"}) if found == Connection() else found

    @cached_property
    def url(self) -> str:
        """The deployment's address for this task."""
        predict = self._deployment["modelDeploymentUrl"].rstrip("/").removesuffix("/predict") + "/predict"
        return predict + _path_below_predict(self._deployment, f"/v1{self._bodies.path}")

    @cached_property
    def api_root(self) -> str:
        return self.url

    def facts(self) -> ServerFacts:
        """A deployment passes on only the task's route, but its settings show the context."""
        stated = _CONTEXT_FLAG.findall(msgspec.json.encode(_container(self._deployment)).decode())
        return ServerFacts(max(map(int, stated), default=None))

    def get(self, path: str) -> None:
        """No other route is reachable."""

    def url_for(self, path: str) -> str:
        return self.url

    def auth(self) -> httpx.Auth:
        return _Signed(signer_for(self.connection)[1])

    def identity(self) -> dict[str, Any]:
        return super().identity() | {"endpoint": self.options.endpoint_name or _serving_name(self._deployment)}

    def encode(self, request: Request) -> bytes:
        return _within_limit(super().encode(request))

    def request(self, method: str, url: str, **arguments: Any) -> httpx.Response:
        _within_limit(arguments["content"])  # rows that are too large together are then sent apart
        try:
            return super().request(method, url, **arguments)
        except Rejected as error:
            if error.status != 404:
                raise
            raise AccessError(
                f"The deployment {self._id} answered {str(error).rstrip('.')}. Check that it is still ACTIVE, that it "
                f"serves the model {self.target.model!r}, and that a policy lets you invoke it."
            ) from None

    def timed_out(self) -> TransientError:
        return TransientError(
            f"No answer in {self.call_seconds:g} s, and OCI allows {_MAX_SECONDS:g}. Lower max_tokens or concurrency."
        )

    @cached_property
    def _deployment(self) -> Json:
        deployment = DataScience(self.connection).get_deployment(self._id)
        state, details = deployment["lifecycleState"], deployment.get("lifecycleDetails")
        if state == "ACTIVE":
            return deployment
        problem = f"The deployment {self._id} is {state}{f' ({details})' if details else ''}, not ACTIVE."
        if state in ("CREATING", "UPDATING"):
            raise LLMError(f"{problem} Wait for it with OCIDeploymentSensor, or retry.")
        raise AccessError(
            f"{problem} {'Activate it' if state == 'INACTIVE' else 'Deploy again'}, then clear this task."
        )


class _Signed(httpx.Auth):
    """Lends an SDK signer, which is made for the `requests` library, to httpx."""

    def __init__(self, signer: Any) -> None:
        self._signer = signer
        self._lock = threading.Lock()  # a principal's signer changes its token and its key in separate steps

    def auth_flow(self, request: httpx.Request) -> Generator[httpx.Request, httpx.Response, None]:
        response = yield self._sign(request)
        if response.status_code == 401 and hasattr(self._signer, "refresh_security_token"):
            yield self._sign(request, refresh=True)

    def _sign(self, request: httpx.Request, refresh: bool = False) -> httpx.Request:
        headers = {name: request.headers[name] for name in ("content-type", "content-length")}
        url, path = str(request.url), request.url.raw_path.decode()
        prepared = SimpleNamespace(method=request.method, url=url, path_url=path, headers=headers, body=request.content)
        try:
            with self._lock:
                if refresh:
                    self._signer.refresh_security_token()
                self._signer(prepared)
        except Exception as error:  # a token service's errors are of many types, and may quote a token
            raise Unreachable(f"The OCI credentials could not be renewed ({type(error).__name__}).") from None
        request.headers.update(prepared.headers)
        return request


def _within_limit(body: bytes) -> bytes:
    if len(body) > _MAX_BYTES:
        raise RowError(f"The request is larger than the {_MAX_BYTES:,} bytes that OCI takes.", "too_large")
    return body


def _container(deployment: Json) -> Json:
    return deployment["modelDeploymentConfigurationDetails"].get("environmentConfigurationDetails") or {}


def _path_below_predict(deployment: Json, path: str) -> str:
    """Empty if `/predict` itself leads to the container's `path`."""
    container = _container(deployment)
    behind_predict = (container.get("environmentVariables") or {}).get("MODEL_DEPLOY_PREDICT_ENDPOINT")
    if behind_predict == path:
        return ""
    listed = [endpoint.get("endpointUriSuffix") for endpoint in container.get("customHttpEndpoints") or ()]
    if container.get("predictApiSpecification") == "openai" or path in listed:
        return path
    if behind_predict in _OPENAI_PATHS:
        raise InputError(
            f"The deployment serves only {behind_predict}, and this task needs {path}. "
            "Change the task, or the deployment's MODEL_DEPLOY_PREDICT_ENDPOINT."
        )
    return ""


def _serving_name(deployment: Json) -> str:
    """The same for any two deployments that give the same answers."""
    if tagged := (deployment.get("freeformTags") or {}).get(_SERVING_TAG):
        return tagged
    configuration = deployment["modelDeploymentConfigurationDetails"]
    group = configuration.get("modelGroupConfigurationDetails")
    served = group["modelGroupId"] if group else configuration["modelConfigurationDetails"]["modelId"]
    settings = [_container(deployment).get(name) or None for name in _SERVING_FIELDS]
    return hashlib.sha256(msgspec.json.encode([served, *settings], order="sorted")).hexdigest()
