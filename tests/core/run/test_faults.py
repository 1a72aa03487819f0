"""Budgets hold, and paid answers are kept, when calls and storage misbehave."""

import contextlib
import threading
import time
from unittest import mock

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException

from airflow_provider_llm._core.contract.errors import RowError
from airflow_provider_llm._core.contract.results import UNREADABLE_LINE, failure
from airflow_provider_llm._core.run import live_worker
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm.testing import OpenAIStandIn, Reply
from tests.crashes import Crash
from tests.harness import Bench, execute, run_task, tickets
from tests.memory_service import MemoryBackend

# A request's bound, and the cost of each answer below, is one dollar.
MONEY = {"prices": {"input": 0, "output": 1e6, "batch_output": 1e6}, "max_tokens": 1}
LIMIT_REACHED = "You have reached your specified API usage limits. You will regain access on 2026-02-01."


@pytest.fixture
def openai(tmp_path, monkeypatch):
    with OpenAIStandIn() as service:
        yield Bench(service, tmp_path, monkeypatch)


def test_lost_replies_count_at_their_bound_over_all_tries(memory):
    memory.service.respond = lambda call: "1234"
    memory.service.fail_next("live", "lost_reply", times=1_000)
    for _ in range(3):
        with pytest.raises((AirflowException, AirflowFailException)):
            memory.run(tickets(10), mode="live", max_cost_usd=25, **MONEY)
        memory.ti.retry()
    assert memory.service.bill.output_tokens == 20
    assert (memory.ti.xcoms["receipt"]["cost_usd"], memory.ti.xcoms["receipt"]["doubtful_usd"]) == (0, 20)


def test_timeouts_count_at_their_bound(openai):
    openai.service.respond, openai.service.live_seconds = lambda call: "1234", 0.5
    with pytest.raises(AirflowException, match="4 of 4 rows failed"):
        openai.run(tickets(4), mode="live", max_cost_usd=7, options={"timeout": 0.1}, **MONEY)
    assert (openai.service.operations["live"], openai.ti.xcoms["receipt"]["doubtful_usd"]) == (4, 4)


def test_a_server_error_is_not_doubtful(memory):
    memory.service.fail_next("live", "server", times=3)
    assert memory.run(tickets(3), mode="live", max_failed_fraction=1, **MONEY)["doubtful_usd"] == 0


@pytest.mark.parametrize(("cap", "finishes"), [(10, False), (20, True)])
def test_what_a_killed_worker_did_not_save_counts_too(memory, monkeypatch, cap, finishes):
    monkeypatch.setattr(live_worker, "LEASE_SECONDS", 0.0)
    memory.service.respond, write = lambda call: "1234", Location.write

    def die_while_saving(self, data):
        if "checkpoint" in self.name:
            raise Crash
        write(self, data)

    with mock.patch.object(Location, "write", die_while_saving), pytest.raises(Crash):
        memory.run(tickets(10), mode="live", max_cost_usd=cap, **MONEY)
    memory.ti.retry()
    with contextlib.nullcontext() if finishes else pytest.raises(AirflowFailException, match=r"has spent \$10"):
        assert memory.run(tickets(10), mode="live", max_cost_usd=cap, **MONEY)["doubtful_usd"] == 10
    assert memory.service.bill.output_tokens == cap


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.parametrize(("message", "sent"), [(LIMIT_REACHED, 5), ("prompt is too long: 9 tokens > 8 maximum", 0)])
def test_only_a_rejection_that_is_the_rows_own_is_remembered(openai, mode, message, sent):
    openai.service.respond = lambda call: Reply(error=400, message=message)
    openai.run(tickets(5), mode=mode, max_failed_fraction=1)
    openai.service.respond = lambda call: "fine"
    openai.next_day()
    receipt = openai.run(tickets(5), mode=mode, max_failed_fraction=1)
    assert receipt["sent"] == receipt["counts"]["ok"] == sent


def test_when_the_first_calls_all_fail_alike_the_rest_are_not_sent(openai):
    openai.service.respond = lambda call: Reply(error=400, message=LIMIT_REACHED)
    with pytest.raises(AirflowException, match=r"all failed alike.*usage limits"):
        openai.run(tickets(200), mode="live", concurrency=2)
    assert len(openai.service.calls) <= 22
    openai.service.respond = lambda call: "fine"
    openai.ti.retry()
    assert openai.run(tickets(200), mode="live")["counts"]["ok"] == 200


@pytest.mark.parametrize(("code", "tolerated"), [("prompt_too_long", 0.01), ("odd", 0.5)])
def test_bad_rows_at_the_top_of_a_table_do_not_hold_up_the_rest(memory, monkeypatch, code, tolerated):
    send = MemoryBackend.send

    def reject_the_first(self, requests):
        if int(requests[0].content.split()[1]) < 30:
            raise RowError("No.", code)
        return send(self, requests)

    monkeypatch.setattr(MemoryBackend, "send", reject_the_first)
    with contextlib.suppress(AirflowException):
        memory.run(tickets(100), mode="live", concurrency=1, max_failed_fraction=tolerated)
    assert memory.ti.xcoms["receipt"]["counts"]["ok"] == 70


@pytest.mark.parametrize("failure", [Reply("no", finish="refusal"), Reply(""), Reply(error=400, message="too long")])
def test_a_newer_failure_never_hides_a_good_answer(memory, failure):
    memory.run(["a"])
    memory.service.respond = lambda call: failure
    for changes in ({"reuse": False}, {}):
        memory.next_day()
        memory.run(["a"], max_failed_fraction=1, **changes)
    assert memory.column("answer") == ["echo: a"]


@pytest.mark.parametrize("way_out", ["a mended release", "retry_failed"])
@pytest.mark.parametrize("garbled", [failure("Line 1 cannot be read.", UNREADABLE_LINE), failure("?", "x", id="other")])
def test_a_job_that_cannot_be_read_stops_the_task_and_keeps_its_files(memory, monkeypatch, way_out, garbled):
    results = MemoryBackend.results
    with monkeypatch.context() as broken:
        broken.setattr(
            MemoryBackend,
            "results",
            lambda self, job: results(self, job) if job.id != "job-0" else iter([garbled] * 20),
        )
        for _ in range(2):
            with pytest.raises(AirflowFailException, match=r"job-0.*20 of its result lines cannot be read"):
                memory.run(tickets(20))
            memory.ti.clear()
        assert (memory.service.bill.total, "job-0" in memory.service.stored_files()) == (20, True)
        if way_out == "retry_failed":
            memory.run(tickets(20), retry_failed=True)
    memory.run(tickets(20))
    memory.assert_each_row_has_its_answer(tickets(20))
    assert memory.service.bill.total == (40 if way_out == "retry_failed" else 20)


@pytest.mark.parametrize("stop", ["deadline", "signal"])
def test_calls_in_flight_are_waited_for(openai, stop):
    openai.service.live_seconds = 2.5
    changes = {"mode": "live", "concurrency": 4}
    task = openai.task(tickets(8), **changes, **({"deadline": 1.5} if stop == "deadline" else {}))()

    def respond(call):
        if stop == "signal":
            task.on_kill()
        return f"echo: {call.prompt}"

    openai.service.respond = respond
    with pytest.raises(AirflowException, match=r"deadline|told to stop"):
        run_task(lambda: task, openai.ti)
    openai.service.live_seconds = 0
    openai.ti.clear()
    assert openai.run(tickets(8), **changes)["doubtful_usd"] == 0
    openai.assert_billed_once(tickets(8))


@pytest.mark.parametrize("fault", ["fails", "hangs"])
def test_buying_stops_while_answers_cannot_be_stored(memory, monkeypatch, fault):
    write, mended = Location.write, threading.Event()

    def broken(self, data):
        if memory.service.bill.total and not mended.is_set() and self.name.endswith(".alive"):
            if fault == "fails":
                raise OSError("No space left on device")
            time.sleep(1)
            billed_meanwhile.append(memory.service.bill.total)
            mended.set()
        write(self, data)

    billed_meanwhile = []
    monkeypatch.setattr(Location, "write", broken)
    monkeypatch.setattr(live_worker, "SAVE_SECONDS", 0.1)
    if fault == "fails":
        with pytest.raises(AirflowException, match=r"cannot be stored.*No space"):
            memory.run(tickets(500), mode="live", concurrency=4)
        billed_meanwhile.append(memory.service.bill.total)
        mended.set()
        memory.ti.retry()
    memory.run(tickets(500), mode="live", concurrency=4)
    assert billed_meanwhile[0] <= 16
    memory.assert_billed_once(tickets(500))


@pytest.mark.parametrize("failures", [1, 6])
def test_a_failed_delete_at_the_service_is_tried_again(memory, monkeypatch, failures):
    monkeypatch.setattr("airflow_provider_llm._core.run.clock.Clock.pause", lambda self, seconds: None)
    memory.service.fail_next("delete", "server", times=failures)
    memory.run(tickets(5))
    assert bool(memory.service.stored_files()) == (failures > 4)
    for _ in range(3):
        memory.next_day()
        memory.run(tickets(5))
    assert memory.service.stored_files() == []


def test_a_job_that_appears_after_it_was_sent_again_is_cancelled(memory, monkeypatch, caplog):
    find, searches = MemoryBackend.find, []
    monkeypatch.setattr(
        MemoryBackend, "find", lambda self, sent: find(self, sent) if searches.append(1) or len(searches) > 1 else None
    )
    memory.service.fail_next("create", "lost_reply")
    memory.service.hold()
    make = memory.task(
        tickets(5), deferrable=True, options={"limits": {"settle_seconds": 0}}, poll_interval=0.001, **MONEY
    )
    while len(memory.service.jobs) < 2:
        execute(make, memory.ti)
    assert [job.state for job in memory.service.jobs] == ["cancelled", "running"]
    assert "job-0 appeared late" in caplog.text
    memory.service.respond = lambda call: "1234"
    memory.service.release()
    assert run_task(make, memory.ti)["doubtful_usd"] == 5


@pytest.mark.parametrize("fault", ["source", "storage"])
def test_every_failure_names_the_jobs_that_it_leaves_running(memory, monkeypatch, caplog, fault):
    memory.service.hold()
    execute(memory.task(tickets(5), deferrable=True), memory.ti)
    memory.ti.retry()
    if fault == "storage":
        monkeypatch.setattr(Location, "create", lambda self, data: (_ for _ in ()).throw(TimeoutError()))
    with pytest.raises((AirflowFailException, TimeoutError), match="job-0"):
        memory.run("/no/such.csv" if fault == "source" else tickets(5))
