"""The separate batch tasks, run one by one."""

import json

from airflow.sdk import DAG

from airflow_provider_llm import (
    LLMBatchCreateOperator,
    LLMBatchHook,
    LLMBatchResultsOperator,
    LLMBatchSensor,
)
from tests.harness import execute, run_task


class Steps:
    def __init__(self, bench, source, **changes):
        self.arguments = bench.arguments(source, **changes)
        self.job = execute(lambda: LLMBatchCreateOperator(**self.arguments), bench.ti)
        assert json.loads(json.dumps(self.job)) == self.job

    def then(self, operator, **arguments):
        def make():
            with DAG("support_tickets"):
                LLMBatchCreateOperator(**self.arguments)
                return operator(task_id="next", job=self.job, **arguments)

        return make

    def finish(self, **arguments):
        run_task(self.then(LLMBatchSensor, poke_interval=0.02))
        return execute(self.then(LLMBatchResultsOperator, **arguments))


def hook_for(bench):
    arguments = bench.arguments(None)
    return LLMBatchHook(arguments["model"], conn_id=bench.conn_id, options=arguments["options"])


def elsewhere(bench, operator, job_id, **arguments):
    service = bench.service.model.partition(":")[0]
    return lambda: operator(task_id="next", job=job_id, service=service, conn_id=bench.conn_id, **arguments)
