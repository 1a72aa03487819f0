"""What a task tells the pages of the deployments that it saw."""

from __future__ import annotations

from typing import Literal, Self

from pydantic import BaseModel, NonNegativeFloat

from airflow_provider_llm._oci.client import Json
from airflow_provider_llm._oci.lifecycle import instance_count, shape_and_price, state_of


class Sighting(BaseModel):
    id: str
    state: str
    shape: str | None
    hourly_usd: NonNegativeFloat | None
    instances: int | None = None
    compartment_id: str | None = None
    project_id: str | None = None

    @classmethod
    def of(cls, deployment: Json) -> Self:
        shape, hourly_usd = shape_and_price(deployment)
        return cls(
            id=deployment["id"],
            state=state_of(deployment),
            shape=shape,
            hourly_usd=hourly_usd,
            instances=instance_count(deployment),
            compartment_id=deployment.get("compartmentId"),
            project_id=deployment.get("projectId"),
        )


class DeploymentNote(BaseModel):
    """The deployments that a task has dealt with, as it last saw them."""

    format_version: Literal[1] = 1
    conn_id: str
    seen_at: float
    deployments: list[Sighting]
    why: str | None = None  # only a deploy task knows
    selector: str | None = None  # the id of the task that chose the shapes
    refused: dict[str, str] = {}  # why each shape had no capacity
