"""A cache holds all answers under one scope and one set of settings, in a few files that its catalog names."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import CacheFile, Catalog, CatalogFolder
from airflow_provider_llm._core.cache.files import SEGMENT, Segment
from airflow_provider_llm._core.storage.locations import Location, delete_all
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import Spool, key_tags, partitions_for
from airflow_provider_llm._core.storage.tables import (
    BLOCK_ROWS,
    KEY,
    MissingFile,
    StoredTable,
    TableWriter,
    write_table,
)

log = logging.getLogger(__name__)

# When each request was last wanted, and for which subjects.
USES = pa.schema([("key", KEY), ("subject", KEY), ("used_at", pa.float64())])
_INDEX = pa.schema([("tag", pa.uint32()), ("block", pa.uint32())])
_FILE_ROWS, _FILE_BYTES = 1_000_000, 256 << 20
_SMALL_BYTES = 1 << 20


def worth_merging(files: Sequence[CacheFile], new_rows: int) -> list[CacheFile]:
    """The files that new rows join: small ones, and those near their own size. So a row is rewritten few times."""
    chosen: list[CacheFile] = []
    for file in sorted(files, key=lambda file: file.rows) if new_rows else ():
        if file.bytes <= _SMALL_BYTES or file.rows <= 2 * new_rows:
            chosen.append(file)
            new_rows += file.rows
    return [file for file in files if file in chosen]


@dataclass(frozen=True)
class NewRows:
    """Rows for a cache, and about how many there are."""

    tables: Iterable[pa.Table] = ()
    rows: int = 0


@dataclass(frozen=True)
class Cache:
    folder: Location

    @property
    def catalog(self) -> CatalogFolder:
        return CatalogFolder(self.folder / "catalog")

    def segment(self, file: CacheFile) -> Segment:
        return Segment(self.folder / file.name, file.rows)

    def uses(self, file: CacheFile) -> Iterator[pa.Table]:
        return StoredTable(self.folder / file.name, "Restore it, or delete it.").blocks()

    def narrowed(self, file: CacheFile, tags: pa.Array | None) -> Segment:
        """The blocks of a file that can hold a key with one of these tags."""
        segment = self.segment(file)
        if tags is None or not file.indexed:
            return segment
        try:
            index = StoredTable(self._index(file), "Delete it. No answer is lost by that.").read()
        except MissingFile:
            return segment
        blocks = index["block"].filter(pc.is_in(index["tag"], tags)).unique().to_pylist()
        return replace(segment, only=tuple(blocks), rows=min(file.rows, len(blocks) * 2 * BLOCK_ROWS))

    def add(
        self,
        base: Catalog,
        answers: NewRows,
        uses: NewRows,
        change: Callable[[Catalog], Catalog | None],
        *,
        merge: bool,
    ) -> bool:
        """Add rows, merged with some of the files, and apply `change`: all of it or nothing."""
        not_full = [file for file in base.answers if 2 * file.rows < _FILE_ROWS and 8 * file.bytes < _FILE_BYTES]
        old_answers = worth_merging(not_full, answers.rows) if merge else []
        old_uses = worth_merging(base.uses, uses.rows) if merge else []
        all_answers = chain(*(self.segment(file).blocks() for file in old_answers), answers.tables)
        all_uses = NewRows(chain(*map(self.uses, old_uses), uses.tables), sum(f.rows for f in old_uses) + uses.rows)
        return self.rewrite(base, [*old_answers, *old_uses], all_answers, all_uses, change)

    def rewrite(
        self,
        base: Catalog,
        old: Sequence[CacheFile],
        answers: Iterable[pa.Table],
        uses: NewRows,
        change: Callable[[Catalog], Catalog | None] = lambda catalog: catalog,
    ) -> bool:
        """Put these rows in the place of the `old` files. False if another writer came in the way."""
        new_answers: list[CacheFile] = []
        new_uses: list[CacheFile] = []

        def swap(catalog: Catalog) -> Catalog | None:
            if catalog.epoch != base.epoch or not set(old) <= {*catalog.answers, *catalog.uses}:
                return None
            kept_answers, kept_uses = ([f for f in files if f not in old] for files in (catalog.answers, catalog.uses))
            return change(catalog.but(answers=(*kept_answers, *new_answers), uses=(*kept_uses, *new_uses)))

        try:
            with scratch_folder() as scratch:
                for stored in self.store_answers(iter(answers), base.epoch, scratch):
                    new_answers.append(stored)
                new_uses += self._store_uses(uses, base.epoch, scratch)
        except MissingFile:
            self._delete(new_answers)
            raise
        if self.catalog.change(base, swap):
            self._delete(old)
            return True
        latest = self.catalog.read()
        self._delete([file for file in (*new_answers, *new_uses) if file not in (*latest.answers, *latest.uses)])
        return False

    def drop_if_deleted(self, missing: Location) -> None:
        """A file that the newest catalog names was not merged away: someone deleted it."""

        def without(catalog: Catalog) -> Catalog:
            kinds = ("answers", "uses", "examples")
            return catalog.but(**{k: tuple(f for f in vars(catalog)[k] if f.name != missing.name) for k in kinds})

        if without(catalog := self.catalog.read()) != catalog:
            log.warning(f"{missing} has been deleted. Any answers that it held are bought again.")
            self.catalog.update(without, catalog)

    def sweep(self) -> list[Location]:
        """Delete what killed writers left: the files that the catalog does not name. Returns them."""
        listed = [file for file in self.folder.files() if not file.is_within(self.catalog.folder)]
        catalog = self.catalog.update(lambda catalog: catalog.but(epoch=catalog.epoch + 1))
        named = self.files_of(catalog.files)
        delete_all(strays := [file for file in listed if file not in named])
        return strays

    def files_of(self, files: Iterable[CacheFile]) -> list[Location]:
        return [place for file in files for place in (self.folder / file.name, self._index(file))[: 1 + file.indexed]]

    def store_answers(self, tables: Iterator[pa.Table], epoch: int, scratch: Path) -> Iterator[CacheFile]:
        for first in tables:
            size = 0
            with TableWriter(scratch / "answers.parquet", SEGMENT) as writer:
                for table in chain([first], tables):
                    writer.write(table)
                    size += table.nbytes
                    if writer.rows >= _FILE_ROWS or size >= _FILE_BYTES:
                        break
            if writer.rows:
                stored = _entry("answers", epoch, writer, indexed=writer.blocks > 1)
                if stored.indexed:
                    self._index(stored).upload(_write_index(writer.file, scratch / "index.parquet"))
                (self.folder / stored.name).upload(writer.file)
                yield stored

    def _store_uses(self, uses: NewRows, epoch: int, scratch: Path) -> list[CacheFile]:
        with TableWriter(scratch / "uses.parquet", USES) as writer:
            for _, partition in Spool(USES, scratch).add_by_key(uses.tables, partitions_for(uses.rows)):
                latest = partition.group_by(["key", "subject"], use_threads=False).aggregate([("used_at", "max")])
                writer.write(pa.table([latest["key"], latest["subject"], latest["used_at_max"]], schema=USES))
        if not writer.rows:
            return []
        stored = _entry("uses", epoch, writer)
        (self.folder / stored.name).upload(writer.file)
        return [stored]

    def _index(self, file: CacheFile) -> Location:
        return self.folder / file.name.replace("answers-", "index-")

    def _delete(self, files: Iterable[CacheFile]) -> None:
        delete_all(self.files_of(files))


def _entry(kind: str, epoch: int, writer: TableWriter, indexed: bool = False) -> CacheFile:
    name = f"{kind}-{epoch}-{new_id()}.parquet"
    return CacheFile(name=name, rows=writer.rows, bytes=writer.file.stat().st_size, indexed=indexed)


def _write_index(answers: Path, file: Path) -> Path:
    """Four bytes for each answer tell a lookup which blocks it need not read."""
    keys = Segment(Location.local(answers)).blocks(["key"])
    blocks = [
        [key_tags(table["key"]), pa.repeat(pa.scalar(n, pa.uint32()), len(table))] for n, table in enumerate(keys)
    ]
    return write_table(file, pa.concat_tables(pa.table(columns, schema=_INDEX) for columns in blocks))
