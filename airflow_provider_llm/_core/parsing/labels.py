"""Reads a label in another case, spacing or quoting as the label, where only one can be meant."""

from __future__ import annotations

import json
import re
import unicodedata
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

Schema = dict[str, Any]

_WRAPPERS = ('""', "''", "``", "**", "__", "“”", "‘’", "«»", "「」")  # noqa: RUF001
# A sign or a grade's minus is no gap between words, and 1-2 is not 12.
_GAP = re.compile(r"(?<=[^\W\d_])[\s_-]+(?=[^\W_])|(?<=\d)[\s_-]+(?=[^\W\d_])|(?<=\W)\s+|\s+(?=\W)")
_AROUND_A_BARE_LABEL = re.compile(r"\A```\w*\n|\n```\Z|\A\**(?:label|answer)\**:(?:\*\*(?=\s))?", re.IGNORECASE)


class Labels:
    """The labels that a JSON schema allows, at any depth."""

    def __init__(self, schema: Schema) -> None:
        self._schema = schema

    def respelt(self, text: str) -> str | None:
        """The JSON with its labels spelt as in the schema, or None if that changes nothing."""
        try:
            value = json.loads(text)
            mended = self._mended(value, [self._schema])
            return None if mended == value else json.dumps(mended)
        except (ValueError, RecursionError):
            return None

    def bare(self, text: str, field: str | None = None) -> str | None:
        """The JSON that a reply of one label stands for. `field` is where the schema holds the label."""
        labels = _labels_in(branches([self._schema["properties"][field] if field else self._schema], self._schema))
        for spelling in (text, _AROUND_A_BARE_LABEL.sub("", text.strip())):
            if (label := _meant(spelling, labels)) is not None:
                return json.dumps({field: label} if field else label)
        return None

    def takes_any_text(self, field: str) -> bool:
        return any(map(_takes_any_text, branches([self._schema["properties"][field]], self._schema)))

    def _mended(self, value: Any, schemas: Iterable[Any]) -> Any:
        members = list(branches(schemas, self._schema))
        if isinstance(value, dict):
            objects = [branch for branch in members if branch.get("type", "object") == "object"]
            # The label of a tagged union says which of its members applies.
            objects = [branch for branch in objects if _tags_fit(value, branch)] or objects
            names = [branch.get("propertyNames", {}) for branch in objects]
            mended = {
                str(self._mended(key, names)): self._mended(item, (of_key(branch, key) for branch in objects))
                for key, item in value.items()
            }
            return mended if len(mended) == len(value) else value
        if isinstance(value, list):
            arrays = [branch for branch in members if branch.get("type", "array") == "array"]
            return [self._mended(item, (of_place(a, place) for a in arrays)) for place, item in enumerate(value)]
        if value is None or any(_takes_any_text(branch) for branch in members):
            return value
        label = _meant(str(value), _labels_in(members))
        return value if label is None else label


def branches(schemas: Iterable[Any], root: Schema) -> Iterator[Schema]:
    """With references followed, and unions taken apart."""
    for schema in schemas:
        if not isinstance(schema, dict):
            continue
        if "$ref" in schema:
            yield from branches([root.get("$defs", {}).get(schema["$ref"].rpartition("/")[2])], root)
        elif members := schema.get("anyOf") or schema.get("oneOf") or schema.get("allOf"):
            yield from branches(members, root)
        else:
            yield schema


def of_key(schema: Schema, key: str) -> Any:
    return schema.get("properties", {}).get(key, schema.get("additionalProperties"))


def of_place(schema: Schema, place: int) -> Any:
    first = schema.get("prefixItems", [])
    return first[place] if place < len(first) else schema.get("items")


def _tags_fit(value: dict[str, Any], schema: Schema) -> bool:
    tags = {key: field["const"] for key, field in schema.get("properties", {}).items() if "const" in field}
    return all(_meant(str(value[key]), [tag]) is not None for key, tag in tags.items() if key in value)


def _takes_any_text(schema: Schema) -> bool:
    return schema.get("type", "string") == "string" and not schema.keys() & {"enum", "const", "format", "pattern"}


def _labels_in(members: Iterable[Schema]) -> list[Any]:
    listed = (label for branch in members for label in branch.get("enum", [branch.get("const")]))
    return list(dict.fromkeys(label for label in listed if isinstance(label, str | int | float)))


def _meant(text: str, labels: Sequence[Any]) -> Any:
    """The label that is closest in spelling. None if there is none, or if two are as close."""
    for plain in (str, str.strip, _unwrapped, _caseless, _gapless):
        if labels and (spelling := plain(text)) and (alike := [x for x in labels if plain(str(x)) == spelling]):
            return alike[0] if len(alike) == 1 else None
    return None


def _unwrapped(text: str) -> str:
    while len(text := text.strip().removesuffix(".").removesuffix("。")) > 2 and text[0] + text[-1] in _WRAPPERS:
        text = text[1:-1]
    return text


def _caseless(text: str) -> str:
    return unicodedata.normalize("NFC", _unwrapped(text)).casefold()


def _gapless(text: str) -> str:
    return _GAP.sub("", " ".join(_caseless(text).split()))
