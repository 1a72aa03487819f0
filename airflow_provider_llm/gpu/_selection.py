"""Picks the shape for a model, and the shapes to try after it."""

from __future__ import annotations

import logging
import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import cache
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import checked
from airflow_provider_llm.gpu import _report
from airflow_provider_llm.gpu._checkpoint import read_model
from airflow_provider_llm.gpu._fit import MEMORY_UTILIZATION, FitVerdict, Workload, judge
from airflow_provider_llm.gpu._memory import estimate_memory, max_context, quantization_of
from airflow_provider_llm.gpu._needs import Needs
from airflow_provider_llm.gpu._shapes import IndexChanges, load_index

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_DEFAULT_CONTEXT_LENGTH = 8192

Model = str | os.PathLike[str] | Mapping[str, Any]
RemainingLimit = Callable[[str], int | None]
Explain = Callable[[dict[str, Any]], None]


@dataclass(frozen=True)
class ShapeSurvey:
    """A verdict on every shape. Those that fit come first, best first."""

    workload: Workload
    verdicts: list[FitVerdict]
    instance_count: int
    as_of: str
    optimize: str

    def heading(self) -> list[str]:
        return _report.heading(self.workload, self.verdicts, self.as_of)

    def explanation(self) -> dict[str, Any]:
        fitting = [verdict for verdict in self.verdicts if verdict.fits]
        best = self._choice(fitting[0]) if fitting else {}
        return {
            "shape": best.get("shape"),
            "hourly_usd": best.get("hourly_usd"),
            "why": _report.why_picked(self.workload, self.verdicts, self.optimize),
            "remarks": self.heading(),
            "table": [_report.cells(verdict) for verdict in self.verdicts],
        }

    def pick(self) -> dict[str, Any]:
        fitting = [verdict for verdict in self.verdicts if verdict.fits]
        if not fitting:
            raise InputError(_report.why_nothing_fits(self.workload, self.verdicts))
        best, *fallbacks = map(self._choice, fitting)
        if note := fitting[0].shape.note:
            log.warning(f"{best['shape']} {note}.")
        return {**best, "fallbacks": fallbacks}

    def _choice(self, verdict: FitVerdict) -> dict[str, Any]:
        shape, layout = verdict.shape, verdict.layout
        assert layout
        flags = {
            "--tensor-parallel-size": layout.tensor_parallel,
            "--max-model-len": self.workload.context_length,
            "--gpu-memory-utilization": MEMORY_UTILIZATION,
        }
        return {
            "format_version": FORMAT_VERSION,
            "shape": shape.name,
            "gpu_count": shape.gpu_count,
            "tensor_parallel": layout.tensor_parallel,
            "max_model_len": self.workload.context_length,
            "vllm_flags": [] if shape.is_cpu else [str(word) for flag in flags.items() for word in flag],
            "hourly_usd": None if shape.hourly_usd is None else round(shape.hourly_usd * self.instance_count, 4),
            "weight_bytes": self.workload.weight_bytes,
            "kv_cache_bytes": layout.kv_cache_bytes,
            **({"ocpus": shape.ocpus, "memory_gb": shape.memory_gb} if shape.is_flexible else {}),
        }


def choose(model: Model, *, explain: Explain | None = None, **arguments: Any) -> dict[str, Any]:
    """The best shape, with flags and fallbacks. Logs why each fits or not.

    `arguments` are the fields of `Needs` and the options of `survey`.
    """
    needs = {name: arguments.pop(name) for name in Needs.model_fields if name in arguments}
    found = survey(model, checked(Needs, needs), **arguments)
    for line in (*found.heading(), *_report.table_lines(found.verdicts)):
        log.info(line)
    if explain:
        explain(found.explanation())
    choice = found.pick()
    for line in _report.conclusion(choice):
        log.info(line)
    return choice


def survey(
    model: Model,
    needs: Needs,
    *,
    revision: str | None = None,
    token: str | None = None,
    shape_index: IndexChanges | None = None,
    offered: list[dict[str, Any]] | None = None,
    remaining_limit: RemainingLimit | None = None,
) -> ShapeSurvey:
    index = load_index(shape_index)
    workload = _workload(model, needs, revision, token)
    verdicts = [judge(workload, shape) for shape in (index.shapes if offered is None else index.join(offered))]
    if remaining_limit:
        ask_once = cache(remaining_limit)
        verdicts = [_within_limit(verdict, ask_once, needs.instance_count) for verdict in verdicts]
    verdicts.sort(key=lambda verdict: _order(verdict, needs.optimize))
    return ShapeSurvey(workload, verdicts, needs.instance_count, index.as_of, needs.optimize)


def _workload(model: Model, needs: Needs, revision: str | None, token: str | None) -> Workload:
    facts = read_model(model, revision=revision, token=token)
    longest = max_context(facts.config)
    context_length = needs.context_length or min(_DEFAULT_CONTEXT_LENGTH, longest or _DEFAULT_CONTEXT_LENGTH)
    if longest and context_length > longest:
        raise InputError(f"context_length is {context_length:,}, but this model takes at most {longest:,} tokens.")
    known_bytes = needs.weight_bytes or facts.weight_bytes
    weight_bytes = estimate_memory(facts.config, context_length=context_length, weight_bytes=known_bytes).weight_bytes
    quantization = "gguf" if facts.is_gguf else quantization_of(facts.config)
    return Workload(facts.name, facts.config, weight_bytes, quantization, context_length, needs.concurrency)


def _within_limit(verdict: FitVerdict, remaining_limit: RemainingLimit, instance_count: int) -> FitVerdict:
    shape = verdict.shape
    if not verdict.fits:
        return verdict
    remaining = remaining_limit(shape.limit_name) if shape.limit_name else None
    if remaining is None:
        return replace(verdict, reason=f"{verdict.reason}; limit unknown")
    # Limits count all of a shape's GPUs, used or not; for CPU shapes they count cores.
    needed = (shape.gpu_count or shape.ocpus or 1) * instance_count
    if needed <= remaining:
        return verdict
    return replace(
        verdict, fits=False, over_limit=True, reason=f"needs {needed} of {shape.limit_name}, {remaining} left"
    )


def _order(verdict: FitVerdict, optimize: str) -> tuple[object, ...]:
    """What is unknown sorts after everything that is known."""
    shape = verdict.shape
    price = math.inf if shape.hourly_usd is None else shape.hourly_usd
    cost_rank = math.inf if shape.cost_rank is None else shape.cost_rank
    slowness = math.inf if shape.performance_rank is None else -shape.performance_rank
    merits = (slowness, price, cost_rank) if optimize == "performance" else (price, cost_rank, slowness)
    # A note says that the usual image will not start there, which shows only after the shape is provisioned.
    return (not verdict.fits, bool(shape.note), *merits, shape.memory_gb or math.inf, len(shape.name), shape.name)
