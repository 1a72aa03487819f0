"""Finds the JSON in a reply that also holds prose or code fences."""

from __future__ import annotations

import json
import re

_decode = json.JSONDecoder(strict=False).raw_decode  # models put raw line breaks and tabs into strings
_STRING = r'"(?:[^"\\]|\\.)*"'
_ESCAPES = {code: f"\\u{code:04x}" for code in range(32)}
_OPENING = r"""\{\s*(?:["'}]|\w+\s*:)|\[\s*(?:[-\d"{\[\]]|true|false|null)"""
_SCALAR = rf"(?:{_STRING}|[-+.\deE]+|true|false|null)\s*(?:```|~~~)"
_START = re.compile(rf"(?P<fence>(?:```|~~~)(?i:json[c5]?)?\s*)(?={_OPENING}|{_SCALAR})|(?={_OPENING})")
_STRING_OR_BRACKET = re.compile(rf"{_STRING}|[{{}}\[\]]")
_MOST_BROKEN = 100  # bounds the work on a reply that repeats itself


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
