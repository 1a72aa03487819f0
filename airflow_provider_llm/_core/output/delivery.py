"""Hands the output table to its destination, to a reader in this process, or to both."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.results import failed_share
from airflow_provider_llm._core.output.sinks import Sink
from airflow_provider_llm._core.run.clock import Clock

EachTable = Callable[[pa.Table], None]


def deliver(
    tables: Iterable[pa.Table],
    column: str,
    make_receipt: Callable[[], dict[str, Any]],
    destination: Sink | None,
    each: EachTable | None,
    scratch: Path,
    clock: Clock,
    require_current: Callable[[], None] = lambda: None,
    max_failed_fraction: float = 1.0,
) -> dict[str, Any]:
    """Returns the receipt, which is made once all tables have passed."""
    # Every part is built before the first is published, so a failure leaves the earlier output whole.
    parts: list[Path] = []
    for number, table in enumerate(tables):
        if each:
            each(table)
        if destination:
            parts.append(destination.build(number, table, column, scratch))
    receipt = make_receipt()
    if destination:
        receipt |= destination.figures(receipt)
    if destination and not is_withheld(destination, receipt, max_failed_fraction):
        receipt |= destination.publish(parts, scratch, receipt, clock, require_current) or {}
    return receipt


def is_withheld(destination: Sink | None, receipt: Mapping[str, Any], max_failed_fraction: float) -> bool:
    return bool(destination and not destination.takes_failed_runs and failed_share(receipt) > max_failed_fraction)
