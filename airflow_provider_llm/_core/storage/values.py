"""Arrow columns as Python values and as JSON, including those that Python's own types cannot hold."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from datetime import UTC, date, datetime, timedelta, tzinfo
from functools import cache
from itertools import islice
from typing import Any, TypeAlias

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType, pa.ListViewType, pa.LargeListViewType)
_UNHELD = (OverflowError, ValueError, LookupError, OSError)  # the last two from a zone that is not known here
Column: TypeAlias = pa.Array | pa.ChunkedArray

_NANOS = {"s": 10**9, "ms": 10**6, "us": 10**3, "ns": 1}
_DAY = 86_400
_CYCLE_DAYS = 146_097  # the calendar repeats itself every 400 years
_EPOCH = date(1970, 1, 1)


class _FineTime(datetime):
    """A datetime that prints its nanoseconds too."""

    text = ""  # none in the result of arithmetic

    def __str__(self) -> str:
        return self.text or super().__str__()

    def __repr__(self) -> str:
        return repr(str(self))


def python_values(column: Column) -> list[Any]:
    """Exactly `to_pylist` for each value that has one, since request keys rest on that. Other times become text."""
    try:
        return column.to_pylist()
    except _UNHELD:
        return [_python_value(column.slice(place, 1)) for place in range(len(column))]


def nested_values(
    column: Column, of_leaves: Callable[[pa.Array], list[Any]], of_pairs: Callable[[list[Any]], Any]
) -> list[Any]:
    """Structs become dicts and lists become lists. `of_pairs` is given the keys and values of each map."""

    def walk(array: pa.Array) -> list[Any]:
        type_ = array.type
        if isinstance(array, pa.ExtensionArray) and (type_.storage_type.num_fields or is_time(type_.storage_type)):
            return walk(array.storage)
        if pa.types.is_dictionary(type_):
            return walk(array.dictionary_decode())
        if pa.types.is_map(type_):
            maps = walk(map_entries(array))
            return [None if pairs is None else of_pairs([tuple(pair.values()) for pair in pairs]) for pairs in maps]
        if isinstance(type_, LISTS):
            items = iter(walk(array.flatten()))
            lengths = pc.list_value_length(array).to_pylist()
            return [None if length is None else list(islice(items, length)) for length in lengths]
        if pa.types.is_struct(type_):
            names = _distinct([field.name for field in type_])
            rows = zip(array.is_valid().to_pylist(), *map(walk, array.flatten()), strict=True)
            return [dict(zip(names, values, strict=True)) if valid else None for valid, *values in rows]
        return of_leaves(array)

    return [value for array in _arrays(column) for value in walk(array)]


def leaves(column: Column) -> Iterator[pa.Array]:
    """The single values in a column, at any depth."""
    for array in _arrays(column):
        if isinstance(array, pa.ExtensionArray):
            yield from leaves(array.storage)
        elif pa.types.is_map(array.type):
            yield from leaves(map_entries(array))
        elif isinstance(array.type, LISTS):
            yield from leaves(array.flatten())
        elif pa.types.is_struct(array.type):
            yield from (leaf for child in array.flatten() for leaf in leaves(child))
        else:
            yield array


def map_entries(array: pa.Array) -> pa.Array:
    """A map as the list of entries that it is stored as."""
    type_ = pa.list_(array.values.type)
    return pa.Array.from_buffers(type_, len(array), array.buffers()[:2], offset=array.offset, children=[array.values])


def _arrays(column: Column) -> list[pa.Array]:
    return column.chunks if isinstance(column, pa.ChunkedArray) else [column]


def _distinct(names: list[str]) -> list[str]:
    return [f"{name}_{at}" if name in names[:at] else name for at, name in enumerate(names)]


def _python_value(one: Column) -> Any:
    try:
        return one[0].as_py()
    except _UNHELD:
        return nested_values(one, _python_leaves, list)[0]


def _python_leaves(array: pa.Array) -> list[Any]:
    if not is_time(array.type):
        return array.to_pylist()
    return [_python_time(scalar, text) for scalar, text in zip(array, _time_texts(array), strict=True)]


def _python_time(scalar: pa.Scalar, text: Any) -> Any:
    try:
        return scalar.as_py()
    except _UNHELD:
        if not pa.types.is_timestamp(scalar.type):
            return text
    text = text.replace("T", " ").replace("Z", "+00:00")  # as Python and pandas print a time
    try:
        time = _FineTime.fromisoformat(text)
    except ValueError:
        return text
    time.text = text
    return time


def is_time(type_: pa.DataType) -> bool:
    return pa.types.is_temporal(type_) and not pa.types.is_interval(type_)


def _time_texts(array: pa.Array) -> list[str | None]:
    type_ = array.type
    ticks = array.view(pa.int32() if type_.bit_width == 32 else pa.int64()).to_pylist()
    if pa.types.is_date(type_):
        per_day = 1 if pa.types.is_date32(type_) else _DAY * 1_000
        return [None if tick is None else _date(tick // per_day) for tick in ticks]
    nanos = _NANOS[type_.unit]
    if pa.types.is_timestamp(type_):
        return [None if tick is None else timestamp_text(tick * nanos, type_.tz) for tick in ticks]
    text = _duration if pa.types.is_duration(type_) else _clock
    return [None if tick is None else text(tick * nanos) for tick in ticks]


def _date(days: int) -> str:
    cycles, days = divmod(days, _CYCLE_DAYS)
    day = _EPOCH + timedelta(days)
    year = day.year + 400 * cycles
    return f"{year:{'04' if 0 <= year <= 9999 else '+05'}}-{day.month:02}-{day.day:02}"


def _clock(nanos: int) -> str:
    seconds, rest = divmod(nanos, 10**9)
    fraction = f".{rest:09}".removesuffix("000") if rest else ""
    return f"{seconds // 3600:02}:{seconds // 60 % 60:02}:{seconds % 60:02}{fraction}"


def timestamp_text(nanos: int, zone: str | None = None) -> str:
    minutes = _offset_minutes(nanos // 10**9, zone) if zone else 0
    days, rest = divmod(nanos + minutes * 60 * 10**9, _DAY * 10**9)
    offset = f"{'-' if minutes < 0 else '+'}{abs(minutes) // 60:02}:{abs(minutes) % 60:02}" if minutes else "Z"
    return f"{_date(days)}T{_clock(rest)}{offset if zone else ''}"


def _offset_minutes(seconds: int, zone: str) -> int:
    """Zero, for UTC, where the zone's offset is unknown or is no whole minute, which ISO 8601 cannot write."""
    try:
        offset = (datetime(1970, 1, 1, tzinfo=UTC) + timedelta(0, seconds)).astimezone(_zone(zone)).utcoffset()
    except (OverflowError, ValueError):
        return 0
    minutes, rest = divmod(offset or timedelta(), timedelta(minutes=1))
    return 0 if rest else minutes


@cache
def _zone(name: str) -> tzinfo:
    try:
        return pa.scalar(0, pa.timestamp("s", name)).as_py().tzinfo
    except (LookupError, ValueError, OSError):
        return UTC


def _duration(nanos: int) -> str:
    days, rest = divmod(abs(nanos), _DAY * 10**9)
    seconds = f"{rest // 10**9}.{rest % 10**9:09}".rstrip("0").rstrip(".")
    return f"{'-' if nanos < 0 else ''}P{f'{days}D' if days or not rest else ''}{f'T{seconds}S' if rest else ''}"


def plain_rows(table: pa.Table) -> list[dict[str, Any]]:
    names = table.column_names
    return [dict(zip(names, row, strict=True)) for row in zip(*map(plain_values, table.columns), strict=True)]


def plain_values(column: Column) -> list[Any]:
    """Bytes become base64; times and decimals become text."""
    return nested_values(column, _plain_leaves, _plain_map)


def text_values(column: Column) -> list[str | None]:
    """As `plain_values`, with JSON for whatever is not text by then."""
    encode = msgspec.json.Encoder().encode
    return [v if v is None or isinstance(v, str) else encode(v).decode() for v in plain_values(column)]


def for_xcom(value: Any) -> Any:
    """Postgres JSONB takes neither NUL nor NaN, so they become U+FFFD and null."""
    return _without_nul(msgspec.json.decode(msgspec.json.encode(value)))


def _without_nul(value: Any) -> Any:
    if isinstance(value, str):
        return value.replace("\0", "\ufffd")
    if isinstance(value, list):
        return [_without_nul(item) for item in value]
    if isinstance(value, dict):
        return {_without_nul(key): _without_nul(item) for key, item in value.items()}
    return value


def _plain_leaves(array: pa.Array) -> list[Any]:
    if is_time(array.type):
        return _time_texts(array)
    if pa.types.is_floating(array.type):
        return array.cast(pa.float64()).to_pylist()
    if pa.types.is_decimal(array.type):
        return [None if number is None else f"{number:f}" for number in array.to_pylist()]
    return msgspec.to_builtins(array.to_pylist(), str_keys=True, enc_hook=str)


def _plain_map(pairs: list[tuple[Any, Any]]) -> Any:
    """An object, unless that would lose the values of a repeated key."""
    named = {key if isinstance(key, str) else msgspec.json.encode(key).decode(): value for key, value in pairs}
    return named if len(named) == len(pairs) else [list(pair) for pair in pairs]
