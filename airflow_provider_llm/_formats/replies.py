"""What the parsers of all response bodies share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from typing import IO, Any

import msgspec

from airflow_provider_llm._core.answers.reasoning import ONLY_REASONING
from airflow_provider_llm._core.contract.results import UNKNOWN_FINISH, UNREADABLE_LINE, Result, failure
from airflow_provider_llm._core.storage.lines import MAX_LINE_BYTES, numbered_lines

# What a body of the wrong shape makes a parser raise.
MALFORMED = (msgspec.MsgspecError, ValueError, TypeError, LookupError, AttributeError, ArithmeticError, RecursionError)

ACCOUNT_DISABLED = "PUP_LIMITED_DISABLED"
# Vendors' words for why a model stopped, in lower case. They do not collide, so one table serves all.
_FINISHES = {
    **dict.fromkeys(("stop", "end_turn", "stop_sequence", "eos_token", "eos", "tool_use", "tool_calls"), "ok"),
    **dict.fromkeys(("function_call", "finish", "complete", "completed", "stop_criteria_met"), "ok"),
    **dict.fromkeys(("length", "max_tokens", "max_output_tokens", "model_length"), "truncated"),
    **dict.fromkeys(("model_context_window_exceeded", "pause_turn", "incomplete", "error_limit"), "truncated"),
    **dict.fromkeys(("continuation", "repetition"), "truncated"),
    **dict.fromkeys(
        ("refusal", "content_filter", "content_filtered", "guardrail_intervened", "error_toxic"), "refused"
    ),
    **dict.fromkeys(("safety", "recitation", "blocklist", "prohibited_content", "spii", "language"), "refused"),
    **dict.fromkeys(("image_safety", "image_prohibited_content", "image_recitation", "model_armor"), "refused"),
    "escalation": "refused",
    **dict.fromkeys(("malformed_model_output", "malformed_tool_use", "malformed_function_call"), "error"),
    **dict.fromkeys(("schema_enforcement_failed", "malformed_response", ACCOUNT_DISABLED.lower()), "error"),
    **dict.fromkeys(("error", "abort", "other", "unexpected_tool_call", "too_many_tool_calls", "failed"), "error"),
}
_EXPLANATIONS = {
    "truncated": "The answer was cut off ({}). A higher max_tokens sends these rows again.",
    "refused": "The model or a filter refused ({}).",
    "error": "The model stopped on a fault ({}).",
    "repetition": "The server cut the answer off, because the model was repeating itself ({}).",
    ACCOUNT_DISABLED.lower(): "Google has limited the account under its Prohibited Use Policy ({}). Appeal to Google.",
}
_REPLY_KEYS = ("response", "modelOutput", "result", "predictions")
_ID_IN_DAMAGED_LINE = re.compile(rb'"(?:recordId|custom_id|key)"\s*:\s*"([\w.-]{1,200})"')


def answer(
    body: Any,
    text: str,
    finish: str | None,
    input_tokens: int | None,
    output_tokens: int | None,
    *,
    model: str | None = None,
    reasoned: bool = False,
    reasoning_tokens: int | None = None,
    cache_read_tokens: int | None = None,
    cache_write_tokens: int | None = None,
    cache_write_1h_tokens: int | None = None,
) -> Result:
    """A reply from a model that ran. It is `ok` only if the service says that the model finished."""
    if not isinstance(text, str) or not isinstance(model, str | None):
        raise TypeError("not text")
    status = _FINISHES.get((finish or "").lower())
    read, written = token_count(input_tokens), token_count(output_tokens)
    result = Result(
        status="ok",
        text=text,
        # Some servers fill in zeros where they do not count.
        input_tokens=read if status == "refused" and not text else read or None,
        output_tokens=(written or None) if text or reasoned else written,
        reasoning_tokens=token_count(reasoning_tokens),
        cache_read_tokens=token_count(cache_read_tokens),
        cache_write_tokens=token_count(cache_write_tokens),
        cache_write_1h_tokens=token_count(cache_write_1h_tokens),
        model=model,
        body=body,
    )
    if status is None:
        # A server that gives no reason would give none in another round either.
        result.status, result.error_code = "error" if finish else "truncated", UNKNOWN_FINISH
        result.error = f"The service does not say that the model finished (reason: {str(finish)[:40]})."
    elif status != "ok":
        result.status, result.error_code = status, finish
        result.error = _EXPLANATIONS.get(str(finish).lower(), _EXPLANATIONS[status]).format(finish)
        if finish == ACCOUNT_DISABLED:
            result.http_status = 403
    elif reasoned and not text.strip():
        result.status, result.error_code = "invalid", "no_answer"
        result.error = ONLY_REASONING
    return result


def embedding(body: Any, vector: Any, input_tokens: int | None, model: Any = None) -> Result:
    return Result(
        status="ok",
        embedding=msgspec.convert(vector, list[float]),
        input_tokens=token_count(input_tokens) or None,
        output_tokens=0,
        model=msgspec.convert(model, str | None),
        body=body,
    )


def token_count(value: Any) -> int | None:
    if value is None or int(value) < 0:
        return None
    if int(value) >= 1 << 40:
        raise ValueError("not a count of tokens")
    return int(value)


def json_text(value: Any) -> str:
    return msgspec.json.encode(value).decode()


def read_results(stream: IO[bytes], name: str, parse_line: Callable[[bytes], Result]) -> Iterator[Result]:
    """A line that does not parse becomes an error that gives its place, and costs no other line."""
    for number, line in numbered_lines(stream):
        if line is None:
            yield failure(f"{name}, line {number} is longer than {MAX_LINE_BYTES:,} bytes.", UNREADABLE_LINE)
            continue
        try:
            yield parse_line(line)
        except MALFORMED:
            found = _ID_IN_DAMAGED_LINE.search(line)
            id_ = found[1].decode() if found else None
            result = failure(f"{name}, line {number} is not a result that can be read.", UNREADABLE_LINE, id=id_)
            result.text = _reply_in(line)
            yield result


def _reply_in(line: bytes) -> str | None:
    """The reply alone, since the rest of a line may repeat the prompt."""
    try:
        record = msgspec.json.decode(line)
        return next((json_text(record[key]) for key in _REPLY_KEYS if record.get(key)), None)
    except MALFORMED:
        return None
