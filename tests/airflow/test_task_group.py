from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.sdk import DAG

from airflow_provider_llm import LLMEndpointHook, LLMError, LLMTableTaskGroup
from airflow_provider_llm.operators import task_group
from airflow_provider_llm.testing import Reply
from tests.harness import TaskInstance, Triage, execute, tickets


def run_group(bench, rows, **changes):
    """Returns what `plan` mapped over, and the receipt."""
    arguments = bench.arguments(rows, destination=str(bench.destination), rows_per_part=10, **changes)
    del arguments["task_id"]

    def built(name, **replaced):
        with DAG("support_tickets") as dag:
            LLMTableTaskGroup("triage", **arguments)
            task = task_group._Work(task_id="one", **replaced) if name == "work" else dag.get_task(f"triage.{name}")
            task.__dict__.update(replaced)
            return task

    ti = TaskInstance("triage.plan", run_id=bench.ti.run_id)
    shares = execute(lambda: built("plan"), ti)
    job = ti.xcoms["job"]
    workers = [built("work", job=job, parts=parts) for parts in shares]
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda worker: execute(lambda: worker), workers))
    return shares, execute(lambda: built("merge", job=job))


def test_workers_share_the_parts_and_merge_gives_one_table(bedrock):
    def respond(call):
        return Reply(error=500) if call.attempt == 1 and call.prompt.endswith("9") else f"echo: {call.prompt}"

    bedrock.service.respond = respond
    rows = [*tickets(52), *tickets(5)]
    shares, receipt = run_group(bedrock, rows, canary_rows=2)
    assert (len(shares), receipt["sent"], receipt["resent"], receipt["reused"]) == (5, 52, 5, 5)
    bedrock.assert_each_row_has_its_answer(rows)
    bedrock.assert_billed_once(rows)

    bedrock.next_day()
    shares, receipt = run_group(bedrock, rows)
    assert (shares, receipt["reused"]) == ([], 57)


def test_the_group_is_three_tasks_that_share_airflows_arguments():
    with DAG("d") as dag:
        group = LLMTableTaskGroup("g", source="in.csv", prompt="a", destination="out", retries=4, max_workers=2)
    assert {task.task_id: (task.retries, task.upstream_task_ids) for task in dag.tasks} == {
        "g.plan": (4, set()),
        "g.work": (4, {"g.plan"}),
        "g.merge": (4, {"g.plan", "g.work"}),
    }
    assert group.output.operator.task_id == "g.merge"


def test_a_single_call(bedrock):
    hook = LLMEndpointHook(bedrock.service.model, conn_id=bedrock.conn_id)
    bedrock.service.fail_next("live", "throttle")
    response = hook.invoke("hello", output_type=Triage)
    assert (response.status_code, response.result.status, set(response.answer)) == (200, "ok", {"category", "urgent"})
    assert response.headers["content-type"] == "application/json"
    with pytest.raises(LLMError, match="prompt is empty"):
        hook.invoke(" ")
    assert bedrock.service.bill.total == 1
