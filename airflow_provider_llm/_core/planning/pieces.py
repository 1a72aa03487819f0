"""A template that only prints, as fixed texts and cells. Arrow fills it in for a whole table at once."""

from __future__ import annotations

import msgspec
import pyarrow as pa
import pyarrow.compute as pc


class Cell(msgspec.Struct, frozen=True):
    column: str


Pieces = list[str | Cell]


def columns_of(pieces: Pieces) -> list[str]:
    return list(dict.fromkeys(piece.column for piece in pieces if isinstance(piece, Cell)))


def filled(pieces: Pieces, table: pa.Table) -> pa.ChunkedArray:
    """For columns of text or integers. A null cell makes the text null."""
    text = pa.large_string()
    parts = (table[piece.column].cast(text) if isinstance(piece, Cell) else pa.scalar(piece, text) for piece in pieces)
    return pc.binary_join_element_wise(*parts, pa.scalar("", text))
