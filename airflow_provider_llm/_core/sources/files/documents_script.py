"""Extracts the text of one document after another, in a process of its own, since a library may crash or hang.

It is run as a script and imports nothing of this package, and each library only once a document needs it.
A line on standard input is an order. An empty line on standard output says that its result has been written.
"""

from __future__ import annotations

import ctypes
import io
import json
import math
import os
import re
import resource
import signal
import sys
import zipfile
from collections import Counter
from contextlib import closing, suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from typing import Any, NamedTuple

DAMAGED, LOCKED, TOO_LARGE, SCAN, XFA, UNKNOWN = "damaged", "locked", "too large", "scan", "xfa", "unknown"
BROKEN_MACHINE = 3

_HEADING_SCALE, _HEADING_CHARS = 1.15, 120
_PARAGRAPH_GAP = 1.6  # in font sizes, from one baseline to the next
_FULL_LINE_CHARS = 60
_PROSE_LINES = 10  # with as many objects as lines, such a page has no room for a drawing
_TABLE_RULES = 4
_OUTLINES = 200  # so many shapes on a page without text are letters that were turned into drawings
_DESCRIPTION_CHARS = 50_000  # more text than this is not just the descriptions of pictures
_MARGIN, _STAMP_CHARS = 0.12, 80
_DRAWS_TEXT = re.compile(r"\b(Tj|TJ|Do)\b")
# PDFium marks a hyphen at which it has joined two lines with U+0002 or U+FFFE.
_UNPRINTABLE = re.compile("[\0-\x08\x0b-\x1f\ufffe\uffff]")


class Refusal(Exception):
    """Its arguments are the reason and, for a scan, the pages."""


class Block(NamedTuple):
    """A paragraph or a heading."""

    lines: list[str]
    size: float

    @property
    def chars(self) -> int:
        return sum(map(len, self.lines))


def read_pdf(data: bytes) -> list[str]:
    """The text of each page."""
    import pypdfium2 as pdfium

    if b"%%EOF" not in data.rstrip(b"\0")[-4096:]:  # PDFium would give what is left of a file that is cut off
        raise Refusal(DAMAGED)
    try:
        document = pdfium.PdfDocument(data)
    except pdfium.PdfiumError as error:
        is_locked = error.err_code in (pdfium.raw.FPDF_ERR_PASSWORD, pdfium.raw.FPDF_ERR_SECURITY)
        raise Refusal(LOCKED if is_locked else DAMAGED) from None
    pages, tables, scans, fields = [], {}, [], {}
    with closing(document):
        if (form := document.get_formtype()) == pdfium.raw.FORMTYPE_XFA_FULL:
            raise Refusal(XFA)
        for at in range(len(document)):
            if form:  # what was filled in is not part of the page until then
                with closing(document[at]) as page:
                    fields[at] = _undrawn_fields(page)
                    pdfium.raw.FPDFPage_Flatten(page, pdfium.raw.FLAT_NORMALDISPLAY)
            with closing(document[at]) as page:
                text = page.get_textpage()
                pages.append(blocks := _blocks(text))
                chars, lines = sum(block.chars for block in blocks), sum(len(block.lines) for block in blocks)
                is_prose = lines >= _PROSE_LINES and pdfium.raw.FPDFPage_CountObjects(page) == lines
                shapes, pictured = (0, 0.0) if is_prose else _drawings(page)
                if _is_scan(page, text, chars, shapes, pictured):
                    scans.append(at + 1)
                elif shapes >= _TABLE_RULES and chars and not scans:
                    tables[at] = _with_tables(document, at, blocks)
    if scans:
        raise Refusal(SCAN, scans)
    sizes: Counter[float] = Counter()
    for blocks in pages:
        for block in blocks:
            sizes[block.size] += block.chars
    body = max(sizes, key=sizes.__getitem__, default=0)
    texts = (tables.get(at) or "\n\n".join(_markdown(b, body) for b in blocks) for at, blocks in enumerate(pages))
    return ["\n\n".join(filter(None, [text, *fields.get(at, ())])) for at, text in enumerate(texts)]


def _undrawn_fields(page: Any) -> list[str]:
    """A program that fills in a form often leaves it to the viewer to draw the values."""
    from pypdfium2 import raw

    def string(get: Any, *of: Any) -> str:
        buffer = ctypes.create_string_buffer(size := get(*of, None, 0))
        get(*of, ctypes.cast(buffer, ctypes.POINTER(raw.FPDF_WCHAR)), size)
        return buffer.raw.decode("utf-16-le", "replace").strip("\0 ")

    found = []
    for at in range(raw.FPDFPage_GetAnnotCount(page)):
        field = raw.FPDFPage_GetAnnot(page, at)
        name, value = (string(raw.FPDFAnnot_GetStringValue, field, key) for key in (b"T", b"V"))
        if (
            value
            and raw.FPDFAnnot_GetValueType(field, b"V") == raw.FPDF_OBJECT_STRING  # and not the state of a box
            and not raw.FPDFAnnot_GetFlags(field) & raw.FPDF_ANNOT_FLAG_HIDDEN
            and not _DRAWS_TEXT.search(string(raw.FPDFAnnot_GetAP, field, raw.FPDF_ANNOT_APPEARANCEMODE_NORMAL))
        ):
            found.append(f"{name}: {value}".removeprefix(": "))
        raw.FPDFPage_CloseAnnot(field)
    return found


def _blocks(text: Any) -> list[Block]:
    """A change of size or a gap starts a block. Asking for either is slow, so long lines run on without it."""
    from pypdfium2 import raw

    lines, matrix = text.get_text_range().split("\n"), raw.FS_MATRIX()
    # PDFium counts in units of UTF-16.
    starts = [0, *accumulate(len(line) if line.isascii() else len(line.encode("utf-16-le")) // 2 for line in lines)]
    full = max(_FULL_LINE_CHARS, 0.75 * max(map(len, lines)))

    @cache
    def look(at: int) -> tuple[float, float]:
        indent = len(lines[at]) - len(lines[at].lstrip())
        first = raw.FPDFText_GetCharIndexFromTextIndex(text.raw, starts[at] + at + indent)
        raw.FPDFText_GetMatrix(text.raw, first, matrix)
        return round(raw.FPDFText_GetFontSize(text.raw, first) * math.hypot(matrix.c, matrix.d), 1), matrix.f

    blocks: list[Block] = []
    before = 0
    for at, line in enumerate(lines):
        if not (words := line.strip()).isprintable():
            words = _UNPRINTABLE.sub("", words).strip()
        if not words:
            continue
        if not blocks:
            blocks.append(Block([], look(at)[0]))
        elif len(blocks[-1].lines) == 1 or len(line) < full or len(lines[before]) < full:
            (size, baseline), above = look(at), look(before)[1]
            if size != blocks[-1].size or abs(above - baseline) > _PARAGRAPH_GAP * size:
                blocks.append(Block([], size))
        blocks[-1].lines.append(words)
        before = at
    return blocks


def _markdown(block: Block, body: float) -> str:
    """A short block in larger type than the body's is a heading."""
    if block.size >= _HEADING_SCALE * body > 0 and block.chars <= _HEADING_CHARS:
        return " ".join(["#" if block.size >= 1.5 * body else "##", *block.lines])
    return "\n".join(block.lines)


def _drawings(page: Any, form: Any = None, scale: float = 1) -> tuple[int, float]:
    """How many strokes and shapes a page has, and the area of its pictures."""
    from pypdfium2 import raw

    count, item_of = (
        (raw.FPDFFormObj_CountObjects, raw.FPDFFormObj_GetObject)
        if form
        else (raw.FPDFPage_CountObjects, raw.FPDFPage_GetObject)
    )
    shapes, area, matrix, parent = 0, 0.0, raw.FS_MATRIX(), form or page.raw
    for at in range(count(parent)):
        kind = raw.FPDFPageObj_GetType(item := item_of(parent, at))
        if kind == raw.FPDF_PAGEOBJ_PATH:
            shapes += max(1, raw.FPDFPath_CountSegments(item) // 5)  # a rectangle has five
        elif kind in (raw.FPDF_PAGEOBJ_IMAGE, raw.FPDF_PAGEOBJ_FORM):
            raw.FPDFPageObj_GetMatrix(item, ctypes.byref(matrix))
            own = scale * abs(matrix.a * matrix.d - matrix.b * matrix.c)
            inner = (0, own) if kind == raw.FPDF_PAGEOBJ_IMAGE else _drawings(page, item, own)
            shapes, area = shapes + inner[0], area + inner[1]
    return shapes, area


def _is_scan(page: Any, text: Any, chars: int, shapes: int, pictured: float) -> bool:
    """A scan may bear a little real text, such as a page number, a scanner's footer or a watermark."""
    if not chars:  # A font that does not say which letters it draws gives only unprintable ones.
        return pictured > 0 or shapes >= _OUTLINES or bool(text.get_text_range().strip())
    if not pictured:
        return False
    left, bottom, right, top = page.get_bbox()
    share, margin = pictured / ((right - left) * (top - bottom)), _MARGIN * (top - bottom)
    if share >= 0.8 and chars < _STAMP_CHARS:
        return True
    return share >= 0.5 and not text.get_text_bounded(left, bottom + margin, right, top - margin).strip()


def _with_tables(document: Any, at: int, blocks: list[Block]) -> str | None:
    """anydoc finds tables, but it gives no page numbers, and refuses or leaves out some text that PDFium reads."""
    import anydoc

    with closing(type(document).new()) as alone:
        alone.import_pages(document, [at])
        alone.save(saved := io.BytesIO())
    try:
        markdown = anydoc.to_markdown_bytes(saved.getvalue(), "pdf", ocr="reject")
    except anydoc.ConvertError:
        return None
    if not re.search(r"^\| ?---", markdown, re.M):
        return None
    lost = Counter(filter(str.isalnum, "".join(line for block in blocks for line in block.lines))) - Counter(markdown)
    return None if lost else markdown.strip()


def read_office(data: bytes, most_unpacked: int) -> str:
    import anydoc

    if data.startswith(b"PK"):
        with zipfile.ZipFile(io.BytesIO(data)) as archive:
            if sum(member.file_size for member in archive.infolist()) > most_unpacked:
                raise Refusal(TOO_LARGE)
            if any(member.flag_bits & 1 for member in archive.infolist()):
                raise Refusal(LOCKED)
    elif data.startswith(b"{") and not data.rstrip(b"\0 \t\r\n").endswith(b"}"):  # RTF that is cut off
        raise Refusal(DAMAGED)
    # Office wraps a locked file in a container that tells nothing of its format.
    kind = anydoc.format_from_bytes(data) or ("docx" if "EncryptedPackage".encode("utf-16-le") in data else None)
    try:
        text = anydoc.to_markdown_bytes(data, kind, ocr="reject")  # "hosted" would upload the file
    except anydoc.EncryptedError:
        raise Refusal(LOCKED) from None
    except anydoc.ResourceLimitError:
        raise Refusal(TOO_LARGE) from None
    except anydoc.UnsupportedError:
        raise Refusal(UNKNOWN) from None
    if len(text := text.strip()) <= _DESCRIPTION_CHARS:
        document = anydoc.to_document(data, kind)
        if document.assets and (not text or all(map(_has_only_pictures, document.blocks))):
            raise Refusal(SCAN)
    return text


def _has_only_pictures(block: Any) -> bool:
    """The Markdown has a picture's description, and Office makes one up, or uses the file's name."""
    return block.content is not None and not any(part.content or (part.text or "").strip() for part in block.content)


def read_html(data: bytes) -> str:
    import html_to_markdown as html

    options = html.ConversionOptions(
        extract_metadata=False,
        compact_tables=True,
        inline_data_media="alt_text_only",
        exclude_selectors=["nav"],
        preprocessing=html.PreprocessingOptions(enabled=False),  # it drops forms, and some sites are one form
    )
    result = html.convert(data.decode(), options)
    if any(warning.kind == html.WarningKind.DEPTH_LIMIT_EXCEEDED for warning in result.warnings):
        raise Refusal(TOO_LARGE)
    return (result.content or "").strip()


def extract(order: dict[str, Any]) -> dict[str, Any]:
    try:
        data, kind = Path(order["document"]).read_bytes(), order["kind"]
        if kind == "pdf":
            pages = read_pdf(data)
        else:
            pages = [read_html(data) if kind == "html" else read_office(data, order["unpacked"])]
        if sum(len(page.encode()) + 6 for page in pages) > order["text"]:  # with what a page adds to its row
            raise Refusal(TOO_LARGE)
        return {"pages": [page.replace("\0", "") for page in pages]}
    except Refusal as refusal:
        return {"refusal": refusal.args}
    except MemoryError:
        return {"refusal": [TOO_LARGE]}
    except ImportError:
        sys.exit(BROKEN_MACHINE)
    except Exception:  # its words may quote the document
        return {"refusal": [DAMAGED]}


def main() -> None:
    replies = os.dup(1)
    os.dup2(2, 1)  # what a library prints is no reply
    signal.signal(signal.SIGALRM, signal.SIG_DFL)
    os.write(replies, b"\n")
    for order in map(json.loads, sys.stdin):
        for limit, most in ((resource.RLIMIT_CORE, 0), (resource.RLIMIT_DATA, order["memory"])):
            with suppress(ValueError):  # a lower limit is in force
                resource.setrlimit(limit, (most, most))
        signal.alarm(math.ceil(2 * order["seconds"]))  # in case the task is killed while a library hangs
        result = json.dumps(extract(order))
        signal.alarm(0)
        try:
            Path(order["result"]).write_text(result)
        except OSError:
            sys.exit(BROKEN_MACHINE)
        os.write(replies, b"\n")


if __name__ == "__main__":
    main()
