"""The one trigger: it watches all of a task's jobs and does nothing but poll."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any, TypeVar

from airflow.triggers.base import BaseTrigger, TriggerEvent
from asgiref.sync import sync_to_async

if TYPE_CHECKING:
    from airflow_provider_llm._core.contract.jobs import Job
    from airflow_provider_llm._core.run.clock import Clock
    from airflow_provider_llm._core.run.waiting import Poller

T = TypeVar("T")

# If a task resumes before the scheduler has heard that its worker exited, the scheduler takes that exit for the
# resumed task's and fails it. Under load the news has taken three seconds.
_LEAST_SECONDS_DEFERRED = 10.0


async def off_loop(work: Callable[[], T]) -> T:
    """Imports, connections and SDK calls all block, and the loop is shared with every other trigger."""
    return await sync_to_async(work, thread_sensitive=False)()


class LLMJobsTrigger(BaseTrigger):
    """`run` is None for a job made elsewhere, which is never cancelled from here. `carried` returns in the event.

    An evaluation gives `variants` in place of `run`: a run for each name, with its own `job_ids`.
    """

    def __init__(
        self,
        wait: dict[str, Any],
        run: dict[str, Any] | None = None,
        carried: Any = None,
        variants: dict[str, dict[str, Any]] | None = None,
    ) -> None:
        super().__init__()
        self._wait = wait
        self._run = run
        self._carried = carried
        self._variants = variants
        job_ids = [job_id for watched in wait["watched"] for job_id in watched["job_ids"]]
        firsts = [run] if run else list((variants or {}).values())
        later = [step for first in firsts for step in first.get("fallback", ())]
        own = [job_id for job_id in job_ids if not any(job_id in step["job_ids"] for step in later)]
        self._runs: list[dict[str, Any]] = [{"job_ids": own} | first for first in firsts] + later
        self._decision: asyncio.Task[None] | None = None

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {
            "wait": self._wait,
            "run": self._run,
            "carried": self._carried,
            "variants": self._variants,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        # Only a triggerer gives out ids. Under dag.test() there is no scheduler to wait for.
        earliest = time.monotonic() + (0 if self.trigger_id is None else _LEAST_SECONDS_DEFERRED)
        poller, clock = await off_loop(self._poller), await off_loop(self._clock)
        while True:
            await asyncio.sleep(poller.pause(clock.now()))
            if await off_loop(lambda: poller.poll(clock.now())):
                await asyncio.sleep(max(0, earliest - time.monotonic()))
                # The state travels in the event because dag.test() drops the kwargs of defer().
                yield TriggerEvent({"run": self._run, "carried": self._carried, "variants": self._variants})
                return

    async def on_kill(self) -> None:
        if self._runs:
            # The triggerer cancels on_kill too, about a second later. Work still waiting for a thread would be lost.
            self._decision = asyncio.create_task(off_loop(self._after_kill))
            await asyncio.shield(self._decision)

    def _poller(self) -> Poller:
        from airflow_provider_llm._airflow.access import TriggerAccess
        from airflow_provider_llm._airflow.handle import Handle
        from airflow_provider_llm._backends import backends
        from airflow_provider_llm._core.run.progress import ProgressWriter
        from airflow_provider_llm._core.run.waiting import Poller, Wait

        writers = [ProgressWriter(Handle.model_validate(run["handle"]).run_folder) for run in self._runs]

        def report(jobs: list[Job]) -> None:
            for run, write in zip(self._runs, writers, strict=True):
                write([job for job in jobs if job.id in run["job_ids"]])

        return Poller(Wait.model_validate(self._wait), backends(TriggerAccess()), report)

    def _clock(self) -> Clock:
        """The wait ends at a time of the store's."""
        from airflow_provider_llm._airflow.handle import Handle
        from airflow_provider_llm._core.run.clock import Clock

        clock = Clock()
        for run in self._runs[:1]:
            with suppress(Exception):  # a triggerer need not reach work_dir, and a wrong clock only moves the wake-up
                clock.set_by(Handle.model_validate(run["handle"]).run_folder())
        return clock

    def _after_kill(self) -> None:
        from airflow_provider_llm._airflow.handle import Charge, Handle, after_kill
        from airflow_provider_llm._core.storage.names import TaskRun

        charges = [
            Charge(Handle.model_validate(run["handle"]), run["try_id"], run["cancel_on_kill"], run["job_ids"])
            for run in self._runs
        ]
        after_kill(TaskRun.model_validate(self._runs[0]["waiter"]), charges)
