"""A table job as a function."""

from __future__ import annotations

from collections.abc import Callable
from difflib import get_close_matches
from functools import wraps
from typing import Any, ParamSpec, TypeVar

from rich.console import Console

from airflow_provider_llm._calls.access import call_access
from airflow_provider_llm._calls.call_door import CallDoor
from airflow_provider_llm._calls.table_result import TableResult
from airflow_provider_llm._core.contract.arguments import CallArguments
from airflow_provider_llm._core.contract.declarations import declared, documented, signature_with, with_defaults
from airflow_provider_llm._core.contract.description import TableJob
from airflow_provider_llm._core.job import steps

P = ParamSpec("P")
T = TypeVar("T")


def takes(declarations: Callable[P, object]) -> Callable[[Callable[..., T]], Callable[P, T]]:
    """Gives a function the declared arguments, for editors and at run time."""
    arguments = declared(declarations)

    def decorate(function: Callable[..., T]) -> Callable[P, T]:
        @wraps(function)
        def checking_names(*args: P.args, **kwargs: P.kwargs) -> T:
            for name in kwargs.keys() - arguments.keys():
                hint = "".join(f" Did you mean {near!r}?" for near in get_close_matches(name, arguments, 1))
                raise TypeError(f"{function.__name__}() got an unexpected keyword argument {name!r}.{hint}")
            return function(*args, **kwargs)

        checking_names.__signature__ = signature_with(function, arguments, keep_kwargs=False)  # type: ignore[attr-defined]
        checking_names.__doc__ = documented(function.__doc__, arguments, in_airflow=False)
        return checking_names

    return decorate


@takes(CallArguments)
def run_table(source: Any, **arguments: Any) -> TableResult:
    """Ask a model about every row of a table, and return the table with the answers.

    This is the job of `LLMTableOperator`, with no scheduler or database. `destination` is optional. Ctrl-C keeps
    the answers so far, and the same call goes on from there. Raises `LLMError` where the task would fail; if a
    table was made, the error's `result` holds it.
    """
    job = TableJob.of(with_defaults(CallArguments, {"source": source, **arguments}))
    door = CallDoor(job, call_access(job.settings.target.conn_id), Console(stderr=True))
    results = [TableResult()]
    receipt, error = steps.execute(
        job, door, lambda table: results[-1]._add(table), lambda: results.append(TableResult())
    )
    result = results[-1]
    result.receipt = receipt
    result._index_like(source, job)
    if error:
        error.result = result
        raise error
    return result
