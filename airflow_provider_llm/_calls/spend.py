"""What the runs of a work_dir cost, as a function that a task can call."""

from __future__ import annotations

import os
from collections.abc import Sequence
from contextlib import suppress
from datetime import UTC, date, datetime
from itertools import chain
from typing import Any

from airflow_provider_llm._calls.upkeep import added_up, open_work_dirs
from airflow_provider_llm._core.contract.errors import InputError

_GROUPS = {"dag": "dag_id", "task": "task_id", "model": "model", "day": "day"}


def spend(
    *,
    since: date | str | None = None,
    until: date | str | None = None,
    by: Sequence[str] | str = ("dag", "task", "model", "day"),
    work_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Add up the requests, tokens and dollars of all runs, also failed, stopped and purged ones, and what reuse saved.

    Returns what `airflow-llm spend --json` prints. What cannot be read is left out, and listed under `damaged`.

    :param since: The first day that counts, in UTC: a date, or text such as `"2026-03-01"`.
    :param until: The last day that counts, in UTC.
    :param by: What gets a row of its own: any of `"dag"`, `"task"`, `"model"` and `"day"`.
    :param work_dir: The folder or URI to read. By default, both that of Airflow's tasks and that of `run_table`.
    """
    from airflow_provider_llm._core.upkeep.spend import all_lines, report

    first, last, columns = _day("since", since), _day("until", until), _columns(by)
    if first and last and first > last:
        raise InputError(f"since ({first}) is later than until ({last}).")
    folders = open_work_dirs(work_dir)
    lines, damaged = zip(*map(all_lines, folders), strict=True)
    return {
        **added_up(folders),
        "since": first and first.isoformat(),
        "until": last and last.isoformat(),
        "by": columns,
        **report(chain(*lines), columns, first, last),
        "damaged": list(chain(*damaged)),
    }


def _day(name: str, given: object) -> date | None:
    if isinstance(given, datetime):  # such as a DAG run's logical date
        given = (given.astimezone(UTC) if given.tzinfo else given).date()
    if given is None:
        return None
    if isinstance(given, date | str):
        with suppress(ValueError):
            return date.fromisoformat(given.strip() if isinstance(given, str) else given.isoformat())
    raise InputError(f"{name} is {given!r}. Give a date, such as 2026-03-01.")


def _columns(by: object) -> list[str]:
    names = by.split(",") if isinstance(by, str) else by
    columns = [_GROUPS.get(str(name).strip().lower(), "") for name in names] if isinstance(names, Sequence) else []
    if not columns or not all(columns):
        raise InputError(f"by is {by!r}. Choose one or more of {', '.join(_GROUPS)}.")
    return list(dict.fromkeys(columns))
