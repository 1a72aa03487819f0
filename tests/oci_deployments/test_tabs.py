"""The OCI tasks' tabs, from the XComs that the tasks leave."""

import json

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException
from airflow.sdk import DAG
from airflow.serialization.serialized_objects import LazyDeserializedDAG

from airflow_provider_llm import GPUShapeSelectOperator, OCIDataScienceHook, OCIModelDeployOperator
from airflow_provider_llm._ui import gpus as deployments
from airflow_provider_llm._ui import running
from airflow_provider_llm._ui.gpus import GPUTask, cards_of
from airflow_provider_llm._ui.rendering import render
from tests.harness import TaskInstance, execute, run_task
from tests.oci_deployments.deploying import BUCKET, IMAGE, SHAPES, SIZING, delete, deploy, sensor, service  # noqa: F401

pytestmark = pytest.mark.usefixtures("service")
OWN = running.Scope("oci_data_science_default", None, None)


class Run:
    def __init__(self):
        self.instances = {}

    def do(self, make, how=run_task):
        task_id = make().task_id
        return how(make, self.instances.setdefault(task_id, TaskInstance(task_id)))

    @property
    def tasks(self):
        deployments._ask.cache_clear()
        return [GPUTask.of(ti.dag_id, ti.run_id, ti.task_id, -1, ti.xcoms) for ti in self.instances.values()]

    def billed(self, **declared):
        running._list.cache_clear()
        return running.billed_now(self.tasks, declared).deployments

    def tab(self, task_id=None):
        return render("gpus.html", gpus=cards_of(self.tasks, task_id))

    def assert_shows(self, task_id, *texts):
        html = self.tab(task_id)
        assert [text for text in texts if text not in html] == [], html


@pytest.fixture
def run(monkeypatch):
    monkeypatch.setattr(deployments, "WAIT_SECONDS", 60)
    return Run()


def select(**changes):
    return lambda: GPUShapeSelectOperator(task_id="select", **SIZING | changes)


def test_each_tab_has_the_shape_its_reason_its_price_and_the_state(run):
    choice = run.do(select())
    facts = (f"<dd>{choice['shape']}</dd>", f"<dd>${choice['hourly_usd']:.2f}</dd>", "It is the cheapest")
    run.assert_shows("select", *facts, "among those with a known price")

    def deploy_after_select():
        with DAG("support_tickets"):
            return select()() >> deploy(shape=choice, deferrable=True)()

    made = run.do(deploy_after_select)
    run.do(sensor(made))
    for task_id in ("select", "deploy", "wait"):
        run.assert_shows(task_id, *facts, "still running, and is billed")
    assert [each.id for each in run.billed()] == [made["id"]]

    run.do(delete(deferrable=True))
    for task_id in ("select", "deploy", "wait", "delete", None):
        run.assert_shows(task_id, *facts, ">deleted<", "is not billed")
    assert (run.tab().count("<h2>"), run.billed()) == (1, [])


def test_a_deployment_that_was_stopped_in_the_console_is_not_called_running(run):
    made = run.do(deploy())
    run.assert_shows("deploy", "The task was given this shape", ">running<")
    OCIDataScienceHook().deactivate_deployment(made)
    run_task(sensor(made, target_state="INACTIVE"))
    run.assert_shows("deploy", ">deactivated<")
    assert run.billed() == []


def test_a_deployment_that_was_activated_from_outside_is_listed(run):
    made = run.do(deploy())
    run.do(delete(deactivate=True))
    assert run.billed() == []
    OCIDataScienceHook().activate_deployment(made)
    run_task(sensor(made))
    assert [(each.id, each.state) for each in run.billed()] == [(made["id"], "ACTIVE")]


def test_a_deployment_whose_run_was_deleted_is_listed_under_its_own_dag_only(run, service):  # noqa: F811
    service.add_deployment()
    made = run.do(deploy(instance_count=2))
    ti = run.instances.pop("deploy")
    [found] = run.billed(**{ti.dag_id: {OWN}})
    assert (found.id, found.instances, found.hourly_usd) == (made["id"], 2, made["hourly_usd"])
    assert (found.task.dag_id, found.task.run_id, found.task.task_id) == (ti.dag_id, ti.run_id, "deploy")
    assert run.billed(another={OWN}) == []


def test_a_listing_that_fails_is_not_taken_for_an_empty_one(run):
    assert running.billed_now([], {"dag": {OWN._replace(conn_id="absent")}}) == ([], ["dag"])


def test_a_dags_definition_says_where_it_deploys():
    compartment = "ocid1.compartment.oc1..other"
    with DAG("gpus", params={"conn": "usual"}, default_args={"project_id": "{{ params.project }}"}) as dag:
        deploy()()
        deploy(task_id="templated", conn_id="{{ params.conn }}")()
        mapped = {"container": IMAGE, "shape": SHAPES[0], "conn_id": "second", "compartment_id": compartment}
        OCIModelDeployOperator.partial(task_id="many", **mapped).expand(model=[BUCKET])
        OCIModelDeployOperator.partial(task_id="plain", container=IMAGE, compartment_id=compartment).expand(
            model=[BUCKET]
        )
        delete(conn_id="third")()
    assert set(running.scopes_in(LazyDeserializedDAG.from_dag(dag).data)) == {
        OWN,
        ("usual", None, None),
        (running.ANY_CONNECTION, None, None),
        ("second", compartment, None),
        (OWN.conn_id, compartment, None),
    }


def test_the_shape_that_runs_is_the_one_explained_with_its_instances(run, service):  # noqa: F811
    choice = run.do(select(instance_count=2))
    service.out_of_capacity = {choice["shape"]}

    def deploy_after_select():
        with DAG("support_tickets"):
            return select()() >> deploy(shape=choice, instance_count=2)()

    made = run.do(deploy_after_select)
    assert made["shape"] != choice["shape"]
    for task_id in ("select", "deploy"):
        run.assert_shows(task_id, f"Why {made['shape']}:", f"no room on {choice['shape']}", "Instances</dt><dd>2<")
        assert "It is the cheapest" not in run.tab(task_id)


def test_when_oci_cannot_be_asked_the_last_sighting_is_called_that(run, monkeypatch):
    run.do(deploy())
    monkeypatch.setenv("AIRFLOW_CONN_OCI_DATA_SCIENCE_DEFAULT", json.dumps({"conn_type": "oci_data_science"}))
    run.assert_shows("deploy", "as last seen", ">running<", "cannot ask OCI")
    assert "is billed" not in run.tab("deploy")


def test_a_deferred_deploy_that_chose_for_itself_says_why(run, service):  # noqa: F811
    service.provision_seconds = 60
    run.do(deploy(shape="auto", sizing=SIZING | {"optimize": "performance"}, deferrable=True), execute)
    run.assert_shows("deploy", "It is the fastest", "The shapes that were compared", ">starting<")


def test_shapes_with_no_room_are_named(run, service):  # noqa: F811
    service.limits["ds-gpu-a10-count"] = 0
    with pytest.raises(AirflowException, match="No shape has room"):
        run.do(deploy(shape=SHAPES[:2]))
    run.assert_shows("deploy", "has no deployment", *(f"no room on {shape}" for shape in SHAPES[:2]))
    run.do(delete())
    run.assert_shows("delete", "found no deployment")


def test_a_deploy_that_fails_before_it_sees_a_shape_leaves_its_reason(run):
    with pytest.raises(AirflowFailException):
        run.do(deploy(conn_id="absent"))
    assert "absent" in run.instances["deploy"].xcoms["llm_note"]["text"]


def test_a_selector_that_finds_nothing_says_why(run):
    with pytest.raises(AirflowFailException):
        run.do(select(weight_bytes=10**13))
    run.assert_shows("select", "No shape fits", "What would help", SHAPES[0])


def test_a_changed_xcom_stays_text(run):
    run.do(select())
    xcoms = run.instances["select"].xcoms
    xcoms["llm_shape"] |= {"shape": "<i>", "why": "<i>", "remarks": ["<i>"], "table": [["<i>"] * 20, []]}
    assert ("<i>" in run.tab("select"), "&lt;i&gt;" in run.tab("select")) == (False, True)
    xcoms["llm_shape"] = [1]
    run.assert_shows("select", "XCom was changed")
