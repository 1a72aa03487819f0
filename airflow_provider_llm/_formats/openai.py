"""OpenAI's bodies and result lines for each task, which most other servers also speak."""

from __future__ import annotations

import re
from array import array
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import msgspec

from airflow_provider_llm._core.contract.errors import AccessError, RowError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result, failure
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats import openai_chat, schemas
from airflow_provider_llm._formats.replies import answer, embedding, embeddings, float32s, mark_as_cut, was_cut

_PATHS = {"chat": "/chat/completions", "completion": "/completions", "embedding": "/embeddings"}

# A prompt that a filter blocks comes back as an error, but is a refusal.
_FILTER_CODES = ("content_filter", "content_policy_violation", "ResponsibleAIPolicyViolation")
# So does a cut-off, when a model has spent its tokens before it could write anything.
_CUT_OFF = re.compile(r"Could not finish the \w+ because max_tokens|try again with higher max_(completion_)?tokens")
_ABOUT_BASE64 = re.compile(r"encoding.?format|base64", re.IGNORECASE)
# Any other setting, such as output_dtype, may change what the bytes in base64 mean.
_KEEP_FLOAT32 = {"model", "input", "dimensions", "user", "truncate", "truncate_prompt_tokens"}
_PASSING_CODES = ("batch_expired", "batch_cancelled", "request_timeout", "server_error", "rate_limit_exceeded")


class OpenAIBodies:
    def __init__(self, generation: Generation, max_tokens_name: str) -> None:
        self._generation, self._max_tokens_name = generation, max_tokens_name
        self._embedding = generation.task == "embedding"
        self.cuts_on_request = any(map(generation.request_params.get, ("truncate_prompt_tokens", "truncate")))
        self.path = _PATHS[generation.task]
        self.takes_many_rows = self._embedding and not generation.prepared
        self._has_base64 = True

    def build(self, requests: Sequence[Request], model: str) -> dict[str, Any]:
        first = requests[0]
        if isinstance(first.content, dict) and (self._generation.prepared or not self._embedding):
            return self._generation.request_params | first.content | {"model": model}
        if self._embedding:
            texts = [request.text for request in requests]
            return self._generation.request_params | {"model": model, "input": texts if texts[1:] else texts[0]}
        prompt = openai_chat.prompt(first) if self._generation.task == "chat" else {"prompt": first.text}
        return self._settings | prompt | {"model": model}

    def in_base64(self, post: Callable[[dict[str, Any]], Any], body: dict[str, Any], rows: int) -> Any:
        """Asks for the vectors of several rows in base64, which is far cheaper to read, unless the server lacks it.

        A server that refuses it in other words has its calls halved, down to single rows.
        """
        if rows > 1 and self._has_base64 and body.keys() <= _KEEP_FLOAT32:
            try:
                return post(body | {"encoding_format": "base64"})
            except AccessError as error:
                if not _ABOUT_BASE64.search(str(error)):
                    raise
                self._has_base64 = False
        return post(body)

    def parse(self, body: Any, requests: Sequence[Request]) -> list[Result]:
        if body.get("error"):
            return [error_result(body, None) for _ in requests]
        cut = not self.cuts_on_request and was_cut(requests, body, embedding=self._embedding)
        if len(requests) > 1:
            if cut:  # they are then sent apart, which shows whose it was
                raise RowError("The server cut an input to fit its context.", SERVER_CONTEXT)
            return embeddings(_vectors(body), requests, _tokens(body), body.get("model"))
        result = parse_body(body)
        if cut:
            mark_as_cut(result, body)
        return [result]

    def schema_settings(self, schema: dict[str, Any]) -> dict[str, Any]:
        return schemas.response_format(schema)

    @cached_property
    def _settings(self) -> dict[str, Any]:
        settings, schema = openai_chat.settings(self._generation, self._max_tokens_name), self._generation.output_schema
        return settings | self.schema_settings(schema) if schema else settings


class _LineResponse(msgspec.Struct, gc=False):
    status_code: int | None = None
    body: dict[str, Any] | None = None


class _OpenAIResultLine(msgspec.Struct, gc=False):
    custom_id: str | None = None
    response: _LineResponse | None = None
    error: dict[str, Any] | str | None = None


_decode_line = msgspec.json.Decoder(_OpenAIResultLine).decode


def parse_line(line: bytes) -> Result:
    record = _decode_line(line)
    response = record.response or _LineResponse()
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
    # A request made elsewhere may hold many inputs. The other vectors are in `body`.
    first, *_ = _vectors(body)
    vector = array("f", float32s(first)).tolist() if isinstance(first, str) else first
    return embedding(body, vector, _tokens(body), body.get("model"))


def _vectors(body: dict[str, Any]) -> list[Any]:
    return [item["embedding"] for item in sorted(body["data"], key=lambda item: item.get("index", 0))]


def _tokens(body: dict[str, Any]) -> Any:
    return (body.get("usage") or {}).get("prompt_tokens")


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
        flex=body.get("service_tier") == "flex",
        reasoned=len(said) < len(items),
        **openai_chat.counts(usage, "input_tokens", "output_tokens"),
    )
