"""What the first release began, today's code finishes."""

from types import SimpleNamespace

import pytest
from airflow.providers.common.compat.sdk import TaskDeferred

from airflow_provider_llm.testing import Reply
from tests.harness import Triage, execute, fire, tickets
from tests.released import Release

DEFER = """
from airflow_provider_llm import LLMTableOperator
from tests.harness import Triage, execute
deferred = execute(lambda: LLMTableOperator(**given, output_type=Triage))
result = deferred.trigger.serialize(), deferred.method_name, deferred.kwargs
"""


@pytest.fixture(scope="module")
def release(tmp_path_factory):
    return Release(tmp_path_factory.mktemp("release"))


def test_a_task_that_the_release_deferred_resumes_and_retries_its_failed_row(release, bedrock):
    def respond(call):
        if (call.prompt, call.attempt) == ("ticket 7", 1):
            return Reply("not JSON")
        return f'{{"category": "billing", "urgent": {str(call.prompt == "ticket 7").lower()}}}'

    rows, service = tickets(100), bedrock.service
    service.respond = respond
    service.hold()
    arguments = bedrock.arguments(rows, destination=str(bedrock.destination), deferrable=True)
    stored, method, keywords = release.run(DEFER, **arguments)
    assert (method, keywords or {}, len(service.jobs)) == ("execute_complete", {}, 1)
    service.release()

    make = bedrock.task(rows, deferrable=True, output_type=Triage)
    result = execute(make, bedrock.ti, fire(SimpleNamespace(serialize=lambda: stored)))
    while isinstance(result, TaskDeferred):
        result = execute(make, bedrock.ti, fire(result.trigger))

    assert [answer["urgent"] for answer in bedrock.column("answer")] == [number == 7 for number in range(100)]
    assert (result["sent"], result["resent"], len(service.jobs), service.bill.total) == (100, 1, 1, 101)
    bedrock.next_day()
    assert bedrock.run(rows, output_type=Triage)["sent"] == 0
