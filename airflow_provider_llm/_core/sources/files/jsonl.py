"""JSONL files. They are read twice: for the types of all their values, then for the rows."""

from __future__ import annotations

import json
import math
from collections.abc import Iterator, Sequence
from functools import partial
from typing import Any, NamedTuple

import msgspec

from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable, changed
from airflow_provider_llm._core.sources.files.text import line_error, open_lines
from airflow_provider_llm._core.sources.inference import InferredType, ShapeError
from airflow_provider_llm._core.sources.objects import settled_schema, to_batches
from airflow_provider_llm._core.storage.locations import Location

# Parsed JSON is many times the size of its text.
_BLOCK_LENGTH = 2 * 2**20


class _Lines(NamedTuple):
    numbers: list[int]
    lines: list[str]

    def fingerprint(self) -> int:
        return hash(tuple(self.lines))


def open_jsonl(files: Sequence[Location], encoding: str) -> list[Readable | None]:
    """One part per file, all with the same schema. None stands for a file with no lines."""
    shape = InferredType()
    seen = [[_observe(block, file, shape) for block in _blocks(file, encoding)] for file in files]
    if not any(seen):
        return [None] * len(files)
    try:
        schema = settled_schema(shape)
    except ShapeError as error:
        raise InputError(f"{files[0]}: {error}.") from None
    return [
        Readable(schema, partial(_read, file, encoding, shape, fingerprints)) if fingerprints else None
        for file, fingerprints in zip(files, seen, strict=True)
    ]


def _observe(block: _Lines, file: Location, shape: InferredType) -> int:
    rows = _parse(block, file)
    try:
        shape.observe(rows)
    except ShapeError as error:
        raise line_error(file, _first_misfit(block, rows), str(error)) from None
    return block.fingerprint()


def _first_misfit(block: _Lines, rows: list[dict[str, Any]]) -> int:
    shape = InferredType()
    for number, row in zip(block.numbers, rows, strict=True):
        try:
            shape.observe([row])
        except ShapeError:
            return number
    return block.numbers[-1]


def _read(file: Location, encoding: str, shape: InferredType, fingerprints: list[int]) -> Iterator[Batch]:
    expected = iter(fingerprints)
    for block in _blocks(file, encoding):
        # A value that the first reading did not see could be dropped or rounded.
        if block.fingerprint() != next(expected, None):
            raise changed(file)
        try:
            yield from to_batches(_parse(block, file), shape)
        except ShapeError as error:
            raise InputError(f"{file}, lines {block.numbers[0]} to {block.numbers[-1]}: {error}.") from None
    if next(expected, None) is not None:
        raise changed(file)


def _blocks(file: Location, encoding: str) -> Iterator[_Lines]:
    numbers: list[int] = []
    held: list[str] = []
    length = empty_run = 0
    with open_lines(file, encoding, newline="\n") as lines:
        for number, line in enumerate(lines, 1):
            if line.isspace():
                empty_run += 1 + len(line) // 100
                if empty_run > limits.EMPTY_RUN:
                    raise line_error(file, number, limits.TOO_MANY_EMPTY)
                continue
            empty_run = 0
            numbers.append(number)
            held.append(line)
            length += len(line)
            if length >= _BLOCK_LENGTH or len(held) == limits.BATCH_ROWS:
                if sum(map(line.count, ",[{")) > limits.ROW_SEPARATORS:
                    raise line_error(file, number, limits.TOO_MANY_SEPARATORS)
                yield _Lines(numbers, held)
                numbers, held, length = [], [], 0
    if held:
        yield _Lines(numbers, held)


def _finite(literal: str) -> float:
    if math.isinf(number := float(literal)):
        raise ValueError
    return number


def _parse(block: _Lines, file: Location) -> list[dict[str, Any]]:
    rows, lenient = list[dict[str, Any]](), json.JSONDecoder(parse_float=_finite)
    for line in block.lines:
        try:
            try:
                row = msgspec.json.decode(line)
            except msgspec.DecodeError:  # as for NaN or a lone surrogate, which Python writes
                row = lenient.decode(line.rstrip("\r\n"))
            if type(row) is not dict:
                raise TypeError
        except (ValueError, TypeError, RecursionError) as error:
            raise line_error(file, block.numbers[len(rows)], _problem(line, error)) from None
        rows.append(row)
    return rows


def _problem(line: str, error: Exception) -> str:
    if isinstance(error, json.JSONDecodeError):
        problem = f"this is not valid JSON at character {error.pos + 1}. Each line must hold one whole object"
    elif isinstance(error, TypeError):
        problem = 'this is not a JSON object. Each line must hold one, such as {"text": "..."}'
    else:
        problem = limits.TOO_DEEP if isinstance(error, RecursionError) else "a number is too large"
    if line.lstrip().startswith("["):
        return problem + ". If the file is one JSON array, convert it first, as with `jq -c '.[]'`"
    return problem + ", and end in LF or CRLF rather than CR" * ("\r" in line.rstrip())
