"""Sheets of Excel workbooks."""

import gzip
import re
import struct
import sys
import zipfile
from datetime import date, datetime

import pytest
import xlsxwriter

TABLE = [["id", "text"], [1, "a"], [2, "b"]]
ROWS = [{"id": "1", "text": "a"}, {"id": "2", "text": "b"}]


@pytest.fixture
def workbook(tmp_path):
    def workbook(hidden=(), corner=(0, 0), stray=None, **sheets):
        path = tmp_path / "book.xlsx"
        with xlsxwriter.Workbook(path, {"strings_to_formulas": False, "default_date_format": "d/m/yy"}) as book:
            for name, rows in sheets.items():
                sheet = book.add_worksheet(name)
                for at, row in enumerate(rows):
                    sheet.write_row(corner[0] + at, corner[1], row)
                if stray:
                    sheet.write(*stray, "SECRET")
                if name in hidden:
                    sheet.hide()
        return path

    return workbook


def test_every_cell_becomes_the_text_that_was_meant(workbook, read):
    cells = {"007": "007", "=1+1": "=1+1", " a\nb ": " a\nb ", "NA": "NA", 12: "12", 0.1 + 0.2: "0.3", True: "TRUE"}
    cells |= {
        10**14: "100000000000000",
        date(2026, 3, 1): "2026-03-01",
        datetime.fromisoformat("2026-03-01T09:00"): "2026-03-01 09:00:00",
    }
    rows = read(workbook(Data=[["text"], *([cell] for cell in cells)]), ["text"])
    assert [row["text"] for row in rows] == list(cells.values())


def test_titles_empty_rows_and_footers_are_treated_as_in_csv(workbook, read, caplog):
    rows = [["SECRET", None, None, "March"], [], ["ID", "Text"], [1, "a"], [], [2, "b"], [], ["Made by SECRET"]]
    assert read(workbook(corner=(2, 3), Data=rows), ["text"]) == [{"ID": "1", "Text": "a"}, {"ID": "2", "Text": "b"}]
    assert "above the header on line 5" in caplog.text
    assert "skipped line 10, a footer" in caplog.text
    assert "SECRET" not in caplog.text


def test_the_header_line_is_the_row_number_that_the_sheet_shows(workbook, read):
    assert read(workbook(corner=(1, 0), Data=[["two\nlines", "x"], *TABLE]), header_line=3) == ROWS


def test_the_only_visible_sheet_with_the_columns_is_read(workbook, read):
    assert read(workbook(hidden=["Old"], Notes=[["About"]], Empty=[], Old=TABLE[:2], Data=TABLE), ["text"]) == ROWS


def test_several_sheets_that_fit_need_a_name(workbook, read, refusal):
    path = workbook(**{"2025": TABLE[:2], "2026": TABLE})
    assert 'source_options={"sheet": "2025"}' in refusal(path, ["text"])
    assert read(path, ["text"], sheet=2026) == ROWS
    assert "Its sheets are: '2025', '2026'" in refusal(path, sheet="2027")
    assert "No sheet" in refusal(path, ["body"])


def test_a_folder_of_workbooks_with_one_open_in_excel(workbook, put, read, tmp_path):
    workbook(Data=TABLE)
    put("~$book.xlsx", "lock")
    assert read(tmp_path, ["text"]) == ROWS


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux holds a process to its memory limit")
@pytest.mark.parametrize("stray", [(1_048_575, 16_383), (1_048_575, 20)])
def test_a_far_cell_is_refused(workbook, refusal, stray):
    assert "20,000,000 cells" in refusal(workbook(stray=stray, Data=TABLE))


def test_a_small_workbook_that_unpacks_to_much_is_refused(workbook, refusal):
    path = workbook(Data=TABLE)
    with zipfile.ZipFile(path, "a", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("xl/worksheets/sheet2.xml", b" " * 33 * 2**20)
    assert "limit of 32 MB" in refusal(path)


def test_what_is_no_workbook(workbook, put, refusal):
    assert "damaged" in refusal(put("cut.xlsx", workbook(Data=TABLE).read_bytes()[:900]))
    assert "holds text, and is not a workbook" in refusal(put("text.xls", "id,text\n1,SECRET\n"))
    assert "in the pdf format" in refusal(put("print.xlsx", "%PDF-1.7 SECRET"))


def test_the_extra_is_named(workbook, refusal, monkeypatch):
    monkeypatch.setitem(sys.modules, "python_calamine", None)
    assert "[excel]" in refusal(workbook(Data=TABLE))


def rewritten(path, change=lambda data: data, extra=b""):
    with zipfile.ZipFile(path) as archive:
        parts = {name: archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, data in parts.items():
            member = zipfile.ZipInfo(name)
            member.extra = extra
            archive.writestr(member, change(data))
    return path


@pytest.fixture
def formulas(tmp_path):
    """A title that is a formula, and below the header a formula for each result. With None, XlsxWriter saves 0."""

    def formulas(*results):
        with xlsxwriter.Workbook(tmp_path / "book.xlsx") as book:
            sheet = book.add_worksheet("Data")
            sheet.write_formula("D1", "=TODAY()")
            sheet.write_row("A3", ["id", "text"])
            for row, result in enumerate(results, 3):
                sheet.write(row, 0, row)
                sheet.write_formula(row, 1, '="SECRET"', None, *([] if result is None else [result]))
        return tmp_path / "book.xlsx"

    return formulas


@pytest.mark.parametrize("saved", [b"<v>0</v>", b"<v></v>", b"<v />", b""])
@pytest.mark.parametrize("needed", ["text", "id"])
def test_formulas_that_were_never_calculated_are_named(formulas, refusal, saved, needed):
    path = rewritten(formulas("a", None, None), lambda data: data.replace(b"</f><v>0</v>", b"</f>" + saved))
    assert "column 'text' has formulas that were never calculated, as in B5, B6." in refusal(path, [needed])


def test_formulas_are_found_behind_a_namespace_prefix(formulas, refusal):
    def prefixed(data):
        return re.sub(rb"<(/?)(?=\w)", rb"<\1x:", data).replace(b"xmlns=", b"xmlns:x=") if b"<row" in data else data

    assert "as in B4." in refusal(rewritten(formulas(None), prefixed), ["text"])


def test_saved_results_are_read(formulas, read):
    def texts(path, **options):
        return [row["text"] for row in read(path, ["text"], **options)]

    def as_excel_saves(data):
        return data.replace(b' fullCalcOnLoad="1"', b"").replace(b"<v>empty</v>", b"<v></v>")

    assert texts(formulas(0, 2)) == ["0", "2"]
    assert texts(formulas("a", None), footer_rows=1) == ["a"]
    assert texts(rewritten(formulas(0, "empty"), as_excel_saves)) == ["0", ""]


@pytest.mark.parametrize(("name", "options"), [("a.xls", {}), ("a.xls", {"format": "xlsx"}), ("a.ods", {})])
def test_a_workbook_is_known_by_its_content(workbook, put, read, name, options):
    assert read(put(name, workbook(Data=TABLE).read_bytes()), **options) == ROWS


def test_archives_that_other_readers_accept(workbook, put, read):
    def in_utf16(data):
        return data.decode().replace("UTF-8", "UTF-16").encode("utf-16")

    data = workbook(Data=TABLE).read_bytes()
    assert read(put("two_times.xlsx", data[:10] + b"\x11\x22" + data[12:])) == ROWS
    assert read(put("packed.xlsx.gz", gzip.compress(data))) == ROWS
    assert read(rewritten(workbook(Data=TABLE), extra=struct.pack("<HHBII", 0x5455, 9, 1, 1, 2))) == ROWS
    assert read(rewritten(workbook(Data=TABLE), in_utf16)) == ROWS


@pytest.mark.parametrize("name", ["a.csv", "a.jsonl", "a.parquet"])
def test_a_workbook_under_another_formats_name(workbook, put, refusal, name):
    assert '{"format": "xlsx"}' in refusal(put(name, workbook(Data=TABLE).read_bytes()))


def test_a_password_is_named(tmp_path, refusal):
    with zipfile.ZipFile(tmp_path / "locked.xls", "w") as archive:
        archive.writestr("mimetype", "application/vnd.oasis.opendocument.spreadsheet")
        archive.writestr("META-INF/manifest.xml", "<manifest:file-entry><manifest:encryption-data/>")
    assert "password" in refusal("locked.xls")
