"""Takes what a model marks as leading up to its answer out of the text. A mark that is only quoted stays."""

from __future__ import annotations

import json
import re
from itertools import islice

ONLY_REASONING = "The model gave reasoning but no answer."

_NAME = r"(?:\w{1,12}:)?(?:think|thinking|thoughts?|reasoning)"
_CHANNEL = r"(?:<\|start\|>assistant\s*)?<\|channel\|>"
_FINAL = rf"(?:<\|end\|>\s*)?{_CHANNEL}final\s*(?:<\|constrain\|>)?\w*\s*<\|message\|>"
# How reasoning opens, and how it closes.
_MARKS = (
    (rf"<{_NAME}>", rf"</{_NAME}>"),
    (r"\[THINK\]", r"\[/THINK\]"),  # Magistral
    ("◁think▷", "◁/think▷"),  # Kimi
    (r"<\|begin_of_thought\|>", r"<\|end_of_thought\|>"),
    (r"<\|START_THINKING\|>", r"<\|END_THINKING\|>"),  # Command
    (r"<\|channel>thought", r"<channel\|>"),  # Gemma
    (rf"{_CHANNEL}(?:analysis|commentary)", _FINAL),  # gpt-oss
)
_PAIRS = [(re.compile(opening, re.IGNORECASE), re.compile(closing, re.IGNORECASE)) for opening, closing in _MARKS]
_ANY_MARK = re.compile("|".join(mark for pair in _MARKS for mark in pair), re.IGNORECASE)
# The channels of gpt-oss, from a server that drops special tokens.
_BARE_CHANNELS = re.compile(r"analysis.*?assistantfinal(?: ?json(?=\s*[{\[]))?", re.DOTALL)
_WRAPPED = re.compile(
    r"(?:<answer>|<response>|<\|begin_of_solution\|>|<\|START_RESPONSE\|>)\s*(.*)"
    r"(?:</answer>|</response>|<\|end_of_solution\|>|<\|END_RESPONSE\|>)\s*",
    re.DOTALL,
)
_END_OF_TURN = re.compile(r"<\|(?:return|end)\|>\s*\Z")
_SPOKEN_OF = re.compile(r" (?:is|are|and|or|tags?|tokens?|blocks?|marks|opens|starts|begins|closes|ends)\b")
_SENTENCE_GOES_ON = re.compile(r"[.,;:!?)](?:\s|\Z)| +[a-z]+[ ,.]")
_MID_SENTENCE = re.compile(r"""[^\s.!?…。}\])"'] +\Z""")
_ANSWER_BEGINS = re.compile(r"\w|\s*(?:[{\[]|```)| *\r?\n(?:\s*\n\s*\S|\S+\s*\Z)")
_FENCE = re.compile(r"^ *```", re.MULTILINE)
_MOST_MARKS = 50  # bounds the work on a reply that repeats itself


def without_reasoning(text: str) -> str:
    """The answer alone, which is empty if the model only reasoned."""
    if not ("<" in text or "[" in text or "◁" in text or "assistantfinal" in text):
        return text
    if "assistantfinal" in text and (bare := _BARE_CHANNELS.match(text)):
        return text[bare.end() :].lstrip()
    rest = text
    for _ in range(_MOST_MARKS):
        if not _ANY_MARK.search(rest) or _is_json(rest) or (end := _end_of_reasoning(rest)) is None:
            break
        rest = rest[end:].lstrip()
    if rest == text:
        return text
    wrapped = _WRAPPED.fullmatch(rest)
    return wrapped[1].rstrip() if wrapped else _END_OF_TURN.sub("", rest)


def _end_of_reasoning(text: str) -> int | None:
    start = len(text) - len(text.lstrip())
    for opening, closing in _PAIRS:
        if (opened := opening.match(text, start)) and not _SPOKEN_OF.match(text, opened.end()):
            marks = list(islice(closing.finditer(text), _MOST_MARKS))
            return next((mark for mark in marks if not _in_quotes(mark)), marks[0]).end() if marks else len(text)
    # A chat template may have opened the reasoning, in the prompt.
    for opening, closing in _PAIRS:
        after = 0
        for mark in islice(closing.finditer(text), _MOST_MARKS):
            is_paired = any(not _in_quotes(found) for found in opening.finditer(text, after, mark.start()))
            if not (is_paired or _in_quotes(mark) or _in_a_sentence(mark)):
                return mark.end()
            after = mark.end()
    return None


def _in_quotes(mark: re.Match[str]) -> bool:
    before, after = mark.string[: mark.start()], mark.string[mark.end() :]
    if before[-1:] + after[:1] in ("''", '""', "“”", "‘’", "«»", "「」", "**", "()"):  # noqa: RUF001
        return True
    if len(_FENCE.findall(before)) % 2 and len(_FENCE.findall(after)) % 2:
        return True
    sides = [side.replace('\\"', "") for side in (before.rpartition("\n")[2], after.partition("\n")[0])]
    return any(all(side.count(quote) % 2 for side in sides) for quote in '`"')


def _in_a_sentence(mark: re.Match[str]) -> bool:
    text, start, end = mark.string, mark.start(), mark.end()
    stands_as_a_word = start == 0 or text[start - 1] == " "
    if _SPOKEN_OF.match(text, end) or (stands_as_a_word and _SENTENCE_GOES_ON.match(text, end)):
        return True
    return bool(_MID_SENTENCE.search(text[max(start - 8, 0) : start])) and not _ANSWER_BEGINS.match(text, end)


def _is_json(text: str) -> bool:
    try:
        json.loads(text, strict=False)
    except (ValueError, RecursionError):
        return False
    return True
