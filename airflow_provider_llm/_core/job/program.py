"""Work that takes several jobs: a plain function that asks for stages, and is replayed from the top at each wake-up.

    def two_levels(program):
        notes = program.ask("notes", first)
        return program.ask("answers", replace(second, source=combined(notes)))

Each stage is an ordinary job with a run of its own. They share one trigger, budget, deadline, receipt and card. No
run is finished before the function is, so a try that follows a crash attaches to every stage and buys nothing again.
"""

from __future__ import annotations

import hashlib
import logging
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager, nullcontext, suppress
from datetime import UTC, datetime
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa
import pyarrow.parquet as pq

from airflow_provider_llm._core.budget.bounds import why_no_cap
from airflow_provider_llm._core.budget.expected import Later, expected_cost
from airflow_provider_llm._core.budget.limits import Spend, spend_of, within
from airflow_provider_llm._core.contract.errors import InputError, LLMError, about
from airflow_provider_llm._core.contract.prices import total
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.words import counted, dollars
from airflow_provider_llm._core.job.estimate import supposed
from airflow_provider_llm._core.job.execute import (
    Delivered,
    Earlier,
    begin,
    deliver_output,
    remove_working_files,
    writing_to,
)
from airflow_provider_llm._core.job.inputs import (
    begin_steps,
    destination_at,
    give_types,
    open_run,
    plan_job,
    run_named,
    settings_of,
)
from airflow_provider_llm._core.job.receipt import Outcome, Receipt, added_up, receipt
from airflow_provider_llm._core.job.runtime import Runtime, StageRuntime
from airflow_provider_llm._core.ledger.events import Attached, Part, Planned
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import Pass, State
from airflow_provider_llm._core.output.sink import EachTable
from airflow_provider_llm._core.planning.plan import PlanFiles
from airflow_provider_llm._core.run import decisions
from airflow_provider_llm._core.run.funding import limits_of, recent_answers
from airflow_provider_llm._core.run.loop import Overtaken, Run, name_leftovers
from airflow_provider_llm._core.run.turns import find_answers, first_parts
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.locations import Location, require_conditional_create
from airflow_provider_llm._core.storage.names import TaskRun, folder_name
from airflow_provider_llm._core.storage.scratch import scratch_folder, sweep_scratch
from airflow_provider_llm._core.storage.tables import KEY, MissingFile, mapped

log = logging.getLogger(__name__)

T = TypeVar("T")
OWN = ""  # in place of a stage's name, for the task's own run


class Bookmark(NamedTuple):
    """What a deferred program's trigger brings back."""

    passes: Mapping[str, str]  # the id of each stage's pass
    notes: Mapping[str, Any]


class Forecast(NamedTuple):
    """A stage that is planned and not begun."""

    files: PlanFiles
    space: Workspace  # as if it had begun, and so only for reading
    planned: Planned
    parts: list[Part]  # that it would send, and that no round has opened yet
    taken: Spend  # by earlier tries

    @property
    def tasks(self) -> list[TaskRun]:
        return [self.space.task.step(number) for number in range(self.planned.settings.steps_left + 1)]


class Stage(NamedTuple):
    """A stage in which every row has its outcome."""

    table: pa.Table
    run: Run
    receipt: Receipt


def run_program(
    function: Callable[[Program], T],
    job: TableSpec,
    runtime: Runtime,
    bookmark: Bookmark | None = None,
    noun: str = "stage",
) -> T:
    """`job` has the limits of all stages together. `noun` is what messages call a stage."""
    sweep_scratch()
    program = Program(job, runtime, noun)
    with program._running(bookmark or Bookmark({}, {})):
        result = function(program)
        program.finish()
    return result


class Program:
    def __init__(self, job: TableSpec, runtime: Runtime, noun: str) -> None:
        self.runtime = runtime
        self.notes: dict[str, Any] = {}  # plain JSON with no row text, which a wake-up finds as it was left
        self._job, self._noun = job, noun
        self._runtimes: dict[str, StageRuntime] = {}
        self._forecasts: dict[str, Forecast] = {}
        self._runs: dict[str, Run] = {}
        self._passes: dict[str, Pass] = {}
        self._delivered: dict[str, Delivered] = {}
        self._outcomes: dict[str, Outcome] = {}
        self._receipt: Receipt | None = None
        self._named: Exception | None = None  # an error that names the jobs it leaves already
        self._plans, self._attendance = ExitStack(), ExitStack()

    def ask(self, name: str, job: TableSpec) -> pa.Table:
        """The stage's output table, failed rows included. A runtime that cannot block leaves by an exception."""
        return self.ask_all({name: job})[name].table

    def ask_all(self, jobs: Mapping[str, TableSpec]) -> dict[str, Stage]:
        """As `ask`, for stages that run side by side."""
        with self._completed(jobs, self._begin):
            return {name: self._deliver(name, job) for name, job in jobs.items()}

    def ask_each(self, name: str, job: TableSpec, each: EachTable, later: Later | None = None) -> None:
        """As `ask`, for a table that is better taken a chunk at a time. It must fit the caps together with `later`."""
        with self._completed({name: job}, self._begin, later):
            self._delivered[name] = deliver_output(self._runs[name], job.table.output_column, None, each)

    def conclude(self, job: TableSpec, each: EachTable | None, taken: pa.Table) -> Outcome:
        """The last stage is the task's own run. It writes the destination, and its receipt is that of all stages."""
        runtime, job = self.runtime, self._timed(job)

        def begin_own(_: object) -> None:
            self._attend(OWN, self._by_our_deadline(begin(job, runtime, has_reader=each is not None)))

        with self._completed({OWN: job}, begin_own):
            run, earlier = self._runs[OWN], Earlier({name: one.receipt for name, one in self._delivered.items()}, taken)
            destination = destination_at(job.destination, job.table.output_format, runtime.access)
            self._delivered[OWN] = deliver_output(run, job.table.output_column, destination, each, None, earlier)
        self.finish()
        return self._outcomes[OWN]

    def has_begun(self, name: str) -> bool:
        return name in self._runs

    @contextmanager
    def _completed(
        self,
        jobs: Mapping[str, TableSpec],
        begin_new: Callable[[Mapping[str, TableSpec]], None],
        later: Later | None = None,
    ) -> Iterator[None]:
        for name, job in jobs.items():
            self._require_same_input(name, job)
        if new := {name: job for name, job in jobs.items() if name not in self._runs}:
            self._require_replayed(jobs)
            begin_new(new)
        runs, dropped = {name: self._runs[name] for name in jobs}, spend_of(self._dropped()).written_off()
        for name, run in runs.items():
            give_types(run, jobs[name])
            run.space.is_variant, run.space.later = name != OWN, later
            run.share_limits(self._spend_beside(run, dropped))
        try:
            with self.runtime.attending_stages(self._runs):
                self._complete(runs)
                yield
        except Exception as error:
            self._named = error
            raise

    def plan(self, jobs: Mapping[str, TableSpec]) -> dict[str, Forecast]:
        """What these stages would send. Nothing is stored, and together they must fit the budget."""
        scratch, plans = self._plans.enter_context(scratch_folder()), {}
        for name, job in jobs.items():
            (folder := scratch / folder_name(name) / "plan").mkdir(parents=True)
            runtime, job = self.runtime_of(name), self._as_stage(job)
            with self._naming(name):
                files = plan_job(job, settings_of(job), runtime, folder)
                run = open_run(job, runtime, files.plan)
                plans[name] = run, files, run.describe(files.plan, settings_of(job), runtime.by), job
        asked: dict[str, list[pa.Array]] = defaultdict(list)  # by cache, so that a shared request counts once
        for name in sorted(plans, key=lambda name: not _is_under_way(plans[name][0].space.state, plans[name][2])):
            with self._naming(name):
                self._forecasts[name] = _forecast(*plans[name], asked, scratch / folder_name(name))
        made = {name: self._forecasts[name] for name in jobs}
        earlier = [*self._begun(), *self._dropped()]
        if refusal := self._refusal(made, spend_of(earlier)):
            if not self._job.table.estimate_only:
                raise InputError(f"Nothing {'more ' * bool(self._runs)}was sent. {refusal}")
            log.warning(f"A real run would be refused. {refusal}")
        return made

    def finish(self) -> Receipt:
        """End every stage's pass, so that another try asks for the failed rows again. Returns the receipt of all."""
        if self._receipt is None:
            self._require_replayed(())
            for name, delivered in self._delivered.items():
                self._announce(name)
                self._outcomes[name] = delivered.record()
            self._attendance.close()
            self._receipt = _joint_receipt({name: each.receipt for name, each in self._delivered.items()})
        return self._receipt

    def runtime_of(self, name: str) -> StageRuntime:
        return self._runtimes.setdefault(name, StageRuntime(self.runtime, name))

    def _begun(self) -> list[State]:
        return [state for run in self._runs.values() for state in run.states]

    @contextmanager
    def _running(self, bookmark: Bookmark) -> Iterator[None]:
        runtime, self.notes = self.runtime, dict(bookmark.notes)
        try:
            with self._plans, self._attendance:
                # All at once, so that the task answers for a later stage's jobs while it replays an earlier one.
                for name, pass_id in bookmark.passes.items():
                    task = (runtime if name == OWN else self.runtime_of(name)).task_run(None)
                    assert task is not None
                    self._attend(name, run_named(task, None, runtime, pass_id))
                yield
        except Exception as error:
            if isinstance(error, MissingFile) and not self._receipt and self._is_finished_elsewhere():
                raise Overtaken("Another try finished this work first. Run it again, which buys nothing.") from None
            if error is not self._named:
                with suppress(Exception):  # the same fault may keep the ledgers from being read
                    name_leftovers(error, *self._begun(), *self._not_begun())
            raise
        finally:
            for name, run in self._runs.items() if self._receipt else ():
                remove_working_files(run, self._passes[name].id)

    def _is_finished_elsewhere(self) -> bool:
        for run in self._runs.values():
            run.space.ledger.refresh()
        return any(current.compacted for current in self._passes.values())

    def _naming(self, name: str) -> AbstractContextManager[None]:
        return nullcontext() if name == OWN else about(f"{self._noun.capitalize()} {name!r}")

    def _announce(self, name: str) -> None:
        log.info("The last stage:" if name == OWN else f"{self._noun.capitalize()} {name}:")

    def _as_stage(self, job: TableSpec) -> TableSpec:
        """The limits are the program's, and it decides what becomes of failed rows."""
        limits = self._job.settings.policy
        shared = {
            "max_cost_usd": limits.max_cost_usd,
            "max_requests": limits.max_requests,
            "budget": limits.budget,
            "max_failed_fraction": 1.0,
        }
        return self._timed(job.but(**shared))

    def _timed(self, job: TableSpec) -> TableSpec:
        """batch_until counts from the first try of the first stage, and not from that of each."""
        first = next(iter(self._passes.values()), None)
        if (
            first is None
            or first.policy.batch_until is None
            or first.policy.batch_until != job.settings.policy.batch_until
        ):
            return job
        until = first.planned.batch_until
        return job.but(batch_until=None if until is None else datetime.fromtimestamp(until, UTC))

    def _require_same_input(self, name: str, job: TableSpec) -> None:
        """Rows that the function computes must come out the same. Any other source is read once a try, as a job's."""
        if name in self._delivered:
            raise InputError(f"Two {self._noun}s are named {name!r}. Give each a name of its own.")
        inputs = self.notes.setdefault("inputs", {})
        if name not in self._runs and isinstance(job.source, pa.Table):
            inputs[name] = _digest(job.source)
        elif name in inputs and not (isinstance(job.source, pa.Table) and inputs[name] == _digest(job.source)):
            raise LLMError(
                f"The input of {self._noun} {name!r} has changed while the task waited. The next try plans it again, "
                "and reuses the answers."
            )

    def _require_replayed(self, asked: Iterable[str]) -> None:
        if self._runs.keys() - self._delivered.keys() - set(asked):
            raise LLMError(f"The {self._noun}s have changed while the task waited. The next try plans them again.")

    def _begin(self, jobs: Mapping[str, TableSpec]) -> None:
        if unplanned := {name: job for name, job in jobs.items() if name not in self._forecasts}:
            self.plan(unplanned)
        require_conditional_create(self.runtime.work_dir)
        stages = {name: self._as_stage(job) for name, job in jobs.items()}
        with writing_to(self.runtime.work_dir):
            if roster := self._roster():
                for task in (task for name in jobs for task in self._forecasts[name].tasks):
                    (roster / f"{folder_name(task.run_id)}.json").create(task.model_dump_json().encode())
            for name, job in jobs.items():
                forecast = self._forecasts[name]
                with self._naming(name):
                    run = open_run(job, self.runtime_of(name), forecast.files.plan)
                    begin_steps(run, stages[name], forecast.files, self.runtime.by)
                    self._attend(name, self._by_our_deadline(run))
        self._forecasts.clear()
        self._plans.close()

    def _by_our_deadline(self, run: Run) -> Run:
        deadline = min((self._passes[name].deadline for name in self._delivered), default=None)
        for step in run.steps:
            if deadline and deadline < (own := step.current).deadline:
                step.space.ledger.append(Attached(pass_id=own.id, by=own.by, deadline=deadline))
        return run

    def _attend(self, name: str, run: Run) -> None:
        """Whatever fails from here on, this run too records that the try has left."""
        self._attendance.enter_context(run.attending())
        self._runs[name], self._passes[name] = run, run.current

    def _complete(self, runs: Mapping[str, Run]) -> None:
        # Each takes its share of the budget before any can spend more on a retry round.
        for name, run in runs.items():
            if not run.current.turns:
                self._announce(name)
            with self._naming(name):
                run.prepare()
        while True:
            self._advance(runs, leave_live=True)  # so that no job waits to be created while others' calls go on
            if not (waits := self._advance(runs, leave_live=False)):
                return
            joint = Wait(
                watched=tuple(jobs for wait in waits.values() for jobs in wait.watched),
                until=min(wait.until for wait in waits.values()),
                poll_interval=min(wait.poll_interval for wait in waits.values()),
            )
            self.runtime.defer_stages(joint, self._runs, self.notes)
            first, *others = (run.poller(wait) for run, wait in waits.items())
            first.block(self.runtime.clock, *others)
            self.runtime.backends.renew()

    def _advance(self, runs: Mapping[str, Run], *, leave_live: bool) -> dict[Run, Wait]:
        waits = {}
        for name, run in runs.items():
            try:
                with self._naming(name):
                    if wait := run.advance(leave_live=leave_live):
                        waits[run] = wait
            except LLMError:
                stops = (state.current.stop for state in run.states if state.passes)
                if stop := next((stop for stop in stops if stop and stop[0] == "deadline"), None):
                    for step in (step for other in runs.values() if other is not run for step in other.steps):
                        current = step.space.state.current
                        step.stop(*stop, cancel=current.policy.cancel_on_kill, try_id=self._passes[name].by.id)
                raise
        return waits

    def _deliver(self, name: str, job: TableSpec) -> Stage:
        run, tables = self._runs[name], list[pa.Table]()
        # Mapped from disk, so that a stage may be larger than memory.
        delivered = deliver_output(run, job.table.output_column, None, lambda table: tables.append(mapped(table)))
        self._delivered[name] = delivered
        return Stage(pa.concat_tables(tables), run, delivered.receipt)

    def _spend_beside(self, run: Run, dropped: Spend) -> Callable[[], Spend]:
        """Each round of a stage must fit beside what the others have taken by then."""
        others = [step.space.ledger for other in self._runs.values() if other is not run for step in other.steps]
        return lambda: dropped.plus(spend_of([ledger.refresh() for ledger in others]))

    def _refusal(self, made: Mapping[str, Forecast], earlier: Spend) -> str | None:
        policy, together = self._job.settings.policy, f"The {self._noun}s together"
        if not (parts := [part for forecast in made.values() for part in forecast.parts]):
            return None
        spent, sent, _ = earlier.plus(*(forecast.taken for forecast in made.values())).written_off()
        requests = sent + sum(part.requests for part in parts)
        if policy.max_requests is not None and requests > policy.max_requests:
            return (
                f"{together} would send {counted(requests, 'request')}: more than max_requests={policy.max_requests}. "
                f"If that is intended, raise max_requests to {requests}."
            )
        if not policy.cap_name:
            return None
        for name, forecast in made.items():
            if reason := why_no_cap(forecast.planned, forecast.parts):
                return f"{self._noun.capitalize()} {name!r}: {reason}"
        if len(sending := [forecast for forecast in made.values() if forecast.parts]) == 1:
            return None  # it is judged when its turn opens, as any job is
        limits = [limit if limit.name else limit._replace(spent=spent) for limit in limits_of(sending[0].space)]
        limit, bound = min(limits, key=lambda limit: limit.left), sum(part.max_cost_usd or 0.0 for part in parts)
        if within(bound, limit.left):
            return None
        each = (expected_cost(one.planned, one.parts, recent_answers(one.space, one.planned)) for one in sending)
        if within(expected := sum(one.usd or 0.0 for one in each), limit.left):
            return None
        after = f", after the {dollars(limit.spent)} of earlier {'work' if self._runs or limit.name else 'tries'}"
        cap = f"the {dollars(limit.usd)} of the budget {limit.name!r}" if limit.name else f"max_cost_usd={limit.usd:g}"
        return (
            f"{together} would cost about {dollars(expected)} and could cost {dollars(bound)}"
            f"{after * bool(limit.spent)}: more than {cap}. Raise that, or ask about fewer rows."
        )

    def _roster(self) -> Location | None:
        """A task's budget outlasts a change of its stages, so it keeps a list of their runs."""
        task = None if self.runtime.repeats else self.runtime.task_run(None)
        return task.folder(self.runtime.work_dir) / "variants" if task else None

    def _dropped(self) -> list[State]:
        """The stages of earlier tries that this one has not asked for."""
        planned = {task for each in self._forecasts.values() for task in each.tasks}
        return self._states(self._enrolled() - self._tasks() - planned)

    def _tasks(self) -> set[TaskRun]:
        return {step.space.task for run in self._runs.values() for step in run.steps}

    def _not_begun(self) -> list[State]:
        named = {task for runtime in self._runtimes.values() if (task := runtime.task_run(None))}
        return self._states((self._enrolled() | named) - self._tasks())

    def _enrolled(self) -> set[TaskRun]:
        roster = self._roster()
        files = [file for file in roster.files() if file.name.endswith(".json")] if roster else []
        try:
            return {TaskRun.model_validate_json(data) for file in files if (data := file.read())}
        except ValueError:
            raise InputError(
                f"A file in {roster} is damaged. Delete it, and its {self._noun}'s spend is not counted."
            ) from None

    def _states(self, tasks: Iterable[TaskRun]) -> list[State]:
        return [Ledger(task.folder(self.runtime.work_dir), self.runtime.clock.now).state for task in tasks]


def _forecast(
    run: Run, files: PlanFiles, planned: Planned, job: TableSpec, asked: dict[str, list[pa.Array]], scratch: Path
) -> Forecast:
    """The run is used up. The keys that it would send are added to `asked`."""
    space, others = run.space, asked[f"{files.plan.settings_digest}/{planned.settings.policy.rows_per_request}"]
    is_under_way, taken = _is_under_way(space.state, planned), spend_of(run.states)
    found, _ = find_answers(space, *supposed(run, job, files, planned.by, scratch)[0][1:], scratch)
    shared = pa.chunked_array(others if planned.settings.policy.reuse else [], KEY).combine_chunks()
    pending = found.pending.without(shared, scratch)
    others.append(pending.keys())
    if is_under_way:
        return Forecast(files, space, planned, [], taken)
    whole_table = not found.reused and pending.count == found.pending.count
    parts = first_parts(space, planned, pending, scratch, whole_table=whole_table).parts
    return Forecast(files, space, planned, parts, spend_of(run.states))


def _is_under_way(state: State, planned: Planned) -> bool:
    if not state.passes:
        return False
    start = decisions.start(state.current, planned.plan.fingerprint, planned.settings, planned.by)
    has_parts = any(turn.parts for turn in state.current.turns)
    return bool(state.open_parts) or (start is decisions.Start.ATTACH and has_parts)


def _digest(table: pa.Table) -> str:
    """Of the values. Arrow's own bytes also depend on how the table was sliced."""
    written = pa.BufferOutputStream()
    pq.write_table(table.combine_chunks(), written)
    return hashlib.sha256(written.getvalue()).hexdigest()[:32]


def _joint_receipt(stages: Mapping[str, Receipt]) -> Receipt:
    """Rows and their counts are left to the function, which alone knows the table that it makes of the stages."""
    each = stages.values()
    return receipt(
        started_at=min((one["started_at"] for one in each), default=None),
        finished_at=max((one["finished_at"] for one in each), default=None),
        stages=dict(stages),
        reused=sum(one["reused"] for one in each),
        saved_usd=total([one["saved_usd"] for one in each]),
        **added_up(each),
    )
