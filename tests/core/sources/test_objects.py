"""JSONL files and lists."""

import enum
import json
import math
from datetime import UTC, date, datetime
from decimal import Decimal
from uuid import UUID

import pytest
from hypothesis import given
from hypothesis import strategies as st

from airflow_provider_llm._core.contract.errors import InputError, LLMError


def jsonl(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


@pytest.fixture(params=["jsonl", "list"])
def given_as(request, put):
    return lambda rows: rows if request.param == "list" else put("t.jsonl", jsonl(rows))


def test_unicode_line_separators_do_not_split_a_json_line(put, read):
    texts = ["a", "north\u2028\u2029\x85south", "c"]
    content = "".join(f'{{"text": "{text}"}}\n' for text in texts)
    assert read(put("t.jsonl", content), ["text"]) == [{"text": text} for text in texts]


def test_blank_lines_marks_and_varying_keys(put, read):
    content = '\ufeff{"a": 1}\r\n\r\n  \n {"b": "x"} \n{}'
    assert read(put("t.NDJSON", content)) == [
        {"a": 1, "b": None},
        {"a": None, "b": "x"},
        {"a": None, "b": None},
    ]


@pytest.mark.parametrize(
    ("values", "expected"),
    [
        ([1, 2.5, None], [1.0, 2.5, None]),
        (["2024-03-01", "2024-03-01T10:00:00Z"], ["2024-03-01", "2024-03-01T10:00:00Z"]),
        ([1, "é\n", True, ["é"], None], ["1", "é\n", "true", '["é"]', None]),
        ([True, 1], ["true", "1"]),
        ([2**53 + 1, 0.5], ["9007199254740993", "0.5"]),
        ([10**30 + 1, 1], [str(10**30 + 1), "1"]),
        ([-(2**63) - 1], [str(-(2**63) - 1)]),
        ([2**63 - 1], [2**63 - 1]),
        ([{}, None], ["{}", None]),
        ([[], None], [[], None]),
        ([{"a": 1}, {"b": [1, "x"]}], [{"a": 1, "b": None}, {"a": None, "b": ["1", "x"]}]),
        ([math.inf, 1], [math.inf, 1.0]),
    ],
)
def test_types(given_as, read, values, expected):
    found = [row["v"] for row in read(given_as([{"v": value} for value in values]))]
    assert repr(found) == repr(expected)


def test_a_line_reads_the_same_beside_a_value_that_only_python_writes(put, read):
    values = '"big": 20000000000000000001, "long": 0.1234567890123456789, "tiny": 1e-400, "twice": 1, "twice": 2'
    plain, odd = read(put("t.jsonl", f'{{{values}}}\n{{{values}, "odd": -Infinity}}\n'))
    expected = {"big": "20000000000000000001", "long": 0.12345678901234568, "tiny": 0.0, "twice": 2}
    assert (plain, odd) == (expected | {"odd": None}, expected | {"odd": -math.inf})


def test_a_late_row_decides_the_schema_too(given_as, read):
    rows = read(given_as([{"n": 1}] * 25_000 + [{"n": 0.5, "text": "late"}]), ["text"])
    assert (len(rows), rows[-1]) == (25_001, {"n": 0.5, "text": "late"})


def test_an_object_whose_keys_are_data_becomes_text(given_as, read):
    rows = [{"v": {f"user{number}": number}} for number in range(1_500)]
    assert [{"v": json.loads(row["v"])} for row in read(given_as(rows))] == rows


def test_a_lone_surrogate_flags_only_its_row(given_as, opened):
    source = opened(given_as([{"text": "a"}, {"text": "b\ud83d"}, {"tags": [{"k": "\udc00"}]}, {"text": "😀"}]))
    ((table, faults),) = source.batches()
    assert table["text"].to_pylist() == ["a", "b\ufffd", None, "😀"]
    assert table["tags"][2].as_py() == [{"k": "\ufffd"}]
    assert sorted(faults) == [1, 2]


def test_faults_follow_their_rows_when_a_batch_is_split(opened):
    batches = list(opened(["x" * 3_000_000] * 6 + ["\ud800", "y"]).batches())
    assert len(batches) > 1
    assert [table["text"][row].as_py() for table, faults in batches for row in faults] == ["\ufffd"]


@pytest.mark.parametrize(
    ("content", "expected"),
    [
        ('{"a": SECRET}\n{"a": 1}\n', "line 1: this is not valid JSON"),
        ('{"a": 1}\n\n{"a": "SECRET', "line 3: this is not valid JSON"),
        ('{"a": 1} {"a": "SECRET"}\n', "line 1: this is not valid JSON"),
        ('{"a": 1}\n["SECRET"]\n', "line 2: this is not a JSON object"),
        ('{"a": 1}\n\ufeff{"a": "SECRET"}\n', "line 2: this is not valid JSON at character 1"),
        ('{"a": 1e999}\n', "line 1: a number is too large"),
        ('{"a": 1}\n{"a": ' + "[" * 40 + "]" * 40 + '}\n{"a": 1}', "line 2: values are nested deeper"),
        ('{"a": 1}\n{"\\ud800": 1}\n', "line 2: a column name is not valid"),
        ('[\n{"a": "SECRET"}\n]', "one JSON array"),
        ('{"a": 1}\r{"a": 2}\r', "rather than CR"),
        ("{}\n", "no columns"),
        ('{"body": "SECRET"}\n', "no column 'text'"),
    ],
)
def test_damaged_jsonl(put, refusal, content, expected):
    message = refusal(put("t.jsonl", content), ["text"])
    assert expected in message
    assert "t.jsonl" in message


def test_a_file_that_changes_between_readings_can_be_retried(put, opened):
    source = opened(put("t.jsonl", '{"a": 1}\n'))
    put("t.jsonl", '{"a": 1, "b": 2}\n')
    with pytest.raises(LLMError, match="changed") as caught:
        list(source.batches())
    assert not isinstance(caught.value, InputError)


def test_nothing_is_an_empty_table(put, read):
    assert read([], ["text"]) == read(put("t.jsonl", "\n"), ["text"]) == []


def test_a_list_of_strings(read):
    assert read(["a", None, ""], ["text"]) == [{"text": "a"}, {"text": None}, {"text": ""}]


class Colour(enum.StrEnum):
    RED = "red"


def test_python_values_keep_their_types(read):
    row = {
        "at": datetime(2024, 3, 1, tzinfo=UTC),
        "on": date(2024, 3, 1),
        "raw": b"\xff",
        "colour": Colour.RED,
    }
    rows = [row | {"price": Decimal("1.5")}, row | {"price": Decimal("1000.125")}]
    assert read(rows) == rows


def test_python_values_with_no_common_type_become_text(read):
    aware = datetime(2024, 3, 1, tzinfo=UTC)
    assert read([{"at": aware, "id": UUID(int=1)}, {"at": aware.replace(tzinfo=None)}]) == [
        {"at": "2024-03-01T00:00:00Z", "id": str(UUID(int=1))},
        {"at": "2024-03-01T00:00:00", "id": None},
    ]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (["SECRET", {"text": "a"}], "index 1 is of type dict"),
        ([1], "index 0 is of type int"),
        ([{1: "SECRET"}], "column name"),
        ([{"text": object()}], "type object"),
        ([{"body": "SECRET"}], "no column 'text'"),
    ],
)
def test_unusable_lists(refusal, items, expected):
    assert expected in refusal(items, ["text"])


def test_a_list_that_holds_itself(refusal):
    row = {}
    row["left"] = row["right"] = row
    assert "nested deeper" in refusal([row])


def is_kept(original, stored):
    if isinstance(stored, str) and not isinstance(original, str):
        return json.loads(stored) == original
    if isinstance(original, dict):
        return original.keys() <= stored.keys() and all(is_kept(original.get(k), v) for k, v in stored.items())
    if isinstance(original, list):
        return len(original) == len(stored) and all(map(is_kept, original, stored))
    return original == stored and isinstance(original, bool) == isinstance(stored, bool)


json_values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False) | st.text(max_size=4),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.sampled_from("abc"), inner),
    max_leaves=6,
)


@given(st.lists(st.dictionaries(st.sampled_from("xy"), json_values, min_size=1), max_size=6))
def test_every_value_survives(given_as, read, rows):
    assert is_kept(rows, read(given_as(rows)))
