"""What several test modules share with test_whole_call_timeout."""

import time

import pytest

from airflow_provider_llm._core.contract.errors import TransientError

STARTS = {
    "headers": b"HTTP/1.1 200 OK\r\nx-padding: ",
    "body": b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\ncontent-length: 100000\r\n\r\n",
    "body of no stated length": b"HTTP/1.1 200 OK\r\ncontent-type: application/json\r\nconnection: close\r\n\r\n",
}


class Drip:
    """No gap is as long as the timeout, so only a bound on the whole call ends it early."""

    ran_out = False

    def __init__(self, start):
        self._start = start

    def __iter__(self):
        yield self._start
        for _ in range(1_000):
            time.sleep(0.01)
            yield b" "
        self.ran_out = True
        raise ConnectionAbortedError


def assert_cut_off(call, server, drip):
    with pytest.raises(TransientError, match="timed out after") as raised:
        call()
    assert raised.type is TransientError
    assert server.hung_up.wait(20)
    assert not drip.ran_out
