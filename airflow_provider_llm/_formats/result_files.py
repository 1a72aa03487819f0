"""Reads a service's result file, whichever maker's model wrote the bodies in it."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import msgspec

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.parsing.text import ONLY_REASONING, without_reasoning
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._formats import anthropic, bedrock, gemini, openai, vertex
from airflow_provider_llm._formats.replies import MALFORMED, embedding, read_results

_ID_KEYS = ("custom_id", "key", "recordId")
_decode_fields = msgspec.json.Decoder(dict[str, msgspec.Raw]).decode
_PROMPT_KEYS = ("request", "modelInput", "body")  # most of a line, and of no use here


def parse_body(body: dict[str, Any]) -> Result:
    """Raises one of `MALFORMED` for a shape that we do not know."""
    if body.get("type") == "error" and isinstance(body.get("error"), dict):
        return anthropic.parse_line(
            msgspec.json.encode({"custom_id": "", "result": {"type": "errored", "error": body}})
        )
    if error := body.get("error"):
        if isinstance(error, dict) and isinstance(error.get("code"), int):
            return _google_error(error)
        return openai.error_result(body, None)
    if body.get("candidates") or body.get("promptFeedback") or isinstance(body.get("embedding"), dict):
        return gemini.parse(body)
    if isinstance(body.get("output"), list) or isinstance(body.get("data"), list):
        return openai.parse_body(body)
    if body.get("predictions"):  # Vertex's embedding models
        [vector] = [prediction["embeddings"] for prediction in body["predictions"]]
        return embedding(body, vector["values"], (vector.get("statistics") or {}).get("token_count"))
    return bedrock.parse_body(body, strict=True)


def parse_line(line: bytes) -> Result:
    """Any service's line, around any model's body."""
    record = {name: msgspec.json.decode(raw) for name, raw in _decode_fields(line).items() if name not in _PROMPT_KEYS}
    result = _outcome(record, line)
    places = (record, record.get("metadata") or {}, record.get("instance") or {})
    result.id = next((str(place[key]) for place in places for key in _ID_KEYS if place.get(key) is not None), None)
    return result


def _outcome(record: dict[str, Any], line: bytes) -> Result:
    response, error = record.get("response") or {}, record.get("error")
    if isinstance(response, str):  # as exported from a table
        response = msgspec.json.decode(response)
    if "result" in record:
        message = record["result"].get("message") if record["result"].get("type") == "succeeded" else None
        return parse_body(message) if message else anthropic.parse_line(line)
    if "recordId" in record or "modelOutput" in record:
        return bedrock.parse_line(line) if error else parse_body(record["modelOutput"])
    if "body" in response or "status_code" in response:
        status, body = response.get("status_code") or 200, response.get("body") or {}
        if error or status >= 400:
            return openai.error_result(error or body, None if status == 200 else status)
        return parse_body(body)
    if error:
        return _google_error(error) if isinstance(error, str) else parse_body({"error": error})
    if record.get("status") and not response.get("error"):
        return _google_error(record["status"])
    return parse_body(response or {"predictions": record["predictions"]})


def _google_error(error: Any) -> Result:
    return gemini.parse_line(msgspec.json.encode({"status": error}))


def _parse_vertex_line(line: bytes) -> Result:
    """Our own jobs carry a row's id in a way of their own."""
    return (vertex.parse_line if b'"airflow_llm' in line else parse_line)(line)


LINE_PARSERS: dict[str, Callable[[bytes], Result]] = {
    "bedrock": bedrock.parse_line,
    "openai": openai.parse_line,
    "azure": openai.parse_line,
    "anthropic": anthropic.parse_line,
    "gemini": parse_line,
    "vertex": _parse_vertex_line,
    "vllm": openai.parse_line,
}


def read_result_file(file: Location, service: str) -> Iterator[Result]:
    parse_line = LINE_PARSERS.get(service)
    if parse_line is None:
        raise InputError(f"Unknown service {service!r}. Result files can be read for: {', '.join(LINE_PARSERS)}.")

    def results() -> Iterator[Result]:
        with file.open_unpacked() as stream:
            yield from read_results(stream, str(file), partial(_parse, parse_line))

    return results()


def read_answers(file: Location, service: str) -> Iterator[Result]:
    """For a caller who judges nothing: a finished reply's `text` is its answer alone, and `body` keeps the rest."""
    return map(_answer_alone, read_result_file(file, service))


def _parse(usual: Callable[[bytes], Result], line: bytes) -> Result:
    """The service's usual parser goes first, since it is the fastest."""
    try:
        result = usual(line)
    except MALFORMED:
        return parse_line(line)
    if result.body is not None and result.input_tokens is None:  # Bedrock's parser passes on a body that is new to it
        with suppress(*MALFORMED):
            return parse_line(line)
    return result


def _answer_alone(result: Result) -> Result:
    calls_a_tool = isinstance(result.body, dict) and result.body.get("stopReason") == "tool_use"  # that is its answer
    if result.status == "ok" and result.text and not calls_a_tool:
        result.text = without_reasoning(result.text)
        if not result.text:
            result.status, result.error, result.error_code = "invalid", ONLY_REASONING, "no_answer"
    return result
