"""Checks requests against botocore's service models, including the rules that botocore leaves to AWS."""

import base64
import re
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import botocore.session
import msgspec

from airflow_provider_llm.testing._calls import Json, ServiceError
from airflow_provider_llm.testing._jobs import Record

_JSON_TYPES: dict[str, tuple[type, ...]] = {
    "structure": (dict,),
    "map": (dict,),
    "list": (list,),
    "string": (str,),
    "blob": (str,),
    "timestamp": (str, int, float),
    "boolean": (bool,),
    "integer": (int,),
    "long": (int,),
    "float": (int, float),
    "double": (int, float),
}

_STRICT_RECORD_ID = re.compile(r"[a-zA-Z0-9]{11}")


class _Violation(Exception):
    def __init__(self, rule: str) -> None:
        self.rule = rule
        self.path: list[str] = []


def check_request(service: str, operation: str, request: Json) -> None:
    """Raise a 400 unless `request`, with its path and query members merged in, fits the operation."""
    try:
        _check(_input_shape(service, operation), request)
    except _Violation as violation:
        where = ".".join(reversed(violation.path)) or "request"
        raise ServiceError(
            400,
            f"1 validation error detected: Value at '{where}' failed to satisfy constraint: "
            f"Member must {violation.rule}",
        ) from None


@cache
def _input_shape(service: str, operation: str) -> Any:
    return _service_model(service).operation_model(operation).input_shape


@cache
def _service_model(service: str) -> Any:
    return botocore.session.get_session().get_service_model(service)


def _check(shape: Any, value: Any) -> None:
    kind, rules = shape.type_name, shape.metadata
    if rules.get("document"):
        return
    if type(value) not in _JSON_TYPES[kind]:
        raise _Violation(f"be of type {kind}")
    if kind == "structure":
        _check_structure(shape, value)
        return
    if kind == "blob":
        try:
            value = base64.b64decode(value, validate=True)
        except ValueError:
            raise _Violation("be base64") from None
    if rules:
        _check_rules(rules, value)
    if kind == "list":
        for place, item in enumerate(value, 1):
            _check_member(shape.member, item, place)
    elif kind == "map":
        for key, item in value.items():
            _check_member(shape.key, key, key)
            _check_member(shape.value, item, key)


def _check_member(shape: Any, value: Any, name: str | int) -> None:
    try:
        _check(shape, value)
    except _Violation as violation:
        violation.path.append(str(name))
        raise


def _check_structure(shape: Any, value: Json) -> None:
    members = shape.members
    present = 0
    for name, member in value.items():
        if name not in members:
            raise _Violation(f"not have the extraneous key [{name}]")
        if member is not None:
            present += 1
            _check_member(members[name], member, name)
    for name in shape.required_members:
        if value.get(name) is None:
            raise _Violation(f"have the required key [{name}]")
    if present != 1 and shape.metadata.get("union"):
        raise _Violation(f"set exactly one of {', '.join(members)}")


def _check_rules(rules: Json, value: Any) -> None:
    measure, size = ("value", value) if isinstance(value, int | float) else ("length", len(value))
    if "min" in rules and size < rules["min"]:
        raise _Violation(f"have {measure} greater than or equal to {rules['min']}")
    if "max" in rules and size > rules["max"]:
        raise _Violation(f"have {measure} less than or equal to {rules['max']}")
    if "enum" in rules and value not in rules["enum"]:
        raise _Violation(f"satisfy enum value set: [{', '.join(rules['enum'])}]")
    if "pattern" in rules and not re.fullmatch(rules["pattern"], value, re.ASCII):
        raise _Violation(f"satisfy regular expression pattern: {rules['pattern']}")


class _InputRecord(msgspec.Struct, rename="camel"):
    model_input: Json
    record_id: str | None = None


_decode_line = msgspec.json.Decoder(_InputRecord).decode


@dataclass(frozen=True)
class InputLimits:
    min_records: int
    file_records: int
    job_records: int
    file_bytes: float
    job_bytes: float
    strict_record_ids: bool


@dataclass
class JobInput:
    records: list[Record] = field(default_factory=list)
    lines: int = 0
    size: int = 0
    problem: str | None = None

    def reject(self, problem: str) -> None:
        self.problem = self.problem or problem


def read_input(uri: str, objects: dict[str, bytes], limits: InputLimits) -> JobInput:
    found = JobInput()
    folder = uri.rpartition("/")[0] if uri in objects else uri.rstrip("/")
    files = {name: content for name, content in objects.items() if name.endswith(".jsonl")}
    if not files:
        found.reject(f"No .jsonl file was found at {uri}. Check the location and the role's access to it.")
    for name, content in files.items():
        _read_file(name.removeprefix(folder + "/"), content, limits, found)

    if found.lines < limits.min_records:
        found.reject(f"The job has {found.lines} records, fewer than the minimum of {limits.min_records}.")
    if found.lines > limits.job_records:
        found.reject(f"The job has {found.lines} records, more than the maximum of {limits.job_records}.")
    if found.size > limits.job_bytes:
        found.reject(f"The job has {found.size} bytes, more than the maximum of {limits.job_bytes:.0f}.")
    if len({record.id for record in found.records}) < len(found.records):
        found.reject("The job has a duplicate recordId.")
    return found


def _read_file(name: str, content: bytes, limits: InputLimits, found: JobInput) -> None:
    lines = content.removesuffix(b"\n").split(b"\n") if content else []
    found.lines += len(lines)
    found.size += len(content)
    if len(lines) > limits.file_records:
        found.reject(f"{name} has {len(lines)} records, more than the maximum of {limits.file_records}.")
    if len(content) > limits.file_bytes:
        found.reject(f"{name} has {len(content)} bytes, more than the maximum of {limits.file_bytes:.0f}.")
    for number, text in enumerate(lines, 1):
        try:
            line = _decode_line(text)
        except ValueError as error:
            found.reject(f"Line {number} of {name} is not a valid record: {error}")
            return
        record_id = f"GEN{len(found.records):08}" if line.record_id is None else line.record_id
        if limits.strict_record_ids and not _STRICT_RECORD_ID.fullmatch(record_id):
            found.reject(f"Line {number} of {name} has a recordId that is not 11 alphanumeric characters.")
            return
        found.records.append(Record(record_id, line.model_input, name))
