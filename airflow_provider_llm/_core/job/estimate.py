"""Says what a run would send and could cost."""

from __future__ import annotations

import logging
from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.compute as pc

from airflow_provider_llm._core.cache.files import SEGMENT
from airflow_provider_llm._core.cache.lookup import Pending, segments_of
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.results import PREDICTED
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.sql import SQLTable
from airflow_provider_llm._core.contract.words import cost_in_words, counted
from airflow_provider_llm._core.job.fallback import rows_to_ask, stored_good
from airflow_provider_llm._core.job.incremental import plan_of
from airflow_provider_llm._core.job.inputs import destination_at, open_run, settings_of
from airflow_provider_llm._core.job.receipt import Receipt, receipt
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import Part, Planned, Try
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run.budget import budget_problem, output_bound
from airflow_provider_llm._core.run.earlier_caches import earlier_caches
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.partition import PartCutter
from airflow_provider_llm._core.run.turns import (
    changed_settings,
    find_stored,
    first_parts,
    job_limits,
    last_noted,
    log_lookup,
    scope_of,
    warn_of_buying_again,
)
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.status.account import model_named
from airflow_provider_llm._core.storage.names import folder_name
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.spool import key_tags
from airflow_provider_llm._core.storage.tables import MissingFile

log = logging.getLogger(__name__)

_MOST_SCOPES = 20  # besides its own, that an estimate looks in

_TOKENS_PER_FIELD = 20
_TOKENS_OF_FREE_TEXT = 200


def estimate(job: TableSpec, runtime: Runtime) -> Receipt:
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
        steps = supposed(run, job, files, runtime.by, scratch)
        planned, files = run.current.planned, steps[0][2]
        found = find_stored(run.space, run.current, files, scratch).lookup
        changed = changed_settings(run.space, planned) if found.pending.count else ()
        warn_of_buying_again(run.space, files, found, changed, scratch)
        cutter = first_parts(run.space, planned, found.pending, scratch, whole_table=not found.reused)
        later = [_step_estimate(step, own, scratch) for step, _, own in steps[1:]]
        elsewhere = _other_scopes(run.space, planned, found.pending)
    parts, plan, to_send = cutter.parts, files.plan, found.pending.count
    log_lookup(run.current, found, changed)
    output_tokens = output_bound(planned)
    expected = expected_cost(planned, parts, recent_answers(run.space, planned) if parts else SEGMENT.empty_table())
    figures: dict[str, Any] = {
        "to_send": to_send,
        "jobs": sum(not part.live for part in parts),
        "on_demand": sum(part.requests for part in parts if part.live),
        "input_tokens": sum(part.tokens for part in parts),
        "max_output_tokens": None if output_tokens is None else to_send * output_tokens,
        "max_cost_usd": total([part.max_cost_usd for part in parts]),
        "expected_cost_usd": expected.usd,
        "expected_from": expected.basis,
        "scope": scope_of(planned),
        "other_scopes": elsewhere,
    }
    if later:
        own = {name: figures[name] for name in ("to_send", "max_cost_usd", "expected_cost_usd")}
        figures["steps"] = [{"model": model_named(planned), **own}, *later]
    log.info(estimate_in_words(figures))
    if settings.policy.predicts and to_send:
        log.info("These figures are for buying every row. How many are predicted instead shows only in a real run.")
    if problem := budget_problem(run.space.state, planned, parts, run.space.elsewhere(), changed):
        verdict = "could be stopped between two rounds" if settings.policy.predicts else "would be refused"
        log.warning(f"A real run {verdict}. {problem}")
    skipped = {"unchanged": plan.reading.unchanged} if plan.reading else {}
    return skipped | receipt(
        rows=plan.rows, reused=plan.rows - plan.unsent - to_send, changed=list(changed), estimate=figures
    )


def supposed(run: Run, job: TableSpec, files: PlanFiles, by: Try, scratch: Path) -> list[tuple[Run, Pass, PlanFiles]]:
    """Each step as if it had begun, with the rows that it may have to ask about. The run is then only for reading."""
    plans = list(zip(run.steps, (files, *files.fallback), strict=True))
    for (step, plan), own in zip(plans, (job, *job.fallback), strict=True):
        step.space.ledger.suppose(step.describe(plan.plan, settings_of(own), by))
    if not job.fallback:
        return [(run, run.current, files)]
    steps, left = [], rows_that_ask(files)
    for number, (step, plan) in enumerate(plans):
        steps.append((step, step.current, replace(plan, only=rows_to_ask(plans[number:], left, scratch))))
        left = pc.and_not(left, stored_good(step, plan, left, scratch))
    return steps


def rows_that_ask(files: PlanFiles) -> pa.BooleanArray:
    unsent = pa.concat_tables(files.requests(chunk, ["unsent"]) for chunk in files.chunks)["unsent"]
    return pc.fill_null(pc.not_equal(unsent, "skipped"), True).combine_chunks()


def _step_estimate(step: Run, files: PlanFiles, scratch: Path) -> dict[str, Any]:
    """If every row that has no good answer yet were to reach this step."""
    planned, pending = step.current.planned, find_stored(step.space, step.current, files, scratch).lookup.pending
    parts = PartCutter(planned, scratch).cut(pending, job_limits(step.space, planned))
    return {
        "model": model_named(planned),
        "to_send": pending.count,
        "max_cost_usd": total([part.max_cost_usd for part in parts]),
        "expected_cost_usd": expected_cost(planned, parts, recent_answers(step.space, planned)).usd,
    }


def estimate_in_words(figures: Mapping[str, Any]) -> str:
    return (
        f"Estimate only, nothing was sent: {counted(figures['to_send'], 'request')}, "
        f"{counted(figures['jobs'], 'job')}, about {counted(figures['input_tokens'], 'input token')}. "
        f"Cost of one round: {cost_in_words(figures['expected_cost_usd'], figures['max_cost_usd'])}."
        + (f" That expects {figures['expected_from']}." if figures["expected_from"] else "")
        + "".join(
            f" If every row failed until then, {step['model']} would be sent {counted(step['to_send'], 'request')}: "
            f"{cost_in_words(step['expected_cost_usd'], step['max_cost_usd'])}."
            for step in figures.get("steps", ())[1:]
        )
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


def recent_answers(space: Workspace, planned: Planned) -> pa.Table:
    """Those of today's settings. With none, those of the last settings that gave the same kind of answer."""
    if len(found := _latest_of(space.cache(planned))):
        return found
    with suppress(RecordError):  # a guess will do
        last, (others, _) = last_noted(space.scope(planned), "shelf"), earlier_caches(space, planned)
        for other in sorted(others, key=lambda other: other.folder.name != last):
            if len(found := _latest_of(other)):
                break
    return found


def _latest_of(cache: Cache) -> pa.Table:
    columns = ["status", "input_tokens", "output_tokens"]
    found = SEGMENT.empty_table().select(columns)
    for segment in reversed(segments_of(cache, cache.catalog.read())[-20:]):
        if len(found) < 5_000:
            with suppress(MissingFile):  # merged meanwhile
                found = pa.concat_tables(
                    [found, segment.read(columns).filter(pc.field("status") != PREDICTED)[-5_000:]]
                )
    return found


class Expected(NamedTuple):
    usd: float | None
    basis: str | None  # for people


def expected_cost(planned: Planned, parts: Sequence[Part], recent: pa.Table) -> Expected:
    """Input is counted from the text to send, and output from the `recent` answers, or else guessed."""
    if not parts:
        return Expected(0.0, None)
    if any(part.max_cost_usd is None for part in parts):
        return Expected(None, None)
    answer_tokens, basis = _answer_tokens(planned, recent)
    costs = []
    for part in parts:
        price = planned.tariff.expected(live=part.live, flex=planned.settings.generation.flex)
        assert price is not None
        rate = price.rate(part.tokens // part.requests)
        costs.append((part.tokens * rate.input + part.requests * answer_tokens * rate.output) / 1e6)
    return Expected(total([*costs]), basis)


def _answer_tokens(planned: Planned, recent: pa.Table) -> tuple[float, str]:
    generation, most = planned.settings.generation, output_bound(planned) or 0
    if generation.task == "embedding":
        return 0, "no output tokens"
    lengths = recent.filter(pc.field("status") != "error")["output_tokens"].drop_null()
    if len(lengths):
        mean = pc.mean(pc.min_element_wise(lengths, most)).as_py()
        return mean, f"{counted(mean, 'output token')} a request, the mean of {counted(len(lengths), 'stored answer')}"
    fields = len((generation.output_schema or {}).get("properties", ()))
    guess = min(most, (fields * _TOKENS_PER_FIELD or _TOKENS_OF_FREE_TEXT) * max(1, planned.plan.bounds.answers))
    return (
        guess,
        f"{counted(guess, 'output token')} a request, a guess that leaves out reasoning, since no answer is stored",
    )
