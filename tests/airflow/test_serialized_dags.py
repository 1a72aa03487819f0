"""What Airflow stores of a DAG, and reads back in the scheduler."""

import runpy
from datetime import timedelta
from pathlib import Path

import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from airflow.sdk import DAG, task

from airflow_provider_llm import LLMBatchCreateOperator, LLMTableOperator, LLMTableTaskGroup
from tests.airflow.serialized import stored

ROOT = Path(__file__).parents[2]
DAG_FILES = sorted([*ROOT.glob("dags_examples/*.py"), *ROOT.glob("tests/end_to_end/dags/*.py")])
JOB = {"prompt": "{{ row.text }}", "deadline": timedelta(hours=2), "retry_failed": "{{ params.again }}"}
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.Table.from_pylist, "iterator": iter}
FORMS = {
    "task": lambda rows: LLMTableOperator(task_id="t", source=rows, destination="out", **JOB),
    "create": lambda rows: LLMBatchCreateOperator(task_id="t", source=rows, **JOB),
    "group": lambda rows: LLMTableTaskGroup("t", source=rows, destination="out", **JOB),
    "mapped": lambda rows: LLMTableOperator.partial(task_id="t", source=rows, **JOB).expand(destination=["a", "b"]),
    "decorated": lambda rows: task.llm_table(task_id="t", destination="out", **JOB)(lambda given: given)(rows),
}


def dags_in(path, monkeypatch):
    dags, enter = [], DAG.__enter__
    with monkeypatch.context() as patches:
        patches.setattr(DAG, "__enter__", lambda dag: dags.append(dag) or enter(dag))
        runpy.run_path(str(path))
    return dags


@pytest.mark.parametrize("path", DAG_FILES, ids=lambda path: path.name)
def test_a_dag_file_is_stored_alike_at_each_parse(path, monkeypatch):
    first, second = ([stored(dag) for dag in dags_in(path, monkeypatch)] for _ in range(2))
    assert first == second != []


@pytest.mark.parametrize(
    "name", ["bedrock_table", "bedrock_steps", "evaluate_first", "postgres_nightly", "pgvector_folder"]
)
def test_a_main_example_can_be_backfilled_and_buys_nothing_unasked(name, monkeypatch):
    [dag] = dags_in(ROOT / "dags_examples" / f"{name}.py", monkeypatch)
    assert (dag.schedule, dag.catchup, dag.is_paused_upon_creation) == ("@daily", False, True)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
@pytest.mark.parametrize("form", FORMS.values(), ids=FORMS)
def test_the_rows_of_a_frame_are_not_stored_with_the_dag(form, frame):
    with DAG("d") as dag:
        form(frame([{"text": "confidential"}]))
    text = stored(dag)
    assert "confidential" not in text
    assert " at 0x" not in text  # which would make a new version of the DAG at each parse


def test_a_mapped_task_still_gets_its_frame():
    frame = pd.DataFrame({"text": ["a"]})
    with DAG("d"):
        mapped = FORMS["mapped"](frame)
    assert mapped.unmap({"destination": "a"})._arguments()["source"] is frame


def test_a_mapped_task_has_the_defaults_that_a_worker_expects():
    with DAG("mapped_defaults"):
        mapped = LLMTableOperator.partial(task_id="ask", prompt="{{ row.text }}").expand(source=["/in"])
    assert (mapped.inlets, mapped.outlets) == ([], [])
