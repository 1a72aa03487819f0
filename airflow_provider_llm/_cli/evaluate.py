"""`airflow-llm evaluate`."""

from __future__ import annotations

import json
from argparse import ArgumentParser, Namespace
from collections.abc import Callable

from airflow_provider_llm._cli.flags import add_declared
from airflow_provider_llm._cli.terminal import command_access, plain_console, printable
from airflow_provider_llm._core.contract.arguments import EvaluationCallArguments
from airflow_provider_llm._core.contract.declarations import with_defaults


def register(add_parser: Callable[..., ArgumentParser]) -> None:
    summary = "Compare prompts and models on a sample of a table: how right each is, and what it would cost."
    parser = add_parser("evaluate", help=summary, description=summary)
    parser.set_defaults(execute=execute)
    add_declared(parser, EvaluationCallArguments)
    parser.add_argument("--json", action="store_true", help="Print only the summary on stdout.")


def execute(arguments: Namespace) -> None:
    from airflow_provider_llm._calls.runtime import CallRuntime
    from airflow_provider_llm._core.contract.evaluation import EvaluationJob
    from airflow_provider_llm._core.evaluation import program

    job = EvaluationJob.of(EvaluationCallArguments, with_defaults(EvaluationCallArguments, vars(arguments)))
    console = plain_console(stderr=True)
    with command_access(arguments.conn_id, console) as access:
        outcome = program.execute(job, CallRuntime(job.shared, access, console, "evaluate"))
    lines = map(printable, program.in_words(outcome.summary).splitlines())
    print(json.dumps(outcome.summary, indent=2) if arguments.json else "\n".join(lines))
    if outcome.error:
        raise outcome.error
