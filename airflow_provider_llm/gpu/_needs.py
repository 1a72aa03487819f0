"""What a shape is chosen for. Cheap to import, since operators check it when a DAG is parsed."""

from __future__ import annotations

from typing import Annotated, Literal

from pydantic import BeforeValidator

from airflow_provider_llm._core.contract.declarations import OR_DEFAULT
from airflow_provider_llm._core.contract.settings import Count, Strict


def _not_a_flag(value: object) -> object:
    if isinstance(value, bool):
        raise ValueError("must be a number")
    return value


_NUMBER = BeforeValidator(_not_a_flag)


class InstanceNeeds(Strict):
    context_length: Annotated[Count | None, _NUMBER, OR_DEFAULT] = None
    concurrency: Annotated[Count, _NUMBER, OR_DEFAULT] = 1
    optimize: Annotated[Literal["cost", "performance"], OR_DEFAULT] = "cost"
    weight_bytes: Annotated[Count | None, _NUMBER, OR_DEFAULT] = None


class Needs(InstanceNeeds):
    instance_count: Annotated[Count, _NUMBER, OR_DEFAULT] = 1


DEFAULT_NEEDS = Needs()
