"""With no option set, a run destroys nothing in an SQLTable: no value of the user's, and no newer or better answer."""

import json
import logging
import re
from concurrent.futures import ThreadPoolExecutor, wait
from decimal import Decimal
from typing import Literal

import pytest
from airflow.sdk.exceptions import AirflowFailException
from pydantic import BaseModel

from airflow_provider_llm import Query
from tests.core.sql.nights import (
    LASTING,
    PASSING,
    TICKETS,
    all_modes,
    counts,
    everywhere,
    on,
    on_quick_ones,
    tally,
    wait_until,
)
from tests.harness import Triage, tickets

SPLIT = {"key": ["id", "chunk"], "source_options": {"split": {"max_chars": 5}}}


def write_back_while_the_user_works(night, source):
    """Returns the receipt."""
    finish = night.start(source, "tickets")
    night.edit(1, "edited")
    night.delete(2)
    theirs = night.theirs()
    receipt = finish()
    assert night.theirs() == theirs
    assert night.read("id, answer_status", "tickets")[1:] == [(3, "ok")]
    return receipt


@everywhere
def test_writing_back_undoes_no_edit_and_brings_back_no_row(night):
    night.fill("a", "b", "c")
    assert write_back_while_the_user_works(night, night.query())["left"] == 1
    night.run(into="tickets")
    assert night.read("text, answer", "tickets") == [("edited", "echo: edited"), ("c", "echo: c")]


READERS = {
    "a view": lambda night: night.query("SELECT * FROM seen"),
    "a join": lambda night: night.query("SELECT id, text, team FROM tickets JOIN teams USING (owner)"),
    "renamed": lambda night: night.query("SELECT id, owner AS text, text AS owner FROM tickets"),
    "computed": lambda night: night.query("SELECT id, UPPER(text) AS text, id * 2 AS twice FROM tickets"),
    "the table": lambda night: night.table("tickets"),
    "another connection": lambda night: Query(TICKETS, conn_id="other"),
    "a query over a query": lambda night: Query("SELECT * FROM t", tables={"t": night.query()}),
}


@on("sqlite", "duckdb", "postgres", "mysql")
@pytest.mark.parametrize("reader", READERS)
def test_however_the_source_reads_the_table(night, monkeypatch, reader):
    monkeypatch.setenv("AIRFLOW_CONN_OTHER", json.dumps(night.db.fields))
    night.fill("a", "b", "c")
    night.sql("CREATE VIEW seen AS SELECT id, text FROM tickets")
    night.sql("CREATE TABLE teams (owner VARCHAR(20), team VARCHAR(20))", "INSERT INTO teams VALUES ('me', 'x')")
    write_back_while_the_user_works(night, READERS[reader](night))


def test_a_row_of_ours_that_is_deleted_meanwhile_does_not_come_back(night):
    night.run(tickets(2))

    def respond(call):
        night.delete(1, "triage")
        return "again"

    night.service.respond = respond
    night.run(night.query("SELECT id, text FROM triage"), output_column="second", prompt="{{ row.text }}?")
    assert night.read("id, answer, second") == [(0, "echo: ticket 0", "again")]


@everywhere
def test_a_query_that_reads_our_own_rows_does_not_change_them(night):
    night.run(tickets(1))
    night.run(night.query("SELECT id, UPPER(text) AS text FROM triage"), prompt="again {{ row.text }}")
    assert night.read("text, answer") == [("ticket 0", "echo: again TICKET 0")]


@everywhere
def test_select_star_is_written_back_night_after_night(night):
    night.fill("a", "b")
    star, theirs = night.query("SELECT * FROM tickets"), night.theirs()
    night.run(star, "tickets")
    first = night.cells("tickets")
    assert tally(night.run(star, "tickets")) == {"rows": 2, "unchanged": 2}
    assert (night.cells("tickets"), night.theirs(), night.asked) == (first, theirs, [])
    assert all({"answer_at", "answer_state"} <= set(row) for row in first)


@on("postgres")
def test_values_that_arrow_cannot_carry_stay_in_the_users_table(night):
    night.sql(
        "CREATE TABLE tickets (id int PRIMARY KEY, text text, wait interval, due timestamptz, ids uuid[], n numeric)",
        "INSERT INTO tickets VALUES (1, 'a', '1 month', 'infinity', ARRAY[gen_random_uuid()], 1.0), "
        "(2, 'b', '1 year', '-infinity', '{}', 1.250)",
    )
    columns = "wait::text, due::text, ids::text, n::text"
    before = night.read(columns, "tickets")
    for prompt in ("{{ row.text }}", "again {{ row.text }}"):
        night.run(night.query("SELECT * FROM tickets"), "tickets", prompt=prompt)
        assert night.read(columns, "tickets") == before
    assert night.read("answer", "tickets") == [("echo: again a",), ("echo: again b",)]


@on("mysql")
@all_modes
def test_our_write_does_not_move_a_column_that_mysql_updates(night, mode):
    night.sql(
        "CREATE TABLE tickets (id INT PRIMARY KEY, text TEXT, updated_at TIMESTAMP ON UPDATE CURRENT_TIMESTAMP)",
        "INSERT INTO tickets VALUES (1, 'a', '2020-01-01')",
    )
    theirs = night.theirs()
    night.run(night.query("SELECT id, text FROM tickets") if not mode else None, "tickets", **mode)
    assert (night.theirs(), night.read("answer", "tickets")) == (theirs, [("echo: a",)])
    assert night.run(into="tickets", **mode)["unchanged"] == 1


@everywhere
def test_monday_ends_after_tuesday(night, caplog):
    caplog.set_level(logging.INFO)
    monday = night.start([{"id": 1, "text": "monday"}, {"id": 2, "text": "only monday"}], day=1)
    night.run([{"id": 1, "text": "tuesday"}], day=2)
    assert tally(monday()) == {"rows": 2, "added": 1, "left": 1}
    assert night.read("text, answer") == [("tuesday", "echo: tuesday"), ("only monday", "echo: only monday")]
    assert re.search(r"\b1 (row )?(was )?left", caplog.text)


@on_quick_ones
@pytest.mark.parametrize(
    ("first", "second", "winner"), [(2, 1, "first"), (1, 1, "second"), (None, None, "second"), (2, None, "second")]
)
@pytest.mark.parametrize("order", [1, -1], ids=["in order", "overtaken"])
def test_the_later_logical_date_wins_or_else_the_later_read(night, first, second, winner, order):
    runs = [night.start([{"id": 1, "text": text}], day=day) for text, day in (("first", first), ("second", second))]
    for finish in runs[::order]:
        finish()
    assert night.read("text, answer") == [(winner, f"echo: {winner}")]


@on_quick_ones
@all_modes
def test_a_later_run_that_found_nothing_to_change_still_wins(night, mode):
    night.fill("a")
    night.run(day=0, **mode)
    night.edit(1, "b")
    monday = night.start(day=1, **mode)
    night.edit(1, "a")
    night.run(day=2, **mode)
    monday()
    assert night.read("text, answer") == [("a", "echo: a")]


@everywhere
def test_two_calls_write_to_one_table(night):
    with night.during_call([{"id": 1, "text": "a"}, {"id": 2, "text": "earlier"}]) as first:
        night.call([{"id": 2, "text": "later"}, {"id": 3, "text": "c"}], mode="live", deadline=30)
    assert first.result().receipt["left"] == 1
    assert night.read() == [(1, "echo: a"), (2, "echo: later"), (3, "echo: c")]


@everywhere
def test_a_failure_keeps_the_answer_only_of_an_unchanged_row(night):
    night.fill("a", "b", "c")
    night.run()
    night.edit(2, "edited")
    night.replies = {"new a": PASSING, "new edited": PASSING}
    job = {"prompt": "new {{ row.text }}", "max_failed_fraction": 1}
    assert counts(night.run(**job)) == {"ok": 1, "error": 2}
    assert night.read("text, answer, answer_raw, answer_status") == [
        ("a", "echo: a", "echo: a", "ok"),
        ("edited", None, None, "error"),
        ("c", "echo: new c", "echo: new c", "ok"),
    ]
    assert "out of date" in night.read("answer_error")[0][0]
    night.replies = {}
    night.run(**job)
    assert night.read("answer, answer_error") == [(f"echo: new {text}", None) for text in ("a", "edited", "c")]


@all_modes
@pytest.mark.parametrize("into", ["triage", "tickets"])
@pytest.mark.parametrize("failure", [PASSING, LASTING], ids=["passing", "lasting"])
def test_a_kept_answer_outlasts_more_failures_but_not_an_edit(night, mode, into, failure):
    night.fill("a", "b")
    night.run(into=into, **mode)
    night.replies = {"new a": failure, "new edited": failure}
    job = {"into": into, "prompt": "new {{ row.text }}", "max_failed_fraction": 1, **mode}
    for _ in range(2):
        night.run(**job)
        answer, status, error = night.read("answer, answer_status, answer_error", into)[0]
        assert (answer, status, error and error.count("out of date")) == ("echo: a", "ok", 1)
    night.edit(1, "edited")
    night.run(**job)
    assert night.read(table=into) == [(1, None), (2, "echo: new b")]


@everywhere
def test_a_correction_stays_until_we_have_a_different_answer(night):
    night.fill("a", "b", "c")
    night.run()
    night.sql("UPDATE triage SET answer = 'mine'")
    night.edit(2, "the same answer")
    night.edit(3, "another")
    night.replies = {"the same answer": "echo: b"}
    for _ in range(2):
        night.run()
        assert night.read("text, answer") == [("a", "mine"), ("the same answer", "mine"), ("another", "echo: another")]


def test_a_corrected_field_and_a_correction_of_a_failed_row_stay(night):
    night.replies = {"ticket 0": '{"category": "billing", "urgent": false}', "ticket 1": LASTING}
    job = {"output_type": Triage, "max_failed_fraction": 1}
    night.run(tickets(2), **job)
    night.sql("UPDATE triage SET answer__category = 'shipping'")
    night.run(tickets(2), **job)
    assert night.read("answer__category") == [("shipping",)] * 2


@on_quick_ones
@all_modes
@pytest.mark.parametrize("which", ["answer_status <> 'ok'", "id = 2"], ids=["a failed row", "a good row"])
def test_a_second_tasks_repair_stays(night, mode, which):
    night.fill("a", "b")
    night.replies = {} if which == "id = 2" else {"b": LASTING}
    job = {"max_failed_fraction": 1, **mode}
    night.run(day=1, **job)
    repair = night.query(f"SELECT id, text FROM triage WHERE {which}")
    night.run(repair, task_id="repair", prompt="better {{ row.text }}", day=1)
    for day in (2, 3):
        night.run(day=day, **job)
        assert night.read("answer, answer_status") == [("echo: a", "ok"), ("echo: better b", "ok")]
    night.edit(2, "edited")
    night.run(day=4, **job)
    assert night.read("text, answer")[1] == ("edited", "echo: edited")


@everywhere
@pytest.mark.parametrize("into", ["triage", "tickets"])
def test_a_reviewed_row_keeps_its_answer_and_is_not_sent(night, into):
    night.fill("a", "b")
    night.run(into=into)
    night.correct(1, "mine", into, reviewed=True)
    night.edit(1, "edited")
    receipt = night.run(into=into, prompt="new {{ row.text }}")
    assert (night.asked, counts(receipt)) == (["new b"], {"ok": 1, "skipped": 1})
    assert night.read("text, answer, answer_status", into) == [
        ("edited", "mine", "reviewed"),
        ("b", "echo: new b", "ok"),
    ]


@all_modes
def test_a_row_that_is_reviewed_meanwhile_keeps_its_answer(night, mode):
    night.fill("a")
    night.run(**mode)
    night.edit(1, "edited")
    finish = night.start(**mode)
    night.correct(1, "mine", reviewed=True)
    finish()
    assert night.read("answer, answer_status") == [("mine", "reviewed")]


@everywhere
def test_a_document_that_gets_shorter_or_empty_loses_its_old_chunks(night):
    night.run([{"id": id_, "text": "one two three"} for id_ in (1, 2, 3)], **SPLIT)
    night.run([{"id": 1, "text": "one four"}, {"id": 2, "text": ""}], **SPLIT)
    assert night.read("id, chunk, answer", order="id, chunk") == [
        *[(1, 1, "echo: one"), (1, 2, "echo: four")],
        (2, 1, None),
        *[(3, 1, "echo: one"), (3, 2, "echo: two"), (3, 3, "echo: three")],
    ]


def test_a_document_that_was_not_read_whole_keeps_its_chunks(night, tmp_path):
    file = tmp_path / "documents" / "a.txt"
    file.parent.mkdir()
    file.write_text("one two three")
    job = {"key": ["path", "chunk"], "source_options": {"format": "files", "split": {"max_chars": 5}}}
    night.run(str(file.parent), **job)
    night.run(str(file.parent), limit=2, **job)
    assert night.read("answer", order="chunk") == [("echo: one",), ("echo: two",), ("echo: three",)]
    file.write_bytes(b"\xff\0")
    night.run(str(file.parent), max_failed_fraction=1, **job)
    assert night.read("answer", order="chunk")[1:] == [("echo: two",), ("echo: three",)]


def test_a_late_run_does_not_remove_a_later_runs_chunks(night):
    monday = night.start([{"id": 1, "text": "old"}], day=1, **SPLIT)
    night.run([{"id": 1, "text": "one two"}], day=2, **SPLIT)
    monday()
    assert night.read("answer", order="chunk") == [("echo: one",), ("echo: two",)]


class Category(BaseModel):
    category: Literal["billing", "technical", "shipping"]


@everywhere
def test_a_field_that_leaves_the_type_is_null_in_rewritten_rows_and_the_users_column_stays(night):
    night.service.respond = lambda call: '{"category": "billing", "urgent": true}'
    night.run(tickets(2), output_type=Triage)
    night.sql("ALTER TABLE triage ADD COLUMN answer__notes VARCHAR(9)", "UPDATE triage SET answer__notes = 'mine'")
    night.service.respond = lambda call: '{"category": "shipping"}'
    night.run(tickets(1), output_type=Category)
    assert night.read("answer__category, answer__urgent, answer__notes") == [
        ("shipping", None, "mine"),
        ("billing", True, "mine"),
    ]


@on("duckdb", "postgres", "mysql", "snowflake")
def test_an_answer_that_does_not_fit_is_not_ok(night):
    narrow = "ENUM ('short')" if night.dialect == "duckdb" else "VARCHAR(5)"  # DuckDB enforces no length
    night.sql(f"CREATE TABLE triage (id INTEGER, answer {narrow})")
    night.replies = {"ticket 0": "short"}
    assert counts(night.run(tickets(2), max_failed_fraction=1)) == {"ok": 1, "invalid": 1}
    assert night.read("answer, answer_status, answer_raw") == [
        ("short", "ok", "short"),
        (None, "invalid", "echo: ticket 1"),
    ]


@on("postgres", "sqlite")
def test_a_plain_numeric_takes_more_digits_tomorrow(night):
    night.sql("CREATE TABLE tickets (id int, text text, price numeric)")
    prices = ["12.5", "9.99", "123456789.000001"]
    for id_, price in enumerate(prices):
        night.sql(f"INSERT INTO tickets VALUES ({id_}, 'a', {price})")
        night.run(night.query("SELECT * FROM tickets"))
    assert [Decimal(str(price)) for (price,) in night.read("price")] == list(map(Decimal, prices))


def as_number(value):
    return Decimal(str(value))


def as_list(value):
    return json.loads(value) if isinstance(value, str) else value


LATER_VALUES = {
    "decimals": (Decimal("12.5"), Decimal("1234.999"), as_number),
    "floats": (1, 2.5, as_number),
    "large": (1, 2**40, as_number),
    "words": (1, "n/a", str),
    "long": ("a", "a" * 70_000, str),
    "numbers": (None, 2.5, as_number),
    "flags": (None, True, lambda value: value in (True, "true")),
    "lists": ([], ["a"], as_list),
    "fractions": ([1], [2.5], as_list),
}


@everywhere
def test_a_table_that_we_created_takes_later_nights_values(night):
    for id_ in (0, 1):
        night.run([{"id": id_, "text": "a"} | {f"v_{name}": values[id_] for name, values in LATER_VALUES.items()}])
    for id_, row in enumerate(night.cells()):
        for name, (*values, read) in LATER_VALUES.items():
            stored, given = row.get(f"v_{name}"), values[id_]
            assert stored is None if given is None else read(stored) == read(given), name


@everywhere
def test_the_users_own_answer_column_is_refused_unless_it_is_empty(night):
    night.fill("a", "b")
    night.sql("ALTER TABLE tickets ADD COLUMN answer VARCHAR(20)")
    night.correct(2, "mine", "tickets")
    before = night.cells("tickets")
    night.refuses("output_column", into="tickets")
    night.refuses("output_column", [{"id": 2, "text": "b"}], "tickets")
    assert night.cells("tickets") == before
    night.sql("UPDATE tickets SET answer = NULL")
    night.run(into="tickets")
    assert night.read(table="tickets") == [(1, "echo: a"), (2, "echo: b")]


def test_a_users_answer_column_goes_through_under_another_output_column(night):
    night.sql(
        "CREATE TABLE tickets (id INTEGER, text TEXT, answer TEXT)", "INSERT INTO tickets VALUES (1, 'a', 'mine')"
    )
    for _ in range(2):
        night.run(night.query("SELECT * FROM tickets"), "tickets", output_column="label")
    assert night.read("answer, label", "tickets") == [("mine", "echo: a")]


@on("postgres", "mysql")
def test_an_open_reader_does_not_make_the_application_queue_behind_us(night):
    waiting, patience = {
        "postgres": ("SELECT 1 FROM pg_locks WHERE NOT granted", "SET lock_timeout = '15s'"),
        "mysql": (
            "SELECT 1 FROM information_schema.processlist WHERE state = 'Waiting for table metadata lock'",
            "SET lock_wait_timeout = 15",
        ),
    }[night.dialect]
    night.fill("a")
    with ThreadPoolExecutor(1) as pool, night.db.connect() as reader:
        cursor = reader.cursor()
        cursor.execute("SELECT id FROM tickets")
        cursor.fetchall()
        run = pool.submit(night.run, into="tickets")
        wait_until(lambda: run.done() or night.sql(waiting))
        assert night.sql(patience, "SELECT id FROM tickets") == [(1,)]
    run.result()
    assert night.read(table="tickets") == [(1, "echo: a")]


@on("mysql")
def test_a_lock_timeout_in_mysql_is_a_passing_fault(night, request):
    night.run(tickets(1))
    request.addfinalizer(lambda: night.sql("SET GLOBAL innodb_lock_wait_timeout = DEFAULT"))
    night.sql("SET GLOBAL innodb_lock_wait_timeout = 1")
    finish = night.start([{"id": 0, "text": "edited"}])
    with ThreadPoolExecutor(1) as pool, night.db.connect() as writer:
        writer.cursor().execute("UPDATE triage SET answer_raw = 'locked'")
        run = pool.submit(finish)
        wait([run], timeout=4)
        writer.rollback()
    assert not isinstance(run.exception(), AirflowFailException)
    if run.exception():
        night.retry()
    assert night.read() == [(0, "echo: edited")]


@on("mysql")
@all_modes
def test_a_mysql_that_requires_primary_keys(night, request, mode):
    request.addfinalizer(lambda: night.sql("SET GLOBAL sql_require_primary_key = OFF"))
    night.sql("SET GLOBAL sql_require_primary_key = ON")
    night.fill("a")
    night.run(**mode)
    night.edit(1, "edited")
    night.run(**mode)
    assert night.read() == [(1, "echo: edited")]
