"""The receipt of a job, and whether the job failed."""

from __future__ import annotations

import logging
from collections.abc import Callable, Collection, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from airflow_provider_llm._core.contract.errors import LLMError
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.results import failed_rows, failed_share
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.output.join import Assembly
from airflow_provider_llm._core.output.sink import Sink, is_withheld
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.status.account import (
    LAST_STAGE,
    SUMMED_COUNTS,
    account,
    cache_use,
    figures_of,
    packing_in_words,
    packing_together,
    prediction_in_words,
    steps_in_words,
    vanishing_in_words,
)

log = logging.getLogger(__name__)

Receipt = dict[str, Any]
_SUMMED_USD = ("cost_usd", "run_cost_usd", "doubtful_usd", "cache_saved_usd")


class Outcome(NamedTuple):
    receipt: Receipt
    error: LLMError | None  # too many rows failed; to be raised once the receipt is published


def receipt(**figures: Any) -> Receipt:
    return {
        "format_version": 1,
        "destination": None,
        "model": None,
        "started_at": None,
        "finished_at": None,
        "rows": 0,
        "counts": {},
        "value_counts": {},
        "sent": 0,
        "resent": 0,
        "reused": 0,
        "predicted": 0,
        "prediction": None,
        "packing": None,
        "changed": [],
        "input_tokens": 0,
        "output_tokens": 0,
        "cache_read_tokens": 0,
        "cache_write_tokens": 0,
        "cost_usd": 0.0,
        "run_cost_usd": 0.0,
        "doubtful_usd": 0.0,
        "saved_usd": 0.0,
        "cache_saved_usd": 0.0,
        "jobs": [],
    } | figures


def receipt_of(
    run: Run, assembly: Assembly, destination: str | None, now: Callable[[], float], stages: Mapping[str, Receipt]
) -> Receipt:
    """`stages` came before this run, in a program that it ends."""
    state, current, states = run.space.state, run.space.state.current, run.states
    steps = [
        {**figures_of(one, account(one)), "jobs": one.job_ids, "rows": counts.total(), "counts": dict(counts)}
        | {"down": one.current.left_service}
        for one, counts in zip(states, assembly.by_step, strict=True)
    ]
    figures: dict[str, Any] = {name: steps[0][name] for name in ("model", "prediction")}
    figures |= {"packing": packing_together(steps)} | added_up([*stages.values(), *steps])
    if stages:
        own = added_up(steps) | {
            "model": figures["model"],
            "rows": current.planned.plan.rows,
            "counts": dict(assembly.counts),
            "reused": assembly.reused,
            "saved_usd": assembly.savings.usd,
        }
        figures["stages"] = {name: {key: one[key] for key in own} for name, one in stages.items()} | {LAST_STAGE: own}
    dropped = [figures_of(one, account(one))["run_cost_usd"] for one in run.dropped_steps()]
    figures["run_cost_usd"] = total([figures["run_cost_usd"], *dropped])
    return receipt(
        destination=destination,
        started_at=min([_timestamp(state.passes[0].started_at), *(one["started_at"] for one in stages.values())]),
        finished_at=(current.receipt or {}).get("finished_at") or _timestamp(current.ended_at or now()),
        rows=current.planned.plan.rows,
        counts=dict(assembly.counts),
        value_counts=assembly.value_counts.by_field,
        reused=assembly.reused,
        predicted=assembly.predicted,
        changed=[name for opened in current.rounds for name in opened.changed],
        saved_usd=total([assembly.savings.usd, *(one["saved_usd"] for one in stages.values())]),
        **figures,
        **({"steps": steps} if len(steps) > 1 else {}),
    )


def added_up(each: Collection[Mapping[str, Any]]) -> dict[str, Any]:
    """The figures of several runs together."""
    return {
        "jobs": [job for one in each for job in one["jobs"]],
        **{figure: sum(one[figure] for one in each) for figure in SUMMED_COUNTS},
        **{figure: total([one[figure] for one in each]) for figure in _SUMMED_USD},
    }


def _timestamp(seconds: float) -> str:
    return datetime.fromtimestamp(seconds, UTC).isoformat(timespec="seconds")


def conclude(made: Receipt, assembly: Assembly, max_failed_fraction: float, destination: Sink | None) -> Outcome:
    counts = ", ".join(f"{count:,} {status}" for status, count in made["counts"].items() if count)
    where = f" Output: {made['destination']}" if made["destination"] else ""
    if is_withheld(destination, made, max_failed_fraction):
        where = f" {made['destination']} was not written."
    cost = "an unknown amount" if made["cost_usd"] is None else dollars(made["cost_usd"])
    log.info(
        f"{counted(made['rows'], 'row')} ({counts or 'none'}): {made['sent']:,} sent, {made['reused']:,} reused, "
        f"costing {cost}.{where}"
    )
    for line in steps_in_words(made):
        log.info(line)
    if packed := packing_in_words(made):
        log.info(f"Packing: {packed}.")
    if cached := cache_use(made):
        log.info(f"Prompt cache: {cached}.")
    if predicted := prediction_in_words(made):
        log.info(f"Predicted: {predicted}.")
    if vanishing := vanishing_in_words(made):
        log.warning(vanishing)
    if made["doubtful_usd"]:
        log.warning(f"Calls that brought no answer may have been billed up to {dollars(made['doubtful_usd'])} more.")
    failed, asked = failed_rows(made["counts"])
    if not failed:
        return Outcome(made, None)
    summary = (
        f"{failed:,} of {counted(asked + made.get('earlier_rows', 0), 'row')} failed. {assembly.reasons.summary()}"
    )
    if remembered := made.get("remembered_failures"):
        summary += f" {remembered:,} of them had failed on an earlier night, and do not count."
    if failed_share(made) <= max_failed_fraction:
        log.warning(summary)
        return Outcome(made, None)
    advice = f"That is over max_failed_fraction={max_failed_fraction:g}. The good answers are kept."
    return Outcome(made, LLMError(f"{summary} {advice}{where}"))
