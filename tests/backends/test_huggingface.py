"""The huggingface service, against a loopback server that replies as each test tells it to."""

import base64
import json
import runpy
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import SimpleNamespace

import pytest

from airflow_provider_llm import LLMEndpointHook, LLMError
from airflow_provider_llm._backends import huggingface
from airflow_provider_llm._core.planning.prompts import Row
from airflow_provider_llm._formats.huggingface_bodies import TASKS
from tests.harness import Bench, Triage, read_output, run_task

PNG = b"\x89PNG\r\n\x1a\n" + bytes(16)
FLAC = b"fLaC" + bytes(16)
TOKEN = "hf_notarealtoken"
LABELS = [{"label": "a", "score": 0.75}, {"label": "b", "score": 0.25}]


def b64(data):
    return base64.b64encode(data).decode()


class Handler(BaseHTTPRequestHandler):
    def do_POST(self):
        body = self.rfile.read(int(self.headers["content-length"]))
        body = json.loads(body) if self.headers["content-type"] == "application/json" else body
        self.server.calls.append(SimpleNamespace(path=self.path, headers=self.headers, body=body))
        reply = self.server.reply(body)
        status, reply, headers = reply if isinstance(reply, tuple) else (200, reply, {})
        content = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(status)
        for name, value in {"content-length": len(content), **headers}.items():
            self.send_header(name, value)
        self.end_headers()
        self.wfile.write(content)

    def log_message(self, *arguments):
        pass


@contextmanager
def hub_server():
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.connection = {"conn_type": "http", "host": server.url, "password": TOKEN}
        server.model, server.options = "huggingface:acme/model", {}
        server.calls, server.reply = [], lambda body: LABELS
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield server
        server.shutdown()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    with hub_server() as server:
        yield Bench(server, tmp_path, monkeypatch)


def invoke(hub, task, inputs, options=None, **arguments):
    hook = LLMEndpointHook(hub.service.model, conn_id=hub.conn_id, options=options)
    return hook.invoke(inputs, task=task, **arguments)


def bodies(hub):
    return [call.body for call in hub.service.calls]


HI = {"inputs": "hi"}
ASKED = {"question": "who?", "context": "Ann did"}
SPAN = {"answer": "Ann", "score": 0.5, "start": 0, "end": 3}
SIMILAR = {"source_sentence": "a", "sentences": ["b", "c"]}
CELLS = {"answer": "1", "cells": ["1"], "coordinates": [[0, 0]], "aggregator": "NONE"}
WORD = {"word": "hi", "start": 0, "end": 2, "score": 0.5}
FILLED = [{"sequence": "hi you", "token": 7, "token_str": "you", "score": 0.5}]
FOUND = [{"label": "cat", "score": 0.5, "box": {"xmin": 0, "ymin": 1, "xmax": 2, "ymax": 3}}]
LATENT = {"shape": [1, 2], "dtype": "float16"}
CHOICES = {"candidate_labels": ["a", "b"]}
# For each task: the row, the body sent, the reply and the answer.
EXCHANGES = {
    "text-generation": (
        HI,
        HI | {"parameters": {"max_new_tokens": 1024, "return_full_text": False, "details": True}},
        [{"generated_text": "yo"}],
        "yo",
    ),
    "text2text-generation": (HI, HI | {"parameters": {"max_new_tokens": 1024}}, {"generated_text": "yo"}, "yo"),
    "summarization": (HI, HI, [{"summary_text": "yo"}], "yo"),
    "translation": (HI, HI, [{"translation_text": "yo"}], "yo"),
    "text-classification": (HI, HI, [LABELS[::-1]], LABELS),
    "token-classification": (HI, HI, [WORD | {"entity_group": "X"}], [WORD | {"label": "X"}]),
    "fill-mask": (HI, HI, FILLED, FILLED),
    "feature-extraction": (HI, HI | {"truncate": False}, [[0.5, 1]], [0.5, 1.0]),
    "text-to-image": (HI, HI, PNG, PNG),
    "text-to-speech": (HI, HI, FLAC, FLAC),
    "zero-shot-classification": (
        HI | {"candidate_labels": "a, b", "multi_label": "True"},
        HI | {"parameters": CHOICES | {"multi_label": True}},
        {"sequence": "hi", "labels": ["a", "b"], "scores": [0.75, 0.25]},
        LABELS,
    ),
    "question-answering": (ASKED, {"inputs": ASKED}, SPAN, SPAN),
    "sentence-similarity": (SIMILAR, {"inputs": SIMILAR}, [0.5, 1], [0.5, 1.0]),
    "conversational": (
        {"text": "hi"},
        {"inputs": {"text": "hi", "past_user_inputs": [], "generated_responses": []}},
        {"generated_text": "yo", "conversation": {}},
        "yo",
    ),
    "table-question-answering": (
        {"query": "n?", "table": {"n": [1, 2]}},
        {"inputs": {"query": "n?", "table": {"n": ["1", "2"]}}},
        CELLS,
        CELLS,
    ),
    "tabular-classification": ({"data": '{"n": [1, 2]}'}, {"inputs": {"data": {"n": ["1", "2"]}}}, [0, 1], ["0", "1"]),
    "tabular-regression": ({"data": {"n": 1.5}}, {"inputs": {"data": {"n": ["1.5"]}}}, [3], [3.0]),
    "automatic-speech-recognition": ({"inputs": FLAC}, FLAC, {"text": "yo"}, "yo"),
    "audio-classification": (
        {"inputs": FLAC, "top_k": 2},
        {"inputs": b64(FLAC), "parameters": {"top_k": 2}},
        LABELS,
        LABELS,
    ),
    "audio-to-audio": ({"inputs": FLAC}, FLAC, [{"label": "v", "blob": b64(FLAC)}], [{"label": "v", "audio": FLAC}]),
    "speech-segmentation": (
        {"inputs": FLAC},
        FLAC,
        [{"class": "A", "start": 0, "end": 1.5}],
        [{"label": "A", "start": 0.0, "end": 1.5}],
    ),
    "image-classification": ({"inputs": PNG}, PNG, LABELS, LABELS),
    "image-segmentation": ({"inputs": PNG}, PNG, [LABELS[0] | {"mask": b64(PNG)}], [LABELS[0] | {"mask": PNG}]),
    "image-to-text": ({"inputs": PNG}, PNG, [{"generated_text": "yo"}], "yo"),
    "image-to-image": (
        {"inputs": PNG, "prompt": "red"},
        {"inputs": b64(PNG), "parameters": {"prompt": "red"}},
        PNG,
        PNG,
    ),
    "object-detection": ({"inputs": PNG}, PNG, FOUND, FOUND),
    "zero-shot-image-classification": (
        {"inputs": PNG} | CHOICES,
        {"inputs": b64(PNG), "parameters": CHOICES},
        LABELS,
        LABELS,
    ),
    "latent-to-image": ({"inputs": b"1234"} | LATENT, {"inputs": b64(b"1234"), "parameters": LATENT}, PNG, PNG),
}


def with_files_read(value, folder):
    if isinstance(value, list):
        return [with_files_read(item, folder) for item in value]
    if isinstance(value, dict):
        return {name: with_files_read(item, folder) for name, item in value.items()}
    return (folder / value).read_bytes() if isinstance(value, str) and value.startswith("_files/") else value


@pytest.mark.parametrize("task", TASKS)
def test_a_table_and_a_single_call_send_the_same_body_and_get_the_same_answer(hub, task):
    row, body, reply, answer = EXCHANGES[task]
    hub.service.reply = lambda body: reply
    hub.run([row], task=task, prompt=None, inputs={name: name for name in row})
    assert with_files_read(hub.column("answer"), hub.destination) == [answer]
    assert invoke(hub, task, row).answer == answer
    assert bodies(hub) == [body, body]


@pytest.mark.parametrize(
    ("task", "params", "options", "message"),
    [
        ("chat", {"top_p": 1.5}, {}, "top_p must be a number from 0 to 1"),
        ("summarization", {"temperature": "hot"}, {}, "temperature must be a number from 0 to 100"),
        ("summarization", {"max_time": 121}, {}, "max_time must be a number from 0 to 120"),
        ("summarization", {"num_return_sequences": 11}, {}, "num_return_sequences .* from 1 to 10"),
        ("summarization", {"min_length": 9, "max_length": 8}, {}, "min_length must be from 1 to max_length"),
        ("summarization", {"max_length": 501}, {"server": "community"}, "max_length .* from 1 to 500"),
        ("text-generation", {"temperature": 0}, {"server": "tgi"}, "temperature must be a number above 0"),
        ("fill-mask", {"top_k": 0}, {}, "top_k .* at least 1"),
        ("zero-shot-classification", {}, {}, "needs candidate_labels"),
        ("zero-shot-classification", {"candidate_labels": " , "}, {}, "candidate_labels must be"),
        ("latent-to-image", {"shape": [1], "dtype": "int8"}, {}, "dtype must be float16, float32 or bfloat16"),
        ("question-answering", {}, {}, "needs context"),
        ("translation", {}, {"server": "community"}, "no translation task"),
        ("audio-classification", {"top_k": 1}, {"server": "community"}, "no parameters with audio"),
        ("text-to-image", {}, {"accept": "audio/wav"}, "such as image/png"),
        ("text-to-image", {}, {"accept": "image/gif", "server": "community"}, "one of: jpeg, png"),
        ("image-classification", {}, {}, "file_columns"),
    ],
)
def test_a_bad_setting_fails_before_any_request(hub, task, params, options, message):
    with pytest.raises(Exception, match=message):
        hub.run([{"text": "hi"}], task=task, request_params=params, options=options)
    with pytest.raises(LLMError, match=message):
        invoke(hub, task, "hi", options, request_params=params)
    assert bodies(hub) == []


def test_long_lengths_and_unknown_keys_pass_and_none_drops_a_default(hub):
    hub.service.reply = lambda body: [{"generated_text": "a"}, {"generated_text": "b"}]
    params = {"max_length": 501, "seed": 1, "num_return_sequences": 2, "return_full_text": True}
    assert invoke(hub, "text-generation", "hi", request_params=params | {"details": None}).answer == ["a", "b"]
    assert bodies(hub) == [HI | {"parameters": params}]


@pytest.mark.parametrize(
    ("task", "change", "reason"),
    [
        ("question-answering", {"context": " "}, "context must be text"),
        ("sentence-similarity", {"sentences": []}, "at least one text"),
        ("table-question-answering", {"table": {"n": [1], "m": [1, 2]}}, "equal length"),
        ("zero-shot-classification", {"candidate_labels": ","}, "candidate_labels must be"),
        ("image-classification", {"inputs": b""}, "not empty"),
        ("latent-to-image", {"dtype": "float32"}, "has 4 bytes, but its shape and dtype need 8"),
    ],
)
def test_a_bad_row_is_not_sent_and_the_others_go_on(hub, task, change, reason):
    row, body, reply, _ = EXCHANGES[task]
    hub.service.reply = lambda body: reply
    hub.run([row | change, row], task=task, prompt=None, inputs={n: n for n in row}, max_failed_fraction=1)
    assert hub.column("answer_status") == ["error", "ok"]
    assert reason in hub.column("answer_error")[0]
    assert bodies(hub) == [body]


def test_a_row_rejected_inside_a_batch_fails_alone_and_once_a_run(hub):
    def embed(body):
        texts = body["inputs"] if isinstance(body["inputs"], list) else [body["inputs"]]
        return (413, {"error": "too long"}, {}) if "5" in texts else [[float(text), 0] for text in texts]

    hub.service.reply = embed
    for _ in range(2):
        rows = [{"inputs": str(number)} for number in range(8)]
        hub.run(rows, task="feature-extraction", prompt=None, request_params={"normalize": True}, max_failed_fraction=1)
        hub.next_day()
    assert hub.column("answer") == [None if number == 5 else [number, 0] for number in range(8)]
    assert bodies(hub)[0] == {"inputs": list("01234567"), "normalize": True, "truncate": False}
    assert [body["inputs"] for body in bodies(hub)].count("5") == 2


def test_rows_with_their_own_parameters_do_not_share_a_call(hub):
    hub.service.reply = lambda body: [float(len(body["prompt_name"]))]
    rows = [{"text": "a", "kind": "query"}, {"text": "b", "kind": "passage"}]
    hub.run(rows, task="feature-extraction", prompt=None, inputs={"inputs": "text", "prompt_name": "kind"})
    assert hub.column("answer") == [[5], [7]]


def test_only_a_declared_column_is_opened(hub, tmp_path):
    (tmp_path / "cat.png").write_bytes(PNG)
    cells = [str(tmp_path / "cat.png"), f"{hub.service.url}/cat.png"]
    hub.run([{"text": cell} for cell in cells], task="text-classification", concurrency=1)
    assert bodies(hub) == [{"inputs": cell} for cell in cells]
    hub.run([{"path": cells[0]}], task="image-classification", prompt=None, inputs="path", file_columns=["path"])
    assert (bodies(hub)[-1], hub.service.calls[-1].headers["content-type"]) == (PNG, "image/png")


def test_files_come_in_the_format_asked_for_and_none_goes_stale(hub):
    def draw(body):
        start = PNG if hub.service.calls[-1].headers["accept"] == "image/png" else b"\xff\xd8\xff\xe0"
        return start + body["inputs"].encode()

    hub.service.reply = draw
    for texts, accept, suffix, sent in [
        ("abc", None, ".png", 3),
        ("a", None, ".png", 0),
        ("a", "image/jpeg", ".jpg", 1),
    ]:
        hub.next_day()
        receipt = hub.run([{"text": text} for text in texts], task="text-to-image", options={"accept": accept})
        files = set((hub.destination / "_files").iterdir())
        assert files == {hub.destination / name for name in hub.column("answer")}
        assert ([file.suffix for file in files], receipt["sent"]) == ([suffix] * len(texts), sent)


@pytest.mark.parametrize("reported", [True, False])
def test_a_higher_max_tokens_sends_a_cut_off_row_again(hub, reported):
    def generate(body):
        finish = "length" if body["parameters"]["max_new_tokens"] < 9 else "eos_token"
        return [{"generated_text": finish} | ({"details": {"finish_reason": finish}} if reported else {})]

    hub.service.reply = generate
    arguments = {"task": "text-generation" if reported else "summarization", "prompt": None, "max_failed_fraction": 1}
    arguments["inputs"] = {"inputs": "text", "seed": "seed"}
    hub.run([{"text": "hi", "seed": 1}], max_tokens=5, **arguments)
    assert hub.column("answer_status") == ["truncated" if reported else "ok"]
    hub.next_day()
    hub.run([{"text": "hi", "seed": 1}], max_tokens=50, **arguments)
    assert hub.column("answer") == ["eos_token"]


def test_the_reply_of_another_task_is_invalid(hub):
    assert invoke(hub, "object-detection", PNG).result.status == "invalid"


def test_a_cold_start_is_waited_out(hub):
    hub.service.reply = lambda body: (503, {"error": "loading"}, {}) if len(hub.service.calls) < 4 else LABELS
    hub.run([{"text": "hi"}], task="text-classification")
    assert hub.column("answer") == [LABELS]


def test_a_single_call_returns_status_headers_and_cookies(hub):
    hub.service.reply = lambda body: (201, LABELS, {"x-compute-type": "cpu", "set-cookie": "replica=7"})
    response = invoke(hub, "text-classification", "hi")
    assert (response.status_code, response.headers["x-compute-type"], response.cookies) == (
        201,
        "cpu",
        {"replica": "7"},
    )


def test_the_token_does_not_follow_a_redirect_to_another_port(hub):
    with hub_server() as other:
        hub.service.reply = lambda body: (307, b"", {"location": other.url})
        assert invoke(hub, "text-classification", "hi").answer == LABELS
    assert hub.service.calls[0].headers["authorization"] == f"Bearer {TOKEN}"
    assert other.calls[0].headers["authorization"] is None


def test_the_router_gets_the_model_in_the_path_and_alone_gets_hf_token(hub, monkeypatch):
    monkeypatch.setattr(huggingface, "ROUTER_URL", hub.service.url)
    monkeypatch.delenv("HF_TOKEN", raising=False)
    hook = LLMEndpointHook("huggingface:acme/model")
    with pytest.raises(LLMError, match="HF_TOKEN"):
        hook.invoke("hi", task="text-classification")
    monkeypatch.setenv("HF_TOKEN", "hf_worker")
    with pytest.raises(LLMError, match="model's id"):
        LLMEndpointHook("huggingface:../model").invoke("hi", task="text-classification")
    hook.invoke("hi", task="text-classification")
    hook.invoke(SIMILAR, task="sentence-similarity")
    LLMEndpointHook("huggingface:", options={"base_url": f"{hub.service.url}/own"}).invoke("hi", task="fill-mask")
    assert [(call.path, call.headers["authorization"]) for call in hub.service.calls] == [
        ("/hf-inference/models/acme/model", "Bearer hf_worker"),
        ("/hf-inference/models/acme/model/pipeline/sentence-similarity", "Bearer hf_worker"),
        ("/own", None),
    ]


@pytest.mark.parametrize(("server", "dialect"), [(None, "json_schema"), ("tgi", "json")])
def test_chat_is_the_default_task_and_takes_an_output_type(hub, server, dialect):
    answer = {"category": "billing", "urgent": True}
    hub.service.reply = lambda body: {
        "choices": [{"message": {"content": json.dumps(answer)}, "finish_reason": "stop"}]
    }
    hub.run([{"text": "hi"}], output_type=Triage, options={"server": server})
    [call] = hub.service.calls
    assert (call.path, call.body["response_format"]["type"]) == ("/v1/chat/completions", dialect)
    assert hub.column("answer") == [answer]


def test_the_example_dag_runs(hub, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_HUGGINGFACE_DEFAULT", json.dumps(hub.service.connection))
    (tmp_path / "tickets").mkdir()
    (tmp_path / "tickets" / "today.csv").write_text("id,text\n1,hi\n")
    example = Path(__file__).parents[2] / "dags_examples" / "huggingface_endpoint.py"
    task = runpy.run_path(str(example))["dag"].get_task("classify")
    run_task(lambda: task, var={"value": Row(lake_uri=tmp_path)})
    assert read_output(tmp_path / "topics")["topics"].to_pylist() == [LABELS]
