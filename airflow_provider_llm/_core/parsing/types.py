"""Decides whether a finished answer is what the task asked for, and builds its column."""

from __future__ import annotations

import json
import math
import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import cached_property, partial
from itertools import accumulate, chain
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel, Field, PydanticUserError, RootModel, TypeAdapter, ValidationError, create_model
from pydantic_core import PydanticSerializationError, to_json, to_jsonable_python

from airflow_provider_llm._core.contract.backend import Backend
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.output_types import as_object, base_of, field_values, has_fields, schema_of
from airflow_provider_llm._core.contract.requests import digest, find_setting
from airflow_provider_llm._core.parsing.columns import MISFIT as MISFIT
from airflow_provider_llm._core.parsing.columns import ColumnSchema, column_of, converted, fits
from airflow_provider_llm._core.parsing.labels import Labels, branches
from airflow_provider_llm._core.parsing.text import (
    ONLY_REASONING,
    has_defaults,
    json_candidates,
    with_long_numbers_quoted,
    without_reasoning,
    without_strays,
)
from airflow_provider_llm._core.parsing.validators import (
    USER_FAULT,
    context_of,
    invalid_for,
    nodes_of,
    takes_context,
    unreadable,
)
from airflow_provider_llm._core.parsing.validators import Invalid as Invalid

_LONG_NUMBER = re.compile(r"\d{19}|\d[eE]\+?\d\d")  # as any that is beyond 64 bits must be
_NOTHING_RETURNED = "A validator of output_type returned None, and must return the answer."
_WIDTH = 4
# Older ones cannot take a fixed-size list through Parquet when a row is null, as a failed row is.
_FIXED_SIZE = int(pa.__version__.partition(".")[0]) >= 26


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


class CheckedText(AnswerType):
    """Plain text with validators or constraints."""

    def __init__(self, output_type: Any) -> None:
        self._adapter: TypeAdapter[Any] = TypeAdapter(output_type)
        self.reads_rows = takes_context(self._adapter.core_schema)

    def problem(self, text: Any, row: Mapping[str, Any] | None = None) -> Invalid | None:
        try:
            self.cell(text, row)
        except Invalid as error:
            return error
        return None

    def cell(self, text: Any, row: Mapping[str, Any] | None = None) -> Any:
        try:
            text = self.parse(text)
            try:
                value = self._adapter.validate_python(text, context=context_of(row))
            except ValidationError:
                if text == text.strip():
                    raise
                # Many models end on a line break, which is not worth a repair.
                value = self._adapter.validate_python(text.strip(), context=context_of(row))
        except USER_FAULT as error:
            raise invalid_for(error) from None
        if not isinstance(value, str):
            raise Invalid(f"A validator of output_type returned {type(value).__name__}, and must return the text.")
        return value


class TypedAnswer(AnswerType):
    """An object with fields."""

    schema: dict[str, Any]
    _wrapper: str | None = None  # the key that a value travels under, if it is no object

    def __init__(self, output_type: Any) -> None:
        self.schema = schema_of(output_type) or {}
        self._type = as_object(output_type)
        self._adapter: TypeAdapter[Any] = TypeAdapter(self._type)
        try:
            written = self._adapter.json_schema(mode="serialization", by_alias=False, schema_generator=ColumnSchema)
        except PydanticUserError as error:
            raise InputError(f"output_type has no JSON schema: {error.message}") from None
        self._column = column_of(written)
        self.arrow_type, self.field_schema = self._column.type, written
        self.closed_fields = {name: values for name, values in field_values(written).items() if values}
        core = self._adapter.core_schema
        self.reads_rows = takes_context(core)
        self._has_defaults = has_defaults(self.schema)
        self._has_decimals = any(node.get("type") == "decimal" for node in nodes_of(core))
        self._has_serializers = "serialization" in _object_keys(core)
        self._labels = Labels(self.schema)
        self._field_names = _object_keys(self.schema)

    def parse(self, text: str | None, row: Mapping[str, Any] | None = None) -> Any:
        context = context_of(row)
        if text and text[0] == "{" and text[-1] == "}":
            try:
                return self._validate(self._exact(text), context)
            except USER_FAULT:  # the longer way below says why
                pass
        answer = super().parse(text)
        problem: Invalid | None = None
        valid: list[Any] = []
        bare = self._labels.bare(answer, self._wrapper)
        for candidate in [bare] if bare else self._candidates(answer):
            try:
                found = self._read(self._exact(candidate), context)
                if not valid or found != valid[0]:
                    valid.append(found)
            except USER_FAULT as error:
                latest = invalid_for(error, self._field_names, self._wrapper)
                problem = problem if problem and str(latest) == str(unreadable()) else latest
        if not valid:
            raise problem or unreadable("Reply with JSON alone.")
        if len(valid) > 1:
            raise Invalid("The answer holds several different JSON values.")
        return valid[0]

    def problem(self, text: Any, row: Mapping[str, Any] | None = None) -> Invalid | None:
        try:
            answer = self.parse(text, row)
            if self._has_decimals or _LONG_NUMBER.search(text):
                # Another answer would not mend a serializer.
                with suppress(_SerializerFault):
                    self._held(self._dumped(answer), check=True)
        except Invalid as error:
            return error
        return None

    def cell(self, text: str | None, row: Mapping[str, Any] | None = None) -> Any:
        return self._held(self._dumped(self.parse(text, row)))

    def spelling(self, text: str | None) -> str | None:
        """The one JSON text that stands for this answer and all equal ones. None if it is not usable in any row."""
        if self.reads_rows or not (isinstance(self._type, type) and issubclass(self._type, BaseModel)):
            return self._labels_only.spelling(text)
        try:
            answer = self.parse(text)
        except Invalid:
            return None
        keys = {name: field.validation_alias for name, field in self._type.model_fields.items()}
        values = {key if isinstance(key, str) else name: getattr(answer, name) for name, key in keys.items()}
        return to_json(values, serialize_unknown=True).decode()

    @cached_property
    def _labels_only(self) -> TypedAnswer:
        """The same closed fields, without the validators."""
        closed: dict[str, Any] = {key: Literal[values] for key, values in field_values(self.schema).items()}
        if self._wrapper:
            return WrappedAnswer(closed[self._wrapper], self._wrapper)
        defaults = {key: field.get("default", ...) for key, field in self.schema.get("properties", {}).items()}
        fields: dict[str, Any] = {
            f"field_{n}": (kind, Field(defaults.get(key, ...), alias=key))
            for n, (key, kind) in enumerate(closed.items())
        }
        return TypedAnswer(create_model("Labels", **fields))

    def _candidates(self, answer: str) -> list[str]:
        return json_candidates(answer)

    def _exact(self, text: str) -> str:
        return with_long_numbers_quoted(text) if self._has_decimals else text

    def _dumped(self, answer: Any) -> Any:
        # A warning would quote the answer.
        dump, is_as_declared = partial(self._adapter.dump_python, answer, mode="json", by_alias=False), True
        try:
            try:
                dumped = dump(warnings="error")
            except PydanticSerializationError:
                dumped, is_as_declared = dump(warnings=False), False
            dumped = self._fitted(dumped, answer) if self._has_serializers else dumped
        except USER_FAULT as error:
            cause = type(error.__cause__ or error).__name__
            raise _SerializerFault(f"A computed field or serializer of output_type raised {cause}.") from None
        if answer is None:
            raise _SerializerFault(_NOTHING_RETURNED)
        if not (is_as_declared or fits(self._column, dumped)):
            raise _SerializerFault("A validator or a default of output_type gave a value that is not of its type.")
        return dumped

    def _held(self, dumped: Any, check: bool = False) -> Any:
        try:
            value = converted(self._column, dumped)
            if check:
                pa.scalar(value, self._column.type)
        except MISFIT:
            message = "A value in the answer does not fit its column, such as a number over 64 bits."
            raise Invalid(message, f"{message} The column is {self.arrow_type}.") from None
        return value

    def _fitted(self, dumped: Any, answer: Any) -> Any:
        """A serializer that declares no return type leaves its column as it was, and may not fit it."""
        if fits(self._column, dumped):
            return dumped
        own = to_jsonable_python(_unserialized(answer))
        if not (self._column.fields and isinstance(dumped, dict)):
            return own
        fields = self._column.fields.items()
        return {name: (dumped if fits(field, dumped.get(name)) else own).get(name) for name, field in fields}

    def _validate(self, text: str, context: dict[str, Any]) -> Any:
        answer = self._adapter.validate_json(text, context=context)
        if not self._has_defaults:
            return answer
        value = json.loads(text)
        if (rest := without_strays(value, [self.schema], self.schema)) == value:
            return answer
        try:
            other = self._adapter.validate_json(json.dumps(rest), context=context)
        except ValidationError:
            return answer
        # An alias or a validator may have read those keys after all.
        given, left = (self._adapter.dump_python(one, exclude_unset=True, warnings=False) for one in (answer, other))
        if given == left:
            message = "The answer leaves out fields of output_type, and has other keys in their place."
            raise Invalid(message, f"{message} Use the schema's own keys.")
        return answer

    def _read(self, candidate: str, context: dict[str, Any]) -> Any:
        try:
            return self._validate(candidate, context)
        except ValidationError:
            if not (respelt := self._labels.respelt(candidate)):
                raise
        return self._validate(respelt, context)


class _SerializerFault(Invalid):
    """The answer is good, and the type's own code cannot write it."""


def _object_keys(schema: Any) -> set[Any]:
    """Every key that holds an object, at any depth."""
    return {key for node in nodes_of(schema) for key, value in node.items() if isinstance(value, dict)}


class WrappedAnswer(TypedAnswer):
    """A value with no fields, as a plain column. It travels in an object, since services demand one."""

    _wrapper: str

    def __init__(self, output_type: Any, key: str | None = None) -> None:
        field: dict[Any, Any] = {key: (output_type, ...)}
        super().__init__(create_model("Answer", **field) if key else output_type)
        [(self._wrapper, asked)] = self.schema["properties"].items()
        self._kinds = {branch.get("type", "any") for branch in branches([asked], self.schema) if "enum" not in branch}
        [self._name] = self.field_schema["properties"]
        definitions = {"$defs": self.field_schema["$defs"]} if "$defs" in self.field_schema else {}
        self.arrow_type = self.arrow_type.field(0).type
        self.field_schema = self.field_schema["properties"][self._name] | definitions
        members = branches([self.field_schema], self.field_schema)
        self._may_be_null = any(member.get("type", "null") == "null" for member in members)
        self.closed_fields = {"answer": self.closed_fields[self._name]} if self.closed_fields else {}

    def cell(self, text: str | None, row: Mapping[str, Any] | None = None) -> Any:
        if (value := super().cell(text, row)[self._name]) is None and not self._may_be_null:
            raise Invalid(_NOTHING_RETURNED)
        return value

    def _candidates(self, answer: str) -> list[str]:
        """A date, or Python's True, may come without quotes. Where any text would pass, prose is no answer."""
        takes_prose = self._labels.takes_any_text(self._wrapper)
        return json_candidates(answer) or ([] if takes_prose else [json.dumps(answer.strip())])

    def _read(self, candidate: str, context: dict[str, Any]) -> Any:
        """The value may come bare, or under another key."""
        try:
            value = json.loads(candidate)
        except ValueError:
            return super()._read(candidate, context)
        readings = [value]
        if isinstance(value, dict):
            may_be_bare = bool(self._kinds & {"object", "any"})
            if self._wrapper in value and not (may_be_bare and len(value) > 1):
                return super()._read(candidate, context)
            if len(value) == 1:
                readings = [value, *value.values()] if may_be_bare else [*value.values()]
            elif not may_be_bare:
                return super()._read(candidate, context)
        first, *others = (json.dumps({self._wrapper: reading}) for reading in readings)
        try:
            return super()._read(first, context)
        except ValidationError:
            for other in others:
                with suppress(ValidationError):
                    return super()._read(other, context)
            raise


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
    if base_of(output_type) is str:
        return AnswerType() if output_type is str else CheckedText(output_type)
    return TypedAnswer(output_type) if has_fields(output_type) else WrappedAnswer(output_type)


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
        tops = data[_WIDTH - 1 :: _WIDTH]  # NaN and infinity have every bit of the exponent set
        if (0x7F in tops or 0xFF in tops) and not math.isfinite(sum(memoryview(data).cast("f"))):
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
