"""A copy on local disk of tables that can be read only once."""

from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import pyarrow as pa

from airflow_provider_llm._core.storage.tables import ArrowFile


def spool_tables(tables: Iterable[pa.Table], schema: pa.Schema, scratch: Path) -> Callable[[], Iterator[pa.Table]]:
    return ArrowFile.create(scratch, tables).tables
