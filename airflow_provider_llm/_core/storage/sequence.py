"""Numbered files, each created only if its number is still free.

That one rule orders all writers, on any machine and with no lock. Of two that decide the same step, one is recorded,
and the other reads the record and decides again.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from dataclasses import dataclass

from airflow_provider_llm._core.storage.locations import Location, delete_all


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
