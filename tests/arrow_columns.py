"""Hypothesis strategies for Arrow columns of any type, which favour each type's extremes."""

from decimal import Decimal

import pyarrow as pa
from hypothesis import strategies as st

ROWS = 3
ZONES = [None, "UTC", "Asia/Tokyo", "America/New_York", "-09:30", "Mars/Olympus"]
PER_SECOND = {"s": 1, "ms": 10**3, "us": 10**6, "ns": 10**9}


def _between(low, high, *special):
    return st.sampled_from([n for n in (low, high, 0, 1, -1, *special) if low <= n <= high]) | st.integers(low, high)


def _of(type_, values, stored_as=None):
    lists = st.lists(values | st.none(), min_size=ROWS, max_size=ROWS)
    return lists.map(lambda cells: pa.array(cells, stored_as or type_).view(type_))


def _timestamps(unit, zone):
    most = (2**63 - 1) // (1_000 if unit == "s" else 1)
    years = [seconds * PER_SECOND[unit] for seconds in (-62_135_596_800, 253_402_300_799, -3_000_000_000)]
    return _of(pa.timestamp(unit, zone), _between(-most, most, *years), pa.int64())


def _decimals(type_):
    most = 10**type_.precision - 1
    return _of(type_, _between(-most, most).map(lambda digits: Decimal(f"{digits}E{-type_.scale}")))


_TEXT = st.text(max_size=6) | st.sampled_from(["=1+1", "007", "\0", "a\r\nb"])
_INT32, _INT64 = _between(-(2**31), 2**31 - 1), _between(-(2**63), 2**63 - 1)
LEAVES = [
    st.just(pa.nulls(ROWS)),
    _of(pa.bool_(), st.booleans()),
    *(_of(pa.type_for_alias(f"int{n}"), _between(-(2 ** (n - 1)), 2 ** (n - 1) - 1)) for n in (8, 64)),
    *(_of(pa.type_for_alias(f"uint{n}"), _between(0, 2**n - 1)) for n in (32, 64)),
    _of(pa.float16(), _between(0, 2**16 - 1, 0x7C00), pa.uint16()),
    _of(pa.float32(), st.floats(width=32)),
    _of(pa.float64(), st.floats()),
    *map(_decimals, [pa.decimal32(9, 2), pa.decimal64(18, 0), pa.decimal128(38, 38), pa.decimal256(76, 10)]),
    _decimals(pa.decimal128(5, -3)),
    *(_of(type_, _TEXT) for type_ in (pa.string(), pa.large_string(), pa.string_view())),
    *(_of(type_, st.binary(max_size=20)) for type_ in (pa.binary(), pa.large_binary(), pa.binary_view())),
    *(_of(pa.binary(n), st.binary(min_size=n, max_size=n)) for n in (0, 3)),
    _of(pa.date32(), _INT32, pa.int32()),
    _of(pa.date64(), _between(1 - 2**31, 2**31 - 1).map(lambda days: days * 86_400_000), pa.int64()),
    *(_of(pa.time32(unit), _between(0, 86_400 * PER_SECOND[unit] - 1), pa.int32()) for unit in ("s", "ms")),
    *(_of(pa.time64(unit), _between(0, 86_400 * PER_SECOND[unit] - 1), pa.int64()) for unit in ("us", "ns")),
    *(st.sampled_from(ZONES).flatmap(lambda zone, unit=unit: _timestamps(unit, zone)) for unit in PER_SECOND),
    *(_of(pa.duration(unit), _INT64, pa.int64()) for unit in PER_SECOND),
    _of(pa.month_day_nano_interval(), st.tuples(_INT32, _INT32, _INT64)),
    _of(pa.struct([]), st.just({})),
    _of(pa.binary(16), st.binary(min_size=16, max_size=16)).map(pa.uuid().wrap_array),
    _of(pa.string(), st.just('{"a": 1}')).map(pa.json_().wrap_array),
    _of(pa.int8(), st.integers(0, 1)).map(pa.bool8().wrap_array),
]
_NULL_LAST = pa.array([False, False, True])
_CODES = pa.array([0, 1, 0], pa.int8())
WRAPPERS = [
    lambda inner: pa.ListArray.from_arrays([0, 3, 3, 3], inner, mask=_NULL_LAST),
    lambda inner: pa.LargeListArray.from_arrays([0, 0, 1, 3], inner),
    lambda inner: pa.ListViewArray.from_arrays([1, 0, 0], [2, 3, 0], inner),
    lambda inner: pa.FixedSizeListArray.from_arrays(inner, 1),
    lambda inner: pa.StructArray.from_arrays([inner, _CODES], ["a", "b"], mask=_NULL_LAST),
    lambda inner: pa.MapArray.from_arrays([0, 2, 3, 3], pa.array(["k", "k", "j"]), inner),
    lambda inner: pa.MapArray.from_arrays([0, 2, 3, 3], pa.array([{"x": 1}, {"x": 2}, {"x": 3}]), inner),
    lambda inner: pa.DictionaryArray.from_arrays(pa.array([2, None, 0]), inner),
    lambda inner: pa.RunEndEncodedArray.from_arrays([2, 3], inner[:2]),
    lambda inner: pa.UnionArray.from_sparse(_CODES, [inner, pa.array(["a", "b", "c"])]),
    lambda inner: pa.UnionArray.from_dense(_CODES, pa.array([1, 0, 2], pa.int32()), [inner, pa.array([7])]),
]
