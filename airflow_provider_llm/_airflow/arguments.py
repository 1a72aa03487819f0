"""How operators take their arguments, and what those that run a table job share. Cheap to import."""

from __future__ import annotations

import ast
import inspect
import logging
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import partial, wraps
from typing import TYPE_CHECKING, Annotated, Any, Self

from airflow.providers.common.compat.sdk import AirflowFailException, AirflowSensorTimeout, AirflowSkipException, conf
from airflow.sdk import BaseOperator, XComArg
from airflow.sdk.bases.operator import partial as airflows_partial
from airflow.sdk.definitions._internal.mixins import ResolveMixin
from airflow.sdk.definitions.mappedoperator import OperatorPartial
from pydantic import Field

from airflow_provider_llm._airflow.literals import is_literal, is_rows, refusing
from airflow_provider_llm._backends import service_named
from airflow_provider_llm._core.contract.arguments import JobArguments
from airflow_provider_llm._core.contract.declarations import (
    Declared,
    Setting,
    Templated,
    declared,
    documented,
    signature_with,
    with_defaults,
)
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.settings import Strict, Target
from airflow_provider_llm._core.contract.spec import check_arguments, fields_of
from airflow_provider_llm._core.contract.sql import Query, SQLTable
from airflow_provider_llm._core.contract.words import counted

log = logging.getLogger(__name__)

DEFAULT_DEFERRABLE = conf.getboolean("operators", "default_deferrable", fallback=False)


class InlineRows:
    """Hides rows from Airflow, which would render their text as templates, copy them and store them with the DAG."""

    def __init__(self, rows: Any) -> None:
        self.rows = rows

    def __repr__(self) -> str:
        return (
            f"<{counted(len(self.rows), 'row')}>"
            if isinstance(self.rows, list | tuple)
            else f"<{type(self.rows).__name__}>"
        )

    def __deepcopy__(self, memo: object) -> Self:
        return self


def revealed(value: Any) -> Any:
    if isinstance(value, _Linked | Overrides):
        return value.value
    return value.rows if isinstance(value, InlineRows) else value


def arguments_of(task: Any) -> Mapping[str, Any]:
    """Those of another task in the DAG, not rendered. A mapped task keeps its arguments apart."""
    return getattr(task, "partial_kwargs", None) or vars(task)


class TaskOptions(Strict):
    """The arguments that concern a task and not its job, checked."""

    deferrable: bool = False
    return_rows: bool | None = None
    max_xcom_bytes: Annotated[int, Field(ge=0)] = 0


class DeclaredTask(Declared):
    """A subclass with `constructor=True` gets an `__init__`, `template_fields` and `help()` from its declarations."""

    if TYPE_CHECKING:  # editors take Airflow's arguments from its fields, which lack these or type them too narrowly
        dag: Any = None
        sla: Any = None
        task_display_name: Any = None
        trigger_rule: Any = None
        weight_rule: Any = None
        retry_delay: Any = None
        params: Any = None
        resources: Any = None
        inlets: Any = None
        outlets: Any = None
        on_execute_callback: Any = None
        on_failure_callback: Any = None
        on_success_callback: Any = None
        on_retry_callback: Any = None
        on_skipped_callback: Any = None
        pre_execute: Any = None
        post_execute: Any = None
        pool: Any = None

    def __init_subclass__(cls, constructor: bool = False, **options: Any) -> None:
        super().__init_subclass__(**options)
        if not constructor:
            return
        arguments = declared(cls)

        def __init__(self: DeclaredTask, **kwargs: Any) -> None:
            given = {name: kwargs.pop(name, argument.default) for name, argument in arguments.items()}
            super(cls, self).__init__(**kwargs)
            for name, value in given.items():
                setattr(self, name, linked(value))
            with refusing(vars(self)["task_id"]):
                self._check_literals()

        __init__.__signature__ = signature_with(__init__, arguments, keep_kwargs=True)  # type: ignore[attr-defined]
        __init__.__qualname__ = f"{cls.__qualname__}.__init__"
        cls.__doc__ = documented(cls.__doc__, arguments, in_airflow=True)
        cls.__init__ = __init__  # type: ignore[method-assign]
        cls.template_fields = tuple(name for name, argument in arguments.items() if argument.templated)  # type: ignore[attr-defined]

    def render_template(self, content: Any, context: Any, jinja_env: Any = None, seen_oids: Any = None) -> Any:
        render = partial(super().render_template, context=context, jinja_env=jinja_env, seen_oids=seen_oids)  # type: ignore[misc]
        if isinstance(content, Overrides):
            return content.rendered(render)
        value = content.value if isinstance(content, _Linked) else content
        if isinstance(value, Query | SQLTable) and id(content) not in (seen_oids or ()):
            return _rendered_query(value, render)
        return render(content)

    def _do_render_template_fields(
        self, parent: Any, template_fields: Any, context: Any, *more: Any, **named: Any
    ) -> None:
        """The one method through which both plain and mapped tasks are rendered."""
        for name in template_fields:
            try:
                super()._do_render_template_fields(parent, [name], context, *more, **named)  # type: ignore[misc]
            except Exception as error:
                from airflow_provider_llm._airflow.execution import explain_template

                if parent is self:
                    explain_template(self, context, name, error)
                raise

    def _arguments(self) -> dict[str, Any]:
        """As they stand: once the task runs, Airflow has rendered them."""
        return {name: revealed(value) for name, value in with_defaults(type(self), vars(self)).items()}

    def _options(self) -> TaskOptions:
        return fields_of(TaskOptions, self._arguments())

    def _check(self, arguments: dict[str, Any]) -> None:
        check_arguments(arguments)
        if not arguments.keys().isdisjoint(TaskOptions.model_fields):
            fields_of(TaskOptions, arguments)
        for step in (arguments, *arguments.get("fallback", ())):
            if step.get("model"):
                service_named(Target.parse(step["model"], None, None).service)

    def _check_literals(self) -> None:
        """Runs when the task is built. A task whose arguments are not a table job's has its own."""

        def is_final(name: str, value: object) -> bool:
            if name in ("prompt", "system") and isinstance(value, str):
                return True
            if isinstance(revealed(value), Query | SQLTable):
                return True  # their checks pass over what comes later
            # Airflow calls a function that it finds in a template field.
            return is_literal(value) and not (callable(value) and arguments[name].templated)

        arguments = declared(type(self))
        given = {n: v for n, v in with_defaults(type(self), vars(self)).items() if v is not arguments[n].default}
        final = {name: revealed(value) for name, value in given.items() if is_final(name, value)}
        self._check(final | {name: value.literal() for name, value in given.items() if isinstance(value, Overrides)})


class DeclaredSensor(DeclaredTask):
    if TYPE_CHECKING:  # Airflow's arguments for sensors, for editors
        mode: Any = None
        poke_interval: Any = None
        timeout: Any = None
        soft_fail: Any = None
        silent_fail: Any = None
        never_fail: Any = None
        exponential_backoff: Any = None
        max_wait: Any = None

    @contextmanager
    def _failing_softly(self) -> Iterator[None]:
        """Airflow applies `soft_fail` and `never_fail` only to a sensor that it pokes itself."""
        try:
            yield
        except (AirflowSensorTimeout, AirflowFailException) as error:
            if self.soft_fail or self.never_fail:
                raise AirflowSkipException(str(error)) from None
            raise


class Deferrable(Declared):
    deferrable: Annotated[Setting[bool], "Wait in the triggerer, and leave the worker free meanwhile."] = (
        DEFAULT_DEFERRABLE
    )


class Stoppable:
    """Passes Airflow's SIGTERM on to the work in progress."""

    _on_sigterm: Callable[[], None] | None = None
    _has_begun = False  # from then on, an error may hold a service's words

    def on_kill(self) -> None:
        if self._on_sigterm:
            self._on_sigterm()


class Traceable(DeclaredTask):
    """Gives the OpenLineage provider the task's source and destination."""

    def get_openlineage_facets_on_start(self) -> Any:
        from airflow_provider_llm._airflow.lineage import operator_lineage

        return operator_lineage(self._arguments())


class JobFollower(Stoppable, DeclaredTask):
    """A task that takes up a job which another began."""

    job: Annotated[Templated[Any], "The output of LLMBatchCreateOperator, or the id of a job that was made elsewhere."]
    service: Annotated[str, "The service of a job that was made elsewhere."] = "bedrock"
    conn_id: Annotated[Templated[str | None], "The connection to the service of a job that was made elsewhere."] = None
    options: Annotated[
        Templated[Mapping[str, Any] | None], "The service's own settings, for a job that was made elsewhere."
    ] = None

    def _check(self, arguments: dict[str, Any]) -> None:
        super()._check(arguments)
        if isinstance(arguments.get("job"), str):
            service_named(Target.parse(f"{self.service}:", None, None).service)
        elif not isinstance(job := arguments.get("job", {}), Mapping):
            raise not_a_job(job)


def not_a_job(job: object) -> InputError:
    return InputError(f"job must be the output of LLMBatchCreateOperator or a job's id, not {type(job).__name__}.")


class JudgesAnswers(Declared):
    output_type: Annotated[
        Any, "The type of an answer. It is taken from the create task when that is in the same DAG."
    ] = None


class TableTask(Stoppable, Traceable, JobArguments, BaseOperator):
    ui_color = "#e8ddff"

    def __setattr__(self, name: str, value: Any) -> None:
        # Also catches rows from an upstream task, which Airflow assigns when it renders the templates.
        super().__setattr__(name, _rows_hidden(name, value))

    @classmethod  # type: ignore[misc]
    @wraps(airflows_partial)
    def partial(cls, **kwargs: Any) -> Any:
        # Airflow stores these arguments with the DAG before any task is built.
        with refusing(kwargs.get("task_id", "")):
            check_arguments({name: value for name, value in kwargs.items() if isinstance(value, Query | SQLTable)})
        unmapped = super().partial(**{name: _rows_hidden(name, value) for name, value in kwargs.items()})
        # Airflow takes these from the inherited constructor's signature, as None, on which a mapped task crashes.
        for name in ("inlets", "outlets"):
            unmapped.kwargs[name] = unmapped.kwargs.get(name) or []
        unmapped.__class__ = _LinkingPartial  # Airflow offers no hook between `partial` and `expand`
        return unmapped


def _rows_hidden(name: str, value: Any) -> Any:
    if (name == "variants" and isinstance(value, Mapping)) or (name == "fallback" and isinstance(value, list | tuple)):
        return Overrides(value)
    return InlineRows(value) if name == "source" and is_rows(value) else linked(value)


class Overrides(ResolveMixin):
    """The variants of an evaluation, or the entries of a fallback."""

    def __init__(self, value: Mapping[str, Any] | Sequence[Any]) -> None:
        self.value = value

    def rendered(self, render: Callable[[Any], Any]) -> Any:
        """Each override is treated as the task's argument of that name is."""

        def argument(name: str, given: Any) -> Any:
            if name == "fallback" and isinstance(given, list | tuple):
                return Overrides(given).rendered(render)
            return render(given) if _is_templated(name) else given

        def one(given: Any) -> Any:
            return (
                {name: argument(name, given[name]) for name in given} if isinstance(given, Mapping) else render(given)
            )

        if isinstance(self.value, Mapping):
            return {name: one(given) for name, given in self.value.items()}
        return list(map(one, self.value))

    def literal(self) -> Any:
        """With the default in place of whatever Airflow fills in later."""
        return self.rendered(lambda given: given if is_literal(given) and not callable(given) else None)

    def iter_references(self) -> Iterator[tuple[Any, str]]:
        found: list[Any] = []
        self.rendered(found.append)
        return XComArg.iter_xcom_references(found)

    def __repr__(self) -> str:
        # A function's own would hold its address, which makes a new version of the DAG at each parse.
        if isinstance(self.value, Mapping):
            return f"<variants {', '.join(map(str, self.value))}>"
        return f"<fallback of {counted(len(self.value), 'entry', 'entries')}>"

    def __deepcopy__(self, memo: object) -> Self:
        return self


def _is_templated(name: str) -> bool:
    return name in declared(JobArguments) and declared(JobArguments)[name].templated


class _Linked(ResolveMixin):
    """Shows Airflow the upstream outputs inside a Query or an SQLTable, where it would not look."""

    def __init__(self, value: Query | SQLTable) -> None:
        self.value = value

    def iter_references(self) -> Iterator[tuple[Any, str]]:
        return _references(self.value)

    def __repr__(self) -> str:
        return repr(self.value)

    def __deepcopy__(self, memo: object) -> Self:
        return self


def linked(value: Any) -> Any:
    # Any other stays the same object, by which Airflow knows a mapped value that it must not render.
    return _Linked(value) if isinstance(value, Query | SQLTable) and any(_references(value)) else value


class _LinkingPartial(OperatorPartial):
    """Links the queries that a task is mapped over."""

    __slots__ = ()

    def expand(self, **mapped: Any) -> Any:
        return super().expand(**{n: list(map(linked, v)) if isinstance(v, list) else v for n, v in mapped.items()})

    def expand_kwargs(self, kwargs: Any, **options: Any) -> Any:
        if isinstance(kwargs, list):
            kwargs = [{n: linked(v) for n, v in one.items()} if isinstance(one, dict) else one for one in kwargs]
        return super().expand_kwargs(kwargs, **options)


def _rendered_query(value: Query | SQLTable, render: Callable[[Any], Any]) -> Any:
    """A copy, since tasks may share the original. Rows are never rendered."""

    def table(given: Any) -> Any:
        if isinstance(given, Query | SQLTable):
            return _rendered_query(given, render)
        return given if is_rows(given) else render(given)

    def field(name: str, given: Any) -> Any:
        if name == "tables" and isinstance(given, Mapping):
            return {key: table(inner) for key, inner in given.items()}
        return render(given)

    return replace(value, **{name: field(name, getattr(value, name)) for name in value.template_fields})


def rendered_as_written(value: Query | SQLTable, function: Callable[..., Any], render: Callable[[str], Any]) -> Any:
    """For what a function returned. Only texts that stand in its file are templates: any other may be row text."""

    def written_only(given: Any) -> Any:
        if isinstance(given, dict):
            return {key: written_only(inner) for key, inner in given.items()}
        if isinstance(given, list | tuple):
            return (list if isinstance(given, list) else tuple)(map(written_only, given))
        if not isinstance(given, str) or is_literal(given):
            return given
        if given in written:
            return render(given)
        log.warning("A text in the returned query is not rendered, since it is not written in the function's file.")
        return given

    written = _texts_beside(function)
    return _rendered_query(value, written_only)


def _texts_beside(function: Callable[..., Any]) -> set[str]:
    try:
        tree = ast.parse("".join(inspect.findsource(inspect.unwrap(function))[0]))
    except (OSError, TypeError):
        return set()
    return {node.value for node in ast.walk(tree) if isinstance(node, ast.Constant) and isinstance(node.value, str)}


def _references(value: Query | SQLTable) -> Iterator[tuple[Any, str]]:
    found: list[Any] = []
    _rendered_query(value, found.append)
    return XComArg.iter_xcom_references(found)
