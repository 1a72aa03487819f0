"""A BentoML service's methods, as its own documents describe them, and rows fitted to their arguments."""

from __future__ import annotations

import base64
import mimetypes
from collections.abc import Collection, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from urllib3 import encode_multipart_formdata

from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import File, Request, canonical

TEXT = "text/plain"
JSON = "application/json"
_FORM = "multipart/form-data"
# What a task adds beside its method, for callers who would rather poll.
_TASK_ROUTES = ("/submit", "/retry")

Schema = Mapping[str, Any]

# The name that a row's value has when the task did not say which argument it is for.
_UNNAMED = "inputs"


@dataclass(frozen=True)
class Method:
    name: str
    takes: str  # a media type
    gives: str
    route: str = ""
    schema: Schema = field(default_factory=dict)  # of what one row supplies
    files: Collection[str] = ()  # the arguments that are uploads
    batchable: bool = False
    list_name: str | None = None  # a batchable method's argument, unless it is positional-only


def choose(methods: Sequence[Method], name: str) -> Method:
    found = [method for method in methods if not name or name in (method.name, method.route, method.route[1:])]
    found = [method for method in found if method.name == name] or found
    if len(found) != 1:
        problem = f"The service has no method {name!r}." if name else 'Name a method, as in model="bentoml:predict".'
        raise InputError(f"{problem} Its methods are: {', '.join(sorted(m.name for m in methods)) or 'none'}.")
    [method] = found
    if method.gives != JSON and not method.gives.startswith("text/"):
        raise InputError(f"The method {method.name} returns {method.gives}. Only text and JSON can be answers.")
    return method


def read_openapi(document: Schema, batchable: Collection[str]) -> Iterator[Method]:
    """The methods, without the routes of tasks and of mounted apps."""
    paths = document["paths"]
    for route, operations in paths.items():
        post = operations.get("post", {})
        if "x-bentoml-name" not in post or (route.endswith(_TASK_ROUTES) and _is_of_a_task(route, paths)):
            continue
        name = post["x-bentoml-name"]
        takes, body = _first_content(post.get("requestBody"))
        gives, _ = _first_content(post.get("responses", {}).get("200"))
        schema = _resolved(body.get("schema", {}), document)
        arguments = {key: _resolved(value, document) for key, value in schema.get("properties", {}).items()}
        files = [key for key in arguments if takes == _FORM and key not in body.get("encoding", {})]
        list_name = None
        if name in batchable:
            list_name = next(iter(arguments), None)
            schema = _resolved((arguments[list_name] if list_name else schema).get("items", {}), document)
        yield Method(name, takes, gives, f"/{route.lstrip('/')}", schema, files, name in batchable, list_name)


def _is_of_a_task(route: str, paths: Schema) -> bool:
    return f"{route.rpartition('/')[0]}/status" in paths


def _first_content(holder: Schema | None) -> tuple[str, Schema]:
    media_type, body = next(iter((holder or {}).get("content", {}).items()), (JSON, {}))
    return media_type.partition(";")[0], body


def _resolved(schema: Schema, document: Schema) -> Schema:
    if "$ref" not in schema:
        return schema
    return document.get("components", {}).get("schemas", {}).get(schema["$ref"].rpartition("/")[2], {})


class Body(NamedTuple):
    content: bytes
    media_type: str


def body_for(method: Method, requests: Sequence[Request], params: Mapping[str, Any]) -> Body:
    values = [_row_value(method, request, params) for request in requests]
    value: Any = values if method.batchable else values[0]
    if method.list_name:
        value = {method.list_name: value}
    if method.takes == JSON:
        return Body(canonical(value), JSON)
    if method.takes == _FORM and method.files and isinstance(value, dict):
        return Body(*encode_multipart_formdata(list(_form_fields(method, value))))
    if method.takes.startswith("text/"):
        return Body(_text(method, value), f"{method.takes}; charset=utf-8")
    return Body(_file_bytes(method, value), value["media_type"])


def _row_value(method: Method, request: Request, params: Mapping[str, Any]) -> Any:
    if request.system or isinstance(request.content, list):
        raise InputError("A BentoML method takes no system text, messages or attachments. Map columns with inputs.")
    given: dict[str, Any] = request.content if isinstance(request.content, dict) else {_UNNAMED: request.content}
    if method.takes == JSON:
        given = {name: value["data"] if _is_file(value) else value for name, value in given.items()}
    if list(given) == [method.list_name] and method.list_name not in method.schema.get("properties", {}):
        [item] = given.values()
        given = item if isinstance(item, dict) and "properties" in method.schema else {_UNNAMED: item}
    if "properties" in method.schema:
        return _arguments(method, given, params)
    if method.takes == JSON and method.schema.get("type", "object") == "object" and list(given) != [_UNNAMED]:
        return {**params, **given}
    if params or len(given) != 1:
        raise InputError(f"The method {method.name} takes one value, so give one input and no request_params.")
    return next(iter(given.values()))


def _arguments(method: Method, given: Mapping[str, Any], params: Mapping[str, Any]) -> dict[str, Any]:
    known, required = list(method.schema["properties"]), method.schema.get("required", [])
    if list(given) == [_UNNAMED]:
        unfilled = [name for name in required if name not in params] or [name for name in known if name not in params]
        if len(unfilled) == 1:
            given = {unfilled[0]: given[_UNNAMED]}
        elif _UNNAMED not in known:
            raise _misfit(method, "has no single argument for a prompt to fill; use inputs and request_params")
    arguments = {**params, **given}
    # The server would drop a misspelt name without a word.
    if not method.schema.get("additionalProperties") and not arguments.keys() <= set(known):
        raise _misfit(method, f"has no argument {', '.join(name for name in arguments if name not in known)}")
    if missing := [name for name in required if name not in arguments]:
        raise _misfit(method, f"needs {', '.join(missing)}")
    return arguments


def _misfit(method: Method, problem: str) -> InputError:
    required = method.schema.get("required", [])
    names = [f"{name} (required)" if name in required else name for name in method.schema["properties"]]
    return InputError(f"The method {method.name} {problem}. Its arguments are: {', '.join(names) or 'none'}.")


def _form_fields(method: Method, arguments: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for name, value in arguments.items():
        if name not in method.files:
            yield name, canonical(value)
            continue
        for file in value if isinstance(value, list) else [value]:
            data = _file_bytes(method, file)
            yield name, (f"{name}{mimetypes.guess_extension(file['media_type']) or ''}", data, file["media_type"])


def _text(method: Method, value: Any) -> bytes:
    if _is_file(value):
        raise InputError(f"The method {method.name} takes text, not a file.")
    return value.encode() if isinstance(value, str) else canonical(value)


def _file_bytes(method: Method, value: Any) -> bytes:
    # Text is never passed on in a file's place: the server would take it for a URL and fetch it.
    if not _is_file(value):
        raise InputError(f"The method {method.name} takes a file. Give bytes, or name the column in file_columns.")
    try:
        data = base64.b64decode(value["data"], validate=True)
    except (ValueError, TypeError):
        raise RowError("The file's data is not base64.", "bad_file") from None
    if not data:
        raise RowError("The file is empty.", "bad_file")
    return data


def _is_file(value: Any) -> bool:
    return isinstance(value, dict) and value.keys() == File.__required_keys__
