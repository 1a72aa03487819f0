"""OCI's control plane through its SDK, with the API's own JSON in and out."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Any

from airflow_provider_llm._backends.http import Rejected, seconds_in
from airflow_provider_llm._core.contract.backend import Connection
from airflow_provider_llm._core.contract.errors import Busy, InputError, LLMError, ServerError, TransientError
from airflow_provider_llm._core.run.clock import patiently
from airflow_provider_llm._oci.auth import signer_for
from airflow_provider_llm._oci.ids import compartment_ocid, deployment_id, project_ocid

Json = dict[str, Any]

# No code for it is documented, and it arrives under several statuses.
_NO_CAPACITY = re.compile(r"no capacity|out of (host )?capacity|insufficient capacity", re.IGNORECASE)


class DataScience:
    """Credentials are read at the first call. Every call is safe to repeat, and is repeated after a passing fault."""

    def __init__(self, connection: Connection) -> None:
        self.connection = connection

    def compartment(self, given: str | None = None) -> str:
        value = given or self.connection.extra.get("compartment_id")
        if not value:
            raise InputError("Set compartment_id, as an argument or in the OCI connection.")
        return compartment_ocid(value)

    def project(self, given: str | None = None) -> str:
        value = given or self.connection.extra.get("project_id")
        if not value:
            raise InputError("Set project_id, as an argument or in the OCI connection.")
        return project_ocid(value)

    def list_shapes(self, compartment_id: str | None = None, *, compute_target: bool = False) -> list[Json]:
        operation = "list_compute_target_shapes" if compute_target else "list_model_deployment_shapes"
        return [
            {
                "name": shape["name"],
                "core_count": shape.get("coreCount"),
                "memory_gb": shape.get("memoryInGBs"),
                "series": shape.get("shapeSeries"),
            }
            for shape in self.pages(operation, self.compartment(compartment_id))
        ]

    @patiently
    def remaining_limit(self, name: str, compartment_id: str | None = None) -> int | None:
        compartment = self.compartment(compartment_id)
        try:
            with _oci_errors(f"read the limit {name}"):
                available = self._limits.get_resource_availability("data-science", name, compartment).data
        except Rejected as error:
            if error.status == 401:
                raise
            return None  # no such limit, one that is kept for each domain, or no policy to read it
        return None if available.get("available") is None else int(available["available"])

    def get_deployment(self, id_: str) -> Json:
        return self.call("get_model_deployment", deployment_id(id_)).data

    def list_deployments(self, compartment_id: str | None = None, **filters: str) -> list[Json]:
        return self.pages("list_model_deployments", self.compartment(compartment_id), **filters)

    def work_request_errors(self, work_request_id: str) -> list[str]:
        try:
            errors = self.pages("list_work_request_errors", work_request_id)
        except NotFound:
            return []
        return [f"{error.get('code')}: {error.get('message')}" for error in errors]

    @patiently
    def call(self, operation: str, *arguments: Any, **options: Any) -> Any:
        """One of the SDK's operations. A create must bring its `opc_retry_token`."""
        method = getattr(self._data_science, operation)
        with _oci_errors(operation.replace("_", " ")):
            return method(*arguments, **options)

    def pages(self, operation: str, *arguments: Any, **options: Any) -> list[Json]:
        items: list[Json] = []
        while True:
            response = self.call(operation, *arguments, **options)
            items += response.data["items"] if isinstance(response.data, dict) else response.data
            if not response.next_page:
                return items
            options["page"] = response.next_page

    @cached_property
    def _data_science(self) -> Any:
        settings = self._client_settings
        from oci.data_science import DataScienceClient

        return DataScienceClient(**settings)

    @cached_property
    def _limits(self) -> Any:
        settings = self._client_settings
        from oci.limits import LimitsClient

        return LimitsClient(**settings)

    @cached_property
    def _client_settings(self) -> Json:
        config, signer = signer_for(self.connection)
        import oci

        return {
            "config": config,
            "signer": signer,
            "service_endpoint": str(self.connection.extra.get("service_endpoint") or "").rstrip("/") or None,
            "skip_deserialization": True,
            # The SDK would spend ten minutes repeating "out of capacity", which is a 500.
            "retry_strategy": oci.retry.NoneRetryStrategy(),
            "circuit_breaker_strategy": oci.circuit_breaker.NoCircuitBreakerStrategy(),
        }


class NoRoom(LLMError):
    """OCI has no machine of this shape free, or the tenancy's limit for it is used up. Another shape may do."""


class NotFound(Rejected):
    """OCI answers alike for what is absent and for what the caller may not see."""


class Conflict(LLMError):
    """The resource is busy with another change. The call had no effect."""


class TokenSpent(LLMError):
    """The retry token belongs to an earlier call, whose resource has since changed or gone."""


def is_out_of_capacity(message: str) -> bool:
    return bool(_NO_CAPACITY.search(message))


@contextmanager
def _oci_errors(doing: str) -> Iterator[None]:
    import oci

    try:
        yield
    except oci.exceptions.ServiceError as error:
        raise _refusal(doing, error.status, error.code or "", error.message or "", error.headers) from None
    except (OSError, oci.exceptions.RequestException, oci.exceptions.ConnectTimeout) as error:
        raise TransientError(f"No reply from OCI when asked to {doing} ({type(error).__name__}).") from None


def _refusal(doing: str, status: int, code: str, reason: str, headers: dict[str, str] | None) -> LLMError:
    message = f"OCI did not {doing}: {status} {code}: {reason.rstrip('.')}."
    if is_out_of_capacity(reason) or code in ("LimitExceeded", "QuotaExceeded"):
        return NoRoom(message)
    if status == 429:
        return Busy(message, retry_after=seconds_in((headers or {}).get("retry-after")))
    if status >= 500:
        return ServerError(message)
    if status == 409:
        return TokenSpent(message) if re.search(r"retry.?token", code + reason, re.IGNORECASE) else Conflict(message)
    if status == 404:
        return NotFound(f"{message} Check the id, the region and the policies.", code, status)
    return Rejected(message, code, status)
