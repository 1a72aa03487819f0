"""Replies that arrive a byte at a time."""

import time

from airflow_provider_llm._core.cache.files import NO_REPLY
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_client import LiveEngine

STARTS = {
    "headers": b"HTTP/1.1 200 OK\r\nx-padding: ",
    "body": b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 100000\r\n\r\n",
    "body of no stated length": b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n",
}


class Drip:
    """No gap is as long as the timeout, so only a bound on the whole call ends it early."""

    ran_out = stopped = False

    def __init__(self, start):
        self._start = start

    def __iter__(self):
        yield self._start
        for _ in range(1_000):
            if self.stopped:
                break
            time.sleep(0.01)
            yield b" "
        self.ran_out = True
        raise ConnectionAbortedError


def ask(backend, texts=("hello",)):
    """One call after another, through the engine."""
    engine = LiveEngine(lambda: backend, lambda: None, Policy(concurrency=1), Clock(), known_good=True)
    requests = (Request(f"r{n}", None, text) for n, text in enumerate(texts))
    return [result for answered in engine.run(requests) for _, result in answered] + engine.drain(0)


def assert_cut_off(backend, drip):
    [result] = ask(backend)
    assert (result.error_code, "timed out after" in result.error) == (NO_REPLY, True)
    assert not drip.ran_out
    drip.stopped = True
