"""Says what a run would send and could cost."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.budget.bounds import output_bound, why_no_cap
from airflow_provider_llm._core.budget.expected import Later, answer_length, expected_cost
from airflow_provider_llm._core.budget.limits import fitting_max_tokens, too_many, waves
from airflow_provider_llm._core.cache.files import SEGMENT
from airflow_provider_llm._core.cache.lookup import Pending
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.errors import InputError, RecordError, RowError
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.sql import SQLTable
from airflow_provider_llm._core.contract.words import cost_in_words, counted, dollars
from airflow_provider_llm._core.job.fallback import rows_to_ask, stored_good
from airflow_provider_llm._core.job.incremental import plan_of
from airflow_provider_llm._core.job.inputs import destination_at, open_run, plan_job, settings_of
from airflow_provider_llm._core.job.receipt import Receipt, receipt
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import Part, Planned, Try
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.planning.packs import Packer, for_packs
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.planning.prepared import PreparedPrompt
from airflow_provider_llm._core.run.decisions import is_late
from airflow_provider_llm._core.run.earlier_caches import last_noted
from airflow_provider_llm._core.run.funding import limits_of, need_of, recent_answers, wave_of
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.partition import BYTES_PER_TOKEN, PartCutter, likely_tokens
from airflow_provider_llm._core.run.turns import (
    changed_settings,
    cut_for,
    find_stored,
    first_parts,
    job_limits,
    log_lookup,
    scope_of,
    warn_of_buying_again,
)
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.status.account import model_named, packing_saved_usd
from airflow_provider_llm._core.storage.names import folder_name
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import key_tags

log = logging.getLogger(__name__)

_SUGGESTED_ROWS = 20
_MOST_SCOPES = 20  # besides its own, that an estimate looks in


def estimate(job: TableSpec, runtime: Runtime, *, quiet: bool = False, later: Later | None = None) -> Receipt:
    """What a run would send and could cost. Nothing is sent or stored."""
    settings = settings_of(job)
    with scratch_folder() as scratch:
        table = (
            destination_at(job.destination, "parquet", runtime.access)
            if isinstance(job.destination, SQLTable)
            else None
        )
        files = plan_of(job, settings, runtime, table, scratch)
        run = open_run(job, runtime, files.plan)
        run.space.later, steps = later, supposed(run, job, files, runtime.by, scratch)
        planned, files = run.current.planned, steps[0][2]
        found = find_stored(run.space, run.current, files, scratch).lookup
        changed = changed_settings(run.space, planned) if found.pending.count else ()
        warn_of_buying_again(run.space, files, found, changed, scratch)
        cutter = first_parts(run.space, planned, found.pending, scratch, whole_table=not found.reused)
        problem = too_many(run.space.state, cutter.parts, run.space.elsewhere(), changed)
        try:
            paced = _pacing(run.space, cutter, found.pending, scratch)
        except InputError as error:
            problem, paced = problem or str(error), {}
        recent = recent_answers(run.space, planned) if cutter.parts else SEGMENT.empty_table()
        expected = expected_cost(planned, cutter.parts, recent)
        packing = _packing(Packer(files, planned.settings, runtime.backends), planned, cutter.parts, expected.usd)
        packing = {} if isinstance(job.prompt, PreparedPrompt) else packing  # groups are never packed
        others = [_step_estimate(step, own, scratch) for step, _, own in steps[1:]]
        elsewhere = _other_scopes(run.space, planned, found.pending)
    parts, plan, to_send = cutter.parts, files.plan, found.pending.count
    log_lookup(run.current, found, changed)
    output_tokens = output_bound(planned)
    figures: dict[str, Any] = {
        "to_send": to_send,
        "jobs": sum(not part.live for part in parts),
        "on_demand": sum(part.calls for part in parts if part.live),
        "input_tokens": sum(part.tokens for part in parts),
        "max_output_tokens": None
        if output_tokens is None
        else sum(
            part.calls * (plan.output_tokens(for_packs(settings.generation, part.pack).max_tokens) or 0)
            for part in parts
        ),
        "max_cost_usd": total([part.max_cost_usd for part in parts]),
        "expected_cost_usd": expected.usd,
        "expected_from": expected.basis,
        "answer_tokens": round(expected.answer_tokens, 1),
        "scope": scope_of(planned),
        "other_scopes": elsewhere,
        **paced,
        **packing,
    }
    if others:
        own = {name: figures[name] for name in ("to_send", "max_cost_usd", "expected_cost_usd")}
        figures["steps"] = [{"model": model_named(planned), **own}, *others]
    if not quiet:
        log.info(estimate_in_words(figures))
    if settings.policy.predicts and to_send:
        log.info("These figures are for buying every row. How many are predicted instead shows only in a real run.")
    if problem:
        verdict = "could be stopped between two rounds" if settings.policy.predicts else "would be refused"
        log.warning(f"A real run {verdict}. {problem}")
    skipped = {"unchanged": plan.reading.unchanged} if plan.reading else {}
    return skipped | receipt(
        rows=plan.rows, reused=plan.rows - plan.unsent - to_send, changed=list(changed), estimate=figures
    )


def known_cost(job: TableSpec, runtime: Runtime) -> tuple[float, float]:
    """The expected dollars of what a run would send, and an answer's tokens. What is only a guess counts as zero."""
    with scratch_folder() as scratch:
        files = plan_job(job, settings_of(job), runtime, scratch)
        run, current, files = supposed(open_run(job, runtime, files.plan), job, files, runtime.by, scratch)[0]
        planned, pending = current.planned, find_stored(run.space, current, files, scratch).lookup.pending
        parts = cut_for(run.space, pending, scratch)(job_limits(run.space, planned)).parts
        recent = recent_answers(run.space, planned)
    expected, (tokens, _, is_guess) = expected_cost(planned, parts, recent), answer_length(planned, recent)
    return (expected.usd or 0.0) - expected.guessed_usd, 0.0 if is_guess else tokens


def supposed(run: Run, job: TableSpec, files: PlanFiles, by: Try, scratch: Path) -> list[tuple[Run, Pass, PlanFiles]]:
    """Each step as if it had begun, with the rows that it may have to ask about. The run is then only for reading."""
    plans = list(zip(run.steps, (files, *files.fallback), strict=True))
    for (step, plan), own in zip(plans, (job, *job.fallback), strict=True):
        planned = step.describe(plan.plan, settings := settings_of(own), by)
        if is_late(planned, step.space.clock.now()):  # flex calls then go to the standard tier
            standard = settings.model_copy(
                update={"generation": settings.generation.model_copy(update={"flex": False})}
            )
            planned = planned.model_copy(update={"settings": standard})
        step.space.ledger.suppose(planned)
        step.space.supposed = plan
    if not job.fallback:
        return [(run, run.current, files)]
    steps, left = [], rows_that_ask(files)
    for number, (step, plan) in enumerate(plans):
        steps.append((step, step.current, replace(plan, only=rows_to_ask(plans[number:], left, scratch))))
        left = pc.and_not(left, stored_good(step, plan, left, scratch))
    return steps


def _packing(packer: Packer, planned: Planned, parts: Sequence[Part], expected_usd: float | None) -> dict[str, Any]:
    """What packs save, or would save where most of each request is the same."""
    if not parts:
        return {}
    if planned.settings.policy.rows_per_request > 1:
        packs, saved = (
            sum(part.packs for part in parts),
            total([packing_saved_usd(planned, part, part.tokens) for part in parts]),
        )
        worth = "" if saved is None else f", which saves about {dollars(saved)}"
        words = f"The rows go in {counted(packs, 'pack')}{worth}. {packer.advice()}".rstrip()
        return {"packs": packs, "packing_saved_usd": saved, "packing": words}
    generation, sample, unseen = planned.settings.generation, packer.sample(), planned.plan.bounds.unseen_tokens
    if not (generation.takes_earlier_answers and len(sample) > 1 and sum(part.requests for part in parts) > 1):
        return {}
    try:
        packed = likely_tokens(packer.pack(sample, _SUGGESTED_ROWS), unseen)
    except (InputError, RowError):  # the model takes no pack
        return {}
    own, alone = packer.own_bytes(sample) / BYTES_PER_TOKEN, likely_tokens(sample, unseen)
    if own >= alone / 4:
        return {}
    shrunk = [
        part.model_copy(update={"tokens_alone": part.tokens, "tokens": part.tokens * packed // alone or 1})
        for part in parts
    ]
    saved = total([packing_saved_usd(planned, part, part.tokens) for part in shrunk])
    worth = (
        f"about {dollars(saved)} of {dollars(expected_usd)}"
        if saved and expected_usd
        else f"{1 - packed / alone:.0%} of the input"
    )
    if packed >= alone or (saved is not None and saved <= 0):
        return {"packing": advice} if (advice := packer.advice()) else {}
    words = f"{1 - own / alone:.0%} of the input is the same in every request."
    words += f" rows_per_request={_SUGGESTED_ROWS} would save {worth}."
    return {"packing": f"{words} Evaluate it first. {packer.advice()}".rstrip()}


def _pacing(space: Workspace, whole: PartCutter, pending: Pending, scratch: Path) -> dict[str, Any]:
    """How a run would keep to its caps, if no other held any money. Raises InputError if it would be refused."""
    planned = whole.planned
    if not (whole.parts and planned.settings.policy.cap_name):
        return {}
    if reason := why_no_cap(planned, whole.parts):
        raise InputError(reason)
    limits, jobs = [limit._replace(reserved=0.0) for limit in limits_of(space)], job_limits(space, planned)
    recent, left = partial(recent_answers, space, planned), min(limit.left for limit in limits)
    funded = wave_of(space, whole, jobs, cut_for(space, pending, scratch), limits, recent)
    if not funded.wave:
        return {"waves": 1}
    need = need_of(space, whole, jobs, recent)
    count = 1 if funded.cutter.parts[0].metered else waves(need, left) if funded.wave.expected_usd else None
    return {
        "waves": count,
        "one_wave_max_tokens": fitting_max_tokens(planned, need, left) or None,
        "pacing": funded.news,
    }


def rows_that_ask(files: PlanFiles) -> pa.BooleanArray:
    unsent = pa.concat_tables(files.requests(chunk, ["unsent"]) for chunk in files.chunks)["unsent"]
    return pc.fill_null(pc.not_equal(unsent, "skipped"), True).combine_chunks()


def _step_estimate(step: Run, files: PlanFiles, scratch: Path) -> dict[str, Any]:
    """If every row that has no good answer yet were to reach this step."""
    planned, pending = step.current.planned, find_stored(step.space, step.current, files, scratch).lookup.pending
    parts = cut_for(step.space, pending, scratch)(job_limits(step.space, planned)).parts
    return {
        "model": model_named(planned),
        "to_send": pending.count,
        "max_cost_usd": total([part.max_cost_usd for part in parts]),
        "expected_cost_usd": expected_cost(planned, parts, recent_answers(step.space, planned)).usd,
    }


def fallback_in_words(figures: Mapping[str, Any]) -> str:
    return "".join(
        f" If every row failed until then, {step['model']} would be sent {counted(step['to_send'], 'request')}: "
        f"{cost_in_words(step['expected_cost_usd'], step['max_cost_usd'])}."
        for step in figures.get("steps", ())[1:]
    )


def estimate_in_words(figures: Mapping[str, Any]) -> str:
    return (
        f"Estimate only, nothing was sent: {counted(figures['to_send'], 'request')}, "
        f"{counted(figures['jobs'], 'job')}, about {counted(figures['input_tokens'], 'input token')}. "
        f"Cost of one round: {cost_in_words(figures['expected_cost_usd'], figures['max_cost_usd'])}."
        + (f" That expects {figures['expected_from']}." if figures["expected_from"] else "")
        + fallback_in_words(figures)
        + "".join(f" {figures[name]}" for name in ("packing", "pacing") if figures.get(name))
        + f" Stored answers were looked up in the scope {figures['scope']!r}."
        + "".join(
            f" The scope {scope!r} holds answers to {count:,} of these requests, which its tasks would not send."
            for scope, count in figures["other_scopes"].items()
        )
        + " To estimate for a task, give both the same reuse_scope." * bool(figures["other_scopes"])
    )


def _other_scopes(space: Workspace, planned: Planned, pending: Pending) -> dict[str, int]:
    """How many of the pending requests each has answered. Those of this DAG's tasks are looked in first."""
    if not (pending.count and planned.settings.policy.reuse):
        return {}
    store, digest, own = space.work_dir / "store", planned.plan.settings_digest, space.scope(planned).name
    paths = (file.relative_to(store).split("/") for file in store.files() if file.name.startswith("answers-"))
    scopes = {path[0] for path in paths if path[1:2] == [digest]} - {own}
    dag = folder_name(planned.task.dag_id).rpartition("-")[0]
    found = {}
    for scope in sorted(scopes, key=lambda scope: (not scope.startswith(dag), scope))[:_MOST_SCOPES]:
        cache, lacking = Cache(store / scope / digest), pending.keys()
        tags = key_tags(pa.chunked_array([lacking]))
        with suppress(RecordError):  # a hint must not stop the estimate
            for file in cache.catalog.read().answers:
                stored = cache.narrowed(file, tags).read(["key", "status"]).filter(pc.field("status") == "ok")
                lacking = lacking.filter(pc.invert(pc.is_in(lacking, stored["key"].combine_chunks())))
        if count := pending.count - len(lacking):
            found[last_noted(store / scope, "scope") or scope] = count
    return found
