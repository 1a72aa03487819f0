"""The Anthropic Messages and OpenAI chat bodies, which several services carry, and what Claude refuses in them."""

import base64
import json
import re
import threading
from collections.abc import Callable, Collection, Iterable, Iterator
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

import msgspec

from airflow_provider_llm.testing._calls import Answer, Json, Question, ServiceError, count_tokens, referenced

ANTHROPIC_KEYS = frozenset(
    {"max_tokens", "messages", "system", "temperature", "top_p", "top_k", "stop_sequences"}
    | {"tools", "tool_choice", "thinking", "metadata", "output_config"}
)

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


@dataclass(frozen=True)
class BodyFormat:
    """How one family of models is asked, and how it answers."""

    parse: Callable[[Json], Question]
    write: Callable[[Question, Answer, str], Json]

    def read(self, body: Json) -> Question:
        try:
            question = self.parse(body)
        except KeyError as error:
            raise malformed(f"required key [{error.args[0]}] not found") from error
        except (TypeError, ValueError, AttributeError, IndexError) as error:
            raise malformed(f"a value has the wrong type or form ({error})") from error
        limit = question.max_tokens
        if limit is not None and (type(limit) is not int or limit < 1):
            raise malformed("the token limit must be a positive integer")
        return question


def malformed(reason: str) -> ServiceError:
    return ServiceError(400, f"Malformed input request: {reason}, please reformat your input and try again.")


def allow_keys(body: Json, allowed: Collection[str]) -> None:
    for key in body:
        if key not in allowed:
            raise malformed(f"extraneous key [{key}] is not permitted")


def require_text(text: Any) -> str:
    if not isinstance(text, str) or not text.strip():
        raise malformed("text must be a string that is not blank")
    return text


def check_roles(turns: Iterable[tuple[str, str]], allowed: Collection[str]) -> None:
    roles = {role for role, _ in turns}
    if unknown := roles.difference(allowed):
        raise malformed(f"the role [{unknown.pop()}] is not permitted in messages")
    if "user" not in roles:
        raise malformed("messages must include one from the user")


def tool_input(question: Question, answer: Answer) -> Json | None:
    """The reply as the arguments of the tool that the request forces, if it can be."""
    if question.forced_tool is None:
        return None
    try:
        arguments = json.loads(answer.reply.text)
    except ValueError:
        return None
    return arguments if isinstance(arguments, dict) else None


def parse_anthropic(body: Json) -> Question:
    question = Question([], max_tokens=body["max_tokens"])
    for message in body["messages"]:
        question.turns.append((message["role"], _anthropic_text(message["content"], question)))
    check_roles(question.turns, ("user", "assistant"))
    if body.get("system"):
        question.system = _anthropic_text(body["system"], question)
    if output_format := body.get("output_config", {}).get("format"):
        question.schema = output_format["schema"]
    elif name := body.get("tool_choice", {}).get("name"):
        question.forced_tool = name
        question.schema = {tool["name"]: tool for tool in body["tools"]}[name]["input_schema"]
    return question


def _anthropic_text(content: str | list[Json], question: Question) -> str:
    if isinstance(content, str):
        return require_text(content)
    texts = []
    for block in content:
        if block["type"] == "text":
            texts.append(require_text(block["text"]))
        elif block["type"] in ("image", "document") and "data" in (source := block["source"]):
            data = source["data"]
            raw = base64.b64decode(data, validate=True) if source["type"] == "base64" else data.encode()
            question.attachments.append((source["media_type"], raw))
    return "\n".join(texts)


def write_anthropic(question: Question, answer: Answer, model: str) -> Json:
    reply = answer.reply
    stop_reason = {"stop": "end_turn", "length": "max_tokens", "refusal": "refusal"}[reply.finish]
    content: list[Json] = []
    if reply.reasoning:
        content.append({"type": "thinking", "thinking": reply.reasoning, "signature": "c3RhbmQtaW4="})
    if (arguments := tool_input(question, answer)) is not None:
        content.append({"type": "tool_use", "id": "toolu_1", "name": question.forced_tool, "input": arguments})
        stop_reason = "tool_use" if reply.finish == "stop" else stop_reason
    elif reply.text:
        content.append({"type": "text", "text": reply.text})
    return {
        "id": "msg_standin",
        "type": "message",
        "role": "assistant",
        "model": model,
        "content": content,
        "stop_reason": stop_reason,
        "stop_sequence": None,
        "usage": {"input_tokens": answer.input_tokens, "output_tokens": answer.output_tokens},
    }


def parse_openai_chat(body: Json) -> Question:
    question = Question([], max_tokens=body.get("max_completion_tokens", body.get("max_tokens")))
    instructions = []
    for message in body["messages"]:
        text = _openai_text(message["content"], question)
        if message["role"] in ("system", "developer"):
            instructions.append(text)
        else:
            question.turns.append((message["role"], text))
    check_roles(question.turns, ("user", "assistant", "tool"))
    question.system = "\n".join(instructions) or None
    if body.get("response_format", {}).get("type") == "json_schema":
        question.schema = body["response_format"]["json_schema"]["schema"]
    return question


def _openai_text(content: str | list[Json] | None, question: Question) -> str:
    if content is None or isinstance(content, str):
        return content or ""
    texts = []
    for part in content:
        if part["type"] == "text":
            texts.append(part["text"])
            continue
        url = part.get("image_url", {}).get("url") or part.get("file", {}).get("file_data", "")
        if url.startswith("data:"):
            media_type, data = url.removeprefix("data:").split(";base64,")
            question.attachments.append((media_type, base64.b64decode(data, validate=True)))
    return "\n".join(texts)


def write_openai_chat(question: Question, answer: Answer, model: str) -> Json:
    reply = answer.reply
    return {
        "id": "chatcmpl-standin",
        "object": "chat.completion",
        "created": 0,
        "model": model,
        "choices": [
            {
                "index": 0,
                "message": {"role": "assistant", "content": reply.text, "refusal": None},
                "finish_reason": "content_filter" if reply.finish == "refusal" else reply.finish,
            }
        ],
        "usage": {
            "prompt_tokens": answer.input_tokens,
            "completion_tokens": answer.output_tokens,
            "total_tokens": answer.input_tokens + answer.output_tokens,
        },
    }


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
        yield from _problems(referenced(reference, root), root, (*followed, reference))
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
