"""Sorts a service's refusals into the errors that the core acts on."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from airflow_provider_llm._core.contract.errors import (
    AccessError,
    Busy,
    InputError,
    LLMError,
    RowError,
    ServerError,
    TokenQuota,
    TooLarge,
    TransientError,
)
from airflow_provider_llm._formats.replies import MALFORMED

_TOKEN_QUOTA = re.compile(r"token_limit_exceeded|enqueued.tokens?|too many tokens|token quota", re.IGNORECASE)
_STATED_LIMIT = re.compile(r"limit:? (?:of |is )?(\d[\d,]*(?:\.\d+)?) ?([KMB]?)\b", re.IGNORECASE)
_FACTORS = {"": 1, "K": 10**3, "M": 10**6, "B": 10**9}
_JOB_QUOTA = re.compile(r"concurrent|too many (jobs|batches)|throttl|rate.limit", re.IGNORECASE)
_TOO_LARGE = re.compile(
    r"maximum_(input_file_size|requests)_exceeded|too_many_tasks"
    r"|(exceed|more than|maximum|too (many|large)).{0,80}\b(records|requests|size|bytes)\b"
    r"|\b(records|requests|size|bytes)\b.{0,80}(exceed|more than|maximum|too large)",
    re.IGNORECASE,
)
# A bare "try again" also ends messages about what the user must change first.
_SERVER_FAULT = re.compile(
    r"internal.?(server|error|failure)|(server|unexpected).?error|unavailable|try again (later|in )|being provisioned",
    re.IGNORECASE,
)

# Whoever answered gave up waiting for the model, which may have run. 520 to 527 are Cloudflare's.
_GAVE_UP = frozenset((408, 499, 502, 504, *range(520, 528)))
_NO_SUCH_MODEL = re.compile(
    r"model_not_found|DeploymentNotFound|OperationNotSupported|models?\b.{0,100}(not found|not exist|not supported)"
)


class Rejected(AccessError):
    """The service found fault with the call itself. In an on-demand call that may be the fault of one row."""

    def __init__(self, message: str, code: str, status: int) -> None:
        super().__init__(message)
        self.code = code
        self.status = status


@contextmanager
def row_level() -> Iterator[None]:
    """Around an on-demand call: a fault in what was sent, or in what came back, is its rows' alone."""
    try:
        yield
    except Rejected as error:
        if error.status in (400, 413, 422):
            raise RowError(str(error), error.code) from None
        raise
    except InputError:
        raise
    except MALFORMED:
        raise TransientError("The reply cannot be read.") from None


def passing_fault(status: int, message: str) -> TransientError | None:
    """The error for a status that another try may not meet. Its type says whether the call may have been billed."""
    if status in _GAVE_UP:
        return TransientError(message)
    return ServerError(message) if status >= 500 or status == 424 else None


def try_all(*steps: Callable[[], object]) -> None:
    """Runs every step, and then raises the first failure."""
    failures = []
    for step in steps:
        try:
            step()
        except LLMError as error:
            failures.append(error)
    if failures:
        raise failures[0]


def quota(message: str, retry_after: float | None = None) -> Busy:
    if not _TOKEN_QUOTA.search(message):
        return Busy(message, retry_after=retry_after)
    stated = _STATED_LIMIT.search(message)
    limit = round(float(stated[1].replace(",", "")) * _FACTORS[stated[2].upper()]) if stated else None
    error = TokenQuota(message, limit=limit)
    error.retry_after = retry_after
    return error


def cause_in(message: str | None) -> LLMError | None:
    """The cause that a failed job's message names. No service has codes for them all."""
    message = message or ""
    if _TOKEN_QUOTA.search(message) or _JOB_QUOTA.search(message):
        return quota(message)
    if _NO_SUCH_MODEL.search(message):
        return AccessError(message)
    if _TOO_LARGE.search(message) and "minimum" not in message.lower():
        return TooLarge(message)
    return TransientError(message) if _SERVER_FAULT.search(message) else None


def seconds_in(retry_after: str | None) -> float | None:
    """A Retry-After header, in either of its forms, capped at an hour."""
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    try:
        return min(Retry().parse_retry_after(retry_after), 3600.0) if retry_after else None
    except InvalidHeader:
        return min(float(retry_after), 3600.0) if re.fullmatch(r"\d+\.\d+", retry_after or "") else None  # type: ignore[arg-type]
