"""A query's result, or some columns or rows of it, copied to local disk so that the connection can be closed."""

from __future__ import annotations

import math
import re
from collections.abc import Iterator, Mapping, Sequence
from datetime import date
from pathlib import Path
from typing import Any
from uuid import UUID

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.sql import Database
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.arrow import require_distinct
from airflow_provider_llm._core.sources.own_values import own_column, own_field
from airflow_provider_llm._core.sources.sql.drivers import (
    JSON,
    UUIDS,
    DriverType,
    as_array,
    as_type,
    common_type,
    list_kind,
    own_numbers,
    start_query,
)
from airflow_provider_llm._core.sources.sql.statement import explained, has_order, with_dollar_names, without_semicolon
from airflow_provider_llm._core.storage.tables import ArrowFile

_FIRST_ROWS = 8
_MOST_ROWS = 2_000
_MICROSECONDS_A_DAY = 86_400 * 10**6
_INTERVAL = DriverType(
    pa.duration("us"), lambda span: (30 * span.months + span.days) * _MICROSECONDS_A_DAY + span.nanoseconds // 1000
)
# DuckDB hands these over as plain text, or in a type that Parquet lacks.
_DUCKDB = {"UUID": UUIDS, "JSON": JSON, "INTERVAL": _INTERVAL}
_DUCKDB |= {f"{name}[]": list_kind(kind) for name, kind in _DUCKDB.items()}

# The databases that take any query as a subquery, each with the longest list of values that we put in one.
MOST_VALUES = {"postgresql": 200_000, "mysql": 200_000, "sqlite": 200_000, "duckdb": 200_000, "snowflake": 16_000}
_MOST_CHARACTERS = {"snowflake": 900_000}
# These may hand out the same rows in another order. MySQL and SQLite read along a key.
_UNORDERED = ("postgresql", "duckdb", "snowflake", "gcpbigquery", "databricks")
_SORTABLE = re.compile(r"u?int|float|double|decimal|bool|(large_)?string|date|time|extension<arrow.uuid")
# Without these, a doubled quote is all that a literal needs, whatever the server's settings.
_UNSAFE = re.compile(r"[\\\x00-\x1f]")


def read_query(database: Database, sql: str, parameters: Any, scratch: Path, limit: int | None) -> pa.RecordBatchReader:
    origin = f"The query on {database.conn_id!r}"
    with database.connect() as connection, explained(origin, parameters, database.secrets):
        return fetch(database.dialect, connection, sql, parameters, origin, scratch, limit, own=True)


def fetch(
    dialect: str,
    connection: Any,
    sql: str,
    parameters: Any,
    origin: str,
    scratch: Path,
    limit: int | None = None,
    own: bool = False,
) -> pa.RecordBatchReader:
    """On a connection that stays open. A driver's errors are raised as they are. `own` is as in `Source.batches`."""
    if dialect == "duckdb":
        connection.execute("SET TimeZone = 'UTC'")
        return read_duckdb(connection, sql, parameters, origin, scratch, limit)
    started = start_query(dialect, connection, sql, parameters)
    if isinstance(started, pa.RecordBatchReader):
        return _copied(started, [None] * len(started.schema), origin, scratch, limit)
    cursor, kind_of = started
    if cursor.description is None and dialect != "postgresql":
        raise _no_select(origin)
    # psycopg2 describes a server's cursor only once it has fetched from it.
    rows = cursor.fetchmany(_FIRST_ROWS)
    columns = list(cursor.description)
    result = _FetchedRows(
        [column[0] for column in columns], [kind_of(column) for column in columns], origin, scratch, own
    )
    while rows:
        cells = zip(*(row.values() for row in rows) if isinstance(rows[0], Mapping) else rows, strict=True)
        size = result.add_values(list(cells))
        if limit is not None and result.rows >= limit:
            return result.reader()  # some drivers would read the rest to close the cursor
        fitting = math.ceil(len(rows) * limits.BATCH_BYTES / max(size, 1))
        rows = cursor.fetchmany(min(fitting, 4 * len(rows), _MOST_ROWS))
    cursor.close()
    return result.reader()


def read_duckdb(
    connection: Any, sql: str, parameters: Any, origin: str, scratch: Path, limit: int | None
) -> pa.RecordBatchReader:
    sql = with_dollar_names(sql, parameters)
    *before, last = [statement.type.name for statement in connection.extract_statements(sql)] or [""]
    # DuckDB makes several statements of one PIVOT.
    if last not in ("SELECT", "MULTI") or (before and not _is_one_statement(sql)):
        raise _no_select(origin)
    relation = connection.sql(sql, params=parameters or None)
    declared = [_DUCKDB.get(str(column[1])) for column in relation.description]
    return _copied(relation.to_arrow_reader(limits.OBJECT_ROWS), declared, origin, scratch, limit)


def _copied(
    reader: pa.RecordBatchReader, declared: Sequence[DriverType | None], origin: str, scratch: Path, limit: int | None
) -> pa.RecordBatchReader:
    kinds = [kind or DriverType(field.type) for kind, field in zip(declared, reader.schema, strict=True)]
    result = _FetchedRows(reader.schema.names, kinds, origin, scratch)
    for batch in reader:
        result.add([as_array(c.to_pylist(), k) if k else c for c, k in zip(batch.columns, declared, strict=True)])
        if limit is not None and result.rows >= limit:
            break
    return result.reader()


def _is_one_statement(sql: str) -> bool:
    import duckdb

    text = sql.encode()
    return all(text[start : start + 1] != b";" for start, _ in duckdb.tokenize(sql)[:-1])


def _no_select(origin: str) -> InputError:
    return InputError(f"{origin} must be one statement that returns rows, such as a SELECT.")


class _FetchedRows:
    """Batches on disk, each with the types that its own values needed."""

    def __init__(
        self, names: Sequence[str], kinds: Sequence[DriverType], origin: str, scratch: Path, own: bool = False
    ) -> None:
        require_distinct(names, origin)
        self._kinds = kinds
        self._loose = [at for at, kind in enumerate(kinds) if own and not kind.binding]
        self._uneven: set[int] = set()
        self.rows = 0
        self._names, self._origin = names, origin
        self._types: list[set[pa.DataType]] = [set() for _ in names]
        self._file = ArrowFile.create(scratch)

    def add_values(self, columns: Sequence[Sequence[Any]]) -> int:
        arrays = list(map(as_array, columns, self._kinds))
        own = {at: own_column(own_numbers(columns[at], arrays[at])) for at in self._loose}
        self._uneven.update(at for at, column in own.items() if column.null_count < len(column))
        return self.add(arrays, list(own.values()))

    def add(self, arrays: Sequence[pa.Array], own: Sequence[pa.Array] = ()) -> int:
        """Returns the batch's size in bytes."""
        for types, array in zip(self._types, arrays, strict=True):
            if array.null_count < len(array):
                types.add(array.type)
        names = [*self._names, *(own_field(self._names[at]).name for at in self._loose)]
        batch = pa.table([*arrays, *own], names=names)
        self._file.append(batch)
        self.rows += len(batch)
        return batch.nbytes

    def reader(self) -> pa.RecordBatchReader:
        schema = pa.schema(zip(self._names, map(common_type, self._types, self._kinds), strict=True))
        self._uneven.update(at for at in self._loose if len(self._types[at]) > 1)
        schema = pa.schema([*schema, *(own_field(self._names[at]) for at in sorted(self._uneven))])
        return pa.RecordBatchReader.from_batches(schema, self._batches(schema))

    def _batches(self, schema: pa.Schema) -> Iterator[pa.RecordBatch]:
        for batch in self._file.batches():
            arrays = list(map(self._conformed, batch.columns[: len(self._names)], schema))
            own = [self._own(batch, at, arrays[at]) for at in sorted(self._uneven)]
            yield pa.record_batch(arrays + own, schema=schema)
        self._file.path.unlink()

    def _own(self, batch: pa.RecordBatch, at: int, conformed: pa.Array) -> pa.Array:
        """What the values were before their own batch changed them, or else before the other batches did."""
        own = batch[own_field(self._names[at]).name]
        return pc.coalesce(own, own_column(own_numbers(batch[at].to_pylist(), conformed)))

    def _conformed(self, array: pa.Array, field: pa.Field) -> pa.Array:
        try:
            return as_type(array, field.type)
        except pa.ArrowException:
            raise InputError(f"{self._origin}: the values of {field.name!r} fit no one type. Cast it.") from None


def some_columns(database: Database, sql: str, columns: Sequence[str] | None, condition: str = "") -> str:
    names = ", ".join(f"q.{database.quote(name)} AS F{at}" for at, name in enumerate(columns)) if columns else "*"
    return f"SELECT {names} FROM ({without_semicolon(sql)}\n) AS q" + f" WHERE {condition}" * bool(condition)


def lacks_order(database: Database, sql: str) -> bool:
    return database.dialect in _UNORDERED and not has_order(sql)


def first_rows(database: Database, sql: str, schema: pa.Schema, limit: int) -> str:
    """The same ones each time: the first by the columns' values, from left to right."""
    places = [str(at) for at, field in enumerate(schema, 1) if _SORTABLE.match(str(field.type))]
    return f"{some_columns(database, sql, None)} ORDER BY {', '.join(places)} LIMIT {limit:d}" if places else sql


def some_rows(database: Database, sql: str, column: str, values: Sequence[Any], has_parameters: bool) -> str | None:
    """The rows in which the column has one of these values. None if they cannot be written into a statement.

    They are not bound, since the query may have parameters in a style of its own, or none and a bare percent sign.
    """
    literals = list(map(_literal, values))
    if None in literals or len(literals) > MOST_VALUES[database.dialect]:
        return None
    listed = ", ".join(filter(None, literals))
    if len(listed) > _MOST_CHARACTERS.get(database.dialect, 4_000_000) or (has_parameters and "%" in listed + column):
        return None
    name = f"q.{database.quote(column)}"
    if database.dialect == "sqlite" and listed.startswith("'"):
        name = f"CAST({name} AS TEXT)"  # it was read as text if only some of its values are
    return some_columns(database, sql, None, f"{name} IN ({listed})" if listed else "1 = 0")


def _literal(value: Any) -> str | None:
    if type(value) is int:
        return str(value)
    if type(value) not in (str, UUID, date) or _UNSAFE.search(str(value)):
        return None
    return "'" + str(value).replace("'", "''") + "'"
