import os
import subprocess
import sys
from pathlib import Path

import pytest

from tests.simulation.scheduler import Process, Scheduler
from tests.simulation.world import simulate

ROOT = Path(__file__).parents[2]
QUICK_SEEDS, SEEDS, AT_A_TIME = 100, 200, 50
SWEEP = (pytest.mark.slow, pytest.mark.sweep)


def failures(seeds):
    return {seed: violations[0] for seed in seeds if (violations := simulate(seed).violations)}


@pytest.mark.parametrize(
    "first", [pytest.param(n, marks=SWEEP * (n >= QUICK_SEEDS)) for n in range(0, SEEDS, AT_A_TIME)]
)
def test_every_promise_holds_whatever_goes_wrong(first):
    assert not failures(range(first, first + AT_A_TIME)), "See one with: python -m tests.simulation SEED"


def test_a_seed_replays_exactly_in_another_process_that_has_no_airflow():
    seeds = range(6)
    program = (
        "import sys; sys.modules['airflow'] = None\n"
        "from tests.simulation.world import simulate\n"
        f"for seed in reversed({seeds}): print(*simulate(seed).history, sep='\\n')"
    )
    environment = {**os.environ, "PYTHONHASHSEED": "1"}
    printed = subprocess.check_output([sys.executable, "-c", program], cwd=ROOT, env=environment, text=True)
    here = "\n".join(line for seed in reversed(seeds) for line in simulate(seed).history)
    assert "FAULT" in here
    assert printed.splitlines() == here.splitlines()


def test_a_killed_process_does_nothing_more_on_any_thread():
    scheduler, process, done = Scheduler(), Process("worker"), []

    def work():
        try:
            scheduler.wait(2)
        finally:
            done.append("cleaned up")

    scheduler.spawn(process, work)
    scheduler.spawn(process, work)
    scheduler.after(1, lambda: scheduler.end(process, killed=True))
    scheduler.run(10)
    assert done == []
    scheduler.close()


def test_a_woken_try_does_not_report_a_table_that_another_run_has_replaced():
    assert not failures([250])
