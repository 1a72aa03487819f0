"""Result lines in OpenAI's batch format, which Azure, Groq and vLLM also write."""

from __future__ import annotations

import base64
import re
from array import array
from typing import Any

import msgspec

from airflow_provider_llm._core.contract.results import Result, failure
from airflow_provider_llm._formats import openai_chat, openai_usage
from airflow_provider_llm._formats.replies import answer, embedding

# A prompt that a filter blocks comes back as an error, but is a refusal.
_FILTER_CODES = ("content_filter", "content_policy_violation", "ResponsibleAIPolicyViolation")
# So does a cut-off, when a model has spent its tokens before it could write anything.
_CUT_OFF = re.compile(r"Could not finish the \w+ because max_tokens|try again with higher max_(completion_)?tokens")
_PASSING_CODES = ("batch_expired", "batch_cancelled", "request_timeout", "server_error", "rate_limit_exceeded")


class _Response(msgspec.Struct, gc=False):
    status_code: int | None = None
    body: dict[str, Any] | None = None


class _Line(msgspec.Struct, gc=False):
    custom_id: str | None = None
    response: _Response | None = None
    error: dict[str, Any] | str | None = None


_decode_line = msgspec.json.Decoder(_Line).decode


def parse_line(line: bytes) -> Result:
    record = _decode_line(line)
    response = record.response or _Response()
    status, body = response.status_code, response.body or {}
    if record.error or body.get("error") or (status or 200) >= 400:
        result = error_result(record.error or body, None if status == 200 else status)
    else:
        result = parse_body(body)
    result.id = record.custom_id
    return result


def error_result(error: Any, status: int | None) -> Result:
    # vLLM wraps the error once more, and Azure wraps it inside the message.
    while isinstance(error, dict) and isinstance(inner := error.get("error") or error.get("message"), dict):
        error = inner
    details = error if isinstance(error, dict) else {"message": error}
    code = details.get("code") or details.get("type")
    if not status and code not in _PASSING_CODES:
        status = code if isinstance(code, int) else 400 if "invalid" in str(code) else None
    result = failure(details.get("message") or details.get("error"), code, status)
    if code in _FILTER_CODES:
        result.status, result.input_tokens, result.output_tokens = "refused", 0, 0
    elif _CUT_OFF.search(result.error or ""):
        result.status, result.error_code, result.input_tokens, result.output_tokens = "truncated", "max_tokens", 0, 0
    return result


def parse_body(body: dict[str, Any]) -> Result:
    if "choices" in body:
        return openai_chat.parse(body)
    if isinstance(body.get("output", {}), list | None):
        return _parse_response(body)
    return embeddings(body, [1] * len(body["data"]))[0] if len(body["data"]) == 1 else _several_vectors(body)


def embeddings(body: dict[str, Any], weights: list[int]) -> list[Result]:
    """A result for each input. The call has one count of tokens, which is shared out by `weights`."""
    items = sorted(body["data"], key=lambda item: item.get("index", 0))
    tokens, weight = (body.get("usage") or {}).get("prompt_tokens"), sum(weights)
    tokens = tokens if (tokens or 0) >= len(weights) else None
    results: list[Result] = []
    for item, share in zip(items, weights, strict=True):
        vector = item["embedding"]
        # Each gets at least one, since a count of nothing is an unknown one.
        later = len(weights) - len(results) - 1
        own = None if tokens is None else min(max(1, tokens * share // weight), tokens - later)
        vector = array("f", base64.b64decode(vector)).tolist() if isinstance(vector, str) else vector
        results.append(embedding(body, vector, own, body.get("model")))
        tokens, weight = tokens and tokens - (own or 0), weight - share
    return results


def _several_vectors(body: dict[str, Any]) -> Result:
    """A request made elsewhere may hold many inputs. Their vectors are in `body`."""
    tokens = (body.get("usage") or {}).get("prompt_tokens")
    return embedding(body, body["data"][0]["embedding"], tokens, body.get("model"))


def _parse_response(body: dict[str, Any]) -> Result:
    """The Responses API."""
    items, usage = body["output"] or [], body.get("usage") or {}
    said = [item for item in items if item.get("type") != "reasoning" and item.get("phase") != "commentary"]
    parts = [part for item in said if item.get("type") == "message" for part in item["content"]]
    refusal = "".join([part["refusal"] for part in parts if part.get("type") == "refusal"])
    text = "".join([part["text"] for part in parts if part.get("type") == "output_text"])
    text = text or next((item["arguments"] for item in items if item.get("type") == "function_call"), "")
    return answer(
        body,
        refusal or text,
        "refusal" if refusal else (body.get("incomplete_details") or {}).get("reason") or body.get("status"),
        model=body.get("model"),
        reasoned=len(said) < len(items),
        **openai_usage.counts(usage, "input_tokens", "output_tokens"),
    )
