"""What format version 1 keeps under `answers/`: a file for each part, and a marker for each unfinished run."""

from __future__ import annotations

from dataclasses import dataclass
from functools import cache

import pyarrow as pa
import pyarrow.parquet as pq
from pydantic import ValidationError

from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun
from airflow_provider_llm._core.storage.tables import stamped

# A worker of release 0.1 takes every Parquet file there for answers, and stops at one of a higher version.
SIGNPOST = "version-2.parquet"


class _Marker(Strict):
    format_version: int = 1
    task: TaskRun
    settings_digest: str
    active_until: float


@dataclass(frozen=True)
class OldFolder:
    scope: Location
    settings_digest: str

    def segments(self) -> list[Location]:
        files = (self.scope / self.settings_digest).files()
        return [file for file in files if file.name.endswith(".parquet") and file.name != SIGNPOST]

    def unfinished_runs(self) -> list[tuple[Location, TaskRun]]:
        found = []
        for file in (self.scope / "unfinished").files():
            try:
                marker = _Marker.model_validate_json(file.read() or b"")
            except ValidationError:
                continue  # markers only ever advised
            if marker.settings_digest == self.settings_digest:
                found.append((file, marker.task))
        return found

    def put_up_signpost(self) -> None:
        """Or an old worker would buy the cache again. Each run renews it, since the old purge goes by age."""
        (self.scope / self.settings_digest / SIGNPOST).write(_signpost())


def part_of(segment: Location) -> str:
    return segment.name.partition("-")[0]


@cache
def _signpost() -> bytes:
    sink = pa.BufferOutputStream()
    pq.write_table(stamped(pa.schema([("moved_to_store", pa.bool_())])).empty_table(), sink)
    return sink.getvalue().to_pybytes()
