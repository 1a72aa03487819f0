"""What a variant would cost over the whole source."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path
from statistics import covariance, fmean, variance
from typing import NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.contract.backend import Backend, BatchBackend
from airflow_provider_llm._core.contract.errors import InputError, NoBatch
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Strict
from airflow_provider_llm._core.ledger.events import Planned
from airflow_provider_llm._core.planning.plan import INDEX, PlanFiles
from airflow_provider_llm._core.storage.spool import Spool, partitions_for

_SIZES = pa.schema([INDEX.field("key"), INDEX.field("max_input_tokens")])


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
    return FullRun(requests=requests, mean_size=size / max(requests, 1), live=not _in_jobs(backend, mode, requests))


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


class FullRun(Strict):
    """What one variant would send for the whole source."""

    requests: int  # distinct
    mean_size: float
    live: bool


class Survey(Strict):
    rows: int
    labelled_rows: int
    expected: str | dict[str, str] | None  # with the columns as the source spells them
    full_runs: dict[str, FullRun]
    warnings: tuple[str, ...]  # logged already
