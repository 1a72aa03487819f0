"""Servers that count nothing, cut to fit their context, or stop serving in mid-run."""

import re

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm.testing._server import Server, json_response
from tests.harness import Bench, Triage, tickets

PROSE = "The parcel did not arrive, and I was charged twice for it. "
ANY_FAILURES = {"max_failed_fraction": 1}


def tokens(text):
    return re.findall(r"\w+|[^\w\s]", text)


class Inference(Server):
    """`kind` is vllm, tei, ollama or silent, which cuts a prompt and tells nothing of itself."""

    model, options = "openai-compatible:m", {}

    def __init__(self):
        self.kind, self.context, self.answer_tokens = "vllm", 512, 2
        self.usage, self.finish, self.refusal, self.refuses_after = None, "stop", None, 0
        self.posts = []
        super().__init__("127.0.0.1", 0, self._handle)
        self.connection = {"conn_type": "http", "host": self.url}

    def _handle(self, request):
        if request.method == "POST":
            self.posts.append(request.json)
        if self.refusal and len(self.posts) > self.refuses_after:
            return json_response({"error": self.refusal, "code": "BAD_REQUEST"}, 400)
        if request.method == "POST":
            return self._chat(request.json) if "messages" in request.json else self._embed(request.path, request.json)
        told = {
            ("vllm", "/v1/models"): {"data": [{"id": "m", "max_model_len": self.context}]},
            ("tei", "/info"): {"max_input_length": self.context, "auto_truncate": True},
            ("ollama", "/api/version"): {"version": "0.24.0"},
        }.get((self.kind, request.path))
        return json_response(told or {}, 200 if told else 404)

    def _chat(self, body):
        read, written = len(tokens(body["messages"][-1]["content"])), self.answer_tokens
        if self.kind == "vllm" and read >= self.context:
            return json_response({"error": f"This model's maximum context length is {self.context} tokens."}, 400)
        if read > self.context and body.get("truncate") is False:
            return json_response({"error": "the input length exceeds the context length"}, 400)
        if read < self.context:
            written = min(written, self.context - read, body["max_tokens"])
        choice = {"message": {"content": "Yes."}, "finish_reason": self.finish}
        choice |= {"finish_reason": "length"} if written < self.answer_tokens else {}
        usage = self.usage or {"prompt_tokens": min(read, self.context), "completion_tokens": written}
        return json_response({"choices": [choice], "usage": usage})

    def _embed(self, path, body):
        texts = body.get("input") or body["inputs"]
        counts = [len(tokens(text)) for text in ([texts] if isinstance(texts, str) else texts)]
        if path != "/v1/embeddings" and body.get("truncate") is False and max(counts) > self.context:
            if self.kind == "ollama":
                return json_response({"error": "the input length exceeds the context length"}, 400)
            return json_response({"error": f"`inputs` must have less than {self.context} tokens."}, 422)
        vectors = [[min(count, self.context)] for count in counts]
        read = sum(count for [count] in vectors)
        if path == "/v1/embeddings":
            return json_response({"data": [{"embedding": v} for v in vectors], "usage": {"prompt_tokens": read}})
        if self.kind == "ollama":
            return json_response({"embeddings": vectors, "prompt_eval_count": read})
        if "classify" in texts:
            return json_response([{"label": "a", "score": 1.0}])
        return json_response(vectors, headers={"x-compute-tokens": str(read)})


@pytest.fixture
def own(tmp_path, monkeypatch):
    server = Inference()
    yield Bench(server, tmp_path, monkeypatch)
    server.stop()


@pytest.mark.parametrize("counts", [(0, 0), (-1, -1), (9, 0), (0, 9)])
@pytest.mark.parametrize("finish", ["stop", "abort"])
def test_a_count_of_nothing_is_an_unknown_cost(own, counts, finish):
    own.service.usage = dict(zip(("prompt_tokens", "completion_tokens"), counts, strict=True))
    own.service.finish = finish
    receipt = own.run(tickets(2), prices={"input": 1, "output": 1}, max_rounds=1, **ANY_FAILURES)
    assert receipt["cost_usd"] is None
    assert (own.column("answer_raw"), own.column("answer_cost_usd")) == (["Yes."] * 2, [None] * 2)


def test_replies_with_no_count_are_held_against_the_cap_at_their_bound(own):
    own.service.usage = {"prompt_tokens": 0, "completion_tokens": 0}
    budget = {"prices": {"input": 0.001, "output": 1000}, "max_tokens": 1000, "max_cost_usd": 10.3}
    own.run(tickets(10), output_type=Triage, **budget, **ANY_FAILURES)
    assert len(own.service.posts) == 10


@pytest.mark.parametrize(("kind", "sentences"), [("silent", 411), ("silent", 310), ("ollama", 293)])
def test_a_prompt_that_is_cut_is_not_ok_until_the_context_is_raised(own, kind, sentences):
    own.service.kind, own.service.context = kind, 4096
    rows = [{"text": PROSE * sentences}, {"text": PROSE * 292}]
    own.run(rows, **ANY_FAILURES)
    assert own.column("answer_status") == ["error", "ok"]
    own.service.context = 8192
    own.next_day()
    assert own.run(rows)["sent"] == 1


@pytest.mark.parametrize(
    ("kind", "model", "task"),
    [
        *((kind, "openai-compatible:m", "embedding") for kind in ("tei", "ollama", "silent")),
        ("tei", "huggingface:m", "feature-extraction"),
    ],
)
def test_one_long_text_among_many_is_not_embedded_in_part(own, kind, model, task):
    own.service.kind = kind
    rows = [*tickets(9), {"id": 9, "text": PROSE * 40}]
    own.run(rows, model=model, task=task, **ANY_FAILURES)
    assert own.column("answer") == [[2]] * 9 + [None]
    assert "server's context" in own.column("answer_error")[-1]
    own.service.context = 1024
    own.next_day()
    assert own.run(rows, model=model, task=task)["sent"] == 1
    assert own.column("answer")[-1] == [560]


def test_a_cut_that_was_asked_for_is_allowed(own):
    own.service.kind = "tei"
    own.run([{"text": PROSE * 40}], task="embedding", request_params={"truncate": True})
    assert own.column("answer") == [[512]]


def test_tei_is_told_not_to_cut_what_it_classifies(own):
    own.service.kind = "tei"
    rows = [{"text": "classify"}, {"text": "classify " * 600}]
    own.run(rows, model="huggingface:m", task="text-classification", **ANY_FAILURES)
    assert own.column("answer_status") == ["ok", "error"]


@pytest.mark.parametrize("model", ["openai-compatible:m", "huggingface:m"])
def test_raising_the_context_sends_again_what_it_cut_off_or_rejected(own, model):
    own.service.answer_tokens = 50
    rows = [{"text": "short"}, {"text": "word " * 500}, {"text": "word " * 600}]
    for _ in range(2):
        own.run(rows, model=model, **ANY_FAILURES)
        own.next_day()
    assert own.column("answer_status") == ["ok", "truncated", "error"]
    assert own.column("answer_reused")[:2] == [True, True]
    assert all("server's context" in error for error in own.column("answer_error")[1:])
    own.service.context = 1024
    assert own.run(rows, model=model)["sent"] == 2
    assert own.column("answer_status") == ["ok"] * 3


def test_a_cut_off_is_not_remembered_where_the_context_is_not_told(own):
    own.service.kind, own.service.answer_tokens = "silent", 50
    rows = [{"text": "word " * 500}]
    own.run(rows, **ANY_FAILURES)
    assert len(own.service.posts) == 1
    own.service.context = 1024
    own.next_day()
    own.run(rows)
    assert own.column("answer_status") == ["ok"]


def test_an_answer_that_reached_max_tokens_is_not_blamed_on_the_context(own):
    own.service.answer_tokens = 50
    own.run(tickets(1), max_tokens=10, **ANY_FAILURES)
    assert "A higher max_tokens" in own.column("answer_error")[0]


@pytest.mark.parametrize("model", ["openai-compatible:m", "huggingface:m"])
@pytest.mark.parametrize(
    ("refusal", "most_calls"),
    [("Bad Request: The endpoint is paused, ask a maintainer to restart it", 6), ("Closed for the night", 21)],
)
def test_an_endpoint_that_stops_serving_is_not_sent_the_rest(own, model, refusal, most_calls):
    own.service.refusal, own.service.refuses_after = refusal, 5
    with pytest.raises(AirflowFailException, match=refusal):
        own.run(tickets(100), model=model, concurrency=1)
    assert len(own.service.posts) == most_calls
    own.service.refusal = None
    own.next_day()
    assert own.run(tickets(100), model=model)["sent"] == 95
