"""An evaluation as a function."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

from rich.console import Console

from airflow_provider_llm._calls.access import call_access
from airflow_provider_llm._calls.run_table import takes
from airflow_provider_llm._calls.runtime import CallRuntime
from airflow_provider_llm._core.contract.arguments import EvaluationCallArguments
from airflow_provider_llm._core.contract.declarations import with_defaults
from airflow_provider_llm._core.contract.evaluation import EvaluationJob
from airflow_provider_llm._core.evaluation import program
from airflow_provider_llm._core.evaluation.program import Findings, in_words
from airflow_provider_llm._core.evaluation.report import fragment
from airflow_provider_llm._core.job.execute import Overtaken


@takes(EvaluationCallArguments)
def evaluate(source: Any, **arguments: Any) -> Evaluation:
    """Have each variant answer one sample of a table, and say how right and how dear it is.

    This is the job of `LLMEvaluateOperator`, with no scheduler or database. Ctrl-C keeps the answers so far, and the
    same call goes on from there. If no variant passes `min_accuracy`, it raises `LLMError`, whose `result` holds the
    evaluation.
    """
    owner = EvaluationCallArguments
    job = EvaluationJob.of(owner, with_defaults(owner, {"source": source, **arguments}))
    runtime = CallRuntime(job.shared, call_access(job.shared.settings.target.conn_id), Console(stderr=True), "evaluate")
    try:
        outcome = program.execute(job, runtime)
    except Overtaken:
        if isinstance(source, Iterator) or hasattr(source, "read_next_batch"):
            raise  # it cannot be read again
        runtime.step_aside()
        outcome = program.execute(job, runtime)
    evaluation = Evaluation(outcome)
    if outcome.error:
        outcome.error.result = evaluation
        raise outcome.error
    return evaluation


class Evaluation:
    """`summary` is the dict that a task would return. A notebook shows the report, and `print` a table."""

    def __init__(self, outcome: Findings) -> None:
        self.summary: dict[str, Any] = outcome.summary
        self._wrong_rows = outcome.wrong_rows

    def __repr__(self) -> str:
        return in_words(self.summary)

    def _repr_html_(self) -> str | None:
        return None if "estimate" in self.summary else fragment(self.summary, self._wrong_rows)
