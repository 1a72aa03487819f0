"""Tables answered by a model deployment, through the `oci:` service."""

import time

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm._backends import oci as backend_module
from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._backends.environment import EnvironmentAccess
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import Generation, Target
from airflow_provider_llm._core.parsing.types import task_answer_type
from airflow_provider_llm._oci.auth import signer_for
from airflow_provider_llm.testing import OCIStandIn, Reply
from tests.harness import Bench, Triage, tickets

ABSENT = "ocid1.datasciencemodeldeployment.oc1.iad.absent"
CHAT_ONLY = {"MODEL_DEPLOY_PREDICT_ENDPOINT": "/v1/chat/completions"}


@pytest.fixture
def oci():
    with OCIStandIn() as service:
        yield service


@pytest.fixture
def bench(oci, tmp_path, monkeypatch):
    return Bench(oci, tmp_path, monkeypatch)


def on(deployment, **options):
    return {"options": {"deployment": deployment, **options}}


def test_each_row_gets_its_answer_through_signed_calls(oci, bench):
    bench.run(tickets(30), **on({"id": oci.add_deployment(), "shape": "VM.GPU.A10.1"}))
    bench.assert_each_row_has_its_answer(tickets(30))
    bench.assert_billed_once(tickets(30))
    assert {call.model for call in oci.calls} == {"odsc-llm"}
    assert oci.operations["get"] == 1


def test_an_adapter_is_asked_for_by_name_and_has_answers_of_its_own(oci, bench):
    oci.respond = lambda call: '{"category": "billing", "urgent": false}'
    deployment = on(oci.add_deployment())
    for model in ("oci:", "oci:odsc-llm", "oci:legal"):
        bench.next_day()
        bench.run(tickets(1), model=model, output_type=Triage, **deployment)
    assert [call.model for call in oci.calls] == ["odsc-llm", "legal"]
    assert bench.column("answer") == [{"category": "billing", "urgent": False}]


def test_without_conn_id_the_default_connection_is_used(oci, bench):
    bench.conn_id = "oci_data_science_default"
    bench.connect(oci.connection)
    bench.run(tickets(1), conn_id=None, **on(oci.add_deployment()))
    bench.assert_each_row_has_its_answer(tickets(1))


@pytest.mark.parametrize("task", ["completion", "embedding"])
@pytest.mark.parametrize("route", ["predict", "openai", "listed"])
def test_a_task_finds_its_path(oci, bench, task, route):
    path = f"/v1/{task}s"
    container = {
        "predict": {"environmentVariables": {"MODEL_DEPLOY_PREDICT_ENDPOINT": path}},
        "openai": {"environmentVariables": CHAT_ONLY, "predictApiSpecification": "openai"},
        "listed": {"environmentVariables": CHAT_ONLY, "customHttpEndpoints": [{"endpointUriSuffix": path}]},
    }[route]
    bench.run(tickets(3), task=task, **on(oci.add_deployment(**container)))
    assert bench.column("answer_status") == ["ok"] * 3
    bench.assert_billed_once(tickets(3))


def test_a_task_that_the_deployment_does_not_serve_sends_nothing(oci, bench):
    with pytest.raises(AirflowFailException, match="serves only /v1/chat/completions"):
        bench.run(tickets(3), task="embedding", **on(oci.add_deployment(environmentVariables=CHAT_ONLY)))
    assert oci.operations["live"] == 0


@pytest.mark.parametrize(
    ("first", "second", "reused"),
    [
        ({}, {"shape": "VM.GPU.A10.2", "serverPort": 9000, "cmd": []}, True),
        ({"environmentVariables": {"AA": "1", "BB": "2"}}, {"environmentVariables": {"BB": "2", "AA": "1"}}, True),
        ({"tags": {"airflow-llm-serving": "a"}}, {"tags": {"airflow-llm-serving": "a"}, "cmd": ["--tp=2"]}, True),
        ({"tags": {"airflow-llm-serving": "a"}}, {"tags": {"airflow-llm-serving": "b"}}, False),
        ({}, {"model_id": "ocid1.datasciencemodel.oc1.iad.other"}, False),
        ({}, {"image": "iad.ocir.io/standin/vllm:2"}, False),
        ({}, {"cmd": ["--quantization=fp8"]}, False),
        ({}, {"environmentVariables": {"PARAMS": "--quantization=fp8"}}, False),
    ],
)
def test_answers_belong_to_the_model_and_its_settings_not_to_the_deployment(oci, bench, first, second, reused):
    for settings in (first, second):
        bench.next_day()
        bench.run(tickets(2), **on(oci.add_deployment(**settings)))
    bench.assert_each_row_has_its_answer(tickets(2))
    assert oci.bill.total == (2 if reused else 4)


def test_the_name_of_an_untagged_deployment_never_changes():
    container = {"image": "iad.ocir.io/a/vllm:1", "cmd": ["--seed=1"]}
    configuration = {"modelConfigurationDetails": {"modelId": "m"}, "environmentConfigurationDetails": container}
    assert backend_module._serving_name({"modelDeploymentConfigurationDetails": configuration}) == (
        "1e7aa72338a6cce6b967c9056dfac17c564116bddb83bdc7bc13abac9792ef97"
    )


def test_a_row_over_the_payload_limit_fails_alone_and_is_not_sent(oci, bench):
    rows = [{"text": "x" * 10_000_000}, {"text": "short"}]
    bench.run(rows, max_failed_fraction=0.5, **on(oci.add_deployment()))
    assert bench.column("answer_status") == ["error", "ok"]
    assert "10,000,000 bytes" in bench.column("answer_error")[0]
    assert oci.operations["live"] == 1


def test_embeddings_that_are_too_large_together_are_sent_apart(oci, bench, monkeypatch):
    monkeypatch.setattr(backend_module, "_MAX_BYTES", 1000)
    bench.run([{"text": letter * 400} for letter in "abcd"], task="embedding", **on(oci.add_deployment()))
    assert bench.column("answer_status") == ["ok"] * 4
    assert oci.operations["live"] == 2


@pytest.mark.parametrize(("asked", "seconds"), [(None, 0.5), (60_000, 0.5), (600, 1.0)])
def test_the_task_can_lower_the_rate_but_not_raise_it(oci, bench, monkeypatch, asked, seconds):
    assert backend_module.OCIDeployment.max_requests_per_minute < 60 * oci.requests_per_second
    monkeypatch.setattr(backend_module.OCIDeployment, "max_requests_per_minute", 1200)
    arrivals = []
    oci.after("live", lambda: arrivals.append(time.monotonic()))
    oci.after("get", lambda: arrivals.append(time.monotonic()))
    bench.run(tickets(12), requests_per_minute=asked, **on(oci.add_deployment()))
    assert arrivals[-1] - arrivals[0] >= seconds


def test_throttling_loses_no_row(oci, bench):
    oci.fail_next("live", "throttle", times=3)
    bench.run(tickets(10), **on(oci.add_deployment()))
    bench.assert_billed_once(tickets(10))


def test_a_slow_answer_says_what_would_help(oci, bench):
    oci.live_seconds = 5
    bench.run(tickets(1), max_rounds=1, max_failed_fraction=1, **on(oci.add_deployment(), timeout=0.1))
    assert "Lower max_tokens or concurrency" in bench.column("answer_error")[0]


@pytest.mark.parametrize("state", ["INACTIVE", "FAILED", "NEEDS_ATTENTION", "DELETING", "DELETED"])
def test_a_deployment_that_is_not_active_fails_the_task_for_good(oci, bench, state):
    deployment = oci.add_deployment()
    oci.set_state(deployment, state, "The reason")
    with pytest.raises(AirflowFailException, match=rf"{deployment} is {state} \(The reason\), not ACTIVE"):
        bench.run(tickets(3), **on(deployment))
    assert oci.operations["live"] == 0


def test_a_deployment_that_is_starting_can_be_retried(oci, bench):
    deployment = oci.add_deployment()
    oci.set_state(deployment, "CREATING")
    with pytest.raises(Exception, match="is CREATING") as raised:
        bench.run(tickets(3), **on(deployment))
    assert not isinstance(raised.value, AirflowFailException)


def test_an_unknown_deployment_fails_after_one_look(oci, bench):
    with pytest.raises(AirflowFailException, match="Check the id, the region and the policies"):
        bench.run(tickets(3), **on(ABSENT))
    assert oci.operations["get"] == 1


def test_a_new_deployment_finishes_what_a_vanished_one_began(oci, bench):
    first = oci.add_deployment()
    undo = oci.after("live", lambda: oci.bill.total == 4 and oci.set_state(first, "DELETED"))
    with pytest.raises(AirflowFailException, match=r"answered HTTP 404.*still ACTIVE"):
        bench.run(tickets(10), concurrency=1, **on(first))
    assert oci.operations["live"] == 5
    undo()
    bench.ti.clear()
    bench.run(tickets(10), **on(oci.add_deployment()))
    bench.assert_each_row_has_its_answer(tickets(10))
    bench.assert_billed_once(tickets(10))


def test_a_row_that_the_container_refuses_fails_alone(oci, bench):
    oci.respond = lambda call: Reply(error=400, message="Too long") if call.prompt == "ticket 1" else "fine"
    bench.run(tickets(3), max_failed_fraction=0.5, **on(oci.add_deployment()))
    assert bench.column("answer_status") == ["ok", "error", "ok"]


class TokenSigner:
    """Behaves as a principal's signer does, with the stand-in's key in place of a token."""

    def __init__(self, connection):
        self.sign, self.refreshes = signer_for(connection)[1], 0

    def __call__(self, request):
        return self.sign(request) if self.refreshes else request

    def refresh_security_token(self):
        self.refreshes += 1


def test_a_lapsed_token_is_refreshed_and_the_call_signed_again(oci, bench, monkeypatch):
    monkeypatch.setattr(backend_module, "signer_for", lambda connection: ({}, TokenSigner(connection)))
    bench.run(tickets(3), concurrency=1, **on(oci.add_deployment()))
    bench.assert_billed_once(tickets(3))
    assert oci.operations["live"] == 4


def test_a_refused_key_fails_at_once(oci, bench):
    oci.fail_next("live", "expired_credentials", times=10)
    with pytest.raises(AirflowFailException, match="HTTP 401"):
        bench.run(tickets(3), concurrency=1, **on(oci.add_deployment()))
    assert oci.operations["live"] == 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "options.deployment: Field required"),
        ({"deployment": "my-deployment"}, "deployment must be an OCID"),
        ({"deployment": "ocid1.datasciencemodel.oc1.iad.a"}, "deployment must be an OCID"),
        ({"deployment": {"url": "x"}}, "deployment must be an OCID"),
        ({"deployment": None}, "deployment must be an OCID"),
        ({"deployment": ABSENT, "timeout": 61}, "options.timeout"),
        ({"deployment": ABSENT, "base_url": "http://127.0.0.1"}, "base_url does not apply"),
    ],
)
def test_bad_options_fail_before_any_call(options, message):
    with pytest.raises(InputError, match=message):
        open_backend(None, Target.parse("oci:", None, options), Generation())


def test_opening_and_typing_need_no_connection():
    backend = open_backend(None, Target.parse("oci:", None, {"deployment": ABSENT}), Generation(task="embedding"))
    assert task_answer_type(backend) is not None


def test_the_command_line_reads_the_sdks_configuration_file(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("OCI_CONFIG_FILE", raising=False)
    backend = open_backend(EnvironmentAccess(), Target.parse("oci:", None, {"deployment": ABSENT}), Generation())
    with pytest.raises(InputError, match=r"\.oci/config"):
        backend.auth()
