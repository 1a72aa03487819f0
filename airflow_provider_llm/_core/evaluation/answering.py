"""Turns a variant's finished run into its answers and figures."""

from __future__ import annotations

import logging
from collections import defaultdict
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.answers.absorbing import restored
from airflow_provider_llm._core.answers.segments import Segment
from airflow_provider_llm._core.contract.description import TableJob
from airflow_provider_llm._core.contract.evaluation import ANSWER_COLUMN
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.evaluation.projection import Usage, projected_cost
from airflow_provider_llm._core.evaluation.survey import FullRun
from airflow_provider_llm._core.job import steps
from airflow_provider_llm._core.job.receipts import Receipt
from airflow_provider_llm._core.judging.scoring import Variant
from airflow_provider_llm._core.judging.wrong_rows import VariantRun, marks_of
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.storage.scratch import scratch_folder

log = logging.getLogger(__name__)

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class Answered(NamedTuple):
    variant: Variant
    kept: VariantRun
    receipt: Receipt
    gaps: int  # rows whose last outcome is a passing fault


def answered(name: str, job: TableJob, run: Run, whole: FullRun) -> Answered:
    planned = run.current.planned
    files = run.space.plan_files(planned)
    requests = pa.concat_tables(files.requests(chunk, ["key", "max_input_tokens"]) for chunk in files.chunks)
    keys, (results, faulty) = requests["key"].to_pylist(), _results(run)
    sizes = dict(zip(keys, requests["max_input_tokens"].to_pylist(), strict=True))
    usage = [Usage(size, results[key]) for key, size in sizes.items() if key]
    kept, tables = VariantRun(run.space.folder, run.current.id, marks_of(files)), list[pa.Table]()
    log.info(f"Variant {name}:")
    receipt = steps.finish(run, ANSWER_COLUMN, None, tables.append).receipt

    table, status = pa.concat_tables(tables), f"{ANSWER_COLUMN}_status"
    statuses = [
        "truncated" if results[key] and results[key][-1].status == "truncated" else given
        for key, given in zip(keys, table[status].to_pylist(), strict=True)
    ]
    figures = {
        "model": model_named(job),
        **{kind: sum(getattr(r, kind) or 0 for each in usage for r in each.results) for kind in _TOKENS[:2]},
        **{figure: receipt[figure] for figure in ("sent", "reused", "cost_usd")},
        "projected_cost_usd": projected_cost(planned, whole, usage),
    }
    table = table.select([ANSWER_COLUMN]).append_column(status, pa.array(statuses, pa.string()))
    return Answered(
        Variant(table, job.output_type, figures, ANSWER_COLUMN), kept, receipt, sum(key in faulty for key in keys)
    )


def model_named(job: TableJob) -> str:
    """As another job's `model` takes it."""
    return f"{job.settings.target.service}:{job.settings.target.model}"


def _results(run: Run) -> tuple[defaultdict[bytes, list[Result]], set[bytes]]:
    """By key, oldest first, and the keys whose last one is a passing fault.

    Requests that differ only in max_tokens share their answers. One that was bought with more room, and used it, is
    taken as what this variant would have got: cut off.
    """
    space, planned = run.space, run.current.planned
    most, results = planned.settings.generation.max_tokens, defaultdict[bytes, list[Result]](list)
    faulty: set[bytes] = set()
    with scratch_folder() as scratch:
        for file in restored(space.answer_files(run.current), space.old_folder(planned), space.shelf(planned), scratch):
            for stored in Segment(file).read(["key", "max_tokens", "status", "retry", *_TOKENS]).to_pylist():
                key, room = stored.pop("key"), stored.pop("max_tokens") or 0
                faulty.discard(key)
                if stored.pop("retry") and stored["status"] == "error":
                    faulty.add(key)
                if min(room, stored["output_tokens"] or 0) > most:
                    stored |= {"status": "truncated", "output_tokens": most}
                results[key].append(Result(**stored))
    return results, faulty
