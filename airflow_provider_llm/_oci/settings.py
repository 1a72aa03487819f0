"""The deploy operator's arguments, checked."""

from __future__ import annotations

import hashlib
import json
import re
from collections.abc import Mapping
from functools import partial
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import (
    AfterValidator,
    BeforeValidator,
    ConfigDict,
    Field,
    PlainValidator,
    field_validator,
    model_validator,
)

from airflow_provider_llm import _oci_defaults
from airflow_provider_llm._core.contract.declarations import OR_DEFAULT
from airflow_provider_llm._core.contract.settings import Count, Dollars, Duration, Strict, checked
from airflow_provider_llm._oci.ids import ocid
from airflow_provider_llm._oci.servers import SERVERS, Flags, Image, Server, parse_flags, parse_image
from airflow_provider_llm.gpu._needs import DEFAULT_NEEDS, InstanceNeeds

_DEFAULT_NAME = "odsc-llm"
TAG_PREFIX = "airflow-llm-"
_RESERVED_PORTS = (8446, 8447, 24224)
_COSMETIC = ("shape", "display_name", "tags")
_BUCKET_PATH = re.compile(r"oci://([\w.-]+)@([\w-]+)(?:/(.*))?")


def digest(*parts: object) -> str:
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def _of_kind(*kinds: str) -> AfterValidator:
    return AfterValidator(lambda value: ocid(value, *kinds))


def _usable_port(port: int) -> int:
    if not 1024 <= port <= 65535 or port in _RESERVED_PORTS:
        raise ValueError(f"must be from 1024 to 65535, and none of the reserved {_RESERVED_PORTS}")
    return port


def _variable_name(name: str) -> str:
    if not re.fullmatch(r"[A-Za-z][A-Za-z0-9_]{0,29}[A-Za-z0-9]", name):
        raise ValueError("a name is 2 to 31 letters, digits or underscores, with a letter first and no underscore last")
    return name


def _as_text(value: object) -> object:
    return json.dumps(value) if isinstance(value, bool | int | float) else value


def _inside_artifact(path: str) -> str:
    if ".." in path.split("/"):
        raise ValueError("must stay inside the model's files")
    return path.strip("/")


def _listed(value: object) -> object:
    return value if isinstance(value, list | tuple) else [value]


def _text_stands_for(field: str) -> Any:
    return model_validator(mode="before")(lambda value: {field: value} if isinstance(value, str) else value)


Port = Annotated[int, AfterValidator(_usable_port)]
Text = Annotated[str, BeforeValidator(_as_text)]
Environment = dict[Annotated[str, AfterValidator(_variable_name)], Text]
UserFlags = Annotated[Flags, PlainValidator(parse_flags)]
Name = Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9_./:-]*$")]
UrlPath = Annotated[str, Field(pattern=r"^/\S*$")]
Positive = Annotated[float, Field(gt=0)]


class BucketPath(NamedTuple):
    bucket: str
    namespace: str
    prefix: str


class Weights(Strict):
    """A model's or an adapter's files, and the name that requests call it by."""

    name: Name
    source: str
    path: Annotated[str, AfterValidator(_inside_artifact)] = ""

    @field_validator("source")
    @classmethod
    def _catalogue_id_or_bucket(cls, source: str) -> str:
        if source.startswith("ocid"):
            return ocid(source, "datasciencemodel")
        if not _BUCKET_PATH.fullmatch(source):
            raise ValueError("must be a catalogue model's OCID, or oci://<bucket>@<namespace>/<folder>")
        return _inside_artifact(source)

    @property
    def bucket(self) -> BucketPath | None:
        found = _BUCKET_PATH.fullmatch(self.source)
        return BucketPath(found[1], found[2], found[3] or "") if found else None

    @property
    def path_in_artifact(self) -> str:
        """Objects registered by reference keep their full names."""
        return "/".join(filter(None, (self.bucket and self.bucket.prefix, self.path)))


class Model(Weights):
    name: Name = _DEFAULT_NAME
    task: Literal["chat", "completion", "embedding", "vision"] = "chat"
    gpu_count: Annotated[Count | None, OR_DEFAULT] = None
    env: Environment = {}
    flags: UserFlags = ()
    adapters: tuple[Weights, ...] = ()

    _from_source_alone = _text_stands_for("source")

    @field_validator("gpu_count")
    @classmethod
    def _power_of_two(cls, count: int | None) -> int | None:
        if count and count.bit_count() != 1:
            raise ValueError("must be a power of two")
        return count


class Container(Strict):
    image: Annotated[Image, PlainValidator(lambda path: parse_image(str(path)))]
    kind: Literal["vllm", "tgi", "llama.cpp", "custom"] = "vllm"
    port: Annotated[Port, OR_DEFAULT] = 8080
    health_port: Annotated[Port | None, OR_DEFAULT] = None
    predict_path: UrlPath | None = None
    health_path: UrlPath = "/health"
    env: Environment = {}
    flags: UserFlags = ()
    flags_in: Literal["command", "environment"] | None = None
    entrypoint: tuple[Text, ...] = ()
    command: tuple[Text, ...] = ()

    _from_image_alone = _text_stands_for("image")

    @model_validator(mode="after")
    def _has_no_restricted_flag(self) -> Self:
        self.server.accept(self.flags)
        return self

    @property
    def server(self) -> Server:
        return SERVERS[self.kind]


class Candidate(Strict):
    """A shape to try: a bare name, or one entry of the selector's output."""

    model_config = ConfigDict(extra="ignore")

    shape: Annotated[str, Field(pattern=r"^[A-Za-z0-9][A-Za-z0-9._-]*$")]
    gpu_count: Annotated[int, Field(ge=0)] | None = None
    tensor_parallel: Count | None = None
    max_model_len: Count | None = None
    vllm_flags: UserFlags = ()
    hourly_usd: Dollars | None = None
    ocpus: Annotated[Positive | None, OR_DEFAULT] = None
    memory_gb: Annotated[Positive | None, OR_DEFAULT] = None

    _from_name_alone = _text_stands_for("shape")


class Sizing(InstanceNeeds):
    model: str | dict[str, Any]
    revision: str | None = None
    shape_index: str | dict[str, Any] | None = None


class Logs(Strict):
    group_id: Annotated[str, _of_kind("loggroup")]
    access_id: Annotated[str, _of_kind("log")] | None = None
    predict_id: Annotated[str, _of_kind("log")] | None = None

    @model_validator(mode="after")
    def _names_a_log(self) -> Self:
        if not self.access_id and not self.predict_id:
            raise ValueError("set access_id, predict_id or both")
        return self


class ComputeTarget(Strict):
    id: Annotated[str, _of_kind()]
    ocpus: Positive
    memory_gb: Positive
    gpus: Annotated[Annotated[int, Field(ge=0)] | None, OR_DEFAULT] = None


class Pace(Strict):
    timeout: Duration
    poll_interval: Positive

    @classmethod
    def of(cls, timeout: object, poll_interval: object) -> Self:
        return checked(cls, {"timeout": timeout, "poll_interval": poll_interval})


class Removal(Strict):
    deactivate: Annotated[bool, OR_DEFAULT] = _oci_defaults.DEACTIVATE


class Spec(Strict):
    model: Annotated[tuple[Model, ...], BeforeValidator(_listed), Field(min_length=1)]
    container: Container
    shape: tuple[Candidate, ...] = ()  # empty means "auto"
    sizing: Sizing | None = None
    instance_count: Annotated[Count, OR_DEFAULT] = DEFAULT_NEEDS.instance_count
    bandwidth_mbps: Annotated[int, Field(ge=10), OR_DEFAULT] = _oci_defaults.BANDWIDTH_MBPS
    max_bandwidth_mbps: Annotated[Count | None, OR_DEFAULT] = None
    subnet_id: Annotated[str, _of_kind("subnet")] | None = None
    private_endpoint_id: Annotated[str, _of_kind()] | None = None
    capacity_reservation_ids: Annotated[tuple[Annotated[str, _of_kind()], ...], BeforeValidator(_listed)] = ()
    compute_target: ComputeTarget | None = None
    logs: Logs | None = None
    display_name: Annotated[str, Field(min_length=1, max_length=255)] | None = None
    tags: dict[Annotated[str, Field(pattern=r"^[^\s.]{1,100}$")], Annotated[Text, Field(max_length=256)]] = {}

    @field_validator("shape", mode="before")
    @classmethod
    def _in_order_of_preference(cls, shape: object) -> object:
        if shape == "auto":
            return ()
        if isinstance(shape, Mapping):
            return [shape, *(shape.get("fallbacks") or ())]
        return _listed(shape)

    @field_validator("tags")
    @classmethod
    def _leave_room_for_ours(cls, tags: dict[str, str]) -> dict[str, str]:
        if any(name.lower().startswith(TAG_PREFIX) for name in tags):
            raise ValueError(f"names that start with {TAG_PREFIX} are reserved")
        if len(tags) > 4:
            raise ValueError("at most 4: OCI allows a resource 10 free-form tags, and 6 are ours")
        return tags

    @model_validator(mode="after")
    def _models_fit_the_container(self) -> Self:
        names, several = self.served_names, len(self.model) > 1
        if len(set(names)) < len(names):
            raise ValueError("every model and adapter needs a name of its own")
        if self.is_group and self.container.kind != "vllm":
            raise ValueError("several models, and adapters, need a vllm container")
        if several and not all(model.gpu_count for model in self.model):
            raise ValueError("each of several models needs a gpu_count")
        if several and self.container.flags_in == "command":
            raise ValueError("several models take their flags from the environment, not from the command")
        if self.container.kind == "llama.cpp" and not self.model[0].path_in_artifact.lower().endswith(".gguf"):
            raise ValueError('llama.cpp needs the name of the .gguf file, as in model={"source": ..., "path": ...}')
        return self

    @model_validator(mode="after")
    def _has_somewhere_to_run(self) -> Self:
        if self.compute_target:
            if self.is_group or self.private_endpoint_id or self.capacity_reservation_ids or self.max_bandwidth_mbps:
                raise ValueError(
                    "a compute_target takes one model with no adapters, "
                    "and no private_endpoint_id, capacity_reservation_ids or max_bandwidth_mbps"
                )
        elif not self.shape and len(self.model) > 1:
            raise ValueError('name a shape for several models: shape="auto" sizes only one')
        elif not self.shape and not self.sizing:
            raise ValueError('shape="auto" needs sizing={"model": <Hub id, folder or config>}. Or name a shape.')
        if self.shape and self.sizing:
            raise ValueError('sizing is only for shape="auto"')
        if not self.bandwidth_mbps <= (self.max_bandwidth_mbps or self.bandwidth_mbps) <= 2 * self.bandwidth_mbps:
            raise ValueError("max_bandwidth_mbps must be from bandwidth_mbps to twice that")
        return self

    @property
    def served_names(self) -> list[str]:
        return [entry.name for entry in self.weights]

    @property
    def weights(self) -> list[Weights]:
        return [entry for model in self.model for entry in (model, *model.adapters)]

    @property
    def is_group(self) -> bool:
        return len(self.weights) > 1

    @property
    def serving_digest(self) -> str:
        """Covers what changes answers. Stored answers are keyed by it, so changing the recipe bills users again."""
        container = self.container
        flags = partial(_answer_flags, container.server)
        models = {
            model.name: [
                model.source,
                model.path,
                model.task,
                flags(model.flags),
                _answer_env(model.env),
                sorted((adapter.name, adapter.source, adapter.path) for adapter in model.adapters),
            ]
            for model in self.model
        }
        start = [container.kind, container.image, container.entrypoint, container.command, container.predict_path]
        return digest(1, models, start, flags(container.flags), _answer_env(container.env))

    @property
    def settings_digest(self) -> str:
        """Covers what a running deployment must match to be kept. A selector's pick may vary from try to try."""
        picked = any(candidate.max_model_len for candidate in self.shape)
        asked = self.shape[0].max_model_len if picked else [_plain(candidate) for candidate in self.shape]
        return digest(asked, {name: _plain(value) for name, value in self if name not in _COSMETIC})


def _plain(value: object) -> object:
    if isinstance(value, Strict):
        return {name: _plain(inner) for name, inner in value}
    return [_plain(inner) for inner in value] if isinstance(value, tuple) else value


def _answer_flags(server: Server, flags: Flags) -> list[tuple[str, ...]]:
    return sorted((flag for flag in server.accept(flags) if flag[0] != server.parallel_flag), key=lambda flag: flag[0])


def _answer_env(env: Mapping[str, str]) -> dict[str, str]:
    return {name: value for name, value in env.items() if name != "TENSOR_PARALLELISM"}
