"""The steps of the OCI tasks, which wait on the worker or in the trigger."""

from __future__ import annotations

import logging
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

from airflow.providers.common.compat.sdk import AirflowSensorTimeout

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.execution import Context, airflow_errors, explained, task_run
from airflow_provider_llm._airflow.reporting import DEPLOYMENT_XCOM, leave, note_shapes
from airflow_provider_llm._core.contract.errors import TransientError
from airflow_provider_llm._core.contract.settings import checked
from airflow_provider_llm._oci.candidates import how_chosen
from airflow_provider_llm._oci.client import DataScience, Json
from airflow_provider_llm._oci.deployment import Deploying
from airflow_provider_llm._oci.notes import DeploymentNote, Sighting
from airflow_provider_llm._oci.settings import Pace, Removal, Spec
from airflow_provider_llm._oci.tags import TagOwner
from airflow_provider_llm._oci.teardown import Search, TearingDown
from airflow_provider_llm._oci.waiting import ResourcePoller, ResourceWait, SensorSteps, SensorTimedOut, Steps, TryState
from airflow_provider_llm.triggers.oci import OCIDeploymentTrigger

log = logging.getLogger(__name__)


class Waiting(NamedTuple):
    """How a task reaches OCI and waits for it. Without `defer`, it waits on the worker."""

    conn_id: str
    timeout: timedelta | float
    poll_interval: float
    defer: Callable[..., Any] | None


class DeploymentScope(NamedTuple):
    """Where a task deploys. None stands for the connection's own, and for any task."""

    compartment_id: str | None
    project_id: str | None
    task_id: str | None = None


@explained
def deploy(
    waiting: Waiting,
    context: Context,
    event: Json | None,
    given: Mapping[str, Any],
    place: DeploymentScope,
    selector: str | None,
) -> Json:
    spec, pace = checked(Spec, given), Pace.of(waiting.timeout, waiting.poll_interval)
    api = _api(waiting.conn_id)
    owner = TagOwner(task_run(context), api.compartment(place.compartment_id), api.project(place.project_id))
    steps = Deploying(api, _progress(event, pace.timeout), owner, spec, partial(note_shapes, context))
    return _finish(waiting, context, steps, pace.poll_interval, why=how_chosen(spec), selector=selector)


@explained
def tear_down(
    waiting: Waiting, context: Context, event: Json | None, places: Iterable[DeploymentScope], deactivate: bool | str
) -> Json:
    pace = Pace.of(waiting.timeout, waiting.poll_interval)
    removal = checked(Removal, {"deactivate": deactivate})
    api, progress = _api(waiting.conn_id), _progress(event, pace.timeout)
    searches = [_search(api, place) for place in places]
    steps = TearingDown(api, progress, task_run(context), searches, deactivate=removal.deactivate)
    return _finish(waiting, context, steps, pace.poll_interval)


@airflow_errors()
def poke(conn_id: str, timeout: float, context: Context, deployment: Any, target_state: str) -> Json | None:
    steps = SensorSteps(_api(conn_id), _progress(None, timeout), deployment, target_state)
    try:
        with _noted(context, conn_id, steps):
            outcome = steps.step()
    except TransientError as error:
        outcome = ResourceWait(why=str(error).rstrip("."))
    if isinstance(outcome, ResourceWait):
        log.info(f"Waiting: {outcome.why}.")
        return None
    return outcome


@airflow_errors()
def sense(waiting: Waiting, context: Context, event: Json | None, deployment: Any, target_state: str) -> Json:
    steps = SensorSteps(_api(waiting.conn_id), _progress(event, waiting.timeout), deployment, target_state)
    try:
        return _finish(waiting, context, steps, waiting.poll_interval)
    except SensorTimedOut as error:
        raise AirflowSensorTimeout(str(error)) from None


def _api(conn_id: str) -> DataScience:
    return DataScience(AirflowAccess().connection(conn_id))


def _progress(event: Json | None, timeout: timedelta | float) -> TryState:
    seconds = timeout.total_seconds() if isinstance(timeout, timedelta) else timeout
    return TryState.model_validate(event["progress"]) if event else TryState(deadline=time.time() + seconds)


def _finish(waiting: Waiting, context: Context, steps: Steps, interval: float, **choice: Any) -> Json:
    while True:
        with _noted(context, waiting.conn_id, steps, **choice):
            outcome = steps.advance()
        if not isinstance(outcome, ResourceWait):
            return outcome
        if waiting.defer:
            wait, progress = outcome.model_dump(mode="json"), steps.progress.model_dump(mode="json")
            waiting.defer(
                trigger=OCIDeploymentTrigger(waiting.conn_id, wait, progress, interval), method_name="execute_complete"
            )
        poller = ResourcePoller(lambda: steps.api, outcome, steps.progress.deadline, interval)
        time.sleep(poller.pause())
        while not poller.is_over():
            time.sleep(poller.pause())


@contextmanager
def _noted(context: Context, conn_id: str, steps: Steps, **choice: Any) -> Iterator[None]:
    """Tells the tab what a step saw, also if the step fails."""
    try:
        yield
    finally:
        seen = [Sighting.of(deployment) for deployment in steps.seen.values()]
        if seen or steps.progress.refused or steps.progress.looked:
            note = DeploymentNote(
                conn_id=conn_id, seen_at=time.time(), deployments=seen, refused=steps.progress.refused, **choice
            )
            leave(context, DEPLOYMENT_XCOM, note)


def _search(api: DataScience, place: DeploymentScope) -> Search:
    known = place.project_id or api.connection.extra.get("project_id")
    return Search(
        api.compartment(place.compartment_id), api.project(place.project_id) if known else None, place.task_id
    )
