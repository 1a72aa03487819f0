"""Whatever goes wrong, the tab's figures are those of the output and of the bill."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from airflow_provider_llm._core.contract.errors import RecordError
from airflow_provider_llm._core.ledger.events import Finished, Purged, Record
from airflow_provider_llm._core.ledger.records import Ledger
from airflow_provider_llm._core.ledger.state import State
from airflow_provider_llm._core.maintenance.spend import run_lines
from airflow_provider_llm._core.status import overview
from airflow_provider_llm._core.status.overview import overview_of
from airflow_provider_llm._core.storage.names import TaskRun
from tests.simulation.money import LATE_CREATE
from tests.simulation.seams import sealed
from tests.simulation.world import World

SWEEP = (pytest.mark.slow, pytest.mark.sweep)


@pytest.mark.parametrize("seeds", [range(20), pytest.param(range(20, 200), marks=SWEEP)], ids=str)
def test_the_tabs_figures_are_the_outputs_and_the_bills(seeds):
    compared = Counter()
    for seed in seeds:
        world = World(seed)
        overview._READERS.clear()  # every world has the same paths
        with sealed(world):
            try:
                world.play()
                # Separate calls spread one bill over several runs.
                for task in (task for task in world.tasks.values() if not task.plan.twins):
                    compared.update(compare(world, task, f"seed {seed}, {task.name}"))
            finally:
                world.scheduler.close()
    assert min(compared["output"], compared["bill"], compared["history"]) >= len(seeds) / 2


def compare(world, task, where):
    name = TaskRun(dag_id="dag", task_id="task", run_id=task.name)
    folders = [name.step(number).folder(world.work_dir) for number in range(1 + ("fallback" in task.arguments))]
    try:
        steps = [overview.read_overview(world.work_dir, folder) for folder in folders]
    except RecordError:
        assert world.storage.purges_of(task.name), where
        return
    if None in steps or world.storage.purges_of(task.name):
        return

    if (run := steps[0]).receipt and world.outputs.read(task.arguments["destination"]) == (
        task.name,
        len(task.tables) - 1,
    ):
        output = world.location(task.arguments["destination"])
        parts = [output / name for name in json.loads((output / "_manifest.json").read())["files"]]
        rows = [row for file in parts for row in pq.read_table(pa.BufferReader(file.read())).to_pylist()]
        ok, reused = sum(row["answer_status"] == "ok" for row in rows), sum(row["answer_reused"] for row in rows)
        assert (run.rows.ok, run.rows.failed, run.rows.reused) == (ok, len(rows) - ok, reused), where
        usd = sum(step.tries[-1].usd for step in steps)
        assert usd == pytest.approx(sum(row["answer_cost_usd"] for row in rows)), where
        yield "output"
    for folder, step, service in zip(folders, steps, world.services.values(), strict=False):
        charges = [charge for charge in world.charges if charge.task is task and charge.service is service]
        yield from compare_step(world, folder, step, sum(charge.usd for charge in charges), where)


def compare_step(world, folder, run, billed, where):
    lines, _ = run_lines(world.work_dir, folder)
    usd = run.figures["run_cost_usd"]
    assert usd == pytest.approx(sum(line.figures.cost_usd for line in lines)), where
    assert usd == pytest.approx(sum(one.usd for one in run.tries)), where
    if not any(limit == LATE_CREATE for _, limit in world.excuses):
        assert usd - 1e-9 <= billed <= usd + run.figures["doubtful_usd"] + 1e-9, where
        yield "bill"

    state, ledger = State(), Ledger(folder, lambda: 0.0)
    while data := ledger.file(state.records + 1).read():
        record = Record.model_validate_json(data)
        if isinstance(record.event, Finished):
            receipt = record.event.receipt  # the first step's is the whole table's
            before, counts = overview_of(state, {}, {}).rows, receipt.get("steps", [receipt])[0]["counts"]
            assert before.repeats or before.ok == counts["ok"], where
            assert before.failed <= before.total - counts["ok"], where
            yield "history"
        state.apply(record)
        if isinstance(record.event, Purged):  # a purge that got no further
            continue
        rows = overview_of(state, {}, {}).rows
        assert min(vars(rows).values()) >= 0, where
        assert rows.reused <= rows.done <= rows.distinct, where
