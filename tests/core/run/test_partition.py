from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm._core.contract.backend import Limits
from airflow_provider_llm._core.run.partition import split


@given(
    sizes=st.lists(st.integers(1, 60), min_size=1, max_size=120),
    least=st.integers(1, 8),
    extra=st.integers(0, 30),
    max_bytes=st.integers(60, 900),
)
def test_every_request_is_placed_once_and_no_job_breaks_a_limit(sizes, least, extra, max_bytes):
    jobs, leftover = split(sizes, Limits(min_records=least, max_records=least + extra, max_bytes=max_bytes))
    assert sorted([*leftover, *(place for job in jobs for place in job)]) == list(range(len(sizes)))
    for job in jobs:
        assert least <= len(job) <= least + extra
        assert sum(sizes[place] for place in job) <= max_bytes
    assert least > 1 or not leftover


@given(count=st.integers(100, 5_000), most=st.integers(200, 1_000))
def test_like_requests_make_the_fewest_jobs_of_even_size(count, most):
    jobs, leftover = split([10] * count, Limits(min_records=100, max_records=most, max_bytes=10**9))
    assert (len(jobs), leftover) == (-(-count // most), [])
    assert max(map(len, jobs)) - min(map(len, jobs)) <= 1


def test_large_requests_that_lie_together_are_spread():
    jobs, leftover = split([1_000] * 30 + [1] * 370, Limits(min_records=100, max_records=1_000, max_bytes=11_000))
    assert (sorted(map(len, jobs)), leftover) == ([133, 133, 134], [])


def test_only_what_no_job_can_hold_is_left_over():
    jobs, leftover = split([1] * 150, Limits(min_records=100, max_records=120, max_bytes=10**9))
    assert (list(map(len, jobs)), len(leftover)) == ([120], 30)
