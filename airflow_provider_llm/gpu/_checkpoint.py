"""Reads a model's config and the size of its weights, without downloading the weights."""

from __future__ import annotations

import json
import re
import struct
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from os import PathLike, fspath
from pathlib import Path
from typing import IO, Any

import huggingface_hub as hub
from gguf_parser import GGUFParseError, GGUFParser
from huggingface_hub import errors as hub_errors
from huggingface_hub.utils import SafetensorsRepoMetadata, TensorInfo, validate_repo_id

from airflow_provider_llm._core.contract.errors import AccessError, InputError, LLMError
from airflow_provider_llm.gpu._architecture import HALF_BYTES
from airflow_provider_llm.gpu._config import MOST_LAYERS, Fields, is_count, language_model, whole_model
from airflow_provider_llm.gpu._weights import is_tied

_CONFIG = "config.json"
_INDEX = "model.safetensors.index.json"
# Some quantisers describe their work in a file of its own, which vLLM reads too.
_QUANTIZATION_FILES = {"hf_quant_config.json": "modelopt", "quantize_config.json": "gptq", "quant_config.json": "awq"}
_LARGEST_JSON = 128 << 20
_GGUF_PART = re.compile(r"(?P<stem>.+)-\d{5}-of-(?P<parts>\d{5})\.gguf")
_QUANTIZATION_SCALE = re.compile(r"scale|absmax|quant_|SCB")
# The last two come from a header or index that is JSON of the wrong shape.
_NO_HEADERS = (
    hub_errors.NotASafetensorsRepoError,
    hub_errors.SafetensorsParsingError,
    FileNotFoundError,
    ValueError,
    AttributeError,
    TypeError,
)

# The header states no length of its own. Most of it is the vocabulary: 2 to 16 MB.
_READ_SIZES = (4 << 20, 12 << 20, 48 << 20)
_COPIED = {
    "embedding_length": "hidden_size",
    "context_length": "max_position_embeddings",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.value_length": "v_head_dim",
    "attention.shared_kv_layers": "num_kv_shared_layers",
}
_LATENT = {
    "attention.kv_lora_rank": "kv_lora_rank",
    "rope.dimension_count": "qk_rope_head_dim",
    "attention.value_length_mla": "v_head_dim",
}
_STATE_SPACE = {"ssm.inner_size": "mamba_d_ssm", "ssm.state_size": "mamba_d_state", "ssm.conv_kernel": "mamba_d_conv"}
# llama.cpp has these in its code, not in the header. It gives other architectures a full cache.
_FULL_ATTENTION_EVERY = {"gemma2": 2, "gemma3": 6, "gemma3n": 5, "cohere2": 4, "gpt-oss": 2}


@dataclass(frozen=True)
class ModelFacts:
    config: dict[str, Any]
    weight_bytes: int | None  # as served; None where the checkpoint does not say
    is_gguf: bool
    name: str


@dataclass(frozen=True)
class _Files:
    """A folder, on disk or on the Hub."""

    name: str
    sizes: Mapping[str, int]
    open: Callable[[str], IO[bytes]]
    headers: Callable[[], SafetensorsRepoMetadata]


def read_model(
    model: str | PathLike[str] | Mapping[str, Any], *, revision: str | None = None, token: str | None = None
) -> ModelFacts:
    """`model` is a Hub id, `owner/repo/file.gguf`, a folder, a path to a config or GGUF file, or a config."""
    if isinstance(model, Mapping):
        return ModelFacts(
            dict(model), None, False, str(model.get("_name_or_path") or model.get("model_type") or "model")
        )
    if not isinstance(model, str | PathLike) or not fspath(model):
        raise InputError(f"model must be a Hub id, a path or a config as a dict, not {model!r}.")
    name = fspath(model)
    try:
        path = Path(name).expanduser()
        if path.exists():
            return _read(_local_files(path), None if path.is_dir() else path.name, name)
    except (OSError, RuntimeError) as error:
        raise InputError(f"Cannot read {name}: {error}") from error
    if not isinstance(model, str) or name.startswith(("/", ".", "~")) or name.endswith(".json"):
        raise InputError(f"{name} does not exist.")
    return _read_from_hub(name, revision, token)


def _local_files(path: Path) -> _Files:
    folder = path if path.is_dir() else path.parent
    sizes = {file.name: file.stat().st_size for file in folder.iterdir() if file.is_file()}
    return _Files(
        str(folder), sizes, lambda file: (folder / file).open("rb"), lambda: hub.get_local_safetensors_metadata(folder)
    )


def _read_from_hub(name: str, revision: str | None, token: str | None) -> ModelFacts:
    parts = name.split("/", 2)
    repo, file = ("/".join(parts[:2]), parts[2]) if len(parts) == 3 and name.endswith(".gguf") else (name, None)
    try:
        validate_repo_id(repo)
        return _read(_hub_files(repo, revision, token), file, name)
    except hub_errors.HFValidationError:
        raise InputError(f"{name} is neither a path that exists nor a Hub id such as owner/model.") from None
    except LLMError:
        raise
    except Exception as error:  # the Hub client lets through the errors of whichever HTTP library it uses
        raise _hub_failure(error, repo, revision) from error


def _hub_failure(error: BaseException, repo: str, revision: str | None) -> LLMError:
    cause = error.__cause__ if isinstance(error, FileNotFoundError) and error.__cause__ else error
    status = getattr(getattr(cause, "response", None), "status_code", None)
    if isinstance(cause, hub_errors.RevisionNotFoundError):
        return InputError(f"{repo} has no revision {revision!r} on the Hub.")
    if isinstance(cause, hub_errors.GatedRepoError) or status == 403:
        return AccessError(f"The Hub refuses access to {repo}. Accept its terms and pass a token, or pass a folder.")
    if status in (401, 404):
        wanted = f"{repo} at revision {revision!r}" if revision else repo
        return InputError(f"{wanted} is neither a path nor a model on the Hub. If it is private, pass a token.")
    return LLMError(f"Cannot read {repo} from the Hub ({status or type(cause).__name__}). Try again, or pass a folder.")


def _hub_files(repo: str, revision: str | None, token: str | None) -> _Files:
    api, system = hub.HfApi(token=token), hub.HfFileSystem(token=token, skip_instance_cache=True)
    listing = api.model_info(repo, revision=revision, files_metadata=True, timeout=30).siblings or []
    return _Files(
        repo,
        {file.rfilename: file.size or 0 for file in listing},
        lambda file: system.open(f"{repo}/{file}", "rb", revision=revision),
        lambda: api.get_safetensors_metadata(repo, revision=revision),
    )


def _read(files: _Files, file: str | None, name: str) -> ModelFacts:
    file = file or _main_file(files)
    if file.endswith(".gguf"):
        parts = _gguf_parts(files, file)
        with files.open(parts[0]) as opened:
            return ModelFacts(_gguf_config(opened, name), sum(files.sizes[part] for part in parts), True, name)
    config = _json(files, file)
    if file != _CONFIG:
        return ModelFacts(config, None, False, name)  # the files beside it may belong to another model
    for side_file, method in _QUANTIZATION_FILES.items():
        if side_file in files.sizes and not config.get("quantization_config"):
            config["quantization_config"] = {"quant_method": method, **_json(files, side_file)}
    return ModelFacts(config, _safetensors_bytes(files, config), False, name)


def _main_file(files: _Files) -> str:
    ggufs = [file for file in sorted(files.sizes) if file.endswith(".gguf") and "mmproj" not in file]
    ggufs = [file for file in ggufs if not _GGUF_PART.fullmatch(file) or "-00001-of-" in file]
    has_other_weights = any(file.endswith((".safetensors", ".bin", _INDEX)) for file in files.sizes)
    if _CONFIG in files.sizes and (has_other_weights or not ggufs):
        return _CONFIG
    if not ggufs:
        raise InputError(f"{files.name} has no {_CONFIG} and no GGUF file. For an adapter, pass its base model.")
    if len(ggufs) > 1:
        raise InputError(f"{files.name} has several GGUF files. Add one to its name: {', '.join(ggufs[:30])}.")
    return ggufs[0]


def _gguf_parts(files: _Files, file: str) -> list[str]:
    parts = [file]
    if split := _GGUF_PART.fullmatch(file):
        numbers = range(1, max(int(split["parts"]), 1) + 1)
        parts = [f"{split['stem']}-{number:05}-of-{split['parts']}.gguf" for number in numbers]
    if missing := [part for part in parts if part not in files.sizes]:
        raise InputError(f"{files.name} has no {missing[0]}.")
    return parts


def _json(files: _Files, file: str) -> dict[str, Any]:
    content = None
    if files.sizes.get(file, 0) <= _LARGEST_JSON:
        with files.open(file) as opened:
            data = opened.read()
        with suppress(ValueError, RecursionError):
            content = json.loads(data)
    if not isinstance(content, dict):
        raise InputError(f"{file} in {files.name} is not a JSON object. Pass a model's folder, config or GGUF file.")
    return content


def _safetensors_bytes(files: _Files, config: dict[str, Any]) -> int | None:
    try:
        headers = files.headers()
    except _NO_HEADERS:
        # A clone without its large files still has the index.
        return _indexed_bytes(files, config) if _INDEX in files.sizes else None
    tensors = {name: tensor for file in headers.files_metadata.values() for name, tensor in file.tensors.items()}
    whole = whole_model(config)
    if is_tied(whole, language_model(whole)) and any("embed_tokens" in name or "wte" in name for name in tensors):
        # Some checkpoints store the tied matrix twice. It is loaded once.
        tensors = {name: tensor for name, tensor in tensors.items() if not name.endswith("lm_head.weight")}
    return sum(_served_bytes(name, tensor) for name, tensor in tensors.items()) or None


def _served_bytes(name: str, tensor: TensorInfo) -> int:
    if name.endswith(".bias") and len(tensor.shape) == 4:
        return 0  # an attention mask, saved by older models and never loaded
    if tensor.dtype in ("F32", "F64") and not _QUANTIZATION_SCALE.search(name):
        return tensor.parameter_count * HALF_BYTES
    return tensor.data_offsets[1] - tensor.data_offsets[0]


def _indexed_bytes(files: _Files, config: dict[str, Any]) -> int | None:
    metadata = _json(files, _INDEX).get("metadata")
    if not isinstance(metadata, dict) or not is_count(total := metadata.get("total_size", 0), most=1 << 50):
        return None
    whole = whole_model(config)
    sections = (whole, language_model(whole))
    dtypes = [section.text(key) for section in sections for key in ("dtype", "torch_dtype") if section.text(key)]
    if any(section.get("quantization_config") for section in sections):
        return total
    # The index counts bytes on disk, which say nothing of the served size unless the type is declared.
    return {"float32": total // 2, "float16": total, "bfloat16": total}.get(dtypes[0]) if dtypes else None


def _gguf_config(file: IO[bytes], name: str) -> dict[str, Any]:
    metadata = _metadata(file, name)
    architecture = str(metadata.get("general.architecture"))
    prefix = f"{architecture}."
    header = Fields({key.removeprefix(prefix): value for key, value in metadata.items() if key.startswith(prefix)})
    layer_count = header.count("block_count")
    if not 0 < layer_count <= MOST_LAYERS:
        raise InputError(f"{name} does not describe a language model. For a split model, pass its first file.")
    # The prefix keeps the defaults of a transformers type with the same name from applying.
    config = {"model_type": f"gguf:{architecture}", **_renamed(header, _COPIED)}
    config["num_hidden_layers"] = layer_count - header.count("nextn_predict_layers")
    if key_width := header.count("attention.key_length_mla"):
        config |= _renamed(header, _LATENT) | {"qk_nope_head_dim": key_width - header.count("rope.dimension_count")}
        config.pop("num_key_value_heads", None)
    if header.get("attention.causal") is False:
        config["keeps_no_cache"] = True
    if header.count("ssm.state_size"):
        return config | _state_space_layers(header, architecture, layer_count)
    return config | _sliding_layers(header, architecture)


def _metadata(file: IO[bytes], name: str) -> dict[str, Any]:
    # The parser opens a path, so it is given a copy of the start of the file.
    with tempfile.TemporaryDirectory() as folder:
        start = Path(folder, "start.gguf")
        for size in _READ_SIZES:
            with start.open("ab") as copy:
                copy.write(file.read(size))
            parser = GGUFParser(start)
            try:
                parser.parse()
            except (struct.error, UnicodeDecodeError):
                continue  # the header goes on past what has been read
            except (GGUFParseError, MemoryError, OverflowError, RecursionError):
                break
            return parser.metadata
    raise InputError(f"{name} is damaged, or is not a version 3 GGUF file.")


def _renamed(header: Fields, names: dict[str, str]) -> dict[str, Any]:
    return {field: header.get(key) for key, field in names.items() if header.get(key)}


def _state_space_layers(header: Fields, architecture: str, layer_count: int) -> dict[str, Any]:
    config = _renamed(header, _STATE_SPACE)
    kv_heads, interval = header.get("attention.head_count_kv"), header.count("full_attention_interval")
    if isinstance(kv_heads, list):
        attending = [index for index, heads in enumerate(kv_heads) if heads]
    elif interval or architecture == "qwen3next":
        attending = list(range((interval or 4) - 1, layer_count, interval or 4))
    elif header.get("attention.head_count"):
        return config | {"parallel_state_space": True}
    else:
        attending = []
    return config | {"state_space_by_default": True, "attn_layer_indices": attending}


def _sliding_layers(header: Fields, architecture: str) -> dict[str, Any]:
    window = header.count("attention.sliding_window")
    pattern = header.get("attention.sliding_window_pattern") or _FULL_ATTENTION_EVERY.get(architecture)
    if not (window and pattern):
        return {}
    config = {
        "sliding_window": window,
        **_renamed(
            header, {"attention.key_length_swa": "swa_head_dim", "attention.value_length_swa": "swa_v_head_dim"}
        ),
    }
    if isinstance(pattern, list):
        return config | {"layer_types": ["sliding_attention" if slides else "full_attention" for slides in pattern]}
    return config | {"sliding_window_pattern": pattern}
