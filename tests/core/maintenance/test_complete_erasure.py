"""`complete` means complete: whatever went before, no byte of work_dir then holds the subject's text."""

import os
import signal
from contextlib import suppress
from functools import partial
from random import Random

import pytest

from airflow_provider_llm import LLMError, evaluate, forget, purge, run_table, spend
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.maintenance import forget_runs
from airflow_provider_llm.testing import Reply
from tests.core.maintenance.subjects import (
    ALICE,
    BY_CUSTOMER,
    HERS,
    OTHERS,
    ROWS,
    SECRET,
    age_of_now,
    erase,
    run_folder,
    three_tasks,
    traces,
)

EDITED = [{"customer": ALICE, "text": f"a {SECRET}, since edited"}, *OTHERS]


@pytest.fixture(autouse=True)
def _no_wait_for_drafts(monkeypatch):
    monkeypatch.setattr(forget_runs, "_DRAFT_SECONDS", 0.0)


def call(bench, rows, **changes):
    arguments = {"model": bench.service.model, "work_dir": bench.work_dir, "poll_interval": 0.02} | changes
    return run_table(rows, prompt="{{ row.text }}", **arguments)


def assert_gone(bench):
    assert (erase(bench)["complete"], traces(bench.work_dir)) == (True, [])


def over_budget(bench, rows, **changes):
    with pytest.raises(Exception, match="max_cost_usd"):
        bench.run(rows, max_cost_usd=1e-9, **changes)


def denied(bench, rows, **changes):
    bench.service.fail_next("create", "denied")
    with pytest.raises(Exception, match="denied"):
        bench.run(rows, reuse=False, **changes)


def denied_on_demand(bench, rows, **changes):
    bench.service.fail_next("live", "denied")
    with pytest.raises(Exception, match="denied"):
        bench.run(rows, reuse=False, mode="live", concurrency=1, **changes)


def interrupted(bench, rows, **changes):
    respond = bench.service.respond

    def press_ctrl_c(request):
        bench.service.respond = respond
        os.kill(os.getpid(), signal.SIGINT)
        return respond(request)

    bench.service.respond = press_ctrl_c
    with pytest.raises(KeyboardInterrupt):
        call(bench, rows, mode="live", concurrency=1, requests_per_minute=60, **changes)


@pytest.mark.parametrize("ending", [over_budget, denied, denied_on_demand, interrupted])
def test_a_run_that_has_ended_blocks_nothing(memory, ending):
    ending(memory, ROWS, **BY_CUSTOMER)
    assert traces(memory.work_dir)
    assert_gone(memory)
    memory.ti.clear()
    memory.run(OTHERS, **BY_CUSTOMER)
    memory.assert_each_row_has_its_answer(OTHERS)


def test_a_run_that_has_ended_and_left_a_job_blocks_until_it_is_collected(memory):
    memory.service.fail_next("get", "denied", times=2)
    with pytest.raises(Exception, match="cannot be read"):
        memory.run(ROWS, **BY_CUSTOMER)
    report = erase(memory)
    assert ([run["why"] for run in report["under_way"]], len(report["staged"])) == (["job_not_collected"], 1)
    memory.ti.retry()
    memory.run(ROWS, **BY_CUSTOMER)
    assert memory.billed_twice() == 0
    assert_gone(memory)


@pytest.mark.parametrize("same_run", [False, True])
def test_the_files_of_a_try_without_subject_column_go(memory, same_run):
    over_budget(memory, EDITED)
    memory.ti.clear() if same_run else memory.next_day()
    three_tasks(memory, OTHERS, **BY_CUSTOMER)()
    assert_gone(memory)


def test_a_sample_with_no_subject_goes_though_its_request_is_somebody_else_s(memory):
    memory.run([{"customer": ALICE, "text": OTHERS[0]["text"]}])
    memory.next_day()
    memory.run(OTHERS, **BY_CUSTOMER)
    assert_gone(memory)


def test_answers_that_may_be_hers_are_kept_and_the_erasure_is_not_complete(memory, capsys):
    memory.run(EDITED)
    age = age_of_now()
    memory.next_day()
    memory.run(ROWS, **BY_CUSTOMER)
    report = erase(memory)
    [scope] = report["unsearched_scopes"]
    assert (report["complete"], scope["has_used_subject_column"], scope["answers_without_subject"]) == (False, True, 1)
    main(["forget", "--subject", ALICE, "--work-dir", str(memory.work_dir)])
    assert "not complete" in capsys.readouterr().out
    purge(age(), work_dir=memory.work_dir)
    assert_gone(memory)


def test_a_row_that_is_nobody_s_and_another_scope_do_not_stand_in_the_way(memory):
    memory.run([*ROWS, {"customer": None, "text": "anonymous"}], **BY_CUSTOMER)
    memory.next_day()
    memory.run(OTHERS, reuse_scope="catalogue")
    report = erase(memory)
    [scope] = report["unsearched_scopes"]
    assert (report["complete"], "catalogue" in scope["folder"], scope["has_used_subject_column"]) == (True, True, False)
    assert len(traces(memory.work_dir, ['"ticket 1"'])) == 2


@pytest.mark.parametrize("sharer", ["bob", None])
def test_the_sample_of_a_shared_answer_from_an_earlier_cache_goes(memory, sharer):
    memory.run(ROWS, **BY_CUSTOMER)
    rows = [{"customer": sharer, "text": HERS[0]["text"]}, *OTHERS]
    for model in ("memory:next", "memory:third"):
        memory.next_day()
        assert memory.run(rows, model=model, reuse="any", **BY_CUSTOMER)["sent"] == 0
    assert_gone(memory)
    assert len(traces(memory.work_dir, ['"ticket 1"'])) == 3


def test_the_keys_of_an_sql_table_s_other_rows_go(memory):
    import pyarrow as pa
    import pyarrow.parquet as pq

    three_tasks(memory, OTHERS, **BY_CUSTOMER)()
    [plan] = run_folder(memory).glob("plans/*")
    pq.write_table(pa.table({"k0": [ALICE]}), plan / "others-00000.parquet")
    assert_gone(memory)


def test_every_place_that_was_written_is_listed_also_after_a_purge(memory, tmp_path):
    memory.run([HERS[1], *OTHERS], options={"keep_files": True}, **BY_CUSTOMER)
    job = {"prompt": "{{ row.text }}", "model": memory.service.model, "work_dir": memory.work_dir, **BY_CUSTOMER}
    evaluate(ROWS, variants={"a": {}, "b": {"system": "b"}}, output_format="csv", destination=tmp_path / "e", **job)
    written = [str(tmp_path / "e/report.html"), str(tmp_path / "e/sample.csv"), str(memory.destination)]
    for _ in range(2):
        report = erase(memory)
        assert (report["destinations"], report["vendors"], traces(memory.work_dir)) == (written, ["memory"], [])
        [staged] = report["staged"]
        assert all(name in staged for name in memory.service.stored_files())
        purge("0s", work_dir=memory.work_dir)


def test_a_destination_is_listed_though_its_try_left_no_receipt(memory, monkeypatch):
    monkeypatch.setattr("airflow_provider_llm._core.output.samples.Samples.store", lambda *_, **__: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        memory.run(ROWS, **BY_CUSTOMER)
    assert (len(memory.rows), erase(memory)["destinations"]) == (len(ROWS), [str(memory.destination)])


def _failed_job(bench, rows, **changes):
    bench.service.end_next("failed", message=f"Line 1 is bad: {rows[0]['text']}")
    with pytest.raises(Exception, match="Line 1 is bad"):
        bench.run(rows, reuse=False, **changes)


def _rejected_rows(bench, rows, **changes):
    respond, bench.service.respond = bench.service.respond, lambda c: Reply(error=400, message=f"Too long: {c.prompt}")
    bench.run(rows, max_failed_fraction=1, **changes)
    bench.service.respond = respond


def _evaluation(bench, rows, **changes):
    job = {"prompt": "{{ row.text }}", "model": bench.service.model, "work_dir": bench.work_dir, "poll_interval": 0.02}
    with suppress(LLMError):  # no variant may be right
        evaluate(rows, variants={"a": {}, "b": {"prompt": "b {{ row.text }}"}}, **job | changes)


_DEEDS = (
    lambda bench, rows, **changes: bench.run(rows, max_failed_fraction=1, **changes),
    lambda bench, rows, **changes: bench.run(rows, max_failed_fraction=1, mode="live", reuse="any", **changes),
    lambda bench, rows, **changes: three_tasks(bench, rows, max_failed_fraction=1, reuse="any", **changes)(),
    lambda bench, rows, **changes: call(bench, rows, max_failed_fraction=1, **changes),
    lambda bench, rows, **changes: over_budget(bench, rows, reuse=False, **changes),
    denied,
    denied_on_demand,
    _failed_job,
    _rejected_rows,
    _evaluation,
)


@pytest.mark.parametrize(
    "seed", [*range(3), *(pytest.param(n, marks=[pytest.mark.slow, pytest.mark.sweep]) for n in range(3, 60))]
)
def test_after_any_history_a_complete_erasure_leaves_no_byte(memory, seed):
    random = Random(seed)
    shared = [HERS[0], *OTHERS[:3]], [{"customer": "bob", "text": HERS[0]["text"]}, *OTHERS[:3]]
    memory.run(shared[0], reuse_scope="support", **BY_CUSTOMER)
    all_named = True
    for step in range(random.randint(1, 4)):
        memory.ti.clear() if random.random() < 0.4 else memory.next_day()
        is_named = random.random() < 0.7
        all_named &= is_named
        rows = [*random.choice([ROWS[:3] + ROWS[-2:], EDITED[:4], OTHERS[:4]]), OTHERS[-1 - step]]
        model = random.choice(["memory:echo", "memory:next"])
        if random.random() < 0.2:  # another subject reuses her answer from an earlier cache
            memory.next_day()
            memory.run(shared[1], model="memory:last", reuse="any", reuse_scope="support", **BY_CUSTOMER)
            memory.next_day()
        random.choice(_DEEDS)(memory, rows, model=model, reuse_scope="support", **BY_CUSTOMER if is_named else {})
    if not erase(memory)["complete"]:
        assert not all_named
        age = age_of_now()
        memory.next_day()
        memory.run(OTHERS, reuse_scope="support", max_failed_fraction=1, **BY_CUSTOMER)
        purge(age(), work_dir=memory.work_dir)
        assert erase(memory)["complete"]
    assert traces(memory.work_dir) == []


def test_with_no_folder_named_both_defaults_are_searched(memory, monkeypatch, tmp_path):
    monkeypatch.setenv("AIRFLOW_LLM_HOME", str(tmp_path / "home"))
    monkeypatch.setenv("AIRFLOW__LLM__WORK_DIR", str(memory.work_dir))
    with pytest.raises(LLMError, match=r"no work_dir at .*work or .*home"):
        forget(ALICE)
    call(memory, ROWS, work_dir=None, **BY_CUSTOMER)
    assert spend()["work_dirs"] == [str(tmp_path / "home/work")]
    memory.run(OTHERS, **BY_CUSTOMER)
    assert spend()["total"]["requests"] == 14 + 12

    report = forget([ALICE, "nobody", "c1"])
    assert (report["complete"] is True, report["subjects"], report["not_found"], report["answers"]) == (True, 3, [2], 4)
    assert traces(tmp_path / "home") == []
    assert purge("0s", work_dir=memory.work_dir, dry_run=True)["runs"] == 1
    assert purge("0s")["runs"] == 2
    monkeypatch.setenv("AIRFLOW__LLM__WORK_DIR", str(tmp_path / "home/work"))
    assert spend()["total"]["requests"] == 14


def test_an_empty_work_dir_does_not_stand_for_the_default_ones(capsys):
    for call in (partial(forget, [ALICE]), partial(purge, older_than="1d"), spend):
        with pytest.raises(LLMError, match="work_dir is empty"):
            call(work_dir="")
    with pytest.raises(SystemExit):
        main(["purge", "--older-than", "1d", "--work-dir", ""])
    assert "--work-dir" in capsys.readouterr().err
