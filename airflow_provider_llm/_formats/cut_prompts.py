"""Notices a server that cut a prompt or an answer to fit its context, by the tokens that it counted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from typing import Any

from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result

_SMALLEST_CONTEXT = 64  # a lower count is a placeholder, or what a cache left over
_RAISE_IT = "Raise the server's context length (on Ollama, num_ctx or OLLAMA_CONTEXT_LENGTH)"
_WORD = re.compile(r"[^\s!-&(-/:-@\[-`{-~]+")
_MARKS = re.compile(r"\w[.,;:!?]+\s")
_HAN = re.compile(r"[\u4e00-\u9fff]")
_LONGEST_WORD = 100  # some embedding models count a longer one as a single unknown token


def was_cut(requests: Sequence[Request], body: dict[str, Any], *, embedding: bool = False) -> bool:
    """Whether the reply counts fewer tokens than the requests can be taken to have."""
    counted = count_of(body)
    if counted < _SMALLEST_CONTEXT:
        return False
    texts = [list(_texts(request)) for request in requests]
    whole = [text for some in texts for text in some]
    # Chance seldom lands a prompt on a default size, so there a likely count is evidence enough.
    if _is_default_context(counted) and sum(map(_likely_tokens, whole)) > counted:
        return True
    if is_context_size(counted):
        share, read = 0.9, whole
    else:  # a server may leave a cached beginning out of its count, and not say so
        share, read = 0.45, [some[-1] for some in texts if some]
    if share * sum(map(len, read)) / 4 <= counted:
        return False
    return share * sum(_fewest_tokens(text, embedding) for text in read) > counted


def is_context_size(tokens: int) -> bool:
    """Give or take its special tokens."""
    return tokens >= _SMALLEST_CONTEXT and (tokens % 500 == 0 or (tokens + 4) % 256 <= 8)


def _is_default_context(tokens: int) -> bool:
    return any(abs(tokens - 2**power) <= 4 for power in range(8, 21))


def blame_context(result: Result, max_tokens: int | None, context: int | None) -> None:
    """Tells an answer that the server's context cut off from one that reached max_tokens."""
    written = result.output_tokens or 0
    total = (result.input_tokens or 0) + written
    filled = total >= context - 4 if context else is_context_size(total)
    if result.error_code == "length" and filled and written != max_tokens:
        result.error_code = SERVER_CONTEXT
        result.error = f"The answer was cut off when it filled the server's context, at {total:,} tokens. {_RAISE_IT}."
        if not context:  # nothing would show that it has been raised, so this must not be remembered
            result.status, result.http_status = "error", 200


def mark_as_cut(result: Result, body: dict[str, Any]) -> None:
    """An error that no further round sends. It is not remembered, so a run after the context is raised mends it."""
    result.status, result.error_code, result.http_status, result.embedding = "error", SERVER_CONTEXT, 200, None
    result.error = (
        f"The server read only {count_of(body):,} tokens of the prompt, so it cut the rest to fit its context. "
        f"{_RAISE_IT}, or shorten the prompt."
    )


def count_of(body: dict[str, Any]) -> int:
    """Servers differ on whether the main count holds cached tokens. Counting them twice errs on the safe side."""
    usage = body.get("usage") or {}
    details = usage.get("prompt_tokens_details") or {}
    cached = [count for name, count in (usage | details).items() if "cache" in name and "miss" not in name]
    counts = [usage.get("prompt_tokens"), (body.get("timings") or {}).get("cache_n"), *cached]
    return sum(count for count in counts if isinstance(count, int))


def _fewest_tokens(text: str, embedding: bool) -> float:
    """No token spans two words. White space and punctuation can shrink to almost nothing, so they do not count."""
    words = [word for word in _WORD.findall(text) if any(map(str.isalnum, word))]
    by_length = sum(1 if embedding and len(word) > _LONGEST_WORD else max(1, len(word) // 16) for word in words)
    # A gateway may estimate its count as one token in four characters.
    return min(max(by_length, len(_HAN.findall(text)) / 4), len(text) / 4)


def _likely_tokens(text: str) -> float:
    """A token for each word and for each run of marks, or for five characters of a long word."""
    words = [word for word in _WORD.findall(text) if any(map(str.isalnum, word))]
    by_length = sum(max(1, (len(word) + 1) / 5) if _is_spelt_out(word) else 1 for word in words)
    by_words = min(max(by_length, len(words) + len(_MARKS.findall(text))), len(text) / 4)
    return max(by_words, len(_HAN.findall(text)) / 2)


def _is_spelt_out(word: str) -> bool:
    """In an alphabet such as Latin, Cyrillic or Arabic, and no long run of the same few characters."""
    return max(word) < "\u0900" and (len(word) < 32 or len(set(word)) > 8)


def _texts(request: Request) -> Iterator[str]:
    """Without the model's earlier turns, from which a chat template may drop reasoning."""
    if isinstance(request.content, dict):
        body = request.content
        said = [turn.get("content") for turn in body.get("messages") or () if turn.get("role") != "assistant"]
        yield from (text for text in (*said, body.get("prompt"), body.get("input")) if isinstance(text, str))
        return
    yield request.system or ""
    for turn in request.turns:
        if turn["role"] != "assistant":
            yield "\n".join(part for part in turn["parts"] if isinstance(part, str))
