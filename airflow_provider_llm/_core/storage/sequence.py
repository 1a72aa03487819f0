"""Numbered files, each created only if its number is still free.

That one rule orders all writers, on any machine and with no lock. Of two that decide the same step, one is recorded,
and the other reads the record and decides again.
"""

from __future__ import annotations

import random
import re
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, Generic, Self, TypeVar

from pydantic import Field

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.storage.locations import Location, delete_all
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION, parse_record

# A number is freed only this far behind the newest, so a writer can tell that it may have taken a freed one.
_KEPT = 8
_LONGEST_PAUSE = 8.0
_JITTER = random.SystemRandom()


@dataclass(frozen=True)
class NumberedFiles:
    folder: Location
    prefix: str = ""
    digits: int = 6
    zeroth: str = ""  # the name of file 0, if that has no number in it

    def file(self, number: int) -> Location:
        if self.zeroth and not number:
            return self.folder / self.zeroth
        return self.folder / f"{self.prefix}{number:0{self.digits}}.json"

    def numbers(self, listing: Iterable[Location] | None = None) -> list[int]:
        """Ascending. A `listing` that covers the folder spares another."""
        pattern = re.compile(rf"{re.escape(f'{self.folder.path}/{self.prefix}')}([0-9]{{{self.digits},}})\.json")
        paths = [file.path for file in (self.folder.files() if listing is None else listing)]
        numbers = sorted(int(name[1]) for path in paths if (name := pattern.fullmatch(path)))
        return [0, *numbers] if self.zeroth and self.file(0).path in paths else numbers

    def last(self) -> int:
        return max(self.numbers(), default=0)

    def latest(self) -> tuple[int, bytes] | None:
        while numbers := self.numbers():
            # It is gone if later ones have replaced it since the listing.
            if (data := self.file(numbers[-1]).read()) is not None:
                return numbers[-1], data
        return None

    def create(self, number: int, data: bytes) -> bool:
        """False if another writer was first."""
        return self.file(number).create(data)

    def delete(self, numbers: Iterable[int]) -> None:
        delete_all([self.file(number) for number in numbers])


class Snapshot(Strict):
    """A record that each change writes whole, under the next number."""

    format_version: int = FORMAT_VERSION
    number: int = Field(default=0, exclude=True)
    change_id: str = ""

    def but(self, **changes: Any) -> Self:
        return self.model_copy(update=changes)

    def sealed(self) -> Self:
        """As it is written. One that differs from this when it is read is damaged."""
        return self


Kind = TypeVar("Kind", bound=Snapshot)


class Snapshots(ABC, Generic[Kind]):
    def __init__(self, folder: Location, model: type[Kind], empty: Kind) -> None:
        self.folder = folder
        self.files = NumberedFiles(folder, digits=9)
        self._model, self._empty = model, empty

    @abstractmethod
    def damaged(self, file: Location) -> RecordError: ...

    def read(self) -> Kind:
        if (latest := self.files.latest()) is None:
            return self._empty
        number, data = latest
        if (record := parse_record(self._model, data, self.files.file(number))) is None or record != record.sealed():
            raise self.damaged(self.files.file(number))
        return record.but(number=number)

    def change(self, base: Kind, change: Callable[[Kind], Kind | None]) -> Kind | None:
        """Apply a change to the newest record, which `base` may be.

        None if `change` declined or, after a long stall, if it cannot be told whether the change counted.
        """
        clashes, began = 0, time.monotonic()
        while (changed := change(base)) is not None:
            if changed == base:
                return base
            changed = changed.sealed().but(number=base.number + 1, change_id=new_id())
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

    def update(self, change: Callable[[Kind], Kind], base: Kind | None = None) -> Kind:
        """For a change that is safe to apply twice."""
        while (changed := self.change(base or self.read(), change)) is None:
            base = None
        return changed
