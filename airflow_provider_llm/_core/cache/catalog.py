"""What a cache holds, and who is about to add to it.

Each change writes the whole catalog under the next number, if that is still free. This orders all runs that
share a cache, on any machine, with no lock.
"""

from __future__ import annotations

import random
import time
from collections.abc import Callable
from typing import Any

from pydantic import Field

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Generation, Strict, Target
from airflow_provider_llm._core.parsing.types import question_of
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, new_id
from airflow_provider_llm._core.storage.sequence import NumberedFiles
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION, parse_record

# A number is freed only this far behind the newest, so a writer can tell that it may have taken a freed one.
_KEPT = 8
_LONGEST_PAUSE = 8.0
_JITTER = random.SystemRandom()


class CacheFile(Strict):
    name: str
    rows: int
    bytes: int
    indexed: bool = False


class Reservation(Strict):
    """One turn's hold on the requests that it may buy. It ends in the change that commits their answers."""

    id: str
    task: TaskRun
    pass_id: str
    turn: int
    at: float
    tags: str | None = None  # of a few keys, the first bytes. They spare most other runs from reading the keys

    @property
    def holder(self) -> tuple[str, int]:
        return self.pass_id, self.turn

    def keys_file(self, work_dir: Location) -> Location:
        return self.task.folder(work_dir) / "parts" / f"{self.id}.reserved.parquet"


class OrphanedFiles(Strict):
    """Files at a service that could not be deleted."""

    target: Target
    token: str
    label: str
    staged: str
    job_id: str | None
    since: float


class AnswerKind(Strict):
    """Answers of one kind can stand in for each other."""

    task: str | None  # None where it cannot be told
    typed: bool
    question: str | None = None  # what a typed answer's schema asks

    @classmethod
    def of(cls, generation: Generation) -> AnswerKind:
        schema = generation.output_schema
        return cls(task=generation.task, typed=schema is not None, question=question_of(schema) if schema else None)


class Catalog(Strict):
    format_version: int = FORMAT_VERSION
    number: int = Field(default=0, exclude=True)
    change_id: str = ""
    # Raised by whoever deletes the files that no catalog names. A file begun in an earlier epoch is never added.
    epoch: int = 0
    kind: AnswerKind | None = None
    answers: tuple[CacheFile, ...] = ()
    uses: tuple[CacheFile, ...] = ()
    examples: tuple[CacheFile, ...] = ()  # of the classifier
    reservations: tuple[Reservation, ...] = ()  # of two that hold a request, the earlier buys it
    litter: tuple[OrphanedFiles, ...] = ()

    def but(self, **changes: Any) -> Catalog:
        return self.model_copy(update=changes)

    @property
    def files(self) -> tuple[CacheFile, ...]:
        return *self.answers, *self.uses, *self.examples

    def is_held_by(self, holder: tuple[str, int]) -> bool:
        return any(reservation.holder == holder for reservation in self.reservations)

    def released_by(self, holder: tuple[str, int]) -> Catalog:
        return self.but(reservations=tuple(held for held in self.reservations if held.holder != holder))


class CatalogFolder:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.files = NumberedFiles(folder, digits=9)

    def read(self) -> Catalog:
        if (latest := self.files.latest()) is None:
            return Catalog()
        number, data = latest
        if (catalog := parse_record(Catalog, data, self.files.file(number))) is None:
            raise RecordError(
                f"{self.files.file(number)} is damaged. It lists the stored answers, so nothing is sent. Restore it. "
                "Or delete it while no run is under way, and the last run's answers may be bought again."
            )
        return catalog.but(number=number)

    def change(self, base: Catalog, change: Callable[[Catalog], Catalog | None]) -> Catalog | None:
        """Apply a change to the newest catalog, which `base` may be.

        None if `change` declined or, after a long stall, if it cannot be told whether the change counted.
        """
        clashes, began = 0, time.monotonic()
        while (changed := change(base)) is not None:
            if changed == base:
                return base
            changed = changed.but(number=base.number + 1, change_id=new_id())
            if self.files.create(changed.number, changed.model_dump_json().encode()):
                numbers = self.files.numbers()
                if max(numbers, default=0) >= changed.number + _KEPT:
                    return None
                if len(numbers) >= 2 * _KEPT:
                    self.files.delete(number for number in numbers if number <= changed.number - _KEPT)
                return changed
            # Writers that come back at once would clash again, each with all the others.
            clashes, took = clashes + 1, time.monotonic() - began
            time.sleep(_JITTER.uniform(0, min(took * (4**clashes - 4), _LONGEST_PAUSE)))
            began = time.monotonic()
            base = self.read()
        return None

    def update(self, change: Callable[[Catalog], Catalog], base: Catalog | None = None) -> Catalog:
        """For a change that is safe to apply twice."""
        while (changed := self.change(base or self.read(), change)) is None:
            base = None
        return changed
