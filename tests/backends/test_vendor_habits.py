"""Tasks against OpenAI, Azure and Gemini, where those differ from what one would assume."""

import json
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from pydantic import BaseModel, Field, create_model

from airflow_provider_llm import testing
from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._core.contract.backend import Submission
from airflow_provider_llm._core.contract.errors import Busy, NoBatch, TokenQuota
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm.testing._google.bodies import read_generate
from tests.backends.holding import Holding
from tests.backends.vendors import vendor  # noqa: F401
from tests.contract.conftest import _one_authority, _skip_public_certificates  # noqa: F401
from tests.formats.messages import HIGHER
from tests.harness import Triage, tickets


@pytest.fixture
def bench_for(request):
    return request.getfixturevalue("vendor")


def backend(model, host="http://127.0.0.1:1", options=None, extra=None, **generation):
    access = Holding({"host": host, "extra": extra or {}})
    return open_backend(access, Target.parse(model, "c", options), Generation(**generation))


@pytest.mark.parametrize("name", ["azure", "gemini"])
def test_a_job_that_is_refused_for_its_tokens_is_halved(bench_for, name):
    bench, rows = bench_for(name), [{"text": f"{n:04}" + "x" * 396} for n in range(20)]
    bench.service.max_queued_tokens = 1_500
    bench.run(rows, max_rounds=1, deadline=20)
    bench.assert_billed_once(rows)
    assert [job.records for job in bench.service.jobs] == [10, 10]


@pytest.mark.parametrize(("size", "kind"), [(5_000, Busy), (5_000_000, TokenQuota)])
def test_any_429_from_gemini_may_mean_that_a_large_job_does_not_fit(size, kind):
    with testing.GeminiStandIn() as service:
        service.fail_next("create", "throttle")
        with pytest.raises(Busy) as refusal:
            backend("gemini:m", service.url).create(Submission("token", "label", 10, size), "files/a", None)
    assert refusal.type is kind


def test_a_file_that_openai_finds_too_large_is_halved(bench_for):
    bench = bench_for("openai")
    bench.service.max_bytes = 2_500
    bench.run(tickets(20), max_rounds=1)
    bench.assert_billed_once(tickets(20))


def test_azure_serves_a_reasoning_model_by_default(bench_for):
    bench = bench_for("azure")
    assert bench.run(tickets(12), model="azure:o4-mini", canary_rows=2)["counts"]["ok"] == 12
    assert {call.batch for call in bench.service.calls} == {False, True}


@pytest.mark.parametrize(
    ("options", "extra", "url", "in_line"),
    [
        ({}, {}, "/openai/v1/chat/completions?", "/v1/chat/completions"),
        ({"api_version": "v1"}, {"api_version": "2024-10-21"}, "/openai/v1/chat/completions?", "/v1/chat/completions"),
        (
            {},
            {"api_version": "2024-10-21"},
            "/openai/deployments/m/chat/completions?api-version=2024-10-21",
            "/chat/completions",
        ),
    ],
)
def test_azure_uses_a_dated_api_only_if_told_to(options, extra, url, in_line, monkeypatch):
    monkeypatch.setenv("OPENAI_API_VERSION", "2023-05-15")
    seen, route = [], testing.AzureStandIn._route
    monkeypatch.setattr(testing.AzureStandIn, "_route", lambda self, call: seen.append(call) or route(self, call))
    with testing.AzureStandIn() as service:
        azure, request = backend("azure:m", f"{service.url}/openai/v1/", options, extra), Request("r", None, "hi")
        assert azure.send([request])[0].text == "echo: hi"
    assert [(call.full_path, call.headers["api-key"]) for call in seen] == [(url, "dummy-key")]
    assert json.loads(azure.encode(request))["url"] == in_line


@pytest.mark.parametrize("reading", ["refused", "failed"])
def test_where_azure_takes_no_job_of_embeddings_the_task_names_the_way_out(bench_for, reading):
    bench = bench_for("azure")
    bench.service.batch_embeddings = reading
    asked = {"task": "embedding", "model": bench.service.embedding_model}
    with pytest.raises(AirflowFailException, match=r'no batch API.*told to take no job.*mode="live"'):
        bench.run(tickets(10), **asked)
    assert bench.service.bill.total == 0
    bench.service.batch_embeddings = "served"
    bench.ti.clear()
    assert bench.run(tickets(10), **asked)["counts"]["ok"] == bench.service.bill.batch == 10


def test_a_model_that_openais_batch_api_lacks_is_named_as_such():
    message = "model_not_found: The provided model 'm' is not supported by the Batch API."
    job = Job(id="b", service="openai", status=BatchStatus.FAILED, native_status="failed", message=message)
    assert isinstance(backend("openai:m").failure_cause(job), NoBatch)


def test_a_model_that_geminis_batch_api_lacks_is_named_as_such(bench_for):
    with pytest.raises(AirflowFailException, match=r'batchGenerateContent.*mode="live"'):
        bench_for("gemini").run(tickets(10), model="gemini:gemini-embedding-001")


@pytest.mark.parametrize("mode", ["live", "batch"])
def test_a_row_that_needs_a_higher_max_tokens_is_sent_again_with_one(bench_for, mode):
    bench = bench_for("openai")
    bench.service.respond = lambda call: "fine" if call.max_tokens > 16 else testing.Reply(error=400, message=HIGHER)
    for max_tokens, sent, status in [(16, 10, "truncated"), (16, 0, "truncated"), (99, 10, "ok")]:
        bench.next_day()
        receipt = bench.run(tickets(10), mode=mode, max_tokens=max_tokens, max_failed_fraction=1)
        assert (receipt["sent"], receipt["counts"][status]) == (sent, 10)


def test_geminis_price_is_found_under_either_name():
    assert backend("gemini:models/gemini-2.5-flash").list_price() == backend("gemini:gemini-2.5-flash").list_price()
    assert backend("gemini:gemini-2.5-flash").list_price()


@pytest.mark.parametrize("ignored", ["responseJsonSchema", "responseSchema"])
def test_geminis_jobs_are_typed_whichever_field_they_ignore(bench_for, ignored):
    bench = bench_for("gemini")
    bench.service.batch_ignores = (ignored,)
    assert bench.run(tickets(10), output_type=Triage, system="Be brief.", max_rounds=1)["counts"]["ok"] == 10
    assert bench.service.calls[0].system.startswith("Be brief.\n\n")


class Tree(BaseModel):
    children: list["Tree"]


class Place(BaseModel):
    type: str
    properties: int = Field(ge=1)


def gemini_line(annotation):
    schema = create_model("Answer", value=(annotation, ...)).model_json_schema()
    line = backend("gemini:m", output_schema=schema).encode(Request("r", None, "hi"))
    return json.loads(line)["request"]


TEXT, NUMBER = {"type": "STRING"}, {"type": "INTEGER"}
NAMES = ["type", "properties"]
PLACE = {
    "type": "OBJECT",
    "properties": {"type": TEXT, "properties": NUMBER | {"description": '{"minimum":1}'}},
    "required": NAMES,
    "propertyOrdering": NAMES,
}


@pytest.mark.parametrize(
    ("annotation", "expected"),
    [
        (str | None, TEXT | {"nullable": True}),
        (int | str | None, {"anyOf": [NUMBER, TEXT], "nullable": True}),
        (Literal["a"], TEXT | {"enum": ["a"]}),
        (Literal["a", "b", None], TEXT | {"enum": ["a", "b"], "nullable": True}),
        (Literal[1, 2], NUMBER | {"description": '{"enum":[1,2]}'}),
        (Literal["", "a"], TEXT | {"description": '{"enum":["","a"]}'}),
        (list[Place], {"type": "ARRAY", "items": PLACE}),
        (Place | None, PLACE | {"nullable": True}),
    ],
)
def test_the_schema_in_a_gemini_job(annotation, expected):
    body = gemini_line(annotation)
    assert body["generationConfig"]["responseSchema"]["properties"]["value"] == expected
    assert read_generate(body).schema


@pytest.mark.parametrize("annotation", [Tree, dict[str, int], tuple[int, str], Literal["a", 1], None])
def test_a_schema_that_a_gemini_job_cannot_enforce_is_only_shown(annotation):
    body = gemini_line(annotation)
    assert body["generationConfig"] == {"maxOutputTokens": 1024, "responseMimeType": "application/json"}
    assert '"value"' in read_generate(body).system
