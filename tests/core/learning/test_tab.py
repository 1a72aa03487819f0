"""What the LLM tab shows of min_agreement."""

import json
from typing import Literal

from airflow.providers.common.compat.sdk import TaskDeferred
from pydantic import BaseModel

from airflow_provider_llm._core.contract.words import dollars
from tests.core.learning.conftest import PREDICTING, predicted, table
from tests.harness import execute, fire
from tests.tab import tab, task_of


def test_rows_that_are_held_back_are_not_done_until_they_are_predicted(bench):
    make, rounds = bench.task(table(3000), deferrable=True, **PREDICTING), 0
    bench.service.hold()
    result = execute(make, bench.ti)
    while isinstance(result, TaskDeferred):
        shown, answered = tab(task_of(bench.ti, "deferred")), bench.service.bill.batch
        assert shown["Answered", "Reused", "Predicted"] == (f"{answered:,}", "0", "0")
        assert shown["Held back"] == f"{3000 - answered - bench.service.jobs[-1].records:,}"
        assert f"{answered:,} of 3,000 rows done" in shown.text
        bench.service.release()
        event = fire(result.trigger)
        bench.service.hold()
        result, rounds = execute(make, bench.ti, event), rounds + 1

    shown, made = tab(task_of(bench.ti)), result["prediction"]
    assert rounds > 1
    assert shown["Predicted", "Saved, about"] == (f"{len(predicted(bench.rows)):,}", dollars(made["saved_usd"]))
    assert shown["Agreement in the sample"].endswith(f"% of {made['sample_rows']:,} rows")
    assert 95 <= float(shown["Agreement of all new rows"].split()[2].rstrip("%")) <= round(100 * made["bound"], 6)
    assert [row[:2] for row in shown.table_rows[1:7]] == [[one["field"], one["label"]] for one in made["by_label"]]
    marks = [row[2].startswith("predicted") for row in shown.table_rows[-10:]]
    assert marks == [row["answer_predicted"] for row in bench.rows[:10]] != [False] * 10


def test_a_label_that_vanishes_is_warned_of(bench):
    class Kind(BaseModel):
        kind: Literal["usual", "rare"]

    bench.service.respond = lambda call: json.dumps({"kind": "usual" if int(call.prompt.split()[0]) % 70 else "rare"})
    bench.day(table(3000), output_type=Kind, min_agreement=0.92)
    assert "lost most rows of these labels: kind=rare" in tab(task_of(bench.ti)).text


def test_it_says_why_nothing_was_predicted(bench):
    why = bench.day(table(20))["prediction"]["unused"]
    assert f"No row was predicted, since {why}." in tab(task_of(bench.ti)).text
