"""What an erasure looks for: its subjects' hashes, and the keys of the requests that their rows made."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import islice
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.storage.locations import Location, delete_all, remove_empty_folders
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.tables import KEY, StoredTable
from airflow_provider_llm._core.storage.versions import parse_record

_NOBODY = bytes(KEY.byte_width)


class _Note(Strict):
    format_version: int = 2
    keys: list[str]


class Traces:
    """Keys are noted under `erasures/` before anything is removed, and the notes are deleted last.

    So an erasure that is killed, or that must wait for a run, can go on whatever has become of the index.
    """

    def __init__(self, work_dir: Location, subjects: Sequence[bytes]) -> None:
        self.found: set[bytes] = set()  # subjects
        self.answered: set[bytes] = set()  # keys
        self._folder = work_dir / "erasures"
        self._keys: dict[bytes, set[bytes]] = {subject: set() for subject in subjects}
        self._noted: set[bytes] = set()
        self._notes: list[Location] = []
        for file in self._folder.files():
            for subject in self._keys:
                if subject.hex() in file.name:
                    self._read_note(subject, file)

    @property
    def keys(self) -> set[bytes]:
        return set().union(*self._keys.values())

    def learn(self, file: Location) -> bool:
        """Take the subjects' keys from a file of requests or uses. Returns whether it has a row of theirs."""
        subjects, seen = pa.array(self._keys, KEY), False
        for block in _stored(file).blocks(["key", "subject"]):
            if "subject" not in block.column_names:
                break
            for row in block.filter(pc.is_in(block["subject"], subjects)).to_pylist():
                self._add(row["subject"], row["key"])
                seen = True
        return seen

    def learn_loans(self, file: Location) -> None:
        """With reuse="any", one answer has a key under its own settings and another under the borrower's."""
        wanted = pa.array(self.keys, KEY)
        for block in _stored(file).blocks(["key", "lent_key"]) if wanted else ():
            if "lent_key" not in block.column_names:
                break
            loans = block.filter(pc.or_(pc.is_in(block["key"], wanted), pc.is_in(block["lent_key"], wanted)))
            for loan in loans.to_pylist():
                for keys in self._keys.values():
                    keys.update(() if keys.isdisjoint(loan.values()) else loan.values())

    def learn_sharers(self, uses: Location) -> None:
        """A sample of a borrowed answer has the borrower's key, which only its run knew. Its subject leads to it.

        So the hash of whoever else used one of the keys is kept among them.
        """
        wanted = pa.array(self.keys, KEY)
        for block in _stored(uses).blocks(["key", "subject"]) if wanted else ():
            for use in block.filter(pc.is_in(block["key"], wanted)).to_pylist():
                for keys in self._keys.values():
                    if use["key"] in keys:
                        keys.add(use["subject"] or _NOBODY)

    def learn_sample(self, sample: dict[str, Any]) -> None:
        if (subject := _mark(sample, "subject")) in self._keys:
            self._add(subject, _mark(sample, "key"))

    def marks(self, sample: dict[str, Any], *, borrowed: bool) -> bool:
        subject = _mark(sample, "subject") or _NOBODY
        marks = [_mark(sample, "key"), *[subject] * borrowed]
        return subject in self._keys or not all(keys.isdisjoint(marks) for keys in self._keys.values())

    def keys_in(self, file: Location) -> set[bytes]:
        if not (wanted := pa.array(self.keys, KEY)):
            return set()
        blocks = _stored(file).blocks(["key"])
        return {key for block in blocks for key in block["key"].filter(pc.is_in(block["key"], wanted)).to_pylist()}

    def has_answers(self, file: Location) -> bool:
        self.answered |= (keys := self.keys_in(file))
        return bool(keys)

    def without(self, table: pa.Table) -> pa.Table:
        return table.filter(pc.invert(pc.is_in(table["key"], pa.array(self.keys, KEY))))

    def note(self) -> None:
        for subject, keys in self._keys.items():
            if new := [key for key in keys if subject + key not in self._noted]:
                self._notes.append(self._folder / f"{subject.hex()}-{new_id()}.json")
                self._notes[-1].write(_Note(keys=[key.hex() for key in new]).model_dump_json().encode())
                self._noted.update(subject + key for key in new)

    def delete_notes(self) -> None:
        delete_all(self._notes)
        remove_empty_folders(self._folder)

    def _read_note(self, subject: bytes, file: Location) -> None:
        self._notes.append(file)
        if file.name.endswith(".json") and (data := file.read()) is not None:
            if (note := parse_record(_Note, data, file)) is None:
                raise RecordError(f"{file} is damaged. It lists what an unfinished erasure has yet to remove.")
            for key in map(bytes.fromhex, note.keys):
                self._add(subject, key)
                self._noted.add(subject + key)

    def _add(self, subject: bytes, key: bytes | None) -> None:
        self.found.add(subject)
        if key:
            self._keys[subject].add(key)


def has_subjects(requests: Location) -> bool:
    return all("subject" in block.column_names for block in islice(_stored(requests).blocks(["key", "subject"]), 1))


def _mark(sample: dict[str, Any], name: str) -> bytes:
    return bytes.fromhex(sample.get(name) or "")


def _stored(file: Location) -> StoredTable:
    return StoredTable(file, "It cannot be searched. Restore it or delete it, and forget again.")
