"""Brings a task to exactly one active deployment, from whatever earlier tries left."""

from __future__ import annotations

import logging
from contextlib import suppress
from functools import cached_property
from typing import TYPE_CHECKING, NamedTuple

from airflow_provider_llm._core.contract.errors import LLMError, TransientError
from airflow_provider_llm._oci import payloads
from airflow_provider_llm._oci.candidates import named_candidates, selected_candidates
from airflow_provider_llm._oci.client import Conflict, DataScience, Json, NoRoom, NotFound, is_out_of_capacity
from airflow_provider_llm._oci.lifecycle import (
    Phase,
    failure_reasons,
    phase_of,
    receipt,
    shape_and_price,
    state_of,
    work_requests,
)
from airflow_provider_llm._oci.settings import BucketPath, Candidate, Spec, digest
from airflow_provider_llm._oci.tags import SERVING, SETTINGS, SHAPE, TagOwner, description_of, is_deleted, tag
from airflow_provider_llm._oci.waiting import ResourceWait, Steps, TryState, wait_for

if TYPE_CHECKING:
    from airflow_provider_llm.gpu._selection import Explain

log = logging.getLogger(__name__)

_KIND = "model_deployment"

_REGISTRATION_FAILURES = ("FAILED", "PARTIALLY_SUCCEEDED", "CANCELING", "CANCELED")


class Deploying(Steps):
    def __init__(
        self, api: DataScience, progress: TryState, owner: TagOwner, spec: Spec, explain: Explain | None = None
    ) -> None:
        super().__init__(api, progress)
        self._owner = owner
        self._spec = spec
        self._explain = explain
        self._named = named_candidates(spec)
        payloads.check_before_any_call(spec, self._named)

    def step(self) -> Json | ResourceWait:
        ours = self._ours()
        self.seen = {each["id"]: each for each in ours if state_of(each) != "DELETED"}
        living = [each for each in ours if not is_deleted(each)]
        keeper = next(filter(self._suits, living), None)
        if self.progress.followed and not keeper:
            self._account_for_loss(ours)
        unwanted = [each for each in living if each is not keeper]
        if unwanted:
            log.info(f"Removing what was deployed twice or with other settings: {[each['id'] for each in unwanted]}")
            return self._remove(*unwanted)
        if keeper:
            return self._follow(keeper)
        # One that is being deleted still counts against the tenancy's limit.
        leaving = [each for each in ours if phase_of(each) is Phase.LEAVING]
        return wait_for("model_deployment", *leaving) if leaving else self._create(ours)

    def timed_out(self, wait: ResourceWait) -> Exception:
        return LLMError(
            f"Timed out: {wait.why}. Nothing was removed: the next try reattaches, and the teardown deletes it."
        )

    def _suits(self, deployment: Json) -> bool:
        """Templates are rendered again at each wake-up, so a try keeps its deployment even if they now differ."""
        return deployment["id"] == self.progress.followed or tag(deployment, SETTINGS) == self._spec.settings_digest

    def _ours(self) -> list[Json]:
        ours, followed = self._owner.find(self.api, _KIND), self.progress.followed
        if followed:
            # A listing may lag behind the resource itself.
            with suppress(NotFound):
                fresh = self.api.get_deployment(followed)
                ours = list(({each["id"]: each for each in ours} | {followed: fresh}).values())
        return ours

    def _follow(self, deployment: Json) -> Json | ResourceWait:
        self.seen[deployment["id"]] = deployment
        if deployment["id"] != self.progress.followed:
            self.progress = self.progress.changed(followed=deployment["id"], activated=False)
            log.info(f"Deployment {deployment['id']} is on {shape_and_price(deployment)[0]}.")
        phase = phase_of(deployment)
        if phase is Phase.READY:
            return receipt(deployment) | {"models": self._spec.served_names}
        if phase is Phase.BROKEN:
            return self._failed(deployment, failure_reasons(self.api, self.api.get_deployment(deployment["id"])))
        if phase is Phase.STOPPED:
            return self._activate(deployment)
        return wait_for("model_deployment", deployment)

    def _activate(self, deployment: Json) -> ResourceWait:
        """A teardown deactivated it, and the task was then cleared."""
        if not self.progress.activated:
            try:
                self.api.call("activate_model_deployment", deployment["id"])
            except NoRoom as error:
                self._refuse(shape_and_price(deployment)[0], str(error))
                return self._remove(deployment)
            self.progress = self.progress.changed(activated=True)
        elif [state_of(request) for request in work_requests(self.api, deployment)[:1]] == ["FAILED"]:
            return self._failed(deployment, failure_reasons(self.api, deployment))
        return ResourceWait(why=f"deployment {deployment['id']} is being activated")

    def _failed(self, deployment: Json, reasons: str) -> ResourceWait:
        if is_out_of_capacity(reasons):
            self._refuse(shape_and_price(deployment)[0], reasons)
            return self._remove(deployment)
        try:
            self._remove(deployment)
            fate = "It is being deleted, and another try deploys afresh."
        except LLMError as error:
            fate = f"It is still there, for the teardown to delete. {error}"
        raise LLMError(f"Deployment {deployment['id']} is {state_of(deployment)}: {reasons}. {fate}")

    def _account_for_loss(self, ours: list[Json]) -> None:
        """Someone else removed it. Unless an overlapping try did so for lack of room, nobody wants another."""
        lost = next((each for each in ours if each["id"] == self.progress.followed), None)
        if not lost:
            raise TransientError(f"OCI does not show deployment {self.progress.followed}.")
        reasons = failure_reasons(self.api, lost)
        if not is_out_of_capacity(reasons):
            raise LLMError(f"Deployment {self.progress.followed} was deleted while this task waited for it.")
        self._refuse(shape_and_price(lost)[0], reasons)

    def _refuse(self, shape: str | None, reason: str) -> None:
        log.warning(f"No room on {shape}: {reason}")
        refused = self.progress.refused | {str(shape): reason.rstrip(".")}
        self.progress = self.progress.changed(refused=refused, followed=None)

    def _remove(self, *deployments: Json) -> ResourceWait:
        for deployment in deployments:
            with suppress(NotFound, Conflict):  # one that is busy is asked again at the next step
                self.api.call("delete_model_deployment", deployment["id"])
        return ResourceWait(why=f"deleting {', '.join(deployment['id'] for deployment in deployments)}")

    @cached_property
    def _candidates(self) -> list[Candidate]:
        """Chosen only when a deployment must be made: a running one uses up the very limit that it needed."""
        candidates = self._named or selected_candidates(self._spec, self.api, self._owner.compartment_id, self._explain)
        payloads.check_before_any_call(self._spec, candidates)
        return candidates

    def _create(self, earlier: list[Json]) -> Json | ResourceWait:
        refused = {shape.lower() for shape in self.progress.refused}
        untried = [candidate for candidate in self._candidates if candidate.shape.lower() not in refused]
        for candidate in untried:
            entries = register(self.api, self._owner, self._spec, candidate)
            if isinstance(entries, ResourceWait):
                return entries
            try:
                deployment = self._owner.create_once(self.api, _KIND, self._body(candidate, entries), earlier)
            except NoRoom as error:
                self._refuse(candidate.shape, str(error))
                continue
            return self._follow(deployment)
        tried = " ".join(f"{shape}: {reason}." for shape, reason in self.progress.refused.items())
        raise LLMError(f"No shape has room. Nothing is running, and another try starts from the first shape. {tried}")

    def _body(self, candidate: Candidate, entries: Entries) -> Json:
        spec, task = self._spec, self._owner.task
        price = "" if candidate.hourly_usd is None else f" {candidate.hourly_usd:.4f}"
        tags = {SETTINGS: spec.settings_digest, SERVING: spec.serving_digest, SHAPE: candidate.shape + price}
        return {
            "displayName": spec.display_name or task.label[:255],
            "description": description_of(task),
            "freeformTags": spec.tags | tags,
            **payloads.deployment_details(spec, candidate, *entries),
        }


class Entries(NamedTuple):
    model_ids: dict[str, str]
    group_id: str | None


def register(api: DataScience, owner: TagOwner, spec: Spec, candidate: Candidate) -> Entries | ResourceWait:
    """Safe to repeat. Each run registers anew, because a reference pins the versions of the objects that it saw."""
    model_ids, pending = {}, []
    for source, bucket in {weights.source: weights.bucket for weights in spec.weights}.items():
        model_ids[source] = source
        if bucket:
            model = _entry(api, owner, "model", {"displayName": source[-255:]}, digest(source))
            model_ids[source] = model["id"]
            request = _reference(api, model, bucket)
            pending += [request] if state_of(request) != "SUCCEEDED" else []
    if pending:
        return wait_for("work_request", *pending)
    if not spec.is_group:
        return Entries(model_ids, None)

    details = payloads.group_details(spec, candidate, model_ids) | {"displayName": owner.task.label[:255]}
    group = _entry(api, owner, "model_group", details, digest(details))
    if phase_of(group) in (Phase.BROKEN, Phase.STOPPED):
        raise _discard(api, "model_group", group)
    return Entries(model_ids, group["id"]) if phase_of(group) is Phase.READY else wait_for("model_group", group)


def _entry(api: DataScience, owner: TagOwner, kind: str, body: Json, settings: str) -> Json:
    found = owner.find(api, kind, settings)
    living = [entry for entry in found if not is_deleted(entry)]
    if living:
        return living[0]
    return owner.create_once(api, kind, body | {"freeformTags": {SETTINGS: settings}}, found, settings)


def _reference(api: DataScience, model: Json, bucket: BucketPath) -> Json:
    """The work request that ties the model to its files."""
    requests = [each for each in work_requests(api, model) if each.get("operationType") == "REGISTER_MODEL_ARTIFACT"]
    if requests:
        request = requests[0]
    else:
        log.info(f"Registering {model['displayName']} as {model['id']}.")
        details = payloads.reference_details(bucket)
        reply = api.call("register_model_artifact_reference", details, model["id"], opc_retry_token=digest(model["id"]))
        request = api.call("get_work_request", reply.headers["opc-work-request-id"]).data
    if state_of(request) in _REGISTRATION_FAILURES:
        raise _discard(api, "model", model, " The bucket must be versioned, and readable by Data Science.")
    return request


def _discard(api: DataScience, kind: str, entry: Json, advice: str = "") -> LLMError:
    """Removes an entry that failed, so that the next try starts clean."""
    reasons = failure_reasons(api, entry)
    with suppress(NotFound):
        api.call(f"delete_{kind}", entry["id"])
    return LLMError(f"{entry.get('displayName')} could not be put in the catalogue: {reasons}.{advice}")
