"""What reuse saved: for each row that this run did not pay for, what its answer cost when it was bought."""

from __future__ import annotations

from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.storage.tables import is_first


class Savings:
    def __init__(self, own_buyers: Iterable[str] = ()) -> None:
        """`own_buyers` are this run's passes and parts. What an earlier try bought is reused, but saves nothing."""
        self.rows = 0
        self.usd: float | None = 0.0
        self._own_buyers = pa.array(list(own_buyers), pa.string())

    def marked(self, answers: pa.Table) -> pa.Table:
        """With `own` in place of `buyer`."""
        own = pc.or_(answers["row"].is_valid(), pc.is_in(answers["buyer"], self._own_buyers))
        return answers.drop_columns("buyer").append_column("own", own)

    def add(self, outcomes: pa.Table, rows: pa.ChunkedArray) -> None:
        """Each outcome serves that many rows. A key may repeat here, but comes in no other call."""
        if pc.any(outcomes["own"]).as_py():
            paid = pc.and_(outcomes["own"], is_first(outcomes["key"].combine_chunks()))
            rows = pc.subtract(rows, paid.cast(pa.int64()))
        saved = pc.multiply(outcomes["worth"], rows).filter(pc.greater(rows, 0))
        self.rows += pc.sum(rows, min_count=0).as_py()
        self.usd = total([self.usd, pc.sum(saved, min_count=0, skip_nulls=False).as_py()])
