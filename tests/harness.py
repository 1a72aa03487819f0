"""Runs tasks as a worker would, without a scheduler or a database."""

import asyncio
import json
import uuid
from dataclasses import dataclass, field
from datetime import timedelta
from importlib import import_module
from pathlib import Path
from typing import Literal

import pyarrow as pa
import pyarrow.parquet as pq
from airflow.providers.common.compat.sdk import TaskDeferred
from pydantic import BaseModel

from airflow_provider_llm import LLMTableOperator
from airflow_provider_llm._core.run.clock import Clock


class Triage(BaseModel):
    category: Literal["billing", "technical", "shipping"]
    urgent: bool


def tickets(count, start=0):
    return [{"id": number, "text": f"ticket {number}"} for number in range(start, start + count)]


@dataclass
class TaskInstance:
    task_id: str
    run_id: str = "scheduled__2026-01-01T00:00:00+00:00"
    dag_id: str = "support_tickets"
    try_number: int = 1
    max_tries: int = 5
    map_index: int = -1
    xcoms: dict = field(default_factory=dict)

    def xcom_push(self, key, value):
        self.xcoms[key] = json.loads(json.dumps(value, allow_nan=False))

    def retry(self):
        self.try_number += 1

    def clear(self):
        self.max_tries = self.try_number + 5
        self.try_number += 1


def rebuilt(trigger):
    """The trigger as a triggerer would make it from the database."""
    path, arguments = trigger.serialize()
    module, _, name = path.rpartition(".")
    return getattr(import_module(module), name)(**json.loads(json.dumps(arguments)))


def fire(trigger, timeout=60):
    async def first_event():
        return await asyncio.wait_for(anext(rebuilt(trigger).run()), timeout)

    return json.loads(json.dumps(asyncio.run(first_event()).payload))


def execute(make_task, ti=None, event=None, **context):
    """One execution, on a task built afresh as each worker builds it. A deferral is returned, not raised."""
    task = make_task()
    context = {"ti": ti or TaskInstance(task.task_id), "ds": "2026-01-01", "params": {}, **context}
    task.render_template_fields(context)
    try:
        return task.execute(context) if event is None else task.execute_complete(context, event)
    except TaskDeferred as deferred:
        return deferred


def run_task(make_task, ti=None, **context):
    result = execute(make_task, ti, **context)
    while isinstance(result, TaskDeferred):
        result = execute(make_task, ti, fire(result.trigger), **context)
    return result


def read_output(folder):
    manifest = json.loads((Path(folder) / "_manifest.json").read_text())
    assert manifest["complete"]
    assert sorted(file.name for file in Path(folder).glob("*.parquet")) == manifest["files"]
    return pa.concat_tables(pq.read_table(Path(folder) / name) for name in manifest["files"])


MINUTE = timedelta(minutes=1)


class Bench:
    """A stand-in, a connection to it, and folders for one task."""

    def __init__(self, service, folder, monkeypatch):
        self.service = service
        self.folder = Path(folder)
        self.destination = self.folder / "out"
        self.work_dir = self.folder / "work"
        # Airflow keeps one file system for each connection id, so no two benches share an id.
        self.conn_id = f"c{uuid.uuid4().hex}"
        self._monkeypatch = monkeypatch
        self.connect(service.connection)
        self.ti = TaskInstance("triage")

    def connect(self, connection):
        self._monkeypatch.setenv(f"AIRFLOW_CONN_{self.conn_id.upper()}", json.dumps(connection))

    def arguments(self, source, options=None, **changes):
        return {
            "task_id": "triage",
            "source": source,
            "prompt": "{{ row.text }}",
            "model": self.service.model,
            "conn_id": self.conn_id,
            "options": {**self.service.options, **(options or {})},
            "work_dir": str(self.work_dir),
            "poll_interval": 0.02,
        } | changes

    def task(self, source, **changes):
        arguments = self.arguments(source, **{"destination": str(self.destination), **changes})
        return lambda: LLMTableOperator(**arguments)

    def run(self, source, **changes):
        return run_task(self.task(source, **changes), self.ti)

    def let_a_minute_pass(self, after_polls=0):
        """For the task alone, so that a slow machine cannot reach a `batch_until` of MINUTE before a job is made."""
        now, polls = Clock.now, self.service.operations
        self._monkeypatch.setattr(Clock, "now", lambda clock: now(clock) + 60 * (polls["get"] >= after_polls))

    def next_day(self):
        self.ti = TaskInstance("triage", run_id=f"manual__{uuid.uuid4()}")

    @property
    def rows(self):
        return read_output(self.destination).to_pylist()

    def column(self, name):
        return read_output(self.destination)[name].to_pylist()

    def assert_each_row_has_its_answer(self, rows):
        assert [(row["text"], row["answer"], row["answer_status"]) for row in self.rows] == [
            (row["text"], f"echo: {row['text']}", "ok") for row in rows
        ]

    def assert_billed_once(self, rows):
        assert dict(self.service.bill.answers) == {row["text"]: 1 for row in rows}

    def lost_on_cancel(self, answered):
        """How many answers of a cancelled or expired job are billed but never delivered."""
        return 0 if getattr(self.service, "delivers_partial_results", True) else answered

    def billed_twice(self):
        answers = self.service.bill.answers
        return answers.total() - len(answers)
