"""What a request can be billed for, and what estimates and refusals say about it."""

import json
from contextlib import ExitStack
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import LLMBatchCreateOperator, testing
from airflow_provider_llm._core.planning.bounds import BodySize
from airflow_provider_llm.testing import Reply
from tests.contract.conftest import SERVICES
from tests.harness import Bench, Triage, run_task, tickets

DOLLAR_A_TOKEN = {"input": 0, "output": 1e6}
DOLLAR_AN_INPUT_TOKEN = {"input": 1e6, "output": 0}
IMAGE = 5_000
URL = "https://files.example/a"


@pytest.fixture
def vendor(tmp_path, monkeypatch):
    with ExitStack() as stack:
        yield lambda name: Bench(stack.enter_context(getattr(testing, SERVICES[name])()), tmp_path, monkeypatch)


def chat(*parts, **settings):
    return {"messages": [{"role": "user", "content": list(parts) or "hi"}], "max_tokens": 10, **settings}


def contents(*parts, **settings):
    return {"contents": [{"parts": list(parts)}], "generationConfig": {"maxOutputTokens": 10}, **settings}


def estimate(bench, rows, **changes):
    return bench.run(rows, estimate_only=True, **{"mode": "live", **changes})["estimate"]


@pytest.mark.parametrize(
    ("body", "output_tokens"),
    [
        (chat(), 10),
        (chat(n=8), 80),
        (chat(n="8"), 80),
        (chat(n=2, best_of=5), 50),
        (chat(max_completion_tokens=900), 900),
        (chat(max_completion_tokens=None), 10),
        (chat(thinking={"type": "enabled", "budget_tokens": 5}), 10),
        (chat(prediction="12345"), 15),
        ({"generationConfig": {"maxOutputTokens": 10, "candidateCount": 3}}, 30),
        ({"generation_config": {"max_output_tokens": 10, "thinkingConfig": {"thinkingBudget": 90}}}, 100),
        ({"inputs": "hi", "parameters": {"max_new_tokens": 10, "num_return_sequences": 4}}, 40),
        ({"prompt": ["a", "b", "c"], "max_tokens": 10, "n": 2}, 60),
        ({"prompt": [1, 2, 3], "max_tokens": 10}, 10),
    ],
)
def test_whatever_multiplies_the_answer_is_counted(body, output_tokens):
    size = BodySize.of(body, IMAGE)
    assert (size.choices * size.prompts * (size.cap + size.beyond_cap), size.unbounded) == (output_tokens, None)


@pytest.mark.parametrize(
    "body",
    [
        *(chat(max_tokens=cap) for cap in (0, -1, None, "inf", 0.5, [])),
        chat(n_predict=-1),
        {"messages": [], "metadata": {"max_tokens": 1}},
        {"messages": [], "max_new_tokens": 1},
    ],
)
def test_a_cap_that_may_not_bind_is_no_cap(body):
    assert BodySize.of(body, IMAGE).cap is None


@pytest.mark.parametrize(
    "body",
    [
        chat({"type": "image_url", "image_url": {"url": URL}}),
        chat({"type": "image", "source": {"type": "file", "file_id": "f"}}),
        chat({"type": "image", "source": {"type": "base64", "data": "A" * 90_000}}),
        chat({"type": "tool_result", "content": [{"type": "image", "source": {"type": "url", "url": URL}}]}),
        chat({"toolResult": {"content": [{"image": {"source": {"s3Location": {"uri": "s3://b/a"}}}}]}}),
        contents({"fileData": {"mimeType": "image/png", "fileUri": "gs://b/a"}}),
        contents({"inline_data": {"mime_type": "image/png", "data": "AAAA"}}),
    ],
)
def test_an_image_has_its_allowance_however_it_is_given(body):
    size = BodySize.of(body, IMAGE)
    assert (size.shown, size.unbounded) == (IMAGE, None)


@pytest.mark.parametrize(
    ("body", "reason"),
    [
        (chat({"type": "file", "file": {"file_id": "f"}}), "names a file"),
        (chat({"type": "document", "source": {"type": "url", "url": URL}}), "names a file"),
        (chat({"document": {"source": {"s3Location": {"uri": "s3://b/a"}}}}), "names a file"),
        (contents({"fileData": {"fileUri": URL}}), "names a file"),
        ({"input": [{"role": "user", "content": [{"type": "input_file", "file_url": URL}]}]}, "names a file"),
        ({"inputPrompt": "hi", "mediaSource": {"s3Location": {"uri": "s3://b/a"}}}, "names a file"),
        (contents({"inlineData": {"mimeType": "video/mp4", "data": "AAAA"}}), "audio or video"),
        (chat({"type": "input_audio", "input_audio": {"data": "AAAA"}}), "audio or video"),
        (chat({"type": "container_upload", "file_id": "f"}), "kind of content"),
        (chat(tools=[{"type": "web_search_20250305", "name": "web_search"}]), "tool"),
        (chat(toolConfig={"tools": [{"systemTool": {"name": "nova_grounding"}}]}), "tool"),
        (contents(tools=[{"functionDeclarations": [], "googleSearch": {}}]), "tool"),
        (contents(tools={"urlContext": {}}), "tool"),
        (chat(web_search_options={}), "web_search_options"),
        (chat(previous_response_id="r"), "stored"),
        (chat(prompt={"id": "p"}), "stored"),
        (contents(cachedContent="c"), "stored"),
        (chat(models=["dear"]), "another model"),
        (chat(n=-1), "positive"),
    ],
)
def test_what_has_no_bound_is_named(body, reason):
    assert reason in BodySize.of(body, IMAGE).unbounded


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "function", "function": {"name": "f", "parameters": {"properties": {"n": {"max_tokens": -1}}}}},
        {"name": "f", "input_schema": {"properties": {"video": {"type": "string"}}}},
        {"functionDeclarations": [{"name": "f"}]},
        {"toolSpec": {"name": "f"}},
    ],
)
def test_a_users_own_tool_is_input_like_any_other(tool):
    size = BodySize.of(chat(tools=[tool], service_tier="flex"), IMAGE)
    assert (size.unbounded, size.surcharge, size.cap, size.choices) == (None, None, 10, 1)
    assert size.shown > len(json.dumps(tool, separators=(",", ":")))


def test_every_rows_own_system_text_may_be_written_to_the_cache(vendor):
    rows = [{"text": "a", "rules": "x"}, {"text": "b", "rules": "y" * 9_000}]
    changes = {"system": "{{ row.rules }}", "options": {"cache_system": True}, "prices": DOLLAR_AN_INPUT_TOKEN}
    assert estimate(vendor("anthropic"), rows, **changes)["max_cost_usd"] >= 18_000


def test_a_cache_write_counts_double():
    plain = {"type": "text", "text": "x" * 1000}
    cached = BodySize.of(chat(plain | {"cache_control": {"type": "ephemeral"}}), IMAGE)
    assert cached.input_tokens >= 2 * BodySize.of(chat(plain), IMAGE).input_tokens


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("openai", {"prompt": lambda row: chat(n=8), "prices": DOLLAR_A_TOKEN}, r"\$80.00\. Or lower .*bodies"),
        ("openai", {"request_params": {"best_of": 8}, "prices": DOLLAR_A_TOKEN}, r"\$80.00.*max_tokens=5\."),
        ("openai", {"request_params": {"max_completion_tokens": None}}, "no token limit"),
        ("openai", {"request_params": {"max_completion_tokens": "99"}, "prices": DOLLAR_A_TOKEN}, r"\$99.00"),
        ("openai", {"request_params": {"service_tier": "priority"}}, "service_tier.*Pass prices"),
        ("gemini", {"request_params": {"tools": [{"googleSearch": {}}]}}, "web search"),
        ("gemini", {"prompt": lambda row: contents({"text": "hi"}, model="models/dear")}, "another model"),
        ("anthropic", {"prompt": lambda row: chat({"type": "document", "source": {"url": URL}})}, "names a file"),
    ],
)
def test_under_a_cap_nothing_that_could_pass_it_is_sent(vendor, name, changes, message):
    bench = vendor(name)
    with pytest.raises(AirflowFailException, match=message):
        bench.run(["a"], mode="live", max_tokens=10, max_cost_usd=42, **changes)
    assert not bench.service.operations


def test_a_prepared_file_is_bounded_too(vendor, tmp_path):
    bench = vendor("openai")
    (file := tmp_path / "in.jsonl").write_text(json.dumps({"custom_id": "a", "body": chat(n=8)}))
    arguments = bench.arguments(None, input_file=str(file), prices=DOLLAR_A_TOKEN, max_cost_usd=39)
    del arguments["source"], arguments["prompt"]
    with pytest.raises(AirflowFailException, match=r"could cost \$40.00"):
        run_task(lambda: LLMBatchCreateOperator(**arguments))
    assert not bench.service.operations


def test_what_has_no_bound_is_sent_without_a_cap_and_a_dearer_tier_with_own_prices(vendor):
    bench = vendor("openai")
    search = {"request_params": {"web_search_options": {}}}
    figures = estimate(bench, ["a"], **search)
    assert (figures["max_cost_usd"], figures["expected_cost_usd"]) == (None, None)
    assert bench.run(["a"], mode="live", **search)["sent"] == 1
    tier = {"request_params": {"service_tier": "priority"}, "prices": {"input": 1, "output": 1}}
    assert bench.run(["a"], mode="live", max_cost_usd=1, **tier)["sent"] == 1


@pytest.mark.parametrize("name", ["openai", "anthropic", "gemini", "bedrock"])
def test_the_input_estimate_counts_the_text_and_the_bound_covers_all_of_it(vendor, name):
    bench, system = vendor(name), "Be brief."
    rows = [f'"{number}"\n\tsays: où est ma commande?' for number in range(5)]
    asked = {"system": system, "prices": DOLLAR_AN_INPUT_TOKEN}
    plain, typed = estimate(bench, rows, **asked), estimate(bench, rows, output_type=Triage, **asked)
    assert plain["input_tokens"] == bench.run(rows, mode="live", **asked)["input_tokens"]
    assert plain["max_cost_usd"] > len("".join(system + row for row in rows).encode())
    assert typed["max_cost_usd"] - plain["max_cost_usd"] > 5 * len(json.dumps(Triage.model_json_schema()))


def test_the_expected_cost_is_a_guess_until_answers_are_stored(vendor):
    bench = vendor("openai")
    bench.service.respond = lambda call: "x" * 12
    assert estimate(bench, tickets(5), prices=DOLLAR_A_TOKEN)["expected_cost_usd"] == 5 * 200
    labelled = estimate(bench, tickets(5), prices=DOLLAR_A_TOKEN, output_type=Literal["a", "b"])
    assert (labelled["expected_cost_usd"], "guess" in labelled["expected_from"]) == (5 * 20, True)
    bench.run(tickets(5), mode="live")
    bench.next_day()
    figures = estimate(bench, tickets(30), mode="batch")
    assert "3 output tokens a request, the mean of 5 stored answers" in figures["expected_from"]
    assert figures["expected_cost_usd"] == pytest.approx(bench.run(tickets(30), mode="batch")["cost_usd"])
    assert estimate(bench, tickets(30))["expected_cost_usd"] == 0


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("bedrock", {"canary_rows": 5}),
        ("anthropic", {"prompt": lambda row: {"messages": [{"role": "user", "content": row.text}]}}),
        ("gemini", {"request_params": {"thinkingConfig": {"thinkingBudget": 30}}}),
    ],
)
def test_an_estimate_names_the_largest_max_tokens_that_makes_one_wave(vendor, name, changes):
    bench, changes = vendor(name), {"max_cost_usd": 0.25, "prices": {"input": 1, "output": 5}, **changes}
    fitting = estimate(bench, tickets(110), **changes)["one_wave_max_tokens"]
    assert estimate(bench, tickets(110), max_tokens=fitting + 1, **changes)["max_cost_usd"] > 0.25
    assert estimate(bench, tickets(110), max_tokens=fitting, **changes)["max_cost_usd"] <= 0.25
    assert bench.run(tickets(110), max_tokens=fitting, **changes)["sent"] == 110


def test_a_refusal_names_no_max_tokens_when_the_input_alone_is_too_dear(memory):
    with pytest.raises(AirflowFailException, match=r"Nothing was sent.*of about \$[\d.]+$"):
        memory.run(tickets(5), prices={"input": 1e6, "output": 1}, max_cost_usd=5)


def test_raising_max_tokens_raises_the_bound_of_a_plan_that_is_kept(memory):
    memory.service.respond = lambda call: Reply("x" * 400)
    arguments = {"prices": DOLLAR_A_TOKEN, "max_cost_usd": 50, "mode": "live", "max_failed_fraction": 1}
    memory.run(["a"], max_tokens=10, **arguments)
    memory.ti.clear()
    with pytest.raises(AirflowFailException, match=r"could cost \$90.00.*max_tokens=40\."):
        memory.run(["a"], max_tokens=90, **arguments)


def test_max_requests_counts_only_distinct_requests_that_are_not_stored(memory):
    memory.service.respond = lambda call: "not JSON" if call.attempt == 1 else '{"label": "a"}'
    asked = {"output_type": Literal["a", "b"], "mode": "live"}
    with pytest.raises(AirflowFailException, match="would send 3 requests: more than max_requests=2"):
        memory.run(tickets(3) * 2, max_requests="{{ 1 + 1 }}", **asked)
    assert not memory.service.bill.total
    memory.ti.clear()
    receipt = memory.run(tickets(3) * 2, max_requests=3, **asked)
    assert (receipt["sent"], receipt["resent"]) == (3, 3)
    memory.next_day()
    assert memory.run(tickets(3), max_requests=0, **asked)["reused"] == 3


def test_an_estimate_warns_of_max_requests_and_says_what_changed(memory, caplog):
    memory.run(tickets(3), mode="live")
    memory.next_day()
    estimate(memory, tickets(3), system="Be brief.", max_requests=0)
    assert "more than max_requests=0. Changed since the last run: system." in caplog.text


def test_the_receipt_of_an_estimate_is_no_source(memory):
    receipt = memory.run(tickets(3), estimate_only=True)
    task = memory.task("{{ upstream }}")()
    task.source = receipt  # as Airflow resolves an XCom
    with pytest.raises(AirflowFailException, match="receipt of an estimate"):
        run_task(lambda: task)
