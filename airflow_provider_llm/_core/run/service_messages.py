"""A service may quote any request of a call or a job. Its words reach an error, a log or the ledger without them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from itertools import groupby

from airflow_provider_llm._core.answers.reasons import without_row_text
from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.requests import Request

_RUN = 16
_STEP = _RUN // 2  # so every run holds one of the stretches that begin at its multiples
_QUOTATION = re.compile(r"""(?<!\w)(["'`])(.{4,}?)\1(?!\w)""")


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
