"""Files that are not what their names say, or that cannot be read as they seem to be."""

import bz2
import lzma
import os
import struct

import pyarrow as pa
import pytest

DAY, EPOCH_DAY = 86_400 * 10**6, 2_440_588
TEXT = b"id,text\n1,SECRET\n"


def as_spark_writes(micros):
    """Spark counts from the first Julian day in 64 bits that wrap round, and divides towards zero."""
    julian = (micros + EPOCH_DAY * DAY + 2**63) % 2**64 - 2**63
    day = abs(julian) // DAY * (1 if julian > 0 else -1)
    return (julian - day * DAY) * 1_000, day


@pytest.fixture
def int96(put):
    def int96(nanos, day, nested=False):
        column = pa.array([[0]], pa.list_(pa.timestamp("us")))
        table = pa.table({"at": column if nested else column.values})
        path = put("t.parquet", table, use_deprecated_int96_timestamps=True, store_schema=False, compression="none")
        return put(path, path.read_bytes().replace(struct.pack("<qi", 0, EPOCH_DAY), struct.pack("<qi", nanos, day)))

    return int96


@pytest.mark.parametrize("nested", [False, True])
@pytest.mark.parametrize(
    "stored",
    [as_spark_writes(9_089_380_393_200_000_000), as_spark_writes(-3 * 10**17), (-(10**9), EPOCH_DAY - 9)],
    ids=["the year 290000", "7500 BC", "a negative time of day"],
)
def test_an_int96_that_would_become_another_date_is_refused(int96, refusal, stored, nested):
    assert "'at' holds an INT96 timestamp" in refusal(int96(*stored, nested))


@pytest.mark.parametrize("micros", [9 * 10**18, 10**16 + 1, -2 * 10**17])
def test_far_int96_dates_are_read(int96, opened, micros):
    (batch,) = opened(int96(*as_spark_writes(micros))).batches()
    assert batch.table["at"].chunk(0) == pa.array([micros], pa.timestamp("us"))


@pytest.mark.parametrize(
    ("name", "content", "reason"),
    [
        ("t.csv", bz2.compress(TEXT), "in the bz2 format"),
        ("t.jsonl", lzma.compress(TEXT), "in the xz format"),
        ("t.csv", pa.table({"text": ["SECRET"] * 200}), '{"format": "parquet"}'),
        ("t.xlsx", pa.table({"text": ["SECRET"]}), '{"format": "parquet"}'),
        ("t.parquet", TEXT, "holds text"),
        ("t.csv", b"BMW,text\n1,SECRET\xe9\n", "not valid utf-8"),
        ("t.parquet", b"PARE" + bytes(20) + struct.pack("<I", 8) + b"PARE", "is encrypted"),
        ("t.parquet", pa.table({"text": pa.array([b"SECRET\xff"]).view(pa.string())}), "not UTF-8"),
    ],
    ids=range(8),
)
def test_the_true_reason_is_given(put, refusal, name, content, reason):
    assert reason in refusal(put(name, content))


def test_parquet_whose_footer_counts_no_rows(put, read):
    data = put("t.parquet", pa.table({"text": ["a"] * 3})).read_bytes()
    count, row_groups = b"\x16\x06", b"\x19\x1c\x19\x1c"  # in Thrift
    assert data.count(count + row_groups) == 1
    assert len(read(put("t.parquet", data.replace(count + row_groups, b"\x16\0" + row_groups)))) == 3


@pytest.mark.parametrize("name", ["b.csv", "_manifest.json"])
@pytest.mark.parametrize("options", [{}, {"format": "files"}])
def test_a_pipe_is_refused(put, refusal, name, options):
    pipe = put("in/a.csv", TEXT).with_name(name)
    os.mkfifo(pipe)
    assert f"{name} is a pipe" in refusal("in", **options)
    assert f"{name} is a pipe" in refusal(pipe, **options)


@pytest.mark.parametrize("options", [{}, {"format": "files"}])
def test_a_link_to_nothing_is_not_taken_for_a_file_that_is_being_written(put, refusal, options):
    put("in/a.csv", TEXT).with_name("b.csv").symlink_to("gone.csv")
    assert "b.csv is a link to nothing" in refusal("in", **options)


@pytest.mark.parametrize(
    ("pattern", "names"),
    [
        ("**/*.pdf", ["Scan.1.PDF", "scan.Pdf"]),
        ("Scan*.pdf", ["Scan.1.PDF"]),
        ("*.PDF", ["Scan.1.PDF"]),
        ("*.csv.gz", ["T.CSV.GZ"]),
    ],
)
def test_a_globs_extension_finds_upper_case_too(put, read, pattern, names):
    for name in ("Scan.1.PDF", "scan.Pdf", "T.CSV.GZ"):
        put(f"in/{name}", TEXT)
    assert [row["path"].rpartition("/")[2] for row in read(f"in/{pattern}", format="files")] == names


def test_a_pipe_that_the_glob_leaves_out_does_no_harm(put, read):
    os.mkfifo(put("in/a.csv", TEXT).with_name("pipe"))
    assert len(read("in/*.csv")) == 1


def test_folders_nest_up_to_the_limit(put, read, refusal):
    put("in/" + "d/" * 100 + "a.csv", TEXT)
    assert len(read("in")) == 1
    put("in/" + "d/" * 101 + "a.csv", TEXT)
    assert "limit of 100 levels" in refusal("in")
