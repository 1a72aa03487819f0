"""Files as rows, and long texts as chunks."""

import gzip
import sys
from pathlib import Path

import pyarrow as pa
import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm._core.sources import SourceOptions, limits

PDF = b"%PDF-1.4 SECRET"


def test_each_file_is_a_row(put, read, tmp_path):
    files = {
        "a.md": "\ufeff# One\r\n",
        "b.txt.gz": gzip.compress(b"two"),
        "c.pdf": PDF,
        "empty": "",
        "sub/d.csv": "x,y",
    }
    for name, content in (files | {".DS_Store": "", "Thumbs.db": ""}).items():
        put(f"d/{name}", content)
    assert read("d", format="files") == [
        {"path": str(tmp_path / "d" / name), "text": text}
        for name, text in zip(files, ["# One\r\n", "two", None, "", "x,y"], strict=True)
    ]
    assert [Path(row["path"]).name for row in read("d/*.md", format="files")] == ["a.md"]


@pytest.mark.parametrize(
    ("content", "advice"),
    [(PDF, "file_columns"), *((text, "encoding") for text in (b"SECRET\xe9", b"a\0", b"\xff\xfea\0"))],
)
def test_a_file_without_text_fails_its_row_if_the_prompt_needs_text(put, opened, content, advice):
    put("d/a", content)
    (needing,), (attaching,) = (opened("d", [name], format="files").batches() for name in ("text", "path"))
    assert advice in needing.faults[0]
    assert "SECRET" not in needing.faults[0]
    assert not attaching.faults


def test_a_long_text_is_cut_at_its_paragraphs(put, read):
    path = put("t.csv", 'id,Body\n7,"One is here.\n\nTwo is here. Yes."\n8,Short\n')
    assert read(path, ["body", "chunk"], split={"column": "body", "max_chars": 20}) == [
        {"id": "7", "Body": "One is here.", "chunk": 1},
        {"id": "7", "Body": "Two is here. Yes.", "chunk": 2},
        {"id": "8", "Body": "Short", "chunk": 1},
    ]


def test_chunks_overlap(read):
    rows = read(["aa bb cc dd"], split={"column": "text", "max_chars": 5, "overlap": 2})
    assert [row["text"] for row in rows] == ["aa bb", "bb cc", "cc dd"]


@given(texts=st.lists(st.none() | st.text("ab .\n\té語", max_size=40), min_size=1, max_size=5), most=st.integers(1, 12))
def test_no_row_and_no_letter_is_lost(read, texts, most):
    rows = read(pa.table({"id": range(len(texts)), "text": texts}), split={"column": "text", "max_chars": most})
    for number, text in enumerate(texts):
        own = [row for row in rows if row["id"] == number]
        assert own
        assert [row["chunk"] for row in own] == list(range(1, len(own) + 1))
        assert all((row["text"] is None) == (text is None) and len(row["text"] or "") <= most for row in own)
        assert "".join("".join(row["text"] or "" for row in own).split()) == "".join((text or "").split())


@pytest.mark.parametrize("gap", [" ", ".\n\n", " " * 2000])
def test_a_very_long_text_keeps_every_word_whole(read, gap):
    words = [f"ñé{number}" for number in range(200 if len(gap) > 9 else 3000)]
    rows = read([gap.join(words)], split={"max_chars": 50})
    assert [word.rstrip(".") for row in rows for word in row["text"].split()] == words


def test_a_faulty_row_fails_in_all_its_chunks(opened):
    (batch,) = opened(["aa bb", "cc \ud800d"], split={"column": "text", "max_chars": 2}).batches()
    assert list(batch.faults) == [2, 3]


def test_a_large_value_beside_the_text_keeps_batches_small(opened):
    source = opened([{"text": "a " * 40, "scan": b"x" * 2**20}], split={"column": "text", "max_chars": 1})
    assert max(batch.table.get_total_buffer_size() for batch in source.batches()) < 2 * limits.BATCH_BYTES


@pytest.mark.parametrize(
    ("row", "expected"),
    [({"body": "a"}, "to split"), ({"text": 1}, "only text"), ({"text": "a", "Chunk": 1}, "Rename")],
)
def test_what_cannot_be_split(refusal, row, expected):
    assert expected in refusal([row], split={"column": "text", "max_chars": 5})


@pytest.mark.parametrize("split", [{}, {"max_chars": 0}, {"max_chars": 5, "overlap": 5}, {"max_chars": 5, "size": 1}])
def test_bad_splits(split):
    with pytest.raises(pydantic.ValidationError):
        SourceOptions(split=split)


def test_the_extra_is_named(refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "semantic_text_splitter", None)
    assert "[documents]" in refusal(["a"], split={"max_chars": 5})


def test_an_image_has_no_text_in_any_encoding_but_a_text_may_start_like_one(put, read):
    put("d/a", b"\x89PNG\r\n\x1a\n")
    put("d/b", "GIFT for a BMW")
    assert [row["text"] for row in read("d", format="files", encoding="latin-1")] == [None, "GIFT for a BMW"]
