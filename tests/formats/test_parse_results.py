import gzip
import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm import LLMError, parse_results

FILES = [
    "bedrock-claude3-haiku.jsonl.out",
    "bedrock-claude35-sonnet-image.jsonl.out",
    "bedrock-nova-lite-tooluse-rewrapped.jsonl.out",
    "bedrock-nova-micro-rewrapped.jsonl.out",
    "gemini-structured.jsonl",
    "groq-chat.jsonl",
    "openai-embeddings.jsonl",
    "vertex-gemini-predictions.jsonl",
    "vllm-errors.jsonl",
]
# Invented lines: no public file shows these.
CONVERSE = {
    "recordId": "a",
    "modelOutput": {
        "output": {"message": {"content": [{"text": "hello", "toolUse": None}]}},
        "stopReason": "end_turn",
        "usage": {"inputTokens": 3, "outputTokens": 1, "cacheReadInputTokens": None},
    },
}
CHAT = {"choices": [{"message": {"content": "hello"}, "finish_reason": "stop"}], "usage": {"prompt_tokens": 3}}
RESPONSE = {
    "status": "completed",
    "output": [{"type": "reasoning"}, {"type": "message", "content": [{"type": "output_text", "text": "hello"}]}],
    "usage": {"input_tokens": 3, "output_tokens": 9, "output_tokens_details": {"reasoning_tokens": 8}},
}
MESSAGE = {"content": [{"type": "text", "text": "hello"}], "stop_reason": "end_turn", "usage": {"input_tokens": 3}}
CANDIDATES = {"candidates": [{"content": {"parts": [{"text": "hello"}]}, "finishReason": "STOP"}]}


def openai_line(body, status=200):
    return {"custom_id": "a", "response": {"status_code": status, "body": body}, "error": None}


# The first of each is a good answer and the second a rejection.
LINES = {
    "bedrock": [CONVERSE, {"recordId": "b", "error": {"errorCode": 400, "errorMessage": "bad"}}],
    "openai": [
        openai_line(CHAT),
        openai_line({"error": {"message": "bad", "code": None, "type": "invalid_request_error"}}, 400),
        openai_line(RESPONSE),
        openai_line({"data": [{"embedding": [0.5, 1]}], "usage": {"prompt_tokens": 1}}),
    ],
    "azure": [
        openai_line(CHAT),
        {"custom_id": "a", "response": {"status_code": 400}, "error": {"message": {"error": {"message": "bad"}}}},
    ],
    "vllm": [openai_line(CHAT), {"custom_id": "a", "response": {"status_code": 400, "body": None}, "error": "bad"}],
    "anthropic": [
        {"custom_id": "a", "result": {"type": "succeeded", "message": MESSAGE}},
        {
            "custom_id": "a",
            "result": {"type": "errored", "error": {"error": {"type": "invalid_request_error", "message": "bad"}}},
        },
        {"custom_id": "a", "result": {"type": "expired"}},
    ],
    "gemini": [{"key": "a", "response": CANDIDATES}, {"key": "a", "error": {"code": 3, "message": "bad"}}],
    "vertex": [{"status": "", "response": CANDIDATES}, {"status": '{"code":3,"message":"bad"}', "response": {}}],
}


def parse(folder, lines, service="bedrock"):
    file = folder / "results.jsonl"
    file.write_bytes(b"\n".join(line if isinstance(line, bytes) else json.dumps(line).encode() for line in lines))
    return list(parse_results(file, service=service))


@pytest.mark.parametrize("name", FILES)
def test_public_files_give_the_expected_figures(reference, name):
    expected = json.loads((reference / "results" / "expected.json").read_text())[name]
    if name == "bedrock-nova-lite-tooluse-rewrapped.jsonl.out":
        expected["first_text_40"] = '{"number":5}'  # the tool call, and not the <thinking> text that leads up to it
    service = {"groq": "openai"}.get(expected["service"], expected["service"])
    results = list(parse_results(reference / "results" / name, service=service))
    assert expected == {
        "service": expected["service"],
        "kind": expected["kind"],
        "records": len(results),
        "ok": sum(result.status == "ok" for result in results),
        "errors": sum(result.status == "error" for result in results),
        "input_tokens": sum(result.input_tokens or 0 for result in results),
        "output_tokens": sum(result.output_tokens or 0 for result in results),
        "reasoning_tokens": sum(result.reasoning_tokens or 0 for result in results),
        "first_id": results[0].id,
        "first_text_40": results[0].text and results[0].text[:40],
    }


def test_the_public_manifest_and_input_file_give_the_expected_figures(reference):
    from airflow_provider_llm._backends import backends
    from airflow_provider_llm._backends.bedrock.backend import _processed
    from airflow_provider_llm._backends.environment import EnvironmentAccess
    from airflow_provider_llm._core.contract.settings import Target
    from airflow_provider_llm._core.planning.attachments import prepared_requests
    from airflow_provider_llm._core.storage.locations import Location

    folder = reference / "results"
    expected = json.loads((folder / "expected.json").read_text())
    manifest, inputs = "bedrock-nova.manifest.json.out", "bedrock-claude3-haiku.input.jsonl"
    assert _processed((folder / manifest).read_bytes()) == expected[manifest]["records"]
    backend = backends(EnvironmentAccess()).batch(Target(service="bedrock"))
    ids = [id_ for id_, _ in prepared_requests(Location.local(folder / inputs), backend)]
    assert (len(ids), ids[0]) == (expected[inputs]["records"], expected[inputs]["first_id"])


def test_a_result_holds_the_whole_body_or_the_error(tmp_path):
    good, bad = parse(tmp_path, LINES["bedrock"])
    assert (good.id, good.status, good.text, good.body) == ("a", "ok", "hello", CONVERSE["modelOutput"])
    assert (bad.id, bad.status, bad.error, bad.error_code) == ("b", "error", "bad", "400")


@pytest.mark.parametrize(
    ("reason", "status"),
    [("max_tokens", "truncated"), ("guardrail_intervened", "refused"), ("brand_new", "error"), (None, "truncated")],
)
def test_an_answer_that_is_not_known_to_be_finished_is_never_ok(tmp_path, reason, status):
    [result] = parse(tmp_path, [{"modelOutput": CONVERSE["modelOutput"] | {"stopReason": reason}}])
    assert result.status == status


@pytest.mark.parametrize("service", LINES)
def test_an_error_is_found_wherever_the_service_puts_it(tmp_path, service):
    good, bad, *_ = parse(tmp_path, LINES[service], service)
    assert (good.status, good.text) == ("ok", "hello")
    assert (bad.status, bad.error, bad.retryable) == ("error", "bad", False)


def test_the_responses_api(tmp_path):
    cut_off = RESPONSE | {"status": "incomplete", "incomplete_details": {"reason": "max_output_tokens"}}
    thoughts = RESPONSE | {"output": RESPONSE["output"][:1]}
    results = parse(tmp_path, map(openai_line, [RESPONSE, cut_off, thoughts]), "openai")
    assert [result.status for result in results] == ["ok", "truncated", "invalid"]
    assert (results[0].text, results[0].output_tokens, results[0].reasoning_tokens) == ("hello", 9, 8)


def test_blocked_prompts_and_answers_are_refusals(tmp_path):
    bodies = [{"promptFeedback": {"blockReason": "OTHER"}}, {"candidates": [{"finishReason": "SAFETY"}]}, CANDIDATES]
    results = parse(tmp_path, [{"key": "a", "response": body} for body in bodies], "gemini")
    assert [(result.status, result.error_code) for result in results] == [
        ("refused", "OTHER"),
        ("refused", "SAFETY"),
        ("ok", None),
    ]


def test_every_public_file_is_covered(reference):
    kinds = {
        name: facts["kind"] for name, facts in json.loads((reference / "results/expected.json").read_text()).items()
    }
    assert {name for name, kind in kinds.items() if kind not in ("input", "manifest")} == set(FILES)


def test_files_as_people_save_them(tmp_path):
    file = tmp_path / "results.jsonl.gz"
    line = json.dumps(CONVERSE).encode()
    file.write_bytes(gzip.compress(b"\xef\xbb\xbf" + line + b"\r\n\r\n" + line + b"\r\n"))
    assert [result.text for result in parse_results(file, service="bedrock")] == ["hello", "hello"]


def test_an_unknown_service_is_named(tmp_path):
    with pytest.raises(LLMError, match="Unknown service 'x'"):
        parse_results(tmp_path, service="x")


JSON = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


@st.composite
def damaged(draw, line):
    """The line with some bytes changed, or with one value, at any depth, replaced."""

    def mutate(value):
        if not isinstance(value, dict | list) or not value or draw(st.integers(0, 4)) == 0:
            return draw(JSON)
        key = draw(st.sampled_from(list(value) if isinstance(value, dict) else range(len(value))))
        copy = value.copy()
        copy[key] = mutate(value[key])
        return copy

    if draw(st.booleans()):
        return json.dumps(mutate(line)).encode()
    data = json.dumps(line).encode()
    start = draw(st.integers(1, len(data)))
    return data[:start] + draw(st.binary(max_size=4)).replace(b"\n", b"") + data[draw(st.integers(start, len(data))) :]


@pytest.mark.parametrize("service", LINES)
@given(data=st.data())
def test_a_damaged_line_costs_only_itself(tmp_path, service, data):
    good = LINES[service][0]
    line = data.draw(damaged(data.draw(st.sampled_from(LINES[service]))))
    before, result, after = parse(tmp_path, [good, line, good], service)
    assert before == after
    assert before.status == "ok"
    assert result.status == "ok" or result.error
    assert all(isinstance(text, str | None) for text in (result.id, result.text, result.error, result.model))
    assert all(isinstance(count, int | None) for count in (result.input_tokens, result.output_tokens))
