"""Whether one model fits one shape, by vLLM's rules."""

from __future__ import annotations

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_llm.gpu._memory import MemoryEstimate, estimate_memory, tensor_parallel_problem
from airflow_provider_llm.gpu._shapes import Shape

GIB = 2**30
MEMORY_UTILIZATION = 0.9  # passed as a flag, because vLLM's default has changed between releases
_MIN_COMPUTE_CAPABILITY = 7.5

# A "24 GB" A10 exposes 22.07 GiB. Other GPUs are taken to lose the same share.
_EXPOSED_BYTES_PER_GB = 22.07 * GIB / 24
# Allowances on each GPU for what is neither weights nor cache.
_MIN_WORKING_BYTES = 0.7 * GIB
_WORKING_SHARE_OF_WEIGHTS = 0.04
_COMMUNICATION_BYTES = 1 * GIB
_IMAGE_ENCODER_BYTES = 2 * GIB

_HOST_BYTES = 2 * GIB  # the system and llama.cpp's buffers
_FLEXIBLE_OCPUS = 8
_MAX_GB_PER_OCPU = 16


@dataclass(frozen=True)
class Workload:
    name: str
    config: Mapping[str, Any]
    weight_bytes: int
    quantization: str | None
    context_length: int
    concurrency: int

    def memory(self, tensor_parallel: int = 1) -> MemoryEstimate:
        return estimate_memory(
            self.config,
            context_length=self.context_length,
            concurrency=self.concurrency,
            tensor_parallel=tensor_parallel,
            weight_bytes=self.weight_bytes,
        )


@dataclass(frozen=True)
class Parallelism:
    """One way to put the model on a shape. Bytes are totals over the GPUs in use."""

    tensor_parallel: int
    kv_cache_bytes: int
    needed_bytes: int
    usable_bytes: int

    @property
    def spare_bytes(self) -> int:
        return self.usable_bytes - self.needed_bytes


@dataclass(frozen=True)
class FitVerdict:
    shape: Shape
    fits: bool
    reason: str
    layout: Parallelism | None = None  # None where the shape is ruled out before memory is counted
    over_limit: bool = False
    split_problem: str | None = None  # why the model is not spread over more of the GPUs


def judge(workload: Workload, shape: Shape) -> FitVerdict:
    if obstacle := _obstacle(workload, shape):
        return FitVerdict(shape, False, obstacle)
    return _on_cpu(workload, shape) if shape.is_cpu else _on_gpus(workload, shape)


def _obstacle(workload: Workload, shape: Shape) -> str | None:
    if shape.is_cpu and workload.quantization != "gguf":
        return "serves only GGUF"
    if shape.memory_gb is None or shape.gpu_count is None:
        return f"{'memory' if shape.memory_gb is None else 'GPU count'} unknown: add it to shape_index"
    if shape.is_cpu:
        return None
    if shape.compute_capability is not None and shape.compute_capability < _MIN_COMPUTE_CAPABILITY:
        return "too old for vLLM"
    if workload.quantization and workload.quantization not in shape.quantizations:
        return f"not listed for {workload.quantization}"
    return None


def _on_gpus(workload: Workload, shape: Shape) -> FitVerdict:
    assert shape.gpu_count
    assert shape.memory_gb
    sizes = [2**power for power in reversed(range(shape.gpu_count.bit_length()))]
    problems = {size: _split_problem(workload, size) for size in sizes}
    layouts = [_gpu_layout(workload, shape.memory_gb / shape.gpu_count, size) for size in sizes if not problems[size]]
    # The widest split that fits: the GPUs are paid for either way.
    layout = next((each for each in layouts if each.spare_bytes >= 0), layouts[0])
    fits = layout.spare_bytes >= 0
    reason = "fits" if fits else "too small"
    if layout.tensor_parallel < shape.gpu_count:
        reason += f" on {layout.tensor_parallel} of {shape.gpu_count} GPUs"
    return FitVerdict(shape, fits, reason, layout, split_problem=problems.get(2 * layout.tensor_parallel))


def _split_problem(workload: Workload, size: int) -> str | None:
    if size == 1:
        return None
    return tensor_parallel_problem(workload.config, size) or _group_split_problem(workload, size)


def _group_split_problem(workload: Workload, size: int) -> str | None:
    """Weights that share one scale must stay on one GPU."""
    if workload.quantization not in ("awq", "gptq"):
        return None
    text = workload.config.get("text_config") or workload.config
    settings = workload.config.get("quantization_config") or text.get("quantization_config") or {}
    group, width = settings.get("group_size"), text.get("moe_intermediate_size") or text.get("intermediate_size")
    if isinstance(group, int) and isinstance(width, int) and group > 0 and width % (group * size):
        return f"{workload.quantization} needs the MLP width {width} / {size} to be a multiple of {group}"
    return None


def _gpu_layout(workload: Workload, gb_per_gpu: float, size: int) -> Parallelism:
    working = max(_MIN_WORKING_BYTES, _WORKING_SHARE_OF_WEIGHTS * workload.weight_bytes / size)
    if size > 1:
        working += _COMMUNICATION_BYTES
    if workload.config.get("vision_config"):
        working += _IMAGE_ENCODER_BYTES
    memory = workload.memory(size)
    usable = int(gb_per_gpu * _EXPOSED_BYTES_PER_GB * MEMORY_UTILIZATION * size)
    return Parallelism(size, memory.kv_cache_bytes, memory.total_bytes + math.ceil(working * size), usable)


def _on_cpu(workload: Workload, shape: Shape) -> FitVerdict:
    memory = workload.memory()
    needed = memory.total_bytes + _HOST_BYTES
    if shape.is_flexible:
        shape = _sized_for(shape, needed)
    assert shape.memory_gb
    layout = Parallelism(1, memory.kv_cache_bytes, needed, int(shape.memory_gb * 1e9 * MEMORY_UTILIZATION))
    fits = layout.spare_bytes >= 0
    return FitVerdict(shape, fits, "fits, with llama.cpp" if fits else "too small", layout)


def _sized_for(shape: Shape, needed_bytes: int) -> Shape:
    """A flexible shape with just enough memory, if it can have that much, and the price of that size."""
    wanted_gb = math.ceil(needed_bytes / MEMORY_UTILIZATION / 1e9)
    ocpus = max(_FLEXIBLE_OCPUS, math.ceil(wanted_gb / _MAX_GB_PER_OCPU))
    ocpus = min(ocpus, shape.ocpus or ocpus)
    memory_gb = min(max(wanted_gb, ocpus), shape.memory_gb or wanted_gb)  # OCI wants at least 1 GB for each OCPU
    price = shape.hourly_usd
    if price is None and shape.ocpu_hourly_usd is not None and shape.gb_hourly_usd is not None:
        price = ocpus * shape.ocpu_hourly_usd + memory_gb * shape.gb_hourly_usd
    return shape.model_copy(update={"ocpus": ocpus, "memory_gb": memory_gb, "hourly_usd": price})
