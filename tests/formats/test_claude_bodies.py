"""What goes to Claude and Bedrock's models and how their replies read, with no server."""

import json
from enum import Enum
from typing import Annotated

import pytest
from pydantic import BaseModel, Field, RootModel, WithJsonSchema, create_model

from airflow_provider_llm._backends.anthropic import Anthropic
from airflow_provider_llm._backends.bedrock.backend import Bedrock
from airflow_provider_llm._core.contract.errors import InputError, RowError
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.planning.bounds import Meter
from airflow_provider_llm._formats import anthropic, converse
from airflow_provider_llm._formats import anthropic as anthropic_rules
from airflow_provider_llm._formats import anthropic as anthropic_schemas
from airflow_provider_llm.testing._bedrock.bodies import CONVERSE, check_for_model, invoke_format
from airflow_provider_llm.testing._chat_bodies import MESSAGES, check_schema

HAIKU = "claude-haiku-4-5"
ROUTES = ["anthropic", "Converse", "InvokeModel"]
ROW = Request("a", "rubric", "text")
PROFILE = "arn:aws:bedrock:eu-west-1:111122223333:application-inference-profile/k3x9q"


def backend(route, model=HAIKU, options=None, **generation):
    if route == "anthropic":
        return Anthropic(Target(service=route, model=model, options=options or {}), Generation(**generation), None)
    model = f"us.anthropic.{model}-v1:0" if model.startswith("claude") else model
    options = {"invocation_type": route, "structured_output": "native", **(options or {})}
    return Bedrock(Target(service="bedrock", model=model, options=options), Generation(**generation), None)


def accepted(route, *arguments, request=ROW, **generation):
    """The body, once the stand-in's rules have passed it."""
    service = backend(route, *arguments, **generation)
    line, model = json.loads(service.encode(request)), service.target.model
    if route == "anthropic":
        MESSAGES.read(line["params"])
        return line["params"]
    body = line["modelInput"]
    check_for_model(model, body, (CONVERSE if route == "Converse" else invoke_format(model, body)).read(body))
    return body


def budget(tokens):
    return {"thinking": {"type": "enabled", "budget_tokens": tokens}}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("model", "max_tokens", "params", "problem"),
    [
        (HAIKU, 1024, budget(1024), "max_tokens=1024 must be above .* to 2048"),
        (HAIKU, 4096, budget(1023), "at least 1024"),
        (HAIKU, 4096, budget(None), "at least 1024"),
        (HAIKU, 4096, budget(1024) | {"temperature": 0}, "temperature while it thinks"),
        (HAIKU, 4096, {"temperature": 0, "top_p": 0.5}, "not both"),
        ("claude-sonnet-5", 4096, {"temperature": 0}, "changed temperature"),
        ("claude-opus-4-7", 4096, {"top_p": 0.5, "top_k": 3}, "changed top_p and top_k"),
        ("claude-sonnet-5", 4096, budget(1024), "adaptive"),
        (HAIKU, 1025, budget(1024) | {"temperature": 1}, None),
        ("claude-sonnet-4-20250514", 1024, {"temperature": 0, "top_p": 0.5}, None),
        ("claude-sonnet-4-6", 1024, {"temperature": 0}, None),
        ("claude-sonnet-5", 1024, {"temperature": 1, "thinking": {"type": "adaptive"}}, None),
    ],
)
def test_settings_that_claude_refuses_fail_before_upload(route, model, max_tokens, params, problem):
    if problem:
        with pytest.raises(InputError, match=problem):
            accepted(route, model, max_tokens=max_tokens, request_params=params)
    else:
        assert accepted(route, model, max_tokens=max_tokens, request_params=params)["messages"]


def test_the_budget_is_checked_behind_a_profile_but_not_for_other_makers():
    with pytest.raises(InputError, match="must be above"):
        accepted("Converse", PROFILE, request_params=budget(2000))
    assert backend("anthropic", "deepseek-chat", request_params=budget(2000)).encode(ROW)


def test_a_raw_body_is_held_to_its_own_max_tokens():
    body = {"messages": [{"role": "user", "content": "a"}], **budget(2000)}
    assert accepted("anthropic", request=Request("a", None, body | {"max_tokens": 3000}))
    with pytest.raises(RowError, match="must be above"):
        accepted("anthropic", request=Request("a", None, body))


def test_thinking_between_tool_calls_may_outgrow_max_tokens():
    params = budget(2000) | {"tools": [{"name": "t", "input_schema": {}}], "betas": ["interleaved-thinking-2025-05-14"]}
    assert accepted("anthropic", request_params=params)["max_tokens"] == 1024


@pytest.mark.parametrize(
    ("model", "number"),
    [("claude-3-5-haiku-20241022", 3.5), ("anthropic.claude-opus-4-20250514-v1:0", 4), ("claude-v2:1", None)],
)
def test_a_date_is_no_part_of_the_version(model, number):
    assert anthropic_rules.version(model) == number


def nullable(count, default=None, **others):
    fields = {f"f{n}": (str | None, Field(default, description="why", max_length=9)) for n in range(count)}
    return create_model("Fields", **fields, **others)


@pytest.mark.parametrize(("fields", "optional"), [(16, 0), (20, 4), (40, 24)])
def test_unions_beyond_the_limit_become_optional_fields(fields, optional):
    schema = nullable(fields).model_json_schema()
    sent = anthropic_schemas.fitted(schema)
    check_schema(sent)
    assert (len(sent["properties"]), len(sent["required"])) == (fields, fields - optional)
    assert all(field["description"].startswith("why") for field in sent["properties"].values())
    assert schema == nullable(fields).model_json_schema()


@pytest.mark.parametrize("route", ROUTES)
def test_twenty_optional_strings_are_taken_on_every_route(route):
    assert "f19" in json.dumps(accepted(route, output_schema=nullable(20).model_json_schema()))


@pytest.mark.parametrize(("default", "required"), [(None, 8), (..., 10)])
def test_a_model_used_twice_counts_twice_where_that_can_be_met(default, required):
    inner = nullable(10, default)
    sent = anthropic_schemas.fitted(create_model("Both", a=(inner, ...), b=(inner, ...)).model_json_schema())
    assert len(sent["$defs"]["Fields"]["required"]) == required


class Tree(BaseModel):
    branches: list["Tree"]


class Pair(Enum):
    ORIGIN = (0, 0)
    UNIT = (1, 1)


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(
    ("schema", "problem"),
    [
        (nullable(41).model_json_schema(), "1 more than Claude"),
        (nullable(17, ...).model_json_schema(), "1 more than Claude"),
        (nullable(17, "text").model_json_schema(), "1 more than Claude"),
        (Tree.model_json_schema(), "refers to itself"),
        (nullable(0, at=(Pair, ...)).model_json_schema(), "lists or objects"),
        ({"type": "object", "properties": {"a": {"$ref": "https://example.com/a"}}}, "outside itself"),
    ],
)
def test_a_schema_that_cannot_be_enforced_fails_before_upload(route, schema, problem):
    with pytest.raises(InputError, match=problem):
        accepted(route, output_schema=schema)


@pytest.mark.parametrize(
    ("route", "model", "problem"),
    [("InvokeModel", "openai.gpt-oss-20b-1:0", "refers to itself"), ("Converse", "claude-3-haiku", "cannot enforce a")],
)
def test_bedrock_holds_other_models_to_its_limits(route, model, problem):
    with pytest.raises(InputError, match=problem):
        accepted(route, model, output_schema=Tree.model_json_schema())


def test_a_root_model_is_sent_as_the_model_that_it_wraps():
    assert len(anthropic_schemas.fitted(RootModel[nullable(17)].model_json_schema())["required"]) == 16


def test_a_union_of_models_is_sent_without_references():
    other = create_model("Other", a=(Annotated[str, WithJsonSchema({"type": "string", "not": {"const": ""}})], ...))
    sent = anthropic_schemas.fitted(RootModel[nullable(17) | other].model_json_schema())
    check_schema(sent)
    assert "$" not in json.dumps(sent)
    assert [len(option["required"]) for option in sent["anyOf"]] == [16, 1]


@pytest.mark.parametrize("route", ROUTES)
def test_a_native_schema_does_not_go_with_a_begun_answer(route):
    turns = [{"role": "user", "parts": ["a"]}, {"role": "assistant", "parts": ["{"]}]
    with pytest.raises(RowError, match="assistant's turn"):
        accepted(route, request=Request("a", None, turns), output_schema=nullable(1).model_json_schema())


def text(words):
    return {"type": "text", "text": words}


SEARCH = [{"type": "server_tool_use", "input": {}}, {"type": "web_search_tool_result"}]
GROUNDING = [{"toolUse": {"type": "server_tool_use", "input": {}}}, {"toolResult": {"content": []}}]


@pytest.mark.parametrize(
    ("blocks", "status", "answer"),
    [
        ([{"type": "thinking", "thinking": "{x}"}, {"type": "redacted_thinking"}, text("billing")], "ok", "billing"),
        ([text("I will call it."), {"type": "tool_use", "input": {"a": 1}}], "ok", '{"a":1}'),
        ([text("I will search."), *SEARCH, text("bill"), text("ing")], "ok", "billing"),
        ([text("No."), {"type": "fallback"}, text("billing")], "ok", "billing"),
        ([text("I will search."), *SEARCH], "invalid", ""),
        ([{"type": "song"}], "truncated", '[{"type":"song"}]'),
    ],
)
def test_what_leads_up_to_claudes_answer_stays_out_of_it(blocks, status, answer):
    result = anthropic.parse({"content": blocks, "stop_reason": "end_turn"})
    assert (result.status, result.text) == (status, answer)


@pytest.mark.parametrize(
    ("blocks", "status", "answer"),
    [
        ([{"reasoningContent": {"redactedContent": b"x"}, "text": None}, {"text": "billing"}], "ok", "billing"),
        ([{"text": "<thinking>Hm.</thinking>"}, {"toolUse": {"input": {"a": 1}}}], "ok", '{"a":1}'),
        ([{"text": "I will search."}, *GROUNDING, {"text": "billing"}], "ok", "billing"),
        ([{"text": "It is "}, {"citationsContent": {"content": [{"text": "billing"}]}}], "ok", "It is billing"),
        ([{"reasoningContent": {"reasoningText": {"text": "Hm."}}}, {"text": " "}], "invalid", " "),
        ([{"image": {"format": "png"}}], "truncated", '[{"image":{"format":"png"}}]'),
    ],
)
def test_what_leads_up_to_a_converse_answer_stays_out_of_it(blocks, status, answer):
    result = converse.parse({"output": {"message": {"content": blocks}}, "stopReason": "end_turn"})
    assert (result.status, result.text) == (status, answer)


CLAUDE = {"input_tokens": 12, "output_tokens": 5}
NOVA = {"inputTokens": 12, "outputTokens": 5}
FOR_AN_HOUR = {"cache_creation_input_tokens": 30, "cache_creation": {"ephemeral_1h_input_tokens": 20}}
CALLS = [{"type": "compaction", "input_tokens": 100, "output_tokens": 7}, {"type": "message", **CLAUDE}]


@pytest.mark.parametrize(
    ("usage", "counts"),
    [
        (CLAUDE | {"cache_creation_input_tokens": 20_000}, (20_012, 5, None, 20_000, None)),
        (CLAUDE | FOR_AN_HOUR | {"cache_read_input_tokens": 100}, (142, 5, 100, 30, 20)),
        (CLAUDE | {"output_tokens_details": {"thinking_tokens": 3}}, (12, 5, None, None, None)),
        (CLAUDE | {"iterations": CALLS}, (112, 12, None, None, None)),
        (NOVA | {"cacheReadInputTokens": 100, "cacheReadInputTokenCount": 100}, (112, 5, 100, None, None)),
        (NOVA | {"cacheWriteInputTokenCount": 30}, (42, 5, None, 30, None)),
        (NOVA | {"cacheWriteInputTokens": 9, "cacheDetails": [{"ttl": "1h", "inputTokens": 9}]}, (21, 5, None, 9, 9)),
        ({}, (None,) * 5),
    ],
)
def test_every_billed_counter_is_counted_once(usage, counts):
    parse = converse.parse if "inputTokens" in usage else anthropic.parse
    result = parse({"content": [], "output": {"message": {}}, "usage": usage})
    cache = result.cache_read_tokens, result.cache_write_tokens, result.cache_write_1h_tokens
    assert (result.input_tokens, result.output_tokens, *cache) == counts


CACHED = {"cache_system": True}
CACHE_POINT = [{"text": "rubric"}, {"cachePoint": {"type": "default"}}]


@pytest.mark.parametrize(
    ("route", "model", "system"),
    [
        ("anthropic", HAIKU, [text("rubric") | {"cache_control": {"type": "ephemeral", "ttl": "1h"}}]),
        ("InvokeModel", HAIKU, [text("rubric") | {"cache_control": {"type": "ephemeral"}}]),
        ("InvokeModel", "amazon.nova-lite-v1:0", CACHE_POINT),
        ("Converse", HAIKU, CACHE_POINT),
        ("Converse", PROFILE, CACHE_POINT),
    ],
)
def test_cache_system_marks_only_the_system_text_and_bounds_its_write(route, model, system):
    assert accepted(route, model, CACHED) == accepted(route, model) | {"system": system}
    assert Meter(backend(route, model, CACHED)).input_tokens(Request("a", "r" * 9_000, "text"), b"") > 18_000


@pytest.mark.parametrize("model", ["claude-3-haiku-20240307", "meta.llama3-8b-instruct-v1:0", "openai.gpt-oss-20b-1:0"])
@pytest.mark.parametrize("route", ROUTES[1:])
def test_cache_system_is_refused_for_a_bedrock_model_without_a_cache(route, model):
    with pytest.raises(InputError, match="cache_system does not work"):
        accepted(route, model, CACHED)
