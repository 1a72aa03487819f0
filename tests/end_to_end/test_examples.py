"""The DAGs that users copy: those in `dags_examples/`, and the one in docs/testing.md."""

import re
from pathlib import Path

import pytest

from airflow_provider_llm.testing import OpenAIStandIn
from tests.end_to_end.examples import lake, table_at, triage_of


def test_the_table_example_defers_and_gives_each_row_its_own_answer(scene):
    bedrock = scene.bedrock
    bedrock.hold(answered=400)
    with lake(scene, "2026-01-01", rows=1030) as day:
        run = scene.trigger("bedrock_table", logical_date=day)
        triage = run.task("triage")
        triage.wait_for("deferred")
        triage.wait_for_log("400 of 1,030 done")
        assert triage.state == "deferred"
        bedrock.release()
        triage.wait_for("success")
        run.task("draft_replies").wait_for("success")

    assert [(row["id"], row["answer"], row["answer_status"]) for row in table_at(bedrock, "triage/2026-01-01")] == [
        (number, triage_of(number), "ok") for number in range(1030)
    ]
    urgent_billing = range(0, 1030, 21)
    assert [row["reply"] for row in table_at(bedrock, "replies/2026-01-01")] == [
        f"Reply to {number}" for number in urgent_billing
    ]
    assert (bedrock.bill.batch, bedrock.bill.live) == (1030, len(urgent_billing))
    assert (triage.xcom()["sent"], triage.try_number) == (1030, 1)


def test_the_steps_example_writes_the_table_and_cancels_nothing(scene):
    with lake(scene, "2026-01-02", rows=120) as day:
        run = scene.trigger("bedrock_steps", logical_date=day)
        assert run.wait() == "success"
    assert run.task("cancel").state == "skipped"
    assert [row["answer"] for row in table_at(scene.bedrock, "summaries/2026-01-02")] == [
        f"Reply to {number}" for number in range(120)
    ]
    assert [(row["id"], row["answer"]) for row in run.task("results").xcom()] == [
        (number, f"Reply to {number}") for number in range(120)
    ]


def test_the_steps_example_cancels_the_job_and_fails_when_the_sensor_does(scene):
    scene.bedrock.hold()
    with lake(scene, "2026-01-03", rows=120) as day:
        run = scene.trigger("bedrock_steps", logical_date=day)
        run.task("wait").wait_for("deferred")
        scene.bedrock.fail_next("get", "denied", times=100)
        assert run.wait() == "failed"
    assert [run.task(name).state for name in ("wait", "results", "cancel")] == ["failed", "upstream_failed", "success"]
    assert [job.state for job in scene.bedrock.jobs] == ["cancelled"]


@pytest.mark.slow
def test_the_example_on_the_testing_page_passes(scene):
    page = (Path(__file__).parents[2] / "docs" / "testing.md").read_text()
    for name, code in re.findall(r"```python\n# (\S+\.py)\n(.*?)```", page, re.DOTALL):
        (scene.folder / name).parent.mkdir(exist_ok=True)
        (scene.folder / name).write_text(code)
    own_home = {
        "AIRFLOW_HOME": str(scene.folder),
        "AIRFLOW__DATABASE__SQL_ALCHEMY_CONN": f"sqlite:///{scene.folder}/airflow.db",
        "PYTHONPATH": str(scene.folder),
    }
    scene.cluster.python("-m", "airflow", "db", "migrate", environment=own_home)
    assert "1 passed" in scene.cluster.python("-m", "pytest", str(scene.folder / "tests"), environment=own_home)


def test_the_embeddings_example(scene):
    with OpenAIStandIn() as openai, lake(scene, "2026-01-04", rows=30):
        scene.cluster.add_connection("openai_default", openai.connection)
        assert scene.trigger("embeddings").wait() == "success"
        assert openai.bill.batch == 30
    assert {len(row["embedding"]) for row in table_at(scene.bedrock, "embeddings")} == {256}
