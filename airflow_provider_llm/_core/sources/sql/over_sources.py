"""DuckDB's SQL over other sources. It sees a copy of their rows, and nothing else."""

from __future__ import annotations

import logging
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import duckdb
import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources.batches import joined
from airflow_provider_llm._core.sources.source import Source
from airflow_provider_llm._core.sources.sql.query import read_duckdb
from airflow_provider_llm._core.sources.sql.statement import OUT_OF_MEMORY, explained

log = logging.getLogger(__name__)

_ORIGIN = "The query over tables"
_SETTINGS: dict[str, Any] = {
    # With more, the order of groups, of list() and of a sum of floats would differ between runs, and so would prompts.
    "threads": 1,
    "memory_limit": "512MB",
    "force_compression": "uncompressed",  # The copy is read once, and packing it takes most of the time.
    "python_enable_replacements": False,
    "autoinstall_known_extensions": False,
    "autoload_known_extensions": False,
    "allow_persistent_secrets": False,
}
_MOST_MEMORY = "2GB"
_SEAL = """
SET TimeZone = 'UTC';
SET enable_progress_bar = false;
SET enable_external_access = false;
SET allowed_configs = ['memory_limit'];
SET lock_configuration = true;
"""


def query_tables(sql: str, parameters: Any, tables: Mapping[str, Source], scratch: Path, limit: int | None) -> object:
    """The result's rows."""
    with (
        tempfile.TemporaryDirectory(dir=scratch) as folder,
        duckdb.connect(config=_SETTINGS | {"temp_directory": f"{folder}/spill"}) as connection,
    ):
        # A row group is held whole, and written again each time that it grows.
        file = f"{folder}/given_tables.duckdb".replace("'", "''")
        connection.execute(f"ATTACH '{file}' (ROW_GROUP_SIZE 2048); USE given_tables")
        connection.execute(_SEAL)
        rows = sum(_load(connection, name, source) for name, source in tables.items())
        with explained(_ORIGIN, parameters):
            try:
                return _run(connection, sql, parameters, scratch, limit)
            except duckdb.BinderException as error:
                if rows:
                    raise
                # An empty list or JSONL file has no columns, nor has the output made of it. That is a quiet day.
                log.warning(f"{_ORIGIN} has no rows to read, nor their columns: {str(error).splitlines()[0]}")
                return []


def _run(connection: Any, sql: str, parameters: Any, scratch: Path, limit: int | None) -> object:
    try:
        return read_duckdb(connection, sql, parameters, _ORIGIN, scratch, limit)
    except (duckdb.Error, OSError) as error:  # Arrow passes on a fault in mid-stream as an OSError
        if not str(error).startswith(OUT_OF_MEMORY):
            raise
    # DuckDB cannot move the groups of list() or string_agg() to disk.
    log.warning(f"{_ORIGIN} does not fit in {_SETTINGS['memory_limit']}, so it runs again with {_MOST_MEMORY}.")
    connection.execute(f"SET memory_limit = '{_MOST_MEMORY}'")
    return read_duckdb(connection, sql, parameters, _ORIGIN, scratch, limit)


def _load(connection: Any, name: str, source: Source) -> int:
    table = '"' + name.replace('"', '""') + '"'
    schema = pa.schema([field.with_type(_known(field.type)) for field in source.schema] or [("_", pa.string())])
    rows = 0
    try:
        connection.register("_airflow_llm_batch", pa.Table.from_batches([], schema))
        connection.execute(f"CREATE TABLE {table} AS FROM _airflow_llm_batch")
        # Each insert commits, since a transaction would keep all of its batches in memory.
        for batch, faults in joined(source.batches()):
            for row, reason in faults.items():
                raise InputError(f"The table {name!r}, row {rows + row + 1}, cannot be queried. {reason}")
            connection.register("_airflow_llm_batch", batch.cast(schema))
            connection.execute(f"INSERT INTO {table} FROM _airflow_llm_batch")
            rows += len(batch)
        connection.unregister("_airflow_llm_batch")
    except duckdb.Error as error:
        raise InputError(
            f"The table {name!r} holds a type or a value that DuckDB cannot ({type(error).__name__})."
        ) from None
    return rows


def _known(type_: pa.DataType) -> pa.DataType:
    """The nearest type that DuckDB has."""
    if pa.types.is_decimal256(type_) and type_.precision <= 38:
        return pa.decimal128(type_.precision, type_.scale)
    if pa.types.is_null(type_) or pa.types.is_decimal256(type_):
        return pa.string()
    return pa.float32() if pa.types.is_float16(type_) else type_
