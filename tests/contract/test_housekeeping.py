"""Finding a duplicate job, and deleting a job's files."""

import pytest

from airflow_provider_llm._core.contract.errors import LLMError
from tests.contract.submissions import OneSubmission


def test_a_known_job_is_passed_over_and_a_second_one_is_a_duplicate(bench):
    one = OneSubmission(bench)
    first = one.create()
    assert one.backend.find(one.knowing()) == first
    assert one.backend.find(one.knowing(first)) is None
    assert one.backend.duplicate_of(one.knowing(first)) is None
    second = one.create()
    # Bedrock's create is idempotent, and Anthropic's batches cannot be told from a stranger's.
    expected = None if one.service in ("bedrock", "anthropic") else second
    assert one.backend.duplicate_of(one.knowing(first)) == expected
    assert one.backend.duplicate_of(one.knowing(first, second)) is None


@pytest.mark.parametrize("fault", ["denied", "server"])
def test_a_failed_delete_is_raised_and_spares_no_other_file(bench, fault):
    one = OneSubmission(bench)
    job_id = one.create()
    s3_tries_twice = one.service == "bedrock" and fault == "server"
    bench.service.fail_next("delete", fault, times=1 + s3_tries_twice)
    with pytest.raises(LLMError):
        one.backend.clean_up(one.submission, one.staged, job_id)
    assert len(bench.service.stored_files()) == 1
    for _ in range(2):
        one.backend.clean_up(one.submission, one.staged, job_id)
        assert bench.service.stored_files() == []
