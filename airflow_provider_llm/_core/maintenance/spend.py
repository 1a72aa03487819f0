"""Adds up what the runs of a work_dir cost, from their ledgers and from the archive of purged ones.

Each file of the archive is written once. A new one takes in the smaller ones, which are then deleted. Readers count a
piece of work once however many files hold it, so writers need no order and can be killed at any point.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from datetime import date
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.maintenance.inventory import run_folders
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.output.places import Place, places_of
from airflow_provider_llm._core.status.account import Figures, account
from airflow_provider_llm._core.status.overview import uncollected
from airflow_provider_llm._core.storage.locations import Location, delete_all, in_parallel
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile, StoredTable, write_table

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


def all_lines(work_dir: Location) -> tuple[list[Line], list[str]]:
    """With what could not be read."""
    migrate(work_dir)
    runs = in_parallel(lambda run: run_lines(work_dir, run.folder), run_folders(work_dir))
    damaged = [problem for _, problems in runs for problem in problems]
    # The archive is read last, since a purge writes to it before it deletes a ledger.
    return latest([*(lines for lines, _ in runs), archived(work_dir, damaged)]), damaged


def run_lines(work_dir: Location, folder: Location) -> tuple[list[Line], list[str]]:
    lines, problems = _run_lines(work_dir, folder)
    # A purge or a worker may have removed a file just then.
    return _run_lines(work_dir, folder) if problems else (lines, [])


def _run_lines(work_dir: Location, folder: Location) -> tuple[list[Line], list[str]]:
    lines: list[Line] = []
    problems: list[str] = []
    try:
        for state in Ledger(folder, time.time).history():
            lines += _lines_of(work_dir, state, problems)
    except RecordError as error:
        problems.append(str(error))
    return lines, problems


def report(lines: Iterable[Line], by: Sequence[str], since: date | None, until: date | None) -> dict[str, Any]:
    """`by` names fields of a line. Both dates are included."""
    groups = defaultdict(list)
    for line in lines:
        if (since or date.min) <= line.day <= (until or date.max):
            groups[tuple(str(getattr(line, name)) for name in by)].append(line.figures)
    sums = {key: Figures.sum(some) for key, some in sorted(groups.items())}
    total = _shown(Figures.sum(sums.values()))
    rows = [dict(zip(by, key, strict=True)) | _shown(figures) for key, figures in sums.items()]
    return {"total_usd": total["cost_usd"], "total": total, "rows": rows}


def _shown(figures: Figures) -> dict[str, Any]:
    """An amount of which nothing is known is None."""
    return asdict(figures) | {
        "cost_usd": figures.cost_usd or (None if figures.unpriced_requests else 0.0),
        "saved_usd": figures.saved_usd or (None if figures.unpriced_reused else 0.0),
    }


def archive(work_dir: Location, ledger: Ledger) -> None:
    """Call this before a `Purged` record is written, or a checkpoint is deleted. Safe to repeat.

    Raises RecordError if the ledger is damaged.
    """
    history = list(ledger.history())
    if not (lines := [line for state in history for line in _lines_of(work_dir, state, [])]):
        return
    lines[-1] = lines[-1]._replace(places=tuple(sorted(places_of(ledger.run_folder, history))))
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


class Line(NamedTuple):
    work_id: str  # the first pass of a piece of work; unlike a run id, it is never used again
    records: int  # how far the ledger had got
    dag_id: str
    task_id: str
    model: str
    day: date
    figures: Figures
    places: tuple[Place, ...] = ()  # of a purged run, on one of its lines, for an erasure to list


def _lines_of(work_dir: Location, state: State, damaged: list[str]) -> list[Line]:
    first = state.passes[0].planned
    return [
        Line(first.pass_id, state.records, first.task.dag_id, first.task.task_id, entry.model, entry.day, entry.figures)
        for entry in account(state, uncollected(work_dir, state, damaged))
    ]


def latest(sources: Iterable[Iterable[Line]]) -> list[Line]:
    """Each piece of work once, from the source that knows most of it. So reading one twice does no harm."""
    best: dict[str, list[Line]] = {}
    for source in sources:
        works = defaultdict(list)
        for line in source:
            works[line.work_id].append(line)
        for work_id, lines in works.items():
            best[work_id] = max(best.get(work_id, lines), lines, key=_extent)
    return [line for lines in best.values() for line in lines]


def _extent(lines: list[Line]) -> tuple[int, int, int]:
    # Requests come first: checkpoints can be deleted, though the ledger goes on.
    return sum(line.figures.requests for line in lines), lines[0].records, len(lines[-1].places)
