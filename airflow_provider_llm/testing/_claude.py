"""What Claude refuses in a request, on Anthropic's own API and on Bedrock."""

import re
import threading
from collections.abc import Iterator
from functools import lru_cache

import msgspec

from airflow_provider_llm.testing._calls import Json, Question, ServiceError, count_tokens
from airflow_provider_llm.testing._chat_bodies import ANTHROPIC_KEYS, BodyFormat, parse_anthropic, write_anthropic

_FIXED_SAMPLING = re.compile(r"claude-(opus-4-[78]|(opus|sonnet|haiku|fable|mythos)-5)")
_ONE_SAMPLING_SETTING = re.compile(r"claude-(opus|sonnet|haiku)-4-[156]")
_UNSUPPORTED_KEYWORDS = (
    *("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
    *("minLength", "maxLength", "maxItems", "oneOf", "minProperties", "maxProperties", "not"),
)
_STRING_FORMATS = ("date-time", "time", "date", "duration", "email", "hostname", "uri", "ipv4", "ipv6", "uuid")

_KEYS = ANTHROPIC_KEYS | {
    *("model", "stream", "cache_control", "container", "diagnostics"),
    *("inference_geo", "service_tier", "speed", "user_profile_id"),
}

_LEAST_TOKENS = 1024  # a shorter prefix is billed as plain input, with no error


def check_settings(model: str, settings: Json) -> None:
    if problem := next(_setting_problems(model, settings), None):
        raise ServiceError(400, problem)


def _setting_problems(model: str, settings: Json) -> Iterator[str]:
    thinking = settings.get("thinking") or {}
    has_budget = thinking.get("type") == "enabled"
    if _FIXED_SAMPLING.search(model):
        for name, default in (("temperature", 1), ("top_p", 1), ("top_k", None)):
            if settings.get(name) not in (None, default):
                yield f"`{name}` is deprecated for this model."
        if has_budget:
            yield '"thinking.type.enabled" is not supported for this model. Use "thinking.type.adaptive".'
    if _ONE_SAMPLING_SETTING.search(model) and None not in (settings.get("temperature"), settings.get("top_p")):
        yield "`temperature` and `top_p` cannot both be specified for this model. Please use only one."
    if has_budget:
        if thinking["budget_tokens"] < 1024:
            yield "thinking.enabled.budget_tokens: Input should be greater than or equal to 1024"
        if thinking["budget_tokens"] >= (settings.get("max_tokens") or float("inf")) and not settings.get("tools"):
            yield "`max_tokens` must be greater than `thinking.budget_tokens`."
        if settings.get("temperature") not in (None, 1):
            yield "`temperature` may only be set to 1 when thinking is enabled."


def check_schema(schema: Json) -> None:
    if problem := _schema_problem(msgspec.json.encode(schema)):
        raise ServiceError(400, f"output_config.format.schema: {problem}")


def check_complexity(schema: Json) -> None:
    if problem := _too_complex(schema):
        raise ServiceError(400, problem)


@lru_cache(maxsize=64)  # every request of a batch repeats the schema
def _schema_problem(encoded: bytes) -> str | None:
    schema = msgspec.json.decode(encoded)
    return next(_problems(schema, schema, ()), None) or _too_complex(schema)


def _too_complex(root: Json) -> str | None:
    fields = [
        (field, name in model.get("required", []))
        for model in (root, *root.get("$defs", {}).values())
        for name, field in model.get("properties", {}).items()
    ]
    if (unions := sum("anyOf" in field or isinstance(field.get("type"), list) for field, _ in fields)) > 16:
        return (
            f"Schemas contains too many parameters with union types ({unions} parameters with type arrays or anyOf). "
            "This causes exponential compilation cost. Reduce the number of nullable or union-typed parameters "
            "(limit: 16 parameters with unions)."
        )
    if (optional := sum(not required for _, required in fields)) > 24:
        return f"Schemas contains too many optional parameters ({optional})."
    return None


def _problems(schema: Json, root: Json, followed: tuple[str, ...]) -> Iterator[str]:
    if reference := schema.get("$ref"):
        if reference in followed:
            yield f"Recursive schemas are not supported: {reference} refers to itself"
            return
        target = root
        for step in reference.split("/")[1:]:
            target = target[step]
        yield from _problems(target, root, (*followed, reference))
    kind = schema.get("type")
    is_object = "object" in (kind if isinstance(kind, list) else [kind]) or "properties" in schema
    if is_object and schema.get("additionalProperties") is not False:
        yield "For 'object' type, 'additionalProperties' must be explicitly set to false"
    for keyword in _UNSUPPORTED_KEYWORDS:
        if keyword in schema:
            yield f"The property '{keyword}' is not supported"
    if schema.get("minItems", 0) > 1:
        yield "For 'array' type, 'minItems' values other than 0 or 1 are not supported"
    if "format" in schema and schema["format"] not in _STRING_FORMATS:
        yield f"For 'string' type, format '{schema['format']}' is not supported"
    children = [*schema.get("properties", {}).values(), schema.get("items")]
    for keyword in ("anyOf", "allOf", "prefixItems"):
        children += schema.get(keyword, [])
    for child in children:
        if isinstance(child, dict):
            yield from _problems(child, root, followed)


def require_model(model: str) -> None:
    if "no-such" in model:
        raise ServiceError(404, f"model: {model}")


def _parse(body: Json) -> Question:
    for key in body:
        if key not in _KEYS:
            raise ServiceError(400, f"{key}: Extra inputs are not permitted")
    for key in ("model", "max_tokens", "messages"):
        if body.get(key) is None:
            raise ServiceError(400, f"{key}: Field required")
    if body.get("stream"):
        raise ServiceError(400, "stream: Neither batches nor the stand-in's on-demand calls can stream")
    require_model(body["model"])
    if output_format := body.get("output_config", {}).get("format"):
        if output_format["type"] != "json_schema":
            raise ServiceError(400, "output_config.format.type: Input should be 'json_schema'")
        check_schema(output_format["schema"])
    check_settings(body["model"], body)
    return parse_anthropic(body)


MESSAGES = BodyFormat(_parse, write_anthropic)


class PromptCache:
    """`read_tokens` and `write_tokens` are parts of the bill's `input_tokens`."""

    def __init__(self) -> None:
        self.read_tokens = self.write_tokens = 0
        self._held: set[tuple[str, str]] = set()
        self._lock = threading.Lock()

    def charge(self, model: str, question: Question, body: Json, reply: Json) -> Json:
        """Moves a marked system text from the reply's input tokens to its cache counters."""
        blocks = body["system"] if isinstance(body.get("system"), list) and body["system"] else [{}]
        mark = blocks[-1].get("cache_control") or blocks[-1].get("cachePoint")
        system = question.system or ""
        if not mark or (tokens := count_tokens(system)) < _LEAST_TOKENS:
            return reply
        with self._lock:
            read, written = (tokens, 0) if (model, system) in self._held else (0, tokens)
            self._held.add((model, system))
            self.read_tokens += read
            self.write_tokens += written
        usage, ttl = reply["usage"], mark.get("ttl", "5m")
        usage["input_tokens" if "input_tokens" in usage else "inputTokens"] -= tokens
        if "input_tokens" in usage:
            by_ttl = {f"ephemeral_{kept}_input_tokens": written * (kept == ttl) for kept in ("5m", "1h")}
            usage.update(cache_read_input_tokens=read, cache_creation_input_tokens=written, cache_creation=by_ttl)
        elif "cacheReadInputTokenCount" in usage:
            usage.update(cacheReadInputTokenCount=read, cacheWriteInputTokenCount=written)
        else:
            by_ttl_list = [{"ttl": ttl, "inputTokens": written}] if written else []
            usage.update(cacheReadInputTokens=read, cacheWriteInputTokens=written, cacheDetails=by_ttl_list)
        return reply
