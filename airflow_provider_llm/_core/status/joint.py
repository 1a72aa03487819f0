"""Several runs as one, with a line for each: the steps of a fallback, or the levels of a job with groups."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from itertools import count, takewhile
from typing import Any, cast

from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.status.account import SUMMED_COUNTS, RunFigures, packing_together
from airflow_provider_llm._core.status.overview import Overview, Phase, Rows, RunLine, TryCost, read_overview, rows_in
from airflow_provider_llm._core.storage.locations import Location
from airflow_provider_llm._core.storage.names import TaskRun, level_name

_BY_URGENCY: tuple[Phase, ...] = ("stopped", "refused", "running", "waiting", "planning", "finished")


def joined(lines: Sequence[RunLine], rows: Rows, earlier: Sequence[Overview], head: Overview) -> Overview:
    """`head` is the run that lends the model, the limits and the receipt. A line's run may be a joint one itself.

    Only the caller knows how the lines' `rows` make those of the whole. `earlier` are runs that only earlier tries
    had, whose dollars and open jobs still count.
    """
    runs = [line.run for line in lines]
    paid = [*runs, *earlier]
    at_work = [line.run for line in lines if line.rows and not line.run.answered]
    phases = {run.phase for run in at_work} | {run.phase for run in runs if run.phase == "stopped"}
    phase = min(phases, key=_BY_URGENCY.index, default=head.phase)
    shown = next((run for run in at_work if run.waiting_for), at_work[0] if at_work else head)
    each: list[Any] = [run.figures for run in runs]
    figures = {
        **head.figures,
        **{name: sum(one[name] for one in each) for name in SUMMED_COUNTS},
        **{name: total([one[name] for one in each]) for name in ("cost_usd", "cache_saved_usd")},
        "packing": packing_together(each),
        "run_cost_usd": total([run.figures["run_cost_usd"] for run in paid]),
        "doubtful_usd": total([run.figures["doubtful_usd"] for run in paid]),
    }
    return replace(
        head,
        phase="running" if phase == "planning" and runs[0].answered else phase,
        why_stopped=next((run.why_stopped for run in runs if run.why_stopped), None),
        rows=rows,
        figures=cast(RunFigures, figures),
        sent=sum(run.sent for run in runs),
        to_send=sum(run.to_send for run in runs),
        resent=sum(run.resent for run in runs),
        unchecked=sum(run.unchecked for run in runs),
        batch_until=shown.batch_until,
        round=shown.round,
        max_rounds=shown.max_rounds,
        wave=shown.wave,
        jobs=[job._replace(line=_within(line.name, job.line)) for line in lines for job in line.run.jobs]
        + [job for run in earlier for job in run.jobs if job.ended_at is None],
        tries=_tries([one for run in paid for one in run.tries]),
        known_usd=sum(run.known_usd for run in paid),
        paid_before=any(run.paid_before for run in runs),
        under_way_usd=total([run.under_way_usd for run in paid]),
        waiting_for=shown.waiting_for,
        waiting_until=shown.waiting_until,
        remarks=list(dict.fromkeys(remark for run in runs for remark in run.remarks)),
        answered=all(run.answered for run in runs),
        lines=[
            flat
            for line in lines
            for flat in [own._replace(name=_within(line.name, own.name)) for own in line.run.lines] or [line]
        ],
    )


def _within(outer: str, inner: str) -> str:
    return f"{outer}, {inner.lower()}" if inner else outer


def _tries(costs: Sequence[TryCost]) -> list[TryCost]:
    """Those that overlap become one."""
    tries: list[TryCost] = []
    for cost in sorted(costs, key=lambda cost: cost.first):
        if tries and cost.first <= (one := tries[-1]).last:
            tries[-1] = one._replace(last=max(one.last, cost.last), usd=total([one.usd, cost.usd]))
        else:
            tries.append(cost)
    return tries


def with_fallback(runs: Sequence[Overview]) -> Overview:
    """`runs` are those of every step that any try has begun, in order. No I/O."""
    steps = [head := runs[0]]
    for run in runs[1:]:
        if run.follows != steps[-1].pass_id:
            break
        steps.append(run)
    if head.receipt:
        taken: list[Rows | None] = [rows_in(step | {"reused": 0}) for step in head.receipt.get("steps", [head.receipt])]
    else:
        taken = [step.rows if step.has_rows or step is head else None for step in steps]
    lines = [
        RunLine(f"Fallback {number}" if number else "First choice", step, rows)
        for number, (step, rows) in enumerate(zip(steps, taken, strict=False))
    ]
    whole = joined(lines, head.rows if head.receipt else _rows_so_far(steps), runs[len(steps) :], head)
    # A try can die between the first step's record of the end and the others'.
    return replace(whole, phase=head.phase, why_stopped=head.why_stopped) if head.receipt else whole


def _rows_so_far(steps: Sequence[Overview]) -> Rows:
    """A row that fails is open again, until the last step has had it."""
    rows = replace(
        steps[0].rows,
        total=steps[0].planned_rows,
        ok=sum(step.rows.ok for step in steps),
        failed=0 if steps[-1].steps_left else steps[-1].rows.failed,
        reused=sum(step.rows.reused for step in steps),
    )
    return replace(rows, repeats=min(max(step.rows.repeats for step in steps), rows.total - rows.done))


def with_levels(levels: Sequence[Overview], own: Overview | None) -> Overview:
    """`levels` are all that any try has begun, in order. The job's `own` run begins after them. No I/O."""
    runs = [*levels, own] if own else levels
    latest = max(run.last_try for run in runs)
    lines = [
        RunLine(level_name(number).capitalize(), _in_parts(level), _parts(level.rows))
        for number, level in enumerate(levels, 1)
        if level.last_try == latest
    ]
    earlier = [run for run in runs if run.last_try != latest]
    if own and own.last_try == latest:
        whole = joined([*lines, RunLine("Last level", own, own.rows)], own.rows, earlier, own)
        return replace(whole, lines=whole.lines if lines else own.lines)
    # A level's receipt and samples are not the job's.
    top = replace(lines[-1].run, receipt=None, written=None, phase="running")
    return replace(joined(lines, top.rows, earlier, top), unit="part", answered=False)


def _in_parts(level: Overview) -> Overview:
    lines = [line._replace(rows=line.rows and _parts(line.rows)) for line in level.lines]
    return replace(level, rows=_parts(level.rows), lines=lines)


def _parts(rows: Rows) -> Rows:
    """A level also has a row for each group that only waits for the last."""
    return replace(rows, total=rows.total - rows.skipped, skipped=0)


def read_job(work_dir: Location, task: TaskRun) -> Overview | None:
    """A job with all its levels, and all steps of their fallback. None if there are no records."""
    # Looked for, and not named in an XCom, which Airflow deletes with each try.
    found = (_read_steps(work_dir, task.stage(level_name(number))) for number in count(1))
    levels, own = cast(list[Overview], list(takewhile(bool, found))), _read_steps(work_dir, task)
    return with_levels(levels, own) if levels else own


def _read_steps(work_dir: Location, task: TaskRun) -> Overview | None:
    head = read_overview(work_dir, task.folder(work_dir))
    if head is None or not head.most_steps_left:
        return head
    later = (read_overview(work_dir, task.step(n + 1).folder(work_dir)) for n in range(head.most_steps_left))
    return with_fallback([head, *filter(None, later)])
