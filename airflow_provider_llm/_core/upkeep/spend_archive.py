"""The accounts of runs whose ledgers were deleted: names, days, figures and destinations, with no row text.

Each file is written once. A new one takes in the smaller ones, which are deleted afterwards. Readers count a piece
of work once however many files hold it, so writers need no order and can be killed at any point.
"""

from __future__ import annotations

import re
from contextlib import suppress
from dataclasses import asdict, fields

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.output.places import Place
from airflow_provider_llm._core.status.account import Figures
from airflow_provider_llm._core.storage.locations import Location, delete_all
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile, StoredTable, write_table
from airflow_provider_llm._core.upkeep.spend_lines import Line, latest, ledger_lines

_NAME = re.compile(r"(\d+)-[a-z0-9]{20}\.parquet")  # begins with its number of lines
_FIGURES = [(field.name, pa.float64() if field.name.endswith("_usd") else pa.int64()) for field in fields(Figures)]
_SCHEMA = pa.schema(
    [
        ("work_id", pa.string()),
        ("records", pa.int64()),
        ("dag_id", pa.string()),
        ("task_id", pa.string()),
        ("model", pa.string()),
        ("day", pa.date32()),
        ("figures", pa.struct(_FIGURES)),
        ("places", pa.list_(pa.list_(pa.string()))),
    ]
)


def archive(work_dir: Location, ledger: Ledger) -> None:
    """Call this before a `Purged` record is written, or a checkpoint is deleted. Safe to repeat.

    Raises RecordError if the ledger is damaged.
    """
    if not (lines := ledger_lines(work_dir, ledger)):
        return
    merged = []
    for size, file in _files(work_dir):
        if size <= 4 * len(lines):  # so each file that stays is several times the size of the one before
            with suppress(RecordError):  # another writer took it in, or it is damaged and `spend` names it
                lines = latest([_read(file), lines])
                merged.append(file)
    table = pa.Table.from_pylist([line._asdict() | {"figures": asdict(line.figures)} for line in lines], _SCHEMA)
    with scratch_folder() as scratch:
        target = work_dir / "spend" / f"{len(lines)}-{new_id()}.parquet"
        target.upload(write_table(scratch / "spend.parquet", table))
    delete_all(merged)


def archived(work_dir: Location, damaged: list[str]) -> list[Line]:
    read: dict[str, list[Line]] = {}
    # Until a listing shows nothing new, since a writer may move lines to another file meanwhile.
    while unread := [file for _, file in _files(work_dir) if file.name not in read]:
        for file in unread:
            read[file.name] = []
            try:
                with suppress(MissingFile):
                    read[file.name] = _read(file)
            except RecordError as error:
                damaged.append(str(error))
    return latest(read.values())


def _files(work_dir: Location) -> list[tuple[int, Location]]:
    """Smallest first."""
    named = [(int(name[1]), file) for file in (work_dir / "spend").files() if (name := _NAME.fullmatch(file.name))]
    return sorted(named, key=lambda found: found[0])


def _read(file: Location) -> list[Line]:
    table = StoredTable(file, "It holds the spend of purged runs. Restore it, or delete it and do without.").read()
    return [
        Line(**row | {"figures": Figures(**row["figures"]), "places": tuple(map(Place._make, row.get("places", ())))})
        for row in table.to_pylist()
    ]
