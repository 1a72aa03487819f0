"""Nights on which a tenth of the batch jobs never end, in simulated time."""

from __future__ import annotations

from datetime import timedelta
from typing import Any, NamedTuple

from tests.simulation.scenario import RunPlan, Scenario, arguments_of
from tests.simulation.seams import sealed
from tests.simulation.service import LIVE_USD, Habits
from tests.simulation.world import World

ROWS = 50
BATCH_UNTIL, MARGIN = 6 * 3_600, 15 * 60
_JOB_SECONDS = (1_200, 3_600, 10_800)


class Night(NamedTuple):
    written_at: float | None  # None if that was not on time
    usd: float


def night(number: int, **more: Any) -> Night:
    arguments = arguments_of("table", "batch") | {"poll_interval": 60, "concurrency": 4} | more
    plan = RunPlan("night", 0.0, [f"q{row}" for row in range(ROWS)], True, 0, arguments)
    habits = Habits(job_seconds=_JOB_SECONDS, stuck=number % 10 == 0, stuck_at=(0.0,), deaf=number % 20 == 0)
    world = World(number, Scenario([plan], [], 0.0, "", False, 0, [], 1_000, None, habits=habits, figures={}))
    task = world.tasks["night"]
    with sealed(world):
        try:
            world.scheduler.run(BATCH_UNTIL + MARGIN, lambda: task.ended)
            if world.violations:
                raise RuntimeError(f"Night {number}: {world.violations}")
            is_whole = task.state == "success" and len(set(world.outputs.answers_of(task)) - {None}) == ROWS
            return Night(world.scheduler.now if is_whole else None, sum(charge.usd for charge in world.charges))
        finally:
            world.scheduler.close()


def main(count: int = 1_000) -> None:
    ways: dict[str, dict[str, Any]] = {
        "batch_until": {"batch_until": timedelta(seconds=BATCH_UNTIL)},
        "Batch alone": {},
    }
    for name, more in ways.items():
        nights = [night(number, **more) for number in range(count)]
        times = [one.written_at for one in nights if one.written_at is not None]
        last = timedelta(seconds=round(max(times)))
        print(
            f"{name}: {len(times):,} of {count:,} tables on time, the last after {last}. "
            f"They cost {sum(one.usd for one in nights) / (len(times) * ROWS * LIVE_USD):.1%} of the on-demand price.",
            flush=True,
        )
