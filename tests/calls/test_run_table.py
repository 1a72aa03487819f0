import gc
import json
import os
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from typing import Literal

import duckdb
import pandas as pd
import polars as pl
import pyarrow as pa
import pytest
from airflow.sdk import DAG, task
from jupyter_client.manager import start_new_kernel

from airflow_provider_llm import LLMEndpointHook, LLMError, SQLTable, run_table
from airflow_provider_llm._cli.main import main
from airflow_provider_llm.testing import OpenAIStandIn, Reply
from tests.harness import Bench, Triage, read_output, run_task, tickets

DOLLAR_A_TOKEN = {"input": 0, "output": 1e6}
FRAMES = {"pandas": pd.DataFrame, "polars": pl.DataFrame, "arrow": pa.Table.from_pylist, "iterator": iter}


@pytest.fixture
def service(tmp_path, monkeypatch):
    with OpenAIStandIn() as service:
        monkeypatch.setenv("AIRFLOW_LLM_HOME", str(tmp_path / "home"))
        monkeypatch.setenv("OPENAI_BASE_URL", service.connection["host"])
        monkeypatch.setenv("OPENAI_API_KEY", service.connection["password"])
        yield service


@pytest.fixture
def job(service):
    return {"prompt": "{{ row.text }}", "model": service.model, "poll_interval": 0.02}


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_a_frame_comes_back_with_its_answers_in_any_library(job, frame):
    result, answers = run_table(frame(tickets(3)), **job), [f"echo: ticket {n}" for n in range(3)]
    assert result.to_arrow()["answer"].to_pylist() == answers
    assert list(result.to_pandas()["answer"]) == list(result.to_polars()["answer"]) == answers
    stream = pa.RecordBatchReader.from_stream(result)  # noqa: F841
    assert duckdb.sql("SELECT sum(id) FROM stream").fetchall() == [(3,)]
    assert (result.receipt["sent"], result.receipt["destination"]) == (3, None)


@pytest.mark.parametrize("frame", FRAMES.values(), ids=FRAMES)
def test_the_operator_and_the_decorator_take_frames(bedrock, frame):
    rows = [{"text": "{{ ds }}"}, {"text": "b"}]
    bedrock.run(frame(rows))
    bedrock.assert_each_row_has_its_answer(rows)
    arguments = bedrock.arguments(None, destination=str(bedrock.destination))
    del arguments["source"]
    with DAG("d"):
        decorated = task.llm_table(**arguments)(lambda given: given)(frame(rows[::-1])).operator
    assert run_task(lambda: decorated)["reused"] == 2
    bedrock.assert_each_row_has_its_answer(rows[::-1])


def test_answers_line_up_with_a_filtered_frame(job):
    frame = pd.DataFrame(tickets(5)).query("id > 2").copy()
    frame["answer"] = run_table(frame, **job).to_pandas()["answer"]
    assert frame["answer"].to_dict() == {3: "echo: ticket 3", 4: "echo: ticket 4"}


@pytest.mark.parametrize("records", [False, True])
def test_missing_values_are_null_and_cost_nothing(service, job, records):
    frame = pd.DataFrame({"text": ["hi", float("nan"), pd.NA], "at": [pd.NaT, pd.Timestamp("2026-01-01"), pd.NaT]})
    table = run_table(frame.to_dict("records") if records else frame, **job).to_arrow()
    assert table["answer_status"].to_pylist() == ["ok", "skipped", "skipped"]
    assert (table["text"].null_count, table["at"].null_count, service.bill.total) == (2, 2, 1)


@pytest.mark.parametrize(
    ("source", "changes", "cause"),
    [
        (7, {}, "pandas or polars frame"),
        ({"text": ["a"]}, {}, "list or an iterator of dicts"),
        (None, {}, "source must be"),
        (pd.DataFrame({"text": ["a", "b"], "odd": [1, object()]}), {}, "'odd'"),
        (["a"], {"mode": "bach"}, "mode"),
    ],
)
def test_bad_input_is_refused_before_anything_is_sent(service, job, source, changes, cause):
    with pytest.raises(LLMError, match=cause) as failure:
        run_table(source, **job | changes)
    assert (failure.value.result, service.bill.total) == (None, 0)


def test_a_misspelt_argument_is_named(job):
    with pytest.raises(TypeError, match="Did you mean 'max_tokens'"):
        run_table(["a"], **job, max_token=5)


def test_the_error_holds_the_table_when_too_many_rows_fail(service, job):
    service.respond = lambda call: Reply("no", finish="refusal") if call.prompt == "b" else "yes"
    with pytest.raises(LLMError, match="1 of 2 rows failed") as failure:
        run_table(["a", "b"], **job)
    assert failure.value.result.to_arrow()["answer"].to_pylist() == ["yes", None]


def test_a_result_outlives_its_work_folder_and_then_removes_its_own(job, tmp_path):
    result = run_table(["a"], **job, destination=tmp_path / "out", work_dir=tmp_path / "work")
    (tmp_path / "work").rename(tmp_path / "gone")
    assert result.to_arrow() == read_output(tmp_path / "out")
    folder = result._folder
    del result
    gc.collect()
    assert not folder.exists()


def test_an_estimate_has_figures_and_no_table(service, job):
    result = run_table(tickets(3), **job, estimate_only=True)
    assert (result.receipt["estimate"]["to_send"], service.bill.total) == (3, 0)
    with pytest.raises(LLMError, match="no table"):
        result.to_pandas()


def test_all_three_runtimes_send_the_same_requests_for_labels(service, job, tmp_path, monkeypatch, capsys):
    service.respond = lambda call: '{"label": "b{{"}'
    shared = {"system": "Be brief.\n", "reuse_scope": "triage", "work_dir": str(tmp_path / "work")}
    (tmp_path / "in.csv").write_text("text\nticket 0\nticket 1\n")
    flags = [f"--{name.replace('_', '-')}={value}" for name, value in shared.items()]
    command = ["run", str(tmp_path / "in.csv"), "--prompt", job["prompt"], "--model", service.model, "--mode=live"]
    assert main([*command, *flags, "--choices", "a,b{{", "--destination", str(tmp_path / "out")]) == 0
    labels = Literal["a", "b{{"]
    result = run_table(pd.DataFrame(tickets(3)), **job, **shared, output_type=labels)
    assert (result.receipt["sent"], result.to_arrow()["answer"].to_pylist()) == (1, ["b{{"] * 3)
    bench = Bench(service, tmp_path, monkeypatch)
    assert bench.run(tickets(3), **shared, output_type=labels)["sent"] == 0
    assert LLMEndpointHook(service.model).invoke("x", system="Be brief.\n", output_type=labels).answer == "b{{"
    assert len({call.system for call in service.calls}) == 1


def test_labels_may_be_numbers(service, job):
    service.respond = lambda call: '{"label": 2}'
    assert run_table(["a"], **job, output_type=Literal[1, 2, 3]).to_arrow()["answer"] == pa.chunked_array([[2]])


def test_the_budget_starts_afresh_once_a_call_finishes(service, job, tmp_path):
    service.respond = lambda call: "1234"
    money = {"prices": DOLLAR_A_TOKEN, "max_tokens": 1, "max_cost_usd": 5, "mode": "live"}
    for day in range(4):
        receipt = run_table(tickets(3, 10 * day), **job, **money, destination=tmp_path / "out").receipt
        assert receipt["cost_usd"] == receipt["run_cost_usd"] == 3


@pytest.mark.parametrize("destination", [None, "out"])
def test_the_budget_carries_over_a_failure(service, job, tmp_path, destination):
    service.respond = lambda call: Reply("1234", finish="length")
    money = {"prices": DOLLAR_A_TOKEN, "max_tokens": 1, "max_cost_usd": 5, "mode": "live", "retry_failed": True}
    for cause in ("3 of 3 rows failed", r"has spent \$3.00"):
        with pytest.raises(LLMError, match=cause):
            run_table(tickets(3), **job, **money, destination=destination and tmp_path / destination)
    assert service.bill.total == 3


def test_without_reuse_each_call_asks_again(service, job):
    for _ in range(2):
        assert run_table(["a"], **job, reuse=False).receipt["sent"] == 1


def test_ctrl_c_leaves_the_job_for_the_same_call(service, job):
    service.hold()
    spare = service.after("create", lambda: os.kill(os.getpid(), signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="Still running"):
        run_table(pd.DataFrame(tickets(5)), **job, output_type=Triage)
    spare()
    service.release()
    assert run_table(pd.DataFrame(tickets(5)), **job, output_type=Triage).receipt["counts"]["ok"] == 5
    assert (len(service.jobs), service.bill.total) == (1, 5)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_it_runs_off_the_main_thread(job):
    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(run_table, ["a"], **job).result().receipt["sent"] == 1


def test_a_notebook_shows_a_bar_and_never_imports_airflow(job):
    code = f"""
import asyncio, sys, pandas
from airflow_provider_llm import run_table
asyncio.get_running_loop()
result = run_table(pandas.DataFrame({tickets(4)}), **{job})
print(result, "airflow" in sys.modules)
"""
    manager, client = start_new_kernel(stderr=subprocess.DEVNULL)
    shown = []
    try:
        reply = client.execute_interactive(code, output_hook=lambda message: shown.append(message["content"]))
    finally:
        client.stop_channels()
        manager.shutdown_kernel(now=True)
    assert reply["content"]["status"] == "ok", shown
    bars = [content["data"]["text/html"] for content in shown if "data" in content]
    assert bars[-1] == '<progress value="4" max="4"></progress> 4/4 requests'
    assert "ok=4) False" in "".join(content.get("text", "") for content in shown)


@pytest.mark.parametrize(("limit", "labels"), [(2, "bb"), (None, "bbca")])
def test_each_chunk_has_its_own_rows_index(job, limit, labels):
    frame = pd.DataFrame({"text": ["one. two.", None, "six."]}, index=list("bca"))
    result = run_table(frame, **job, source_options={"split": {"max_chars": 5}}, limit=limit)
    assert list(result.to_pandas().index) == list(labels)


def test_groups_do_not_take_the_index_of_the_sources_rows(job):
    frame = pd.DataFrame({"text": ["one", "two", "six"], "shop": list("baa")}, index=[7, 8, 9])
    result = run_table(frame, **job, group={"by": "shop", "prompt": "Sum up"})
    assert result.to_pandas()["shop"].to_dict() == {0: "a", 1: "b"}


def test_the_rows_that_changed_have_their_own_index(job, tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_DB", json.dumps({"conn_type": "sqlite", "host": str(tmp_path / "db")}))
    job |= {"destination": SQLTable("answers", conn_id="db", key="id"), "incremental": True}
    frame = pd.DataFrame(tickets(3), index=list("abc"))
    run_table(frame[:2], **job)
    assert run_table(frame, **job).to_pandas()["answer"].to_dict() == {"c": "echo: ticket 2"}


@pytest.mark.parametrize(
    ("user", "arguments"),
    [
        ("file_columns", {"file_columns": ["scan"]}),
        ("split", {"source_options": {"split": {"column": "scan", "max_chars": 9}}}),
    ],
)
def test_a_missing_column_is_not_put_down_to_the_prompt(memory, user, arguments):
    (file := memory.folder / "tickets.csv").write_text("id,text\n1,a\n")
    with pytest.raises(LLMError, match=f"no column 'scan', which {user} uses"):
        run_table(file, prompt="{{ row.text }}", model=memory.service.model, work_dir=memory.work_dir, **arguments)
