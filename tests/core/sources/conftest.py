from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location


@pytest.fixture
def put(tmp_path):
    """Write text, bytes or a table (as Parquet) below the test's folder."""

    def put(name, content, **parquet_options):
        path = tmp_path / name
        path.parent.mkdir(parents=True, exist_ok=True)
        if isinstance(content, pa.Table):
            pq.write_table(content, path, **parquet_options)
        else:
            path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return put


@pytest.fixture
def opened(tmp_path):
    def opened(source, needed=(), limit=None, **options):
        if isinstance(source, str | Path):
            source = Location.local(tmp_path / source)
        return open_source(
            source, needed=needed, scratch=tmp_path / "_tmp", options=SourceOptions(**options), limit=limit
        )

    return opened


@pytest.fixture
def read(opened):
    """All rows of a source, after checking what holds for every source."""

    def read(*arguments, **options):
        source = opened(*arguments, **options)
        tables = [batch.table for batch in source.batches()]
        assert all(table.schema == source.schema and table.num_rows for table in tables)
        with pq.ParquetWriter(pa.BufferOutputStream(), source.schema) as writer:
            for table in tables:
                writer.write_table(table)
        return [row for table in tables for row in table.to_pylist()]

    return read


@pytest.fixture
def refusal(read):
    """The message that a source is refused with. Test rows hold `SECRET`, which must never show."""

    def refusal(*arguments, **options):
        with pytest.raises(InputError) as caught:
            read(*arguments, **options)
        error = caught.value
        assert error.__cause__ is None
        assert error.__context__ is None or error.__suppress_context__
        assert "SECRET" not in str(error)
        return str(error)

    return refusal
