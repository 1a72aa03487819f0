"""Templates, and how figures are written in them."""

from __future__ import annotations

import time
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.status.account import cache_use, packing_in_words, vanishing_in_words

_UNKNOWN = "unknown"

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
    """Rounded down, so that 100% means all."""
    return _UNKNOWN if share is None else f"{int(share * 100 + 1e-9)}%"


def duration(seconds: float) -> str:
    minutes, hours = int(seconds // 60), int(seconds // 3_600)
    if minutes < 1:
        return f"{max(0, int(seconds))} s"
    if hours < 1:
        return f"{minutes} min"
    return f"{hours} h {minutes % 60} min" if hours < 48 else f"{hours // 24} days"


_TEMPLATES = Environment(
    loader=PackageLoader(__package__), autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True
)
_TEMPLATES.filters.update(number=count, counted=counted, dollars=dollars, percent=percent, duration=duration)
_TEMPLATES.globals.update(
    counted=counted, cache_use=cache_use, packing_in_words=packing_in_words, vanishing_in_words=vanishing_in_words
)


def render(template: str, **values: Any) -> str:
    return _TEMPLATES.get_template(template).render(now=time.time(), **values)
