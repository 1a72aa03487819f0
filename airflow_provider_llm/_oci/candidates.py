"""The shapes that a deployment may use, best first."""

from __future__ import annotations

from functools import partial
from typing import TYPE_CHECKING, Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._oci.client import DataScience
from airflow_provider_llm._oci.settings import Candidate, ComputeTarget, Spec
from airflow_provider_llm.gpu._shapes import load_index

if TYPE_CHECKING:
    from airflow_provider_llm.gpu._selection import Explain

_COMPUTE_TARGET = "compute-target"  # in place of a shape's name, which is the target's own business


def named_candidates(spec: Spec) -> list[Candidate]:
    """Those known without a call. None for shape="auto"."""
    candidates = [_with_index_facts(candidate, spec.instance_count) for candidate in spec.shape]
    if spec.compute_target and not spec.sizing:
        return [_on_target(spec.compute_target, candidates[0] if candidates else None)]
    return candidates


def selected_candidates(spec: Spec, api: DataScience, compartment_id: str, explain: Explain | None) -> list[Candidate]:
    from airflow_provider_llm.gpu._selection import choose

    assert spec.sizing
    sizing: dict[str, Any] = spec.sizing.model_dump() | {"explain": explain}
    model, target = sizing.pop("model"), spec.compute_target
    if target:
        # The target's machines exist already, so only its own shape counts and no limit does.
        shape = _shape_of(api, target)
        listed = api.list_shapes(compartment_id, compute_target=True)
        offered = [entry for entry in listed if entry["name"].lower() == shape.lower()] or [{"name": shape}]
        return [_on_target(target, Candidate.model_validate(choose(model, **sizing, offered=offered)))]
    choice = choose(
        model,
        **sizing,
        offered=api.list_shapes(compartment_id),
        remaining_limit=partial(api.remaining_limit, compartment_id=compartment_id),
        instance_count=spec.instance_count,
    )
    candidates = [Candidate.model_validate(entry) for entry in (choice, *choice["fallbacks"])]
    needed = spec.model[0].gpu_count or 0
    return [each for each in candidates if (each.gpu_count or 0) >= needed] or candidates[:1]


def how_chosen(spec: Spec) -> str:
    if spec.compute_target:
        return "The compute target sets the shape, and bills for its machines whatever runs on them."
    if spec.sizing:
        merit = "fastest" if spec.sizing.optimize == "performance" else "cheapest"
        return f'With shape="auto", the task takes the {merit} shape that fits the model and has room.'
    if len(spec.shape) == 1:
        return "The task was given this shape."
    return f"The task was given {len(spec.shape)} shapes, and takes the first that has room."


def _with_index_facts(candidate: Candidate, instance_count: int) -> Candidate:
    if candidate.max_model_len:  # the selector's own, perhaps from a changed index
        return candidate
    [shape] = load_index().join([{"name": candidate.shape}])
    price = None if shape.hourly_usd is None or shape.is_flexible else round(shape.hourly_usd * instance_count, 4)
    known = {"gpu_count": shape.gpu_count, "hourly_usd": price}
    return candidate.model_copy(update={name: known[name] for name in known if getattr(candidate, name) is None})


def _on_target(target: ComputeTarget, candidate: Candidate | None) -> Candidate:
    """A target bills for its machines whatever runs on them, so the deployment has no price of its own."""
    candidate = candidate or Candidate(shape=_COMPUTE_TARGET)
    if target.gpus is not None and (needed := candidate.tensor_parallel or 0) > max(target.gpus, 1):
        raise InputError(f"The model needs {counted(needed, 'GPU')}, and compute_target asks for {target.gpus}.")
    used = candidate.gpu_count and (candidate.tensor_parallel or candidate.gpu_count)
    gpus = used if target.gpus is None else target.gpus
    return candidate.model_copy(update={"gpu_count": gpus, "hourly_usd": None})


def _shape_of(api: DataScience, target: ComputeTarget) -> str:
    details = api.call("get_compute_target", target.id).data.get("computeConfigurationDetails") or {}
    shape = (details.get("instanceConfiguration") or {}).get("instanceShape")
    if not shape:
        raise InputError("OCI does not name the compute target's shape. Leave out sizing and set its gpus.")
    return shape
