"""Shuts out all that a seed does not decide: real threads and real randomness."""

import logging
import os
import random
import secrets
import tempfile
import threading
from contextlib import ExitStack, contextmanager, nullcontext
from unittest.mock import patch

from airflow_provider_llm._core.budget import expected
from airflow_provider_llm._core.parsing.types import AnswerType
from airflow_provider_llm._core.run import decisions, retries
from airflow_provider_llm._core.storage import locations
from tests.simulation.service import MAX_TOKENS

_IN_MEMORY = "/dev/shm" if os.access("/dev/shm", os.W_OK) else None


class _ToHistory(logging.Handler):
    def __init__(self, scheduler):
        super().__init__()
        self._scheduler = scheduler

    def emit(self, record):
        self._scheduler.note(f"log: {record.getMessage()}")


def _no_thread(thread):
    raise AssertionError("The core started a thread without its clock.")


@contextmanager
def sealed(world):
    ids, log = random.Random(f"ids {world.seed}"), logging.getLogger("airflow_provider_llm")
    with ExitStack() as stack:
        scratch = stack.enter_context(tempfile.TemporaryDirectory(prefix="llm-simulation-", dir=_IN_MEMORY))
        for owner, name, value in (
            (tempfile, "tempdir", scratch),
            (os, "fsync", lambda descriptor: None),
            (secrets, "choice", ids.choice),
            (secrets, "token_hex", lambda size: ids.randbytes(size).hex()),
            (threading.Thread, "start", _no_thread),
            (locations, "ThreadPoolExecutor", lambda size: nullcontext(world.scheduler)),
            (locations._patiently, "sleep", world.scheduler.wait),
            (AnswerType, "chunk_rows", world.scenario.rows_per_output_part),
            *((decisions, name, value) for name, value in world.scenario.figures.items()),
            (retries, "FEW", world.scenario.figures.get("FEW", retries.FEW)),
            *[(expected, "_TOKENS_OF_FREE_TEXT", MAX_TOKENS)] * world.scenario.knows_length,
            (log, "handlers", [_ToHistory(world.scheduler)]),
            (log, "propagate", False),
        ):
            stack.enter_context(patch.object(owner, name, value))
        stack.callback(log.setLevel, log.level)
        log.setLevel(logging.INFO)
        stack.callback(random.setstate, random.getstate())
        random.seed(world.seed)
        yield
