"""What the last poll saw, kept for the UI so that it never has to call a service."""

from __future__ import annotations

import logging
from collections.abc import Callable

import msgspec

from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)

_FILE, _CANCELLED = "progress.json", "parts/cancelled.json"


class JobProgress(msgspec.Struct):
    status: str
    native_status: str
    done: int
    failed: int


class Progress(msgspec.Struct):
    jobs: dict[str, JobProgress] = {}
    format_version: int = 1


def _progress_of(jobs: list[Job]) -> dict[str, JobProgress]:
    return {
        job.id: JobProgress(job.status, job.native_status, (job.succeeded or 0) + (job.failed or 0), job.failed or 0)
        for job in jobs
    }


class ProgressWriter:
    """Only advises, so a failure to write never disturbs the wait."""

    def __init__(self, run_folder: Callable[[], Location]) -> None:
        self._run_folder = run_folder
        self._written = Progress()

    def __call__(self, jobs: list[Job]) -> None:
        progress = Progress(self._written.jobs | _progress_of(jobs))
        if progress != self._written:
            try:
                (self._run_folder() / _FILE).write(msgspec.json.encode(progress))
                self._written = progress
            except Exception as error:
                log.warning(f"Progress could not be saved for the UI ({type(error).__name__}).")


def note_cancelled(run_folder: Location, jobs: list[Job]) -> None:
    """What became of jobs that were asked to stop, since a task that is being killed cannot stay to collect them.

    In a file of its own, which no late poll overwrites.
    """
    try:
        (run_folder / _CANCELLED).write(msgspec.json.encode(Progress(_progress_of(jobs))))
    except Exception as error:
        log.warning(f"The cancellation could not be noted for the UI ({type(error).__name__}).")


def read_progress(run_folder: Location) -> Progress:
    jobs = _read(run_folder / _FILE).jobs
    for job_id, noted in _read(run_folder / _CANCELLED).jobs.items():
        polled = jobs.get(job_id, noted)
        if polled is noted or not BatchStatus(polled.status).ended:
            # Some services report no counts for a job that is stopping.
            counted = max(noted, polled, key=lambda seen: seen.done - seen.failed)
            jobs[job_id] = JobProgress(noted.status, noted.native_status, counted.done, counted.failed)
    return Progress(jobs)


def _read(file: Location) -> Progress:
    try:
        return msgspec.json.decode(file.read() or b"{}", type=Progress)
    except msgspec.DecodeError:
        return Progress()
