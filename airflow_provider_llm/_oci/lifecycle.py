"""What a deployment's state means, and what is told about one."""

from __future__ import annotations

from contextlib import suppress
from enum import Enum, auto
from typing import Any

from airflow_provider_llm._backends.http import Rejected
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._oci.client import DataScience, Json
from airflow_provider_llm._oci.tags import SERVING, SHAPE, tag

FORMAT_VERSION = 1

_TARGETS = ("ACTIVE", "INACTIVE", "DELETED")


class Phase(Enum):
    CHANGING = auto()
    READY = auto()
    STOPPED = auto()
    BROKEN = auto()
    LEAVING = auto()
    GONE = auto()
    UNKNOWN = auto()


_PHASES = {
    "CREATING": Phase.CHANGING,
    "UPDATING": Phase.CHANGING,
    "ACTIVE": Phase.READY,
    "INACTIVE": Phase.STOPPED,
    "FAILED": Phase.BROKEN,
    "NEEDS_ATTENTION": Phase.BROKEN,
    "DELETING": Phase.LEAVING,
    "DELETED": Phase.GONE,
}


def state_of(resource: Json) -> str:
    """A work request has a status, and everything else a lifecycle state."""
    return resource.get("lifecycleState") or resource.get("status") or "UNKNOWN"


def phase_of(resource: Json) -> Phase:
    return _PHASES.get(state_of(resource), Phase.UNKNOWN)


def work_requests(api: DataScience, resource: Json) -> list[Json]:
    """Those about this resource, newest first."""
    listed = api.pages("list_work_requests", resource["compartmentId"], resource_id=resource["id"])
    return sorted(listed, key=lambda request: request.get("timeAccepted") or "", reverse=True)


def failure_reasons(api: DataScience, resource: Json) -> str:
    """The errors of the newest work request that failed, and the resource's own explanation."""
    reasons = [resource.get("lifecycleDetails")]
    with suppress(Rejected):  # with no policy to read work requests, the failure must still be told
        failed = [each for each in work_requests(api, resource) if state_of(each) in ("FAILED", "PARTIALLY_SUCCEEDED")]
        reasons += api.work_request_errors(failed[0]["id"]) if failed else []
    return "; ".join(dict.fromkeys(reason.rstrip(".") for reason in reasons if reason)) or "OCI gives no reason"


def shape_and_price(deployment: Json) -> tuple[str | None, float | None]:
    shape, _, price = tag(deployment, SHAPE).partition(" ")
    actual = (_pool(deployment).get("instanceConfiguration") or {}).get("instanceShapeName")
    return actual or shape or None, float(price) if price.replace(".", "", 1).isdigit() else None


def instance_count(deployment: Json) -> int | None:
    """None if it scales by itself."""
    return (_pool(deployment).get("scalingPolicy") or {}).get("instanceCount")


def _pool(deployment: Json) -> Json:
    details = deployment.get("modelDeploymentConfigurationDetails") or {}
    return details.get("infrastructureConfigurationDetails") or details.get("modelConfigurationDetails") or {}


def receipt(deployment: Json) -> dict[str, Any]:
    shape, hourly_usd = shape_and_price(deployment)
    return {
        "format_version": FORMAT_VERSION,
        "id": deployment["id"],
        "url": deployment.get("modelDeploymentUrl"),
        "shape": shape,
        "hourly_usd": hourly_usd,
        "serving": (deployment.get("freeformTags") or {}).get(SERVING),
    }


def checked_state(target_state: object) -> str:
    state = str(target_state).upper()
    if state not in _TARGETS:
        raise InputError(f"target_state must be one of: {', '.join(_TARGETS)}.")
    return state
