"""The engine alone, on a clock that only pauses move."""

import threading

import pytest

from airflow_provider_llm._backends.http import seconds_in
from airflow_provider_llm._core.contract.backend import Backend
from airflow_provider_llm._core.contract.errors import AccessError, Busy, RowError, ServerError, Unreachable
from airflow_provider_llm._core.contract.requests import Request
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Generation, Policy, Target
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.live_client import LiveEngine


class Simulated(Clock):
    seconds = 0.0

    def now(self):
        return self.seconds

    monotonic = now

    def pause(self, seconds):
        self.seconds += seconds


class Server(Backend):
    def __init__(self, fault=lambda server, texts: None, rows_per_call=1):
        super().__init__(Target(service="test"), Generation(max_tokens=90), None)
        self.fault, self.rows_per_call = fault, rows_per_call
        self.clock, self.calls, self.answered = Simulated(), [], []

    def identity(self):
        return {}

    def encode(self, request):
        return request.content.encode()

    def send(self, requests):
        texts = [request.content for request in requests]
        self.calls.append((self.clock.now(), texts))
        if error := self.fault(self, texts):
            raise error
        self.answered += texts
        return [Result(status="ok", text=text) for text in texts]

    def run(self, count, known_good=False, **policy):
        policy = Policy(**{"concurrency": 1, **policy})
        engine = LiveEngine(lambda: self, lambda: None, policy, self.clock, known_good)
        requests = (Request(str(n), None, f"{n:040}") for n in range(count))
        answered = [pair for some in engine.run(requests) for pair in some] + engine.drain(1e9)
        self.error = engine.error
        assert len({request.id for request, _ in answered}) == len(answered)
        return {int(request.id): result for request, result in answered}


def test_a_request_that_is_read_after_the_leave_has_run_out_waits_for_new_leave():
    server = Server()
    engine = LiveEngine(lambda: server, lambda: None, Policy(), server.clock, False)
    engine.allowed_until = 5

    def slowly():
        server.clock.pause(20)
        yield Request("0", None, "text")

    ticks = engine.run(slowly())
    assert (next(ticks), engine.in_flight, server.calls) == ([], 0, [])
    engine.allowed_until = 1e9
    assert [result.text for some in ticks for _, result in some] == ["text"]
    engine.drain(0)


def test_an_overdue_call_is_doubtful_gives_up_its_place_and_its_late_answer_is_dropped():
    released, late_thread = threading.Event(), []

    class Timed(Server):
        call_seconds = 10

    def first_hangs_until_the_third(server, texts):
        if int(texts[0]) == 0:
            late_thread.append(threading.current_thread())
            server.clock.pause(11)
            assert released.wait(20)
        elif int(texts[0]) == 2:
            released.set()

    server = Timed(first_hangs_until_the_third)
    results = server.run(200)
    late_thread[0].join(20)
    assert (results[0].error_code, results[0].error) == ("no_reply", "The call timed out after 10 s.")
    assert [results[n].status for n in range(1, 200)] == ["ok"] * 199
    assert sorted(map(int, server.answered)) == list(range(200))
    assert not late_thread[0].is_alive()


def test_concurrency_is_reached_and_never_passed():
    together, inside, peak = threading.Barrier(8), [], []

    def wait_for_the_others(server, texts):
        inside.append(1)
        peak.append(len(inside))
        together.wait(30)
        inside.pop()

    assert len(Server(wait_for_the_others).run(64, concurrency=8)) == 64
    assert max(peak) == 8


@pytest.mark.parametrize("limit", [{"requests_per_minute": 30}, {"tokens_per_minute": 3_000}])
def test_calls_are_spaced_to_the_rate_limit(limit):
    server = Server()
    server.run(31, **limit)  # each is 10 tokens in and up to 90 out
    assert server.calls[-1][0] == pytest.approx(60, abs=0.1)


def test_retry_after_is_honoured():
    server = Server(lambda server, texts: Busy("slow down", retry_after=42) if len(server.calls) == 1 else None)
    assert len(server.run(3)) == 3
    assert server.calls[1][0] >= 42


@pytest.mark.parametrize(
    ("header", "seconds"),
    [("7", 7), ("0.5", 0.5), ("Thu, 01 Jan 2015 00:00:00 GMT", 0), ("soon", None), ("99999", 3_600)],
)
def test_retry_after_in_each_form(header, seconds):
    assert seconds_in(header) == seconds


@pytest.mark.parametrize("rows", [1, 50])
def test_a_cold_start_is_waited_through(rows):
    server = Server(lambda server, texts: Busy("loading") if server.clock.now() < 600 else None)
    assert [result.status for result in server.run(rows).values()] == ["ok"] * rows
    assert len(server.calls) < rows + 30


def test_a_server_that_never_wakes_ends_the_task():
    server = Server(lambda server, texts: Busy("loading"))
    assert server.run(50) == {}
    assert "15 minutes" in str(server.error)


@pytest.mark.parametrize("error", [RowError("too long"), ServerError("crashed")])
def test_a_bad_row_in_a_call_of_many_fails_alone_and_once(error):
    bad = f"{13:040}"
    server = Server(lambda server, texts: error if bad in texts else None, rows_per_call=32)
    results = server.run(64)
    assert [n for n, result in results.items() if result.status != "ok"] == [13]
    assert (len(results), len(server.answered)) == (64, 63)
    assert [texts for _, texts in server.calls].count([bad]) == 1


@pytest.mark.parametrize(
    ("error", "most_calls"), [(Unreachable("refused"), 5), (AccessError("no"), 1), (ServerError("502"), 50)]
)
def test_an_endpoint_that_is_down_or_refuses_the_key_fails_quickly(error, most_calls):
    server = Server(lambda server, texts: error)
    server.run(10_000)
    assert (len(server.calls), str(error) in str(server.error)) == (most_calls, True)
    assert server.clock.now() < 30


def test_one_row_that_is_always_throttled_does_not_hold_up_the_rest():
    server = Server(lambda server, texts: Busy("no") if texts == [f"{3:040}"] else None)
    results = server.run(20)
    assert ([n for n, result in results.items() if result.retryable], len(results), server.error) == ([3], 20, None)
