"""What a release stored must open in every later one. Never change these expectations: add a version."""

import json
import shutil
import subprocess
import sys
import time
from importlib import import_module
from pathlib import Path
from typing import get_args

import pyarrow.parquet as pq
import pytest

from airflow_provider_llm import forget, purge, spend
from airflow_provider_llm._airflow.handle import Handle
from airflow_provider_llm._core.budget.shared import BudgetFolder
from airflow_provider_llm._core.contract.requests import encode_content, repeat_key, request_key, settings_digest
from airflow_provider_llm._core.evaluation.metrics import read_wrong_rows
from airflow_provider_llm._core.evaluation.projection import Survey
from airflow_provider_llm._core.ledger.events import Event
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.output.samples import read_samples
from airflow_provider_llm._core.run.waiting import Wait
from airflow_provider_llm._core.status.overview import read_overview
from airflow_provider_llm._core.storage.locations import Location
from tests.core.evaluation.conftest import Desk, labelled
from tests.core.learning.conftest import PREDICTING, agreement, respond
from tests.frozen.make_sample import (
    ARGUMENTS,
    EVALUATION,
    GROUPS,
    KILLED_ROWS,
    PACKS,
    REPLIES,
    ROWS,
    answer_packs,
    as_on_aws,
)
from tests.harness import TaskInstance, read_output, run_task, tickets

SAMPLES = sorted((Path(__file__).parents[2] / "frozen").glob("v[0-9]"))
STATUSES = ["truncated", "refused", "invalid", "error", *["ok"] * 8, "skipped"]


@pytest.fixture(params=SAMPLES, ids=lambda sample: sample.name)
def sample(request, tmp_path, monkeypatch):
    as_on_aws(monkeypatch)
    return shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_request_keys():
    identity = {"service": "s", "endpoint": "", "model": "m", "task": "chat", "request_params": {"b": 1, "a": 0.5}}
    settings = settings_digest(identity)
    turns = [{"role": "user", "parts": ["a", {"media_type": "image/png", "data": "AA=="}]}]
    text = request_key(settings, None, encode_content("héllo"), is_text=True)
    assert [
        settings,
        text.hex(),
        repeat_key(text, 1).hex(),
        request_key(settings, "Be brief.", encode_content("héllo"), is_text=True).hex(),
        request_key(settings, None, encode_content(turns), is_text=False).hex(),
    ] == [
        "bca7d56071fedd4bbc0563cdf68c4177",
        "a29b5b76066c4f2013a21591052454a2",
        "2bae34df7294c875e64b5e3e2f906e84",
        "98a251d173a252fb8234e58ecfad465b",
        "75a7a6e965b13b55dfbb18b204e62c2c",
    ]


@pytest.mark.parametrize("run_id", ["finished", "another"])
def test_stored_answers_are_found_by_todays_keys(bedrock, sample, run_id):
    bedrock.ti = TaskInstance("triage", run_id=run_id)
    earlier = read_output(sample / "out")
    bedrock.service.respond = lambda call: REPLIES[call.prompt]
    receipt = bedrock.run(ROWS, **ARGUMENTS)
    # That row met a 400 which is not surely its own, and which cost nothing.
    assert (receipt["sent"], receipt["reused"], [call.prompt for call in bedrock.service.calls]) == (
        1,
        11,
        ["ticket 3"],
    )
    assert bedrock.column("answer_status") == earlier["answer_status"].to_pylist() == STATUSES
    assert bedrock.column("answer") == earlier["answer"].to_pylist()
    assert read_output(bedrock.destination).schema == earlier.schema


def test_a_killed_workers_checkpoints_are_not_bought_again(bedrock, sample):
    bedrock.ti = TaskInstance("triage", run_id="killed")
    receipt = bedrock.run(KILLED_ROWS, mode="live", **ARGUMENTS)
    assert (receipt["counts"]["ok"], bedrock.service.calls) == (3, [])


@pytest.mark.slow
def test_the_newest_sample_has_every_kind_of_record(tmp_path):
    subprocess.run([sys.executable, "-m", "tests.frozen.make_sample", tmp_path], cwd=SAMPLES[0].parents[2], check=True)
    stored = {json.loads(file.read_text())["event"]["kind"] for file in tmp_path.glob("**/ledger/*.json")}
    assert stored == {event.model_fields["kind"].default for event in get_args(Event)}
    for work in (tmp_path / "work", tmp_path / "learning/work", tmp_path / "second_attempts/work"):
        assert (spend(work_dir=work)["damaged"], purge("0s", work_dir=work)["damaged"]) == ([], [])


def test_a_ledger_still_names_its_running_job_and_requests(sample):
    stored = json.loads((sample / "in_airflow.json").read_text())
    handle = Handle.model_validate(stored["handle"]).model_copy(update={"work_dir": str(sample / "work")})
    run = handle.open()
    [part] = run.space.state.open_parts
    requests = run.space.plan_files(run.current).select(run.space.part_index(part.part)["row"])
    assert [request.content for request in requests] == [f"ticket {n}" for n in range(12, 24)]

    path, arguments = stored["trigger"]
    module, _, name = path.rpartition(".")
    assert getattr(import_module(module), name)(**arguments).serialize()[0] == path
    assert Wait.model_validate(arguments["wait"]).watched[0].job_ids == handle.jobs == (part.job_id,)


def test_a_receipt_keeps_its_keys(bedrock, sample):
    stored = json.loads((sample / "out/_manifest.json").read_text())["receipt"]
    [folder] = (sample / "work/runs").glob("*/*/finished-*")
    assert Ledger(Location.local(folder), time.time).state.current.receipt == stored
    assert stored.keys() <= bedrock.run(ROWS, **ARGUMENTS).keys()


def test_upkeep_opens_all_of_it(sample):
    work, newer = sample / "work", (sample / "work/store").exists()
    spent = spend(work_dir=work)
    assert (spent["total_usd"] > 0, spent["damaged"]) == (True, [])
    assert forget(["5"], work_dir=work, dry_run=True)["not_found"] == ([] if newer else [1])
    assert purge("0s", work_dir=work)["damaged"] == []
    assert spend(work_dir=work)["total_usd"] == pytest.approx(spent["total_usd"])


def test_the_tab_still_shows_every_run(sample):
    folders = {folder.name.partition("-")[0]: Location.local(folder) for folder in sample.glob("work/runs/*/*/*")}
    newer = (sample / "work/store").exists()
    shown = {run: read_overview(Location.local(sample / "work"), folder) for run, folder in folders.items()}
    since_version_2 = {"borrowing": "running", "waiting": "running"} if newer else {}
    assert {run: seen and seen.phase for run, seen in shown.items()} == since_version_2 | {
        "finished": "finished",
        "cancelled": "stopped",
        "running": "running",
        "killed": "running",
        "purged": None,
    }
    assert shown["killed"].sent == 3  # as many as it saved
    assert [job.native_status for job in shown["running"].jobs] == ["InProgress"]
    kept = read_samples(folders["finished"], shown["finished"].pass_id)
    assert [row["values"]["text"] for row in kept["samples"]] == [f"ticket {n}" for n in range(4, 12)]
    assert {failure["status"] for failure in kept["failures"]} == set(STATUSES[:4])


@pytest.fixture(params=[sample for sample in SAMPLES if (sample / "learning").exists()], ids=lambda sample: sample.name)
def learning(request, tmp_path):
    return shutil.copytree(request.param / "learning", tmp_path, dirs_exist_ok=True)


def test_predictions_the_classifier_and_a_study_go_on(memory, learning):
    memory.service.respond = respond
    again = memory.run(str(learning / "first.parquet"), **PREDICTING)
    assert (again["sent"], again["predicted"] > 200, agreement(memory.rows) >= 0.95) == (0, True, True)
    [arrays] = learning.glob("work/runs/**/study/*/arrays-*")
    first_round = sum(pq.read_table(arrays)["bought"].to_pylist())
    memory.ti = TaskInstance("triage", run_id="second")
    receipt = memory.run(str(learning / "second.parquet"), **PREDICTING)
    assert (memory.service.jobs[0].records, receipt["predicted"] > 200) == (first_round, True)


def test_an_evaluation_keeps_its_answers_its_wrong_rows_and_its_trigger(memory, learning):
    stored, work = json.loads((learning / "in_airflow.json").read_text()), Location.local(learning / "work")
    handles = stored["xcoms"]["llm_evaluation"]["variants"]
    folders = {name: Handle.model_validate(handle).task.folder(work) for name, handle in handles.items()}
    runs = {name: (folder, Ledger(folder, time.time).state.current.id) for name, folder in folders.items()}
    assert len(read_wrong_rows(runs)) == 3
    summary = run_task(Desk(memory).task(labelled(6), **EVALUATION))
    assert ([each["accuracy"] for each in summary["variants"].values()], memory.service.bill.total) == ([1, 0.5], 0)
    assert stored["xcoms"]["summary"].keys() <= summary.keys()
    assert Survey.model_validate(stored["trigger"][1]["carried"]["survey"]).rows == 9


@pytest.fixture(params=[one for one in SAMPLES if (one / "second_attempts").exists()], ids=lambda sample: sample.name)
def second_attempts(request, tmp_path):
    return shutil.copytree(request.param / "second_attempts", tmp_path, dirs_exist_ok=True)


def test_packed_answers_and_a_groups_notes_are_reused_and_erased(memory, second_attempts):
    memory.service.respond = answer_packs

    def sent(name, rows, **arguments):
        return run_task(memory.task(rows, task_id=name, **arguments), TaskInstance(name, run_id="next"))["sent"]

    assert (sent("packs", tickets(10), **PACKS), sent("groups", tickets(30), **GROUPS)) == (0, 0)
    assert sent("packs", tickets(10)) == 10
    assert forget(["7"], work_dir=second_attempts / "work")["answers"] == 2


def test_a_budget_keeps_what_it_spent_and_what_is_reserved(second_attempts):
    [folder] = (second_attempts / "work/budgets").iterdir()
    balance = BudgetFolder(Location.local(folder)).read()
    assert (balance.name, balance.per, [usd > 0 for usd in balance.spent.values()]) == ("team", "month", [True])
    assert [(hold.task.task_id, hold.bound_usd > 0) for hold in balance.holds] == [("held", True)]
    assert spend(work_dir=second_attempts / "work")["damaged"] == []


def test_a_fallback_still_names_its_step_and_that_steps_job(second_attempts):
    _, arguments = json.loads((second_attempts / "in_airflow.json").read_text())["trigger"]
    first, [step] = arguments["run"], arguments["run"]["fallback"]
    work = {"work_dir": str(second_attempts / "work")}
    first, later = (Handle.model_validate(one["handle"] | work).open().space.state for one in (first, step))
    assert (first.current.left_service, later.current.planned.settings.follows) == (True, first.current.id)
    assert (later.current.narrowed.rows, later.running_jobs) == (3, step["job_ids"])
