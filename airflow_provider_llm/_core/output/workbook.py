"""A workbook of one sheet. XlsxWriter makes all but the rows, which Arrow builds a column at a time."""

from __future__ import annotations

import io
import re
import shutil
import tempfile
import zipfile
from collections import Counter
from collections.abc import Iterator, Mapping
from decimal import Decimal
from itertools import chain
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.errors import needs_extra
from airflow_provider_llm._core.storage.tables import numbers
from airflow_provider_llm._core.storage.values import Column, text_values

CELL_UNITS = 32_767
_CUT_MARK = "…[cut]"
_DIGITS = 15
_FIRST_DAY = "1900-03-01"  # Excel's calendar is wrong before it
_DAYS_TO_1970 = 25_569
_TIME = r"^\d{4}-\d\d-\d\d(T[\d:]{8}(\.\d{3}000)?)?$"  # a cell has no zone, and no unit below a millisecond
_NOT_XML = "[\x00-\x08\x0b-\x1f\ufffe\uffff]"
# Spelt out as _x000D_ is, and so is an underscore that would pass for the start of that.
_SPELT_OUT = re.compile(f"{_NOT_XML}|_(?=x[0-9A-Fa-f]{{4}}(_|{_NOT_XML}))")
_ROWS_AT_ONCE = 2_000
_SHEET = "xl/worksheets/sheet1.xml"
_STYLES = {
    "header": {"bold": True},
    "integer": {"num_format": "0"},  # or twelve digits show as 1E+11
    "date": {"num_format": "yyyy-mm-dd"},
    "time": {"num_format": "yyyy-mm-dd hh:mm:ss"},
}


def xlsxwriter() -> Any:
    with needs_extra("excel"):
        import xlsxwriter
    return xlsxwriter


def too_long(column: Column) -> list[int]:
    """The places of the values that a cell cannot hold."""
    if pa.types.is_primitive(column.type) or (
        column.type == pa.string() and (pc.max(pc.binary_length(column)).as_py() or 0) <= CELL_UNITS
    ):
        return []
    return [place for place, text in enumerate(text_values(column)) if text and _fitted(text) is not text]


def write_workbook(file: Path, tables: Iterator[pa.Table]) -> Counter[str]:
    """Takes at least one table. Returns how many values of each column were cut."""
    names = (first := next(tables)).column_names
    frame, styles = _frame(len(names))
    letters = list(map(xlsxwriter().utility.xl_col_to_name, range(len(names))))
    cut, last = Counter[str](), 1

    def rows(number: int, columns: list[pa.Array], text_style: str = "") -> pa.Buffer:
        places, cells = numbers(number, len(columns[0])).cast(pa.string()), []
        for name, letter, column in zip(names, letters, columns, strict=True):
            kind, values, texts = _values(column, styles)
            if too := too_long(texts):
                cut[name] += len(too)
                texts = pa.array([text and _fitted(text) for text in texts.to_pylist()], pa.string())
            start, inline = f'<c r="{letter}', f'"{text_style} t="inlineStr"><is><t xml:space="preserve">'
            as_values = _joined(start, places, f'"{kind}><v>', values, "</v></c>")
            cells.append(pc.coalesce(as_values, _joined(start, places, inline, _escaped(texts), "</t></is></c>"), ""))
        lines = _joined('<row r="', places, '">', *cells, "</row>")
        return lines.buffers()[2][: pc.sum(pc.binary_length(lines)).as_py()]

    # The sheet begins with its size, so its rows wait on disk.
    with tempfile.TemporaryFile(dir=file.parent) as spill:
        spill.write(rows(1, [pa.array([name]) for name in names], styles["header"]))
        batches = (batch for table in chain([first], tables) for batch in table.to_batches(_ROWS_AT_ONCE))
        for batch in filter(len, batches):
            spill.write(rows(last + 1, batch.columns))
            last += len(batch)
        head, _, tail = re.split(rb"(?s)(?<=<sheetData>)(.*)(?=</sheetData>)", frame.read(_SHEET))
        head = re.sub(rb'(?<=<dimension ref=")[^"]+', f"A1:{letters[-1]}{last}".encode(), head)
        is_huge = 2 * spill.tell() > zipfile.ZIP64_LIMIT
        # Higher levels take twice as long, and save a sixth.
        with zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as book:
            for name in frame.namelist():
                if name != _SHEET:
                    book.writestr(name, frame.read(name))
            with book.open(_SHEET, "w", force_zip64=is_huge) as sheet:
                sheet.write(head)
                spill.seek(0)
                shutil.copyfileobj(spill, sheet)
                sheet.write(tail)
    return cut


def _frame(columns: int) -> tuple[zipfile.ZipFile, dict[str, str]]:
    """A workbook whose rows are to be replaced, and the attribute that gives a cell each style."""
    with xlsxwriter().Workbook(file := io.BytesIO(), {"in_memory": True}) as book:
        sheet = book.add_worksheet()
        sheet.freeze_panes(1, 0)
        sheet.set_column(0, columns - 1, 20)  # a date in a narrower column shows as ###
        for row, style in enumerate(_STYLES.values()):
            sheet.write_blank(row, 0, None, book.add_format(style))
    frame = zipfile.ZipFile(file)
    return frame, dict(zip(_STYLES, re.findall(r' s="\d+"', frame.read(_SHEET).decode()), strict=True))


def _values(column: pa.Array, styles: Mapping[str, str]) -> tuple[str, pa.Array, pa.Array]:
    """A cell's attributes, the values that keep their meaning in one of Excel's types, and the others as text."""
    type_, nothing = column.type, pa.nulls(len(column), pa.string())
    if pa.types.is_boolean(type_):
        return ' t="b"', column.cast(pa.int8()).cast(pa.string()), nothing
    if pa.types.is_integer(type_):
        kind, texts = styles["integer"], column.cast(pa.string())
        fits = pc.less(pc.abs(column.cast(pa.float64(), safe=False)), float(10**_DIGITS))
    elif pa.types.is_floating(type_):
        kind, texts, size = "", column.cast(pa.float64()).cast(pa.string()), pc.abs(column.cast(pa.float64()))
        fits = pc.or_(pc.equal(size, 0.0), pc.and_(pc.greater(size, 1e-307), pc.less(size, 1e307)))
    else:
        kind, texts = "", column if type_ == pa.string() else pa.array(text_values(column), pa.string())
        if pa.types.is_decimal(type_):
            fits = pa.array([bool(text) and _is_exact(text) for text in texts.to_pylist()], pa.bool_())
        elif pa.types.is_date(type_) or pa.types.is_timestamp(type_):
            fits = pc.and_(pc.match_substring_regex(texts, _TIME), pc.greater_equal(texts, _FIRST_DAY))
            micros = pc.if_else(fits, texts, nothing).cast(pa.timestamp("us")).cast(pa.int64())
            days = pc.add(pc.divide(micros.cast(pa.float64(), safe=False), 86_400e6), _DAYS_TO_1970)
            kind = styles["date" if pa.types.is_date(type_) else "time"]
            return kind, days.cast(pa.string()), pc.if_else(fits, nothing, texts)
        else:
            return kind, nothing, texts
    return kind, pc.if_else(fits, texts, nothing), pc.if_else(fits, nothing, texts)


def _is_exact(decimal: str) -> bool:
    return len(decimal.replace(".", "").strip("-0")) <= _DIGITS and abs(Decimal(decimal)) < 10**_DIGITS


def _escaped(texts: pa.Array) -> pa.Array:
    if pc.any(pc.match_substring_regex(texts, f"{_NOT_XML}|_x[0-9A-Fa-f]{{4}}")).as_py():
        spelt = (text and _SPELT_OUT.sub(lambda found: f"_x{ord(found[0]):04X}_", text) for text in texts.to_pylist())
        texts = pa.array(spelt, pa.string())
    for mark, entity in (("&", "&amp;"), ("<", "&lt;"), (">", "&gt;")):
        texts = pc.replace_substring(texts, mark, entity)
    return texts


def _joined(*parts: str | pa.Array) -> pa.Array:
    """Null where a part is."""
    return pc.binary_join_element_wise(*parts, "")


def _fitted(text: str) -> str:
    """Excel counts in UTF-16, where an emoji is two."""
    if 2 * len(text) <= CELL_UNITS or len(units := text[: CELL_UNITS + 1].encode("utf-16-le")) <= 2 * CELL_UNITS:
        return text
    return units[: 2 * (CELL_UNITS - len(_CUT_MARK))].decode("utf-16-le", "ignore") + _CUT_MARK
