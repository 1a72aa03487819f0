"""A typed answer as one column for each field, for places that have no nested values."""

from __future__ import annotations

from pathlib import Path

import pyarrow as pa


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
    table = flattened(table, column)
    with pa.ipc.new_stream(str(file), table.schema) as writer:
        writer.write_table(table)
    return file


def read_flattened(file: Path) -> pa.Table:
    with pa.OSFile(str(file)) as stream:
        return pa.ipc.open_stream(stream).read_all()
