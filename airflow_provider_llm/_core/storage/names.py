"""Ids, and where a task's files lie in `work_dir`."""

from __future__ import annotations

import hashlib
import re
import secrets
import string

from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.storage.locations import Location


def new_id() -> str:
    return "".join(secrets.choice(string.ascii_lowercase + string.digits) for _ in range(20))


def folder_name(name: str) -> str:
    """A name that every file system takes, and that no other name shares, whatever its case."""
    readable = re.sub(r"[^A-Za-z0-9_-]+", "-", name).strip("-_")[:60]
    return f"{readable}-{hashlib.sha256(name.encode(errors='replace')).hexdigest()[:12]}".lstrip("-")


def is_folder_name(name: str) -> bool:
    return re.fullmatch(r"([\w-]+-)?[0-9a-f]{12}", name) is not None


def level_name(number: int) -> str:
    """The stage that takes notes on the parts of groups, counted from 1."""
    return f"level {number}"


class TaskRun(Strict):
    """One task instance, over all of its tries."""

    dag_id: str
    task_id: str
    run_id: str
    map_index: int = -1

    @property
    def label(self) -> str:
        return f"{self.dag_id}.{self.task_id}"

    def stage(self, name: str) -> TaskRun:
        """Only the run's id differs, so the scope of its answers and the line in `spend` are the task's."""
        return self.model_copy(update={"run_id": f"{self.run_id}/{name}"})

    def step(self, number: int) -> TaskRun:
        """The run of a fallback's entry, counted from 1."""
        return self.stage(f"fallback-{number}") if number else self

    @property
    def job(self) -> TaskRun:
        """The run of which this one is a level or a fallback's step. Otherwise this one."""
        return self.model_copy(update={"run_id": re.sub(r"(/level \d+)?(/fallback-\d+)?$", "", self.run_id)})

    def task_folder(self, work_dir: Location) -> Location:
        return work_dir / "runs" / folder_name(self.dag_id) / folder_name(self.task_id)

    def folder(self, work_dir: Location) -> Location:
        mapped = f".{self.map_index}" if self.map_index >= 0 else ""
        return self.task_folder(work_dir) / (folder_name(self.run_id) + mapped)

    def scope_name(self, reuse_scope: str | None) -> str:
        return folder_name(reuse_scope or f"{self.dag_id}/{self.task_id}")
