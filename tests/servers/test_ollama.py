"""`openai-compatible` against Ollama, with a small model."""

import json
import subprocess
from types import SimpleNamespace

import pytest

from tests.harness import Bench, Triage
from tests.servers.support import conda_program, free_port, serving, small_gguf

pytestmark = [pytest.mark.slow, pytest.mark.xdist_group("llama.cpp")]  # they share the model's file

GREEDY = {"request_params": {"temperature": 0}, "max_tokens": 40, "concurrency": 1}
TEMPLATE = "{{ range .Messages }}<|im_start|>{{ .Role }}\n{{ .Content }}<|im_end|>\n{{ end }}<|im_start|>assistant\n"
FRANCE = "What is the capital of France?"


@pytest.fixture(scope="module")
def ollama(tmp_path_factory):
    program, home, host = conda_program("ollama", "ollama"), tmp_path_factory.mktemp("home"), f"127.0.0.1:{free_port()}"
    env = {"HOME": str(home), "OLLAMA_HOST": host, "OLLAMA_MODELS": str(home / "models"), "OLLAMA_NO_CLOUD": "1"}

    def set_context(tokens):
        parameters = {"num_ctx": tokens, "num_thread": 1, "stop": "<|im_end|>"}
        lines = [f"FROM {small_gguf()}", f'TEMPLATE """{TEMPLATE}"""']
        lines += [f"PARAMETER {name} {json.dumps(value)}" for name, value in parameters.items()]
        (home / "Modelfile").write_text("\n".join(lines))
        subprocess.run([program, "create", "smollm2"], cwd=home, env=env, check=True, capture_output=True)

    with serving([program, "serve"], f"http://{host}/api/version", env):
        set_context(512)
        connection = {"conn_type": "http", "host": f"http://{host}"}
        yield SimpleNamespace(
            model="openai-compatible:smollm2", options={}, connection=connection, set_context=set_context
        )


@pytest.fixture
def bench(ollama, tmp_path, monkeypatch):
    return Bench(ollama, tmp_path, monkeypatch)


def test_text(bench):
    bench.run([{"text": FRANCE}], request_params={"temperature": 0, "stop": ["."]})
    assert "Paris" in bench.column("answer")[0]


def test_typed_output(bench):
    rows = [{"text": "I was charged twice."}, {"text": "Where is my parcel?"}]
    assert bench.run(rows, output_type=Triage, **GREEDY)["counts"]["ok"] == 2
    assert [set(answer) for answer in bench.column("answer")] == [{"category", "urgent"}] * 2


def test_a_slight_cut_and_a_dropped_turn_are_noticed(bench):
    long = "one two three " * 165 + FRANCE
    turns = [{"role": "user", "content": long}, {"role": "assistant", "content": "Paris."}]
    prompts = [
        long,
        [*turns, {"role": "user", "content": "And of Spain?"}],
        [*turns[1:], {"role": "user", "content": "Hi"}],
    ]
    settings = GREEDY | {"max_tokens": 2, "max_failed_fraction": 1}
    bench.run([{"n": n} for n in range(3)], prompt=lambda row: prompts[row["n"]], **settings)
    assert ["server read only" in (error or "") for error in bench.column("answer_error")] == [True, True, False]


def test_a_prompt_that_is_cut_fails_until_the_context_is_raised(bench, ollama):
    rows = [{"text": "one two three " * 230 + FRANCE}, {"text": " " * 2_000 + FRANCE}]
    settings = GREEDY | {"output_type": Triage, "options": {"show_schema": False}, "max_failed_fraction": 0.5}
    assert bench.run(rows, **settings)["resent"] == 0
    assert bench.column("answer_status") == ["error", "ok"]
    assert "server's context" in bench.column("answer_error")[0]

    ollama.set_context(1024)
    bench.next_day()
    bench.run(rows, **settings)
    assert (bench.column("answer_status"), bench.column("answer_reused")) == (["ok", "ok"], [False, True])
    assert bench.column("answer_input_tokens")[0] > 690
