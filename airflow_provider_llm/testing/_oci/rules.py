"""The rules for Data Science payloads. The SDK's models state many of them, but its client enforces few."""

import base64
import hashlib
import re
from collections.abc import Iterator
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from functools import cache
from typing import Any

from cryptography.exceptions import InvalidSignature
from cryptography.hazmat.primitives import hashes, serialization
from cryptography.hazmat.primitives.asymmetric import padding, rsa
from oci.data_science import models
from werkzeug import Request

from airflow_provider_llm.testing._calls import Json, ServiceError

_OCID = re.compile(r"ocid1\.([a-z0-9]+)\.[a-z0-9]+\.[a-z0-9-]*(\.[a-z0-9-]*)?\.[a-z0-9]+")
_OCID_KINDS = {
    "baseModelId": ("datasciencemodel",),
    "capacityReservationIds": ("capacityreservation",),
    "compartmentId": ("compartment", "tenancy"),
    "computeTargetId": ("datasciencecomputetarget",),
    "logGroupId": ("loggroup",),
    "logId": ("log",),
    "modelGroupId": ("datasciencemodelgroup",),
    "modelId": ("datasciencemodel",),
    "privateEndpointId": ("datascienceprivateendpoint",),
    "projectId": ("datascienceproject",),
    "subnetId": ("subnet",),
}
_SCALARS: dict[str, tuple[type, ...]] = {"str": (str,), "int": (int,), "float": (int, float), "bool": (bool,)}
_VARIABLE_NAME = re.compile(r"[A-Za-z][A-Za-z0-9_]{0,29}[A-Za-z0-9]")
_TAG_KEY = re.compile(r"[!-\-/-~]{1,100}")
_RESERVED_PORTS = (8446, 8447, 24224)
_MAX_CONTAINER_BYTES = 2048
_MIN_MBPS = 10

# OCPUs, host memory in GB, and the limit that counts its GPUs. Only the A10 and GPU4 limits' names are documented.
SHAPES: dict[str, tuple[int, int, str | None]] = {
    "VM.Standard.E4.Flex": (64, 1024, None),
    "VM.Standard.A1.Flex": (80, 512, None),
    "VM.GPU2.1": (12, 72, "ds-gpu2-count"),
    "VM.GPU3.1": (6, 90, "ds-gpu3-count"),
    "VM.GPU.A10.1": (15, 240, "ds-gpu-a10-count"),
    "VM.GPU.A10.2": (30, 480, "ds-gpu-a10-count"),
    "BM.GPU.A10.4": (64, 1024, "ds-gpu-a10-count"),
    "BM.GPU.L40S-NC.4": (112, 1024, "ds-gpu-l40s-nc-count"),
    "BM.GPU4.8": (64, 2048, "ds-gpu4-count"),
    "BM.GPU.A100-v2.8": (128, 2048, "ds-gpu-a100-v2-count"),
    "BM.GPU.H100.8": (112, 2048, "ds-gpu-h100-count"),
}
_UNLISTED = (16, 256, None)

TENANCY = "ocid1.tenancy.oc1..standin"
USER = "ocid1.user.oc1..standin"

_ALWAYS_SIGNED = ("date", "(request-target)", "host")
_SIGNED_WITH_A_BODY = ("content-length", "content-type", "x-content-sha256")
_CLOCK_SKEW = timedelta(minutes=5)
# Made on import, so that stand-ins started on different threads agree on it.
_KEY = rsa.generate_private_key(public_exponent=65537, key_size=2048)


@dataclass(frozen=True)
class _Field:
    kind: str
    required: bool
    choices: tuple[str, ...]


def invalid(message: str) -> ServiceError:
    return ServiceError(400, message, "InvalidParameter")


def check_ocid(name: str, value: str) -> None:
    match = _OCID.fullmatch(value)
    if not match or match[1] not in _OCID_KINDS[name]:
        raise invalid(f"{name} is not the OCID of a {_OCID_KINDS[name][0]}.")


def check_payload(body: Json, model: str) -> None:
    """Raise a 400 unless `body` fits the SDK model of that name and the service's rules."""
    _check_value(body, model, "body")
    for part in objects(body):
        _check_names(part)
        _check_container(part)
        _check_capacity(part)


def objects(value: Any) -> Iterator[Json]:
    """Every API object in a payload, at any depth. Maps whose keys the user chooses are left out."""
    if isinstance(value, list):
        for item in value:
            yield from objects(item)
    elif isinstance(value, dict):
        yield {key: item for key, item in value.items() if item is not None}
        for key, item in value.items():
            if not key.endswith(("Tags", "Variables")):
                yield from objects(item)


def find(payload: Json, key: str, default: Any = None) -> Any:
    """A field's value, wherever this type of deployment keeps it."""
    return next((part[key] for part in objects(payload) if key in part), default)


def only_fields_of(model: str, resource: Json) -> Json:
    return {key: value for key, value in resource.items() if key in _fields(model)}


@cache
def _fields(model: str) -> dict[str, _Field]:
    blank = getattr(models, model)()
    fields = {}
    for attribute, kind in blank.swagger_types.items():
        # Only the docstrings say what is required, and setters turn some bad enum values into a placeholder.
        text = getattr(type(blank), attribute).__doc__
        allowed = re.search(r"Allowed values for this property are: (.*)", text)
        choices = tuple(re.findall(r'"(\w+)"', allowed[1])) if allowed else ()
        fields[blank.attribute_map[attribute]] = _Field(kind, "[Required]" in text, choices)
    return fields


def _check_value(value: Any, kind: str, path: str) -> None:
    if kind.startswith("list["):
        _require_type(value, (list,), path)
        for index, item in enumerate(value):
            _check_value(item, kind[len("list[") : -1], f"{path}[{index}]")
    elif kind.startswith("dict("):
        _require_type(value, (dict,), path)
        for key, item in value.items():
            _check_value(item, kind[len("dict(str, ") : -1], f"{path}.{key}")
    elif kind in _SCALARS:
        _require_type(value, _SCALARS[kind], path)
    elif hasattr(models, kind):
        _require_type(value, (dict,), path)
        _check_object({key: item for key, item in value.items() if item is not None}, kind, path)


def _require_type(value: Any, types: tuple[type, ...], path: str) -> None:
    if type(value) not in types:
        raise invalid(f"{path} must be of type {types[-1].__name__}.")


def _check_object(value: Json, model: str, path: str) -> None:
    for key, field in _fields(model).items():
        if field.required and key not in value:
            raise ServiceError(400, f"{path}.{key} is required.", "MissingParameter")
        if field.choices and key in value and value[key] not in field.choices:
            raise invalid(f"{path}.{key} must be one of {', '.join(field.choices)}.")
    base = getattr(models, model)
    if "get_subtype" in vars(base) and (subtype := base.get_subtype(value)) != model:
        _check_object(value, subtype, path)
        return
    for key, item in value.items():
        if key not in _fields(model):
            raise invalid(f"{path}.{key} is not a field of {model}.")
        _check_value(item, _fields(model)[key].kind, f"{path}.{key}")


def _check_names(part: Json) -> None:
    for name in part.keys() & _OCID_KINDS.keys():
        for value in part[name] if isinstance(part[name], list) else [part[name]]:
            check_ocid(name, value)
    if len(part.get("displayName", "")) > 255:
        raise invalid("displayName may have at most 255 characters.")
    tags = part.get("freeformTags", {})
    if len(tags) > 10:
        raise invalid("A resource may have at most 10 free-form tags.")
    for key, value in tags.items():
        if not _TAG_KEY.fullmatch(key) or len(value) > 256:
            raise invalid(f"Tag {key!r}: a key has 1 to 100 characters and no space or period; a value has up to 256.")


def _check_container(part: Json) -> None:
    if part.get("environmentConfigurationType") == "OCIR_CONTAINER" and not part.get("image"):
        raise invalid("An OCIR_CONTAINER needs an image.")
    for name in ("serverPort", "healthCheckPort"):
        if name in part and (not 1024 <= part[name] <= 65535 or part[name] in _RESERVED_PORTS):
            raise invalid(f"{name} must be from 1024 to 65535, and not one of {_RESERVED_PORTS}.")
    variables = part.get("environmentVariables", {})
    for name in variables:
        if not _VARIABLE_NAME.fullmatch(name):
            raise invalid(f"{name!r} is not a valid name for an environment variable.")
    sized = {
        "environmentVariables": [*variables, *variables.values()],
        "cmd and entrypoint": part.get("cmd", []) + part.get("entrypoint", []),
    }
    for name, texts in sized.items():
        if len("".join(texts).encode()) >= _MAX_CONTAINER_BYTES:
            raise invalid(f"{name} must be smaller than {_MAX_CONTAINER_BYTES} bytes.")


def _check_capacity(part: Json) -> None:
    least = part.get("bandwidthMbps", _MIN_MBPS)
    if least < _MIN_MBPS:
        raise invalid(f"bandwidthMbps must be at least {_MIN_MBPS}.")
    if not least <= part.get("maximumBandwidthMbps", least) <= 2 * least:
        raise invalid("maximumBandwidthMbps must be from bandwidthMbps to twice that.")
    if part.get("instanceCount", 1) < 1:
        raise invalid("instanceCount must be at least 1.")


def describe_shape(name: str) -> Json:
    cores, memory, _ = SHAPES.get(name, _UNLISTED)
    series = "NVIDIA_GPU" if "GPU" in name else "ARM" if ".A1." in name else "AMD_ROME"
    return {"name": name, "coreCount": cores, "memoryInGBs": memory, "shapeSeries": series}


def describe_limit(name: str) -> Json:
    return {"name": name, "serviceName": "data-science", "scopeType": "REGION", "isResourceAvailabilitySupported": True}


def limit_of(shape: str) -> str | None:
    return SHAPES.get(shape, _UNLISTED)[2]


def gpu_count(shape: str) -> int:
    suffix = shape.rpartition(".")[2]
    return int(suffix) if "GPU" in shape and suffix.isdecimal() else 0


def private_key_pem() -> str:
    layout = serialization.PrivateFormat.PKCS8
    return _KEY.private_bytes(serialization.Encoding.PEM, layout, serialization.NoEncryption()).decode()


@cache
def fingerprint() -> str:
    public = _KEY.public_key()
    encoded = public.public_bytes(serialization.Encoding.DER, serialization.PublicFormat.SubjectPublicKeyInfo)
    return hashlib.md5(encoded, usedforsecurity=False).digest().hex(":")


def signing_user(request: Request) -> str | None:
    parts = _parameters(request).get("keyId", "").split("/")
    return parts[1] if len(parts) == 3 else None


def verify(request: Request) -> None:
    """Raise a 401 unless the request is signed with the stand-in's key."""
    if problem := _problem(request):
        raise ServiceError(401, f"The request could not be authenticated: {problem}.")


def _parameters(request: Request) -> dict[str, str]:
    scheme, _, parameters = request.headers.get("Authorization", "").partition(" ")
    return dict(re.findall(r'(\w+)="([^"]*)"', parameters)) if scheme == "Signature" else {}


def _problem(request: Request) -> str | None:
    parameters = _parameters(request)
    if parameters.get("algorithm") != "rsa-sha256":
        return "it has no RSA-SHA256 signature"
    if parameters.get("keyId") != f"{TENANCY}/{USER}/{fingerprint()}":
        return "the key is unknown"
    signed = parameters.get("headers", "").split()
    # The SDK streams artifacts, so it leaves their bodies unsigned.
    has_body = request.method in ("POST", "PUT") and not request.path.endswith("/artifact")
    for name in _ALWAYS_SIGNED + (_SIGNED_WITH_A_BODY if has_body else ()):
        if name not in signed:
            return f"{name} is not signed"
    if request.date is None or abs(datetime.now(UTC) - request.date) > _CLOCK_SKEW:
        return "its date is more than 5 minutes off"
    digest = base64.b64encode(hashlib.sha256(request.get_data()).digest()).decode()
    if "x-content-sha256" in signed and request.headers.get("x-content-sha256") != digest:
        return "the body does not match x-content-sha256"
    target = f"{request.method.lower()} {request.environ['RAW_URI']}"
    text = "\n".join(
        f"{name}: {target if name == '(request-target)' else request.headers.get(name)}" for name in signed
    )
    try:
        signature = base64.b64decode(parameters.get("signature", ""))
        _KEY.public_key().verify(signature, text.encode(), padding.PKCS1v15(), hashes.SHA256())
    except (InvalidSignature, ValueError):
        return "the signature does not match"
    return None
