"""Works out from a config what each layer of the decoder is: its matrices, and what it keeps in memory."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import ceil

from airflow_provider_llm.gpu._config import MOST_LAYERS, CannotKnow, Fields, is_count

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


def _attention(fields: Fields, window: int | None) -> Attention:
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


def _linear_attention(fields: Fields) -> Recurrence:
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


def _state_space(fields: Fields) -> Recurrence:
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


def _short_convolution(fields: Fields) -> Recurrence:
    hidden = fields.size("hidden_size")
    matrices = (Matrix("conv.in_proj", hidden, 3 * hidden), Matrix("conv.out_proj", hidden, hidden))
    return Recurrence(matrices, _state_bytes(hidden, fields.size("conv_L_cache"), 0), (hidden,))


def _state_bytes(convolved: int, kernel: int, recurrent: int) -> int:
    # Servers keep the recurrent state at 16 or 32 bits, by model and version. The larger is the safe one.
    return convolved * (kernel - 1) * HALF_BYTES + recurrent * _FLOAT32_BYTES


class LayerKind(Enum):
    FULL = auto()
    SLIDING = auto()
    CHUNKED = auto()
    LINEAR = auto()
    STATE_SPACE = auto()
    FULL_AND_STATE_SPACE = auto()
    CONVOLUTION = auto()
    MLP_ONLY = auto()
    EXPERTS_ONLY = auto()


_KINDS = {
    "full_attention": LayerKind.FULL,
    "attention": LayerKind.FULL,
    "deepseek_sparse_attention": LayerKind.FULL,
    "indexed_attention": LayerKind.FULL,
    "sliding_attention": LayerKind.SLIDING,
    "chunked_attention": LayerKind.CHUNKED,
    "linear_attention": LayerKind.LINEAR,
    "mamba": LayerKind.STATE_SPACE,
    "conv": LayerKind.CONVOLUTION,
    "mlp": LayerKind.MLP_ONLY,
    "moe": LayerKind.EXPERTS_ONLY,
}
_BLOCK_LETTERS = {"*": LayerKind.FULL, "M": LayerKind.STATE_SPACE, "-": LayerKind.MLP_ONLY, "E": LayerKind.EXPERTS_ONLY}
_WINDOW_LETTERS = {"G": LayerKind.FULL, "L": LayerKind.SLIDING}
_LAYER_SIZES = ("num_attention_heads", "num_key_value_heads", "head_dim", "intermediate_size", "moe_intermediate_size")
_RECURRENCES = {
    LayerKind.LINEAR: _linear_attention,
    LayerKind.STATE_SPACE: _state_space,
    LayerKind.FULL_AND_STATE_SPACE: _state_space,
    LayerKind.CONVOLUTION: _short_convolution,
}


@dataclass(frozen=True)
class Layer:
    index: int
    kind: LayerKind
    fields: Fields  # with this layer's own sizes, where layers differ
    attention: Attention | None
    recurrence: Recurrence | None


def read_layers(fields: Fields) -> list[Layer]:
    kinds = _kinds(fields, _layer_count(fields))
    first_borrower = len(kinds) - fields.count("num_kv_shared_layers")
    layers = []
    for index, kind in enumerate(kinds):
        own = fields.changed(_own_sizes(fields, index, kind, len(kinds)))
        attention = _attention_of(own, kind)
        if attention and (index >= first_borrower or fields.flag("keeps_no_cache")):
            attention = replace(attention, bytes_per_kv_head=0)
        recurrence = _RECURRENCES[kind](own) if kind in _RECURRENCES else None
        layers.append(Layer(index, kind, own, attention, recurrence))
    if not any(layer.attention or layer.recurrence for layer in layers):
        raise CannotKnow("the config describes no attention or recurrent layer")
    return layers


def _layer_count(fields: Fields) -> int:
    listed = fields.text("hybrid_override_pattern") or fields.items("layer_types", str)
    count = len(listed) if listed and fields.get("num_hidden_layers") is None else fields.size("num_hidden_layers")
    if count > MOST_LAYERS:
        raise fields.unusable("num_hidden_layers", f"at most {MOST_LAYERS}")
    return count


def _attention_of(fields: Fields, kind: LayerKind) -> Attention | None:
    if kind is LayerKind.SLIDING:
        return _attention(fields, fields.size("sliding_window"))
    if kind is LayerKind.CHUNKED:
        return _attention(fields, fields.size("attention_chunk_size"))
    if kind in (LayerKind.FULL, LayerKind.FULL_AND_STATE_SPACE) and not fields.flag("skips_attention"):
        return _attention(fields, None)
    return None


def _kinds(fields: Fields, count: int) -> list[LayerKind]:
    # Every description is read, so that a field which another one overrides is not taken for an unknown one.
    hybrid, windowed = _hybrid_kinds(fields, count), _windowed_kinds(fields, count)
    names = fields.per_layer("layer_types", str, count)
    if fields.flag("parallel_state_space"):
        return [LayerKind.FULL_AND_STATE_SPACE] * count
    if not names:
        if not hybrid and fields.flag("needs_layer_types") and not fields.get("hybrid_layer_pattern"):
            raise CannotKnow("the config has no layer_types")
        return hybrid or windowed
    kinds = _looked_up(names, _KINDS)
    if fields.count("mamba_d_state"):
        kinds = [LayerKind.STATE_SPACE if kind is LayerKind.LINEAR else kind for kind in kinds]
    if fields.flag("use_sliding_window") is False and not fields.count("sliding_window"):
        kinds = [LayerKind.FULL if kind is LayerKind.SLIDING else kind for kind in kinds]
    return kinds


def _looked_up(names: Iterable[str], kinds: Mapping[str, LayerKind]) -> list[LayerKind]:
    try:
        return [kinds[name] for name in names]
    except KeyError as error:
        raise CannotKnow(f"layers of type {error} are not modelled") from None


def _full_at(indexes: Iterable[int], count: int, others: LayerKind) -> list[LayerKind]:
    full = set(indexes)
    return [LayerKind.FULL if index in full else others for index in range(count)]


def _hybrid_kinds(fields: Fields, count: int) -> list[LayerKind] | None:
    if pattern := fields.text("hybrid_override_pattern"):
        if len(pattern) != count:
            raise fields.unusable("hybrid_override_pattern", f"one letter for each of {count} layers")
        return _looked_up(pattern, _BLOCK_LETTERS)
    if period := fields.count("attn_layer_period"):
        return _full_at(range(fields.count("attn_layer_offset"), count, period), count, LayerKind.STATE_SPACE)
    if interval := fields.count("full_attention_interval"):
        return _full_at(range(interval - 1, count, interval), count, LayerKind.LINEAR)
    if indexes := fields.items("full_attn_idxs", int):
        return _full_at(indexes, count, LayerKind.CONVOLUTION)
    if softmax := fields.per_layer("attn_type_list", int, count):
        return [LayerKind.FULL if is_softmax else LayerKind.LINEAR for is_softmax in softmax]
    if (nested := fields.section("linear_attn_config")) and (numbers := nested.items("full_attn_layers", int)):
        return _full_at((number - 1 for number in numbers), count, LayerKind.LINEAR)
    indexes = fields.items("attn_layer_indices", int)
    if fields.flag("state_space_by_default") or indexes:
        return _full_at(indexes or [], count, LayerKind.STATE_SPACE)
    return None


def _windowed_kinds(fields: Fields, count: int) -> list[LayerKind]:
    chunk = fields.count("attention_chunk_size")
    if sliding := fields.per_layer("hybrid_layer_pattern", int, count):
        return [LayerKind.SLIDING if slides else LayerKind.FULL for slides in sliding]
    if chunk:
        interval = fields.count("no_rope_layer_interval") or 4
        rotary = fields.per_layer("no_rope_layers", int, count) or [(i + 1) % interval for i in range(count)]
        return [LayerKind.CHUNKED if is_rotary else LayerKind.FULL for is_rotary in rotary]
    window, pattern = fields.get("sliding_window"), fields.get("sliding_window_pattern")
    switch, first_sliding = fields.flag("use_sliding_window"), fields.count("max_window_layers")
    if switch is False or window in (None, 0, -1):
        return [LayerKind.FULL] * count
    if pattern and isinstance(pattern, str):
        return _looked_up((pattern[index % len(pattern)] for index in range(count)), _WINDOW_LETTERS)
    if pattern:
        period = fields.size("sliding_window_pattern")
        return _full_at(range(period - 1, count, period), count, LayerKind.SLIDING)
    if fields.get("cache_implementation") == "hybrid" and not fields.get("layer_types"):
        raise CannotKnow("the config does not say which layers have the sliding window (layer_types)")
    return _full_at(range(min(first_sliding, count)), count, LayerKind.SLIDING)


def _own_sizes(fields: Fields, index: int, kind: LayerKind, count: int) -> dict[str, object]:
    sizes: dict[str, object] = {}
    for name in _LAYER_SIZES:
        if isinstance(fields.get(name), list) and (each := fields.per_layer(name, int, count)):
            sizes[name] = each[index]
    if heads := fields.per_layer("num_attention_heads_per_layer", int, count):
        sizes["num_attention_heads"] = heads[index]
    if sizes.get("num_key_value_heads") == 0:
        sizes["skips_attention"] = True
    for name in ("num_attention_heads", "num_key_value_heads", "head_dim", "v_head_dim"):
        if (size := fields.count(f"swa_{name}")) and kind is LayerKind.SLIDING:
            sizes[name] = size
    global_width, global_heads = fields.count("global_head_dim"), fields.count("num_global_key_value_heads")
    keys_are_values = fields.flag("attention_k_eq_v")
    if kind is LayerKind.FULL:
        if global_width:
            sizes["head_dim"] = global_width
        if keys_are_values:
            sizes["keys_are_values"] = True
            if global_heads:
                sizes["num_key_value_heads"] = global_heads
    if blocks := fields.per_layer("block_configs", Mapping, count):
        sizes |= _searched_block(fields, Fields(blocks[index]))
    if by_layer := fields.section("per_layer_config"):
        for key in by_layer.values:
            if not str(key).isdecimal():
                raise fields.unusable("per_layer_config", "keyed by layer number")
            if int(key) == index and (own := by_layer.section(key)):
                if others := own.values.keys() - _LAYER_SIZES:
                    raise CannotKnow(f"{min(map(str, others))} in per_layer_config is not modelled")
                sizes |= own.values
    return sizes


def _searched_block(fields: Fields, block: Fields) -> dict[str, object]:
    """Models pruned by architecture search describe each layer on its own."""
    attention, mlp = block.section("attention"), block.section("ffn")
    if not attention or not mlp:
        raise CannotKnow("these block_configs are not modelled")
    sizes: dict[str, object] = {}
    if attention.flag("no_op"):
        sizes["skips_attention"] = True
    else:
        group = attention.size("n_heads_in_group")
        sizes["num_key_value_heads"] = fields.size("num_attention_heads") // group
    if mlp.flag("no_op"):
        sizes["skips_mlp"] = True
    else:
        width = 2 * (mlp.ratio("ffn_mult") or mlp.size("ffn_mult")) * fields.size("hidden_size") / 3
        sizes["intermediate_size"] = ceil(int(width) / 256) * 256
    for part in (attention, mlp):
        if others := [name for name, value in part.unread().items() if value is True or is_count(value)]:
            raise CannotKnow(f"{others[0]} in block_configs is not modelled")
    return sizes
