"""What came back for one request."""

from __future__ import annotations

from collections.abc import Mapping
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
