"""Works out from a config what each layer of the decoder is."""

from __future__ import annotations

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from enum import Enum, auto
from math import ceil

from airflow_provider_llm.gpu import _mixers
from airflow_provider_llm.gpu._config import MOST_LAYERS, CannotKnow, Fields, is_count
from airflow_provider_llm.gpu._mixers import Attention, Recurrence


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
    LayerKind.LINEAR: _mixers.linear_attention,
    LayerKind.STATE_SPACE: _mixers.state_space,
    LayerKind.FULL_AND_STATE_SPACE: _mixers.state_space,
    LayerKind.CONVOLUTION: _mixers.short_convolution,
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
        attention = _attention(own, kind)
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


def _attention(fields: Fields, kind: LayerKind) -> Attention | None:
    if kind is LayerKind.SLIDING:
        return _mixers.attention(fields, fields.size("sliding_window"))
    if kind is LayerKind.CHUNKED:
        return _mixers.attention(fields, fields.size("attention_chunk_size"))
    if kind in (LayerKind.FULL, LayerKind.FULL_AND_STATE_SPACE) and not fields.flag("skips_attention"):
        return _mixers.attention(fields, None)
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
