"""A row's prompt does not depend on the type or scale of the other rows of a result."""

import pytest

from airflow_provider_llm import Query, SQLTable
from tests.core.sql.conftest import HEAVY


@pytest.mark.parametrize("place", [0, 50], ids=["first batch", "later batch"])
@pytest.mark.parametrize(
    ("database", "other"),
    [("sqlite", "0.25"), ("sqlite", "'n/a'"), *(pytest.param("postgres", n, marks=HEAVY) for n in ("0.125", "'NaN'"))],
)
def test_one_more_row_buys_one_more_answer(request, memory, database, other, place):
    db = request.getfixturevalue(database)
    rows = ", ".join(f"({n}, {n}{'.5' * (n > 30)})" for n in range(1, 41))
    db.run("CREATE TABLE t (id integer, n numeric)", f"INSERT INTO t VALUES {rows}")
    source = Query("SELECT * FROM t ORDER BY id", conn_id=db.conn_id)
    job = {"prompt": "{{ row.n }}", "destination": SQLTable("answers", conn_id=db.conn_id, key="id")}
    memory.run(source, prompt=job["prompt"])
    memory.next_day()
    db.run(f"INSERT INTO t VALUES ({place}, {other})")
    assert memory.run(source, **job)["sent"] == 1
    answers = db.run("SELECT answer FROM answers WHERE id IN (1, 30, 31) ORDER BY id")
    assert answers == [("echo: 1",), ("echo: 30",), ("echo: 31.5",)]
