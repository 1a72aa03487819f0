"""The bodies that OCI is sent, the container's part included, and the rules that its SDK leaves unchecked."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping
from typing import Any

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._oci.servers import Flags, as_text, check_plain, merge, parse_flags, words
from airflow_provider_llm._oci.settings import BucketPath, Candidate, ComputeTarget, Model, Spec, Weights

Json = dict[str, Any]

# As long as a real id in a region with a long name, for measuring a body before anything is registered.
_SAMPLE_ID = "ocid1.datasciencemodel.oc1.eu-frankfurt-1." + "a" * 60

ModelIds = Mapping[str, str]  # the catalogue id of each source

_MOUNT = "/opt/ds/model/deployed_model"
_SIZE_LIMIT = 2048
_MAX_LORA_RANK = 256  # vLLM's own 16 refuses many adapters, and only once the GPU is rented
_FIRST_IMAGE_WITH_SERVE = (0, 11, 1)  # vLLM's earlier images start its api_server module
# The route behind /predict, and the task's name in MULTI_MODEL_CONFIG.
_TASKS = {
    "chat": ("/v1/chat/completions", "text_generation"),
    "completion": ("/v1/completions", "text_generation"),
    "embedding": ("/v1/embeddings", "text_embedding"),
    "vision": ("/v1/chat/completions", "image_text_to_text"),
}


def check_before_any_call(spec: Spec, candidates: list[Candidate]) -> None:
    model_ids = {weights.source: _SAMPLE_ID if weights.bucket else weights.source for weights in spec.weights}
    for candidate in candidates or [Candidate(shape="auto", gpu_count=max(_gpus_needed(spec), 1))]:
        deployment_details(spec, candidate, model_ids, _SAMPLE_ID)


def deployment_details(spec: Spec, candidate: Candidate, model_ids: ModelIds, group_id: str | None) -> Json:
    needed = _gpus_needed(spec)
    if candidate.gpu_count is not None and needed > candidate.gpu_count:
        raise InputError(
            f"The models ask for {counted(needed, 'GPU')}, and {candidate.shape} has {candidate.gpu_count}."
        )
    model = {"modelId": model_ids[spec.model[0].source]}
    if spec.compute_target:
        configuration = {
            "deploymentType": "SINGLE_MODEL_FLEX",
            "modelConfigurationDetails": model,
            "infrastructureConfigurationDetails": _managed_cluster(spec, spec.compute_target, candidate),
        }
    elif spec.is_group:
        configuration = {
            "deploymentType": "MODEL_GROUP",
            "modelGroupConfigurationDetails": {"modelGroupId": group_id},
            "infrastructureConfigurationDetails": {"infrastructureType": "INSTANCE_POOL", **_pool(spec, candidate)},
        }
    else:
        configuration = {"deploymentType": "SINGLE_MODEL", "modelConfigurationDetails": model | _pool(spec, candidate)}
    configuration["environmentConfigurationDetails"] = container_details(spec, candidate, model_ids)
    return _without_nulls({"modelDeploymentConfigurationDetails": configuration, "categoryLogDetails": _logs(spec)})


def reference_details(path: BucketPath) -> Json:
    # Without the slash, the prefix "llama" would also bring "llama-70b".
    prefix = path.prefix if path.prefix.lower().endswith(".gguf") else path.prefix and f"{path.prefix}/"
    reference = {
        "modelArtifactReferenceType": "OSS",
        "namespace": path.namespace,
        "bucketName": path.bucket,
        "prefix": prefix or None,
    }
    return {"modelArtifactReferences": [_without_nulls(reference)]}


def group_details(spec: Spec, candidate: Candidate, model_ids: ModelIds) -> Json:
    kind: Json = {"type": "STACKED", "baseModelId": model_ids[spec.model[0].source]}
    if len(spec.model) > 1:
        # Some of Oracle's images read this from the environment, and others from the group, where oracle-ads puts it.
        config = _group_config(spec, candidate, model_ids).items()
        metadata = [{"key": key, "value": value, "category": "Other"} for key, value in config]
        kind = {"type": "HOMOGENEOUS", "customMetadataList": metadata}
    members: dict[str, Json] = {}  # a catalogue entry joins once, however many names it is served under
    for weights in spec.weights:
        key = weights.name if re.fullmatch(r"[\w-]{1,32}", weights.name) else None
        members.setdefault(weights.source, _without_nulls({"modelId": model_ids[weights.source], "inferenceKey": key}))
    return {
        "createType": "CREATE",
        "modelGroupDetails": kind,
        "memberModelEntries": {"memberModelDetails": list(members.values())},
    }


def _gpus_needed(spec: Spec) -> int:
    return sum(model.gpu_count or 0 for model in spec.model)


def _pool(spec: Spec, candidate: Candidate) -> Json:
    size = None
    if candidate.shape.lower().endswith(".flex"):
        if not candidate.ocpus or not candidate.memory_gb:
            raise InputError(f"{candidate.shape} needs a size. Pass a dict of shape, ocpus and memory_gb.")
        size = {"ocpus": candidate.ocpus, "memoryInGBs": candidate.memory_gb}
    return {
        "instanceConfiguration": {
            "instanceShapeName": candidate.shape,
            "modelDeploymentInstanceShapeConfigDetails": size,
            "subnetId": spec.subnet_id,
            "networkAccessType": "CUSTOM_NETWORKING" if spec.subnet_id else None,
            "privateEndpointId": spec.private_endpoint_id,
            "capacityReservationIds": list(spec.capacity_reservation_ids) or None,
        },
        "scalingPolicy": {"policyType": "FIXED_SIZE", "instanceCount": spec.instance_count},
        "bandwidthMbps": spec.bandwidth_mbps,
        "maximumBandwidthMbps": spec.max_bandwidth_mbps,
    }


def _managed_cluster(spec: Spec, target: ComputeTarget, candidate: Candidate) -> Json:
    request = {"ocpus": target.ocpus, "memoryInGBs": target.memory_gb, "gpus": candidate.gpu_count or None}
    return {
        "infrastructureType": "MANAGED_COMPUTE_CLUSTER",
        "computeTargetId": target.id,
        "modelDeploymentResourceConfiguration": {"resourceRequestConfiguration": request},
        "scalingPolicy": {"policyType": "FIXED_SIZE", "instanceCount": spec.instance_count},
        "networkConfiguration": spec.subnet_id and {"networkType": "CUSTOM_NETWORK", "subnetId": spec.subnet_id},
    }


def _logs(spec: Spec) -> Json | None:
    if not spec.logs:
        return None
    logs = {"access": spec.logs.access_id, "predict": spec.logs.predict_id}
    return {kind: {"logGroupId": spec.logs.group_id, "logId": id_} for kind, id_ in logs.items() if id_}


def _without_nulls(body: Json) -> Json:
    return {
        name: _without_nulls(value) if isinstance(value, dict) else value
        for name, value in body.items()
        if value is not None
    }


def container_details(spec: Spec, candidate: Candidate, model_ids: ModelIds) -> dict[str, Any]:
    container, image = spec.container, spec.container.image
    flags_in = container.flags_in or ("environment" if image.is_managed or len(spec.model) > 1 else "command")
    start = (*container.entrypoint, *container.command)
    container.server.accept(parse_flags([word for word in start if word.startswith("--") and " " not in word]))
    if flags_in == "environment":
        launch_env, arguments = _start_script_env(spec, candidate, model_ids), []
    else:
        launch_env, arguments = {}, _arguments(spec, candidate, model_ids)
    if arguments and start[-1:] == ("-c",):
        raise InputError("container: the command ends in -c, so a shell would run the flags as a script.")

    env, command = _environment(spec, launch_env), [*container.command, *arguments]
    _check_size("environment", env)
    _check_size("command, flags and entrypoint", [*container.entrypoint, *command])
    return {
        "environmentConfigurationType": "OCIR_CONTAINER",
        "image": image.path,
        "imageDigest": image.digest,
        "entrypoint": list(container.entrypoint) or None,
        "cmd": command or None,
        "serverPort": container.port,
        "healthCheckPort": container.health_port or container.port,
        "environmentVariables": env,
        "predictApiSpecification": None if container.kind == "custom" else "openai",
    }


def _arguments(spec: Spec, candidate: Candidate, model_ids: ModelIds) -> list[str]:
    server, model = spec.container.server, spec.model[0]
    fixed = _present(
        (server.host_flag, "0.0.0.0"),
        (server.port_flag, spec.container.port),
    )
    adapters = [f"{adapter.name}={_mounted(spec, adapter, model_ids)}" for adapter in model.adapters]
    lora: Flags = (("--lora-modules", *adapters),) if adapters else ()
    path = _mounted(spec, model, model_ids)
    named = ((path,),) if _runs_vllm_serve(spec) else _present((server.model_flag, path))
    return words((*named, *fixed, *_model_flags(spec, model, candidate), *lora))


def _runs_vllm_serve(spec: Spec) -> bool:
    """That command takes the model as its first argument, and the api_server module only as a flag."""
    container = spec.container
    start = " ".join((*container.entrypoint, *container.command)).split()
    if container.kind != "vllm" or container.entrypoint or "serve" in start:
        return container.kind == "vllm" and "serve" in start
    version = re.match(r"v?(0)\.(\d+)(?:\.(\d+))?", container.image.version)
    return not version or tuple(map(int, version.groups("0"))) >= _FIRST_IMAGE_WITH_SERVE


def _start_script_env(spec: Spec, candidate: Candidate, model_ids: ModelIds) -> dict[str, str]:
    """Oracle's images start the server from a script that reads these variables."""
    for weights in spec.weights:
        check_plain("The path of a model", _mounted(spec, weights, model_ids))
    if spec.is_group:
        return _group_config(spec, candidate, model_ids)
    model, server = spec.model[0], spec.container.server
    flags = _model_flags(spec, model, candidate)
    env = {"PARAMS": as_text(flags), **_model_place(spec, model, model_ids)}
    if parallel := [flag[-1] for flag in flags if flag[0] == server.parallel_flag]:
        env["TENSOR_PARALLELISM"] = parallel[-1]
    return env


def _model_place(spec: Spec, model: Model, model_ids: ModelIds) -> dict[str, str]:
    """Oracle's script joins MODEL, BASE_MODEL and BASE_MODEL_FILE. For one model, oracle-ads leaves MODEL unset."""
    path = model.path_in_artifact
    if not path or not spec.container.image.is_managed:
        return {"MODEL": _mounted(spec, model, model_ids)}
    if spec.container.kind == "llama.cpp" and path.lower().endswith(".gguf"):
        folder, _, file = path.rpartition("/")
        return {"BASE_MODEL": folder, "BASE_MODEL_FILE": file}
    return {"BASE_MODEL": path}


def _group_config(spec: Spec, candidate: Candidate, model_ids: ModelIds) -> dict[str, str]:
    entries = [_group_entry(spec, model, candidate, model_ids) for model in spec.model]
    return {"MULTI_MODEL_CONFIG": json.dumps({"models": entries}, separators=(",", ":"))}


def _group_entry(spec: Spec, model: Model, candidate: Candidate, model_ids: ModelIds) -> dict[str, Any]:
    def located(weights: Weights) -> dict[str, str]:
        return {"model_id": model_ids[weights.source], "model_path": _relative(spec, weights, model_ids)}

    return {
        **located(model),
        "params": as_text(_model_flags(spec, model, candidate)),
        "model_task": _TASKS[model.task][1],
        "fine_tune_weights": [{**located(adapter), "model_name": adapter.name} for adapter in model.adapters],
    }


def _model_flags(spec: Spec, model: Model, candidate: Candidate) -> Flags:
    """Our defaults, then the selector's flags, then the container's, then the model's own."""
    container, server = spec.container, spec.container.server
    gpus = model.gpu_count or candidate.tensor_parallel or candidate.gpu_count
    defaults = _present(
        (server.name_flag, model.name),
        (server.parallel_flag, gpus),
        (server.context_flag, candidate.max_model_len),
    )
    if model.adapters:
        defaults += (("--enable-lora",), ("--max-lora-rank", str(_MAX_LORA_RANK)))
    if container.kind == "llama.cpp":
        defaults += _present(("--n-gpu-layers", 999 if gpus else None))
        defaults += (("--embeddings",),) if model.task == "embedding" else ()
    selected = server.accept(candidate.vllm_flags) if container.kind == "vllm" else ()
    own = merge(server.accept(container.flags), server.accept(model.flags))
    names = {flag[0] for flag in own}
    if model.gpu_count and server.parallel_flag in names:
        raise InputError(f"The model {model.name} has a gpu_count, so leave out {server.parallel_flag}.")
    if model.adapters and "--lora-modules" in names:
        raise InputError(f"The model {model.name} has adapters, so leave out --lora-modules.")
    return merge(defaults, server.presets, selected, _present((server.parallel_flag, model.gpu_count)), own)


def _environment(spec: Spec, launch_env: Mapping[str, str]) -> dict[str, str]:
    container = spec.container
    of_models: dict[str, str] = {}
    for model in spec.model:
        for name, value in model.env.items():
            if of_models.setdefault(name, value) != value:
                raise InputError(f"Two models give {name} different values, but they share one container.")
    own = container.env | of_models
    if taken := sorted(own.keys() & (launch_env.keys() - {"MODEL", "BASE_MODEL", "BASE_MODEL_FILE"})):
        raise InputError(f"env: {', '.join(taken)} is made from the models and flags. Pass flags instead.")
    defaults = {
        **container.server.env,
        "MODEL_DEPLOY_PREDICT_ENDPOINT": container.predict_path or _TASKS[spec.model[0].task][0],
        "MODEL_DEPLOY_HEALTH_ENDPOINT": container.health_path,
    }
    return {**defaults, **launch_env, **own}


def _present(*pairs: tuple[str | None, object]) -> Flags:
    return tuple((name, str(value)) for name, value in pairs if name and value)


def _relative(spec: Spec, weights: Weights, model_ids: ModelIds) -> str:
    """Each member of a group has a folder named after its id."""
    return "/".join(filter(None, (model_ids[weights.source] if spec.is_group else "", weights.path_in_artifact)))


def _mounted(spec: Spec, weights: Weights, model_ids: ModelIds) -> str:
    return f"{_MOUNT}/{_relative(spec, weights, model_ids)}".rstrip("/")


def _check_size(what: str, value: object) -> None:
    # OCI does not say how it counts, so count the punctuation too.
    size = len(json.dumps(value, separators=(",", ":"), ensure_ascii=False).encode())
    if size >= _SIZE_LIMIT:
        raise InputError(f"The container's {what} would take {size:,} bytes. OCI allows under {_SIZE_LIMIT:,}.")
