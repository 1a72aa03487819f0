"""Gemini's bodies, and the jobs and result lines of the Gemini API and Vertex."""

from __future__ import annotations

import math
import re
from collections.abc import Mapping
from contextlib import suppress
from datetime import datetime
from typing import Any

import msgspec
from pydantic.alias_generators import to_camel

from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.requests import File, Request
from airflow_provider_llm._core.contract.results import Result, failure
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats import schemas
from airflow_provider_llm._formats.replies import answer, embedding, json_text, token_count

_TOP_LEVEL = ("safetySettings", "tools", "toolConfig", "cachedContent", "serviceTier")
PROVISIONING = "Service agents are being provisioned"  # a 400 that ends within minutes of a project's first use
# Errors in result lines carry gRPC codes. Those left out here can pass.
_HTTP_STATUSES = {3: 400, 5: 404, 7: 403, 8: 429, 9: 400, 11: 400, 16: 401}
_STATUSES = {
    "QUEUED": BatchStatus.QUEUED,
    "PENDING": BatchStatus.QUEUED,
    "RUNNING": BatchStatus.IN_PROGRESS,
    "PAUSED": BatchStatus.IN_PROGRESS,
    "UPDATING": BatchStatus.IN_PROGRESS,
    "CANCELLING": BatchStatus.CANCELLING,
    "SUCCEEDED": BatchStatus.COMPLETED,
    "PARTIALLY_SUCCEEDED": BatchStatus.PARTIALLY_COMPLETED,
    "FAILED": BatchStatus.FAILED,
    "CANCELLED": BatchStatus.CANCELLED,
    "EXPIRED": BatchStatus.EXPIRED,
}

_TYPES = ("string", "number", "integer", "boolean", "array", "object")


def settings(generation: Generation) -> dict[str, Any]:
    config: dict[str, Any] = {"maxOutputTokens": generation.max_tokens}
    body: dict[str, Any] = {"generationConfig": config}
    params: dict[str, Any] = generation.request_params
    for name, value in params.items():
        if name == "stop":
            config["stopSequences"] = [value] if isinstance(value, str) else value
        elif name in ("generationConfig", "generation_config"):
            config |= value
        else:  # the service takes snake case too
            (body if name in _TOP_LEVEL or to_camel(name) in _TOP_LEVEL else config)[name] = value
    if generation.output_schema:
        schema = schemas.closed(generation.output_schema, maps=True)
        config |= {"responseMimeType": "application/json", "responseJsonSchema": schema}
    return body


def job_settings(generation: Generation) -> dict[str, Any]:
    """Jobs are reported to garble answers under `responseJsonSchema`, and the service refuses both fields at once."""
    body = settings(generation)
    if generation.output_schema:
        config = body["generationConfig"]
        for name in ("responseJsonSchema", "response_json_schema", "responseSchema", "response_schema"):
            config.pop(name, None)
        if schema := response_schema(generation.output_schema):
            config["responseSchema"] = schema
    return body


def prompt(request: Request) -> dict[str, Any]:
    contents = [
        {"role": "user" if turn["role"] == "user" else "model", "parts": list(map(_part, turn["parts"]))}
        for turn in request.turns
    ]
    system = {"systemInstruction": {"parts": [{"text": request.system}]}} if request.system else {}
    return {"contents": contents, **system}


def _part(part: str | File) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    return {"inlineData": {"mimeType": part["media_type"], "data": part["data"]}}


def parse(body: dict[str, Any]) -> Result:
    usage = body.get("usageMetadata") or {}
    if "embedding" in body:
        return embedding(body, body["embedding"]["values"], body.get("tokenCount") or usage.get("promptTokenCount"))
    blocked = (body.get("promptFeedback") or {}).get("blockReason")
    candidate: Any = {"finishReason": "refusal"} if blocked else body["candidates"][0]
    parts = (candidate.get("content") or {}).get("parts") or []
    text = "".join([part["text"] for part in parts if part.get("text") and not part.get("thought")])
    text = text or next((json_text(p["functionCall"].get("args")) for p in parts if p.get("functionCall")), "")
    thoughts = token_count(usage.get("thoughtsTokenCount")) or 0
    output_tokens = (token_count(usage.get("candidatesTokenCount")) or 0) + thoughts
    input_tokens = token_count(usage.get("promptTokenCount", 0 if blocked else None))
    # What tools give back is billed as input, except where Google leaves it out of the total too.
    if input_tokens is not None and token_count(usage.get("totalTokenCount")) != input_tokens + output_tokens:
        input_tokens += token_count(usage.get("toolUsePromptTokenCount")) or 0
    result = answer(
        body,
        text,
        candidate.get("finishReason"),
        input_tokens,
        output_tokens if usage or blocked else None,
        model=body.get("modelVersion"),
        reasoned=any(part.get("thought") for part in parts),
        reasoning_tokens=thoughts,
        cache_read_tokens=usage.get("cachedContentTokenCount"),
        flex=usage.get("serviceTier") == "flex" or usage.get("trafficType") == "ON_DEMAND_FLEX",
    )
    if blocked:
        result.error, result.error_code = f"The prompt was blocked ({blocked}).", str(blocked)
    return result


def job(service: str, native: dict[str, Any], facts: dict[str, Any], **counts: int | None) -> Job:
    """The Gemini API keeps a job's `facts` inside an operation, while on Vertex they are the whole reply."""
    state = facts.get("state", "")
    return Job(
        id=native["name"],
        service=service,
        status=_STATUSES.get(re.sub("^(BATCH|JOB)_STATE_", "", state), BatchStatus.UNKNOWN),
        native_status=state,
        name=facts.get("displayName"),
        model=facts.get("model"),
        message=native.get("error", {}).get("message"),
        created_at=datetime.fromisoformat(facts["createTime"]) if "createTime" in facts else None,
        ended_at=datetime.fromisoformat(facts["endTime"]) if "endTime" in facts else None,
        native=native,
        **counts,
    )


class _GeminiResultLine(msgspec.Struct, gc=False):
    key: str | None = None
    metadata: dict[str, Any] | None = None  # holds the key when results come inline
    response: dict[str, Any] | None = None
    error: dict[str, Any] | None = None
    status: dict[str, Any] | str | None = None  # Vertex's place for an error


_decode_line = msgspec.json.Decoder(_GeminiResultLine).decode


def parse_line(line: bytes) -> Result:
    record = _decode_line(line)
    error = record.error or record.status or (record.response or {}).get("error")
    result = _error_result(error) if error else parse(record.response or {})
    key = record.key or (record.metadata or {}).get("key")
    result.id = None if key is None else str(key)
    return result


def _error_result(error: dict[str, Any] | str) -> Result:
    if PROVISIONING in str(error):
        return failure(f"{PROVISIONING} for this project, which takes a few minutes.", "provisioning", 503)
    if isinstance(error, str):
        with suppress(msgspec.MsgspecError):
            error = msgspec.json.decode(error, type=dict)
    if isinstance(error, str):
        return failure(error, "error", 400 if error.startswith("Bad Request") else None)
    code = error.get("code")
    status = code if isinstance(code, int) and code >= 400 else _HTTP_STATUSES.get(code or 0)
    return failure(error.get("message"), error.get("status") or code, status)


class _Inexpressible(Exception):
    pass


def response_schema(schema: Mapping[str, Any]) -> dict[str, Any] | None:
    """None if it holds a map, a tuple, mixed literals or a model that refers to itself."""
    closed = schemas.closed(schema, without=schemas.BOUNDS, maps=True)
    try:
        return None if schemas.depth(schema) == math.inf else _message(closed, closed.get("$defs", {}))
    except _Inexpressible:
        return None


def _message(node: Mapping[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    if "$ref" in node:
        return _message(definitions[node["$ref"].rpartition("/")[2]], definitions)
    message = _union(node["anyOf"], definitions) if "anyOf" in node else _typed(node, definitions)
    notes = " ".join(filter(None, (node.get("description"), message.get("description"))))
    return message | {"description": notes} if notes else message


def _union(choices: list[Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    messages = [_message(choice, definitions) for choice in choices if choice.get("type") != "null"]
    nullable = {"nullable": True} if len(messages) < len(choices) else {}
    return (messages[0] if len(messages) == 1 else {"anyOf": messages}) | nullable


def _typed(node: Mapping[str, Any], definitions: Mapping[str, Any]) -> dict[str, Any]:
    values = [value for value in node.get("enum", ()) if value is not None]
    all_text = bool(values) and all(isinstance(value, str) for value in values)
    kind = "string" if all_text else node.get("type")
    if kind not in _TYPES or "prefixItems" in node or (kind == "object" and not node.get("properties")):
        raise _Inexpressible
    message: dict[str, Any] = {"type": str(kind).upper()}
    if None in node.get("enum", ()):
        message["nullable"] = True
    # The service takes only texts that are not empty as choices, and only one format.
    if all_text and all(values):
        message["enum"] = values
    elif values:
        message["description"] = json_text({"enum": values})
    if node.get("format") == "date-time":
        message["format"] = "date-time"
    elif "format" in node:
        message["description"] = json_text({"format": node["format"]})
    if kind == "array":
        message["items"] = _message(node.get("items", {}), definitions)
    if kind == "object":
        properties = {name: _message(part, definitions) for name, part in node["properties"].items()}
        # Left to itself, the model writes the fields in alphabetical order.
        message |= {"properties": properties, "required": list(properties), "propertyOrdering": list(properties)}
    return message
