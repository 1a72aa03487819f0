"""The frozen input of a run: its rows, and the request and key for each."""

from __future__ import annotations

import hashlib
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate
from typing import Literal

import msgspec
import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.requests import ID_LENGTH, Request
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.planning.pieces import Pieces, columns_of, filled
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.tables import KEY, StoredTable

# One line for each source row. A row with nothing to send has no key, and `unsent` is its status.
# With a subject_column, the hash of the row's subject follows as the column `subject`.
REQUESTS = pa.schema(
    [
        ("row", pa.int64()),
        ("key", KEY),
        ("size", pa.int64()),  # encoded bytes, with the newline
        ("max_input_tokens", pa.int64()),
        ("system", pa.string()),
        ("content", pa.string()),
        ("is_text", pa.bool_()),  # otherwise `content` is JSON
        ("unsent", pa.string()),
        ("reason", pa.string()),
        ("pieces", pa.string()),  # as JSON, in place of a `content` that they make of the row
    ]
)
_TEXTS = ["system", "content", "is_text"]
# Names requests without their text: the rows of one part, or all that are still to be sent.
INDEX = pa.schema([REQUESTS.field(name) for name in ("row", "key", "size", "max_input_tokens")])
# With the answer that failed and why, for a repair. With no answer, the request is sent as it was.
REPAIRS = pa.schema([*INDEX, ("answer", pa.string()), ("reason", pa.string())])


class Bounds(Strict):
    """What a plan's requests can be billed for, apart from the input of each."""

    answers: int = 1  # of up to max_tokens each, in one request
    beyond_cap: int = 0  # further output tokens of one request
    longest_input: int = 0
    unseen_tokens: int = 64  # the margin in each `max_input_tokens` for what the service adds
    weight: int = 1  # the least by which those allow for writes to a prompt cache
    # Each completes "a request ...".
    unbounded: str | None = None
    surcharge: str | None = None


class Reading(Strict):
    """How the source was read for an SQLTable. Times are in microseconds."""

    table: str
    keys: tuple[str, ...]
    at: int  # by the table's clock, before the read
    logical_date: int | None = None
    writer: str
    run: str
    reads: Literal["no", "also", "only"] = "no"  # whether the source reads the table itself
    settings: str  # a digest of all that shapes a row's output, apart from its values
    incremental: bool = False
    skips: bool = False  # whether a row that looks unchanged is left out of the plan
    retries_failures: bool = False
    delete_missing: bool = False
    split: bool = False
    version_column: str | None = None
    query: str = "0" * 6  # a digest, which starts each version
    restamps: bool = True  # whether a new version alone is recorded in the user's own rows
    carries: bool = True  # whether the source's columns are written in any row
    unchanged: int = 0  # rows that are not in the plan
    earlier_rows: int = 0  # of those, the ones that an earlier try of this run answered
    other_chunks: int = 0  # files of keys that are not in the plan, but are to be deleted or given a version


VERSION_OF = "the version of "  # with a library's name, a key of `setting_digests`


class Plan(Strict):
    id: str
    fingerprint: str
    settings_digest: str
    chunk_rows: tuple[int, ...]
    unsent: int
    has_raw_bodies: bool = False
    has_subjects: bool = False
    has_many_subjects: bool = False  # for one request, in the column `subjects`
    prompt_columns: tuple[str, ...] = ()  # as far as the prompt names them
    # The most output of a body with a cap of its own. None if one has no cap at all.
    max_output_tokens: int | None
    bounds: Bounds = Bounds()
    # A digest for each setting, to tell the user which one changed.
    setting_digests: dict[str, str]
    reading: Reading | None = None

    @property
    def rows(self) -> int:
        return sum(self.chunk_rows)

    def output_tokens(self, max_tokens: int) -> int | None:
        """The most that one request can be billed for."""
        if self.max_output_tokens is None:
            return None
        return max(self.max_output_tokens, self.bounds.answers * max_tokens + self.bounds.beyond_cap)


@dataclass(frozen=True)
class PlanFiles:
    plan: Plan
    folder: Location
    only: pa.BooleanArray | None = None  # by row. The others are another step's, and here have no request
    fallback: tuple[PlanFiles, ...] = ()  # the later steps' plans, until each is stored with its own run

    @property
    def chunks(self) -> range:
        return range(len(self.plan.chunk_rows))

    @property
    def marks(self) -> list[str]:
        """The columns of `requests` by which `forget` finds a row."""
        return ["key", "subject"] if self.plan.has_subjects else ["key"]

    def source_rows(self, chunk: int, columns: Sequence[str] | None = None) -> pa.Table:
        return self.read("rows", chunk, columns)

    def read(self, kind: str, chunk: int, columns: Sequence[str] | None = None) -> pa.Table:
        way_out = "Restore it, or delete the run's folder once none of its jobs is running."
        return StoredTable(self.folder / chunk_name(kind, chunk), way_out).read(columns)

    def requests(self, chunk: int, columns: Sequence[str] | None = None) -> pa.Table:
        requests = self.read("requests", chunk, columns)
        if self.only is not None:
            ours = self.only.slice(sum(self.plan.chunk_rows[:chunk]), len(requests))
            for name in {"key", "unsent", "reason"} & set(requests.column_names):
                kept = pc.if_else(ours, requests[name], pa.scalar(None, requests[name].type))
                requests = requests.set_column(requests.column_names.index(name), name, kept)
        return requests

    def keyed(self, columns: Sequence[str]) -> Iterator[pa.Table]:
        """The rows that have a request, a chunk at a time."""
        for chunk in self.chunks:
            requests = self.requests(chunk, columns)
            yield requests.filter(requests["key"].is_valid())

    def texts(self, chunk: int, places: pa.Array | pa.ChunkedArray | None = None) -> pa.Table:
        """The `system`, `content` and `is_text` of a chunk's rows, or of those at `places`."""

        def wanted(table: pa.Table) -> pa.Table:
            return table if places is None else table.take(places)

        requests = wanted(self.read("requests", chunk, [*_TEXTS, "pieces"]))
        for stored in requests["pieces"].unique().drop_null() if "pieces" in requests.column_names else ():
            pieces = msgspec.json.decode(stored.as_py(), type=Pieces)
            texts = filled(pieces, wanted(self.source_rows(chunk, columns_of(pieces)))).cast(pa.string())
            content = pc.if_else(pc.equal(requests["pieces"], stored).fill_null(False), texts, requests["content"])
            requests = requests.set_column(requests.column_names.index("content"), "content", content)
        return requests.select(_TEXTS)

    def select(self, rows: pa.ChunkedArray, id_prefix: str = "") -> Iterator[Request]:
        """The requests of the given rows, which ascend. Each id is the prefix and its place among them."""
        starts = list(accumulate(self.plan.chunk_rows, initial=0))
        wanted = rows.to_pylist()
        place = 0
        while place < len(wanted):
            chunk = bisect_right(starts, wanted[place]) - 1
            end = bisect_right(wanted, starts[chunk + 1] - 1, place)
            table = self.texts(chunk, pc.subtract(rows[place:end], starts[chunk]))
            for system, content, is_text in zip(*(c.to_pylist() for c in table.columns), strict=True):
                yield Request(
                    request_id(id_prefix, place), system, content if is_text else msgspec.json.decode(content)
                )
                place += 1


def chunk_name(kind: str, chunk: int) -> str:
    return f"{kind}-{chunk:05}.parquet"


def request_id(prefix: str, place: int) -> str:
    return f"{prefix:0>6}{place:05x}"


def place_of(request_id: str | None, prefix: str, count: int) -> int | None:
    """The inverse of `request_id`, or None for an id that is not one of this part's."""
    if request_id is None or len(request_id) != ID_LENGTH or not request_id.startswith(prefix):
        return None
    try:
        place = int(request_id[6:], 16)
    except ValueError:
        return None
    return place if 0 <= place < count else None


def fingerprint(files: Iterable[Location]) -> str:
    combined = hashlib.sha256()
    for file in files:
        with file.local_path.open("rb") as stream:
            combined.update(hashlib.file_digest(stream, "sha256").digest())
    return combined.hexdigest()[:32]
