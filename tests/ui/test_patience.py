"""The tab's reads: side by side, within a time limit, and bounded when they are stuck."""

import threading
from functools import partial

import pytest

from airflow_provider_llm._ui.records import Read, read_all


@pytest.fixture
def stuck():
    released = threading.Event()
    yield released.wait
    released.set()
    for thread in _readers():
        thread.join(5)


def _readers():
    return [thread for thread in threading.enumerate() if thread.name == "llm-tab-read"]


def test_many_reads_come_back_in_order():
    assert read_all([Read("a", n, partial(int, n)) for n in range(200)]) == list(range(200))


def test_reads_run_side_by_side():
    together = threading.Barrier(4, timeout=3)
    assert sorted(read_all([Read("a", n, together.wait) for n in range(4)])) == [0, 1, 2, 3]


def test_a_stuck_or_failing_read_costs_only_itself(stuck):
    reads = [*(Read("slow", n, stuck) for n in range(30)), Read("bad", 0, lambda: 1 / 0), Read("good", 0, lambda: 7)]
    *slow, bad, good = read_all(reads, 0.3)
    assert all(one.slow for one in slow)
    assert ("ZeroDivisionError" in bad.note, bad.slow, good) == (True, False, 7)


def test_refreshing_joins_the_read_that_is_stuck(stuck):
    for _ in range(20):
        read_all([Read("a", "stuck", stuck)], 0)
    assert read_all([Read("a", "other", lambda: 7)]) == [7]


def test_stuck_reads_do_not_pile_up(stuck):
    for page in range(10):
        read_all([Read(f"place {n % 40}", (page, n), stuck) for n in range(200)], 0.01)
    assert len(_readers()) <= 128
