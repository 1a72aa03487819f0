"""The example that gives one answer for each document in a folder."""

import json
import re

import pytest

from tests.documents import docx, pdf, text
from tests.end_to_end.examples import lake, table_at

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def respond(call):
    """Its notes repeat the clauses that it is shown."""
    clauses = re.findall(r"(\w+) Ltd shall (pay \d+)", call.prompt)
    if not call.schema:
        return " ".join(f"{party} Ltd shall {duty}." for party, duty in clauses)
    parties, duties = sorted({party for party, _ in clauses}), [duty for _, duty in clauses]
    return json.dumps({"parties": parties, "obligations": duties, "brief": "A brief"})


def long_contract(amounts):
    return pdf(*(text(f"Bee Ltd shall pay {amount}.", *["This is usual. " * 5] * 40) for amount in amounts))


def test_each_document_gets_one_answer_and_the_next_night_buys_only_what_changed(scene):
    bedrock, amounts = scene.bedrock, list(range(60))

    def night(files):
        for name, content in files.items():
            bedrock.s3.put_object(Bucket=bedrock.bucket, Key=f"contracts/{name}", Body=content)
        before, run = bedrock.bill.total, scene.trigger("documents")
        assert run.wait() == "success", run.task("brief").log()
        rows = {row["path"].partition("/contracts/")[2]: row for row in table_at(bedrock, "contract_briefs")}
        assert rows.pop("empty.txt")["answer_status"] == "skipped"
        found = {
            name: (row["rows"], *row["answer"]["parties"], row["answer"]["obligations"]) for name, row in rows.items()
        }
        return found, bedrock.bill.total - before

    def expected():
        return {"2026/long #1.pdf": (60, "Bee", [f"pay {n}" for n in amounts]), "short.docx": (1, "Cat", ["pay 9"])}

    with lake(scene, "2026-01-05", rows=0):
        bedrock.respond = respond
        files = {
            "2026/long #1.pdf": long_contract(amounts),
            "empty.txt": b"",
            "short.docx": docx("Cat Ltd shall pay 9."),
        }
        found, first = night(files)
        assert found == expected()
        assert first >= 7  # 180,000 characters are at least five parts

        amounts[30] = 1000
        found, second = night({"2026/long #1.pdf": long_contract(amounts)})
        assert found == expected()
        assert 2 <= second <= 4
