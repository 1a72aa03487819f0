"""How long a failure stands that the server's context or an unknown finish reason caused."""

import pytest

from airflow_provider_llm._core.contract.results import SERVER_CONTEXT, Result, failure
from airflow_provider_llm._formats import replies
from tests.memory_service import MemoryBackend


@pytest.fixture
def calls_after(memory, monkeypatch):
    """Runs one row as a new day, and returns how often it has been sent."""
    calls = []

    def run(result, **changes):
        def answer(body, *, batch):
            calls.append(result)
            result.id = body["id"]
            return result

        monkeypatch.setattr(memory.service, "answer", answer)
        memory.next_day()
        memory.run(["a"], **{"max_failed_fraction": 1, "max_tokens": 50, "mode": "batch"} | changes)
        return len(calls)

    return run


@pytest.mark.parametrize("http_status", [400, 500])
def test_a_rejection_for_the_context_is_sent_once_by_each_run(calls_after, http_status):
    rejected = failure("This model's maximum context length is 4096 tokens.", SERVER_CONTEXT, http_status)
    assert [calls_after(rejected), calls_after(rejected)] == [1, 2]


def test_a_cut_off_by_the_context_stands_until_the_server_changes(calls_after, monkeypatch):
    cut = Result(status="truncated", text="So", error_code=SERVER_CONTEXT, input_tokens=4090, output_tokens=6)
    assert [calls_after(cut), calls_after(cut), calls_after(cut, max_tokens=100)] == [1, 1, 1]
    assert calls_after(cut, retry_failed=True) == 2
    monkeypatch.setattr(MemoryBackend, "wire", "a longer context")
    assert [calls_after(cut), calls_after(cut)] == [3, 3]


def test_an_unknown_finish_reason_is_bought_once(calls_after, memory):
    odd = replies.answer({}, text="So", finish="brand_new", input_tokens=3, output_tokens=1, model="echo")
    assert [calls_after(odd), calls_after(odd), calls_after(odd, mode="live", max_tokens=10)] == [1, 1, 1]
    assert (memory.column("answer_status"), memory.column("answer_raw")) == (["error"], ["So"])
    assert calls_after(odd, retry_failed=True) == 2
