"""What is particular to Vertex AI's jobs and calls."""

import json
from dataclasses import replace

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from pydantic import BaseModel, Field

from airflow_provider_llm._backends.vertex.backend import _job
from airflow_provider_llm._core.contract.errors import InputError
from tests.backends.dripping import STARTS, Drip, assert_cut_off
from tests.contract.submissions import OneSubmission
from tests.harness import tickets
from tests.raw_server import AccessTo, RawServer, connected


class Spaced(BaseModel):
    name: str = Field(alias="full name")


class Tree(BaseModel):
    children: list["Tree"]


class Inner(BaseModel):
    size: int


class Mapped(BaseModel):
    parts: dict[str, Inner]


def test_rows_are_joined_when_only_the_labels_come_back(bench):
    bench.service.echo_keys = False
    bench.run(tickets(12), mode="batch", options={"labels": {"team": "support"}})
    bench.assert_each_row_has_its_answer(tickets(12))
    assert bench.service.jobs[0].request["labels"] == {"team": "support"}


@pytest.mark.parametrize(("output_type", "enforced"), [(Inner, True), (Spaced, False), (Tree, False), (Mapped, False)])
def test_a_schema_that_would_fail_the_import_goes_only_in_the_system_text(bench, output_type, enforced):
    bench.run(tickets(2), mode="batch", output_type=output_type)
    assert bench.column("answer_status") == ["ok"] * 2
    call = bench.service.calls[0]
    assert ("responseSchema" in call.body["generationConfig"], "JSON schema" in call.system) == (enforced, True)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"request_params": {"toolConfig": {}}}, "toolConfig is an empty object"),
        ({"request_params": {"cachedContent": "caches/1"}}, "explicit cache"),
        ({"prompt": lambda row: {"contents": [{"role": "user", "parts": [{"text": "a"}]}], "toolConfig": {}}}, "empty"),
        ({"options": {"staging_uri": None}}, "need options: staging_uri"),
    ],
)
def test_what_only_a_job_refuses_fails_before_upload_and_runs_on_demand(bench, changes, message):
    with pytest.raises(AirflowFailException, match=message):
        bench.run(tickets(1), mode="batch", **changes)
    assert not bench.service.operations
    bench.next_day()
    assert bench.run(tickets(1, start=1), mode="live", reuse=False, **changes)["counts"]["ok"] == 1


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"model": "vertex:claude-sonnet-4-5"}, "Gemini chat models"),
        ({"model": "vertex:gemini-no-such"}, "was not found"),
        ({"model": "vertex:gemini-no-batch"}, 'no batch API.*mode="live"'),
        ({"task": "embedding"}, "has no task 'embedding'"),
        ({"options": {"staging_uri": "s3://lake/a"}}, "gs://bucket/prefix"),
        ({"options": {"staging_uri": "gs://no-such/a"}}, "bucket does not exist"),
        ({"options": {"location": "a.example/"}}, "location"),
        ({"options": {"labels": {"Team": "a"}}}, "labels"),
    ],
)
def test_a_wrong_setting_is_named_and_buys_nothing(bench, changes, message):
    with pytest.raises(AirflowFailException, match=message):
        bench.run(tickets(2), mode="batch", **changes)
    assert not bench.service.jobs


def test_results_are_found_in_shards_in_early_exports_and_with_no_folder_named(bench):
    one = OneSubmission(bench)
    backend, job = one.backend, one.backend.get(one.create())
    folder, storage = job.native["outputInfo"]["gcsOutputDirectory"].split("/", 3)[3], bench.service._storage
    lines = storage.read(f"{folder}/predictions.jsonl").splitlines(keepends=True)
    storage.write(f"{folder}/predictions.jsonl", b"".join(lines[:3]))
    storage.write(f"{folder}/predictions_00002.jsonl", b"".join(lines[3:6]))
    storage.write(f"{folder}/incremental_predictions/1.jsonl", b"".join(lines[4:]))
    ids = [f"abcdef{number:05}" for number in range(10)]
    assert sorted(result.id for result in backend.results(job)) == ids
    unnamed = replace(job, native=job.native | {"outputInfo": {}})
    assert sorted(result.id for result in backend.results(unnamed)) == ids
    assert list(backend.results(replace(unnamed, name="made elsewhere"))) == []
    with pytest.raises(InputError, match="BigQuery"):
        list(backend.results(replace(job, native={"outputConfig": {"bigqueryDestination": {}}})))


def test_an_unknown_count_is_no_total():
    job = _job({"name": "a", "completionStats": {"successfulCount": "3", "incompleteCount": "-1"}})
    assert (job.total, job.succeeded, job.failed, job.status.ended) == (None, 3, 0, False)


@pytest.mark.parametrize("part", ["headers", "body"])
def test_a_dripping_reply_is_cut_off(part):
    drip = Drip(STARTS[part])
    with RawServer(drip) as server:
        assert_cut_off(connected("vertex", AccessTo(server.url), "gemini-2.5-flash", timeout=0.3, project="p"), drip)


@pytest.mark.slow
@pytest.mark.sweep
def test_googles_sdk_makes_the_same_job_and_reads_the_stand_in(bench):
    from google import genai
    from google.oauth2.credentials import Credentials

    one, service = OneSubmission(bench), bench.service
    ours = one.create()
    client = genai.Client(
        vertexai=True,
        project=service.project,
        location="us-central1",
        credentials=Credentials("testing"),
        http_options={"base_url": service.url},
    )
    config = {"display_name": "test-abcdef123456", "dest": f"{one.staged}/output"}
    theirs = client.batches.create(model="gemini-2.5-flash", src=f"{one.staged}/requests.jsonl", config=config)
    assert service.jobs[0].request == service.jobs[1].request
    assert [job.name for job in client.batches.list()] == [theirs.name, ours]
    job = client.batches.get(name=ours)
    assert (job.state.name, job.completion_stats.successful_count) == ("JOB_STATE_SUCCEEDED", 10)
    assert client.models.generate_content(model="gemini-2.5-flash", contents="hi").text == "echo: hi"


def test_the_stand_in_accepts_a_file_that_it_cannot_import_and_then_fails_the_job(bench):
    one = OneSubmission(bench)
    one.lines.write_text(json.dumps({"request": {"generationConfig": {"responseJsonSchema": {"$defs": {"a": 1}}}}}))
    one.backend.buckets.upload(f"{one.staged}/requests.jsonl", one.lines)
    job = one.backend.get(one.create())
    assert (job.status, bench.service.bill.total) == ("failed", 0)
    assert 'Invalid field name "$defs"' in job.message
