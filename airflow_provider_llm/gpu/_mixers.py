"""The parts of a layer that carry information between tokens: their matrices, and what they keep in memory."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from airflow_provider_llm.gpu._config import CannotKnow, Fields

HALF_BYTES = 2
_FLOAT32_BYTES = 4


@dataclass(frozen=True)
class Matrix:
    """`name` is the usual module path inside a layer, which is how a quantisation config refers to it."""

    name: str
    inputs: int
    outputs: int
    copies: int = 1


@dataclass(frozen=True)
class Attention:
    matrices: tuple[Matrix, ...]
    heads: int
    kv_heads: int
    bytes_per_kv_head: int  # for one token
    window: int | None


@dataclass(frozen=True)
class Recurrence:
    """Linear attention, a state space or a short convolution: its state does not grow with the context."""

    matrices: tuple[Matrix, ...]
    state_bytes: int
    split_sizes: tuple[int, ...]  # each must divide among the GPUs


def attention(fields: Fields, window: int | None) -> Attention:
    if fields.count("kv_lora_rank"):
        return _latent_attention(fields, window)
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    kv_heads = _kv_heads(fields, heads)
    if not fields.count("head_dim") and (hidden < heads or (hidden % heads and not fields.is_known)):
        raise CannotKnow("the config has no head_dim, and its heads do not divide hidden_size")
    key = fields.count("head_dim") or hidden // heads
    value = fields.count("v_head_dim") or key
    matrices = [
        Matrix("self_attn.q_proj", hidden, heads * key * (2 if fields.flag("attn_output_gate") else 1)),
        Matrix("self_attn.k_proj", hidden, kv_heads * key),
        Matrix("self_attn.v_proj", hidden, kv_heads * value, copies=0 if fields.flag("keys_are_values") else 1),
        Matrix("self_attn.o_proj", heads * value, hidden),
    ]
    return Attention(tuple(matrices), heads, kv_heads, (key + value) * HALF_BYTES, window)


def _kv_heads(fields: Fields, heads: int) -> int:
    declared = fields.count("num_key_value_heads")
    # Falcon's newer layout leaves multi_query on and ignores it.
    multi_query, newer_layout = fields.flag("multi_query"), fields.flag("new_decoder_architecture")
    if (multi_query and not newer_layout) or fields.get("attn_type") == "multiquery_attention":
        return 1
    if fields.flag("multi_query_attention") is False:
        return heads
    if declared > heads:
        raise fields.unusable("num_key_value_heads", f"at most the {heads} attention heads")
    return declared or heads


def _latent_attention(fields: Fields, window: int | None) -> Attention:
    hidden, heads = fields.size("hidden_size"), fields.size("num_attention_heads")
    latent, rotary, plain = (
        fields.size("kv_lora_rank"),
        fields.size("qk_rope_head_dim"),
        fields.size("qk_nope_head_dim"),
    )
    value = fields.count("v_head_dim") or hidden // heads
    query_rank = fields.count("q_lora_rank")
    matrices = [
        Matrix("self_attn.q_a_proj", hidden, query_rank),
        Matrix(
            "self_attn.q_b_proj" if query_rank else "self_attn.q_proj", query_rank or hidden, heads * (plain + rotary)
        ),
        Matrix("self_attn.kv_a_proj_with_mqa", hidden, latent + rotary),
        Matrix("self_attn.kv_b_proj", latent, heads * (plain + value)),
        Matrix("self_attn.o_proj", heads * value, hidden),
    ]
    if fields.flag("caches_expanded_heads"):
        return Attention(tuple(matrices), heads, heads, 2 * (plain + rotary) * HALF_BYTES, window)
    token_bytes = (latent + rotary) * HALF_BYTES
    if index_width := fields.count("index_head_dim"):
        # Sparse attention keeps a second key for each token, at 8 bits with a scale for every 128 values.
        token_bytes += index_width + ceil(index_width / 128) * _FLOAT32_BYTES
        matrices += [
            Matrix("self_attn.indexer.wq_b", query_rank or hidden, fields.size("index_n_heads") * index_width),
            Matrix("self_attn.indexer.wk", hidden, index_width),
        ]
    fields.get("num_key_value_heads")  # often declared, and without effect here
    # The latent is a single head, so every GPU holds all of it.
    return Attention(tuple(matrices), heads, 1, token_bytes, window)


def linear_attention(fields: Fields) -> Recurrence:
    hidden = fields.size("hidden_size")
    if nested := fields.section("linear_attn_config"):
        key_heads = value_heads = nested.size("num_heads")
        key = value = nested.size("head_dim")
        kernel, gate_width = nested.size("short_conv_kernel_size"), 0
    elif fields.count("linear_num_heads"):
        key_heads = value_heads = fields.size("linear_num_heads")
        key = value = fields.size("linear_head_dim")
        kernel, gate_width = fields.size("linear_conv_kernel_dim"), 0
    elif fields.count("linear_num_value_heads"):
        key_heads, value_heads = fields.size("linear_num_key_heads"), fields.size("linear_num_value_heads")
        key, value = fields.size("linear_key_head_dim"), fields.size("linear_value_head_dim")
        kernel, gate_width = fields.size("linear_conv_kernel_dim"), value_heads * value
    elif fields.flag("lightning_attention"):
        key_heads = value_heads = fields.size("num_attention_heads")
        key = value = fields.count("head_dim") or hidden // key_heads
        kernel, gate_width = 1, value_heads * value
    else:
        raise CannotKnow("the config does not give the sizes of its linear-attention layers")
    convolved = 2 * key_heads * key + value_heads * value
    matrices = (
        Matrix("linear_attn.in_proj_qkv", hidden, convolved),
        Matrix("linear_attn.in_proj_z", hidden, gate_width),
        Matrix("linear_attn.in_proj_ba", hidden, 2 * value_heads),
        Matrix("linear_attn.out_proj", value_heads * value, hidden),
    )
    return Recurrence(matrices, _state_bytes(convolved, kernel, value_heads * key * value), (key_heads, value_heads))


def state_space(fields: Fields) -> Recurrence:
    hidden, state, kernel = fields.size("hidden_size"), fields.size("mamba_d_state"), fields.size("mamba_d_conv")
    heads, expansion = fields.count("mamba_n_heads"), fields.ratio("mamba_expand")
    inner = fields.count("mamba_d_ssm")
    if fields.flag("heads_are_state_space"):
        heads = fields.size("num_attention_heads")
    if not inner and heads and fields.get("mamba_d_head") != "auto":
        inner = heads * fields.count("mamba_d_head")
    inner = inner or int((expansion or fields.size("mamba_expand")) * hidden)
    if heads:
        convolved = inner + 2 * fields.size("mamba_n_groups") * state
        matrices = [Matrix("mamba.in_proj", hidden, inner + convolved + heads)]
    else:
        convolved = inner
        rank = ceil(hidden / 16) if fields.get("mamba_dt_rank") in (None, "auto") else fields.size("mamba_dt_rank")
        matrices = [
            Matrix("mamba.in_proj", hidden, 2 * inner),
            Matrix("mamba.x_proj", inner, rank + 2 * state),
            Matrix("mamba.dt_proj", rank, inner),
            Matrix("mamba.A_log", inner, state),
        ]
    matrices += [Matrix("mamba.conv1d", kernel, convolved), Matrix("mamba.out_proj", inner, hidden)]
    return Recurrence(tuple(matrices), _state_bytes(convolved, kernel, inner * state), (heads or inner,))


def short_convolution(fields: Fields) -> Recurrence:
    hidden = fields.size("hidden_size")
    matrices = (Matrix("conv.in_proj", hidden, 3 * hidden), Matrix("conv.out_proj", hidden, hidden))
    return Recurrence(matrices, _state_bytes(hidden, fields.size("conv_L_cache"), 0), (hidden,))


def _state_bytes(convolved: int, kernel: int, recurrent: int) -> int:
    # Servers keep the recurrent state at 16 or 32 bits, by model and version. The larger is the safe one.
    return convolved * (kernel - 1) * HALF_BYTES + recurrent * _FLOAT32_BYTES
