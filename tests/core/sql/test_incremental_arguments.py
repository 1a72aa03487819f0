"""What `incremental` and `delete_missing` take, and what is refused before a task runs."""

import pytest
from airflow.sdk import DAG, task

from airflow_provider_llm import (
    LLMBatchCreateOperator,
    LLMEvaluateOperator,
    LLMTableOperator,
    LLMTableTaskGroup,
    Query,
    SQLTable,
    evaluate,
)
from airflow_provider_llm._airflow.runtime import describe
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.spec import TableOptions, check_arguments, fields_of

TABLE = SQLTable("triage", conn_id="db", key="id")
PRUNED = SQLTable("triage", conn_id="db", key="id", delete_missing=True)
JOB = {"source": "tickets.csv", "prompt": "{{ row.text }}"}


@pytest.mark.parametrize(
    ("given", "taken"),
    [(True, True), ("True", True), ("true", True), (False, False), ("False", False), ("false", False), ("on", "on")],
)
def test_incremental_is_a_flag_or_a_column(given, taken):
    assert fields_of(TableOptions, {"incremental": given}).incremental == taken


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"incremental": bad}, "incremental: must be a boolean or a column") for bad in ("", " ", 1, 0, ["a"])),
        ({"incremental": True, "destination": "out"}, "needs an SQLTable"),
        ({"incremental": "updated_at", "input_file": "in.jsonl"}, "with an input_file"),
        ({"destination": PRUNED, "limit": 0}, "cannot be used with limit"),
        ({"destination": SQLTable("t", conn_id="db", key="id", delete_missing="False")}, "True or False, not str"),
        ({"source": PRUNED}, "Leave it out of a source"),
        ({"source": Query("SELECT * FROM t", tables={"t": PRUNED})}, "Leave it out of a source"),
    ],
)
def test_what_can_never_work_is_refused(arguments, message):
    with pytest.raises(InputError, match=message):
        check_arguments(arguments)


def test_templates_are_judged_once_they_are_rendered():
    later = {"incremental": "{{ params.since }}", "limit": "{{ params.limit }}"}
    with DAG("d"):
        operator = LLMTableOperator(task_id="t", destination=PRUNED, **later, **JOB)
    operator.render_template_fields({"params": {"since": "updated_at", "limit": None}})
    job = describe(operator)
    assert (job.table.incremental, job.destination.delete_missing) == ("updated_at", True)


def test_the_group_and_the_decorator_take_incremental():
    with DAG("d") as dag:
        LLMTableTaskGroup("g", destination=TABLE, incremental="updated_at", **JOB)
        task.llm_table(task_id="t", destination=TABLE, incremental=True, prompt="{{ row.text }}")(lambda: "in.csv")()
    assert (dag.get_task("g.plan").incremental, dag.get_task("t").incremental) == ("updated_at", True)


def test_a_constructor_refuses_it_with_an_input_file():
    with pytest.raises(Exception, match="incremental cannot be used with an input_file"):
        LLMBatchCreateOperator(task_id="t", input_file="in.jsonl", incremental=True)


@pytest.mark.parametrize("arguments", [{"incremental": True}, {"variants": {"a": {"incremental": "updated_at"}}}])
def test_an_evaluation_refuses_incremental(arguments):
    with pytest.raises(InputError, match="An evaluation cannot be incremental"):
        evaluate(**JOB, **arguments)
    with pytest.raises(Exception, match="An evaluation cannot be incremental"):
        LLMEvaluateOperator(task_id="t", **JOB, **arguments)
