"""The longest that 200 of our triggers keep one event loop from its other work, from a cold start."""

from __future__ import annotations

import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.stand_in import remote

TASKS = 200
_TICK = 0.01


def defer_tasks(service: dict[str, Any]) -> list[Any]:
    from airflow_provider_llm import LLMTableOperator
    from tests.harness import TaskInstance, execute

    def make() -> LLMTableOperator:
        return LLMTableOperator(
            task_id="triage",
            source=[f"ticket {number}" for number in range(100)],
            prompt="{{ row.text }}",
            model=service["model"],
            conn_id="benchmark",
            options=service["options"],
            destination=os.path.join(os.environ["AIRFLOW_HOME"], "out"),
            poll_interval=5,
            deferrable=True,
        )

    # One job is enough: each trigger still opens its own connection, polls and saves progress.
    return [execute(make, TaskInstance("triage")).trigger.serialize()[1]] * TASKS


async def longest_block(triggers: list[dict[str, Any]], seconds: float) -> float:
    from airflow_provider_llm.triggers.jobs import LLMJobsTrigger

    async def watch(arguments: dict[str, Any]) -> None:
        await anext(LLMJobsTrigger(**arguments).run())

    tasks = [asyncio.create_task(watch(arguments)) for arguments in triggers]
    longest, end = 0.0, time.monotonic() + seconds
    while (before := time.monotonic()) < end:
        await asyncio.sleep(_TICK)
        longest = max(longest, time.monotonic() - before - _TICK)
    if any(task.done() for task in tasks):
        raise RuntimeError("A trigger ended while its job was running.")
    return longest


def measure(stand_in_name: str, seconds: float) -> None:
    with tempfile.TemporaryDirectory() as home, remote(stand_in_name, job_seconds=3_600) as stand_in:
        service = stand_in.ask()
        environment = os.environ | {
            "AIRFLOW_HOME": home,
            "AIRFLOW__LOGGING__LOGGING_LEVEL": "ERROR",
            "AIRFLOW_CONN_BENCHMARK": json.dumps(service["connection"]),
            "AWS_EC2_METADATA_DISABLED": "true",
        }

        def step(*arguments: str, given: object) -> str:
            command = [sys.executable, "-m", __spec__.name, *arguments]
            printed = subprocess.check_output(command, input=json.dumps(given), env=environment, text=True)
            return printed.splitlines()[-1]

        longest = float(step(str(seconds), given=json.loads(step(given=service))))
        polls = stand_in.ask()["polls"]
    print(f"{stand_in_name}: {polls:,} polls in {seconds:.0f} s, loop blocked for at most {longest:.3f} s", flush=True)


def main() -> None:
    for service in ("Bedrock", "OpenAI", "Anthropic", "Gemini"):
        measure(f"{service}StandIn", seconds=30)


if __name__ == "__main__":
    given = json.load(sys.stdin)
    print(asyncio.run(longest_block(given, float(sys.argv[1]))) if sys.argv[1:] else json.dumps(defer_tasks(given)))
