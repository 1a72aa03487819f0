"""The selection in words: the table of shapes, the pick, and what to do when nothing fits."""

from __future__ import annotations

from bisect import bisect_left
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

from airflow_provider_llm.gpu._fit import GIB, FitVerdict, Workload, judge
from airflow_provider_llm.gpu._shapes import Shape

COLUMNS = ("Shape", "Hardware", "$/hour", "Needs", "Has", "Verdict")
NUMBER_COLUMNS = ("$/hour", "Needs", "Has")

_SHORTEST_USEFUL_CONTEXT = 256
_FALLBACKS_SHOWN = 3


def heading(workload: Workload, verdicts: Sequence[FitVerdict], as_of: str) -> list[str]:
    split_problems = sorted({verdict.split_problem for verdict in verdicts if verdict.split_problem})
    weights = f"{_gib(workload.weight_bytes)} of {workload.quantization or '16-bit'} weights"
    return [
        f"{workload.name}: {weights}, {_cache(workload)}.",
        *(f"Some GPUs would be idle: {problem}." for problem in split_problems),
        f"Memory in GiB, over the GPUs in use. Prices per instance, as of {as_of}.",
    ]


def cells(verdict: FitVerdict) -> tuple[str, ...]:
    shape, layout = verdict.shape, verdict.layout
    price = "?" if shape.hourly_usd is None else f"{shape.hourly_usd:,.2f}"
    memory = (f"{layout.needed_bytes / GIB:,.1f}", f"{layout.usable_bytes / GIB:,.1f}") if layout else ("-", "-")
    note = f"; {shape.note}" if shape.note and verdict.fits else ""
    return (shape.name, _hardware(shape), price, *memory, verdict.reason + note)


def table_lines(verdicts: Sequence[FitVerdict]) -> list[str]:
    rows = [COLUMNS, *map(cells, verdicts)]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    aligners = [str.rjust if column in NUMBER_COLUMNS else str.ljust for column in COLUMNS]
    return [
        "  ".join(align(cell, width) for cell, align, width in zip(row, aligners, widths, strict=True)).rstrip()
        for row in rows
    ]


def conclusion(choice: Mapping[str, Any]) -> list[str]:
    price = "an unknown price" if choice["hourly_usd"] is None else f"${choice['hourly_usd']:,.2f} an hour"
    size = f" with {choice['ocpus']} OCPUs and {choice['memory_gb']:g} GB" if "ocpus" in choice else ""
    lines = [f"Pick: {choice['shape']}{size}, at {price}"]
    if choice["vllm_flags"]:
        lines.append(f"vLLM: {' '.join(choice['vllm_flags'])}")
    if names := [fallback["shape"] for fallback in choice["fallbacks"]]:
        more = f" and {len(names) - _FALLBACKS_SHOWN} more" if len(names) > _FALLBACKS_SHOWN else ""
        lines.append(f"Then: {', '.join(names[:_FALLBACKS_SHOWN])}{more}")
    return lines


def why_picked(workload: Workload, verdicts: Sequence[FitVerdict], optimize: str) -> str:
    """`verdicts` are in order, best first."""
    fitting = [verdict for verdict in verdicts if verdict.fits]
    if not fitting:
        return why_nothing_fits(workload, verdicts)
    if len(fitting) == 1:
        return f"It is the only shape that fits {workload.name}."
    merit = "fastest" if optimize == "performance" else "cheapest"
    is_unpriced = merit == "cheapest" and any(verdict.shape.hourly_usd is None for verdict in fitting)
    if is_unpriced and fitting[0].shape.hourly_usd is None:
        return f"It is one of {len(fitting)} shapes that fit {workload.name}, and its price is not known."
    among = ", among those with a known price" if is_unpriced else ""
    if not fitting[0].shape.note and fitting[-1].shape.note:
        return f"It is the {merit} shape that fits {workload.name} and needs no special image{among}."
    return f"It is the {merit} of the {len(fitting)} shapes that fit {workload.name}{among}."


def why_nothing_fits(workload: Workload, verdicts: Sequence[FitVerdict]) -> str:
    sentences = [
        f"No shape fits {workload.name}. It needs {_gib(workload.memory().total_bytes)} and working memory: "
        f"{_gib(workload.weight_bytes)} of weights and {_cache(workload)}.",
        _about_the_largest(verdicts),
        f"What would help: {'; '.join(_remedies(workload, verdicts))}.",
    ]
    return " ".join(sentences)


def _about_the_largest(verdicts: Sequence[FitVerdict]) -> str:
    if not verdicts:
        return "No shapes are on offer."
    counted = [verdict for verdict in verdicts if verdict.layout]
    largest = max(counted or verdicts, key=lambda verdict: (not verdict.shape.is_cpu, verdict.shape.memory_gb or 0))
    shape, layout = largest.shape, largest.layout
    memory = f"{shape.memory_gb:,g} GB" if shape.memory_gb else "unknown memory"
    if layout is None:
        return f"The largest shape, {shape.name}, has {memory} ({largest.reason})."
    reason = ": ".join(filter(None, (largest.reason, largest.split_problem)))
    return (
        f"The largest shape that could serve it, {shape.name}, has {memory}; there it needs "
        f"{_gib(layout.needed_bytes)} of a usable {_gib(layout.usable_bytes)} ({reason})."
    )


def _remedies(workload: Workload, verdicts: Sequence[FitVerdict]) -> list[str]:
    """Lengths and counts are tried before they are suggested."""
    too_small = [verdict.shape for verdict in verdicts if verdict.layout and not verdict.over_limit]

    def fits(**changes: Any) -> bool:
        return any(judge(replace(workload, **changes), shape).fits for shape in too_small)

    remedies = []
    if blocked := next((verdict for verdict in verdicts if verdict.over_limit), None):
        remedies.append(f"a higher service limit ({blocked.shape.name} {blocked.reason})")
    context = _most(workload.context_length, lambda length: fits(context_length=length))
    if context >= _SHORTEST_USEFUL_CONTEXT:
        remedies.append(f"a shorter context (context_length={context} fits)")
    if concurrency := _most(workload.concurrency, lambda count: fits(concurrency=count)):
        remedies.append(f"less concurrency (concurrency={concurrency} fits)")
    if too_small and not remedies:
        weights_fit = fits(context_length=_SHORTEST_USEFUL_CONTEXT, concurrency=1)
        remedies.append(
            "a shorter context and less concurrency together"
            if weights_fit
            else "smaller weights, since a shorter context is not enough"
        )
    if workload.quantization is None:
        remedies.append("a quantised checkpoint (FP8 halves the weights; AWQ or GPTQ leaves about a third)")
    else:
        remedies.append(f"a checkpoint with another quantisation than {workload.quantization}")
    if not blocked:
        remedies.append("a higher service limit or another region, for a larger shape")
    if verdicts and not any(verdict.layout for verdict in verdicts):
        remedies.append("correcting shape_index, if a shape can do more than it says")
    return remedies


def _most(limit: int, fits: Callable[[int], bool]) -> int:
    """The largest number below `limit` that fits, or 0."""
    return bisect_left(range(1, limit), True, key=lambda number: not fits(number))


def _cache(workload: Workload) -> str:
    memory = workload.memory()
    size = _gib(memory.kv_cache_bytes + memory.state_bytes)
    return f"{size} of cache for {workload.concurrency:,} x {workload.context_length:,} tokens"


def _hardware(shape: Shape) -> str:
    if shape.is_cpu:
        return "CPU"
    return f"{shape.gpu_count or '?'} x {shape.gpu or 'GPU'}"


def _gib(size: int) -> str:
    return f"{size / GIB:,.1f} GiB"
