import base64
import json
import math
import socket
import struct
from contextlib import ExitStack
from typing import Any

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from pydantic import BaseModel, Field

from airflow_provider_llm import LLMEndpointHook, LLMError
from airflow_provider_llm.testing import OpenAIStandIn, Reply
from airflow_provider_llm.testing._server import Server, json_response
from tests.harness import Bench, Triage, tickets

KEY = "a-secret-key"
TRIAGED = {"category": "billing", "urgent": True}


class OwnServer(Server):
    """Takes any body, as self-hosted servers do, and keeps what it was sent."""

    model = "openai-compatible:my-model"
    options = {}

    def __init__(self):
        self.seen, self.text, self.instead = [], None, lambda request: None
        super().__init__("127.0.0.1", 0, self._handle)
        self.connection = {"conn_type": "http", "host": self.url, "password": KEY}

    @property
    def bodies(self):
        return [request.json for request in self.seen]

    def _handle(self, request):
        body = request.json
        self.seen.append(request)
        if reply := self.instead(request):
            return reply
        if request.path.endswith("/embeddings"):
            texts = [body["input"]] if isinstance(body["input"], str) else body["input"]
            return json_response({"data": [{"index": n, "embedding": [len(text)]} for n, text in enumerate(texts)]})
        text = self.text or f"echo: {body.get('prompt') or body['messages'][-1]['content']}"
        choice = {"text": text} if "prompt" in body else {"message": {"content": text}}
        reply = json_response({"choices": [choice | {"finish_reason": "stop"}]}, headers={"X-Request-Id": "r1"})
        reply.set_cookie("route", "replica-2")
        return reply


@pytest.fixture
def start_server():
    with ExitStack() as stack:

        def start():
            server = OwnServer()
            stack.callback(server.stop)
            return server

        yield start


@pytest.fixture
def own(start_server, tmp_path, monkeypatch):
    return Bench(start_server(), tmp_path, monkeypatch)


@pytest.fixture
def strict(tmp_path, monkeypatch):
    with OpenAIStandIn() as service:
        service.model = "openai-compatible:my-model"
        yield Bench(service, tmp_path, monkeypatch)


def test_chat_is_paid_for_once_however_the_host_is_written(strict):
    for path in ("", "/", "/v1", "/v1/", "/v1/chat/completions"):
        strict.connect(strict.service.connection | {"host": strict.service.url + path})
        strict.next_day()
        strict.run(tickets(20))
        strict.assert_each_row_has_its_answer(tickets(20))
    strict.assert_billed_once(tickets(20))


@pytest.mark.parametrize(
    ("given", "root"), [("/llama", "/llama/v1"), ("/api/v3", "/api/v3"), ("/v1beta/openai", "/v1beta/openai")]
)
def test_a_server_behind_a_gateway(own, given, root):
    own.connect(own.service.connection | {"host": own.service.url + given})
    own.run(tickets(1))
    assert [request.path for request in own.service.seen] == [f"{root}/chat/completions"]


def test_completion_with_no_connection(own):
    settings = {"task": "completion", "max_tokens": 7, "request_params": {"top_k": 5}}
    own.run(tickets(1), conn_id=None, options={"base_url": own.service.url}, **settings)
    own.assert_each_row_has_its_answer(tickets(1))
    [request] = own.service.seen
    assert (request.path, request.authorization) == ("/v1/completions", None)
    assert request.json == {"model": "my-model", "prompt": "ticket 0", "max_tokens": 7, "top_k": 5}


def test_embeddings_share_calls(own):
    rows = [{"text": "x" * length} for length in range(1, 21)]
    own.run(rows, task="embedding", options={"rows_per_call": 8})
    assert own.column("answer") == [[length] for length in range(1, 21)]
    assert sorted(len(body["input"]) for body in own.service.bodies) == [4, 8, 8]


@pytest.mark.parametrize("model", ["openai-compatible:my-model", "openai:my-model"])
@pytest.mark.parametrize(
    ("status", "message"), [(400, "encoding_format must be float"), (422, "No base64"), (400, "Bad")]
)
def test_embeddings_come_from_a_server_that_refuses_base64(own, model, status, message):
    refusal = json_response({"error": {"message": message}}, status)
    own.service.instead = lambda request: "encoding_format" in request.json and refusal
    own.run([{"text": "x" * length} for length in range(1, 6)], task="embedding", model=model, mode="live")
    assert own.column("answer") == [[length] for length in range(1, 6)]
    assert len(own.service.bodies) == (9 if message == "Bad" else 2)


def test_a_vector_is_the_same_in_base64_and_alone_and_is_bought_once(strict):
    strict.run(tickets(3), task="embedding")
    together = strict.column("answer")
    assert {call.body.get("encoding_format") for call in strict.service.calls} == {"base64"}
    strict.next_day()
    assert strict.run(tickets(1), task="embedding")["sent"] == 0
    strict.next_day()
    strict.run(tickets(1), task="embedding", request_params={"encoding_format": "float"})
    assert strict.column("answer") == together[:1]


def test_base64_is_not_asked_for_beside_a_setting_that_may_change_its_meaning(own):
    own.run(tickets(2), task="embedding", request_params={"output_dtype": "int8"})
    assert own.service.bodies == [{"model": "my-model", "input": ["ticket 0", "ticket 1"], "output_dtype": "int8"}]


def test_only_a_vector_that_is_not_finite_is_invalid(own):
    numbers = [2.0**127, -(2.0**127), math.nan, math.inf, -math.inf]
    data = [{"embedding": base64.b64encode(struct.pack("<2f", 1, number)).decode()} for number in numbers]
    own.service.instead = lambda request: json_response({"data": data})
    own.run(tickets(5), task="embedding", max_rounds=1, max_failed_fraction=1)
    assert own.column("answer") == [[1, 2.0**127], [1, -(2.0**127)], None, None, None]
    assert own.column("answer_status")[2:] == ["invalid"] * 3


def test_long_texts_go_in_smaller_calls(own):
    rows = [{"text": f"{number}" * 40_000} for number in range(7)]
    own.run(rows, task="embedding", model="openai:my-model", mode="live")
    assert sorted(len(body["input"]) for body in own.service.bodies if isinstance(body["input"], list)) == [3, 3]


@pytest.mark.parametrize(
    ("status", "message"), [(400, "too long"), (413, "too long"), (500, "input (9 tokens) is too large to process")]
)
def test_a_rejected_row_in_a_call_of_many_fails_alone_and_once_a_run(strict, status, message):
    strict.service.respond = lambda call: Reply(error=status, message=message) if call.prompt == "ticket 13" else ""
    for _ in range(2):
        strict.next_day()
        strict.run(tickets(40), task="embedding", max_failed_fraction=0.1)
        assert [row["id"] for row in strict.rows if row["answer_status"] != "ok"] == [13]
    assert message in strict.rows[13]["answer_error"]
    assert [call.body["input"] for call in strict.service.calls].count("ticket 13") == 2
    strict.assert_billed_once([row for row in tickets(40) if row["id"] != 13])


def test_typed_output_is_enforced_and_shown(strict):
    strict.service.respond = lambda call: json.dumps(TRIAGED)
    strict.run(tickets(1), output_type=Triage, system="Be brief.")
    assert strict.column("answer") == [TRIAGED]
    [call] = strict.service.calls
    assert call.body["response_format"]["json_schema"]["schema"]["additionalProperties"] is False
    assert call.system.startswith("Be brief.\n\n")
    assert '"shipping"' in call.system


@pytest.mark.parametrize("task", ["chat", "completion"])
@pytest.mark.parametrize(
    ("options", "kind", "shown"),
    [
        ({"show_schema": False}, "json_schema", False),
        ({"typed_output": "tgi"}, "json", True),
        ({"typed_output": "prompt"}, None, True),
    ],
)
def test_each_way_to_ask_for_a_type(own, task, options, kind, shown):
    own.service.text = json.dumps(TRIAGED)
    own.run(tickets(1), task=task, output_type=Triage, options=options)
    assert own.column("answer") == [TRIAGED]
    [body] = own.service.bodies
    asked = body.get("response_format", {})
    assert (asked.get("type"), "properties" in asked.get("value", {})) == (kind, kind == "json")
    assert ("shipping" in str(body.get("prompt") or body["messages"])) == shown


def test_a_schema_that_openai_refuses_is_sent_whole(own):
    class Wide(BaseModel):
        triage: Triage
        counts: dict[str, int]
        stars: int = Field(ge=1, le=5)
        anything: Any = None

    own.service.text = json.dumps({"triage": TRIAGED, "counts": {"a": 1}, "stars": 2})
    assert own.run(tickets(1), output_type=Wide)["counts"]["ok"] == 1
    schema = own.service.bodies[0]["response_format"]["json_schema"]["schema"]
    assert schema["$defs"]["Triage"]["additionalProperties"] is False
    assert schema["properties"]["counts"]["additionalProperties"] == {"type": "integer"}
    assert schema["properties"]["stars"]["maximum"] == 5


def test_rows_rejected_in_one_dialect_are_sent_again_in_another(own):
    own.service.text = json.dumps(TRIAGED)
    refusal = {"error": "missing field `value`"}
    own.service.instead = lambda sent: None if "value" in sent.json["response_format"] else json_response(refusal, 422)
    assert own.run(tickets(2), output_type=Triage, max_failed_fraction=1)["counts"]["error"] == 2
    own.ti.clear()
    assert own.run(tickets(2), output_type=Triage, options={"typed_output": "tgi"})["counts"]["ok"] == 2


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"options": {"typed_output": "grammar"}}, "options.typed_output"),
        ({"options": {"base_url": "http://127.0.0.1"}}, "not both"),
        ({"conn_id": None}, "needs a connection"),
        ({"task": "completion", "system": "Be brief."}, "plain text"),
    ],
)
def test_a_bad_setting_fails_before_any_request(own, changes, named):
    with pytest.raises(AirflowFailException, match=named):
        own.run(tickets(1), **changes)
    assert own.service.seen == []


def test_a_refused_key_fails_the_task_at_once_and_is_not_quoted(strict):
    strict.connect(strict.service.connection | {"password": "wrong-key"})
    with pytest.raises(AirflowFailException, match="HTTP 401") as failure:
        strict.run(tickets(500), concurrency=4)
    assert "wrong-key" not in str(failure.value)
    assert strict.service.operations["live"] <= 4


def test_a_server_that_is_down_fails_the_task_and_no_row(own):
    with socket.socket() as not_listening:
        not_listening.bind(("127.0.0.1", 0))
        own.connect(own.service.connection | {"host": f"http://127.0.0.1:{not_listening.getsockname()[1]}"})
        with pytest.raises(Exception, match="cannot be reached"):
            own.run(tickets(500))
    assert list(own.folder.rglob("*.checkpoint.parquet")) == list(own.destination.glob("*.parquet")) == []


def test_a_cold_start_is_waited_through(own):
    loading = {"error": {"code": 503, "message": "Loading model", "type": "unavailable_error"}}
    own.service.instead = lambda request: json_response(loading, 503) if len(own.service.seen) <= 6 else None
    assert own.run(tickets(3), concurrency=1)["resent"] == 0
    own.assert_each_row_has_its_answer(tickets(3))
    assert len(own.service.seen) == 9


def test_a_reply_that_is_not_the_api_fails_the_task_early(own):
    own.service.instead = lambda request: json_response(["not", "an", "answer"])
    with pytest.raises(Exception, match="reply cannot be read"):
        own.run(tickets(500), concurrency=2)
    assert len(own.service.seen) < 60


@pytest.mark.parametrize(
    ("login", "authorization"),
    [(None, f"Bearer {KEY}"), ("me", "Basic " + base64.b64encode(f"me:{KEY}".encode()).decode())],
)
def test_credentials_do_not_follow_a_redirect_to_another_port(own, start_server, login, authorization):
    elsewhere = start_server()
    own.service.instead = lambda request: json_response({}, 307, {"Location": elsewhere.url + request.path})
    own.connect(own.service.connection | {"login": login, "extra": {"X-Api-Key": "another-secret"}})
    own.run(tickets(2), concurrency=1)
    own.assert_each_row_has_its_answer(tickets(2))
    for server, expected in ((own.service, (authorization, "another-secret")), (elsewhere, (None, None))):
        assert [(r.headers.get("Authorization"), r.headers.get("X-Api-Key")) for r in server.seen] == [expected] * 2


def test_a_single_call_returns_status_headers_and_cookies(own):
    own.service.text = json.dumps(TRIAGED)
    response = LLMEndpointHook(own.service.model, conn_id=own.conn_id).invoke("ticket", output_type=Triage)
    assert (response.answer, response.status_code) == (TRIAGED, 200)
    assert (response.headers["x-request-id"], response.cookies) == ("r1", {"route": "replica-2"})


def test_a_single_call_that_is_rejected_raises(own):
    own.service.instead = lambda request: json_response({"error": "too long"}, 400)
    with pytest.raises(LLMError, match="too long"):
        LLMEndpointHook(own.service.model, conn_id=own.conn_id).invoke("ticket")
