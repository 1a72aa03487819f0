"""Erases a subject from one run's folder. A run that holds any of its rows or answers is settled and compacted."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cached_property
from itertools import islice
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.ledger.events import Stopped
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import Pass, State
from airflow_provider_llm._core.maintenance.inventory import (
    RESULTS_KEPT_SECONDS,
    CacheFolders,
    RunFolder,
    is_under_way,
    may_have_a_job,
    modified_at,
    settle,
)
from airflow_provider_llm._core.output.samples import all_samples, erase, read_all_editions
from airflow_provider_llm._core.planning.subjects import subject_pairs
from airflow_provider_llm._core.run.live_worker import last_heartbeat
from airflow_provider_llm._core.run.loop import compact
from airflow_provider_llm._core.storage.locations import Location, delete_all, remove_empty_folders
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.tables import KEY, StoredTable
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION, parse_record

_DRAFT_SECONDS = 2.0  # a draft that has not changed for this long has lost its writer
_STARTING_SECONDS = 3_600.0  # from the first file of a plan to its record
_SILENT_SECONDS = 86_400.0  # a killed try leaves no record of its end

_NOBODY = bytes(KEY.byte_width)


class Obstacle(NamedTuple):
    why: str
    until: float  # at the latest, unless the task runs again


class RunEraser:
    def __init__(self, work_dir: Location, run: RunFolder, traces: Traces, now: Callable[[], float]) -> None:
        self.folder = run.folder
        self.ledger = Ledger(run.folder, now)
        self._work_dir, self._files, self._traces, self._now = work_dir, run.files, traces, now
        self._requests = self._tables("plans/", "requests-")
        self._has_rows = False

    @cached_property
    def history(self) -> list[State]:
        return list(self.ledger.history())

    @property
    def passes(self) -> list[Pass]:
        return [owner for state in self.history for owner in state.passes]

    @property
    def reused_any(self) -> bool:
        return any(opened.borrowed_file for owner in self.passes for opened in owner.rounds)

    def scope_of(self, owner: Pass) -> str:
        return CacheFolders.of(self._work_dir, owner.planned).scope

    def learn_keys(self) -> None:
        for file in self._requests:
            self._has_rows |= self._traces.learn(file)
        for _, stored in read_all_editions(self._within("samples/")):
            for sample in all_samples(stored or {}):
                self._traces.learn_sample(sample)

    def learn_earlier_keys(self) -> None:
        for file in self._tables("reused/"):
            self._traces.learn_earlier_keys(file)

    def holds_subject(self) -> bool:
        """In its working files. An answer may be there for another subject's row, or for a row with no subject."""
        answers = [self._traces.has_answers(file) for file in (*self._tables("bought/"), *self._tables("reused/"))]
        return self._has_rows or any(answers) or any(map(self._traces.keys_in, self._requests))

    def holds_anybody(self) -> bool:
        """Whether it has working files of which no search can tell whose they are."""
        state, files = self.ledger.state, self._working_files()
        # A compaction or a purge that was cut short may have taken the requests, which lead to all else.
        if (not state.passes or state.current.compacted) and len(files) > len(self._within("plans/")):
            return True
        # The keys of an SQL table's other rows have no subjects, and may be subjects themselves.
        return bool(self._tables("plans/", "others-")) or not all(map(_has_subjects, self._requests))

    def erase_samples(self, *, needed: str | None, dry_run: bool) -> set[tuple[str, int]]:
        """Returns their passes and rows. Those that lack the `needed` mark go too."""
        reused_any = self.reused_any

        def erased(sample: dict[str, Any]) -> bool:
            return self._traces.marks(sample, reused_any=reused_any) or (needed is not None and needed not in sample)

        found, seen, to_rewrite = set(), set(), set()
        for pass_id, stored in read_all_editions(self._within("samples/")):
            rows = {(pass_id, sample["row"]) for sample in all_samples(stored or {}) if erased(sample)}
            if rows or not stored or pass_id in seen:  # a killed erasure may have left two editions
                to_rewrite.add(pass_id)
            found |= rows
            seen.add(pass_id)
        for pass_id in () if dry_run else sorted(to_rewrite):
            erase(self.folder, pass_id, erased)
        return found

    def delete_strays(self) -> None:
        """What a killed writer left, and no search can see into."""
        for rows in self._tables("plans/", "rows-"):
            requests = self.folder / rows.relative_to(self.folder).replace("/rows-", "/requests-")
            # Requests are stored first, so these rows were being deleted.
            if requests not in self._files and not requests.fs.exists(requests.path):
                rows.delete()
        if not _is_attended(state := self.ledger.state, self._now()):
            delete_all(_abandoned_drafts(self._files))
        if state.passes and state.current.compacted:
            self.ledger.remove_quotes()  # also from earlier pieces of work, which a compaction does not read

    def obstacle(self) -> Obstacle | None:
        state, now = self.ledger.refresh(), self._now()
        if not state.passes:
            until = _last_change(self._working_files()) + _STARTING_SECONDS
            return Obstacle("starting", until) if now < until else None
        current = state.current
        if may_have_a_job(state, now):
            why = "running" if _is_attended(state, now) else "job_not_collected"
            return Obstacle(why, current.deadline + RESULTS_KEPT_SECONDS)
        if not is_under_way(state, now):
            return None
        beats = [beat.at for part in state.open_parts if (beat := last_heartbeat(self.folder, part))]
        if not (current.attended or any(beats)):  # the workers of a task group outlive each other
            return None
        last_sign = max([state.updated_at, state.quota_until, *beats])
        awaits_others = bool(current.turns and current.turns[-1].rounds[0].holders) and not state.open_parts
        until = current.deadline if awaits_others else min(current.deadline, last_sign + _SILENT_SECONDS)
        return Obstacle("running", until) if now < until else None

    def clear(self) -> bool:
        """For a run with no obstacle. False if a try of it is at work after all."""
        state = self.ledger.state
        if not state.passes:
            delete_all(self._working_files())
            remove_empty_folders(self.folder)
            return True
        current = state.current
        if is_under_way(state, self._now()):
            message = "No try was at work on the run, and an erasure removed its files. The next try plans it again."
            self.ledger.append(Stopped(pass_id=current.id, try_id=current.by.id, cause="compacted", message=message))
        return settle(self._work_dir, self.ledger, self._now) and compact(self.ledger, current.id)

    def _working_files(self) -> list[Location]:
        return self._within(("plans/", "parts/", "bought/", "reused/", "study/"))

    def _within(self, folders: str | tuple[str, ...]) -> list[Location]:
        return [file for file in self._files if file.relative_to(self.folder).startswith(folders)]

    def _tables(self, folder: str, kind: str = "") -> list[Location]:
        return [file for file in self._within(folder) if file.name.startswith(kind) and file.name.endswith(".parquet")]


def _is_attended(state: State, now: float) -> bool:
    return is_under_way(state, now) and state.current.attended


def _abandoned_drafts(files: Iterable[Location]) -> list[Location]:
    """A writer that is alive is given a moment to finish."""
    drafts = [file for file in files if file.name.endswith(".draft")]
    if drafts:
        time.sleep(min(_DRAFT_SECONDS, max(0.0, _last_change(drafts) + _DRAFT_SECONDS - time.time())))
    return drafts


def _last_change(files: Iterable[Location]) -> float:
    return max(filter(None, map(modified_at, files)), default=0.0)


class _ErasedKeys(Strict):
    format_version: int = FORMAT_VERSION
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
        for block in _stored(file).blocks(["key", "subject", "subjects"]):
            if "subject" not in block.column_names:
                break
            block = subject_pairs(block)
            for row in block.filter(pc.is_in(block["subject"], subjects)).to_pylist():
                self._add(row["subject"], row["key"])
                seen = True
        return seen

    def learn_earlier_keys(self, file: Location) -> None:
        """With reuse="any", one answer has a key under its own settings and another under the reusing run's."""
        wanted = pa.array(self.keys, KEY)
        for block in _stored(file).blocks(["key", "lent_key"]) if wanted else ():
            if "lent_key" not in block.column_names:
                break
            pairs = block.filter(pc.or_(pc.is_in(block["key"], wanted), pc.is_in(block["lent_key"], wanted)))
            for pair in pairs.to_pylist():
                for keys in self._keys.values():
                    keys.update(() if keys.isdisjoint(pair.values()) else pair.values())

    def learn_sharers(self, uses: Location) -> None:
        """A sample of an earlier cache's answer has a key that only its run knew. Its subject leads to it.

        So the hash of whoever else used one of the keys is kept among them.
        """
        for use in self._rows_in(uses, ["key", "subject"]):
            for keys in self._keys.values():
                if use["key"] in keys:
                    keys.add(use["subject"] or _NOBODY)

    def learn_sample(self, sample: dict[str, Any]) -> None:
        if (subject := _mark(sample, "subject")) in self._keys:
            self._add(subject, _mark(sample, "key"))

    def marks(self, sample: dict[str, Any], *, reused_any: bool) -> bool:
        subject = _mark(sample, "subject") or _NOBODY
        marks = [_mark(sample, "key"), *[subject] * reused_any]
        return subject in self._keys or not all(keys.isdisjoint(marks) for keys in self._keys.values())

    def keys_in(self, file: Location) -> set[bytes]:
        return {row["key"] for row in self._rows_in(file, ["key"])}

    def has_answers(self, file: Location) -> bool:
        self.answered |= (keys := self.keys_in(file))
        return bool(keys)

    def without(self, table: pa.Table) -> pa.Table:
        return table.filter(pc.invert(pc.is_in(table["key"], pa.array(self.keys, KEY))))

    def note(self) -> None:
        for subject, keys in self._keys.items():
            if new := [key for key in keys if subject + key not in self._noted]:
                self._notes.append(self._folder / f"{subject.hex()}-{new_id()}.json")
                self._notes[-1].write(_ErasedKeys(keys=[key.hex() for key in new]).model_dump_json().encode())
                self._noted.update(subject + key for key in new)

    def delete_notes(self) -> None:
        delete_all(self._notes)
        remove_empty_folders(self._folder)

    def _rows_in(self, file: Location, columns: Sequence[str]) -> Iterator[dict[str, Any]]:
        """Those that have one of the keys."""
        wanted = pa.array(self.keys, KEY)
        for block in _stored(file).blocks(columns) if wanted else ():
            yield from block.filter(pc.is_in(block["key"], wanted)).to_pylist()

    def _read_note(self, subject: bytes, file: Location) -> None:
        self._notes.append(file)
        if file.name.endswith(".json") and (data := file.read()) is not None:
            if (note := parse_record(_ErasedKeys, data, file)) is None:
                raise RecordError(f"{file} is damaged. It lists what an unfinished erasure has yet to remove.")
            for key in map(bytes.fromhex, note.keys):
                self._add(subject, key)
                self._noted.add(subject + key)

    def _add(self, subject: bytes, key: bytes | None) -> None:
        self.found.add(subject)
        if key:
            self._keys[subject].add(key)


def _has_subjects(requests: Location) -> bool:
    return all("subject" in block.column_names for block in islice(_stored(requests).blocks(["key", "subject"]), 1))


def _mark(sample: dict[str, Any], name: str) -> bytes:
    return bytes.fromhex(sample.get(name) or "")


def _stored(file: Location) -> StoredTable:
    return StoredTable(file, "It cannot be searched. Restore it or delete it, and forget again.")
