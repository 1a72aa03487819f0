"""The replies of Hugging Face's tasks, as typed columns. Servers differ, so each shape has a reader."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, NotRequired, TypedDict

import msgspec
import pyarrow as pa
from msgspec import inspect

from airflow_provider_llm._core.parsing.types import AnswerType, Invalid
from airflow_provider_llm._formats.replies import MALFORMED


class Label(TypedDict):
    label: str
    score: float


class Entity(TypedDict):
    label: str
    word: str
    start: NotRequired[int | None]
    end: NotRequired[int | None]
    score: float


class Filling(TypedDict):
    sequence: str
    token: NotRequired[int | None]
    token_str: str
    score: float


class Span(TypedDict):
    answer: str
    score: float
    start: NotRequired[int | None]
    end: NotRequired[int | None]


class Cells(TypedDict):
    answer: str
    cells: NotRequired[list[str] | None]
    coordinates: NotRequired[list[list[int]] | None]
    aggregator: NotRequired[str | None]


class Box(TypedDict):
    xmin: float
    ymin: float
    xmax: float
    ymax: float


class Detection(TypedDict):
    label: str
    score: float
    box: Box


class Mask(TypedDict):
    label: str
    score: NotRequired[float | None]
    mask: bytes


class Track(TypedDict):
    label: str
    audio: bytes


class SpeechSegment(TypedDict):
    label: str
    start: float
    end: float


# A file's cell holds its path.
_SCALARS = {
    inspect.StrType: pa.string(),
    inspect.BytesType: pa.string(),
    inspect.IntType: pa.int64(),
    inspect.FloatType: pa.float64(),
}


def _arrow_type(shape: inspect.Type) -> pa.DataType:
    if isinstance(shape, inspect.ListType):
        return pa.list_(_arrow_type(shape.item_type))
    if isinstance(shape, inspect.TypedDictType):
        return pa.struct([(field.name, _arrow_type(field.type)) for field in shape.fields])
    if isinstance(shape, inspect.UnionType):
        return _arrow_type(shape.types[0])
    return _SCALARS[type(shape)]


class RecordsAnswer(AnswerType):
    """The reply is stored as it came. `read` brings it into `shape`."""

    def __init__(self, shape: Any, read: Callable[[Any], Any]) -> None:
        self._shape, self._read = shape, read
        self.arrow_type = _arrow_type(inspect.type_info(shape))

    def parse(self, text: Any) -> Any:
        try:
            return msgspec.convert(self._read(msgspec.json.decode(text)), self._shape, strict=False)
        except msgspec.ValidationError as error:
            raise Invalid(f"The reply is not this task's answer: {error}") from None
        except MALFORMED:
            raise Invalid("The reply is not this task's answer.") from None


class RecordsWithFiles(RecordsAnswer):
    """A list of records with files in base64. It is stored as data, to keep them out of the raw column."""

    payload = "data"
    chunk_rows = 50
    has_files = True

    def cell(self, data: Any, row: Mapping[str, Any] | None = None) -> Any:
        return [
            {name: self.keep_file(value) if isinstance(value, bytes) else value for name, value in record.items()}
            for record in self.parse(data)
        ]


def one(reply: Any) -> Any:
    return reply[0] if isinstance(reply, list) else reply


def many(reply: Any) -> list[Any]:
    """Some servers wrap a list in another, and some leave a list of one unwrapped."""
    if not isinstance(reply, list):
        return [reply]
    return reply[0] if len(reply) == 1 and isinstance(reply[0], list) else reply


def labels(reply: Any) -> list[Any]:
    found = many(reply)
    if len(found) == 1 and "labels" in found[0]:
        pairs = zip(found[0]["labels"], found[0]["scores"], strict=True)
        found = [{"label": label, "score": score} for label, score in pairs]
    return sorted(({**item, "label": str(item["label"])} for item in found), key=lambda item: -float(item["score"]))


def entities(reply: Any) -> list[Any]:
    return [{**item, "label": _first(item, "entity_group", "entity")} for item in many(reply)]


def tracks(reply: Any) -> list[Any]:
    return [{"label": str(item["label"]), "audio": item["blob"]} for item in many(reply)]


def segments(reply: Any) -> list[Any]:
    return [{**item, "label": str(_first(item, "class", "label", "speaker"))} for item in many(reply)]


def classes(reply: Any) -> list[Any]:
    return [str(item) if isinstance(item, int | float) else item for item in many(reply)]


def numbers(reply: Any) -> list[Any]:
    return [item[0] if isinstance(item, list) and len(item) == 1 else item for item in many(reply)]


def texts(reply: Any) -> list[str]:
    names = "generated_text", "summary_text", "translation_text", "text"
    return [item if isinstance(item, str) else _first(item, *names) for item in many(reply)]


def _first(item: dict[str, Any], *names: str) -> Any:
    for name in names:
        if item.get(name) is not None:
            return item[name]
    raise KeyError(names[0])
