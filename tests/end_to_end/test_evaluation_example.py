"""The example that evaluates, gates and then runs the table with the winner."""

import json

import pytest

from tests.end_to_end.examples import lake, table_at, triage_of

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def put_labels(bedrock, shift=0):
    rows = ({"text": f"ticket {n}", "category": triage_of(n + shift)["category"]} for n in range(250))
    bedrock.s3.put_object(Bucket=bedrock.bucket, Key="labelled/a.jsonl", Body="\n".join(map(json.dumps, rows)))


def test_the_winner_runs_the_table_and_a_failed_gate_holds_it_back(scene):
    bedrock = scene.bedrock
    put_labels(bedrock)
    bedrock.hold(answered=50)
    with lake(scene, "2026-01-07", rows=260) as day:
        run = scene.trigger("evaluate_first", logical_date=day)
        evaluation = run.task("evaluate")
        evaluation.wait_for("deferred")
        assert [job.records for job in bedrock.jobs] == [200, 200]
        bedrock.release()
        assert run.wait() == "success"
        receipt = run.task("triage").xcom()
        assert (evaluation.xcom("best"), receipt["model"]) == ("haiku", evaluation.xcom()["model"])
        assert (receipt["reused"], bedrock.bill.total) == (200, 460)
        assert "haiku (best)" in evaluation.log()

        put_labels(bedrock, shift=1)
        run = scene.trigger("evaluate_first", logical_date="2026-01-08T00:00:00Z")
        assert run.wait() == "failed"
        assert (run.task("triage").state, bedrock.bill.total) == ("upstream_failed", 460)
        assert run.task("evaluate").xcom("summary")["variants"]["haiku"]["accuracy"] == 0

    assert len(table_at(bedrock, "categories/2026-01-07")) == 260
    assert bedrock.s3.head_object(Bucket=bedrock.bucket, Key="evaluations/2026-01-08/report.html")["ContentLength"]
