"""A driver's values as Arrow columns, and for each database a cursor that streams them and the types it declares."""

from __future__ import annotations

import json
import re
import sys
import uuid
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from decimal import Decimal
from typing import Any, NamedTuple
from uuid import UUID

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.inference import InferredType, ShapeError
from airflow_provider_llm._core.sources.sql.statement import with_dollar_names, without_parameters

_UNFIT = (pa.ArrowException, OverflowError, TypeError, ValueError, ShapeError)
_NUMERIC = (int, float, Decimal, list)
ZONED = pa.timestamp("us", "UTC")


class DriverType(NamedTuple):
    """What the database says of a column."""

    type: pa.DataType
    parse: Callable[[Any], Any] | None = None
    binding: bool = True  # otherwise the values decide, and `type` is for a column that has none
    from_text: bool = False  # the values are text, of which Arrow reads all but the odd ones faster than `parse`


UNKNOWN = DriverType(pa.string(), binding=False)
_ANY_DECIMAL = DriverType(pa.decimal128(38, 9), binding=False)
JSON = DriverType(pa.json_(), lambda value: value if isinstance(value, str) else as_text(value))
UUIDS = DriverType(pa.uuid(), lambda value: bytes.fromhex(str(value).replace("-", "")))


def _decimal_kind(precision: int | None, scale: int | None) -> DriverType:
    if precision is None or scale is None or not 0 <= scale <= precision <= 76 or not precision:
        return _ANY_DECIMAL
    return DriverType((pa.decimal128 if precision <= 38 else pa.decimal256)(precision, scale))


def list_kind(item: DriverType) -> DriverType:
    def parse(value: Any) -> Any:
        if isinstance(value, list):
            return [parse(inner) for inner in value]
        return value if value is None or item.parse is None else item.parse(value)

    return DriverType(pa.list_(item.type), parse if item.parse else None, item.binding)


def _struct_kind(fields: Mapping[str, DriverType]) -> DriverType:
    def parse(value: Mapping[str, Any]) -> dict[str, Any]:
        return {name: _parsed([value[name]], kind)[0] for name, kind in fields.items()}

    return DriverType(pa.struct({name: _storage(kind.type) for name, kind in fields.items()}), parse)


def as_array(values: Sequence[Any], kind: DriverType) -> pa.Array:
    if kind.from_text:
        with suppress(*_UNFIT):
            return pa.array(values, pa.string()).cast(kind.type)
    with suppress(*_UNFIT):
        parsed = _parsed(values, kind)
        if kind.binding:
            with suppress(*_UNFIT):
                return pa.array(parsed, _storage(kind.type)).cast(kind.type)
        return _inferred(parsed)
    return _texts(values)


def own_numbers(values: Sequence[Any], array: pa.Array) -> list[Any]:
    """Those of the values to which `array` gives another's type or scale, and None for the rest."""
    classes = set(map(type, values)) - {type(None)}
    if classes <= {str} or (classes, array.type) in (({int}, pa.int64()), ({float}, pa.float64())):
        return [None] * len(values)
    pairs = zip(values, array.to_pylist(), strict=True)
    return [given if isinstance(given, _NUMERIC) and repr(given) != repr(kept) else None for given, kept in pairs]


def common_type(types: Collection[pa.DataType], kind: DriverType) -> pa.DataType:
    """The type of a column whose batches, apart from those of nulls alone, had these."""
    if not types:
        return kind.type
    if len(types) > 1 and pa.string() in types:
        return pa.string()
    try:
        found = pa.unify_schemas([pa.schema([("", type_)]) for type_ in types], promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return found if kind.binding and found == kind.type else _widest(found)


def as_type(array: pa.Array, type_: pa.DataType) -> pa.Array:
    if array.type == type_:
        return array
    if array.null_count == len(array):
        return pa.nulls(len(array), _storage(type_)).cast(type_)
    return _texts(array.to_pylist()) if type_ == pa.string() else array.cast(type_)


def as_text(value: Any) -> str:
    if isinstance(value, bytes | bytearray | memoryview):
        return "\\x" + value.hex()
    if isinstance(value, list | dict):
        return json.dumps(value, ensure_ascii=False, default=as_text)
    if isinstance(value, set):  # MySQL's SET
        return ",".join(sorted(value))
    # A whole number reads the same whether or not its batch made a float of it.
    return str(value).removesuffix(".0") if isinstance(value, float) else str(value)


def _parsed(values: Sequence[Any], kind: DriverType) -> Sequence[Any]:
    return [None if value is None else kind.parse(value) for value in values] if kind.parse else values


def _texts(values: Sequence[Any]) -> pa.Array:
    return pa.array([None if value is None else as_text(value) for value in values], pa.string())


def _inferred(values: Sequence[Any]) -> pa.Array:
    classes = set(map(type, values)) - {type(None)}
    if classes == {dict}:
        return as_array(values, JSON)
    if classes == {UUID}:
        return as_array(values, UUIDS)
    if set in classes:
        return _texts(values)
    if len(classes) > 1 and classes != {int, Decimal}:  # Arrow would make bytes of text, or a date of a time
        shape = InferredType(depth=1)
        shape.observe(values)
        if shape.is_mixed() or (shape.has_nan and classes != {int, float}):
            return _texts(values)
    if Decimal in classes and not all(value is None or Decimal(value).is_finite() for value in values):
        return _texts(values)
    try:
        array = pa.array(values)
    except OverflowError:
        array = pa.array([None if value is None else Decimal(value) for value in values])
    return array.cast(ZONED) if pa.types.is_timestamp(array.type) and array.type.tz else array


def _storage(type_: pa.DataType) -> pa.DataType:
    if pa.types.is_list(type_):
        return pa.list_(_storage(type_.value_type))
    return type_.storage_type if isinstance(type_, pa.BaseExtensionType) else type_


def _widest(type_: pa.DataType) -> pa.DataType:
    """So that a decimal's precision does not depend on the day's largest value."""
    if pa.types.is_list(type_):
        return pa.list_(_widest(type_.value_type))
    if pa.types.is_decimal(type_):
        return pa.decimal128(38, type_.scale) if type_.precision <= 38 else pa.decimal256(76, type_.scale)
    return type_


# The cursor, and the kind of a column from its entry in the cursor's description.
_Started = tuple[Any, Callable[[Sequence[Any]], DriverType]]

_BOOL, _INT, _FLOAT = DriverType(pa.bool_()), DriverType(pa.int64()), DriverType(pa.float64())
_TEXT, _BYTES = DriverType(pa.string()), DriverType(pa.binary())
_DATE, _TIME, _LOCAL = DriverType(pa.date32()), DriverType(pa.time64("us")), DriverType(pa.timestamp("us"))


def start_query(dialect: str, connection: Any, sql: str, parameters: Any) -> _Started | pa.RecordBatchReader:
    """Before another query on the connection, read this one to its end and close its cursor."""
    return _STARTERS.get(dialect, _any_database)(connection, sql, parameters)


def _new_name() -> str:
    return f"airflow_llm_{uuid.uuid4().hex}"


def _executed(cursor: Any, sql: str, parameters: Any = None) -> Any:
    # Given parameters, even none, a driver reads each % as a placeholder.
    cursor.execute(sql, *([parameters] if parameters else []))
    return cursor


def _driver(connection: Any) -> str:
    return type(connection).__module__.partition(".")[0]


def _any_database(connection: Any, sql: str, parameters: Any) -> _Started:
    def kind_of(column: Sequence[Any]) -> DriverType:
        # ODBC drivers give a Python class as the type.
        known = {bool: _BOOL, int: _INT, float: _FLOAT, bytes: _BYTES, date: _DATE, datetime: _LOCAL}
        return DriverType(known[column[1]].type, binding=False) if column[1] in list(known) else UNKNOWN

    return _executed(connection.cursor(), sql, parameters), kind_of


def _moment(type_: pa.DataType, parse: Callable[[str], Any], first: date, last: date) -> DriverType:
    """From Postgres's text, since psycopg refuses infinity."""
    ends = {"-infinity": first, "infinity": last}
    return DriverType(
        type_, lambda value: (ends.get(value) or parse(value)) if isinstance(value, str) else value, from_text=True
    )


_FIRST, _LAST = datetime.min.replace(tzinfo=UTC), datetime.max.replace(tzinfo=UTC)
# By the ids of a type and of its array. Any other type is read as Postgres's text for it.
_POSTGRES_LOADED = {
    (16, 1000): _BOOL,
    (17, 1001): _BYTES,
    (20, 1016): _INT,
    (21, 1005): DriverType(pa.int16()),
    (23, 1007): DriverType(pa.int32()),
    (26, 1028): _INT,
    (700, 1021): _FLOAT,  # as a float32, 0.1 would reach a prompt as 0.10000000149011612
    (701, 1022): _FLOAT,
    (1083, 1183): _TIME,
    (1186, 1187): DriverType(pa.duration("us")),
    (1700, 1231): _ANY_DECIMAL,
}
_POSTGRES_AS_TEXT = {
    (25, 1009): _TEXT,
    (1042, 1014): _TEXT,
    (1043, 1015): _TEXT,
    (114, 199): JSON,
    (3802, 3807): JSON,
    (2950, 2951): UUIDS,
    (1082, 1182): _moment(pa.date32(), date.fromisoformat, date.min, date.max),
    (1114, 1115): _moment(_LOCAL.type, datetime.fromisoformat, _FIRST.replace(tzinfo=None), _LAST.replace(tzinfo=None)),
    (1184, 1185): _moment(ZONED, datetime.fromisoformat, _FIRST, _LAST),
}
_POSTGRES = {
    oid: kind
    for (one, array), item in (_POSTGRES_LOADED | _POSTGRES_AS_TEXT).items()
    for oid, kind in ((one, item), (array, list_kind(item)))
}
_NUMERIC_OID = 1700
_HAS_TUPLE_FRACTION = 8_04_00  # Redshift says that it is Postgres 8.0
_TIMETZ_AND_RANGES = (1266, 3904, 3906, 3908, 3910, 3912, 3926)


def _postgres(connection: Any, sql: str, parameters: Any) -> _Started:
    _executed(connection.cursor(), "SET LOCAL DateStyle TO ISO")
    if connection.info.server_version >= _HAS_TUPLE_FRACTION:
        _executed(connection.cursor(), "SET LOCAL cursor_tuple_fraction TO 1")
    cursor = connection.cursor(name=_new_name())  # a named cursor leaves the rows on the server
    driver = sys.modules[_driver(connection)]
    if driver.__name__ == "psycopg":
        for oid in {info.oid for info in cursor.adapters.types} - {one for one, _ in _POSTGRES_LOADED}:
            cursor.adapters.register_loader(oid, cursor.adapters.get_loader(25, driver.pq.Format.TEXT))
    else:
        ones, arrays = zip(*_POSTGRES_AS_TEXT, strict=True)
        text = driver.extensions.new_type((*ones, *_TIMETZ_AND_RANGES), "TEXT", driver.extensions.UNICODE)
        driver.extensions.register_type(text, cursor)
        driver.extensions.register_type(driver.extensions.new_array_type(arrays, "TEXTS", text), cursor)

    def kind_of(column: Sequence[Any]) -> DriverType:
        return _decimal_kind(column[4], column[5]) if column[1] == _NUMERIC_OID else _POSTGRES.get(column[1], UNKNOWN)

    return _executed(cursor, sql, parameters), kind_of


_MYSQL = {
    **dict.fromkeys((1, 2, 3, 8, 9, 13), _INT),
    **dict.fromkeys((0, 246), _ANY_DECIMAL),
    **dict.fromkeys((4, 5), _FLOAT),
    7: DriverType(ZONED),
    10: _DATE,
    11: DriverType(pa.duration("us")),
    12: _LOCAL,
    16: DriverType(pa.int64(), binding=False),
    245: JSON,
}
_BINARY_CHARSET, _FIRST_STRING_TYPE = 63, 249


def _mysql(connection: Any, sql: str, parameters: Any) -> _Started:
    # A TIMESTAMP arrives in the session's zone, with nothing to say which that is.
    _executed(connection.cursor(), "SET time_zone = '+00:00', net_write_timeout = 600").close()
    driver = _driver(connection)
    if driver == "mysql":
        cursor = connection.cursor(buffered=False)
    else:
        cursor = connection.cursor(sys.modules[f"{driver}.cursors"].SSCursor)

    def kind_of(column: Sequence[Any]) -> DriverType:
        is_bytes = column[1] >= _FIRST_STRING_TYPE and tuple(column[8:9]) == (_BINARY_CHARSET,)
        return DriverType(pa.binary(), binding=False) if is_bytes else _MYSQL.get(column[1], UNKNOWN)

    return _executed(cursor, sql, parameters), kind_of


_SNOWFLAKE = {1: _FLOAT, 2: _TEXT, 3: _DATE, 4: _LOCAL, 8: _LOCAL, 11: _BYTES, 12: _TIME, 13: _BOOL}
_SNOWFLAKE |= dict.fromkeys((6, 7), DriverType(ZONED)) | dict.fromkeys((5, 9, 10), JSON)


def _snowflake(connection: Any, sql: str, parameters: Any) -> _Started:
    def kind_of(column: Sequence[Any]) -> DriverType:
        if column[1] == 0:
            return _decimal_kind(column[4], column[5]) if column[5] else _INT
        return _SNOWFLAKE.get(column[1], UNKNOWN)

    return _executed(connection.cursor(), sql, parameters), kind_of


_AFFINITIES = {"INT": _INT, "CHAR|CLOB|TEXT": _TEXT, "BLOB": _BYTES, "REAL|FLOA|DOUB|NUM|DEC": _FLOAT}


def _sqlite(connection: Any, sql: str, parameters: Any) -> _Started:
    sql, view = with_dollar_names(sql, parameters), _new_name()
    try:
        # Only a view tells the declared types of a query's columns.
        connection.execute(f"CREATE TEMP VIEW {view} AS {without_parameters(sql)}")
        declared = {row[1]: row[2].upper() for row in connection.execute(f"PRAGMA table_info({view})")}
    except connection.Error:  # running the query says what is wrong
        declared = {}

    def kind_of(column: Sequence[Any]) -> DriverType:
        name = declared.get(column[0], "")
        if name.startswith("BOOL"):
            return DriverType(pa.bool_(), lambda value: {0: False, 1: True}.get(value, value))
        # Any column may hold any value, so the declared type is only for a column without values.
        found = next((kind for words, kind in _AFFINITIES.items() if re.search(words, name)), UNKNOWN)
        return DriverType(found.type, binding=False)

    return _executed(connection.cursor(), sql, parameters), kind_of


_BIGQUERY = {
    **dict.fromkeys(("BOOL", "BOOLEAN"), _BOOL),
    **dict.fromkeys(("INT64", "INTEGER"), _INT),
    **dict.fromkeys(("FLOAT64", "FLOAT"), _FLOAT),
    **dict.fromkeys(("STRING", "GEOGRAPHY"), _TEXT),
    "BYTES": _BYTES,
    "DATE": _DATE,
    "TIME": _TIME,
    "DATETIME": _LOCAL,
    "TIMESTAMP": DriverType(ZONED),
    "NUMERIC": _decimal_kind(38, 9),
    "BIGNUMERIC": _decimal_kind(76, 38),
    # The client parses JSON, and then cannot make Arrow of it. So its rows are read, and not its batches.
    "JSON": DriverType(JSON.type, lambda value: json.dumps(value, ensure_ascii=False)),
}


def _bigquery(connection: Any, sql: str, parameters: Any) -> _Started:
    from google.cloud.bigquery import QueryJobConfig  # type: ignore[import-not-found,import-untyped,unused-ignore]

    def field_kind(field: Any) -> DriverType:
        if field.field_type in ("RECORD", "STRUCT"):
            kind = _struct_kind({inner.name: field_kind(inner) for inner in field.fields})
        elif field.field_type in _BIGQUERY:
            kind = _BIGQUERY[field.field_type]
        else:
            raise InputError(f"BigQuery's {field.field_type} in {field.name!r} cannot be read. Cast it to STRING.")
        return list_kind(kind) if field.mode == "REPEATED" else kind

    cursor = connection.cursor()
    cursor.execute(sql, parameters or None, job_id=_new_name(), job_config=QueryJobConfig(use_legacy_sql=False))
    # The cursor's description does not tell an array from one value.
    kinds = {field.name: field_kind(field) for field in cursor.query_job.result(max_results=0).schema}
    return cursor, lambda column: kinds[column[0]]


def _databricks(connection: Any, sql: str, parameters: Any) -> pa.RecordBatchReader:
    cursor = _executed(connection.cursor(), sql, parameters)
    first = cursor.fetchmany_arrow(limits.OBJECT_ROWS)

    def type_of(type_: pa.DataType, column: Sequence[Any]) -> pa.DataType:
        if column[1] == "variant":
            return JSON.type
        return ZONED if pa.types.is_timestamp(type_) and type_.tz else type_

    names = [column[0] for column in cursor.description]
    types = first.schema.types or [pa.string()] * len(names)  # a result without rows may come without columns
    schema = pa.schema(zip(names, map(type_of, types, cursor.description), strict=True))

    def batches(table: pa.Table) -> Iterator[pa.RecordBatch]:
        while len(table):
            yield from table.rename_columns(names).cast(schema).to_batches()
            table = cursor.fetchmany_arrow(limits.OBJECT_ROWS)

    return pa.RecordBatchReader.from_batches(schema, batches(first))


_STARTERS: dict[str, Callable[[Any, str, Any], _Started | pa.RecordBatchReader]] = {
    "postgresql": _postgres,
    "mysql": _mysql,
    "snowflake": _snowflake,
    "sqlite": _sqlite,
    "gcpbigquery": _bigquery,
    "databricks": _databricks,
}
