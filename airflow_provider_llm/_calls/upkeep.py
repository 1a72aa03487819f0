"""Work on a whole work_dir, as functions that a task can call."""

from __future__ import annotations

import os
import re
import time
from collections.abc import Sequence
from dataclasses import asdict
from datetime import timedelta
from typing import TYPE_CHECKING, Any

from airflow_provider_llm._calls.home import home_folder
from airflow_provider_llm._core.contract.errors import InputError

if TYPE_CHECKING:
    from airflow_provider_llm._core.storage.locations import Location

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_AGE = re.compile(r"(\d{1,8}(?:\.\d+)?) ?(s|seconds?|m|minutes?|h|hours?|d|days?|w|weeks?)")


def open_work_dirs(given: str | os.PathLike[str] | None) -> list[Location]:
    """By default, the one that Airflow's tasks use and the one that calls use, as far as they exist."""
    from airflow_provider_llm._airflow.access import AirflowAccess

    access = AirflowAccess()
    folders = [access.work_dir(given)]
    own = access.location(home_folder() / "work")
    if not given and not (own.is_within(folders[0]) and folders[0].is_within(own)):
        folders.append(own)
    if found := [folder for folder in folders if folder.fs.exists(folder.path)]:
        return found
    places = " or ".join(map(str, folders))
    raise InputError(f"There is no work_dir at {places}. Name one with --work-dir, or with work_dir in Python.")


def added_up(folders: Sequence[Location], reports: Sequence[Any] = ()) -> dict[str, Any]:
    """One report for all folders: the sum of each count and each list."""
    first, *others = [asdict(report) for report in reports] or [{}]
    sums = {name: sum((other[name] for other in others), value) for name, value in first.items()}
    return {"work_dir": str(folders[0]), "work_dirs": list(map(str, folders)), **sums}


def parse_age(given: timedelta | str) -> timedelta:
    if isinstance(given, timedelta) and given >= timedelta(0):
        return given
    if isinstance(given, str) and (age := _AGE.fullmatch(given.strip().lower())):
        return timedelta(seconds=float(age[1]) * _SECONDS[age[2][0]])
    raise InputError(
        f'older_than is {given!r}. Give a timedelta that is not negative, or a number and a unit, such as "90d".'
    )


def purge(
    older_than: timedelta | str, *, work_dir: str | os.PathLike[str] | None = None, dry_run: bool = False
) -> dict[str, Any]:
    """Delete old runs, and the stored answers that no remaining run has used. Running work is spared.

    Returns what `airflow-llm purge --json` prints. What cannot be read is left, and listed under `damaged`.

    :param older_than: How long ago a run must have last changed: a `timedelta`, or text such as `"90d"`.
    :param work_dir: The folder or URI to purge. By default, both that of Airflow's tasks and that of `run_table`.
    :param dry_run: Report what would be deleted, and change nothing.
    """
    from airflow_provider_llm._core.upkeep import purge as purging

    age, folders = parse_age(older_than), open_work_dirs(work_dir)
    reports = [purging.purge(folder, age.total_seconds(), time.time, dry_run=dry_run) for folder in folders]
    return added_up(folders, reports) | {"dry_run": dry_run}
