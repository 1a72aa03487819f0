"""The same rows from Parquet to Parquet, and then from Postgres to Postgres."""

from __future__ import annotations

import json
import os
import shutil
from pathlib import Path
from typing import Any
from unittest import mock

import psutil
import psycopg
import pyarrow.parquet as pq

from benchmarks.tables import report, run_once, table
from tests.core.sql.conftest import running_postgres


def main(rows: int = 1_000_000) -> None:
    with table(rows) as (folder, service), running_postgres() as fields:
        files = report("Parquet to Parquet", run_once("ours", folder, service, rows))
        for name in ("work", "out"):
            shutil.rmtree(folder / name)
        server = fill(fields, folder / "source.parquet")
        before = cpu_seconds(server)
        with as_warehouse(fields):
            tables = report("Postgres to Postgres", run_once("postgres", folder, service, rows, "second"))
        in_server = cpu_seconds(server) - before
    print(
        f"Time x{tables['wall'] / files['wall']:.2f}, CPU x{tables['cpu'] / files['cpu']:.2f}, "
        f"or x{(tables['cpu'] + in_server) / files['cpu']:.2f} with the server's {in_server:.0f} CPU s"
    )


def as_warehouse(fields: dict[str, Any]) -> Any:
    return mock.patch.dict(os.environ, AIRFLOW_CONN_WAREHOUSE=json.dumps({"conn_type": "postgres", **fields}))


def connect(fields: dict[str, Any]) -> psycopg.Connection[Any]:
    return psycopg.connect(host=fields["host"], port=fields["port"], user=fields["login"], dbname=fields["schema"])


def fill(fields: dict[str, Any], source: Path) -> psutil.Process:
    """Returns the server's main process."""
    with connect(fields) as db:
        db.execute("CREATE TABLE tickets (id bigint PRIMARY KEY, text text, updated_at timestamptz DEFAULT now())")
        with db.cursor().copy("COPY tickets (id, text) FROM STDIN (FREEZE)") as copy:
            # A group at a time: on Linux, a worker's peak memory starts from the peak of the process that spawned it.
            file = pq.ParquetFile(source)
            for batch in map(file.read_row_group, range(file.num_row_groups)):
                for row in zip(*batch.to_pydict().values(), strict=True):
                    copy.write_row(row)
        return psutil.Process(psutil.Process(db.info.backend_pid).ppid())


def cpu_seconds(server: psutil.Process) -> float:
    return sum(sum(process.cpu_times()[:4]) for process in [server, *server.children()])
