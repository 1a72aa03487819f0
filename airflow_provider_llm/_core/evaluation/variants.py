"""The variants of an evaluation: their plans, their shared budget, their estimate and their answers."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.cache.files import Segment
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.evaluation import ANSWER_COLUMN, EvaluationJob, naming
from airflow_provider_llm._core.contract.prices import cost_in_words, dollars, total
from airflow_provider_llm._core.contract.results import Result
from airflow_provider_llm._core.contract.settings import Policy, Settings
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted
from airflow_provider_llm._core.evaluation import sample as reading
from airflow_provider_llm._core.evaluation.labels import check_fields, check_sample, is_labelled, label_columns
from airflow_provider_llm._core.evaluation.metrics import Variant, VariantRun, marks_of
from airflow_provider_llm._core.evaluation.projection import FullRun, Survey, Usage, full_run, projected_cost
from airflow_provider_llm._core.evaluation.runtime import EvaluationRuntime, VariantRuntime
from airflow_provider_llm._core.evaluation.sample import Sample, draw
from airflow_provider_llm._core.job.estimate import expected_cost, recent_answers
from airflow_provider_llm._core.job.execute import finish
from airflow_provider_llm._core.job.inputs import Opened, open_run, plan_job, settings_of
from airflow_provider_llm._core.job.receipt import Receipt
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import Part, Planned, Try
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.parsing.types import task_answer_type
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.budget import Spend, spend_of, why_no_cap, within
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.run.turns import find_answers, first_parts
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, folder_name
from airflow_provider_llm._core.storage.scratch import scratch_folder
from airflow_provider_llm._core.storage.tables import KEY

log = logging.getLogger(__name__)

_TOKENS = ("input_tokens", "output_tokens", "cache_read_tokens", "cache_write_tokens")


class VariantPlan(NamedTuple):
    run: Run  # not begun
    files: PlanFiles
    settings: Settings


class Forecast(NamedTuple):
    planned: Planned
    parts: list[Part]  # that no round has opened yet
    taken: Spend  # by earlier tries


def forecasts(variant_plans: Mapping[str, VariantPlan], by: Try, scratch: Path) -> dict[str, Forecast]:
    """What each would send, where a request that several share counts once. Nothing is stored; the runs are used up."""
    under_way = {name for name, variant_plan in variant_plans.items() if _is_under_way(variant_plan, by)}
    claimed: dict[str, list[bytes]] = defaultdict(list)  # by cache
    made = {}
    for name in sorted(variant_plans, key=lambda name: name not in under_way):
        (run, files, settings), folder = variant_plans[name], scratch / folder_name(name)
        folder.mkdir()
        with naming(name):
            planned, taken = run.describe(files.plan, settings, by), spend_of([run.space.state])
            run.space.ledger.suppose(planned)
            found, _ = find_answers(run.space, run.current, files, folder)
            others = claimed[files.plan.settings_digest]
            pending = found.pending.without(pa.array(others if settings.policy.reuse else [], KEY), folder)
            others += [key for block in pending.blocks(["key"]) for key in block["key"].to_pylist()]
            if name in under_way:
                made[name] = Forecast(planned, [], taken)
            else:
                whole_table = not found.reused and pending.count == found.pending.count
                parts = first_parts(run.space, planned, pending, folder, whole_table=whole_table).parts
                made[name] = Forecast(planned, parts, spend_of([run.space.state]))
    return {name: made[name] for name in variant_plans}


def _is_under_way(variant_plan: VariantPlan, by: Try) -> bool:
    state = variant_plan.run.space.state
    if not state.passes:
        return False
    attaches = decisions.start(state.current, variant_plan.files.plan.fingerprint, variant_plan.settings, by)
    has_parts = any(turn.parts for turn in state.current.turns)
    return bool(state.open_parts) or (attaches is decisions.Start.ATTACH and has_parts)


def refusal(made: Mapping[str, Forecast], policy: Policy, dropped_usd: float) -> str | None:
    """Why the variants together would break a limit. `dropped_usd` went to variants of earlier tries."""
    parts = [part for forecast in made.values() for part in forecast.parts]
    if not parts:
        return None
    requests = sum(part.requests for part in parts) + sum(forecast.taken.requests for forecast in made.values())
    if policy.max_requests is not None and requests > policy.max_requests:
        return (
            f"The variants together would send {counted(requests, 'request')}: "
            f"more than max_requests={policy.max_requests}. "
            f"If that is intended, raise max_requests to {requests}."
        )
    if policy.max_cost_usd is None:
        return None
    for name, forecast in made.items():
        if reason := why_no_cap(forecast.planned, forecast.parts):
            return f"Variant {name!r}: {reason}"
    bound = sum(part.max_cost_usd or 0.0 for part in parts)
    spent = dropped_usd + sum(forecast.taken.usd for forecast in made.values())
    if within(spent + bound, policy.max_cost_usd):
        return None
    earlier = f", after the {dollars(spent)} of earlier tries" if spent else ""
    return (
        f"The variants together could cost {dollars(bound)}{earlier}: more than max_cost_usd={policy.max_cost_usd:g}. "
        "Raise max_cost_usd, or lower sample or max_tokens."
    )


def share_limits(runs: Mapping[str, Run], dropped_usd: float) -> None:
    """From here on, each round of each variant must fit beside what the others have taken."""
    for run in runs.values():
        others = [other.space.ledger for other in runs.values() if other is not run]

        def elsewhere(others: Sequence[Ledger] = others) -> Spend:
            taken = spend_of([ledger.refresh() for ledger in others])
            return taken._replace(usd=taken.usd + dropped_usd)

        run.space.elsewhere = elsewhere


def enrol(runtime: Runtime, tasks: Sequence[TaskRun]) -> None:
    """A task's budget outlasts a change of its variants, so it keeps a list of their runs."""
    if roster := _roster(runtime):
        for task in tasks:
            (roster / f"{folder_name(task.run_id)}.json").create(task.model_dump_json().encode())


def spent_by_dropped(runtime: Runtime, tasks: Sequence[TaskRun]) -> float:
    roster = _roster(runtime)
    files = [file for file in roster.files() if file.name.endswith(".json")] if roster else []
    try:
        enrolled = {TaskRun.model_validate_json(data) for file in files if (data := file.read())}
    except ValueError:
        raise InputError(f"A file in {roster} is damaged. Delete it, and its variant's spend is not counted.") from None
    return spend_of(
        [Ledger(task.folder(runtime.work_dir), runtime.clock.now).state for task in enrolled - set(tasks)]
    ).usd


def _roster(runtime: Runtime) -> Location | None:
    task = None if runtime.repeats else runtime.task_run(None)
    return task.folder(runtime.work_dir) / "variants" if task else None


class SamplePlans(NamedTuple):
    whole: Opened
    sample: Sample
    expected: str | dict[str, str] | None
    variant_plans: dict[str, VariantPlan]
    warnings: list[str]


def enter(job: EvaluationJob, runtime: EvaluationRuntime, scratch: Path) -> SamplePlans:
    options, output_types = job.options, {name: variant.output_type for name, variant in job.variants.items()}
    check_fields(options.expected, output_types, options.min_accuracy)
    runtimes = runtime.of_variants(job)
    for name, variant in job.variants.items():
        with naming(name):
            _require_judgeable(variant, runtimes[name])
    whole = reading.open_whole(job.shared, runtime, scratch)
    if not whole.rows.schema.names:
        raise InputError("The source has no rows, so there is nothing to evaluate.")
    if expected := reading.spelled_as_in(whole.rows, options.expected):
        is_labelled(pa.Table.from_batches([], whole.rows.schema), expected)
    with naming(first := next(iter(runtimes))):
        asked = reading.columns_read(reading.drawn_by(job), runtimes[first], whole.rows)
    sample = draw(whole.rows, asked, expected, options.sample, options.seed, job.shared.table.limit, scratch)
    if not sample.source_rows:
        raise InputError("The source has no rows, so there is nothing to evaluate.")
    warnings = check_sample(sample.batch.table, expected, output_types, options.min_accuracy)

    variant_plans = {}
    for name, variant in job.variants.items():
        (folder := scratch / f"plan-{folder_name(name)}").mkdir()
        with naming(name):
            settings, sampled = settings_of(variant), replace(variant, source=whole._replace(rows=sample.rows))
            files = plan_job(sampled, settings, runtimes[name], folder)
            variant_plans[name] = VariantPlan(open_run(variant, runtimes[name], files.plan), files, settings)
        read = reading.columns_read(variant, runtimes[name], whole.rows)
        if expected and (shown := [column for column in label_columns(expected).values() if column in read]):
            warnings.append(f"The prompt of {name} reads the labels in {shown[0]!r}, which flatters its accuracy.")
    for warning in warnings:
        log.warning(warning)
    return SamplePlans(whole, sample, expected, variant_plans, warnings)


def survey(job: EvaluationJob, runtime: EvaluationRuntime, entry: SamplePlans) -> Survey:
    """Each variant is planned over the whole source, which is how its distinct requests are counted."""
    full_runs, sample = {}, entry.sample
    for name, own_runtime in runtime.of_variants(job).items():
        _, files, settings = entry.variant_plans[name]
        with naming(name), scratch_folder() as scratch:
            if sample.size < sample.source_rows:
                files = plan_job(replace(job.variants[name], source=entry.whole), settings, own_runtime, scratch)
            backend = own_runtime.backends.get(settings.target, settings.generation)
            full_runs[name] = full_run(files, backend, settings.policy.mode, scratch)
    return Survey(
        rows=sample.source_rows,
        labelled_rows=sample.labelled_rows,
        expected=entry.expected,
        full_runs=full_runs,
        warnings=tuple(entry.warnings),
    )


def _require_judgeable(job: TableSpec, runtime: VariantRuntime) -> None:
    settings = settings_of(job)
    if task_answer_type(runtime.backends.get(settings.target, settings.generation)):
        raise InputError(f"Only text and typed answers can be judged, not those of task={settings.generation.task!r}.")


def estimate_of(job: EvaluationJob, entry: SamplePlans, forecasts: Mapping[str, Forecast]) -> dict[str, Any]:
    variants: dict[str, dict[str, Any]] = {}
    for name, (planned, parts, _) in forecasts.items():
        variants[name] = {
            "model": model_named(job.variants[name]),
            "to_send": sum(part.requests for part in parts),
            "max_cost_usd": total([part.max_cost_usd for part in parts]),
            "expected_cost_usd": expected_cost(
                planned, parts, recent_answers(entry.variant_plans[name].run.space, planned)
            ).usd,
        }
    costs = {name: total([each[name] for each in variants.values()]) for name in ("max_cost_usd", "expected_cost_usd")}
    return {
        "rows": entry.sample.source_rows,
        "sample": entry.sample.size,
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


class Answered(NamedTuple):
    variant: Variant
    kept: VariantRun
    receipt: Receipt
    gaps: int  # rows whose last outcome is a passing fault


def answered(name: str, job: TableSpec, run: Run, whole: FullRun) -> Answered:
    planned = run.current.planned
    files = run.space.plan_files(planned)
    requests = pa.concat_tables(files.requests(chunk, ["key", "max_input_tokens"]) for chunk in files.chunks)
    keys, (results, faulty) = requests["key"].to_pylist(), _results(run)
    sizes = dict(zip(keys, requests["max_input_tokens"].to_pylist(), strict=True))
    usage = [Usage(size, results[key]) for key, size in sizes.items() if key]
    kept, tables = VariantRun(run.space.folder, run.current.id, marks_of(files)), list[pa.Table]()
    log.info(f"Variant {name}:")
    receipt = finish(run, ANSWER_COLUMN, None, tables.append).receipt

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


def model_named(job: TableSpec) -> str:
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
        for file in space.answer_files(run.current):
            for stored in Segment(file).read(["key", "max_tokens", "status", "retry", *_TOKENS]).to_pylist():
                key, room = stored.pop("key"), stored.pop("max_tokens") or 0
                faulty.discard(key)
                if stored.pop("retry") and stored["status"] == "error":
                    faulty.add(key)
                if min(room, stored["output_tokens"] or 0) > most:
                    stored |= {"status": "truncated", "output_tokens": most}
                results[key].append(Result(**stored))
    return results, faulty
