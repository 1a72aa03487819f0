"""What the parsers of all response bodies share."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from enum import Enum, auto
from typing import IO, Any

import msgspec

from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import (
    SERVER_CONTEXT,
    UNKNOWN_FINISH,
    UNREADABLE_LINE,
    Result,
    as_float32,
    failure,
)
from airflow_provider_llm._core.parsing.text import ONLY_REASONING
from airflow_provider_llm._core.storage.locations import MAX_LINE_BYTES, numbered_lines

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

_SMALLEST_CONTEXT = 64  # a lower count is a placeholder, or what a cache left over
_RAISE_IT = "Raise the server's context length (on Ollama, num_ctx or OLLAMA_CONTEXT_LENGTH)"
_WORD = re.compile(r"[^\s!-&(-/:-@\[-`{-~]+")
_MARKS = re.compile(r"\w[.,;:!?]+\s")
_HAN = re.compile(r"[\u4e00-\u9fff]")
_LONGEST_WORD = 100  # some embedding models count a longer one as a single unknown token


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
    flex: bool = False,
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
        flex=flex,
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


def embeddings(vectors: list[Any], requests: Sequence[Request], input_tokens: Any, model: Any = None) -> list[Result]:
    """For a call of several rows, which only a table makes. So each `body` is the vector as it is stored.

    The call has one count of tokens, which is shared out by the lengths of the texts.
    """
    lengths, model = [len(str(request.content)) for request in requests], msgspec.convert(model, str | None)
    tokens, length, results = token_count(input_tokens) or 0, sum(lengths), list[Result]()
    counted = tokens >= len(requests)
    for later, vector, share in zip(reversed(range(len(requests))), vectors, lengths, strict=True):
        # Each gets at least one, since a count of nothing is an unknown one.
        own = min(max(1, tokens * share // length), tokens - later) if counted else None
        results.append(Result(status="ok", body=float32s(vector), input_tokens=own, output_tokens=0, model=model))
        tokens, length = tokens - (own or 0), length - share
    return results


def float32s(vector: Any) -> bytes:
    """From base64 or a list of numbers."""
    data = (
        msgspec.convert(vector, bytes) if isinstance(vector, str) else as_float32(msgspec.convert(vector, list[float]))
    )
    if len(data) % 4:
        raise ValueError("not a vector")
    return data


def token_count(value: Any) -> int | None:
    if value is None or (count := int(value)) < 0:
        return None
    if count >= 1 << 40:
        raise ValueError("not a count of tokens")
    return count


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


class Block(Enum):
    TEXT = auto()
    CALL = auto()  # of one of the user's tools
    REASONING = auto()
    STEP = auto()  # something that the service did on the way, such as a search
    UNKNOWN = auto()


def answer_in(body: Any, blocks: Iterable[tuple[Block, Any]], finish: str | None, **facts: Any) -> Result:
    """The first tool call's arguments, or else the text after the last step. `facts` are those of `answer`."""
    texts, calls, unknown, led_up = [], [], [], False
    for kind, value in blocks:
        if kind is Block.TEXT:
            texts.append(value)
        elif kind is Block.CALL:
            calls.append(value)
        elif kind is Block.UNKNOWN:
            unknown.append(value)
        else:
            led_up = True
            if kind is Block.STEP:
                texts.clear()
    text = json_text(calls[0]) if calls else "".join(texts)
    result = answer(body, text, finish, reasoned=led_up and not unknown, **facts)
    if unknown and not text.strip() and result.status == "ok":
        # As with an unknown reason to stop, this status keeps the text from being judged as an answer.
        result.status, result.error_code = "truncated", "unknown_content"
        result.error = "The reply holds no text, only content of a kind that cannot be read."
        result.text = json_text(unknown)
    return result


def input_total(uncached: Any, cache_reads: Any, cache_writes: Any) -> int | None:
    return None if uncached is None else sum(token_count(count) or 0 for count in (uncached, cache_reads, cache_writes))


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
