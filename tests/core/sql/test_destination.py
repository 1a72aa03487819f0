"""An SQLTable as a destination, in each database."""

import json
import logging
import math
import uuid
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, date, datetime, time
from decimal import Decimal
from itertools import count, cycle

import pyarrow as pa
import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st
from pydantic import BaseModel

from airflow_provider_llm import SQLTable
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.errors import Interrupted
from airflow_provider_llm._core.output.sql.merge import Merge
from airflow_provider_llm._core.output.sql.session import Session
from airflow_provider_llm.testing import Reply
from tests.arrow_columns import LEAVES, WRAPPERS
from tests.core.sql.runs import FAILURES, Night
from tests.core.sql.runs import db as db
from tests.harness import TaskInstance, Triage, run_task, tickets


@pytest.fixture
def night(memory, db):
    return Night(memory, db)


def triage(call):
    return json.dumps({"category": "billing", "urgent": call.prompt.endswith("1")})


def parsed(value):
    return json.loads(value) if isinstance(value, str) else value


def test_only_changed_rows_are_rewritten_and_the_others_keep_their_cost(night, caplog):
    caplog.set_level(logging.INFO)
    night.service.respond = triage
    receipt = night.run(tickets(4), output_type=Triage)
    assert receipt["destination"] == f"sql://{night.db.conn_id}/triage"
    assert night.read("id, answer__category, answer__urgent") == [(n, "billing", n == 1) for n in range(4)]
    paid = night.read("answer_cost_usd, answer_reused")
    assert all(cost > 0 and not reused for cost, reused in paid)

    edited = [{"id": 1, "text": "ticket 1"}, {"id": 2, "text": "TICKET 2"}, {"id": 3, "text": "ticket 3 "}]
    assert night.run([*edited, *tickets(1, 9)], output_type=Triage)["sent"] == 3
    assert "triage: 1 row added, 2 rewritten, 1 unchanged." in caplog.text
    assert night.read("text") == [("ticket 0",), ("ticket 1",), ("TICKET 2",), ("ticket 3 ",), ("ticket 9",)]
    assert night.read("answer_cost_usd, answer_reused")[:2] == paid[:2]


def test_columns_are_added_and_never_dropped(night):
    night.run([{"id": 1, "text": "a", "old": "kept"}])
    [(paid,)] = night.read("answer_cost_usd")
    night.run([{"id": 1, "text": "a", "score": 1.5}, {"id": 2, "text": "b", "score": None}])
    assert night.read("old, score, answer") == [("kept", 1.5, "echo: a"), (None, None, "echo: b")]
    assert night.read("answer_cost_usd")[0] == (paid,)


def test_a_night_with_no_rows(night):
    night.run([])
    night.run(pa.Table.from_pylist(tickets(1))[:0])
    assert night.read("id, answer") == []
    night.run(tickets(1))
    assert night.run([])["rows"] == 0
    assert night.read("id") == [(0,)]


def test_a_bad_night_replaces_nothing(night):
    night.run(tickets(3))
    before = night.read("*")
    night.service.respond = lambda call: Reply(error=400) if call.prompt != "new 0" else "fine"
    rows = [{"id": n, "text": f"new {n}"} for n in range(3)]
    with pytest.raises(FAILURES, match=r"2 of 3 rows failed.*was not written"):
        night.run(rows, max_failed_fraction=0.5)
    assert night.read("*") == before
    night.run(rows, max_failed_fraction=0.7)
    assert night.read("answer, answer_status") == [("fine", "ok"), (None, "error"), (None, "error")]


@pytest.mark.parametrize("fault", [KeyboardInterrupt, Interrupted])
def test_a_try_that_ends_halfway_leaves_the_old_rows(night, monkeypatch, fault):
    night.run(tickets(2))
    before, carry_out = night.read("*"), Merge.carry_out

    def cut_short(merge, actions):
        carry_out(merge, actions)
        if merge.figures["added"]:
            raise fault("stopped")

    rows = [{"id": n, "text": f"new {n}"} for n in range(3)]
    monkeypatch.setattr(Merge, "carry_out", cut_short)
    with pytest.raises((fault, *FAILURES), match="stopped"):
        night.run(rows)
    monkeypatch.setattr(Merge, "carry_out", carry_out)
    assert night.read("*") == before
    assert night.run(rows)["sent"] == 0
    assert night.read("text") == [(row["text"],) for row in rows]


def test_a_superseded_try_does_not_overwrite_its_successor(memory, sqlite, monkeypatch):
    table, lock = SQLTable("triage", conn_id=sqlite.conn_id, key="id"), Session.lock

    def overtaken(session):
        if session._has_rows:
            monkeypatch.setattr(Session, "lock", lock)
            session.run("COMMIT", "BEGIN")
            memory.ti.clear()
            memory.run([{"id": 1, "text": "newer"}], destination=table)
        lock(session)

    monkeypatch.setattr(Session, "lock", overtaken)
    with pytest.raises(FAILURES, match="taken over"):
        memory.run([{"id": 1, "text": "older"}, {"id": 2, "text": "half"}], destination=table)
    assert sqlite.run("SELECT id, answer FROM triage") == [(1, "echo: newer")]


def test_mapped_instances_share_a_table(night):
    def instance(index):
        rows = [{**row, f"own{index}": 1} for row in tickets(6, 5 * index)]
        task = night.bench.task(rows, destination=SQLTable("triage", conn_id=night.db.conn_id, key="id"))
        return run_task(task, TaskInstance("triage", map_index=index))

    # fakesnow has none of Snowflake's locks.
    with ThreadPoolExecutor(1 if night.dialect == "snowflake" else 3) as pool:
        list(pool.map(instance, range(3)))
    assert night.read("id, answer") == [(n, f"echo: ticket {n}") for n in range(16)]


@pytest.mark.slow
@pytest.mark.sweep
def test_a_writer_never_holds_the_table_while_it_waits_for_another(memory, postgres, monkeypatch):
    """In Postgres, that is a deadlock as soon as the other adds a column."""
    night, lock, held = Night(memory, postgres), Session.lock, []
    night.run([{"id": "a", "text": "a"}])

    def watched(session):
        ours = "SELECT COUNT(*) FROM pg_locks WHERE pid = pg_backend_pid() AND "
        if not session.count(ours + "locktype = 'advisory'"):
            held.append(session.count(ours + "relation = 'triage'::regclass"))
        lock(session)

    monkeypatch.setattr(Session, "lock", watched)
    night.run([{"id": "b", "text": "b", "new": 1}])
    assert set(held) == {0}


def test_null_repeated_and_missing_keys_are_refused(night):
    night.refuses([{"id": None, "text": "a"}, {"id": 1, "text": "b"}], "'id' is a key, but is null")
    assert "secret" not in night.refuses([{"id": "secret", "text": text} for text in "ab"], "1 of the .* repeated")
    night.refuses(tickets(1), "'number' is not a column of the source, which has: id, text", key="number")
    night.run([{"id": 1, "part": part, "text": "a"} for part in "xy"], key=["id", "part"])
    assert night.read("id, part", "part") == [(1, "x"), (1, "y")]


def test_keys_that_differ_by_case_accent_or_space_are_different_rows(night):
    keys = ["a", "A", "a ", "á", ""]
    for some in (keys[:2], keys):
        night.run([{"id": key, "text": f"<{key}>"} for key in some])
    assert sorted(night.read("id, answer")) == sorted((key, f"echo: <{key}>") for key in keys)


@pytest.mark.parametrize(
    "db", ["sqlite", pytest.param("mysql", marks=[pytest.mark.slow, pytest.mark.sweep])], indirect=True
)
def test_keys_that_the_users_collation_confuses_are_refused(night):
    collation = {"sqlite": "NOCASE", "mysql": "utf8mb4_general_ci"}[night.dialect]
    night.db.run(f"CREATE TABLE triage (id VARCHAR(200) COLLATE {collation})")
    night.refuses([{"id": key, "text": key} for key in "aA"], "repeated.*collation")
    night.run([{"id": "a", "text": "a"}])
    night.refuses([{"id": "A", "text": "A"}], "spells it differently")


@pytest.mark.parametrize("unique", ["PRIMARY KEY", ""])
def test_a_users_own_table_with_or_without_a_unique_key(night, unique):
    night.db.run(
        f"CREATE TABLE triage (ID INTEGER {unique}, Text VARCHAR(50), mine VARCHAR(9) DEFAULT 'default')",
        "INSERT INTO triage VALUES (0, 'old', 'by hand')",
    )
    for _ in range(2):
        night.run([{"id": str(n), "text": f"ticket {n}"} for n in range(2)])
    assert night.read("id, mine, answer") == [(0, "by hand", "echo: ticket 0"), (1, "default", "echo: ticket 1")]


def test_answers_can_go_back_into_a_table_with_other_required_columns(night):
    night.db.run("CREATE TABLE triage (id INTEGER, owner VARCHAR(9) NOT NULL)", "INSERT INTO triage VALUES (0, 'me')")
    night.refuses(tickets(2), "1 row is new to it, and its column '(owner|OWNER)' is NOT NULL")
    night.run(tickets(1))
    assert night.read("owner, answer") == [("me", "echo: ticket 0")]


@pytest.mark.parametrize(
    ("columns", "message"),
    [
        ("id INTEGER, answer__category INTEGER", "'answer__category' holds text"),
        ("id INTEGER, text INTEGER", "cannot hold some of the source's values of 'text'"),
        ("id DATE", "'id' holds whole numbers"),
        ("id INTEGER, answer_raw TEXT NOT NULL", "is NOT NULL"),
        ("other INTEGER", "no column for the key"),
    ],
)
def test_a_clashing_table_is_refused(night, columns, message):
    night.db.run(f"CREATE TABLE triage ({columns})")
    night.refuses(tickets(1), message, output_type=Triage)


def test_a_table_that_cannot_be_written_is_refused(night):
    night.refuses(tickets(1), "The table absent.triage was not written", name="absent.triage")
    night.db.run("CREATE VIEW triage AS SELECT 1 AS id")
    night.refuses(tickets(1), "The table triage was not written")


def test_names_and_values_are_never_sql(night):
    name, column = "odd'; -- %s {x} table", "a\"b`c'; %(d)s {0} ?"
    if night.dialect == "snowflake":
        name, column = "odd; table", "a b; c"  # fakesnow's own bookkeeping does not quote names
    texts = ["'); DROP TABLE x; --", 'a"b\\', "\\.\n\\.\r\n", "\\N", "%s ? $1 :a", "NULL", "😀", ""]
    for _ in range(2):
        night.run([{"id": n, "text": f"{text}!", column: text} for n, text in enumerate(texts)], name=name)
    database = AirflowAccess().database(night.db.conn_id)
    rows = night.db.run(f"SELECT {database.quote(column)}, answer FROM {database.quote_table(name)} ORDER BY id")
    assert rows == [(text, f"echo: {text}!") for text in texts]


def test_what_the_database_cannot_hold_follows_the_rule(night):
    far = pa.array([2**31 - 1], pa.date32())
    night.run(pa.table({"id": [1], "text": ["a\0b"], "tags": [{"a": "\0"}], "n": [math.nan], "far": far}))
    [(text, answer, tags, number, day, error)] = night.read("text, answer, tags, n, far, answer_error")
    nul = "\ufffd" if night.dialect == "postgres" else "\0"
    assert (text, answer, parsed(tags), day) == (f"a{nul}b", f"echo: a{nul}b", {"a": nul}, None)
    assert number is None if night.dialect in ("mysql", "sqlite") else math.isnan(number)
    assert "'far' cannot hold" in error.lower()


def test_an_answer_that_outgrows_the_users_column_is_null_and_says_so(night):
    if night.dialect in ("sqlite", "duckdb"):
        night.db.run("CREATE TABLE triage (id INTEGER, answer VARCHAR(8))")
        night.run(tickets(1))
        assert night.read("answer") == [("echo: ticket 0",)]  # these enforce no length
        return
    night.db.run("CREATE TABLE triage (id INTEGER, answer VARCHAR(8))")
    night.run([{"id": 1, "text": "a"}, {"id": 2, "text": "long text"}], max_failed_fraction=0.5)
    assert night.read("answer_status") == [("ok",), ("invalid",)]
    short, long = night.read("answer, answer_raw, answer_error")
    assert (short, long[:2]) == (("echo: a", "echo: a", None), (None, "echo: long text"))
    assert "cannot hold" in long[2]


class Rich(BaseModel):
    tags: list[str]
    due: date
    scores: dict[str, int]


def test_types_survive_and_count_as_unchanged(night, caplog):
    caplog.set_level(logging.INFO)
    answer = {"tags": ['a"\\', "b,{}", "NULL"], "due": "2026-02-03", "scores": {"x": 1}}
    night.service.respond = lambda call: json.dumps(answer)
    moment, token = datetime(2026, 1, 2, 3, 4, 5, 678901, UTC), uuid.uuid4()
    columns = {
        "price": pa.array([Decimal("12345678901234567890.10"), None]),
        "moment": pa.array([moment, None], pa.timestamp("ns", "Asia/Tokyo")),
        "clock": [time(1, 2, 3, 4), None],
        "token": pa.array([token.bytes, None], pa.uuid()),
        "data": [b"\0\xff", None],
        "big": pa.array([2**64 - 1, None], pa.uint64()),
        "ratio": [0.1 + 0.2, None],
    }
    for _ in range(2):
        night.run(pa.table({"id": [1, 2], "text": ["a", "b"], **columns}), output_type=Rich)
    assert "0 rows added, 0 rewritten, 2 unchanged" in caplog.text
    full, empty = night.read(", ".join([*columns, "answer__tags", "answer__due", "answer__scores"]))
    price, stored, clock, text, data, big, ratio, tags, due, scores = full
    stored = datetime.fromisoformat(str(stored))
    assert stored.replace(tzinfo=stored.tzinfo or UTC) == moment
    assert (str(price), str(clock).zfill(15), str(text)) == ("12345678901234567890.10", "01:02:03.000004", str(token))
    assert (bytes(data), int(big), ratio) == (b"\0\xff", 2**64 - 1, 0.1 + 0.2)
    assert {"tags": parsed(tags), "due": str(due), "scores": parsed(scores)} == answer
    assert empty[: len(columns)] == (None,) * len(columns)


@pytest.mark.slow
def test_no_value_of_any_type_fails_the_load_or_looks_changed(night, caplog):
    caplog.set_level(logging.INFO)
    names = (f"any{number}" for number in count())

    @settings(max_examples=2, phases=[Phase.generate])
    @given(st.tuples(*LEAVES))
    def check(leaves):
        columns = [*leaves, *(wrap(leaf) for leaf, wrap in zip(leaves, cycle(WRAPPERS)))]
        rows = pa.table({"id": [1, 2, 3], "text": list("abc")} | {f"c{n}": c for n, c in enumerate(columns)})
        name = next(names)
        for _ in range(2):
            night.run(rows, name=name)
        assert f"{name}: 0 rows added, 0 rewritten, 3 unchanged" in caplog.text

    check()
