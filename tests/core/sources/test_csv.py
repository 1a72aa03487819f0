import csv
import gzip
import io
import logging

import pydantic
import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm._core.sources import SourceOptions

ROWS = [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


def test_unicode_line_separators_do_not_split_a_csv_record(put, read):
    text = "north\u2028\u2029\x85\x0b\x0csouth"
    assert read(put("t.csv", f"id,text\n1,a\n2,{text}\n3,c\n"), ["text"]) == [
        {"id": "1", "text": "a"},
        {"id": "2", "text": text},
        {"id": "3", "text": "c"},
    ]


def test_values_stay_as_typed(put, read):
    assert read(put("t.csv", "id,text\n007,NA\n7,hello\n008,\n"), ["text"]) == [
        {"id": "007", "text": "NA"},
        {"id": "7", "text": "hello"},
        {"id": "008", "text": ""},
    ]


@pytest.mark.parametrize("needed", [["text"], []])
@pytest.mark.parametrize(
    "content",
    [
        "id,text\n1,a\n2,b",
        "\ufeffid,text\r\n1,a\r\n2,b\r\n",
        '\ufeff"id";"text"\r\n"1";"a"\r\n"2";"b"\r\n',
        "id,text\r1,a\r2,b\r",
        "id\ttext\n1\ta\n2\tb\n",
        "id|text\n1|a\n2|b\n",
        'id, "text"\n1, "a"\n2, b\n',
        "\ufeffsep=;\r\nid;text\r\n1;a\r\n2;b\r\n",
        "sep=~\nid~text\n1~a\n2~b\n",
        "\n,\nid,text\n\n1,a\n,\n,,\n  \n2,b\n\n",
    ],
)
def test_spreadsheet_dialects(put, read, content, needed):
    assert read(put("t.csv", content), needed) == ROWS


@pytest.mark.parametrize(
    "title",
    [
        "SECRET\n",
        "SECRET,\n,\n",
        "SECRET, 2024\n\n",
        "SECRET\nBy,me\n\n",
        '"SECRET\nof March",\n',
    ],
)
def test_a_title_is_skipped_and_logged_by_line(put, read, caplog, title):
    assert read(put("t.csv", title + "id,text\n1,a\n2,b\n"), ["text"]) == ROWS
    assert f"above the header on line {title.count(chr(10)) + 1}" in caplog.text
    assert "SECRET" not in caplog.text


def test_spaces_in_values_are_kept(put, read):
    assert read(put("t.csv", "id,text\n1, a \n"), ["text"]) == [{"id": "1", "text": " a "}]


def test_a_file_that_spaces_only_its_unquoted_cells(put, read):
    assert read(put("t.csv", 'id, text, n\n1," a", 2\n')) == [{"id": "1", "text": " a", "n": "2"}]


def test_empty_rows_are_counted(put, read, caplog):
    caplog.set_level(logging.INFO)
    assert read(put("t.csv", "id,text\n1,a\n,\n\n2,b\n")) == ROWS
    assert "skipped 2 empty rows" in caplog.text


@pytest.mark.parametrize(("needed", "options"), [(["text"], {}), ([], {"header_line": 1})])
def test_one_column_keeps_its_commas(put, read, needed, options):
    rows = read(put("t.csv", 'text\nhello, there\nthanks; bye\n"a, ""b""\nc"\n'), needed, **options)
    assert [row["text"] for row in rows] == ["hello, there", "thanks; bye", 'a, "b"\nc']


def test_a_row_that_ends_in_the_column_name_is_not_a_header(put, read):
    rows = read(put("t.csv", "text\nhello\nSend a letter, text\nbye, then\n"), ["text"], header_line=1)
    assert len(rows) == 3


@pytest.mark.parametrize(
    ("content", "needed", "expected"),
    [
        ("id,text\n1,a\n2,b\n3,SECRET,e\n", ["text"], "line 4: the row has 3 cells"),
        ("id,text\n1,a\n2,SECRET,c\n3,d\n", [], "line 3: the row has 3 cells"),
        ('id,text\n1,"a\nb"\n\nSECRET\n', ["text"], "line 5: the row has 1 cell "),
        ('id,text\n1,a\n2,"SECRET\n3,c\n', ["text"], "line 3: a quote is never closed"),
        ('id,text\n1,"SECRET\n2,"b"\n', ["text"], "line 2: a quote is never closed"),
        ('id,"text\n1,SECRET\n', ["text"], "line 1: a quote is never closed"),
        ("text\nhello, SECRET\nthanks, bye\n", [], '{"header_line": 1} or {"header_line": 2}'),
        ("SECRET,\n,\nid,text\n1,a\n", [], '{"header_line": 1} or {"header_line": 3}'),
        ("Text\nid,text\n1,SECRET\n", ["text"], '{"header_line": 1} or {"header_line": 2}'),
        ("a,b;c\n1,SECRET;3\n", [], '{"delimiter": ...}'),
        ("id,body\n", ["text"], "no column 'text', which the prompt uses. Its columns are: 'id', 'body'"),
        ("id,body\n1,SECRET\n2,text\n3,c\n", ["text"], "no column 'text'"),
        ("SECRET\n\nid,body\n1,a\n", ["text"], "Its columns are: 'id', 'body'"),
        ("1,a long complaint that names a SECRET customer\n", ["text"], "'1', (a long name)"),
        ("text,text\na,SECRET\n", ["text"], "several columns are named 'text'"),
        ('id,"text\n1,SECRET\n', [], "line 1: a quote is never closed"),
        (
            b"id,text\n" + b"1,a\n" * 5000 + b"2,SECRET\xe9\n",
            ["text"],
            "line 5002: the text is not valid utf-8",
        ),
        (b"id,text\r1,a\r2,SECRET\xe9\r", ["text"], "line 3: the text is not valid utf-8"),
        ("id,text\n".encode("utf-16"), ["text"], 'source_options={"encoding"'),
        ("id,text\n".encode("utf-16-le"), ["text"], 'source_options={"encoding"'),
        (gzip.compress(b"id,text\n1,SECRET\n", mtime=0), ["text"], "End its name in .gz"),
    ],
    ids=lambda value: ascii(value)[:40],
)
def test_refusals_name_the_file_and_the_cause(put, refusal, content, needed, expected):
    message = refusal(put("t.csv", content), needed)
    assert expected in message
    assert "t.csv" in message


@pytest.mark.parametrize(
    ("content", "options"),
    [
        ("id,text\n1,a\n2,b\n".encode("utf-16"), {"encoding": "utf-16"}),
        ("\ufeffid,text\n1,a\n2,b\n".encode("utf-16-be"), {"encoding": "utf-16"}),
        ("id,text\n1,a\n2,b\n".encode("utf-16-be"), {"encoding": "utf-16-be"}),
        ("\ufeffid,text\n1,a\n2,b\n", {"encoding": "UTF8"}),
        ("id:text\n1:a\n2:b\n", {"delimiter": ":"}),
        ("x,y\nid,text\n1,a\n2,b\n", {"header_line": 2}),
        ("sep=;\nid;text\n1;a\n2;b\n", {"header_line": 2}),
    ],
)
def test_options(put, read, content, options):
    assert read(put("t.dat", content), format="csv", **options) == ROWS


def test_quotes_can_be_plain_text(put, read):
    rows = read(put("t.tsv", 'id\ttext\n1\t"Hi" she said\n2\t"open\n'), ["text"], quoted=False)
    assert [row["text"] for row in rows] == ['"Hi" she said', '"open']


@pytest.mark.parametrize("line", [2, 9])
def test_a_header_line_that_holds_no_header(put, refusal, line):
    assert "header_line" in refusal(put("t.csv", "id,text\n\n1,a\n"), header_line=line)


@pytest.mark.parametrize(
    "options",
    [{"encoding": "nope"}, {"encoding": "hex"}, {"delimiter": "ab"}, {"header_line": 0}, {"sep": ";"}],
)
def test_bad_options(options):
    with pytest.raises(pydantic.ValidationError):
        SourceOptions(**options)


def test_empty_and_repeated_names_get_their_position(put, read):
    assert read(put("t.csv", ",text,a,a,a_4\n0,t,1,2,3\n"), ["text"]) == [
        {"column_1": "0", "text": "t", "a": "1", "a_4_": "2", "a_4": "3"}
    ]


def test_a_comma_in_a_name_does_not_beat_the_real_delimiter(put, read):
    assert read(put("t.csv", "text;price, EUR\na;1\n")) == [{"text": "a", "price, EUR": "1"}]


@pytest.mark.parametrize("content", ["", "\ufeff", "\n\n", "id,text\n"])
def test_no_rows(put, read, content):
    assert read(put("t.csv", content), ["text"]) == []
    assert read(put("t.csv.gz", gzip.compress(content.encode())), ["text"]) == []


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        (gzip.compress(b"id,text\n1,a\n2,SECRET\n", mtime=0)[:-6], "line 4: the gzip data is cut off"),
        (b"id,text\n1,SECRET\n", "take .gz off its name"),
    ],
    ids=["cut off", "not packed"],
)
def test_bad_gzip(put, refusal, content, expected):
    assert expected in refusal(put("t.csv.gz", content), ["text"])


def test_a_byte_order_mark_never_becomes_part_of_a_name(put, refusal):
    path = put("t.csv", "\ufeffid,text\n1,SECRET\n".encode("utf-16-be"))
    assert '{"encoding": "utf-16"}' in refusal(path, ["text"], encoding="utf-16-be")


cells = st.text(st.sampled_from(list('ab ,;\t|"\r\n\u2028é\0')) | st.characters(codec="utf-8"), max_size=8)


@given(
    rows=st.lists(st.tuples(cells, cells, cells).filter(any), max_size=8),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    encoding=st.sampled_from(["utf-8", "utf-8-sig"]),
    needed=st.sampled_from([[], ["text"]]),
    zipped=st.booleans(),
)
def test_round_trip(put, read, rows, delimiter, quoting, encoding, needed, zipped):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter, quoting=quoting).writerows([("id", "text", "note"), *rows])
    content = text.getvalue().encode(encoding)
    path = put("T.CSV.GZ", gzip.compress(content)) if zipped else put("t.csv", content)
    assert [tuple(row.values()) for row in read(path, needed)] == rows
