"""OCI Data Science's control plane, its service limits and its deployments' endpoints on one local port."""

import math
import re
import secrets
import threading
import time
from collections import deque
from collections.abc import Callable, Iterable
from functools import partial

from werkzeug import Request, Response

from airflow_provider_llm.testing._base import Handler, Respond, Route
from airflow_provider_llm.testing._calls import Answer, Json, ServiceError, require_choice
from airflow_provider_llm.testing._oci.resources import (
    COMPARTMENT,
    PROJECT,
    REGION,
    STATES,
    Catalogue,
    Deployment,
    Store,
    compartment_of,
    gpus_needed,
    not_found,
    page,
    work_header,
)
from airflow_provider_llm.testing._oci.rules import (
    SHAPES,
    TENANCY,
    USER,
    check_payload,
    describe_limit,
    describe_shape,
    find,
    fingerprint,
    invalid,
    limit_of,
    private_key_pem,
    signing_user,
    verify,
)
from airflow_provider_llm.testing._openai.bodies import CHAT, EMBEDDINGS, check_model, error_body
from airflow_provider_llm.testing._openai.bodies import invalid as invalid_request
from airflow_provider_llm.testing._openai.service import OpenAIStandIn
from airflow_provider_llm.testing._server import json_body, json_response

Infer = Callable[[str, Json], tuple[Answer, Json]]

_COMPLETIONS = "/completions"

_KINDS = {
    "computeTargets": "ComputeTarget",
    "modelDeployments": "ModelDeployment",
    "modelGroups": "ModelGroup",
    "models": "Model",
    "workRequests": "WorkRequest",
}
_FAULTS = {
    "throttle": (429, "Too many requests for the tenancy.", None),
    "server": (500, "An internal server error occurred.", None),
    "denied": (404, "Authorization failed or requested resource not found.", None),
    "expired_credentials": (401, "The required information to complete authentication was not provided.", None),
    "quota": (400, "A service limit for model deployments was exceeded.", "LimitExceeded"),
}
_CODES = {
    400: "InvalidParameter",
    401: "NotAuthenticated",
    404: "NotAuthorizedOrNotFound",
    411: "LengthRequired",
    413: "PayloadTooLarge",
    429: "TooManyRequests",
    500: "InternalServerError",
}
_NO_CAPACITY = "There is currently no capacity for the specified shape. Choose another shape or region."


def serve(deployment: Json, request: Request, path: str | None, infer: Infer) -> Response:
    """Answer a call to `/predict`, or to `path` below it. The container words its own errors, as OpenAI does."""
    behind_predict = find(deployment, "environmentVariables", {}).get("MODEL_DEPLOY_PREDICT_ENDPOINT")
    if path and not _exposes(deployment, path):
        raise not_found()
    try:
        body = json_body(request)
        check_model(body.get("model"))
        endpoint = (path or behind_predict or _suited_to(body)).removeprefix("/v1")
        if endpoint not in (CHAT, _COMPLETIONS, EMBEDDINGS):
            raise ServiceError(404, f"The container does not serve {endpoint}.")
        answer, response = _complete(body, infer) if endpoint == _COMPLETIONS else infer(endpoint, body)
    except ServiceError as error:
        return json_response(error_body(error), error.status)
    return json_response(response, answer.reply.error or 200)


def _exposes(deployment: Json, path: str) -> bool:
    listed = [endpoint["endpointUriSuffix"] for endpoint in find(deployment, "customHttpEndpoints", [])]
    return find(deployment, "predictApiSpecification") == "openai" or path in listed


def _suited_to(body: Json) -> str:
    return EMBEDDINGS if "input" in body else _COMPLETIONS if "prompt" in body else CHAT


def _complete(body: Json, infer: Infer) -> tuple[Answer, Json]:
    prompt = body.pop("prompt", None)
    if not isinstance(prompt, str):
        raise invalid_request("'prompt' must be a string.", "missing_required_parameter")
    answer, response = infer(CHAT, {**body, "messages": [{"role": "user", "content": prompt}]})
    if not answer.reply.error:
        choice = {"index": 0, "text": answer.reply.text, "finish_reason": response["choices"][0]["finish_reason"]}
        response.update(object="text_completion", choices=[choice])
    return answer, response


class OCIStandIn(OpenAIStandIn):
    """Serves the `oci` SDK's Data Science, limits and inference clients with `service_endpoint=url`.

    Every deployment runs an OpenAI-compatible server, whose answers come from `respond(call)`. The
    settings are attributes that may be changed while the stand-in runs.
    """

    model = embedding_model = "oci:"
    compartment_id = COMPARTMENT
    project_id = PROJECT

    def __init__(
        self,
        respond: Respond | None = None,
        *,
        port: int = 0,
        host: str = "127.0.0.1",
        provision_seconds: float = 0.0,
        teardown_seconds: float = 0.0,
        live_seconds: float = 0.0,
        shapes: Iterable[str] = SHAPES,
        limits: dict[str, int] | None = None,
        out_of_capacity: Iterable[str] = (),
        capacity_fails_at_create: bool = False,
        refuse_delete_while_creating: bool = False,
        max_bytes: float = 10e6,
        requests_per_second: int = 150,
        page_size: int = 5,
        keep_calls: bool = True,
    ) -> None:
        super().__init__(
            respond,
            port=port,
            host=host,
            live_seconds=live_seconds,
            max_bytes=max_bytes,
            page_size=page_size,
            keep_calls=keep_calls,
        )
        self.provision_seconds = provision_seconds
        self.teardown_seconds = teardown_seconds
        self.shapes = list(shapes)
        self.limits = {name: 16 for *_, name in SHAPES.values() if name} if limits is None else limits
        self.out_of_capacity = set(out_of_capacity)
        self.capacity_fails_at_create = capacity_fails_at_create
        self.refuse_delete_while_creating = refuse_delete_while_creating
        self.requests_per_second = requests_per_second
        self.peak_running = 0

        self._lock = threading.RLock()
        self._store = Store()
        self._catalogue = Catalogue(self._store)
        self._deployments: dict[str, Deployment] = {}
        self._failures: deque[str] = deque()
        self._recent_calls: deque[float] = deque()
        self._held = False
        self.model_id = self.add_model()
        self.compute_target_id = self.add_compute_target("VM.GPU.A10.2")

    @property
    def connection(self) -> Json:
        extra = {
            "tenancy": TENANCY,
            "fingerprint": fingerprint(),
            "region": REGION,
            "private_key_content": private_key_pem(),
            "compartment_id": COMPARTMENT,
            "project_id": PROJECT,
            "service_endpoint": self.url,
        }
        return {"conn_type": "oci_data_science", "login": USER, "extra": extra}

    @property
    def config(self) -> Json:
        """A configuration for the SDK's clients."""
        key = {"fingerprint": fingerprint(), "key_content": private_key_pem()}
        return {"user": USER, "tenancy": TENANCY, "region": REGION, **key}

    # What tests observe

    @property
    def deployments(self) -> list[Deployment]:
        """Every deployment ever made, oldest first."""
        with self._lock:
            self._settle()
            return list(self._deployments.values())

    @property
    def running(self) -> int:
        return sum(deployment.billing for deployment in self.deployments)

    @property
    def models(self) -> list[Json]:
        return list(self._store.resources["Model"].values())

    @property
    def model_groups(self) -> list[Json]:
        return list(self._store.resources["ModelGroup"].values())

    @property
    def artifacts(self) -> dict[str, bytes | list[Json]]:
        return self._catalogue.artifacts

    # What tests control

    def hold(self, answered: int = 0) -> None:
        """Keep deployments from becoming ACTIVE until `release`. `answered` has no meaning without batch jobs."""
        with self._lock:
            self._settle()
            self._held = True

    def release(self) -> None:
        self._held = False

    def fail_next_deployment(self, message: str) -> None:
        """Make the next deployment end FAILED, with `message` in its work request. Repeated calls queue up."""
        self._failures.append(message)

    def set_state(self, deployment_id: str, state: str, details: str = "") -> None:
        require_choice("state", state, STATES)
        with self._lock:
            self._deployments[deployment_id].force(state, details)

    def add_model(self) -> str:
        """Put a model with an artifact in the catalogue, and return its OCID."""
        with self._lock:
            return self._catalogue.add_ready_model()

    def add_compute_target(self, shape: str) -> str:
        compute = {"computeType": "MANAGED_COMPUTE_CLUSTER", "instanceConfiguration": {"instanceShape": shape}}
        with self._lock:
            return self._store.add("ComputeTarget", {"computeConfigurationDetails": compute})["id"]

    def add_deployment(
        self, *, model_id: str | None = None, shape: str = "VM.GPU.A10.1", tags: Json | None = None, **container: object
    ) -> str:
        """Make an ACTIVE deployment, and return its OCID. `container` holds API fields such as `cmd`."""
        model = {"modelId": model_id or self.model_id, "instanceConfiguration": {"instanceShapeName": shape}}
        environment = {"environmentConfigurationType": "OCIR_CONTAINER", "image": "iad.ocir.io/standin/vllm:1"}
        configuration = {
            "deploymentType": "SINGLE_MODEL",
            "modelConfigurationDetails": model,
            "environmentConfigurationDetails": environment | container,
        }
        with self._lock:
            deployment = self._add({"modelDeploymentConfigurationDetails": configuration, "freeformTags": tags}, shape)
            deployment.force("ACTIVE")
            return deployment.id

    # HTTP

    def _routes(self) -> list[Route]:
        catalogue, one = self._catalogue, "([^/]+)"
        return [
            ("GET /20190101/(?:modelDeployment|computeTarget)Shapes", None, self._list_shapes),
            ("GET /20190729/limitDefinitions", None, self._list_limits),
            (f"GET /20190729/services/data-science/limits/{one}/resourceAvailability", None, self._availability),
            ("POST /20190101/modelDeployments", "create", self._create_deployment),
            ("GET /20190101/(modelDeployments)", "list", self._list_resources),
            (f"GET /20190101/(modelDeployments)/{one}", "get", self._get_resource),
            (f"DELETE /20190101/modelDeployments/{one}", "delete", self._delete_deployment),
            (f"POST /20190101/modelDeployments/{one}/actions/(activate|deactivate)", None, self._switch_deployment),
            ("GET /20190101/(models|modelGroups|workRequests)", None, self._list_resources),
            (f"GET /20190101/(models|modelGroups|workRequests|computeTargets)/{one}", None, self._get_resource),
            (f"GET /20190101/workRequests/{one}/(errors|logs)", None, self._list_work_entries),
            ("POST /20190101/models", None, catalogue.create_model),
            ("POST /20190101/modelGroups", None, catalogue.create_group),
            (f"DELETE /20190101/(models|modelGroups)/{one}", None, catalogue.delete),
            (f"POST /20190101/(models|modelGroups)/{one}/artifact", "upload", catalogue.upload),
            (f"HEAD /20190101/(models|modelGroups)/{one}/artifact/content", None, catalogue.head),
            (f"POST /20190101/models/{one}/actions/registerArtifactReference", "upload", catalogue.register),
        ]

    def _route(self, request: Request) -> tuple[str | None, Handler]:
        target = f"{request.method} {request.path}"
        if match := re.fullmatch("POST /([^/]+)/predict(/v1/.+)?", target):
            return "live", partial(self._predict, request, *match.groups())
        for pattern, operation, handle in self._routes():
            if match := re.fullmatch(pattern, target):
                arguments = [_KINDS.get(group, group) for group in match.groups()]
                return operation, partial(self._control, request, partial(handle, request, *arguments))
        return None, partial(self._error_response, request, ServiceError(404, f"The stand-in does not serve {target}"))

    def _control(self, request: Request, handle: Callable[[], Response]) -> Response:
        verify(request)
        with self._lock:
            self._settle()
            return handle()

    def _access_key(self, request: Request) -> str | None:
        return signing_user(request)

    def _fault_error(self, request: Request, fault: str) -> ServiceError:
        return ServiceError(*_FAULTS[fault])

    def _error_response(self, request: Request, error: ServiceError) -> Response:
        body = {"code": error.code or _CODES.get(error.status, "Error"), "message": error.message}
        return json_response(body, error.status, {"opc-request-id": secrets.token_hex(16)})

    # Reading

    def _list_shapes(self, request: Request) -> Response:
        compartment_of(request)
        return page(request, [describe_shape(name) for name in self.shapes], self.page_size)

    def _list_limits(self, request: Request) -> Response:
        compartment_of(request)
        names = self.limits if request.args.get("serviceName", "data-science") == "data-science" else {}
        found = [describe_limit(name) for name in names if request.args.get("name", name) == name]
        return page(request, found, self.page_size)

    def _availability(self, request: Request, limit: str) -> Response:
        compartment_of(request)
        if limit not in self.limits:
            raise not_found()
        if "availabilityDomain" in request.args:
            raise invalid("availabilityDomain must not be sent for a regional limit.")
        used = self._used(limit)
        return json_response({"used": used, "available": max(self.limits[limit] - used, 0)})

    def _list_resources(self, request: Request, kind: str) -> Response:
        return page(request, self._store.summaries(kind, request), self.page_size)

    def _get_resource(self, request: Request, kind: str, ocid: str) -> Response:
        return json_response(self._store.get(kind, ocid))

    def _list_work_entries(self, request: Request, ocid: str, which: str) -> Response:
        self._store.get("WorkRequest", ocid)
        return page(request, self._store.work_entries[ocid][which], self.page_size)

    # Deployments

    def _create_deployment(self, request: Request) -> Response:
        body = json_body(request)
        check_payload(body, "CreateModelDeploymentDetails")
        details, headers = self._store.once(request, partial(self._provision, body))
        return json_response(details, 201, headers)

    def _provision(self, body: Json) -> tuple[Json, dict[str, str]]:
        if group := find(body, "modelGroupId"):
            self._store.get_active("ModelGroup", group)
        else:
            self._catalogue.require_deployable(find(body, "modelId"))
        if target := find(body, "computeTargetId"):
            shape = find(self._store.get_active("ComputeTarget", target), "instanceShape")
        elif (shape := find(body, "instanceShapeName")) not in self.shapes:
            raise invalid(f"The shape {shape} is not available for model deployments.")
        self._check_limit(shape, gpus_needed(body, shape))
        if shape in self.out_of_capacity:
            if self.capacity_fails_at_create:
                raise ServiceError(500, _NO_CAPACITY, "InternalError")
            failure: str | None = _NO_CAPACITY
        else:
            failure = self._failures.popleft() if self._failures else None
        deployment = self._add(body, shape)
        return deployment.details, work_header(deployment.begin("create", failure))

    def _add(self, body: Json, shape: str) -> Deployment:
        details = self._store.add("ModelDeployment", {**body, "lifecycleState": "CREATING"})
        details["modelDeploymentUrl"] = f"{self.url}/{details['id']}"
        deployment = self._deployments[details["id"]] = Deployment(self._store, details, shape)
        self._note_peak()
        return deployment

    def _delete_deployment(self, request: Request, ocid: str) -> Response:
        deployment = self._existing(ocid)
        if deployment.state == "CREATING" and self.refuse_delete_while_creating:
            raise ServiceError(409, "Cannot delete a model deployment that is CREATING.", "IncorrectState")
        return Response(status=202, headers=work_header(deployment.begin("delete")))

    def _switch_deployment(self, request: Request, ocid: str, action: str) -> Response:
        deployment, failure = self._existing(ocid), None
        if action == "activate" and deployment.state == "INACTIVE":
            self._check_limit(deployment.shape, deployment.gpus)
            failure = _NO_CAPACITY if deployment.shape in self.out_of_capacity else None
        work = deployment.begin(action, failure)
        self._note_peak()
        return Response(status=202, headers=work_header(work))

    def _existing(self, ocid: str) -> Deployment:
        if ocid not in self._deployments or self._deployments[ocid].state == "DELETED":
            raise not_found()
        return self._deployments[ocid]

    def _check_limit(self, shape: str, gpus: int) -> None:
        limit = limit_of(shape)
        if gpus and limit in self.limits and self._used(limit) + gpus > self.limits[limit]:
            raise ServiceError(400, f"The following service limits were exceeded: {limit}.", "LimitExceeded")

    def _used(self, limit: str) -> int:
        return sum(each.gpus for each in self._deployments.values() if each.billing and limit_of(each.shape) == limit)

    def _note_peak(self) -> None:
        self.peak_running = max(self.peak_running, sum(each.billing for each in self._deployments.values()))

    def _settle(self) -> None:
        for deployment in self._deployments.values():
            deployment.advance(math.inf if self._held else self.provision_seconds, self.teardown_seconds)

    # Inference

    def _predict(self, request: Request, ocid: str, path: str | None) -> Response:
        if request.content_length is None:
            raise ServiceError(411, "The request has no Content-Length.")
        verify(request)
        if request.content_length > self.max_bytes:
            raise ServiceError(413, f"The payload is larger than {self.max_bytes:.0f} bytes.")
        with self._lock:
            self._settle()
            details = self._store.get_active("ModelDeployment", ocid)
            self._count_call(request)
        self._stopped.wait(self.live_seconds)
        return serve(details, request, path, partial(self._infer, batch=False))

    def _count_call(self, request: Request) -> None:
        moment = time.monotonic()
        while self._recent_calls and self._recent_calls[0] <= moment - 1:
            self._recent_calls.popleft()
        if len(self._recent_calls) >= self.requests_per_second:
            raise self._fault_error(request, "throttle")
        self._recent_calls.append(moment)
