import asyncio
import threading
from concurrent.futures import ThreadPoolExecutor

from airflow_provider_llm._airflow import handle
from tests.harness import execute, rebuilt, tickets


def test_the_job_is_cancelled_though_on_kill_is_cut_short_while_it_waits_for_a_thread(bedrock, monkeypatch):
    monkeypatch.setattr(handle, "airflow_states", lambda task: ("failed", None))
    bedrock.service.hold()
    trigger = rebuilt(execute(bedrock.task(tickets(100), deferrable=True), bedrock.ti).trigger)

    async def kill_twice():
        loop, free = asyncio.get_running_loop(), threading.Event()
        loop.set_default_executor(ThreadPoolExecutor(1))
        loop.run_in_executor(None, free.wait)
        on_kill = asyncio.create_task(trigger.on_kill())
        await asyncio.sleep(0.1)
        on_kill.cancel()
        await asyncio.sleep(0.1)
        free.set()
        await loop.run_in_executor(None, free.wait)  # queued behind the decision

    asyncio.run(kill_twice())
    assert [job.state for job in bedrock.service.jobs] == ["cancelled"]
