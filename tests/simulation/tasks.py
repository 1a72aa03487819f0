"""What Airflow does with a task: tries, retries, deferral, signals and clears."""

from contextlib import contextmanager, suppress
from dataclasses import dataclass
from types import SimpleNamespace

import pyarrow as pa

from airflow_provider_llm._core.contract.backend import Backends
from airflow_provider_llm._core.contract.errors import FinalError, LLMError
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.job import execute
from airflow_provider_llm._core.job.inputs import run_named
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import Try
from airflow_provider_llm._core.run.loop import Overtaken
from airflow_provider_llm._core.run.waiting import Poller
from airflow_provider_llm._core.storage.names import TaskRun, new_id
from tests.simulation.scheduler import SimulatedClock
from tests.simulation.service import Backend
from tests.simulation.storage import StorageDown

GRACE_SECONDS = 5.0  # between SIGTERM and SIGKILL
PLENTY_USD = 1_000.0


@dataclass
class Deferred(BaseException):
    wait: object
    pass_id: str
    try_id: str


class SimulatedRuntime(Runtime):
    def __init__(self, world, task, process):
        access = SimpleNamespace(location=world.location, connection=lambda conn_id: None)
        backends = Backends(lambda target, asked: Backend(world.services[target.service], target, asked, access))
        by = Try(id=new_id(), number=task.try_number, max_tries=task.max_tries)
        self.repeats = process.is_call = bool(task.plan.twins)
        by = Try(id=by.id) if self.repeats else by
        super().__init__(access, backends, world.work_dir, by)
        self.clock = SimulatedClock(world.scheduler, process)
        self.process, self.try_id = process, None
        self._name, self._defers = TaskRun(dag_id="dag", task_id="task", run_id=task.name), task.plan.defers

    def task_run(self, plan):
        return self._name

    def step_aside(self):
        self._name = self._name.model_copy(update={"run_id": f"{self._name.run_id}#{self.by.id}"})

    @contextmanager
    def attending(self, run):
        self.try_id = run.current.by.id
        yield

    def complete(self, run):
        if not self._defers:
            run.complete()
        elif wait := run.advance():
            raise Deferred(wait, run.current.id, run.current.by.id)

    def open(self, job, pass_id=None):
        return run_named(self._name, job, self, pass_id)

    def stop(self, job, try_id):
        for step in self.open(job).steps:
            step.stop("killed", "Failed.", cancel=True, try_id=try_id)


class Task:
    """One task instance. `runtime` belongs to the worker or trigger that Airflow believes to be running it."""

    def __init__(self, world, plan):
        self.world, self.plan, self.name = world, plan, plan.name
        self.arguments, self.tables = dict(plan.arguments), [plan.texts]
        self.try_number, self.max_tries = 0, plan.retries
        self.state, self.error, self.runtime = "waiting", None, None
        self._is_trigger, self._turn, self.unfinished_calls = False, 0, 0
        self._later(plan.starts_at, self._try)
        for seconds, changes in plan.twins:
            world.scheduler.after(plan.starts_at + seconds, lambda changes=changes: self._twin(changes))

    @property
    def ended(self):
        return self.state in ("success", "failed")

    def clear(self):
        self.evict()
        self.runtime, self.state, self.max_tries = None, "waiting", self.try_number + self.plan.retries
        self._later(self.world.random.uniform(3, 8), self._try)

    def edit(self, texts):
        if not self.plan.twins:  # calls have no order, so none has the newer table
            self.tables.append(texts)
        self.clear()

    def lift_limit(self):
        """False if no limit on money is left to lift."""
        if self.arguments.pop("max_cost_usd", None):
            return True
        budget = self.arguments.get("budget")
        if is_tight := bool(budget) and budget["usd"] < PLENTY_USD:
            self.arguments["budget"] = budget | {"usd": PLENTY_USD}
        return is_tight

    def mark_failed(self):
        runtime, scheduler = self.runtime, self.world.scheduler
        if self.ended:
            return
        if runtime and runtime.try_id and self.arguments["cancel_on_kill"] and not runtime.repeats:
            # In a worker this is a thread that the exit waits for, so it shares only the SIGKILL.
            process = self.world.process(f"{self.name}.stop", self)
            stopper = SimulatedRuntime(self.world, self, process)
            job = TableSpec.of({**self.arguments, "source": self.tables[-1]})
            self.world.start(process, lambda: stopper.stop(job, runtime.try_id))
            if not self._is_trigger:
                scheduler.after(GRACE_SECONDS, lambda: scheduler.end(process, killed=True))
        self.evict()
        self.runtime, self.state, self.error = None, "failed", None
        self._turn += 1

    def evict(self):
        runtime, scheduler = self.runtime, self.world.scheduler
        if runtime and runtime.try_id and not self._is_trigger:
            scheduler.note("is told to stop", runtime.process)
            runtime.clock.tell_to_stop()
        if runtime:
            scheduler.after(
                0 if self._is_trigger else GRACE_SECONDS, lambda: scheduler.end(runtime.process, killed=True)
            )

    def lose_touch(self):
        """Airflow takes the worker for dead and goes on without it, but it is still at work."""
        if self.runtime and not self._is_trigger:
            self.runtime = None
            self._failed(None)

    def _later(self, seconds, action):
        self._turn += 1
        turn = self._turn
        self.world.scheduler.after(seconds, lambda: turn == self._turn and action())

    def _try(self):
        self.try_number += 1
        table = (self.name, len(self.tables) - 1)
        self._work(table, execute.execute)

    def _twin(self, changes):
        runtime = SimulatedRuntime(self.world, self, self.world.process(f"{self.name}.twin", self))
        self._work((self.name, 0), execute.execute, runtime, changes)

    def _work(self, table, step, runtime=None, changes=()):
        texts = self.tables[table[1]]
        columns, arguments = (
            {"run": [self.name] * len(texts), "edit": [table[1]] * len(texts), "text": texts},
            dict(changes),
        )
        if self.world.upkeep.has_subjects:
            columns["who"] = pa.array([self.world.upkeep.subject_of(self.name, text) for text in texts], pa.string())
            arguments["subject_column"] = "who"
        job = TableSpec.of({**self.arguments, **arguments, "source": pa.table(columns)})
        runtime, ending, started_at = runtime or self._open_runtime(is_trigger=False), [], self.world.scheduler.now
        runtime.process.budget_usd = self.arguments.get("budget", {}).get("usd")

        def work():
            try:
                ending.append(step(job, runtime).error)
            except (Deferred, LLMError, StorageDown) as error:
                ending.append(error)
            said = "defers" if isinstance(ending[0], Deferred) else f"fails: {ending[0]!r}" if ending[0] else "succeeds"
            self.world.scheduler.note(said)
            if runtime.repeats and isinstance(ending[0], Overtaken):
                self.world.violate("taken over", f"{runtime.process.name} gave way to a call that does the same work")
            if ending[0] is None:
                self.world.outputs.reported(job.destination, table, started_at)

        def on_end():
            self.unfinished_calls += runtime.repeats and ending != [None]
            if self.runtime is not runtime:
                return
            self.runtime = None
            if ending and isinstance(ending[0], Deferred):
                self._trigger(table, ending[0])
            elif ending == [None]:
                self.state = "success"
            else:
                self._failed(ending[0] if ending else None)

        self.world.start(runtime.process, work, on_end)

    def _trigger(self, table, deferred):
        runtime = self._open_runtime(is_trigger=True)
        runtime.try_id = deferred.try_id

        def resume(job, runtime):
            return execute.go_on(job, runtime, runtime.open(job, deferred.pass_id))

        def on_end():
            if self.runtime is runtime:
                self.runtime = None
                again = (self._trigger, deferred) if runtime.process.killed else (self._work, resume)
                self._later(self.world.random.uniform(0.5, 10), lambda: again[0](table, again[1]))

        def poll():
            with suppress(StorageDown):
                runtime.clock.set_by(runtime.task_run(None).folder(runtime.work_dir))
            Poller(deferred.wait, runtime.backends).block(runtime.clock)

        self.world.start(runtime.process, poll, on_end)

    def _open_runtime(self, is_trigger):
        process = self.world.process(f"{self.name}.{self.try_number}{'t' if is_trigger else 'w'}", self)
        process.cap = self.arguments.get("max_cost_usd")
        self.runtime, self.state, self._is_trigger = SimulatedRuntime(self.world, self, process), "running", is_trigger
        return self.runtime

    def _failed(self, error):
        self.error = error
        if isinstance(error, FinalError) or self.try_number > self.max_tries:
            self.state = "failed"
        else:
            self.state = "waiting"
            self._later(self.world.random.choice((3, 5, 20)), self._try)
