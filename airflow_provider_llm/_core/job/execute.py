"""Runs a table job, from its description to its receipt, behind any runtime."""

from __future__ import annotations

import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from airflow_provider_llm._core.budget.limits import Spend
from airflow_provider_llm._core.contract.errors import InputError, Interrupted, LLMError
from airflow_provider_llm._core.contract.settings import Policy
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.job.estimate import estimate
from airflow_provider_llm._core.job.fallback import answers_of
from airflow_provider_llm._core.job.incremental import plan_of, read_late
from airflow_provider_llm._core.job.inputs import (
    begin_steps,
    destination_at,
    locations_of,
    open_run,
    run_named,
    settings_of,
    source_of,
)
from airflow_provider_llm._core.job.receipt import Outcome, Receipt, conclude, receipt, receipt_of
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import Finished
from airflow_provider_llm._core.ledger.state import Pass
from airflow_provider_llm._core.output.folder import keep_in
from airflow_provider_llm._core.output.folder_lock import Owner
from airflow_provider_llm._core.output.join import Assembly
from airflow_provider_llm._core.output.places import note_destination
from airflow_provider_llm._core.output.sink import EachTable, Sink, deliver, is_withheld
from airflow_provider_llm._core.parsing.types import AnswerType, answer_type_for, task_answer_type
from airflow_provider_llm._core.planning.plan import Plan, PlanFiles
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.loop import Overtaken, Run, compact, name_leftovers
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location, require_conditional_create
from airflow_provider_llm._core.storage.scratch import scratch_folder, sweep_scratch
from airflow_provider_llm._core.storage.tables import MissingFile

log = logging.getLogger(__name__)


class Earlier(NamedTuple):
    """What a program's earlier stages took for the rows of its last."""

    receipts: Mapping[str, Receipt]
    by_row: pa.Table  # input_tokens, output_tokens, cost_usd and reused


class Delivered(NamedTuple):
    """Output that is written, of a pass that is not finished yet."""

    receipt: Receipt
    record: Callable[[], Outcome]  # finishes the pass


def execute(
    job: TableSpec, runtime: Runtime, each: EachTable | None = None, forget_shown: Callable[[], None] = lambda: None
) -> Outcome:
    """The whole job. `each` is shown the output table a chunk at a time, from the start again after `forget_shown`."""
    if job.table.estimate_only:
        return Outcome(estimate(job, runtime), None)
    if not runtime.repeats:
        return go_on(job, runtime, begin(job, runtime, has_reader=each is not None), each)
    with scratch_folder() as scratch:
        with _naming_leftovers(runtime):
            files, destination = _checked_plan(job, runtime, each is not None, True, (), scratch)
            run = _attach(job, runtime, files, destination)
        own = [owner for step in run.steps for owner in step.space.state.passes if owner.id == step.pass_id]
        # A call is no try of another. They share a name only so that one can go on where the other stopped.
        try:
            return go_on(job, runtime, run, each)
        except Overtaken:
            state = run.space.state
            if state.passes and state.current.planned.plan.fingerprint != files.plan.fingerprint:
                raise  # a later call writes other rows to the same place
        forget_shown()
        runtime.step_aside()
        spent, run = Spend().plus(*map(_spent_by, own)), _attach(job, runtime, files, destination)
        run.share_limits(lambda: spent)
        return go_on(job, runtime, run, each)


def begin(
    job: TableSpec,
    runtime: Runtime,
    *,
    has_reader: bool = False,
    writes: bool = True,
    later: Sequence[Sink | None] = (),
) -> Run:
    """Check the destination, plan the table, and attach to the run or start it.

    Other tasks will write `later`, where None stands for a place that is not known yet.
    """
    with scratch_folder() as scratch, _naming_leftovers(runtime):
        return _attach(job, runtime, *_checked_plan(job, runtime, has_reader, writes, later, scratch))


@contextmanager
def _naming_leftovers(runtime: Runtime) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        with suppress(Exception):  # the same fault may keep the ledger from being read
            if task := runtime.task_run(None):
                name_leftovers(error, *run_named(task, None, runtime).states)
        raise


def checked_sinks(
    job: TableSpec, runtime: Runtime, *, has_reader: bool, later: Sequence[Sink | None] = ()
) -> tuple[Sink | None, Sequence[Sink | None]]:
    """The job's own destination, and every place that its rows are written to."""
    destination = destination_at(job.destination, job.table.output_format, runtime.access)
    places = [destination, *later] if destination else later
    for sink in filter(None, places):
        sources: list[Location | None] = [*locations_of(source_of(job), runtime.access)]
        for source in sources or [None]:
            sink.check(source, runtime.work_dir)
    if not (destination or has_reader):
        raise InputError("destination is missing: name the folder that the table is written to.")
    return destination, places


def rehearse(job: TableSpec, runtime: Runtime, *, has_reader: bool) -> None:
    """Raise now what the job would raise when it begins, for a program that must pay for other stages first."""
    with scratch_folder() as scratch:
        if destination := _checked_plan(job, runtime, has_reader, True, (), scratch)[1]:
            destination.reserve(None, runtime.clock)


def _checked_plan(
    job: TableSpec, runtime: Runtime, has_reader: bool, writes: bool, later: Sequence[Sink | None], scratch: Path
) -> tuple[PlanFiles, Sink | None]:
    sweep_scratch()
    settings = settings_of(job)
    destination, places = checked_sinks(job, runtime, has_reader=has_reader or not writes, later=later)
    own = task_answer_type(runtime.backends.get(settings.target, settings.generation))
    if writes and not destination and own:
        _require_place_for(own.has_files, destination)
    files = plan_of(job, settings, runtime, places[0] if len(places) == 1 else None, scratch)
    for sink in filter(None, places):
        read_late(sink, files.plan, job.source, runtime.access, runtime.task_run(None), runtime.logical_date)
        admit(sink, files, own or answer_type_for(job.output_type), job.table.output_column, settings.policy)
    return files, destination


def _attach(job: TableSpec, runtime: Runtime, files: PlanFiles, destination: Sink | None) -> Run:
    require_conditional_create(runtime.work_dir)
    run = open_run(job, runtime, files.plan)
    if destination:
        owner = Owner.of(run.space.task, runtime.by.number, work_of(files.plan))
        destination.reserve(owner, runtime.clock, partial(_has_left, run.space))
    with writing_to(runtime.work_dir):
        begin_steps(run, job, files, runtime.by)
    return run


@contextmanager
def writing_to(work_dir: Location) -> Iterator[None]:
    try:
        yield
    except (PermissionError, NotADirectoryError, FileNotFoundError) as error:
        raise InputError(f"work_dir {work_dir} cannot be written: {error}") from None


def admit(destination: Sink | None, files: PlanFiles, answer_type: AnswerType, column: str, policy: Policy) -> None:
    """Raise InputError if the destination cannot take the planned rows."""
    if destination:
        _require_place_for(answer_type.has_files, destination)
        assembly = Assembly(answer_type, column, marks_predictions=policy.min_agreement is not None)
        destination.admit(files, assembly.schema(files.source_rows(0)), column)


def go_on(job: TableSpec, runtime: Runtime, run: Run, each: EachTable | None = None) -> Outcome:
    """To the end, after which the run keeps no copy of its rows."""
    with runtime.attending(run):
        current, destination = run.current, destination_at(job.destination, job.table.output_format, runtime.access)
        try:
            runtime.complete(run)
            read_late(
                destination,
                current.planned.plan,
                job.source,
                runtime.access,
                runtime.task_run(None),
                runtime.logical_date,
            )
            outcome = finish(run, job.table.output_column, destination, each)
        except MissingFile:
            _require_current(run, current.id)
            if not current.compacted:
                raise
            if each or not (current.receipt and _still_holds(destination, current.receipt, runtime.clock)):
                raise Overtaken("Another try finished this work first. Run it again, which buys nothing.") from None
            failure = LLMError("Another try finished this work first, and too many of its rows failed.")
            return Outcome(current.receipt, None if current.succeeded else failure)
    remove_working_files(run, current.id)
    return outcome


def _still_holds(sink: Sink | None, made: Receipt, clock: Clock) -> bool:
    return bool(sink and made["destination"] == sink.spelling and not sink.was_replaced(made, clock))


def remove_working_files(run: Run, pass_id: str) -> None:
    try:
        # The first step goes first, since a try that finds it whole needs the others.
        if compact(run.space.ledger, pass_id):
            for step in run.steps[1:]:
                state = step.space.ledger.refresh()
                if state.passes and state.current.planned.settings.follows == pass_id:
                    compact(step.space.ledger, pass_id := state.current.id)
    except OSError as error:
        log.warning(f"The working files in {run.space.folder} were not removed: {error}")


def finish(
    run: Run,
    column: str,
    destination: Sink | None,
    each: EachTable | None = None,
    max_failed_fraction: float | None = None,
) -> Outcome:
    """Write the output of a pass in which every row has its outcome, and record that it is finished."""
    return deliver_output(run, column, destination, each, max_failed_fraction).record()


def deliver_output(
    run: Run,
    column: str,
    destination: Sink | None,
    each: EachTable | None,
    max_failed_fraction: float | None = None,
    earlier: Earlier | None = None,
) -> Delivered:
    space, current, steps = run.space, run.current, list(map(answers_of, run.steps))
    files, _, answer_type, *_ = steps[0]
    _require_place_for(answer_type.has_files, destination)
    later_passes = [step.current.id for step in run.steps[1:]]
    own_buyers = [owner.id for state in run.states for owner in state.passes]
    assembly = Assembly(answer_type, column, own_buyers, current.policy.min_agreement is not None, destination)
    if destination:
        destination.expect(files)
        note_destination(space.folder, destination.spelling)
    tolerated = current.policy.max_failed_fraction if max_failed_fraction is None else max_failed_fraction
    with run.attending(), scratch_folder() as scratch:
        answer_type.keep_file = partial(keep_in, scratch)
        tables = assembly.tables(steps, scratch, earlier and earlier.by_row)
        spelling = destination.spelling if destination else None
        make_receipt = partial(
            receipt_of, run, assembly, spelling, space.clock.now, earlier.receipts if earlier else {}
        )
        require_current = partial(_require_current, run, current.id)
        made = deliver(
            tables, column, make_receipt, destination, each, scratch, space.clock, require_current, tolerated
        )

    def record() -> Outcome:
        withheld = is_withheld(destination, made, tolerated)
        assembly.samples.store(space.folder, current.id, assembly.reasons, withheld=withheld)
        saved_rows = min(assembly.savings.rows, assembly.reused)  # a row may reuse the outcomes of several steps
        if not space.ledger.append(Finished(pass_id=current.id, receipt=made, saved_rows=saved_rows)):
            require_current()  # another try of the same pass may have finished it, which is no failure
        for step, own, pass_id in zip(run.steps[1:], made.get("steps", ())[1:], later_passes, strict=True):
            step.space.ledger.append(Finished(pass_id=pass_id, receipt=receipt(**own)))
        return conclude(made, assembly, tolerated, destination)

    return Delivered(made, record)


def work_of(plan: Plan) -> str:
    return f"{plan.fingerprint[:16]}-{plan.settings_digest[:16]}"


def _require_current(run: Run, pass_id: str) -> None:
    run.space.ledger.refresh()
    # A task that follows a handle is tied to no pass, so `run.current` alone does not tell.
    if run.current.id != pass_id:
        raise Overtaken("A newer try, with other input or settings, has taken over this run.")
    if run.current.stop:
        raise Interrupted(f"The run was stopped before this try had finished. {run.current.stop[1]}")


def _spent_by(owner: Pass) -> Spend:
    """With the most that its open parts can add."""
    parts = [part for turn in owner.turns for part in turn.parts if part.intents]
    costs = (
        part.collected.budget_usd if part.collected else part.part.max_cost_usd for part in parts if not part.replaced
    )
    return Spend(sum(filter(None, costs)) + sum(part.doubtful_usd for part in parts))


def _has_left(space: Workspace, owner: Owner) -> bool:
    state = replace(space, task=space.task.model_copy(update={"map_index": owner.map_index})).state
    return bool(state.passes) and state.current.by.number > owner.try_number


def _require_place_for(files: bool, destination: Sink | None) -> None:
    if files and destination is None:
        raise InputError("This task's answers are files, which need a destination.")
    if files and destination and not destination.takes_files:
        raise InputError("This task's answers are files, which need a folder as their destination.")
