"""Lets the triggers of one process share their AWS clients.

Each client holds 10 MB of parsed API models. With one for each trigger, Python's garbage collector stops the
triggerer's loop for seconds.
"""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable
from dataclasses import astuple, dataclass
from functools import partial
from typing import Any

from cachetools import TTLCache, cached

from airflow_provider_llm._airflow.access import RENEW_SECONDS, AirflowAccess


class TriggerAccess(AirflowAccess):
    def aws_client(self, conn_id: str | None, service: str, **settings: Any) -> Any:
        key = conn_id, repr(astuple(self.connection(conn_id))), service, *settings.values()
        return _SharedClient(key, partial(super().aws_client, conn_id, service, **settings))


@dataclass
class _SharedClient:
    """Looks the client up for each call, so that a trigger that waits for days keeps no old one alive."""

    key: Hashable
    build: Callable[[], Any]

    def __getattr__(self, name: str) -> Any:
        return getattr(_current(self), name)


@cached(TTLCache(maxsize=256, ttl=RENEW_SECONDS), key=lambda shared: shared.key, condition=threading.Condition())
def _current(shared: _SharedClient) -> Any:
    return shared.build()
