import pytest
from airflow.providers.common.compat.sdk import AirflowFailException

from tests.harness import tickets

SMALL_JOBS = {"limits": {"min_records": 3, "max_records": 3}}
DOLLAR_A_TOKEN = {"input": 0, "output": 1e6}


def without_batch(bedrock, model):
    bedrock.service.min_records = 3
    bedrock.service.models_without_batch.add(model)
    return {"model": f"bedrock:{model}", "options": SMALL_JOBS, "max_tokens": 10}


@pytest.mark.parametrize(("prices", "cost"), [(DOLLAR_A_TOKEN, r"is at most \$60.00"), (None, "is unknown")])
def test_a_model_without_batch_fails_for_good_and_names_the_price_on_demand(bedrock, prices, cost):
    job = without_batch(bedrock, "acme.new-model") | {"prices": prices}
    with pytest.raises(
        AirflowFailException, match=f'no batch API.*acme.new-model.*mode="live".*6 requests there {cost}'
    ):
        bedrock.run(tickets(6), **job)
    assert (bedrock.service.stored_files(), bedrock.service.calls) == ([], [])

    bedrock.run(tickets(6), **job, mode="live")
    bedrock.assert_each_row_has_its_answer(tickets(6))


def test_the_same_task_works_once_the_model_has_batch(bedrock):
    job = without_batch(bedrock, "acme.new-model")
    with pytest.raises(AirflowFailException, match="no batch API"):
        bedrock.run(tickets(6), **job)
    bedrock.service.models_without_batch.clear()
    bedrock.run(tickets(6), **job)
    bedrock.assert_each_row_has_its_answer(tickets(6))
    assert [call.batch for call in bedrock.service.calls] == [True] * 6


def test_a_job_that_fails_for_want_of_batch_names_the_price_too(bedrock):
    job = without_batch(bedrock, "acme.new-model") | {"prices": DOLLAR_A_TOKEN}
    bedrock.service.models_without_batch.clear()
    bedrock.service.end_next("failed", message="Batch inference is not supported for the requested model")
    with pytest.raises(AirflowFailException, match=r'mode="live".*3 requests there is at most \$30.00'):
        bedrock.run(tickets(3), **job)
    assert not bedrock.service.stored_files()


def test_rows_under_the_job_minimum_still_go_on_demand(bedrock):
    bedrock.run(tickets(2), **without_batch(bedrock, "acme.new-model"))
    bedrock.assert_each_row_has_its_answer(tickets(2))
