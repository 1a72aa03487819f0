"""A job in a function call or a command: its name, its progress bar and its signals."""

from __future__ import annotations

import logging
import signal
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager
from functools import cache

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TimeElapsedColumn, TimeRemainingColumn

from airflow_provider_llm._backends import open_backend
from airflow_provider_llm._calls.access import call_access, default_work_dir
from airflow_provider_llm._core.contract.backend import Access, Backends
from airflow_provider_llm._core.contract.requests import digest
from airflow_provider_llm._core.contract.spec import TableSpec
from airflow_provider_llm._core.contract.sql import SQLTable
from airflow_provider_llm._core.job.runtime import Runtime
from airflow_provider_llm._core.ledger.events import RoundOpened, Try
from airflow_provider_llm._core.ledger.state import State, Turn
from airflow_provider_llm._core.planning.plan import Plan
from airflow_provider_llm._core.run.clock import Clock
from airflow_provider_llm._core.run.loop import Run, left_running, name_leftovers
from airflow_provider_llm._core.run.workspace import Workspace
from airflow_provider_llm._core.storage.names import TaskRun, new_id

log = logging.getLogger(__name__)

_Draw = Callable[[int, int, str], None]
_NOTEBOOK_SECONDS = 0.2  # Jupyter drops a kernel's messages when they come too fast


class CallRuntime(Runtime):
    repeats = True

    def __init__(
        self, job: TableSpec, access: Access, console: Console, command: str = "run", task: TaskRun | None = None
    ) -> None:
        """With `task`, the run has that name, and is one piece of work for good."""
        work_dir = access.location(job.work_dir or default_work_dir())
        access_for = cache(lambda conn_id: access if conn_id == job.settings.target.conn_id else call_access(conn_id))
        # A step or a variant may name another connection than the job does.
        services = Backends(lambda target, generation: open_backend(access_for(target.conn_id), target, generation))
        super().__init__(access, services, work_dir, Try(id=new_id()))
        self._job, self._console, self._suffix = job, console, ""
        self._command, self._task = command, task
        if task:
            self.repeats = False

    def step_aside(self) -> None:
        self._suffix = f"#{self.by.id}"

    def task_run(self, plan: Plan | None) -> TaskRun | None:
        """The same call is the same run, so repeating it finds the jobs that it left running."""
        if self._task:
            return self._task
        place, scope = self._job.destination, self._job.settings.policy.reuse_scope
        if place is not None and not isinstance(place, SQLTable):
            name = str(self.access.location(place))
        elif plan is not None:  # several calls may write to one table
            name = digest([plan.fingerprint, plan.settings_digest, scope])
        else:
            return None
        return TaskRun(dag_id="airflow-llm", task_id=self._command, run_id=name + self._suffix)

    def attending(self, run: Run) -> AbstractContextManager[None]:
        return self.attending_stages({"": run})

    @contextmanager
    def attending_stages(self, runs: Mapping[str, Run]) -> Iterator[None]:
        spaces = [step.space for run in runs.values() for step in run.steps]
        with progress_bar(self._console, *spaces), _stoppable(spaces[0].clock, [space.state for space in spaces]):
            yield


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


@contextmanager
def progress_bar(console: Console, *spaces: Workspace) -> Iterator[None]:
    """The bar counts the requests of each run's latest round, or the features that are being computed."""
    with _in_notebook() if console.is_jupyter else _in_terminal(console) as draw:
        done_by_part: dict[str, int] = {}

        def show(state: State, done: dict[str, int]) -> None:
            done_by_part.update(done)
            turns = [turn for space in spaces for turn in space.state.current.turns[-1:]]
            parts = [p for turn in turns for p in turn.parts if p.opened is _latest(turn) and not p.replaced]
            if parts:
                completed = sum(p.part.requests if p.collected else done_by_part.get(p.part.id, 0) for p in parts)
                draw(completed, sum(p.part.requests for p in parts), "requests")

        for space in spaces:
            space.on_progress, space.on_features = show, lambda done, total: draw(done, total, "features")
        yield


def _latest(turn: Turn) -> RoundOpened:
    return next((opened for opened in reversed(turn.rounds) if opened.parts), turn.rounds[0])


@contextmanager
def _in_terminal(console: Console) -> Iterator[_Draw]:
    columns = (
        BarColumn(),
        MofNCompleteColumn(),
        "{task.description}",
        TimeElapsedColumn(),
        "left:",
        TimeRemainingColumn(),
    )
    # Redirected, a caller's own prints would move to stderr with the bar.
    shown = Progress(*columns, console=console, transient=True, redirect_stdout=False, disable=not console.is_terminal)
    with shown as progress:
        bar = progress.add_task("", visible=False)
        yield lambda done, total, what: progress.update(
            bar, total=total, completed=done, description=what, visible=True
        )


@contextmanager
def _in_notebook() -> Iterator[_Draw]:
    """Plain HTML, which needs no widget extension."""
    from IPython.display import DisplayHandle

    handle, drawn_at = DisplayHandle(), 0.0

    def draw(completed: int, total: int, what: str) -> None:
        nonlocal drawn_at
        if completed == total or time.monotonic() >= drawn_at + _NOTEBOOK_SECONDS:
            text = f"{completed:,}/{total:,} {what}"
            bar = {"text/plain": text, "text/html": f'<progress value="{completed}" max="{total}"></progress> {text}'}
            (handle.update if drawn_at else handle.display)(bar, raw=True)
            drawn_at = time.monotonic()

    yield draw
