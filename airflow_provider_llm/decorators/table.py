"""`@task.llm_table`: the decorated function returns the source.

A list or a frame among its arguments is taken for rows, as in `source`: it is neither rendered nor shown in the UI.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any

from airflow.sdk import XComArg
from airflow.sdk.bases.decorator import DecoratedOperator, TaskDecorator, task_decorator_factory

from airflow_provider_llm._airflow.arguments import InlineRows, linked, rendered_as_written, revealed
from airflow_provider_llm._core.contract.declarations import declared, documented, signature_with
from airflow_provider_llm._core.contract.spec import speaks_arrow
from airflow_provider_llm._core.contract.sql import Query, SQLTable
from airflow_provider_llm.operators.table import LLMTableOperator


class _LLMTableDecoratedOperator(DecoratedOperator, LLMTableOperator):
    custom_operator_name = "@task.llm_table"
    template_fields: Sequence[str] = (*DecoratedOperator.template_fields, *LLMTableOperator.template_fields)

    def __setattr__(self, name: str, value: Any) -> None:
        # Airflow assigns these again once it has fetched the values of upstream tasks.
        if name == "op_args":
            value = tuple(map(_hidden, value))
        elif name == "op_kwargs":
            value = {key: _hidden(argument) for key, argument in value.items()}
        super().__setattr__(name, value)

    def execute(self, context: Any) -> dict[str, Any]:
        try:
            from airflow.sdk.bases.decorator import determine_kwargs
        except ImportError:  # Airflow 3.1
            from airflow.utils.operator_helpers import determine_kwargs

        args = [revealed(argument) for argument in self.op_args]
        named = {key: revealed(argument) for key, argument in self.op_kwargs.items()}
        self.source = self.python_callable(*args, **determine_kwargs(self.python_callable, args, {**context, **named}))
        if isinstance(self.source, Query | SQLTable):
            self.source = rendered_as_written(
                self.source, self.python_callable, lambda text: self.render_template(text, context)
            )
        return LLMTableOperator.execute(self, context)


def _hidden(argument: Any) -> Any:
    is_list = isinstance(argument, list) and next(XComArg.iter_xcom_references(argument), None) is None
    return (
        InlineRows(argument)
        if is_list or isinstance(argument, Iterator) or speaks_arrow(argument)
        else linked(argument)
    )


def llm_table_task(python_callable: Callable[..., Any] | None = None, **kwargs: Any) -> TaskDecorator:
    # What the task returns is the receipt, whatever the function is annotated to return.
    kwargs.setdefault("multiple_outputs", False)
    return task_decorator_factory(python_callable, decorated_operator_class=_LLMTableDecoratedOperator, **kwargs)


_ARGUMENTS = {name: argument for name, argument in declared(LLMTableOperator).items() if name != "source"}
llm_table_task.__doc__ = documented(__doc__, _ARGUMENTS, in_airflow=True)
llm_table_task.__signature__ = signature_with(llm_table_task, _ARGUMENTS, keep_kwargs=True)  # type: ignore[attr-defined]
