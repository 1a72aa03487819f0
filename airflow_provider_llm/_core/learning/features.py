"""The vectors that the classifier sees: a column of the source, or embeddings of what differs between the prompts."""

from __future__ import annotations

import os
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property
from itertools import accumulate, takewhile

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.sources.columns import listed, match_column

MOST_DIMENSIONS = 4_096
_TEXTS_AT_ONCE = 200
_TEXTS_COMPARED = 2_000
_THREADS = 4
_LARGEST = float(np.finfo(np.float16).max)


class Features(ABC):
    """`check` comes before any money, and raises InputError."""

    name: str  # examples serve only features of the same name

    def __init__(self, files: PlanFiles) -> None:
        self.files = files

    @abstractmethod
    def check(self) -> None: ...

    def of(self, rows: np.ndarray) -> Iterator[np.ndarray]:
        """The vectors of rows of the plan, which ascend, some at a time."""
        starts = list(accumulate(self.files.plan.chunk_rows, initial=0))
        for chunk, wanted in enumerate(np.split(rows, np.searchsorted(rows, starts[1:-1]))):
            if len(wanted):
                yield from self._in_chunk(chunk, wanted - starts[chunk])

    @abstractmethod
    def _in_chunk(self, chunk: int, places: np.ndarray) -> Iterator[np.ndarray]: ...


class ColumnFeatures(Features):
    def __init__(self, files: PlanFiles, column: str) -> None:
        super().__init__(files)
        self._given = column

    @cached_property
    def name(self) -> str:  # type: ignore[override]
        return f"column {self._given} of {self._dimensions}"

    def check(self) -> None:
        for chunk in self.files.chunks:
            if set(_lengths(self._column(chunk))) - {self._dimensions}:
                raise InputError(f"The embeddings in the column {self._given!r} are not all of one length.")

    @cached_property
    def _dimensions(self) -> int:
        first = next((n for chunk in self.files.chunks for n in _lengths(self._column(chunk))), 0)
        if not 0 < first <= MOST_DIMENSIONS:
            raise InputError(f"The column {self._given!r} must hold embeddings of 1 to {MOST_DIMENSIONS:,} numbers.")
        return first

    def _column(self, chunk: int) -> pa.Array:
        rows = self.files.source_rows(chunk)
        if (name := match_column(self._given, rows.column_names)) is None:
            raise InputError(f"embedding_column {self._given!r} is not among the columns: {listed(rows.column_names)}.")
        column = rows[name].combine_chunks()
        try:
            if pa.types.is_string(column.type) or pa.types.is_large_string(column.type):  # from CSV, or pgvector
                column = pa.array([msgspec.json.decode(text) if text else None for text in column.to_pylist()])
            return column.cast(pa.large_list(pa.float32()), safe=False)
        except (msgspec.DecodeError, pa.ArrowException):
            raise InputError(f"The column {self._given!r} must hold a list of numbers in each row.") from None

    def _in_chunk(self, chunk: int, places: np.ndarray) -> Iterator[np.ndarray]:
        column = self._column(chunk).take(places)
        vectors = np.zeros((len(places), self._dimensions), np.float32)  # a row without one is merely hard to guess
        filled = pc.list_value_length(column).fill_null(0).to_numpy() > 0
        vectors[filled] = column.flatten().to_numpy(zero_copy_only=False).reshape(-1, self._dimensions)
        yield np.nan_to_num(vectors, copy=False).clip(-_LARGEST, _LARGEST).astype(np.float16)


def _lengths(column: pa.Array) -> list[int]:
    return list(filter(None, pc.list_value_length(column).unique().to_pylist()))


class TextFeatures(Features):
    name = "all-MiniLM-L6-v2"

    def check(self) -> None:
        self._embed("")

    @cached_property
    def _embed(self) -> Callable[[str], tuple[np.ndarray, int]]:
        from airflow_provider_llm._core.learning.encoder import load_encoder

        return load_encoder().embed

    @cached_property
    def _own_part(self) -> Callable[[str], str]:
        texts: dict[str, None] = {}
        for chunk in self.files.chunks:
            if len(texts) < _TEXTS_COMPARED:
                texts |= dict.fromkeys(filter(None, _texts(self.files.texts(chunk))))
        return without_shared(list(texts)[:_TEXTS_COMPARED])

    def _in_chunk(self, chunk: int, places: np.ndarray) -> Iterator[np.ndarray]:
        texts, embed = list(map(self._own_part, _texts(self.files.texts(chunk, pa.array(places))))), self._embed
        with ThreadPoolExecutor(min(_THREADS, os.cpu_count() or 1)) as threads:
            for start in range(0, len(texts), _TEXTS_AT_ONCE):
                embedded = threads.map(embed, texts[start : start + _TEXTS_AT_ONCE])
                yield np.array([vector for vector, _ in embedded], np.float16)


def _texts(requests: pa.Table) -> list[str]:
    pairs = zip(requests["content"].to_pylist(), requests["system"].to_pylist(), strict=True)
    return ["\n".join(filter(None, pair)) for pair in pairs]


def without_shared(texts: Sequence[str]) -> Callable[[str], str]:
    """Removes the template's own words, which would fill the encoder's window and make all rows look alike."""
    counts = Counter(line for text in texts for line in set(text.splitlines()))
    shared = {line for line, count in counts.items() if count > max(1, len(texts) / 2)}

    def words(text: str) -> list[str]:
        return [word for line in text.splitlines() if line not in shared for word in line.split()]

    each = [words(text) for text in texts] if len(texts) > 1 else [[]]
    start, end = _alike(*each), _alike(*(some[::-1] for some in each))

    def own_part(text: str) -> str:
        kept = words(text)
        kept = kept[len(_alike(start, kept)) :]
        return " ".join(kept[: len(kept) - len(_alike(end, kept[::-1]))])

    return own_part


def _alike(*texts: Sequence[str]) -> list[str]:
    """The words with which all of them begin."""
    return [words[0] for words in takewhile(lambda words: len(set(words)) == 1, zip(*texts, strict=False))]
