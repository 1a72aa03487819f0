# ruff: noqa: DTZ001
import base64
import json
import math
import re
import sys
from datetime import date, datetime
from decimal import Decimal
from itertools import count
from typing import Annotated

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel, PlainSerializer, computed_field, field_serializer, field_validator, model_serializer
from pydantic_core import PydanticCustomError

from airflow_provider_llm._calls.run_table import TableResult
from airflow_provider_llm._core.sources.arrow import plain
from airflow_provider_llm._core.storage.values import for_xcom, nested_values, plain_rows, plain_values, python_values
from airflow_provider_llm.testing import Reply
from tests.arrow_columns import LEAVES, PER_SECOND, WRAPPERS
from tests.core.output.sheet_records import records
from tests.harness import read_output

TEXTS = ["good", "bad", None]
NAMES = count()


def exact(column):
    """The values with no help from the writers: times as nanoseconds or days, and floats as text."""

    def leaves(array):
        type_ = array.type
        if pa.types.is_floating(type_):
            return [None if value is None else repr(value) for value in array.cast("float64").to_pylist()]
        if not pa.types.is_temporal(type_):
            return array.to_pylist()
        ticks = array.view(f"int{type_.bit_width}").to_pylist()
        if pa.types.is_date(type_):
            return [tick and tick // (86_400_000 if pa.types.is_date64(type_) else 1) for tick in ticks]
        return [tick and tick * 10**9 // PER_SECOND[type_.unit] for tick in ticks]

    return nested_values(column, leaves, list)


def nanoseconds(fraction):
    return int((fraction or "").ljust(9, "0"))


def from_text(type_, cell):
    """Reads a cell of JSON, CSV or Excel back into the form of `exact`."""
    import numpy

    if isinstance(cell, datetime | date):
        cell = cell.isoformat()
    if pa.types.is_duration(type_):
        sign, days, seconds, part = re.fullmatch(r"(-?)P(?:(\d+)D)?(?:T(\d+)\.?(\d*)S)?", cell).groups()
        return (-1 if sign else 1) * ((int(days or 0) * 86_400 + int(seconds or 0)) * 10**9 + nanoseconds(part))
    if pa.types.is_temporal(type_):
        pattern = r"([+-]?\d{4,}-\d\d-\d\d)?T?(?:(\d\d):(\d\d):(\d\d)\.?(\d*))?(?:Z|([+-])(\d\d):(\d\d))?"
        day, hours, minutes, seconds, part, sign, *zone = re.fullmatch(pattern, cell).groups()
        days = int(numpy.datetime64(day.lstrip("+"), "D").astype("int64")) if day else 0
        offset = int(f"{sign}1") * (int(zone[0]) * 60 + int(zone[1])) if sign else 0
        whole = ((days * 24 + int(hours or 0)) * 60 + int(minutes or 0) - offset) * 60 + int(seconds or 0)
        return days if pa.types.is_date(type_) else whole * 10**9 + nanoseconds(part)
    if pa.types.is_floating(type_):
        return repr(float(cell) if type_ == pa.float64() else float(numpy.float32(cell)))
    if pa.types.is_integer(type_) or pa.types.is_decimal(type_):
        return Decimal(str(cell))
    if "binary" in str(type_):
        return base64.b64decode(cell)
    return cell


def assert_written(array, cells, output_format):
    type_ = array.type
    for value, as_json, cell in zip(exact(array), plain_values(array), cells, strict=True):
        no_json = pa.types.is_floating(type_) and output_format == "jsonl" and not math.isfinite(as_json or 0)
        if value is None or no_json:
            assert cell == (None if output_format == "jsonl" else "")
        elif pa.types.is_nested(type_) or pa.types.is_boolean(type_) or isinstance(type_, pa.BaseExtensionType):
            expected = json.loads(json.dumps(as_json), parse_constant=lambda name: None)
            assert cell == expected or json.loads(cell) == expected
        else:
            assert from_text(type_, cell) == value


def check_a_run(memory, columns, output_format):
    memory.service.respond = lambda call: Reply(error=400) if call.prompt == "bad" else "fine"
    memory.next_day()
    named, folder = {f"c{n}": column for n, column in enumerate(columns)}, memory.folder / str(next(NAMES))
    source = pa.table({**named, "text": TEXTS})
    receipt = memory.run(source, destination=str(folder), output_format=output_format, max_failed_fraction=1)
    assert receipt["counts"]["ok"] == receipt["counts"]["error"] == receipt["counts"]["skipped"] == 1
    [part] = folder.glob("answers-*")
    if output_format == "parquet":
        output = pq.read_table(part)
        assert {name: exact(output[name]) for name in named} == {n: exact(plain(c)) for n, c in named.items()}
        result = TableResult()
        result._add(output)
        assert len(result.to_pandas()) == len(result.to_polars()) == len(for_xcom(plain_rows(output))) == 3
        return
    rows = list(map(json.loads, part.read_bytes().splitlines())) if output_format == "jsonl" else records(part)
    for name, column in named.items():
        assert_written(plain(column), [row[name] for row in rows], output_format)


def wrapped(columns, wrappers):
    return [wrapper(column) for column, wrapper in zip(columns, wrappers, strict=True)]


@pytest.mark.parametrize("output_format", ["parquet", "jsonl", "csv_exact", "xlsx"])
@pytest.mark.parametrize("examples", [2, pytest.param(15, marks=[pytest.mark.slow, pytest.mark.sweep])])
def test_any_column_reaches_the_output_beside_failed_rows(memory, output_format, examples):
    @settings(max_examples=examples, phases=[Phase.generate])
    @given(st.tuples(*LEAVES), st.tuples(*[st.sampled_from(WRAPPERS)] * len(LEAVES)), st.integers(0, len(LEAVES)))
    def check(leaves, wrappers, first):
        columns = [*leaves, *wrapped(leaves, wrappers)]
        check_a_run(memory, columns[first:] + columns[:first], output_format)  # the samples show the first few

    check()


@settings(max_examples=8, phases=[Phase.generate])
@given(st.tuples(*LEAVES), st.tuples(*[st.sampled_from(WRAPPERS)] * len(LEAVES)))
def test_a_prompt_sees_any_value_and_the_usual_one_where_python_has_it(leaves, wrappers):
    for column in map(plain, [*leaves, *wrapped(leaves, wrappers)]):
        for scalar, value in zip(column, python_values(column), strict=True):
            assert (value is None) != scalar.is_valid or "duration[ns" in str(column.type)
            try:
                usual = scalar.as_py()
            except (OverflowError, ValueError, KeyError):
                continue
            assert repr(value) == repr(usual)


def test_types_that_parquet_lacks_become_structs():
    union = WRAPPERS[-1](pa.array(["a", "b", None]))
    assert plain(union[1:]).to_pylist() == [{"0": None, "1": 7}, None]
    assert plain(WRAPPERS[-2](pa.array([1, 2, 3]))[1:]).to_pylist() == [{"0": None, "1": "b"}, {"0": 3, "1": None}]
    interval = pa.array([(1, 2, 3)], pa.month_day_nano_interval())
    assert plain(interval).to_pylist() == [{"months": 1, "days": 2, "nanoseconds": 3}]


@pytest.mark.parametrize(
    ("type_", "tick", "text"),
    [
        (pa.timestamp("ns"), 1, "1970-01-01 00:00:00.000000001"),
        (pa.timestamp("s", "Asia/Tokyo"), 253_402_300_799, "9999-12-31 23:59:59+00:00"),
        (pa.timestamp("us"), 253_402_300_800 * 10**6, "+10000-01-01 00:00:00"),
        (pa.timestamp("s", "Mars/Olympus"), 0, "1970-01-01 00:00:00+00:00"),
        (pa.date32(), -719_163, "0000-12-31"),
        (pa.duration("s"), 86_400 * 10**10, "P10000000000D"),
    ],
)
def test_a_time_that_python_cannot_hold_is_usable_in_a_prompt(memory, type_, tick, text):
    memory.run(pa.table({"at": pa.array([tick], type_)}), prompt="{{ row.at }}", subject_column="at")
    assert read_output(memory.destination)["answer"].to_pylist() == [f"echo: {text}"]


def test_a_time_that_parquet_cannot_hold_is_refused_before_buying(memory):
    with pytest.raises(AirflowFailException, match="'at' holds a time millions of years away"):
        memory.run(pa.table({"text": ["a"], "at": pa.array([[2**62]], pa.list_(pa.timestamp("s")))}))


def spark_folder(folder, *columns):
    folder.mkdir()
    for number, column in enumerate(columns):
        table = pa.table({"at": column, "all": pa.ListArray.from_arrays(range(len(column) + 1), column)})
        table = table if len({each.type for each in columns}) == 1 else table.select(["at"])
        pq.write_table(table, folder / f"{number}.parquet", use_deprecated_int96_timestamps=True, store_schema=False)
    return str(folder)


FAR, NEAR = [datetime(1, 1, 1), datetime(9999, 12, 31, 23, 59, 59, 999999), None], [datetime(2026, 1, 2)] * 300


def test_int96_keeps_far_dates_in_any_file_of_a_folder(memory):
    memory.run(spark_folder(memory.folder / "in", pa.array(NEAR), pa.array(NEAR + FAR)), prompt="{{ row.at }}")
    assert memory.column("at") == NEAR + NEAR + FAR
    assert memory.column("all")[-3:] == [[at] for at in FAR]
    assert memory.column("answer")[-3:] == ["echo: 0001-01-01 00:00:00", "echo: 9999-12-31 23:59:59.999999", None]


def test_int96_keeps_nanoseconds_and_is_text_where_it_has_far_dates_too(memory):
    fine = pa.array([-1], pa.timestamp("ns"))
    memory.run(spark_folder(memory.folder / "fine", fine), prompt="{{ row.at }}")
    assert read_output(memory.destination)["at"].combine_chunks() == fine
    memory.next_day()
    memory.run(spark_folder(memory.folder / "both", fine, pa.array(FAR)), prompt="{{ row.at }}")
    assert memory.column("at") == [
        "1969-12-31T23:59:59.999999999",
        "0001-01-01T00:00:00",
        "9999-12-31T23:59:59.999999",
        None,
    ]


def test_pandas_keeps_long_integers_beside_a_null():
    result = TableResult()
    result._add(pa.table({"id": [2**62 + 1, None], "day": pa.array([2**31 - 1, 0], pa.date32()), "n": [1, None]}))
    frame = result.to_pandas()
    assert (list(frame), frame["id"][0], frame["n"].dtype) == (["id", "day", "n"], 2**62 + 1, "float64")


class Answer(BaseModel):
    n: int


class Computed(Answer):
    @computed_field
    @property
    def inverse(self) -> float:
        return 1 / self.n


class Mistyped(Answer):
    @computed_field
    @property
    def tags(self) -> list[int]:
        return [1] if self.n else ["SECRET"]


class Unencodable(Answer):
    @computed_field
    @property
    def text(self) -> str:
        return "a" if self.n else "\ud800"


class Serialized(Answer):
    @field_serializer("n")
    def _checked(self, n):
        return n or {}["SECRET"]


class Exiting(Answer):
    @field_validator("n")
    @classmethod
    def _checked(cls, n):
        return n or sys.exit("SECRET")


class Quoting(Answer):
    @field_validator("n")
    @classmethod
    def _checked(cls, n):
        if not n:
            raise PydanticCustomError("mine", "SECRET")
        return n


@pytest.mark.parametrize("output_type", [Computed, Mistyped, Unencodable, Serialized, Exiting, Quoting])
def test_an_answer_that_trips_the_output_type_fails_alone(memory, output_type, recwarn, caplog):
    memory.service.respond = lambda call: f'{{"n": {call.prompt}}}'
    memory.run([{"text": "1"}, {"text": "0"}], output_type=output_type, max_failed_fraction=1)
    assert memory.column("answer_status") == ["ok", "invalid"]
    assert memory.column("answer_raw")[1] == '{"n": 0}'
    assert ("SECRET" in memory.column("answer_error")[1]) == (output_type in (Exiting, Quoting))  # a validator's words
    assert "SECRET" not in f"{caplog.text}{[str(warning.message) for warning in recwarn]}"


class Restyled(BaseModel):
    day: date
    tags: list[str]
    name: str
    n: Annotated[int, PlainSerializer(lambda n: f"#{n}", return_type=str)]

    @field_serializer("day", "tags", "name")
    def _shout(self, value):
        return value.strftime("%d/%m/%Y") if isinstance(value, date) else "".join(value).upper()


class Collapsed(Answer):
    @model_serializer
    def _as_text(self):
        return "text"


@pytest.mark.parametrize(
    ("output_type", "answer"),
    [(Restyled, {"day": date(2026, 1, 2), "tags": ["ab"], "name": "X", "n": "#1"}), (Collapsed, {"n": 1})],
)
def test_a_serialized_value_that_does_not_fit_its_column_is_written_as_validated(memory, output_type, answer):
    memory.service.respond = lambda call: '{"day": "2026-01-02", "tags": ["ab"], "name": "x", "n": 1}'
    memory.run([{"text": "1"}], output_type=output_type)
    assert memory.column("answer") == [answer]
