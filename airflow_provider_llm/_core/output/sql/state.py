"""`answer_state`: what a row remembers from one night to the next. No I/O.

It is a header, and then an entry for each task that has answered the row, oldest first:

    1,owner,read_at,logical_date,fields;writer,standing,run,settings,...,chunks,version;

An entry's fields have fixed widths up to its version, so that a million can be compared without parsing them.
"""

from __future__ import annotations

from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.planning.plan import Reading

FORMAT = "1,"
ADOPTED = "inserted"  # a person writes this to give us a row
REVIEWED = "reviewed"
DIGEST = 12
NOTHING = "-" * DIGEST
MOST_ENTRIES = 4
LONGEST_VERSION = 80
LONGEST_STATE = 1_000

# Who inserted the row. The second is we, from a source that read only this table.
OURS, DERIVED, USERS = "I", "D", "U"
# Where an entry stands. A row that is to be tried again is worked on every night.
ANSWERED, PREDICTED, FAILED, AGAIN, UNDER_REVIEW = "A", "P", "F", "R", "V"


class WriterEntry(NamedTuple):
    """Digests of what one writer last read and wrote."""

    writer: str
    standing: str
    run: str
    settings: str
    values: str  # all of the source row's
    asked: str  # those that the prompt uses
    request: str
    answer: str  # empty-handed writers have NOTHING here and in `outcome`
    outcome: str  # the status, the error, the model and its text
    chunks: str  # how many the row's document has
    version: str


_WIDTHS = {"standing": 1, "run": 6, **dict.fromkeys(WriterEntry._fields[3:9], DIGEST), "chunks": 8}
STARTS = {name: sum(list(_WIDTHS.values())[:at]) + at for at, name in enumerate([*_WIDTHS, "version"])}


class RowState(NamedTuple):
    owner: str
    read_at: int = 0
    logical_date: int | None = None
    fields: str = ""  # a tag for each column that holds the answer
    entries: tuple[WriterEntry, ...] = ()

    def __str__(self) -> str:
        date = "" if self.logical_date is None else self.logical_date
        header = f"{FORMAT}{self.owner},{self.read_at:016},{date},{self.fields}"
        return ";".join([header, *map(",".join, self.entries), ""])

    def is_later_than(self, reading: Reading) -> bool:
        if self.logical_date is None or reading.logical_date in (None, self.logical_date):
            return self.read_at > reading.at
        return self.logical_date > reading.logical_date


def parsed(text: str | None, unstated: bool, reading: Reading) -> RowState:
    """`unstated` says that the row has an answer from before rows had a state."""
    if text and text.startswith(FORMAT):
        header, *entries, _ = text.split(";")
        _, owner, read_at, date, fields = header.split(",")
        found = tuple(WriterEntry(*entry.split(",", len(WriterEntry._fields) - 1)) for entry in entries)
        return RowState(owner, int(read_at), int(date) if date else None, fields, found)
    if text and text[0].isdigit() and text[1:2] == ",":
        raise RecordError("The table was written by a newer airflow-provider-llm. Upgrade this worker.")
    return RowState(OURS if text == ADOPTED or (unstated and reading.reads == "no") else USERS)


def carrying_owners(reading: Reading) -> tuple[str, ...]:
    """Those in whose rows we write the source's columns. What came from the table alone is in it already."""
    return (DERIVED,) if reading.reads == "only" else (OURS, DERIVED)


def owners_of(states: pa.Array, unstated: pa.Array, reading: Reading) -> pa.Array:
    """As `parsed` finds them."""
    ours = pc.or_kleene(pc.equal(states, ADOPTED.encode()), pc.and_(unstated, reading.reads == "no")).fill_null(False)
    otherwise = pc.if_else(ours, OURS.encode(), USERS.encode())
    return pc.if_else(pc.starts_with(states, FORMAT).fill_null(False), pc.binary_slice(states, 2, 3), otherwise)


def read_before(states: pa.Array, moment: int) -> pa.Array:
    return pc.less(pc.binary_slice(states, 4, 20), b"%016d" % max(moment, 0))


def entries_of(states: pa.Array, writer: str) -> pa.Array:
    """That writer's entry in each state, without its name. Empty where it has none."""
    mark = f";{writer},".encode()
    marked = pc.binary_join_element_wise(states.fill_null(b""), pa.scalar(mark + b";"), pa.scalar(b""))
    rest = pc.list_element(pc.split_pattern(marked, mark, max_splits=1), 1)
    return pc.list_element(pc.split_pattern(rest, b";", max_splits=1), 0)


def field_of(entries: pa.Array | pa.ChunkedArray, name: str) -> pa.Array:
    return pc.binary_slice(entries, STARTS[name], STARTS[name] + _WIDTHS.get(name, 2 * LONGEST_VERSION))
