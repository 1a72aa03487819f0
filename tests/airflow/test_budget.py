"""`budget` holds by every way in."""

import json
from typing import Literal

import pytest
from airflow.providers.common.compat.sdk import AirflowFailException
from airflow.sdk import DAG

from airflow_provider_llm import (
    LLMBatchCreateOperator,
    LLMBatchResultsOperator,
    LLMBatchSensor,
    LLMError,
    LLMEvaluateOperator,
    LLMTableOperator,
    run_table,
    spend,
)
from airflow_provider_llm._cli.main import main
from airflow_provider_llm.testing import Reply
from tests.core.run.test_budgets import MONEY, billed, learn_length, one_token  # noqa: F401
from tests.harness import TaskInstance, run_task, tickets


def team(usd):
    return {"name": "team", "usd": usd}


def assert_settled(memory, usd):
    [budget] = spend(work_dir=memory.work_dir)["budgets"]
    assert (budget["usd"], budget["spent_usd"], budget["reserved_usd"]) == (usd, billed(memory), 0)
    assert 0 < billed(memory) <= usd


def test_calls_and_commands_share_it(memory):
    job = {"prompt": "{{ row.text }}", "model": memory.service.model, "work_dir": memory.work_dir, "mode": "live"}
    run_table(tickets(20), budget=team(160), **job, **MONEY)
    (source := memory.folder / "in.jsonl").write_text("\n".join(map(json.dumps, tickets(20, start=20))))
    flags = job | {"budget": json.dumps(team(180)), "prices": json.dumps(MONEY["prices"]), "max_tokens": 8}
    flags["destination"] = memory.destination
    assert not main(["run", str(source), *(f"--{name.replace('_', '-')}={value}" for name, value in flags.items())])
    with pytest.raises(LLMError, match=r"has spent \$40.00 of its \$50.00"):
        run_table(tickets(20, start=40), budget=team(50), **job, **MONEY)
    assert_settled(memory, 180)


def test_usd_may_be_a_template(memory):
    task = memory.task(tickets(5), budget=team("{{ params.usd }}"), **MONEY)
    with pytest.raises(AirflowFailException, match="budget"):
        run_task(task, params={"usd": "plenty"})
    run_task(task, params={"usd": 40})
    assert_settled(memory, 40)


def test_mapped_tasks_share_it(memory):
    learn_length(memory)
    arguments = memory.arguments(None, budget=team(50), destination=f"{memory.folder}/{{{{ ti.map_index }}}}", **MONEY)
    del arguments["source"]
    with DAG("d"):
        mapped = LLMTableOperator.partial(**arguments).expand(source=[tickets(20, start=20 * n) for n in range(3)])

    def run(n):
        ti = TaskInstance("triage", map_index=n)
        return run_task(lambda: mapped.unmap({"source": tickets(20, start=20 * n)}), ti)

    assert [run(n)["counts"]["ok"] for n in range(2)] == [20, 20]
    with pytest.raises(AirflowFailException, match="has spent"):
        run(2)
    assert_settled(memory, 50)


def test_a_fallback_draws_on_it(memory):
    memory.service.respond = lambda call: Reply(error=400) if call.attempt == 1 and "1" in call.prompt else "1234"
    receipt = memory.run(tickets(10), budget=team(80), fallback=[{"system": "Again."}], **MONEY)
    assert [step["counts"]["ok"] for step in receipt["steps"]] == [9, 1]
    assert_settled(memory, 80)


@pytest.mark.parametrize(("usd", "fits"), [(1_000, True), (200, True), (50, False)])
def test_an_evaluation_draws_on_it(memory, usd, fits):
    memory.service.respond = lambda call: '{"label":"a"}'
    rows, variants = [row | {"label": "a"} for row in tickets(10)], {name: {"system": name} for name in "xy"}
    arguments = memory.arguments(
        rows, budget=team(usd), variants=variants, expected="label", output_type=Literal["a", "b"], **MONEY
    )
    if fits:
        assert len(run_task(lambda: LLMEvaluateOperator(**arguments))["variants"]) == 2
        assert_settled(memory, usd)
    else:
        with pytest.raises(AirflowFailException, match="'team'"):
            run_task(lambda: LLMEvaluateOperator(**arguments))
        assert billed(memory) <= usd
        assert not any(budget["reserved_usd"] for budget in spend(work_dir=memory.work_dir)["budgets"])


def test_the_separate_tasks_go_in_waves(memory):
    learn_length(memory)
    memory.service.hold()
    job = run_task(lambda: LLMBatchCreateOperator(**memory.arguments(tickets(40), budget=team(80), **MONEY)))
    [budget] = spend(work_dir=memory.work_dir)["budgets"]
    assert (budget["spent_usd"], budget["reserved_usd"]) == (0, 80)
    memory.service.release()
    run_task(lambda: LLMBatchSensor(task_id="wait", job=job, poke_interval=0.01))
    assert len(run_task(lambda: LLMBatchResultsOperator(task_id="results", job=job))) == 40
    assert_settled(memory, 80)
