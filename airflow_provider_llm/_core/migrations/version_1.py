"""Runs and answers of format version 1.

It kept each part's answers in `answers/<scope>/<settings>/`, with fewer columns, and made no reservations. Version 2
left those files in place, or moved them to the cache while the ledgers went on naming them.
"""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.catalog import Reservation
from airflow_provider_llm._core.cache.files import SEGMENT
from airflow_provider_llm._core.contract.jobs import BatchStatus
from airflow_provider_llm._core.contract.results import UNKNOWN_FINISH
from airflow_provider_llm._core.ledger.events import Collected, Finished, Found, Record, RoundOpened, Submitted
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import Pass, State
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import StoredTable, TableWriter

WAY_OUT = "work_dir cannot be upgraded until you restore it. Or delete it, and any answers in it are bought again."
_OWN_ANSWERS = re.compile(r"(bought|reused)/[^/]+(?<!\.borrowed)\.parquet")
_TELLING = ("status", "error", "error_code", "final", "buyer", "agreement")  # version 1 has no `agreement`


def part_of(file: Location) -> str:
    return file.name.partition("-")[0]


def answers_in(file: Location, pass_of_part: Mapping[str, str]) -> Iterator[pa.Table]:
    """As they are stored today."""
    parts, passes = (pa.array(list(ids), pa.string()) for ids in (pass_of_part.keys(), pass_of_part.values()))
    for block in StoredTable(file, WAY_OUT).blocks():
        columns = {field.name: pa.nulls(len(block), field.type) for field in SEGMENT}
        columns["buyer"] = pa.repeat(part_of(file), len(block))
        columns |= zip(block.column_names, block.columns, strict=True)
        columns["buyer"] = pc.coalesce(passes.take(pc.index_in(columns["buyer"], parts)), columns["buyer"])
        columns["final"] = pc.and_not(columns["final"], _taken_for_cut_off(block))
        yield pa.table(columns, schema=SEGMENT)


def is_outdated(file: Location, pass_of_part: Mapping[str, str]) -> bool:
    """A file of version 2 may hold rows that came from version 1."""
    parts = pa.array(list(pass_of_part), pa.string())
    return any(
        block.num_columns < len(_TELLING)
        or pc.any(pc.or_(pc.is_in(block["buyer"], parts), pc.and_(block["final"], _taken_for_cut_off(block)))).as_py()
        for block in StoredTable(file, WAY_OUT).blocks(_TELLING)
    )


def _taken_for_cut_off(answers: pa.Table) -> pa.ChunkedArray:
    """A finish reason that was not known was stored as a cut-off. Another try can do better."""
    unknown = pc.and_(pc.equal(answers["status"], "truncated"), pc.equal(answers["error_code"], UNKNOWN_FINISH))
    return pc.and_not(unknown, pc.match_substring_regex(answers["error"], r"\(reason: (None)?\)")).fill_null(False)


class OldRun(Ledger):
    """A run whose ledger begins in version 1. Reading it gives today's state, and changes nothing."""

    def __init__(self, work_dir: Location, folder: Location, files: list[Location]) -> None:
        super().__init__(folder, time.time)
        self._work_dir, self._files = work_dir, files
        self._changed: dict[int, Record] = {}
        self.states = list(self.history())
        self._last = self.states[-1] if self.states else State()
        self.answer_files = [file for file in files if _OWN_ANSWERS.fullmatch(file.relative_to(folder))]

    def replay(self, state: State, record: Record) -> None:
        if record.format_version == 1 and (changes := self._changes(state, record)):
            record = record.model_copy(update={"event": record.event.model_copy(update=changes)})
            self._changed[state.records + 1] = record
        super().replay(state, record)

    def _changes(self, state: State, record: Record) -> dict[str, object]:
        match event := record.event:
            case RoundOpened(number=1, found=None) if owner := state.pass_named(event.pass_id):
                # No lookup was recorded, so whatever was not sent counts as stored.
                plan, pending = owner.planned.plan, sum(part.requests for part in event.parts)
                return {"found": Found(stored=plan.rows - plan.unsent - pending, pending=pending)}
            case Collected() if event.segment.startswith("answers/"):
                # The errors of a job that ended early were not told from the requests that it never reached.
                ended_early = event.job_status not in (None, BatchStatus.COMPLETED)
                return {
                    "segment": self._bought(self._work_dir / event.segment).relative_to(self._work_dir),
                    "unreached": event.totals.counts.get("error", 0) if ended_early else 0,
                }
            case Submitted() if event.part_id in state.parts and not state.accepts(event):
                return {"reopens": True}
            case Finished() if event.saved_rows is None:
                earlier = (collected for owner in state.passes[:-1] for _, collected in state.collected(owner))
                bought = sum(collected.totals.counts.get("ok", 0) for collected in earlier)
                return {"saved_rows": max(0, event.receipt.get("reused", 0) - bought)}
        return {}

    def reservations(self) -> Iterator[tuple[Pass, Reservation]]:
        """For the passes that can still buy."""
        for owner in self._last.passes:
            if owner.turns and not owner.rounds[0].reserved and not self._last.is_over(owner, 1):
                task = owner.planned.task
                yield owner, Reservation(id=owner.id, task=task, pass_id=owner.id, turn=1, at=owner.started_at)

    def keys_of(self, owner: Pass) -> Iterator[pa.Table]:
        way_out = f"Restore it, or delete {self.run_folder} once none of its jobs is running."
        for part in owner.rounds[0].parts:
            yield StoredTable(self.run_folder / "parts" / f"{part.id}.parquet", way_out).read(["key"])

    def upgrade_files(
        self,
        old_files: Mapping[str, list[Location]],
        in_cache: Callable[[Pass, str], Iterable[pa.Table]],
        pass_of_part: Mapping[str, str],
    ) -> None:
        """Give the run its own copy of its answers, as runs have today. `old_files` are by part."""
        for file in self.answer_files:
            if is_outdated(file, pass_of_part):
                _store(answers_in(file, pass_of_part), file)
        for part_id, part in self._last.parts.items():
            sources = {self._bought(file): file for file in old_files.get(part_id, ())}
            wanted = [self._work_dir / part.collected.segment] if part.collected else list(sources)
            for target in (file for file in wanted if file not in self._files and not part.owner.compacted):
                if target in sources:
                    _store(answers_in(sources[target], pass_of_part), target)
                elif blocks := [block for block in in_cache(part.owner, part_id) if len(block)]:
                    target.fs.invalidate_cache(target.path)
                    if not target.fs.exists(target.path):  # or another worker has gone on to change the cache
                        _store(blocks, target)
        for part in self._last.open_parts:
            name = f"{part.part.id}.{part.intent.writer}" if part.intent else ""
            if name and (beat := (self.run_folder / "parts" / f"{name}.alive").read()) is not None:
                (self.run_folder / "parts" / f"{name}.{part.intents}.alive").create(beat)
                (self.run_folder / "parts" / f"{name}.alive").delete()
        for owner, reservation in self.reservations():
            _store(self.keys_of(owner), reservation.keys_file(self._work_dir), pa.schema([SEGMENT.field("key")]))

    def upgrade_records(self) -> None:
        """They keep their version, by which a migration that starts again knows the run."""
        for number, record in self._changed.items():
            self.file(number).write(record.model_dump_json().encode())

    def _bought(self, old: Location) -> Location:
        return self.run_folder / "bought" / old.name


def _store(tables: Iterable[pa.Table], target: Location, schema: pa.Schema = SEGMENT) -> None:
    with scratch_folder() as scratch:
        with TableWriter(scratch / "table.parquet", schema) as writer:
            for table in tables:
                writer.write(table)
        target.upload(writer.file)
