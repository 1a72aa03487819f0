"""The temporary folder fills up while answers are being bought."""

import errno
import tempfile
from pathlib import Path

import pyarrow.parquet as pq
import pytest
from airflow.sdk.exceptions import AirflowException

from airflow_provider_llm._core.storage.scratch import scratch_folder
from tests.harness import tickets

FULL = OSError(errno.ENOSPC, "No space left on device")


def test_answers_in_hand_are_saved_and_the_full_disk_is_named(memory, monkeypatch):
    def unless_full(write):
        def checked(*file, **options):
            if memory.service.bill.total and (not file or isinstance(file[0], Path)):
                raise FULL
            return write(*file, **options)

        return checked

    with monkeypatch.context() as full:
        full.setattr(pq, "ParquetWriter", unless_full(pq.ParquetWriter))
        full.setattr(tempfile, "TemporaryFile", unless_full(tempfile.TemporaryFile))
        with pytest.raises(AirflowException) as failure:
            memory.run(tickets(40), mode="live", canary_rows=0)
    assert memory.service.bill.total == 40
    memory.ti.retry()
    memory.run(tickets(40), mode="live", canary_rows=0)
    memory.assert_billed_once(tickets(40))
    assert f"temporary folder {tempfile.gettempdir()} is full" in str(failure.value)


def test_another_full_disk_is_not_blamed_on_the_temporary_folder():
    with pytest.raises(OSError, match="No space left"), scratch_folder():
        raise FULL
