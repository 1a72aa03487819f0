"""Anthropic's and Bedrock's accounts and prompt caches, against the stand-ins."""

from contextlib import ExitStack

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm._core.contract.results import ABOUT_THE_ACCOUNT
from airflow_provider_llm._formats import anthropic, bedrock
from airflow_provider_llm.testing import AnthropicStandIn, BedrockStandIn
from tests.contract.conftest import SmallJobs
from tests.harness import tickets

STAND_INS = {"anthropic": AnthropicStandIn, "bedrock": BedrockStandIn}
RUBRIC = "r" * 8_000  # 2,000 tokens
SWEEP = [pytest.mark.slow, pytest.mark.sweep]


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield lambda name: SmallJobs(stack.enter_context(STAND_INS[name](min_records=10)), tmp_path, monkeypatch)


def block(service, blocked=True):
    service.spend_limit_reached, service.account_verified = blocked, not blocked


@pytest.mark.parametrize("when", ["live", pytest.param("create", marks=SWEEP), "during the job"])
@pytest.mark.parametrize(("name", "advice"), [("anthropic", "Raise the limit"), ("bedrock", "AWS Support")])
def test_a_blocked_account_stops_the_task_at_once(vendor, name, advice, when):
    bench = vendor(name)
    if when == "during the job":
        bench.service.hold()
        bench.service.after("create", lambda: (block(bench.service), bench.service.release()))
    else:
        block(bench.service)
    with pytest.raises(AirflowFailException, match=advice):
        bench.run(tickets(20), mode="live" if when == "live" else "batch", concurrency=1)
    assert bench.service.operations["create"] + bench.service.operations["live"] == 1


@pytest.mark.parametrize(
    ("name", "mode", "options"),
    [
        ("anthropic", "batch", {}),
        ("bedrock", "live", {}),
        pytest.param("anthropic", "live", {}, marks=SWEEP),
        pytest.param("bedrock", "live", {"invocation_type": "InvokeModel"}, marks=SWEEP),
    ],
)
def test_a_cached_system_text_is_written_once_and_keeps_its_keys(vendor, name, mode, options):
    bench, job = vendor(name), {"system": RUBRIC, "mode": mode, "concurrency": 1}
    receipt = bench.run(tickets(20), options=options | {"cache_system": True}, **job)
    cache = bench.service.prompt_cache
    assert (cache.write_tokens, cache.read_tokens) == (2_000, 38_000)
    assert receipt["input_tokens"] == bench.service.bill.input_tokens > 40_000
    assert bench.run(tickets(20), options=options, **job)["reused"] == 20


def test_bedrock_refuses_a_cache_in_batch_before_upload(vendor):
    bench = vendor("bedrock")
    with pytest.raises(AirflowFailException, match=r'cache_system.*mode="live"'):
        bench.run(tickets(20), system=RUBRIC, options={"cache_system": True})
    assert not bench.service.operations


@pytest.mark.parametrize(
    ("message", "about_the_account"),
    [
        ("You have reached your specified workspace API usage limits.", True),
        ("Your credit balance is too low to access the Anthropic API.", True),
        ("prompt is too long: 250000 tokens > 200000 maximum", False),
    ],
)
def test_an_anthropic_line_tells_the_account_from_the_row(message, about_the_account):
    error = f'{{"type":"error","error":{{"type":"invalid_request_error","message":"{message}"}}}}'
    result = anthropic.parse_line(f'{{"custom_id":"a","result":{{"type":"errored","error":{error}}}}}'.encode())
    assert (result.http_status in ABOUT_THE_ACCOUNT) == about_the_account


@pytest.mark.parametrize(
    ("message", "advice"),
    [
        ("Operation not allowed", "AWS Support"),
        ("Your account is not authorized to perform this action. Please create a support case", "AWS Support"),
        ("Model use case details have not been submitted for this account.", "Bedrock console"),
        ("not authorized to perform the required AWS Marketplace actions (aws-marketplace:Subscribe)", "Unsubscribe"),
        ("Malformed input request: [Operation not allowed] is not a valid enum value", None),
    ],
)
def test_a_bedrock_line_tells_the_account_from_the_row(message, advice):
    result = bedrock.parse_line(f'{{"error":{{"errorCode":400,"errorMessage":"{message}"}}}}'.encode())
    assert (result.http_status in ABOUT_THE_ACCOUNT) == bool(advice)
    assert (advice or message) in result.error


def test_cache_writes_are_counted_and_priced(vendor):
    bench = vendor("anthropic")
    rows = [{"text": letter * 48, "rubric": letter * 80_000} for letter in "abc"]
    bench.service.respond = lambda call: "x"
    job = {"system": "{{ row.rubric }}", "mode": "live", "prices": {"input": 1, "output": 0}}
    receipt = bench.run(rows, options={"cache_system": True}, **job)
    assert receipt["input_tokens"] == 60_036
    assert receipt["cost_usd"] == pytest.approx(0.120036)  # an entry that lasts an hour costs twice the input price
