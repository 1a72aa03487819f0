"""Tells what a newer release wrote from what is damaged."""

from __future__ import annotations

import msgspec
from pydantic import ValidationError

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Model
from airflow_provider_llm._core.storage.locations import Location

FORMAT_VERSION = 3
_UNKNOWN_TO_US = ("extra_forbidden", "union_tag_invalid", "literal_error")


class _Versioned(msgspec.Struct):
    format_version: int


def parse_record(model: type[Model], data: bytes, file: Location) -> Model | None:
    """None if it is damaged. A field, kind or word that we do not know is a newer release's."""
    try:
        refuse_newer(data, file)
        return model.model_validate_json(data)
    except (msgspec.DecodeError, UnicodeDecodeError):
        return None
    except ValidationError as error:
        if all(problem["type"] in _UNKNOWN_TO_US for problem in error.errors()):
            raise RecordError(f"{file} was written by a newer airflow-provider-llm. Upgrade this worker.") from None
        return None


def refuse_newer(data: bytes, file: Location, known: int = FORMAT_VERSION) -> None:
    if (version := msgspec.json.decode(data, type=_Versioned).format_version) > known:
        raise newer_format(file, version)


def newer_format(file: Location, version: object) -> RecordError:
    return RecordError(f"{file} has format version {version}, from a newer airflow-provider-llm. Upgrade this worker.")
