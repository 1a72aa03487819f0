"""A study's files in its run's folder, and what it asks for: answers, vectors and earlier runs' examples."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.examples import EXAMPLES, change_examples, read_examples
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.output_types import field_values
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.learning.classifier import MOST_EXAMPLES, Examples
from airflow_provider_llm._core.learning.features import Features
from airflow_provider_llm._core.learning.study import Study, StudyStep
from airflow_provider_llm._core.ledger.events import Prediction
from airflow_provider_llm._core.parsing.types import TypedAnswer
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import new_id
from airflow_provider_llm._core.storage.sequence import NumberedFiles
from airflow_provider_llm._core.storage.spool import has_key_in
from airflow_provider_llm._core.storage.tables import KEY, StoredTable, is_first, rows_for, write_table
from airflow_provider_llm._core.storage.versions import parse_record

_ARRAYS = ("rows", "bought", "sampled", "guess")
_WAY_OUT = "Restore it. Or delete its folder, and the next try draws a new sample from the rows that are left."

_VECTORS = pa.schema([("key", KEY), ("vector", pa.binary())])
_ANSWERS = pa.schema([EXAMPLES.field(name) for name in ("key", "answer", "answered_at")])


class _Round(Strict):
    format_version: Literal[2] = 2
    arrays: str  # the name of a file
    min_agreement: float
    seed: int
    stage: StudyStep
    rounds: int
    chance: float
    texts: tuple[str | None, ...]
    report: Prediction | None


@dataclass(frozen=True)
class StudyFiles:
    folder: Location
    scratch: Path

    def latest(self) -> tuple[pa.Array, Study] | None:
        """The requests' keys, and the study."""
        if not (found := self._rounds.latest()):
            return None
        if (stored := parse_record(_Round, found[1], file := self._rounds.file(found[0]))) is None:
            raise RecordError(f"{file} is damaged. {_WAY_OUT}")
        table = StoredTable(self.folder / stored.arrays, _WAY_OUT).read()
        facts = {name: value for name, value in stored if name in Study.__dataclass_fields__}
        return table["key"].combine_chunks(), Study(**facts, **{name: table[name].to_numpy() for name in _ARRAYS})

    def add(self, number: int, keys: pa.Array, study: Study) -> None:
        """Does nothing if another try has decided what follows the stage of that number."""
        arrays = self._store("arrays", pa.table({"key": keys, **{name: vars(study)[name] for name in _ARRAYS}}))
        stored = _Round(arrays=arrays, **{k: value for k, value in vars(study).items() if k in _Round.model_fields})
        self._rounds.create(number, stored.model_dump_json().encode())

    def vectors(self) -> Iterator[pa.Table]:
        files = (file for file in self.folder.files() if file.name.startswith("vectors-"))
        return (StoredTable(file, "Delete it.").read() for file in files)

    def keep_vectors(self, vectors: pa.Table) -> None:
        self._store("vectors", vectors)

    def _store(self, kind: str, table: pa.Table) -> str:
        file = write_table(self.scratch / f"{kind}-{new_id()}.parquet", table)
        (self.folder / file.name).upload(file)
        file.unlink()
        return file.name

    @property
    def _rounds(self) -> NumberedFiles:
        return NumberedFiles(self.folder, prefix="round-", digits=1)


def packed(vectors: np.ndarray) -> pa.Array:
    return pa.array([vector.tobytes() for vector in vectors], pa.binary())


def unpacked(vectors: pa.ChunkedArray) -> np.ndarray:
    return np.array([np.frombuffer(vector, np.float16) for vector in vectors.to_pylist()])


@dataclass
class StoredEvidence:
    keys: pa.Array  # the study's requests
    plan_keys: pa.Array  # one for each row
    features: Features
    answer_type: TypedAnswer
    segments: Sequence[Segment]  # all that this model has said about the plan's requests
    cache: Cache
    since: float  # the time of the oldest answer that may be reused
    files: StudyFiles
    on_vectors: Callable[[int, int], None]  # told how many are done, of how many

    def __post_init__(self) -> None:
        self.labels = sum(len(values or ()) for values in field_values(self.answer_type.schema).values())
        self.spelling = cache(self.answer_type.spelling)

    def answers(self, places: np.ndarray) -> list[str | None]:
        keys = self.keys.take(places)
        return rows_for(self._answers_to(keys), keys)["answer"].to_pylist()

    def failures(self, places: np.ndarray) -> list[str]:
        keys, statuses = self.keys.take(places), dict[bytes, str]()
        for segment in self.segments if len(places) else ():
            for block in segment.blocks(["key", "status"]):
                block = block.filter(pc.field("key").isin(keys) & (pc.field("status") != "error"))
                statuses.update(zip(*block.to_pydict().values(), strict=True))
        return [statuses.get(key, "error") for key in keys.to_pylist()]

    def vectors(self, places: np.ndarray) -> np.ndarray:
        return unpacked(self._vectors_of(self.keys.take(places)))

    def all_vectors(self, places: np.ndarray) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        known = pc.is_in(self.keys.take(places), self._known["key"].combine_chunks()).to_numpy(zero_copy_only=False)
        if known.any():
            yield places[known], self.vectors(places[known])
        others = places[~known]
        for some, vectors in self._compute(self.keys.take(others)):
            yield others[some], vectors

    def earlier(self) -> Examples:
        return Examples(unpacked(self._earlier["vector"]), self._earlier["answer"].to_pylist())

    def keep_examples(self, places: np.ndarray) -> None:
        """Leave these requests' answers for later runs to start from, with those that were found in the plan."""
        bought = self._examples(self._answers_to(self.keys.take(places[:MOST_EXAMPLES])))
        found = self._earlier.filter(has_key_in(self._earlier, self._known))

        def add(old: pa.Table, catalog: object) -> pa.Table:
            alike = pc.field("features") == self.features.name
            ours = _distinct(pa.concat_tables([bought, old.filter(alike), found]))
            return pa.concat_tables([ours[:MOST_EXAMPLES], old.filter(~alike)[:MOST_EXAMPLES]])

        change_examples(self.cache, add)

    @cached_property
    def _earlier(self) -> pa.Table:
        """The cache's examples, and then the answers that rows of the plan had before."""
        stored = read_examples(self.cache)[0]
        stored = stored.filter((pc.field("features") == self.features.name) & (pc.field("answered_at") >= self.since))
        # One that is in the study could be in its sample, which the classifier must not have seen.
        stored = stored.filter(pc.invert(pc.is_in(stored["key"], self.keys)))
        sound = [self.spelling(answer) == answer for answer in stored["answer"].to_pylist()]
        stored = stored.filter(pa.array(sound, pa.bool_()))
        if len(stored) >= MOST_EXAMPLES:
            return stored
        outside = self.plan_keys.drop_null()
        outside = outside.filter(pc.invert(pc.is_in(outside, pa.concat_arrays([self.keys, *stored["key"].chunks]))))
        if not len(outside):
            return stored
        # By key, which is a random order and the same in every round.
        more = self._answers_to(outside.unique().sort()[: 10 * MOST_EXAMPLES]).sort_by("key")
        return pa.concat_tables([stored, self._examples(more[: MOST_EXAMPLES - len(stored)])])

    def _examples(self, answers: pa.Table) -> pa.Table:
        name, vectors = pa.repeat(self.features.name, len(answers)), self._vectors_of(answers["key"].combine_chunks())
        return pa.table([*answers.columns, name, vectors], schema=EXAMPLES)

    def _answers_to(self, keys: pa.Array) -> pa.Table:
        """The usable ones. A prediction is none."""
        found, wanted = [_ANSWERS.empty_table()], pc.field("key").isin(keys)
        for segment in self.segments:
            for block in segment.blocks(["key", "status", "text", "answered_at"]):
                block = block.filter(wanted & pc.field("status").isin(["ok", "invalid"]))
                answers = pa.array(map(self.spelling, block["text"].to_pylist()), pa.string())
                found.append(pa.table([block["key"], answers, block["answered_at"]], schema=_ANSWERS).drop_null())
        return _distinct(pa.concat_tables(found))

    @cached_property
    def _known(self) -> pa.Table:
        return pa.concat_tables([_VECTORS.empty_table(), *self.files.vectors()])

    def _vectors_of(self, keys: pa.Array) -> pa.ChunkedArray:
        """Kept for the later rounds, which may run on other workers."""
        missing = keys.filter(pc.invert(pc.is_in(keys, self._known["key"].combine_chunks())))
        if len(missing):
            computed = pa.concat_tables(
                pa.table([missing.take(some), packed(vectors)], schema=_VECTORS)
                for some, vectors in self._compute(missing)
            )
            self.files.keep_vectors(computed)
            self._known = pa.concat_tables([self._known, computed])
        return rows_for(self._known, keys)["vector"]

    def _compute(self, keys: pa.Array) -> Iterator[tuple[np.ndarray, np.ndarray]]:
        """Places among `keys`, and their vectors."""
        rows, done = pc.index_in(keys, self.plan_keys).to_numpy().astype(np.int64), 0
        order = np.argsort(rows)
        for vectors in self.features.of(rows[order]):
            self.on_vectors(done + len(vectors), len(rows))
            yield order[done : done + len(vectors)], vectors
            done += len(vectors)


def _distinct(table: pa.Table) -> pa.Table:
    return table.filter(is_first(table["key"].combine_chunks()))
