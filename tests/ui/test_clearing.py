"""After a clear, a card says what this try did, and the DAG's tab speaks of all tries."""

import shutil

import pytest

from airflow_provider_llm import LLMBatchCreateOperator, LLMBatchResultsOperator, LLMBatchSensor
from airflow_provider_llm._airflow import reporting
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._ui.pages import history_page
from airflow_provider_llm.testing import Reply
from tests.harness import TaskInstance, run_task, tickets
from tests.tab import Tab, next_try, tab, task_of


@pytest.mark.parametrize(("state", "tries"), [(None, 0), ("scheduled", 1), ("queued", 1), ("running", 1)])
def test_a_try_that_has_not_begun_has_sent_nothing(memory, state, tries):
    cost = dollars(memory.run(tickets(30))["cost_usd"])
    memory.ti.try_number += tries
    shown = tab(task_of(memory.ti, state))
    assert shown["Requests sent", "Cost of this try"] == ("0 and 30 earlier", "$0.00")
    assert (cost in shown.text, "The figures are those of an earlier try." in shown.text) == (True, True)


def test_cost_and_reuse_describe_the_same_tries(memory):
    def charted():
        return Tab(history_page([task_of(memory.ti)])).table_rows[1][3:6]

    memory.run(tickets(10))
    memory.next_day()
    memory.run(tickets(40))
    first = charted()
    assert first[1:] == ["40", "25%"]
    next_try(memory.ti)
    assert (memory.run(tickets(40))["reused"], charted()) == (40, first)
    shutil.rmtree(memory.work_dir)
    assert charted() == [*first[:2], "unknown"]


class Apart:
    """A create task, its sensor and its results task."""

    def __init__(self, bench):
        self._bench, self._tis, self._job = bench, {}, None
        bench.service.job_seconds = 0.05
        bench.service.respond = lambda call: Reply(error=400) if call.prompt == "ticket 7" else "fine"
        self.run("create", "wait", "results")

    def run(self, *names):
        bench = self._bench
        makers = {
            "create": lambda: LLMBatchCreateOperator(
                **bench.arguments(tickets(30), task_id="create", max_failed_fraction=1)
            ),
            "wait": lambda: LLMBatchSensor(task_id="wait", job=self._job, deferrable=True, poke_interval=0.02),
            "results": lambda: LLMBatchResultsOperator(
                task_id="results", job=self._job, destination=str(bench.destination)
            ),
        }
        for name in names:
            if ti := self._tis.pop(name, None):
                next_try(ti)
            self._tis[name] = ti or TaskInstance(name)
            result = run_task(makers[name], self._tis[name])
            self._job = result if name == "create" else self._job
        return tab(*self.tasks)

    @property
    def tasks(self):
        return [task_of(ti) for ti in self._tis.values()]


@pytest.mark.parametrize(
    ("cleared", "state", "sent", "said"),
    [
        (["results"], "finished", "0 and 30 earlier", "Try 2 of results found every row done, and sent nothing."),
        (["wait"], "finished", "0 and 30 earlier", "Try 2 of wait found every row done, and sent nothing."),
        (["create"], "unattended", "1", "The table is that of an earlier try"),  # the failed row is in a new job
        (["create", "wait"], "answered", "1", "The table is that of an earlier try"),
        (["create", "wait", "create", "wait"], "answered", "0 and 1 earlier", "Try 3 of create found every row done"),
        (["wait", "create", "wait", "create"], "answered", "0 and 1 earlier", ". Try 2: $0.00. Try 3: $0.00."),
        (["results", "create", "wait", "results"], "finished", "1", "Sample answers Row"),
    ],
)
def test_a_task_that_is_cleared_alone_shows_what_it_did_and_keeps_the_samples(memory, cleared, state, sent, said):
    apart = Apart(memory)
    first, charted = apart.run(), Tab(history_page(apart.tasks)).table_rows
    if state == "unattended":
        memory.service.hold()
    shown, is_open = apart.run(*cleared), state == "unattended"
    assert (shown.states, shown["Requests sent"], said in shown.text) == ([state], sent, True)
    of_all = shown["Cost of all tries" + " so far" * is_open].split()[0]
    assert (shown["Cost of this try"], of_all) == ("$0.00", first["Cost"])
    assert shown.table_rows[-10:] == first.table_rows[-10:]
    assert (f"Every failed row is in {memory.destination}" in shown.text, " to 3" in shown.text) == (True, False)
    assert Tab(history_page(apart.tasks)).table_rows[1][4:6] == charted[1][4:6]
    assert shown["Failed"] == ("0" if is_open else "1")


def test_a_table_that_is_written_again_is_not_counted_again_in_the_metrics(memory, monkeypatch):
    counted = []
    monkeypatch.setattr(reporting, "count_receipt", lambda ti, receipt: counted.append(receipt["sent"]))
    Apart(memory).run("results")
    assert counted == [30]
