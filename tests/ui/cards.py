"""A task as the pages find it in Airflow's database."""

from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.job.receipt import receipt
from airflow_provider_llm._ui.database import Task
from tests.tab import DAY


def task(task_id, run_id="first", begun_by=None, **figures):
    handle = Handle(work_dir="work", task={"dag_id": "dag", "task_id": begun_by or task_id, "run_id": run_id})
    return Task("dag", run_id, task_id, -1, "success", "success", DAY, handle, receipt(**figures) if figures else None)
