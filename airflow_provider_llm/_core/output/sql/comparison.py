"""Sets a source against what the table holds: which rows are worked on, and which of the table's are to go.

There are two steps. Where the source can give a version for each key cheaply, the first leaves out all that is
unchanged, before it is read. The second compares the rows that were read. Both take a partition of keys at a time.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import reduce
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.output.sql import state as states
from airflow_provider_llm._core.output.sql.digests import joined_keys, versions
from airflow_provider_llm._core.planning.plan import Reading
from airflow_provider_llm._core.sources import Batch, Source, joined
from airflow_provider_llm._core.sources.batches import Member, Readable
from airflow_provider_llm._core.sources.own_values import is_hidden
from airflow_provider_llm._core.storage.spool import Spool, partitions_for
from airflow_provider_llm._core.storage.tables import ArrowFile, is_first, numbers

# A row's `document` is its key without the number of its chunk.
_NAMES = [("key", pa.binary()), ("document", pa.binary())]
_STORED = [*_NAMES, ("owner", pa.binary()), ("settled", pa.bool_()), ("entry", pa.binary())]
_DIGESTS = [("values", pa.binary()), ("asked", pa.binary()), ("version", pa.binary())]
_READ = pa.schema([*_NAMES, *_DIGESTS, ("unreadable", pa.bool_()), ("batch", pa.int64()), ("place", pa.int64())])
WORKED = pa.schema([*_READ, ("chunks", pa.int64()), ("had", pa.bool_())])
# Rows of the table that are not worked on. Their key's columns follow. Without a version, they are to be deleted.
_OTHERS = [("document", pa.binary()), ("version", pa.binary()), ("chunks", pa.int64())]


class Keys(NamedTuple):
    """How a table's key columns, in the order of the key, become bytes."""

    cells: Callable[[int, pa.ChunkedArray], pa.Array]
    of_document: Sequence[int]

    def named(self, columns: Sequence[pa.ChunkedArray]) -> list[pa.Array]:
        parts = [self.cells(place, column) for place, column in enumerate(columns)]
        key, is_split = joined_keys(parts, len(columns[0])), len(self.of_document) < len(parts)
        return [key, joined_keys([parts[at] for at in self.of_document], len(key)) if is_split else key]


class Scan(NamedTuple):
    """The table's rows: their key's columns, then their state, whether it is `unstated`, and their status's kind."""

    schema: pa.Schema
    tables: Iterable[pa.Table]
    unchanged: int = 0  # further rows, which the database has compared itself


class Comparison:
    def __init__(self, reading: Reading, keys: Keys, scan: Scan | None, settled_since: int, scratch: Path) -> None:
        self.unchanged = self.source_rows = scan.unchanged if scan else 0
        self.earlier_rows = 0  # that an earlier try of this run has written
        # Some trigger may move the version at each of our writes. Recording it would then go on for ever.
        self.restamps = reading.reads == "no" or bool(self.unchanged)
        self._reading, self._keys, self._scratch = reading, keys, scratch
        fields = [pa.field(f"k{at}", field.type) for at, field in enumerate(list(scan.schema)[:-3])] if scan else []
        self._stored = Spool(pa.schema([*_STORED, *fields]), scratch)
        self._wanted: Spool | None = None
        self.others = Spool(pa.schema([*_OTHERS, *fields]), scratch)
        self.worked = Spool(WORKED, scratch)
        for table in scan.tables if scan else ():
            self._stored.append(self._facts(table, settled_since))
        self.table_rows = self._stored.rows + self.unchanged

    def narrow(self, listed: Iterable[tuple[list[pa.ChunkedArray], pa.Array]], types: Sequence[pa.DataType]) -> Spool:
        """Takes the key's columns and the version of each document. Returns the keys of those that must be read."""
        own = [pa.field(f"k{at}", type_) for at, type_ in enumerate(types)]
        documents = Spool(pa.schema([("document", pa.binary()), ("version", pa.binary()), *own]), self._scratch)
        for columns, column in listed:
            parts = [self._keys.cells(at, part) for at, part in zip(self._keys.of_document, columns, strict=True)]
            named = [joined_keys(parts, len(column)), versions(column, self._reading.query), *columns]
            documents.append(pa.table(named, schema=documents.schema))
        self.source_rows += documents.rows
        to_read, rest = Spool(pa.schema(own), self._scratch), Spool(self._stored.schema, self._scratch)
        self._wanted = Spool(pa.schema([("document", pa.binary())]), self._scratch)
        for source, stored in _side_by_side([documents, self._stored], self._scratch):
            names, places = source["document"].combine_chunks(), pc.index_in(stored["document"], source["document"])
            same = pc.and_(stored["settled"], self._has_version(stored, source["version"].take(places)))
            if self._reading.split:
                chunks = _counts(stored["document"])
                same = pc.and_(same, pc.equal(states.field_of(stored["entry"], "chunks"), _padded(chunks)))
            wanted = pc.invert(_all_alike(names, places, same))
            is_read = wanted.take(places).fill_null(False)
            self._wanted.append(source.filter(wanted))
            to_read.append(source.filter(wanted))
            rest.append(stored.filter(is_read))
            self.unchanged += len(stored) - places.null_count - _count(is_read)
            if self._reading.delete_missing:
                self._delete(stored.filter(places.is_null()))
        self._stored = rest
        return to_read

    def select(
        self,
        source: Source,
        key_names: Sequence[str],
        marks: Callable[[pa.Table], list[pa.Array]],
        columns: Sequence[str],
        limit: int | None,
    ) -> Source:
        """The `columns` of the rows to work on. `marks` gives their `_DIGESTS`. Reading the result fills `worked`."""
        read, faults = Spool(_READ, self._scratch), {}
        schema = pa.schema(map(source.own_schema.field, [*columns, *filter(is_hidden, source.own_schema.names)]))

        def copied() -> Iterator[pa.Table]:
            for number, batch in enumerate(b for b in joined(source.batches(limit, own=True)) if len(b.table)):
                table, faults[number], count = batch.table, batch.faults, len(batch.table)
                places = numbers(0, count)
                unreadable = pc.is_in(places, pa.array(list(batch.faults), pa.int64()))
                named = self._keys.named([table[name] for name in key_names])
                read.append(
                    pa.table([*named, *marks(table), unreadable, pa.repeat(number, count), places], _READ.names)
                )
                yield table.select(schema.names)

        # A copy, so that the rows that are planned are the ones that were compared.
        copy, chosen = ArrowFile.create(self._scratch, copied()).tables, Spool(WORKED, self._scratch)
        self.source_rows = max(self.source_rows, read.rows)
        spools = [read, self._stored, *filter(None, [self._wanted])]
        for rows, stored, *wanted in _side_by_side(spools, self._scratch):
            rows = rows.filter(pc.is_in(rows["document"], wanted[0]["document"])) if wanted else rows
            worked = self._compare(rows, stored, is_whole=limit is None)
            chosen.add(worked, worked["batch"])

        def batches() -> Iterator[Batch]:
            for number, table in enumerate(copy()):
                if len(worked := chosen.take(number).sort_by("place")):
                    self.worked.append(worked)
                    places = worked["place"].to_pylist() if faults[number] else []
                    its_faults = {
                        at: faults[number][place] for at, place in enumerate(places) if place in faults[number]
                    }
                    yield Batch(table if len(worked) == len(table) else table.take(worked["place"]), its_faults)

        return Source([Member("The source", Readable(schema, batches), {})])

    def _compare(self, rows: pa.Table, stored: pa.Table, *, is_whole: bool) -> pa.Table:
        """Returns the rows to work on."""
        reading, entries = self._reading, stored["entry"]
        rows = rows.append_column("chunks", _counts(rows["document"]) if reading.split else pa.repeat(1, len(rows)))
        places = pc.index_in(stored["key"], rows["key"])
        now = rows.take(places)
        carries = pc.is_in(stored["owner"], pa.array(states.carrying_owners(reading), pa.binary()))
        values, asked = (pc.equal(states.field_of(entries, name), now[name]) for name in ("values", "asked"))
        has_version = self._has_version(stored, now["version"])
        same = pc.and_(stored["settled"], pc.or_(has_version, pc.if_else(carries, values, asked).fill_null(False)))
        unchanged = _all_alike(rows["key"].combine_chunks(), places, same)
        self.unchanged += _count(unchanged)

        new_version = pc.and_not(
            pc.and_(pc.not_equal(now["version"], b""), pc.or_(carries, self.restamps)), has_version
        )
        new_count = pc.not_equal(states.field_of(entries, "chunks"), _padded(now["chunks"]))
        renewed = pc.and_(unchanged.take(places), pc.or_(new_version, new_count)).fill_null(False)
        self._add(
            stored.append_column("version", now["version"]).append_column("chunks", now["chunks"]).filter(renewed)
        )

        gone = stored.filter(places.is_null())
        if reading.split and is_whole:
            is_there = pc.is_in(gone["document"], rows["document"])
            is_unreadable = pc.is_in(gone["document"], rows["document"].filter(rows["unreadable"]))
            self._delete(gone.filter(pc.and_not(is_there, is_unreadable)))
        if reading.delete_missing and self._wanted is None:
            self._delete(gone.filter(pc.invert(pc.is_in(gone["document"], rows["document"]))))
        return rows.append_column("had", pc.is_in(rows["key"], stored["key"])).filter(pc.invert(unchanged))

    def _facts(self, table: pa.Table, settled_since: int) -> pa.Table:
        *keys, texts, unstated, status = table.combine_chunks().columns
        reading, texts = self._reading, texts.combine_chunks().cast(pa.binary())
        entries = states.entries_of(texts, reading.writer)
        standing = states.field_of(entries, "standing")

        def stands(*standings: str) -> pa.Array:
            return pc.is_in(standing, pa.array(standings, pa.binary()))

        # What failed in an earlier try of this run is no failure of an earlier night.
        is_tonights = pc.equal(states.field_of(entries, "run"), reading.run.encode())
        answered, failed = stands(states.ANSWERED, states.PREDICTED), stands(states.FAILED)
        self.earlier_rows += _count(pc.and_(answered, is_tonights)) * reading.skips
        is_reviewed = pc.equal(status, 2)
        good = [answered, pc.and_not(failed, pc.or_(is_tonights, reading.retries_failures))]
        stays = pc.or_(reduce(pc.or_, good), pc.and_(stands(states.UNDER_REVIEW), is_reviewed))
        facts = [
            stays,
            pc.not_equal(status, 0),
            pc.equal(states.field_of(entries, "settings"), reading.settings.encode()),
        ]
        if settled_since:
            facts.append(pc.or_(is_reviewed, pc.invert(states.read_before(texts, settled_since)).fill_null(False)))
        settled = pc.and_(reduce(pc.and_, facts), reading.skips)
        owners = states.owners_of(texts, pc.equal(unstated, 1).combine_chunks(), reading)
        stored = pa.table([*self._keys.named(keys), owners, settled, entries, *keys], schema=self._stored.schema)
        return stored.filter(stored["key"].is_valid()) if stored["key"].null_count else stored

    def _has_version(self, stored: pa.Table, version: pa.ChunkedArray) -> pa.ChunkedArray:
        recorded = states.field_of(stored["entry"], "version")
        same = pc.and_(pc.equal(recorded, version), pc.not_equal(version, b"")).fill_null(False)
        self.restamps = self.restamps or bool(_count(same))
        return same

    def _delete(self, stored: pa.Table) -> None:
        ours = stored.filter(pc.not_equal(stored["owner"], states.USERS.encode()))
        nulls = [pa.nulls(len(ours), type_) for _, type_ in _OTHERS[1:]]
        self._add(ours.append_column("version", nulls[0]).append_column("chunks", nulls[1]))

    def _add(self, others: pa.Table) -> None:
        self.others.append(others.filter(is_first(others["key"].combine_chunks())))


def _side_by_side(spools: Sequence[Spool], scratch: Path) -> Iterator[list[pa.Table]]:
    """The rows of each spool, so that those of one document come together."""
    partitions = partitions_for(max(spool.rows for spool in spools))
    if partitions > 1:
        spools = [Spool(spool.schema, scratch).add_by_text(spool.pieces(0), "document", partitions) for spool in spools]
    for partition in range(partitions):
        yield [spool.take(partition) for spool in spools]


def _all_alike(names: pa.Array, places: pa.ChunkedArray, same: pa.ChunkedArray) -> pa.Array:
    """For each name: whether it is there once, the table has it, and all of its rows there are the `same`."""
    firsts = pc.index_in(names, names)
    repeated = firsts.filter(pc.not_equal(firsts, numbers(0, len(names))))
    differing = pa.concat_arrays([repeated, *places.filter(pc.invert(same)).chunks])
    return pc.and_not(pc.is_in(firsts, places.combine_chunks()), pc.is_in(firsts, differing))


def _counts(names: pa.ChunkedArray) -> pa.ChunkedArray:
    """How often each occurs."""
    distinct, counts = names.value_counts().flatten()
    return counts.take(pc.index_in(names, distinct))


def _padded(counts: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.utf8_lpad(counts.cast(pa.string()), 8, "0").cast(pa.binary())


def _count(flags: pa.Array | pa.ChunkedArray) -> int:
    return pc.sum(flags, min_count=0).as_py()
