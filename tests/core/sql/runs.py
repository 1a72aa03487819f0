"""Nightly runs against each database."""

import pytest
from airflow.sdk.exceptions import AirflowException, AirflowFailException

from airflow_provider_llm import LLMError, SQLTable
from tests.core.sql.conftest import HEAVY

FAILURES = (LLMError, AirflowException, AirflowFailException)
SNOW = pytest.param("snowflake", marks=pytest.mark.slow)  # fakesnow takes over a minute


class Night:
    def __init__(self, bench, db):
        self.bench, self.db, self.service = bench, db, bench.service
        self.dialect = db.fields["conn_type"]

    def run(self, rows, name="triage", key="id", **changes):
        self.bench.next_day()
        return self.bench.run(rows, destination=SQLTable(name, conn_id=self.db.conn_id, key=key), **changes)

    def read(self, columns, order="id"):
        return self.db.run(f"SELECT {columns} FROM triage ORDER BY {order}")

    def refuses(self, rows, message, **changes):
        bought = self.service.bill.total
        with pytest.raises(FAILURES, match=message) as caught:
            self.run(rows, **changes)
        assert self.service.bill.total == bought
        return str(caught.value)


@pytest.fixture(params=["sqlite", *(pytest.param(name, marks=HEAVY) for name in ("duckdb", "postgres", "mysql")), SNOW])
def db(request):
    return request.getfixturevalue(request.param)
