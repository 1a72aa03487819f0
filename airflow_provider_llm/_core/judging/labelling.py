"""The sample as a sheet that a person labels, and hands back as the source."""

from __future__ import annotations

from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.judging.fields import WHOLE, short
from airflow_provider_llm._core.judging.labels import Expected
from airflow_provider_llm._core.judging.scoring import Variant
from airflow_provider_llm._core.judging.verdict import Verdict
from airflow_provider_llm._core.sources.csv_guard import AGREE_COLUMN


class Sheet(NamedTuple):
    table: pa.Table  # for `write_sheet`
    expected: Expected  # what to pass with it, once it is labelled


def labelling_sheet(sample: pa.Table, variants: Mapping[str, Variant], verdict: Verdict) -> Sheet:
    """The source's columns, empty ones for the labels, and each variant's answer. Disagreements come first."""
    table, taken = sample, {name.casefold() for name in sample.column_names}

    def add(name: str, values: pa.Array) -> str:
        nonlocal table
        free = next(n for k in range(len(taken) + 1) if (n := f"{name}_{k + 1}" if k else name).casefold() not in taken)
        taken.add(free.casefold())
        table = table.append_column(free, values)
        return free

    def named(start: str, field: str) -> str:
        return start if field == WHOLE else f"{start}__{field}"

    first = next(iter(variants.values()))
    expected = {field: add(named("label", field), pa.nulls(len(sample), pa.string())) for field in first.fields}
    add(AGREE_COLUMN, pa.array([not count for count in verdict.dissent], pa.bool_()))
    for name, variant in variants.items():
        for field, read in variant.fields.items():
            answers = zip(variant.values(read), variant.statuses, strict=True)
            cells = [short(value, None) if status == "ok" else f"({status})" for value, status in answers]
            add(named(f"{name}_said", field), pa.array(cells, pa.string()))
    order = sorted(range(len(sample)), key=lambda row: -verdict.dissent[row])
    return Sheet(table.take(pa.array(order, pa.int64())), expected[WHOLE] if list(expected) == [WHOLE] else expected)
