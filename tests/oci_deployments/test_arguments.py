import inspect
import re
import subprocess
import sys

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG, BaseOperator

from airflow_provider_llm import (
    GPUShapeSelectOperator,
    OCIDataScienceHook,
    OCIDeploymentDeleteOperator,
    OCIDeploymentSensor,
    OCIModelDeployOperator,
    parse_results,
)
from airflow_provider_llm._airflow.literals import BadArgument
from airflow_provider_llm.gpu import estimate_memory
from tests.gpu.models import DENSE
from tests.harness import run_task
from tests.oci_deployments.deploying import BUCKET, IMAGE, SIZING, delete, deploy, sensor, service  # noqa: F401

DEPLOYMENT = "ocid1.datasciencemodeldeployment.oc1.iad.a"
LATER = "{{ params.value }}"
HOOK_METHODS = [member for name, member in vars(OCIDataScienceHook).items() if name[0] != "_" and callable(member)]
TASKS = [GPUShapeSelectOperator, OCIModelDeployOperator, OCIDeploymentDeleteOperator, OCIDeploymentSensor]


def select(**changes):
    return lambda: GPUShapeSelectOperator(**{"task_id": "select", "model": DENSE} | changes)


def rendered(make_task, value):
    task = make_task()
    task.render_template_fields({"params": {"value": value}})
    return task


@pytest.mark.parametrize("public", [*TASKS, OCIDataScienceHook, *HOOK_METHODS, parse_results, estimate_memory])
def test_help_explains_every_argument(public):
    parameters = inspect.signature(public.__init__ if inspect.isclass(public) else public).parameters
    assert re.findall(r":param (\w+): \S", public.__doc__) == [n for n in parameters if n not in ("self", "kwargs")]


@pytest.mark.parametrize(
    ("make_task", "message"),
    [
        (select(optimize="cheep"), "Task select: optimize"),
        (select(optimize="cheep", concurrency=LATER), "optimize"),
        (select(instance_count=0), "instance_count"),
        (select(model=7), "model must be"),
        (select(remaining_limit=3), "remaining_limit"),
        (select(conn_id="oci", compartment_id="mine"), "compartment_id must be an OCID"),
        (deploy(instance_count=0, model=LATER), "instance_count"),
        (deploy(container="vllm"), "container.image"),
        (deploy(container={"image": LATER, "kind": "vlm"}), "container.kind"),
        (deploy(container={"image": IMAGE, "flags": "--port 1"}), "--port"),
        (deploy(shape="auto"), "needs sizing"),
        (deploy(shape="auto", sizing={"model": LATER, "optimize": "cheep"}), "sizing.optimize"),
        (deploy(project_id="mine"), "project_id"),
        (deploy(timeout=0), "timeout"),
        (delete(poll_interval=-1), "poll_interval"),
        (delete(deactivate="perhaps"), "deactivate"),
        (sensor(DEPLOYMENT, target_state="READY"), "target_state"),
        (sensor("mine"), "deployment must be an OCID"),
    ],
)
def test_a_literal_that_can_never_work_is_refused_when_the_dag_is_parsed(make_task, message):
    with pytest.raises(BadArgument, match=message):
        make_task()


@pytest.mark.parametrize("kind", ["template", "output", "param"])
@pytest.mark.parametrize(
    ("make", "operator"),
    list(
        zip([select, deploy, delete, lambda **given: sensor(**{"deployment": DEPLOYMENT} | given)], TASKS, strict=True)
    ),
)
def test_every_template_field_may_be_filled_in_later(kind, make, operator):
    with DAG("later") as dag:
        later = {"template": LATER, "output": BaseOperator(task_id="up").output, "param": dag.param("value", 1)}[kind]
        for name in operator.template_fields:
            extra = {"conn_id": "oci"} if name == "compartment_id" else {}
            assert vars(make(task_id=name, **{name: later}, **extra)())[name] is later


def test_an_upstream_output_may_stand_deep_inside_an_argument():
    with DAG("later"):
        later = BaseOperator(task_id="up").output
        task = deploy(model={"source": later, "flags": {"--x": later}}, container={"image": later, "port": later})()
    assert task.upstream_task_ids == {"up"}


def test_a_template_is_checked_when_the_task_runs():
    with pytest.raises(AirflowFailException, match="optimize"):
        rendered(select(optimize=LATER), "cheep").execute({})


@pytest.mark.parametrize("unset", [None, ""])
def test_an_unset_param_is_as_if_not_given_to_the_selector(unset):
    later = dict.fromkeys(["context_length", "concurrency", "optimize", "weight_bytes", "instance_count"], LATER)
    assert rendered(select(**later), unset).execute({}) == select()().execute({})


@pytest.mark.parametrize("unset", [None, ""])
def test_an_unset_param_is_as_if_not_given_to_a_deployment(service, unset):  # noqa: F811
    plain = run_task(deploy(shape="auto", sizing=SIZING))
    later = deploy(
        model={"source": BUCKET, "gpu_count": LATER},
        container={"image": IMAGE, "port": LATER, "health_port": LATER},
        shape="auto",
        sizing=SIZING | {"concurrency": LATER},
        **dict.fromkeys(["instance_count", "bandwidth_mbps", "max_bandwidth_mbps"], LATER),
    )
    assert run_task(lambda: rendered(later, unset)) == plain


@pytest.mark.parametrize(("value", "state"), [(None, "DELETED"), (False, "DELETED"), (True, "INACTIVE")])
def test_deactivate_can_be_flipped_for_one_run(service, value, state):  # noqa: F811
    run_task(deploy())
    run_task(lambda: rendered(delete(deactivate=LATER), value))
    assert [each.state for each in service.deployments] == [state]


def test_building_these_tasks_loads_no_sdk_or_table_library():
    code = f"""
import sys, airflow.sdk
before = set(sys.modules)
import airflow_provider_llm as package
package.GPUShapeSelectOperator(task_id="a", model="Qwen/Qwen3-8B")
package.OCIModelDeployOperator(task_id="b", model="{BUCKET}", container="{IMAGE}", sizing=dict(model="a/b"))
package.OCIDeploymentDeleteOperator(task_id="c")
package.OCIDeploymentSensor(task_id="d", deployment="{DEPLOYMENT}")
assert not set("pyarrow duckdb oci huggingface_hub gguf_parser".split()) & (set(sys.modules) - before)
"""
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
