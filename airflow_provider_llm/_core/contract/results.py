"""What came back for one request, and which of a service's refusals are surely about the row."""

from __future__ import annotations

import re
import struct
from collections.abc import Mapping, Sequence
from typing import Any

import msgspec

ROW_STATUSES = ("ok", "invalid", "truncated", "refused", "error", "skipped")
UNREADABLE_LINE = "unreadable_line"
PREDICTED = "predicted"  # a stored status. In the output such a row is ok, and marked
UNKNOWN_FINISH = "unknown_finish"
SERVER_CONTEXT = "server_context"  # too long for a context length that the user can raise
# Mending the account mends these, so they say nothing about the request.
ABOUT_THE_ACCOUNT = (401, 402, 403, 404)
_MAX_ERROR_CHARS = 2_000

_TOO_LONG_CODES = ("prompt_too_long", "context_length_exceeded", "exceed_context_size_error")
_CODES = frozenset(
    (
        *_TOO_LONG_CODES,
        *("413", "too_large", "request_too_large", "image_too_large", "image_file_too_large"),
        *("content_filter", "content_policy_violation", "responsibleaipolicyviolation", "invalid_prompt"),
        *("bad_file", "invalid_image", "invalid_image_format", "invalid_base64_image", "image_parse_error"),
    )
)
_TOO_LONG = (
    r"(prompt|input|text|message) (is )?too long|(^|: )too long\W*$",  # Anthropic, Bedrock, users' own servers
    r"maximum context length is \d|exceeds the context window|input tokens exceed the configured limit",  # OpenAI
    r"maximum input length is \d|'(messages|input)[^']*': string too long",
    r"too many input tokens|(prompt|inputText|texts/\d+|input request): expected maxLength",  # Bedrock
    r"input token count.{0,40}(exceeds the maximum|but model only supports)",  # Gemini
    r"longer than the (maximum model length|model's context)",  # vLLM, SGLang
    r"`inputs` must have less than \d|`inputs` tokens \+ `max_new_tokens` must be",  # TGI, TEI
    r"exceeds the available context size|input\b.{0,40}is too large to process",  # llama.cpp
    r"input length exceeds (the|maximum) context length",  # Ollama
    r"does not fit the server's context",  # our own words
)
_TOO_LARGE = (
    r"^HTTP 413\b|request entity too large|request payload size exceeds|received message larger than max",
    r"image exceeds (\d+ ?MB|max pixels)|image dimensions exceed max allowed size|maximum of \d+ PDF pages",
)
_FILTERED = (r"content management policy|blocked by (our )?content filter",)
_UNREADABLE = (
    r"could not process (image|PDF)|image does not match the provided media type",  # Anthropic, Bedrock
    r"PDF specified (was not valid|is password protected)",
    r"unable to process input image|provided image is not valid|document has no pages",  # Gemini
    r"you uploaded an unsupported image|cannot identify image file",  # OpenAI, Pillow
)
_THE_ROWS_OWN = re.compile("|".join((*_TOO_LONG, *_TOO_LARGE, *_FILTERED, *_UNREADABLE)), re.IGNORECASE)
# The same words also report what a higher tier or a lower max_tokens mends, and neither changes a request's key.
_MENDED_ELSEWHERE = re.compile(
    r"quota|billing|usage limit|rate.limit|per (min|day)|batch size"
    r"|max_(new_|completion_)?tokens|\b[1-9]\d* (in the completion|for the completion|output tokens)",
    re.IGNORECASE,
)


class Result(msgspec.Struct, kw_only=True, gc=False):
    """One result line. `status` is `ok`, `invalid`, `truncated`, `refused` or `error`."""

    id: str | None = None
    status: str
    text: str | None = None
    input_tokens: int | None = None
    output_tokens: int | None = None
    reasoning_tokens: int | None = None
    cache_read_tokens: int | None = None  # part of input_tokens
    cache_write_tokens: int | None = None  # part of input_tokens
    cache_write_1h_tokens: int | None = None  # the part of cache_write_tokens that is kept for an hour
    flex: bool = False  # the reply names the discounted tier
    error: str | None = None
    error_code: str | None = None
    http_status: int | None = None
    model: str | None = None
    embedding: list[float] | None = None
    body: Any = None

    @property
    def retryable(self) -> bool:
        """Whether this is an error that the same request may not meet again."""
        code = self.http_status
        return self.status == "error" and (code is None or code >= 500 or code in (408, 409, 424, 429))


def failed_rows(counts: Mapping[str, int]) -> tuple[int, int]:
    """From rows by status: how many failed, and how many were asked about."""
    asked = sum(counts.values()) - counts["skipped"]
    return asked - counts["ok"], asked


def failed_share(receipt: Mapping[str, Any]) -> float:
    """What max_failed_fraction is held against."""
    failed, asked = (count - receipt.get("remembered_failures", 0) for count in failed_rows(receipt["counts"]))
    # Or a retry, which finds only the failures left to do, would judge them alone.
    return failed and failed / (asked + receipt.get("earlier_rows", 0))


def failure(message: object, code: object, http_status: int | None = None, id: str | None = None) -> Result:
    return Result(
        id=id,
        status="error",
        error=str(message or "The service gave no reason.")[:_MAX_ERROR_CHARS],
        error_code=str(code or http_status or "error"),
        http_status=http_status,
    )


def too_long(code: str | None, message: str) -> bool:
    """Whether the request does not fit a context, alone or with the tokens that it asks for its answer."""
    return code in _TOO_LONG_CODES or bool(re.search("|".join(_TOO_LONG), message, re.IGNORECASE))


def about_the_row(code: str | None, message: str | None) -> bool:
    """Whether an error is surely the row's own: too long, too large, filtered, or an unreadable attachment.

    False for anything that we do not recognise, since trying again is free and a wrong memory lasts for good.
    """
    message = message or ""
    if _MENDED_ELSEWHERE.search(message):
        return False
    return (code or "").lower() in _CODES or bool(_THE_ROWS_OWN.search(message))


def as_float32(vector: Sequence[float]) -> bytes:
    return struct.pack(f"{len(vector)}f", *vector)
