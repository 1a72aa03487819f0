"""`incremental` and `delete_missing`: a night costs what changed."""

import builtins
import io
import shutil
from datetime import timedelta
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from airflow.sdk import DAG

from airflow_provider_llm import LLMBatchCreateOperator, LLMBatchResultsOperator, LLMTableTaskGroup, purge
from airflow_provider_llm.operators import task_group
from tests.core.sql.nights import (
    FAILURES,
    LASTING,
    PASSING,
    TICKETS,
    all_modes,
    both_modes,
    counts,
    everywhere,
    on,
    on_quick_ones,
    tally,
)
from tests.harness import TaskInstance, execute, run_task, tickets

both_tables = pytest.mark.parametrize("into", ["triage", "tickets"])
LONG_AGO = "'2001-01-01 00:00:00'"
AFTER_A_DAY = [(1, "echo: a"), (2, "echo: edited"), (4, "echo: new")]
ONE_OF_EACH = {"rows": 2, "unchanged": 1, "added": 1, "rewritten": 1, "deleted": 1}


def a_days_work(night):
    night.edit(2, "edited")
    night.delete(3)
    night.add(4, "new")


@everywhere
@both_modes
def test_only_what_changed_is_worked_on(night, incremental):
    night.fill("a", "b", "c")
    job = {"incremental": incremental, "delete_missing": True}
    assert tally(night.run(**job)) == {"rows": 3, "added": 3}
    untouched = night.cells()[0]
    a_days_work(night)
    assert tally(night.run(**job)) == ONE_OF_EACH
    assert (night.read(), sorted(night.asked)) == (AFTER_A_DAY, ["edited", "new"])
    assert tally(night.run(**job)) == {"unchanged": 3}
    assert night.cells()[0] == untouched


def as_list(night):
    return [dict(zip(("id", "text", "updated_at"), row, strict=True)) for row in night.sql(TICKETS)]


def as_parquet(night):
    file = night.bench.folder / "tickets.parquet"
    pq.write_table(pa.Table.from_pylist(as_list(night)), file)
    return str(file)


SOURCES = {
    "list": as_list,
    "parquet": as_parquet,
    "table": lambda night: night.table("tickets"),
    "ordered": lambda night: night.query(f"WITH t AS ({TICKETS}) SELECT * FROM t ORDER BY id DESC; -- all of them"),
    "parameters": lambda night: night.query(f"{TICKETS} WHERE owner = %(owner)s", parameters={"owner": "me"}),
    "percent": lambda night: night.query(f"{TICKETS} WHERE owner LIKE 'm%' -- mine"),
}


@on("sqlite", "duckdb", "postgres", "mysql")
@both_modes
@pytest.mark.parametrize("source", SOURCES)
def test_any_source(night, incremental, source):
    night.fill("a", "b", "c")
    job = {"incremental": incremental, "delete_missing": True}
    night.run(SOURCES[source](night), **job)
    a_days_work(night)
    assert (tally(night.run(SOURCES[source](night), **job)), night.read()) == (ONE_OF_EACH, AFTER_A_DAY)


@everywhere
@both_modes
def test_composite_keys_of_odd_text(night, incremental):
    keys = [("it's", "100%"), ('"%s"', "%(a)s ?"), ("a,b", "c"), ("a", "b,c"), ("", ":x")]
    night.sql("CREATE TABLE tickets (shop VARCHAR(20), id VARCHAR(20), text VARCHAR(20), updated_at INTEGER)")
    quoted = [[key.replace("'", "''") for key in pair] for pair in keys]
    night.sql("INSERT INTO tickets VALUES " + ", ".join(f"('{shop}', '{id_}', 'a', 1)" for shop, id_ in quoted))
    source = night.query("SELECT * FROM tickets")
    job = {"key": ["shop", "id"], "incremental": incremental, "delete_missing": True}
    night.run(source, **job)
    night.sql("UPDATE tickets SET text = 'b', updated_at = 2 WHERE id <> 'c'", "DELETE FROM tickets WHERE id = ':x'")
    assert tally(night.run(source, **job)) == {"rows": 3, "unchanged": 1, "rewritten": 3, "deleted": 1}
    expected = [(shop, id_, "echo: a" if id_ == "c" else "echo: b") for shop, id_ in keys[:4]]
    assert sorted(night.read("shop, id, answer")) == sorted(expected)


@on_quick_ones
def test_a_late_commit_is_not_missed_and_the_column_is_trusted(night):
    night.fill("a", "b")
    night.run(incremental="updated_at")
    night.add(3, "late", LONG_AGO)
    night.edit(1, "backdated", LONG_AGO)
    night.edit(2, "unannounced", "updated_at")
    assert night.run(incremental="updated_at")["rows"] == 2
    assert night.read() == [(1, "echo: backdated"), (2, "echo: b"), (3, "echo: late")]


@everywhere
def test_a_row_with_a_null_version_is_compared_by_its_values(night):
    night.fill("a", "b", "c")
    night.sql("UPDATE tickets SET updated_at = NULL WHERE id < 3")
    night.run(incremental="updated_at")
    night.edit(2, "edited", "NULL")
    assert tally(night.run(incremental="updated_at")) == {"rows": 1, "unchanged": 2, "rewritten": 1}
    assert night.read() == [(1, "echo: a"), (2, "echo: edited"), (3, "echo: c")]


@both_modes
def test_a_column_that_the_prompt_does_not_use_follows_the_source_for_free(night, incremental):
    night.fill("a", "b")
    night.run(night.table("tickets"), incremental=incremental)
    night.sql(f"UPDATE tickets SET owner = 'you', updated_at = {night.now()} WHERE id = 1")
    assert night.run(night.table("tickets"), incremental=incremental)["rows"] == 1
    assert (night.read("owner"), night.asked) == ([("you",), ("me",)], [])


@everywhere
@both_modes
def test_our_own_write_is_no_change(night, incremental):
    night.fill("a", "b")
    job = {"source": night.query("SELECT * FROM tickets"), "into": "tickets", "incremental": incremental}
    night.run(**job)
    assert tally(night.run(**job)) == {"unchanged": 2}
    night.edit(2, "edited")
    assert tally(night.run(**job)) == {"rows": 1, "unchanged": 1, "rewritten": 1}


TRIGGERS = {
    "sqlite": [
        "CREATE TRIGGER touch AFTER UPDATE ON tickets BEGIN "
        "UPDATE tickets SET updated_at = datetime(OLD.updated_at, '+1 hour') WHERE id = NEW.id; END"
    ],
    "postgres": [
        "CREATE FUNCTION touch() RETURNS trigger LANGUAGE plpgsql AS 'BEGIN NEW.updated_at = now(); RETURN NEW; END'",
        "CREATE TRIGGER touch BEFORE UPDATE ON tickets FOR EACH ROW EXECUTE FUNCTION touch()",
    ],
}


@on(*TRIGGERS)
@both_modes
def test_nor_is_it_when_a_trigger_moves_the_column(night, incremental):
    night.fill("a", "b")
    night.sql(*TRIGGERS[night.dialect])
    job = {"into": "tickets", "incremental": incremental}
    finish = night.start(**job)
    night.edit(2, "edited meanwhile")
    finish()
    night.run(**job)
    assert night.read(table="tickets") == [(1, "echo: a"), (2, "echo: edited meanwhile")]
    settled = night.cells("tickets")
    assert (tally(night.run(**job)), night.cells("tickets")) == ({"unchanged": 2}, settled)


@both_modes
@pytest.mark.parametrize("clear", [shutil.rmtree, lambda work: purge(timedelta(0), work_dir=work)], ids=["rm", "purge"])
def test_the_destination_is_the_only_memory_and_work_dir_never_holds_unchanged_rows(night, incremental, clear):
    night.fill("secret", "b", "c")
    night.replies = {"c": LASTING}
    night.run(incremental=incremental, max_failed_fraction=1)
    clear(night.bench.work_dir)
    night.edit(2, "edited")
    finish = night.start(incremental=incremental)
    stored = str([pq.read_table(file).to_pylist() for file in night.bench.work_dir.rglob("*.parquet")])
    assert ("edited" in stored, "secret" in stored) == (True, False)
    assert (tally(finish()), night.asked) == ({"rows": 1, "unchanged": 2, "rewritten": 1}, ["edited"])


@both_modes
def test_a_row_that_left_the_destination_is_written_again(night, incremental):
    night.fill("a", "b")
    night.run(incremental=incremental)
    night.delete(1, "triage")
    assert tally(night.run(incremental=incremental)) == {"rows": 1, "unchanged": 1, "added": 1}


def saying(word):
    return lambda row: f"{word} {row.text}"


SETTINGS = {
    "prompt": lambda word: {"prompt": word + " {{ row.text }}"},
    "closure": lambda word: {"prompt": saying(word)},
    "params": lambda word: {"prompt": "{{ params.word }} {{ row.text }}", "params": {"word": word}},
    "system": lambda word: {"system": word},
    "request_params": lambda word: {"request_params": {"stop": [word]}},
    "model": lambda word: {"model": f"memory:{word}"},
}


@both_modes
@pytest.mark.parametrize("setting", SETTINGS)
def test_rows_answered_under_other_settings_are_worked_on(night, incremental, setting):
    night.fill("a", "b")
    for day, (word, rows) in enumerate([("old", 2), ("old", 0), ("new", 2), ("new", 0)]):
        receipt = night.run(incremental=incremental, day=day, **SETTINGS[setting](word))
        assert (receipt["rows"], len(night.asked)) == (rows, rows)


@both_modes
def test_settings_that_change_no_answer_cost_nothing(night, incremental):
    night.fill("a")
    night.run(incremental=incremental, params={"unused": 1})
    assert night.run(incremental=incremental, params={"unused": 2}, max_cost_usd=5, max_rounds=2)["rows"] == 0


@on_quick_ones
@both_modes
@both_tables
def test_a_passing_failure_is_tried_again_and_a_lasting_one_is_not(night, incremental, into):
    night.fill("a", "passing", "lasting", "")
    night.replies = {"passing": PASSING, "lasting": LASTING}
    job = {"into": into, "incremental": incremental}
    night.run(max_failed_fraction=1, **job)
    night.replies = {}
    assert (counts(night.run(**job)), night.asked) == ({"ok": 1}, ["passing"])
    assert night.read("answer_status", into) == [("ok",), ("ok",), ("refused",), ("skipped",)]
    assert (counts(night.run(retry_failed=True, **job)), night.asked) == ({"ok": 1}, ["lasting"])


@both_modes
def test_a_kept_answer_is_brought_up_to_date_the_next_night(night, incremental):
    night.fill("a", "b")
    night.run(incremental=incremental)
    job = {"incremental": incremental, "prompt": "new {{ row.text }}", "max_failed_fraction": 1}
    night.replies = {"new a": PASSING}
    night.run(**job)
    night.replies = {}
    assert night.run(**job)["rows"] == 1
    assert night.read("answer, answer_error") == [("echo: new a", None), ("echo: new b", None)]


@both_modes
def test_the_limit_on_failures_is_over_tonights_rows_and_the_good_ones_are_written(night, incremental):
    night.fill(*"abcdefgh")
    job = {"incremental": incremental, "max_failed_fraction": 0.3}
    night.run(**job)
    night.edit(1, "good")
    night.edit(2, "bad")
    night.replies = {"bad": LASTING}
    for attempt in (lambda: night.run(**job), night.retry):
        with pytest.raises(FAILURES, match="1 of 2 rows failed"):
            attempt()
        assert night.read()[:2] == [(1, "echo: good"), (2, None)]

    # Tomorrow the refusal is only remembered, also if its row is read again.
    assert night.run(**job)["rows"] == 0
    night.edit(2, "bad")
    night.edit(3, "fine")
    night.run(**job)
    assert (night.asked, night.read()[2]) == (["fine"], (3, "echo: fine"))


@both_modes
def test_a_table_result_holds_the_rows_that_were_worked_on(night, incremental):
    night.fill("a", "b", "c")
    night.call(incremental=incremental)
    a_days_work(night)
    result = night.call(incremental=incremental, delete_missing=True)
    assert (sorted(result.to_arrow()["answer"].to_pylist()), tally(result.receipt)) == (
        ["echo: edited", "echo: new"],
        ONE_OF_EACH,
    )
    assert len(night.call(incremental=incremental).to_arrow()) == 0


@pytest.mark.parametrize("format_", ["files", "documents"])
def test_unchanged_documents_are_not_opened(night, tmp_path, monkeypatch, format_):
    folder, opened, real = tmp_path / "documents", set(), open
    folder.mkdir()
    for name in "abc":
        (folder / f"{name}.txt").write_text(f"{name}one {name}two")

    def watched(file, *args, **kwargs):
        if str(file).startswith(str(folder)):
            opened.add(Path(file).name)
        return real(file, *args, **kwargs)

    options = {"format": format_, "split": {"max_chars": 5}}
    job = {"key": ["path", "chunk"], "source_options": options, "incremental": True, "delete_missing": True}
    night.run(str(folder), **job)
    (folder / "b.txt").write_text("short")
    (folder / "c.txt").unlink()
    for module in (builtins, io):
        monkeypatch.setattr(module, "open", watched)
    assert tally(night.run(str(folder), **job)) == {"rows": 1, "unchanged": 2, "rewritten": 1, "deleted": 3}
    assert (night.read("text", order="path, chunk"), opened) == ([("aone",), ("atwo",), ("short",)], {"b.txt"})


@both_modes
def test_a_split_row_is_worked_on_whole(night, incremental):
    night.fill("one two three", "four five")
    job = {"key": ["id", "chunk"], "source_options": {"split": {"max_chars": 5}}, "incremental": incremental}
    night.run(**job)
    night.edit(1, "one six")
    night.run(**job)
    assert (night.read("text", order="id, chunk"), night.asked) == ([("one",), ("six",), ("four",), ("five",)], ["six"])
    assert night.run(**job)["rows"] == 0


@both_modes
def test_an_estimate_covers_what_changed_and_writes_nothing(night, incremental):
    night.fill("a", "b", "c")
    job = {"incremental": incremental, "delete_missing": True}
    assert night.run(estimate_only=True, **job)["estimate"]["to_send"] == 3
    assert night.sql("SELECT name FROM sqlite_master WHERE name = 'triage'") == []
    night.run(**job)
    shutil.rmtree(night.bench.work_dir)
    a_days_work(night)
    before = night.cells()
    assert night.run(estimate_only=True, **job)["estimate"]["to_send"] == 2
    assert (night.cells(), night.asked) == (before, [])


def deferred(night, job):
    return night.start(**job)()


def as_three_tasks(night, job):
    arguments = night.job(**job)
    destination = arguments.pop("destination")
    with DAG("support_tickets"):
        create = LLMBatchCreateOperator(**arguments)
        results = LLMBatchResultsOperator(task_id="results", job=create.output, destination=destination)
    night.bench.next_day()
    results.job = execute(lambda: create, night.bench.ti)
    return execute(lambda: results, TaskInstance("results", run_id=night.bench.ti.run_id))


def as_a_group(night, job):
    arguments = night.job(**job)
    with DAG("support_tickets") as dag:
        LLMTableTaskGroup(arguments.pop("task_id"), **arguments)
    night.bench.next_day()
    ti, merge = TaskInstance("triage.plan", run_id=night.bench.ti.run_id), dag.get_task("triage.merge")
    shares = execute(lambda: dag.get_task("triage.plan"), ti)
    merge.job = ti.xcoms["job"]
    for parts in shares:
        execute(lambda parts=parts: task_group._Work(task_id="work", job=merge.job, parts=parts))
    return execute(lambda: merge, TaskInstance("triage.merge", run_id=ti.run_id))


@both_modes
@pytest.mark.parametrize("run", [deferred, as_three_tasks, as_a_group])
def test_every_form_of_the_task(night, incremental, run):
    night.fill("a", "b", "c")
    job = {"incremental": incremental, "delete_missing": True}
    run(night, job)
    a_days_work(night)
    assert (tally(run(night, job)), night.read()) == (ONE_OF_EACH, AFTER_A_DAY)
    night.delete(1)
    assert tally(run(night, job)) == {"unchanged": 2, "deleted": 1}


@all_modes
def test_a_missing_key_stays_unless_delete_missing_is_set(night, mode):
    night.fill("a", "b")
    night.run(**mode)
    night.delete(2)
    assert (night.run(**mode)["deleted"], len(night.read())) == (0, 2)
    assert (night.run(delete_missing=True, **mode)["deleted"], night.read()) == (1, [(1, "echo: a")])


@all_modes
def test_deleting_and_writing_are_one_transaction(night, mode):
    night.fill("a", "b", "c")
    night.run(**mode)
    before = night.cells()
    a_days_work(night)
    for event in ("INSERT", "DELETE"):
        night.sql(f"CREATE TRIGGER no BEFORE {event} ON triage BEGIN SELECT RAISE(ABORT, 'no'); END")
        with pytest.raises(FAILURES, match="was not written"):
            night.run(delete_missing=True, **mode)
        assert night.cells() == before
        night.sql("DROP TRIGGER no")


@everywhere
def test_a_row_that_we_did_not_insert_is_never_deleted(night):
    night.run(tickets(2))
    night.sql("INSERT INTO triage (id, text) VALUES (2, 'answered by us'), (9, 'by hand')")
    night.run(tickets(3))
    assert night.run(tickets(1), delete_missing=True)["deleted"] == 1
    assert night.read("id") == [(0,), (2,), (9,)]


@on_quick_ones
@all_modes
@pytest.mark.parametrize("days", [(1, 2), (None, None)], ids=["dated", "undated"])
def test_a_row_that_a_later_read_wrote_is_never_deleted(night, mode, days):
    night.fill("a", "b")
    night.run(**mode)
    night.edit(1, "edited")
    night.delete(2)
    monday = night.start(day=days[0], delete_missing=True, **mode)
    night.add(2, "back")
    night.add(3, "new")
    night.run(day=days[1], **mode)
    assert (monday()["deleted"], night.read("text")) == (0, [("edited",), ("back",), ("new",)])


@on_quick_ones
@all_modes
def test_an_empty_source_deletes_nothing(night, mode):
    night.fill("a")
    job = {"delete_missing": True, **mode}
    empty = night.query(f"{TICKETS} WHERE id < 0")
    assert night.run(empty, **job)["rows"] == 0
    night.run(**job)
    for source in (empty, []):
        night.refuses("no rows|empty", source, **job)
    assert night.read() == [(1, "echo: a")]


def test_delete_missing_is_refused_with_a_limit_and_in_a_mapped_task(night):
    night.refuses("limit", tickets(2), delete_missing=True, limit=1)
    task = night.bench.task(tickets(2), destination=night.table(delete_missing=True))
    with pytest.raises(FAILURES, match="mapped"):
        run_task(task, TaskInstance("triage", map_index=0))
    assert night.asked == []


@everywhere
def test_delete_missing_is_refused_on_a_table_that_the_source_reads(night):
    night.run(tickets(2))
    night.sql("CREATE VIEW seen AS SELECT id, text FROM triage WHERE id = 0")
    for source in (night.table(), night.query("SELECT id, text FROM triage"), night.query("SELECT * FROM seen")):
        night.refuses("delete_missing", source, delete_missing=True, prompt="new {{ row.text }}")
    assert night.read("id") == [(0,), (1,)]


@both_modes
def test_incremental_is_refused_without_an_sql_table(night, incremental):
    night.fill("a")
    night.refuses("SQLTable", incremental=incremental, destination=str(night.bench.destination))
    with pytest.raises(FAILURES, match="SQLTable"):
        night.call(incremental=incremental, destination=None)
    assert night.asked == []


def test_a_column_that_the_source_lacks_is_refused(night):
    night.fill("a")
    for source in (night.query(), tickets(1)):
        night.refuses("changed_at", source, incremental="changed_at")


@both_modes
@pytest.mark.parametrize(("key", "message"), [("1", "repeated"), ("NULL", "null")])
def test_a_bad_key_is_refused_also_beside_an_unchanged_row(night, incremental, key, message):
    night.fill("a")
    night.run(incremental=incremental)
    night.refuses(message, night.query(f"{TICKETS} UNION ALL SELECT {key}, 'b', {LONG_AGO}"), incremental=incremental)
