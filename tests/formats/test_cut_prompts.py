"""A server that answers 200 after dropping part of the prompt."""

import pytest

from airflow_provider_llm._core.contract.errors import RowError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import about_the_row
from airflow_provider_llm._core.contract.settings import Generation
from airflow_provider_llm._formats.openai import OpenAIBodies

PROSE = "The parcel did not arrive, and I was charged twice for it. " * 400
IMAGE = {"media_type": "image/png", "data": "ab+/" * 50_000}


def answered(content, tokens, system=None, finish="stop", params=None, **usage):
    choice = {"message": {"content": "Yes."}, "finish_reason": finish}
    body = {"choices": [choice], "usage": {"prompt_tokens": tokens, "completion_tokens": 2, **usage}}
    bodies = OpenAIBodies(Generation(request_params=params or {}), "max_tokens")
    return bodies.parse(body, [Request("r1", system, content)])[0]


CUT = {
    "prose": (PROSE, 512),
    "a fifth of it": (PROSE, 4096),
    "long words": ("Delivery information remains unavailable. " * 548, 4096),
    "Russian": ("Посылка задерживается, деньги списали дважды. " * 500, 4096),
    "an identifier": ("0123456789abcdef" * 1_440, 4096),
    "half of the Chinese": ("包裹没有送到而且我被收了两次钱。" * 600, 4096),
    "an odd context": (PROSE, 700),
    "one long word": ("x" * 24_000, 512),
    "Chinese": ("包裹没有送到而且我被收了两次钱。" * 500, 512),
    "no spaces": ('{"id":1,"name":"a"},' * 1_200, 2048),
    "the system text": ("Hello", 2048, PROSE),
    "a body": ({"messages": [{"role": "user", "content": PROSE}]}, 512),
    "the answer too": (PROSE, 512, None, "length"),
}
WHOLE = {
    "prose": (PROSE, 5120),
    "white space": ("a" + " \n\t" * 50_000, 256),
    "rules": (("-" * 80 + "\n") * 250, 256),
    "an estimated count": ("a " * 12_000, 6_000),
    "one letter": ("a" * 8_000, 512),
    "Chinese": ("包裹没有送到而且我被收了两次钱。" * 100, 1024),
    "Japanese": ("ありがとうございました" * 256, 256),
    "Hindi": ("किताबें " * 256, 256),
    "an image": ([{"role": "user", "parts": ["What is it?", IMAGE]}], 256),
    "a cached system text": ("Hello", 90, PROSE),
    "no count": (PROSE, None),
    "a count of nothing": (PROSE, 0),
    "a cut that was asked for": (PROSE, 512, None, "stop", {"truncate_prompt_tokens": 512}),
}


@pytest.mark.parametrize("case", CUT)
def test_a_cut_prompt_is_an_error_that_is_neither_repeated_nor_remembered(case):
    result = answered(*CUT[case])
    assert (result.status, result.text, result.input_tokens) == ("error", "Yes.", CUT[case][1])
    assert "server's context" in result.error
    assert not result.retryable
    assert not about_the_row(result.error_code, result.error)


@pytest.mark.parametrize("case", WHOLE)
def test_ordinary_text_is_not_taken_for_cut(case):
    assert answered(*WHOLE[case]).status == "ok"


def test_cached_tokens_count_as_read():
    assert answered(PROSE, 512, prompt_tokens_details={"cached_tokens": 5_000}).status == "ok"


def test_embeddings_that_were_cut_together_are_sent_apart():
    body = {"data": [{"embedding": [1.0]}] * 2, "usage": {"prompt_tokens": 515}}
    requests = [Request("r1", None, "Hello"), Request("r2", None, PROSE)]
    with pytest.raises(RowError, match="context"):
        OpenAIBodies(Generation(task="embedding"), "max_tokens").parse(body, requests)
