import pyarrow as pa
import pytest

from airflow_provider_llm._core.storage.tables import ArrowFile


@pytest.mark.parametrize("compression", [None, "lz4"])
def test_tables_come_back_each_with_its_own_schema(tmp_path, compression):
    tables = [pa.table({"a": [1, 2]}), pa.table({"a": pa.array([], pa.string())}), pa.table({"b": [["x"]]})]
    file = ArrowFile.create(tmp_path / "new", tables, compression)
    assert list(file.tables()) == list(ArrowFile(file.path).tables()) == tables
    assert [len(batch) for batch in file.batches() if len(batch)] == [2, 1]


def test_a_new_file_has_no_tables(tmp_path):
    assert list(ArrowFile.create(tmp_path).tables()) == []
