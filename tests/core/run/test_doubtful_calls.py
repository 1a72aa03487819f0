"""An error's type says whether the call may have been billed."""

import io
import json

import pytest

from airflow_provider_llm._backends.bentoml.grpc import _our_error
from airflow_provider_llm._core.contract.errors import Busy, RowError, ServerError, TransientError
from airflow_provider_llm._core.contract.results import UNREADABLE_LINE
from airflow_provider_llm._formats import bedrock
from airflow_provider_llm._formats.replies import read_results
from airflow_provider_llm._formats.result_files import LINE_PARSERS
from tests.raw_server import HTTP_SERVICES, AccessTo, RawServer, caller, reply

BY_STATUS = {400: RowError, 429: Busy, 503: Busy, 500: ServerError, 424: ServerError} | dict.fromkeys(
    (408, 499, 502, 504, 520, 524), TransientError
)


def error_types(service, replies, **options):
    types = []
    with RawServer(*([one] for one in replies)) as server:
        call = caller(service, AccessTo(server.url), **options)
        for _ in replies:
            with pytest.raises((TransientError, RowError)) as raised:
                call()
            types.append(raised.type)
    return types


@pytest.mark.parametrize("service", HTTP_SERVICES)
def test_only_the_services_own_refusal_is_unbilled(service):
    replies = [reply(status, {"message": "failed"}) for status in BY_STATUS]
    assert dict(zip(BY_STATUS, error_types(service, replies), strict=True)) == BY_STATUS


def test_a_proxy_that_lost_its_server_is_not_merely_busy():
    text = b"upstream connect error or disconnect/reset before headers. reset reason: connection "
    replies = [reply(503, text + b"termination"), reply(503, text + b"failure")]
    assert error_types("openai-compatible", replies) == [TransientError, Busy]


@pytest.mark.parametrize(
    ("service", "options"), [*((name, {}) for name in HTTP_SERVICES), ("bedrock", {"invocation_type": "InvokeModel"})]
)
def test_a_success_that_cannot_be_read_may_have_been_billed(service, options):
    replies = [reply(200, b"<html>"), reply(200, b'{"cut'), reply(200, b"\xff\xfe{"), reply(200, b"")]
    if service != "bentoml":  # whose methods may return any JSON
        shapes = [{}, [], None, "text", {"novel": "text"}, {"usage": {"inputTokens": 3}}]
        shapes += [{"choices": [{"finish_reason": "stop", "novel": "text"}]}, {"output": {}, "stopReason": "end_turn"}]
        replies += [reply(200, shape) for shape in shapes]
    if service != "bedrock":
        replies.append(reply(200, b"not gzip", "content-encoding: gzip"))
    assert error_types(service, replies, **options) == [TransientError] * len(replies)


@pytest.mark.parametrize(
    ("code", "details", "expected"),
    [
        ("DEADLINE_EXCEEDED", "Deadline Exceeded", TransientError),
        ("INTERNAL", "Received RST_STREAM with error code 2", TransientError),
        ("UNKNOWN", "Stream removed", TransientError),
        ("INTERNAL", "An error has occurred in BentoML user code", ServerError),
    ],
)
def test_a_broken_grpc_call_is_told_from_a_failing_method(code, details, expected):
    assert type(_our_error(code, details, None)) is expected


@pytest.mark.parametrize(
    ("service", "line"),
    [
        *((name, {"recordId": "r1", "custom_id": "r1", "key": "r1", "novel": "text"}) for name in LINE_PARSERS),
        ("openai", {"custom_id": "r1", "response": {"status_code": 200, "body": {"novel": "text"}}}),
        ("anthropic", {"custom_id": "r1", "result": {"type": "novel"}}),
        ("anthropic", {"custom_id": "r1", "result": {"type": "succeeded", "message": {"novel": "text"}}}),
        ("gemini", {"key": "r1", "response": {"novel": "text"}}),
        ("bedrock", {"recordId": "r1", "modelOutput": {"output": {"novel": "text"}, "stopReason": "end_turn"}}),
    ],
)
def test_a_line_of_an_unknown_shape_is_unreadable(service, line):
    [result] = read_results(io.BytesIO(json.dumps(line).encode()), "file", LINE_PARSERS[service])
    assert (result.id, result.error_code) == ("r1", UNREADABLE_LINE)


def test_on_bedrock_an_unknown_shape_is_an_answer_only_from_an_unknown_model():
    line = json.dumps({"recordId": "r1", "modelOutput": {"novel": "text"}}).encode()
    assert bedrock.parse_line(line).text == '{"novel":"text"}'
    with pytest.raises(ValueError, match="known shape"):
        bedrock.parse_line(line, strict=True)
    models = ["us.anthropic.claude-haiku-4-5", "amazon.nova-lite-v1:0", "amazon.nova-canvas-v1:0", "cohere.command-r"]
    assert list(map(bedrock.answers_in_known_shape, models)) == [True, True, False, False]
