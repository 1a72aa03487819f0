"""Checks stored answers against an output_type, with their rows in view where a validator asks for them."""

from __future__ import annotations

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cached_property
from itertools import accumulate
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.parsing.types import AnswerType, Invalid
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.planning.prompts import Row
from airflow_provider_llm._core.storage.tables import mapped
from airflow_provider_llm._core.storage.values import python_values

_ROWS_TOGETHER = 1_000
_ROWS_ALIVE = 64  # with many more, collecting garbage takes longer than making the rows


def rows_in(table: pa.Table) -> Iterator[Row]:
    """As validators see them."""
    names = table.column_names
    for batch in table.to_batches(_ROWS_ALIVE):
        for values in zip(*map(python_values, batch.columns), strict=True):
            yield Row(zip(names, values, strict=True))


class Judge:
    """An answer is good for its request if one of the rows that share the request accepts it.

    Each of the others is judged for itself when the table is written.
    """

    def __init__(self, answer_type: AnswerType, files: PlanFiles) -> None:
        self.answer_type = answer_type
        self._files = files
        self._starts = list(accumulate(files.plan.chunk_rows, initial=0))
        self._chunks: dict[int, pa.Table] = {}

    def problems(self, keys: pa.Array | pa.ChunkedArray, payloads: Sequence[Any]) -> list[Invalid | None]:
        problem = self.answer_type.problem
        if not self.answer_type.reads_rows:
            # Labels and short typed answers repeat, so each is judged once.
            verdicts = {payload: problem(payload) for payload in set(payloads)}
            return [verdicts[payload] for payload in payloads]
        sharers, found = list(map(self._sharers, keys.to_pylist())), []
        for rows, first, payload in zip(sharers, self._rows([rows[0] for rows in sharers]), payloads, strict=True):
            failed = problem(payload, first)
            found.append(failed if failed and all(problem(payload, row) for row in self._rows(rows[1:])) else None)
        return found

    def _sharers(self, key: bytes) -> Sequence[int]:
        tags, rows = self._rows_by_key
        tag = memoryview(key).cast("q")[0]
        return rows[bisect_left(tags, tag) : bisect_right(tags, tag)]

    @cached_property
    def _rows_by_key(self) -> tuple[Sequence[int], Sequence[int]]:
        """The first half of each row's key, in order, and the row. That is 16 bytes for a row."""
        keyed = (
            pa.table({"tag": pc.binary_slice(t["key"].combine_chunks(), 0, 8).view(pa.int64()), "row": t["row"]})
            for t in self._files.keyed(["key", "row"])
        )
        tags, rows = (c.combine_chunks() for c in pa.concat_tables(keyed).sort_by("tag").columns)
        return tuple(memoryview(c.buffers()[1]).cast("q")[: len(c)] for c in (tags, rows))  # type: ignore[return-value]

    def _rows(self, numbers: Sequence[int]) -> Iterator[Row]:
        for start in range(0, len(numbers), _ROWS_TOGETHER):
            some, by_chunk = numbers[start : start + _ROWS_TOGETHER], defaultdict(list)
            found: dict[int, Iterator[Row]] = {}
            for number in some:
                by_chunk[bisect_right(self._starts, number) - 1].append(number)
            for chunk, wanted in by_chunk.items():
                if chunk not in self._chunks:  # answers come in any order, so each chunk is wanted many times
                    self._chunks[chunk] = mapped(self._files.source_rows(chunk))
                rows = self._chunks[chunk].take([number - self._starts[chunk] for number in wanted])
                found |= dict.fromkeys(wanted, rows_in(rows))
            yield from (next(found[number]) for number in some)
