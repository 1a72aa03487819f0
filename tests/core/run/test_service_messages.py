"""A service's message that quotes a row reaches the task's error, its log and the ledger without the quote."""

import json
import logging
import traceback

import pytest

from airflow_provider_llm._core.contract.errors import AccessError, InputError, Unreachable
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.parsing.reasons import without_requests
from airflow_provider_llm.testing import OpenAIStandIn, Reply
from tests.harness import Bench, tickets
from tests.memory_service import MemoryBackend

TEXT = "Zoë Lee says that her zebra is ill again"
ROWS = [{"id": -1, "text": TEXT}, *tickets(3)]
QUOTE = f"Not allowed: {TEXT}"


def assert_unquoted(bench, caplog, **changes):
    caplog.set_level(logging.INFO)
    with pytest.raises(Exception, match="Not allowed") as failure:
        bench.run(ROWS, concurrency=1, **changes)
    records = [file.read_text() for file in bench.work_dir.rglob("*.json")]
    assert "zebra" not in "".join([*traceback.format_exception(failure.value), caplog.text, *records])


@pytest.mark.parametrize("mode", ["live", "batch"])
@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_of_the_account(tmp_path, monkeypatch, caplog, status, mode):
    with OpenAIStandIn(
        lambda call: Reply(error=status, message=QUOTE if mode == "batch" else f"Not allowed: {call.prompt}")
    ) as service:
        assert_unquoted(Bench(service, tmp_path, monkeypatch), caplog, mode=mode)


@pytest.mark.parametrize(
    ("call", "kind"),
    [
        ("stage", InputError),
        ("create", AccessError),
        ("create", Unreachable),
        ("send", AccessError),
        ("send", Unreachable),
    ],
)
def test_a_call_that_fails(memory, monkeypatch, caplog, call, kind):
    def fail(backend, requests, *_):
        quote = f"Not allowed: {requests[0].content}" if call == "send" else QUOTE
        raise kind(quote) from ValueError(quote)

    monkeypatch.setattr(MemoryBackend, call, fail)
    assert_unquoted(memory, caplog, mode="live" if call == "send" else "batch")


def test_a_job_that_fails(memory, caplog):
    memory.service.end_next("failed", message=QUOTE)
    assert_unquoted(memory, caplog)


@pytest.mark.parametrize(
    ("quote", "left"),
    [(TEXT, "…"), (TEXT[5:30], "…"), (json.dumps(TEXT), '"…"'), ("'Zoë Lee'", "'…'"), ("'model'", "'model'")],
)
@pytest.mark.parametrize("before", ["", "Classify: ", "x" * 60_001], ids=len)
def test_a_quote_is_found_however_it_is_spelt_and_wherever_it_stands(quote, left, before):
    requests = [Request("1", None, "ticket 1"), Request("2", "Be brief.", before + TEXT)]
    assert without_requests(f"Bad input ({quote}). See the docs.", requests) == f"Bad input ({left}). See the docs."
