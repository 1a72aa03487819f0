"""What a cache holds, and who is about to add to it.

Each change writes the whole catalog under the next number, if that is still free. This orders all runs that
share a cache, on any machine, with no lock.
"""

from __future__ import annotations

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Generation, Strict, Target
from airflow_provider_llm._core.parsing.types import question_of
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._core.storage.sequence import Snapshot, Snapshots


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
    rows_per_request: int = 1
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


class Catalog(Snapshot):
    # Raised by whoever deletes the files that no catalog names. A file begun in an earlier epoch is never added.
    epoch: int = 0
    kind: AnswerKind | None = None
    answers: tuple[CacheFile, ...] = ()
    uses: tuple[CacheFile, ...] = ()
    examples: tuple[CacheFile, ...] = ()  # of the classifier
    reservations: tuple[Reservation, ...] = ()  # of two that hold a request, the earlier buys it
    litter: tuple[OrphanedFiles, ...] = ()

    @property
    def files(self) -> tuple[CacheFile, ...]:
        return *self.answers, *self.uses, *self.examples

    def is_held_by(self, holder: tuple[str, int]) -> bool:
        return any(reservation.holder == holder for reservation in self.reservations)

    def released_by(self, holder: tuple[str, int]) -> Catalog:
        return self.but(reservations=tuple(held for held in self.reservations if held.holder != holder))


class CatalogFolder(Snapshots[Catalog]):
    def __init__(self, folder: Location) -> None:
        super().__init__(folder, Catalog, Catalog())

    def damaged(self, file: Location) -> RecordError:
        return RecordError(
            f"{file} is damaged. It lists the stored answers, so nothing is sent. Restore it. "
            "Or delete it while no run is under way, and the last run's answers may be bought again."
        )
