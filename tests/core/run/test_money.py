import pytest
from airflow.providers.common.compat.sdk import AirflowException, AirflowFailException

from airflow_provider_llm._core.contract.prices import list_price
from airflow_provider_llm.testing import Reply
from tests.harness import tickets

# A dollar for each output token on demand, so that the sums can be read.
DOLLAR_A_TOKEN = {"input": 0, "output": 1e6}
UNPRICED = "bedrock:acme.unknown-v1"


@pytest.mark.parametrize(("mode", "share"), [("live", 1), ("batch", 0.5)])
def test_costs_follow_the_list_price_with_the_batch_discount(bedrock, mode, share):
    receipt = bedrock.run(tickets(100), mode=mode)
    bill = bedrock.service.bill
    assert receipt["cost_usd"] == pytest.approx(share * (1.1 * bill.input_tokens + 5.5 * bill.output_tokens) / 1e6)
    assert sum(bedrock.column("answer_cost_usd")) == pytest.approx(receipt["cost_usd"])
    bedrock.ti.clear()
    again = bedrock.run(tickets(100), mode=mode)
    assert (again["cost_usd"], again["run_cost_usd"]) == (0, receipt["cost_usd"])


def test_a_row_costs_all_of_its_rounds(bedrock):
    bedrock.service.respond = lambda call: Reply("", reasoning="12345678") if call.attempt == 1 else "fine"
    assert bedrock.run(["a"], prices=DOLLAR_A_TOKEN)["cost_usd"] == 3
    assert (bedrock.column("answer_cost_usd"), bedrock.column("answer_output_tokens")) == ([3], [3])


def test_a_long_prompt_gets_its_higher_rate():
    price = list_price("anthropic", "claude-sonnet-4-5")
    assert (price.cost(200_000, 0), price.cost(1_000_000, 0)) == (0.6, 6)


def test_an_estimate_sends_and_stores_nothing_and_bounds_the_cost(bedrock):
    bedrock.run(tickets(20))
    bedrock.next_day()
    files, operations = set(bedrock.folder.rglob("*")), bedrock.service.operations.total()
    receipt = bedrock.run(tickets(170), estimate_only=True, max_tokens=8)
    assert (set(bedrock.folder.rglob("*")), bedrock.service.operations.total()) == (files, operations)
    estimate = receipt["estimate"]
    assert (receipt["sent"], receipt["reused"], estimate["to_send"], estimate["jobs"]) == (0, 20, 150, 1)
    bedrock.service.respond = lambda call: "x" * 32
    assert 0 < bedrock.run(tickets(170), max_tokens=8)["cost_usd"] <= estimate["max_cost_usd"]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"prices": DOLLAR_A_TOKEN, "max_cost_usd": 49}, r"could cost \$500.00.*max_cost_usd=49"),
        ({"model": UNPRICED, "max_cost_usd": 1e9}, "no known price"),
        (
            {"prompt": lambda row: {"prompt": row.text}, "options": {"model_family": "raw"}, "max_cost_usd": 1e9},
            "no token limit",
        ),
    ],
)
def test_a_plan_that_could_break_the_budget_is_refused(bedrock, changes, message):
    with pytest.raises(AirflowFailException, match=message):
        bedrock.run(tickets(100), max_tokens=10, **changes)
    assert not bedrock.service.operations


def test_the_budget_holds_across_rounds_and_tries(bedrock):
    bedrock.service.respond = lambda call: Reply("", reasoning="x" * 40)
    arguments = {"prices": DOLLAR_A_TOKEN, "max_tokens": 10, "max_cost_usd": 120, "max_rounds": 9}
    with pytest.raises(AirflowException, match="5 of 5 rows failed"):
        bedrock.run(tickets(5), **arguments)
    bedrock.ti.clear()
    with pytest.raises(AirflowFailException, match=r"has spent \$100.00"):
        bedrock.run(tickets(5), **arguments)
    assert bedrock.service.bill.output_tokens == 100


def test_canary_answers_count(bedrock):
    receipt = bedrock.run(tickets(120), canary_rows=5)
    bedrock.assert_billed_once(tickets(120))
    assert [call.batch for call in bedrock.service.calls] == [False] * 5 + [True] * 115
    assert receipt["sent"] == 120


def test_a_failing_canary_stops_the_rest_also_on_a_retry(bedrock):
    bedrock.service.respond = lambda call: Reply("no", finish="refusal")
    for _ in range(2):
        with pytest.raises(AirflowFailException, match=r"5 of 5 canary rows failed.*refused"):
            bedrock.run(tickets(120), canary_rows=5)
        bedrock.ti.retry()
    assert (bedrock.service.bill.total, bedrock.service.jobs) == (5, [])


def test_limit_takes_the_first_rows(bedrock):
    bedrock.run(tickets(50), limit="{{ 2 + 1 }}")
    bedrock.assert_each_row_has_its_answer(tickets(3))
    bedrock.assert_billed_once(tickets(3))
