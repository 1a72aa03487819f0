import io
import json

import pytest
from google import genai
from google.genai import errors, types

from airflow_provider_llm.testing import Reply
from airflow_provider_llm.testing._google.gemini import GeminiStandIn

MODEL, EMBEDDER = "gemini-2.5-flash", "gemini-embedding-001"


@pytest.fixture
def service():
    with GeminiStandIn() as stand_in:
        yield stand_in


@pytest.fixture
def client(service):
    with connect(service, "testing") as client:
        yield client


def connect(service, key):
    return genai.Client(vertexai=False, api_key=key, http_options={"base_url": service.connection["host"]})


def rows(count, **extra):
    return [{"contents": [{"parts": [{"text": f"row {n}"}]}], **extra} for n in range(count)]


def upload(client, requests):
    lines = "".join(json.dumps({"key": f"r{n}", "request": request}) + "\n" for n, request in enumerate(requests))
    return client.files.upload(file=io.BytesIO(lines.encode()), config={"mime_type": "application/jsonl"}).name


def submit(client, requests, name="job"):
    created = client.batches.create(model=MODEL, src=upload(client, requests), config={"display_name": name})
    return client.batches.get(name=created.name)


def results(client, job):
    return {line["key"]: line for line in map(json.loads, client.files.download(file=job.dest.file_name).splitlines())}


def refusal(call, *args, **kwargs):
    with pytest.raises(errors.APIError) as caught:
        call(*args, **kwargs)
    return caught.value


def test_a_batch_takes_either_case_and_refuses_unknown_fields(service, client):
    config = {"response_mime_type": "application/json", "response_json_schema": {"const": {"snake_case": 1}}}
    service.batch_ignores = ()
    lines = results(client, submit(client, rows(1) + rows(1, generation_config=config) + rows(1, messages=[])))
    texts = [lines[key]["response"]["candidates"][0]["content"]["parts"][0]["text"] for key in ("r0", "r1")]
    assert texts == ["echo: row 0", '{"snake_case": 1}']
    assert lines["r2"]["error"]["code"] == 3
    assert service.bill.batch == 2
    assert {file.name for file in client.files.list()} == set(service.stored_files())


def test_an_upload_in_chunks_is_one_operation(service, client):
    service.fail_next("upload", "throttle")
    assert refusal(upload, client, rows(1)).code == 429
    name = upload(client, [{"contents": "x" * 9_000_000}])
    assert client.files.get(name=name).size_bytes > 9_000_000
    assert service.operations["upload"] == 2
    client.files.delete(name=name)
    assert refusal(client.files.get, name=name).code == 403


def test_cancelled_and_expired_jobs_are_billed_and_give_nothing(service, client):
    service.end_next("expired", answered=2)
    expired = submit(client, rows(5))
    service.hold(answered=1)
    running = submit(client, rows(5))
    client.batches.cancel(name=running.name)
    cancelled = client.batches.get(name=running.name)
    states = [job.state.name for job in (expired, running, cancelled)]
    assert states == ["JOB_STATE_EXPIRED", "JOB_STATE_RUNNING", "JOB_STATE_CANCELLED"]
    assert (expired.dest, cancelled.dest, service.bill.total) == (None, None, 3)


@pytest.mark.parametrize("limit", [{"max_active_jobs": 1}, {"max_queued_tokens": 3}])
def test_a_full_queue_refuses_the_create(service, client, limit):
    vars(service).update(limit)
    service.hold()
    submit(client, rows(1))
    assert refusal(submit, client, rows(1)).status == "RESOURCE_EXHAUSTED"
    assert len(list(client.batches.list())) == 1


def test_repeated_creates_are_listed_by_page(service, client):
    service.page_size = 2
    jobs = [submit(client, rows(1), name) for name in ("a", "a", "b", "c")]
    client.batches.delete(name=jobs[2].name)
    assert [job.display_name for job in client.batches.list()] == ["c", "a", "a"]
    assert service.operations["list"] == 2


def test_results_can_come_inline(service, client):
    service.inline_results = True
    inlined = submit(client, rows(3)).dest.inlined_responses
    assert {item.metadata["key"]: item.response.text for item in inlined} == {
        f"r{n}": f"echo: row {n}" for n in range(3)
    }


def test_a_long_file_name_can_only_be_downloaded(service, client):
    service.long_file_names = True
    job = submit(client, rows(1))
    assert list(results(client, job)) == ["r0"]
    assert [refusal(call, name=job.dest.file_name).code for call in (client.files.get, client.files.delete)] == [
        400
    ] * 2


@pytest.mark.filterwarnings("ignore:.*experimental")
def test_embeddings_are_the_same_live_and_in_a_batch(client):
    file_name = upload(client, [{"content": {"parts": [{"text": "a"}]}, "output_dimensionality": 4}])
    created = client.batches.create_embeddings(model=EMBEDDER, src={"file_name": file_name})
    batched = results(client, client.batches.get(name=created.name))["r0"]["response"]["embedding"]["values"]
    live = client.models.embed_content(model=EMBEDDER, contents=["a", "b"], config={"output_dimensionality": 4})
    assert batched == live.embeddings[0].values != live.embeddings[1].values
    assert len(client.models.embed_content(model=EMBEDDER, contents="a").embeddings[0].values) == 8


def test_reasoning_attachments_and_both_refusals(service, client):
    service.respond = lambda call: Reply("four", reasoning="thinking")
    image = types.Part.from_bytes(data=b"\xff\xfe\xfd", mime_type="image/png")
    usage = client.models.generate_content(model=MODEL, contents=[image, "look"]).usage_metadata
    assert (usage.candidates_token_count, usage.thoughts_token_count) == (1, 2)
    assert service.calls[0].attachments == [("image/png", b"\xff\xfe\xfd")]
    service.respond = lambda call: Reply(finish="refusal")
    candidate = client.models.generate_content(model=MODEL, contents="a").candidates[0]
    assert (candidate.finish_reason, candidate.content.parts) == ("SAFETY", None)
    service.block_prompts = True
    blocked = client.models.generate_content(model=MODEL, contents="a")
    assert (blocked.candidates, blocked.prompt_feedback.block_reason) == (None, "PROHIBITED_CONTENT")


def test_bad_keys_and_unknown_models_are_refused(service, client):
    assert f"models/{MODEL}" in [model.name for model in client.models.list()]
    assert refusal(client.batches.create, model="no-such", src=upload(client, rows(1))).code == 404
    service.revoke("old")
    for key in ("wrong-key", "old"):
        with connect(service, key) as refused:
            error = refusal(refused.models.list)
        assert (error.code, error.details["error"]["details"][0]["reason"]) == (400, "API_KEY_INVALID")
