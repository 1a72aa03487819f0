"""A deferred task with a fallback, stopped at each of its steps."""

import json
import signal
import threading
from urllib.parse import quote

import pytest
from playwright.sync_api import expect

from airflow_provider_llm.testing import Reply
from tests.end_to_end.scene import Scene
from tests.end_to_end.site import in_both_themes
from tests.end_to_end.site import page as page
from tests.end_to_end.site import site as site
from tests.end_to_end.test_ui import open_tab
from tests.tab import Tab

pytestmark = [pytest.mark.slow, pytest.mark.sweep]

TICKETS = [f"ticket {number}" for number in range(240)]


def hard(texts):
    return [text for text in texts if int(text.split()[1]) % 2]


def night(scene, dear, texts):
    (scene.folder / "tickets.jsonl").write_text("\n".join(json.dumps({"text": text}) for text in texts))
    scene.conf["dear"] = dear.conf
    scene.bedrock.respond = lambda call: Reply("No.", finish="refusal") if hard([call.prompt]) else "small"
    dear.bedrock.respond = lambda call: "large"
    return scene.trigger("fallback").task("ask")


def assert_paid_once(scene, dear, texts, ever):
    assert [(row["text"], row["answer"]) for row in scene.output("ask")] == [
        (text, "large" if hard([text]) else "small") for text in texts
    ]
    scene.assert_billed_once(ever)
    dear.assert_billed_once(hard(ever))


def tab_of(task):
    return Tab(task.run.cluster.api.page("/dags/fallback/task", run_id=task.run.run_id, task_id="ask"))


def test_killed_at_each_step_it_pays_for_nothing_twice_nor_on_the_next_night(lone_scene):
    scene = lone_scene
    with Scene(scene.cluster) as dear:
        between, killed = threading.Event(), threading.Event()
        scene.bedrock.hold(answered=100)
        dear.bedrock.hold(answered=50)
        task = night(scene, dear, TICKETS)
        task.wait_for_log("100 of 240 done")
        task.wait_for("deferred")
        task.clear()
        task.wait_for_log("100 of 240 done", try_number=2)

        dear.bedrock.after("upload", lambda: (between.set(), killed.wait(60)))
        scene.bedrock.release()
        scene.cluster.wait(between.is_set, "the second step to upload its requests")
        scene.cluster.worker(task.details["pid"]).send_signal(signal.SIGKILL)
        killed.set()

        task.wait_for_log("50 of 120 done", try_number=3)
        task.wait_for("deferred")
        assert tab_of(task)["Answered", "Failed"] == ("170", "0")
        task.clear()
        task.wait_for_log("50 of 120 done", try_number=4)
        task.wait_for("deferred")
        scene.cluster.restart_triggerer()
        dear.bedrock.release()
        task.wait_for("success")
        assert_paid_once(scene, dear, TICKETS, TICKETS)
        assert [[job.state for job in one.bedrock.jobs] for one in (scene, dear)] == [["completed"]] * 2

        changed = [*TICKETS[10:], "ticket 1000", "ticket 1001"]
        task = night(scene, dear, changed)
        task.wait_for("success")
        assert_paid_once(scene, dear, changed, {*TICKETS, *changed})
        assert tab_of(task)["Answered", "Requests sent"] == ("232", "3")
        assert task.xcom()["reused"] == 230


def test_marking_it_failed_cancels_the_job_of_the_second_step(lone_scene, site, page):
    scene = lone_scene
    with Scene(scene.cluster) as dear:
        dear.bedrock.hold(answered=50)
        task = night(scene, dear, TICKETS)
        task.wait_for_log("50 of 120 done")
        task.wait_for("deferred")
        tab = open_tab(page, f"{site}/dags/fallback/runs/{quote(task.run.run_id)}/tasks/ask")
        expect(tab.get_by_role("progressbar")).to_have_attribute("aria-valuenow", "170")
        in_both_themes(page, tab, "fallback")
        task.mark_failed()
        scene.cluster.wait(lambda: dear.bedrock.jobs[0].state == "cancelled", "the second job to be cancelled")
        dear.bedrock.release()
        assert task.run.wait() == "failed"
        task.clear()
        task.wait_for("success")
        assert_paid_once(scene, dear, TICKETS, TICKETS)
