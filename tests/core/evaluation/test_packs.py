"""Pack sizes are compared as variants, each on its own answers."""

import json
from typing import Literal

import pytest

from airflow_provider_llm import run_table
from tests.harness import TaskInstance, run_task

ROWS = [{"text": f"{number:03} {'ab'[number % 2]}", "label": "ab"[number % 2]} for number in range(96)]
SIZES = {str(size): {"rows_per_request": size} for size in (1, 4, 16)}
JOB = {"output_type": Literal["a", "b"], "system": "Give the last letter. " * 40}


def careless_above(size):
    def respond(call):
        if "answers" not in call.schema["properties"]:
            return json.dumps({"label": call.prompt[-1]})
        items = json.loads(call.prompt)
        answers = [
            {"id": one["id"], "answer": {"label": one["input"][-1] if len(items) <= size else "a"}} for one in items
        ]
        return json.dumps({"answers": answers})

    return respond


@pytest.mark.parametrize(("good_up_to", "winner"), [(1, 1), (4, 4), (16, 16)])
def test_the_cheapest_size_that_is_as_good_is_handed_on(desk, good_up_to, winner):
    desk.service.respond = careless_above(good_up_to)
    for _ in range(2):
        ti = TaskInstance("evaluate", run_id=f"after {desk.bought}")
        summary = run_task(desk.task(ROWS, variants=SIZES, min_accuracy=0.9, **JOB), ti)
        assert {name: each["accuracy"] for name, each in summary["variants"].items()} == {
            name: 1 if int(name) <= good_up_to else 0.5 for name in SIZES
        }
        assert (ti.xcoms["rows_per_request"], desk.bought) == (winner, 96 + 24 + 6)


def test_the_projection_is_what_a_packed_run_costs(desk):
    desk.service.respond = careless_above(16)
    projected = desk.evaluate(ROWS, variants=SIZES, sample=32, **JOB)["variants"]["16"]["projected_cost_usd"]
    real = run_table(**desk.job(ROWS, rows_per_request=16, reuse=False, **JOB)).receipt["cost_usd"]
    assert projected == pytest.approx(real, rel=0.05)
