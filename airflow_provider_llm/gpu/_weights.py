"""Adds up a model's weights from its config alone, or refuses where the sum could be over 5% out."""

from __future__ import annotations

from dataclasses import dataclass
from math import ceil

from airflow_provider_llm.gpu._architecture import HALF_BYTES, Layer, LayerKind, Matrix
from airflow_provider_llm.gpu._config import CannotKnow, Fields, check_weights_are_modelled
from airflow_provider_llm.gpu._quantization import Quantization

# The rest of the 5% is left for norms, biases and other small tensors.
_MOST_DOUBT = 0.04

_GATED_ACTIVATIONS = {"silu", "swish", "swiglu", "geglu", "gegelu", "reglu"}

_FINEST_DOWNSAMPLING = 1 / 64
_SECTIONS = ("vision_config", "audio_config")


def weight_bytes_from_config(whole: Fields, text: Fields, layers: list[Layer]) -> int:
    quantization = Quantization(whole)
    hidden, vocabulary = text.size("hidden_size"), text.size("vocab_size")
    total = float(HALF_BYTES * _embedding_parameters(text, len(layers)))
    for layer in layers:
        mixers = (mixer for mixer in (layer.attention, layer.recurrence) if mixer)
        matrices = [*(matrix for mixer in mixers for matrix in mixer.matrices), *feed_forward(layer, len(layers))]
        total += sum(
            quantization.layer_bytes(layer.index, matrix) for matrix in matrices if matrix.inputs * matrix.outputs
        )
        total += 2 * hidden * HALF_BYTES  # norms

    doubts: dict[str, float] = {}
    head, tied = quantization.head_bytes(Matrix("lm_head", hidden, vocabulary)), is_tied(whole, text)
    if not tied:
        total += head
    if tied is None:
        doubts["whether its embeddings are tied (tie_word_embeddings)"] = head
    if encoders := _towers(whole, hidden):
        least, most = quantization.tower_bytes(sum(tower.parameters for tower in encoders))
        total += most
        doubts["whether its vision or audio parts are quantised"] = most - least
        doubts["how large its vision or audio parts are"] = HALF_BYTES * sum(tower.doubt for tower in encoders)
    check_weights_are_modelled(whole, text)
    if sum(doubts.values()) > _MOST_DOUBT * total:
        raise CannotKnow(f"the config does not say {max(doubts, key=lambda reason: doubts[reason])}")
    return round(total)


def _embedding_parameters(text: Fields, layer_count: int) -> int:
    hidden = text.size("hidden_size")
    parameters = text.size("vocab_size") * (text.count("word_embed_proj_dim") or hidden)
    if text.flag("learned_positions"):
        parameters += text.size("max_position_embeddings") * hidden
    if per_layer := text.count("hidden_size_per_layer_input"):
        parameters += layer_count * per_layer * (text.size("vocab_size_per_layer_input") + 3 * hidden)
    return parameters


def is_tied(whole: Fields, text: Fields) -> bool | None:
    name = "tie_word_embeddings"
    written = [fields.flag(name) for fields in (text, whole) if fields.values.get(name) is not None]
    return any(written) if written else text.flag(name)


def feed_forward(layer: Layer, layer_count: int) -> list[Matrix]:
    fields = layer.fields
    one_part_per_layer = fields.flag("one_part_per_layer") or fields.text("hybrid_override_pattern")
    if fields.flag("skips_mlp") or (
        one_part_per_layer and layer.kind not in (LayerKind.MLP_ONLY, LayerKind.EXPERTS_ONLY)
    ):
        return []
    hidden = fields.size("hidden_size")
    # Read here too, since a model whose every layer has experts never uses them.
    fields.get("intermediate_size")
    fields.get("dense_intermediate_size")
    if layer.kind is LayerKind.EXPERTS_ONLY or (
        layer.kind is not LayerKind.MLP_ONLY and _has_experts(layer, layer_count)
    ):
        return _mixture(fields, hidden)
    width = _dense_width(fields, hidden)
    if fields.flag("use_double_wide_mlp") and layer.index >= layer_count - fields.count("num_kv_shared_layers"):
        width *= 2
    return _mlp(fields, "mlp", hidden, width)


def _has_experts(layer: Layer, layer_count: int) -> bool:
    fields, index = layer.fields, layer.index
    first, step = fields.count("first_k_dense_replace"), fields.count("decoder_sparse_step") or 1
    if fields.count("num_experts") < 2 or fields.flag("enable_moe_block") is False:
        if fields.count("num_experts_per_tok") > 1 and fields.get("num_experts") is None:
            raise CannotKnow("the config routes to experts but does not say how many there are")
        return False
    dense, period = fields.items("mlp_only_layers", int) or [], fields.count("expert_layer_period") or 1
    offset, frequency = fields.count("expert_layer_offset"), fields.get("moe_layer_freq")
    if types := fields.per_layer("mlp_layer_types", str, layer_count):
        if types[index] not in ("dense", "sparse"):
            raise CannotKnow(f"MLP layers of type {types[index]!r} are not modelled")
        return types[index] == "sparse"
    if listed := fields.items("moe_layers", int):
        return index in listed
    if isinstance(frequency, list) and (each := fields.per_layer("moe_layer_freq", int, layer_count)):
        return bool(each[index])
    return (
        index >= first
        and index not in dense
        and (index + 1) % step == 0
        and index % period == offset
        and index % (fields.count("moe_layer_freq") or 1) == 0
    )


def _mixture(fields: Fields, hidden: int) -> list[Matrix]:
    experts, latent = fields.size("num_experts"), fields.count("moe_latent_size")
    width = fields.count("moe_intermediate_size") or fields.size("intermediate_size")
    shared_count = fields.count("n_shared_experts")
    shared = fields.count("shared_expert_intermediate_size") or shared_count * width
    if fields.flag("enable_moe_block"):
        shared = fields.size("intermediate_size")
    return [
        Matrix("mlp.gate", hidden, experts),
        Matrix("mlp.latent_proj", hidden, latent, copies=2),
        *_mlp(fields, "mlp.experts.0", latent or hidden, width, copies=experts),
        *_mlp(fields, "mlp.shared_experts", hidden, shared),
    ]


def _dense_width(fields: Fields, hidden: int) -> int:
    if width := fields.count("dense_intermediate_size"):
        return width
    if fields.flag("shared_expert_is_the_mlp"):
        return fields.size("shared_expert_intermediate_size")
    if fields.flag("block_auto_adjust_ff_dim"):
        width = int(2 * (fields.count("block_ff_dim") or fields.size("intermediate_size")) / 3)
        multiple = fields.size("block_multiple_of")
        return ceil(int(width * (fields.ratio("block_ffn_dim_multiplier") or 1)) / multiple) * multiple
    if not fields.count("intermediate_size") and (ratio := fields.ratio("expansion_ratio")):
        return int(ratio * hidden)
    return fields.size("intermediate_size") // (2 if fields.flag("width_includes_gate") else 1)


def _mlp(fields: Fields, name: str, hidden: int, width: int, copies: int = 1) -> list[Matrix]:
    matrices = [Matrix(f"{name}.up_proj", hidden, width, copies), Matrix(f"{name}.down_proj", width, hidden, copies)]
    if _is_gated(fields):
        matrices.append(Matrix(f"{name}.gate_proj", hidden, width, copies))
    return matrices


def _is_gated(fields: Fields) -> bool:
    if (gated := fields.flag("gated_mlp")) is not None:
        return gated
    if fields.text("hidden_act").lower() in _GATED_ACTIVATIONS:
        return True
    # GELU and squared ReLU are each used both ways, and the gate is a third of the MLP.
    raise CannotKnow("the config does not say whether its MLP has a gate (add gated_mlp: true or false)")


@dataclass(frozen=True)
class _Tower:
    parameters: int
    doubt: int  # parameters that the config leaves open, either way


def _towers(whole: Fields, text_hidden: int) -> list[_Tower]:
    outer = whole.section("thinker_config") or whole
    found = []
    for name in _SECTIONS:
        if fields := outer.section(name):
            try:
                found.append(_tower(fields, outer, text_hidden))
            except CannotKnow as error:
                raise CannotKnow(f"{error} in {name}") from None
    return found


def _tower(fields: Fields, outer: Fields, text_hidden: int) -> _Tower:
    # Where both are given, hidden_size is the width after the projection.
    hidden, depth = fields.count("embed_dim") or fields.size("hidden_size"), fields.size("num_hidden_layers")
    ratio = fields.ratio("mlp_ratio")
    width = int(ratio * hidden) if ratio and not fields.count("intermediate_size") else fields.size("intermediate_size")
    projector_mlp = 0
    if fields.flag("width_is_the_projectors"):
        projector_mlp, width = 3 * width * fields.size("out_hidden_size"), fields.size("out_hidden_size")
    gated = fields.flag("gated_mlp")
    if gated is None:
        gated = fields.text("hidden_act") in ("silu", "swiglu")
    blocks = depth * (4 * hidden * hidden + (3 if gated else 2) * hidden * width)

    merge = fields.count("spatial_merge_size") or round(
        1 / max(outer.ratio("downsample_ratio") or 1, _FINEST_DOWNSAMPLING)
    )
    merged = hidden * merge**2
    # A pixel shuffle feeds one matrix with a square of patches.
    shuffle = hidden * (outer.count("scale_factor") or fields.count("scale_factor")) ** 2 * text_hidden
    projections = 1 + len(fields.items("deepstack_visual_indexes", int) or [])
    projector = projector_mlp + projections * (shuffle or merged * merged + merged * text_hidden)
    # Projectors are rarely described. They range from one matrix to a small MLP at the decoder's width.
    return _Tower(blocks + projector, doubt=0 if fields.count("spatial_merge_size") else text_hidden * text_hidden)
