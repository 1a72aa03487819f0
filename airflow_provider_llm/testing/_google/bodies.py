"""The Gemini API's bodies for generating and for embedding."""

import base64
import math
import random
import re
from collections.abc import Collection
from functools import lru_cache
from typing import Any

from airflow_provider_llm.testing._calls import Answer, Json, Question, ServiceError, count_tokens

_GENERATE_FIELDS = {
    *("model", "contents", "systemInstruction", "generationConfig", "safetySettings"),
    *("tools", "toolConfig", "cachedContent", "serviceTier", "labels"),
}
_GENERATION_CONFIG_FIELDS = {
    *("maxOutputTokens", "temperature", "topP", "topK", "seed", "stopSequences", "candidateCount"),
    *("presencePenalty", "frequencyPenalty", "responseLogprobs", "logprobs", "thinkingConfig"),
    *("responseMimeType", "responseSchema", "responseJsonSchema", "responseFormat", "responseModalities"),
    *("mediaResolution", "speechConfig", "imageConfig", "enableEnhancedCivicAnswers"),
    *("enableAffectiveDialog", "translationConfig", "audioTranscriptionConfig"),
}
_SCHEMA_FIELDS = {
    *("type", "format", "title", "description", "nullable", "enum", "items", "minItems", "maxItems", "anyOf"),
    *("properties", "required", "propertyOrdering", "minProperties", "maxProperties", "minimum", "maximum"),
    *("minLength", "maxLength", "pattern", "example", "default"),
}
_TYPES = ("STRING", "NUMBER", "INTEGER", "BOOLEAN", "ARRAY", "OBJECT", "NULL")
_EMBED_FIELDS = {"model", "content", "taskType", "title", "outputDimensionality"}
_DEFAULT_DIMENSIONS = 8
_MAX_DIMENSIONS = 3072


@lru_cache(maxsize=256)
def _camel_case(name: str) -> str:
    return re.sub(r"_([a-z])", lambda match: match[1].upper(), name)


def fields(message: Any, known: Collection[str] | None = None) -> Json:
    """One level of a protobuf message, whose names may come in either case and whose nulls mean absence."""
    if not isinstance(message, dict):
        raise ServiceError(400, "Invalid JSON payload received. Expected an object.")
    for name in message:
        if known is not None and _camel_case(name) not in known:
            raise ServiceError(400, f'Invalid JSON payload received. Unknown name "{name}": Cannot find field.')
    return {_camel_case(name): value for name, value in message.items() if value is not None}


def repeated(value: Any) -> list[Any]:
    """Google takes a lone message for a list of one."""
    return value if isinstance(value, list) else [value]


def read_generate(body: Json, ignoring: Collection[str] = ()) -> Question:
    request = fields(body, _GENERATE_FIELDS)
    config = fields(request.get("generationConfig", {}), _GENERATION_CONFIG_FIELDS)
    question = Question([], max_tokens=config.get("maxOutputTokens"))
    if question.max_tokens is not None and (type(question.max_tokens) is not int or question.max_tokens < 1):
        raise ServiceError(400, "generation_config.max_output_tokens must be positive.")
    if "responseSchema" in config and "responseJsonSchema" in config:
        raise ServiceError(400, "response_schema must not be set when response_json_schema is set.")
    for name in config.keys() & {"responseSchema", "responseJsonSchema"}:
        if config.get("responseMimeType") not in ("application/json", "text/x.enum"):
            raise ServiceError(400, "Response_schema with a response mime type 'text/plain' is unsupported.")
        schema = _json_schema(config[name]) if name == "responseSchema" else config[name]
        question.schema = None if name in ignoring else schema
    fields(config.get("thinkingConfig", {}), ("includeThoughts", "thinkingBudget", "thinkingLevel"))
    if not request.get("contents"):
        raise ServiceError(400, "GenerateContentRequest.contents: contents is not specified")
    for content in repeated(request["contents"]):
        role = fields(content).get("role") or "user"
        if role not in ("user", "model"):
            raise ServiceError(400, "Please use a valid role: user, model.")
        question.turns.append(("user" if role == "user" else "assistant", _text(content, question)))
    if "systemInstruction" in request:
        question.system = _text(request["systemInstruction"], question)
    return question


def _json_schema(message: Any) -> Json:
    """A `Schema` message, which is a subset of OpenAPI's, as JSON Schema."""
    schema = fields(message, _SCHEMA_FIELDS)
    if "anyOf" in schema:
        schema["anyOf"] = [_json_schema(choice) for choice in schema["anyOf"]]
    elif (kind := str(schema.get("type")).upper()) not in _TYPES:
        raise ServiceError(400, f"Invalid value at 'generation_config.response_schema.type', \"{kind}\"")
    else:
        schema["type"] = kind.lower()
    if "enum" in schema and (schema.get("type") != "string" or not all(isinstance(v, str) for v in schema["enum"])):
        raise ServiceError(400, "response_schema.enum: only allowed for STRING type")
    if schema.get("type") == "object":
        if not schema.get("properties"):
            raise ServiceError(400, "response_schema.properties: should be non-empty for OBJECT type")
        # With no ordering, the model writes the fields in alphabetical order.
        order = schema.pop("propertyOrdering", None) or sorted(schema["properties"])
        schema["properties"] = {name: _json_schema(schema["properties"][name]) for name in order}
    if schema.get("type") == "array":
        if "items" not in schema:
            raise ServiceError(400, "response_schema.items: missing field.")
        schema["items"] = _json_schema(schema["items"])
    return {"anyOf": [schema, {"type": "null"}]} if schema.pop("nullable", False) else schema


def read_embed(body: Json) -> Question:
    request = fields(body, _EMBED_FIELDS)
    dimensions = request.get("outputDimensionality", _DEFAULT_DIMENSIONS)
    if type(dimensions) is not int or not 1 <= dimensions <= _MAX_DIMENSIONS:
        raise ServiceError(400, f"output_dimensionality must be from 1 to {_MAX_DIMENSIONS}.")
    question = Question([], wants_text=False)
    question.turns.append(("user", _text(request.get("content", {}), question)))
    if not question.prompt and not question.attachments:
        raise ServiceError(400, "EmbedContentRequest.content contains an empty Part.")
    return question


def _text(content: Any, question: Question) -> str:
    parts = fields(content, ("role", "parts")).get("parts")
    if not parts:
        raise ServiceError(400, "contents.parts must not be empty.")
    texts = []
    for part in map(fields, repeated(parts)):
        if isinstance(part.get("text"), str):
            texts.append(part["text"])
        elif "inlineData" in part:
            question.attachments.append(_attachment(part["inlineData"]))
        elif not part.keys() & {"fileData", "functionCall", "functionResponse"}:
            raise ServiceError(400, "parts.data: required oneof field 'data' must have one initialized field")
    return "\n".join(texts)


def _attachment(inline_data: Any) -> tuple[str, bytes]:
    blob = fields(inline_data, ("mimeType", "data"))
    try:
        # The SDK sends URL-safe base64; the service takes either alphabet.
        return blob["mimeType"], base64.b64decode(blob["data"].replace("-", "+").replace("_", "/"), validate=True)
    except (KeyError, AttributeError, ValueError) as error:
        raise ServiceError(400, "inline_data needs a mime_type and base64 data.") from error


def write_generate(body: Json, answer: Answer, model: str, *, block_prompts: bool) -> Json:
    reply = answer.reply
    thoughts = min(count_tokens(reply.reasoning or ""), answer.output_tokens)
    usage = {
        "promptTokenCount": answer.input_tokens,
        "candidatesTokenCount": answer.output_tokens - thoughts,
        "thoughtsTokenCount": thoughts,
        "totalTokenCount": answer.input_tokens + answer.output_tokens,
    }
    response: Json = {"usageMetadata": {name: count for name, count in usage.items() if count}, "modelVersion": model}
    if reply.finish == "refusal":
        if block_prompts:
            return response | {"promptFeedback": {"blockReason": "PROHIBITED_CONTENT"}}
        return response | {"candidates": [{"content": {"role": "model"}, "finishReason": "SAFETY", "index": 0}]}
    parts: list[Json] = [{"text": reply.text}] if reply.text else []
    if reply.reasoning and _includes_thoughts(body):
        parts.insert(0, {"text": reply.reasoning, "thought": True})
    content = {"role": "model", "parts": parts} if parts else {"role": "model"}
    reason = "MAX_TOKENS" if reply.finish == "length" else "STOP"
    return response | {"candidates": [{"content": content, "finishReason": reason, "index": 0}]}


def _includes_thoughts(body: Json) -> bool:
    config = fields(fields(body).get("generationConfig", {}))
    return bool(fields(config.get("thinkingConfig", {})).get("includeThoughts"))


def write_embedding(body: Json, question: Question) -> Json:
    """A unit vector that depends only on the text and the number of dimensions."""
    source = random.Random(question.prompt)
    values = [source.uniform(-1, 1) for _ in range(fields(body).get("outputDimensionality", _DEFAULT_DIMENSIONS))]
    length = math.hypot(*values)
    return {"values": [round(value / length, 8) for value in values]}
