"""What a variant costs: the estimate for the sample, its real usage, and the projection to the whole source."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from statistics import covariance, fmean, variance
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.expected import expected_cost
from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.contract.backend import Backend, BatchBackend
from airflow_provider_llm._core.contract.errors import InputError, NoBatch
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Policy, Strict
from airflow_provider_llm._core.contract.words import cost_in_words, counted
from airflow_provider_llm._core.evaluation.sample import Sample
from airflow_provider_llm._core.job.estimate import fallback_in_words
from airflow_provider_llm._core.job.program import Forecast
from airflow_provider_llm._core.ledger.events import Planned
from airflow_provider_llm._core.planning.plan import INDEX, PlanFiles
from airflow_provider_llm._core.run.funding import recent_answers
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.status.account import model_named
from airflow_provider_llm._core.storage.spool import Spool, partitions_for

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")
_SIZES = pa.schema([INDEX.field("key"), INDEX.field("max_input_tokens")])

Stored = dict[str, Any]  # a row of a file of answers


class FullRun(Strict):
    """What one variant would send for the whole source."""

    requests: int  # distinct
    mean_size: float
    live: bool  # at the on-demand price, and not at that of jobs and flex
    least_in_jobs: int = 0  # fewer requests than this go on demand
    fallback: tuple[FullRun, ...] = ()  # as if every row reached each step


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


def full_run(files: PlanFiles, backend: Backend, policy: Policy, scratch: Path) -> FullRun:
    requests = size = 0
    for _, partition in Spool(_SIZES, scratch).add_by_key(files.keyed(_SIZES.names), partitions_for(files.plan.rows)):
        distinct = partition.group_by("key", use_threads=False).aggregate([("max_input_tokens", "max")])
        requests += len(distinct)
        size += pc.sum(distinct["max_input_tokens_max"]).as_py()
    mode, pack = policy.mode, policy.rows_per_request
    in_jobs = mode != "flex" and _in_jobs(backend, mode, -(-requests // pack))
    return FullRun(
        requests=requests,
        mean_size=size / max(requests, 1),
        live=not (in_jobs or mode == "flex"),
        least_in_jobs=backend.limits.min_records * pack if in_jobs and isinstance(backend, BatchBackend) else 0,
    )


def share_of(whole: FullRun, sizes: Collection[int], reached: Collection[int]) -> FullRun:
    """What a step of a fallback would send, if of the sample's requests with these `sizes` some `reached` it."""
    if not reached:
        return whole.model_copy(update={"requests": 0})
    requests = round(whole.requests * len(reached) / len(sizes))
    return FullRun(
        requests=requests,
        mean_size=whole.mean_size + fmean(reached) - fmean(sizes),
        live=whole.live or requests < whole.least_in_jobs,
    )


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
        bills = [
            price.bill(result, caching)[0] for result in results if result.status != "error" or result.input_tokens
        ]
        if bills and None not in bills:
            sizes.append(size)
            costs.append(sum(filter(None, bills)))
    if not costs:
        return None
    slope = max(0.0, covariance(sizes, costs) / variance(sizes)) if len(set(sizes)) > 1 else 0.0
    mean = max(fmean(costs) + slope * (whole.mean_size - fmean(sizes)), min(costs))
    return round(mean * whole.requests, 10)


def estimate_of(
    sample: Sample, forecasts: Mapping[str, Forecast], steps: Mapping[str, list[dict[str, Any]]]
) -> dict[str, Any]:
    """`steps` are the estimates of each step, for the variants that have a fallback."""
    variants: dict[str, dict[str, Any]] = {}
    for name, (_, space, planned, parts, _) in forecasts.items():
        variants[name] = {
            "model": model_named(planned),
            "to_send": sum(part.requests for part in parts),
            "max_cost_usd": total([part.max_cost_usd for part in parts]),
            "expected_cost_usd": expected_cost(planned, parts, recent_answers(space, planned)).usd,
        } | ({"steps": steps[name]} if name in steps else {})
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
        + fallback_in_words(each)
        for name, each in [*summary["variants"].items(), ("Together", summary["estimate"])]
    ]
    heading = (
        f"Estimate only, nothing was sent. A sample of {summary['sample']:,} from {counted(summary['rows'], 'row')}."
    )
    return "\n".join([heading, *lines])


class StepUsage(NamedTuple):
    """What one step of a variant made of the sample. A variant with no fallback has one."""

    planned: Planned
    sizes: dict[bytes, int]  # of every request that it could have been sent
    usage: dict[bytes, Usage]  # of those that reached it


class VariantUsage(NamedTuple):
    steps: list[StepUsage]
    statuses: list[str]
    gaps: int  # rows whose outcome is down to a passing fault


def usage_of(run: Run, statuses: Sequence[str]) -> VariantUsage:
    """`statuses` are those of the variant's output.

    Requests that differ only in max_tokens share their answers. One that was bought with a higher limit, and used it,
    is taken as what this step would have got: cut off. A later step that makes the same request is then given it.
    """
    steps, shown = [], list(statuses)
    too_long: dict[int, tuple[bytes, list[Stored]]] = {}  # by row
    faulty, down = set[int](), set[int]()
    for step in run.steps:
        files, most = step.space.plan_files(step.current), step.current.planned.settings.generation.max_tokens
        every = pa.concat_tables(replace(files, only=None).requests(chunk, _SIZES.names) for chunk in files.chunks)
        keys, stored = every["key"].to_pylist(), _stored_answers(step)
        sizes = {key: size for key, size in zip(keys, every["max_input_tokens"].to_pylist(), strict=True) if key}
        taken, usage = files.only.to_pylist() if files.only is not None else [True] * len(keys), {}
        for row, key in enumerate(keys):
            if key and taken[row]:
                answers = stored[key]
            elif row in too_long and too_long[row][0] == key:
                answers, shown[row] = too_long.pop(row)[1], statuses[row]
            else:
                continue
            usage[key] = Usage(sizes[key], results := [_within(most, answer) for answer in answers])
            if not answers or (answers[-1]["retry"] and answers[-1]["status"] == "error"):
                (down if step.current.left_service else faulty).add(row)
            elif results[-1].status == "truncated" and answers[-1]["status"] != "truncated":
                too_long[row], shown[row] = (key, answers), "truncated"
            elif results[-1].status != "error":
                shown[row] = statuses[row]
        steps.append(StepUsage(step.current.planned, sizes, usage))
    # A fallback is there to answer the odd row that meets an error. After an outage it would be judged alone.
    return VariantUsage(steps, shown, len(down | {row for row in faulty if statuses[row] != "ok"}))


def projected_total(whole: FullRun, steps: Sequence[StepUsage]) -> float | None:
    """Each step is taken to get the same share of the source as it got of the sample."""
    costs = []
    for number, (full, (planned, sizes, usage)) in enumerate(zip((whole, *whole.fallback), steps, strict=True)):
        share = share_of(full, sizes.values(), [each.size for each in usage.values()]) if number else full
        # A step that was not needed, or turned every request down, has billed nothing.
        is_free = len(steps) > 1 and all(r.status == "error" for each in usage.values() for r in each.results)
        costs.append(0.0 if is_free else projected_cost(planned, share, list(usage.values())))
    return total(costs)


def _stored_answers(step: Run) -> defaultdict[bytes, list[Stored]]:
    """By key, oldest first."""
    answers = defaultdict[bytes, list[Stored]](list)
    for file in step.space.answer_files(step.current):
        for stored in Segment(file).read(["key", "max_tokens", "status", "retry", *_TOKENS]).to_pylist():
            answers[stored["key"]].append(stored)
    return answers


def _within(most: int, stored: Stored) -> Result:
    result = {name: stored[name] for name in ("status", *_TOKENS)}
    if min(stored["max_tokens"] or 0, stored["output_tokens"] or 0) > most:
        result |= {"status": "truncated", "output_tokens": most}
    return Result(**result)
