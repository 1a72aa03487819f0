"""Work on a whole work_dir, as functions that a task can call."""

from __future__ import annotations

import logging
import os
import re
import time
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, date, datetime, timedelta
from itertools import chain
from typing import TYPE_CHECKING, Any

from airflow_provider_llm._calls.access import airflow_access, call_access, home_folder
from airflow_provider_llm._core.contract.errors import InputError

if TYPE_CHECKING:
    from airflow_provider_llm._core.storage.locations import Location

_SECONDS = {"s": 1, "m": 60, "h": 3_600, "d": 86_400, "w": 604_800}
_AGE = re.compile(r"(\d{1,8}(?:\.\d+)?) ?(s|seconds?|m|minutes?|h|hours?|d|days?|w|weeks?)")

log = logging.getLogger(__name__)

_GROUPS = {"dag": "dag_id", "task": "task_id", "model": "model", "day": "day", "scope": "scope"}


def open_work_dirs(given: str | os.PathLike[str] | None, *, must_exist: bool = True) -> list[Location]:
    """By default, the one that Airflow's tasks use and the one that calls use, as far as they exist."""
    if given == "":  # as an unset variable gives, which must not reach the default folders
        raise InputError("work_dir is empty. Name a folder, or leave it out for the default ones.")
    plain = call_access(None)
    is_path = isinstance(given, str | os.PathLike) and "://" not in str(given)  # which needs nothing from Airflow
    folders = [plain.location(given) if is_path else airflow_access().work_dir(given)]
    own = plain.location(home_folder() / "work")
    if not given and not (own.is_within(folders[0]) and folders[0].is_within(own)):
        folders.append(own)
    if found := [folder for folder in folders if folder.fs.exists(folder.path)]:
        return found
    if not must_exist:
        return folders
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
    from airflow_provider_llm._core.maintenance import purge as purging

    age, folders = parse_age(older_than), open_work_dirs(work_dir)
    reports = [purging.purge(folder, age.total_seconds(), time.time, dry_run=dry_run) for folder in folders]
    return added_up(folders, reports) | {"dry_run": dry_run}


def forget(subjects: Any, *, work_dir: str | os.PathLike[str] | None = None, dry_run: bool = False) -> dict[str, Any]:
    """Erase these subjects' rows, prompts, samples and answers from a work_dir. Everyone else's stay reusable.

    Returns what `airflow-llm forget --json` prints. If `complete` is false, `under_way`, `damaged` and
    `unsearched_scopes` say what is left.

    :param subjects: One value of `subject_column`, or several. Reports and errors name them only by position.
    :param work_dir: The folder or URI to search. By default, both that of Airflow's tasks and that of `run_table`.
    :param dry_run: Report what would be erased, and change nothing.
    """
    from airflow_provider_llm._core.maintenance import forget as forgetting

    hashes, folders = _hashes(subjects), open_work_dirs(work_dir)
    each = [forgetting.forget(folder, hashes, time.time, dry_run=dry_run) for folder in folders]
    report: dict[str, Any] = {
        **added_up(folders, each),
        "dry_run": dry_run,
        "complete": all(one.complete for one in each),
        "subjects": len(hashes),
        "not_found": [n for n in each[0].not_found if all(n in one.not_found for one in each[1:])],
        **{kind: sorted({name for one in each for name in getattr(one, kind)}) for kind in ("destinations", "vendors")},
    }
    if not (report["complete"] or dry_run):
        unknown = (s["answers_without_subject"] for s in report["unsearched_scopes"] if s["has_used_subject_column"])
        log.warning(
            f"The erasure is not complete. Runs under way: {len(report['under_way'])}. "
            f"Files that cannot be read: {len(report['damaged'])}. "
            f"Answers that may be theirs, since only runs without subject_column have used them: {sum(unknown):,}."
        )
    return report


def _hashes(subjects: Any) -> list[bytes]:
    import pyarrow as pa

    from airflow_provider_llm._core.planning.subjects import subject_hash

    if isinstance(subjects, Mapping) or hasattr(subjects, "columns"):
        raise InputError("subjects must be one value or a list of values, not a table or a mapping.")
    hashes = []
    for position, given in enumerate(subjects if _is_several(subjects) else [subjects], 1):
        value = given.as_py() if isinstance(given, pa.Scalar) else given
        if _is_several(value):
            raise InputError(f"Subject {position} is a {type(value).__name__}, not one value. Nothing was erased.")
        if (hashed := subject_hash(value)) is None:
            raise InputError(f"Subject {position} is null or blank, which means nobody. Nothing was erased.")
        hashes.append(hashed)
    return hashes


def _is_several(value: object) -> bool:
    return isinstance(value, Iterable) and not isinstance(value, str | bytes)


def spend(
    *,
    since: date | str | None = None,
    until: date | str | None = None,
    by: Sequence[str] | str = ("dag", "task", "model", "day"),
    work_dir: str | os.PathLike[str] | None = None,
) -> dict[str, Any]:
    """Add up the requests, tokens and dollars of all runs, also failed, stopped and purged ones, and what reuse saved.

    Returns what `airflow-llm spend --json` prints. What cannot be read is left out, and listed under `damaged`.
    `budgets` and `in_flight` are as they stand now, whatever `since` and `until` say.

    :param since: The first day that counts, in UTC: a date, or text such as `"2026-03-01"`.
    :param until: The last day that counts, in UTC.
    :param by: What gets a row of its own: any of `"dag"`, `"task"`, `"model"`, `"day"` and `"scope"`.
    :param work_dir: The folder or URI to read. By default, both that of Airflow's tasks and that of `run_table`.
    """
    from airflow_provider_llm._core.maintenance.budgets import all_budgets
    from airflow_provider_llm._core.maintenance.spend import all_lines, in_flight, report

    first, last, columns = _day("since", since), _day("until", until), _columns(by)
    if first and last and first > last:
        raise InputError(f"since ({first}) is later than until ({last}).")
    folders = open_work_dirs(work_dir, must_exist=False)
    lines, damaged = zip(*map(all_lines, folders), strict=True)
    budgets = [
        {**budget._asdict(), "work_dir": str(folder)}
        for folder, problems in zip(folders, damaged, strict=True)
        for budget in all_budgets(folder, problems)
    ]
    return {
        **added_up(folders),
        "since": first and first.isoformat(),
        "until": last and last.isoformat(),
        "by": columns,
        **report(chain(*lines), columns, first, last),
        "budgets": budgets,
        "in_flight": in_flight(chain(*lines)),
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
