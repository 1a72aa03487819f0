"""Iterators, missing values, and objects that are no table."""

import enum
import io
import itertools
import json
import math
import subprocess
import sys
import threading
from collections import defaultdict, deque
from dataclasses import dataclass
from datetime import UTC, date, datetime, timedelta, timezone
from decimal import Decimal
from pathlib import Path
from types import MappingProxyType

import numpy as np
import pandas as pd
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm._core.contract.spec import holds_rows
from airflow_provider_llm._core.sources import limits

NAN = math.nan
DAY = datetime.fromisoformat("2024-03-01")


@pytest.mark.parametrize("given_as", [list, iter])
@pytest.mark.parametrize(
    ("values", "expected"),
    [
        (["hi", NAN, pd.NA, pd.NaT, np.float32("nan")], ["hi", None, None, None, None]),
        ([NAN, NAN], [None, None]),
        ([True, NAN], [True, None]),
        ([pd.NaT, DAY, NAN], [None, DAY, None]),
        ([Decimal("1.5"), NAN], [Decimal("1.5"), None]),
        ([["a", NAN], NAN], [["a", None], None]),
        ([{"a": "x"}, {"a": NAN}, pd.NA], [{"a": "x"}, {"a": None}, None]),
        (["a", 0.5, NAN, ["b", NAN, pd.NA]], ["a", "0.5", None, '["b", null, null]']),
        ([{1: np.int8(2), 2: pd.NaT}], ['{"1": 2, "2": null}']),
        ([0.5, NAN, pd.NA], [0.5, NAN, None]),
        ([1, NAN], [1.0, NAN]),
        ([1, pd.NA], [1, None]),
        ([np.int32(1), 2], [1, 2]),
        ([np.True_, False], [True, False]),
        ([np.str_("a"), "b"], ["a", "b"]),
        ([np.array([[1, 2]]), [[3]]], [[[1, 2]], [[3]]]),
        ([np.array(["a", pd.NA], dtype=object)], [["a", None]]),
        ([np.datetime64("2024-03-01", "ns"), np.datetime64("NaT", "ns")], [DAY, None]),
        ([np.array(["2024-03-01"], "M8[D]")], [[date(2024, 3, 1)]]),
        ([np.timedelta64(1_000, "ns")], [timedelta(microseconds=1)]),
    ],
)
def test_missing_and_numpy_values(read, given_as, values, expected):
    assert repr([row["v"] for row in read(given_as([{"v": value} for value in values]))]) == repr(expected)


def test_missing_items_are_null(read):
    assert read([NAN, "a", pd.NA]) == [{"text": None}, {"text": "a"}, {"text": None}]
    assert read(iter([NAN])) == [{"text": None}]
    assert read(iter([None] * 1_500 + [{"a": 1}]))[-2:] == [{"a": None}, {"a": 1}]


def test_nan_among_text_is_null_in_jsonl_too(put, read):
    assert read(put("t.jsonl", '{"t": "hi"}\n' + json.dumps({"t": NAN}))) == [{"t": "hi"}, {"t": None}]


scalars = [
    st.integers(-9, 9) | st.just(0.5),
    st.text(max_size=2),
    st.sampled_from(["0.001", "1.5", "1E+3", "-12345", "0", "1E+40", "1E-40", "NaN"]).map(Decimal),
    st.sampled_from([DAY, DAY.replace(tzinfo=UTC), DAY.replace(tzinfo=timezone(timedelta(hours=2))), DAY.date()]),
]
missing = st.sampled_from([None, NAN, pd.NA])


def rows_of(cells):
    nested = st.recursive(
        cells | missing, lambda inner: st.lists(inner) | st.dictionaries(st.sampled_from("ab"), inner), max_leaves=3
    )
    return st.lists(st.fixed_dictionaries({"x": cells | missing}, optional={"y": nested}), max_size=6)


@settings(max_examples=60)
@given(st.one_of(*map(rows_of, [*scalars, st.one_of(scalars)])))
def test_an_iterator_in_small_blocks_gives_the_table_of_the_whole_list(opened, read, rows):
    expected = opened(rows).schema, repr(read(rows))
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(limits, "OBJECT_ROWS", 1)
        assert (opened(iter(rows)).schema, repr(read(iter(rows)))) == expected


def test_an_iterator_is_read_once_and_no_further_than_the_limit(opened):
    numbers = itertools.count()
    source = opened(({"n": number} for number in numbers), limit=3)
    assert [table["n"].to_pylist() for _ in range(2) for table, _ in source.batches()] == [[0, 1, 2]] * 2
    assert next(numbers) == 3


def test_a_limit_leaves_a_list_whole(read):
    assert len(read(["a", "b"], limit=1)) == 2


def test_a_generator_may_fill_one_dict_again(read):
    def rows():
        row = {"tags": []}
        for number in range(2):
            row["tags"].append(number)
            yield row

    assert read(rows()) == [{"tags": [0]}, {"tags": [0, 1]}]


def test_values_of_classes_defined_in_a_task(read):
    class Colour(enum.StrEnum):
        RED = "red"

    @dataclass
    class Point:
        x: int

    rows = [MappingProxyType({"c": Colour.RED, "p": Point(1), "d": defaultdict(lambda: 0, a=1)})]
    assert read(iter(rows)) == read(deque(rows)) == [{"c": "red", "p": '{"x": 1}', "d": {"a": 1}}]


def test_an_iterator_of_nested_local_classes_gives_the_cells_of_a_list(read):
    class Size(enum.IntEnum):
        LARGE = 2

    class Mood(enum.Enum):
        GLAD = "glad"

    @dataclass
    class Point:
        x: int

    rows = [{"n": Size.LARGE, "m": Mood.GLAD, "v": [Point(1), (Mood.GLAD, {3})]}, {"n": 1, "m": 0, "v": "a"}]
    assert read(iter(rows)) == read(rows)


def test_an_error_of_the_generator_is_its_own(opened):
    with pytest.raises(TypeError, match="mine"):
        opened(_fail() for _ in range(1))


def _fail():
    raise TypeError("mine")


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        (itertools.count(), "index 0 is of type int"),
        (["SECRET"] * 1_500 + [{}], "index 1500 is of type dict"),
        ([{"a": "SECRET"}, {"a": threading.Lock()}], "index 1 holds a value"),
        ([{"a": object()}], "type object"),
    ],
)
def test_unusable_iterators(refusal, items, expected):
    assert expected in refusal(iter(items))


@pytest.mark.parametrize("value", [None, 7, {"a": ["SECRET"]}, {"SECRET"}, b"SECRET", io.StringIO("SECRET"), object()])
def test_what_is_no_table_is_told_what_is(refusal, value):
    message = refusal(value)
    assert message.startswith("source must be")
    assert all(word in message for word in ("path", "URI", "pandas", "polars", "Arrow", "iterator", "receipt"))


def test_asking_about_rows_reads_none():
    items = iter(["a"])
    assert [holds_rows(value) for value in (items, [], (), "a.csv", Path("a.csv"))] == [True] * 3 + [False] * 2
    assert list(items) == ["a"]


def test_asking_about_rows_imports_no_table_library():
    program = (
        "import sys; from airflow_provider_llm._core.contract.spec import holds_rows; holds_rows([]);"
        "assert not {'pyarrow', 'pandas', 'polars', 'numpy'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", program], check=True)
