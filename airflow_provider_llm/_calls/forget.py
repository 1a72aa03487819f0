"""Erasure, as a function that a task can call."""

from __future__ import annotations

import logging
import os
import time
from collections.abc import Iterable, Mapping
from typing import Any

from airflow_provider_llm._calls.upkeep import added_up, open_work_dirs
from airflow_provider_llm._core.contract.errors import InputError

log = logging.getLogger(__name__)


def forget(subjects: Any, *, work_dir: str | os.PathLike[str] | None = None, dry_run: bool = False) -> dict[str, Any]:
    """Erase these subjects' rows, prompts, samples and answers from a work_dir. Everyone else's stay reusable.

    Returns what `airflow-llm forget --json` prints. If `complete` is false, `under_way`, `damaged` and
    `unsearched_scopes` say what is left.

    :param subjects: One value of `subject_column`, or several. Reports and errors name them only by position.
    :param work_dir: The folder or URI to search. By default, both that of Airflow's tasks and that of `run_table`.
    :param dry_run: Report what would be erased, and change nothing.
    """
    from airflow_provider_llm._core.upkeep import forget as forgetting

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
