"""Runs the core inside a task: Airflow's signals, deferral and exceptions."""

from __future__ import annotations

import logging
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from datetime import datetime, timedelta
from functools import wraps
from typing import Any, Protocol, TypeVar, cast

from airflow.providers.common.compat.sdk import (
    AirflowException,
    AirflowFailException,
    AirflowNotFoundException,
    AirflowTaskTimeout,
)
from airflow.sdk.exceptions import AirflowRuntimeError
from jinja2 import TemplateError

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._airflow.arguments import Stoppable, TableTask
from airflow_provider_llm._airflow.handle import Charge, Handle, after_kill
from airflow_provider_llm._airflow.literals import is_literal
from airflow_provider_llm._airflow.reporting import announce_run, leave_note, remember_console
from airflow_provider_llm._core.contract.errors import FinalError, InputError, LLMError, RecordError
from airflow_provider_llm._core.ledger.events import Try
from airflow_provider_llm._core.run.loop import Run, name_leftovers
from airflow_provider_llm._core.storage.names import TaskRun, new_id

log = logging.getLogger(__name__)

Context = Mapping[str, Any]
Step = TypeVar("Step", bound=Callable[..., Any])


class OperatorLike(Protocol):
    """What the steps need of an operator: its arguments, and the means to defer and to be stopped."""

    _on_sigterm: Callable[[], None] | None
    _has_begun: bool

    @property
    def executor(self) -> str | None: ...
    @property
    def execution_timeout(self) -> timedelta | None: ...
    def _arguments(self) -> Mapping[str, Any]: ...
    def _options(self) -> Any: ...
    def get_template_env(self) -> Any: ...
    def defer(self, *, trigger: Any, method_name: str) -> Any: ...


def _instance(context: Context) -> Any:
    if "ti" not in context:
        raise InputError("An operator runs only as an Airflow task. Elsewhere, call run_table with the same arguments.")
    return context["ti"]


def task_run(context: Context) -> TaskRun:
    ti = _instance(context)
    map_index = -1 if ti.map_index is None else ti.map_index
    return TaskRun(dag_id=ti.dag_id, task_id=ti.task_id, run_id=ti.run_id, map_index=map_index)


def logical_date(context: Context) -> datetime | None:
    return context.get("logical_date") or getattr(context.get("dag_run"), "logical_date", None)


def this_try(context: Context, id_: str | None = None) -> Try:
    ti = _instance(context)
    return Try(id=id_ or new_id(), number=ti.try_number, max_tries=getattr(ti, "max_tries", 0) or 0)


@contextmanager
def airflow_errors() -> Iterator[None]:
    """An error that another try cannot mend is not retried."""
    try:
        yield
    except LLMError as error:
        raise (AirflowFailException if isinstance(error, FinalError) else AirflowException)(str(error)) from None


def explained(step: Step) -> Step:
    """`airflow_errors` for a step that takes its task and context first. The tab is told why it failed."""

    @wraps(step)
    def run(task: Any, context: Context, *more: Any) -> Any:
        with airflow_errors():
            try:
                return step(task, context, *more)
            except Exception as error:
                if "ti" in context and (reason := _reason_to_show(error, getattr(task, "_has_begun", False))):
                    _tell_failure(task, context, reason)
                raise

    return cast(Step, run)


def explain_template(task: Any, context: Context, name: str, error: Exception) -> None:
    """Airflow renders a task's arguments before any step runs. An error that may quote a value is only named."""
    is_about_a_name = isinstance(error, TemplateError | AirflowNotFoundException | AirflowRuntimeError)
    reason = f"{type(error).__name__}: {error}" if is_about_a_name else _reason_to_show(error, has_begun=False)
    if "ti" in context:
        _tell_failure(task, context, f"The template in {name} could not be rendered. {reason}")


def _tell_failure(task: Any, context: Context, reason: str) -> None:
    leave_note(context, "failed", reason)
    if isinstance(task, TableTask) and context["ti"].try_number > 1:
        _announce_earlier_tries(task._arguments(), context)


def _announce_earlier_tries(given: Mapping[str, Any], context: Context) -> None:
    """Airflow has deleted their XCom, by which the pages find what they cost. An evaluation has no run of its own."""
    work_dir, conn_id, column = place = [given.get(name) for name in ("work_dir", "conn_id", "output_column")]
    if "variants" not in given and is_literal(place):
        with suppress(Exception):  # this may be just what the task failed on
            uri = AirflowAccess(conn_id).work_dir(work_dir).uri
            announce_run(
                context, Handle(work_dir=uri, task=task_run(context), conn_id=conn_id, output_column=str(column))
            )


def _reason_to_show(error: Exception, has_begun: bool) -> str | None:
    """A service's message can quote a row, and `forget` cannot reach an XCom. So only our own words go there."""
    if isinstance(error, InputError | RecordError):
        return str(error)
    if has_begun or type(error) is FinalError:  # that one repeats why an earlier try stopped, as the ledger does
        return None
    return str(error) if isinstance(error, LLMError) else f"{type(error).__name__} was raised. The task's log has more."


def supervised(
    task: Stoppable | OperatorLike, context: Context, handle: Handle, run: Run
) -> AbstractContextManager[None]:
    return all_supervised(task, context, [(handle, run)])


@contextmanager
def all_supervised(
    task: Stoppable | OperatorLike, context: Context, runs: Sequence[tuple[Handle, Run]]
) -> Iterator[None]:
    """While runs on one clock work: answer SIGTERM and execution_timeout, and name the jobs that a failure leaves."""
    run = runs[0][1]
    runs = [(handle.model_copy(update={"task": step.space.task}), step) for handle, one in runs for step in one.steps]
    at_start = [(handle, one.current.by.id, one.current.policy.cancel_on_kill, one.space.state) for handle, one in runs]

    def charges() -> list[Charge]:
        return [Charge(handle, try_id, cancels, state.running_jobs) for handle, try_id, cancels, state in at_start]

    # On a thread of its own, since the main one may be deep in an upload and the process has five seconds.
    decision = threading.Thread(target=lambda: after_kill(task_run(context), charges()), daemon=True)

    def on_sigterm() -> None:
        if not run.space.clock.stopping.is_set():
            run.space.clock.stopping.set()
            decision.start()

    task._on_sigterm, task._has_begun = on_sigterm, True
    try:
        yield
    except AirflowTaskTimeout:
        for handle, try_id, cancel_on_kill, job_ids in charges():
            handle.open().stop("deadline", "execution_timeout has passed.", cancel=cancel_on_kill, try_id=try_id)
            if job_ids and not cancel_on_kill:
                log.warning(f"Timed out. Still running: {job_ids}")
        raise
    except Exception as error:
        if not run.space.clock.stopping.is_set():  # then `after_kill` says what becomes of them
            name_leftovers(error, *(one.space.state for _, one in runs))
        raise
    finally:
        if getattr(task, "mode", None) != "poke":  # such a sensor still answers for its jobs while it sleeps
            task._on_sigterm = None
        if decision.ident:
            decision.join(30)
        with suppress(LLMError):
            remember_console(task, run)


def watch_of(context: Context, handle: Handle, run: Run) -> dict[str, Any]:
    """What a trigger needs to answer for this run, and for its fallback's, while the task is deferred."""
    first, *later = (
        {
            "handle": handle.model_copy(update={"task": step.space.task}).model_dump(mode="json"),
            "pass_id": step.current.id,
            "try_id": step.current.by.id,
            "waiter": task_run(context).model_dump(),
            "cancel_on_kill": step.current.policy.cancel_on_kill,
        }
        | ({"job_ids": step.space.state.running_jobs} if step is not run else {})
        for step in run.steps
    )
    return first | ({"fallback": later} if later else {})
