"""pandas and polars frames, Arrow tables and streams."""

import math
from datetime import UTC, date, datetime, timedelta
from decimal import Decimal
from uuid import UUID

import duckdb
import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.storage.tables import write_table

ROWS = [{"id": 1, "text": "a"}, {"id": 2, "text": None}]
LONG = "longer than the twelve bytes of a view"


class OnlyStream:
    def __init__(self, table):
        self.reader = table.to_reader()

    def __arrow_c_stream__(self, requested_schema=None):
        return self.reader.__arrow_c_stream__(requested_schema)


KINDS = {
    "pandas": lambda table: table.to_pandas(),
    "pandas on arrow": lambda table: table.to_pandas(types_mapper=pd.ArrowDtype),
    "polars": pl.from_arrow,
    "lazy": lambda table: pl.from_arrow(table).lazy(),
    "table": lambda table: table,
    "batch": lambda table: pa.record_batch([column.combine_chunks() for column in table.columns], table.schema.names),
    "reader": lambda table: table.to_reader(),
    "duckdb": lambda table: duckdb.connect().from_arrow(table),
    "protocol": OnlyStream,
}


@pytest.fixture(params=KINDS)
def given_as(request):
    return KINDS[request.param]


def test_rows_can_be_read_again(given_as, opened):
    source = opened(given_as(pa.Table.from_pylist(ROWS)), ["text"])
    for _ in range(2):
        assert [row for table, _ in source.batches() for row in table.to_pylist()] == ROWS


def test_an_empty_frame_keeps_its_columns(given_as, opened):
    source = opened(given_as(pa.Table.from_pylist(ROWS).slice(0, 0)), ["text"])
    assert (source.schema.names, list(source.batches())) == (["id", "text"], [])


def test_a_missing_column_is_named(given_as, refusal):
    assert "no column 'body'" in refusal(given_as(pa.table({"text": ["SECRET"]})), ["body"])


@pytest.mark.parametrize("frame", [pd.DataFrame(), pl.DataFrame(), pa.table({})], ids=type)
def test_a_frame_of_nothing_is_like_an_empty_list(read, frame):
    assert read(frame, ["text"]) == []


@pytest.mark.parametrize(
    ("series", "expected"),
    [
        (pd.Series(["a", math.nan, None, pd.NA, pd.NaT], dtype=object), ["a", None, None, None, None]),
        (pd.Series(["a", None], dtype="string[python]"), ["a", None]),
        (pd.Series(["a", None], dtype="string[pyarrow]"), ["a", None]),
        (pd.Series([0.5, math.nan]), [0.5, None]),
        (pd.Series([0.5, math.nan], dtype=object), [0.5, None]),
        (pd.Series([2**60 + 1, None], dtype="Int64"), [2**60 + 1, None]),
        (pd.Series([True, None], dtype="boolean"), [True, None]),
        (pd.Series([True, math.nan], dtype=object), [True, None]),
        (pd.Series([None, "b", "a"], dtype="category"), [None, "b", "a"]),
        (pd.Series(pd.Categorical([None, 7])), [None, 7]),
        (pd.Series([None], dtype="category"), [None]),
        (pd.Series(pd.cut([1, 9], [0, 2])), ["(0, 2]", None]),
        (pd.Series(["2024-03", None], dtype="period[M]"), ["2024-03", None]),
        (pd.Series(pd.to_datetime(["2024-03-01", None], utc=True)), [datetime(2024, 3, 1, tzinfo=UTC), None]),
        (pd.Series(pd.to_datetime(["2024-03-01", None])), [datetime.fromisoformat("2024-03-01"), None]),
        (pd.Series([timedelta(1), None]), [timedelta(1), None]),
        (pd.Series([date(2024, 3, 1), pd.NaT]), [date(2024, 3, 1), None]),
        (pd.Series([Decimal("1.5"), math.nan]), [Decimal("1.5"), None]),
        (pd.Series([UUID(int=1), None]), [str(UUID(int=1)), None]),
        (pd.Series([np.array(["a"]), math.nan, ["b", math.nan]]), [["a"], None, ["b", None]]),
        (pd.Series([{"a": 1}, {"b": pd.NA}]), [{"a": 1, "b": None}, {"a": None, "b": None}]),
        (pd.Series(pd.arrays.SparseArray([1.5, math.nan])), [1.5, None]),
        (pd.Series([None] * 2_500 + ["late"], dtype=object), [None] * 2_500 + ["late"]),
    ],
)
def test_pandas_columns(read, series, expected):
    assert [row["v"] for row in read(pd.DataFrame({"v": series}))] == expected


@pytest.mark.parametrize(
    ("frame", "expected"),
    [
        (pd.DataFrame({"t": ["a"]}, index=[5]), {"t": "a"}),
        (pd.DataFrame({"t": ["a"]}).rename_axis("n"), {"n": 0, "t": "a"}),
        (pd.DataFrame({"t": ["a"], "x": 1, "y": 2}).set_index(["x", "y"]).rename_axis(["x", None]), {"x": 1, "t": "a"}),
        (pd.DataFrame({"t": ["a"], "x": 1}).set_index("x", drop=False), {"t": "a", "x": 1}),
        (pd.DataFrame([["a", 1]]), {"0": "a", "1": 1}),
        (pd.DataFrame({("t", ""): ["a"], ("price", "mean"): 1}), {"t": "a", "price_mean": 1}),
    ],
)
def test_pandas_names(read, frame, expected):
    assert [list(row.items()) for row in read(frame)] == [list(expected.items())]


@pytest.mark.parametrize("dtype", [object, "category"])
def test_a_lone_surrogate_in_a_frame_flags_only_its_row(opened, dtype):
    values = pd.Series([None, "a", "b\ud83d"], dtype=object)
    column = values if dtype is object else pd.Categorical.from_codes([-1, 0, 1], pd.Index(values[1:], dtype=object))
    ((table, faults),) = opened(pd.DataFrame({"t": column})).batches()
    assert (table["t"].to_pylist(), list(faults)) == ([None, "a", "b\ufffd"], [2])


@pytest.mark.parametrize(
    "make",
    [
        lambda: pd.DataFrame({"odd": ["SECRET", 1]}),
        lambda: pd.DataFrame({"odd": ["SECRET"] * 2_500 + [b"SECRET"]}),
        lambda: pd.DataFrame({"odd": [["SECRET", 1]]}),
        lambda: pd.DataFrame({"odd": pd.Categorical(["SECRET", 1])}),
        lambda: pd.DataFrame({"odd": [ValueError("SECRET")]}),
        lambda: pd.DataFrame({"odd": [1j]}),
        lambda: pd.DataFrame([["SECRET", 1]], columns=["odd", "odd"]),
        lambda: pd.DataFrame({"odd": ["SECRET"]}).rename_axis("odd"),
        lambda: pl.DataFrame({"odd": pl.Series([ValueError("SECRET")], dtype=pl.Object)}),
        lambda: pl.DataFrame({"odd": pl.Series([1], dtype=pl.Int128)}),
        lambda: pa.table([["SECRET"], [1]], ["odd", "odd"]),
    ],
)
def test_a_column_that_cannot_be_stored_is_named(refusal, make):
    assert "'odd'" in refusal(make())


def test_polars_types_can_be_written(read):
    frame = pl.DataFrame(
        {
            "enum": pl.Series(["a", None, LONG], dtype=pl.Enum([LONG, "a"])),
            "unset": pl.Series([None] * 3, dtype=pl.Enum([])),
            "tags": pl.Series([["a"], None, [LONG, None]], dtype=pl.List(pl.Categorical)),
            "pair": pl.Series([["a", "b"], None, [LONG, None]], dtype=pl.Array(pl.String, 2)),
            "object": [{"a": [LONG], "b": b"x"}, None, {"a": None, "b": None}],
            "nothing": [None] * 3,
            "price": [Decimal("1.5"), None, Decimal(2)],
        }
    )
    assert read(frame) == frame.to_dicts()
    assert read(frame[1:]) == frame[1:].to_dicts()


texts = st.none() | st.sampled_from(["", "a", LONG])
lists = st.none() | st.lists(texts, max_size=3)
VIEW = pa.string_view()
LAYOUTS = [
    (texts, lambda values: pa.array(values, VIEW)),
    (texts, lambda values: pa.array(values, pa.string()).dictionary_encode()),
    (texts, lambda values: pa.array(values, pa.string()).dictionary_encode().cast(pa.dictionary(pa.int8(), VIEW))),
    (texts, lambda values: pc.run_end_encode(pa.array(values, pa.string()))),
    (lists, lambda values: pa.array(values, pa.list_view(VIEW))),
    (lists, lambda values: pa.array(values, pa.large_list(VIEW))),
    (
        st.none() | st.fixed_dictionaries({"a": lists}),
        lambda values: pa.array(values, pa.struct({"a": pa.list_(VIEW)})),
    ),
    (st.none() | st.lists(st.tuples(st.just("k"), texts)), lambda values: pa.array(values, pa.map_(VIEW, VIEW))),
]


def stored(source, path):
    """The bytes that a plan's fingerprint is made of."""
    chunks = []
    for table, _ in source.batches():
        write_table(path, table)
        chunks.append(path.read_bytes())
    return chunks


@pytest.mark.parametrize(("cells", "build"), LAYOUTS)
@settings(max_examples=30)
@given(data=st.data())
def test_batches_hold_the_same_rows_however_the_stream_was_cut(opened, read, monkeypatch, tmp_path, cells, build, data):
    monkeypatch.setattr(limits, "BATCH_ROWS", 4)
    monkeypatch.setattr(limits, "BATCH_BYTES", 120)
    values = data.draw(st.lists(cells, max_size=12))
    whole = pa.table({"v": build(values)})
    pieces = whole.to_reader(max_chunksize=data.draw(st.integers(1, 5)))
    assert [row["v"] for row in read(whole)] == values
    assert stored(opened(pieces), tmp_path / "chunk") == stored(opened(whole), tmp_path / "chunk")


@pytest.mark.parametrize("dtype", [pl.String, pl.Categorical])
def test_shared_text_is_sliced_before_it_is_copied(opened, dtype):
    frame = pl.DataFrame({"text": pl.Series(["x" * 100_000], dtype=dtype).gather([0] * 1_000)})
    before, rows = pa.total_allocated_bytes(), 0
    for table, _ in opened(frame).batches():
        assert pa.total_allocated_bytes() - before < 4 * limits.BATCH_BYTES
        rows += len(table)
    assert rows == 1_000


def test_a_stream_is_read_no_further_than_the_limit(read):
    batch = pa.record_batch({"n": [1, 2]})
    batches = iter([batch] * 5)
    assert len(read(pa.RecordBatchReader.from_batches(batch.schema, batches), limit=3)) == 3
    assert len(list(batches)) == 3


def test_a_stream_that_breaks_quotes_no_row(opened):
    def batches():
        yield pa.record_batch({"n": [1]})
        raise pa.ArrowInvalid("SECRET")

    with pytest.raises(LLMError, match="after 1 row\\.") as caught:
        opened(pa.RecordBatchReader.from_batches(pa.schema({"n": pa.int64()}), batches()))
    assert "SECRET" not in str(caught.value)
    assert caught.value.__suppress_context__


@pytest.mark.parametrize(
    "make", [pd.Series, pd.Index, pl.Series, pa.array, np.array, lambda values: pa.chunked_array([values])]
)
def test_a_series_is_like_a_list(read, refusal, make):
    assert read(make(["a", None]), ["text"]) == [{"text": "a"}, {"text": None}]
    assert "only dicts or only strings" in refusal(make([1]))


def test_a_query_that_fails_quotes_no_row(opened):
    with pytest.raises(LLMError, match="failed with") as caught:
        opened(duckdb.connect().sql("select ('SECRET' || range)::int as n from range(3)"))
    assert "SECRET" not in str(caught.value)
