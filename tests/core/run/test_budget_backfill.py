"""Sixteen runs at once, which need $8 between them, share a budget of $5."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from airflow_provider_llm._airflow.access import AirflowAccess
from airflow_provider_llm._core.budget.shared import BudgetFolder
from airflow_provider_llm._core.contract.settings import Budget
from tests.harness import TaskInstance, run_task, tickets

pytestmark = [pytest.mark.slow, pytest.mark.sweep, pytest.mark.timeout(600)]

RUNS = 16


@pytest.mark.parametrize(("mode", "rows"), [("batch", 400), ("live", 25)])
@pytest.mark.parametrize("storage", ["disk", "s3"])
def test_the_budget_finishes_whole_runs_and_a_clear_the_rest_once_it_is_raised(bedrock, storage, mode, rows):
    service, row_usd = bedrock.service, 0.5 / rows
    service.respond, service.job_seconds = lambda call: "1234", 0.5  # one token, of the four that it may have
    work_dir = f"s3://{bedrock.conn_id}@{service.bucket}/work" if storage == "s3" else str(bedrock.work_dir)
    prices = {"input": 0, "output": 1e6 * row_usd, "batch_output": 1e6 * row_usd}
    days = [TaskInstance("triage", run_id=f"day{number}") for number in range(RUNS)]

    def side_by_side(numbers, usd):
        """Returns those that failed."""
        together = threading.Barrier(len(numbers))

        def fails(number):
            task = bedrock.task(
                tickets(rows, start=rows * number),
                destination=str(bedrock.folder / f"out{number}"),
                work_dir=work_dir,
                budget={"name": "backfill", "usd": usd},
                prices=prices,
                max_tokens=4,
                mode=mode,
                poll_interval=0.5,
            )
            together.wait()
            try:
                receipt = run_task(task, days[number])
            except AirflowFailException as error:
                return str(error)
            assert receipt["counts"]["ok"] == rows
            return None

        with ThreadPoolExecutor(RUNS) as pool:
            return {number: why for number, why in zip(numbers, pool.map(fails, numbers), strict=True) if why}

    def billed():
        balance = BudgetFolder.of(Budget(name="backfill", usd=0), AirflowAccess().location(work_dir)).read()
        usd = round(service.bill.output_tokens * row_usd, 6)
        assert (balance.spent[""], balance.holds) == (pytest.approx(usd), ())
        return usd

    failed = side_by_side(range(RUNS), 5)
    print(f"{RUNS - len(failed)} runs finished, for ${billed():.2f}.")
    assert all("the budget 'backfill' has spent" in why for why in failed.values())
    assert billed() <= 5
    assert RUNS - len(failed) >= 8

    for number in failed:
        days[number].clear()
    assert not side_by_side(list(failed), 9)
    assert billed() == 8
    bedrock.assert_billed_once(tickets(RUNS * rows))
