"""What a Hugging Face task's inputs and parameters must be. Errors name the field and never quote its value."""

from __future__ import annotations

import base64
import math
from collections.abc import Mapping
from typing import Annotated, Any, Literal

import msgspec
from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from airflow_provider_llm._core.contract.errors import InputError, RowError

_DTYPE_BYTES = {"float16": 2, "bfloat16": 2, "float32": 4}


def _from_json(value: Any) -> Any:
    """A CSV cell can hold a list or a table only as JSON text."""
    try:
        return msgspec.json.decode(value) if isinstance(value, str) else value
    except (msgspec.DecodeError, RecursionError):
        return value


def _split(labels: Any) -> Any:
    if not isinstance(labels, str):
        return labels
    listed = _from_json(labels)
    return listed if isinstance(listed, list) else [label.strip() for label in labels.split(",") if label.strip()]


_Labels = Annotated[list[Annotated[str, Field(pattern=r"\S")]], Field(min_length=1), BeforeValidator(_split)]
_Shape = Annotated[list[Annotated[int, Field(ge=1)]], Field(min_length=1), BeforeValidator(_from_json)]
_COUNT = "a whole number, at least 1"


class Parameters(BaseModel):
    """Each description completes "must be"."""

    model_config = ConfigDict(extra="allow", strict=True, allow_inf_nan=False)

    min_length: int | None = Field(None, ge=1, description=_COUNT)
    max_length: int | None = Field(None, ge=1, description=_COUNT)
    top_k: int | None = Field(None, ge=1, description=_COUNT)
    top_p: float | None = Field(None, ge=0, le=1, description="a number from 0 to 1")
    temperature: float | None = Field(None, ge=0, le=100, description="a number from 0 to 100")
    repetition_penalty: float | None = Field(None, ge=0, le=100, description="a number from 0 to 100")
    max_time: float | None = Field(None, ge=0, le=120, description="a number from 0 to 120")
    num_return_sequences: int | None = Field(None, ge=1, le=10, description="a whole number from 1 to 10")
    return_full_text: bool | None = Field(None, description="true or false")
    multi_label: bool | None = Field(None, description="true or false")
    candidate_labels: _Labels | None = Field(None, description="one or more labels, as a list or with commas between")
    shape: _Shape | None = Field(None, description="a list of whole numbers, each at least 1")
    dtype: Literal["float16", "float32", "bfloat16"] | None = Field(None, description="float16, float32 or bfloat16")


class CommunityParameters(Parameters):
    min_length: int | None = Field(None, ge=1, le=500, description="a whole number from 1 to 500")
    max_length: int | None = Field(None, ge=1, le=500, description="a whole number from 1 to 500")


class TGIParameters(Parameters):
    top_p: float | None = Field(None, gt=0, lt=1, description="a number above 0 and below 1")
    temperature: float | None = Field(None, gt=0, le=100, description="a number above 0, up to 100")
    max_length: None = Field(None, description="left out, since TGI takes only max_tokens")


def parameters(bounds: type[Parameters], given: Mapping[str, Any]) -> dict[str, Any]:
    """The parameters as they are sent. One that is None is left out."""
    try:
        valid = bounds.model_validate(given)
    except ValidationError as error:
        names = dict.fromkeys(str(problem["loc"][0]) for problem in error.errors())
        reasons = "; ".join(f"{name} must be {bounds.model_fields[name].description}" for name in names)
        raise RowError(f"{reasons}.", "bad_parameter") from None
    if (valid.min_length or 0) > (valid.max_length or math.inf):
        raise RowError("min_length must be from 1 to max_length.", "bad_parameter")
    return {name: getattr(valid, name) if name in bounds.model_fields else value for name, value in _set(given)}


def _set(values: Mapping[str, Any]) -> list[tuple[str, Any]]:
    return [(name, value) for name, value in values.items() if value is not None]


def cell_value(name: str, value: Any) -> Any:
    """A parameter from a column, where a CSV file has made text of a number or a truth value."""
    if not isinstance(value, str) or name not in Parameters.model_fields or name in ("candidate_labels", "dtype"):
        return value
    return _from_json(value.lower())


def text(name: str, value: Any) -> str:
    if not isinstance(value, str) or not value.strip():
        raise RowError(f"{name} must be text that is not empty.", "bad_input")
    return value


def history(name: str, value: Any) -> list[str]:
    value = _from_json(value) or []
    if not isinstance(value, list) or not all(isinstance(item, str) for item in value):
        raise RowError(f"{name} must be a list of texts.", "bad_input")
    return value


def sentences(name: str, value: Any) -> list[str]:
    if found := history(name, value):
        return found
    raise RowError(f"{name} must hold at least one text.", "bad_input")


def table(name: str, value: Any) -> dict[str, list[str]]:
    """Columns of text, which is all that the servers take. A record of single values is a table of one row."""
    value = _from_json(value)
    # In a struct column, each row also has the other rows' fields, as nulls.
    columns = dict(_set(value)) if isinstance(value, dict) else {}
    if not any(isinstance(cells, list) for cells in columns.values()):
        columns = {column: [cell] for column, cell in columns.items()}
    lengths = {len(cells) if isinstance(cells, list) else 0 for cells in columns.values()}
    if len(lengths) != 1 or 0 in lengths:
        raise RowError(f"{name} must map column names to lists of equal length that are not empty.", "bad_input")
    if any(isinstance(cell, list | dict) for cells in columns.values() for cell in cells):
        raise RowError(f"The cells of {name} must be text or numbers.", "bad_input")
    return {column: ["" if cell is None else str(cell) for cell in cells] for column, cells in columns.items()}


def file(name: str, value: Any) -> bytes:
    # Text is never passed on in a file's place: some servers would open it as a path or URL.
    if isinstance(value, str):
        raise InputError("This task takes the bytes of a file, not text. Name a column of paths in file_columns.")
    return tensor(name, value)


def tensor(name: str, value: Any) -> bytes:
    try:
        data = base64.b64decode(value["data"] if isinstance(value, dict) else value, validate=True)
    except (KeyError, TypeError, ValueError):
        data = b""
    if not data:
        raise RowError(f"{name} must be bytes that are not empty.", "bad_input")
    return data


def tensor_size(data: bytes, shape: list[int], dtype: str) -> None:
    needed = math.prod(shape) * _DTYPE_BYTES[dtype]
    if len(data) != needed:
        raise RowError(f"The tensor has {len(data):,} bytes, but its shape and dtype need {needed:,}.", "bad_input")
