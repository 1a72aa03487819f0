"""What a variant costs: the estimate for the sample, its real usage, and the projection to the whole source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Mapping, Sequence
from pathlib import Path
from statistics import covariance, fmean, variance
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.contract.backend import Backend, BatchBackend
from airflow_provider_llm._core.contract.errors import InputError, NoBatch
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.contract.words import cost_in_words, counted
from airflow_provider_llm._core.evaluation.sample import Sample
from airflow_provider_llm._core.job.estimate import expected_cost, recent_answers
from airflow_provider_llm._core.job.program import Forecast
from airflow_provider_llm._core.ledger.events import Planned
from airflow_provider_llm._core.planning.plan import INDEX, PlanFiles
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.status.account import model_named
from airflow_provider_llm._core.storage.spool import Spool, partitions_for

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_SIZES = pa.schema([INDEX.field("key"), INDEX.field("max_input_tokens")])


class FullRun(Strict):
    """What one variant would send for the whole source."""

    requests: int  # distinct
    mean_size: float
    live: bool  # at the on-demand price, and not at that of jobs and flex


class Survey(Strict):
    """What an evaluation learns of the whole source before it sends anything."""

    rows: int
    labelled_rows: int
    expected: str | dict[str, str] | None  # with the columns as the source spells them
    full_runs: dict[str, FullRun]
    warnings: tuple[str, ...]  # logged already


class Usage(NamedTuple):
    """One request of the sample, and what each round's answer to it took."""

    size: int  # its `max_input_tokens`, which grows with its text
    results: list[Result]


def full_run(files: PlanFiles, backend: Backend, mode: str, scratch: Path) -> FullRun:
    requests = size = 0
    for _, partition in Spool(_SIZES, scratch).add_by_key(files.keyed(_SIZES.names), partitions_for(files.plan.rows)):
        distinct = partition.group_by("key", use_threads=False).aggregate([("max_input_tokens", "max")])
        requests += len(distinct)
        size += pc.sum(distinct["max_input_tokens_max"]).as_py()
    discounted = mode == "flex" or _in_jobs(backend, mode, requests)
    return FullRun(requests=requests, mean_size=size / max(requests, 1), live=not discounted)


def _in_jobs(backend: Backend, mode: str, requests: int) -> bool:
    if mode == "live" or not isinstance(backend, BatchBackend) or requests < backend.limits.min_records:
        return False
    try:
        backend.check_batch()
    except InputError as error:  # a missing option for jobs changes no price, and the sample may need none
        return not isinstance(error, NoBatch)
    return True


def projected_cost(planned: Planned, whole: FullRun, sample: Sequence[Usage]) -> float | None:
    """The sample's mean cost at the full run's price, corrected for how much longer the source's requests are."""
    price = planned.tariff.price(live=whole.live)
    if price is None:
        return None
    if not whole.requests or not any(rate.input or rate.output for rate in price.rates):
        return 0.0
    caching = planned.tariff.caching(planned.settings.target.service, live=whole.live)
    sizes, costs = [], []
    for size, results in sample:
        bills = [price.bill(result, caching)[0] for result in results if result.status != "error"]
        if bills and None not in bills:
            sizes.append(size)
            costs.append(sum(filter(None, bills)))
    if not costs:
        return None
    slope = max(0.0, covariance(sizes, costs) / variance(sizes)) if len(set(sizes)) > 1 else 0.0
    mean = max(fmean(costs) + slope * (whole.mean_size - fmean(sizes)), min(costs))
    return round(mean * whole.requests, 10)


def estimate_of(sample: Sample, forecasts: Mapping[str, Forecast]) -> dict[str, Any]:
    variants: dict[str, dict[str, Any]] = {}
    for name, (_, space, planned, parts, _) in forecasts.items():
        variants[name] = {
            "model": model_named(planned),
            "to_send": sum(part.requests for part in parts),
            "max_cost_usd": total([part.max_cost_usd for part in parts]),
            "expected_cost_usd": expected_cost(planned, parts, recent_answers(space, planned)).usd,
        }
    costs = {name: total([each[name] for each in variants.values()]) for name in ("max_cost_usd", "expected_cost_usd")}
    return {
        "rows": sample.source_rows,
        "sample": sample.size,
        "best": None,
        "model": None,
        "estimate": {"to_send": sum(each["to_send"] for each in variants.values()), **costs},
        "variants": variants,
    }


def estimate_in_words(summary: Mapping[str, Any]) -> str:
    lines = [
        f"{name}: {each['to_send']:,} to send. Cost: {cost_in_words(each['expected_cost_usd'], each['max_cost_usd'])}."
        for name, each in [*summary["variants"].items(), ("Together", summary["estimate"])]
    ]
    heading = (
        f"Estimate only, nothing was sent. A sample of {summary['sample']:,} from {counted(summary['rows'], 'row')}."
    )
    return "\n".join([heading, *lines])


def stored_results(run: Run) -> tuple[defaultdict[bytes, list[Result]], set[bytes]]:
    """By key, oldest first, and the keys whose last one is a passing fault.

    Requests that differ only in max_tokens share their answers. One that was bought with a higher limit, and used it,
    is taken as what this variant would have got: cut off.
    """
    most, results = run.current.planned.settings.generation.max_tokens, defaultdict[bytes, list[Result]](list)
    faulty: set[bytes] = set()
    for file in run.space.answer_files(run.current):
        for stored in Segment(file).read(["key", "max_tokens", "status", "retry", *_TOKENS]).to_pylist():
            key, limit = stored.pop("key"), stored.pop("max_tokens") or 0
            faulty.discard(key)
            if stored.pop("retry") and stored["status"] == "error":
                faulty.add(key)
            if min(limit, stored["output_tokens"] or 0) > most:
                stored |= {"status": "truncated", "output_tokens": most}
            results[key].append(Result(**stored))
    return results, faulty
