"""Waiting for OCI, the same on a worker and in the trigger."""

from __future__ import annotations

import logging
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from typing import Any, Literal

from airflow_provider_llm._core.contract.errors import FinalError, LLMError, TransientError
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._oci.client import Conflict, DataScience, Json, NotFound
from airflow_provider_llm._oci.ids import deployment_id
from airflow_provider_llm._oci.lifecycle import Phase, checked_state, failure_reasons, phase_of, receipt, state_of

log = logging.getLogger(__name__)

Kind = Literal["model_deployment", "model_group", "work_request"]

# Polls that fail for this long wake the task, which reads its connection again and can say what is wrong.
_MOST_FAILED_POLLS = 10


class _ResourceState(Strict):
    kind: Kind
    id: str
    state: str


class ResourceWait(Strict):
    """Over when any of `watched` leaves its state. With nothing to watch, it lasts one interval."""

    why: str
    watched: tuple[_ResourceState, ...] = ()


def wait_for(kind: Kind, *resources: Json) -> ResourceWait:
    watched = tuple(_ResourceState(kind=kind, id=each["id"], state=state_of(each)) for each in resources)
    why = ", ".join(f"{kind.replace('_', ' ')} {each.id} is {each.state}" for each in watched)
    return ResourceWait(why=why, watched=watched)


class TryState(Strict):
    """What one try remembers between steps. A new try does without it."""

    deadline: float
    faults: int = 0
    followed: str | None = None  # the deployment that this try waits for
    activated: bool = False
    refused: dict[str, str] = {}  # why each shape had no room
    handled: tuple[str, ...] = ()  # by a teardown
    looked: bool = False

    def changed(self, **fields: Any) -> TryState:
        return self.model_copy(update=fields)


class Steps(ABC):
    """Work that looks at OCI afresh at each step, so first try, wake-up, retry and clear are all alike."""

    most_faults: float = 5

    def __init__(self, api: DataScience, progress: TryState) -> None:
        self.api = api
        self.progress = progress
        self.seen: dict[str, Json] = {}  # the deployments that this work is about, by id

    @abstractmethod
    def step(self) -> Json | ResourceWait:
        """Do all that can be done now. Returns the task's result, or what to wait for."""

    @abstractmethod
    def timed_out(self, wait: ResourceWait) -> Exception: ...

    def advance(self) -> Json | ResourceWait:
        try:
            outcome = self.step()
        except (TransientError, Conflict) as error:
            self.progress = self.progress.changed(faults=self.progress.faults + 1)
            if self.progress.faults >= self.most_faults:
                raise
            outcome = ResourceWait(why=str(error).rstrip("."))
        else:
            self.progress = self.progress.changed(faults=0)
        if isinstance(outcome, ResourceWait):
            if time.time() >= self.progress.deadline:
                raise self.timed_out(outcome)
            log.info(f"Waiting: {outcome.why}.")
        return outcome


class ResourcePoller:
    """Looks for any change of state. Unlike a wait for jobs, it gives up when polls keep failing."""

    def __init__(
        self, api: Callable[[], DataScience], wait: ResourceWait, deadline: float, poll_interval: float
    ) -> None:
        self._open = api
        self._api: DataScience | None = None
        self._wait = wait
        self._deadline = deadline
        self._poll_interval = poll_interval
        self._failures = 0

    def pause(self) -> float:
        return max(0.0, min(self._poll_interval, self._deadline - time.time()))

    def is_over(self) -> bool:
        if not self._wait.watched or time.time() >= self._deadline:
            return True
        try:
            api = self._api = self._api or self._open()
            states = [state_of(api.call(f"get_{each.kind}", each.id).data) for each in self._wait.watched]
        except TransientError as error:
            log.warning(f"The state is not known just now: {error}")
            self._failures += 1
            return self._failures >= _MOST_FAILED_POLLS
        except LLMError:
            return True
        self._failures = 0
        return states != [each.state for each in self._wait.watched]


class SensorTimedOut(LLMError):
    """The deployment did not reach the state in time."""


class SensorSteps(Steps):
    def __init__(self, api: DataScience, progress: TryState, deployment: object, target_state: str) -> None:
        super().__init__(api, progress)
        self._id = deployment_id(deployment)
        self._target = checked_state(target_state)

    def step(self) -> Json | ResourceWait:
        try:
            deployment = self.api.get_deployment(self._id)
        except NotFound:
            if self._target != "DELETED":
                raise
            deployment = {"id": self._id, "lifecycleState": "DELETED"}
        self.seen[self._id] = deployment
        state = state_of(deployment)
        if state == self._target:
            return receipt(deployment)
        if self._target != "DELETED" and phase_of(deployment) in (Phase.BROKEN, Phase.LEAVING, Phase.GONE):
            reasons = failure_reasons(self.api, deployment)
            raise FinalError(f"Deployment {self._id} is {state}, so it will not become {self._target}: {reasons}.")
        return wait_for("model_deployment", deployment)

    def timed_out(self, wait: ResourceWait) -> Exception:
        return SensorTimedOut(f"The sensor's timeout has passed: {wait.why}. It is left as it is.")
