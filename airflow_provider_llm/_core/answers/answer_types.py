"""Decides whether a finished answer is what the task asked for, and builds its column."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import pyarrow as pa
from pydantic import BaseModel, PydanticUserError, RootModel, ValidationError, create_model
from pydantic_core import to_json, to_jsonable_python

from airflow_provider_llm._core.answers.json_in_text import json_candidates
from airflow_provider_llm._core.answers.labels import Labels
from airflow_provider_llm._core.answers.reasoning import ONLY_REASONING, without_reasoning
from airflow_provider_llm._core.answers.schema_columns import MISFIT, apply, column_for, fits
from airflow_provider_llm._core.answers.stray_keys import has_defaults, without_strays
from airflow_provider_llm._core.contract.closed_fields import field_values
from airflow_provider_llm._core.contract.description import labels_of
from airflow_provider_llm._core.contract.errors import InputError

_USER_FAULT = (Exception, SystemExit)  # whatever the code of an output_type may raise


class Invalid(Exception):
    """The model finished, but its answer cannot be used. The message holds none of the answer."""


class AnswerType:
    """Plain text."""

    schema: dict[str, Any] | None = None
    arrow_type = pa.string()
    payload = "text"  # the stored column that the methods are given
    chunk_rows = 10_000  # how many answers fit in memory together
    has_files = False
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

    def problem(self, text: Any) -> str | None:
        try:
            self.parse(text)
        except Invalid as error:
            return str(error)
        return None

    def cell(self, text: Any) -> Any:
        """The value for the answer column."""
        return self.parse(text)


class TypedAnswer(AnswerType):
    _label_field: str | None = None  # where a label that comes alone belongs

    def __init__(self, model: type[BaseModel]) -> None:
        try:
            self.schema = model.model_json_schema()
            written = model.model_json_schema(mode="serialization", by_alias=False)
            self._column = column_for(written)
        except PydanticUserError as error:
            raise InputError(f"output_type has no JSON schema: {error.message}") from None
        self.arrow_type, self.field_schema = self._column.type, written
        self.closed_fields = {name: values for name, values in field_values(written).items() if values}
        self._model = model
        self._validate = self._validate_whole if has_defaults(self.schema) else model.model_validate_json
        self._keys = {name: field.validation_alias or name for name, field in model.model_fields.items()}
        self._has_serializers = "'serialization': {" in repr(model.__pydantic_core_schema__)
        self._labels = Labels(self.schema)
        self._field_names = set(re.findall(r"'([^']+)': \{", repr(self.schema)))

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

    def cell(self, text: str | None) -> Any:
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
            return apply(self._column, dumped)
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
        if fits(self._column, dumped):
            return dumped
        own = to_jsonable_python(_unserialized(answer))
        if not (self._column.fields and isinstance(dumped, dict)):
            return own
        fields = self._column.fields.items()
        return {name: (dumped if fits(field, dumped.get(name)) else own).get(name) for name, field in fields}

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


class ChoiceAnswer(TypedAnswer):
    """One of a few labels, as a plain column. It travels in an object, since services demand one."""

    _label_field = "label"

    def __init__(self, choices: Sequence[object]) -> None:
        label: Any = Literal[tuple(choices)]
        super().__init__(create_model("Choice", label=(label, ...)))
        self.arrow_type = self.arrow_type.field(0).type
        self.field_schema = self.field_schema["properties"]["label"]
        self.closed_fields = {"answer": self.closed_fields["label"]}

    def cell(self, text: str | None) -> Any:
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
