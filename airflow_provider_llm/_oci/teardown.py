"""Removes what a run's deploy tasks made, found by its tags alone."""

from __future__ import annotations

import logging
import math
from collections.abc import Sequence
from dataclasses import dataclass

from airflow_provider_llm._core.contract.errors import AccessError, LLMError
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._oci.client import Conflict, DataScience, Json, NotFound
from airflow_provider_llm._oci.lifecycle import Phase, failure_reasons, phase_of, state_of
from airflow_provider_llm._oci.tags import RUN, is_deleted, made_by, run_digest, short_task_id, tag
from airflow_provider_llm._oci.waiting import ResourceWait, Steps, TryState, wait_for

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Search:
    """Where to look, and for whose resources. None stands for any."""

    compartment_id: str
    project_id: str | None
    task_id: str | None


class TearingDown(Steps):
    most_faults = math.inf  # giving up early would leave GPUs billing

    def __init__(
        self, api: DataScience, progress: TryState, task: TaskRun, searches: Sequence[Search], *, deactivate: bool
    ) -> None:
        super().__init__(api, progress)
        self._task = task
        self._searches = searches
        self._deactivate = deactivate

    def step(self) -> Json | ResourceWait:
        found = {each["id"]: each for each in self._find("model_deployment")}
        # OCI stops listing a deployment some time after it is deleted.
        self.seen = {id_: {"id": id_, "lifecycleState": "DELETED"} for id_ in self.progress.handled} | found
        remaining = [each for each in found.values() if not self._is_done(each)]
        if remaining:
            handled = dict.fromkeys([*self.progress.handled, *(each["id"] for each in remaining)])
            self.progress = self.progress.changed(handled=tuple(handled))
            return self._stop_all(remaining)
        if not self.progress.handled and not self.progress.looked:
            self.progress = self.progress.changed(looked=True)
            return ResourceWait(why="nothing is running, but a create that was cut off may yet appear")
        if not self._deactivate:
            self._clean_up_catalogue()
        verb = "deactivated" if self._deactivate else "deleted"
        log.info(f"This run has nothing running. Now {verb}: {', '.join(self.progress.handled) or 'nothing'}.")
        return {"format_version": 1, verb: list(self.progress.handled)}

    def timed_out(self, wait: ResourceWait) -> Exception:
        return LLMError(f"Timed out: {wait.why}. It may still be billed. Clear this task, or use OCI's console.")

    def _is_done(self, deployment: Json) -> bool:
        idle = ("INACTIVE", "FAILED") if self._deactivate else ()
        return state_of(deployment) in ("DELETED", *idle)

    def _stop_all(self, deployments: list[Json]) -> ResourceWait:
        """One that cannot be stopped must not spare the others."""
        notes, errors = [], []
        for deployment in deployments:
            try:
                notes.append(self._stop(deployment))
            except LLMError as error:
                errors.append(error)
        if errors:
            raise errors[0]
        return (
            ResourceWait(why="; ".join(filter(None, notes)))
            if any(notes)
            else wait_for("model_deployment", *deployments)
        )

    def _stop(self, deployment: Json) -> str | None:
        """Returns what to look at again after one interval, or None if only a change of state is awaited."""
        id_, phase = deployment["id"], phase_of(deployment)
        if phase is Phase.LEAVING or (self._deactivate and phase is Phase.CHANGING):
            return None
        note = f"deployment {id_} is {state_of(deployment)}"
        try:
            self.api.call("deactivate_model_deployment" if self._deactivate else "delete_model_deployment", id_)
        except Conflict:
            if phase is Phase.CHANGING:
                return None
        except NotFound as error:
            if self._exists(id_):  # OCI says the same when a policy forbids the call
                raise AccessError(f"{error} The {note}, and may still be billed.") from None
        return f"{note} ({failure_reasons(self.api, deployment)})" if phase is Phase.BROKEN else note

    def _exists(self, id_: str) -> bool:
        try:
            return not is_deleted(self.api.get_deployment(id_))
        except NotFound:
            return False

    def _clean_up_catalogue(self) -> None:
        """Entries cost next to nothing, so one that stays is only worth a warning. Buckets are never touched."""
        for kind in ("model_group", "model"):
            try:
                for entry in self._find(kind):
                    if not is_deleted(entry):
                        self.api.call(f"delete_{kind}", entry["id"])
            except LLMError as error:
                log.warning(f"Any {kind.replace('_', ' ')} that this run registered may remain. {error}")

    def _find(self, kind: str) -> list[Json]:
        found = {}
        for compartment_id in dict.fromkeys(search.compartment_id for search in self._searches):
            for resource in self.api.pages(f"list_{kind}s", compartment_id):
                if self._is_ours(resource, compartment_id):
                    found[resource["id"]] = resource
        return list(found.values())

    def _is_ours(self, resource: Json, compartment_id: str) -> bool:
        task_id, map_index = made_by(resource)
        if tag(resource, RUN) != run_digest(self._task):
            return False
        # In a mapped task group, each teardown answers for the deployment of its own index.
        if self._task.map_index >= 0 and map_index not in ("-1", str(self._task.map_index)):
            return False
        searches = [
            search
            for search in self._searches
            if search.compartment_id == compartment_id and task_id == short_task_id(search.task_id or task_id)
        ]
        # Another Airflow can have the same DAG and run ids. Its project tells it apart.
        in_project = any(search.project_id in (None, resource.get("projectId")) for search in searches)
        if searches and not in_project and not is_deleted(resource):
            log.warning(f"{resource['id']} has this run's tags but is in another project, so it is left alone.")
        return in_project
