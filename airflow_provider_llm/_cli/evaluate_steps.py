"""What `airflow-llm evaluate` does and shows."""

from __future__ import annotations

import json
from argparse import Namespace

from airflow_provider_llm._calls.runtime import EvaluationCallRuntime
from airflow_provider_llm._cli.access import command_access
from airflow_provider_llm._cli.terminal import plain_console
from airflow_provider_llm._cli.text import printable
from airflow_provider_llm._core.contract.arguments import EvaluationCallArguments
from airflow_provider_llm._core.contract.declarations import with_defaults
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.evaluation import program


def evaluate_command(arguments: Namespace) -> None:
    job = EvaluationJob.of(EvaluationCallArguments, with_defaults(EvaluationCallArguments, vars(arguments)))
    console = plain_console(stderr=True)
    with command_access(arguments.conn_id, console) as access:
        outcome = program.execute(job, EvaluationCallRuntime(job.shared, access, console))
    lines = map(printable, program.in_words(outcome.summary).splitlines())
    print(json.dumps(outcome.summary, indent=2) if arguments.json else "\n".join(lines))
    if outcome.error:
        raise outcome.error
