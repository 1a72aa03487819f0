"""One sheet of a workbook, read as the CSV file that it would be saved as."""

from __future__ import annotations

import json
import logging
import os
import signal
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Collection, Iterator
from itertools import dropwhile, islice
from pathlib import Path
from typing import Any

import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import InputError, LLMError, needs_extra
from airflow_provider_llm._core.contract.settings import SourceOptions
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.batches import Batch, Readable
from airflow_provider_llm._core.sources.columns import MissingColumn, listed
from airflow_provider_llm._core.sources.files import excel_script
from airflow_provider_llm._core.sources.files.csv_layout import HEAD_LINES, Record, find_header
from airflow_provider_llm._core.sources.files.excel_script import UNCALCULATED
from airflow_provider_llm._core.sources.files.grid import text_batches, text_schema
from airflow_provider_llm._core.sources.files.text import GZIP_ERRORS, IF_PARQUET, IF_TEXT, misnamed
from airflow_provider_llm._core.storage.locations import Location

log = logging.getLogger(__name__)

_TOO_LARGE = (
    f"is too large to read. The limits are {limits.SHEET_CELLS:,} cells from the first used cell to the last, "
    f"{limits.WORKBOOK_BYTES >> 20} MB of text and {limits.WORKBOOK_MEMORY >> 30} GB of memory. "
    "Delete any cell far outside the table, or save the sheet as CSV"
)
_DAMAGED = (
    "is cut off, damaged or not a workbook. Open it in a spreadsheet and save it again as .xlsx or CSV. "
    f"If it holds text, and is not a workbook, {IF_TEXT}. {IF_PARQUET}"
)
_REFUSALS = {
    excel_script.DAMAGED: _DAMAGED,
    excel_script.LOCKED: "is protected by a password. Save a copy without one",
    excel_script.TOO_LARGE: _TOO_LARGE,
    -signal.SIGABRT: _TOO_LARGE,
}


def open_workbook(file: Location, needed: Collection[str], scratch: Path, options: SourceOptions) -> Readable | None:
    found = _unpack(file, scratch, options.sheet)
    if options.sheet and not found["chosen"]:
        raise InputError(f"{file} has no sheet {options.sheet!r}. Its sheets are: {listed(found['names'])}.")
    if not found["files"]:
        if others := [name for name in found["names"] if name not in found["chosen"] and not options.sheet]:
            raise _which_sheet(f"{file} has only empty and hidden sheets. The hidden ones are", others)
        log.info("%s is empty.", file)
        return None
    name = _obvious_sheet(file, found["files"], needed, options)
    if len(found["names"]) > 1 and not options.sheet:
        log.warning("%s: read the sheet %r, and no other of %s.", file, name, listed(found["names"]))
    return _open_sheet(f"{file}, sheet {name!r}", found["files"][name], needed, options)


def _unpack(file: Location, scratch: Path, sheet: str | None) -> dict[str, Any]:
    with needs_extra("excel"):
        import python_calamine  # noqa: F401
    scratch.mkdir(parents=True, exist_ok=True)
    copy = Path(tempfile.mkdtemp(dir=scratch)) / "workbook"
    try:
        with file.open_unpacked() as stream, copy.open("wb") as target:
            while target.write(stream.read(1 << 20)):
                if target.tell() > limits.WORKBOOK_BYTES:
                    raise InputError(f"{file} {_TOO_LARGE}.")
    except GZIP_ERRORS:
        raise InputError(f"{file} {_DAMAGED}.") from None
    _check_unpacked_size(copy, file)
    order = {"workbook": str(copy), "sheet": sheet}
    caps = {"cells": limits.SHEET_CELLS, "bytes": limits.WORKBOOK_BYTES, "memory": limits.WORKBOOK_MEMORY}
    done = subprocess.run(
        [sys.executable, "-P", excel_script.__file__],
        input=json.dumps(order | caps).encode(),
        env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path), "RUST_BACKTRACE": "0"},
        capture_output=True,  # Its complaints may quote cells.
        check=False,
    )
    copy.unlink()
    if done.returncode == excel_script.DAMAGED and (error := misnamed(file, is_workbook=True)):
        raise error
    if done.returncode in _REFUSALS:
        raise InputError(f"{file} {_REFUSALS[done.returncode]}.")
    if done.returncode:
        raise LLMError(f"Unpacking {file} ended with code {done.returncode}. Check the worker's free memory and disk.")
    return json.loads(done.stdout)


def _check_unpacked_size(copy: Path, file: Location) -> None:
    if not zipfile.is_zipfile(copy):
        return
    try:
        with zipfile.ZipFile(copy) as archive:
            size = sum(member.file_size for member in archive.infolist())
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError(f"{file} {_DAMAGED}.") from None
    most = min(limits.WORKBOOK_BYTES, max(limits.SMALL_WORKBOOK_BYTES, limits.WORKBOOK_RATIO * copy.stat().st_size))
    if size > most:
        raise InputError(
            f"{file} unpacks to {size >> 20:,} MB, more than the limit of {most >> 20} MB for a workbook of its size. "
            "Save the sheet as CSV."
        )


def _obvious_sheet(file: Location, sheets: dict[str, str], needed: Collection[str], options: SourceOptions) -> str:
    def has_columns(name: str) -> bool:
        try:
            return bool(find_header(_head(sheets[name], options), name, needed, options))
        except MissingColumn:
            return False
        except InputError:
            return True  # Where its header stands is in doubt, which does not rule the sheet out.

    if len(sheets) == 1:
        return next(iter(sheets))
    fitting = list(filter(has_columns, sheets))
    if not fitting:
        raise _which_sheet(
            f"No sheet of {file} has the prompt's columns {listed(sorted(needed))}. It has", list(sheets)
        )
    if len(fitting) > 1:
        raise _which_sheet(f"{file} has several sheets that could be the table", fitting)
    return fitting[0]


def _which_sheet(problem: str, names: list[str]) -> InputError:
    option = json.dumps({"sheet": names[0]}, ensure_ascii=False)
    return InputError(f"{problem}: {listed(names)}. Name one, as in source_options={option}.")


def _open_sheet(origin: str, path: str, needed: Collection[str], options: SourceOptions) -> Readable:
    line, header = find_header(_head(path, options), origin, needed, options)
    _require_results(origin, header)

    def below() -> Iterator[Record]:
        return dropwhile(lambda row: row[0] <= line, _rows(path))

    # A title can reach beyond the table, and leave columns that have neither a name nor a value.
    unused = {at for at, cell in enumerate(header) if not cell}
    for _, cells, _ in below():
        if not unused:
            break
        unused -= {at for at in unused if cells and cells[at]}
    used = [at for at in range(len(header)) if at not in unused]
    schema = text_schema(origin, line, [header[at] for at in used], needed)

    def read() -> Iterator[Batch]:
        rows = ((number, cells and [cells[at] for at in used], size) for number, cells, size in below())
        for batch in text_batches(rows, origin, schema, options.footer_rows):
            for name, column in zip(schema.names, batch.table.columns, strict=True):
                marked = column.filter(pc.starts_with(column, UNCALCULATED))
                _require_results(f"{origin}, column {name!r}", marked.to_pylist())
            yield batch

    return Readable(schema, read)


def _require_results(origin: str, cells: list[str]) -> None:
    if places := [cell.removeprefix(UNCALCULATED) for cell in cells if cell.startswith(UNCALCULATED)]:
        raise InputError(
            f"{origin} has formulas that were never calculated, as in {', '.join(places[:5])}. "
            "Recalculate the workbook in a spreadsheet and save it, or have its program write the values."
        )


def _head(path: str, options: SourceOptions) -> Iterator[Record]:
    first = options.header_line
    return islice(dropwhile(lambda row: row[0] < first if first else not row[1], _rows(path)), HEAD_LINES)


def _rows(path: str) -> Iterator[Record]:
    """Every row from the first, with no cells for an empty one."""
    last = 0
    with open(path, encoding="utf-8", newline="\n") as lines:
        for line in lines:
            number, cells = json.loads(line)
            yield from ((empty, [], 0) for empty in range(last + 1, number))
            yield number, cells, len(line)
            last = number
