"""Watches OCI resources for a deferred task, and does nothing but poll."""

from __future__ import annotations

import asyncio
import time
from collections.abc import AsyncIterator
from typing import TYPE_CHECKING, Any

from airflow.triggers.base import BaseTrigger, TriggerEvent

from airflow_provider_llm.triggers.jobs import _LEAST_SECONDS_DEFERRED, off_loop

if TYPE_CHECKING:
    from airflow_provider_llm._oci.waiting import ResourcePoller


class OCIDeploymentTrigger(BaseTrigger):
    """Fires when something in `wait` changes, or at the deadline. `progress` returns in the event."""

    def __init__(self, conn_id: str, wait: dict[str, Any], progress: dict[str, Any], poll_interval: float) -> None:
        super().__init__()
        self._conn_id = conn_id
        self._wait = wait
        self._progress = progress
        self._poll_interval = poll_interval

    def serialize(self) -> tuple[str, dict[str, Any]]:
        return f"{__name__}.{type(self).__name__}", {
            "conn_id": self._conn_id,
            "wait": self._wait,
            "progress": self._progress,
            "poll_interval": self._poll_interval,
        }

    async def run(self) -> AsyncIterator[TriggerEvent]:
        earliest = time.monotonic() + (0 if self.trigger_id is None else _LEAST_SECONDS_DEFERRED)
        poller = await off_loop(self._poller)
        while True:
            await asyncio.sleep(poller.pause())
            if await off_loop(poller.is_over):
                await asyncio.sleep(max(0, earliest - time.monotonic()))
                yield TriggerEvent({"progress": self._progress})
                return

    def _poller(self) -> ResourcePoller:
        from airflow_provider_llm._airflow.access import AirflowAccess
        from airflow_provider_llm._oci.client import DataScience
        from airflow_provider_llm._oci.waiting import ResourcePoller, ResourceWait

        return ResourcePoller(
            lambda: DataScience(AirflowAccess().connection(self._conn_id)),
            ResourceWait.model_validate(self._wait),
            self._progress["deadline"],
            self._poll_interval,
        )
