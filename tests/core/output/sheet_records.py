"""CSV files and workbooks, read back as records."""

import csv

from python_calamine import CalamineWorkbook


def read_sheet(file):
    if file.suffix == ".xlsx":
        return CalamineWorkbook.from_path(file).get_sheet_by_index(0).to_python()
    with file.open(newline="", encoding="utf-8") as stream:
        return list(csv.reader(stream))


def records(file):
    header, *rows = read_sheet(file)
    return [dict(zip(header, row, strict=True)) for row in rows]
