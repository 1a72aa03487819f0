"""All that differs between the databases that can be written."""

from __future__ import annotations

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc
from pyarrow import csv

from airflow_provider_llm._core.output.sql import columns
from airflow_provider_llm._core.output.sql.columns import Column, Kind, kind_of

_STATEMENT_BYTES = 1 << 20

# The comment on a table that we created. Only such a table's columns are ever widened.
SIGNATURE = "Created by airflow-provider-llm"
_WAIT_SECONDS = 1  # for a lock. Other sessions queue behind a waiting change, so it gives up soon and tries again
_COPY_COLUMN = (
    "ALTER TABLE {table} {add} {spare} {type}",
    "UPDATE {table} SET {spare} = CAST({column} AS {type})",
    "ALTER TABLE {table} DROP COLUMN {column}",
    "ALTER TABLE {table} RENAME COLUMN {spare} TO {column}",
)


class Link(NamedTuple):
    connection: Any
    cursor: Any
    placeholder: str


Loader = Callable[[Link, str, pa.Table], None]


def copy_csv(link: Link, stage: str, table: pa.Table) -> None:
    statement = f"COPY {stage} FROM STDIN (FORMAT csv)"
    file = io.BytesIO()
    literals = pa.table(list(map(_postgres_literals, table.columns)), table.column_names)
    csv.write_csv(literals, file, csv.WriteOptions(include_header=False))
    if hasattr(link.cursor, "copy_expert"):  # psycopg 2, which older Postgres providers use
        file.seek(0)
        link.cursor.copy_expert(statement, file, _STATEMENT_BYTES)
    else:
        with link.cursor.copy(statement) as copy:
            copy.write(file.getbuffer())


def insert_rows(link: Link, stage: str, table: pa.Table) -> None:
    """MySQL's drivers send each call as one statement, and the server limits its size."""
    statement = f"INSERT INTO {stage} VALUES ({', '.join([link.placeholder] * table.num_columns)})"
    for batch in table.to_batches(max(1, len(table) * _STATEMENT_BYTES // (table.nbytes + 1))):
        link.cursor.executemany(statement, list(zip(*map(_bound_values, batch.columns), strict=True)))


def scan_arrow(link: Link, stage: str, table: pa.Table) -> None:
    link.cursor.from_arrow(table).insert_into(stage)


def write_frames(link: Link, stage: str, table: pa.Table) -> None:
    """Snowflake's connector uploads each frame as Parquet, and copies it in."""
    import pandas as pd
    from snowflake.connector import pandas_tools

    columns = [_hex(column) if kind_of(column.type) is Kind.BYTES else column for column in table.columns]
    frame = pa.table(columns, table.column_names).to_pandas(types_mapper=pd.ArrowDtype)
    pandas_tools.write_pandas(link.connection, frame, stage, use_logical_type=True)


def _hex(values: pa.Array | pa.ChunkedArray, prefix: str = "") -> pa.Array:
    return pa.array([None if data is None else prefix + data.hex() for data in values.to_pylist()], pa.string())


def _postgres_literals(column: pa.ChunkedArray) -> pa.Array:
    values = column.combine_chunks()
    if kind_of(values.type) is Kind.BYTES:
        return _hex(values, r"\x")
    if kind_of(values.type) is not Kind.ARRAY:
        return values
    items = pc.replace_substring_regex(values.values.cast(pa.string()), r'["\\]', r"\\\0")
    items = pc.binary_join_element_wise('"', items, '"', "").fill_null("NULL")
    joined = pc.binary_join(pa.ListArray.from_arrays(values.offsets, items, mask=values.is_null()), ",")
    return pc.binary_join_element_wise("{", joined, "}", "")


def _bound_values(values: pa.Array) -> list[Any]:
    kind = kind_of(values.type)
    if kind is Kind.DECIMAL:
        return [None if number is None else f"{number:f}" for number in values.to_pylist()]
    if kind in (Kind.DATE, Kind.TIME, Kind.TIMESTAMP, Kind.INSTANT):
        return [None if time is None else str(time) for time in values.to_pylist()]
    return values.to_pylist()


@dataclass(frozen=True, kw_only=True)
class Dialect:
    title: str
    load: Loader
    # Gives each column's name and type, and whether it is required, has a default, is generated and moves by
    # itself in an update.
    # Its parameters are the database, the schema and the table, of which the first two may be null.
    describe: str
    read_comment: str  # with the same parameters
    now: str  # as text, in UTC
    # What differs on a server whose version has that word.
    flavours: Mapping[str, Mapping[str, Any]] = field(default_factory=dict)
    read_type: Callable[[str, str], Column] = columns.declared_column
    types: Mapping[Kind, str]  # of new columns. What is missing becomes JSON, if it is nested, or else text
    text_key: str | None = None
    max_key_bytes: int | None = None
    max_name_bytes: int | None = None
    max_decimal: tuple[int, int] = (38, 37)  # digits, and those after the point
    any_decimal: str | None = None  # takes every scale
    holds_nul: bool = True
    holds_nan: bool = True
    holds_infinity: bool = True
    table_options: str = ""
    primary_key: str = "PRIMARY KEY"
    comment: str | None = "COMMENT ON TABLE {table} IS '{text}'"
    add_column: str = "ADD COLUMN"
    retype: tuple[str, ...] = ("ALTER TABLE {table} ALTER COLUMN {column} TYPE {type} USING CAST({column} AS {type})",)

    busy: str | None = None  # in the error of a database that another process has open
    one_thread: bool = False  # has no lock on which the writers of one process could wait
    setup: tuple[str, ...] = ()
    begin_staging: tuple[str, ...] = ()
    stage_options: str = ""
    drop_stage: str = "DROP TABLE {stage}"
    analyze: str | None = None
    lock: tuple[str, ...] = ()  # waits for the table's other writers
    locks_first: bool = False  # a read of the table would block the holder's ALTER, while we wait for the holder
    begin_merge: tuple[str, ...] = ()  # where no transaction is open by then, or a change of columns would end it

    enforces_keys: bool = True

    from_text: Mapping[Kind, str] = field(default_factory=dict)  # of the kinds that are staged as text
    as_text: str = "CAST({} AS TEXT)"
    exact_text: str = "{}"  # compares by character, whatever the column's collation
    # A time as microseconds, where a trigger's idea of now is the same all through a transaction.
    microseconds: str | None = None
    compares_itself: bool = False  # it has what `Statements.differences` needs
    differs: str = "{} IS DISTINCT FROM {}"
    update: str = "UPDATE {table} AS t SET {changes} FROM {staged} WHERE {match}"
    updated_column: str = "{}"
    delete: str = "DELETE FROM {table} AS t USING {staged} WHERE {match}"
    insert_options: str = ""


_STANDARD = {
    Kind.BOOL: "BOOLEAN",
    Kind.INT: "BIGINT",
    Kind.FLOAT: "DOUBLE PRECISION",
    Kind.DECIMAL: "DECIMAL({digits},{scale})",
    Kind.TEXT: "TEXT",
    Kind.BYTES: "BLOB",
    Kind.DATE: "DATE",
    Kind.TIME: "TIME",
    Kind.TIMESTAMP: "TIMESTAMP",
    Kind.INSTANT: "TIMESTAMPTZ",
}

DIALECTS = {
    "postgresql": Dialect(
        title="Postgres",
        load=copy_csv,
        describe="""
            SELECT attname, COALESCE(
                (SELECT 'enum(' || string_agg(quote_literal(enumlabel), ',') || ')'
                 FROM pg_enum WHERE enumtypid = y.oid),
                CASE typtype WHEN 'd' THEN format_type(typbasetype, typtypmod) ELSE format_type(y.oid, atttypmod) END
            ) AS declared, attnotnull, atthasdef OR attidentity <> '' AS filled, attgenerated <> '' AS generated,
                false AS moves
            FROM pg_attribute JOIN pg_type y ON y.oid = atttypid
            WHERE attnum > 0 AND NOT attisdropped
            AND attrelid = to_regclass(concat_ws('.', quote_ident(%s), quote_ident(%s), quote_ident(%s)))""",
        read_comment="""
            SELECT obj_description(
                to_regclass(concat_ws('.', quote_ident(%s), quote_ident(%s), quote_ident(%s))), 'pg_class')""",
        now="to_char(clock_timestamp(), 'YYYY-MM-DD HH24:MI:SS.US')",
        types=_STANDARD | {Kind.BYTES: "BYTEA", Kind.UUID: "UUID", Kind.JSON: "JSONB", Kind.ARRAY: "{item}[]"},
        max_key_bytes=2_600,
        max_name_bytes=63,
        max_decimal=(76, 76),
        any_decimal="NUMERIC",
        holds_nul=False,
        begin_staging=(
            "BEGIN",
            "SET TRANSACTION ISOLATION LEVEL READ COMMITTED",
            "SET LOCAL client_encoding = 'UTF8'",
            "SET LOCAL TimeZone = 'UTC'",
        ),
        stage_options="ON COMMIT DROP",  # or a pooled connection would keep it
        analyze="ANALYZE {stage} ({keys})",
        lock=("SELECT pg_advisory_xact_lock({number})", f"SET LOCAL lock_timeout = '{_WAIT_SECONDS}s'"),
        locks_first=True,
        exact_text="CAST({} AS text)",
        compares_itself=True,
        microseconds="CASE WHEN isfinite({0}) THEN CAST(date_part('epoch', {0}) * 1000000 AS bigint) END",
        insert_options="OVERRIDING SYSTEM VALUE",
    ),
    "mysql": Dialect(
        title="MySQL",
        load=insert_rows,
        describe="""
            SELECT column_name, CONCAT(column_type, COALESCE(CONCAT(' COLLATE ', collation_name), '')),
                is_nullable = 'NO', column_default IS NOT NULL OR extra = 'auto_increment', generation_expression <> '',
                LOCATE('on update', LOWER(extra)) > 0
            FROM information_schema.columns
            WHERE %s IS NULL AND table_schema = COALESCE(%s, DATABASE()) AND table_name = %s""",
        read_comment="""
            SELECT table_comment FROM information_schema.tables
            WHERE %s IS NULL AND table_schema = COALESCE(%s, DATABASE()) AND table_name = %s""",
        now="CAST(UTC_TIMESTAMP(6) AS CHAR)",
        flavours={"MariaDB": {"text_key": "VARCHAR({length}) CHARACTER SET utf8mb4 COLLATE utf8mb4_nopad_bin"}},
        read_type=columns.mysql_column,
        types=_STANDARD
        | {
            Kind.BOOL: "TINYINT(1)",
            Kind.TEXT: "LONGTEXT CHARACTER SET utf8mb4",
            Kind.BYTES: "LONGBLOB",
            Kind.TIME: "TIME(6)",
            Kind.TIMESTAMP: "DATETIME(6)",
            Kind.INSTANT: "DATETIME(6)",
            Kind.JSON: "JSON",
        },
        # The usual collations would take "a", "A" and "a " for one key.
        text_key="VARCHAR({length}) CHARACTER SET utf8mb4 COLLATE utf8mb4_0900_bin",
        max_name_bytes=64,
        max_decimal=(65, 30),
        holds_nan=False,
        holds_infinity=False,
        table_options="ENGINE=InnoDB",
        comment="ALTER TABLE {table} COMMENT = '{text}'",
        retype=("ALTER TABLE {table} MODIFY {column} {type}",),
        setup=(
            "SET NAMES utf8mb4",
            "SET time_zone = '+00:00', sql_mode = 'STRICT_ALL_TABLES,NO_AUTO_VALUE_ON_ZERO'",
            f"SET lock_wait_timeout = {_WAIT_SECONDS}, innodb_lock_wait_timeout = {_WAIT_SECONDS}",
            # Or reading the table into a statement would lock the rows that it passes.
            "SET SESSION TRANSACTION ISOLATION LEVEL READ COMMITTED",
        ),
        begin_staging=("BEGIN",),
        drop_stage="DROP TEMPORARY TABLE {stage}",
        stage_options="(PRIMARY KEY ({number}), INDEX ({keys}))",  # some servers demand the first
        lock=("COMMIT", "SELECT GET_LOCK('airflow-llm-{number}', 86400)"),
        begin_merge=("BEGIN",),
        as_text="CAST({} AS CHAR)",
        exact_text="CAST({} AS BINARY)",
        differs="NOT ({} <=> {})",
        update="UPDATE {table} AS t, {staged} SET {changes} WHERE {match}",
        delete="DELETE t FROM {table} AS t, {staged} WHERE {match}",
        updated_column="t.{}",
    ),
    "sqlite": Dialect(
        title="SQLite",
        load=insert_rows,
        describe="""
            SELECT name, type, "notnull" AND NOT (pk AND upper(type) = 'INTEGER'), dflt_value IS NOT NULL, hidden > 1, 0
            FROM (SELECT ? AS db, ? AS s, ? AS t), pragma_table_xinfo(t, COALESCE(s, 'main'))""",
        read_comment="SELECT sql FROM sqlite_master WHERE ? IS NULL AND COALESCE(?, 'main') = 'main' AND name = ?",
        now="strftime('%Y-%m-%d %H:%M:%f', 'now')",
        read_type=columns.sqlite_column,
        types=_STANDARD | {Kind.FLOAT: "REAL", Kind.DECIMAL: "TEXT"},
        holds_nan=False,
        primary_key=f'CONSTRAINT "{SIGNATURE}" PRIMARY KEY',  # it has no comments
        comment=None,
        retype=_COPY_COLUMN,
        setup=("PRAGMA busy_timeout = 600000",),
        begin_staging=("BEGIN",),
        lock=("COMMIT", "BEGIN IMMEDIATE", f"PRAGMA busy_timeout = {_WAIT_SECONDS * 1000}"),
        exact_text="{} COLLATE BINARY",
        differs="{} IS NOT {}",
        delete="DELETE FROM {table} AS t WHERE ({identity}) IN "
        "(SELECT {identity} FROM {table} AS t, {staged} WHERE {match})",
    ),
    "duckdb": Dialect(
        title="DuckDB",
        load=scan_arrow,
        describe="""
            SELECT column_name, data_type, is_nullable = 'NO', column_default IS NOT NULL, false, false
            FROM information_schema.columns, (SELECT lower(?::TEXT) AS db, lower(?::TEXT) AS s, lower(?::TEXT) AS t)
            WHERE lower(table_name) = t AND (lower(table_catalog), lower(table_schema)) IN (
                (COALESCE(db, lower(current_database())), COALESCE(s, current_schema())), (COALESCE(db, s), 'main'))
            AND (db IS NULL OR lower(table_schema) = s)""",
        read_comment="""
            SELECT comment FROM duckdb_tables(), (SELECT lower(?::TEXT) AS db, lower(?::TEXT) AS s, lower(?::TEXT) AS t)
            WHERE lower(table_name) = t AND (lower(database_name), lower(schema_name)) IN (
                (COALESCE(db, lower(current_database())), COALESCE(s, current_schema())), (COALESCE(db, s), 'main'))""",
        now="strftime(now(), '%Y-%m-%d %H:%M:%S.%f')",
        types=_STANDARD | {Kind.UUID: "UUID", Kind.JSON: "JSON", Kind.ARRAY: "{item}[]"},
        busy="Could not set lock",
        one_thread=True,
        lock=("BEGIN",),
        setup=("SET TimeZone = 'UTC'",),
        exact_text="encode(CAST({} AS VARCHAR))",
    ),
    "snowflake": Dialect(
        title="Snowflake",
        load=write_frames,
        describe="""
            SELECT column_name, data_type || COALESCE('(' || character_maximum_length || ')',
                IFF(data_type = 'NUMBER', '(' || numeric_precision || ',' || numeric_scale || ')', '')) AS declared,
                is_nullable = 'NO' AS required, column_default IS NOT NULL OR is_identity = 'YES' AS filled,
                false AS generated, false AS moves
            FROM {database}information_schema.columns
            WHERE table_catalog = COALESCE(%s, CURRENT_DATABASE()) AND table_schema = COALESCE(%s, CURRENT_SCHEMA())
            AND table_name = %s""",
        read_comment="""
            SELECT comment FROM {database}information_schema.tables
            WHERE table_catalog = COALESCE(%s, CURRENT_DATABASE()) AND table_schema = COALESCE(%s, CURRENT_SCHEMA())
            AND table_name = %s""",
        now="TO_VARCHAR(SYSDATE(), 'YYYY-MM-DD HH24:MI:SS.FF6')",
        read_type=columns.snowflake_column,
        types=_STANDARD
        | {Kind.BYTES: "BINARY", Kind.TIMESTAMP: "TIMESTAMP_NTZ", Kind.INSTANT: "TIMESTAMP_TZ", Kind.JSON: "VARIANT"},
        max_name_bytes=255,
        add_column="ADD COLUMN IF NOT EXISTS",
        begin_merge=("BEGIN",),
        retype=_COPY_COLUMN,
        enforces_keys=False,
        # The connector's upload would take bytes for text.
        from_text={Kind.JSON: "PARSE_JSON({})", Kind.BYTES: "TO_BINARY({}, 'HEX')"},
    ),
}
