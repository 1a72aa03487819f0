"""Whether a query reads a table, on real databases."""

import os
import subprocess
from pathlib import Path

import pytest
from tenacity import Retrying, stop_after_delay, wait_fixed

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources.sql.lineage import Reads, reads_table
from tests.core.sql.conftest import _data_folder, _named, heavy, running_postgres
from tests.servers.support import free_port, serving

NO, ALSO, ONLY, UNKNOWN = Reads
EVERYWHERE = {
    "SELECT * FROM t;": ONLY,
    "SELECT count(*) FROM t -- , u": ONLY,
    "SELECT * FROM t WHERE 1 = 0 LIMIT 0": ONLY,
    "SELECT * FROM outer_view": ONLY,
    "SELECT u.id FROM t AS u JOIN t b ON b.id = u.id": ONLY,
    "WITH t AS (SELECT * FROM outer_view) SELECT * FROM t": ONLY,
    "WITH a (n) AS (SELECT id FROM t), u AS (SELECT n FROM a) SELECT * FROM u, a b": ONLY,
    "SELECT u.id FROM u LEFT JOIN t ON t.id = u.id": ALSO,
    "SELECT u.t FROM u LEFT JOIN t USING (id)": ALSO,
    "SELECT u.id FROM u JOIN u b ON b.id IN (1, 2), t": ALSO,
    "SELECT u.id FROM (u CROSS JOIN t)": ALSO,
    "SELECT id FROM u WHERE NOT EXISTS (SELECT 1 FROM inner_view v WHERE v.id = u.id)": ALSO,
    "SELECT (SELECT max(id) FROM t) AS most FROM u": ALSO,
    "SELECT id FROM u UNION ALL SELECT id FROM t": ALSO,
    "SELECT t.id FROM t, (WITH t AS (SELECT id FROM u) SELECT * FROM t) x": ALSO,
    "SELECT id, t, 'it''s FROM t' AS s FROM u /* JOIN t */ GROUP BY id, t ORDER BY id, t": NO,
    "SELECT t.id FROM u t": NO,
    "SELECT * FROM other_view AS t": NO,
    "WITH t AS (SELECT id FROM u) SELECT * FROM t": NO,
    "WITH RECURSIVE t (n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM t WHERE n < 3) SELECT * FROM t": NO,
    "SELECT 1": NO,
}


def reads(db, sql, table="t", parameters=None, destination=None):
    database = AirflowAccess().database
    return reads_table(database(db.conn_id), sql, parameters, database((destination or db).conn_id), table)


def check(db, cases, table="t"):
    assert {sql: reads(db, sql, table) for sql in cases} == cases


def with_tables(db):
    db.run(
        "CREATE TABLE t (id INT PRIMARY KEY, body VARCHAR(9))",
        "CREATE TABLE u (id INT PRIMARY KEY, t VARCHAR(9))",
        "CREATE VIEW inner_view AS SELECT * FROM t",
        "CREATE VIEW outer_view AS SELECT id FROM inner_view",
        "CREATE VIEW other_view AS SELECT id, t FROM u t",
    )
    return db


def test_views_ctes_and_dropped_joins_are_seen_through(db, monkeypatch):
    check(with_tables(db), EVERYWHERE)
    assert reads(db, "SELECT * FROM t WHERE body = %(body)s", parameters={"body": "a"}) is ONLY
    assert reads(db, "SELECT * FROM t", "inner_view") is ONLY
    assert reads(db, "SELECT * FROM t", "absent") is NO
    assert reads(db, "SELECT * FROM outer_view", destination=_named(monkeypatch, "second", **db.fields)) is ONLY
    with pytest.raises(InputError, match=r"(?i)missing"):
        reads(db, "SELECT missing FROM t")


@heavy
def test_psycopg2_gives_the_same_answers(postgres, monkeypatch):
    monkeypatch.setattr("airflow.providers.postgres.hooks.postgres.USE_PSYCOPG3", False)
    check(with_tables(postgres), EVERYWHERE)


def test_another_schema_has_other_tables(db):
    if db.conn_id == "sqlite":
        check(with_tables(db), {"SELECT * FROM main.[T]": ONLY, "SELECT id FROM u WHERE id IN outer_view": ALSO})
        return
    schema = f"{db.fields.get('schema', 'test')}_other"
    assert reads(with_tables(db), "SELECT * FROM t", f"{schema}.t") is NO
    db.run(f"CREATE SCHEMA {schema}", f"CREATE TABLE {schema}.t (id INT)")
    check(db, {f"SELECT * FROM {schema}.t": NO, "WITH t AS (SELECT * FROM t) SELECT * FROM t": ONLY})
    check(db, {f"SELECT * FROM {schema}.t": ONLY, "SELECT * FROM t": NO}, f"{schema}.t")


@pytest.mark.parametrize("db", ["sqlite", "duckdb"], indirect=True)
def test_a_file_is_known_through_a_link_and_told_from_another(db, tmp_path, monkeypatch):
    with_tables(db)
    (tmp_path / "link.db").symlink_to(db.fields["host"])
    (tmp_path / "far").mkdir()
    link = _named(monkeypatch, "link", conn_type=db.conn_id, host=str(tmp_path / "link.db"))
    other = _named(monkeypatch, "other", conn_type=db.conn_id, host=str(tmp_path / "far" / f"test.{db.conn_id}"))
    assert [reads(source, "SELECT * FROM t", destination=db) for source in (link, with_tables(other))] == [ONLY, NO]


def test_another_dialect_is_another_database(sqlite, duckdb):
    assert reads(with_tables(sqlite), "SELECT * FROM t", destination=with_tables(duckdb)) is NO


def test_duckdb_macros_are_seen_through_and_nothing_is_run(duckdb):
    with_tables(duckdb).run("CREATE MACRO rows_() AS TABLE FROM t", "CREATE MACRO most() AS (SELECT max(id) FROM t)")
    cases = {"FROM rows_()": ONLY, "SELECT most() FROM u": ALSO, "PIVOT t ON body USING count(*)": ONLY}
    check(duckdb, cases | {"SELECT 1; DROP TABLE u": UNKNOWN})
    assert duckdb.run("FROM u") == []


@heavy
def test_postgres_partitions_functions_and_materialized_views(postgres):
    with_tables(postgres).run(
        "CREATE TABLE whole (id INT) PARTITION BY LIST (id)",
        "CREATE TABLE one PARTITION OF whole FOR VALUES IN (1)",
        "CREATE TABLE two PARTITION OF whole FOR VALUES IN (2)",
        "CREATE TABLE heir () INHERITS (t)",
        "CREATE MATERIALIZED VIEW kept AS SELECT * FROM outer_view",
        "CREATE FUNCTION inlined() RETURNS SETOF t STABLE LANGUAGE sql AS 'SELECT * FROM t'",
        "CREATE FUNCTION parsed() RETURNS INT LANGUAGE sql BEGIN ATOMIC SELECT max(id) FROM t; END",
        "CREATE FUNCTION closed() RETURNS INT LANGUAGE plpgsql AS 'BEGIN RETURN (SELECT max(id) FROM t); END'",
        "CREATE FUNCTION caller() RETURNS INT LANGUAGE plpgsql AS 'BEGIN RETURN closed(); END'",
        "CREATE FUNCTION tidy(a TEXT) RETURNS TEXT LANGUAGE plpgsql AS 'BEGIN RETURN lower(a); END'",
    )
    cases = {"TABLE kept": ONLY, "TABLE heir": ONLY, "SELECT * FROM inlined()": ONLY, "SELECT parsed() FROM u": ALSO}
    cases |= {"SELECT caller()": UNKNOWN, "VALUES (closed()), (1)": UNKNOWN, "SELECT tidy(t) FROM u": NO}
    check(postgres, cases | {"SELECT query_to_xml('TABLE t', true, true, '')": UNKNOWN})
    check(postgres, {"TABLE one": ONLY, "TABLE whole": ONLY}, "whole")
    check(postgres, {"SELECT * FROM two WHERE id > 0": NO, "SELECT * FROM whole WHERE id = 2": ALSO}, "one")


@heavy
def test_postgres_tells_another_server_and_needs_no_privilege(postgres, monkeypatch):
    role = f"reader_{postgres.fields['schema']}"
    with_tables(postgres).run(f"CREATE ROLE {role} LOGIN", f"GRANT SELECT ON outer_view TO {role}")
    reader = _named(monkeypatch, "reader", **{**postgres.fields, "login": role})
    assert reads(reader, "TABLE outer_view", destination=postgres) is ONLY
    with running_postgres() as fields:
        far = with_tables(_named(monkeypatch, "far", conn_type="postgres", **fields))
        assert reads(far, "TABLE t", destination=postgres) is NO


@heavy
def test_a_postgres_replica_is_the_same_database_until_it_is_promoted(monkeypatch):
    with running_postgres() as fields, _data_folder() as data:
        primary = with_tables(_named(monkeypatch, "postgres", **fields))
        [(folder,)] = primary.run("SELECT setting FROM pg_config WHERE name = 'BINDIR'")
        user = ["setpriv", "--reuid=65534", "--regid=65534", "--clear-groups"] if os.getuid() == 0 else []
        if user:
            os.chown(data, 65534, 65534)
        options = ["-h", "127.0.0.1", "-p", str(fields["port"]), "-U", "tester", "-R", "-N", "-c", "fast"]
        subprocess.run([*user, Path(folder, "pg_basebackup"), "-D", data, *options], check=True, cwd=data)
        port = free_port()
        server = [*user, Path(folder, "postgres"), "-D", data, "-h", "127.0.0.1", "-p", port, "-k", "", "-F"]
        with serving(server, f"tcp://127.0.0.1:{port}"):
            replica = _named(monkeypatch, "replica", **{**primary.fields, "port": port})
            Retrying(stop=stop_after_delay(60), wait=wait_fixed(0.1), reraise=True)(replica.run, "SELECT 1")
            assert reads(replica, "TABLE outer_view", destination=primary) is ONLY
            replica.run("SELECT pg_promote()")
            assert reads(replica, "TABLE outer_view", destination=primary) is NO


@heavy
def test_snowflakes_own_spellings(snowflake):
    cases = {"SELECT u.t::timestamp with time zone, u.id FROM u, test.public.t": ALSO, 'SELECT * FROM "T" // , u': ONLY}
    cases |= {"SELECT * FROM IDENTIFIER('t')": UNKNOWN, "SELECT * FROM VALUES (1) v (id) JOIN t USING (id)": ONLY}
    cases |= {"SELECT f.value FROM u, LATERAL FLATTEN(input => PARSE_JSON(u.t)) f": NO}
    check(with_tables(snowflake), cases)


@heavy
def test_mysql_functions_and_its_own_spellings(mysql):
    with_tables(mysql).run("CREATE FUNCTION most() RETURNS INT READS SQL DATA RETURN (SELECT max(id) FROM t)")
    cases = {"SELECT most() FROM u": ALSO, "TABLE `t`": ONLY, "SELECT u.id FROM u /*!50000 JOIN t */": ALSO}
    cases |= {"SELECT u.id FROM u USE INDEX FOR ORDER BY (PRIMARY), t": ALSO, "SELECT 1 FROM DUAL # , t": NO}
    check(mysql, cases | {r"SELECT TRIM('a' FROM t), 'a\' FROM t' FROM u LIMIT 1, 2": NO})
