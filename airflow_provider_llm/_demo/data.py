"""The made-up tickets and contracts that the example DAGs read."""

from __future__ import annotations

import io
import json
import sqlite3
import zipfile
from collections.abc import Iterable
from contextlib import closing
from datetime import date
from pathlib import Path
from typing import Any

_ROWS_PER_DAY = 300
_NEW_PER_DAY = 200  # the rest were open the day before, so a later run has answers to reuse
_BACKLOG_ROWS = 2_500  # enough to predict most of them

PROBLEMS = {
    "I was charged twice this month": "billing",
    "My invoice shows the wrong VAT number": "billing",
    "The refund you promised has not arrived": "billing",
    "My card was declined, but the money is gone": "billing",
    "The app crashes when I open my settings": "technical",
    "I cannot log in since the last update": "technical",
    "The export stops with error 502": "technical",
    "My parcel has not moved for a week": "shipping",
    "The box arrived crushed and wet": "shipping",
    "The courier left it at the wrong house": "shipping",
}
URGENT = "Please fix this today."
GARBLED = "[attachment could not be decoded]"
ABUSIVE = "[abusive language removed]"
_ENDINGS = ("Can you help?", "Thanks in advance.", URGENT)

_LEASE = ("Alder Ltd shall pay the rent on the first day of each month.", "Birch Ltd shall keep the roof in repair.")
_SECRECY = ("Cedar Ltd shall keep the drawings secret.", "Alder Ltd shall return all copies on request.")
_SUPPLY = ("Birch Ltd shall deliver within ten days.", "Cedar Ltd shall pay within thirty days.")
_USUAL_TERMS = "Notices are given in writing, and a delay in using a right does not end that right. "
_OOXML = "http://schemas.openxmlformats.org"


def tickets_of(day: date) -> dict[str, bytes]:
    """By each file's key in the bucket."""
    first = (day - date(2020, 1, 1)).days * _NEW_PER_DAY
    return {f"tickets/{day}/tickets.jsonl": _lines(map(_ticket, range(first, first + _ROWS_PER_DAY)))}


def undated_files() -> dict[str, bytes]:
    categories = list(PROBLEMS.values())
    labelled = (_ticket(n) | {"category": categories[n % len(categories)]} for n in range(_ROWS_PER_DAY))
    # Too long for one request, so that it takes a level of notes.
    terms = [f"{number}. {_USUAL_TERMS * 8}" for number in range(1, 81)]
    return {
        "labelled/tickets.jsonl": _lines(labelled),
        "backlog/tickets.jsonl": _lines(map(_ticket, range(_BACKLOG_ROWS))),
        "contracts/lease.docx": _word_file(_LEASE),
        "contracts/secrecy.html": "".join(f"<p>{clause}</p>" for clause in _SECRECY).encode(),
        "contracts/supply.docx": _word_file([_SUPPLY[0], *terms, _SUPPLY[1]]),
    }


def create_warehouse(file: Path) -> None:
    """SQLite in place of Postgres, with the tables that the examples expect."""
    with closing(sqlite3.connect(file)) as database, database:
        database.execute("CREATE TABLE tickets (id INTEGER PRIMARY KEY, text TEXT, updated_at TEXT)")
        rows = map(_ticket, range(_ROWS_PER_DAY))
        database.executemany("INSERT INTO tickets VALUES (:id, :text, CURRENT_TIMESTAMP)", rows)


def _ticket(number: int) -> dict[str, Any]:
    # At most 2 of a day's 300 rows fail, which is under the 1% that fails a task.
    usual = f"{list(PROBLEMS)[number % len(PROBLEMS)]}. {_ENDINGS[number % len(_ENDINGS)]}"
    text = {41: GARBLED, 172: ABUSIVE}.get(number % _ROWS_PER_DAY, usual)
    return {"id": number, "text": f"Order {number}: {text}"}


def _lines(rows: Iterable[dict[str, Any]]) -> bytes:
    return "".join(f"{json.dumps(row)}\n" for row in rows).encode()


def _word_file(paragraphs: Iterable[str]) -> bytes:
    body = "".join(f"<w:p><w:r><w:t>{text}</w:t></w:r></w:p>" for text in paragraphs)
    with zipfile.ZipFile(content := io.BytesIO(), "w") as archive:
        archive.writestr(
            "_rels/.rels",
            f'<Relationships xmlns="{_OOXML}/package/2006/relationships"><Relationship Id="r" '
            f'Target="word/document.xml" Type="{_OOXML}/officeDocument/2006/relationships/officeDocument"/>'
            "</Relationships>",
        )
        archive.writestr(
            "word/document.xml",
            f'<w:document xmlns:w="{_OOXML}/wordprocessingml/2006/main"><w:body>{body}</w:body></w:document>',
        )
    return content.getvalue()
