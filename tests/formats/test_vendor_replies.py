"""OpenAI's, Azure's and Gemini's replies, in the vendors' own words, and what we make of them."""

import json

import pytest

from airflow_provider_llm._backends.http import Rejected, cause_in, status_error
from airflow_provider_llm._core.contract.errors import AccessError, Busy, TokenQuota, TooLarge, TransientError
from airflow_provider_llm._formats import gemini, openai
from tests.formats.messages import HIGHER

ENQUEUED = "token_limit_exceeded: The number of enqueued tokens has surpassed the configured limit of "


@pytest.mark.parametrize(
    ("message", "kind"),
    [
        (
            "maximum_input_file_size_exceeded: The batch input file is larger than the 209715200 maximum for the "
            "gpt-4.1-nano model. Please try again with a smaller batch.",
            TooLarge,
        ),
        ("maximum_requests_exceeded: None", TooLarge),
        ("too_many_tasks: None", TooLarge),
        ("DeploymentNotFound: The API deployment for this resource does not exist.", AccessError),
        ("An internal error has occurred. Please retry or report it.", TransientError),
        ("The model is overloaded. Please try again later.", TransientError),
        ("The system encountered an unexpected error during processing. Try your request again.", TransientError),
        (
            "OperationNotSupported: The chatCompletion operation does not work with the specified model, gpt-5-pro. "
            "Please choose different model and try again.",
            AccessError,
        ),
        ("Malformed input request, please reformat your input and try again.", type(None)),
        ("invalid_json_line: This line is not parseable as valid JSON.", type(None)),
    ],
)
def test_the_cause_of_a_failed_job(message, kind):
    assert type(cause_in(message)) is kind


@pytest.mark.parametrize(
    ("message", "limit"),
    [
        ("Enqueued token limit reached for gpt-4o in organization org-1. Limit: 90,000 enqueued tokens.", 90_000),
        (f"{ENQUEUED}50K.", 50_000),
        (f"{ENQUEUED}50000K", 50_000_000),
        (f"{ENQUEUED}1.5 M", 1_500_000),
        (f"{ENQUEUED}5B", 5_000_000_000),
        ("token_limit_exceeded: None", None),
    ],
)
def test_the_size_of_a_token_quota(message, limit):
    cause = cause_in(message)
    assert (type(cause), cause.limit) == (TokenQuota, limit)


@pytest.mark.parametrize(
    ("status", "error", "kind"),
    [
        (429, {"message": "You exceeded your current quota", "type": "insufficient_quota", "code": None}, AccessError),
        (429, {"message": "Your account is not active", "code": "billing_not_active"}, AccessError),
        (400, {"message": "Billing hard limit has been reached", "code": "billing_hard_limit_reached"}, AccessError),
        (400, {"message": "API Key not found. Please pass a valid API key."}, AccessError),
        (400, {"message": "User location is not supported for the API use."}, AccessError),
        (429, {"message": "Your project has exceeded its monthly spending cap."}, AccessError),
        (429, {"message": "Your prepayment credits are depleted."}, AccessError),
        (429, {"message": "You exceeded your current quota, please check your plan and billing details."}, Busy),
        (422, {"detail": [{"loc": ["text"], "msg": "Too long", "input": "Help! API key not valid"}]}, Rejected),
    ],
)
def test_only_the_services_own_words_blame_the_account(status, error, kind):
    assert type(status_error(status, {"error": error}, {}, None)) is kind


def test_a_stated_wait_is_kept_wherever_it_is_stated():
    details = [{"@type": "type.googleapis.com/google.rpc.RetryInfo", "retryDelay": "37s"}]
    assert status_error(429, {"error": {"message": "Quota", "details": details}}, {}, None).retry_after == 37
    assert status_error(429, "Too many tokens, please wait", {"retry-after": "9"}, None).retry_after == 9


def openai_result(body, status=200):
    return openai.parse_line(json.dumps({"response": {"status_code": status, "body": body}}).encode())


def said(text, **fields):
    return {"type": "message", "content": [{"type": "output_text", "text": text}], **fields}


def counts(result):
    return result.input_tokens, result.output_tokens, result.cache_read_tokens or 0, result.cache_write_tokens or 0


def test_a_request_for_a_higher_max_tokens_is_a_cut_off():
    result = openai_result({"error": {"message": HIGHER, "type": "invalid_request_error", "code": None}}, 400)
    assert (result.status, result.error_code, result.error) == ("truncated", "max_tokens", HIGHER)


def test_commentary_stays_out_of_a_response():
    aside = [{"type": "reasoning", "summary": []}, said("Let me see.", phase="commentary")]
    for final in (said("billing", phase="final_answer"), said("billing", phase=None)):
        assert openai_result({"status": "completed", "output": [*aside, final]}).text == "billing"
    only = openai_result({"status": "completed", "output": aside[1:]})
    assert (only.status, only.text) == ("invalid", "")


@pytest.mark.parametrize(
    "lead",
    [
        {"reasoning": "Hm.", "content": None},
        {"reasoning_content": "Hm.", "content": ""},
        {"reasoning_details": [{"type": "reasoning.text", "text": "Hm."}], "content": ""},
        {"content": [{"type": "thinking", "thinking": [{"type": "text", "text": "Hm."}]}]},
    ],
)
def test_reasoning_alone_is_no_chat_answer(lead):
    result = openai_result({"choices": [{"finish_reason": "stop", "message": lead}]})
    assert (result.status, result.text) == ("invalid", "")


@pytest.mark.parametrize(
    ("usage", "expected"),
    [
        (
            {"total_tokens": 110, "prompt_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30}},
            (100, 10, 60, 30),
        ),
        ({"total_tokens": 110, "completion_tokens_details": {"reasoning_tokens": 8}}, (100, 10, 0, 0)),
        ({"prompt_tokens_details": None, "total_tokens": None}, (100, 10, 0, 0)),
        ({"prompt_cache_hit_tokens": 64}, (100, 10, 64, 0)),
        # Some servers count reasoning, or the cache, only in the total.
        ({"total_tokens": 150, "completion_tokens_details": {"reasoning_tokens": 40}}, (100, 50, 0, 0)),
        ({"total_tokens": 150}, (100, 50, 0, 0)),
        (
            {"total_tokens": 410, "cache_read_input_tokens": 200, "cache_creation_input_tokens": 100},
            (400, 10, 200, 100),
        ),
        ({"cache_creation_input_tokens": 20_000}, (20_100, 10, 0, 20_000)),
    ],
)
def test_each_counter_of_a_chat_is_counted_once(usage, expected):
    choice = {"finish_reason": "stop", "message": {"content": "billing"}}
    usage = {"prompt_tokens": 100, "completion_tokens": 10, **usage}
    assert counts(openai_result({"choices": [choice], "usage": usage})) == expected


def test_each_counter_of_a_response_is_counted_once():
    usage = {
        "input_tokens": 100,
        "input_tokens_details": {"cached_tokens": 60, "cache_write_tokens": 30},
        "output_tokens": 10,
        "output_tokens_details": {"reasoning_tokens": 8},
        "total_tokens": 110,
    }
    result = openai_result({"status": "completed", "output": [said("billing")], "usage": usage})
    assert (*counts(result), result.reasoning_tokens) == (100, 10, 60, 30, 8)


def test_geminis_thoughts_and_tool_results_are_billed_but_are_not_the_answer():
    parts = [{"text": "Hm {}.", "thought": True}, {"text": "billing", "thoughtSignature": "c2ln"}]
    usage = {"promptTokenCount": 100, "cachedContentTokenCount": 60, "toolUsePromptTokenCount": 500}
    usage |= {"candidatesTokenCount": 2, "thoughtsTokenCount": 40}
    result = gemini.parse(
        {"candidates": [{"content": {"parts": parts}, "finishReason": "STOP"}], "usageMetadata": usage}
    )
    assert (result.text, *counts(result)) == ("billing", 600, 42, 60, 0)


@pytest.mark.parametrize(("total", "input_tokens"), [(72, 55), (31, 14)])
def test_geminis_total_says_whether_tool_results_are_billed(total, input_tokens):
    usage = {"promptTokenCount": 14, "candidatesTokenCount": 17, "toolUsePromptTokenCount": 41}
    body = {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage | {"totalTokenCount": total}}
    assert gemini.parse(body).input_tokens == input_tokens
