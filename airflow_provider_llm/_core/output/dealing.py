"""Answers sorted by the chunk of the plan that needs them, and handed out in amounts that fit in memory."""

from __future__ import annotations

from collections.abc import Iterator
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.answers.segments import answer_bytes
from airflow_provider_llm._core.storage.spool import Spool
from airflow_provider_llm._core.storage.tables import KEY, rows_for, stretches

OUTPUT_ANSWER_BYTES = 16 << 20  # in one chunk of the output, which one large answer can pass
_SIZES = pa.schema([("key", KEY), ("bytes", pa.int64())])


class DealtAnswers:
    def __init__(self, schema: pa.Schema, scratch: Path) -> None:
        self._answers, self._sizes, self._scratch = Spool(schema, scratch), Spool(_SIZES, scratch), scratch

    def add(self, answers: pa.Table, chunks: pa.ChunkedArray) -> None:
        self._answers.add(answers, chunks)
        self._sizes.add(pa.table([answers["key"], answer_bytes(answers)], schema=_SIZES), chunks)

    def take(self, chunk: int, keys: pa.ChunkedArray) -> Iterator[tuple[slice, pa.Table]]:
        """Stretches of a chunk's rows, each with an answer for every row. A row with no key has nulls."""
        cuts = stretches(pc.fill_null(rows_for(self._sizes.take(chunk), keys)["bytes"], 0), OUTPUT_ANSWER_BYTES)
        if len(cuts) <= 1:
            yield slice(0, len(keys)), rows_for(self._answers.take(chunk), keys)
            return
        again, wanted = Spool(self._answers.schema, self._scratch), [keys[cut].unique() for cut in cuts]
        for piece in self._answers.pieces(chunk):
            for number, its_keys in enumerate(wanted):
                if len(found := piece.filter(pc.is_in(piece["key"], its_keys))):
                    again.add(found, pa.repeat(number, len(found)))
        for number, cut in enumerate(cuts):
            yield cut, rows_for(again.take(number), keys[cut])
