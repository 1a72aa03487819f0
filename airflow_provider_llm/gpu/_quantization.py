"""How many bytes each matrix takes under a config's `quantization_config`."""

from __future__ import annotations

import re
from dataclasses import dataclass
from fnmatch import fnmatchcase
from math import ceil

from airflow_provider_llm.gpu._architecture import HALF_BYTES, Matrix
from airflow_provider_llm.gpu._config import CannotKnow, Fields, is_count, language_model

_SKIP_LISTS = (
    "modules_to_not_convert",
    "ignored_layers",
    "ignore",
    "exclude_modules",
    "exclude",
    "llm_int8_skip_modules",
)
_NEVER_QUANTISED = ("mlp.gate", "mamba.conv1d", "mamba.A_log")
# Other names under which checkpoints hold the same module.
_OTHER_NAMES = (
    ("mlp.shared_experts", "mlp.shared_expert"),
    ("mlp.shared_experts", "feed_forward.shared_expert"),
    ("mlp.", "feed_forward."),
    ("mlp.", "block_sparse_moe."),
    ("mlp.", "mixer."),
    ("mamba.", "mixer."),
    ("self_attn.", "mixer."),
    ("in_proj_qkv", "in_proj_qkvz"),
    ("in_proj_z", "in_proj_qkvz"),
)
_TOWER_MODULE = re.compile("vision|visual|audio")
_LAYER_PREFIXES = ("model.layers", "model.language_model.layers", "language_model.model.layers", "backbone.layers")


@dataclass(frozen=True)
class Scheme:
    bits: float
    group: int | None = None  # the inputs that share a scale; all of a row's if None
    group_bytes: float = HALF_BYTES
    bytes_per_input: int = 0

    def bytes_of(self, matrix: Matrix) -> float:
        groups = ceil(matrix.inputs / self.group) if self.group else 1
        row = matrix.inputs * self.bits / 8 + groups * self.group_bytes
        return matrix.copies * (matrix.outputs * row + matrix.inputs * self.bytes_per_input)


_UNQUANTISED = Scheme(16, group_bytes=0)
_USUAL_GROUP = 128  # the default of both AWQ and GPTQ
_FP8 = Scheme(8)
_MXFP4 = Scheme(4, group=32, group_bytes=1)
_NVFP4 = Scheme(4, group=16, group_bytes=1)


def _settings(whole: Fields) -> Fields | None:
    for fields in (whole, language_model(whole)):
        if found := fields.section("quantization_config") or fields.section("compression_config"):
            return found.changed(nested.values) if (nested := found.section("quantization")) else found
    return None


def method_of(whole: Fields) -> str | None:
    """The number format, for containers such as compressed-tensors; otherwise the method's own name."""
    settings = _settings(whole)
    if settings is None:
        return "mlx" if whole.get("quantization") else None
    method, algorithm = settings.text("quant_method").lower(), settings.text("quant_algo").lower()
    if groups := _groups(settings):
        weights = min((weights for _, weights in groups), key=lambda weights: weights.size("num_bits"))
        bits = weights.size("num_bits")
        if weights.text("type") != "float":
            return f"int{bits}"
        return f"fp{bits}" if bits != 4 else "mxfp4" if weights.count("group_size") == 32 else "nvfp4"
    if algorithm:
        return "fp8" if algorithm.startswith("fp8") else algorithm
    if settings.flag("load_in_4bit") or settings.flag("load_in_8bit"):
        return "bitsandbytes"
    if method == "compressed-tensors":
        return None  # only the cache or the activations are quantised
    return "fp8" if method == "fbgemm_fp8" else method or "unknown"


def _groups(settings: Fields) -> list[tuple[list[str], Fields]]:
    groups = settings.section("config_groups")
    if groups is None:
        return []
    sections = [group for name in groups.values if (group := groups.section(name))]
    return [
        (group.items("targets", str) or ["Linear"], weights)
        for group in sections
        if (weights := group.section("weights"))
    ]


def block_size(whole: Fields) -> int | None:
    """The side of the square of weights that shares a scale, in block FP8."""
    settings = _settings(whole)
    if settings is None:
        return None
    blocks = [settings.items("weight_block_size", int)]
    blocks += [weights.items("block_structure", int) for _, weights in _groups(settings)]
    return next((block[0] for block in blocks if block and is_count(block[0])), None)


class Quantization:
    def __init__(self, whole: Fields) -> None:
        self.method = method_of(whole)
        settings = _settings(whole) or Fields({})
        self._rules = _rules(self.method, settings) if self.method else []
        self._skipped = _Modules([entry for name in _SKIP_LISTS for entry in settings.items(name, str) or []])
        if dynamic := settings.section("dynamic"):
            if not all(str(pattern).startswith("-:") for pattern in dynamic.values):
                raise CannotKnow("quantisation settings that differ by module (dynamic) are not modelled")
            self._skipped = _Modules([*self._skipped.entries, *(f"re:{pattern[2:]}" for pattern in dynamic.values)])
        if (sparsity := settings.section("sparsity_config")) and sparsity.text("format") != "dense":
            raise CannotKnow("sparse weights are not modelled")
        if self._rules and (only := settings.items("modules_in_block_to_quantize", list)):
            self._rules = [(_Modules([str(name) for names in only for name in names]), self._rules[0][1])]
        self._includes_head = bool(settings.flag("lm_head"))

    def layer_bytes(self, index: int, matrix: Matrix) -> float:
        if not self._rules or matrix.name in _NEVER_QUANTISED:
            return _UNQUANTISED.bytes_of(matrix)
        names = {matrix.name, *(matrix.name.replace(usual, other) for usual, other in _OTHER_NAMES)}
        paths = [f"{prefix}.{index}.{name}" for prefix in _LAYER_PREFIXES for name in names]
        if self._skipped.includes(paths):
            return _UNQUANTISED.bytes_of(matrix)
        schemes = (scheme for targets, scheme in self._rules if targets is None or targets.includes(paths))
        return next(schemes, _UNQUANTISED).bytes_of(matrix)

    def tower_bytes(self, parameters: int) -> tuple[float, float]:
        """The least and the most that a vision or audio encoder may take."""
        whole_size = parameters * HALF_BYTES
        general = next((scheme for targets, scheme in self._rules if targets is None), None)
        # AWQ and GPTQ calibrate on text, so they only reach the decoder.
        if not general or self.method in ("awq", "gptq") or any(map(_TOWER_MODULE.search, self._skipped.entries)):
            return whole_size, whole_size
        quantised = parameters * (general.bits / 8 + (general.group_bytes / general.group if general.group else 0))
        return quantised, quantised if self.method == "bitsandbytes" else whole_size

    def head_bytes(self, matrix: Matrix) -> float:
        return (self._rules[0][1] if self._rules and self._includes_head else _UNQUANTISED).bytes_of(matrix)


class _Modules:
    """A list of modules, written as paths, parts of paths, globs, or regular expressions after `re:`."""

    def __init__(self, entries: list[str]) -> None:
        self.entries = entries
        try:
            self._patterns = [re.compile(entry[3:]) for entry in entries if entry.startswith("re:")]
        except (re.error, OverflowError, RecursionError) as error:
            raise CannotKnow(f"a pattern in quantization_config cannot be read ({error})") from None
        plain = {entry.strip(".") for entry in entries if not entry.startswith("re:")}
        self._globs = [entry for entry in plain if "*" in entry]
        self._names = plain.difference(self._globs)

    def includes(self, paths: list[str]) -> bool:
        return any(self._includes(path) for path in paths)

    def _includes(self, path: str) -> bool:
        parts = path.split(".")
        runs = (".".join(parts[start:end]) for end in range(1, len(parts) + 1) for start in range(end))
        return (
            not self._names.isdisjoint(runs)
            or any(fnmatchcase(path, glob) or fnmatchcase(path, f"{glob}.*") for glob in self._globs)
            or any(pattern.match(path) for pattern in self._patterns)
        )


def _rules(method: str, settings: Fields) -> list[tuple[_Modules | None, Scheme]]:
    if groups := _groups(settings):
        rules = [(None if "Linear" in names else _Modules(names), _group_scheme(weights)) for names, weights in groups]
        return sorted(rules, key=lambda rule: rule[0] is None)  # a named module wins over its class
    if method == "mxfp4":
        return [(_Modules(["mlp.experts"]), _MXFP4)]
    return [(None, _scheme(method, settings))]


def _group_size(settings: Fields, name: str) -> int | None:
    return None if settings.get(name) in (None, -1) else settings.size(name)


def _group_scheme(weights: Fields) -> Scheme:
    bits, group = weights.size("num_bits"), _group_size(weights, "group_size")
    if weights.text("type") == "float" and group:
        return Scheme(bits, group, group_bytes=1)
    return Scheme(bits, group, HALF_BYTES + (bits / 8 if weights.flag("symmetric") is False else 0))


def _scheme(method: str, settings: Fields) -> Scheme:
    if method in ("awq", "gptq"):
        bits = settings.count("w_bit") or settings.size("bits")
        name = "q_group_size" if settings.get("q_group_size") else "group_size"
        group = _USUAL_GROUP if settings.get(name) is None else _group_size(settings, name)
        # Each group has a 16-bit scale and a packed zero point. GPTQ adds each input's group number.
        return Scheme(bits, group, HALF_BYTES + bits / 8, 4 if method == "gptq" else 0)
    if method == "bitsandbytes" and settings.flag("load_in_8bit"):
        return Scheme(8, group_bytes=4)
    if method == "bitsandbytes" and settings.flag("load_in_4bit"):
        return Scheme(4, group=64, group_bytes=1 + 4 / 256 if settings.flag("bnb_4bit_use_double_quant") else 4)
    if method == "fp8":
        return _FP8
    if method == "nvfp4":
        return _NVFP4
    raise CannotKnow(f"{method!r} quantisation is not modelled")
