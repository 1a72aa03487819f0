"""Small documents of each format, written without the libraries that read them."""

import io
import zipfile

PICTURE = "q {} 0 0 {} 0 0 cm BI /W 1 /H 1 /CS /G /BPC 8 /F /AHx ID 80> EI Q\n"
SCAN = PICTURE.format(612, 792)


def text(*lines, size=10, x=72, y=650):
    """What draws these lines on a PDF's page."""
    return f"BT /F {size} Tf {1.2 * size} TL {x} {y} Td " + " ".join(f"({line}) Tj T*" for line in lines) + " ET\n"


def pdf(*pages, trailer="", catalog="", page_entries="", more=()):
    """`more` are further objects, which are numbered after the pages."""
    kids = " ".join(f"{4 + 2 * at} 0 R" for at in range(len(pages)))
    objects = [
        f"<< /Type /Catalog /Pages 2 0 R {catalog} >>",
        f"<< /Type /Pages /Kids [{kids}] /Count {len(pages)} >>",
        "<< /Type /Font /Subtype /Type1 /BaseFont /Helvetica /Encoding /WinAnsiEncoding >>",
    ]
    for at, page in enumerate(pages):
        own = f"/Resources << /Font << /F 3 0 R >> >> /Contents {5 + 2 * at} 0 R"
        objects.append(f"<< /Type /Page /Parent 2 0 R /MediaBox [0 0 612 792] {own} {page_entries} >>")
        objects.append(f"<< /Length {len(page)} >>\nstream\n{page}\nendstream")
    objects += more
    body, index = "%PDF-1.4\n", f"xref\n0 {len(objects) + 1}\n0000000000 65535 f \n"
    for number, content in enumerate(objects, 1):
        index += f"{len(body):010} 00000 n \n"
        body += f"{number} 0 obj\n{content}\nendobj\n"
    end = f"trailer\n<< /Size {len(objects) + 1} /Root 1 0 R {trailer} >>\nstartxref\n{len(body)}\n%%EOF\n"
    return (body + index + end).encode("cp1252")


def zipped(parts):
    with zipfile.ZipFile(content := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for name, part in parts.items():
            archive.writestr(zipfile.ZipInfo(name), part, zipfile.ZIP_DEFLATED)
    return content.getvalue()


_OOXML = "http://schemas.openxmlformats.org"


def _link(kind, target):
    return (
        f'<Relationships xmlns="{_OOXML}/package/2006/relationships"><Relationship Id="r" '
        f'Type="{_OOXML}/officeDocument/2006/relationships/{kind}" Target="{target}"/></Relationships>'
    )


def docx(*paragraphs, heading=None, table=(), picture=None):
    def paragraph(words, style=""):
        return f"<w:p>{style}<w:r><w:t>{words}</w:t></w:r></w:p>"

    body = paragraph(heading, '<w:pPr><w:outlineLvl w:val="0"/></w:pPr>') if heading else ""
    body += "".join(map(paragraph, paragraphs))
    rows = "".join("<w:tr>" + "".join(f"<w:tc>{paragraph(cell)}</w:tc>" for cell in row) + "</w:tr>" for row in table)
    body += rows and f"<w:tbl>{rows}</w:tbl>"
    parts = {"_rels/.rels": _link("officeDocument", "word/document.xml")}
    if picture:  # its description
        body += (
            f'<w:p><w:r><w:drawing xmlns:wp="{_OOXML}/drawingml/2006/wordprocessingDrawing"><wp:inline>'
            f'<wp:docPr id="1" descr="{picture}"/><a:blip xmlns:a="{_OOXML}/drawingml/2006/main" r:embed="r" '
            f'xmlns:r="{_OOXML}/officeDocument/2006/relationships"/></wp:inline></w:drawing></w:r></w:p>'
        )
        parts |= {"word/_rels/document.xml.rels": _link("image", "a.png"), "word/a.png": b"\x89PNG\r\n\x1a\n"}
    document = f'<w:document xmlns:w="{_OOXML}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>'
    return zipped(parts | {"word/document.xml": document})


def pptx(words):
    names = (
        f'xmlns:p="{_OOXML}/presentationml/2006/main" xmlns:a="{_OOXML}/drawingml/2006/main" '
        f'xmlns:r="{_OOXML}/officeDocument/2006/relationships"'
    )
    shape = f"<p:sp><p:txBody><a:p><a:r><a:t>{words}</a:t></a:r></a:p></p:txBody></p:sp>"
    slides = '<p:sldIdLst><p:sldId id="256" r:id="r"/></p:sldIdLst>'
    return zipped(
        {
            "_rels/.rels": _link("officeDocument", "ppt/presentation.xml"),
            "ppt/presentation.xml": f"<p:presentation {names}>{slides}</p:presentation>",
            "ppt/_rels/presentation.xml.rels": _link("slide", "slides/slide1.xml"),
            "ppt/slides/slide1.xml": f"<p:sld {names}><p:cSld><p:spTree>{shape}</p:spTree></p:cSld></p:sld>",
        }
    )


def odt(words):
    names = " ".join(f'xmlns:{name}="urn:oasis:names:tc:opendocument:xmlns:{name}:1.0"' for name in ("office", "text"))
    body = f"<office:body><office:text><text:p>{words}</text:p></office:text></office:body>"
    content = f"<office:document-content {names}>{body}</office:document-content>"
    return zipped({"mimetype": "application/vnd.oasis.opendocument.text", "content.xml": content})


def epub(words):
    return zipped(
        {
            "mimetype": "application/epub+zip",
            "META-INF/container.xml": '<container xmlns="urn:oasis:names:tc:opendocument:xmlns:container">'
            '<rootfiles><rootfile full-path="book.opf"/></rootfiles></container>',
            "book.opf": '<package xmlns="http://www.idpf.org/2007/opf"><manifest><item id="a" href="a.xhtml" '
            'media-type="application/xhtml+xml"/></manifest><spine><itemref idref="a"/></spine></package>',
            "a.xhtml": f'<html xmlns="http://www.w3.org/1999/xhtml"><body><p>{words}</p></body></html>',
        }
    )
