import pytest
from msgspec.structs import replace

from airflow_provider_llm._core.contract.errors import Interrupted, RecordError
from airflow_provider_llm._core.output.folder_lock import LEASE_SECONDS, FolderLock
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location


class HandClock(Clock):
    def __init__(self, time=0.0, meanwhile=lambda seconds: None):
        super().__init__()
        self.time, self.waited, self._meanwhile = time, 0.0, meanwhile

    def now(self):
        return self.time

    def pause(self, seconds):
        self.time += seconds
        self.waited += seconds
        self._meanwhile(seconds)


@pytest.fixture
def claims(tmp_path):
    return FolderLock(Location.local(tmp_path))


def leased(last):
    return replace(last, lease=LEASE_SECONDS)


@pytest.mark.parametrize("drift", [-1e6, 0, 1e6])
def test_a_silent_holder_is_waited_for_one_lease_whatever_the_clocks_say(claims, drift):
    silent, clock = claims.take(HandClock(), leased), HandClock(drift)
    claims.take(clock, leased)
    assert LEASE_SECONDS <= clock.waited <= LEASE_SECONDS + 1
    with pytest.raises(Interrupted):
        silent.confirm()


def test_a_holder_that_renews_keeps_its_turn_for_many_leases(claims):
    own = HandClock()
    holder = claims.take(own, leased)

    def work(seconds):
        own.time += seconds
        holder.keep()
        if own.time > 5 * LEASE_SECONDS:
            holder.release()

    clock = HandClock(meanwhile=work)
    claims.take(clock, leased)
    assert 5 * LEASE_SECONDS < clock.waited <= 5 * LEASE_SECONDS + 1
    assert len(claims.names()) == 1


def test_a_holder_cannot_renew_with_a_number_that_later_claims_have_freed(claims):
    clock = HandClock()
    stalled = claims.take(clock, leased)
    for _ in range(3):
        claims.take(HandClock(), leased).release()
    clock.time += LEASE_SECONDS
    with pytest.raises(Interrupted):
        stalled.keep()
    assert len(claims.names()) == 1


def test_a_writer_that_is_told_to_stop_gives_up_waiting(claims):
    claims.take(HandClock(), leased)
    clock = HandClock()
    clock.stopping.set()
    with pytest.raises(Interrupted, match="told to stop"):
        claims.take(clock, leased)


def test_the_claim_of_a_newer_release_is_not_taken_over(claims):
    claims.records.file(1).write(b'{"format_version": 2}')
    with pytest.raises(RecordError, match="newer"):
        claims.take(HandClock(), leased)
