"""A script that writes a workbook's sheets as lines of JSON. It imports nothing of this package, to start quickly.

calamine holds a sheet as one rectangle and aborts the process if that is too large, which a single far cell can
cause. So it runs apart from the task, with a cap on its memory.
"""

from __future__ import annotations

import json
import re
import resource
import sys
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime, timedelta
from functools import partial
from pathlib import Path
from typing import Any

DAMAGED, LOCKED, TOO_LARGE = 10, 11, 12
_EXACT_INTEGERS = 2**53
# Starts the text that stands for a formula without a result. Unicode keeps this character for a program's own use.
UNCALCULATED = "\ufdd0formula "
_FORMULA_CELL = re.compile(rb"<((?:\w+:)?)c(\s[^<>]*|)(?<!/)>\s*<\1f[\s/>]((?:[^<]++|<(?!/?\1c[\s>]))*+)</\1c>")
_RESULT = re.compile(rb"<(?:\w+:)?(?:v|is)\b[^>]*>([^<]*)")
_PLACE = re.compile(rb"""\br=["']([A-Z]+)(\d+)""")


def _cell_text(value: object) -> str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool):
        return str(value).upper()
    if isinstance(value, float):
        # Spreadsheets keep 15 digits, and show 0.1 + 0.2 as 0.3.
        return str(int(value)) if value.is_integer() and abs(value) <= _EXACT_INTEGERS else f"{value:.15g}"
    if isinstance(value, timedelta):
        minutes, seconds = divmod(round(abs(value).total_seconds()), 60)
        return f"{'-' if value < timedelta() else ''}{minutes // 60}:{minutes % 60:02}:{seconds:02}"
    return value.isoformat(" ") if isinstance(value, datetime) else str(value)


def _repack(workbook: Path) -> Path:
    """A plain archive of the same parts, with the formulas marked. calamine refuses headers that others accept."""
    plain = workbook.with_name("plain")
    with zipfile.ZipFile(workbook) as given, zipfile.ZipFile(plain, "w") as target:
        names = [name for name in dict.fromkeys(given.namelist()) if "/media/" not in name]
        # XlsxWriter saves 0 for each result that it was not given, and asks the spreadsheet to calculate them.
        stale = any(
            re.search(rb"""fullCalcOnLoad=["'](1|true)""", given.read(name))
            for name in names
            if name.lower().endswith("workbook.xml")
        )
        for name in names:
            is_sheet = _is_sheet(name)
            zeros = _columns_of_zeros(_pieces(given, name)) if stale and is_sheet else set()
            with target.open(name, "w") as part:
                for piece in _pieces(given, name):
                    marks = is_sheet and _may_hold_formula(piece)
                    part.write(_FORMULA_CELL.sub(partial(_marked, zeros), piece) if marks else piece)
    return plain.replace(workbook)


def _pieces(archive: zipfile.ZipFile, name: str) -> Iterator[bytes]:
    """A part's bytes, never cut within a row. calamine would take a sheet in UTF-16 for an empty one."""
    with archive.open(name) as part:
        held = part.read(2)
        if name.endswith((".xml", ".rels")) and held in (b"\xff\xfe", b"\xfe\xff"):
            held = re.sub(r"^<\?xml.*?\?>", "", (held + part.read()).decode("utf-16")).encode()
        while block := part.read(2**22):
            held += block
            cut = max(held.rfind(b"</row>"), held.rfind(b":row>"), 0) if _is_sheet(name) else len(held)
            yield held[:cut]
            held = held[cut:]
        yield held


def _is_sheet(name: str) -> bool:
    return "sheet" in name.lower() and name.lower().endswith(".xml")


def _may_hold_formula(piece: bytes) -> bool:
    return b"<f" in piece or b":f" in piece


def _formula(cell: re.Match[bytes]) -> tuple[bytes, bytes, bytes | None]:
    """Its column, its row and its saved result. Only a result that is text can be empty."""
    place, result = _PLACE.search(cell[2]), _RESULT.search(cell[3])
    is_saved = result and (result[1] or re.search(rb"""\bt=["'](str|inlineStr)""", cell[2]))
    return place[1] if place else b"", place[2] if place else b"", result[1] if result and is_saved else None


def _columns_of_zeros(pieces: Iterator[bytes]) -> set[bytes]:
    """Those in which formulas give 0, and none gives another number."""
    zeros, others = set[bytes](), set[bytes]()
    for piece in filter(_may_hold_formula, pieces):
        for column, _, result in map(_formula, _FORMULA_CELL.finditer(piece)):
            if result and re.fullmatch(rb"-?\d[\d.eE+-]*", result):
                (zeros if result == b"0" else others).add(column)
    return zeros - others


def _marked(zeros: set[bytes], cell: re.Match[bytes]) -> bytes:
    column, row, result = _formula(cell)
    if result is not None and not (result == b"0" and column in zeros):
        return cell[0]
    place = f' r="{(column + row).decode()}"' if row else ""
    text = UNCALCULATED + (column + row).decode()
    x = cell[1].decode()  # the namespace's prefix
    return f'<{x}c{place} t="inlineStr"><{x}is><{x}t>{text}</{x}t></{x}is></{x}c>'.encode()


def _open(workbook: Path) -> Any:
    """The copy has no extension, so calamine goes by its content."""
    from python_calamine import CalamineError, CalamineWorkbook, PasswordError

    with workbook.open("rb") as stream:  # An old .xls may have an archive inside it.
        is_archive = stream.read(4) != b"\xd0\xcf\x11\xe0" and zipfile.is_zipfile(stream)
    try:
        return CalamineWorkbook.from_path(_repack(workbook) if is_archive else workbook)
    except CalamineError:
        for suffix in (".xlsx", ".xls", ".ods"):  # Only a format's own reader says that it needs a password.
            workbook.with_suffix(suffix).symlink_to(workbook)
            try:
                CalamineWorkbook.from_path(workbook.with_suffix(suffix))
            except CalamineError as error:
                if isinstance(error, PasswordError) or "limit exceeded" in str(error):
                    raise
        raise


def unpack(workbook: Path, sheet: str | None, most_cells: int, most_bytes: int) -> dict[str, Any]:
    """Write the named sheet, or else each visible one, beside the workbook. Empty rows are left out."""
    from python_calamine import SheetTypeEnum, SheetVisibleEnum

    book = _open(workbook)
    sheets = [each for each in book.sheets_metadata if each.typ == SheetTypeEnum.WorkSheet]
    if sheet is None:
        chosen = [each.name for each in sheets if each.visible == SheetVisibleEnum.Visible]
    else:
        chosen = [each.name for each in sheets if each.name.strip().casefold() == sheet.strip().casefold()]
    files = {}
    for at, name in enumerate(chosen):
        cells = book.get_sheet_by_name(name)
        if cells.start is None:
            continue
        most_cells -= cells.height * cells.width
        if most_cells < 0:
            raise MemoryError
        path = workbook.with_name(f"{at}.jsonl")
        with path.open("w", encoding="utf-8") as lines:
            for number, row in enumerate(cells.iter_rows(), 1):
                if row.count("") < len(row):
                    files[name] = str(path)
                    most_bytes -= lines.write(
                        json.dumps([number, list(map(_cell_text, row))], ensure_ascii=False) + "\n"
                    )
                    if most_bytes < 0:
                        raise MemoryError
        del cells
    return {"names": [each.name for each in sheets], "chosen": chosen, "files": files}


def main() -> None:
    from python_calamine import CalamineError, PasswordError

    order = json.load(sys.stdin)
    for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, order["memory"])):
        with suppress(ValueError):  # a lower limit is in force
            resource.setrlimit(limit, (most, most))
    try:
        json.dump(unpack(Path(order["workbook"]), order["sheet"], order["cells"], order["bytes"]), sys.stdout)
    except PasswordError:
        sys.exit(LOCKED)
    except MemoryError:
        sys.exit(TOO_LARGE)
    except (zipfile.BadZipFile, zlib.error, EOFError, UnicodeError, NotImplementedError):
        sys.exit(DAMAGED)
    except RuntimeError:  # zipfile's word for an encrypted part
        sys.exit(LOCKED)
    except CalamineError as error:
        sys.exit(TOO_LARGE if "limit exceeded" in str(error) else DAMAGED)
    except BaseException as error:
        if type(error).__name__ == "PanicException":  # Rust's, which cannot be imported
            sys.exit(DAMAGED)
        raise


if __name__ == "__main__":
    main()
