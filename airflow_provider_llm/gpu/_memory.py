"""The memory that vLLM needs for a model's weights and for the sequences that it serves."""

from __future__ import annotations

import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm.gpu._architecture import Layer, read_layers
from airflow_provider_llm.gpu._config import (
    CannotKnow,
    Fields,
    check_cache_is_modelled,
    check_is_a_plain_decoder,
    is_count,
    language_model,
    whole_model,
)
from airflow_provider_llm.gpu._quantization import block_size, method_of
from airflow_provider_llm.gpu._weights import feed_forward, weight_bytes_from_config


@dataclass(frozen=True)
class MemoryEstimate:
    """Bytes, summed over all GPUs. Activations and the server's own overhead come on top."""

    weight_bytes: int
    kv_cache_bytes: int
    state_bytes: int = 0
    """What linear-attention and state-space layers keep for the sequences in flight, whatever their length."""

    @property
    def total_bytes(self) -> int:
        return self.weight_bytes + self.kv_cache_bytes + self.state_bytes


def estimate_memory(
    config: Mapping[str, Any],
    *,
    context_length: int,
    concurrency: int = 1,
    tensor_parallel: int = 1,
    weight_bytes: int | None = None,
) -> MemoryEstimate:
    """Estimate the memory for `concurrency` sequences of `context_length` tokens on `tensor_parallel` GPUs.

    Raises `ValueError` where the config does not determine the answer.

    :param config: The model's config.json, as a dict.
    :param context_length: The tokens of prompt and answer together, in one sequence.
    :param concurrency: How many full-length sequences are held at once.
    :param tensor_parallel: How many GPUs the model is split over.
    :param weight_bytes: The checkpoint's size as served. It replaces the size worked out from `config`.
    """
    _check_positive(context_length=context_length, concurrency=concurrency, tensor_parallel=tensor_parallel)
    if weight_bytes is not None:
        _check_positive(weight_bytes=weight_bytes)
    whole = whole_model(config)
    text = language_model(whole)
    layers = _layers(whole, text)
    if problem := _head_split_problem(layers, tensor_parallel):
        raise InputError(f"vLLM cannot use tensor_parallel={tensor_parallel}: {problem}. Pass another number.")
    if weight_bytes is None:
        try:
            weight_bytes = weight_bytes_from_config(whole, text, layers)
        except CannotKnow as error:
            raise InputError(
                f"Cannot size the weights within 5%: {error}. Pass weight_bytes, the checkpoint's size as served."
            ) from None
    return MemoryEstimate(
        weight_bytes=weight_bytes,
        kv_cache_bytes=concurrency * _cache_bytes_per_sequence(layers, context_length, tensor_parallel),
        state_bytes=concurrency * sum(layer.recurrence.state_bytes for layer in layers if layer.recurrence),
    )


def tensor_parallel_problem(config: Mapping[str, Any], tensor_parallel: int) -> str | None:
    """Why vLLM would not start this model on so many GPUs, without expert parallelism."""
    _check_positive(tensor_parallel=tensor_parallel)
    whole = whole_model(config)
    layers = _layers(whole, language_model(whole))
    return _head_split_problem(layers, tensor_parallel) or _block_split_problem(whole, layers, tensor_parallel)


def quantization_of(config: Mapping[str, Any]) -> str | None:
    """Such as "awq", "gptq", "fp8", "mxfp4", "nvfp4", "bitsandbytes", "int8" or "int4"."""
    return method_of(whole_model(config))


def max_context(config: Mapping[str, Any]) -> int | None:
    """The longest sequence that vLLM accepts without an override, if the config says."""
    text = language_model(whole_model(config))
    length = text.count("max_position_embeddings")
    rope = text.section("rope_scaling") or text.section("rope_parameters")
    if length and rope and not text.flag("length_is_scaled"):
        kind, factor = rope.text("rope_type") or rope.text("type"), rope.ratio("factor") or 1
        if kind == "yarn":
            length = int((rope.count("original_max_position_embeddings") or length) * factor)
        elif kind in ("linear", "dynamic"):
            length = int(length * factor)
    declared = text.get("model_max_length")
    return max(length, declared if is_count(declared) else 0) or None


def _check_positive(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, bool) or not isinstance(value, int) or value < 1:
            raise InputError(f"{name} must be a positive whole number, not {reprlib.repr(value)}.")


def _layers(whole: Fields, text: Fields) -> list[Layer]:
    try:
        check_is_a_plain_decoder(whole, text)
        layers = read_layers(text)
        check_cache_is_modelled(whole, text)
    except CannotKnow as error:
        raise InputError(
            f"Cannot size the KV cache: {error}. Pass the complete config.json of a decoder-only model, "
            "or choose the hardware yourself."
        ) from None
    return layers


def _block_split_problem(whole: Fields, layers: list[Layer], tensor_parallel: int) -> str | None:
    block = block_size(whole)
    if block is None or tensor_parallel == 1:
        return None
    for layer in layers:
        try:
            matrices = feed_forward(layer, len(layers))
        except CannotKnow:
            continue  # the rule cannot be checked without the widths
        for matrix in matrices:
            if matrix.name.endswith("down_proj") and matrix.inputs % (block * tensor_parallel):
                part = "expert" if "expert" in matrix.name else "MLP"
                return (
                    f"block FP8 needs the {part} width {matrix.inputs} / {tensor_parallel} to be a multiple of {block}"
                )
    return None


def _cache_bytes_per_sequence(layers: list[Layer], context_length: int, tensor_parallel: int) -> int:
    total = 0
    for layer in layers:
        if attention := layer.attention:
            tokens = min(context_length, attention.window or context_length)
            # A head is never split, so GPUs beyond the number of heads hold copies.
            total += tokens * max(attention.kv_heads, tensor_parallel) * attention.bytes_per_kv_head
    return total


def _head_split_problem(layers: list[Layer], tensor_parallel: int) -> str | None:
    gpus = f"{tensor_parallel} GPUs"
    for layer in layers:
        if attention := layer.attention:
            if attention.heads % tensor_parallel:
                return f"{attention.heads} attention heads do not divide among {gpus}"
            if attention.kv_heads % tensor_parallel and tensor_parallel % attention.kv_heads:
                return f"{attention.kv_heads} KV heads can be neither divided among {gpus} nor copied evenly"
        for size in layer.recurrence.split_sizes if layer.recurrence else ():
            if size % tensor_parallel:
                return f"{size} recurrent heads or channels do not divide among {gpus}"
    return None
