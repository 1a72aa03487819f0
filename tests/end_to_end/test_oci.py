"""The example that rents GPUs leaves none running, however it ends."""

import json
import re
import threading
from contextlib import contextmanager

import pytest

from airflow_provider_llm.testing import OCIStandIn

TEXTS = [f"ticket {number}" for number in range(40)]
TASKS = ("select", "deploy", "summarise", "delete")
QWEN_7B = {
    "model_type": "qwen2",
    "hidden_size": 3584,
    "intermediate_size": 18944,
    "num_hidden_layers": 28,
    "num_attention_heads": 28,
    "num_key_value_heads": 4,
    "vocab_size": 152064,
    "max_position_embeddings": 32768,
    "tie_word_embeddings": False,
    "torch_dtype": "bfloat16",
    "hidden_act": "silu",
}


@contextmanager
def tenancy(scene, **settings):
    """A stand-in, with the example's parameters pointed at it and at local files."""
    files = {"model/config.json": [QWEN_7B], "tickets/tickets.jsonl": [{"text": text} for text in TEXTS]}
    for name, lines in files.items():
        (scene.folder / name).parent.mkdir()
        (scene.folder / name).write_text("\n".join(map(json.dumps, lines)))
    conn_id = f"oci_{scene.conf['conn_id']}"
    scene.conf = {"conn_id": conn_id, "model": str(scene.folder / "model"), "lake": str(scene.folder)}
    with OCIStandIn(lambda call: f"About {call.prompt.rpartition(': ')[2]}", **settings) as oci:
        scene.cluster.add_connection(conn_id, oci.connection)
        yield oci


def states(run):
    return [run.task(name).state for name in TASKS]


def assert_summarised_once(scene, oci):
    assert [(row["text"], row["answer"]) for row in scene.output("summaries")] == [
        (text, f"About {text}") for text in TEXTS
    ]
    assert oci.bill.total == len(TEXTS)


def kill_during_create(scene, oci):
    """Starts a run, and kills its deploy task once OCI has made the deployment but before it has said so."""
    created, killed = threading.Event(), threading.Event()

    def withhold_the_reply():
        created.set()
        killed.wait(60)

    oci.after("create", withhold_the_reply)
    run = scene.trigger("oci_gpu")
    scene.cluster.wait(created.is_set, "the deployment to be created")
    scene.cluster.worker(run.task("deploy").details["pid"]).kill()
    killed.set()
    return run


def test_a_run_leaves_nothing_running_and_the_next_reuses_its_answers(scene):
    with tenancy(scene) as oci:
        first = scene.trigger("oci_gpu")
        first.task("summarise").wait_for("success")
        second = scene.trigger("oci_gpu")
        second.task("summarise").wait_for("success")
        assert (first.wait(), second.wait()) == ("success", "success")

        assert [(each.id, each.state) for each in oci.deployments] == [
            (run.task("deploy").xcom()["id"], "DELETED") for run in (first, second)
        ]
        assert oci.deployments[0].shape == first.task("select").xcom()["shape"]
        assert [run.task("summarise").xcom()["sent"] for run in (first, second)] == [len(TEXTS), 0]
        assert_summarised_once(scene, oci)
        for name in ("select", "deploy", "delete"):
            tab = scene.cluster.api.page("/dags/oci_gpu/task", run_id=first.run_id, task_id=name)
            assert [text in tab for text in (oci.deployments[0].shape, "the cheapest", ">deleted<")] == [True] * 3
        key_line = oci.config["key_content"].splitlines()[5]
        assert not any(key_line in first.task(name).log() for name in TASKS)


@pytest.mark.slow
def test_the_overview_lists_a_deployment_whose_run_was_deleted(scene):
    with tenancy(scene) as oci:
        oci.hold()
        run, api = scene.trigger("oci_gpu"), scene.cluster.api
        scene.cluster.wait(lambda: oci.deployments, "the deployment")
        run.task("deploy").wait_for("deferred")
        oci.fail_next("delete", "denied", times=100)
        run.task("delete").mark_failed()  # Airflow keeps a run going until its teardown has ended
        run.mark_failed()
        run.wait()
        api.call("DELETE", run.path)
        listed = re.compile(rf"{re.escape(run.run_id)} <span[^>]*>run deleted.*{oci.deployments[0].id}", re.S)
        scene.cluster.wait(lambda: listed.search(api.page("/all/dags/overview")), "the deployment to be listed")


def test_a_failed_table_fails_the_run_and_only_its_own_deployment_is_deleted(scene):
    with tenancy(scene) as oci:
        oci.add_deployment()
        oci.fail_next("live", "denied", times=len(TEXTS))
        run = scene.trigger("oci_gpu")
        assert run.wait() == "failed"
        assert states(run) == ["success", "success", "failed", "success"]
        assert [each.state for each in oci.deployments] == ["ACTIVE", "DELETED"]


def test_a_deployment_whose_task_was_killed_for_good_is_still_deleted(scene):
    with tenancy(scene) as oci:
        oci.hold()
        run = kill_during_create(scene, oci)
        run.task("deploy").wait_for("up_for_retry", "deferred")
        assert oci.running == 1
        run.task("deploy").mark_failed()
        assert run.wait() == "failed"
        assert states(run) == ["success", "failed", "upstream_failed", "success"]
        assert [each.state for each in oci.deployments] == ["DELETED"]


@pytest.mark.slow
def test_the_retry_of_a_killed_deploy_adopts_its_deployment(scene):
    with tenancy(scene) as oci:
        oci.hold()
        run = kill_during_create(scene, oci)
        run.task("deploy").wait_for("deferred")
        oci.release()
        assert run.wait() == "success"
        assert run.task("deploy").try_number == 2
        assert [each.state for each in oci.deployments] == ["DELETED"]
        assert_summarised_once(scene, oci)
