"""Adds up what the runs of a work_dir cost, from their ledgers and from the archive of purged ones.

Each file of the archive is written once. A new one takes in the smaller ones, which are then deleted. Readers count a
piece of work once however many files hold it, so writers need no order and can be killed at any point.
"""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict, fields
from datetime import UTC, date, datetime
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import PartStatus, Pass, State
from airflow_provider_llm._core.maintenance.inventory import is_attended, run_folders
from airflow_provider_llm._core.migrations.work_dir import migrate
from airflow_provider_llm._core.output.places import Place, places_of
from airflow_provider_llm._core.run.turns import scope_of
from airflow_provider_llm._core.status.account import Figures, Uncollected, account, model_named
from airflow_provider_llm._core.status.overview import uncollected
from airflow_provider_llm._core.storage.locations import Location, delete_all, in_parallel
from airflow_provider_llm._core.storage.names import TaskRun, new_id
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
        ("scope", pa.string()),
        ("budget", pa.string()),
        ("subjects_at", pa.float64()),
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
        if line.figures != Figures() and (since or date.min) <= line.day <= (until or date.max):
            groups[tuple(str(getattr(line, name)) for name in by)].append(line.figures)
    sums = {key: Figures.sum(some) for key, some in sorted(groups.items())}
    total = _shown(Figures.sum(sums.values()))
    rows = [dict(zip(by, key, strict=True)) | _shown(figures) for key, figures in sums.items()]
    return {"total_usd": total["cost_usd"], "total": total, "rows": rows}


def in_flight(lines: Iterable[Line]) -> dict[str, Any]:
    """Of the runs that have no budget."""
    sent = _shown(Figures.sum(line.in_flight for line in lines if line.budget is None))
    return {"max_cost_usd": sent["cost_usd"], **{name: sent[name] for name in ("requests", "unpriced_requests")}}


def _shown(figures: Figures) -> dict[str, Any]:
    """An amount of which nothing is known is None."""
    return asdict(figures) | {
        "cost_usd": figures.cost_usd or (None if figures.unpriced_requests else 0.0),
        "saved_usd": figures.saved_usd or (None if figures.unpriced_reused else 0.0),
        "prediction_saved_usd": figures.prediction_saved_usd or (None if figures.unpriced_predicted else 0.0),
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
    scope: str = "unknown"
    budget: str | None = None
    subjects_at: float | None = (
        None  # when the pass began, if it had subject_column. Its uses of answers bear that time
    )
    in_flight: Figures = Figures()  # sent and not collected, at the most that it can cost. Never archived
    task: TaskRun | None = None  # never archived


def _lines_of(work_dir: Location, state: State, damaged: list[str]) -> list[Line]:
    """Each pass has at least one, though it may have no figures."""
    first, saved, lines = state.passes[0].planned, uncollected(work_dir, state, damaged), []
    entries = account(state, saved)
    for owner in state.passes:
        blank = Line(
            work_id=first.pass_id,
            records=state.records,
            dag_id=first.task.dag_id,
            task_id=first.task.task_id,
            model=model_named(owner.planned),
            day=datetime.fromtimestamp(owner.started_at, UTC).date(),
            figures=Figures(),
            task=first.task,
            scope=scope_of(owner.planned),
            budget=owner.policy.budget.name if owner.policy.budget else None,
            subjects_at=owner.started_at if owner.planned.plan.has_subjects else None,
        )
        own = [blank._replace(day=one.day, figures=one.figures) for one in entries if one.pass_id == owner.id]
        *earlier, last = own or [blank]
        lines += [*earlier, last._replace(in_flight=Figures.sum(_in_flight(state, owner, saved, time.time())))]
    return lines


def _in_flight(state: State, owner: Pass, saved: Uncollected, now: float) -> Iterator[Figures]:
    """A job goes on without its task, and calls do not."""
    for part in (each.part for each in owner.open_parts if each.stage is not PartStatus.NEW):
        if not part.live or (owner is state.current and is_attended(state, now)):
            done = saved[part.id][1] if part.id in saved else None
            requests = part.requests - (sum(done.counts.values()) if done else 0)
            usd = max(0.0, (part.max_cost_usd or 0.0) - ((done.cost_usd or 0.0) if done else 0.0))
            yield Figures(requests=requests, cost_usd=usd, unpriced_requests=requests * (part.max_cost_usd is None))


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
