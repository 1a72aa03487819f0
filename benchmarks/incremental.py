"""What a night costs in Postgres when few rows changed, against the first night."""

from __future__ import annotations

import argparse
import shutil
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

from benchmarks.postgres import as_warehouse, connect, cpu_seconds, fill
from benchmarks.stand_in import Remote
from benchmarks.tables import report, run_once, table
from tests.core.sql.conftest import running_postgres

MODES = {"column": 'incremental="updated_at"', "values": "incremental=True"}


def main(rows: int = 1_000_000, row_bytes: int = 1_000, changed: int = 1_000, modes: Sequence[str] = (*MODES,)) -> None:
    with table(rows, row_bytes) as (folder, service):
        for mode in modes:
            with running_postgres() as fields, as_warehouse(fields):
                server = fill(fields, folder / "source.parquet")
                _settle(fields)
                first = report(f"{MODES[mode]}, first night", _night(mode, folder, service, server, rows, "first"))
                with connect(fields) as db:
                    edit = "UPDATE tickets SET text = '!' || text, updated_at = now() WHERE id = ANY(%s)"
                    db.execute(edit, [[n * rows // changed for n in range(changed)]])
                _settle(fields)
                second = report(f"{changed:,} changed", _night(mode, folder, service, server, changed, "second"))
            shutil.rmtree(folder / "work")
            both = (second["cpu"] + second["server"]) / (first["cpu"] + first["server"])
            print(
                f"Of the first night's CPU: ours {second['cpu'] / first['cpu']:.1%}, "
                f"the server's {second['server'] / first['server']:.1%} "
                f"({second['server']:.1f} of {first['server']:.1f} s), together {both:.1%}. "
                f"work_dir holds {second['work_mb']:.1f} MB, and held {first['work_mb']:.1f} after the first night",
                flush=True,
            )


def _settle(fields: dict[str, Any]) -> None:
    """Does what the server would by day, so that it is not counted against a night."""
    with connect(fields) as db:
        db.autocommit = True
        db.execute("VACUUM ANALYZE")
        db.execute("CHECKPOINT")


def _night(mode: str, folder: Path, service: Remote, server: psutil.Process, rows: int, run_id: str) -> dict[str, Any]:
    before = cpu_seconds(server)
    figures = run_once(mode, folder, service, rows, run_id)
    size = sum(file.stat().st_size for file in (folder / "work").rglob("*") if file.is_file())
    return figures | {"server": cpu_seconds(server) - before, "work_mb": size / 1e6}


if __name__ == "__main__":
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks.incremental", description=__doc__, argument_default=argparse.SUPPRESS
    )
    for name in ("--rows", "--row-bytes", "--changed"):
        parser.add_argument(name, type=int)
    parser.add_argument("--modes", nargs="+", choices=MODES)
    main(**vars(parser.parse_args()))
