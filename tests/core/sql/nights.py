"""Night after night of one task that keeps an SQLTable, and the user who works in that database by day."""

import time
import uuid
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from datetime import UTC, datetime, timedelta
from itertools import count

import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException, TaskDeferred

from airflow_provider_llm import LLMError, Query, SQLTable, run_table
from airflow_provider_llm.testing import Reply
from tests.core.sql.conftest import HEAVY
from tests.harness import TaskInstance, execute, fire, run_task

FAILURES = (LLMError, AirflowException, AirflowFailException)
PASSING, LASTING = Reply(error=500), Reply("no", finish="refusal")
TICKETS = "SELECT id, text, updated_at FROM tickets"
# fakesnow is too slow even for the sweep.
MARKS = {"sqlite": [], "duckdb": HEAVY, "postgres": HEAVY, "mysql": HEAVY, "snowflake": [pytest.mark.slow]}


def on(*databases):
    return pytest.mark.parametrize("night", [pytest.param(db, marks=MARKS[db]) for db in databases], indirect=True)


everywhere = on(*MARKS)
on_quick_ones = on("sqlite", "duckdb", "postgres")
both_modes = pytest.mark.parametrize("incremental", [True, "updated_at"])
all_modes = pytest.mark.parametrize("mode", [{}, {"incremental": True}, {"incremental": "updated_at"}], ids=str)


def counts(receipt):
    return {status: rows for status, rows in receipt["counts"].items() if rows}


def tally(receipt):
    """The receipt's counts of rows, without the zeros."""
    return {
        name: receipt[name] for name in ("rows", "unchanged", "added", "rewritten", "deleted", "left") if receipt[name]
    }


def wait_until(condition):
    deadline = time.monotonic() + 60
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.01)


class Night:
    """The model echoes, except for the prompts in `replies`. `asked` holds the prompts of the latest run."""

    def __init__(self, bench, db):
        self.bench, self.db, self.service, self.sql = bench, db, bench.service, db.run
        self.dialect = db.fields["conn_type"]
        self.replies, self.asked = {}, []
        self.service.respond = self.respond
        self._ticks = count(1)

    def respond(self, call):
        self.asked.append(call.prompt)
        return self.replies.get(call.prompt, f"echo: {call.prompt}")

    def query(self, sql=TICKETS, **more):
        return Query(sql, conn_id=self.db.conn_id, **more)

    def table(self, name="triage", key="id", **more):
        return SQLTable(name, conn_id=self.db.conn_id, key=key, **more)

    def job(self, source=None, into="triage", **changes):
        """The operator's arguments. `into` is the table's name, and its other arguments come among the changes."""
        table = {name: changes.pop(name) for name in ("key", "delete_missing") if name in changes}
        defaults = {"destination": self.table(into, **table), "max_rounds": 1}
        return self.bench.arguments(self.query() if source is None else source, **defaults | changes)

    def run(self, *args, **changes):
        self._begin(*args, **changes)
        return run_task(self._task, self._ti, **self._context)

    def retry(self):
        self._ti.retry()
        return run_task(self._task, self._ti, **self._context)

    def start(self, *args, **changes):
        """Reads the source and defers. Returns the function that ends the run."""
        self._begin(*args, deferrable=True, **changes)
        task, ti, context = self._task, self._ti, self._context
        self.service.hold()
        first = execute(task, ti, **context)
        self.service.release()

        def finish():
            result = first
            while isinstance(result, TaskDeferred):
                result = execute(task, ti, fire(result.trigger), **context)
            return result

        return finish

    def _begin(self, *args, day=None, params=None, **changes):
        """`day` is the logical date's, from the start of 2026."""
        job = self.job(*args, **changes)
        self._task = self.bench.task(job.pop("source"), **job)
        self._ti = TaskInstance(job["task_id"], run_id=f"manual__{uuid.uuid4()}")
        date = None if day is None else datetime(2026, 1, 1, tzinfo=UTC) + timedelta(day)
        self._context = {"logical_date": date, "params": params or {}}
        self.asked = []

    def call(self, *args, **changes):
        job = self.job(*args, **changes)
        del job["task_id"]
        return run_table(**job)

    @contextmanager
    def during_call(self, *args, **changes):
        """The block runs while a `run_table` call waits for its job. Only live calls are answered meanwhile."""
        jobs = len(self.service.jobs)
        self.service.hold()
        with ThreadPoolExecutor(1) as pool:
            call = pool.submit(self.call, *args, **changes)
            try:
                wait_until(lambda: call.done() or len(self.service.jobs) > jobs)
                yield call
            finally:
                self.service.release()

    def refuses(self, message, *args, **changes):
        with pytest.raises((*FAILURES, ValueError), match=message):
            self.run(*args, **changes)
        assert self.asked == []

    def read(self, columns="id, answer", table="triage", order="id"):
        return self.sql(f"SELECT {columns} FROM {table} ORDER BY {order}")

    def cells(self, table="triage"):
        """Each row as a dict, without its nulls."""
        with self.db.connect() as connection:
            cursor = connection.cursor()
            cursor.execute(f"SELECT * FROM {table} ORDER BY id")
            names = [column[0].lower() for column in cursor.description]
            return [{n: v for n, v in zip(names, row, strict=True) if v is not None} for row in cursor.fetchall()]

    def theirs(self, table="tickets"):
        return [{n: v for n, v in row.items() if not n.startswith("answer")} for row in self.cells(table)]

    def now(self):
        """A later time at each call, as SQL."""
        return f"'{datetime(2026, 1, 1) + timedelta(seconds=next(self._ticks))}'"  # noqa: DTZ001

    def fill(self, *texts):
        """Makes the table `tickets`, with ids from 1."""
        columns = "id INTEGER PRIMARY KEY, text VARCHAR(200), owner VARCHAR(20), updated_at TIMESTAMP"
        rows = ", ".join(f"({id_}, '{text}', 'me', {self.now()})" for id_, text in enumerate(texts, 1))
        self.sql(f"CREATE TABLE tickets ({columns})", f"INSERT INTO tickets VALUES {rows}")

    def add(self, id_, text, at=None):
        values = f"{id_}, '{text}', 'me', {at or self.now()}"
        self.sql(f"INSERT INTO tickets (id, text, owner, updated_at) VALUES ({values})")

    def edit(self, id_, text, at=None):
        self.sql(f"UPDATE tickets SET text = '{text}', updated_at = {at or self.now()} WHERE id = {id_}")

    def delete(self, id_, table="tickets"):
        self.sql(f"DELETE FROM {table} WHERE id = {id_}")

    def correct(self, id_, answer, table="triage", *, reviewed=False):
        status = ", answer_status = 'reviewed'" if reviewed else ""
        self.sql(f"UPDATE {table} SET answer = '{answer}'{status} WHERE id = {id_}")
