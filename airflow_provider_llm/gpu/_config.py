"""Reads checked values from a config, whichever of its spellings the model's authors used.

The estimate marks the fields that it understands by reading them, so the checks of the rest come after it.
"""

from __future__ import annotations

import re
import reprlib
from collections.abc import Callable, Mapping
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError

MOST_LAYERS = 2048
_LARGEST_SIZE = 2**40

_TEXT_SECTIONS = ("text_config", "llm_config", "language_config")
# The type that a text section has when it names none.
_TEXT_FAMILIES = {"gemma3": "gemma3_text", "llama4": "llama4_text", "llava": "llama", "llava_next": "llama"}
_SPELLINGS = {
    "hidden_size": ("n_embd", "n_embed", "d_model", "embed_dim"),
    "num_hidden_layers": ("n_layer", "n_layers", "num_layers", "depth", "encoder_layers"),
    "num_attention_heads": ("n_head", "n_heads", "num_heads"),
    "num_key_value_heads": ("num_kv_heads", "n_head_kv", "n_kv_heads", "kv_n_heads", "multi_query_group_num"),
    "head_dim": ("attention_head_dim", "kv_channels"),
    "intermediate_size": ("n_inner", "ffn_dim", "ffn_hidden_size", "encoder_ffn_dim", "ff_intermediate_size"),
    "vocab_size": ("padded_vocab_size",),
    "hidden_act": ("hidden_activation", "activation_function", "mlp_hidden_act", "activation"),
    "max_position_embeddings": ("n_positions", "max_seq_len", "seq_length", "max_sequence_length", "n_ctx"),
    "sliding_window": ("sliding_window_size",),
    "sliding_window_pattern": ("_sliding_window_pattern", "global_attn_every_n_layers"),
    "layer_types": ("layers_block_type",),
    "num_experts": ("num_local_experts", "n_routed_experts", "moe_num_experts"),
    "n_shared_experts": ("num_shared_experts", "moe_num_shared_experts", "num_shared_expert"),
    "shared_expert_intermediate_size": (
        "shared_intermediate_size",
        "moe_shared_expert_intermediate_size",
        "share_expert_dim",
    ),
    "first_k_dense_replace": ("num_dense_layers", "moe_layer_start_index"),
    "decoder_sparse_step": ("interleave_moe_layer_step", "moe_layer_interval"),
    "dense_intermediate_size": ("intermediate_size_mlp",),
    "attn_output_gate": ("use_output_gate", "use_attention_gate"),
    "swa_num_attention_heads": ("num_sliding_attention_heads",),
    "mamba_d_state": ("ssm_state_size", "state_size", "mamba_state_dim"),
    "mamba_d_conv": ("conv_kernel",),
    "mamba_expand": ("expand",),
    "mamba_n_heads": ("mamba_num_heads",),
    "mamba_d_head": ("mamba_head_dim",),
    "mamba_n_groups": ("n_groups", "mamba_num_groups"),
    "mamba_dt_rank": ("time_step_rank",),
}

# Settings for training, numerics, positions and tokens, and sizes that others imply or that are too small to count.
_HARMLESS = re.compile(
    r"""^_ | token(s|_ids?|_index)?$ | ^rope | _rope_(theta|base) | rotary | theta | alibi | position | seq_len
    | drop | eps | init | norm(?!_rank) | bias | scal(e|ing|ar) | multiplier | soft_?cap | clip | limit | loss | label
    | ^(model_)?max_length$ | context_length | dtype | fp32 | version | implementation | flash | kernels | _act$
    | ^(architectures|auto_map|task_specific_params|transformers\.js_config|model_type|use_cache|pretraining_tp)$
    | top_?k(?!_block|_freq|_pattern) | ^moe_k$ | per_tok | (?<!layer)_ids?$
    | ^(n_group|num_expert_group|ep_size|qk_head_dim|head_dim|dim_model_base)$
    | ^(mamba_)?chunk_size | ^time_step | mtp | nextn | logits | ^num_(beams|beam_groups|return_sequences)$
    | (processor|generation)_config | unsloth | ^output_ | bidirectional | interleave$""",
    re.VERBOSE,
)
_ABOUT_THE_CACHE = re.compile(
    r"kv|key_value|att(n|ention)|head|window|swa|sliding|local|layer_?(type|pattern)|block_?(type|config)|hybrid"
    r"|mamba|ssm|state|recurren|linear|cross|compress|index|loop|cycle|lora_rank|cla_|type_vocab|decoder|is_encoder"
)
_ABOUT_THE_MLP = re.compile(r"expert|moe|mlp|ffn|sparse_step")
_ABOUT_THE_WEIGHTS = re.compile(r"expert|moe|mlp|ffn|gat(e|ing)|glu|shar|tie|embed|adapter|lora|quant|bits")
_ABOUT_OTHER_PARTS = re.compile(r"vision_(tower|encoder|model|lora)|visual|img_|audio_|speech|perceiver|_config$")
_WINDOW_LAYOUTS = ("layer_types", "sliding_window_pattern", "hybrid_layer_pattern", "use_sliding_window")
# These change a model whatever its type is.
_NEVER_MODELLED = (
    "is_encoder_decoder",
    "cross_attention_layers",
    "add_cross_attention",
    "kv_source_layers",
    "attention_experts",
)

Defaults = dict[str, Any]

_GATED: Defaults = {"gated_mlp": True, "tie_word_embeddings": False}
_GATED_TIED: Defaults = {"gated_mlp": True, "tie_word_embeddings": True}
_PLAIN: Defaults = {"gated_mlp": False, "tie_word_embeddings": False}
_PLAIN_TIED: Defaults = {"gated_mlp": False, "tie_word_embeddings": True}
_FOUR_TIMES_WIDER: Defaults = {"expansion_ratio": 4}
_GPT2 = _PLAIN_TIED | _FOUR_TIMES_WIDER | {"learned_positions": True}
_MAMBA: Defaults = {"state_space_by_default": True, "one_part_per_layer": True}
_MIXED: Defaults = {"needs_layer_types": True}
_GEMMA = _GATED_TIED | {"head_dim": 256}
_QWEN_HYBRID = _GATED | {"attn_output_gate": True, "full_attention_interval": 4, "head_dim": 256}


class CannotKnow(InputError):
    """The config lacks a fact, or describes a structure that is not modelled."""


def is_count(value: object, least: int = 1, most: int = _LARGEST_SIZE) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and least <= value <= most


def _is_item(item: object, kind: type) -> bool:
    return isinstance(item, kind) and (not isinstance(item, int) or abs(item) <= _LARGEST_SIZE)


class Fields:
    """One section of a config. It remembers what was asked for, so that the rest can be looked over."""

    def __init__(self, values: Mapping[str, Any], family: str | None = None) -> None:
        self.values = values
        model_type = values.get("model_type") or family
        self.model_type = model_type if isinstance(model_type, str) else ""
        self.is_known = self.model_type in FAMILIES
        self._defaults = FAMILIES.get(self.model_type, {})
        self._asked: set[str] = set()

    def changed(self, changes: Mapping[str, Any]) -> Fields:
        view = Fields({**self.values, **changes}, self.model_type)
        view._asked = self._asked
        return view

    def get(self, name: str) -> Any:
        """The value in the config, else its family's default. A written null switches the default off."""
        spellings = (name, *_SPELLINGS.get(name, ()))
        self._asked.update(spellings)
        written = [self.values[spelling] for spelling in spellings if spelling in self.values]
        if not written:
            return self._defaults.get(name)
        return next((value for value in written if value is not None), None)

    def size(self, name: str) -> int:
        if self.get(name) is None:
            raise CannotKnow(f"the config has no {name}")
        if not is_count(self.get(name)):
            raise self.unusable(name, "a positive whole number")
        return self.get(name)

    def count(self, name: str) -> int:
        """Zero where the field is absent."""
        value = self.get(name)
        if value is not None and not is_count(value, 0):
            raise self.unusable(name, "a whole number")
        return value or 0

    def ratio(self, name: str) -> float | None:
        value = self.get(name)
        if value is not None and not (type(value) in (int, float) and 0 < value <= _LARGEST_SIZE):
            raise self.unusable(name, "a positive number")
        return value

    def flag(self, name: str) -> bool | None:
        value = self.get(name)
        if value not in (None, True, False):
            raise self.unusable(name, "true or false")
        return None if value is None else bool(value)

    def text(self, name: str) -> str:
        value = self.get(name)
        if not isinstance(value, str | None):
            raise self.unusable(name, "text")
        return value or ""

    def items(self, name: str, kind: type) -> list[Any] | None:
        value = self.get(name)
        if value is None:
            return None
        if not isinstance(value, list | tuple) or not all(_is_item(item, kind) for item in value):
            raise self.unusable(name, f"a list of {kind.__name__}")
        return list(value)

    def per_layer(self, name: str, kind: type, layers: int) -> list[Any] | None:
        items = self.items(name, kind)
        if items and len(items) < layers:
            raise self.unusable(name, f"one entry for each of {layers} layers")
        # Entries past the last layer describe the layers that draft tokens.
        return items[:layers] if items else None

    def section(self, name: str, family: str | None = None) -> Fields | None:
        value = self.get(name)
        if not isinstance(value, Mapping | None):
            raise self.unusable(name, "an object")
        return Fields(value, family) if value else None

    def unread(self) -> dict[str, Any]:
        """The fields that are switched on and that nothing has asked for."""
        return {str(name): value for name, value in self.values.items() if value and name not in self._asked}

    def unusable(self, name: str, expected: str) -> InputError:
        return InputError(f"The config's {name} must be {expected}, not {reprlib.repr(self.get(name))}.")


def whole_model(config: object) -> Fields:
    if not isinstance(config, Mapping):
        raise InputError(f"config must be a model's config.json as a dict, not {type(config).__name__}.")
    return Fields(config)


def language_model(whole: Fields) -> Fields:
    """The section that describes the decoder, which a multimodal model nests."""
    outer = whole.section("thinker_config") or whole
    sections = (outer.section(name, _TEXT_FAMILIES.get(outer.model_type)) for name in _TEXT_SECTIONS)
    text = next((section for section in sections if section), outer)
    for name in ("attn_config", "ffn_config"):
        if part := text.section(name):
            text = text.changed({key: value for key, value in part.values.items() if key != "model_type"})
    return text


def check_is_a_plain_decoder(whole: Fields, text: Fields) -> None:
    for name in _NEVER_MODELLED:
        if whole.get(name) or text.get(name):
            raise CannotKnow(f"{name} is not modelled")
    if set(text.items("indexer_types", str) or []) - {"full"}:
        raise CannotKnow("layers that share an index (indexer_types) are not modelled")


def check_cache_is_modelled(whole: Fields, text: Fields) -> None:
    if not text.is_known:
        # A nested section is saved without its class's defaults, and the pattern of windows may be one.
        is_nested = "sliding_window" not in whole.values
        if is_nested and text.get("sliding_window") and all(text.get(name) is None for name in _WINDOW_LAYOUTS):
            raise CannotKnow("the config does not say which layers have the sliding window (layer_types)")
        _refuse_unread(text, lambda name, _: _ABOUT_THE_CACHE.search(name) and not _ABOUT_THE_MLP.search(name))


def check_weights_are_modelled(whole: Fields, text: Fields) -> None:
    _refuse_unread(whole, lambda name, value: _ABOUT_OTHER_PARTS.search(name) and isinstance(value, Mapping | str))
    if not text.is_known:
        _refuse_unread(text, lambda name, value: type(value) in (int, list, dict) or _ABOUT_THE_WEIGHTS.search(name))


def _refuse_unread(fields: Fields, matters: Callable[[str, object], object]) -> None:
    names = [name for name, value in fields.unread().items() if not _HARMLESS.search(name) and matters(name, value)]
    if names:
        raise CannotKnow(f"the config has fields whose effect is not modelled ({', '.join(names[:5])})")


def _sizes(hidden: int, width: int, layers: int, heads: int) -> Defaults:
    """A nested config is saved without the sizes that equal its class's defaults."""
    return {
        "hidden_size": hidden,
        "intermediate_size": width,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
    }


def _each(model_types: str, defaults: Defaults) -> dict[str, Defaults]:
    return dict.fromkeys(model_types.split(), defaults)


# The defaults in each model type's code. Keys that no config holds, such as `gated_mlp`, state what that code does
# without a setting. A type that is not listed is still estimated, but every field of its config has to be understood.
# Compared with transformers 5.27 in December 2026.
FAMILIES: dict[str, Defaults] = {
    **_each("bitnet exaone granite granitemoe granitemoeshared internlm2 internlm3 mixtral olmo olmo2", _GATED),
    **_each("olmoe phi3 phimoe qwen2_moe qwen3_moe qwen3_vl_moe_text stablelm jamba", _GATED),
    **_each("qwen2_vl qwen2_vl_text qwen2_5_vl qwen2_5_vl_text glm4_moe glm4v_moe_text baichuan chatglm", _GATED),
    **_each("deepseek_v2 deepseek_v3 deepseek_v32 glm4_moe_lite kimi_k2 mistral4 dbrx", _GATED),
    **_each("glm glm4 ministral3 minimax_m2 qwen3 qwen3_vl_text seed_oss", _GATED | {"head_dim": 128}),
    **_each("cohere ernie4_5_moe smollm3", _GATED_TIED),
    **_each("lfm2 lfm3", _GATED_TIED | _MIXED),
    **_each("kimi_linear olmo_hybrid", _GATED | _MIXED),
    **_each("apertus arcee gpt_neox jais2 nanochat nemotron persimmon phi", _PLAIN),
    **_each("bloom mpt", _PLAIN_TIED | _FOUR_TIMES_WIDER),
    **_each("codegen gptj", _PLAIN | _FOUR_TIMES_WIDER),
    **_each("gpt2 opt", _GPT2),
    **_each("bert roberta xlm-roberta", _GPT2 | {"keeps_no_cache": True}),
    **_each("mamba falcon_mamba", _MAMBA | {"tie_word_embeddings": True}),
    **_each("qwen3_next qwen3_5_text qwen3_5_moe_text", _QWEN_HYBRID),
    **_each("gemma3n_text gemma4_text gemma4_unified_text", _GEMMA | _MIXED),
    **_each("afmoe muse_glimmer_text", _GATED | {"attn_output_gate": True}),
    "bamba": _GATED | {"state_space_by_default": True},
    "cohere2": _GATED_TIED
    | _sizes(8192, 22528, 40, 64)
    | {"vocab_size": 256000, "sliding_window": 4096, "sliding_window_pattern": 4},
    "ernie4_5": _GATED_TIED | {"head_dim": 128},
    "exaone4": _GATED | {"sliding_window_pattern": 4},
    "falcon": _PLAIN_TIED | _FOUR_TIMES_WIDER | {"multi_query": True},
    "falcon_h1": _GATED | {"parallel_state_space": True},
    "gemma": _GEMMA | {"num_key_value_heads": 16},
    "gemma2": _GEMMA | {"num_key_value_heads": 4, "sliding_window": 4096, "sliding_window_pattern": 2},
    "gemma3_text": _GEMMA
    | _sizes(2304, 9216, 26, 8)
    | {"num_key_value_heads": 4, "vocab_size": 262208, "sliding_window": 4096, "sliding_window_pattern": 6}
    | {"max_position_embeddings": 131072, "length_is_scaled": True},
    "gpt_bigcode": _GPT2 | {"multi_query": True},
    "gpt_oss": _GATED | {"head_dim": 64, "sliding_window": 128, "sliding_window_pattern": 2},
    "granitemoehybrid": _GATED | {"state_space_by_default": True, "shared_expert_is_the_mlp": True},
    "jetmoe": {"attention_experts": True},
    "llama": _GATED | _sizes(4096, 11008, 32, 32) | {"vocab_size": 32000, "max_position_embeddings": 2048},
    "llama4_text": _GATED | {"head_dim": 128, "n_shared_experts": 1, "attention_chunk_size": 8192},
    "mamba2": _MAMBA | {"tie_word_embeddings": False, "heads_are_state_space": True},
    "mimo_v2_flash": _GATED | _MIXED | {"swa_num_key_value_heads": 8},
    "minicpm3": _GATED_TIED | {"caches_expanded_heads": True},
    "minimax": _GATED | _MIXED | {"lightning_attention": True},
    "mistral": _GATED
    | _sizes(4096, 14336, 32, 32)
    | {"num_key_value_heads": 8, "vocab_size": 32000, "sliding_window": 4096},
    "nemotron_h": _PLAIN | {"one_part_per_layer": True},
    "olmo3": _GATED | {"sliding_window_pattern": 4},
    "qwen": _GATED | {"width_includes_gate": True},
    "qwen2": _GATED | _sizes(4096, 22016, 32, 32) | {"vocab_size": 151936, "use_sliding_window": False},
    "starcoder2": _PLAIN_TIED,
    # Vision towers
    "clip_vision_model": _sizes(768, 3072, 12, 12) | {"gated_mlp": False},
    "siglip_vision_model": _sizes(768, 3072, 12, 12) | {"gated_mlp": False},
    "pixtral": _sizes(1024, 4096, 24, 16) | {"gated_mlp": True},
    **_each("glm4v glm4v_moe glm4v_vision glm4v_moe_vision", {"gated_mlp": True, "width_is_the_projectors": True}),
    "gemma4_vision": {"gated_mlp": True},
}
