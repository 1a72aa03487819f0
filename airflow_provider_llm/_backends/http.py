"""What all services that speak HTTP share, and which error of ours each refusal is."""

from __future__ import annotations

import logging
import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from types import ModuleType
from typing import Any
from urllib.parse import urlsplit

import msgspec

from airflow_provider_llm._core.contract.backend import Connection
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
    Unreachable,
)
from airflow_provider_llm._core.contract.results import about_the_row
from airflow_provider_llm._formats.gemini import PROVISIONING
from airflow_provider_llm._formats.replies import MALFORMED

_HTTPX_NAMES = ("httpx", "httpx2")
_ALWAYS_SAFE_HEADERS = frozenset(("host", "accept", "accept-encoding", "content-type", "content-length", "user-agent"))
# These come as a 400 or a 429, but concern the account and no one request.
_ABOUT_THE_ACCOUNT = re.compile(
    r"insufficient_quota|billing_(hard_limit|not_active)|credit balance is too low"  # OpenAI, Anthropic
    r"|API [Kk]ey (not valid|expired|not found)|User location is not supported"  # Google
    r"|free tier is not available in your country|exceeded its (monthly )?spending cap|prepayment credits are depleted"
    r"|budget_exceeded|Budget has been exceeded"  # LiteLLM
)
# So do these, which concern the server: Hugging Face's, LM Studio's and LiteLLM's.
_NOT_SERVING = re.compile(r"The (endpoint|space) is (paused|in error)|No models loaded|Invalid model name passed")
# Envoy's 503 for a server that took the call and then hung up.
_CUT_OFF = re.compile(r"reset reason: (connection termination|remote reset|protocol error)")
# A service that refuses a key may quote it, or its first and last characters.
_PART_OF_A_KEY = re.compile(r"\S*\*{3,}\S*|\b(sk-|hf_|AIza)[\w-]+")
# Never the bare word, since a refusal may quote the row.
_ABOUT_THE_TIER = re.compile(
    r"service[ _]?tier|\bflex\W? (api|processing|paygo|tier|inference|is not (available|supported))", re.IGNORECASE
)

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


def base_url(connection: Connection) -> str | None:
    """The host field is a URL. In an `http` connection the scheme, port and path may be fields of their own."""
    if not connection.host:
        return None
    url, schema = connection.host.strip(), connection.schema or ""
    if "://" not in url:
        default = "http" if connection.conn_type == "http" else "https"
        url = f"{schema if schema in ('http', 'https') else default}://{url}"
    try:
        parts = urlsplit(url)
        netloc = f"{parts.netloc}:{connection.port}" if connection.port and not parts.port else parts.netloc
    except ValueError:
        raise InputError("The connection's host is not a URL.") from None
    if parts.username or parts.query:
        raise InputError("The connection's host must hold no login or query. Put the key in its password.")
    path = parts.path.rstrip("/") or ("" if schema in ("", "http", "https") else f"/{schema.strip('/')}")
    return f"{parts.scheme}://{netloc}{path}"


def endpoint_name(url: object) -> str:
    """Names an endpoint in keys. A change of scheme or a trailing slash is the same endpoint."""
    parts = urlsplit(str(url))
    return f"{parts.netloc.lower()}{parts.path.rstrip('/')}"


def client_settings(url: str) -> dict[str, Any]:
    """Arguments for an httpx client that sends credentials to `url`'s origin alone, redirected or not."""
    for name in _HTTPX_NAMES:
        logging.getLogger(name).setLevel(logging.WARNING)  # or the task log gets a line for each row
    return {"follow_redirects": True, "event_hooks": {"request": [_bare_elsewhere(url)]}}


def _bare_elsewhere(url: str) -> Callable[[Any], None]:
    home = urlsplit(url)
    origin = home.scheme, home.hostname, home.port or {"http": 80, "https": 443}.get(home.scheme)

    def strip(request: Any) -> None:
        there = request.url
        if (there.scheme, there.host, there.port or {"http": 80, "https": 443}.get(there.scheme)) != origin:
            for name in [name for name in request.headers if name.lower() not in _ALWAYS_SAFE_HEADERS]:
                del request.headers[name]

    return strip


def detail_of(response: Any) -> Any:
    try:
        return msgspec.json.decode(response.read())
    except (msgspec.DecodeError, UnicodeDecodeError):
        return response.text


def status_error(
    status: int, detail: Any, headers: Mapping[str, str], secret: str | None, *, on_demand: bool = False
) -> LLMError:
    """`detail` is the reply's body, decoded if it is JSON."""
    detail = _innermost(detail)
    code, text = _explanation(detail)
    fields = detail if isinstance(detail, dict) else {}
    text = text.replace(secret, "***") if secret and (len(secret) >= 8 or status in (401, 403)) else text
    if status in (401, 403) or _ABOUT_THE_ACCOUNT.search(f"{code} {fields.get('type')} {text}"):
        return AccessError(f"HTTP {status}: {_PART_OF_A_KEY.sub('***', text)}")
    message = f"HTTP {status}{f' {code}' if code else ''}: {text}"
    if status == 400 and _NOT_SERVING.search(text):
        return AccessError(f"{message.rstrip('.')}. Start the endpoint with this model, and then run the task again.")
    if status == 503 and _CUT_OFF.search(text):
        return TransientError(message)
    if status == 429 or (on_demand and status in (503, 529)) or PROVISIONING in text:
        return quota(message, seconds_in(headers.get("retry-after") or _googles_delay(fields)))
    if status == 409:
        return ServerError(message)
    return passing_fault(status, message) or Rejected(message, code or str(status), status)


@cache
def httpx_packages() -> tuple[ModuleType, ...]:
    """An SDK is built on httpx or on httpx2, depending on its version, and the two share no exception class."""
    return tuple(import_module(name) for name in _HTTPX_NAMES if find_spec(name))


def transport_error(error: BaseException) -> TransientError:
    kind = type(error).__name__
    never_sent = any(
        isinstance(error, (http.ConnectError, http.ConnectTimeout, http.PoolTimeout, http.ProxyError))
        for http in httpx_packages()
    )
    return Unreachable(f"{kind}: {error}") if never_sent else TransientError(f"The call ended in {kind}.")


def _googles_delay(error: Mapping[str, Any]) -> str | None:
    """From the `RetryInfo` among an error's details, which says it as "37s"."""
    details = error.get("details")
    for detail in details if isinstance(details, list) else ():
        if isinstance(detail, dict) and isinstance(delay := detail.get("retryDelay"), str):
            return delay.removesuffix("s")
    return None


def _innermost(detail: Any) -> Any:
    if isinstance(detail, list) and len(detail) == 1:
        [detail] = detail
    while isinstance(detail, dict) and isinstance(detail.get("error"), dict):
        detail = detail["error"]
    return detail


def _explanation(detail: Any) -> tuple[str, str]:
    if not isinstance(detail, dict):
        return "", str(detail or "no reason given")[:1_000]
    codes = (detail.get(name) for name in ("code", "status", "type", "error_type"))
    texts = (_faulty_fields(detail.get("detail")), *(detail.get(name) for name in ("message", "error", "detail")))
    return next((code for code in codes if isinstance(code, str)), ""), str(next(filter(None, texts), detail))[:1_000]


def _faulty_fields(problems: Any) -> str:
    """Pydantic's list of faults, without the inputs that it quotes."""
    try:
        return "; ".join(f"{'.'.join(map(str, problem['loc']))}: {problem['msg']}" for problem in problems)
    except (TypeError, KeyError):
        return ""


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


@contextmanager
def tier_refusals(flex: bool) -> Iterator[None]:
    """Inside `row_level`: a model that lacks the flex tier lacks it for every row."""
    try:
        yield
    except Rejected as error:
        if flex and _ABOUT_THE_TIER.search(str(error)) and not about_the_row(error.code, str(error)):
            advice = 'Choose a model that has the flex tier, or use mode="auto".'
            raise AccessError(f'The service refuses mode="flex" for this model. {advice} It said: {error}') from None
        raise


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
