import json

import pytest

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import checked
from airflow_provider_llm._oci.candidates import named_candidates
from airflow_provider_llm._oci.payloads import container_details
from airflow_provider_llm._oci.servers import parse_image
from airflow_provider_llm._oci.settings import Spec

IMAGE = "iad.ocir.io/acme/llm/vllm-openai:v0.11"
MANAGED = "dsmc://odsc-vllm-serving:0.11"
SOURCE = "oci://weights@acme/qwen/"
MOUNT = "/opt/ds/model/deployed_model"
PICK = {"shape": "VM.GPU.A10.2", "gpu_count": 2, "tensor_parallel": 2, "max_model_len": 8192}


def spec(model=SOURCE, shape="VM.GPU.A10.2", **container):
    return checked(Spec, {"model": model, "shape": shape, "container": {"image": IMAGE, **container}})


def details(*arguments, **container):
    made = spec(*arguments, **container)
    ids = {weights.source: f"id-{weights.name}" for weights in made.weights}
    return container_details(made, named_candidates(made)[0], ids)


@pytest.mark.parametrize(
    ("path", "parts"),
    [
        (IMAGE, ("iad.ocir.io", "acme/llm/vllm-openai", "v0.11", None)),
        (MANAGED, ("dsmc", "odsc-vllm-serving", "0.11", None)),
        (f"r.example:5000/a:1@sha256:{'0' * 64}", ("r.example:5000", "a", "1", f"sha256:{'0' * 64}")),
    ],
)
def test_an_image_path_is_taken_apart(path, parts):
    assert parse_image(path) == parts
    assert parse_image(path).path == path.partition("@")[0]


@pytest.mark.parametrize("path", ["vllm/vllm-openai:1", "iad.ocir.io/acme/vllm", "https://iad.ocir.io/a/b:1", ""])
def test_an_image_needs_a_registry_and_a_version(path):
    with pytest.raises(InputError, match=r"container\.image: must read"):
        spec(image=path)


@pytest.mark.parametrize(
    ("kind", "path", "command"),
    [
        (
            "vllm",
            "",
            f"--model {MOUNT}/qwen --host 0.0.0.0 --port 8080 --served-model-name odsc-llm "
            "--tensor-parallel-size 2 --max-model-len 8192 --seed 42",
        ),
        ("tgi", "", f"--model-id {MOUNT}/qwen --hostname 0.0.0.0 --port 8080 --num-shard 2 --max-total-tokens 8192"),
        (
            "llama.cpp",
            "q4.gguf",
            f"--model {MOUNT}/qwen/q4.gguf --host 0.0.0.0 --port 8080 --alias odsc-llm --ctx-size 8192 "
            "--n-gpu-layers 999",
        ),
    ],
)
def test_each_server_gets_its_own_flags(kind, path, command):
    assert details({"source": SOURCE, "path": path}, PICK, kind=kind)["cmd"] == command.split()


def test_a_custom_image_gets_only_what_the_user_gave():
    made = details(
        kind="custom",
        entrypoint=["python"],
        command=["serve.py"],
        flags={"--port": 9000, "--my_flag": True},
        port=9000,
        health_port=9001,
        predict_path="/run",
        env={"WORKERS": 2},
    )
    assert (made["entrypoint"], made["cmd"]) == (["python"], ["serve.py", "--port", "9000", "--my_flag"])
    assert (made["serverPort"], made["healthCheckPort"]) == (9000, 9001)
    assert made["environmentVariables"] == {
        "MODEL_DEPLOY_PREDICT_ENDPOINT": "/run",
        "MODEL_DEPLOY_HEALTH_ENDPOINT": "/health",
        "WORKERS": "2",
    }


@pytest.mark.parametrize(
    "flags",
    [
        {"max_model_len": 2048, "--enforce-eager": True, "--dtype": None},
        ["--max-model-len=2048", "--enforce-eager"],
        "--max_model_len 2048 --enforce-eager",
    ],
)
def test_users_flags_replace_the_defaults(flags):
    command = details(SOURCE, PICK | {"vllm_flags": ["--max-model-len", "8192"]}, flags=flags)["cmd"]
    assert command[-3:] == ["--max-model-len", "2048", "--enforce-eager"]
    assert command.count("--max-model-len") == 1


@pytest.mark.parametrize(
    "container",
    [
        {"flags": "--port=9000"},
        {"flags": {"served_model_name": "x"}},
        {"flags": "--served-model x"},
        {"flags": {"--dtype": ["half", "--seed", 1]}},
        {"command": ["--host", "localhost"]},
        {"kind": "tgi", "flags": "--trust-remote-code"},
        {"kind": "tgi", "flags": "--num-shard 2"},
        {"kind": "llama.cpp", "flags": "-m other.gguf"},
    ],
)
def test_restricted_flags_are_refused_however_they_are_spelt(container):
    with pytest.raises(InputError, match="is restricted"):
        details("oci://weights@acme/q4.gguf", **container)


@pytest.mark.parametrize("value", ["a b", "$(date)", "a;b", '{"image":1}'])
def test_a_value_stays_one_argument_and_never_reaches_a_script(value):
    assert details(flags={"--chat-template": value})["cmd"][-2:] == ["--chat-template", value]
    with pytest.raises(InputError, match="shell syntax"):
        details(image=MANAGED, flags={"--chat-template": value})


def test_oracles_images_read_their_flags_from_the_environment():
    made = details(image=MANAGED)
    env = made["environmentVariables"]
    assert made["cmd"] is None
    assert env["PARAMS"] == "--served-model-name odsc-llm --tensor-parallel-size 2 --seed 42"
    assert (env.get("MODEL"), env["BASE_MODEL"], env["TENSOR_PARALLELISM"]) == (None, "qwen", "2")


def test_oracles_llama_cpp_image_gets_the_folder_and_the_file_apart():
    env = details({"source": SOURCE, "path": "q4/m.gguf"}, image=MANAGED, kind="llama.cpp")["environmentVariables"]
    assert (env.get("MODEL"), env["BASE_MODEL"], env["BASE_MODEL_FILE"]) == (None, "qwen/q4", "m.gguf")


def test_adapters_are_loaded_under_their_names():
    made = details({"source": SOURCE, "adapters": [{"name": "sql", "source": "oci://weights@acme/sql"}]})
    assert made["cmd"][:2] == ["--model", f"{MOUNT}/id-odsc-llm/qwen"]
    assert made["cmd"][-2:] == ["--lora-modules", f"sql={MOUNT}/id-sql/sql"]
    assert "--enable-lora --max-lora-rank 256" in " ".join(made["cmd"])


def test_the_users_own_lora_rank_replaces_ours():
    model = {"source": SOURCE, "adapters": [{"name": "sql", "source": "oci://weights@acme/sql"}]}
    command = details(model, flags={"max_lora_rank": 8})["cmd"]
    assert [command[n + 1] for n, word in enumerate(command) if word == "--max-lora-rank"] == ["8"]


@pytest.mark.parametrize(
    ("version", "start", "as_flag"),
    [
        ("v0.11.0", {}, True),
        ("v0.11.1", {}, False),
        ("v0.36.0-cu130", {}, False),
        ("latest", {}, False),
        ("v0.10.2", {"entrypoint": ["vllm", "serve"]}, False),
        ("v0.36.0", {"entrypoint": ["python3", "-m", "vllm.entrypoints.openai.api_server"]}, True),
    ],
)
def test_vllm_serve_gets_the_model_as_its_first_argument(version, start, as_flag):
    command = details(image=f"iad.ocir.io/acme/vllm-openai:{version}", **start)["cmd"]
    assert command[: command.index("--host")] == ["--model"] * as_flag + [f"{MOUNT}/qwen"]


def test_several_models_each_have_their_gpus_task_flags_and_path():
    models = [
        {"name": "a", "source": SOURCE, "gpu_count": 2, "flags": "--dtype half", "env": {"ONE": "1"}},
        {"name": "b", "source": "oci://weights@acme/e5", "path": "v2", "gpu_count": 1, "task": "embedding"},
    ]
    env = details(models, "BM.GPU.A10.4", image=MANAGED)["environmentVariables"]
    first, second = json.loads(env["MULTI_MODEL_CONFIG"])["models"]
    assert first["params"] == "--served-model-name a --seed 42 --tensor-parallel-size 2 --dtype half"
    assert (second["model_path"], second["model_task"], env["ONE"]) == ("id-b/e5/v2", "text_embedding", "1")
    models[1]["env"] = {"ONE": "2"}
    with pytest.raises(InputError, match="share one container"):
        details(models, "BM.GPU.A10.4", image=MANAGED)


def test_the_serving_digest_follows_what_changes_answers_and_nothing_else():
    base = spec().serving_digest
    assert base == "b259ce72fc185ccccb5820fe30a5abc6"
    same = [spec(shape=PICK), spec(SOURCE.rstrip("/"), "BM.GPU.H100.8"), spec(flags="-tp 1"), spec(port=9000)]
    assert {each.serving_digest for each in same} == {base}
    different = [
        spec("oci://weights@acme/llama"),
        spec(image=f"{IMAGE}.1"),
        spec(flags="--dtype half"),
        spec(env={"VLLM_USE_V1": "0"}),
        spec({"source": SOURCE, "adapters": [{"name": "sql", "source": "oci://weights@acme/sql"}]}),
    ]
    assert len({base, *(each.serving_digest for each in different)}) == 6
