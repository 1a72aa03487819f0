"""Finish reasons, prices and refusals that the vendors have added."""

import json

import pytest

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.http import status_error
from airflow_provider_llm._core.contract.errors import AccessError, Busy, InputError
from airflow_provider_llm._core.contract.prices import list_price
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._formats import anthropic, gemini, openai, vertex
from airflow_provider_llm._formats import anthropic as anthropic_rules
from tests.raw_server import AccessTo, RawServer, caller, reply

PROVISIONING = {
    "code": 400,
    "message": "Service agents are being provisioned. So please try again in a few minutes.",
    "status": "FAILED_PRECONDITION",
}


def from_gemini(finish, **usage):
    return {"candidates": [{"content": {"parts": [{"text": "Yes"}]}, "finishReason": finish}], "usageMetadata": usage}


def test_zeros_are_unknown_counts_on_every_service():
    claude = {"content": [{"type": "text", "text": "Yes"}], "usage": {"input_tokens": 0, "output_tokens": 0}}
    results = [anthropic.parse(claude), gemini.parse(from_gemini("STOP", promptTokenCount=0, candidatesTokenCount=0))]
    assert [(result.input_tokens, result.output_tokens) for result in results] == [(None, None)] * 2


@pytest.mark.parametrize(("total", "shares"), [(0, [None] * 3), (-1, [None] * 3), (10, [1, 8, 1])])
def test_each_embedding_has_a_share_of_the_count_or_none_does(total, shares):
    body = {"data": [{"embedding": [1.0]}] * 3, "usage": {"prompt_tokens": total}}
    requests = [Request("r", None, "a" * length) for length in (1, 1000, 1)]
    results = openai.OpenAIBodies(Generation(task="embedding"), "").parse(body, requests)
    assert [result.input_tokens for result in results] == shares


@pytest.mark.parametrize(
    ("finish", "status"),
    [("repetition", "truncated"), ("CONTINUATION", "truncated"), ("ESCALATION", "refused")],
)
def test_a_finish_reason_that_another_round_would_not_mend(finish, status):
    assert gemini.parse(from_gemini(finish)).status == status


def test_a_limited_google_account_stops_the_task():
    body = from_gemini("PUP_LIMITED_DISABLED")
    assert (gemini.parse(body).status, gemini.parse(body).http_status) == ("error", 403)
    with RawServer([reply(200, body)]) as server, pytest.raises(AccessError, match="limited the account"):
        caller("gemini", AccessTo(server.url))()


@pytest.mark.parametrize(
    ("model", "location", "share"),
    [
        ("gemini-3.5-flash", "us-central1", 1.1),
        ("gemini-3.5-flash", "eu", 1.1),
        ("gemini-3.5-flash", "global", 1),
        ("gemini-2.5-flash", "us-central1", 1),
    ],
)
def test_vertex_charges_more_outside_global(model, location, share):
    target = Target(service="vertex", model=model, options={"location": location})
    price, listed = open_backend(None, target, Generation()).list_price(), list_price("google", model)
    assert price.cost(1000, 1000) == pytest.approx(share * listed.cost(1000, 1000))
    assert price.cache == listed.cache


@pytest.mark.parametrize("model", ["claude-haiku-5-5", "us.anthropic.claude-haiku-5-5-v1:0"])
def test_haiku_5_takes_no_thinking_budget(model):
    body = {"max_tokens": 4096, "thinking": {"type": "enabled", "budget_tokens": 2048}}
    with pytest.raises(InputError, match="takes no thinking budget"):
        anthropic_rules.check_settings(model, Request("r1", None, "Hi"), body)


@pytest.mark.parametrize(
    "status",
    [f"Bad Request: {json.dumps({'error': PROVISIONING})}", PROVISIONING | {"code": 9}, f"Bad Request: {PROVISIONING}"],
)
def test_a_row_of_a_projects_first_job_gets_another_round(status):
    assert vertex.parse_line(json.dumps({"key": "r1", "status": status}).encode()).retryable


def test_a_projects_first_call_is_waited_for():
    assert isinstance(status_error(400, {"error": PROVISIONING}, {}, None), Busy)
