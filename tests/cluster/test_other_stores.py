"""Create-if-absent on S3 stores that word a lost race differently from Amazon."""

import pytest
from botocore.exceptions import ClientError
from fsspec.implementations.memory import MemoryFileSystem
from s3fs.errors import translate_boto_error

from airflow_provider_llm._core.storage.locations import Location


def refusing_file(code):
    class Store(MemoryFileSystem):
        def pipe_file(self, path, value, mode):
            raise translate_boto_error(ClientError({"Error": {"Code": code}}, "PutObject"))

        def cat_file(self, path, start=None):
            return b"first"

    return Location(Store(skip_instance_cache=True), "bucket/record")


@pytest.mark.parametrize(("data", "created"), [(b"second", False), (b"first", True)])
def test_a_bare_precondition_failure_means_that_the_file_exists(data, created):
    assert refusing_file("PreconditionFailed").create(data) is created


@pytest.mark.parametrize("code", ["AccessDenied", "InvalidArgument"])
def test_another_refusal_is_not_taken_for_a_lost_race(code):
    with pytest.raises(OSError, match=code):
        refusing_file(code).create(b"second")
