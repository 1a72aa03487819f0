"""OpenAI's chat and embedding bodies, held to the rules that the service applies to them."""

import base64
import re
import struct
from collections.abc import Collection, Iterator
from functools import lru_cache
from typing import Any

import msgspec

from airflow_provider_llm.testing._calls import (
    Answer,
    Json,
    Question,
    ServiceError,
    count_tokens,
    referenced,
    unit_vector,
)
from airflow_provider_llm.testing._chat_bodies import BodyFormat, parse_openai_chat, tool_input, write_openai_chat

_FORBIDDEN = ("default", "oneOf", "allOf", "not", "if", "then", "else", "dependentRequired", "dependentSchemas")

CHAT = "/chat/completions"
EMBEDDINGS = "/embeddings"

_CHAT_KEYS = frozenset(
    {"messages", "model", "audio", "frequency_penalty", "function_call", "functions", "logit_bias", "logprobs"}
    | {"max_completion_tokens", "max_tokens", "metadata", "modalities", "moderation", "n", "parallel_tool_calls"}
    | {"prediction", "presence_penalty", "prompt_cache_key", "prompt_cache_options", "prompt_cache_retention"}
    | {"reasoning_effort", "response_format", "safety_identifier", "seed", "service_tier", "stop", "store", "stream"}
    | {"stream_options", "temperature", "tool_choice", "tools", "top_logprobs", "top_p", "user", "verbosity"}
    | {"web_search_options"}
)
_EMBEDDING_KEYS = ("input", "model", "dimensions", "encoding_format", "user")
_RANGES = {"temperature": (0, 2), "top_p": (0, 1), "frequency_penalty": (-2, 2), "presence_penalty": (-2, 2)}
_IMAGE_URL = re.compile(r"https?://|data:image/(png|jpeg|gif|webp);base64,")
_REASONING_MODEL = re.compile(r"o\d|gpt-[5-9]")
_SCHEMA_NAME = re.compile(r"[a-zA-Z0-9_-]{1,64}")
_DEFAULT_DIMENSIONS = 8
_MAX_DIMENSIONS = 3072
_MAX_INPUTS = 2048
_MAX_INPUT_TOKENS = 8192
_MAX_REQUEST_TOKENS = 300_000


@lru_cache(maxsize=64)
def _strict_problem(encoded: bytes) -> str | None:
    """The first reason why strict mode refuses a schema, if there is one."""
    schema = msgspec.json.decode(encoded)
    if schema.get("type") != "object" or "anyOf" in schema:
        return "schema must be a JSON Schema of 'type: \"object\"', without 'anyOf' at the top level."
    for path, node in _walk(schema, ()):
        if problem := _node_problem(node, schema):
            return f"In context={path}, {problem}."
    return None


def _walk(node: Any, path: tuple[str, ...]) -> Iterator[tuple[tuple[str, ...], Any]]:
    yield path, node
    for keyword in ("properties", "$defs", "definitions"):
        for name, child in node.get(keyword, {}).items():
            yield from _walk(child, (*path, keyword, name))
    for keyword in ("anyOf", "prefixItems"):
        for place, child in enumerate(node.get(keyword, ())):
            yield from _walk(child, (*path, keyword, str(place)))
    if "items" in node:
        yield from _walk(node["items"], (*path, "items"))


def _node_problem(node: Any, root: Json) -> str | None:
    if not isinstance(node, dict):
        return "schema must be an object"
    if "$ref" in node:
        if others := sorted(node.keys() - {"$ref"}):
            return f"$ref cannot have keywords {others}"
        return None if _resolves(node["$ref"], root) else f"reference {node['$ref']} was not found in the schema"
    for keyword in _FORBIDDEN:
        if keyword in node:
            return f"'{keyword}' is not permitted"
    if "type" not in node:
        return None if "anyOf" in node else "schema must have a 'type' key"
    kinds = node["type"] if isinstance(node["type"], list) else [node["type"]]
    if "array" in kinds and "items" not in node:
        return "array schema missing items"
    if "object" in kinds:
        if node.get("additionalProperties") is not False:
            return "'additionalProperties' is required to be supplied and to be false"
        if odd := sorted(node.get("properties", {}).keys() ^ set(node.get("required", ()))):
            return f"'required' must be an array of exactly the keys in properties. Check '{odd[0]}'"
    return None


def _resolves(reference: str, root: Json) -> bool:
    try:
        referenced(reference, root)
    except (KeyError, TypeError):
        return False
    return reference.partition("/")[0] == "#"


def invalid(message: str, code: str | None = None) -> ServiceError:
    return ServiceError(400, message, code)


def error_body(error: ServiceError) -> Json:
    usual = "invalid_request_error" if error.status < 500 else "server_error"
    kind, code = ("requests", error.code or "rate_limit_exceeded") if error.status == 429 else (usual, error.code)
    return {"error": {"message": error.message, "type": kind, "param": None, "code": code}}


def check_model(model: Any) -> str:
    if not isinstance(model, str) or not model:
        raise invalid("You must provide a model parameter.", "missing_required_parameter")
    if "no-such" in model:
        message = f"The model `{model}` does not exist or you do not have access to it."
        raise ServiceError(404, message, "model_not_found")
    return model


def allow_parameters(body: Json, allowed: Collection[str]) -> None:
    for key in body:
        if key not in allowed:
            raise invalid(f"Unknown parameter: '{key}'.", "unknown_parameter")


def read_questions(endpoint: str, body: Json) -> list[Question]:
    """One question for a chat request, and one for each input of an embedding request."""
    return [_CHAT_FORMAT.read(body)] if endpoint == CHAT else _read_embeddings(body)


def _parse_chat(body: Json) -> Question:
    allow_parameters(body, _CHAT_KEYS)
    body = {key: value for key, value in body.items() if value is not None}
    _check_settings(body)
    for message in body["messages"]:
        if isinstance(message["content"], list):
            for part in message["content"]:
                _check_part(part, message["role"])
    question = parse_openai_chat(body)
    if "response_format" in body:
        _check_response_format(body["response_format"], question)
    if isinstance(choice := body.get("tool_choice"), dict):
        functions = {tool["function"]["name"]: tool["function"] for tool in body["tools"]}
        question.forced_tool = choice["function"]["name"]
        question.schema = _checked_schema(functions[question.forced_tool], "parameters", "function")
    return question


def _check_settings(body: Json) -> None:
    if body.get("stream"):
        raise invalid("The stand-in does not stream.", "unsupported_value")
    if "max_tokens" in body and "max_completion_tokens" in body:
        message = "Setting 'max_tokens' and 'max_completion_tokens' at the same time is not supported."
        raise invalid(message, "invalid_parameter_combination")
    if "max_tokens" in body and _REASONING_MODEL.match(body["model"]):
        message = "'max_tokens' is not supported with this model. Use 'max_completion_tokens' instead."
        raise invalid(f"Unsupported parameter: {message}", "unsupported_parameter")
    for name, (low, high) in _RANGES.items():
        if not low <= body.get(name, low) <= high:
            raise invalid(f"Invalid '{name}': expected a value from {low} to {high}.", "invalid_value")


def _check_part(part: Json, role: str) -> None:
    kind = part["type"]
    if kind not in (("text", "image_url", "input_audio", "file") if role == "user" else ("text", "refusal")):
        raise invalid(f"Invalid value: a {role} message cannot hold a part of type '{kind}'.", "invalid_value")
    if kind == "image_url" and not _IMAGE_URL.match(part["image_url"]["url"]):
        raise invalid("You uploaded an unsupported image. Use png, jpeg, gif or webp.", "invalid_image_format")
    if kind == "file" and "file_id" not in part["file"]:
        if not part["file"].get("filename"):
            raise invalid("Missing required parameter: 'file.filename'.", "missing_required_parameter")
        if not part["file"]["file_data"].startswith("data:application/pdf;base64,"):
            raise invalid("Invalid file data: expected a base64 data URL of type application/pdf.", "invalid_value")


def _check_response_format(response_format: Json, question: Question) -> None:
    kind = response_format["type"]
    if kind == "json_schema":
        _checked_schema(response_format["json_schema"], "schema", "response_format")
    elif kind == "json_object":
        if not any("json" in text.lower() for text in (question.system or "", *(text for _, text in question.turns))):
            raise invalid("'messages' must contain the word 'json' to use 'response_format' of type 'json_object'.")
    elif kind != "text":
        raise invalid(f"Invalid value: '{kind}' is not a type of 'response_format'.", "invalid_value")


def _checked_schema(definition: Json, key: str, use: str) -> Json:
    name, schema = definition["name"], definition[key]
    if not _SCHEMA_NAME.fullmatch(name):
        raise invalid(f"Invalid {use} name: it must match '^{_SCHEMA_NAME.pattern}$'.", "invalid_value")
    if definition.get("strict") and (problem := _strict_problem(msgspec.json.encode(schema))):
        raise invalid(f"Invalid schema for {use} '{name}': {problem}")
    return schema


def write_chat(question: Question, answer: Answer, model: str) -> Json:
    reply = answer.reply
    body = write_openai_chat(question, answer, model)
    choice = body["choices"][0]
    if reply.finish == "refusal":
        choice["finish_reason"] = "stop"
        choice["message"].update(content=None, refusal=reply.text or "I'm sorry, I can't help with that.")
    elif tool_input(question, answer) is not None:
        function = {"name": question.forced_tool, "arguments": reply.text}
        choice["message"].update(content=None, tool_calls=[{"id": "call_1", "type": "function", "function": function}])
    body["usage"].update(
        prompt_tokens_details={"cached_tokens": 0},
        completion_tokens_details={"reasoning_tokens": count_tokens(reply.reasoning or "")},
    )
    return body


_CHAT_FORMAT = BodyFormat(_parse_chat, write_chat)


def _read_embeddings(body: Json) -> list[Question]:
    allow_parameters(body, _EMBEDDING_KEYS)
    texts: Any = body["input"] if isinstance(body.get("input"), list) else [body.get("input")]
    if not 1 <= len(texts) <= _MAX_INPUTS or not all(isinstance(text, str) and text for text in texts):
        raise invalid(f"'$.input' is invalid. Send a string, or 1 to {_MAX_INPUTS} of them, none empty.")
    dimensions = body.get("dimensions", _DEFAULT_DIMENSIONS)
    if type(dimensions) is not int or not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise invalid(f"Invalid 'dimensions': expected an integer from 1 to {_MAX_DIMENSIONS}.", "invalid_value")
    if body.get("encoding_format", "float") not in ("float", "base64"):
        raise invalid("Invalid 'encoding_format': expected 'float' or 'base64'.", "invalid_value")
    tokens = [count_tokens(text) for text in texts]
    if max(tokens) > _MAX_INPUT_TOKENS:
        raise invalid(f"This model's maximum context length is {_MAX_INPUT_TOKENS} tokens; you sent {max(tokens)}.")
    if sum(tokens) > _MAX_REQUEST_TOKENS:
        message = f"Requested {sum(tokens)} tokens, max {_MAX_REQUEST_TOKENS} tokens per request."
        raise invalid(message, "max_tokens_per_request")
    return [Question([("user", text)], wants_text=False) for text in texts]


def write_embeddings(questions: list[Question], body: Json) -> Json:
    tokens = sum(question.tokens for question in questions)
    return {
        "object": "list",
        "data": [
            {"object": "embedding", "index": index, "embedding": _embedding(question.prompt, body)}
            for index, question in enumerate(questions)
        ],
        "model": body["model"],
        "usage": {"prompt_tokens": tokens, "total_tokens": tokens},
    }


def _embedding(text: str, body: Json) -> list[float] | str:
    dimensions = body.get("dimensions", _DEFAULT_DIMENSIONS)
    # Both encodings pass through 32 bits, so that they give equal vectors.
    layout = f"<{dimensions}f"
    packed = struct.pack(layout, *unit_vector(text, dimensions))
    if body.get("encoding_format") == "base64":
        return base64.b64encode(packed).decode()
    return list(struct.unpack(layout, packed))
