"""Queries over a table of tickets."""

import pyarrow as pa

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.job.inputs import rows_of

ZONED = pa.timestamp("us", "UTC")


def with_tickets(db, count=3):
    rows = ", ".join(f"({n}, 'ticket {n}', '2026-01-0{1 + n % 2}')" for n in reversed(range(count)))
    db.run("CREATE TABLE tickets (id INT, text VARCHAR(99), day VARCHAR(10))", f"INSERT INTO tickets VALUES {rows}")


def read(source, scratch, limit=None):
    return rows_of(source, AirflowAccess(), SourceOptions(), scratch, limit)
