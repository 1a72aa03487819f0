"""A lock that lets one writer at a time change a folder.

Its records are numbered files, and the highest one counts. A holder renews by creating the next number, so it cannot
both renew and be taken over. The lower numbers are then deleted.
Each writer times a lease on its own clock, so the clocks need not agree.
"""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Annotated

import msgspec
from msgspec.structs import replace

from airflow_provider_llm._core.contract.errors import InputError, Interrupted
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage import names
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, folder_name
from airflow_provider_llm._core.storage.sequence import NumberedFiles
from airflow_provider_llm._core.storage.versions import refuse_newer

# Several times the runs of a DAG that Airflow allows at once by default.
_RUNS_REMEMBERED = 64

log = logging.getLogger(__name__)

# Table readers pass over names with an underscore: some the folder's, some only the file's.
LOCK_FOLDER = "_claims"
LEASE_SECONDS = 10.0
_LONGEST_LEASE = 600.0
# No renewal is made during an upload, so the lease allows for the largest at this speed.
_BYTES_PER_SECOND = 2 << 20


class Owner(msgspec.Struct, frozen=True):
    run: str  # stands for the DAG, the task and the DAG run
    map_index: int
    try_number: int
    work: str  # the same for instances that would write the same table

    @classmethod
    def of(cls, task: TaskRun, try_number: int, work: str) -> Owner | None:
        if task.map_index < 0:
            return None
        return cls(folder_name(f"{task.dag_id}/{task.task_id}/{task.run_id}"), task.map_index, try_number, work)


# Whether that instance has begun a later try, which would have locked the folder again if it still used it.
HasLeft = Callable[[Owner], bool]


def rival(owners: tuple[Owner, ...], comer: Owner, has_left: HasLeft) -> Owner | None:
    """The instance whose rows `comer` would replace."""
    holder = next((owner for owner in owners if owner.run == comer.run), None)
    if holder is None or holder.map_index == comer.map_index:
        return None
    # A clear can move a table and its folder to another index together.
    moved_here = comer.try_number > 1 and comer.work == holder.work
    return None if moved_here or has_left(holder) else holder


def admitting(owners: tuple[Owner, ...], comer: Owner) -> tuple[Owner, ...]:
    same = (owner for owner in owners if (owner.run, owner.map_index) == (comer.run, comer.map_index))
    latest = max([comer, *same], key=lambda owner: owner.try_number)
    return (*(owner for owner in owners if owner.run != comer.run), latest)[-_RUNS_REMEMBERED:]


class LockRecord(msgspec.Struct, frozen=True, kw_only=True):
    format_version: int = 1
    id: str = ""
    lease: Annotated[float, msgspec.Meta(ge=0, le=_LONGEST_LEASE)] = 0.0  # none once the folder is free
    # Every part that a writer has set out to upload. One that lands late is in no manifest, and is still ours.
    parts: tuple[str, ...] = ()
    owners: tuple[Owner, ...] = ()


def lease_for(largest_file_bytes: int) -> float:
    return min(LEASE_SECONDS + largest_file_bytes / _BYTES_PER_SECOND, _LONGEST_LEASE)


class FolderLock:
    def __init__(self, folder: Location) -> None:
        self.folder = folder
        self.records = NumberedFiles(folder / LOCK_FOLDER, prefix="_")

    def names(self) -> list[str]:
        return [file.relative_to(self.folder) for file in self.folder.files()]

    def latest(self) -> tuple[int, LockRecord]:
        found = self.records.latest()
        return (found[0], self._decode(*found)) if found else (0, LockRecord())

    def take(self, clock: Clock, amend: Callable[[LockRecord], LockRecord]) -> HeldLock:
        """Wait until the folder is free or its holder has been silent for a lease. `amend` makes the next record."""
        watched, silent_for = None, 0.0
        while True:
            number, last = self.latest()
            record = replace(amend(last), id=names.new_id())
            if watched != number:
                watched, silent_for = number, 0.0
            if silent_for >= last.lease:
                held = HeldLock(self, clock, number, last, record)
                if held.advance():
                    return held
                continue
            if not silent_for:
                log.info(f"Waiting for another writer of {self.folder}.")
            # Pauses are added up, because a clock that jumps ahead would cut the lease short.
            pause = min(max(silent_for / 2, 0.05), 1.0)
            clock.pause(pause)
            clock.check()
            silent_for += pause

    def reserve(
        self, comer: Owner, clock: Clock, has_left: HasLeft, *, place: Location, own: str, marks: Location
    ) -> None:
        """Make `place` a mapped instance's for the DAG run.

        A refusal advises giving each instance its `own`, or deleting the `marks` of the one that holds it.
        """

        def amend(last: LockRecord) -> LockRecord:
            if holder := rival(last.owners, comer, has_left):
                raise InputError(
                    f"Mapped instance {holder.map_index} of this task has the destination {place}, and instance "
                    f"{comer.map_index} would replace its rows. Give each instance its own {own}. If instance "
                    f"{holder.map_index} no longer writes there, delete {marks} and clear this instance."
                )
            return replace(last, lease=0.0, owners=admitting(last.owners, comer))

        self.take(clock, amend)

    @contextmanager
    def holding(self, clock: Clock, amend: Callable[[LockRecord], LockRecord]) -> Iterator[HeldLock]:
        held = self.take(clock, amend)
        try:
            yield held
        finally:
            held.release()

    def _decode(self, number: int, data: bytes) -> LockRecord:
        try:
            refuse_newer(data, self.records.file(number), known=1)
            return msgspec.json.decode(data, type=LockRecord)
        except (msgspec.DecodeError, UnicodeDecodeError):
            log.warning(f"{self.records.file(number)} is damaged. It counts as the lock of a writer that was killed.")
            return LockRecord(lease=LEASE_SECONDS)


class HeldLock:
    def __init__(self, lock: FolderLock, clock: Clock, number: int, before: LockRecord, record: LockRecord) -> None:
        self.before = before
        self.record = record
        self.found: list[str] = []  # the folder's files when the lock was last taken or renewed
        self._lock, self._clock, self._number = lock, clock, number
        self._renewed_at = 0.0
        self._lost = False

    def advance(self) -> bool:
        """Create the next record. False if another writer was first."""
        began, number = self._clock.now(), self._number + 1
        if not self._lock.records.create(number, msgspec.json.encode(self.record)):
            return False
        # The number may have been free only because later records had replaced it.
        files = self._lock.folder.files()
        self.found, numbers = [file.relative_to(self._lock.folder) for file in files], self._lock.records.numbers(files)
        for older in numbers[:-1]:
            self._lock.records.file(older).delete()
        if max(numbers, default=0) != number:
            return False
        self._number, self._renewed_at = number, began
        return True

    def keep(self) -> None:
        """Call before each change to the folder. It costs nothing while most of the lease is left."""
        if abs(self._clock.now() - self._renewed_at) > LEASE_SECONDS / 2:
            self._require(self.advance())

    def confirm(self) -> None:
        """Like `keep`, without trusting the clock."""
        self._require(self._lock.records.last() == self._number)
        self.keep()

    def release(self) -> None:
        if self._lost:
            return
        try:
            self._lock.records.file(self._number).write(msgspec.json.encode(replace(self.record, lease=0.0)))
        except Exception as error:  # each file system has errors of its own
            log.warning(f"The lock on {self._lock.folder} is left to run out: {error}")

    def _require(self, held: bool) -> None:
        if not held:
            self._lost = True
            raise Interrupted(
                f"Another writer took over {self._lock.folder} while this one was stalled. "
                "The answers are kept, and the next try writes them."
            )
