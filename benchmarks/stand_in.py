"""A stand-in in a process of its own, so that its CPU and memory are not counted as ours."""

from __future__ import annotations

import json
import random
import string
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache
from typing import Any

ANSWER = '{"category": "billing", "urgent": false}'
LARGE_ANSWER_BYTES = 64_000


@cache
def made_up_prose() -> str:
    chance = random.Random(0)
    words = ["".join(chance.choices(string.ascii_lowercase, k=chance.randint(2, 8))) for _ in range(3_000)]
    return " ".join(chance.choices(words, k=400_000))


def _large_answer(call: object) -> str:
    start = random.randrange(len(made_up_prose()) - LARGE_ANSWER_BYTES)
    return made_up_prose()[start : start + LARGE_ANSWER_BYTES]


@dataclass
class Remote:
    process: subprocess.Popen[str]

    def ask(self) -> dict[str, Any]:
        """Its `connection`, `model` and `options`, and its counts of answers `billed` and `polls`."""
        assert self.process.stdin
        assert self.process.stdout
        print(file=self.process.stdin, flush=True)
        return json.loads(self.process.stdout.readline())


@contextmanager
def remote(name: str, job_seconds: float = 0.0, answers: str = "short") -> Iterator[Remote]:
    command = [sys.executable, "-m", __spec__.name, name, str(job_seconds), answers]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        yield Remote(process)


if __name__ == "__main__":
    from airflow_provider_llm import testing
    from benchmarks.bare_openai import BareOpenAI
    from benchmarks.features import respond

    settings = {"keep_calls": False, "max_active_jobs": None, "job_seconds": float(sys.argv[2])}
    kind = BareOpenAI if sys.argv[1] == "bare" else getattr(testing, sys.argv[1])
    answers = {"short": lambda call: ANSWER, "large": _large_answer, "features": respond}
    with kind(answers[sys.argv[3]], **settings) as service:
        for _ in sys.stdin:
            facts = {"connection": service.connection, "model": service.model, "options": service.options}
            print(json.dumps(facts | {"billed": service.bill.total, "polls": service.operations["get"]}), flush=True)
