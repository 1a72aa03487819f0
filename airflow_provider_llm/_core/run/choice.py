"""Which of its pending requests a turn buys. Without min_agreement, all of them."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from airflow_provider_llm._core.answers.lookup import Pending
from airflow_provider_llm._core.ledger.events import Prediction


@dataclass(frozen=True)
class Choice:
    withheld: pa.Array | None = None  # keys
    is_last: bool = True
    predictions: Path | None = None  # a segment, with an outcome for each pending request
    report: Prediction | None = None

    def among(self, pending: Pending, scratch: Path) -> Pending:
        return pending if self.withheld is None else pending.without(self.withheld, scratch)
