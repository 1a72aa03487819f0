"""A ledger's account as flat lines, which can be stored and added up with those of other runs."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from datetime import date
from typing import NamedTuple

from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.output.places import Place, places_of
from airflow_provider_llm._core.status.account import Figures, account
from airflow_provider_llm._core.status.uncollected import uncollected
from airflow_provider_llm._core.storage.locations import Location


class Line(NamedTuple):
    work_id: str  # the first pass of a piece of work; unlike a run id, it is never used again
    records: int  # how far the ledger had got
    dag_id: str
    task_id: str
    model: str
    day: date
    figures: Figures
    places: tuple[Place, ...] = ()  # of a purged run, on one of its lines, for an erasure to list


def lines_of(work_dir: Location, state: State, damaged: list[str]) -> list[Line]:
    first = state.passes[0].planned
    return [
        Line(first.pass_id, state.records, first.task.dag_id, first.task.task_id, entry.model, entry.day, entry.figures)
        for entry in account(state, uncollected(work_dir, state, damaged))
    ]


def ledger_lines(work_dir: Location, ledger: Ledger) -> list[Line]:
    history = list(ledger.history())
    lines = [line for state in history for line in lines_of(work_dir, state, [])]
    return lines and [*lines[:-1], lines[-1]._replace(places=tuple(sorted(places_of(ledger.run_folder, history))))]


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
