import json
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.providers.common.compat.sdk import (
    AirflowException,
    AirflowFailException,
    AirflowSensorTimeout,
    AirflowSkipException,
    TaskDeferred,
)
from airflow.sdk import DAG, TriggerRule

from airflow_provider_llm._oci.client import DataScience
from airflow_provider_llm._oci.tags import TagOwner
from airflow_provider_llm.testing import OCIStandIn
from tests.harness import TaskInstance, execute, fire, run_task
from tests.oci_deployments.deploying import BUCKET, IMAGE, SHAPES, SIZING, delete, deploy, sensor
from tests.oci_deployments.deploying import service as service

either_way = pytest.mark.parametrize("deferrable", [False, True])


def states(service):
    return [(each.shape, each.state) for each in service.deployments]


def configuration(service):
    return service.deployments[-1].details["modelDeploymentConfigurationDetails"]


def retryable(make_task, match, ti=None):
    with pytest.raises(AirflowException, match=match) as raised:
        run_task(make_task, ti)
    return not isinstance(raised.value, AirflowFailException)


@either_way
def test_a_bucket_path_is_registered_deployed_and_torn_down(service, deferrable):
    service.provision_seconds = service.teardown_seconds = 0.1
    made = run_task(deploy(deferrable=deferrable, instance_count=2))
    [deployment] = service.deployments
    assert made == {
        "format_version": 1,
        "id": deployment.id,
        "url": f"{service.url}/{deployment.id}",
        "shape": SHAPES[0],
        "hourly_usd": 4.0,
        "serving": deployment.tags["airflow-llm-serving"],
        "models": ["odsc-llm"],
    }
    assert deployment.state == "ACTIVE"
    assert service.artifacts[service.models[-1]["id"]] == [
        {"modelArtifactReferenceType": "OSS", "namespace": "acme", "bucketName": "weights", "prefix": "qwen/"}
    ]
    assert run_task(delete(deferrable=deferrable))["deleted"] == [deployment.id]
    assert states(service) == [(SHAPES[0], "DELETED")]
    assert [model["lifecycleState"] for model in service.models] == ["ACTIVE", "DELETED"]


def test_tomorrows_deployment_on_another_shape_has_the_same_serving_tag(service):
    today = run_task(deploy())
    tomorrow = run_task(deploy(shape=SHAPES[1]), TaskInstance("deploy", run_id="tomorrow"))
    assert today["id"] != tomorrow["id"]
    assert today["serving"] == tomorrow["serving"]
    assert re.fullmatch("[0-9a-f]{32}", today["serving"])


@pytest.mark.parametrize("operation", ["create", "upload"])
@pytest.mark.parametrize(("fault", "times"), [("lost_reply", 1), ("lost_reply", 5), ("server", 5), ("throttle", 2)])
def test_a_fault_never_makes_a_second_of_anything(service, operation, fault, times):
    service.fail_next(operation, fault, times)
    run_task(deploy())
    assert (states(service), len(service.models)) == ([(SHAPES[0], "ACTIVE")], 2)


def test_a_retry_reattaches_even_if_the_listing_lags(service, monkeypatch):
    service.hold()
    assert retryable(deploy(timeout=0.05), "is CREATING. Nothing was removed")
    service.release()
    monkeypatch.setattr(TagOwner, "find", lambda *arguments: [])
    assert run_task(deploy())["id"] == service.deployments[0].id
    assert (len(service.deployments), len(service.models)) == (1, 2)


def test_overlapping_tries_share_one_deployment_though_they_pick_different_shapes(service, monkeypatch):
    both_found_nothing, create_once = threading.Barrier(2), TagOwner.create_once

    def create_together(*arguments):
        both_found_nothing.wait(10)
        return create_once(*arguments)

    monkeypatch.setattr(TagOwner, "create_once", create_together)
    picks = [deploy(model=service.model_id, shape={"shape": name, "max_model_len": 4096}) for name in SHAPES[:2]]
    with ThreadPoolExecutor(2) as pool:
        made = list(pool.map(run_task, picks))
    assert [each["id"] for each in made] == [each.id for each in service.deployments] * 2


@pytest.mark.parametrize("forgotten", [False, True])
def test_a_clear_after_teardown_deploys_again(service, monkeypatch, forgotten):
    first = run_task(deploy())
    run_task(delete())
    if forgotten:
        monkeypatch.setattr(TagOwner, "find", lambda *arguments: [])
    assert run_task(deploy())["id"] != first["id"]
    assert [each.state for each in service.deployments] == ["DELETED", "ACTIVE"]


def test_a_clear_with_other_settings_replaces_the_deployment(service):
    service.teardown_seconds = 0.1
    run_task(deploy())
    run_task(deploy(container={"image": IMAGE, "flags": "--dtype half"}))
    assert ([each.state for each in service.deployments], service.peak_running) == (["DELETED", "ACTIVE"], 1)


@either_way
@pytest.mark.parametrize("at_create", [False, True])
def test_out_of_capacity_moves_on_to_the_next_shape(service, at_create, deferrable):
    service.out_of_capacity, service.capacity_fails_at_create = set(SHAPES[:2]), at_create
    service.provision_seconds = 0.05
    made = run_task(deploy(shape="auto", sizing=SIZING, deferrable=deferrable))
    assert (made["shape"], made["hourly_usd"]) == (SHAPES[2], 8.0)
    assert states(service) == [(name, "DELETED") for name in SHAPES[:2] if not at_create] + [(SHAPES[2], "ACTIVE")]
    assert service.peak_running == 1


def test_with_no_room_anywhere_nothing_is_left_and_a_retry_starts_over(service):
    service.out_of_capacity, service.limits["ds-gpu-a10-count"] = {SHAPES[0]}, 1
    task = deploy(shape={"shape": SHAPES[0], "fallbacks": [{"shape": SHAPES[1]}]})
    assert retryable(task, r"No shape has room.*A10\.1: .*no capacity.*A10\.2: .*LimitExceeded")
    assert states(service) == [(SHAPES[0], "DELETED")]
    service.out_of_capacity.clear()
    assert run_task(task)["shape"] == SHAPES[0]


def test_auto_keeps_the_deployment_that_used_up_the_limit(service):
    service.shapes, service.limits = SHAPES, {"ds-gpu-a10-count": 1}
    task = deploy(shape="auto", sizing=SIZING)
    assert run_task(task) == run_task(task)


def test_a_failure_shows_the_work_requests_errors_and_a_retry_starts_clean(service):
    service.fail_next_deployment("Errors occurred while bootstrapping")
    assert retryable(deploy(shape=SHAPES), "is FAILED: .*InternalError: Errors occurred while bootstrapping")
    run_task(deploy(shape=SHAPES))
    assert states(service) == [(SHAPES[0], "DELETED"), (SHAPES[0], "ACTIVE")]


def test_a_template_that_changes_between_wake_ups_does_not_restart_the_deployment(service):
    service.hold()
    task = deploy(deferrable=True, container={"image": IMAGE, "env": {"STARTED": "{{ params.now }}"}})
    deferred = execute(task, params={"now": "noon"})
    service.release()
    execute(task, event=fire(deferred.trigger), params={"now": "later"})
    assert states(service) == [(SHAPES[0], "ACTIVE")]


def test_a_waiting_try_does_not_undo_the_teardown(service):
    service.hold()
    deferred = execute(deploy(deferrable=True))
    assert "PRIVATE KEY" not in json.dumps(deferred.trigger.serialize())
    run_task(delete())
    with pytest.raises(AirflowException, match="was deleted while this task waited"):
        execute(deploy(deferrable=True), event=fire(deferred.trigger))
    assert service.running == 0


@either_way
@pytest.mark.parametrize("refuses", [False, True])
def test_teardown_finds_what_a_dead_deploy_task_left_creating(service, refuses, deferrable):
    service.hold()
    service.refuse_delete_while_creating = refuses
    assert isinstance(execute(deploy(deferrable=True)), TaskDeferred)
    service.after("get", service.release)
    run_task(delete(deferrable=deferrable))
    assert states(service) == [(SHAPES[0], "DELETED")]


def test_teardown_outlasts_an_outage_but_reports_a_refusal(service):
    run_task(deploy())
    service.fail_next("delete", "denied")
    assert not retryable(delete(), "is ACTIVE, and may still be billed")
    service.fail_next("delete", "server", 30)
    run_task(delete())
    assert service.running == 0


def test_teardown_removes_nothing_else(service):
    service.add_deployment()
    run_task(deploy(), TaskInstance("deploy", run_id="another"))
    run_task(deploy(), TaskInstance("deploy", dag_id="another"))
    run_task(deploy(project_id="ocid1.datascienceproject.oc1.iad.staging"))
    run_task(deploy(task_id="other"))
    run_task(deploy(), TaskInstance("deploy", map_index=0))
    ours = run_task(deploy(), TaskInstance("deploy", map_index=1))
    assert run_task(delete(deploy_task_id="deploy"), TaskInstance("delete", map_index=1))["deleted"] == [ours["id"]]
    assert service.running == 6


def test_teardown_follows_its_own_deploy_task_even_when_that_failed(service):
    elsewhere = {"compartment_id": "ocid1.compartment.oc1..{{ params.team }}"}
    with DAG("support_tickets"):
        first, second = deploy(**elsewhere)(), deploy(task_id="second")()
        teardown = delete()().as_teardown(setups=first)
        first >> second >> delete(task_id="delete_second")()
    assert (teardown.is_teardown, teardown.trigger_rule) == (True, TriggerRule.ALL_DONE)
    made = run_task(deploy(**elsewhere), params={"team": "ml"})
    run_task(deploy(task_id="second"))
    assert run_task(lambda: teardown, params={"team": "ml"})["deleted"] == [made["id"]]
    assert service.running == 1


def test_a_deactivated_deployment_is_activated_by_a_clear_or_else_replaced(service):
    made = run_task(deploy(shape=SHAPES))
    assert run_task(delete(deactivate=True))["deactivated"] == [made["id"]]
    assert states(service) == [(SHAPES[0], "INACTIVE")]
    assert run_task(deploy(shape=SHAPES)) == made
    run_task(delete(deactivate=True))
    service.out_of_capacity = {SHAPES[0]}
    run_task(deploy(shape=SHAPES))
    assert states(service) == [(SHAPES[0], "DELETED"), (SHAPES[1], "ACTIVE")]


def test_network_logs_and_reservations_reach_the_payload(service):
    subnet, endpoint = "ocid1.subnet.oc1.iad.a", "ocid1.datascienceprivateendpoint.oc1.iad.a"
    reservation, group, log = "ocid1.capacityreservation.oc1.iad.a", "ocid1.loggroup.oc1.iad.a", "ocid1.log.oc1.iad.a"
    task = deploy(
        model=service.model_id,
        subnet_id=subnet,
        private_endpoint_id=endpoint,
        capacity_reservation_ids=[reservation],
        logs={"group_id": group, "predict_id": log},
        bandwidth_mbps=20,
        max_bandwidth_mbps=40,
        tags=dict.fromkeys("abcd", "x"),
    )
    run_task(task)
    assert configuration(service)["modelConfigurationDetails"] == {
        "modelId": service.model_id,
        "instanceConfiguration": {
            "instanceShapeName": SHAPES[0],
            "subnetId": subnet,
            "networkAccessType": "CUSTOM_NETWORKING",
            "privateEndpointId": endpoint,
            "capacityReservationIds": [reservation],
        },
        "scalingPolicy": {"policyType": "FIXED_SIZE", "instanceCount": 1},
        "bandwidthMbps": 20,
        "maximumBandwidthMbps": 40,
    }
    assert service.deployments[0].details["categoryLogDetails"] == {"predict": {"logGroupId": group, "logId": log}}
    run_task(delete())
    assert [model["lifecycleState"] for model in service.models] == ["ACTIVE"]


@pytest.mark.parametrize(("gpus", "sizing", "shape"), [(1, None, "compute-target"), (None, SIZING, SHAPES[1])])
def test_a_compute_target_is_asked_for_resources(service, gpus, sizing, shape):
    target = {"id": service.compute_target_id, "ocpus": 4, "memory_gb": 64, "gpus": gpus}
    made = run_task(deploy(shape="auto", sizing=sizing, compute_target=target))
    resources = configuration(service)["infrastructureConfigurationDetails"]["modelDeploymentResourceConfiguration"]
    command = configuration(service)["environmentConfigurationDetails"]["cmd"]
    parallel = int(command[command.index("--tensor-parallel-size") + 1])
    assert resources["resourceRequestConfiguration"] == {"ocpus": 4, "memoryInGBs": 64, "gpus": parallel}
    assert (made["shape"], made["hourly_usd"]) == (shape, None)


def test_a_gguf_file_runs_on_a_flexible_cpu_shape(service):
    shape = {"shape": "VM.Standard.E4.Flex", "ocpus": 8, "memory_gb": 32}
    run_task(deploy(model=f"{BUCKET}/q4.gguf", container={"image": IMAGE, "kind": "llama.cpp"}, shape=shape))
    instance = configuration(service)["modelConfigurationDetails"]["instanceConfiguration"]
    assert instance["modelDeploymentInstanceShapeConfigDetails"] == {"ocpus": 8, "memoryInGBs": 32}


@pytest.mark.parametrize(("several", "kind"), [(False, "STACKED"), (True, "HOMOGENEOUS")])
def test_adapters_and_several_models_make_one_group(service, several, kind):
    models = [{"name": "base", "source": BUCKET, "gpu_count": 1, "adapters": [{"name": "sql", "source": f"{BUCKET}2"}]}]
    models += [{"name": "other", "source": service.model_id, "gpu_count": 1}] * several
    task = deploy(model=models, shape=SHAPES[1])
    assert run_task(task)["models"] == run_task(task)["models"] == ["base", "sql", "other"][: 2 + several]
    [group] = service.model_groups
    assert group["modelGroupDetails"]["type"] == kind
    env = configuration(service)["environmentConfigurationDetails"]["environmentVariables"]
    metadata = [(entry["key"], entry["value"]) for entry in group["modelGroupDetails"].get("customMetadataList", [])]
    assert metadata == [("MULTI_MODEL_CONFIG", env.get("MULTI_MODEL_CONFIG"))] * several
    assert configuration(service)["modelGroupConfigurationDetails"] == {"modelGroupId": group["id"]}
    run_task(delete())
    assert [each["lifecycleState"] for each in (*service.models, group)] == ["ACTIVE", *["DELETED"] * 3]


def two_models(*gpu_counts):
    return [{"name": f"m{number}", "source": BUCKET, "gpu_count": count} for number, count in enumerate(gpu_counts)]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"container": {"image": IMAGE, "port": 8446}}, "container.port: .*reserved"),
        ({"container": {"image": IMAGE, "health_port": 80}}, "container.health_port"),
        ({"container": {"image": IMAGE, "env": {"A_": "hunter2"}}}, "no underscore last"),
        ({"container": {"image": IMAGE, "env": {"KEY": "hunter2" * 300}}}, "environment would take"),
        ({"container": {"image": IMAGE, "flags": {"--x": "hunter2" * 300}}, "shape": "auto", "sizing": SIZING}, "take"),
        ({"container": {"image": IMAGE, "entrypoint": ["sh", "-c"]}}, "a shell would run"),
        ({"model": "ocid1.subnet.oc1.iad.a"}, "must be an OCID like ocid1.datasciencemodel"),
        ({"model": "Qwen/Qwen3-8B"}, "oci://<bucket>"),
        ({"model": {"source": BUCKET, "path": "../x"}}, "must stay inside"),
        ({"subnet_id": "subnet-1"}, "subnet_id: must be an OCID"),
        ({"project_id": "ocid1.compartment.oc1..a"}, "project_id must be an OCID"),
        ({"shape": "auto"}, "needs sizing"),
        ({"shape": None, "sizing": SIZING}, "shape"),
        ({"shape": "VM.Standard.E4.Flex"}, "needs a size"),
        ({"model": two_models(1, 3)}, "power of two"),
        ({"model": two_models(1, 2), "shape": SHAPES[1]}, "ask for 3 GPUs"),
        ({"max_bandwidth_mbps": 21}, "twice that"),
        ({"tags": {"airflow-llm-run": "x"}}, "reserved"),
    ],
)
def test_bad_input_fails_for_good_before_any_call(monkeypatch, changes, expected):
    extra = {"compartment_id": OCIStandIn.compartment_id, "project_id": OCIStandIn.project_id}
    connection = {"conn_type": "oci_data_science", "extra": extra}
    monkeypatch.setenv("AIRFLOW_CONN_OCI_DATA_SCIENCE_DEFAULT", json.dumps(connection))
    monkeypatch.setattr(DataScience, "call", lambda *arguments, **options: pytest.fail("OCI was called"))
    with pytest.raises(AirflowFailException, match=expected) as raised:
        run_task(deploy(**changes))
    assert "hunter2" not in str(raised.value)


@either_way
def test_the_sensor_knows_every_state(service, deferrable):
    id_ = service.add_deployment()
    assert run_task(sensor({"id": id_}, deferrable=deferrable))["shape"] == SHAPES[0]
    for state in ("FAILED", "NEEDS_ATTENTION", "DELETING", "DELETED"):
        service.set_state(id_, state, "the disk is full")
        assert not retryable(sensor(id_, deferrable=deferrable), f"is {state}, .*the disk is full")
    assert run_task(sensor(id_, target_state="DELETED", deferrable=deferrable))["id"] == id_
    for state in ("CREATING", "UPDATING", "INACTIVE", "SOMETHING_NEW"):
        service.deployments[0].force(state)
        with pytest.raises(AirflowSensorTimeout):
            run_task(sensor(id_, timeout=0.03, deferrable=deferrable))
    with pytest.raises(AirflowSkipException):
        run_task(sensor(id_, timeout=0.03, soft_fail=True, deferrable=deferrable))


def test_an_unknown_state_is_success_for_neither_deploy_nor_teardown(service):
    run_task(deploy())
    service.deployments[0].force("SOMETHING_NEW")
    assert retryable(deploy(timeout=0.05), "Timed out: .* is SOMETHING_NEW")
    assert retryable(delete(timeout=0.05), "is SOMETHING_NEW. It may still be billed")


def test_a_missing_sdk_names_the_extra(service, monkeypatch):
    monkeypatch.setitem(sys.modules, "oci", None)
    assert not retryable(deploy(), r"airflow-provider-llm\[oci\]")


def test_importing_the_tasks_loads_neither_the_sdk_nor_our_engine():
    code = (
        "import sys; from airflow_provider_llm import OCIModelDeployOperator, OCIDeploymentSensor, OCIDataScienceHook;"
        "sys.exit(bool({'oci', 'airflow_provider_llm._oci'} & set(sys.modules)))"
    )
    assert subprocess.run([sys.executable, "-c", code], check=False).returncode == 0
