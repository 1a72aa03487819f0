import json
import logging

import pytest

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm.gpu._checkpoint import ModelFacts
from airflow_provider_llm.gpu._selection import choose
from tests.gpu.models import DENSE, options

GB = 10**9


@pytest.fixture
def config(reference):
    def read(name):
        (path,) = (reference / "model-configs").glob(f"*--{name}.json")
        return json.loads(path.read_text())

    return read


def offer(*names):
    return [{"name": name, "core_count": 4, "memory_gb": 60, "series": "UNKNOWN_ENUM_VALUE"} for name in names]


def test_the_result_is_plain_json_with_ordered_fallbacks():
    choice = choose(DENSE, context_length=4096, concurrency=2, weight_bytes=15 * GB)
    assert json.loads(json.dumps(choice, allow_nan=False)) == choice
    fallbacks = choice.pop("fallbacks")
    assert choice == {
        "format_version": 1,
        "shape": "VM.GPU.A10.1",
        "gpu_count": 1,
        "tensor_parallel": 1,
        "max_model_len": 4096,
        "vllm_flags": ["--tensor-parallel-size", "1", "--max-model-len", "4096", "--gpu-memory-utilization", "0.9"],
        "hourly_usd": 2.0,
        "weight_bytes": 15 * GB,
        "kv_cache_bytes": 2 * 4096 * 128 * 1024,
    }
    assert all(fallback.keys() == choice.keys() for fallback in fallbacks)
    assert [fallback["shape"] for fallback in fallbacks[-2:]] == ["BM.GPU.MI300X.8", "BM.GPU.GB200.4"]
    *prices, unknown = (fallback["hourly_usd"] for fallback in fallbacks[:-2])
    assert prices == sorted(prices)
    assert unknown is None


def test_the_a10_calibration_is_met_on_the_safe_side(config):
    llama, measured_tokens = config("Llama-3.1-8B"), 37_696
    with pytest.raises(InputError, match=r"context_length=\d+ fits") as error:
        choose(llama, context_length=measured_tokens, offered=offer("VM.GPU.A10.1"))
    tokens = int(str(error.value).split("context_length=")[1].split()[0])
    assert 0.9 * measured_tokens <= tokens < measured_tokens
    assert choose(llama, context_length=tokens)["shape"] == "VM.GPU.A10.1"
    assert choose(llama, context_length=tokens + 1)["shape"] == "VM.GPU.A10.2"


@pytest.mark.parametrize(
    ("name", "shape", "tensor_parallel"),
    [
        ("SmolLM2-360M-Instruct", "VM.GPU.A10.1", 1),
        ("Qwen2.5-7B-Instruct-AWQ.RECONSTRUCTED", "VM.GPU.A10.1", 1),
        ("gpt-oss-20b", "VM.GPU.A10.1", 1),
        ("Qwen3-VL-8B-Instruct", "VM.GPU.A10.2", 2),
        ("Qwen3-32B", "BM.GPU.A10.4", 4),
        ("gemma-3-27b-it", "BM.GPU.A10.4", 4),
        ("Mixtral-8x7B-v0.1", "BM.GPU.L40S.4", 4),  # by price: BM.GPU4.8 has the lower cost rank
        ("Qwen3-235B-A22B-Instruct-2507-FP8", "BM.GPU.H200.8", 4),  # 8 would cut its FP8 blocks
        ("DeepSeek-V3", "BM.GPU.H200.8", 8),
    ],
)
def test_picks_for_public_models(config, name, shape, tensor_parallel):
    choice = choose(config(name))
    assert (choice["shape"], choice["tensor_parallel"]) == (shape, tensor_parallel)


def test_old_gpus_and_cpus_are_never_offered_and_the_log_says_why(caplog):
    offered = offer("VM.GPU2.1", "VM.GPU3.4", "VM.Standard2.4", "BM.GPU.T1.2", "VM.GPU.A10.1", "VM.GPU.A10.2")
    with caplog.at_level(logging.INFO, "airflow_provider_llm"):
        choice = choose(DENSE, concurrency=8, offered=offered)
    assert list(options(choice)) == ["VM.GPU.A10.2"]
    rows = {message.split()[0]: message for message in caplog.messages}
    assert rows["VM.GPU2.1"].endswith("too old for vLLM")
    assert rows["VM.GPU3.4"].endswith("too old for vLLM")
    assert rows["VM.Standard2.4"].endswith("serves only GGUF")
    assert "2 x GPU" in rows["BM.GPU.T1.2"]
    assert "memory unknown" in rows["BM.GPU.T1.2"]
    assert rows["VM.GPU.A10.1"].endswith("too small")
    assert rows["VM.GPU.A10.2"].endswith("fits")


def test_gpus_that_the_heads_cannot_use_do_not_count():
    model = DENSE | {"hidden_size": 3584, "num_attention_heads": 28, "num_key_value_heads": 4}
    choice = choose(model, offered=offer("BM.GPU4.8"))
    assert (choice["gpu_count"], choice["tensor_parallel"], choice["hourly_usd"]) == (8, 4, 24.4)
    with pytest.raises(InputError, match="too small on 4 of 8 GPUs: 28 attention heads"):
        choose(model, weight_bytes=200 * GB, offered=offer("BM.GPU4.8"))


def test_replicated_caches_are_counted():
    found = options(choose(DENSE | {"num_key_value_heads": 2}))
    single = found["VM.GPU.A10.1"]["kv_cache_bytes"]
    assert found["VM.GPU.A10.2"]["kv_cache_bytes"] == single
    assert found["BM.GPU.H100.8"]["kv_cache_bytes"] == 4 * single


def test_fp8_needs_a_gpu_listed_for_it():
    model = DENSE | {"quantization_config": {"quant_method": "fp8"}}
    assert choose(model)["shape"] == "BM.GPU.L40S.4"
    assert choose(model, shape_index={"VM.GPU.A10.1": {"quantizations": ["FP8"]}})["shape"] == "VM.GPU.A10.1"


def test_performance_follows_the_rank_and_an_unknown_price_never_wins_on_cost():
    offered = offer("BM.GPU.B4.8", "BM.GPU.H100.8", "BM.GPU.H200.8")
    assert list(options(choose(DENSE, offered=offered)))[-1] == "BM.GPU.B4.8"
    assert choose(DENSE, offered=offered, optimize="performance")["shape"] == "BM.GPU.H200.8"
    assert choose(DENSE, offered=offered[:1], instance_count=2)["hourly_usd"] is None


def test_limits_count_every_gpu_of_every_instance_and_are_read_once():
    asked = []

    def remaining(name):
        asked.append(name)
        return {"ds-gpu-a10-count": 4, "ds-gpu4-count": None}[name]

    found = options(choose(DENSE, remaining_limit=remaining, instance_count=2))
    assert (found["VM.GPU.A10.1"]["hourly_usd"], found["VM.GPU.A10.2"]["hourly_usd"]) == (4, 8)
    assert "BM.GPU.A10.4" not in found
    assert "BM.GPU4.8" in found
    assert sorted(asked) == ["ds-gpu-a10-count", "ds-gpu4-count"]


def test_a_cheaper_shape_that_needs_another_image_ranks_last_until_its_note_is_cleared():
    offered = offer("BM.GPU.MI300X.8", "BM.GPU.H200.8")
    assert list(options(choose(DENSE, offered=offered))) == ["BM.GPU.H200.8", "BM.GPU.MI300X.8"]
    assert choose(DENSE, offered=offered, shape_index={"BM.GPU.MI300X.8": {"note": None}})["shape"] == "BM.GPU.MI300X.8"


def test_a_pick_that_needs_another_image_warns(caplog):
    choose(DENSE, offered=offer("BM.GPU.MI300X.8"))
    assert "BM.GPU.MI300X.8 needs a ROCm image." in caplog.messages


def test_the_default_context_is_capped_by_the_model():
    assert choose(DENSE)["max_model_len"] == 8192
    assert choose(DENSE | {"max_position_embeddings": 2048})["max_model_len"] == 2048


@pytest.mark.parametrize(
    ("arguments", "phrases"),
    [
        ({"weight_bytes": 100 * GB}, ["needs 94.1 GiB", "VM.GPU.A10.2, has 48 GB", "not enough", "quantised", "limit"]),
        ({"concurrency": 64}, ["shorter context (context_length=", "(concurrency=22 fits)"]),
        (
            {"remaining_limit": lambda name: 0},
            ["higher service limit (VM.GPU.A10.1 needs 1 of ds-gpu-a10-count, 0 left)"],
        ),
        ({"offered": []}, ["No shapes are on offer"]),
        ({"offered": offer("VM.GPU3.4")}, ["VM.GPU3.4, has 64 GB (too old for vLLM)"]),
        ({"offered": offer("BM.GPU.T1.2")}, ["unknown memory", "shape_index"]),
    ],
)
def test_when_nothing_fits_the_error_says_what_would_help(arguments, phrases):
    with pytest.raises(InputError, match="No shape fits") as error:
        choose(DENSE, **{"offered": offer("VM.GPU.A10.1", "VM.GPU.A10.2"), **arguments})
    for phrase in phrases:
        assert phrase in str(error.value)


@pytest.mark.parametrize(
    "arguments",
    [
        {"context_length": 0},
        {"context_length": 131073},
        {"concurrency": -1},
        {"concurrency": True},
        {"optimize": "speed"},
        {"weight_bytes": 0},
        {"instance_count": 0},
    ],
)
def test_bad_arguments_are_named(arguments):
    with pytest.raises(InputError, match=f"^{next(iter(arguments))}"):
        choose(DENSE, **arguments)


def test_quantisation_groups_are_not_cut():
    awq = {"quant_method": "awq", "bits": 4, "group_size": 128}
    model = DENSE | {"intermediate_size": 86 * 128, "quantization_config": awq}
    assert choose(model, offered=offer("BM.GPU.A10.4"))["tensor_parallel"] == 2


def test_the_state_of_linear_attention_counts(config):
    model, needs = config("Qwen3.5-27B"), {"context_length": 16, "offered": offer("BM.GPU.A10.4")}
    assert choose(model, concurrency=8, **needs)["shape"] == "BM.GPU.A10.4"
    with pytest.raises(InputError, match="less concurrency"):
        choose(model, concurrency=1000, **needs)  # the KV cache alone is under 1 GiB


@pytest.fixture
def gguf(monkeypatch):
    facts = ModelFacts(config=DENSE, weight_bytes=5 * GB, is_gguf=True, name="model.gguf")
    monkeypatch.setattr("airflow_provider_llm.gpu._selection.read_model", lambda model, **_: facts)
    return facts.name


def test_gguf_gets_a_flexible_cpu_shape_sized_and_priced_for_it(gguf):
    choice = choose(gguf)
    assert (choice["shape"], choice["gpu_count"], choice["vllm_flags"]) == ("VM.Standard.E4.Flex", 0, [])
    assert (choice["ocpus"], choice["memory_gb"]) == (8, 10)
    assert choice["hourly_usd"] == pytest.approx(8 * 0.025 + 10 * 0.0015)
    assert choose(gguf, optimize="performance")["gpu_count"] > 0


def test_a_listed_cpu_shape_serves_gguf_within_its_ram(gguf):
    choice = choose(gguf, offered=offer("VM.Standard2.4"))
    assert (choice["gpu_count"], choice["hourly_usd"]) == (0, None)
    with pytest.raises(InputError, match="has 60 GB"):
        choose(gguf, weight_bytes=55 * GB, offered=offer("VM.Standard2.4"))
