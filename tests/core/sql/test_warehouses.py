"""BigQuery and Databricks as sources. The fakes follow google-cloud-bigquery 3.47, databricks-sql-connector 4.11 and
their Airflow hooks."""

import json
import sys
from datetime import UTC, date, datetime
from decimal import Decimal
from types import SimpleNamespace as Fake

import pyarrow as pa
import pytest

from airflow_provider_llm import Query
from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.contract.errors import InputError
from airflow_provider_llm._core.sources.sql.drivers import start_query
from airflow_provider_llm._core.sources.sql.statement import explained
from tests.core.sql.queries import ZONED, read

AT = datetime(2024, 1, 1, tzinfo=UTC)


def installed(monkeypatch, conn_type, hook, module, **names):
    monkeypatch.setenv("AIRFLOW_CONN_WAREHOUSE", json.dumps({"conn_type": conn_type}))
    monkeypatch.setattr("airflow.sdk.BaseHook.get_hook", lambda _: hook)
    monkeypatch.setitem(sys.modules, module, Fake(**names))


def field(name, field_type, mode="NULLABLE", fields=()):
    return Fake(name=name, field_type=field_type, mode=mode, fields=fields)


def bigquery(monkeypatch, schema, rows):
    class Cursor:
        def execute(self, operation, parameters=None, job_id=None, job_config=None):
            assert job_config.use_legacy_sql is False
            self.description = [(one.name, one.field_type, None, None, None, None, True) for one in schema]
            self.query_job = job_id and Fake(result=lambda max_results: Fake(schema=schema))
            self.rows = list(rows)

        def fetchmany(self, size):
            taken, self.rows = self.rows[:size], self.rows[size:]
            return taken

        def close(self):
            self.rows = []

    hook = Fake(project_id="dummy", location="EU", get_client=lambda project_id, location: None)
    dbapi = Fake(connect=lambda client, prefer_bqstorage_client: Fake(cursor=Cursor, close=list))
    installed(monkeypatch, "gcpbigquery", hook, "google.cloud.bigquery", dbapi=dbapi, QueryJobConfig=Fake)


def test_bigquery_values_have_their_types_with_or_without_rows(monkeypatch, tmp_path):
    schema = [field("at", "TIMESTAMP"), field("tags", "STRING", "REPEATED"), field("n", "NUMERIC"), field("j", "JSON")]
    schema += [field("visits", "RECORD", "REPEATED", [field("day", "DATE"), field("j", "JSON")])]
    day = date(2024, 1, 1)
    tables = []
    for rows in ([(AT, ["a"], Decimal("1.5"), "text", [{"day": day, "j": {"a": 1}}]), (None, [], None, None, [])], []):
        bigquery(monkeypatch, schema, rows)
        tables.append(read(Query("SELECT * FROM d.t", conn_id="warehouse"), tmp_path).read_all())
    visit = pa.struct({"day": pa.date32(), "j": pa.string()})
    types = [ZONED, pa.list_(pa.string()), pa.decimal128(38, 9), pa.json_(), pa.list_(visit)]
    assert [table.schema.types for table in tables] == [types, types]
    assert [*tables[0].to_pylist()[0].values()] == [AT, ["a"], 1.5, '"text"', [{"day": day, "j": '{"a": 1}'}]]


def test_a_bigquery_type_that_cannot_be_kept_is_refused(monkeypatch, tmp_path):
    bigquery(monkeypatch, [field("stay", "RECORD", fields=[field("span", "INTERVAL")])], [])
    with pytest.raises(InputError, match=r"INTERVAL in 'span'.*Cast it"):
        read(Query("SELECT * FROM d.t", conn_id="warehouse"), tmp_path)


def databricks(monkeypatch, table):
    class Connection:
        is_open, position = True, 0
        description = tuple((name, kind, *[None] * 5) for name, kind in [("at", "timestamp"), ("v", "variant")])

        def cursor(self):
            assert self.is_open
            return self

        def execute(self, operation, parameters=None):
            if "missing" in operation:
                raise type("ServerOperationError", (Exception,), {})("`missing` cannot be resolved. SQLSTATE: 42703")

        def fetchmany_arrow(self, size):
            self.position += size
            return table.slice(self.position - size, size) if len(table) else table

        def close(self):
            self.is_open = False

    def sql_hook(databricks_conn_id):
        kept = Connection()
        return Fake(get_conn=lambda: kept)

    module = "airflow.providers.databricks.hooks.databricks_sql"
    installed(monkeypatch, "databricks", object(), module, DatabricksSqlHook=sql_hook)
    return AirflowAccess().database("warehouse")


@pytest.mark.parametrize("count", [0, 2_500])
def test_databricks_opens_through_its_sql_hook_each_time_and_gives_arrow(monkeypatch, count):
    columns = {"at": pa.array([AT] * count, pa.timestamp("us", "Etc/UTC")), "v": pa.array(["[1]"] * count, pa.string())}
    database = databricks(monkeypatch, pa.table(columns))
    for _ in range(2):
        with database.connect() as connection:
            table = start_query(database.dialect, connection, "SELECT * FROM t", None).read_all()
        assert (table.schema.types, table.to_pylist()) == ([ZONED, pa.json_()], [{"at": AT, "v": "[1]"}] * count)


def test_databricks_names_a_mistake_and_the_columns_of_an_empty_result(monkeypatch):
    with databricks(monkeypatch, pa.table({})).connect() as connection:
        assert start_query("databricks", connection, "SELECT * FROM t", None).read_all().column_names == ["at", "v"]
        with pytest.raises(InputError, match="`missing` cannot be resolved"), explained("The query", None):
            start_query("databricks", connection, "SELECT missing", None)
