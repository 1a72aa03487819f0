import inspect
import pydoc
from datetime import timedelta
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG, Param, task

import airflow_provider_llm as package
from airflow_provider_llm import LLMBatchResultsOperator, LLMBatchSensor, LLMTableOperator, LLMTableTaskGroup
from airflow_provider_llm._airflow.runtime import describe
from airflow_provider_llm._core.contract.declarations import declared
from airflow_provider_llm.testing import Reply
from tests.harness import run_task, tickets

JOB = {"source": "in.csv", "prompt": "{{ row.text }}", "destination": "out"}
SETTINGS = [name for name, argument in declared(LLMTableOperator).items() if argument.may_be_unset]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"mode": "bach"}, "mode"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"limit": "ten"}, "limit"),
        ({"max_failed_fraction": 5}, "max_failed_fraction"),
        ({"deadline": timedelta(0)}, "deadline"),
        ({"retry_failed": "maybe"}, "retry_failed"),
        ({"model": "bedrok:x"}, "Unknown service"),
        ({"model": "gpt-5"}, "service:model"),
        ({"output_type": "dict"}, "output_type"),
        ({"output_type": Literal["only"]}, "two labels"),
        ({"output_format": "orc"}, "output_format"),
        ({"prompt": "{{ row.text"}, "broken"),
        ({"prompt": 7}, "prompt must be"),
        ({"inputs": "text"}, "either prompt or inputs"),
        ({"source": 7}, "pandas or polars frame"),
        ({"destination": 7}, "destination must be"),
        ({"prices": {"in": 1}}, "prices"),
        ({"source_options": {"separator": ";"}}, "separator"),
        ({"request_params": {"n": 3}}, "one answer"),
    ],
)
@pytest.mark.parametrize("form", ["task", "group"])
def test_a_literal_that_can_never_work_is_refused_when_the_dag_is_parsed(form, changes, cause):
    build = LLMTableOperator if form == "task" else lambda task_id, **given: LLMTableTaskGroup(task_id, **given)
    with DAG("d"), pytest.raises(ValueError, match=cause):
        build(task_id="t", **JOB | changes)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        (LLMBatchSensor, {"job": 7}),
        (LLMBatchSensor, {"job": "id", "service": "bedrok"}),
        (LLMBatchResultsOperator, {"job": "id", "max_xcom_bytes": -1}),
        (LLMBatchResultsOperator, {"job": "id", "output_format": "orc"}),
    ],
)
def test_the_separate_tasks_refuse_theirs(kind, changes):
    with pytest.raises(ValueError, match=list(changes)[-1]):
        kind(task_id="t", **changes)


def test_templates_and_upstream_outputs_are_checked_when_the_task_runs(bedrock):
    with DAG("d"):
        upstream = task(lambda: 1, task_id="first")()
        built = LLMTableOperator(task_id="t", **JOB, model=upstream, max_tokens=upstream, options={"a": upstream})
    assert built.upstream_task_ids == {"first"}
    with pytest.raises(AirflowFailException, match="mode"):
        run_task(bedrock.task(tickets(1), mode="{{ params.mode }}"), params={"mode": "bach"})


def rendered(value, native=False, **templates):
    with DAG("d", params={"x": Param(None)}, render_template_as_native_obj=native):
        built = LLMTableOperator(task_id="t", **JOB, **templates)
    built.render_template_fields({"params": {"x": value}})
    return describe(built), built._options()


@pytest.mark.parametrize("name", SETTINGS)
@pytest.mark.parametrize(("value", "native"), [(None, False), ("", False), (None, True)])
def test_a_param_that_is_not_set_is_as_if_the_argument_were_not_given(name, value, native):
    assert rendered(value, native, **{name: "{{ params.x }}"}) == rendered(None)


@pytest.mark.parametrize(
    ("name", "value"),
    [("reuse", False), ("deferrable", True), ("limit", 0), ("reuse_for", 90), ("deadline", timedelta(days=1, hours=2))],
)
def test_a_param_means_what_its_value_would(name, value):
    assert rendered(value, **{name: "{{ params.x }}"}) == rendered(None, **{name: value}) != rendered(None)


def test_failed_rows_are_bought_again_for_one_run(bedrock):
    bedrock.service.respond = lambda call: Reply("no", finish="refusal") if call.attempt == 1 else "yes"
    make = bedrock.task(tickets(1), retry_failed="{{ params.again }}", max_failed_fraction=1)
    for again, answer in [(None, None), (False, None), (True, "yes")]:
        bedrock.next_day()
        run_task(make, bedrock.ti, params={"again": again})
        assert bedrock.column("answer") == [answer]


def test_default_args_reach_a_task_and_a_subclass():
    class Mine(LLMTableOperator):
        def __init__(self, *, team, **kwargs):
            super().__init__(reuse_scope=team, **kwargs)

    with DAG("d", default_args={"max_tokens": 7}):
        built = Mine(task_id="t", team="support", **JOB)
    assert (built.max_tokens, built.reuse_scope) == (7, "support")


@pytest.mark.parametrize(
    "name",
    [name for name in package.__all__ if name.endswith(("Operator", "Sensor", "Hook", "Group")) or name.islower()],
)
def test_help_gives_the_meaning_of_every_argument(name):
    value = getattr(package, name)
    members = (
        [value.__init__, *(m for n, m in vars(value).items() if not n.startswith(("_", "execute", "poke")))]
        if inspect.isclass(value)
        else [value]
    )
    shown = pydoc.render_doc(value)
    for function in filter(inspect.isfunction, members):
        for parameter in inspect.signature(function).parameters.values():
            if parameter.name != "self" and parameter.kind not in (parameter.VAR_KEYWORD, parameter.VAR_POSITIONAL):
                assert f":param {parameter.name}: " in shown


def test_the_function_and_the_operator_take_the_same_arguments():
    operator = inspect.signature(LLMTableOperator.__init__).parameters.keys()
    assert operator - inspect.signature(package.run_table).parameters.keys() == {"self", "kwargs", "deferrable"}


def test_an_operator_outside_airflow_points_to_run_table():
    with pytest.raises(AirflowFailException, match="run_table"):
        LLMTableOperator(task_id="t", **JOB).execute({})
