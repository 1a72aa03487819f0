"""An evaluation in the LLM tab."""

import shutil
from dataclasses import replace

import pytest

from airflow_provider_llm import forget
from airflow_provider_llm._ui import pages
from airflow_provider_llm._ui.database import EvaluationTask, Task
from tests.core.evaluation.conftest import SLOPPY, Desk, labelled
from tests.harness import TaskInstance, execute, run_task
from tests.ui.cards import DAY

TWO = {"careful": {}, "sloppy": SLOPPY}


def evaluation_of(ti, state="success"):
    task = Task(ti.dag_id, ti.run_id, ti.task_id, -1, state, "running", DAY, None)
    return EvaluationTask(task, ti.xcoms["llm_evaluation"], ti.xcoms.get("summary"))


def tab(evaluation, query=("run_id", "task_id")):
    return pages.cards_page([], {name: getattr(evaluation.task, name) for name in query}, [evaluation])


@pytest.fixture
def finished(memory):
    ti = TaskInstance("evaluate")
    run_task(Desk(memory).task(labelled(6), variants=TWO, subject_column="id"), ti)
    return evaluation_of(ti)


def test_each_variant_has_a_card_while_it_runs(memory):
    ti = TaskInstance("evaluate")
    memory.service.hold()
    execute(Desk(memory).task(labelled(6), variants=TWO, deferrable=True), ti)
    html = tab(evaluation_of(ti, "deferred"))
    assert ("evaluate: careful" in html, "evaluate: sloppy" in html, html.count("badge running")) == (True, True, 2)


def test_the_report_loses_the_rows_that_are_forgotten_or_purged(memory, finished):
    def shown():
        html = tab(finished)
        assert ("Accuracy against cost" in html, "<style" in html, "style=" in html) == (True, False, False)
        return [n for n in range(6) if f"ticket {n}" in html]

    assert (shown(), "ticket" in str(finished.summary)) == ([0, 2, 4], False)
    forget("2", work_dir=memory.work_dir)
    assert shown() == [0, 4]
    assert [file for file in memory.work_dir.rglob("*.json") if b"ticket 2" in file.read_bytes()] == []
    shutil.rmtree(memory.work_dir)
    assert (shown(), "no longer stored" in tab(finished)) == ([], True)


@pytest.mark.parametrize("elsewhere", [{"dag_id": "other"}, {"run_id": "other"}])
def test_the_rows_of_another_dag_run_are_not_opened(finished, elsewhere):
    assert "ticket" not in tab(replace(finished, task=replace(finished.task, **elsewhere)))


def test_a_runs_page_has_the_conclusion_and_a_changed_xcom_is_explained(finished):
    html = tab(finished, ["run_id"])
    assert (finished.summary["conclusion"] in html, "<svg" in html) == (True, False)
    assert "was changed" in tab(replace(finished, summary={"best": 1}))
    assert "was changed" in tab(replace(finished, started=[], summary=None))
