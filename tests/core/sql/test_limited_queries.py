"""Which rows `limit` takes from a query."""

import pytest

from airflow_provider_llm import Query
from airflow_provider_llm._core.sources.sql.statement import has_order
from tests.core.sql.queries import read, with_tickets


@pytest.mark.parametrize("db", ["postgres", "duckdb"], indirect=True)
def test_the_same_rows_are_taken_after_the_table_was_rewritten(db, tmp_path):
    def ids(sql):
        query = Query(sql, conn_id=db.conn_id, parameters={"none": "x"})
        return read(query, tmp_path, limit=2).read_all()["id"].to_pylist()[:2]

    with_tickets(db)
    sql = "SELECT ARRAY[1] AS tags, id, text FROM tickets WHERE text <> %(none)s"
    before = ids(f"{sql}; -- all")
    db.run(f"DELETE FROM tickets WHERE id = {before[0]}", f"INSERT INTO tickets VALUES ({before[0]}, 'a', 'b')")
    assert ids(sql) == before == [0, 1]
    assert ids(f"{sql} ORDER BY id DESC")[0] > 1


@pytest.mark.parametrize(
    ("sql", "expected"),
    [
        ("SELECT * FROM t Order\nBy (a)", True),
        ("WITH q AS (SELECT f(a) FROM t ORDER BY b) SELECT * FROM q", True),
        ("SELECT rank() OVER (PARTITION BY f(a) ORDER BY b), string_agg(a, ',' ORDER BY b) FROM t", False),
        ("SELECT 'order by' FROM t -- ORDER BY a", False),
    ],
)
def test_a_querys_own_order_is_seen(sql, expected):
    assert has_order(sql) is expected
