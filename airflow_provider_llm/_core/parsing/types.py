"""Decides whether a finished answer is what the task asked for, and builds its column."""

from __future__ import annotations

import json
import math
from array import array
from collections.abc import Callable, Mapping, Sequence
from datetime import date, datetime
from itertools import accumulate, chain
from typing import Any, Literal, NamedTuple

import pyarrow as pa
from pydantic import BaseModel, PydanticUserError, RootModel, ValidationError, create_model
from pydantic_core import to_json, to_jsonable_python

from airflow_provider_llm._core.contract.backend import Backend
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.output_types import field_values, labels_of
from airflow_provider_llm._core.contract.requests import digest, find_setting
from airflow_provider_llm._core.parsing.labels import Labels
from airflow_provider_llm._core.parsing.text import (
    ONLY_REASONING,
    has_defaults,
    json_candidates,
    without_reasoning,
    without_strays,
)

_USER_FAULT = (Exception, SystemExit)  # whatever the code of an output_type may raise

_WIDTH = 4
# Older ones cannot take a fixed-size list through Parquet when a row is null, as a failed row is.
_FIXED_SIZE = int(pa.__version__.partition(".")[0]) >= 26


class _AnswerColumn(NamedTuple):
    type: pa.DataType
    convert: Callable[[Any], Any] | None = None  # from a JSON value, where Arrow cannot take it as it is
    fields: dict[str, _AnswerColumn] | None = None  # of a struct


MISFIT = (OverflowError, TypeError, ValueError, AttributeError, pa.ArrowException)  # from a value of another type
_JSON_TEXT = _AnswerColumn(pa.string(), lambda value: json.dumps(value, ensure_ascii=False))
_SCALARS = {"string": pa.string(), "integer": pa.int64(), "number": pa.float64(), "boolean": pa.bool_()}
_TIMES = {
    "date": _AnswerColumn(pa.date32(), date.fromisoformat),
    "date-time": _AnswerColumn(pa.timestamp("us", "UTC"), datetime.fromisoformat),
}


class Invalid(Exception):
    """The model finished, but its answer cannot be used. The message holds none of the answer."""

    def __init__(self, message: str, detail: str | None = None) -> None:
        super().__init__(message)
        self.detail = detail or message  # with a validator's own words, which may quote the row and so are never logged


class AnswerType:
    """Plain text."""

    schema: dict[str, Any] | None = None
    arrow_type = pa.string()
    payload = "text"  # the stored column that the methods are given
    chunk_rows = 10_000  # how many answers fit in memory together
    has_files = False
    reads_rows = False  # whether a validator may look at the row, so that the methods must be given it
    field_schema: dict[str, Any] = {}  # of the column, by the fields' own names
    closed_fields: Mapping[str, tuple[Any, ...]] = {}  # the values of each enum and boolean
    # Turns a file in an answer into what its cell holds. A table puts its path there.
    keep_file: Callable[[bytes], Any] = bytes

    def learn(self, sample: Any) -> None:
        """Shown one good answer before any column is built."""

    def column(self, cells: list[Any]) -> pa.Array:
        return pa.array(cells, self.arrow_type)

    def parse(self, text: Any) -> Any:
        if text and not (text := without_reasoning(text)):
            raise Invalid(ONLY_REASONING)
        if not text or text.isspace():
            raise Invalid("The model gave no answer.")
        return text

    def problem(self, text: Any, row: Mapping[str, Any] | None = None) -> Invalid | None:
        try:
            self.parse(text)
        except Invalid as error:
            return error
        return None

    def cell(self, text: Any, row: Mapping[str, Any] | None = None) -> Any:
        """The value for the answer column."""
        return self.parse(text)


class TypedAnswer(AnswerType):
    _label_field: str | None = None  # where a label that comes alone belongs

    def __init__(self, model: type[BaseModel]) -> None:
        try:
            self.schema = model.model_json_schema()
            written = model.model_json_schema(mode="serialization", by_alias=False)
            self._column = _column(written, written.get("$defs", {}))
        except PydanticUserError as error:
            raise InputError(f"output_type has no JSON schema: {error.message}") from None
        self.arrow_type, self.field_schema = self._column.type, written
        self.closed_fields = {name: values for name, values in field_values(written).items() if values}
        self._model = model
        self._validate = self._validate_whole if has_defaults(self.schema) else model.model_validate_json
        self._keys = {name: field.validation_alias or name for name, field in model.model_fields.items()}
        self._has_serializers = "serialization" in _object_keys(model.__pydantic_core_schema__)
        self._labels = Labels(self.schema)
        self._field_names = _object_keys(self.schema)

    def parse(self, text: str | None) -> BaseModel:
        if text and text[0] == "{" and text[-1] == "}":
            try:
                return self._validate(text)
            except _USER_FAULT:  # the longer way below says why
                pass
        reason = "The answer holds no JSON that can be read."
        answer = super().parse(text)
        valid: list[BaseModel] = []
        bare = self._labels.bare(answer, self._label_field)
        for candidate in [bare] if bare else json_candidates(answer):
            try:
                found = self._validate_respelling(candidate)
                if not valid or found != valid[0]:
                    valid.append(found)
            except ValidationError as error:
                reason = self._explain(error) or reason
            except Invalid as error:
                reason = str(error)
            except _USER_FAULT as error:
                reason = f"A validator of output_type raised {type(error).__name__}."
        if not valid:
            raise Invalid(reason)
        if len(valid) > 1:
            raise Invalid("The answer holds several different JSON values.")
        return valid[0]

    def cell(self, text: str | None, row: Mapping[str, Any] | None = None) -> Any:
        answer = self.parse(text)
        try:
            # A warning would quote the answer.
            dumped = answer.model_dump(mode="json", by_alias=False, warnings=False)
            if self._has_serializers:
                dumped = self._fitted(dumped, answer)
        except _USER_FAULT as error:
            cause = type(error.__cause__ or error).__name__
            raise Invalid(f"A computed field or serializer of output_type raised {cause}.") from None
        try:
            return _apply(self._column, dumped)
        except MISFIT:
            raise Invalid("A value in the answer does not fit its column.") from None

    def spelling(self, text: str | None) -> str | None:
        """The one JSON text that stands for this answer and all equal ones. None if it is not usable."""
        try:
            answer = self.parse(text)
        except Invalid:
            return None
        values = {key if isinstance(key, str) else name: getattr(answer, name) for name, key in self._keys.items()}
        return to_json(values, serialize_unknown=True).decode()

    def _fitted(self, dumped: Any, answer: BaseModel) -> Any:
        """A serializer that declares no return type leaves its column as it was, and may not fit it."""
        if _fits(self._column, dumped):
            return dumped
        own = to_jsonable_python(_unserialized(answer))
        if not (self._column.fields and isinstance(dumped, dict)):
            return own
        fields = self._column.fields.items()
        return {name: (dumped if _fits(field, dumped.get(name)) else own).get(name) for name, field in fields}

    def _validate_whole(self, text: str) -> BaseModel:
        answer, value = self._model.model_validate_json(text), json.loads(text)
        if (rest := without_strays(value, [self.schema], self.schema or {})) == value:
            return answer
        try:
            other = self._model.model_validate_json(json.dumps(rest))
        except ValidationError:
            return answer
        # An alias or a validator may have read those keys after all.
        given, left = (one.model_dump(exclude_unset=True, warnings=False) for one in (answer, other))
        if given == left:
            raise Invalid("The answer leaves out fields of output_type, and has other keys in their place.")
        return answer

    def _validate_respelling(self, candidate: str) -> BaseModel:
        try:
            return self._validate(candidate)
        except ValidationError:
            if not (respelt := self._labels.respelt(candidate)):
                raise
        return self._validate(respelt)

    def _explain(self, error: ValidationError) -> str | None:
        problems = []
        for problem in error.errors(include_input=False)[:5]:
            if problem["type"] == "json_invalid":
                return None
            # Other keys, a validator's words and a union's tag are the model's text, or may quote it.
            place = ".".join(str(s) if isinstance(s, int) or s in self._field_names else "*" for s in problem["loc"])
            kind = problem["type"]
            quotes = kind in ("value_error", "assertion_error", "union_tag_invalid") or "url" not in problem
            problems.append(f"{place or 'answer'}: {'rejected by a validator' if quotes else problem['msg']}")
        return "The answer fails output_type. " + "; ".join(problems)


def _object_keys(schema: Any) -> set[Any]:
    """Every key that holds an object, at any depth."""
    if isinstance(schema, dict):
        return {key for key, value in schema.items() if isinstance(value, dict)} | _object_keys(list(schema.values()))
    return set().union(*map(_object_keys, schema)) if isinstance(schema, list | tuple) else set()


class ChoiceAnswer(TypedAnswer):
    """One of a few labels, as a plain column. It travels in an object, since services demand one."""

    _label_field = "label"

    def __init__(self, choices: Sequence[object]) -> None:
        label: Any = Literal[tuple(choices)]
        super().__init__(create_model("Choice", label=(label, ...)))
        self.arrow_type = self.arrow_type.field(0).type
        self.field_schema = self.field_schema["properties"]["label"]
        self.closed_fields = {"answer": self.closed_fields["label"]}

    def cell(self, text: str | None, row: Mapping[str, Any] | None = None) -> Any:
        return super().cell(text)["label"]


def _unserialized(value: Any) -> Any:
    if isinstance(value, RootModel):
        return _unserialized(value.root)
    if isinstance(value, BaseModel):
        names = [*type(value).model_fields, *type(value).model_computed_fields]
        return {name: _unserialized(getattr(value, name)) for name in names}
    if isinstance(value, dict):
        return {key: _unserialized(item) for key, item in value.items()}
    return [_unserialized(item) for item in value] if isinstance(value, list | tuple | set) else value


def answer_type_for(output_type: Any) -> AnswerType:
    if labels := labels_of(output_type):
        return ChoiceAnswer(labels)
    return AnswerType() if output_type is str else TypedAnswer(output_type)


def packed(vector: Sequence[float]) -> bytes:
    return array("f", vector).tobytes()


def task_answer_type(backend: Backend) -> AnswerType | None:
    """The type that the task gives its answers. None leaves that to `output_type`."""
    if (own := backend.answer_type()) or backend.generation.task != "embedding":
        return own
    dimensions = find_setting(backend.generation.request_params, ("dimensions",))
    return VectorAnswer(int(dimensions) if dimensions else None)


class VectorAnswer(AnswerType):
    payload = "data"
    chunk_rows = 2_000

    def __init__(self, dimensions: int | None = None) -> None:
        self._dimensions = dimensions

    @property
    def arrow_type(self) -> pa.DataType:
        return pa.list_(pa.float32(), self._dimensions if self._dimensions and _FIXED_SIZE else -1)

    def learn(self, sample: Any) -> None:
        self._dimensions = self._dimensions or len(sample) // _WIDTH

    def parse(self, data: Any) -> bytes:
        if not data:
            raise Invalid("The model gave no embedding.")
        if self._dimensions and len(data) != self._dimensions * _WIDTH:
            raise Invalid(f"The embedding has {len(data) // _WIDTH} dimensions, not {self._dimensions}.")
        if not math.isfinite(sum(memoryview(data).cast("f"))):
            raise Invalid("The embedding holds a value that is not a number.")
        return data

    def column(self, cells: list[Any]) -> pa.Array:
        floats = pa.py_buffer(b"".join(filter(None, cells)))
        values = pa.Array.from_buffers(pa.float32(), floats.size // _WIDTH, [None, floats])
        offsets = pa.array(accumulate((len(cell or b"") // _WIDTH for cell in cells), initial=0), pa.int32())
        missing = pa.array([cell is None for cell in cells], pa.bool_())
        return pa.ListArray.from_arrays(offsets, values, mask=missing).cast(self.arrow_type)


def question_of(schema: Mapping[str, Any]) -> str:
    """The same for schemas that differ only in the names of their classes and the order of their fields."""
    definitions = {f"#/$defs/{name}": part for name, part in schema.get("$defs", {}).items()}
    references: list[str] = []

    def numbered(node: Any) -> Any:
        if isinstance(node, Mapping):
            return {
                k: sorted(v, key=str) if k == "required" and isinstance(v, list) else numbered(v)
                for k, v in sorted(node.items())
            }
        if not (isinstance(node, str) and node in definitions):
            return list(map(numbered, node)) if isinstance(node, list) else node
        if node not in references:
            references.append(node)
        return references.index(node)

    # The references grow as the classes are read.
    classes = chain([schema], map(definitions.__getitem__, references))
    return digest([numbered({k: v for k, v in one.items() if k not in ("title", "$defs")}) for one in classes])


def _apply(column: _AnswerColumn, value: Any) -> Any:
    return value if value is None or column.convert is None else column.convert(value)


def _fits(column: _AnswerColumn, value: Any) -> bool:
    """Whether the column would give the value back."""
    try:
        value = _apply(column, value)
        return _same_shape(value, pa.scalar(value, column.type).as_py())
    except MISFIT:
        return False


def _same_shape(given: Any, held: Any) -> bool:
    """Arrow takes a text for a list of its letters, and any dict for a struct."""
    if isinstance(held, dict):
        return (
            isinstance(given, dict)
            and (not given or not held.keys().isdisjoint(given))
            and all(_same_shape(given.get(name), value) for name, value in held.items())
        )
    if isinstance(held, list | tuple):
        return isinstance(given, list | tuple) and all(map(_same_shape, given, held))
    return True


def _column(schema: Any, definitions: Mapping[str, Any], inside: tuple[str, ...] = ()) -> _AnswerColumn:
    """What has no fixed shape (a union of types, `Any`, recursion) becomes JSON text."""
    if not isinstance(schema, Mapping):
        return _JSON_TEXT
    if "$ref" in schema:
        name = schema["$ref"].rpartition("/")[2]
        return _JSON_TEXT if name in inside else _column(definitions[name], definitions, (*inside, name))

    def child(part: Any) -> _AnswerColumn:
        return _column(part, definitions, inside)

    if "anyOf" in schema:
        choices = [child(choice) for choice in schema["anyOf"] if choice.get("type") != "null"]
        if choices and all(choice == choices[0] for choice in choices):
            return choices[0]
        return _AnswerColumn(pa.float64()) if {c.type for c in choices} == {pa.int64(), pa.float64()} else _JSON_TEXT
    kind = schema.get("type")
    if kind == "array" and "items" in schema and "prefixItems" not in schema:
        item = child(schema["items"])
        return _AnswerColumn(pa.list_(item.type), item.convert and (lambda items: [_apply(item, i) for i in items]))
    if kind == "object" and schema.get("properties") and not schema.get("additionalProperties"):
        return _struct({name: child(part) for name, part in schema["properties"].items()})
    if kind == "object" and not schema.get("properties") and isinstance(schema.get("additionalProperties"), Mapping):
        value = child(schema["additionalProperties"])
        return _AnswerColumn(
            pa.map_(pa.string(), value.type), lambda items: [(k, _apply(value, v)) for k, v in items.items()]
        )
    if kind == "string" and schema.get("format") in _TIMES:
        return _TIMES[schema["format"]]
    return _AnswerColumn(_SCALARS[kind]) if isinstance(kind, str) and kind in _SCALARS else _JSON_TEXT


def _struct(fields: dict[str, _AnswerColumn]) -> _AnswerColumn:
    arrow_type = pa.struct([(name, field.type) for name, field in fields.items()])
    if not any(field.convert for field in fields.values()):
        return _AnswerColumn(arrow_type, None, fields)
    return _AnswerColumn(
        arrow_type, lambda value: {name: _apply(f, value.get(name)) for name, f in fields.items()}, fields
    )
