"""Folders, globs and Parquet parts."""

import gzip
import json
from decimal import Decimal

import boto3
import pyarrow as pa
import pytest
from fsspec.implementations.local import LocalFileSystem
from moto.server import ThreadedMotoServer
from s3fs import S3FileSystem

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import match_column, source_files, would_read
from airflow_provider_llm._core.storage.locations import Location

TREE = ["d/a.csv", "d/day=2/p.csv", "d/day=10/p.csv", "d/p2.csv", "d/p10.csv", "d/x[1].csv", "d2/a.csv"]
HIDDEN = ["d/_SUCCESS", "d/.a.csv.crc", "d/_temporary/a.csv", "d/day=2/.b.csv", "d/_b.csv"]


def manifest(**fields):
    return json.dumps({"generator": "airflow-provider-llm"} | fields)


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("d", TREE[:6]),
        ("d/*", TREE[:6]),
        ("d/**", TREE[:6]),
        ("d/**/*.csv", TREE[:6]),
        ("d/*.csv", ["d/a.csv", "d/p2.csv", "d/p10.csv", "d/x[1].csv"]),
        ("d/day=*", TREE[1:3]),
        ("d*/a.csv", ["d/a.csv", "d2/a.csv"]),
        ("d/p[0-9].csv", ["d/p2.csv"]),
        ("d/x[1].csv", ["d/x[1].csv"]),
        ("d/_b*", ["d/_b.csv"]),
        ("d/_temporary", ["d/_temporary/a.csv"]),
    ],
)
def test_listing_and_would_read_agree(put, tmp_path, source, expected):
    for name in TREE + HIDDEN:
        put(name, "text\na\n")
    root = Location.local(tmp_path)
    assert [file.relative_to(root) for file in source_files(root / source)] == expected
    assert [name for name in TREE + HIDDEN if would_read(root / source, root / name)] == expected


def test_would_read_places_that_do_not_exist_or_are_linked(tmp_path):
    root = Location.local(tmp_path)
    (tmp_path / "in").mkdir()
    (tmp_path / "link").symlink_to(tmp_path / "in")
    assert would_read(root / "new", root / "new/out/part.parquet")
    assert would_read(root / "in", root / "link/out/part.parquet")
    assert not would_read(root / "in/*.csv", root / "in/out/part.parquet")
    assert not would_read(root / "*/*.csv", root / "../a.csv")
    assert not would_read(root / ".*/*.csv", root / "../a.csv")


def test_linked_folders_are_read_and_loops_refused(put, tmp_path, read, refusal):
    put("elsewhere/a.csv", "text\na\n")
    (tmp_path / "d").mkdir()
    (tmp_path / "d/link").symlink_to(tmp_path / "elsewhere")
    assert read("d") == [{"text": "a"}]
    (tmp_path / "d/loop").symlink_to(tmp_path / "d")
    assert "link" in refusal("d")


@pytest.mark.parametrize("source", ["nothing.csv", "d/*.jsonl", "d", "no/*/x"])
def test_no_files(put, refusal, source):
    put("d/_temporary/a.csv", "text\na\n")
    assert "matches no file" in refusal(source)


@pytest.mark.parametrize("source", ["d", "d/*.parquet"])
def test_a_finished_export_may_be_empty(put, read, source):
    put("d/_SUCCESS", "")
    assert read(source, ["text"]) == []


def test_files_of_other_types(put, read, refusal, caplog):
    put("d/a.csv", "text\na\n")
    put("d/README.md", "About")
    assert read("d") == [{"text": "a"}]
    assert "README.md" in caplog.text
    put("d/b.csv.bz2", "SECRET")
    assert "b.csv.bz2" in refusal("d")


def test_partitions_become_text_columns(put, read):
    put("y=0/day=01/a.csv", "text\na\n")
    put("y=0/day=a%2Fb/a.jsonl", '{"Text": "b"}')
    put("y=0/day=__HIVE_DEFAULT_PARTITION__/a.parquet", pa.table({"text": ["c"]}))
    assert read("y=0", ["text", "day"]) == [
        {"text": "a", "day": "01"},
        {"text": "c", "day": None},
        {"text": "b", "day": "a/b"},
    ]


def test_parts_are_unified(put, read):
    put("d/1.parquet", pa.table({"n": pa.array([1], pa.int32()), "s": [{"a": 1}], "t": [None]}))
    put("d/2.parquet", pa.table({"t": pa.array(["x"]).dictionary_encode(), "n": [0.5], "s": [{"b": "y"}]}))
    put("d/3.parquet", b"")
    assert read("d") == [
        {"n": 1.0, "s": {"a": 1, "b": None}, "t": None},
        {"n": 0.5, "s": {"a": None, "b": "y"}, "t": "x"},
    ]


def test_required_fields_that_a_part_lacks_become_nullable(put, read):
    required = pa.struct([pa.field("a", pa.int64(), nullable=False)])
    put("d/1.parquet", pa.table({"s": pa.array([{"a": 1}], required)}))
    put("d/2.parquet", pa.table({"t": ["x"]}))
    assert read("d") == [{"s": {"a": 1}, "t": None}, {"s": None, "t": "x"}]


def test_a_part_may_lack_a_column_of_nested_extension_types(put, read):
    put("d/1.parquet", pa.table({"s": pa.StructArray.from_arrays([pa.array(["{}"], pa.json_())], ["j"])}))
    put("d/2.parquet", pa.table({"t": ["x"]}))
    assert read("d") == [{"s": {"j": "{}"}, "t": None}, {"s": None, "t": "x"}]


@pytest.mark.parametrize(
    ("first", "second"), [(1, "SECRET"), (Decimal("0.1"), 0.5), ([Decimal("0.1")], [0.5]), (2**53 + 1, 0.5)]
)
def test_parts_that_would_change_a_value(put, refusal, first, second):
    put("d/1.parquet", pa.table({"v": [first]}))
    put("d/2.parquet", pa.table({"v": [second]}))
    assert "'v'" in refusal("d")


def test_nested_and_decimal_columns_survive(put, opened):
    table = pa.table(
        {
            "price": pa.array([Decimal("1.10"), None], pa.decimal128(38, 2)),
            "lines": [[{"sku": "a", "tags": ["x"]}], []],
            "map": pa.array([[("k", 1)], None], pa.map_(pa.string(), pa.int8())),
            "at": pa.array([1, None], pa.timestamp("ns", "Europe/Paris")),
        }
    )
    path = put("t.parquet", table)
    for source in (path, put("t.parquet.gz", gzip.compress(path.read_bytes()))):
        assert pa.concat_tables(batch.table for batch in opened(source).batches()) == table


def test_parquet_without_rows_is_still_checked(put, refusal):
    assert "'body'" in refusal(put("t.parquet", pa.table({"body": pa.array([], pa.string())})), ["text"])


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:-10],
        lambda data: data[:4] + b"\xff" * 30 + data[34:],
        lambda data: gzip.compress(data)[:-10],
    ],
)
def test_damaged_parquet(put, refusal, damage):
    whole = put("t.parquet", pa.table({"text": ["SECRET"] * 50}), compression="none").read_bytes()
    name = "t.parquet.gz" if damage(whole).startswith(b"\x1f\x8b") else "t.parquet"
    assert f"{name} is cut off, damaged" in refusal(put(name, damage(whole)))


@pytest.mark.parametrize("source", ["out", "out/*.jsonl"])
def test_our_own_output_is_read_by_its_manifest(put, read, refusal, source):
    put("out/a.jsonl", '{"text": "a"}')
    put("out/stale.jsonl", '{"text": "stale"}')
    put("out/_manifest.json", manifest(files=["a.jsonl"]))
    assert read(source) == [{"text": "a"}]
    put("out/_manifest.json", manifest(files=[]))
    assert read(source, ["text"]) == []
    put("out/_manifest.json", manifest(files=["gone.jsonl"]))
    assert "gone.jsonl" in refusal(source)
    put("out/_manifest.json", manifest(files=["a.jsonl"])[:-3])
    assert "damaged" in refusal(source)
    put("out/_manifest.json", manifest(files=["a.jsonl"], complete=False))
    assert "unfinished" in refusal(source)
    put("out/_manifest.json", '{"files": []}')
    assert len(read(source)) == 2
    put("out/_writing.json", "{}")
    assert "unfinished" in refusal(source)


@pytest.mark.parametrize("name", ["t.csv.gz", "t.jsonl", "t.parquet"])
@pytest.mark.parametrize("failure", [TimeoutError, OSError])
def test_storage_failures_are_not_blamed_on_the_input(put, read, name, failure):
    class Failing(LocalFileSystem):
        cachable = False

        def open(self, *arguments, **options):
            stream = super().open(*arguments, **options)
            whole_read = stream.read

            def short_read(size=-1):
                if size not in (1, 2):
                    raise failure("no answer")
                return whole_read(size)

            stream.read = stream.read1 = short_read
            return stream

    content = {"t.csv.gz": gzip.compress(b"a\n1\n"), "t.jsonl": '{"a": 1}', "t.parquet": pa.table({"a": [1]})}
    with pytest.raises(failure, match="no answer"):
        read(Location(Failing(), str(put(name, content[name]))))


def test_s3(put, read, refusal):
    server = ThreadedMotoServer("127.0.0.1", port=0, verbose=False)
    server.start()
    try:
        endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
        client = boto3.client("s3", endpoint_url=endpoint)
        client.create_bucket(Bucket="sources")
        objects = {
            "in/": b"",
            "in/day=1/": b"",
            "in/day=1/a.csv.gz": gzip.compress(b"text\na\n"),
            "in/day=2/b[1].jsonl": b'{"text": "b"}',
            "in/day=3/c.parquet": put("c.parquet", pa.table({"text": ["c"]})).read_bytes(),
            "in/day=3/empty.csv": b"",
            "input/d.csv": b"text\nd\n",
        }
        for key, body in objects.items():
            client.put_object(Bucket="sources", Key=key, Body=body)
        bucket = Location(S3FileSystem(endpoint_url=endpoint, skip_instance_cache=True), "sources", "s3://")
        expected = [{"text": text, "day": day} for text, day in zip("abc", "123", strict=True)]
        for source in ("in", "in/", "in/*/*", "i?/**"):
            assert read(bucket / source, ["text"]) == expected
        assert read(bucket / "in/day=2/b[1].jsonl") == [{"text": "b"}]
        assert "matches no file" in refusal(bucket / "in/day=4")
        client.put_object(Bucket="sources", Key="in/day=4/e.csv", Body=b"text\ne\n")
        assert len(read(bucket / "in")) == len(read(bucket / "in/day=4")) + 3
    finally:
        server.stop()


@pytest.mark.parametrize(
    ("name", "columns", "expected"),
    [
        ("text", ["Text", "text"], "text"),
        ("text", ["id", "Text "], "Text "),
        ("order_id", ["Order ID"], "Order ID"),
        ("order_id", ["order-id"], "order-id"),
        ("text", ["texts", "_text"], None),
    ],
)
def test_match_column(name, columns, expected):
    assert match_column(name, columns) == expected


def test_match_column_does_not_guess():
    with pytest.raises(InputError, match="'Text', 'TEXT'"):
        match_column("text", ["Text", "TEXT"])


@pytest.mark.parametrize("source", ["d", "d/*", "d/*/*.parquet", "d/**/*.parquet"])
def test_a_partition_may_start_with_an_underscore(put, read, source):
    put("d/_SUCCESS", "")
    put("d/_load_date=2026-03-01/part-0.parquet", pa.table({"text": ["a"]}))
    assert read(source) == [{"text": "a", "_load_date": "2026-03-01"}]


@pytest.mark.parametrize("source", ["d", "d/*.csv"])
@pytest.mark.parametrize("beside", [{}, {"_SUCCESS": ""}, {"_SUCCESS": "", "a.csv": ""}, {"a.csv": "text\n"}])
@pytest.mark.parametrize("name", ["_rows.csv", ".rows.csv"])
def test_hidden_data_is_not_taken_for_an_empty_day(put, refusal, source, beside, name):
    for each, content in (beside | {name: "text\nSECRET\n"}).items():
        put(f"d/{each}", content)
    assert f"d/{name}" in refusal(source)


@pytest.mark.parametrize(
    ("source", "name"),
    [("d", "_staging/0/part-00000"), ("d/*.csv", "_new/a.csv"), ("d/*.csv", "a.parquet"), ("d", "a.pdf")],
)
def test_files_that_were_passed_over_are_named(put, refusal, source, name):
    put("d/_SUCCESS", "")
    put(f"d/{name}", "SECRET")
    assert f"d/{name}" in refusal(source)


def test_marks_and_other_days_do_not_spoil_an_empty_day(put, read):
    for name in ("1/_SUCCESS", "1/._SUCCESS.crc", "1/_committed_12", "1/_metadata", "2/a.csv", "_old/a.csv"):
        put(f"d/{name}", "")
    assert read("d/1*") == []
