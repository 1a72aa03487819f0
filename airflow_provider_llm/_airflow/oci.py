"""Runs the OCI tasks: translates their arguments, and waits on the worker or in the trigger."""

from __future__ import annotations

import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSensorTimeout, AirflowSkipException
from airflow.sdk import BaseOperator

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.execution import Context, airflow_errors, explained, task_run
from airflow_provider_llm._airflow.oci_notes import DEPLOYMENT_XCOM, DeploymentNote, Sighting, leave, note_shapes
from airflow_provider_llm._core.contract.errors import InputError, TransientError
from airflow_provider_llm._core.contract.settings import checked
from airflow_provider_llm._oci.candidates import how_chosen
from airflow_provider_llm._oci.client import DataScience, Json
from airflow_provider_llm._oci.deployment import Deploying
from airflow_provider_llm._oci.lifecycle import shape_and_price, state_of
from airflow_provider_llm._oci.settings import Pace, Removal, Spec
from airflow_provider_llm._oci.tags import TagOwner
from airflow_provider_llm._oci.teardown import Search, TearingDown
from airflow_provider_llm._oci.waiting import Poller, Progress, Sensing, SensorTimedOut, Steps, Wait
from airflow_provider_llm.operators.gpu import GPUShapeSelectOperator
from airflow_provider_llm.operators.oci import OCIDeploymentDeleteOperator, OCIModelDeployOperator
from airflow_provider_llm.triggers.oci import OCIDeploymentTrigger

if TYPE_CHECKING:
    from airflow_provider_llm.sensors.oci import OCIDeploymentSensor


@explained
def deploy(task: OCIModelDeployOperator, context: Context, event: Json | None) -> Json:
    spec, pace = checked(Spec, task._spec()), Pace.of(task.timeout, task.poll_interval)
    api = _api(task.conn_id)
    owner = TagOwner(task_run(context), api.compartment(task.compartment_id), api.project(task.project_id))
    steps = Deploying(api, _progress(event, pace.timeout.total_seconds()), owner, spec, partial(note_shapes, context))
    return _finish(task, context, steps, pace.poll_interval, why=how_chosen(spec), selector=_selector_of(task))


@explained
def tear_down(task: OCIDeploymentDeleteOperator, context: Context, event: Json | None) -> Json:
    pace = Pace.of(task.timeout, task.poll_interval)
    deactivate = checked(Removal, {"deactivate": task.deactivate}).deactivate
    api, progress = _api(task.conn_id), _progress(event, pace.timeout.total_seconds())
    steps = TearingDown(api, progress, task_run(context), _searches(task, context, api), deactivate=deactivate)
    return _finish(task, context, steps, pace.poll_interval)


def poke(sensor: OCIDeploymentSensor, context: Context) -> Json | None:
    with airflow_errors():
        steps = Sensing(_api(sensor.conn_id), _progress(None, sensor.timeout), sensor.deployment, sensor.target_state)
        try:
            with _noted(context, sensor.conn_id, steps):
                outcome = steps.step()
        except TransientError as error:
            outcome = Wait(why=str(error).rstrip("."))
    if isinstance(outcome, Wait):
        sensor.log.info(f"Waiting: {outcome.why}.")
        return None
    return outcome


def sense_deferred(sensor: OCIDeploymentSensor, context: Context, event: Json | None) -> Json:
    try:
        with airflow_errors():
            steps = Sensing(
                _api(sensor.conn_id), _progress(event, sensor.timeout), sensor.deployment, sensor.target_state
            )
            try:
                return _finish(sensor, context, steps, sensor.poke_interval)
            except SensorTimedOut as error:
                raise AirflowSensorTimeout(str(error)) from None
    except (AirflowSensorTimeout, AirflowFailException) as error:
        if sensor.soft_fail or sensor.never_fail:
            raise AirflowSkipException(str(error)) from None
        raise


def _api(conn_id: str) -> DataScience:
    return DataScience(AirflowAccess().connection(conn_id))


def _progress(event: Json | None, timeout: float) -> Progress:
    return Progress.model_validate(event["progress"]) if event else Progress(deadline=time.time() + timeout)


def _finish(
    task: OCIModelDeployOperator | OCIDeploymentDeleteOperator | OCIDeploymentSensor,
    context: Context,
    steps: Steps,
    interval: float,
    **choice: Any,
) -> Json:
    while True:
        with _noted(context, task.conn_id, steps, **choice):
            outcome = steps.advance()
        if not isinstance(outcome, Wait):
            return outcome
        if task.deferrable:
            wait, progress = outcome.model_dump(mode="json"), steps.progress.model_dump(mode="json")
            task.defer(
                trigger=OCIDeploymentTrigger(task.conn_id, wait, progress, interval), method_name="execute_complete"
            )
        poller = Poller(lambda: steps.api, outcome, steps.progress.deadline, interval)
        time.sleep(poller.pause())
        while not poller.is_over():
            time.sleep(poller.pause())


@contextmanager
def _noted(context: Context, conn_id: str, steps: Steps, **choice: Any) -> Iterator[None]:
    """Tells the tab what a step saw, also if the step fails."""
    try:
        yield
    finally:
        seen = [_sighting(deployment) for deployment in steps.seen.values()]
        if seen or steps.progress.refused or steps.progress.looked:
            note = DeploymentNote(
                conn_id=conn_id, seen_at=time.time(), deployments=seen, refused=steps.progress.refused, **choice
            )
            leave(context, DEPLOYMENT_XCOM, note)


def _selector_of(task: OCIModelDeployOperator) -> str | None:
    """The selector directly upstream, if there is just one and `shape` is a selector's output."""
    upstream = task.upstream_list if task.has_dag() and isinstance(task.shape, Mapping) else ()
    selectors = [each.task_id for each in upstream if _is_a(each, GPUShapeSelectOperator)]
    return selectors[0] if len(selectors) == 1 and "fallbacks" in task.shape else None


def _sighting(deployment: Json) -> Sighting:
    shape, hourly_usd = shape_and_price(deployment)
    return Sighting(id=deployment["id"], state=state_of(deployment), shape=shape, hourly_usd=hourly_usd)


def _searches(task: OCIDeploymentDeleteOperator, context: Context, api: DataScience) -> list[Search]:
    """Looks where each deploy task was told to deploy, so that the two tasks cannot disagree."""

    def search(deploy_task: Any, task_id: str | None) -> Search:
        its_compartment, its_project = _place_of(deploy_task)
        compartment_id = task.compartment_id or task.render_template(its_compartment, context)  # type: ignore[arg-type]
        project_id = task.project_id or task.render_template(its_project, context)  # type: ignore[arg-type]
        known = project_id or api.connection.extra.get("project_id")
        return Search(api.compartment(compartment_id), api.project(project_id) if known else None, task_id)

    deploy_tasks = {
        each.task_id: each for each in (task.dag.tasks if task.has_dag() else ()) if _is_a(each, OCIModelDeployOperator)
    }
    if task.deploy_task_id:
        if deploy_tasks and task.deploy_task_id not in deploy_tasks:
            raise InputError(f"deploy_task_id must be one of: {', '.join(deploy_tasks)}.")
        return [search(deploy_tasks.get(task.deploy_task_id), task.deploy_task_id)]
    if not deploy_tasks:
        return [search(None, None)]
    chosen = (
        deploy_tasks.keys() & task.upstream_task_ids
        or deploy_tasks.keys() & task.get_flat_relative_ids(upstream=True)
        or deploy_tasks.keys()
    )
    return [search(deploy_tasks[task_id], task_id) for task_id in sorted(chosen)]


def _place_of(deploy_task: Any) -> tuple[object, object]:
    """Its compartment and project, not yet rendered. A mapped task keeps its arguments apart."""
    if deploy_task is None:
        return None, None
    if isinstance(deploy_task, OCIModelDeployOperator):
        return deploy_task.compartment_id, deploy_task.project_id
    return deploy_task.partial_kwargs.get("compartment_id"), deploy_task.partial_kwargs.get("project_id")


def _is_a(task: Any, kind: type) -> bool:
    return issubclass(type(task) if isinstance(task, BaseOperator) else task.operator_class, kind)
