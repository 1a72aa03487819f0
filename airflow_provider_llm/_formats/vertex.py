"""What Vertex AI adds to Gemini's bodies: lines that carry their id, and settings that its import takes."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping
from typing import Any, NoReturn

import msgspec

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.results import Result, failure
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats import gemini

# No field is documented to carry an id. A key beside the request and the request's labels are both seen to come back.
_KEY_PREFIX = "airflow_llm."  # or an id of digits may come back as a number
_LABEL = "airflow_llm_id"
_LABEL_PIECE = re.compile(".{1,62}")  # a label holds 63 characters, and no capitals
_FIELDS_OF_A_LINE = frozenset(("key", "request", "response", "status", "processed_time"))
_EMPTY = (b"null", b"{}", b'""')

_MAX_DEPTH = 15
_COLUMN_NAME = re.compile(r"[A-Za-z_][A-Za-z0-9_]{0,299}")
_KINDS = {dict: "an object", list: "a list", str: "text", bool: "a boolean", int: "a number", float: "a number"}


def settings(generation: Generation, *, for_job: bool) -> dict[str, Any]:
    params = dict(generation.request_params)
    labels = params.pop("labels", None)
    generation = generation.model_copy(update={"request_params": params})
    body = gemini.job_settings(generation) if for_job else gemini.settings(generation)
    config = body["generationConfig"]
    if for_job and generation.output_schema and "responseSchema" in config:
        try:
            ImportColumns().add({"generationConfig": {"responseSchema": config["responseSchema"]}})
        except InputError:
            del config["responseSchema"]  # the system text states it too
    return body | {"labels": labels} if labels else body


def labelled(body: dict[str, Any], labels: Mapping[str, str]) -> dict[str, Any]:
    own = body.get("labels") or {}
    return body | {"labels": {**own, **labels}} if labels and isinstance(own, dict) else body


def line(id_: str, body: dict[str, Any]) -> bytes:
    pieces = _LABEL_PIECE.findall(id_.encode().hex())
    labels = {f"{_LABEL}{place}": f"x{piece}" for place, piece in enumerate(pieces)}
    return msgspec.json.encode({"key": _KEY_PREFIX + id_, "request": labelled(body, labels)})


class _Echo(msgspec.Struct, gc=False):
    labels: dict[str, Any] | None = None


_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_decode_echo = msgspec.json.Decoder(_Echo).decode


def parse_line(line: bytes) -> Result:
    fields = {name: raw for name, raw in _decode_fields(line).items() if len(raw) > 4 or bytes(raw) not in _EMPTY}
    outcome: dict[str, Any] = {name: fields[name] for name in ("response", "status", "error") if name in fields}
    if not outcome and "request" in fields and fields.keys() <= _FIELDS_OF_A_LINE:
        result = failure("The job did not reach this request.", "not_reached")
    else:
        if "status" in outcome:
            outcome["status"] = _error(msgspec.json.decode(outcome["status"]))
        result = gemini.parse_line(msgspec.json.encode(outcome))
    result.id = _id(fields)
    return with_own_id(result)


def with_own_id(result: Result) -> Result:
    """Also for a damaged line, whose key was found in its text."""
    result.id = result.id and result.id.removeprefix(_KEY_PREFIX)
    return result


def _id(fields: Mapping[str, msgspec.Raw]) -> str | None:
    if "key" in fields:
        return str(msgspec.json.decode(fields["key"]))
    labels = (_decode_echo(fields["request"]).labels if "request" in fields else None) or {}
    pieces = [value[1:] for name, value in sorted(labels.items()) if name.startswith(_LABEL) and value]
    return bytes.fromhex("".join(pieces)).decode() or None


def _error(status: Any) -> Any:
    """The error in a status such as `Bad Request: {"error": {…}}`."""
    try:
        stated = msgspec.json.decode(status[status.index("{") :], type=dict)
    except (AttributeError, ValueError, msgspec.MsgspecError):
        return status
    error = stated.get("error", stated)
    return error if isinstance(error, dict) and "code" in error else status


class ImportColumns:
    """The types that the requests of one file give to each of their fields."""

    def __init__(self) -> None:
        self._kinds: dict[tuple[str, ...], str] = {}

    def add(self, request: Mapping[str, Any]) -> None:
        for name, value in request.items():
            if name in ("cachedContent", "cached_content") and value:
                _refuse(("request", name), "names an explicit cache")
            self._add_field(("request",), name, value)

    def _add_field(self, path: tuple[str, ...], name: str, value: Any) -> None:
        if not _COLUMN_NAME.fullmatch(name):
            _refuse(path, "has a field whose name is not plain letters, digits and underscores")
        self._add((*path, name), value)

    def _add(self, path: tuple[str, ...], value: Any) -> None:
        if value is None:
            return
        kind = _KINDS[type(value)]
        if (before := self._kinds.setdefault(path, kind)) != kind:
            _refuse(path, f"is {before} in one place and {kind} in another")
        if isinstance(value, list):
            for item in value:
                if isinstance(item, list):
                    _refuse(path, "is a list of lists")
                self._add((*path, "[]"), item)
        elif isinstance(value, dict):
            if not value:
                _refuse(path, "is an empty object")
            if len(path) - path.count("[]") > _MAX_DEPTH:
                _refuse(path, f"is nested more than {_MAX_DEPTH} levels deep")
            for name, part in value.items():
                self._add_field(path, name, part)


class _VertexInputLine(msgspec.Struct, gc=False):
    request: dict[str, msgspec.Raw]


def check_lines(lines: Iterable[bytes]) -> None:
    columns, decode = ImportColumns(), msgspec.json.Decoder(_VertexInputLine).decode
    last: dict[str, msgspec.Raw] = {}
    for line in lines:
        request = decode(line).request
        # Settings are the same on every line, and a schema takes long to walk.
        columns.add({name: msgspec.json.decode(raw) for name, raw in request.items() if last.get(name) != raw})
        last = request


def _refuse(path: tuple[str, ...], fault: str) -> NoReturn:
    place = ".".join(path).replace(".[]", "[]")
    raise InputError(
        f'A Vertex AI batch job cannot take these requests: {place} {fault}. Change that, or use mode="live", '
        "which costs twice as much."
    )
