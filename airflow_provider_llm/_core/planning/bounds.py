"""The most that a request, and so a plan, can be billed for, read from its body in any service's form."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import msgspec
from pydantic.alias_generators import to_snake

from airflow_provider_llm._core.contract.backend import Backend, BatchBackend
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import MAX_TOKENS_NAMES
from airflow_provider_llm._core.planning.plan import Bounds, request_id

# Tokens that services add, and that no request shows.
_TEMPLATE_TOKENS = 128
_TURN_TOKENS = 8
_SCHEMA_TOKENS = 256
_TOOL_TOKENS = 1024

CACHE_WEIGHT = 2  # writing to a prompt cache costs up to twice the price of input

# Services take names in camel case too, so all names here are compared in snake case.
_snake = lru_cache(maxsize=1024)(to_snake)

_CONVERSATIONS = {"messages", "contents", "content", "input", "system", "system_instruction"}
_PROMPT_LISTS = {"prompt", "prompts", "inputs", "instances", "requests"}
_SETTING_GROUPS = {
    *("generation_config", "inference_config", "text_generation_config", "thinking_config", "performance_config"),
    *("additional_model_request_fields", "parameters", "sampling_params", "options", "extra_body", "thinking"),
}
_NEVER_READ_BY_THE_MODEL = {
    *("model", "anthropic_version", "schema_version", "metadata", "request_metadata", "user", "safety_settings"),
    *("stop", "stop_sequences", "logit_bias", "response_mime_type", "reasoning_effort", "encoding_format"),
}
_SCHEMAS = {"response_format", "output_config", "output_format", "response_schema", "response_json_schema"}
_CAPS = {*map(to_snake, MAX_TOKENS_NAMES), "max_tokens_to_sample", "n_predict", "num_predict"}
# A server that is sent messages may ignore a cap under any other name.
_CHAT_CAPS = {"max_tokens", "max_completion_tokens", "inference_config.max_tokens", "inference_config.max_new_tokens"}
_COPIES = {
    *("n", "best_of", "candidate_count", "num_return_sequences", "num_generations", "num_results", "n_cmpl"),
    *("num_completions", "sample_count", "number_of_images"),
}
_STORED_CONTEXT = {"previous_response_id", "conversation", "cached_content", "container", "prompt_variables"}
_SERVER_WORK = {
    *("web_search_options", "search_parameters", "enable_search", "mcp_servers", "data_sources", "plugins"),
    *("guardrail_config", "context_management"),
}
_OTHER_MODELS = {"models", "fallbacks"}
# The values of each setting that are billed at the list price or less.
_LIST_PRICED = {
    "service_tier": {"auto", "default", "standard", "standard_only", "flex", "unspecified"},
    "speed": {"standard"},
    "latency": {"standard"},
    "inference_geo": {"global"},
    "modalities": {"text"},
    "response_modalities": {"text"},
}
_OWN_TOOLS = {"function", "custom", "function_declarations", "tool_spec", "cache_point"}

_IMAGES = {"image", "image_url", "input_image"}
_DOCUMENTS = {"document", "file", "input_file"}
_RECORDINGS = {"audio", "audio_url", "input_audio", "video", "video_url", "input_video"}
_TEXTS = {"text", "input_text", "output_text", "refusal", "thinking", "redacted_thinking", "tool_use", "tool_result"}
_NESTED = {"content", "parts", "text", "tool_result", "function_response", "guard_content"}
_REFERENCES = {"url", "uri", "file_id", "file_url", "file_uri", "s3_location"}
_MEDIA_INPUTS = {"media_source", "single_embedding_params", "documents", "attachments"}
_BY_REFERENCE = "names a file by its address or id, so that its length is unknown"
_CACHE_MARKS = {"cache_control", "cache_point"}

# Where a batch line holds its body.
_BODY_KEYS = ("body", "params", "modelInput", "request")


@dataclass
class BodySize:
    """Reasons name a setting, and never a value, which may be a row's text."""

    image_tokens: int
    shown: int = 0  # input tokens at most: no tokenizer makes more than one token of a byte
    unseen: int = _TEMPLATE_TOKENS
    caps: dict[str, Any] = field(default_factory=dict)  # by their place in the body
    choices: int = 1
    prompts: int = 1
    beyond_cap: int = 0  # output tokens of one answer that its cap may not hold
    is_chat: bool = False
    writes_cache: bool = False
    unbounded: str | None = None
    surcharge: str | None = None

    @classmethod
    def of(cls, body: Mapping[str, Any], image_tokens: int) -> BodySize:
        size = cls(image_tokens, is_chat="messages" in body)
        size._settings(body, "")
        return size

    @property
    def weight(self) -> int:
        return CACHE_WEIGHT if self.writes_cache else 1

    @property
    def input_tokens(self) -> int:
        return (self.shown + self.unseen * self.prompts) * self.weight

    @property
    def cap(self) -> int | None:
        """The most tokens in one answer. Which of several caps a service obeys is not known."""
        caps = {place: _count(value) for place, value in self.caps.items() if value is not None}
        if not caps or None in caps.values() or (self.is_chat and not caps.keys() & _CHAT_CAPS):
            return None
        return max(filter(None, caps.values()))

    def _settings(self, settings: Mapping[str, Any], place: str) -> None:
        for key, value in settings.items():
            name = _snake(key)
            if name in _CAPS:
                self.caps[place + name] = value
            elif value is None or value is False or name in _NEVER_READ_BY_THE_MODEL:
                continue
            elif name in _SETTING_GROUPS and isinstance(value, dict):
                self._settings(value, f"{place}{name}.")
            elif name in _CONVERSATIONS:
                self._content(value)
            else:
                self._setting(name, value)
                self.shown += 0 if isinstance(value, int | float) else _bytes(value)

    def _setting(self, name: str, value: Any) -> None:
        if name in _COPIES:
            self.choices = max(self.choices, _count(value) or 1)
            if _count(value) is None:
                self.unbounded = f"sets {name} to something other than a positive whole number"
        elif name in _PROMPT_LISTS and isinstance(value, list):
            self.prompts = max(self.prompts, sum(not isinstance(item, int) for item in value))  # numbers are tokens
        elif name in _STORED_CONTEXT or (name == "prompt" and isinstance(value, dict)):
            self.unbounded = f"takes input that is stored at the service ({name})"
        elif name in _SERVER_WORK and value != []:
            self.unbounded = f"asks for work that the service bills apart ({name})"
        elif name in _OTHER_MODELS:
            self.unbounded = f"lets another model answer ({name})"
        elif name in ("tools", "functions", "tool_config"):
            self._tools(name, value.get("tools", []) if isinstance(value, dict) and name == "tool_config" else value)
        elif name in _SCHEMAS:
            self.unseen += _SCHEMA_TOKENS
        elif name == "thinking_budget":
            self.beyond_cap += _count(value) or 0
        elif name == "prediction":  # what the model rejects of it is billed as output
            self.beyond_cap += _bytes(value)
        elif name in _MEDIA_INPUTS and _refers(value):
            self.unbounded = _BY_REFERENCE
        elif name in _CACHE_MARKS:
            self.writes_cache = True
        elif name in _LIST_PRICED and not isinstance(value, int | float):
            chosen = value.values() if isinstance(value, dict) else value if isinstance(value, list) else [value]
            if not {str(choice).lower().removeprefix(f"{name}_") for choice in chosen} <= _LIST_PRICED[name]:
                self.surcharge = f"sets {name}, which can cost more than the list price"

    def _tools(self, name: str, tools: Any) -> None:
        self.unseen += _TOOL_TOKENS if tools else 0
        for tool in tools if isinstance(tools, list) else [tools]:
            if name == "functions" or not isinstance(tool, dict):
                continue
            keys = set(map(_snake, tool))
            self.writes_cache |= bool(keys & _CACHE_MARKS)
            kinds = {str(tool["type"])} if tool.get("type") else set() if "input_schema" in keys else keys
            if not kinds <= _OWN_TOOLS:
                self.unbounded = "has a tool that the service defines or runs, such as web search"

    def _content(self, node: Any) -> None:
        if isinstance(node, list):
            for item in node:
                self._content(item)
        elif isinstance(node, dict):
            self._block({_snake(key): value for key, value in node.items() if value is not None})
        else:
            self.shown += _bytes(node)

    def _block(self, block: dict[str, Any]) -> None:
        """A message, or one part of it."""
        stated = str(block.pop("type", "text"))
        kinds = {stated, *block}
        self.writes_cache |= bool(kinds & _CACHE_MARKS)
        if isinstance(media := block.get("inline_data") or block.get("file_data"), dict):
            family = str(media.get("mime_type") or media.get("mimeType")).partition("/")[0]
            kinds.add(family if family in ("image", "audio", "video") else "document")
        if kinds & _RECORDINGS:
            self.unbounded = "holds audio or video"
        elif kinds & _IMAGES:  # services scale an image down, wherever it comes from
            self.shown += self.image_tokens + _bytes(block.get("text", ""))
        elif kinds & _DOCUMENTS:
            if _refers(block):
                self.unbounded = _BY_REFERENCE
            self.shown += self.image_tokens + _bytes(block)  # pages are charged as text and as images
        elif stated not in _TEXTS:
            self.unbounded = "holds a kind of content whose cost is unknown"
        else:
            self.unseen += _TURN_TOKENS if block.pop("role", None) else 0
            for name, value in block.items():
                if name in _NESTED:
                    self._content(value)
                else:
                    self.shown += len(name) + _bytes(value)


def _caps_in(body: Mapping[str, Any]) -> dict[str, Any]:
    return BodySize.of({key: value for key, value in body.items() if key not in _CONVERSATIONS}, 0).caps


def _refers(node: Any) -> bool:
    if isinstance(node, list):
        return any(map(_refers, node))
    if isinstance(node, dict):
        return any((_snake(key) in _REFERENCES and value) or _refers(value) for key, value in node.items())
    return isinstance(node, str) and node.startswith(("http://", "https://", "s3://", "gs://"))


def _count(value: Any) -> int | None:
    """A positive whole number, which lenient servers also take as 8.0 or "8"."""
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        return None
    return int(number) if number >= 1 and number.is_integer() else None


def _bytes(value: Any) -> int:
    return len(value.encode() if isinstance(value, str) else msgspec.json.encode(value))


class Meter:
    def __init__(self, backend: Backend) -> None:
        self.has_raw_bodies = False
        self.own_output_tokens: int | None = 0  # of the bodies that bring their own cap
        self.weight = 1  # of a byte of text, which is more where it may be written to a cache
        self._least_weight = CACHE_WEIGHT
        self._backend = backend
        self._param_caps = _caps_in(backend.generation.request_params)
        self._answers = self._beyond_cap = 0
        self._unseen: int | None = None
        self._unbounded: str | None = None
        self._surcharge: str | None = None
        self._frames: dict[bool, int] = {}

    def bounds(self, longest_input: int) -> Bounds:
        return Bounds(
            answers=self._answers,
            beyond_cap=self._beyond_cap,
            longest_input=longest_input,
            unseen_tokens=self._unseen or 0,
            weight=self._least_weight,
            unbounded=self._unbounded,
            surcharge=self._surcharge,
        )

    def input_tokens(self, request: Request, encoded: bytes) -> int:
        """The most that the request can be billed as."""
        if isinstance(request.content, str):
            return self.around_text(request.system, request.content) + self.weight * len(request.content.encode())
        return self._measure(request, encoded)

    def around_text(self, system: str | None, text: str) -> int:
        """The tokens of a plain request apart from its text. All have one frame, so only the first is measured."""
        own = len(system.encode()) if system else 0
        if bool(system) not in self._frames:
            request = Request(request_id("", 0), system, text)
            whole = self._measure(request, self._backend.encode(request))
            self._frames[bool(system)] = max(whole - self.weight * (own + len(text.encode())), _TEMPLATE_TOKENS)
        return self._frames[bool(system)] + self.weight * own

    def _measure(self, request: Request, encoded: bytes) -> int:
        backend, body = self._backend, self._body(encoded)
        if body is None:  # a file, or a form
            size = BodySize(backend.max_image_tokens, shown=len(encoded))
        else:
            size = BodySize.of(body, backend.max_image_tokens)
            if isinstance(backend, BatchBackend) and _name(body.get("model")) not in ("", _name(backend.target.model)):
                size.unbounded = "names another model"
        self._count_output(request, size)
        self.weight, self._least_weight = max(self.weight, size.weight), min(self._least_weight, size.weight)
        self._unseen = min(size.unseen, self._unseen or size.unseen)
        self._unbounded, self._surcharge = self._unbounded or size.unbounded, self._surcharge or size.surcharge
        return size.input_tokens

    def _count_output(self, request: Request, size: BodySize) -> None:
        answers, users_caps, is_raw = size.choices * size.prompts, self._param_caps, False
        if isinstance(request.content, dict) and self._backend.dict_is_body:
            self.has_raw_bodies = is_raw = True
            users_caps = users_caps | _caps_in(request.content)
        # Some services add the task's own cap to a raw body too.
        if not is_raw or size.caps.keys() - users_caps.keys():
            self._answers = max(self._answers, answers)
            self._beyond_cap = max(self._beyond_cap, answers * size.beyond_cap)
        if size.cap is None and (is_raw or size.caps):
            self.own_output_tokens = None
        elif size.cap and self.own_output_tokens is not None and any(users_caps.values()):
            self.own_output_tokens = max(self.own_output_tokens, answers * (size.cap + size.beyond_cap))

    def _body(self, encoded: bytes) -> dict[str, Any] | None:
        try:
            sent = msgspec.json.decode(encoded, type=dict)
        except (msgspec.DecodeError, UnicodeDecodeError):
            return None
        if isinstance(self._backend, BatchBackend):
            return next((sent[key] for key in _BODY_KEYS if key in sent), sent)
        return sent


def _name(model: object) -> str:
    return str(model or "").rpartition("models/")[2]
