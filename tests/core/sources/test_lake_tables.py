"""Delta tables at their current snapshot, and the table formats that are refused."""

import base64
import json
import os
import shutil
import struct
import sys
import uuid
import zlib
from datetime import UTC, date, datetime
from decimal import Decimal

import pyarrow as pa
import pytest
from deltalake import DeltaTable, write_deltalake
from fsspec.implementations.memory import MemoryFileSystem

from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.storage.locations import Location

ROWS = [{"id": number, "day": date(2026, 3, 1 + number % 2)} for number in range(4)]
_Z85 = bytes.maketrans(
    b"0123456789ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz!#$%&()*+-;<=>?@^_`{|}~",
    b"0123456789abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ.-:+=^!/*?&<>()[]{}@%$#",
)


def ids(rows):
    return sorted(row["id"] for row in rows)


def commit(folder, *actions):
    version = DeltaTable(folder).version() + 1
    (folder / "_delta_log" / f"{version:020}.json").write_text("\n".join(map(json.dumps, actions)))


@pytest.fixture
def table(tmp_path):
    """Row 0 is deleted, and still lies in an old file."""
    folder = tmp_path / "lake/t"
    write_deltalake(folder, pa.Table.from_pylist(ROWS), partition_by=["day"])
    DeltaTable(folder).delete("id = 0")
    return folder


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        *((whole, [1, 2, 3]) for whole in ("lake/t", "lake", "lake/*", "lake/t/*", "**/*.parquet", "lake/t/*/*")),
        *((part, [2]) for part in ("lake/t/day=2026-03-01", "lake/t/day=2026-03-01/*.parquet", "lake/*/day=*01")),
    ],
)
def test_deleted_rows_stay_deleted_however_the_table_is_reached(table, read, source, expected):
    assert sorted(read(source, ["day"]), key=lambda row: row["id"]) == [ROWS[number] for number in expected]


def test_a_file_that_the_log_has_dropped_is_refused(table, refusal):
    (old,) = {str(file) for file in table.rglob("*.parquet")} - set(DeltaTable(table).file_uris())
    assert "current snapshot" in refusal(old)


def test_other_files_near_a_table_are_read_as_ever(table, put, read):
    put("lake/t/exports/a.csv", "text\na\n")
    assert read("lake/**/*.csv") == read("lake/t/exports") == [{"text": "a"}]


def test_a_checkpoint_is_read_through_the_sources_own_file_system(table, read):
    DeltaTable(table).create_checkpoint()
    DeltaTable(table).delete("id = 1")
    store = Location(MemoryFileSystem(), f"/{uuid.uuid4()}", "memory://")
    store.fs.put(str(table), store.path, recursive=True)
    shutil.rmtree(table)
    assert ids(read(store)) == [2, 3]


def test_an_emptied_table_keeps_its_columns(table, opened):
    DeltaTable(table).delete()
    source = opened(table, ["id"])
    assert (source.schema.names, list(source.batches())) == (["id", "day"], [])


@pytest.mark.parametrize("mapping", ["none", "name"])
def test_types_and_odd_partitions_survive(tmp_path, read, mapping):
    row = {"price": Decimal("1.10"), "at": datetime(2026, 3, 1, tzinfo=UTC), "lines": [{"sku": "a"}], "raw": b"\0"}
    rows = [{"id": 1, "p": "a b/%20", **row}, {"id": 2, "p": None, **dict.fromkeys(row)}]
    configuration = {"delta.columnMapping.mode": mapping}
    write_deltalake(tmp_path / "t", pa.Table.from_pylist(rows), partition_by=["p"], configuration=configuration)
    assert sorted(read("t"), key=lambda row: row["id"]) == rows


def test_older_files_lack_later_columns(tmp_path, read):
    write_deltalake(tmp_path / "t", pa.table({"s": [{"a": 1}]}))
    write_deltalake(tmp_path / "t", pa.table({"s": [{"a": 2, "b": 3}], "n": [4]}), mode="append", schema_mode="merge")
    assert read("t") == [{"s": {"a": 1, "b": None}, "n": None}, {"s": {"a": 2, "b": 3}, "n": 4}]


@pytest.mark.parametrize("inline", [True, False])
def test_deletion_vectors_are_applied(tmp_path, read, inline):
    folder, deleted, count = tmp_path / "t", [0, 3, 10_001], 21_000
    rows = pa.table({"id": range(count), "p": ["a %b"] * count})
    write_deltalake(folder, rows, partition_by=["p"], configuration={"delta.enableDeletionVectors": "true"})
    lines = map(json.loads, (folder / "_delta_log" / f"{0:020}.json").read_text().splitlines())
    (add,) = [line["add"] for line in lines if "add" in line]
    # The protocol's magic number, and one Roaring bitmap that has one array container.
    bitmap = struct.pack("<IQIIIHHI3H", 1681511377, 1, 0, 12346, 1, 0, len(deleted) - 1, 16, *deleted)
    name = uuid.UUID(int=7)
    framed = b"\1" + struct.pack(">I", len(bitmap)) + bitmap + struct.pack(">I", zlib.crc32(bitmap))
    (folder / f"deletion_vector_{name}.bin").write_bytes(framed)
    encoded = base64.b85encode(bitmap if inline else name.bytes, pad=True).translate(_Z85).decode()
    vector = {"pathOrInlineDv": encoded, "sizeInBytes": len(bitmap), "cardinality": len(deleted)}
    vector |= {"storageType": "i"} if inline else {"storageType": "u", "offset": 1}
    commit(folder, {"remove": {"path": add["path"], "dataChange": True}}, {"add": add | {"deletionVector": vector}})
    assert ids(read(folder)) == [number for number in range(count) if number not in deleted]


def test_what_cannot_be_read_rightly_is_refused(table, refusal):
    add = {"path": "file:///elsewhere/a.parquet", "partitionValues": {"day": None}, "size": 1, "modificationTime": 1}
    commit(table, {"add": add | {"dataChange": True}})
    assert "outside its folder" in refusal(table)
    features = {"readerFeatures": ["future"], "writerFeatures": ["future"]}
    commit(table, {"protocol": {"minReaderVersion": 3, "minWriterVersion": 7, **features}})
    assert "Query" in refusal(table)


def test_a_missing_file_or_a_damaged_log_is_refused(table, put, refusal):
    shutil.rmtree(table / "day=2026-03-02")
    assert "lacks a file" in refusal(table)
    put(f"lake/t/_delta_log/{1:020}.json", "{SECRET")
    assert "damaged" in refusal(table)


@pytest.mark.parametrize("source", ["lake/t", "lake/t/day=2026-03-01"])
def test_the_extra_is_named(table, refusal, monkeypatch, source):
    monkeypatch.setitem(sys.modules, "deltalake", None)
    assert "[delta]" in refusal(source)


@pytest.mark.parametrize("source", ["", "t", "t/data", "t/data/day=1/a.parquet", "t/data/*/*.parquet", "**/*.parquet"])
@pytest.mark.parametrize(("mark", "name"), [("metadata/v1.metadata.json", "Iceberg"), (".hoodie/x", "Hudi")])
def test_other_table_formats_point_to_query(put, refusal, source, mark, name):
    put(f"t/{mark}", "{}")
    put("t/data/day=1/a.parquet", pa.table({"text": ["SECRET"]}))
    message = refusal(source)
    assert name in message
    assert "Query" in message


def test_columns_are_mapped_by_id(tmp_path, put, read, refusal):
    def column(name, number, type_):
        tags = {"delta.columnMapping.id": number, "delta.columnMapping.physicalName": f"col-{number}"}
        return {"name": name, "type": type_, "nullable": True, "metadata": tags}

    def field(name, number, type_):
        return pa.field(name, type_, metadata={"PARQUET:field_id": str(number)})

    item = {"type": "struct", "fields": [column("sku", 4, "string"), column("note", 7, "string")]}
    lines = {"type": "array", "elementType": item, "containsNull": True}
    fields = [column("a", 1, "string"), column("b", 2, "string"), column("lines", 3, lines), column("day", 5, "string")]
    table = {"id": "t", "format": {"provider": "parquet", "options": {}}, "partitionColumns": ["day"]}
    table["schemaString"] = json.dumps({"type": "struct", "fields": [*fields, column("later", 8, "long")]})
    table["configuration"] = {"delta.columnMapping.mode": "id", "delta.columnMapping.maxColumnId": "8"}
    add = {"path": "f.parquet", "partitionValues": {"col-5": "mon"}, "size": 1, "modificationTime": 1}
    actions = [{"protocol": {"minReaderVersion": 2, "minWriterVersion": 5}}, {"metaData": table}]
    put(f"t/_delta_log/{0:020}.json", "\n".join(map(json.dumps, [*actions, {"add": add | {"dataChange": True}}])))
    # The names in the file mislead, and the column with the id 6 was dropped.
    texts = [field("col-1", 2, pa.string()), field("col-2", 1, pa.string()), field("later", 6, pa.string())]
    schema = pa.schema([*texts, field("x", 3, pa.list_(pa.struct([field("note", 4, pa.string())])))])
    put("t/f.parquet", pa.table([["b"], ["a"], ["dropped"], [[{"note": "s"}]]], schema=schema))
    assert read("t") == [{"a": "a", "b": "b", "lines": [{"sku": "s", "note": None}], "day": "mon", "later": None}]
    put("t/f.parquet", pa.table({"col-1": ["SECRET"]}))
    assert "lacks the field ids" in refusal("t")


def test_a_long_line_in_the_log_is_refused(table, refusal, monkeypatch):
    monkeypatch.setattr(limits, "DELTA_LINE_BYTES", 2**20)
    commit(table, {"commitInfo": {"note": "SECRET" * 2**18}})
    assert "2.json has a line that is longer than the limit of 1 MB" in refusal(table)


@pytest.mark.parametrize("name", ["_last_checkpoint", f"{2:020}.json"])
def test_a_pipe_in_the_log_is_refused(table, refusal, name):
    os.mkfifo(table / "_delta_log" / name)
    assert "is a pipe" in refusal(table)
