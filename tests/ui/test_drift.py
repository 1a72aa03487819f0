import json
from dataclasses import replace
from enum import Enum
from typing import Literal

import pytest
from pydantic import BaseModel, Field

from airflow_provider_llm._ui.history import drifts
from airflow_provider_llm._ui.pages import history_page
from airflow_provider_llm._ui.rendering import render
from tests.tab import Tab
from tests.ui.cards import task


class Mood(Enum):
    CALM = "calm"
    ANGRY = "angry"


class Reading(BaseModel):
    mood: Mood = Field(alias="Mood")
    urgent: bool | None
    stars: Literal[1, 2] = 1
    mixed: Literal[1, "many"] = "many"
    note: str = "row text"


def test_a_receipt_counts_the_closed_values_of_good_rows(memory):
    answers = {"a": {"Mood": "calm", "urgent": True, "mixed": 1}, "b": {"Mood": "calm", "urgent": None}, "c": {}}
    memory.service.respond = lambda call: json.dumps(answers[call.prompt[0]])
    arguments = {"output_type": Reading, "max_failed_fraction": 1}
    counts = {
        "mood": {"calm": 3, "angry": 0},
        "urgent": {"false": 0, "true": 2, "null": 1},
        "stars": {"1": 3, "2": 0},
        "mixed": {"1": 2, "many": 1},
    }
    for _ in "bought", "reused":
        memory.run(list("aabc"), **arguments)
        assert memory.ti.xcoms["receipt"]["value_counts"] == counts


@pytest.mark.parametrize(
    ("output_type", "counts"), [(Literal["a", "b"], {"answer": {"a": 2, "b": 0}}), (str, {})], ids=["literal", "text"]
)
def test_a_plain_answer_is_counted_only_if_it_is_closed(memory, output_type, counts):
    memory.service.respond = lambda call: "a"
    memory.run(["x", "y"], output_type=output_type)
    assert memory.ti.xcoms["receipt"]["value_counts"] == counts


def test_shares_are_charted_by_run_with_the_largest_change():
    def counted(name, run_id, begun_by=None, **rows):
        return task(name, run_id, begun_by, value_counts={"<i>mood": rows})

    newest_first = [
        counted("results", "tuesday", "ask", calm=1, angry=3),
        counted("sensor", "tuesday", "ask", calm=1, angry=3),
        counted("ask", "empty", calm=0, angry=0),
        counted("ask", "monday", calm=9, angry=1),
        replace(task("ask", "older"), receipt={"rows": 5}),
    ]
    [drift] = drifts(newest_first)
    shares = [(stack.run_id, stack.rows, [each.share for each in stack.slices]) for stack in drift.stacks]
    assert shares == [("monday", 10, [0.1, 0.9]), ("tuesday", 4, [0.75, 0.25])]
    html = render("drift.html", drifts=[drift])
    assert ("angry, from 10% to 75%" in html, "<i>" in html) == (True, False)


def test_a_value_that_spikes_among_many_gets_a_colour():
    even = {f"v{n:02}": 1 for n in range(77)}
    runs = [task("ask", run, value_counts={"intent": rows}) for run, rows in (("b", even | {"v70": 30}), ("a", even))]
    slices = drifts(runs)[0].stacks[-1].slices
    assert [each.value for each in slices[-2:]] == ["v70", "69 more"]
    assert slices[-1].top == pytest.approx(1)


@pytest.mark.parametrize(("state", "errors"), [("failed", 2_495), ("failed", 4), ("success", 2_495)])
def test_a_rare_label_is_seen_and_a_failed_runs_few_rows_are_left_out(state, errors):
    def run(name, errors, **labels):
        good = sum(labels.values())
        counts = {"ok": good, "error": errors}
        return task("ask", name, rows=good + errors, counts=counts, value_counts={"kind": labels})

    runs = [replace(run("broken", errors, rare=5), state=state), run("whole", 0, usual=2_482, rare=18)]
    shown = Tab(history_page(runs))
    assert ("rare 0.7%" in shown.text, "Largest change" in shown.text) == (True, False)
    assert "1 run is left out, since too many rows failed." in shown.text
    assert f"2026-01-01, broken: {5 + errors:,}, of which {errors:,} have no answer" in shown.text
    assert ('class="partial"' in shown.html) == (errors > 5)
