"""What is particular to one of OpenAI, Azure, Anthropic and Gemini."""

import json

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException, TaskDeferred

from airflow_provider_llm import testing
from airflow_provider_llm._backends.http import base_url
from airflow_provider_llm._core.contract.backend import Connection
from tests.backends.vendors import vendor as vendor
from tests.contract.steps import Steps, hook_for
from tests.harness import execute, tickets

VENDORS = ["openai", "azure", "anthropic", "gemini"]


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize("name", VENDORS)
def test_a_wrong_key_or_model_fails_at_once(vendor, name, mode):
    bench = vendor(name)
    with pytest.raises(AirflowFailException, match="no-such"):
        bench.run(tickets(30), mode=mode, model=f"{name}:no-such-model", concurrency=1)
    bench.connect(bench.service.connection | {"password": "wrong-key"})
    with pytest.raises(AirflowFailException, match=r"HTTP 40[01]") as failure:
        bench.run(tickets(30), mode=mode, concurrency=1)
    assert "wrong-key" not in str(failure.value)
    assert bench.service.operations["create"] + bench.service.operations["live"] <= 2


@pytest.mark.parametrize("name", ["openai", "azure", "gemini"])
def test_a_lost_job_is_found_on_a_later_page(vendor, name):
    bench = vendor(name)
    bench.service.page_size = 2

    def others_create_jobs():
        once()
        for _ in range(5):
            hook_for(bench).create_job(["other"] * 20)

    once = bench.service.after("create", others_create_jobs)
    bench.service.fail_next("create", "lost_reply")
    bench.run(tickets(20))
    assert (len(bench.service.jobs), bench.service.bill.total) == (6, 120)


def lose_a_create_beside_a_twin(bench):
    bench.service.hold()
    twin = hook_for(bench).create_job(["other"] * 20)
    bench.service.fail_next("create", "lost_reply")
    assert isinstance(execute(bench.task(tickets(20), deferrable=True), bench.ti), TaskDeferred)
    bench.service.release()
    bench.ti.retry()
    return twin


def test_anthropic_confirms_a_lost_batch_by_its_request_ids(vendor):
    bench = vendor("anthropic")
    twin = lose_a_create_beside_a_twin(bench)
    receipt = bench.run(tickets(20))
    bench.assert_each_row_has_its_answer(tickets(20))
    assert [job.id for job in bench.service.jobs] == [twin.id, *receipt["jobs"]]
    assert len(list(hook_for(bench).iter_results(twin.id))) == 20


def test_anthropic_stops_where_the_ids_cannot_be_read(vendor):
    bench = vendor("anthropic")
    twin = lose_a_create_beside_a_twin(bench)
    bench.service.expire_files()
    with pytest.raises(AirflowFailException, match=f"{twin.id}.*Check in Anthropic's console"):
        bench.run(tickets(20))
    assert len(bench.service.jobs) == 2


@pytest.mark.parametrize("given", [{"options": {"betas": ["new-2026"]}}, {"request_params": {"betas": ["new-2026"]}}])
def test_anthropic_beta_flags_go_on_the_batch(vendor, given):
    bench = vendor("anthropic")
    assert bench.run(tickets(10), **given)["counts"]["ok"] == 10
    assert "new-2026" in str(bench.service.jobs[0].request)


def test_anthropic_splits_a_batch_that_is_too_large(vendor):
    bench = vendor("anthropic")
    bench.service.max_bytes = 5_000
    bench.run(tickets(48))
    bench.assert_billed_once(tickets(48))


@pytest.mark.parametrize("switch", ["inline_results", "long_file_names", "block_prompts"])
def test_geminis_reported_oddities(vendor, switch):
    bench = vendor("gemini")
    setattr(bench.service, switch, True)
    bench.service.respond = lambda call: testing.Reply(finish="refusal") if call.prompt == "ticket 0" else call.prompt
    bench.run(tickets(10), max_failed_fraction=0.1)
    assert bench.column("answer_status")[0] == "refused"
    assert bench.column("answer")[1:] == [f"ticket {n}" for n in range(1, 10)]


def test_azure_sends_leftovers_to_the_live_deployment(vendor):
    bench = vendor("azure")
    options = {"live_deployment": "standard", "base_model": "gpt-4o-mini"}
    assert bench.run(tickets(12), model="azure:nightly", options=options, canary_rows=2)["cost_usd"] > 0
    assert {(call.batch, call.model) for call in bench.service.calls} == {(False, "standard"), (True, "nightly")}


@pytest.mark.parametrize(
    ("name", "line"),
    [
        (
            "openai",
            {
                "custom_id": "x",
                "url": "/v1/chat/completions",
                "body": {"messages": [{"role": "user", "content": "hi"}]},
            },
        ),
        ("anthropic", {"custom_id": "x", "params": {"max_tokens": 9, "messages": [{"role": "user", "content": "hi"}]}}),
        ("gemini", {"key": "x", "request": {"contents": [{"role": "user", "parts": [{"text": "hi"}]}]}}),
    ],
)
def test_a_prepared_file_in_the_services_own_format(vendor, name, line):
    bench = vendor(name)
    (bench.folder / "in.jsonl").write_text(json.dumps(line))
    options = {"limits": {"min_records": 1}}
    [row] = Steps(bench, None, prompt=None, input_file=str(bench.folder / "in.jsonl"), options=options).finish()
    assert (row["id"], row["answer"], bench.service.bill.batch) == ("x", "echo: hi", 1)


def test_an_openai_connections_client_arguments_are_used(vendor):
    bench = vendor("openai")
    arguments = {"base_url": bench.service.connection["host"], "api_key": "key"}
    bench.connect({"conn_type": "openai", "extra": {"openai_client_kwargs": arguments}})
    assert bench.run(tickets(1))["counts"]["ok"] == 1


@pytest.mark.parametrize(
    ("fields", "url"),
    [
        ({"conn_type": "pydanticai", "host": "https://example.test/v1/"}, "https://example.test/v1"),
        ({"conn_type": "openai", "host": "example.test"}, "https://example.test"),
        ({"conn_type": "http", "host": "example.test", "port": 8000, "schema": "v1"}, "http://example.test:8000/v1"),
        (
            {"conn_type": "http", "host": "example.test/v1", "port": 8443, "schema": "https"},
            "https://example.test:8443/v1",
        ),
    ],
)
def test_the_base_url_of_each_kind_of_connection(fields, url):
    assert base_url(Connection(**fields)) == url
