from typing import Literal

import numpy as np
import pytest
from pydantic import BaseModel

from tests.harness import TaskInstance

TOPICS = ("billing", "technical", "shipping", "returns")


class Sorted(BaseModel):
    topic: Literal[TOPICS]
    urgent: bool


def table(count, start=0, *, noise=0.25, turned=0):
    """Each text names the answer that the model gives, and its embedding lies near that answer's own."""
    random, rows = np.random.default_rng(start), []
    for number in range(start, start + count):
        topic, urgent = random.integers(4), random.integers(2)
        vector = np.eye(6)[(topic + turned) % 4] + np.eye(6)[4 + urgent] + random.normal(0, noise, 6)
        rows.append({"id": number, "text": f"{number} {TOPICS[topic]} {urgent}", "vector": vector.tolist()})
    return rows


def truth(text):
    _, topic, urgent = text.split()
    return {"topic": topic, "urgent": urgent == "1"}


def agreement(rows):
    return sum(row["answer"] == truth(row["text"]) for row in rows) / len(rows)


def predicted(rows):
    return [row for row in rows if row["answer_predicted"]]


PREDICTING = {"output_type": Sorted, "min_agreement": 0.95, "embedding_column": "vector"}


def respond(call):
    return Sorted(**truth(call.prompt)).model_dump_json()


@pytest.fixture
def bench(memory):
    """With `day`, which runs a table as a new DAG run."""
    memory.service.respond, days = respond, iter(range(1000))

    def day(rows, **changes):
        memory.ti = TaskInstance("triage", run_id=f"day-{next(days)}")
        return memory.run(rows, **PREDICTING | changes)

    memory.day = day
    return memory
