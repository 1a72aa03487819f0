import json
import re
from typing import Literal

import pytest

from airflow_provider_llm import LLMEvaluateOperator, evaluate

LABELS = ("billing", "technical", "shipping")
Label = Literal["billing", "technical", "shipping"]
CHEAP = {"model": "memory:small", "prices": {"input": 0.1, "output": 0.5}}
# The number in a prompt's first word says of how many rows one goes wrong.
SLOPPY = {"prompt": "miss2 {{ row.text }}"}


def labelled(count):
    return [{"id": n, "text": f"ticket {n}", "label": LABELS[n % 3]} for n in range(count)]


def respond(call):
    number, misses = int(re.search(r"ticket (\d+)", call.prompt)[1]), re.match(r"miss(\d+)", call.prompt)
    label = LABELS[(number + bool(misses and number % int(misses[1]) == 0)) % 3]
    return json.dumps({"label": label}) if call.schema else label


class Desk:
    def __init__(self, bench):
        self.bench, self.service, self.folder = bench, bench.service, bench.folder
        self.service.respond = respond

    def job(self, source, **changes):
        arguments = self.bench.arguments(source, **{"output_type": Label, "max_tokens": 20, **changes})
        return {name: value for name, value in arguments.items() if name not in ("task_id", "conn_id")}

    def evaluate(self, source, **changes):
        return evaluate(**self.job(source, **{"expected": "label", **changes})).summary

    def task(self, source, **changes):
        return lambda: LLMEvaluateOperator(task_id="evaluate", **self.job(source, **{"expected": "label", **changes}))

    @property
    def bought(self):
        return self.service.bill.total


@pytest.fixture
def desk(memory):
    return Desk(memory)
