"""Reads an ended job's results into one segment, with a line for every request that was sent."""

from __future__ import annotations

import logging
from collections.abc import Iterable
from dataclasses import dataclass

from airflow_provider_llm._core.cache.files import SegmentWriter
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.results import ABOUT_THE_ACCOUNT, UNREADABLE_LINE, Result, failure
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.planning.plan import place_of

log = logging.getLogger(__name__)
MISSING = "missing"
_MAX_LINES_LOGGED = 20


@dataclass
class Tally:
    answered: int = 0  # the model ran, so these were billed
    errors: int = 0
    unreadable: int = 0
    repeated: int = 0
    unknown: int = 0
    missing: int = 0
    unreached: int = 0  # by a job that ended early. Some services give each a line, and some none
    denial: str | None = None  # set if every error concerns the key or the model

    @property
    def lines(self) -> int:
        return self.answered + self.errors + self.unreadable

    @property
    def mostly_unreadable(self) -> bool:
        return self.unreadable + min(self.unknown, self.missing) > self.answered + self.errors


def read_job(job: Job, results: Iterable[Result], id_prefix: str, count: int, writer: SegmentWriter) -> Tally:
    tally = Tally()
    answered = bytearray(count)
    errors: dict[int, Result] = {}  # held back, since a repeated id may bring an answer later
    first_unreadable = ""
    for result in results:
        place = place_of(result.id, id_prefix, count)
        if result.error_code == UNREADABLE_LINE:
            tally.unreadable += 1
            first_unreadable = first_unreadable or f" It may be this one: {result.error}"
            if tally.unreadable <= _MAX_LINES_LOGGED:
                log.warning("Job %s: %s", job.id, result.error)
        elif place is None:
            tally.unknown += 1
        elif answered[place] or place in errors:
            tally.repeated += 1
        if place is None or answered[place]:
            continue
        if result.status == "error":
            result.body = None
            errors.setdefault(place, result)
        else:
            answered[place] = 1
            errors.pop(place, None)
            writer.add(place, result)
    tally.answered = sum(answered)
    tally.errors = sum(error.error_code != UNREADABLE_LINE for error in errors.values())
    if errors and all(error.http_status in ABOUT_THE_ACCOUNT for error in errors.values()):
        tally.denial = next(iter(errors.values())).error
    tally.missing = count - tally.answered - len(errors)

    if job.status is not BatchStatus.COMPLETED:
        tally.unreached = tally.missing + sum(error.retryable for error in errors.values())

    ending = "" if job.status is BatchStatus.COMPLETED else f" The job ended {job.status}."
    missing = failure(f"No result line came back for this request.{ending}{first_unreadable}", MISSING)
    for place in range(count):
        if not answered[place]:
            writer.add(place, errors.get(place, missing))
    return tally


def report(job: Job, tally: Tally) -> None:
    completed, foreign = job.status is BatchStatus.COMPLETED, "an id that we did not send"
    oddities = {
        ("has no result line", "have no result line"): tally.missing * completed,
        ("was not reached", "were not reached"): tally.missing * (not completed),
        ("line cannot be read", "lines cannot be read"): tally.unreadable,
        ("line repeats an id and is ignored", "lines repeat an id and are ignored"): tally.repeated,
        (f"line has {foreign} and is ignored", f"lines have {foreign} and are ignored"): tally.unknown,
    }
    log.log(
        logging.WARNING if any(oddities.values()) else logging.INFO,
        f"Collected job {job.id} ({job.status}): {tally.answered:,} answered, {counted(tally.errors, 'error')}"
        + "".join(f", {counted(count, *what)}" for what, count in oddities.items() if count)
        + ".",
    )
