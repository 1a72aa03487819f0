"""200 mapped tasks deferred on a real triggerer, judged by Airflow's own watchdog."""

from __future__ import annotations

import re
import tempfile
import time
from pathlib import Path

from tests.end_to_end.cluster import Cluster
from tests.end_to_end.scene import Scene

TASKS = 200
_WATCH_SECONDS = 60
_PATIENCE = 1_800
# The watchdog sleeps this long, and reports the sleep and the delay together.
_WATCHDOG_SLEEP = 0.1
_SETTINGS = {
    "AIRFLOW__TRIGGERER__BLOCKED_MAIN_THREAD_WARNING_THRESHOLD": "0.11",
    "AIRFLOW__CORE__PARALLELISM": "2",
    "AIRFLOW__CORE__MAX_ACTIVE_TASKS_PER_DAG": str(TASKS),
}


def main() -> None:
    dag_file = Path(__file__).with_name("many_tasks_dag.py")
    with (
        tempfile.TemporaryDirectory() as home,
        Cluster(home, [dag_file], environment=_SETTINGS) as cluster,
        Scene(cluster) as scene,
        (cluster.home / "triggerer.out").open() as log,
    ):

        def report(phase: str) -> None:
            delays = [float(found) - _WATCHDOG_SLEEP for found in re.findall(r"was blocked for ([\d.]+)", log.read())]
            over = sum(delay >= 0.2 for delay in delays)
            print(f"{phase}: blocked for at most {max(delays, default=0):.2f} s, {over} times for 0.2 s", flush=True)

        scene.bedrock.max_active_jobs = None
        scene.bedrock.hold()
        run = scene.trigger("many_tasks")

        def tasks_in(state: str) -> int:
            return cluster.api.call("GET", f"{run.path}/taskInstances", params={"state": state, "limit": 1})[
                "total_entries"
            ]

        cluster.wait(lambda: tasks_in("deferred") == TASKS, "every task to defer", _PATIENCE)
        report("While workers start the tasks on the same cores")
        time.sleep(_WATCH_SECONDS)
        report("All deferred")
        cluster.restart_triggerer()
        time.sleep(_WATCH_SECONDS)
        report("Taken over by a new triggerer")
        scene.bedrock.release()
        cluster.wait(lambda: run.state != "running", "the run to end", _PATIENCE)
        report("While the jobs end at once")
        bill = scene.bedrock.bill
        print(f"{tasks_in('success')} tasks succeeded. {bill.total:,} billed for {len(bill.answers):,} requests.")
