"""Results that no plan of ours stands behind: a job made elsewhere, or a file."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

import pyarrow as pa

from airflow_provider_llm._core.cache.files import stored_data
from airflow_provider_llm._core.contract.backend import BatchBackend
from airflow_provider_llm._core.contract.errors import FinalError, LLMError
from airflow_provider_llm._core.contract.jobs import BatchStatus, Job
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.job.receipt import Outcome, Receipt, conclude, receipt
from airflow_provider_llm._core.output.join import Assembly
from airflow_provider_llm._core.output.sink import Sink, deliver
from airflow_provider_llm._core.parsing.types import AnswerType, VectorAnswer
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_ROWS_PER_PART = 2_000
_FIELDS = pa.schema(
    [
        ("id", pa.string()),
        ("text", pa.string()),
        ("status", pa.string()),
        ("model", pa.string()),
        ("input_tokens", pa.int64()),
        ("output_tokens", pa.int64()),
    ]
)


def require_results(job: Job) -> None:
    if job.status not in (BatchStatus.COMPLETED, BatchStatus.PARTIALLY_COMPLETED):
        raise FinalError(f"Job {job.id} ended {job.status}: {job.message or 'the service gave no reason.'}")


def finish(
    backend: BatchBackend,
    job_id: str,
    answer_type: AnswerType,
    max_failed_fraction: float,
    destination: Sink | None,
    each: Callable[[pa.Table], None] | None,
    clock: Clock,
) -> Outcome:
    job = backend.get(job_id)
    if not job.status.ended:
        raise LLMError(f"Job {job.id} is {job.status}. Put an LLMBatchSensor before this task.")

    def results() -> Iterator[Result]:
        lines = 0
        for result in backend.results(job):
            lines += 1
            yield result
        if not lines:
            # Raised before anything is published, so a table from before the files expired is kept.
            require_results(job)
            raise FinalError(f"The result files of job {job.id} are gone.")
        for _ in range(lines, job.total or 0):
            yield Result(status="error", error=f"The job ended {job.status} with no line for a request.")

    made, assembly = write_results(results(), answer_type, destination, clock, each, [job.id], max_failed_fraction)
    return conclude(made, assembly, max_failed_fraction, destination)


def write_results(
    results: Iterable[Result],
    answer_type: AnswerType,
    destination: Sink | None,
    clock: Clock,
    each: Callable[[pa.Table], None] | None = None,
    jobs: Iterable[str] = (),
    max_failed_fraction: float = 1.0,
) -> tuple[Receipt, Assembly]:
    """One row for each result, under its `id`."""
    remaining = iter(results)
    first = list(islice(remaining, _ROWS_PER_PART))
    answer_type = VectorAnswer() if any(result.embedding for result in first) else answer_type
    assembly = Assembly(answer_type, "answer", destination=destination)
    tokens = {"input_tokens": 0, "output_tokens": 0}

    def table(part: list[Result]) -> pa.Table:
        answers = pa.table({name: [getattr(result, name) for result in part] for name in _FIELDS.names}, _FIELDS)
        vectors = pa.array(list(map(stored_data, part)), pa.binary())
        answers = answers.append_column("data", vectors)
        assembly.learn(answers)
        for name in tokens:
            tokens[name] += sum(getattr(result, name) or 0 for result in part)
        return assembly.join(
            answers.select(["id"]),
            answers,
            statuses=[result.status for result in part],
            errors=[result.error for result in part],
            costs=pa.nulls(len(part), pa.float64()),
            reused=pa.repeat(False, len(part)),
        )

    def tables() -> Iterator[pa.Table]:
        yield table(first)
        while part := list(islice(remaining, _ROWS_PER_PART)):
            yield table(part)

    def make_receipt() -> Receipt:
        return receipt(
            destination=destination and destination.spelling,
            rows=assembly.counts.total(),
            counts=dict(assembly.counts),
            value_counts=assembly.value_counts.by_field,
            cost_usd=None,
            run_cost_usd=None,
            jobs=list(jobs),
            **tokens,
        )

    with scratch_folder() as scratch:
        made = deliver(
            tables(), "answer", make_receipt, destination, each, scratch, clock, max_failed_fraction=max_failed_fraction
        )
    return made, assembly
