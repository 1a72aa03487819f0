"""What a job asks of the place that its table goes to."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.output.owners import HasLeft, Owner
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.locations import Location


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

    @abstractmethod
    def build(self, number: int, table: pa.Table, column: str, scratch: Path) -> Path:
        """Prepare one chunk of the table in scratch space."""

    @abstractmethod
    def publish(
        self,
        parts: Sequence[Path],
        scratch: Path,
        receipt: Mapping[str, Any],
        clock: Clock,
        require_current: Callable[[], None],
    ) -> Mapping[str, Any] | None:
        """Put the built chunks in place, and update `figures`. `require_current` raises if they are out of date."""
