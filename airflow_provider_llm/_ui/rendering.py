"""Templates, and how figures are written in them."""

from __future__ import annotations

import re
import time
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.status.account import cache_use, packing_in_words, vanishing_in_words

_UNKNOWN = "unknown"
_PATH = re.compile(r"(/|\w+://)\S*|(/|\w+://|[\w.-]+/).*\.\w{1,8}")

HEADERS = {
    "Content-Security-Policy": (
        "default-src 'none'; script-src 'self'; style-src 'self'; connect-src 'self'; "
        "base-uri 'none'; form-action 'none'; frame-ancestors 'self'"
    ),
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


def count(value: float | None) -> str:
    return _UNKNOWN if value is None else f"{value:,.0f}"


def percent(share: float | None) -> str:
    """Rounded down, so that 100% means all, but never to 0%, which means none."""
    if share is None:
        return _UNKNOWN
    tenths = int(share * 1_000 + 1e-8)
    if share <= 0 or tenths >= 10:
        return f"{tenths // 10}%"
    return f"0.{tenths}%" if tenths else "under 0.1%"


def cost(usd: float | None, known_usd: float) -> str:
    """`known_usd` is the part of an unknown amount that has a price."""
    return f"at least {dollars(known_usd)}" if usd is None and known_usd else dollars(usd)


def path_end(text: str) -> str | None:
    """The file's name and its folder's, if the text is a path."""
    if not _PATH.fullmatch(text):
        return None
    *folders, name = text.rstrip("/").split("/")
    return text if len(folders) < 3 else f"…/{folders[-1]}/{name}"


def duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3_600)
    if minutes < 1:
        return f"{max(0, int(seconds))} s"
    if hours < 1:
        return f"{minutes} min"
    return f"{hours} h {minutes % 60} min" if hours < 48 else f"{hours / 24:.0f} days"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(
    number=count, counted=counted, dollars=dollars, percent=percent, duration=duration, cost=cost, path_end=path_end
)
_TEMPLATES.globals.update(
    counted=counted, cache_use=cache_use, packing_in_words=packing_in_words, vanishing_in_words=vanishing_in_words
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(now=time.time(), **values)
