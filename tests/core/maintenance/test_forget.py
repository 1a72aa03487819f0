"""After `forget`, no file in work_dir holds a trace of the subject, and everyone else's answers are still reused."""

import json
import logging
import shutil
import time
import uuid
from decimal import Decimal

import pandas as pd
import pytest

from airflow_provider_llm import LLMError, purge, run_table
from airflow_provider_llm._cli.main import main
from airflow_provider_llm._core.cache.store import Cache
from airflow_provider_llm._core.maintenance import forget as forgetting
from airflow_provider_llm._core.maintenance import forget_runs
from airflow_provider_llm._core.output import samples
from airflow_provider_llm._core.output.samples import read_samples
from airflow_provider_llm._core.planning.subjects import subject_hash
from airflow_provider_llm._core.storage.locations import Location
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
from tests.crashes import Crasher
from tests.frozen import version_1
from tests.frozen.make_sample import as_on_aws
from tests.harness import execute


@pytest.fixture(autouse=True)
def _no_wait_for_drafts(monkeypatch):
    monkeypatch.setattr(forget_runs, "_DRAFT_SECONDS", 0.0)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


def assert_only_she_is_gone(bench, others=OTHERS):
    assert traces(bench.work_dir) == []
    bench.next_day()
    assert bench.run(others, **BY_CUSTOMER)["sent"] == 0
    bench.assert_each_row_has_its_answer(others)


def fail_with_a_quote(bench, rows=ROWS):
    bench.service.end_next("failed", message=f"Line 1 is bad: {SECRET}")
    with pytest.raises(Exception, match="Line 1 is bad"):
        bench.run(rows, **BY_CUSTOMER)


@pytest.mark.parametrize(
    ("cell", "typed"),
    [
        (42, "42"),
        (42.0, " 42 "),
        ("42.0", "42"),
        (Decimal("42.00"), "42"),
        (1e18, "1000000000000000000"),
        (" Alice@Example.com\n", ALICE),
        ("Zoe\u0308", "Zo\u00eb"),
        (b"alice", "alice"),
        (uuid.UUID(int=255), "{00000000-0000-0000-0000-0000000000FF}"),
        (uuid.UUID(int=255).bytes, str(uuid.UUID(int=255))),
    ],
)
def test_a_typed_value_matches_its_cell(cell, typed):
    assert subject_hash(cell) == subject_hash(typed) != subject_hash("somebody else")


def test_subjects_that_differ_stay_apart_and_a_null_is_nobody():
    assert len({subject_hash(value) for value in ("7", "007", "7.5", "70", "-7", "None", 2**63, 2**63 + 1)}) == 8
    assert {subject_hash(value) for value in (None, float("nan"), pd.NA, pd.NaT, "", "  ", b"")} == {None}


def test_the_hash_of_a_subject_never_changes():
    assert subject_hash(ALICE).hex() == "b55d7949d59c38f4c2dc3d0dc4330a08"


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([{"text": "a"}], "no column"),
        ([{"text": "a", "customer": [1]}], "lists"),
    ],
)
def test_a_subject_column_that_cannot_work_sends_nothing(memory, rows, message):
    with pytest.raises(Exception, match=message):
        memory.run(rows, **BY_CUSTOMER)
    assert memory.service.bill.total == 0


def test_every_scope_model_setting_and_version_of_an_answer_is_erased(memory):
    for changes in ({}, {"reuse": False}, {"reuse_scope": "other"}, {"request_params": {"temperature": 1}}):
        memory.next_day()
        memory.run(ROWS, **BY_CUSTOMER, **changes)
    before = snapshot(memory.work_dir)
    rehearsal = erase(memory, [ALICE, "nobody"], dry_run=True)
    assert traces(memory.work_dir)
    assert snapshot(memory.work_dir) == before

    report = erase(memory, [ALICE, "nobody"])
    assert report == rehearsal | {"dry_run": False, "complete": True}
    assert (report["answers"], report["samples"], report["not_found"]) == (4, 4, [2])
    assert (report["destinations"], report["vendors"]) == ([str(memory.destination)], ["memory"])
    assert_only_she_is_gone(memory)
    assert erase(memory)["not_found"] == [1]


def test_an_answer_that_two_subjects_share_goes_from_the_other_s_run_too(memory):
    memory.run(ROWS, **BY_CUSTOMER)
    memory.next_day()
    results = three_tasks(memory, [{"customer": "bob", "text": HERS[0]["text"]}, *OTHERS], **BY_CUSTOMER)
    results()
    memory.next_day()
    three_tasks(memory, OTHERS, **BY_CUSTOMER)()

    assert erase(memory)["runs"] == 1
    assert len(list(memory.work_dir.glob("runs/*/*/*/plans"))) == 1  # the run that never held her
    with pytest.raises(Exception, match="Clear the task"):
        results()
    assert_only_she_is_gone(memory)


def test_an_earlier_model_s_answer_goes_once_a_run_has_taken_it_from_an_earlier_cache(memory):
    memory.run(ROWS)
    memory.next_day()
    assert memory.run(ROWS, model="memory:next", reuse="any", **BY_CUSTOMER)["sent"] == 0
    memory.next_day()
    three_tasks(memory, [{"text": HERS[0]["text"]}], model="memory:third", reuse="any")()
    assert erase(memory)["complete"]
    assert_only_she_is_gone(memory)


def test_an_error_that_quotes_her_row_goes_and_other_failed_rows_stay(memory):
    memory.service.respond = lambda call: Reply(error=400, message=f"Bad input {call.prompt[:9]!r}")
    memory.run(ROWS, max_failed_fraction=1, **BY_CUSTOMER)
    assert traces(memory.work_dir, ["Bad input 'my zebra"])
    assert erase(memory)["complete"]
    assert traces(memory.work_dir) == []
    assert traces(memory.work_dir, ["ticket 11"])


def test_a_run_keeps_1000_failed_rows_and_some_for_each_reason(memory):
    rows = [{"customer": number, "text": f"ticket {number}"} for number in range(1_100)]
    memory.service.respond = lambda call: Reply("No.", finish="length" if call.prompt == "ticket 1099" else "refusal")
    memory.run(rows, max_failed_fraction=1, **BY_CUSTOMER)
    [file] = run_folder(memory).glob("samples/*")
    assert [len(failure["samples"]) for failure in json.loads(file.read_text())["failures"]] == [999, 1]

    erase(memory, 1)
    shown = read_samples(Location.local(run_folder(memory)), file.stem)["failures"]
    assert [[sample["row"] for sample in failure["samples"][:3]] for failure in shown] == [[1, 3, 4], [1_100]]
    assert set(shown[0]["samples"][0]) == {"row", "values", "answer", "error"}


def test_a_failed_run_is_cleared_with_the_message_that_quotes_her(memory):
    memory.run(OTHERS, **BY_CUSTOMER)
    memory.next_day()
    fail_with_a_quote(memory)
    assert any("/ledger/" in path for path in traces(memory.work_dir))  # too short to be told for a quote
    assert erase(memory)["complete"]
    assert traces(memory.work_dir) == []
    memory.ti.clear()
    assert memory.run(OTHERS, **BY_CUSTOMER)["sent"] == 0


def test_a_finished_run_keeps_no_quote_from_an_earlier_try(memory):
    fail_with_a_quote(memory)
    memory.ti.retry()
    memory.run(OTHERS, **BY_CUSTOMER)
    assert traces(memory.work_dir, [SECRET]) == []


def test_a_second_forget_completes_the_job_after_a_run_under_way(memory):
    memory.run(ROWS[:1], **BY_CUSTOMER)
    memory.next_day()
    memory.service.hold()
    # This run has no subject_column, so only the first forget can tell which request is hers.
    unnamed = [{"text": row["text"]} for row in (HERS[0], *OTHERS)]
    execute(memory.task(unnamed, deferrable=True, reuse=False), memory.ti)

    report = erase(memory)
    assert not report["complete"]
    assert [(run["run_id"], run["why"]) for run in report["under_way"]] == [(memory.ti.run_id, "running")]
    memory.service.release()
    memory.run(unnamed, reuse=False)
    memory.assert_each_row_has_its_answer(unnamed)
    report = erase(memory)
    assert (report["under_way"], report["answers_without_subject"], report["complete"]) == ([], 12, False)
    assert_only_she_is_gone(memory)
    assert erase(memory)["complete"]


@pytest.mark.parametrize("mode", ["batch", "live"])
@pytest.mark.slow
@pytest.mark.sweep
def test_whatever_a_killed_run_left_is_erased(memory, monkeypatch, mode):
    crasher, later = Crasher(monkeypatch, memory.service.model), time.time() + 60 * 86_400
    for steps in range(1, 100):
        shutil.rmtree(memory.work_dir, ignore_errors=True)
        finished = crasher.survives(lambda: memory.run(ROWS, mode=mode, **BY_CUSTOMER), steps)
        for file in list(memory.work_dir.rglob("re*.parquet")):
            file.with_name(f".{file.name}.0a.draft").write_bytes(file.read_bytes()[:-4])
        report = forgetting.forget(Location.local(memory.work_dir), [subject_hash(ALICE)], lambda: later)
        assert (report.complete, traces(memory.work_dir)) == (True, []), crasher.steps
        if finished:
            break
        shutil.rmtree(memory.destination, ignore_errors=True)
    assert finished


@pytest.mark.slow
@pytest.mark.sweep
def test_forget_killed_at_any_step_is_finished_by_the_next(memory, monkeypatch, tmp_path):
    three_tasks(memory, ROWS, **BY_CUSTOMER)()
    memory.next_day()
    fail_with_a_quote(memory, [*ROWS, {"customer": ALICE, "text": f"a new {SECRET}"}])
    shutil.copytree(memory.work_dir, tmp_path / "before")
    crasher = Crasher(monkeypatch, memory.service.model)
    for steps in range(1, 100):
        shutil.rmtree(memory.work_dir)
        shutil.copytree(tmp_path / "before", memory.work_dir)
        finished = crasher.survives(lambda: erase(memory), steps)
        assert erase(memory)["complete"]
        assert_only_she_is_gone(memory)
        if finished:
            break
    assert finished


def test_a_merge_that_read_her_answer_cannot_bring_it_back(memory, monkeypatch):
    memory.run(ROWS, **BY_CUSTOMER)
    store_uses = Cache._store_uses

    def forget_meanwhile(*arguments):
        stored = store_uses(*arguments)
        monkeypatch.setattr(Cache, "_store_uses", store_uses)
        assert erase(memory)["complete"]
        return stored

    monkeypatch.setattr(Cache, "_store_uses", forget_meanwhile)
    memory.next_day()
    memory.run(newcomer := [{"customer": "new", "text": "hello"}], **BY_CUSTOMER)
    assert_only_she_is_gone(memory, OTHERS + newcomer)


@pytest.mark.parametrize("during_the_purge", [False, True])
def test_a_purge_removes_what_forget_cannot_search_and_brings_nothing_back(memory, monkeypatch, during_the_purge):
    three_tasks(memory, [{"customer": ALICE, "text": f"a {SECRET}, since edited"}, *OTHERS])()
    age = age_of_now()
    memory.next_day()
    memory.run(ROWS, **BY_CUSTOMER)
    report = erase(memory, dry_run=during_the_purge)
    assert (len(report["unsearched_runs"]), report["answers_without_subject"]) == (1, 1)
    store_uses = Cache._store_uses

    def forget_meanwhile(*arguments):
        stored = store_uses(*arguments)
        monkeypatch.setattr(Cache, "_store_uses", store_uses)
        assert erase(memory)["answers"] == 2
        return stored

    if during_the_purge:
        monkeypatch.setattr(Cache, "_store_uses", forget_meanwhile)
    purge(age(), work_dir=memory.work_dir)
    report = erase(memory, dry_run=True)
    assert (report["not_found"], report["unsearched_runs"], report["answers_without_subject"]) == ([1], [], 0)
    assert_only_she_is_gone(memory)


def test_a_run_that_reuses_her_answer_during_forget_is_found(memory, monkeypatch):
    memory.run(ROWS, **BY_CUSTOMER)
    erase_answers = forgetting.erase_answers

    def run_meanwhile(*arguments, **keywords):
        monkeypatch.setattr(forgetting, "erase_answers", erase_answers)
        memory.next_day()
        three_tasks(memory, ROWS, **BY_CUSTOMER)()
        return erase_answers(*arguments, **keywords)

    monkeypatch.setattr(forgetting, "erase_answers", run_meanwhile)
    assert erase(memory)["complete"]
    assert_only_she_is_gone(memory)


def test_two_erasures_at_once_do_not_undo_each_other(memory, monkeypatch):
    memory.run(ROWS, **BY_CUSTOMER)
    without = samples.without

    def forget_her_meanwhile(*arguments):
        monkeypatch.setattr(samples, "without", without)
        assert erase(memory)["complete"]
        return without(*arguments)

    monkeypatch.setattr(samples, "without", forget_her_meanwhile)
    assert erase(memory, "c0")["complete"]
    assert traces(memory.work_dir, ["ticket 0"]) == []
    assert_only_she_is_gone(memory, OTHERS[1:])


def test_a_damaged_file_is_named_and_the_rest_is_erased(memory):
    memory.run(ROWS, **BY_CUSTOMER)
    [answers] = memory.work_dir.rglob("answers-*")
    whole = answers.read_bytes()
    answers.write_bytes(b"torn")
    report = erase(memory)
    assert (report["complete"], report["samples"], len(report["damaged"])) == (False, 1, 1)
    answers.write_bytes(whole)
    assert erase(memory)["complete"]
    assert_only_she_is_gone(memory)


@pytest.mark.slow
@pytest.mark.sweep
def test_what_the_first_release_stored_is_erased_once_a_run_has_named_its_subjects(bedrock, tmp_path, monkeypatch):
    as_on_aws(monkeypatch)
    version_1("subjects", bedrock.work_dir)
    report = erase(bedrock)
    assert (report["not_found"], len(report["unsearched_runs"]), report["answers_without_subject"]) == ([1], 1, 14)

    shutil.copytree(bedrock.work_dir, tmp_path / "before")
    for scope in (None, "other"):
        shutil.rmtree(bedrock.work_dir)
        shutil.copytree(tmp_path / "before", bedrock.work_dir)
        bedrock.next_day()
        bedrock.run(ROWS, mode="live", reuse_scope=scope, **BY_CUSTOMER)
        assert erase(bedrock)["complete"]
        assert_only_she_is_gone(bedrock)


@pytest.mark.slow
@pytest.mark.sweep
def test_a_work_dir_on_s3(bedrock):
    from airflow_provider_llm._calls.maintenance import open_work_dirs

    bedrock.work_dir = f"s3://{bedrock.conn_id}@{bedrock.service.bucket}/work"
    three_tasks(bedrock, ROWS, mode="live", **BY_CUSTOMER)()
    assert traces(*open_work_dirs(bedrock.work_dir))
    assert erase(bedrock)["complete"]
    assert traces(*open_work_dirs(bedrock.work_dir)) == []
    bedrock.next_day()
    assert bedrock.run(OTHERS, mode="live")["sent"] == 0


def test_the_command_names_subjects_only_by_position(memory, tmp_path, capsys, caplog):
    caplog.set_level(logging.DEBUG)
    (tmp_path / "in.csv").write_text(f"Customer ID,text\n42,my {SECRET}\n43,hello\n,nobody's\n")
    where = ["--work-dir", str(memory.work_dir)]
    run = ["run", str(tmp_path / "in.csv"), "--prompt", "{{ row.text }}", "--model", memory.service.model, *where]
    assert main([*run, "--subject-column", "customer_id", "--destination", str(memory.destination)]) == 0
    capsys.readouterr()

    assert main(["forget", "--subject", " 42.0", "--subject", ALICE, *where]) == 0
    said = "".join(capsys.readouterr()) + caplog.text
    for words in ("Erased 1 answer, 1 sample", "Subject 2 of 2 matches nothing", str(memory.destination), "vendor"):
        assert words in said
    assert ALICE not in said
    assert traces(memory.work_dir, [SECRET]) == []
    assert main(["forget", "--subject", "43", "--dry-run", "--json", *where]) == 0
    assert json.loads(capsys.readouterr().out)["answers"] == 1


@pytest.mark.parametrize("subjects", [None, " ", [ALICE, None], [[ALICE]], {"customer": ALICE}])
def test_a_subject_that_means_nobody_erases_nothing(memory, subjects):
    run_table(ROWS, prompt="{{ row.text }}", model=memory.service.model, work_dir=memory.work_dir, **BY_CUSTOMER)
    with pytest.raises(LLMError, match=r"[Ss]ubject") as refusal:
        erase(memory, subjects)
    assert ALICE not in str(refusal.value)
    assert traces(memory.work_dir, [SECRET])
