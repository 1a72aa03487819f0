"""What all Data Science resources share: ids, pages, retry tokens and work requests."""

import secrets
import time
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from datetime import UTC, datetime

from werkzeug import Request, Response

from airflow_provider_llm.testing._calls import Json, ServiceError
from airflow_provider_llm.testing._oci.rules import (
    USER,
    check_ocid,
    check_payload,
    find,
    gpu_count,
    invalid,
    objects,
    only_fields_of,
)
from airflow_provider_llm.testing._server import json_body, json_response

REGION = "us-ashburn-1"
COMPARTMENT = "ocid1.compartment.oc1..standin"
PROJECT = "ocid1.datascienceproject.oc1.iad.standin"

# The SDK's name for each resource, and the resource's name in an OCID.
_OCID_KINDS = {
    "ComputeTarget": "datasciencecomputetarget",
    "Model": "datasciencemodel",
    "ModelDeployment": "datasciencemodeldeployment",
    "ModelGroup": "datasciencemodelgroup",
    "WorkRequest": "datascienceworkrequest",
}
_FILTERS = ("compartmentId", "id", "projectId", "displayName", "lifecycleState", "createdBy", "operationType", "status")

STATES = ("CREATING", "ACTIVE", "UPDATING", "INACTIVE", "NEEDS_ATTENTION", "FAILED", "DELETING", "DELETED")
_NOT_BILLED = ("INACTIVE", "FAILED", "DELETED")
# For each action: the states that allow it, the state while it lasts, and the state that it leads to.
_ACTIONS = {
    "create": (("CREATING",), "CREATING", "ACTIVE"),
    "activate": (("INACTIVE",), "UPDATING", "ACTIVE"),
    "deactivate": (("ACTIVE", "NEEDS_ATTENTION"), "UPDATING", "INACTIVE"),
    "delete": (("CREATING", "ACTIVE", "INACTIVE", "NEEDS_ATTENTION", "FAILED"), "DELETING", "DELETED"),
}


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="milliseconds").replace("+00:00", "Z")


def not_found() -> ServiceError:
    return ServiceError(404, "Authorization failed or requested resource not found.")


def compartment_of(request: Request) -> str:
    check_ocid("compartmentId", request.args.get("compartmentId", ""))
    return request.args["compartmentId"]


def page(request: Request, items: list[Json], page_size: int) -> Response:
    start, limit = request.args.get("page", "0"), request.args.get("limit", "100")
    if not start.isdecimal() or not limit.isdecimal() or int(limit) < 1:
        raise invalid("page or limit is not valid.")
    end = int(start) + min(int(limit), page_size)
    return json_response(items[int(start) : end], headers={"opc-next-page": str(end)} if end < len(items) else None)


class Store:
    """Resources as the API describes them. The caller holds the stand-in's lock."""

    def __init__(self) -> None:
        self.resources: dict[str, dict[str, Json]] = {kind: {} for kind in _OCID_KINDS}
        self.work_entries: dict[str, dict[str, list[Json]]] = {}
        self._tokens: dict[tuple[str, str], tuple[Json, dict[str, str]]] = {}

    def add(self, kind: str, fields: Json) -> Json:
        ocid = f"ocid1.{_OCID_KINDS[kind]}.oc1.iad.{secrets.token_hex(30)}"
        usual = {"compartmentId": COMPARTMENT, "projectId": PROJECT, "displayName": f"{kind}-{ocid[-8:]}"}
        usual |= {"lifecycleState": "ACTIVE", "timeCreated": now(), "createdBy": USER}
        given = {key: value for key, value in fields.items() if value is not None}
        resource = only_fields_of(kind, {"id": ocid, "freeformTags": {}, **usual, **given})
        self.resources[kind][ocid] = resource
        return resource

    def get(self, kind: str, ocid: str) -> Json:
        if ocid not in self.resources[kind]:
            raise not_found()
        return self.resources[kind][ocid]

    def get_active(self, kind: str, ocid: str) -> Json:
        resource = self.get(kind, ocid)
        if resource["lifecycleState"] != "ACTIVE":
            raise not_found()
        return resource

    def summaries(self, kind: str, request: Request) -> list[Json]:
        """What a list call finds, newest first unless it asks otherwise."""
        compartment_of(request)
        wanted = {key: request.args[key] for key in _FILTERS if key in request.args}
        found: Iterable[Json] = self.resources[kind].values()
        if related := request.args.get("resourceId"):
            found = [work for work in found if work["resources"][0]["identifier"] == related]
        listed = [only_fields_of(f"{kind}Summary", item) for item in found if wanted.items() <= item.items()]
        by_name = request.args.get("sortBy") == "displayName"
        if by_name:
            listed.sort(key=lambda item: item["displayName"])
        return listed if request.args.get("sortOrder", "ASC" if by_name else "DESC") == "ASC" else listed[::-1]

    def once(self, request: Request, act: Callable[[], tuple[Json, dict[str, str]]]) -> tuple[Json, dict[str, str]]:
        """The resource and headers that `act` gives, or that it gave when this retry token was first sent."""
        token = request.headers.get("opc-retry-token")
        if token is None:
            return act()
        if not 1 <= len(token) <= 64:
            raise invalid("opc-retry-token must have 1 to 64 characters.")
        key = (request.path, token)
        if key not in self._tokens:
            self._tokens[key] = act()
        elif self._tokens[key][0]["lifecycleState"] in ("DELETING", "DELETED"):
            raise ServiceError(409, "What this retry token created has since been deleted.", "InvalidatedRetryToken")
        return self._tokens[key]

    def begin_work(self, operation: str, entity: str, resource: Json) -> Json:
        affected = {"actionType": "IN_PROGRESS", "entityType": entity, "identifier": resource["id"]}
        fields = {"operationType": operation, "compartmentId": resource["compartmentId"], "resources": [affected]}
        work = self.add("WorkRequest", {**fields, "status": "IN_PROGRESS", "percentComplete": 0, "timeAccepted": now()})
        self.work_entries[work["id"]] = {"errors": [], "logs": [{"message": "Work started.", "timestamp": now()}]}
        return work

    def end_work(self, work: Json, status: str = "SUCCEEDED", error: str = "") -> None:
        work.update(status=status, percentComplete=100, timeFinished=now())
        done = {"CREATE": "CREATED", "DELETE": "DELETED"}.get(work["operationType"].rpartition("_")[2], "UPDATED")
        work["resources"][0]["actionType"] = done if status == "SUCCEEDED" else "RELATED"
        entries = self.work_entries[work["id"]]
        entries["logs"].append({"message": f"Work ended: {status}.", "timestamp": now()})
        if error:
            entries["errors"].append({"code": "InternalError", "message": error, "timestamp": now()})


def work_header(work: Json) -> dict[str, str]:
    return {"opc-work-request-id": work["id"]}


class Catalogue:
    def __init__(self, store: Store) -> None:
        self._store = store
        # By model or group: the uploaded bytes, or the references that were registered.
        self.artifacts: dict[str, bytes | list[Json]] = {}

    def add_ready_model(self) -> str:
        ocid: str = self._store.add("Model", {"isModelByReference": False})["id"]
        self.artifacts[ocid] = b"weights"
        return ocid

    def require_deployable(self, ocid: str) -> None:
        self._store.get_active("Model", ocid)
        if ocid not in self.artifacts:
            raise invalid(f"The model {ocid} has no artifact.")

    def create_model(self, request: Request) -> Response:
        body = json_body(request)
        check_payload(body, "CreateModelDetails")
        model, _ = self._store.once(request, lambda: (self._store.add("Model", body), {}))
        return json_response(model)

    def create_group(self, request: Request) -> Response:
        body = json_body(request)
        check_payload(body, "CreateBaseModelGroupDetails")
        if body["createType"] != "CREATE":
            raise invalid("The stand-in does not clone model groups.")

        def create() -> tuple[Json, dict[str, str]]:
            members = [part["modelId"] for part in objects(body) if "modelId" in part]
            for member in members:
                self.require_deployable(member)
            if (base := find(body, "baseModelId")) and base not in members:
                raise invalid("baseModelId must be a member of the group.")
            group = self._store.add("ModelGroup", body)
            return group, self._finished_work("MODEL_GROUP_CREATE", "model-group", group)

        group, headers = self._store.once(request, create)
        return json_response(group, 201, headers)

    def delete(self, request: Request, kind: str, ocid: str) -> Response:
        resource = self._store.get_active(kind, ocid)
        for user in (*self._store.resources["ModelDeployment"].values(), *self._store.resources["ModelGroup"].values()):
            uses = any(ocid in (part.get("modelId"), part.get("modelGroupId")) for part in objects(user))
            if uses and user["lifecycleState"] != "DELETED":
                raise ServiceError(409, f"{ocid} is in use by {user['id']}.", "Conflict")
        resource["lifecycleState"] = "DELETED"
        if kind == "Model":
            return Response(status=204)
        return Response(status=202, headers=self._finished_work("MODEL_GROUP_DELETE", "model-group", resource))

    def upload(self, request: Request, kind: str, ocid: str) -> Response:
        resource = self._store.get_active(kind, ocid)

        def keep() -> tuple[Json, dict[str, str]]:
            if not request.get_data():
                raise invalid("The artifact is empty.")
            self._keep(ocid, request.get_data())
            return resource, {}

        self._store.once(request, keep)
        return Response(status=204)

    def register(self, request: Request, ocid: str) -> Response:
        model, body = self._store.get_active("Model", ocid), json_body(request)
        check_payload(body, "RegisterModelArtifactReferenceDetails")

        def keep() -> tuple[Json, dict[str, str]]:
            if not body["modelArtifactReferences"]:
                raise invalid("modelArtifactReferences is empty.")
            self._keep(ocid, body["modelArtifactReferences"])
            model["isModelByReference"] = True
            return model, self._finished_work("REGISTER_MODEL_ARTIFACT", "model", model)

        return Response(status=202, headers=self._store.once(request, keep)[1])

    def head(self, request: Request, kind: str, ocid: str) -> Response:
        self._store.get_active(kind, ocid)
        if ocid not in self.artifacts:
            raise not_found()
        artifact = self.artifacts[ocid]
        return Response(artifact) if isinstance(artifact, bytes) else json_response(artifact)

    def _keep(self, ocid: str, artifact: bytes | list[Json]) -> None:
        if ocid in self.artifacts:
            raise ServiceError(409, f"{ocid} already has an artifact.", "Conflict")
        self.artifacts[ocid] = artifact

    def _finished_work(self, operation: str, entity: str, resource: Json) -> dict[str, str]:
        work = self._store.begin_work(operation, entity, resource)
        self._store.end_work(work)
        return work_header(work)


@dataclass
class _Change:
    work: Json
    leads_to: str
    began: float
    failure: str | None


class Deployment:
    """`details` is the deployment as the API returns it."""

    def __init__(self, store: Store, details: Json, shape: str) -> None:
        self.details = details
        self.shape = shape
        self._store = store
        self._change: _Change | None = None

    def __repr__(self) -> str:
        return f"<Deployment {self.details['displayName']} on {self.shape}: {self.state}>"

    @property
    def id(self) -> str:
        return self.details["id"]

    @property
    def state(self) -> str:
        return self.details["lifecycleState"]

    @property
    def tags(self) -> dict[str, str]:
        return self.details["freeformTags"]

    @property
    def billing(self) -> bool:
        return self.state not in _NOT_BILLED

    @property
    def gpus(self) -> int:
        return gpus_needed(self.details, self.shape)

    def begin(self, action: str, failure: str | None = None) -> Json:
        """Start an action and return its work request."""
        allowed, meanwhile, leads_to = _ACTIONS[action]
        if self.state not in allowed:
            raise ServiceError(409, f"Cannot {action} a model deployment that is {self.state}.", "IncorrectState")
        self.force(meanwhile)
        work = self._store.begin_work(f"MODEL_DEPLOYMENT_{action.upper()}", "model-deployment", self.details)
        self._change = _Change(work, leads_to, time.monotonic(), failure)
        return work

    def force(self, state: str, explanation: str = "") -> None:
        if self._change:
            self._store.end_work(self._change.work, "CANCELED")
        self._change = None
        self.details.update(lifecycleState=state, lifecycleDetails=explanation)

    def advance(self, provision_seconds: float, teardown_seconds: float) -> None:
        change = self._change
        if change is None:
            return
        if time.monotonic() - change.began < (provision_seconds if change.leads_to == "ACTIVE" else teardown_seconds):
            return
        self._change = None
        if change.failure is None:
            self._store.end_work(change.work)
            self.force(change.leads_to)
        else:
            # The cause is only in the work request, so a client has to look there.
            self._store.end_work(change.work, "FAILED", change.failure)
            self.force("FAILED", "The model deployment failed. See its work request.")


def gpus_needed(payload: Json, shape: str) -> int:
    """GPUs counted against a service limit. A compute target has already paid for its own."""
    return 0 if find(payload, "computeTargetId") else gpu_count(shape) * find(payload, "instanceCount", 1)
