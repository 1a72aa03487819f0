"""The tags by which a later try, or the teardown, finds what a task made. OCI holds our only record."""

from __future__ import annotations

import re
import time
from dataclasses import dataclass
from datetime import datetime

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._oci.client import DataScience, Json, NotFound, TokenSpent
from airflow_provider_llm._oci.settings import TAG_PREFIX, digest

RUN = f"{TAG_PREFIX}run"
TASK = f"{TAG_PREFIX}task"
_ATTEMPT = f"{TAG_PREFIX}attempt"
SETTINGS = f"{TAG_PREFIX}settings"
SERVING = f"{TAG_PREFIX}serving"
SHAPE = f"{TAG_PREFIX}shape"  # the name, then the hourly price if it is known

_MOST_SPENT_TOKENS = 100
_SECONDS_TO_APPEAR = 120


def tag(resource: Json, name: str) -> str:
    return (resource.get("freeformTags") or {}).get(name, "")


def run_digest(task: TaskRun) -> str:
    return digest(task.dag_id, task.run_id)


def made_by(resource: Json) -> tuple[str, str]:
    """The task id and map index."""
    task_id, _, map_index = tag(resource, TASK).rpartition(" ")
    return task_id, map_index


def description_of(task: TaskRun) -> str:
    return f"Made by Airflow for {task.label}, run {task.run_id}"[:400]


def maker_of(resource: Json) -> TaskRun | None:
    """The description names the DAG and the run, and the tags vouch for it."""
    task_id, map_index = made_by(resource)
    pattern = rf"Made by Airflow for (\S+)\.{re.escape(task_id)}, run (.+)"
    named = re.fullmatch(pattern, resource.get("description") or "")
    if not named or not re.fullmatch(r"-?[0-9]+", map_index):
        return None
    task = TaskRun(dag_id=named[1], task_id=task_id, run_id=named[2], map_index=int(map_index))
    return task if run_digest(task) == tag(resource, RUN) else None


def short_task_id(task_id: str) -> str:
    return task_id if len(task_id) <= 240 else digest(task_id)  # a tag holds 256 characters


@dataclass(frozen=True)
class TagOwner:
    """One deploy task in one run, over all of its tries."""

    task: TaskRun
    compartment_id: str
    project_id: str

    @property
    def tags(self) -> dict[str, str]:
        return {RUN: run_digest(self.task), TASK: f"{short_task_id(self.task.task_id)} {self.task.map_index}"}

    def owns(self, resource: Json) -> bool:
        tagged = all(tag(resource, name) == value for name, value in self.tags.items())
        return tagged and resource.get("projectId") == self.project_id

    def find(self, api: DataScience, kind: str, settings: str | None = None) -> list[Json]:
        """Oldest first, with the deleted ones that OCI still lists."""
        listed = api.pages(f"list_{kind}s", self.compartment_id, project_id=self.project_id)
        ours = [each for each in listed if self.owns(each) and settings in (None, tag(each, SETTINGS))]
        return sorted(ours, key=lambda each: (each.get("timeCreated") or "", each["id"]))

    def create_once(
        self, api: DataScience, kind: str, body: Json, earlier: list[Json], scope: str | None = None
    ) -> Json:
        """Create under a retry token that every try works out alike, so that repeats yield one resource.

        `earlier` are its deleted forerunners, whose tokens are spent. `scope` tells apart a task's several resources.
        """
        first = 1 + max((int(tag(each, _ATTEMPT)) for each in earlier if tag(each, _ATTEMPT).isdigit()), default=0)
        for attempt in range(first, first + _MOST_SPENT_TOKENS):
            # The shape stays out of the token: two tries that pick differently must still collide.
            token = digest(self.tags, self.project_id, kind, scope, attempt)
            tags = body["freeformTags"] | self.tags | {_ATTEMPT: str(attempt)}
            placed = body | {"compartmentId": self.compartment_id, "projectId": self.project_id, "freeformTags": tags}
            try:
                made = api.call(f"create_{kind}", placed, opc_retry_token=token).data
            except TokenSpent:
                living = [each for each in self.find(api, kind, scope) if not is_deleted(each)]
                if living:
                    return living[0]
                continue
            # A token that is used again brings back the first reply, even if its resource has since been deleted.
            try:
                made = api.call(f"get_{kind}", made["id"]).data
            except NotFound:
                if not is_old(made):
                    return made
                continue
            if not is_deleted(made):
                return made
        raise LLMError(f"OCI refused {_MOST_SPENT_TOKENS} retry tokens in a row. Start a new run.")


def is_deleted(resource: Json) -> bool:
    return resource.get("lifecycleState") in ("DELETING", "DELETED")


def is_old(resource: Json) -> bool:
    """A new resource may not be readable yet. An old one that is not readable is gone."""
    created = resource.get("timeCreated")
    return bool(created) and time.time() - datetime.fromisoformat(str(created)).timestamp() > _SECONDS_TO_APPEAR
