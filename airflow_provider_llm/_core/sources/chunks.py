"""A row for each chunk of a long text, cut at paragraphs, sentences or words."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.settings import Split
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.columns import folded, listed, match_column
from airflow_provider_llm._core.sources.own_values import is_hidden, own_field

CHUNK = "chunk"
_WINDOW_CHUNKS = 16
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.null())


def split_rows(whole: Readable, split: Split, origin: str) -> Readable:
    """Every row gives at least one, whatever its text."""
    with needs_extra("documents"):
        from semantic_text_splitter import TextSplitter
    column = _text_column(whole.schema, split.column, origin)
    splitter = TextSplitter(split.max_chars, overlap=split.overlap)

    def cut(text: str | None) -> list[str] | list[None]:
        if text is None:
            return [None]
        return [text] if len(text) <= split.max_chars else list(_windowed(splitter, text, split.max_chars)) or [""]

    schema = whole.schema.append(pa.field(CHUNK, pa.int64()))
    return Readable(schema, lambda: (piece for batch in whole.read() for piece in _chunked(batch, column, cut)))


def _windowed(splitter: Any, text: str, max_chars: int) -> Iterator[str]:
    """The library's time grows with the square of a text that has no line breaks, so it gets a stretch at a time."""
    start, window = 0, _WINDOW_CHUNKS * max(max_chars, 100)
    while start < len(text):
        found, advance = splitter.chunk_indices(text[start : start + window]), window
        if start + window < len(text) and found and found[-1][0]:
            advance = found.pop()[0]  # The window may have cut the last chunk short.
        yield from (chunk for _, chunk in found)
        start += advance


def _text_column(schema: pa.Schema, name: str, origin: str) -> str:
    column = match_column(name, schema.names)
    if column is None:
        names = [each for each in schema.names if not is_hidden(each)]
        raise InputError(f"{origin} has no column {name!r} to split. Its columns are: {listed(names)}.")
    if (type_ := schema.field(column).type) not in _TEXT_TYPES:
        raise InputError(f"{origin}: the column {column!r} holds {type_}, and only text can be split.")
    if CHUNK in map(folded, schema.names):
        raise InputError(f"{origin} has a column named {CHUNK!r}, like the one that splitting adds. Rename it.")
    return column


def _chunked(batch: Batch, column: str, cut: Callable[[str | None], list[str] | list[None]]) -> Iterator[Batch]:
    table, faults = batch
    others, field = table.drop_columns([column]), table.schema.field(column)
    held: list[tuple[int, int, str | None]] = []

    def joined() -> Batch:
        rows, numbers, texts = zip(*held, strict=True)
        columns = {name: others[name].take(list(rows)) for name in others.column_names}
        columns |= {column: pa.array(texts, field.type), CHUNK: pa.array(numbers, pa.int64())}
        if (own := own_field(column)).name in columns:
            columns[own.name] = pa.nulls(len(rows), own.type)  # it holds the whole value
        its_faults = {at: faults[row] for at, row in enumerate(rows) if row in faults}
        return Batch(pa.table(columns).select([*table.column_names, CHUNK]), its_faults)

    size, usual = 0, others.nbytes // (len(table) or 1)
    for row, text in enumerate(table[column].to_pylist()):
        chunks = cut(text)
        # Each chunk repeats the row's other values, which may be large.
        repeated = others.slice(row, 1).nbytes if len(chunks) > 1 else usual
        for number, chunk in enumerate(chunks, 1):
            held.append((row, number, chunk))
            size += repeated + len(chunk or "")
            if len(held) == limits.BATCH_ROWS or size >= limits.BATCH_BYTES:
                yield joined()
                held, size = [], 0
    if held:
        yield joined()
