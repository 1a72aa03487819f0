"""OpenAI's chat bodies, which most other servers also speak."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.requests import File, Message, Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats.replies import answer, token_count

# gpt-oss on Bedrock puts its reasoning in the text.
_INLINE_REASONING = re.compile(r"(?:\s*<reasoning>.*?(?:</reasoning>|\Z))+\s*", re.DOTALL)
_REASONING_FIELDS = ("reasoning", "reasoning_content", "reasoning_details", "thinking_blocks")


def settings(generation: Generation, max_tokens_name: str = "max_tokens") -> dict[str, Any]:
    return {max_tokens_name: generation.max_tokens, **generation.request_params}


def prompt(request: Request) -> dict[str, Any]:
    system = [{"role": "system", "content": request.system}] if request.system else []
    return {"messages": [*system, *map(_message, request.turns)]}


def _message(turn: Message) -> dict[str, Any]:
    match turn["parts"]:
        case [str(text)]:
            return {"role": turn["role"], "content": text}
    return {"role": turn["role"], "content": list(map(_part, turn["parts"]))}


def _part(part: str | File) -> dict[str, Any]:
    if isinstance(part, str):
        return {"type": "text", "text": part}
    url = f"data:{part['media_type']};base64,{part['data']}"
    if part["media_type"].startswith("image/"):
        return {"type": "image_url", "image_url": {"url": url}}
    return {"type": "file", "file": {"filename": "document.pdf", "file_data": url}}


def text_only(request: Request, model: str) -> dict[str, Any]:
    if request.files:
        raise InputError(f"{model} takes no attachments.")
    turns: list[Message] = [{"role": t["role"], "parts": ["\n\n".join(map(str, t["parts"]))]} for t in request.turns]
    return prompt(Request(request.id, request.system, turns))


def parse(body: dict[str, Any]) -> Result:
    choice, usage = body["choices"][0], body.get("usage") or {}
    if choice.get("finish_reason") in ("stop", None) and "message" not in choice and "text" not in choice:
        raise ValueError("no answer in a known shape")
    message = choice.get("message") or {}
    text = message.get("content") or choice.get("text") or ""
    reasoned = any(map(message.get, _REASONING_FIELDS))
    if isinstance(text, list):
        reasoned = reasoned or any(part.get("type") in ("thinking", "reasoning") for part in text)
        text = "".join([part["text"] for part in text if part.get("type") == "text"])
    if not text and message.get("tool_calls"):
        text = message["tool_calls"][0]["function"]["arguments"]
    if inline := _INLINE_REASONING.match(text):
        text = text[inline.end() :]
    refusal = message.get("refusal")
    return answer(
        body,
        refusal or text,
        "refusal" if refusal else choice.get("finish_reason") or choice.get("stop_reason"),
        model=body.get("model"),
        flex=body.get("service_tier") == "flex",
        reasoned=reasoned or bool(inline),
        **counts(usage, "prompt_tokens", "completion_tokens"),
    )


def counts(usage: Mapping[str, Any], input_name: str, output_name: str) -> dict[str, Any]:
    """Arguments for `answer`. The cache is part of the input, and reasoning part of the output."""
    input_tokens, output_tokens = token_count(usage.get(input_name)), token_count(usage.get(output_name))
    details = usage.get(f"{input_name}_details") or {}
    # After OpenAI's names come DeepSeek's, and those that gateways to Claude pass on.
    read = token_count(
        details.get("cached_tokens") or usage.get("prompt_cache_hit_tokens") or usage.get("cache_read_input_tokens")
    )
    written = token_count(details.get("cache_write_tokens") or usage.get("cache_creation_input_tokens"))
    if input_tokens is not None and output_tokens is not None:
        cache = (read or 0) + (written or 0)
        # Some servers count the cache or the reasoning beside the main counts, which only the total shows.
        beside = (token_count(usage.get("total_tokens")) or 0) - input_tokens - output_tokens
        if beside == cache or cache > input_tokens:
            input_tokens, beside = input_tokens + cache, beside - cache
        output_tokens += max(0, beside)
    return {
        "input_tokens": input_tokens,
        "output_tokens": output_tokens,
        "reasoning_tokens": (usage.get(f"{output_name}_details") or {}).get("reasoning_tokens"),
        "cache_read_tokens": read,
        "cache_write_tokens": written,
    }
