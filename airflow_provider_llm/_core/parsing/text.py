"""Finds the answer in a reply's text: after its reasoning, among prose and fences, and under the right keys."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from decimal import Decimal
from difflib import get_close_matches
from itertools import islice
from typing import Any

from airflow_provider_llm._core.parsing.labels import Schema, branches, of_key, of_place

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

_decode = json.JSONDecoder(strict=False).raw_decode  # models put raw line breaks and tabs into strings
_STRING = r'"(?:[^"\\]|\\.)*"'
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
_OPENING = r"""\{\s*(?:["'}]|\w+\s*:)|\[\s*(?:[-\d"{\[\]]|true|false|null)"""
_SCALAR = rf"(?:{_STRING}|[-+.\deE]+|true|false|null)\s*(?:```|~~~)"
_START = re.compile(rf"(?P<fence>(?:```|~~~)(?i:json[c5]?)?\s*)(?={_OPENING}|{_SCALAR})|(?={_OPENING})")
_STRING_OR_BRACKET = re.compile(rf"{_STRING}|[{{}}\[\]]")
_STRING_OR_NUMBER = re.compile(rf"{_STRING}|-?\d+(?P<fraction>(?:\.\d+)?(?:[eE][-+]?\d+)?)")
_MOST_BROKEN = 100  # bounds the work on a reply that repeats itself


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


def json_candidates(text: str) -> list[str]:
    """The whole text if it is JSON, else the values in fences, else those in the prose. Never a part of a value."""
    text = text.strip()
    if _end_of_value(text, 0) == (len(text), True):
        return [_escaped(text)]
    fenced: list[str] = []
    loose: list[str] = []
    end = broken = fences = 0
    while found := _START.search(text, end):
        start = found.end()
        fences += text.count("```", end, start) + text.count("~~~", end, start)
        end, whole = _end_of_value(text, start)
        broken += not whole
        if broken > _MOST_BROKEN:
            return []
        (fenced if found["fence"] and fences % 2 else loose).append(
            _escaped(text[start:end]) if whole else text[start:end]
        )
    # Prose mentions {} and [], which would pass for many types.
    return fenced or [value for value in loose if value[1:-1].strip()] or loose


def with_long_numbers_quoted(text: str) -> str:
    """Pydantic reads a JSON number as a float first. One that would lose digits that way becomes a text."""

    def exact(found: re.Match[str]) -> str:
        token = found[0]
        return token if not found["fraction"] or Decimal(repr(float(token))) == Decimal(token) else f'"{token}"'

    return _STRING_OR_NUMBER.sub(exact, text)


def _escaped(value: str) -> str:
    return re.sub(_STRING, lambda string: string[0].translate(_ESCAPES), value)


def _end_of_value(text: str, start: int) -> tuple[int, bool]:
    """Where the value ends, and whether it is valid JSON."""
    try:
        return _decode(text, start)[1], True
    except json.JSONDecodeError as error:
        read_to = max(error.pos, start + 1)
    except (ValueError, RecursionError):
        return len(text), False
    depth = 0
    for token in _STRING_OR_BRACKET.finditer(text, start):
        depth += (token[0] in "{[") - (token[0] in "}]")
        if depth <= 0:
            return token.end(), False
    return read_to, False


def has_defaults(schema: Schema) -> bool:
    """Whether an answer may leave out a field, at any depth."""
    objects = (schema, *schema.get("$defs", {}).values())
    return any(one.get("properties", {}).keys() - set(one.get("required", ())) for one in objects)


def without_strays(value: Any, schemas: Iterable[Any], root: Schema) -> Any:
    if not isinstance(value, dict | list):
        return value
    kind = "object" if isinstance(value, dict) else "array"
    fitting = [branch for branch in branches(schemas, root) if branch.get("type", kind) == kind]
    if not fitting:
        return value
    if isinstance(value, list):
        return [without_strays(item, (of_place(a, n) for a in fitting), root) for n, item in enumerate(value)]
    fitting = [one for one in fitting if value.keys() >= set(one.get("required", ()))] or fitting
    strays = min((_strays(value, one.get("properties", {})) for one in fitting), key=len)
    kept = ((key, item) for key, item in value.items() if key not in strays)
    return {key: without_strays(item, (of_key(one, key) for one in fitting), root) for key, item in kept}


def _strays(value: dict[str, Any], fields: Schema) -> list[str]:
    """A remark beside a real answer is none."""
    unknown, missing = [key for key in value if key not in fields], [name for name in fields if name not in value]
    if not (unknown and missing):
        return []
    if all(value.get(name) in (None, "", [], {}) for name in fields):
        return unknown
    return [key for key in unknown if any(_is_like(key, name) or _holds(value[key], name) for name in missing)]


def _is_like(key: str, name: str) -> bool:
    key, name = key.casefold(), name.casefold()
    return name in key.split("_") or bool(get_close_matches(key, [name], cutoff=0.8))


def _holds(value: Any, name: str) -> bool:
    if isinstance(value, dict):
        return name in value or any(_holds(item, name) for item in value.values())
    return isinstance(value, list) and any(_holds(item, name) for item in value)
