"""A folder that nobody chose is no place for records that another machine must find."""

import pytest

from airflow_provider_llm import run_table
from tests.core.sql.nights import FAILURES
from tests.harness import tickets

EXECUTOR = "AIRFLOW__CORE__EXECUTOR"


@pytest.fixture(autouse=True)
def _homes(monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_HOME", str(tmp_path))
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.delenv("AIRFLOW_LLM_HOME", raising=False)


@pytest.mark.parametrize(
    ("variables", "own"),
    [
        ({EXECUTOR: "CeleryExecutor"}, None),
        ({EXECUTOR: "KubernetesExecutor,LocalExecutor"}, None),
        ({EXECUTOR: "LocalExecutor,CeleryExecutor"}, "CeleryExecutor"),
        ({EXECUTOR: "LocalExecutor", "AIRFLOW_IS_K8S_EXECUTOR_POD": "True"}, None),
    ],
)
def test_it_is_refused_where_a_retry_may_run_elsewhere(memory, monkeypatch, variables, own):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)
    with pytest.raises(FAILURES, match=r"another machine.*\[llm\] work_dir"):
        memory.run(tickets(1), work_dir=None, executor=own)
    assert not memory.service.jobs


@pytest.mark.parametrize(
    ("executors", "own"),
    [
        ("LocalExecutor", None),
        ("CeleryExecutor,LocalExecutor", "LocalExecutor"),
        ("CeleryExecutor,a:LocalExecutor", "a"),
    ],
)
def test_it_serves_one_machine(memory, monkeypatch, executors, own):
    monkeypatch.setenv(EXECUTOR, executors)
    assert memory.run(tickets(1), work_dir=None, executor=own)["counts"]["ok"] == 1


def test_a_chosen_folder_is_trusted_and_an_estimate_needs_none(memory, monkeypatch, caplog):
    monkeypatch.setenv(EXECUTOR, "CeleryExecutor")
    assert memory.run(tickets(1), work_dir=None, estimate_only=True)["estimate"]["to_send"] == 1
    assert memory.run(tickets(1))["sent"] == 1
    monkeypatch.setenv("AIRFLOW__LLM__WORK_DIR", str(memory.work_dir))
    memory.next_day()
    assert memory.run(tickets(1), work_dir=None)["reused"] == 1
    assert "another machine" not in caplog.text


def test_a_call_is_refused_only_inside_such_a_task(memory, monkeypatch):
    monkeypatch.setenv(EXECUTOR, "CeleryExecutor")
    job = {name: value for name, value in memory.arguments(tickets(1), work_dir=None).items() if name != "task_id"}
    monkeypatch.setenv("AIRFLOW_CTX_TASK_ID", "triage")
    with pytest.raises(FAILURES, match=r"another machine.*this call's work_dir"):
        run_table(**job)
    monkeypatch.delenv("AIRFLOW_CTX_TASK_ID")
    assert run_table(**job).receipt["sent"] == 1
