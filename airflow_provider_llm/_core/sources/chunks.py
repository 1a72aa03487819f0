"""A row for each chunk of a long text, cut at paragraphs, sentences or words."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from itertools import accumulate, pairwise
from typing import Any

import pyarrow as pa

from airflow_provider_llm._core.contract.errors import InputError, needs_extra
from airflow_provider_llm._core.contract.settings import Split
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.columns import folded, listed, match_column
from airflow_provider_llm._core.sources.own_values import is_hidden, own_field

CHUNK, PAGE = "chunk", "page"
# What a document's row has in the place of `page` until it is split.
PAGE_LENGTHS = pa.field(PAGE, pa.list_(pa.int32()))
_WINDOW_CHUNKS = 16
_TEXT_TYPES = (pa.string(), pa.large_string(), pa.null())

_Chunk = tuple[str | None, int | None]  # its text and its page


def split_rows(whole: Readable, split: Split, origin: str, *, paged: bool) -> Readable:
    """Every row gives at least one, whatever its text. `paged` says that the rows have `PAGE_LENGTHS`."""
    with needs_extra("documents"):
        from semantic_text_splitter import TextSplitter
    column = _text_column(whole.schema, split.column, origin)
    splitter = TextSplitter(split.max_chars, overlap=split.overlap)

    def pieces(text: str) -> Iterable[str]:
        return [text] if len(text) <= split.max_chars else _windowed(splitter, text, split.max_chars)

    def cut(text: str | None, lengths: list[int] | None) -> list[_Chunk]:
        if text is None:
            return [(None, None)]
        if lengths is None:
            return [(piece, None) for piece in pieces(text)] or [("", None)]
        # Each page is cut alone, so an edit on one page leaves the chunks of the others as they were.
        pages = (text[start:end].strip() for start, end in pairwise(accumulate(lengths, initial=0)))
        return [(piece, at) for at, page in enumerate(pages, 1) if page for piece in pieces(page)] or [("", None)]

    schema = whole.schema.append(pa.field(CHUNK, pa.int64()))
    if paged:
        schema = schema.set(schema.get_field_index(PAGE), pa.field(PAGE, pa.int64()))
    return Readable(schema, lambda: (piece for batch in whole.read() for piece in _chunked(batch, column, cut, paged)))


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


def _chunked(
    batch: Batch, column: str, cut: Callable[[str | None, list[int] | None], list[_Chunk]], paged: bool
) -> Iterator[Batch]:
    table, faults = batch
    others, field = table.drop_columns([column, *[PAGE] * paged]), table.schema.field(column)
    held: list[tuple[int, int, str | None, int | None]] = []

    def joined() -> Batch:
        rows, numbers, texts, pages = zip(*held, strict=True)
        columns = {name: others[name].take(list(rows)) for name in others.column_names}
        columns |= {column: pa.array(texts, field.type), CHUNK: pa.array(numbers, pa.int64())}
        if paged:
            columns[PAGE] = pa.array(pages, pa.int64())
        if (own := own_field(column)).name in columns:
            columns[own.name] = pa.nulls(len(rows), own.type)  # it holds the whole value
        its_faults = {at: faults[row] for at, row in enumerate(rows) if row in faults}
        return Batch(pa.table(columns).select([*table.column_names, CHUNK]), its_faults)

    size, usual = 0, others.nbytes // (len(table) or 1)
    for row, text in enumerate(table[column].to_pylist()):
        chunks = cut(text, table[PAGE][row].as_py() if paged else None)
        # Each chunk repeats the row's other values, which may be large.
        repeated = others.slice(row, 1).nbytes if len(chunks) > 1 else usual
        for number, (chunk, page) in enumerate(chunks, 1):
            held.append((row, number, chunk, page))
            size += repeated + len(chunk or "")
            if len(held) == limits.BATCH_ROWS or size >= limits.BATCH_BYTES:
                yield joined()
                held, size = [], 0
    if held:
        yield joined()
