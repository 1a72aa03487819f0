"""Bedrock's Converse bodies, and Nova's own, which differ only in where extra settings go."""

from __future__ import annotations

import base64
import zlib
from typing import Any

from airflow_provider_llm._core.contract.requests import File, Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats.replies import Block, answer_in, input_total

_INFERENCE_CONFIG = {
    "temperature": "temperature",
    "top_p": "topP",
    "topP": "topP",
    "stop": "stopSequences",
    "stop_sequences": "stopSequences",
    "stopSequences": "stopSequences",
}
_TOP_LEVEL = frozenset(
    ("guardrailConfig", "toolConfig", "outputConfig", "performanceConfig", "serviceTier", "requestMetadata")
) | {"additionalModelResponseFieldPaths", "promptVariables"}


def settings(generation: Generation, *, nova: bool = False) -> dict[str, Any]:
    """The part of a body that is the same for every row."""
    params: dict[str, Any] = dict(generation.request_params)
    config = {"maxTokens": generation.max_tokens, **params.pop("inferenceConfig", {})}
    extra = dict(params.pop("additionalModelRequestFields", {}))
    body = {"inferenceConfig": config}
    for name, value in params.items():
        if name in _INFERENCE_CONFIG:
            config[_INFERENCE_CONFIG[name]] = [value] if name == "stop" and isinstance(value, str) else value
        else:
            (body if nova or name in _TOP_LEVEL else extra)[name] = value
    if extra:
        body["additionalModelRequestFields"] = extra
    return {"schemaVersion": "messages-v1", **body} if nova else body


def prompt(request: Request) -> dict[str, Any]:
    messages = [{"role": turn["role"], "content": [_block(p) for p in turn["parts"]]} for turn in request.turns]
    return {"messages": messages, "system": [{"text": request.system}]} if request.system else {"messages": messages}


def _block(part: str | File) -> dict[str, Any]:
    if isinstance(part, str):
        return {"text": part}
    kind, _, file_format = part["media_type"].partition("/")
    file = {"format": file_format, "source": {"bytes": part["data"]}}
    if kind == "image":
        return {"image": file}
    # Documents in one request need names of their own.
    return {"document": {"name": f"document-{zlib.crc32(part['data'].encode()):08x}", **file}}


def with_raw_bytes(body: dict[str, Any]) -> dict[str, Any]:
    """A record holds files as base64, but boto3 wants them raw and encodes them itself."""
    for message in body.get("messages", []):
        for block in message["content"]:
            source = (block.get("image") or block.get("document") or {}).get("source", {})
            if isinstance(source.get("bytes"), str):
                source["bytes"] = base64.b64decode(source["bytes"])
    return body


def parse(body: dict[str, Any]) -> Result:
    if body.get("stopReason") in ("end_turn", None) and "message" not in (body["output"] or {}):
        raise ValueError("no answer in a known shape")
    blocks = map(_read_block, ((body["output"] or {}).get("message") or {}).get("content") or [])
    return answer_in(body, blocks, body.get("stopReason"), **_tokens(body.get("usage") or {}))


def _read_block(block: dict[str, Any]) -> tuple[Block, Any]:
    # Batch results spell out unused alternatives as null, so values are tested, not keys.
    if block.get("text"):
        return Block.TEXT, block["text"]
    if cited := block.get("citationsContent"):
        return Block.TEXT, "".join([part.get("text") or "" for part in cited.get("content") or []])
    if (call := block.get("toolUse")) and call.get("type") != "server_tool_use":
        return Block.CALL, call["input"]
    if call or block.get("toolResult"):
        return Block.STEP, None
    if block.get("reasoningContent"):
        return Block.REASONING, None
    return (Block.UNKNOWN, block) if any(block.values()) else (Block.TEXT, "")


def _tokens(usage: dict[str, Any]) -> dict[str, Any]:
    """The cache is counted beside `inputTokens`. Nova has other names for it, and a reply may hold both."""
    read = usage.get("cacheReadInputTokens") or usage.get("cacheReadInputTokenCount")
    written = usage.get("cacheWriteInputTokens") or usage.get("cacheWriteInputTokenCount")
    for_an_hour = [part["inputTokens"] for part in usage.get("cacheDetails") or () if part.get("ttl") == "1h"]
    return {
        "input_tokens": input_total(usage.get("inputTokens"), read, written),
        "output_tokens": usage.get("outputTokens"),
        "cache_read_tokens": read,
        "cache_write_tokens": written,
        "cache_write_1h_tokens": sum(for_an_hour) or None,
    }


def in_messages_terms(body: dict[str, Any]) -> dict[str, Any]:
    """The settings of a body for Claude, under the names that Anthropic gives them."""
    config, extra, output = (
        part if isinstance(part := body.get(name), dict) else {}
        for name in ("inferenceConfig", "additionalModelRequestFields", "outputConfig")
    )
    return {
        "max_tokens": config.get("maxTokens"),
        "temperature": config.get("temperature"),
        "top_p": config.get("topP"),
        "thinking": extra.get("reasoning_config"),
        "tools": body.get("toolConfig"),
        "output_config": {"format": output.get("textFormat")},
    } | extra
