import pytest

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.contract.sql import Database


def test_a_quoted_name_is_never_sql(db):
    table = AirflowAccess().database(db.conn_id).quote_table("odd; name")
    db.run(f"CREATE TABLE {table} (n INT)", f"INSERT INTO {table} VALUES (1)")
    assert db.run(f"SELECT * FROM {table}") == [(1,)]


@pytest.mark.parametrize(
    ("dialect", "name", "parts"),
    [
        ("postgresql", "Sales.Triage", ("sales", "triage")),
        ("postgresql", 'Sales."My.""Table"', ("sales", 'My."Table')),
        ("snowflake", "db.sales.odd name", ("DB", "SALES", "odd name")),
        ("mysql", "`a.b`.Triage", ("a.b", "Triage")),
    ],
)
def test_a_name_means_what_it_would_in_that_databases_sql(dialect, name, parts):
    assert Database("any", dialect, list).parts(name) == parts


@pytest.mark.parametrize("name", ["", " ", "a..b", "a.", '"a', "a.b.c.d", "a\0"])
def test_a_broken_name_is_refused(name):
    with pytest.raises(InputError, match="not a table's name"):
        Database("any", "sqlite", list).parts(name)
