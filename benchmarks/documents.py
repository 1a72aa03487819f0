"""The CPU that reading PDFs takes, with that of the process that extracts them, against pypdf's."""

from __future__ import annotations

import os
import random
import statistics
import sys
import tempfile
from collections.abc import Callable
from pathlib import Path

import pypdf

from airflow_provider_llm._core.sources import SourceOptions, open_source
from airflow_provider_llm._core.storage.locations import Location
from tests.documents import pdf, text

_WORDS = ["the", "party", "shall", "deliver", "goods", "within", "thirty", "days", "of", "written", "notice"]


def _ours(folder: Path) -> int:
    with tempfile.TemporaryDirectory() as scratch:
        options = SourceOptions(format="documents")
        source = open_source(Location.local(folder), needed=["text"], scratch=Path(scratch), options=options)
        return sum(len(batch.table["text"][0].as_py()) for batch in source.batches())


def _peer(folder: Path) -> int:
    return sum(len(page.extract_text()) for file in folder.iterdir() for page in pypdf.PdfReader(file).pages)


def _measured(read: Callable[[Path], int], folder: Path) -> tuple[float, int]:
    before = sum(os.times()[:4])  # a child counts once it has ended
    chars = read(folder)
    return sum(os.times()[:4]) - before, chars


def _compare(folder: Path, repeats: int = 3) -> None:
    pages = sum(len(pypdf.PdfReader(file).pages) for file in folder.iterdir())
    turns = [(_measured(_ours, folder), _measured(_peer, folder)) for _ in range(repeats)]
    (ours, our_chars), (peer, peer_chars) = map(statistics.median_low, zip(*turns, strict=True))
    print(
        f"{pages:,} pages: {1000 * ours / pages:.2f} CPU ms a page against pypdf's {1000 * peer / pages:.2f} "
        f"(x{ours / peer:.2f}), for {our_chars:,} and {peer_chars:,} characters"
    )


def _typeset(lines: list[list[str]]) -> str:
    """As TeX and word processors write a page: each line is placed, and each word is spaced."""
    shown = (" -280 ".join(f"({word})" for word in line) for line in lines)
    return "".join(f"BT /F 10 Tf 1 0 0 1 72 {650 - 12 * at} Tm [{line}] TJ ET\n" for at, line in enumerate(shown))


def _bare(lines: list[list[str]]) -> str:
    """The least that a page can be, and so pypdf's best case."""
    return text(*map(" ".join, lines))


def main() -> None:
    rng = random.Random(0)
    for name, page, files in (("Typeset", _typeset, 100), ("Bare", _bare, 400)):
        with tempfile.TemporaryDirectory() as folder:
            for number in range(files):
                pages = (page([rng.choices(_WORDS, k=13) for _ in range(45)]) for _ in range(10))
                Path(folder, f"{number}.pdf").write_bytes(pdf(*pages))
            print(name, end=", ")
            _compare(Path(folder))


if __name__ == "__main__":  # with a folder of your own PDFs
    _compare(Path(sys.argv[1]))
