"""Which of a driver's errors may pass."""

import subprocess
import sys
from contextlib import ExitStack

import pytest

from airflow_provider_llm._core.contract.errors import FinalError, LLMError
from airflow_provider_llm._core.sources.sql.statement import explained, is_lock_wait, is_passing
from tests.core.sql.conftest import HEAVY, heavy

LOCK, PASSING, LASTING = (True, True), (False, True), (False, False)
IMPATIENCE = {
    "postgres": "SET lock_timeout = 1",
    "mysql": "SET innodb_lock_wait_timeout = 1",
    "sqlite": "PRAGMA busy_timeout = 0",
    "duckdb": "SELECT 1",
}


def judged(error):
    if is_passing(error):
        with pytest.raises(LLMError) as caught, explained("The query", None):
            raise error
        assert not isinstance(caught.value, FinalError)
    return is_lock_wait(error), is_passing(error)


def outcome(connection, *statements):
    try:
        for statement in statements:
            (connection if "duckdb" in type(connection).__module__ else connection.cursor()).execute(statement)
    except Exception as error:
        return judged(error)
    return None


@pytest.fixture(
    params=[
        "sqlite",
        "duckdb",
        *(pytest.param(name, marks=HEAVY) for name in ("postgres", "postgres psycopg2", "mysql", "mysql pymysql")),
    ]
)
def driven(request, monkeypatch):
    name, _, driver = request.param.partition(" ")
    db = request.getfixturevalue(name)
    if driver == "psycopg2":
        monkeypatch.setattr("airflow.providers.postgres.hooks.postgres.USE_PSYCOPG3", False)
    if driver == "pymysql":
        import pymysql

        where = {"host": "127.0.0.1", "port": db.fields["port"], "user": "root", "database": db.fields["schema"]}
        monkeypatch.setattr(
            "airflow.providers.mysql.hooks.mysql.MySqlHook.get_conn", lambda _: pymysql.connect(**where)
        )
    db.run("CREATE TABLE t (id INT PRIMARY KEY, n INT)", "INSERT INTO t VALUES (1, 1)")
    return db


def test_a_lock_and_a_lost_connection_pass_and_a_mistake_does_not(driven):
    name = driven.conn_id
    with ExitStack() as stack:
        holder, waiter, *others = (stack.enter_context(driven.connect()) for _ in range(4))
        assert outcome(others[0], "SELECT missing FROM t") == LASTING
        assert outcome(others[1], "INSERT INTO t VALUES (1, 1)") == LASTING
        others[1].close()
        assert outcome(holder, "BEGIN", "UPDATE t SET n = 2") is None
        assert outcome(waiter, IMPATIENCE[name], "UPDATE t SET n = 3") == LOCK
        ends = {"postgres": "SELECT pg_terminate_backend(pg_backend_pid())", "mysql": "KILL CONNECTION_ID()"}
        if name in ends:
            assert [outcome(holder, ends[name]) for _ in range(3)] == [PASSING] * 3


def test_two_duckdb_writers_of_one_key_conflict(duckdb):
    duckdb.run("CREATE TABLE t (id INT PRIMARY KEY)")
    with duckdb.connect() as first, duckdb.connect() as second:
        assert [outcome(one, "BEGIN", "INSERT INTO t VALUES (1)") for one in (first, second)] == [None, None]
        assert [outcome(one, "COMMIT") for one in (first, second)] == [None, LOCK]
        assert outcome(first, "SELECT CAST('write-write conflict' AS INT)") == LASTING


def test_a_duckdb_file_that_another_process_holds_is_a_lock_wait(duckdb):
    code = "import duckdb, sys; held = duckdb.connect(sys.argv[1]); print(flush=True); sys.stdin.read()"
    command = [sys.executable, "-c", code, duckdb.fields["host"]]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as holder:
        holder.stdout.readline()
        with pytest.raises(LLMError) as caught:
            duckdb.run("SELECT 1")
    assert judged(caught.value) == LOCK


@pytest.mark.parametrize(("number", "right"), [(1213, LOCK), (2006, PASSING), (2013, PASSING), (1366, LASTING)])
def test_mysqlclient_is_judged_by_number(number, right):
    error = type("OperationalError", (Exception,), {"__module__": "MySQLdb"})
    assert judged(error(number, "a message")) == right


@heavy
def test_snowflake_is_judged_without_an_sqlstate():
    from snowflake.connector import errors

    cases = [
        (errors.ProgrammingError("locked", errno=625, sqlstate="57014"), LOCK),
        (errors.OperationalError("failed to execute request", errno=250003), PASSING),
        (errors.ProgrammingError("the token has expired", errno=390114), PASSING),
        (errors.ServiceUnavailableError(), PASSING),
        (errors.TooManyRequests(), PASSING),
        (errors.ForbiddenError(), LASTING),
        (errors.ProgrammingError("cannot bind", errno=252004), LASTING),
        (errors.ProgrammingError("too long", errno=100078, sqlstate="22000"), LASTING),
    ]
    assert [judged(error) for error, _ in cases] == [right for _, right in cases]
