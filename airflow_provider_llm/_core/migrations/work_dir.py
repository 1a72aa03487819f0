"""Brings a work_dir of format version 1 or 2 up to date, when it is opened.

Everything is read before anything is written, so damage changes nothing. The steps can then be repeated from any
point, by several workers at once: copies have fixed names and contents, a cache is done when its newest catalog has
today's version, and the old files go only after that. The marker comes last, and no other work starts without it.
"""

from __future__ import annotations

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import AnswerKind, CacheFile, Catalog, Reservation
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.settings import Model, Strict
from airflow_provider_llm._core.ledger.events import Planned, Record
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.migrations.version_1 import OldRun, answers_in, is_outdated, part_of
from airflow_provider_llm._core.storage.locations import Location, delete_all, in_parallel, remove_empty_folders
from airflow_provider_llm._core.storage.names import is_folder_name
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import MissingFile
from airflow_provider_llm._core.storage.versions import FORMAT_VERSION, parse_record

log = logging.getLogger(__name__)

MARKER = "format.json"
_RECORD = re.compile(r"ledger/\d{6,}\.json")
_CATALOG = re.compile(r"store/([^/]+/[0-9a-f]{12,})/catalog/\d{9}\.json")
_OLD_ANSWERS = re.compile(r"answers/([^/]+/[0-9a-f]{12,})/(?!version-2\.parquet).+\.parquet")
_OLD_SETTINGS = re.compile(r"answers/([^/]+/last-settings\.json)")
_OUR_ENDINGS = (".parquet", ".json", ".alive", ".draft")


class _Marker(Strict):
    format_version: int = FORMAT_VERSION


class _OldCatalog(Catalog):
    spared: tuple[str, ...] = ()


def migrate(work_dir: Location) -> bool:
    """One read if it is up to date. False if it holds nothing yet, and then nothing is written."""
    failure = None
    while not _is_marked(work_dir):
        try:
            return _Migration(work_dir).run()
        except RecordError as error:  # another worker may have just moved that file
            if str(error) == failure:
                raise
            failure = str(error)
    return True


def mark(work_dir: Location) -> None:
    (work_dir / MARKER).create(_Marker().model_dump_json().encode())


def _is_marked(work_dir: Location) -> bool:
    data = (work_dir / MARKER).read()
    if data is not None and parse_record(_Marker, data, work_dir / MARKER) is None:
        raise RecordError(f"{work_dir / MARKER} is damaged. Delete it, and it is written again.")
    return data is not None


class _Migration:
    def __init__(self, work_dir: Location) -> None:
        self._work_dir = work_dir
        # In this order, since files move from `answers` to the other two.
        self._listed = {top: self._list(top) for top in ("answers", "runs", "store")}
        self._kinds: dict[str, AnswerKind] = {}  # by settings digest
        self._runs = list(self._read_runs())
        parts = (part for run in self._runs for state in run.states for part in state.parts.values())
        self._pass_of_part = {part.part.id: part.owner.id for part in parts}
        # These three are by cache, as `<scope>/<settings>`.
        self._old_files = self._matching("answers", _OLD_ANSWERS)
        self._reservations: dict[str, list[Reservation]] = defaultdict(list)
        for owner, reservation in chain.from_iterable(run.reservations() for run in self._runs):
            self._reservations[_cache_of(owner)].append(reservation)
        self._catalogs = dict.fromkeys([*self._old_files, *self._reservations], _OldCatalog(format_version=2))
        for name, (*_, newest) in self._matching("store", _CATALOG).items():
            self._catalogs[name] = _read(_OldCatalog, newest).model_copy(update={"number": int(newest.name[:9])})

    def run(self) -> bool:
        if not any(self._listed.values()):
            return False
        outdated = {
            name: list(self._outdated(name, catalog))
            for name, catalog in self._catalogs.items()
            if catalog.format_version < FORMAT_VERSION
        }
        self._check(outdated)
        for _ in self._steps(outdated):
            if _is_marked(self._work_dir):  # by another worker, whose later changes must not be undone
                return True
        mark(self._work_dir)
        return True

    def _steps(self, outdated: dict[str, list[CacheFile]]) -> Iterator[None]:
        """Pauses before each."""
        if outdated:
            log.info(f"Upgrading {self._work_dir} to format version {FORMAT_VERSION}. This is done once.")
        by_part = defaultdict(list)
        for file in chain.from_iterable(self._old_files.values()):
            by_part[part_of(file)].append(file)
        for run in self._runs:
            yield
            run.upgrade_files(by_part, self._in_cache, self._pass_of_part)
        for name, files in outdated.items():
            yield
            self._upgrade_cache(name, files)
        for run in self._runs:
            yield
            run.upgrade_records()
        for name, [file] in self._matching("answers", _OLD_SETTINGS).items():
            if data := file.read():
                (self._work_dir / "store" / name).create(data)
        if self._listed["answers"]:
            delete_all(self._listed["answers"])
            remove_empty_folders(self._work_dir / "answers")

    def _read_runs(self) -> Iterator[OldRun]:
        """Those that began in version 1. Of any other, only the first record is read."""
        folders = defaultdict(list)
        for file in self._listed["runs"]:
            folders[self._work_dir / "/".join(file.relative_to(self._work_dir).split("/")[:4])].append(file)
        ledgers = {
            folder: records
            for folder, files in folders.items()
            if (records := [file for file in files if _RECORD.fullmatch(file.relative_to(folder))])
        }
        firsts = in_parallel(lambda records: _read(Record, records[0]), list(ledgers.values()))
        for folder, first in zip(ledgers, firsts, strict=True):
            plans = [first.event] if isinstance(first.event, Planned) else []
            if first.format_version == 1:
                yield (run := OldRun(self._work_dir, folder, folders[folder]))
                plans += [owner.planned for state in run.states for owner in state.passes]
            self._kinds |= {each.plan.settings_digest: AnswerKind.of(each.settings.generation) for each in plans}

    def _outdated(self, name: str, catalog: Catalog) -> Iterator[CacheFile]:
        for file in catalog.answers:
            with suppress(MissingFile):  # deleted by hand, of which the next run warns
                if is_outdated(self._cache(name).folder / file.name, self._pass_of_part):
                    yield file

    def _check(self, outdated: dict[str, list[CacheFile]]) -> None:
        """Read all that the steps will read."""
        files = [file for run in self._runs for file in run.answer_files]
        files += [file for name in outdated for file in self._sources(name, outdated[name])]
        keys = (run.keys_of(owner) for run in self._runs for owner, _ in run.reservations())
        for _ in chain(self._answers(files), *keys):
            pass

    def _in_cache(self, owner: Pass, part_id: str) -> Iterator[pa.Table]:
        """The answers of a part whose file version 2 moved to the cache."""
        name = _cache_of(owner)
        for file in self._catalogs.get(name, Catalog()).answers:
            with suppress(MissingFile):
                for block in self._cache(name).segment(file).blocks():
                    block = block.filter(pc.equal(block["buyer"], part_id))
                    yield block.set_column(block.column_names.index("buyer"), "buyer", pa.repeat(owner.id, len(block)))

    def _upgrade_cache(self, name: str, outdated: list[CacheFile]) -> None:
        cache, old = self._cache(name), self._catalogs[name]
        with scratch_folder() as scratch:
            added = list(cache.store_answers(self._answers(self._sources(name, outdated)), old.epoch, scratch))
        answers = (*(file for file in old.answers if file not in outdated), *added)
        kind = old.kind
        if (answers and not kind) or (kind and kind.typed and not kind.question):
            kind = self._kinds.get(cache.folder.name, AnswerKind(task=None, typed=False))
        first = [held for held in self._reservations[name] if not old.is_held_by(held.holder)]
        new = Catalog(
            epoch=old.epoch,
            kind=kind,
            answers=answers,
            uses=old.uses,
            examples=old.examples,
            reservations=(*first, *old.reservations),
            litter=old.litter,
        )
        won = cache.catalog.files.create(old.number + 1, new.model_dump_json().encode())
        delete_all(cache.files_of(outdated if won else added))

    def _sources(self, name: str, outdated: list[CacheFile]) -> list[Location]:
        return [*(self._cache(name).folder / file.name for file in outdated), *self._old_files.get(name, ())]

    def _answers(self, files: Iterable[Location]) -> Iterator[pa.Table]:
        return (block for file in files for block in answers_in(file, self._pass_of_part))

    def _cache(self, name: str) -> Cache:
        return Cache(self._work_dir / "store" / name)

    def _list(self, top: str) -> list[Location]:
        """Only what is named as we name it, in case work_dir is shared with other data."""
        files = (file for file in (self._work_dir / top).files() if file.name.endswith(_OUR_ENDINGS))
        return [file for file in files if is_folder_name(file.relative_to(self._work_dir).split("/")[1])]

    def _matching(self, top: str, pattern: re.Pattern[str]) -> dict[str, list[Location]]:
        found = defaultdict(list)
        for file in self._listed[top]:
            if match := pattern.fullmatch(file.relative_to(self._work_dir)):
                found[match[1]].append(file)
        return dict(found)


def _cache_of(owner: Pass) -> str:
    return f"{owner.planned.task.scope_name(owner.policy.reuse_scope)}/{owner.planned.plan.settings_digest}"


def _read(model: type[Model], file: Location) -> Model:
    if (record := parse_record(model, file.read() or b"", file)) is None:
        raise RecordError(
            f"{file} is damaged, so work_dir cannot be upgraded. Restore it. Or delete its folder once none of its "
            "jobs is running, and the answers that it told of may be bought again."
        )
    return record
