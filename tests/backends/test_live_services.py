"""`pytest -m live` spends a few cents on each real service that LLM_LIVE_TESTS names.

LLM_LIVE_TESTS='[{"model": "openai:gpt-4o-mini", "conn_id": "openai_live"}]', with the connections in AIRFLOW_CONN_*.
LLM_LIVE_OCI holds the arguments of one OCIModelDeployOperator as JSON. It rents that shape until the model has started.
The same checks are rehearsed on the stand-ins, so that they are known to work before anyone pays for them.
"""

import json
import os
import time

import pytest

from airflow_provider_llm import (
    LLMBatchCancelOperator,
    LLMBatchCreateOperator,
    LLMBatchHook,
    LLMBatchResultsOperator,
    LLMTableOperator,
    OCIDataScienceHook,
    OCIDeploymentDeleteOperator,
    OCIModelDeployOperator,
    testing,
)
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._oci.client import NotFound
from tests.contract.conftest import SERVICES, SWEEP
from tests.harness import Bench, TaskInstance, Triage, read_output, run_task

TARGETS = json.loads(os.environ.get("LLM_LIVE_TESTS", "[]"))
DEPLOYMENTS = [json.loads(text) for text in [os.environ.get("LLM_LIVE_OCI")] if text]
JOB_ROWS = 100  # the fewest that Bedrock takes
# The fields of each vendor's own reply that add up to the input, and to the output.
USAGE_FIELDS = [
    (("prompt_tokens",), ("completion_tokens",)),
    (("input_tokens", "cache_read_input_tokens", "cache_creation_input_tokens"), ("output_tokens",)),
    (("inputTokens", "cacheReadInputTokens", "cacheWriteInputTokens"), ("outputTokens",)),
    (("promptTokenCount",), ("candidatesTokenCount", "thoughtsTokenCount")),
]


class Service:
    """A real service, or a stand-in for one."""

    def __init__(self, target, folder, stand_in=None):
        self.folder, self.stand_in = folder, stand_in
        self.hook = LLMBatchHook(target["model"], conn_id=target.get("conn_id"), options=target.get("options"))
        self.ti = TaskInstance("live", run_id=new_id())
        self.arguments = {
            "task_id": "live",
            "prompt": "Triage this ticket: {{ row.text }}",
            "work_dir": str(folder / "work"),
            "max_cost_usd": 1,
            "max_tokens": 512,
        } | target

    def run(self, operator, **arguments):
        return run_task(lambda: operator(**arguments), self.ti)

    def create_job(self):
        if self.stand_in:
            self.stand_in.hold()  # a real job takes minutes
        arguments = self.arguments | {"source": tickets(JOB_ROWS), "mode": "batch", "max_rounds": 1}
        return self.run(LLMBatchCreateOperator, **arguments)

    def ended(self, handle):
        [job_id] = handle["jobs"]
        while not (job := self.hook.get_job(job_id)).status.ended:
            time.sleep(self.arguments.get("poll_interval", 15))
        return job


def real(targets, variable):
    if not targets:
        return [pytest.param(None, id="real", marks=[pytest.mark.live, pytest.mark.skip(f"{variable} is not set")])]
    return [
        pytest.param(each, id=str(each["model"]), marks=[pytest.mark.live, pytest.mark.timeout(0)]) for each in targets
    ]


@pytest.fixture(params=[*real(TARGETS, "LLM_LIVE_TESTS"), *(pytest.param(name, marks=SWEEP) for name in SERVICES)])
def service(request, tmp_path, monkeypatch):
    if isinstance(request.param, dict):
        yield Service(request.param, tmp_path)
        return

    def respond(call):
        return '{"category": "billing", "urgent": false}' if call.schema else f"About: {call.prompt}"

    with getattr(testing, SERVICES[request.param])(respond) as stand_in:
        conn_id = Bench(stand_in, tmp_path, monkeypatch).conn_id
        target = {"model": stand_in.model, "conn_id": conn_id, "options": stand_in.options, "poll_interval": 0.02}
        yield Service(target, tmp_path, stand_in)


@pytest.fixture(
    params=[
        *real(DEPLOYMENTS, "LLM_LIVE_OCI"),
        pytest.param(None, marks=SWEEP, id="stand-in"),
    ]
)
def deployment(request, monkeypatch):
    """The arguments of a deploy task."""
    if request.param:
        yield request.param
        return
    with testing.OCIStandIn(provision_seconds=0.2, teardown_seconds=0.2) as stand_in:
        monkeypatch.setenv("AIRFLOW_CONN_OCI_REHEARSAL", json.dumps(stand_in.connection))
        image, weights = "iad.ocir.io/acme/vllm-openai:v0.11", "oci://weights@acme/qwen"
        yield {
            "conn_id": "oci_rehearsal",
            "model": weights,
            "container": image,
            "shape": "VM.GPU.A10.1",
            "poll_interval": 0.05,
        }
        assert [each.state for each in stand_in.deployments] == ["DELETED"]


def tickets(count):
    return [f"I was charged twice for order {n}." for n in range(count)]


def vendors_tokens(body):
    """Read here, and not by the back end, whose reading is what is being checked."""
    usage = body.get("usage") or body["usageMetadata"]
    fields = next(fields for fields in USAGE_FIELDS if fields[0][0] in usage)
    return [sum(usage.get(name) or 0 for name in names) for names in fields]


@pytest.mark.parametrize("mode", ["live", "batch"])
def test_a_small_job_is_bought_once(service, mode):
    rows, out = tickets(JOB_ROWS if mode == "batch" else 3), service.folder / "out"
    arguments = service.arguments | {"source": rows, "output_type": Triage, "mode": mode, "destination": str(out)}
    assert service.run(LLMTableOperator, **arguments)["sent"] == len(rows)
    assert service.run(LLMTableOperator, **arguments)["sent"] == 0
    assert {answer["category"] for answer in read_output(out)["answer"].to_pylist()} == {"billing"}


def test_a_cancelled_job_stops_at_the_service(service):
    handle = service.create_job()
    cancelled = service.run(LLMBatchCancelOperator, task_id="cancel", job=handle)
    job = service.ended(handle)
    if not service.stand_in and job.status == "completed":
        pytest.skip("The service finished the job before it could be cancelled.")
    assert (cancelled, job.status) == ([job.id], "cancelled")


def test_the_receipt_has_the_vendors_own_token_counts(service):
    handle = service.create_job()
    if service.stand_in:
        service.stand_in.release()
    # Before the results task, which deletes the job's files at the service.
    counts = [
        vendors_tokens(line.body)
        for line in service.hook.iter_results(service.ended(handle).id)
        if line.status != "error"
    ]
    out = str(service.folder / "out")
    receipt = service.run(
        LLMBatchResultsOperator, task_id="results", job=handle, destination=out, max_failed_fraction=1
    )
    tokens = [receipt["input_tokens"], receipt["output_tokens"]]
    assert tokens == [sum(column) for column in zip(*counts, strict=True)]
    assert min(tokens) > 0
    if service.stand_in:
        assert tokens == [service.stand_in.bill.input_tokens, service.stand_in.bill.output_tokens]


def test_the_teardown_leaves_no_deployment(deployment):
    run_id = new_id()
    shared = {
        name: deployment[name]
        for name in ("conn_id", "compartment_id", "project_id", "poll_interval")
        if name in deployment
    }
    hook = OCIDataScienceHook(deployment.get("conn_id", OCIDataScienceHook.default_conn_name))

    def state(id_):
        try:
            return hook.get_deployment(id_)["lifecycleState"]
        except NotFound:
            return "DELETED"

    try:
        made = run_task(lambda: OCIModelDeployOperator(task_id="deploy", **deployment), TaskInstance("deploy", run_id))
        assert state(made["id"]) == "ACTIVE"
    finally:  # also after a failure or Ctrl-C, since a deployment is billed until it is gone
        gone = run_task(lambda: OCIDeploymentDeleteOperator(task_id="delete", **shared), TaskInstance("delete", run_id))
    assert (gone["deleted"], state(made["id"])) == ([made["id"]], "DELETED")
