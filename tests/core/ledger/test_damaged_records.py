import json

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from tests.harness import execute, tickets

DAMAGE = {
    "is damaged": lambda file: file.write_bytes(file.read_bytes()[:20]),
    "is damaged.": lambda file: file.write_bytes(b""),
    "is missing": lambda file: file.unlink(),
    "has format version 4": lambda file: file.write_text(json.dumps({"format_version": 4, "new": True})),
    "was written by a newer": lambda file: file.write_text(file.read_text().replace('"kind"', '"new":1,"kind"')),
    "cannot be read": lambda file: (file.unlink(), file.mkdir()),
}


@pytest.mark.parametrize("problem", DAMAGE)
def test_a_bad_ledger_record_is_never_read_as_nothing_sent(bedrock, problem):
    bedrock.service.hold()
    execute(bedrock.task(tickets(100), deferrable=True), bedrock.ti)
    [record] = bedrock.work_dir.rglob("ledger/000003.json")
    DAMAGE[problem](record)
    with pytest.raises(AirflowFailException, match=f"{record} {problem}.*(Restore|Upgrade)"):
        bedrock.run(tickets(100))
    assert len(bedrock.service.jobs) == 1


@pytest.mark.parametrize("damage", [lambda data: data[:-9], lambda data: data[:40] + b"\0" * 8 + data[48:]])
def test_a_damaged_answer_file_is_named_and_not_bought_again(bedrock, damage):
    bedrock.run(tickets(20))
    [segment] = (bedrock.work_dir / "store").rglob("answers-*.parquet")
    segment.write_bytes(damage(segment.read_bytes()))
    bedrock.next_day()
    with pytest.raises(AirflowFailException, match=f"{segment} is damaged. Restore"):
        bedrock.run(tickets(20))
    assert bedrock.service.bill.total == 20


def test_the_way_out_reuses_the_stored_answers(bedrock):
    import shutil

    bedrock.run(tickets(20))
    shutil.rmtree(bedrock.work_dir / "runs")
    assert bedrock.run(tickets(20))["sent"] == 0
