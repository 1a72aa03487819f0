"""Query and SQLTable as sources, on real databases."""

import json
import tracemalloc
from datetime import UTC, date, datetime, time, timedelta
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest
from airflow.providers.common.compat.sdk import TaskDeferred
from hypothesis import given, settings
from hypothesis import strategies as st

from airflow_provider_llm import Query, SQLTable, run_table
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.errors import InputError, LLMError
from airflow_provider_llm._core.sources.own_values import without_own
from airflow_provider_llm._core.sources.sql.drivers import UNKNOWN, as_array, as_type, common_type, start_query
from tests.core.sql.conftest import HEAVY, PASSWORD, heavy
from tests.core.sql.queries import ZONED, read, with_tickets
from tests.harness import execute, read_output

ID = UUID("12345678-1234-5678-1234-567812345678")
NOON = datetime(2026, 1, 2, 12, 0, 0, 123456, tzinfo=UTC)
AT = "'2026-01-02 17:30:00.123456+05:30'"
JSON = ("'{\"a\": [1, null]}'", pa.json_(), {"a": [1, None]})
# For each database: a column's SQL type -> a literal, the Arrow type, and the value.
TYPES = {
    "postgres": {
        "NUMERIC(30, 4)": ("12345678901234567890.1234", pa.decimal128(30, 4), Decimal("12345678901234567890.1234")),
        "NUMERIC(5, 2)[]": ("'{1.25,NULL}'", pa.list_(pa.decimal128(38, 2)), [Decimal("1.25"), None]),
        "TIMESTAMPTZ": (AT, ZONED, NOON),
        "TIMESTAMPTZ[]": (f"ARRAY[{AT}::timestamptz]", pa.list_(ZONED), [NOON]),
        "TIMESTAMP": ("'infinity'", pa.timestamp("us"), datetime.max),  # noqa: DTZ901
        "DATE": ("'2026-01-02'", pa.date32(), date(2026, 1, 2)),
        "TIME": ("'01:02:03'", pa.time64("us"), time(1, 2, 3)),
        "INTERVAL": ("'1 day 2 hours'", pa.duration("us"), timedelta(hours=26)),
        "UUID": (f"'{ID}'", pa.uuid(), ID),
        "UUID[]": (f"'{{{ID},NULL}}'", pa.list_(pa.uuid()), [ID, None]),
        "JSONB": JSON,
        "JSON": ("'\"text\"'", pa.json_(), "text"),
        "INT[]": ("'{1,NULL}'", pa.list_(pa.int32()), [1, None]),
        "TEXT[]": ("'{\"a,b\",é}'", pa.list_(pa.string()), ["a,b", "é"]),
        "BYTEA": ("'\\x00ff'", pa.binary(), b"\0\xff"),
        "BOOLEAN": ("false", pa.bool_(), False),
        "REAL": ("0.1", pa.float64(), 0.1),
        "INET": ("'127.0.0.1'", pa.string(), "127.0.0.1"),
        "INT4RANGE": ("'[1,5)'", pa.string(), "[1,5)"),
    },
    "mysql": {
        "DECIMAL(30, 4)": ("12345678901234567890.1234", pa.decimal128(38, 4), Decimal("12345678901234567890.1234")),
        "TIMESTAMP(6)": (AT, ZONED, NOON),
        "DATETIME(6)": ("'2026-01-02 12:00:00.123456'", pa.timestamp("us"), NOON.replace(tzinfo=None)),
        "JSON": JSON,
        "BLOB": ("x'41'", pa.binary(), b"A"),
        "TEXT": ("'é😀'", pa.string(), "é😀"),
        "BIGINT UNSIGNED": (str(2**64 - 1), pa.decimal128(38, 0), 2**64 - 1),
        "SET('a', 'b')": ("'b,a'", pa.string(), "a,b"),
        "TIME": ("'-26:00:00'", pa.duration("us"), timedelta(hours=-26)),
    },
    "sqlite": {
        "BIGINT": (str(2**63 - 1), pa.int64(), 2**63 - 1),
        "REAL": ("0.1", pa.float64(), 0.1),
        "BLOB": ("x'00ff'", pa.binary(), b"\0\xff"),
        "BOOLEAN": ("1", pa.bool_(), True),
    },
    "duckdb": {
        "DECIMAL(30, 4)": ("12345678901234567890.1234", pa.decimal128(30, 4), Decimal("12345678901234567890.1234")),
        "TIMESTAMPTZ": (AT, ZONED, NOON),
        "UUID": (f"'{ID}'", pa.uuid(), ID),
        "JSON": JSON,
        "INT[]": ("[1, NULL]", pa.list_(pa.int32()), [1, None]),
        "INTERVAL": ("'1 day 2 hours'", pa.duration("us"), timedelta(hours=26)),
        "ENUM('a', 'b')": ("'b'", pa.string(), "b"),
    },
    "snowflake": {
        "NUMBER(30, 4)": ("12345678901234567890.1234", pa.decimal128(30, 4), Decimal("12345678901234567890.1234")),
        "TIMESTAMP_TZ": (AT, ZONED, NOON),
        "VARIANT": (f"PARSE_JSON({JSON[0]})", *JSON[1:]),
        "BOOLEAN": ("true", pa.bool_(), True),
        "DATE": ("'2026-01-02'", pa.date32(), date(2026, 1, 2)),
    },
}
# Their width is known only from their values.
SIZED_BY_VALUES = {("postgres", "NUMERIC(5, 2)[]"), ("mysql", "DECIMAL(30, 4)"), ("mysql", "BIGINT UNSIGNED")}


def answers(memory):
    return [row["answer"] for row in memory.rows]


def check_types(db, memory):
    types = TYPES[db.conn_id]
    columns = ", ".join(f"c{n} {name}" for n, name in enumerate(types))
    db.run(
        f"CREATE TABLE kinds (id INT, {columns})",
        f"INSERT INTO kinds SELECT 1, {', '.join(literal for literal, _, _ in types.values())}",
        "INSERT INTO kinds (id) VALUES (2)",
    )
    query = "SELECT * FROM kinds WHERE id > %(least)s ORDER BY id;"
    memory.run(Query(query, conn_id=db.conn_id, parameters={"least": 0}), prompt="{{ row.id }}")
    full = read_output(memory.destination)
    memory.next_day()
    memory.run(Query(query, conn_id=db.conn_id, parameters={"least": 9}), prompt="{{ row.id }}")
    empty = read_output(memory.destination)

    assert (len(empty), empty.column_names) == (0, full.column_names)
    for place, (name, (_, type_, value)) in enumerate(types.items(), 1):
        found, null = full[place].to_pylist()
        assert (name, full[place].type) == (name, type_)
        assert (name, json.loads(found) if type_ == pa.json_() else found, null) == (name, value, None)
        assert empty[place].type == type_ or (db.conn_id, name) in SIZED_BY_VALUES, name


def test_types_survive_and_an_empty_result_keeps_them(db, memory):
    check_types(db, memory)


@heavy
def test_types_survive_through_psycopg2(postgres, memory, monkeypatch):
    monkeypatch.setattr("airflow.providers.postgres.hooks.postgres.USE_PSYCOPG3", False)
    check_types(postgres, memory)


@heavy
def test_types_survive_through_a_driver_like_mysqlclient(mysql, memory, monkeypatch):
    import pymysql

    settings = {"host": "127.0.0.1", "port": mysql.fields["port"], "user": "root", "database": mysql.fields["schema"]}
    monkeypatch.setattr("airflow.providers.mysql.hooks.mysql.MySqlHook.get_conn", lambda _: pymysql.connect(**settings))
    monkeypatch.setitem(TYPES, "mysql", {name: case for name, case in TYPES["mysql"].items() if name != "BLOB"})
    check_types(mysql, memory)


@heavy
def test_postgres_values_that_outgrow_their_type_are_kept(postgres, tmp_path):
    sql = """SELECT n / 8::numeric(9, 0) AS eighth, CASE WHEN n = 99 THEN 'NaN' ELSE 1.5 END::numeric(3, 1) AS odd,
        ARRAY[ARRAY[n]] AS grid, '5%' AS share FROM generate_series(1, 99) n"""
    rows = without_own(read(Query(sql, conn_id="postgres"), tmp_path).read_all()).to_pylist()
    assert rows[0] == {"eighth": Decimal("0.125"), "odd": "1.5", "grid": [[1]], "share": "5%"}
    assert rows[-1]["odd"] == "NaN"


@heavy
def test_postgres_times_read_the_same_beside_an_odd_one(postgres, tmp_path):
    sql = f"SELECT unnest(ARRAY[{AT}, '1800-01-01 00:00+00', NULL, %(last)s]::timestamptz[]) AS at"
    for zone in ("UTC", "Asia/Kolkata"):  # whose offset had seconds in 1800
        postgres.run(f"ALTER DATABASE {postgres.fields['schema']} SET TimeZone TO '{zone}'")
        for last, value in {"infinity": datetime.max.replace(tzinfo=UTC), str(NOON): NOON}.items():
            column = read(Query(sql, conn_id="postgres", parameters={"last": last}), tmp_path).read_all()["at"]
            assert column.to_pylist() == [NOON, datetime(1800, 1, 1, tzinfo=UTC), None, value]


@heavy
def test_redshift_is_not_given_a_setting_that_it_may_lack(postgres, monkeypatch):
    def fraction():
        with postgres.connect() as connection:
            sql = "SELECT current_setting('cursor_tuple_fraction')"
            return start_query("postgresql", connection, sql, None)[0].fetchone()[0]

    assert fraction() == "1"
    monkeypatch.setattr("psycopg.ConnectionInfo.server_version", 80002)
    assert fraction() == "0.1"


@pytest.mark.parametrize("db", ["sqlite", pytest.param("postgres", marks=HEAVY)], indirect=True)
def test_one_connection_takes_several_queries(db):
    with_tickets(db)
    with db.connect() as connection:
        dialect = AirflowAccess().database(db.conn_id).dialect
        started = [start_query(dialect, connection, f"SELECT {name} FROM tickets", None) for name in ("text", "id")]
        assert [pa.types.is_integer(kind_of(cursor.description[0]).type) for cursor, kind_of in started] == [
            False,
            True,
        ]


def test_parameters_are_templated_and_bound(db, memory):
    with_tickets(db)
    sql = "SELECT id, text FROM {{ 'tickets' }} WHERE day = %(day)s OR text = %(text)s ORDER BY id"
    memory.run(Query(sql, conn_id=db.conn_id, parameters={"day": "{{ ds }}", "text": "' OR '1'='1"}))
    assert answers(memory) == ["echo: ticket 0", "echo: ticket 2"]


def test_a_table_or_its_receipt_is_a_source(db, memory):
    with_tickets(db)
    table = SQLTable("tickets", conn_id=db.conn_id, key="id")
    memory.run(table, limit=2)
    assert answers(memory) == ["echo: ticket 0", "echo: ticket 1"]
    memory.next_day()
    memory.run({"format_version": 2, "destination": str(table)})
    assert sorted(answers(memory)) == [f"echo: ticket {n}" for n in range(3)]


def test_a_retry_in_another_order_buys_nothing_while_the_job_runs(sqlite, memory):
    with_tickets(sqlite, 30)
    query = Query("SELECT id, text FROM tickets ORDER BY random()", conn_id="sqlite")
    memory.service.hold()
    for _ in range(2):
        assert isinstance(execute(memory.task(query, deferrable=True, mode="batch"), memory.ti), TaskDeferred)
        memory.ti.retry()
    memory.service.release()
    memory.run(query, mode="batch")
    assert sorted((row["id"], row["answer"]) for row in memory.rows) == [(n, f"echo: ticket {n}") for n in range(30)]
    assert (len(memory.service.jobs), memory.service.bill.batch, memory.service.bill.live) == (1, 30, 0)


def test_run_table_buys_reordered_rows_once(sqlite, memory):
    with_tickets(sqlite, 30)
    arguments = memory.arguments(Query("SELECT * FROM tickets ORDER BY random()", conn_id="sqlite"))
    del arguments["task_id"]
    assert [run_table(**arguments).receipt["sent"] for _ in range(2)] == [30, 0]


def test_a_mistake_in_the_sql_is_named(db, tmp_path):
    with_tickets(db)
    with pytest.raises(InputError, match=r"(?i)missing_column"):
        read(Query("SELECT missing_column FROM tickets", conn_id=db.conn_id), tmp_path)
    with pytest.raises(InputError, match=r"(?i)several columns named 'id'"):
        read(Query("SELECT id, text AS id FROM tickets", conn_id=db.conn_id), tmp_path)
    with pytest.raises(InputError, match=r"parameter"):
        read(Query("SELECT id FROM tickets WHERE day = %(day)s", conn_id=db.conn_id, parameters={"dy": 1}), tmp_path)
    with pytest.raises(InputError, match="lacks a column of the key 'number'"):
        read(SQLTable("tickets", conn_id=db.conn_id, key="number"), tmp_path)


@pytest.mark.parametrize("db", ["duckdb", pytest.param("postgres", marks=HEAVY)], indirect=True)
def test_an_error_quotes_no_row(db, tmp_path):
    with_tickets(db)
    with pytest.raises(InputError, match="run the query directly") as caught:
        read(Query("SELECT CAST(text AS INT) FROM tickets", conn_id=db.conn_id), tmp_path)
    assert "ticket " not in str(caught.value)


def test_a_connection_that_is_no_database_is_refused(tmp_path, monkeypatch):
    monkeypatch.setenv("AIRFLOW_CONN_ODD", json.dumps({"conn_type": "unheard_of", "password": PASSWORD}))
    monkeypatch.setenv("AIRFLOW_CONN_FILES", json.dumps({"conn_type": "fs"}))
    monkeypatch.setenv("AIRFLOW_CONN_LOST", json.dumps({"conn_type": "sqlite", "host": f"{tmp_path}/no/db"}))
    causes = {"odd": "no installed provider", "files": "not an SQL", "typo": "no Airflow conn", "lost": "be opened"}
    for conn_id, cause in causes.items():
        with pytest.raises(LLMError, match=cause):
            read(Query("SELECT 1", conn_id=conn_id), tmp_path)


@heavy
@pytest.mark.parametrize("db", ["postgres", "mysql", "sqlite"], indirect=True)
def test_wide_rows_are_fetched_a_few_at_a_time(db, tmp_path):
    db.run("CREATE TABLE digits (n INT)", "INSERT INTO digits VALUES " + ", ".join(f"({n})" for n in range(20)))
    text = "hex(zeroblob(200000))" if db.conn_id == "sqlite" else "repeat('x', 400000)"
    query = Query(f"SELECT {text} AS wide FROM digits a, digits b", conn_id=db.conn_id)
    assert len(read(query, tmp_path, limit=1).read_all()) < 10
    tracemalloc.start()
    try:
        assert sum(map(len, read(query, tmp_path))) == 400
        assert tracemalloc.get_traced_memory()[1] < 50e6  # of 160 MB
    finally:
        tracemalloc.stop()


@settings(max_examples=60)
@given(st.lists(st.none() | st.integers(-9, 9) | st.sampled_from([0.5, "a", b"b"]), min_size=2, max_size=6))
def test_a_mixed_column_reads_the_same_however_it_is_batched(values):
    def column(*batches):
        arrays = [as_array(batch, UNKNOWN) for batch in batches]
        type_ = common_type({array.type for array in arrays if array.null_count < len(array)}, UNKNOWN)
        return type_, [value for array in arrays for value in as_type(array, type_).to_pylist()]

    assert column(values) == column(*([value] for value in values))
