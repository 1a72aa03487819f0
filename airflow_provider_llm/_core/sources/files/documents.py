"""A row for each PDF, Office, HTML or text file, with the text that a library extracts from it."""

from __future__ import annotations

import codecs
import hashlib
import io
import json
import os
import re
import selectors
import subprocess
import sys
import tempfile
import weakref
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path
from typing import Any

from airflow_provider_llm._core.contract.errors import LLMError, needs_extra
from airflow_provider_llm._core.sources import limits
from airflow_provider_llm._core.sources.files import documents_script as script
from airflow_provider_llm._core.sources.files.discovery import extension
from airflow_provider_llm._core.sources.files.text import (
    ATTACH,
    BAD_GZIP,
    GZIP_ERRORS,
    TEXT_BYTES,
    NoText,
    Text,
    container_of,
    decoded,
)
from airflow_provider_llm._core.storage.locations import Location

LIBRARIES = ("pypdfium2", "firecrawl-anydoc", "html-to-markdown", "semantic-text-splitter")

_OFFICE = ("doc", "docx", "docm", "ppt", "pptx", "pptm", "odt", "odp", "rtf", "epub")
_SERVED = ("", "doc", "php", "asp", "aspx", "jsp", "cfm", "cgi", "shtml")  # endings under which pages are saved
_HTML_START = re.compile(rb"(\xef\xbb\xbf)?\s*(<(\?xml|!--)[^>]*>\s*)*<(!doctype\s+html|html)[\s>]", re.I)
_CHARSET = re.compile(rb"<(?:meta\s[^>]*charset|\?xml\s[^>]*encoding)\s*=\s*[\"']?([\w-]+)", re.I)
# Pages that declare these hold the characters that Windows added, too. A few others differ, so each is tried first.
_WIDER = {"gb2312": "gb18030", "shift_jis": "cp932", "euc_kr": "cp949"}
_HEAD_BYTES = 4096
_MOST_PAGES_NAMED = 10
_BLOCK = 2**20
_TUNING = {
    "RUST_BACKTRACE": "0",
    "RAYON_NUM_THREADS": "1",  # each thread's stack would count against the limit on memory
    "MALLOC_TOP_PAD_": str(16 * 2**20),  # or glibc returns each page's memory, and fetches it again for the next
}

_SLOW, _CRASHED = "slow", "crashed"
_SAVE_AGAIN = "Open it and save it again"
_REASONS = {
    script.DAMAGED: f"the file is cut off or damaged. {_SAVE_AGAIN}",
    script.LOCKED: "the file is protected by a password. Save a copy without one",
    script.UNKNOWN: "the file is an archive, or another format that is not read. Unpack it, or save it as PDF",
    script.XFA: "the file is an XFA form, which only Adobe's programs show. Print it to a new PDF",
    script.SCAN: f"the file has only pictures, and no text. {ATTACH}",
    script.TOO_LARGE: (
        f"the file is too large or too deeply nested. The limits are {limits.DOCUMENT_BYTES >> 20} MB unpacked, "
        f"{limits.ROW_BYTES >> 20} MB of text and {limits.DOCUMENT_MEMORY >> 30} GB of memory. Divide it"
    ),
    _SLOW: f"reading the file took longer than the limit of {limits.DOCUMENT_SECONDS} seconds. Divide it",
    _CRASHED: (
        f"the library crashed on the file, which is damaged or needs more than the limit of "
        f"{limits.DOCUMENT_MEMORY >> 30} GB of memory. {_SAVE_AGAIN}, or divide it"
    ),
}


def library_versions() -> dict[str, str]:
    """Of all that shapes a document's text or its chunks."""
    with needs_extra("documents"):
        return {name: version(name) for name in LIBRARIES}


class Extractor:
    """Keeps each result in `scratch` under the hash of its content, so a second reading extracts nothing."""

    def __init__(self, scratch: Path, encoding: str) -> None:
        library_versions()
        self._folder, self._encoding, self._worker = scratch / "documents", encoding, _Worker()

    def __call__(self, file: Location) -> Text:
        data = _content(file)
        kind = _kind(data[:_HEAD_BYTES], extension(file))
        if kind in ("text", "html"):
            text = _text(data, _declared_encoding(data[:_HEAD_BYTES], kind) or self._encoding)
            if kind == "text":
                return Text(text)
            data = text.encode()
        found = self._extracted(data, kind)
        if found.get("refusal") == [script.UNKNOWN] and extension(file) in _OFFICE:
            raise NoText(_REASONS[script.DAMAGED])
        if "refusal" in found:
            raise NoText(_reason(*found["refusal"]))
        pages = found["pages"]
        if kind != "pdf":
            return Text(pages[0])
        pages = [page and page + "\n\n" for page in pages]
        return Text("".join(pages).rstrip(), list(map(len, pages)))

    def _extracted(self, data: bytes, kind: str) -> dict[str, Any]:
        result = self._folder / f"{hashlib.sha256(data).hexdigest()}.{kind}.json"
        if not result.exists():
            self._folder.mkdir(parents=True, exist_ok=True)
            with tempfile.NamedTemporaryFile(dir=self._folder) as copy:
                copy.write(data)
                copy.flush()
                if failure := self._worker.run({"document": copy.name, "kind": kind, "result": str(result)}):
                    result.write_text(json.dumps({"refusal": [failure]}))
        return json.loads(result.read_bytes())


def _content(file: Location) -> bytes:
    content = io.BytesIO()
    try:
        with file.open_unpacked() as stream:
            while content.write(stream.read(_BLOCK)):
                if content.tell() > limits.DOCUMENT_BYTES:
                    raise NoText(_REASONS[script.TOO_LARGE])
    except GZIP_ERRORS:
        raise NoText(BAD_GZIP) from None
    return content.getvalue()


def _kind(head: bytes, ending: str) -> str:
    """The content comes before the name: a `.doc` is often RTF or HTML, and a `.pdf` may be a saved error page."""
    if kind := container_of(head):
        return kind
    if ending in ("html", "htm", "xhtml") or (_HTML_START.match(head) and ending in _SERVED):
        return "html"
    if ending == "pdf":
        return "pdf"  # its header may come late
    if ending in _OFFICE:
        raise NoText(_REASONS[script.DAMAGED])
    return "text"


def _declared_encoding(head: bytes, kind: str) -> str | None:
    if head.startswith(codecs.BOM_UTF8):
        return "utf-8"
    if head.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) and not head.startswith(codecs.BOM_UTF32_LE):
        return "utf-16"
    if kind == "html" and (found := _CHARSET.search(head)):
        with suppress(LookupError, UnicodeError):
            if "<".encode(name := found[1].decode()) == b"<":
                return "cp1252" if codecs.lookup(name).name in ("iso8859-1", "ascii") else name  # as in browsers
    return None


def _text(data: bytes, encoding: str) -> str:
    try:
        return decoded(io.BytesIO(data), encoding, "documents")
    except NoText:
        if wider := _WIDER.get(codecs.lookup(encoding).name):
            return _text(data, wider)
        raise


def _reason(refusal: str, pages: list[int] | None = None) -> str:
    if not pages:
        return _REASONS[refusal]
    named = ", ".join(map(str, pages[:_MOST_PAGES_NAMED])) + " and more" * (len(pages) > _MOST_PAGES_NAMED)
    which = f"page {named} is a scan or a picture" if len(pages) == 1 else f"pages {named} are scans or pictures"
    return f"{which}, whose text cannot be extracted. {ATTACH}"


class _Worker:
    """One process for all documents, replaced when it fails. `multiprocessing` would refuse a task that is a daemon."""

    def __init__(self) -> None:
        self._process: subprocess.Popen[bytes] | None = None

    def run(self, order: dict[str, Any]) -> str | None:
        """Why the order was not carried out, if it was not."""
        process = self._process if self._process and self._process.poll() is None else self._start()
        assert process.stdin
        caps = {"unpacked": limits.DOCUMENT_BYTES, "text": TEXT_BYTES, "memory": limits.DOCUMENT_MEMORY}
        with suppress(BrokenPipeError):
            process.stdin.write(json.dumps(order | caps | {"seconds": limits.DOCUMENT_SECONDS}).encode() + b"\n")
        if failure := _await_reply(process, limits.DOCUMENT_SECONDS):
            self._stop()
            if process.returncode == script.BROKEN_MACHINE:
                raise _cannot_run()
        return failure

    def _start(self) -> subprocess.Popen[bytes]:
        self._process = process = subprocess.Popen(
            [sys.executable, "-P", script.__file__],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,  # Its complaints may quote the document.
            bufsize=0,
            env=os.environ | _TUNING | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )
        self._stop = weakref.finalize(self, _end, process)
        if _await_reply(process, None):
            raise _cannot_run()
        return process


def _await_reply(process: subprocess.Popen[bytes], seconds: float | None) -> str | None:
    assert process.stdout
    with selectors.DefaultSelector() as selector:
        selector.register(process.stdout, selectors.EVENT_READ)
        if not selector.select(seconds):
            return _SLOW
    return None if process.stdout.read(1) else _CRASHED


def _end(process: subprocess.Popen[bytes]) -> None:
    with process:
        process.kill()


def _cannot_run() -> LLMError:
    return LLMError(
        "The process that reads documents cannot run. Check the worker's free memory and disk, and that "
        '"airflow-provider-llm[documents]" is installed.'
    )
