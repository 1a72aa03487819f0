"""How many HTTP calls a small run makes to S3."""

import json
from unittest.mock import patch

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm.testing import BedrockStandIn
from tests.harness import tickets

# What release ed8f08a makes for ten rows in one batch job, with work_dir and the destination on S3.
FIRST_RELEASE_CALLS = 88


def test_a_run_with_no_neighbours_pays_little_for_sharing_and_nothing_for_history(memory, monkeypatch):
    counts = []
    with BedrockStandIn() as aws, patch.object(aws._storage, "serve", wraps=aws._storage.serve) as served:
        monkeypatch.setenv(f"AIRFLOW_CONN_{memory.conn_id.upper()}_S3", json.dumps(aws.connection))
        lake = f"s3://{memory.conn_id}_s3@{aws.bucket}"
        for day in range(4):
            served.reset_mock()
            receipt = memory.run(tickets(10, 10 * day), work_dir=f"{lake}/work", destination=f"{lake}/out")
            assert (receipt["counts"]["ok"], len(receipt["jobs"])) == (10, 1)
            counts.append(served.call_count)
            memory.next_day()
    assert 0 < counts[0] <= FIRST_RELEASE_CALLS + 20 + 3
    assert counts[-1] <= counts[1] + 2, counts


def test_a_file_that_another_machine_wrote_after_our_listing_is_found(bedrock):
    folder = AirflowAccess(bedrock.conn_id).location(f"s3://{bedrock.service.bucket}/ledger")
    (folder / "1.json").write(b"ours")
    assert len(folder.files()) == 1
    bedrock.service.s3.put_object(Bucket=bedrock.service.bucket, Key="ledger/2.json", Body=b"theirs")
    assert ((folder / "2.json").create(b"ours"), (folder / "2.json").read()) == (False, b"theirs")


def test_an_empty_file_is_not_an_absent_one(bedrock):
    file = AirflowAccess(bedrock.conn_id).location(f"s3://{bedrock.service.bucket}/empty.json")
    assert file.read() is None
    file.write(b"")
    assert file.read() == b""
