"""The example that splits a folder of documents and merges the answers."""

import json
import re

import pytest

from tests.end_to_end.examples import lake, table_at

pytestmark = [pytest.mark.slow, pytest.mark.sweep]


def respond(call):
    if not call.schema:
        return call.prompt.partition("between ")[2]
    return json.dumps(
        {"parties": re.findall(r"(\w+) Ltd", call.prompt), "obligations": re.findall(r"pay \d+", call.prompt)}
    )


def test_each_document_ends_as_one_row_with_the_fields_of_all_its_chunks(scene):
    bedrock, filler = scene.bedrock, "This is usual. " * 200
    clauses = [f"{party} Ltd shall pay {number}. {filler}" for number, party in enumerate(["Bee", "Ant", "Bee"])]
    contracts = {"2026/long #1.md": "\n\n".join(clauses), "empty.txt": "", "short.txt": "Cat Ltd shall pay 9."}
    for name, text in contracts.items():
        bedrock.s3.put_object(Bucket=bedrock.bucket, Key=f"contracts/{name}", Body=text)
    with lake(scene, "2026-01-05", rows=0):
        bedrock.respond = respond
        assert scene.trigger("documents").wait() == "success"

    assert [row["chunk"] for row in table_at(bedrock, "contract_chunks")] == [1, 2, 3, 1, 1]
    assert [
        (row["path"].partition("/contracts/")[2], row["brief"], row["chunks_unanswered"])
        for row in table_at(bedrock, "contract_briefs")
    ] == [
        ("2026/long #1.md", "Ant, Bee: pay 0; pay 1; pay 2", 0),
        ("empty.txt", None, 1),
        ("short.txt", "Cat: pay 9", 0),
    ]
