"""The fields of an answer, and when a label as a person typed it is the same as a field's value."""

from __future__ import annotations

import re
import unicodedata
from collections.abc import Hashable, Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime, time, timedelta
from decimal import Decimal
from typing import Any
from uuid import UUID

import msgspec
import pyarrow as pa
from pydantic import TypeAdapter, ValidationError

from airflow_provider_llm._core.parsing.labels import Schema, branches, of_key, of_place
from airflow_provider_llm._core.parsing.types import answer_type_for

WHOLE = "answer"  # the one field of an answer that has no fields

_TRUTHS = dict.fromkeys(("true", "t", "yes", "y"), True) | dict.fromkeys(("false", "f", "no", "n"), False)
_NOTHING = ("none", "null", "n/a", "na", "-")
_NUMBER = re.compile(r"[+-]?(?:\d+\.?\d*|\.\d+)(?:e[+-]?\d{1,3})?")
_GROUPED = re.compile(r"[+-]?[1-9]\d{0,2}(?:[, ]\d{3})+(?:\.\d+)?")
_INVISIBLE = dict.fromkeys(map(ord, "\u200b\u200e\u200f\u2060\ufeff\u00ad"))
_FORMATS: dict[str, TypeAdapter[Any]] = {
    "time": TypeAdapter(time),
    "duration": TypeAdapter(timedelta),
    **dict.fromkeys(("uuid", "uuid4"), TypeAdapter(UUID)),
}
_DIGITS = 12  # a spreadsheet's arithmetic spoils the later ones


class Field:
    """`key` takes a label or an answer's value to something that is equal for those that mean the same."""

    def __init__(
        self,
        name: str | None,
        kind: pa.DataType,
        choices: tuple[Any, ...] | None = None,
        schemas: tuple[Any, Schema] = ({}, {}),
    ) -> None:
        """`schemas` are the field's own and the whole answer's."""
        self._schema, self._root = schemas
        self.name, self.kind, self.choices = name, kind, choices
        self.is_number = choices is None and _is_numeric(kind)
        self._spellings: dict[Hashable, list[Any]] = {}
        is_yes_or_no = all(_truth(choice) is not None for choice in choices or () if choice is not None)
        for choice in choices or ():
            for spelling in _spellings(choice, is_yes_or_no or isinstance(choice, bool) or choice in ("yes", "no")):
                self._spellings.setdefault(spelling, []).append(choice)
            # The column of a field whose values are of several types holds JSON.
            self._spellings.setdefault(("exact", msgspec.json.encode(choice).decode()), [choice])

    def key(self, value: Any) -> Hashable:
        if self.choices is None:
            return _key(value, self.kind)
        for spelling in _spellings(value):
            if len(found := self._spellings.get(spelling, [])) == 1:
                return short(found[0], None)
        return _Unknown((_folded(value),))

    def can_give(self, label: Any) -> bool:
        if self.choices is None:
            return _is_readable(label, [self._schema], self._root)
        return not isinstance(self.key(label), _Unknown)

    def for_labels(self, kind: pa.DataType) -> Field:
        """A reader of files turns "007" and "yes" into numbers and booleans, so a text answer is read likewise."""
        if self.choices is None and pa.types.is_string(self.kind) and (_is_numeric(kind) or pa.types.is_boolean(kind)):
            read = Field(self.name, kind)
            read.is_number = False
            return read
        return self


class _Unknown(tuple[str, ...]):
    """A label that is none of a field's choices."""


def fields_of(output_type: Any) -> dict[str, Field]:
    answer_type = answer_type_for(output_type)
    kind, choices = answer_type.arrow_type, answer_type.closed_fields
    root = answer_type.field_schema
    if pa.types.is_struct(kind):
        own = next(one for one in branches([root], root) if "properties" in one)
        return {f.name: _field(f.name, f.type, choices.get(f.name), of_key(own, f.name), root) for f in kind}
    return {WHOLE: _field(None, kind, choices.get(WHOLE), root, root)}


def _field(name: str | None, kind: pa.DataType, choices: tuple[Any, ...] | None, own: Any, root: Schema) -> Field:
    # The column of a Decimal that does not state its digits holds text.
    formats = {branch.get("format") for branch in branches([own], root) if branch.get("type") != "null"}
    return Field(name, pa.float64() if formats == {"decimal"} else kind, choices, (own, root))


def find_field(fields: Mapping[str, Field], name: str, wanted: int) -> Field | None:
    """Where one field is `wanted`, a plain answer and a type's only field stand in for each other."""
    if name in fields:
        return fields[name]
    only, *others = fields.values() or [None]
    return only if only and wanted == 1 and not others and (only.name is None or name == WHOLE) else None


def short(value: Any, chars: int | None = 400) -> str:
    text = str(value) if isinstance(value, str | Decimal) else msgspec.json.encode(value).decode()
    return text if chars is None or len(text) <= chars else text[:chars] + "…"


def _spellings(value: Any, as_truth: bool = True) -> Iterable[Hashable]:
    """From the strictest, so that choices which differ only in case or punctuation stay apart."""
    text = _folded(value)
    yield "exact", short(value, None).strip()
    yield "folded", text
    if (number := _number(value)) is not None:
        yield "number", number
    else:
        yield "joined", re.sub(r"[ \-]", "", text)
    if as_truth and (truth := _truth(value)) is not None:
        yield "truth", truth
    if text in _NOTHING:
        yield "nothing"


def _key(value: Any, kind: pa.DataType) -> Hashable:
    if value is None or (isinstance(value, str) and _folded(value) in _NOTHING):
        return None
    if pa.types.is_nested(kind):
        return _nested_key(value, kind)
    if pa.types.is_boolean(kind) and (truth := _truth(value)) is not None:
        return truth
    if _is_numeric(kind) and (number := _number(value)) is not None:
        return number
    if pa.types.is_temporal(kind) or (isinstance(value, str) and re.match(r"\d{4}-\d\d-\d\d", value)):
        with suppress(ValueError, OverflowError):
            moment = datetime.fromisoformat(str(value).strip())
            return moment.astimezone(UTC) if moment.tzinfo else moment.replace(tzinfo=UTC)
    return _folded(value)


def _nested_key(value: Any, kind: pa.DataType) -> Hashable:
    """A cell holds JSON, or a list's items with commas between them. Their order does not count."""
    value = _decoded(value)
    if pa.types.is_struct(kind) or pa.types.is_map(kind):
        if not isinstance(value, dict):
            return _folded(value)
        if pa.types.is_map(kind):
            return frozenset((_folded(name), _key(item, kind.item_type)) for name, item in value.items())
        return tuple(_key(value.get(field.name), field.type) for field in kind)
    return frozenset(_key(item, kind.value_type) for item in _items(value)) or None


def _decoded(value: Any) -> Any:
    with suppress(msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(value) if isinstance(value, str) else value
    return value


def _items(value: Any) -> list[Any]:
    if isinstance(value, list):
        return value
    return [item.strip(" '\"") for item in re.split(r"[,;|\n]", short(value, None).strip("[] ")) if item.strip()]


def _is_readable(label: Any, schemas: Iterable[Any], root: Schema) -> bool:
    """Whether `_key` reads the label as a value of one of these types."""
    if _key(label, pa.string()) is None or not (members := list(branches(schemas, root))):
        return True
    return any(_is_of_type(label, member, root) for member in members)


def _is_of_type(label: Any, schema: Schema, root: Schema) -> bool:
    kind, form, value = schema.get("type"), schema.get("format"), _decoded(label)
    if "enum" in schema or "const" in schema:
        read = _number if kind in ("integer", "number") else _folded
        return read(label) in map(read, schema.get("enum") or [schema["const"]])
    if kind == "array":
        return all(_is_readable(item, [of_place(schema, n)], root) for n, item in enumerate(_items(value)))
    if kind == "object":
        if not isinstance(value, dict) or (value and not any(of_key(schema, key) for key in value)):
            return False
        return all(_is_readable(item, [of_key(schema, key)], root) for key, item in value.items())
    if kind in ("integer", "number") or form == "decimal":
        return (number := _number(label)) is not None and (kind != "integer" or number == number.to_integral_value())
    if form in ("date", "date-time"):
        return isinstance(_key(label, pa.date32()), datetime)
    if form in _FORMATS:
        with suppress(ValidationError):
            return _FORMATS[form].validate_python(str(label).strip()) is not None
        return False
    if kind == "boolean":
        return _truth(label) is not None
    return kind != "null"


def _folded(value: Any) -> str:
    text = unicodedata.normalize("NFKC", short(value, None)).translate(_INVISIBLE)
    return " ".join(text.casefold().replace("_", " ").split())


def _number(value: Any) -> Decimal | None:
    text = _folded(value).replace("\u2212", "-").strip("$€£ ")
    text = re.sub("[, ]", "", text) if _GROUPED.fullmatch(text) else text.replace(",", ".")
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        return None
    number = Decimal(text)
    return number if number == number.to_integral_value() else Decimal(f"{number:.{_DIGITS}g}")


def _truth(value: Any) -> bool | None:
    number = _number(value)
    return bool(number) if number in (0, 1) else _TRUTHS.get(_folded(value))


def _is_numeric(kind: pa.DataType) -> bool:
    return bool(pa.types.is_integer(kind) or pa.types.is_floating(kind) or pa.types.is_decimal(kind))
