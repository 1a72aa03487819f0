"""The text of PDF, Office and HTML files."""

import gzip
import multiprocessing
import re
from pathlib import Path

import psutil
import pytest

from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.files import documents
from tests.documents import PICTURE, SCAN, docx, epub, odt, pdf, pptx, text, zipped

WORDS = "Café au lait"
PAGE = text("SECRET terms")
LOCK = f"/Encrypt << /Filter /Standard /V 1 /R 2 /P -4 /O <{'ab' * 32}> /U <{'cd' * 32}> >> /ID [<00> <00>]"


@pytest.fixture
def outcomes(put, opened):
    """Each file's text, or why it has none."""

    def outcomes(files, **options):
        for name, content in files.items():
            put(f"d/{name}", content)
        found = {}
        for table, faults in opened("d", ["text"], format="documents", **options).batches():
            (row,) = table.to_pylist()
            assert (row["text"] is None) == bool(faults)
            assert "SECRET" not in faults.get(0, "")
            found[Path(row["path"]).name] = faults.get(0, row["text"])
        return found

    return outcomes


@pytest.fixture
def html_library(tmp_path, monkeypatch):
    """Puts in the library's place one that runs the document as Python, and notes each call."""
    (folder := tmp_path / "library").mkdir()
    (folder / "html_to_markdown.py").write_text(
        "import os, time, types\n"
        "ConversionOptions = PreprocessingOptions = dict\n"
        "def convert(code, options):\n"
        f"    with open({str(folder / 'calls')!r}, 'a') as calls: print(os.getpid(), file=calls)\n"
        "    return types.SimpleNamespace(content=str(eval(code)), warnings=[])\n"
    )
    monkeypatch.syspath_prepend(folder)
    return lambda: list(map(int, (folder / "calls").read_text().split()))


def test_every_format_gives_its_text(outcomes):
    page = "<html><head>{}<style>p {{}}</style></head><body><nav>Home</nav><script>x()</script><form><p>{}</p></form>"
    files = {
        "a.pdf": pdf(text(WORDS)),
        "b.PDF.gz": gzip.compress(pdf(text(WORDS))),
        "pdf": pdf(text(WORDS)),
        "a.docx": docx(WORDS),
        "misnamed.pdf": docx(WORDS),
        "a.pptx": pptx(WORDS),
        "a.odt": odt(WORDS),
        "a.epub": epub(WORDS),
        "rtf.doc": r"{\rtf1\ansi Caf\'e9 au lait\par}",
        "a.html": page.format("", WORDS),
        "html.doc": page.format("", WORDS),
        "latin.htm": page.format('<meta charset="ISO-8859-1">', WORDS).encode("cp1252"),
        "wide.html": page.format("", WORDS).encode("utf-16"),
        "saved.aspx": "<!-- saved from url=(0014)about:internet -->\n" + page.format("", WORDS),
        "a.jsp": page.format("", WORDS),
        "a.txt": "\ufeff" + WORDS,
        "wide.txt": WORDS.encode("utf-16"),
    }
    assert outcomes(files) == dict.fromkeys(files, WORDS)


@pytest.mark.parametrize("encoding", ["cp1252", "utf-32"])
def test_a_byte_order_mark_comes_before_the_folders_encoding(outcomes, encoding):
    files = {f"{name}.txt": WORDS.encode(name) for name in (encoding, "utf-8-sig", "utf-16")}
    assert outcomes(files, encoding=encoding) == dict.fromkeys(files, WORDS)


def test_a_page_may_hold_what_windows_added_to_its_encoding(outcomes):
    pages = {"Shift_JIS": ("日本①", "cp932"), "gb2312": ("朱镕基", "gbk"), "euc-kr": ("똠방", "cp949")}
    files = {f"{name}.html": f'<meta charset="{name}"><p>{words}'.encode(real) for name, (words, real) in pages.items()}
    assert outcomes(files) == {f"{name}.html": words for name, (words, _) in pages.items()}


def test_what_office_keeps_beside_an_open_file_is_no_document(outcomes):
    files = {"a.docx": docx("New"), "~$a.docx": b"\5alice\0", "~WRL0001.tmp": docx("Old"), ".~lock.a.docx#": "alice"}
    assert outcomes(files) == {"a.docx": "New"}


def test_the_description_of_a_picture_does_not_pass_for_the_text_of_a_scan(outcomes):
    picture = "A close-up of a document"
    found = outcomes({"scan.docx": docx(" ", picture=picture), "letter.docx": docx("Dear Ada", picture=picture)})
    assert "only pictures" in found["scan.docx"]
    assert found["letter.docx"] == f"Dear Ada\n\n{picture}"


def test_headings_and_tables_are_markdown(outcomes):
    rows = [("Item", "Price", "Stock"), ("Tea", "3", "10"), ("Milk", "2", "20"), ("Rice", "4", "30")]
    cells = "".join(
        text(cell, x=80 + 100 * x, y=586 - 20 * y) + f"{72 + 100 * x} {580 - 20 * y} 100 20 re S\n"
        for y, row in enumerate(rows)
        for x, cell in enumerate(row)
    )
    html = "".join("<tr>" + "".join(f"<td>{cell}</td>" for cell in row) + "</tr>" for row in rows)
    files = {
        "a.pdf": pdf(text("Prices", size=20, y=700) + text("They hold for a year."), cells),
        "a.docx": docx("They hold for a year.", heading="Prices", table=rows),
        "a.html": f"<h1>Prices</h1><p>They hold for a year.</p><table>{html}</table>",
    }
    for found in outcomes(files).values():
        assert found.startswith("# Prices\n\nThey hold for a year.\n\n")
        assert re.search(r"\| ?Milk ?\| ?2 ?\| ?20 ?\|", found)


def test_a_pdf_keeps_its_lines_and_paragraphs(outcomes):
    long = ["Déjà vu, and more words " * 3 + str(number) for number in range(4)]
    page = text("A title of", "two lines", size=13, y=700) + text(*long, "End.") + text(*long, y=560)
    assert outcomes({"a.pdf": pdf(page)})["a.pdf"].split("\n") == [
        "## A title of two lines",
        "",
        *long,
        "End.",
        "",
        *long,
    ]


@pytest.mark.parametrize(
    ("entries", "value", "words"),
    [
        ("/V (Ada) /F 4 /AP << /N 7 0 R >>", text("Ada", x=2, y=5), ["Ada"]),
        ("/V (Ada) /F 4 /AP << /N 7 0 R >>", "/Tx BMC EMC", ["name:", "Ada"]),
        ("/V <FEFF674E>", "", ["name:", "李"]),
        ("/V (Ada) /F 2", "", []),
        ("/V /Off", "", []),
        ("/V ()", "", []),
    ],
    ids=["drawn", "drawn while empty", "not drawn", "hidden", "box", "empty"],
)
def test_a_form_has_what_was_filled_in(outcomes, entries, value, words):
    field = f"<< /Subtype /Widget /FT /Tx /T (name) /Rect [120 645 220 665] {entries} >>"
    look = f"<< /Subtype /Form /BBox [0 0 100 20] /Resources << /Font << /F 3 0 R >> >> /Length {len(value)} >>"
    form = pdf(
        text("Name:"),
        catalog="/AcroForm << /Fields [6 0 R] >>",
        page_entries="/Annots [6 0 R]",
        more=[field, f"{look}\nstream\n{value}\nendstream"],
    )
    assert outcomes({"a.pdf": form})["a.pdf"].split() == ["Name:", *words]


def test_a_bad_document_costs_its_own_row_and_says_why(outcomes, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_BYTES", 100_000)
    cases = {
        "scan.pdf": (pdf(SCAN), "page 1 is a scan.*file_columns"),
        "part.pdf": (pdf(PAGE, SCAN, PAGE, PICTURE.format(200, 200)), "pages 2, 4 are scans.*file_columns"),
        "footer.pdf": (pdf(PAGE, SCAN + text("Scanned for you", "x" * 80, y=30)), "page 2 is a scan"),
        "watermark.pdf": (pdf(PAGE, SCAN + text("COPY", y=400)), "page 2 is a scan"),
        "outlines.pdf": (pdf("9 9 2 2 re f\n" * 300), "page 1 is a scan"),
        "xfa.pdf": (pdf(PAGE, catalog="/NeedsRendering true /AcroForm << /XFA [] >>"), "XFA form"),
        "hollow.odt": (zipped({"a.txt": "SECRET"}), "damaged"),
        "photo.png": (b"\x89PNG\r\n\x1a\n" + bytes(50), "file_columns"),
        "locked.pdf": (pdf(PAGE, trailer=LOCK), "password"),
        "cut.pdf": (pdf(PAGE, PAGE)[:-300], "damaged"),
        "empty.pdf": (b"", "damaged"),
        "login.pdf": ("<html>SECRET</html>", "damaged"),
        "cut.docx": (docx("SECRET")[:-40], "damaged"),
        "text.docx": ("SECRET", "damaged"),
        "cut.rtf": (r"{\rtf1 SECRET", "damaged"),
        "cut.pdf.gz": (gzip.compress(pdf(PAGE))[:-20], "gzip"),
        "archive.zip": (zipped({"a.txt": "SECRET"}), "Unpack it"),
        "bomb.docx": (docx("a" * 200_000), "too large"),
        "bomb.txt.gz": (gzip.compress(b"a" * 200_000), "too large"),
        "deep.html": ("<div>" * 5000 + "SECRET", "nested"),
        "latin.txt": (b"SECRET\xe9", '"documents", "encoding"'),
        "whole.pdf": (pdf(text("One") + PICTURE.format(90, 90), "", text("Three")), "^One\n\nThree$"),
        "recognised.pdf": (pdf(SCAN + text("word " * 20)), "^word word"),
    }
    found = outcomes({name: content for name, (content, _) in cases.items()})
    assert {name: found[name] for name, (_, pattern) in cases.items() if not re.search(pattern, found[name])} == {}


def test_a_chunk_lies_on_one_page_and_an_edit_moves_no_other(put, read):
    def chunks(first):
        put("d/a.pdf", pdf(text(first), "", text("Three is here.", "It goes on.")))
        rows = read("d", ["text", "page"], format="documents", split={"max_chars": 20})
        return [(row["chunk"], row["page"], row["text"]) for row in rows]

    put("d/b.docx", docx("Word"))
    put("d/c.pdf", pdf(SCAN))
    put("d/d.pdf", pdf(""))
    rest = [(2, 3, "Three is here."), (3, 3, "It goes on."), (1, None, "Word"), (1, None, None), (1, None, "")]
    assert chunks("One") == [(1, 1, "One"), *rest]
    assert chunks("One is longer now") == [(1, 1, "One is longer now"), *rest]
    assert list(read("d", format="documents")[0]) == ["path", "text"]


@pytest.mark.parametrize("content", [pdf(PAGE), docx("SECRET")], ids=["pdf", "docx"])
def test_files_names_documents(put, opened, content):
    (batch,) = opened(put("a", content), ["text"], format="files").batches()
    assert '{"format": "documents"}' in batch.faults[0]


@pytest.mark.parametrize(
    ("code", "reason"),
    [("os.abort()", "crashed"), ("bytearray(2**31)", "1 GB of memory"), ("1 / 0", "damaged")],
)
def test_a_library_that_fails_costs_one_row(outcomes, html_library, code, reason):
    found = outcomes({"a.html": "print('noise', flush=True) or 1", "b.html": code, "c.html": "3"})
    assert (found["a.html"], found["c.html"]) == ("1", "3")
    assert reason in found["b.html"]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_library_that_hangs_costs_one_row(outcomes, html_library, monkeypatch):
    monkeypatch.setattr(limits, "DOCUMENT_SECONDS", 2)
    found = outcomes({"a.html": "time.sleep(600)", "b.html": "2"})
    assert ("took longer" in found["a.html"], found["b.html"]) == (True, "2")
    assert not psutil.pid_exists(html_library()[0])


def test_one_process_extracts_each_document_once_and_ends_with_the_source(put, read, html_library):
    for number in range(3):
        put(f"d/{number}.html", str(number))
    assert read("d", format="documents") == read("d", format="documents")
    assert html_library() == [html_library()[0]] * 3
    assert not psutil.pid_exists(html_library()[0])


def test_a_daemon_process_can_read_documents(outcomes):
    ours, theirs = multiprocessing.Pipe()
    task = multiprocessing.get_context("fork").Process(
        target=lambda: theirs.send(outcomes({"a.docx": docx(WORDS)})), daemon=True
    )
    task.start()
    theirs.close()
    assert ours.recv() == {"a.docx": WORDS}
    task.join()


def test_a_broken_installation_fails_the_task_and_not_the_rows(outcomes, html_library, monkeypatch):
    with pytest.raises(LLMError, match="cannot run"):
        outcomes({"a.html": "__import__('no_such_module')"})
    monkeypatch.setattr(documents, "LIBRARIES", ["no-such-library"])
    with pytest.raises(InputError, match=r"airflow-provider-llm\[documents\]"):
        outcomes({})
