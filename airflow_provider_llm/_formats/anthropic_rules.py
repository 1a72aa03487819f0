"""The settings that Claude is known to refuse, on any service. A model that we do not know is held to few."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from functools import cache
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import Request

_VERSION = re.compile(r"claude-(?:[a-z]+-)?(\d)(?:-(\d))?(?!\d)")
_LEAST_BUDGET = 1024


@cache
def version(model: str) -> float | None:
    """4.5 for claude-haiku-4-5, also inside a Bedrock id. None where the name shows no version of Claude."""
    found = _VERSION.search(model)
    return float(f"{found[1]}.{found[2] or 0}") if found else None


def check(model: str, request: Request, body: Mapping[str, Any], betas: Sequence[str] = ()) -> None:
    """`body` has the names of the Messages API. A row that brings its own body fails alone."""
    if problem := next(_problems(model, body, betas), None):
        raise (RowError if isinstance(request.content, dict) else InputError)(problem)
    enforced = isinstance(body.get("output_config"), dict) and body["output_config"].get("format")
    if enforced and isinstance(request.content, list) and request.content[-1]["role"] == "assistant":
        raise RowError("Claude cannot enforce output_type on a conversation that ends with the assistant's turn.")


def _problems(model: str, body: Mapping[str, Any], betas: Sequence[str]) -> Iterator[str]:
    number, thinking = version(model) or 0, body.get("thinking")
    temperature, top_p, top_k = (body.get(name) for name in ("temperature", "top_p", "top_k"))
    has_budget = isinstance(thinking, dict) and thinking.get("type") == "enabled"
    fixed_sampling = 4.7 <= number < 6
    if has_budget and fixed_sampling:
        yield f'{model} takes no thinking budget. Use "thinking": {{"type": "adaptive"}} in request_params.'
    if has_budget:
        yield from _budget_problems(body, betas)
    if fixed_sampling or has_budget:
        changed = {
            "temperature": temperature not in (None, 1),
            "top_p": isinstance(top_p, int | float) and top_p < (0.99 if fixed_sampling else 0.95),
            "top_k": top_k is not None,
        }
        if names := " and ".join(name for name, is_changed in changed.items() if is_changed):
            when = "" if fixed_sampling else " while it thinks"
            yield f"{model} refuses a changed {names}{when}. Leave that out of request_params."
    if 4.1 <= number < 4.7 and temperature is not None and top_p is not None:
        yield f"{model} takes temperature or top_p, but not both. Leave one out of request_params."


def _budget_problems(body: Mapping[str, Any], betas: Sequence[str]) -> Iterator[str]:
    budget, max_tokens = body["thinking"].get("budget_tokens"), body.get("max_tokens")
    # Thinking between tool calls has one budget for many replies.
    spans_replies = body.get("tools") and "interleaved-thinking" in str(betas)
    if not isinstance(budget, int | float) or budget < _LEAST_BUDGET:
        yield f"thinking.budget_tokens must be a number of at least {_LEAST_BUDGET}."
    elif isinstance(max_tokens, int) and budget >= max_tokens and not spans_replies:
        yield (
            f"max_tokens={max_tokens} must be above thinking.budget_tokens={budget}, since it holds both the thinking "
            f"and the answer. Raise it, for example to {int(budget) + _LEAST_BUDGET}."
        )
