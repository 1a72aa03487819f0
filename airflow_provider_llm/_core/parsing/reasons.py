"""Why rows failed and what a service said, in words that quote no row and so may be logged."""

from __future__ import annotations

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from difflib import SequenceMatcher
from itertools import groupby

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.requests import Request

_MAX_REASONS = 200
_MAX_CHARS = 300
_VARYING = re.compile(r"""\d+|'[^']*'|"[^"]*\"""")
_RUN = 16
_STEP = _RUN // 2  # so every run holds one of the stretches that begin at its multiples
_QUOTATION = re.compile(r"""(?<!\w)(["'`])(.{4,}?)\1(?!\w)""")


class Reasons:
    def __init__(self) -> None:
        self._counts: Counter[tuple[str, str]] = Counter()
        self._wording: dict[tuple[str, str], str] = {}

    def add(self, status: str, message: str | None, row_values: Iterable[object]) -> tuple[str, str]:
        """Count a failure and return its group. `row_values` is read only for the first of a group."""
        message = (message or "")[:_MAX_CHARS]
        group = status, kind_of_reason(message)
        if group not in self._wording and len(self._wording) >= _MAX_REASONS:
            group, message = (status, ""), "Other reasons."
        if group not in self._wording:
            self._wording[group] = without_row_text(message, row_values)
        self._counts[group] += 1
        return group

    def commonest(self, count: int) -> list[tuple[tuple[str, str], str, int]]:
        return [(group, self._wording[group], rows) for group, rows in self._counts.most_common(count)]

    def summary(self) -> str:
        named = (f"{rows:,} {group[0]} ({wording})" for group, wording, rows in self.commonest(3))
        return f"Commonest reasons: {'; '.join(named)}."


def kind_of_reason(message: str) -> str:
    """The same for messages that differ only in numbers and quotations."""
    return _VARYING.sub("#", message)[:80]


def without_row_text(message: str, values: Iterable[object]) -> str:
    """Services quote the request in their errors. Blank whatever the message shares with the row."""
    for value in values:
        if value is None or isinstance(value, bytes | int | float):
            continue
        text = str(value)[:50_000]
        if len(text) >= 4:
            message = re.sub(rf"(?<!\w){re.escape(text)}(?!\w)", "…", message) if text in message else message
        matcher = SequenceMatcher(None, message, text, autojunk=False)
        while (shared := matcher.find_longest_match()).size >= _RUN:
            message = f"{message[: shared.a]}…{message[shared.a + shared.size :]}"
            matcher.set_seq1(message)
    return "".join(character if character.isprintable() else " " for character in message)


def without_requests(message: str, requests: Iterable[Request]) -> str:
    """Blanks whole short requests, quotations and shared runs of 16 characters. Quick enough for a whole job."""
    quotations, runs, words = [text for _, text in _QUOTATION.findall(message)], set[str](), set[str]()
    for text in _spellings(requests) if message else ():
        words.update(each for each in (text, *quotations) if each in text and each in message)
        for at in range(0, len(text), _STEP):
            if text[at : at + _STEP] in message:
                near = (text[start : start + _RUN] for start in range(max(0, at - _STEP), at + 1))
                runs.update(run for run in near if len(run) == _RUN and run in message)
    # All at once, since what is left of one spelling would be too short to match the other.
    hidden = {n for at in range(len(message)) if message[at : at + _RUN] in runs for n in range(at, at + _RUN)}
    pieces = groupby(range(len(message)), hidden.__contains__)
    kept = ("…" if is_hidden else "".join(message[n] for n in places) for is_hidden, places in pieces)
    return without_row_text("".join(kept), sorted(words, key=len, reverse=True))


def blank(error: BaseException | None, requests: Iterable[Request]) -> None:
    """In place. The error that it was made from goes too, since a traceback would print that."""
    if isinstance(error, LLMError) and error.args:
        error.args = without_requests(error.args[0], requests), *error.args[1:]
        error.__cause__ = None


@contextmanager
def blanking(requests: Callable[[], Iterable[Request]]) -> Iterator[None]:
    try:
        yield
    except LLMError as error:
        blank(error, requests())
        raise


def _spellings(requests: Iterable[Request]) -> Iterator[str]:
    """As written, and as the JSON of a body has it."""
    system = None
    for request in requests:
        for part in filter(None, (request.content, request.system != system and request.system)):
            yield from dict.fromkeys([str(part), json.dumps(part, default=str).strip('"')])
        system = request.system
