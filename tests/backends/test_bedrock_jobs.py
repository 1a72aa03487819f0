"""Bedrock jobs from prepared files, through the hook, and made elsewhere."""

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm import LLMBatchHook, LLMBatchResultsOperator, LLMError
from tests.backends.prepared import prepared_file
from tests.contract.steps import Steps
from tests.harness import execute, tickets


def test_a_prepared_file_gets_the_same_guarantees(bedrock):
    for _ in range(2):
        rows = Steps(bedrock, None, prompt=None, input_file=str(prepared_file(bedrock.folder))).finish()
        assert [(row["id"], row["answer"]) for row in rows] == [(f"lake/{n}", f"echo: ticket {n}") for n in range(100)]
        bedrock.next_day()
    bedrock.assert_billed_once(tickets(100))


@pytest.mark.parametrize("line", ["{private", '{"recordId": "x"}', "[1]"])
def test_a_bad_line_in_a_prepared_file_is_named_before_anything_is_sent(bedrock, line):
    file = prepared_file(bedrock.folder)
    file.write_text(file.read_text() + line)
    with pytest.raises(AirflowFailException, match=r"prepared\.jsonl, line 101") as failure:
        Steps(bedrock, None, prompt=None, input_file=str(file))
    assert "private" not in str(failure.value)
    assert not bedrock.service.operations


def test_on_demand_create_does_the_work(bedrock):
    steps = Steps(bedrock, tickets(5), mode="live")
    assert bedrock.service.bill.live == 5
    assert len(steps.finish()) == bedrock.service.bill.total == 5


def test_a_refused_create_leaves_no_staged_file(bedrock):
    hook = LLMBatchHook(bedrock.service.model, conn_id=bedrock.conn_id, options=bedrock.service.options)
    bedrock.service.fail_next("create", "denied")
    with pytest.raises(LLMError):
        hook.create_job(["a"] * 100)
    assert bedrock.service.stored_files() == []


def test_an_idempotency_key_returns_the_first_job(bedrock):
    hook = LLMBatchHook(bedrock.service.model, conn_id=bedrock.conn_id, options=bedrock.service.options)
    bedrock.service.fail_next("create", "lost_reply")
    ids = {hook.create_job(["a"] * 100, idempotency_key="monday", name="my_job").id for _ in range(2)}
    assert ids == {job.id for job in bedrock.service.jobs} == {job.id for job in hook.list_jobs(name_contains="my-job")}
    assert len(ids) == 1


@pytest.mark.parametrize("slash", ["", "/"])
def test_only_this_jobs_record_files_are_read(bedrock, slash):
    import boto3

    service, bucket = bedrock.service, bedrock.service.bucket
    service.strict_record_ids = False
    client = boto3.client("bedrock", endpoint_url=service.url)
    service.s3.upload_file(str(prepared_file(bedrock.folder)), bucket, "in/part.jsonl")
    for name in ("older", "newer"):
        service.respond = lambda call, name=name: name
        arn = client.create_model_invocation_job(
            jobName=name,
            roleArn=service.options["role_arn"],
            modelId=service.model.partition(":")[2],
            inputDataConfig={"s3InputDataConfig": {"s3Uri": f"s3://{bucket}/in/part.jsonl"}},
            outputDataConfig={"s3OutputDataConfig": {"s3Uri": f"s3://{bucket}/out{slash}"}},
        )["jobArn"]
    for job in (arn, arn.rpartition("/")[2]):
        rows = execute(lambda job=job: LLMBatchResultsOperator(task_id="r", job=job, conn_id=bedrock.conn_id))
        assert [row["answer"] for row in rows] == ["newer"] * 100
