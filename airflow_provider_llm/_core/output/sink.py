"""What a job asks of the place that its table goes to, and how the table is handed over."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.contract.results import failed_share
from airflow_provider_llm._core.output.folder_lock import HasLeft, Owner
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import ArrowFile

EachTable = Callable[[pa.Table], None]


class Delivery(NamedTuple):
    parts: Sequence[Path]  # the built chunks
    scratch: Path
    receipt: Mapping[str, Any]
    clock: Clock
    require_current: Callable[[], None]  # raises if the chunks are out of date


class Sink(ABC):
    """`check`, `admit` and `reserve` come before any money, and raise InputError. `column` names the answer."""

    spelling: str  # as the receipt gives it, so that the next task can open it
    takes_files = True  # whether answers that are files can be kept beside the rows
    takes_failed_runs = True  # whether it is written when more rows failed than max_failed_fraction allows

    @abstractmethod
    def check(self, source: Location | None, work_dir: Location | None) -> None:
        """Before the source is read."""

    @abstractmethod
    def admit(self, files: PlanFiles, output: pa.Schema, column: str) -> None:
        """Whether the planned rows can be written, in a table of this schema."""

    @abstractmethod
    def reserve(self, comer: Owner | None, clock: Clock, has_left: HasLeft = lambda owner: False) -> None:
        """Prove that the place can be written."""

    def expect(self, files: PlanFiles) -> None:  # noqa: B027
        """The table that follows is this plan's."""

    def misfits(self, values: pa.Array, outcomes: pa.Table, column: str) -> dict[int, str]:
        """Shown the answers of each chunk before it is built. By row, why one cannot be kept here."""
        return {}

    def figures(self, receipt: Mapping[str, Any]) -> dict[str, Any]:
        """What it adds to the receipt, once all chunks are built."""
        return {}

    def was_replaced(self, receipt: Mapping[str, Any], clock: Clock) -> bool:
        """Whether the table that was written with this receipt is known to be gone."""
        return False

    @abstractmethod
    def build(self, number: int, table: pa.Table, column: str, scratch: Path) -> Path:
        """Prepare one chunk of the table in scratch space."""

    @abstractmethod
    def publish(self, delivery: Delivery) -> Mapping[str, Any] | None:
        """Put the built chunks in place, and update `figures`."""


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
        receipt |= destination.publish(Delivery(parts, scratch, receipt, clock, require_current)) or {}
    return receipt


def is_withheld(destination: Sink | None, receipt: Mapping[str, Any], max_failed_fraction: float) -> bool:
    return bool(destination and not destination.takes_failed_runs and failed_share(receipt) > max_failed_fraction)


def flattened(table: pa.Table, column: str) -> pa.Table:
    """`answer` becomes `answer__category`, `answer__urgent` and so on. Deeper values stay whole."""
    place = table.schema.get_field_index(column)
    kind = table.schema.field(place).type
    if not pa.types.is_struct(kind):
        return table
    values, table = table.column(place).flatten(), table.remove_column(place)
    for offset, (field, value) in enumerate(zip(kind, values, strict=True)):
        table = table.add_column(place + offset, f"{column}__{field.name}", value)
    return table


def write_flattened(file: Path, table: pa.Table, column: str) -> Path:
    """A chunk that waits in scratch space until the whole table is there."""
    file.unlink(missing_ok=True)
    ArrowFile(file).append(flattened(table, column))
    return file


def read_flattened(file: Path) -> pa.Table:
    (table,) = ArrowFile(file).tables()
    return table
