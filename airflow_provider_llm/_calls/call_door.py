"""The door to a table job from a function call or a command."""

from __future__ import annotations

import logging
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager

from rich.console import Console

from airflow_provider_llm._backends import backends
from airflow_provider_llm._calls.access import call_access, default_work_dir
from airflow_provider_llm._calls.progress import progress_bar
from airflow_provider_llm._core.contract.backend import Access, Backends
from airflow_provider_llm._core.contract.description import TableJob
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.sql import SQLTable
from airflow_provider_llm._core.evaluation.doors import EvaluationDoor
from airflow_provider_llm._core.job.door import Door
from airflow_provider_llm._core.ledger.events import Try
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.leftovers import left_running, name_leftovers
from airflow_provider_llm._core.run.loop import Run
from airflow_provider_llm._core.storage.names import TaskRun, new_id

log = logging.getLogger(__name__)


class CallDoor(Door):
    repeats = True
    command = "run"

    def __init__(self, job: TableJob, access: Access, console: Console) -> None:
        work_dir = access.location(job.work_dir or default_work_dir())
        super().__init__(access, backends(access), work_dir, Try(id=new_id()))
        self._job, self._console, self._suffix = job, console, ""

    def step_aside(self) -> None:
        self._suffix = f"#{self.by.id}"

    def task_run(self, plan: Plan | None) -> TaskRun | None:
        """The same call is the same run, so repeating it finds the jobs that it left running."""
        place, scope = self._job.destination, self._job.settings.policy.reuse_scope
        if place is not None and not isinstance(place, SQLTable):
            name = str(self.access.location(place))
        elif plan is not None:  # several calls may write to one table
            name = digest([plan.fingerprint, plan.settings_digest, scope])
        else:
            return None
        return TaskRun(dag_id="airflow-llm", task_id=self.command, run_id=name + self._suffix)

    def attending(self, run: Run) -> AbstractContextManager[None]:
        return self._watching(run)

    @contextmanager
    def _watching(self, *runs: Run) -> Iterator[None]:
        spaces = [run.space for run in runs]
        with progress_bar(self._console, *spaces), _stoppable(spaces[0].clock, [space.state for space in spaces]):
            yield


class EvaluationCallDoor(CallDoor, EvaluationDoor):
    command = "evaluate"

    def backends_for(self, conn_id: str | None) -> Backends:
        return self.backends if conn_id == self._job.settings.target.conn_id else backends(call_access(conn_id))

    def attending_all(self, runs: Mapping[str, Run]) -> AbstractContextManager[None]:
        return self._watching(*runs.values())


@contextmanager
def _stoppable(clock: Clock, states: list[State]) -> Iterator[None]:
    """A first signal lets the run save what it has, and then takes its usual course. A second does not wait."""
    received: list[int] = []

    def on_signal(number: int, frame: object) -> None:
        if received:
            raise KeyboardInterrupt
        received.append(number)
        clock.stopping.set()

    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {n: signal.signal(n, on_signal) for n in numbers if signal.getsignal(n) not in (None, signal.SIG_IGN)}
    try:
        yield
    except Exception as error:
        name_leftovers(error, *states)
        raise
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
        if received and earlier[received[0]] is signal.default_int_handler:  # type: ignore[index]
            raise KeyboardInterrupt(left_running(*states)) from None
        if received:
            log.warning(f"Stopped. {left_running(*states)}")
            signal.raise_signal(received[0])
