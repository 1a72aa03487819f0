import itertools
import json

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException

from tests.crashes import Crasher
from tests.harness import tickets


def many(count):
    return [{"text": f"ticket {n % 3}"} for n in range(count)]


def test_no_stale_part_survives_and_other_files_do(bedrock, monkeypatch):
    monkeypatch.setattr("airflow_provider_llm._core.sources.limits.BATCH_ROWS", 1_000)
    bedrock.run(many(2_500))
    assert len(list(bedrock.destination.glob("*.parquet"))) == 3
    (bedrock.destination / "notes.txt").write_text("mine")
    bedrock.run(many(2), output_format="jsonl")
    assert {file.name for file in bedrock.destination.iterdir()} == {
        "notes.txt",
        "_claims",
        "_manifest.json",
        "answers-000000.jsonl",
    }


def test_a_failed_rerun_leaves_the_earlier_output(bedrock):
    bedrock.run(tickets(3))
    bedrock.service.end_next("failed", message="No access")
    with pytest.raises(AirflowException):
        bedrock.run(tickets(200))
    bedrock.assert_each_row_has_its_answer(tickets(3))


def test_a_killed_rerun_leaves_a_whole_table_or_says_that_it_is_not(memory, monkeypatch):
    crasher, seen = Crasher(monkeypatch, memory.service.model), set()
    old, new = many(1_001), many(2)
    for steps in itertools.count(1):
        memory.next_day()
        memory.run(old)
        memory.assert_each_row_has_its_answer(old)
        finished = crasher.survives(lambda: memory.run(new), steps)
        complete = json.loads((memory.destination / "_manifest.json").read_text())["complete"]
        seen.add(len(memory.column("answer")) if complete else "unfinished")
        if finished:
            break
    assert seen == {1_001, "unfinished", 2}


@pytest.mark.parametrize(
    ("source", "destination"),
    [("in", "in"), ("in", "in/out"), ("in/a.csv", "in"), ("in/**/*", "in/out"), ("in/a.csv", "link")],
)
def test_a_destination_that_overlaps_the_source_is_refused(bedrock, source, destination):
    (bedrock.folder / "in").mkdir()
    (bedrock.folder / "in/a.csv").write_text("text\na\n")
    (bedrock.folder / "link").symlink_to(bedrock.folder / "in")
    with pytest.raises(AirflowFailException, match="overlaps the source"):
        bedrock.run(f"{bedrock.folder}/{source}", destination=f"{bedrock.folder}/{destination}")
    assert not bedrock.service.operations


@pytest.mark.parametrize("name", ["_manifest.json", "answers-000000.parquet"])
def test_a_file_that_we_did_not_write_is_never_overwritten(bedrock, name):
    bedrock.destination.mkdir()
    (bedrock.destination / name).write_text("{}")
    with pytest.raises(AirflowFailException, match=name):
        bedrock.run(["a"])
    assert ((bedrock.destination / name).read_text(), bedrock.service.calls) == ("{}", [])


def test_a_manifest_cannot_make_us_delete_other_files(bedrock):
    bedrock.run(["a"])
    precious = bedrock.folder / "precious.parquet"
    precious.write_text("mine")
    manifest = bedrock.destination / "_manifest.json"
    manifest.write_text(
        json.dumps(json.loads(manifest.read_text()) | {"files": ["answers-000000.parquet", "../precious.parquet"]})
    )
    bedrock.run(["a"])
    assert precious.exists()
