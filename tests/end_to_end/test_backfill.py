"""Days through `airflow backfill create`: on an account that allows five jobs at a time, and under a budget."""

import json
import time
from collections import Counter

import pytest

pytestmark = [pytest.mark.slow, pytest.mark.timeout(1800)]

QUOTA = 5


def write_days(scene, month):
    """Each day has 100 tickets of its own, and 100 that every day has."""
    days = {}
    for number in range(1, 31):
        day = f"{month}-{number:02}"
        days[day] = [f"{owner} ticket {ticket}" for owner in ("shared", day) for ticket in range(100)]
        (scene.folder / f"{day}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in days[day]))
    return days


def start_backfill(scene, days):
    scene.bedrock.max_active_jobs = QUOTA
    dates = ("--from-date", min(days), "--to-date", max(days))
    conf = ("--dag-run-conf", json.dumps(scene.conf))
    scene.cluster.create_backfill("daily", *dates, *conf)


def backfills_closed(scene):
    """Airflow refuses another backfill until then, some seconds after the last run."""
    found = scene.cluster.api.call("GET", "/backfills", params={"dag_id": "daily"})["backfills"]
    return all(backfill["completed_at"] for backfill in found)


def finish_backfill(scene, days, started):
    """Returns the tasks, once each has succeeded at its first try and written its day."""

    def ended():
        runs = {run: state for run, state in scene.cluster.runs("daily").items() if min(days)[:7] in run.run_id}
        return set(runs.values()) <= {"success", "failed"} and runs

    tasks = [run.task("ask") for run in scene.cluster.wait(ended, "the backfill to end", patience=1500)]
    outcomes = Counter((task.state, task.try_number) for task in tasks)
    bedrock = scene.bedrock
    print(
        f"{len(tasks)} runs {dict(outcomes)}, {len(bedrock.jobs)} jobs from {bedrock.operations['create']} creates, "
        f"peak {bedrock.peak_active_jobs}, {bedrock.bill.total} billed for {len(bedrock.bill.answers)} distinct "
        f"requests, {time.monotonic() - started:.0f} s"
    )
    assert outcomes == {("success", 1): 30}
    scene.cluster.wait(lambda: backfills_closed(scene), "the scheduler to close the backfill")
    for day, texts in days.items():
        scene.assert_answered(f"ask{day}", texts)
    return tasks


def test_a_backfill_side_by_side_waits_for_the_quota_and_pays_once(lone_scene):
    bedrock, days, started = lone_scene.bedrock, write_days(lone_scene, "2025-01"), time.monotonic()
    bedrock.hold()
    start_backfill(lone_scene, days)
    lone_scene.cluster.wait(lambda: bedrock.operations["create"] >= 2 * QUOTA, "the quota to refuse jobs")
    bedrock.job_seconds = 10
    bedrock.release()

    tasks = finish_backfill(lone_scene, days, started)
    logs = "".join(task.log() for task in tasks)
    assert (bedrock.peak_active_jobs, len(bedrock.jobs)) == (QUOTA, 30)
    assert "reached the quota" in logs
    assert "being bought by other runs" in logs
    lone_scene.assert_billed_once(text for texts in days.values() for text in texts)
    assert sorted(task.xcom()["reused"] for task in tasks) == [0] + [100] * 29


def test_a_backfill_that_needs_eight_dollars_spends_five_and_goes_on_once_the_budget_is_raised(lone_scene):
    scene, cluster, bedrock = lone_scene, lone_scene.cluster, lone_scene.bedrock
    bedrock.respond, bedrock.job_seconds = lambda call: "1234", 2  # one token, so a day costs $0.50
    days = {f"2025-01-{day:02}": [f"day {day} ticket {ticket}" for ticket in range(400)] for day in range(1, 17)}
    for day, texts in days.items():
        (scene.folder / f"{day}.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))

    def ended():
        runs = cluster.runs("budgeted")
        return len(runs) == 16 and set(runs.values()) <= {"success", "failed"} and [run.task("ask") for run in runs]

    cluster.api.call("POST", "/variables", json={"key": "backfill_usd", "value": "5"})
    dates = ("--from-date", min(days), "--to-date", max(days))
    cluster.create_backfill("budgeted", *dates, "--max-active-runs", "16", "--dag-run-conf", json.dumps(scene.conf))
    tasks = cluster.wait(ended, "the backfill to end", patience=900)
    failed, billed = [task for task in tasks if task.state == "failed"], bedrock.bill.output_tokens / 800
    print(f"{16 - len(failed)} runs finished, for ${billed:.2f}.")
    assert billed <= 5
    assert 16 - len(failed) >= 8
    assert {task.try_number for task in tasks} == {1}
    assert all("Raise its usd and clear the task" in task.log() for task in failed)

    cluster.api.call("PATCH", "/variables/backfill_usd", json={"key": "backfill_usd", "value": "9"})
    cluster.api.call("POST", "/dags/budgeted/clearTaskInstances", json={"dry_run": False, "only_failed": True})
    assert {task.state for task in cluster.wait(ended, "the cleared runs to end", patience=900)} == {"success"}
    scene.assert_billed_once(text for texts in days.values() for text in texts)
