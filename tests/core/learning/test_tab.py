"""What the LLM tab shows of min_agreement."""

import json
from typing import Literal

from airflow.providers.common.compat.sdk import TaskDeferred
from pydantic import BaseModel

from airflow_provider_llm import spend
from airflow_provider_llm._core.contract.words import dollars
from airflow_provider_llm._ui.pages import history_page
from tests.core.learning.conftest import PREDICTING, predicted, table
from tests.harness import execute, fire
from tests.memory_service import MemoryBackend
from tests.tab import Tab, next_try, tab, task_of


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


def test_a_label_that_vanishes_is_warned_of_also_after_a_clear(bench):
    class Kind(BaseModel):
        kind: Literal["usual", "rare"]

    bench.service.respond = lambda call: json.dumps({"kind": "usual" if int(call.prompt.split()[0]) % 70 else "rare"})
    bench.day(table(3000), output_type=Kind, min_agreement=0.92)
    first = tab(task_of(bench.ti))
    for _ in range(3):
        shown = tab(task_of(bench.ti))
        assert "lost most rows of these labels: kind=rare" in shown.text
        assert shown["Agreement of all new rows"] == first["Agreement of all new rows"]
        assert shown["Predicted", "Saved, about"] == first["Predicted", "Saved, about"]
        assert Tab(history_page([task_of(bench.ti)])).table_rows[1][5] == "0%"
        next_try(bench.ti)
        bench.run(table(3000), **PREDICTING | {"output_type": Kind, "min_agreement": 0.92})


def test_what_an_unpriced_model_saved_is_unknown(bench, monkeypatch):
    monkeypatch.setattr(MemoryBackend, "list_price", lambda self: None)
    made = bench.day(table(1000))["prediction"]
    assert tab(task_of(bench.ti))["Saved, about", "Cost"] == ("unknown", "unknown")
    total = spend(work_dir=bench.work_dir)["total"]
    assert (total["prediction_saved_usd"], total["unpriced_predicted"]) == (None, made["predicted_rows"])


def test_it_says_why_nothing_was_predicted(bench):
    why = bench.day(table(20))["prediction"]["unused"]
    assert f"No row was predicted, since {why}." in tab(task_of(bench.ti)).text
