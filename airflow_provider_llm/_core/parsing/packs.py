"""Takes a pack's reply apart, so that each row has its own answer and its share of the bill."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import accumulate, pairwise
from typing import Any

import msgspec

from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.parsing.text import json_candidates, without_reasoning

# Error codes of rows that are asked about again: in a smaller pack, and alone.
SPLIT, UNANSWERED = "pack_failed", "pack_unanswered"
_OF_INPUT = ("input_tokens", "cache_read_tokens", "cache_write_tokens")


class _Entry(msgspec.Struct, gc=False):
    id: Any = None
    answer: msgspec.Raw = msgspec.Raw(b"null")


class _Reply(msgspec.Struct, gc=False):
    answers: list[msgspec.Raw]


_decode_reply = msgspec.json.Decoder(_Reply | list[msgspec.Raw]).decode
_decode_entry = msgspec.json.Decoder(_Entry).decode


def rows_of(result: Result, sizes: Sequence[int], *, typed: bool) -> list[Result]:
    """`sizes` are those of the rows' own requests. No row keeps the service's words, which may quote its neighbours."""
    answers = answers_in(result.text or "", len(sizes), typed=typed) if result.status == "ok" else None
    texts = answers or [None] * len(sizes)
    if result.retryable:
        code, error = result.error_code, f"The request for this row's pack failed ({result.error_code})."
    elif answers is None:
        code, error = (
            SPLIT,
            f"This row's pack was not answered ({'unreadable' if result.status == 'ok' else result.status}).",
        )
    else:
        code, error = UNANSWERED, "The pack's reply has no single answer for this row."
    output = _shares(result.output_tokens, [len(text or "") + 20 for text in texts])
    return [
        Result(
            status="error" if text is None else "ok",
            text=text,
            error=error if text is None else None,
            error_code=code if text is None else None,
            model=result.model,
            input_tokens=input_tokens,
            output_tokens=output_tokens,
            cache_read_tokens=read,
            cache_write_tokens=written,
        )
        for text, output_tokens, input_tokens, read, written in zip(
            texts, output, *(_shares(getattr(result, name), sizes) for name in _OF_INPUT), strict=True
        )
    ]


def answers_in(reply: str, rows: int, *, typed: bool) -> list[str | None] | None:
    """By id, and never by position. None for a row with no answer or several, and for a reply that cannot be read."""
    if (entries := _entries(reply)) is None:
        return None
    found = []
    for entry in entries:
        with suppress(msgspec.DecodeError):
            read = _decode_entry(entry)
            found.append((str(read.id).strip() if type(read.id) in (int, str) else "", read.answer))
    times, answers = Counter(id_ for id_, _ in found), dict(found)
    if "0" in times and str(rows) not in times:  # counted from zero, so each id is probably its neighbour's
        return None
    return [_text(answers[id_], typed) if times[id_] == 1 else None for id_ in map(str, range(1, rows + 1))]


def _entries(reply: str) -> list[msgspec.Raw] | None:
    def read(text: str) -> list[msgspec.Raw] | None:
        try:
            found = _decode_reply(text)
        except (msgspec.DecodeError, UnicodeEncodeError, RecursionError):
            return None
        return found.answers if isinstance(found, _Reply) else found

    if (whole := read(reply)) is not None:
        return whole
    candidates = [
        entries for text in dict.fromkeys(json_candidates(without_reasoning(reply))) if (entries := read(text))
    ]
    return candidates[0] if len(candidates) == 1 else None


def _text(answer: msgspec.Raw, typed: bool) -> str | None:
    if (written := bytes(answer).decode()) == "null":
        return None
    with suppress(msgspec.DecodeError):
        return written if typed else msgspec.json.decode(written, type=str)
    return None if written.startswith('"') else written


def _shares(total: int | None, weights: Sequence[int]) -> Sequence[int | None]:
    """Whole numbers that add up to `total`."""
    if not total:
        return [total] * len(weights)
    whole = sum(weights)
    return [end - start for start, end in pairwise(total * upto // whole for upto in accumulate(weights, initial=0))]
