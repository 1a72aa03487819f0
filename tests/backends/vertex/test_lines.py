"""Ids, statuses and the rules of the import, with no server."""

import json

import pytest

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._formats import vertex
from airflow_provider_llm._formats import vertex as vertex_import
from airflow_provider_llm.testing._google.vertex import ImportFailure, echo, read_records

RESPONSE = {"candidates": [{"content": {"parts": [{"text": "hi"}]}, "finishReason": "STOP"}]}


def parse(**line):
    return vertex.parse_line(json.dumps(line).encode())


@pytest.mark.parametrize("keys", [True, False])
@pytest.mark.parametrize("id_", ["00000000001", "1e5", "true", "2026-01-01", "Mixed_Case", "Z" * 64])
def test_an_id_comes_back_as_it_was_sent(id_, keys):
    sent = json.loads(vertex.line(id_, {"contents": [], "labels": {"team": "support"}}))
    labels = sent["request"]["labels"]
    assert labels["team"] == "support"
    assert all(len(value) <= 63 and value.islower() and value[0].isalpha() for value in labels.values())
    labels["airflow_llm_id9"] = None  # a column that only other rows fill
    assert parse(**echo(sent, keys=keys), response=RESPONSE).id == id_


@pytest.mark.parametrize(("beside", "id_"), [({"key": "r1"}, "r1"), ({"key": 7}, "7"), ({}, None)])
def test_the_line_of_a_job_made_elsewhere_keeps_its_key(beside, id_):
    result = parse(**beside, request={"contents": []}, status="", response=RESPONSE)
    assert (result.id, result.status, result.text) == (id_, "ok", "hi")


@pytest.mark.parametrize("response", [{}, None, ""])
@pytest.mark.parametrize(
    ("status", "code", "retryable"),
    [
        ('Bad Request: {"error": {"code": 400, "message": "Why.", "status": "INVALID_ARGUMENT"}}', 400, False),
        ('Too Many Requests: {"error": {"code": 429, "message": "Why."}}', 429, True),
        ('{"code":3,"message":"Why."}', 400, False),
        ("Why. {not JSON", None, True),
        ("", None, True),
    ],
)
def test_a_row_with_no_response_is_an_error(status, code, retryable, response):
    result = parse(key="a", request={"contents": []}, status=status, response=response)
    assert (result.id, result.status, result.http_status, result.retryable) == ("a", "error", code, retryable)
    assert result.error.startswith("Why." if status else "The job did not reach")


def nested(levels):
    return {"a": nested(levels - 1)} if levels else 1


def lines(requests):
    return [json.dumps({"request": request}).encode() for request in requests]


@pytest.mark.parametrize(
    "requests",
    [
        [{"a": {"$defs": {"b": 1}}}],
        [{"a": {"two words": 1}}],
        [{"a": {"größe": 1}}],
        [{"tools": [{"urlContext": {}}]}],
        [nested(16)],
        [{"a": [[1]]}],
        [{"a": [1, "b"]}],
        [{"a": [{"b": 1}, {"b": True}]}],
        [{"a": {"b": 1}}, {"a": {"b": 1}}, {"a": [{"b": 1}]}],
    ],
)
def test_what_the_import_refuses_is_found_before_it(requests):
    with pytest.raises(ImportFailure):
        read_records(b"\n".join(lines(requests)))
    with pytest.raises(InputError, match='mode="live"'):
        vertex_import.check_lines(lines(requests))


@pytest.mark.parametrize("requests", [[nested(15)], [{"a": 1}, {"a": 0.5}, {"a": None}], [{"a": []}, {"a": ["b"]}]])
def test_what_the_import_takes_is_let_through(requests):
    vertex_import.check_lines(lines(requests))
    assert len(read_records(b"\n".join(lines(requests)))) == len(requests)
