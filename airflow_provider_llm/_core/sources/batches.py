"""What readers hand over, and its size."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.sources import limits

# A tiny table takes far more memory than its values do.
_MOST_PIECES = 100


class Batch(NamedTuple):
    table: pa.Table
    faults: dict[int, str]
    """Position in `table` -> why that row cannot be used."""


class Readable(NamedTuple):
    """One file, frame or list, whose columns are known and whose rows are still to be read."""

    schema: pa.Schema
    read: Callable[[], Iterator[Batch]]


class Member(NamedTuple):
    """One of a source's parts, with the values that its folders give to all of its rows."""

    origin: str
    part: Readable
    partition: dict[str, str | None]


def bounded(batch: Batch, origin: str, rows_before: int) -> Iterator[Batch]:
    """Halve a batch until each piece is small enough or a single row."""
    table, faults = batch
    rows, size = table.num_rows, table.nbytes
    if rows == 1 and size > limits.ROW_BYTES:
        raise InputError(f"{origin}, row {rows_before + 1}: {limits.ROW_TOO_LARGE}.")
    if rows == 1 or (rows <= limits.BATCH_ROWS and size <= limits.BATCH_BYTES):
        yield batch
        return
    for start, stop in ((0, rows // 2), (rows // 2, rows)):
        inside = {row - start: reason for row, reason in faults.items() if start <= row < stop}
        yield from bounded(Batch(table.slice(start, stop - start), inside), origin, rows_before + start)


def joined(batches: Iterable[Batch]) -> Iterator[Batch]:
    """Join neighbours while they fit in one batch, so that a source of tiny files makes ordinary chunks."""
    held: list[pa.Table] = []
    faults: dict[int, str] = {}
    rows = size = 0
    for table, its_faults in batches:
        its_size = table.nbytes
        if held and (rows + len(table) > limits.BATCH_ROWS or size + its_size > limits.BATCH_BYTES):
            yield Batch(combined(held), faults)
            held, faults, rows, size = [], {}, 0, 0
        faults.update((rows + row, reason) for row, reason in its_faults.items())
        held = [*held, table] if len(held) < _MOST_PIECES else [combined([*held, table])]
        rows, size = rows + len(table), size + its_size
    if held:
        yield Batch(combined(held), faults)


def combined(tables: list[pa.Table]) -> pa.Table:
    return pa.concat_tables(tables).combine_chunks()


def changed(origin: object) -> LLMError:
    return LLMError(f"{origin} changed while it was being read. Try again once it is complete.")
